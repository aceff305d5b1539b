"""A thread that copies a log into the archive.

It pulls, so a slow or absent archive leaves records in the log, and holds up nothing else.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from loopwarden.archive.database import describe
from loopwarden.archive.store import MAX_INSERT_EVENTS, Archive
from loopwarden.archive.waste import WasteMarker
from loopwarden.model.clock import now_ms
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.verdict import Verdict
from loopwarden.policy.schema import Policy
from loopwarden.runtime.backoff import Backoff

FEW_EVENTS = 100
GATHER_SECONDS = 0.5
"""For which records gather, since each insert costs a part on disk."""
UNWATCHED_SECONDS = 60.0
UNWATCHED_RECORDS = 1000
"""While nobody reads, records gather up to these. An insert's fixed cost is a tenth of a second."""
WATCHED_SECONDS = 30.0
"""After a read, for which the next is expected."""
MAX_RETRY_SECONDS = 10.0

log = logging.getLogger("loopwarden.archive")


@dataclass(frozen=True, slots=True)
class ArchiveBatch:
    events: Sequence[ArchivedEvent] = ()
    verdicts: Sequence[Verdict] = ()
    policy: Policy | None = None
    position: Any = None
    """The source's own mark, handed back in `commit`."""
    drained: bool = False
    """The read reached the end of the log, which an empty batch says too."""

    @property
    def empty(self) -> bool:
        return not (self.events or self.verdicts or self.policy) and self.position is None


class ArchiveSource(Protocol):
    """Called only on the follower's thread, and again if it raises."""

    def read(self, limit: int) -> ArchiveBatch:
        """The records after those read before. An empty batch says that there are no more now."""

    def unread(self) -> int:
        """About how many records come after those read before."""

    def commit(self, batch: ArchiveBatch) -> None:
        """The batch is stored."""


class Follower:
    def __init__(self, archive: Archive, source: ArchiveSource, sole_reader: bool = False) -> None:
        """With `sole_reader`, whoever reads the archive calls `before_reading` or `catch_up`."""
        self.problem: str | None = None
        self._archive = archive
        self._source = source
        self._waste = WasteMarker()
        self._batch: ArchiveBatch | None = None
        self._read_at = 0
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._stopping = False
        self._sole_reader = sole_reader
        self._watched_until = 0.0
        self._gathering_long = False
        self._drained = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="archive", daemon=True)
        self._thread.start()

    @property
    def behind(self) -> float:
        """Seconds since it last reached the end of the log, or let a few records gather unread."""
        return time.monotonic() - self._drained

    def before_reading(self, timeout: float) -> None:
        """Stores what was left to gather because nobody was reading."""
        with self._changed:
            self._watched_until = time.monotonic() + WATCHED_SECONDS
            if self._gathering_long:
                self.catch_up(timeout)
                self._gathering_long = False

    def catch_up(self, timeout: float) -> bool:
        """Wait until all that the source holds now is stored."""
        with self._changed:
            self._watched_until = time.monotonic() + WATCHED_SECONDS
            self._asked += 1
            ticket = self._asked
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._answered >= ticket, timeout)

    def stop(self, timeout: float = 10) -> None:
        """Store what is left if that is possible in time. The rest stays in the log."""
        if not self._thread.is_alive():
            return
        deadline = time.monotonic() + timeout
        if self.problem is None:
            self.catch_up(timeout)
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        backoff = Backoff(longest=MAX_RETRY_SECONDS)
        while not self._stopping:
            try:
                self._step()
                backoff.reset()
            except Exception as error:
                self._note(describe(error))
                with self._changed:
                    self._changed.wait_for(lambda: self._stopping, backoff.next_pause())

    def _step(self) -> None:
        # Only a read that begins after a request can show that the request is met.
        asked = self._asked
        if self._batch is None:
            self._read_at = now_ms()
            read = self._source.read(MAX_INSERT_EVENTS)
            self._batch = replace(read, events=self._waste.marked(read.events, read.policy))
        batch = self._batch
        if not batch.empty:
            if batch.policy:
                quiet_until = self._read_at if batch.drained else 0
                first = min((item.arrival for item in batch.events), default=quiet_until)
                self._archive.store_policy(batch.policy, first)
            self._archive.insert_events(batch.events)
            self._archive.insert_verdicts(batch.verdicts)
            self._source.commit(batch)
        self._batch = None
        self._note(None)
        if batch.empty or batch.drained:
            with self._changed:
                self._answered, self._drained = asked, time.monotonic()
                self._changed.notify_all()
                unwatched = self._sole_reader and self._drained >= self._watched_until
                self._gathering_long = unwatched
            if unwatched:
                self._rest()
            else:
                self._gather(GATHER_SECONDS)
        elif 0 < len(batch.events) < FEW_EVENTS:
            self._gather(GATHER_SECONDS)

    def _rest(self) -> None:
        until = time.monotonic() + UNWATCHED_SECONDS
        while not self._gather(2 * GATHER_SECONDS) and time.monotonic() < until:
            if self._source.unread() >= UNWATCHED_RECORDS:
                return
            self._drained = time.monotonic()

    def _gather(self, seconds: float) -> bool:
        """True if it was cut short."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._stopping or self._asked > self._answered, seconds
            )

    def _note(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("archiving is held up, and will be tried again: %s", problem)
        elif self.problem and not problem:
            log.info("archiving goes on")
        self.problem = problem
