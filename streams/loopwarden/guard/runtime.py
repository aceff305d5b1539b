"""A guard's threads, and what becomes of them at a fork and at exit."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from loopwarden.guard.approvals import Approvals
from loopwarden.guard.health import TICK_SECONDS
from loopwarden.guard.judge import LocalJudge, log
from loopwarden.guard.link import Address, PipelineLink

FIRST_CONTACT_SECONDS = 5.0
FLUSH_SECONDS = 5.0

_live: set[Runtime] = set()
_forking: list[Runtime] = []
_inherited: list[object] = []
"""A parent's connections. Cleaning them up in the child would disturb the parent's."""


class Traffic(Protocol):
    """What guarded clients of a model's API report."""

    def take_over(self, tool: str, args: dict[str, Any], usd: float | None) -> Any:
        """The `ToolCall` that a model asked for, if a decorated function is about to make it."""

    def keep_up(self) -> None: ...

    def close(self) -> None: ...


class Runtime:
    """Refers to no `Guard`, so that one that is dropped can be collected, and its threads end."""

    def __init__(
        self, judge: LocalJudge, approvals: Approvals, address: Address | None, fail_closed: bool
    ) -> None:
        self.judge, self.approvals, self.fail_closed = judge, approvals, fail_closed
        self.ready = False
        self.abandoned = False
        self.pending_cleanup: deque[Callable[[], object]] = deque()
        """For the next tick, from finalizers, which may run in the middle of anything."""
        self.traffic: Callable[[], Traffic | None] = lambda: None
        """A weak reference."""
        self._address = address
        self.link: PipelineLink | None = None
        self._started = False
        self._deadline = 0.0
        self._closed = threading.Event()
        self.start()
        _live.add(self)

    def start(self) -> None:
        judge = self.judge
        with judge.lock:
            if self._started or self._closed.is_set():
                return
            if self._address and judge.buffer is not None:
                self.link = PipelineLink(
                    self._address, judge, judge.buffer, self.approvals, self.fail_closed
                )
                self._watch_exit()
            self._started, self.ready = True, self.link is None
            self._deadline = time.monotonic() + FIRST_CONTACT_SECONDS
            threading.Thread(target=self._tick, name="loopwarden-timers", daemon=True).start()

    def _watch_exit(self) -> None:
        if self._address and "multiprocessing.util" in sys.modules:
            _flush_when_child_ends()

    def get_ready(self) -> None:
        """Wait, once, to learn what stands."""
        self._watch_exit()
        if not self.ready:
            self.start()
            if self.link:
                answered = self.link.first_contact.wait(self._deadline - time.monotonic())
                if not (answered or self.ready):
                    log.warning(
                        "Judging alone, without the pipeline's policy and budgets, until it answers"
                    )
                if self.fail_closed and self.judge.following:
                    # A worker that has just started takes a moment to show.
                    self.link.first_healthy.wait(self._deadline - time.monotonic())
            self.ready = True

    async def aget_ready(self) -> None:
        if not self.ready:
            import asyncio

            await asyncio.to_thread(self.get_ready)

    def flush(self, timeout: float) -> bool:
        self.judge.flush_start()
        return self.judge.buffer is None or self.judge.buffer.drain(timeout)

    def close(self) -> None:
        if not self._closed.is_set():
            if traffic := self.traffic():
                traffic.close()
            self.flush(FLUSH_SECONDS)
            if self.link:
                self.link.leases.give_back()
            self._closed.set()
            _live.discard(self)
            if self.link:
                self.link.close()
            self.judge.following = False

    def abandon(self) -> None:
        self.abandoned = True

    def clean_up(self) -> None:
        while self.pending_cleanup:
            self.pending_cleanup.popleft()()

    def _tick(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            if self.abandoned:
                self.close()
                return
            try:
                self.clean_up()
                self._keep_up_traffic()
                self.judge.tick()
                if self.link:
                    self.link.report()
            except Exception:
                log.exception("The guard's timers failed")

    def _keep_up_traffic(self) -> None:
        """In a frame of its own, so that the timers' thread doesn't keep the guard alive."""
        if traffic := self.traffic():
            traffic.keep_up()

    def reset_in_child(self) -> None:
        """Threads start again at the next call, since most children only go on to `exec`."""
        _inherited.append(self.link)
        self.link, self._started, self.ready = None, False, False
        self._closed = threading.Event()
        self.judge.reset_in_child()


def _close_all() -> None:
    for runtime in list(_live):
        runtime.close()


def _flush_when_child_ends() -> None:
    """A child of `multiprocessing` runs no `atexit`, and a pool ends its workers by SIGTERM."""
    import multiprocessing.util

    global _finalized_in
    # Unlike `parent_process`, the name is set before a spawned child imports its main module.
    process = multiprocessing.current_process()
    if process.name == "MainProcess" and not multiprocessing.parent_process():
        return
    if _finalized_in != os.getpid():
        _finalized_in = os.getpid()

        def finalize(close: Callable[[], None]) -> None:
            multiprocessing.util.Finalize(None, close, exitpriority=0)

        finalize(_close_all)
        # A fork server's child clears its finalizers after that import.
        multiprocessing.util.register_after_fork(_close_all, finalize)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _flush_and_terminate)


def _flush_and_terminate(number: int, frame: object) -> None:
    """It may have interrupted a judge half way through an event, so it leaves the judges alone."""
    signal.signal(number, signal.SIG_DFL)
    try:
        deadline = time.monotonic() + FLUSH_SECONDS
        for runtime in list(_live):
            if runtime.link and runtime.judge.buffer:
                runtime.judge.buffer.drain(deadline - time.monotonic())
                runtime.link.give_up()
                runtime.link.leases.give_back(in_signal_handler=True)
    finally:
        signal.raise_signal(number)


def _before_fork() -> None:
    """No judge may be half way through an event when its memory is copied."""
    _fork_lock.acquire()
    _forking[:] = _live
    for runtime in _forking:
        if runtime.link:  # Nor may its threads be half way through importing a client.
            runtime.get_ready()
    for runtime in _forking:
        runtime.judge.lock.acquire()


def _after_fork(child: bool) -> None:
    for runtime in _forking:
        if child:
            runtime.reset_in_child()
        else:
            runtime.judge.lock.release()
    _forking.clear()
    _fork_lock.release()


_finalized_in = 0
_fork_lock = threading.Lock()
atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
