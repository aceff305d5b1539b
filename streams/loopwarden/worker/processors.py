"""A processor feeds one partition's records to its stage, and publishes what comes out."""

import logging
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from faust.types import TP

from loopwarden.detect import (
    FLEET_TABLES,
    RUN_TABLES,
    Digest,
    FleetStage,
    Note,
    RunStage,
    Write,
    admit,
    decode_notes,
    digest_of,
    pack,
    unpack,
)
from loopwarden.kafka.records import (
    TICK_KEY,
    ForwardedFrom,
    LoggedEvent,
    Record,
    arrival_of,
    partition_of,
)
from loopwarden.kafka.registry import RegistryDown
from loopwarden.model.clock import now_ms
from loopwarden.model.codec import decode_event, encode_event
from loopwarden.model.erasure import erased_copy_in
from loopwarden.model.errors import BadRecord, NewerFormat
from loopwarden.model.redaction import redact_labels
from loopwarden.policy.schema import Policy
from loopwarden.runtime.metrics import count_evictions
from loopwarden.worker.context import WorkerContext
from loopwarden.worker.tables import Tables
from loopwarden.worker.topics import FORWARDS_TABLE

log = logging.getLogger(__name__)

LARGE_EVENT_BYTES = 64 * 1024
_FAULT_LOG_SECONDS = 10
_WATERMARKS_KEY = "marks"
_KIND = attrgetter("logged.event.kind")


class ResumePoint(NamedTuple):
    """Where a partition's next owner starts, and when the record before that arrived."""

    offset: int
    arrival: int


class _DecodedEvent(msgspec.Struct, gc=False):
    """What a record on the events topic says, whatever the stage's state."""

    logged: LoggedEvent
    belongs_here: bool
    digest: Digest | None = None


class PartitionProcessor(ABC):
    stage: RunStage | FleetStage
    counted_as: str

    def __init__(self, tp: TP, context: WorkerContext) -> None:
        self.tp = tp
        self.position: ResumePoint | None = None
        self.committed: ResumePoint | None = None
        self._publisher = context.publisher
        self._quiet_until = 0.0

    def take(self, records: Sequence[Record]) -> int:
        """Returns how many it took: it stops before one whose schema isn't at hand."""
        if self.committed is None:
            self.committed = ResumePoint(records[0].offset, arrival_of(records[0]))
        taken = ticks = 0
        for record, decoded in zip(records, self._read_ahead(records), strict=True):
            try:
                if record.key == TICK_KEY:
                    self.stage.tick(record.offset, arrival_of(record))
                    ticks += 1
                else:
                    self._judge(record, decoded or self._read(record))
            except RegistryDown:
                break
            except BadRecord as error:
                self._publisher.dead_letter(record, str(error))
            except NewerFormat:
                raise
            except Exception as error:
                # A crash would meet the same record again at each start.
                self._publisher.dead_letter(
                    record, f"a fault in loopwarden: {type(error).__name__}"
                )
                self._log_fault(error, record)
            taken += 1
        if taken:
            last = records[taken - 1]
            self._publisher.counts[self.counted_as] += taken - ticks
            self._send_outputs(records[0])
            self.position = ResumePoint(last.offset + 1, arrival_of(last))
        return taken

    def predates(self, record: Record) -> bool:
        """Whether the stage reflects an earlier topic of the same name, and would skip this one."""
        saved = self.stage.position.arrival
        return record.offset == 0 and saved is not None and saved < record.timestamp <= now_ms()

    def own_rows(self) -> list[Write]:
        """What the processor itself must remember as of `position`."""
        return []

    def _read_ahead(self, records: Sequence[Record]) -> list[Any]:
        """One step for all records and then the next is a quarter faster than record by record.

        None leaves a record to be read in its turn, when what is wrong with it is dealt with.
        """
        results = []
        for record in records:
            try:
                results.append(None if record.key == TICK_KEY else self._read(record))
            except Exception:
                results.append(None)
        return results

    @abstractmethod
    def _read(self, record: Record) -> Any: ...

    @abstractmethod
    def _judge(self, record: Record, decoded: Any) -> None: ...

    def _send_outputs(self, first: Record) -> None:
        if self.stage.evictions:
            count_evictions(self.stage.take_evictions())
        for verdict in self.stage.take_verdicts():
            try:
                self._publisher.verdict(verdict, first)
            except Exception as error:
                self._log_fault(error, first)

    def _log_fault(self, error: Exception, record: Record) -> None:
        """Without the exception's message, which may quote an agent's text."""
        self._publisher.counts["faults"] += 1
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _FAULT_LOG_SECONDS
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            place = f"{record.topic}:{record.partition}:{record.offset}"
            log.error("%s at %s, a fault in loopwarden:\n%s", type(error).__name__, place, frames)


class RunProcessor(PartitionProcessor):
    stage: RunStage
    counted_as = "events"

    def __init__(self, tp: TP, context: WorkerContext, tables: Tables, policy: Policy) -> None:
        super().__init__(tp, context)
        self._partitions = context.partitions
        self._decoder = context.decoder
        self.stage = RunStage(policy, tp.partition)
        self.stage.restore(tables.stored(RUN_TABLES, tp.partition))
        # For each partition that forwards events here, the last offset that has come from it.
        self._watermarks: dict[int, int] = {}
        self._stored_watermarks: dict[int, int] | None = None
        self.stored_partitions = context.partitions
        """How many there were when the state was stored. With more, its runs are elsewhere."""
        for row in tables.stored([FORWARDS_TABLE], tp.partition):
            if row.key == _WATERMARKS_KEY and row.value:
                self.stored_partitions, self._watermarks = unpack(
                    row.value, tuple[int, dict[int, int]]
                )
                self._stored_watermarks = dict(self._watermarks)

    def own_rows(self) -> list[Write]:
        if self._watermarks == self._stored_watermarks:
            return []
        self._stored_watermarks = dict(self._watermarks)
        return [
            Write(FORWARDS_TABLE, _WATERMARKS_KEY, None, pack((self._partitions, self._watermarks)))
        ]

    def _read_ahead(self, records: Sequence[Record]) -> list[_DecodedEvent | None]:
        results = super()._read_ahead(records)
        ours = [decoded for decoded in results if decoded and decoded.belongs_here]
        with suppress(Exception):  # the stage then meets the fault itself
            for decoded in sorted(ours, key=_KIND):
                decoded.digest = digest_of(decoded.logged.event)
        return results

    def _read(self, record: Record) -> _DecodedEvent:
        logged = self._decoder.decode(record)
        event = logged.event
        if len(record.value) > LARGE_EVENT_BYTES:
            event = logged.event = admit(event)
        elif event.labels:
            # Text isn't searched here: the rules redact the little of it that they keep or quote.
            event.labels = redact_labels(event.labels)
        here = partition_of(event.key, self._partitions) == record.partition
        return _DecodedEvent(logged, here)

    def _judge(self, record: Record, decoded: _DecodedEvent) -> None:
        logged = decoded.logged
        event, arrival, origin = logged.event, logged.arrival, logged.forwarded_from
        if not decoded.belongs_here:
            value = record.value
            if len(value) > LARGE_EVENT_BYTES or self._holds_secret(record):
                value = encode_event(admit(event))
            source = ForwardedFrom(record.partition, record.offset, arrival)
            self._publisher.forward(event.key, value, source)
        elif origin is None or self._is_first_copy(origin):
            if event.kind == "operator" and (copy := erased_copy_in(event)):
                self._publisher.publish(copy)
            self.stage.event(event, record.offset, arrival, decoded.digest)

    def _holds_secret(self, record: Record) -> bool:
        """Otherwise it is forwarded byte for byte, which keeps a signature valid."""
        sent = decode_event(record.value, None, self._decoder.lookup)
        return admit(sent) is not sent

    def _is_first_copy(self, origin: ForwardedFrom) -> bool:
        """A replay forwards events again, and more of them than a run remembers ids."""
        if origin.offset <= self._watermarks.get(origin.partition, -1):
            return False
        self._watermarks[origin.partition] = origin.offset
        return True

    def _send_outputs(self, first: Record) -> None:
        super()._send_outputs(first)
        for key, notes in self.stage.take_notes().items():
            self._publisher.notes(key, notes)
        if self._publisher.evictions:
            count_evictions(self._publisher.evictions)
            self._publisher.evictions.clear()


class FleetProcessor(PartitionProcessor):
    stage: FleetStage
    counted_as = "notes taken"

    def __init__(self, tp: TP, context: WorkerContext, tables: Tables, policy: Policy) -> None:
        super().__init__(tp, context)
        self.stage = FleetStage(policy, tp.partition)
        self.stage.restore(tables.stored(FLEET_TABLES, tp.partition))

    def _read(self, record: Record) -> list[Note]:
        return decode_notes(record.value)

    def _judge(self, record: Record, decoded: list[Note]) -> None:
        self.stage.notes(decoded, record.offset, arrival_of(record))

    def _send_outputs(self, first: Record) -> None:
        super()._send_outputs(first)
        for grant in self.stage.take_grants():
            self._publisher.grant(grant)
