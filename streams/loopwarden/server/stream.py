"""Verdicts, and grants of leases, as server-sent events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

import msgspec
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from loopwarden.model.approval import Approval
from loopwarden.model.lease import Grant
from loopwarden.model.verdict import ADVISORY, Verdict
from loopwarden.policy.manual_shadows import shadow_to_json
from loopwarden.policy.schema import Policy
from loopwarden.policy.wire import for_any_release
from loopwarden.server.access.callers import Caller
from loopwarden.server.access.views import policy_for, verdict_for, without_advisory
from loopwarden.server.hub import Update, VerdictHub

KEEP_ALIVE_SECONDS = 10.0
MAX_BACKLOG = 10_000
_FLUSH_SECONDS = 1.0
_MESSAGES_A_WRITE = 100
_CAUGHT_UP = b"event: caught_up\ndata: {}\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
# Without the second, nginx holds messages back.
_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


def policy_json(policy: Policy) -> dict[str, object]:
    manual_shadows = [shadow_to_json(shadow) for shadow in policy.manual_shadows]
    return {"version": policy.version, "toml": policy.text, "brakes": manual_shadows}


class VerdictStream(StreamingResponse):
    """What stands, then what is new. With `sync`, the policy and the caught-up mark too."""

    process: str | None = None

    def __init__(
        self,
        hub: VerdictHub,
        fleet: str | None,
        run: str | None,
        sync: bool,
        approvals: bool,
        knows_advisory: bool,
        reader: Caller,
        is_admitted: Callable[[], bool],
    ) -> None:
        super().__init__((), headers=_HEADERS, media_type="text/event-stream")
        self.fleet, self.run = fleet, run
        self._hub = hub
        self._sync = sync
        # A guard of 0.1.0 would enforce the advisory budgets, and show the model their warnings.
        self._hides_advisory = sync and approvals and not knows_advisory
        self._reader, self._is_admitted = reader, is_admitted
        self._wanted = {Verdict: True, Policy: sync, Approval: approvals}
        self._loop = asyncio.get_running_loop()
        self._backlog = deque[Update]()
        self._wake = asyncio.Event()
        self._deadline: asyncio.Timeout | None = None
        self._accepting = True

    def tell(self, news: Update) -> None:
        if len(self._backlog) >= MAX_BACKLOG:
            self.end()
        elif self._accepting and self._wanted[type(news)]:
            self._backlog.append(news)
            self._loop.call_soon_threadsafe(self._wake.set)

    def end(self) -> None:
        if self._accepting:
            self._accepting = False
            self._loop.call_soon_threadsafe(self._flush)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.body_iterator = self._body(*self._hub.join(self))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._deadline:
                    await super().__call__(scope, receive, send)
        finally:
            self._deadline = None
            self._hub.leave(self)

    def _flush(self) -> None:
        self._wake.set()
        if self._deadline:  # A reader that has stopped reading would block the last write for ever.
            self._deadline.reschedule(self._loop.time() + _FLUSH_SECONDS)

    async def _body(self, policy: Policy, standing: list[Verdict]) -> AsyncIterator[bytes]:
        for chunk in self._initial(policy, standing):
            if not self._is_admitted():
                return
            yield chunk
        keep_alive_at = self._loop.time() + KEEP_ALIVE_SECONDS
        while self._accepting or self._backlog:
            try:
                await asyncio.wait_for(self._wake.wait(), keep_alive_at - self._loop.time())
                self._wake.clear()
                chunks = self._chunks(self._backlog)
            except TimeoutError:
                chunks = iter([_KEEP_ALIVE])
            for chunk in chunks:
                if not self._is_admitted():
                    return
                if chunk:  # Other fleets' news wakes the stream too, and must not keep it silent.
                    yield chunk
                    keep_alive_at = self._loop.time() + KEEP_ALIVE_SECONDS

    def _initial(self, policy: Policy, standing: list[Verdict]) -> Iterator[bytes]:
        yield self._message(policy) if self._sync else _KEEP_ALIVE
        answers = self._hub.answers(self.fleet, self.run) if self._wanted[Approval] else ()
        yield from self._chunks(deque([*standing, *answers]))
        standing.clear()
        if self._sync:
            yield _CAUGHT_UP

    def _chunks(self, queue: deque[Update]) -> Iterator[bytes]:
        while count := min(len(queue), _MESSAGES_A_WRITE):
            yield b"".join(self._message(queue.popleft()) for _ in range(count))

    def _message(self, news: Update) -> bytes:
        fleets = self._reader.fleets
        if isinstance(news, Grant):
            return b"event: grant\ndata: %b\n\n" % msgspec.json.encode(news)
        if isinstance(news, Approval):
            if not self._reader.has(news.fleet):
                return b""
            return b"event: approval\ndata: %b\n\n" % msgspec.json.encode(news.to_json())
        if isinstance(news, Policy):
            policy = policy_for(fleets, news)
            shown = policy_json(without_advisory(policy) if self._hides_advisory else policy)
            shown["toml"] = for_any_release(str(shown["toml"]))
            return b"event: policy\ndata: %b\n\n" % msgspec.json.encode(shown)
        verdict = verdict_for(fleets, news)
        if verdict is None or (self._hides_advisory and ADVISORY in verdict.extra):
            return b""
        fields = verdict.to_json()
        if self._sync:
            fields["expires"] = news.expires
        return b"data: %b\n\n" % msgspec.json.encode(fields)


class GrantStream(VerdictStream):
    """The caught-up mark, then each new grant for one process."""

    def __init__(
        self,
        hub: VerdictHub,
        fleet: str,
        process: str,
        reader: Caller,
        is_admitted: Callable[[], bool],
    ) -> None:
        super().__init__(hub, fleet, None, False, False, True, reader, is_admitted)
        self.process = process
        self._wanted = {**dict.fromkeys(self._wanted, False), Grant: True}

    def _initial(self, policy: Policy, standing: list[Verdict]) -> Iterator[bytes]:
        yield _CAUGHT_UP
