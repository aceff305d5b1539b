"""Gets a person's answer to one exact call, from the server or from a callback."""

import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any, NamedTuple

from loopwarden.guard.judge import LocalJudge, log
from loopwarden.model.approval import PERSON, Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.event import Event
from loopwarden.model.jsontext import from_text, to_text
from loopwarden.model.times import SECOND, format_duration

POLL_SECONDS = 0.05
CONFIRM_SECONDS = 5.0
APPROVER = "approver"


class CallToApprove(NamedTuple):
    run: str
    agent: str
    tool: str
    args: Any


Approver = Callable[[CallToApprove], bool | Awaitable[bool | None] | None]


class Approvals:
    def __init__(self, judge: LocalJudge, approver: Approver | None, timeout: float) -> None:
        self._judge, self._approver, self._timeout = judge, approver, timeout
        self._open: dict[str | None, tuple[Event, Future[str | None]]] = {}

    def ask(self, request: Event, check: Callable[[], None]) -> str | None:
        """Why the call is denied, or None. `check` raises if the agent is killed meanwhile."""
        denial = self._send(request)
        try:
            if approver := self._approver:
                import asyncio

                _in_thread(lambda: asyncio.run(self._consult(approver, request)))
            deadline = time.monotonic() + self._timeout
            while not wait([denial], POLL_SECONDS).done and time.monotonic() < deadline:
                check()
        finally:
            self._time_out(request)
        return denial.result()

    async def aask(self, request: Event) -> str | None:
        import asyncio

        denial, approver = self._send(request), self._approver
        consulting = asyncio.create_task(self._consult(approver, request)) if approver else None
        try:
            if not denial.done():
                await asyncio.wait([asyncio.wrap_future(denial)], timeout=self._timeout)
        finally:
            self._time_out(request)
            if consulting:
                consulting.cancel()
        return denial.result()

    def take(self, answer: Approval) -> None:
        request, _ = self._open.get(answer.request, (None, None))
        if request and answer.run == request.run and answer.status != "waiting":
            why = f": {answer.why}" if answer.why else ""
            denial = f"{answer.by or 'a person'} denied it{why}"
            if answer.status == "withdrawn":
                denial = "nobody answered in time"
            self._settle(request, None if answer.status == "granted" else denial, answer.to_event())

    def _send(self, request: Event) -> Future[str | None]:
        request.data = to_text({"timeout": self._timeout})
        denial = Future[str | None]()
        self._open[request.id] = request, denial
        self._judge.record(request)
        if self._judge.buffer is None and not self._approver:
            log.warning("%s needs approval: give the Guard a url or an approver", request.tool)
            self._settle(request, "there is nobody to ask")
        return denial

    def _time_out(self, request: Event) -> None:
        waited = format_duration(round(self._timeout * SECOND))
        self._settle(request, f"nobody answered within {waited}")

    def _settle(
        self, request: Event, denial: str | None, answer: Event | None = None, send: bool = False
    ) -> None:
        """The first answer is final."""
        with self._judge.lock:
            if found := self._open.pop(request.id, None):
                if answer:
                    self._judge.record(answer, send)
                found[1].set_result(denial)

    async def _consult(self, approver: Approver, asked: Event) -> None:
        import asyncio

        call = CallToApprove(
            asked.run, asked.agent, asked.tool or "", from_text(asked.args or "null")
        )
        try:
            reply = await asyncio.wrap_future(_in_thread(lambda: approver(call)))
            reply = await reply if isinstance(reply, Awaitable) else reply
        except Exception:
            log.exception("The approver failed")
            self._settle(asked, "asking a person failed")
            return
        if self._judge.buffer is None:
            denial = None if reply is True else "a person denied it"
            self._settle(asked, denial, _answer(asked, reply is True))
        elif reply is True:
            await self._propose_grant(asked)
        elif reply is not None:
            self._settle(asked, "a person denied it", _answer(asked, False), send=True)

    async def _propose_grant(self, asked: Event) -> None:
        """It holds once the pipeline confirms it. One that refused it would kill for the call."""
        import asyncio

        with self._judge.lock:
            if asked.id in self._open and self._judge.buffer is not None:
                self._judge.buffer.put(_answer(asked, True))
        await asyncio.sleep(CONFIRM_SECONDS)
        if asked.id in self._open:
            log.warning(
                "The approver has granted %s, but the pipeline has not confirmed that, so the call "
                "waits. With tokens or a signing key only an operator can grant, and over Kafka "
                "`serve --kafka` must be running",
                asked.tool,
            )


def _answer(asked: Event, granted: bool) -> Event:
    answer = Event(kind="approval", fleet=asked.fleet, run=asked.run, agent=PERSON, ts=now_ms())
    answer.id, answer.ref, answer.to = f"{asked.id}-answer", asked.id, asked.agent
    answer.status, answer.data = "granted" if granted else "denied", to_text({"by": APPROVER})
    return answer


def _in_thread(work: Callable[[], object]) -> Future[object]:
    """A daemon, since an approver that waits in `input()` can't be made to return."""
    result = Future[object]()

    def call() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=copy_context().run, args=(call,), daemon=True).start()
    return result
