"""The conversations of a guard whose own process talks to the model."""

import time
import weakref
from typing import Any, Self

from loopwarden.gateway.conversation import LiveConversation
from loopwarden.gateway.conversations import Conversations
from loopwarden.gateway.faults import Faults
from loopwarden.gateway.hiding import HiddenCalls
from loopwarden.gateway.runs import HeldRun
from loopwarden.gateway.store import Record, Store
from loopwarden.guard.calls import ToolCall
from loopwarden.guard.errors import Killed
from loopwarden.guard.guard import Guard, runtime_of
from loopwarden.guard.run import Run
from loopwarden.guard.values import UNSET, as_text
from loopwarden.model.bounded import Recent
from loopwarden.wire.loose import mapping, parsed
from loopwarden.wire.turns import ToolRequest, reads_as_error

SWEEP_SECONDS = 10
MAX_KILLS = 1000
MAX_AWAITED = 10_000


class _Conversations(Conversations):
    """Those inside one `with guard.run(...)`, or else those outside any."""

    def __init__(self, traffic: "OwnTraffic", run: Run | None) -> None:
        super().__init__(traffic.guard, traffic.store)
        self._process, self._kills = "this", traffic.kills
        if run:
            self.only = self.runs[run.name] = HeldRun(self.guard, run.name, run, is_named=True)

    def _is_ours(self, record: Record) -> bool:
        """A chat that goes on outside its block must not join a run that has ended."""
        return record.run == (self.only.name if self.only else record.id)

    def _retire(self, conversation: LiveConversation, may_end: bool = True) -> None:
        if killed := conversation.agent.killed:
            self._kills[conversation.record.id] = killed
        super()._retire(conversation, may_end)

    def end_all(self) -> None:
        with self.lock:
            for conversation in list(self._live.values()):
                self.forget(conversation)


class OwnTraffic:
    def __init__(self, guard: Guard) -> None:
        self.guard, self.faults, self.hiding = guard, Faults(), HiddenCalls()
        self.runtime, self.store = runtime_of(guard), Store(None, self.faults)
        self.kills = Recent[str, Killed](MAX_KILLS)
        """By conversation, for those whose runs have ended."""
        self._outside = _Conversations(self, None)
        self._all = weakref.WeakSet([self._outside])
        self._awaited = Recent[ToolCall, tuple[ToolRequest, Run | None]](MAX_AWAITED)
        self._lock, self._swept = self.runtime.judge.lock, time.monotonic()
        weakref.finalize(self, self.store.close).atexit = False

    def conversations(self, run: Run | None) -> Conversations:
        if run is None:
            return self._outside
        with self._lock:
            if not isinstance(found := run.conversations, _Conversations):
                found = run.conversations = _Conversations(self, run)
                self._all.add(found)
            return found

    def await_calls(self, conversation: LiveConversation, run: Run | None) -> None:
        """The program is about to run them."""
        with self._lock:
            for call in [call for call in self._awaited if not call.running]:
                del self._awaited[call]
            for request, call in conversation.open:
                self._awaited[call] = request, run

    def take_over(self, tool: str, args: dict[str, Any], usd: float | None) -> ToolCall | None:
        """For a function with `@guard.tool`: the call that a model asked for, if this is one."""
        current = self.guard.current_run()
        # Another call must not get by on this one's approval.
        is_restricted = tool in self.runtime.judge.settings.tools

        def likeness(call: ToolCall) -> tuple[bool, bool]:
            request, run = self._awaited[call]
            if not call.running or current not in (None, run):
                return False, False
            asked = mapping(parsed(request.args))
            is_same = all(args.get(key, UNSET) == asked[key] for key in asked)
            if is_restricted and not (is_same and request.tool == tool):
                return False, False
            return request.tool == tool, is_same and bool(asked)

        with self._lock:
            call = max(self._awaited, key=likeness, default=None)
            if call is None or not any(likeness(call)):
                return None
            del self._awaited[call]
        return _TakenOver(call, usd)

    def keep_up(self) -> None:
        with self.faults.passing("upkeep"):
            if time.monotonic() - self._swept > SWEEP_SECONDS:
                self._swept = time.monotonic()
                with self._lock:
                    everyone = list(self._all)
                for conversations in everyone:
                    conversations.sweep()
                self.store.prune()

    def close(self) -> None:
        with self.faults.passing("upkeep"):
            self.runtime.clean_up()  # Charges the streams that were dropped.
            self._outside.end_all()


class _TakenOver(ToolCall):
    """Ends the call that began when the model asked for it. The function knows best how it went."""

    def __init__(self, call: ToolCall, reserve_usd: float | None) -> None:
        super().__init__(call.agent, call.tool, None, reserve_usd)
        self._call = call

    def start(self) -> Self:
        admission = self._call.reserve(self._reserve_usd)
        self._call.go_on(admission.wait() if admission else None)
        return self

    async def astart(self) -> Self:
        admission = self._call.reserve(self._reserve_usd)
        self._call.go_on(await admission.await_() if admission else None)
        return self

    def end(
        self, result: object = UNSET, *, error: object = None, retry_after: float | None = None
    ) -> None:
        if error is None and reads_as_error(text := as_text(self.result) or ""):
            error = text
        self._call.end(UNSET if error else self.result, error=error)

    def abandon(self) -> None:
        self._call.abandon()
