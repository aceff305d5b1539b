"""Delivers one receiver's alerts on a thread of its own, so that a dead one delays no other."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import httpx

from loopwarden.client.addresses import is_loopback
from loopwarden.model.clock import Clock
from loopwarden.model.times import MINUTE
from loopwarden.runtime.backoff import Backoff
from loopwarden.runtime.sqlite import StorageFailed
from loopwarden.server.alerts.message import Alert
from loopwarden.server.alerts.outbox import AlertOutbox
from loopwarden.server.alerts.receivers import Receiver

TIMEOUT_SECONDS = 15.0
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0
LONGEST_RETRY_AFTER_SECONDS = 3600.0
POSTPONE_FOR = 5 * MINUTE
TRIES_BEFORE_POSTPONING = 5
_IDLE_SECONDS = 5.0
_GONE = 410
_THREAD = "loopwarden-sender"

_log = logging.getLogger(__name__)
# At its info level httpx logs each URL, and these are secrets.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != _THREAD)


class DeliveryFailure(NamedTuple):
    cause: str
    status: int | None = None
    retry_after: float = 0.0


class AlertSender:
    def __init__(self, receiver: Receiver, outbox: AlertOutbox, clock: Clock) -> None:
        self.receiver = receiver
        self.delivered = 0
        self.problem: str | None = None
        self._outbox = outbox
        self._clock = clock
        self._backoff = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        self._wake = threading.Event()
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, name=_THREAD, daemon=True)
        self.thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()

    def _run(self) -> None:
        receiver = self.receiver
        proxied = not is_loopback(receiver.url.host)
        with httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=proxied) as http:
            while not self._stopped.is_set():
                self._wake.clear()
                try:
                    if alerts := self._outbox.due(receiver.key, self._clock(), receiver.max_batch):
                        self._stopped.wait(self._deliver(http, alerts))
                    else:
                        self._wake.wait(_IDLE_SECONDS)
                except StorageFailed as error:
                    if not self._stopped.is_set():
                        self._report(str(error))
                    self._stopped.wait(LONGEST_PAUSE_SECONDS)

    def _deliver(self, http: httpx.Client, alerts: Sequence[Alert]) -> float:
        """Returns the seconds to pause for."""
        failure = self._post(http, alerts)
        if failure is None:
            self._outbox.remove(self.receiver.key, alerts)
            self.delivered += len(alerts)
            self._backoff.reset()
            self._report(None)
            return self.receiver.pause_seconds
        if failure.status == _GONE:
            self._report("it answered 410 Gone, and gets no more until the server restarts")
            self._stopped.set()
            return 0.0
        self._report(f"{failure.cause}; its alerts are kept and tried again")
        pause = self._backoff.next_pause()
        is_stuck = self._backoff.failures % TRIES_BEFORE_POSTPONING == 0
        if failure.status not in (None, 429) and is_stuck:
            # The receiver may refuse only these, and take others.
            self._outbox.postpone(self.receiver.key, alerts, self._clock() + POSTPONE_FOR)
        return max(pause, failure.retry_after)

    def _post(self, http: httpx.Client, alerts: Sequence[Alert]) -> DeliveryFailure | None:
        body, headers = self.receiver.request(alerts, self._clock())
        headers |= {"content-type": "application/json", "user-agent": "loopwarden"}
        try:
            # As a stream, since the answer's body is of no interest and may be endless.
            with http.stream("POST", self.receiver.url, content=body, headers=headers) as answer:
                status = answer.status_code
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            return DeliveryFailure(f"it can't be reached ({type(error).__name__})")
        if answer.is_success:
            return None
        wait = 0.0
        with suppress(ValueError):
            wait = min(int(answer.headers.get("retry-after", "")), LONGEST_RETRY_AFTER_SECONDS)
        return DeliveryFailure(f"it answered {status}", status, wait)

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            _log.warning("alerts to %s: %s", self.receiver.name, problem or "it takes them again")
        self.problem = problem
