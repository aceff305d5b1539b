"""What the adapters share: one invocation of a framework's agent, as the guard sees it."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakSet

from loopwarden import Agent, Blocked, Guard, Killed, Run
from loopwarden.gateway.runs import unused_name
from loopwarden.guard.calls import ToolCall
from loopwarden.guard.decorator import current_reporter
from loopwarden.guard.errors import KillSignal
from loopwarden.guard.run import innermost
from loopwarden.guard.values import as_text
from loopwarden.model.event import USER
from loopwarden.wire.senders import as_advice
from loopwarden.wire.turns import reads_as_error, text_of

T = TypeVar("T")

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 200
MAX_PENDING = 64

_uses: WeakKeyDictionary[Run, Counter[str]] = WeakKeyDictionary()
_naming = threading.Lock()


class ToolRefused(Exception):
    """A tool call may not run. The text is for the model."""


@contextmanager
def _as_ordinary_kill() -> Iterator[None]:
    """Frameworks don't clean up after a BaseException. The kill stays in force all the same."""
    try:
        yield
    except KillSignal as signal:
        raise signal.killed from None


@contextmanager
def _as_tool_refusal() -> Iterator[None]:
    try:
        with _as_ordinary_kill():
            yield
    except Blocked as block:
        raise ToolRefused(f"This call was refused. {block}") from block
    except Killed as kill:
        raise ToolRefused(f"This agent has been stopped. {kill.verdict.reason}") from kill


def _never_raising() -> suppress:
    """Reports never raise; the next model call does."""
    return suppress(Blocked, Killed, KillSignal)


def outcome_of(result: object) -> dict[str, Any]:
    """Many tools catch their exceptions and return "Error: ...", which is a failure too."""
    parts = result if isinstance(result, list) else [result]
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        text = text_of(parts)
    else:
        is_error_object = isinstance(result, dict) and "error" in result
        text = as_text(result) or "" if isinstance(result, str) or is_error_object else ""
    return {"error": text} if reads_as_error(text) else {"result": result}


def fail_call(call: ToolCall, error: BaseException, is_control_flow: bool) -> None:
    """A cancellation is no failure of the tool, nor is a framework's way to pause or jump."""
    if is_control_flow or not isinstance(error, Exception):
        call.abandon()
    else:
        call.end(error=error)


def _drain(queue: deque[T]) -> Iterator[T]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()


class Invocation:
    """Joins the caller's `with guard.run(...)`, or else is a run of its own.

    Without a `parent`, it is a sub-agent of the invocation whose tool is running, if there is one.
    `open_ended` is for callers that won't learn of the end, whose run would then seem stalled.
    `run` names the run, if it is one of its own. The first one blocks while the pipeline is
    reached, so a coroutine awaits the runtime's `aget_ready` before it.
    """

    def __init__(
        self,
        guard: Guard,
        name: str | None,
        task: str | None,
        parent: "Invocation | None" = None,
        *,
        labels: dict[str, str] | None = None,
        open_ended: bool = False,
        run: str | None = None,
        agent_type: str | None = None,
    ) -> None:
        self.guard, self.ended, self.last_reply = guard, False, ""
        parent = parent or self.current()
        if parent and (parent.ended or parent.guard is not guard):
            parent = None
        joined, caller = (parent.run, parent.agent) if parent else innermost(guard)
        self._parent: Agent | None = caller
        self._owns_run = joined is None
        run = run or uuid4().hex
        self.run: Run = joined or guard.run(run, labels=labels, join=open_ended).start()
        self._agents: dict[str, Agent] = {}
        self._notes: deque[str] = deque(maxlen=MAX_PENDING)
        self._tried: deque[tuple[str, object]] = deque(maxlen=MAX_PENDING)
        self._calls: WeakSet[ToolCall] = WeakSet()
        self._model_calls, self._overlapped = 0, False
        self.agent: Agent = self._enter((name or "main")[:MAX_NAME_LENGTH], agent_type)
        with _never_raising():
            if self._parent is None:
                self.run.agent(USER).message(self.agent.name, task or "")
            elif task:
                self._parent.message(self.agent.name, task)

    @staticmethod
    def current() -> "Invocation | None":
        """The one whose tool is running."""
        return cast(Invocation | None, current_reporter.get())

    def _enter(self, name: str, agent_type: str | None = None) -> Agent:
        if name not in self._agents:
            with _naming:
                unique = unused_name(name, _uses.setdefault(self.run, Counter()), MAX_NAMES)
            with _as_ordinary_kill():
                self._agents[name] = (
                    self._parent.spawn(unique, agent_type=agent_type or name).start()
                    if self._parent
                    else self.run.agent(unique, agent_type=agent_type or name)
                )
        return self._agents[name]

    def hand_off(self, name: str, text: str | None = None) -> None:
        with _never_raising():
            giver, self.agent = self.agent, self._enter(name)
            giver.handoff(self.agent.name, text)
            self.agent.accept()

    def pass_to(self, other: "Invocation | str", text: str | None) -> None:
        """A handoff to another invocation, which takes it, or to a name that nobody has."""
        with _never_raising():
            self.agent.handoff(other if isinstance(other, str) else other.agent, text)
            if not isinstance(other, str):
                other.agent.accept()

    def check(self) -> None:
        with _as_ordinary_kill():
            self.agent.check()

    @contextmanager
    def cancellable(
        self,
        is_due: Callable[[], bool] = lambda: True,
        members: Callable[[], Iterable["Invocation"]] = tuple,
    ) -> Iterator[None]:
        """A kill of it or of one of its `members` cancels the task, and leaves as `Killed`."""

        def killed() -> "Invocation | None":
            return next((one for one in (self, *members()) if one.agent.find_kill()), None)

        scope, error = self.agent.watch(lambda verdict: bool(killed())), None
        if scope:
            scope.is_due = is_due
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if scope and (verdict := scope.close(error)):
                with _as_ordinary_kill():
                    (killed() or self).agent.after_block(error, verdict)

    @property
    def awaits_model(self) -> bool:
        return self._model_calls > 0

    def check_model(self) -> None:
        """Raises Killed, or Blocked if a budget is spent."""
        with _as_ordinary_kill():
            self.agent.check_model_call()

    def before_model(self) -> None:
        self.check_model()
        self._count_model_call()

    async def abefore_model(self) -> None:
        with _as_ordinary_kill():
            await self.agent.acheck_model_call()
        self._count_model_call()

    def _count_model_call(self) -> None:
        self._overlapped = self._model_calls > 0
        self._model_calls += 1

    def after_model(
        self, text: str = "", calls_tools: bool = False, only_text: bool = False, **call: Any
    ) -> None:
        """Only text that comes with tool calls is a plan: a grader may rightly repeat "yes".

        `only_text` says that the reply holds nothing else, such as an image, so it may be blank.
        """
        if only_text and not calls_tools:
            call["text"] = text
        self._model_calls = max(self._model_calls - 1, 0)
        self.record_spend(**call)
        self.last_reply = text
        # Parallel branches of one graph say the same thing once each.
        if calls_tools and not self._overlapped:
            self.plan(text)

    def record_spend(self, **call: Any) -> None:
        with _never_raising():
            self.agent.llm_call(**call)

    def plan(self, text: str) -> None:
        """The calls that come with a blocked plan are judged on their own merits."""
        if text.strip():
            with _never_raising():
                try:
                    self.agent.plan(text)
                except Blocked as block:
                    self.note(str(block))

    def note(self, advice: str) -> None:
        self._notes.append(advice)

    def advice(self) -> str:
        """What the model has yet to be told, if anything."""
        blocks = (self.agent.refusal(*call) for call in _drain(self._tried))
        notes = [*_drain(self._notes), *(b.advice for b in blocks if b and b.action == "block")]
        return as_advice(notes + [warning.advice for warning in self.agent.warnings()])

    def begin_tool(self, name: str, args: object) -> ToolCall:
        with _as_tool_refusal():
            call = self.agent.tool(name, args).start()
        return self._began(call, name, args)

    async def abegin_tool(self, name: str, args: object) -> ToolCall:
        with _as_tool_refusal():
            call = await self.agent.tool(name, args).astart()
        return self._began(call, name, args)

    def _began(self, call: ToolCall, name: str, args: object) -> ToolCall:
        self._tried.append((name, args))
        with self.run.judge.lock:
            self._calls.add(call)
        return call

    def is_reporting(self, tool: str) -> bool:
        with self.run.judge.lock:
            return any(call.running and call.tool == tool for call in self._calls)

    def record_tool(self, name: str, args: object, **outcome: Any) -> None:
        with _never_raising():
            self.agent.tool_call(name, args, **outcome)

    @contextmanager
    def acting(self) -> Iterator[None]:
        token = current_reporter.set(self)
        try:
            yield
        finally:
            current_reporter.reset(token)

    def end(self, error: BaseException | None = None) -> None:
        if self.ended:
            return
        self.ended = True
        with _never_raising():
            if error is None and self.last_reply:
                self.agent.message(self._parent.name if self._parent else USER, self.last_reply)
        if self._owns_run:
            self.run.end(error)
        elif self._parent:
            for agent in self._agents.values():
                agent.end()
