"""LangChain's tree of runs: the graph, step and agent that each belongs to."""

import threading
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from loopwarden import Guard
from loopwarden.adapters._invocation import Invocation
from loopwarden.adapters.langchain._graph import Graph, GraphStep
from loopwarden.adapters.langchain._state import labels_of, task_of, thread_of
from loopwarden.adapters.langchain._streams import GraphStream
from loopwarden.guard.calls import ToolCall
from loopwarden.model.parse import MAX_LABELS

MAX_OPEN_RUNS = 100_000


@dataclass(slots=True, eq=False)
class RunNode:
    invocation: Invocation
    parent: "RunNode | None" = None
    step: GraphStep | None = None
    """The step that it is part of. What runs within a tool is part of none."""
    name: str | None = None
    inputs: Any = None
    graph: Graph | None = None
    """If it is the run of a graph."""
    is_member: bool = False
    """That graph is a member of a team, and outlasts this visit."""
    is_step: bool = False
    is_model: bool = False
    is_tool: bool = False
    call: ToolCall | None = None
    provider: str | None = None
    children: set[UUID] = field(default_factory=set)

    def for_tool(self) -> Invocation:
        return self.step.graph.for_tool(self.step) if self.step else self.invocation


class RunTree:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._nodes: dict[UUID | None, RunNode] = {}
        self._threads: WeakValueDictionary[str, Invocation] = WeakValueDictionary()
        self._naming = threading.Lock()

    def get(self, run_id: UUID | None) -> RunNode | None:
        return self._nodes.get(run_id)

    def open(self, run_id: UUID, node: RunNode) -> None:
        self._nodes[run_id] = node
        if node.parent:
            node.parent.children.add(run_id)
        if len(self._nodes) > MAX_OPEN_RUNS:  # Not `trim`: other threads remove entries too.
            self._nodes.pop(next(iter(self._nodes)), None)

    def close(self, run_id: UUID) -> RunNode | None:
        node = self._nodes.pop(run_id, None)
        if node and node.parent:
            node.parent.children.discard(run_id)
        return node

    def open_chain(self, run_id: UUID, name: str | None, inputs: Any, run: dict[str, Any]) -> None:
        parent, stream = self.get(run.get("parent_run_id")), GraphStream.claim()
        metadata = run.get("metadata") or {}
        if parent is None:
            node = RunNode(self._begin_run(name, inputs, metadata))
            node.graph = Graph(node.invocation, stream.graph if stream else None)
        else:
            node = RunNode(parent.invocation, parent, parent.step, name, inputs)
            if stream:
                self._begin_subgraph(node, stream)
            elif any(tag.startswith("graph:step:") for tag in run.get("tags") or ()):
                # A graph that `guarded` didn't find shows itself by starting a step.
                graph = parent.graph or self._begin_subgraph(parent, None)
                step = graph.begin(metadata.get("langgraph_node") or name or "", run, inputs)
                node.invocation, node.step, node.is_step = graph.invocation, step, True
        if stream and node.graph:
            stream.watch(node.graph.cancellable)
        self.open(run_id, node)

    def _begin_run(self, name: str | None, inputs: Any, metadata: dict[str, Any]) -> Invocation:
        labels = dict(islice(labels_of(metadata).items(), MAX_LABELS))
        with self._naming:
            run = self._free_name(thread) if (thread := thread_of(metadata)) else None
            invocation = Invocation(self._guard, name, task_of(inputs), labels=labels, run=run)
            if run and invocation.run.name == run:
                self._threads[run] = invocation
        # A run that it has joined keeps its own labels.
        own = invocation.run.local.labels
        if missing := [item for item in labels.items() if item[0] not in own]:
            invocation.run.label(**dict(missing[: MAX_LABELS - len(own)]))
        return invocation

    def _free_name(self, thread: str) -> str:
        """Invocations that share a thread's id at one time are unrelated all the same."""
        names = (thread if number == 1 else f"{thread}#{number}" for number in count(1))
        return next(name for name in names if getattr(self._threads.get(name), "ended", True))

    def _begin_subgraph(self, node: RunNode, stream: GraphStream | None) -> Graph:
        compiled, step = stream.graph if stream else None, node.step
        graph = step.graph.for_subgraph(step, node.name, compiled) if step else None
        node.is_member = graph is not None
        if graph is None:
            parent = (step.member if step else None) or node.invocation
            name, task = node.name or "subgraph", task_of(node.inputs)
            graph = Graph(Invocation(self._guard, name, task, parent), compiled)
        node.graph, node.invocation, node.step = graph, graph.invocation, None
        return graph
