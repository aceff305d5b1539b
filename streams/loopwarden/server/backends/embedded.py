"""The backend with no broker."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from loopwarden.archive.follower import ArchiveBatch
from loopwarden.archive.store import Archive
from loopwarden.model.clock import now_ms
from loopwarden.model.erasure import Runs
from loopwarden.model.event import Event
from loopwarden.model.lease import is_claim
from loopwarden.model.verdict import Verdict
from loopwarden.policy.accounts import charged
from loopwarden.policy.history import Published
from loopwarden.policy.names import NameCollector, SeenNames
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.runtime.metrics import observe_delay
from loopwarden.server.embedded.policy_history import PolicyHistory
from loopwarden.server.embedded.processor import LogProcessor
from loopwarden.server.embedded.retention import Pruner, erase_runs
from loopwarden.server.embedded.store import EventLog
from loopwarden.server.embedded.writer import LogWriter
from loopwarden.server.hub import VerdictHub
from loopwarden.server.options import Options


class LogSource:
    """The log, as the archive's follower reads it."""

    def __init__(self, store: EventLog, processor: LogProcessor) -> None:
        self._store = store
        self._processor = processor
        self._last_policy: Policy | None = None
        marks = store.marks()
        self.offset, self._verdict = marks.archived_offset, marks.archived_verdict

    def read(self, limit: int) -> ArchiveBatch:
        policy, end = self._processor.policy, self._processor.offset
        records = self._store.records_after(self.offset, limit)
        verdicts = self._store.verdicts_after(self._verdict, limit)
        if not records and not verdicts and policy is self._last_policy:
            return ArchiveBatch()
        events = [
            charged(entry, policy, arrival, 0, offset)
            for offset, arrival, entry in records
            if isinstance(entry, Event) and not is_claim(entry)
        ]
        new_policy, self._last_policy = None if policy is self._last_policy else policy, policy
        self.offset = records[-1].offset if records else self.offset
        self._verdict = verdicts[-1][0] if verdicts else self._verdict
        position = self.offset, self._verdict
        drained = self.offset >= end and len(verdicts) < limit
        return ArchiveBatch(
            events, [verdict for _, verdict in verdicts], new_policy, position, drained
        )

    def unread(self) -> int:
        return max(0, self._processor.offset - self.offset)

    def commit(self, batch: ArchiveBatch) -> None:
        if batch.events or batch.verdicts:  # Ticks alone aren't worth an fsync.
            self._store.mark_archived(*batch.position)


class EmbeddedBackend:
    def __init__(self, options: Options, hub: VerdictHub) -> None:
        self._source: LogSource | None = None
        with ExitStack() as opened:
            self._store = opened.enter_context(closing(EventLog(options.data)))
            self._processor = processor = LogProcessor(self._store)
            self._last_file = options.data / "policy-file.sha256"
            self._history = PolicyHistory(options.data, processor.policy)
            if (file := options.policy) and not self._is_last_file(file):
                if file.text != processor.policy.text:
                    processor.append([file])
                    self._history.add(file)
                self.remember_file(file)
            hub.open(processor.policy, processor.verdicts())
            hub.open_approvals(processor.approvals)
            processor.listener = hub.post
            processor.on_verdict = lambda arrival: observe_delay(now_ms() - arrival)
            pruner = Pruner(self._store, archived=options.archive)
            self._writer = opened.enter_context(closing(LogWriter(processor, pruner)))
            self._opened = opened.pop_all()

    async def store(self, events: Sequence[Event]) -> None:
        await asyncio.wrap_future(self._writer.submit(events))

    async def publish(self, change: Policy | ManualShadow) -> None:
        await asyncio.wrap_future(self._writer.submit([change]))
        if isinstance(change, Policy):
            await asyncio.to_thread(self._history.add, change)

    def policy_history(self) -> list[Published]:
        return self._history.versions

    def recent_names(self) -> SeenNames:
        names = NameCollector()
        for event in self._store.latest_events():
            if not is_claim(event):
                names.add(event)
            if names.is_full:
                break
        return names.seen()

    async def erase(self, runs: Runs, copies: Sequence[Verdict]) -> bool:
        await asyncio.wrap_future(self._writer.submit(checkpoint=True))
        return await asyncio.to_thread(erase_runs, self._store, runs)

    def remember_file(self, policy: Policy) -> None:
        with suppress(OSError):  # A full disk is no reason not to start.
            self._last_file.touch(0o600)
            self._last_file.write_bytes(_checksum(policy))

    def _is_last_file(self, policy: Policy) -> bool:
        return self._last_file.exists() and self._last_file.read_bytes() == _checksum(policy)

    async def has_seen(self, fleet: str, run: str | None, agent: str | None) -> bool:
        return self._processor.has_seen(fleet, run, agent)

    def source(self, archive: Archive) -> LogSource:
        self._source = LogSource(self._store, self._processor)
        return self._source

    def is_archived(self, seconds: float) -> bool:
        return True

    def alive(self) -> bool:
        return self._writer.alive

    def problem(self) -> str | None:
        return self._writer.problem if self.alive() else "the log's thread has failed"

    def gauges(self) -> dict[str, float]:
        gauges = {
            "unjudged_records": float(self._processor.failures),
            "state_rows": self._processor.size,
        }
        if self._source:
            gauges["archive_lag_records"] = self._source.unread()
        return gauges

    def close(self) -> None:
        self._opened.close()


def _checksum(policy: Policy) -> bytes:
    return hashlib.sha256(policy.text.encode()).hexdigest().encode()
