"""Picks the verdicts and approvals that should alert, and queues them for each receiver."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

from loopwarden.model.approval import Approval
from loopwarden.model.clock import Clock
from loopwarden.model.erasure import is_erased
from loopwarden.model.standing import issued_at
from loopwarden.model.times import DAY
from loopwarden.model.verdict import ADVISORY, Verdict
from loopwarden.runtime.sqlite import StorageFailed
from loopwarden.server.alerts.message import approval_alert, incident_alert, with_text_of
from loopwarden.server.alerts.outbox import AlertOutbox
from loopwarden.server.alerts.receivers import APPROVAL, AlertSettings
from loopwarden.server.alerts.sender import AlertSender

MAX_UNWRITTEN = 100_000
REMEMBER_FOR = DAY
"""Past the end of what an alert is about."""
PRUNE_SECONDS = 10.0
_WRITE_BATCH = 500
_LAST_TRY_SECONDS = 1.0

Alertable = Verdict | Approval
_log = logging.getLogger(__name__)


class Alerter:
    def __init__(self, settings: AlertSettings, folder: Path, clock: Clock) -> None:
        self.given_up = 0
        self.queued: dict[str, int] = {}
        """By `Receiver.key`, as of the last second."""
        self._triggers = settings.triggers
        self._clock = clock
        self._outbox = AlertOutbox(folder, clock())
        self._unwritten = deque[Alertable]()
        self._wake = threading.Event()
        self._closed = False
        self._pruned = 0.0
        self.senders = [AlertSender(each, self._outbox, clock) for each in settings.receivers]
        self._thread = threading.Thread(target=self._run, name="loopwarden-alerts", daemon=True)
        self._thread.start()

    def tell(self, item: Alertable) -> None:
        """From any thread. It never waits."""
        if not self._is_wanted(item):
            return
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self.given_up += 1
        else:
            self._unwritten.append(item)
            self._wake.set()

    def catch_up(self, standing: Iterable[Alertable]) -> None:
        """Makes up for a crash or an outage. What is older than the outbox is skipped."""
        for item in standing:
            began = item.asked if isinstance(item, Approval) else issued_at(item)
            if began >= self._outbox.created:
                self.tell(item)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        for sender in self.senders:
            sender.stop()
        deadline = time.monotonic() + _LAST_TRY_SECONDS
        for sender in self.senders:
            sender.thread.join(max(0, deadline - time.monotonic()))
        self._outbox.close()

    def _is_wanted(self, item: Alertable) -> bool:
        if isinstance(item, Approval):
            return item.status == "waiting" and APPROVAL in self._triggers
        asks_for_budget = ADVISORY in item.extra and ADVISORY in self._triggers
        by_rule = (item.rule in self._triggers or asks_for_budget) and item.action != "lift"
        return not item.shadow and (by_rule or item.action in self._triggers)

    def _run(self) -> None:
        closed = failing = False
        while not closed:
            self._wake.wait(1.0)
            self._wake.clear()
            closed = self._closed
            try:
                while self._unwritten:
                    self._write(list(islice(self._unwritten.copy(), _WRITE_BATCH)))
                self._prune()
                failing = False
            except StorageFailed as error:
                if not failing:
                    _log.warning("alerts are held in memory: %s", error)
                failing = True

    def _write(self, batch: list[Alertable]) -> None:
        outbox, now = self._outbox, self._clock()
        receivers = [sender.receiver.key for sender in self.senders]
        with outbox.transaction():
            for item in batch:
                if isinstance(item, Approval):
                    outbox.add(approval_alert(item, now), receivers, now, item.until + REMEMBER_FOR)
                elif is_erased(item):
                    outbox.rewrite(item.incident, partial(with_text_of, item))
                elif (is_known := outbox.knows(item.incident)) or item.action != "lift":
                    ends = max(now, item.expires or item.until or 0) + REMEMBER_FOR
                    outbox.add(incident_alert(item, not is_known, now), receivers, now, ends)
        for _ in batch:
            self._unwritten.popleft()
        for sender in self.senders:
            sender.wake()

    def _prune(self) -> None:
        if time.monotonic() - self._pruned > PRUNE_SECONDS:
            self._pruned = time.monotonic()
            if lost := self._outbox.prune(self._clock()):
                self.given_up += lost
                _log.warning("%d alerts were given up: too old, or too many were queued", lost)
        self.queued = self._outbox.counts()
