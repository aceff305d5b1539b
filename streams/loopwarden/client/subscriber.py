"""For an orchestrator that runs no guard, and only listens to verdicts."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from loopwarden.client import CAUGHT_UP, connect
from loopwarden.client.replica import Outage, replicate
from loopwarden.model.errors import Refused, cause_of
from loopwarden.model.event import DEFAULT, Event
from loopwarden.model.verdict import Verdict
from loopwarden.wire.senders import HARNESS

log = logging.getLogger("loopwarden.subscriber")

MAX_UNREAD = 10_000


class Subscriber:
    """Iterate, with `for` or `async for`: the verdicts that stand, then each new one, once each.

    It reconnects until it is closed, and makes up the lifts that it missed meanwhile.
    """

    def __init__(
        self,
        url: str,
        *,
        fleet: str | None = None,
        run: str | None = None,
        namespace: str | None = None,
        token: str | None = None,
    ) -> None:
        namespace = namespace or os.environ.get("LOOPWARDEN_NAMESPACE") or "loopwarden"
        self._client = connect(url, namespace, token)
        self._fleet, self._run = fleet, run
        self._unread: deque[Verdict] = deque()
        self._refusal: Refused | None = None
        self._changed = threading.Condition()
        self._wakers: set[Callable[[], object]] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="loopwarden-subscriber", daemon=True).start()

    def ack(self, verdict: Verdict, *, run: str | None = None) -> None:
        """Say that the verdict was obeyed. `run` says where, for one that covers many runs."""
        fleet, run = verdict.fleet or self._fleet, verdict.run or run or self._run
        ack = Event(kind="ack", fleet=fleet or DEFAULT, run=run or DEFAULT, ref=verdict.id)
        ack.id, ack.agent = f"ack-{verdict.id}", HARNESS
        self._client.send([ack])

    async def aack(self, verdict: Verdict, *, run: str | None = None) -> None:
        await asyncio.to_thread(self.ack, verdict, run=run)

    def close(self) -> None:
        """Ends the iteration. Any thread may call it."""
        with self._changed:
            self._closed.set()
            self._wake()
        self._client.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Verdict:
        with self._changed:
            while not (verdict := self._take(StopIteration)):
                self._changed.wait()
            return verdict

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Verdict:
        """Cancelling it loses no verdict."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        while True:
            with self._changed:
                if verdict := self._take(StopAsyncIteration):
                    return verdict
                changed.clear()
                self._wakers.add(wake := lambda: loop.call_soon_threadsafe(changed.set))
            try:
                await changed.wait()
            finally:
                with self._changed:
                    self._wakers.discard(wake)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _take(self, end: type[Exception]) -> Verdict | None:
        if self._closed.is_set():
            raise end
        if self._unread:
            self._changed.notify_all()
            return self._unread.popleft()
        if self._refusal:
            raise self._refusal
        return None

    def _follow(self) -> None:
        was_up = False
        for item in replicate(lambda: self._client.follow(self._fleet, self._run), self._closed):
            if isinstance(item, Verdict):
                self._offer(item)
            elif item is CAUGHT_UP:
                was_up = True
            elif isinstance(item, Outage):
                if isinstance(error := item.error, Refused) and not was_up:
                    with self._changed:  # A wrong address or token: retrying would only hide it.
                        self._refusal = error
                        self._wake()
                    return
                if item.is_new:
                    log.warning("Trying again: %s", cause_of(error))

    def _offer(self, verdict: Verdict) -> None:
        with self._changed:
            while len(self._unread) >= MAX_UNREAD and not self._closed.is_set():
                self._changed.wait()
            self._unread.append(verdict)
            self._wake()

    def _wake(self) -> None:
        self._changed.notify_all()
        for wake in self._wakers:
            with suppress(RuntimeError):  # Its loop is closed.
                wake()
