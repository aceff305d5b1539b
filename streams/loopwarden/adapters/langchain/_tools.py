"""Makes a ToolNode answer a refused call with advice, which callbacks can't do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from loopwarden import Blocked, Killed
from loopwarden.adapters._invocation import ToolRefused, fail_call
from loopwarden.adapters.langchain._callbacks import Callbacks, outcome_of_output
from loopwarden.adapters.langchain._handoff_text import HandoffText, identity
from loopwarden.adapters.langchain._state import (
    commands_in,
    destination_of,
    messages_of,
    targets_of,
    updates_in,
)
from loopwarden.adapters.langchain._tree import RunNode
from loopwarden.guard.calls import ToolCall

_TRANSFERS = ("transfer_to_", "transfer_back_to_", "handoff_to_")


def wrap_tool_node(node: ToolNode) -> None:
    """Outermost, so that a middleware's retries are one try. Idle outside a guarded graph."""
    if not isinstance(getattr(node._wrap_tool_call, "__self__", None), _Wrapper):
        wrapper = _Wrapper(node._wrap_tool_call, node._awrap_tool_call)
        # A node that has only a blocking wrapper uses that one in async runs too.
        if node._awrap_tool_call or not node._wrap_tool_call:
            node._awrap_tool_call = wrapper.arun
        node._wrap_tool_call = wrapper.run


class _Wrapper:
    def __init__(self, inner: Any, ainner: Any) -> None:
        self._inner = inner or _plainly
        self._ainner = ainner or _plainly

    def run(self, request: ToolCallRequest, execute: Any) -> Any:
        if not (step := _ToolStep.of(request)):
            return self._inner(request, execute)
        with step.answering():
            call = None if step.is_free else step.invocation.begin_tool(step.name, step.args)
            with step.running(call):
                step.output = self._inner(request, execute)
        return step.advised()

    async def arun(self, request: ToolCallRequest, execute: Any) -> Any:
        if not (step := _ToolStep.of(request)):
            return await self._ainner(request, execute)
        with step.answering():
            call = None if step.is_free else await step.invocation.abegin_tool(step.name, step.args)
            with step.running(call), step.invocation.cancellable():
                step.output = await self._ainner(request, execute)
        return step.advised()


def _plainly(request: ToolCallRequest, execute: Any) -> Any:
    return execute(request)


class _ToolStep:
    def __init__(self, request: ToolCallRequest, handler: Callbacks, node: RunNode) -> None:
        self._request, self._handler, self._step = request, handler, node.step
        self.name, self.args = request.tool_call["name"], request.tool_call["args"]
        self._id, self.invocation = request.tool_call["id"], node.for_tool()
        self.output: Any = None
        self._is_transfer = bool(destination_of(request.tool)) or self.name.startswith(_TRANSFERS)
        agent = self.invocation.agent
        has_terms = self.name in agent.judge.settings.tools
        self.is_free = self._is_transfer and not (has_terms or agent.refusal(self.name, self.args))
        """A transfer that works is a handoff. As a call too, it would be progress or a repeat."""

    @classmethod
    def of(cls, request: ToolCallRequest) -> "_ToolStep | None":
        manager: Any = request.runtime.config.get("callbacks")
        for handler in getattr(manager, "handlers", ()):
            if isinstance(handler, Callbacks) and (node := handler.tree.get(manager.parent_run_id)):
                return cls(request, handler, node)
        return None

    @contextmanager
    def answering(self) -> Iterator[None]:
        """A kill is an answer too. This agent's own ends the graph at its next step."""
        try:
            yield
        except (ToolRefused, Killed, Blocked) as stop:
            self.output = ToolMessage(
                str(stop), name=self.name, tool_call_id=self._id, status="error"
            )

    @contextmanager
    def running(self, call: ToolCall | None) -> Iterator[None]:
        mark = (self.invocation, self._id)
        self._handler.judged.add(mark)
        try:
            with self.invocation.acting():
                yield
        except BaseException as error:
            is_pause = isinstance(error, GraphBubbleUp)
            if call:
                fail_call(call, error, is_pause or bool(self.invocation.agent.find_kill()))
            elif isinstance(error, Exception) and not is_pause:
                self.invocation.record_tool(self.name, self.args, error=error)
            raise
        finally:
            self._handler.judged.discard(mark)
        self._report(call)

    def _report(self, call: ToolCall | None) -> None:
        commands = commands_in(self.output)
        upwards = [name for c in commands if c.graph == Command.PARENT for name in targets_of(c)]
        outcome = {} if upwards and not call else self._outcome()
        if self._step:
            self._step.graph.transfers += upwards
            if "result" in outcome:
                self._step.graph.note_result(self.name, outcome["result"])
        if call:
            call.end(**outcome)
        elif not upwards:
            self.invocation.record_tool(self.name, self.args, **outcome)

    def _outcome(self) -> dict[str, Any]:
        if not isinstance(self.output, Command | list):
            return outcome_of_output(self.output)
        if (answer := self._answer()) and "error" in (outcome := outcome_of_output(answer)):
            return outcome
        if not (self._is_transfer or any(command.goto for command in commands_in(self.output))):
            return {}  # What a command does to the state is unknown, so never "the same".
        text = HandoffText()
        text.add(self.output, set(map(identity, messages_of(self._request.state))))
        return {"result": text.take() or ""}

    def _answer(self) -> ToolMessage | None:
        """The call's result, which may be within a command."""
        for update in updates_in(self.output):
            for message in reversed([*messages_of(update), update]):
                if isinstance(message, ToolMessage) and message.tool_call_id == self._id:
                    return message
        return None

    def advised(self) -> Any:
        """Advice goes at the end of the result, where it can't part a call from its result."""
        answer = self.output if isinstance(self.output, ToolMessage) else self._answer()
        if answer and (advice := self.invocation.advice()):
            if isinstance(answer.content, str):
                answer.content = f"{answer.content}\n\n{advice}"
            else:
                answer.content = [*answer.content, {"type": "text", "text": advice}]
        return self.output
