"""CrewAI: `install(guard)` guards every crew, flow and agent in the process."""

import logging
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from crewai.events import LLMCallCompletedEvent, LLMCallFailedEvent, crewai_event_bus
from crewai.hooks import HookAborted, InterceptionPoint, LLMCallHookContext, ToolCallHookContext
from crewai.hooks.dispatch import register, unregister
from crewai.tools.tool_failure import detect_tool_failure
from crewai.types.usage_metrics import UsageMetrics

from loopwarden import Blocked, Guard, Killed
from loopwarden.adapters._invocation import Invocation, ToolRefused, outcome_of
from loopwarden.guard.calls import ToolCall
from loopwarden.model.providers import provider_id

__all__ = ["install"]

REPORT_SECONDS = 0.5
MAX_WORKERS = 1000
_FLUSH_SECONDS = 2.0
_FAILURE = re.compile(r"\s*(?:Error executing tool|I encountered an error|Tool not found)")
_THOUGHT = re.compile(r"(.*?)^\s*Action\s*:", re.DOTALL | re.MULTILINE)


class _Killed(HookAborted, Killed):
    """CrewAI swallows every other exception from a hook."""


class _Blocked(HookAborted, Blocked):
    pass


def _aborted(stop: Killed | Blocked) -> HookAborted:
    kind = _Killed if isinstance(stop, Killed) else _Blocked
    error = kind.__new__(kind, str(stop))
    vars(error).update(vars(stop), reason=str(stop), source="loopwarden")
    return error


@dataclass
class _Frame:
    """A kickoff or a tool call, and the agents that work within it."""

    invocation: Invocation | None
    outer: "_Frame | None" = None
    tool: str | None = None
    work: object = None
    call: ToolCall | None = None
    refusal: str | None = None
    workers: dict[tuple[str, str], Invocation] = field(default_factory=dict)


_frame: ContextVar[_Frame | None] = ContextVar("loopwarden_frame", default=None)
_installed = ExitStack()
_log = logging.getLogger("loopwarden.adapters")


def install(guard: Guard) -> ExitStack:
    """For the whole process, until the result is closed or its `with` block ends.

    Call it before the agents first run. A kill leaves `kickoff` as `Killed`, and a spent budget
    as `Blocked`.
    """
    _installed.close()
    hooks = _CrewHooks(guard)
    points: dict[InterceptionPoint, Any] = {
        InterceptionPoint.EXECUTION_START: hooks.begin,
        InterceptionPoint.EXECUTION_END: hooks.end,
        InterceptionPoint.POST_STEP: hooks.end_task,
        InterceptionPoint.PRE_MODEL_CALL: hooks.before_model,
        InterceptionPoint.POST_MODEL_CALL: hooks.after_model,
        InterceptionPoint.PRE_TOOL_CALL: hooks.before_tool,
        InterceptionPoint.POST_TOOL_CALL: hooks.after_tool,
    }
    for point, hook in zip(points, map(_loud, points.values()), strict=True):
        register(point, hook)
        _installed.callback(unregister, point, hook)
    crewai_event_bus.on(LLMCallCompletedEvent)(hooks.spend)
    _installed.callback(crewai_event_bus.off, LLMCallCompletedEvent, hooks.spend)
    crewai_event_bus.on(LLMCallFailedEvent)(hooks.fail)
    _installed.callback(crewai_event_bus.off, LLMCallFailedEvent, hooks.fail)
    _installed.callback(setattr, hooks, "active", False)
    return _installed


def _loud(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """CrewAI would hide that the guard has failed."""

    def loopwarden(context: Any) -> Any:
        try:
            return hook(context)
        except HookAborted:
            raise
        except Exception as error:
            _log.error("CrewAI is not guarded: %s raised %s", hook.__name__, type(error).__name__)
            raise

    return loopwarden


class _CrewHooks:
    def __init__(self, guard: Guard) -> None:
        self._guard, self.active = guard, True
        self._outside = _Frame(None)
        self._unreported: WeakKeyDictionary[Invocation, int] = WeakKeyDictionary()
        """Model calls that CrewAI's event bus has yet to tell of, from its own threads."""
        self._reported, self._bus_tells = threading.Condition(), False

    @property
    def _here(self) -> _Frame:
        return _frame.get() or self._outside

    def begin(self, context: Any) -> None:
        work = context.crew or context.flow
        name = getattr(work, "name", None) or ("crew" if context.crew else "flow")
        if self._here.work is work:  # Ctrl-C ended its last kickoff, which CrewAI doesn't announce
            _close(self._here, KeyboardInterrupt())
        try:
            invocation = Invocation(self._guard, name, None, self._here.invocation)
        except Killed as kill:
            raise _aborted(kill) from None
        _frame.set(_Frame(invocation, _frame.get(), work=work))

    def end(self, context: Any) -> None:
        if self._here.work is (context.crew or context.flow):
            crewai_event_bus.flush(_FLUSH_SECONDS)  # usage arrives on the bus's own threads
            _close(self._here, context.error)

    def end_task(self, context: Any) -> None:
        if invocation := self._here.workers.get(_key(context.agent, context.task)):
            invocation.end()

    def _worker(self, agent: Any, task: Any, fresh: bool = False) -> Invocation:
        frame, key = self._here, _key(agent, task)
        invocation = frame.workers.get(key)
        if invocation is None or invocation.ended or fresh:
            name, text = agent.role.strip(), getattr(task, "description", None)
            invocation = Invocation(self._guard, name, text, frame.invocation, open_ended=True)
            frame.workers[key] = invocation
            if len(frame.workers) > MAX_WORKERS:
                frame.workers.pop(next(iter(frame.workers))).end()
        return invocation

    def before_model(self, context: LLMCallHookContext) -> None:
        # An agent keeps the hooks that it first ran with.
        if not self.active:
            return
        try:
            invocation = self._here.invocation
            if context.executor:
                fresh = context.task is None and context.iterations == 0
                invocation = self._worker(context.agent, context.task, fresh)
            if invocation:
                invocation.check_model()
                self._count_unreported(invocation, 1)
        except (Killed, Blocked) as stop:
            raise _aborted(stop) from None
        if invocation and context.executor and (advice := invocation.advice()):
            context.messages.append({"role": "user", "content": advice})

    def after_model(self, context: LLMCallHookContext) -> None:
        invocation = self._here.workers.get(_key(context.agent, context.task))
        if invocation and context.executor and context.response:
            if thought := _THOUGHT.match(context.response):
                invocation.plan(thought[1].strip().removeprefix("Thought:").strip())
            else:
                invocation.last_reply = context.response

    def _caller(self, event: LLMCallCompletedEvent | LLMCallFailedEvent) -> Invocation | None:
        frame = self._here
        return frame.workers.get((event.agent_id or "", event.task_id or "")) or frame.invocation

    def spend(self, source: object, event: LLMCallCompletedEvent) -> None:
        if invocation := self._caller(event):
            # CrewAI renames each provider's counts, and alone knows which of them hold the cache.
            metrics = UsageMetrics.from_provider_dict(event.usage)
            usage = {**(event.usage or {}), **(metrics.model_dump() if metrics else {})}
            usage["total_tokens"] = (event.usage or {}).get("total_tokens")
            is_text = isinstance(event.response, str) and event.call_type.value == "llm_call"
            invocation.record_spend(
                model=event.model,
                finish_reason=getattr(event, "finish_reason", None),
                text=event.response if is_text else None,
                provider=provider_id(
                    getattr(source, "provider", None), getattr(source, "base_url", None)
                ),
                usage=usage,
                request=event.messages,
                reply=event.response,
            )
            self._count_unreported(invocation, -1)

    def fail(self, source: object, event: LLMCallFailedEvent) -> None:
        if invocation := self._caller(event):
            invocation.record_spend(model=event.model, error=event.error)
            self._count_unreported(invocation, -1)

    def _count_unreported(self, invocation: Invocation, change: int) -> None:
        with self._reported:
            self._unreported[invocation] = max(self._unreported.get(invocation, 0) + change, 0)
            self._bus_tells |= change < 0
            self._reported.notify_all()

    def _await_reports(self, invocation: Invocation) -> None:
        """A call that overtook its model call would be taken for part of the reply before."""
        with self._reported:
            if self._bus_tells:
                self._reported.wait_for(
                    lambda: not self._unreported.get(invocation), REPORT_SECONDS
                )
            self._unreported[invocation] = 0

    def before_tool(self, context: ToolCallHookContext) -> bool | None:
        frame = _Frame(None, _frame.get(), context.tool_name)
        try:
            if context.agent:
                frame.invocation = self._worker(context.agent, context.task)
                self._await_reports(frame.invocation)
                frame.call = frame.invocation.begin_tool(context.tool_name, context.tool_input)
        except (ToolRefused, Killed) as refusal:
            frame.refusal = str(refusal)
        _frame.set(frame)
        return False if frame.refusal else None

    def after_tool(self, context: ToolCallHookContext) -> str | None:
        """What it returns replaces CrewAI's own line for a refusal, which gives no reason."""
        frame = _frame.get()
        if frame is None or frame.tool != context.tool_name:
            return None  # another hook refused the call before ours saw it
        _leave(frame)
        result = context.tool_result or ""
        if frame.call and (_FAILURE.match(result) or detect_tool_failure(context.raw_tool_result)):
            frame.call.end(error=result)
        elif frame.call:
            frame.call.end(**outcome_of(result))
        return frame.refusal


def _leave(frame: _Frame) -> None:
    _frame.set(frame.outer)
    for invocation in list(frame.workers.values()):
        invocation.end()


def _close(frame: _Frame, error: BaseException | None) -> None:
    _leave(frame)
    if frame.invocation:
        frame.invocation.end(error)


def _key(agent: Any, task: Any) -> tuple[str, str]:
    return str(getattr(agent, "id", "")), str(getattr(task, "id", ""))
