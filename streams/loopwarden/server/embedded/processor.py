"""Feeds the Engine from the log, and picks up after a crash exactly where it was."""

import logging
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress

from loopwarden.detect import Engine, Write
from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import ApprovalBook
from loopwarden.model.clock import Clock, now_ms
from loopwarden.model.lease import Grant
from loopwarden.model.lifts import to_lift
from loopwarden.model.verdict import Verdict
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.manual_shadows import with_shadow, with_shadows
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.runtime.metrics import count_evictions
from loopwarden.runtime.sqlite import StorageFailed
from loopwarden.server.embedded.records import Entry, LogRecord, unpack_shadows
from loopwarden.server.embedded.store import EventLog

REPLAY_BATCH = 5000
MAX_KNOWN_FLEETS = 10_000

Listener = Callable[[Verdict | Policy | Approval | Grant], None]

_log = logging.getLogger(__name__)


class LogProcessor:
    """For one thread at a time. An entry is on the disk before the Engine sees it, so all that
    follows from it can be worked out again; a checkpoint only shortens that replay."""

    def __init__(self, store: EventLog, clock: Clock = now_ms) -> None:
        self.clock = clock
        self.listener: Listener = lambda news: None
        self.on_verdict: Callable[[int], None] = lambda arrival: None
        self.failures = 0
        self._store = store
        self._unsaved_verdicts: list[tuple[int, Verdict]] = []
        self._unsaved_state: dict[object, Write] = {}
        marks = store.marks()
        self.offset = marks.checkpoint
        self.policy = with_shadows(parse_policy(marks.policy), unpack_shadows(marks.manual_shadows))
        self.approvals = ApprovalBook()
        self._unsaved_approvals: list[Approval] = []
        for approval in store.approvals():
            self.approvals.add(approval)
        self._engine = Engine(self.policy)
        self._fleets: set[str] = set()
        self._engine.restore(map(self._noting_fleet, store.checkpointed()))
        while records := store.records_after(self.offset, REPLAY_BATCH):
            self._process(records)
        self._lift_orphans(marks.checkpoint)

    @property
    def size(self) -> int:
        return self._engine.size

    def verdicts(self) -> list[Verdict]:
        """In order, with repeats and lifts. Every one that stands is among them."""
        return [v for _, v in (*self._store.verdicts_after(0), *self._unsaved_verdicts)]

    def has_seen(self, fleet: str, run: str | None, agent: str | None) -> bool:
        """It only looks keys up, so any thread may ask."""
        if run is None:
            return fleet in self._fleets
        return self._engine.has_seen(fleet, run, agent)

    def append(self, entries: Sequence[Entry]) -> None:
        """Store all of them and judge them, or raise `StorageFailed` and do neither."""
        arrival = self.clock()
        records = [LogRecord(n, arrival, entry) for n, entry in enumerate(entries, self.offset + 1)]
        self._store.append(records)
        self._process(records)
        with suppress(StorageFailed):  # They are tried again, and the log can give them again.
            self._save_verdicts()

    def checkpoint(self) -> None:
        """After `StorageFailed`, the next checkpoint makes up for this one."""
        self._save_verdicts()
        if self._unsaved_approvals:
            self._store.save_approvals(self._unsaved_approvals)
            self._unsaved_approvals.clear()
        self._unsaved_state.update((write[:3], write) for write in self._engine.checkpoint())
        count_evictions(self._engine.take_evictions())
        self._store.save_checkpoint(self.offset, self.policy, self._unsaved_state.values())
        self._unsaved_state.clear()

    def _lift_orphans(self, checkpoint: int) -> None:
        """Another release may have judged the replayed records otherwise. The Engine doesn't hold
        what only that one issued, so no fresh start and no change of policy would end it."""
        replayed = {verdict.id for _, verdict in self._unsaved_verdicts}
        for verdict in self._store.standing_since(checkpoint, self.clock()):
            if verdict.id not in replayed:
                why = "Judged again after a restart, its events no longer give this verdict."
                lift = to_lift(verdict, verdict.ts, verdict.event or "", why)
                self._unsaved_verdicts.append((self.offset, lift))

    def _save_verdicts(self) -> None:
        if self._unsaved_verdicts:
            self._store.add_verdicts(self._unsaved_verdicts)
            self._unsaved_verdicts.clear()

    def _process(self, records: Sequence[LogRecord]) -> None:
        for record in records:
            for verdict in self._verdicts_of(record):
                self._unsaved_verdicts.append((record.offset, verdict))
                self.listener(verdict)
                self.on_verdict(record.arrival)
            for grant in self._engine.take_grants():
                self.listener(grant)
            self.offset = record.offset

    def _noting_fleet(self, write: Write) -> Write:
        if write.table == "runs":
            self._note_fleet(write.key.partition("/")[0])
        return write

    def _note_fleet(self, fleet: str) -> None:
        if len(self._fleets) < MAX_KNOWN_FLEETS:
            self._fleets.add(fleet)

    def _verdicts_of(self, record: LogRecord) -> list[Verdict]:
        offset, arrival, entry = record
        if isinstance(entry, Policy | ManualShadow):
            if isinstance(entry, ManualShadow):
                self.policy = with_shadow(self.policy, entry, arrival)
            else:
                self.policy = with_shadows(entry, self.policy.manual_shadows)
            self._engine.policy = self.policy
            self.listener(self.policy)
            return []
        try:
            if entry is None:
                return self._engine.tick(arrival, offset)
            self._note_fleet(entry.fleet)
            for approval in self.approvals.take(entry, 0, offset, arrival):
                self._unsaved_approvals.append(approval)
                self.listener(approval)
            return self._engine.event(entry, arrival, offset)
        except Exception as error:
            # The record is in the log for good: to crash on it would be to crash at every start.
            # The error's own text stays out of the message, since it may quote an agent.
            self.failures += 1
            where = "".join(traceback.format_tb(error.__traceback__))
            _log.error("record %d was not judged: %s\n%s", offset, type(error).__name__, where)
            return []
