"""One invocation of a graph: which agent each step belongs to, and the handoffs between them."""

import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.graph import START
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from loopwarden.adapters._invocation import MAX_NAME_LENGTH, Invocation
from loopwarden.adapters.langchain._handoff_text import HandoffText, identity, reads_as_waiting
from loopwarden.adapters.langchain._state import (
    awaits_results,
    calls_are_answered,
    commands_in,
    destination_of,
    fields_of,
    messages_of,
    targets_of,
    task_of,
)
from loopwarden.adapters.langchain._streams import AnyGraph
from loopwarden.detect import HELD
from loopwarden.model.clock import monotonic_ms

# The parts of LangChain's and LangGraph's ready-made agents, apart from the model's node.
_PARTS = (START, "tools", "pre_model_hook", "post_model_hook", "generate_structured_response")
_MIDDLEWARE = (".before_agent", ".before_model", ".after_model", ".after_agent")


@dataclass(eq=False)
class GraphStep:
    graph: "Graph"
    node: str
    number: object
    """Of its super-step. Steps with the same number run side by side."""
    inputs: Any
    runs_tools: bool
    known: set[object] = field(default_factory=set)
    """The messages that it was given."""
    member: Invocation | None = None
    began: int = field(default_factory=monotonic_ms)


class Graph:
    """A graph with one working node is one agent. In a team, each such node is a sub-agent, which
    keeps its name from visit to visit."""

    def __init__(
        self, invocation: Invocation, compiled: AnyGraph | None, outer: "Graph | None" = None
    ) -> None:
        self.invocation, self.nodes = invocation, compiled.nodes if compiled else None
        self._tool_nodes = {
            name: node.bound
            for name, node in (self.nodes or {}).items()
            if isinstance(node.bound, ToolNode)
        }
        self._working = {
            name
            for name in self.nodes or ()
            if not (name in self._tool_nodes or name in _PARTS or name.endswith(_MIDDLEWARE))
        }
        self._is_team = len(self._working) > 1
        self._outer = outer
        """The team that it is a member of."""
        self.lock: threading.RLock = outer.lock if outer else threading.RLock()
        self._members: dict[str, Invocation] = {}
        self._subgraphs: dict[str, Graph] = {}
        self.caller = invocation
        """Whose model last asked for tools."""
        self.transfers: list[str] = []
        """The parent graph's nodes that this reply asked for."""
        self._number: object = None
        self.holders: list[Invocation] = []
        """The members at work in that super-step. `_givers` were at work before them."""
        self._givers: list[Invocation] = []
        self._text = HandoffText()
        self._handed: str | None = None
        self._talk = 0
        """Counts model calls and messages."""
        self._travelled: dict[tuple[Invocation, Invocation], int] = {}
        self._cancellable: set[GraphStep] = set()

    def cancellable(self) -> AbstractContextManager[None]:
        """A ToolNode cancels its own calls and answers them, which keeps a saved thread valid."""
        return self.invocation.cancellable(lambda: bool(self._cancellable), self._all_members)

    def _all_members(self) -> list[Invocation]:
        return list(self._members.values())

    def begin(self, node: str, run: dict[str, Any], inputs: Any) -> GraphStep:
        runs_tools = node in self._tool_nodes or awaits_results(inputs)
        metadata = run.get("metadata") or {}
        number = run.get("parent_run_id"), metadata.get("langgraph_step")
        step = GraphStep(self, node, number, inputs, runs_tools)
        at_work = [self.invocation, self.caller, *self.holders]
        # Unlike one raised in a model call, this is out of reach of retrying middleware.
        if calls_are_answered(inputs) or (self._is_team and not runs_tools):
            for invocation in at_work:
                invocation.check()
        if node not in self._tool_nodes and not any(one.agent.find_kill() for one in at_work):
            self._cancellable.add(step)
        if self._is_team:
            step.known = set(map(identity, messages_of(inputs)))
            if "__pregel_push" in metadata.get("langgraph_triggers", ()) and not runs_tools:
                with self.lock:  # What a `Send` carries is in no node's update.
                    self._text.add({**fields_of(inputs), "messages": messages_of(inputs)[-1:]})
        return step

    def for_model(self, step: GraphStep, prompt: list[BaseMessage]) -> Invocation:
        if not self._is_team:
            return self.invocation
        with self.lock:
            self._talk += 1
            self._text.add_prompt(prompt, step.known)
            return self._member(step) if step.node in self._working else self.caller

    def for_tool(self, step: GraphStep) -> Invocation:
        if step.member or step.runs_tools or not (self._is_team and step.node in self._working):
            return step.member or self.caller
        with self.lock:
            return self._member(step)

    def note_calls(self, caller: Invocation, reply: AIMessage) -> None:
        """A transfer is noted now, since it may be cancelled before its tool runs."""
        tools = (
            node.tools_by_name.get(call["name"])
            for call in reply.tool_calls
            for node in self._tool_nodes.values()
        )
        self.caller, self.transfers = caller, list(filter(None, map(destination_of, tools)))

    def note_result(self, tool: str, result: object) -> None:
        """A worker may rightly report each new result with the same "Done"."""
        if self._is_team:
            with self.lock:
                self._text.add_value(tool, result)
        if self._outer:
            self._outer.note_result(tool, result)

    def for_subgraph(
        self, step: GraphStep, name: str | None, compiled: AnyGraph | None
    ) -> "Graph | None":
        """None for one that runs beside its twin, or after other work of its node."""
        with self.lock:
            is_twin = step.number == self._number and self._members.get(step.node) in self.holders
            if not (self._is_team and step.node in self._working) or step.member or is_twin:
                return None
            self._talk += 1
            member = self._member(step, name or step.node)
            known = self._subgraphs.get(step.node)
            if known is None or known.nodes is not (compiled.nodes if compiled else None):
                if known:
                    known.end_members()
                known = self._subgraphs[step.node] = Graph(member, compiled, self)
            known.holders = []  # Its last node hands nothing to the first of the next visit.
            return known

    def _member(self, step: GraphStep, own_name: str | None = None) -> Invocation:
        """A plain node has the graph's agent type, so that it spends from the graph's budget."""
        if step.member:
            return step.member
        if step.node not in self._members:
            graph = self.invocation
            kind = None if own_name else graph.agent.agent_type
            self._members[step.node] = Invocation(
                graph.guard, own_name or step.node, task_of(step.inputs), graph, agent_type=kind
            )
        member = step.member = self._members[step.node]
        if step.number != self._number:
            self._number, self._givers, self.holders = step.number, self.holders, []
            self._handed = None
        if member not in self.holders:
            self.holders.append(member)
            for giver in self._givers:
                self._hand_over(giver, member)
        return member

    def _hand_over(self, giver: Invocation, taker: Invocation) -> None:
        # Plain code that goes round with no model and no message may well be polling.
        if giver is not taker and self._travelled.get((giver, taker)) != self._talk:
            self._travelled[giver, taker] = self._talk
            self._handed = self._handed or self._text.take()
            giver.pass_to(taker, self._handed)

    def end(self, step: GraphStep, output: object = None, jump: Command[Any] | None = None) -> None:
        """`jump` is the command for the parent graph that ended the step, if one did."""
        self._cancellable.discard(step)
        is_ours = jump is not None and jump.graph != Command.PARENT
        commands = [jump] if jump and is_ours else commands_in(output)
        targets = [target for command in commands for target in targets_of(command)]
        if self._is_team:
            with self.lock:
                self._take_output(step, jump or output, bool(targets))
        # LangGraph drops a jump to a node that it lacks.
        if self.nodes is not None:
            self._lose(step.member, (name for name in targets if name not in self.nodes))

    def leave(self, jump: Command[Any]) -> None:
        """Of several transfers to the parent graph in one reply, LangGraph follows only one."""
        self._lose(None, (name for name in self.transfers if name not in targets_of(jump)))
        self.transfers = []

    def _lose(self, member: Invocation | None, targets: Iterable[str]) -> None:
        giver = member or self.caller
        for name in dict.fromkeys(targets):
            giver.pass_to(name[:MAX_NAME_LENGTH], giver.last_reply or None)

    def _take_output(self, step: GraphStep, output: object, jumps: bool) -> None:
        if step.node == START:
            return
        is_plain = step.node in self._working and not (step.member or step.runs_tools)
        if is_plain and (jumps or output):
            self._member(step)
        messages = self._text.add(output, step.known)
        if is_plain and (monotonic_ms() - step.began >= HELD or reads_as_waiting(output, messages)):
            self._text.add_wait()
        self._talk += any(not isinstance(message, ToolMessage) for message in messages)
        if step.member and (reply := step.member.last_reply):
            self.invocation.last_reply, step.member.last_reply = reply, ""
            if not messages:
                self._text.quote(reply)

    def finish(self, error: BaseException | None) -> None:
        """A member's kill ends the whole graph."""
        kills = (member.agent.killed for member in self._all_members())
        error = error and next(filter(None, kills), error)
        self.end_members()
        self.invocation.end(error)

    def end_members(self) -> None:
        for subgraph in self._subgraphs.values():
            subgraph.end_members()
        for member in self._all_members():
            member.end()
