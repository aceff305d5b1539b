"""What a record means, as an event, a verdict or an approval. Every reader decodes here."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from aiokafka.partitioner import murmur2

from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import KEEP_SETTLED
from loopwarden.model.clock import now_ms
from loopwarden.model.codec import SchemaLookup, decode_event, decode_verdict
from loopwarden.model.errors import BadRecord
from loopwarden.model.event import Event, position_id
from loopwarden.model.lease import Grant, decode_grant, is_claim
from loopwarden.model.signing import Signer
from loopwarden.model.verdict import Verdict

log = logging.getLogger(__name__)

Record = Any
"""aiokafka's ConsumerRecord, with bytes for key and value."""

TICK_KEY = b"/tick"
"""No run has this key, since a fleet's name is never empty."""

ORIGIN_HEADER = "loopwarden-origin"
MAX_CACHED_KEYS = 200_000
APPROVAL_FORMAT = 1
NEWER_FORMAT = "Ignoring offset %d of %s: it has the newer format %d; upgrade loopwarden"
BROKERS_TIME = 1
"""The `timestamp_type` of LogAppendTime."""


class ForwardedFrom(NamedTuple):
    """Where a forwarded event's producer put it."""

    partition: int
    offset: int
    arrival: int

    def header(self) -> tuple[str, bytes]:
        return ORIGIN_HEADER, b"%d:%d:%d" % self


@lru_cache(maxsize=MAX_CACHED_KEYS)
def partition_of(key: str, partitions: int) -> int:
    """As Java's default partitioner has it."""
    return int(murmur2(key.encode()) & 0x7FFFFFFF) % partitions


def arrival_of(record: Record) -> int:
    stamp: int = record.timestamp
    if record.timestamp_type == BROKERS_TIME:
        return stamp
    # Written before the topic had its settings, and so by the producer's clock.
    return min(stamp, now_ms()) if stamp and stamp > 0 else now_ms()


def origin_of(record: Record) -> ForwardedFrom | None:
    for name, value in record.headers:
        if name == ORIGIN_HEADER:
            try:
                return ForwardedFrom(*map(int, (value or b"").split(b":")))
            except (TypeError, ValueError):
                return None
    return None


class LoggedEvent(msgspec.Struct, gc=False):
    event: Event
    """With its final id."""
    arrival: int
    partition: int
    offset: int
    forwarded_from: ForwardedFrom | None


class EventDecoder(NamedTuple):
    lookup: SchemaLookup | None = None
    signer: Signer | None = None
    """With one, a person's action that lacks a valid signature is a `BadRecord`."""

    def decode(self, record: Record, produced_at: ForwardedFrom | None = None) -> LoggedEvent:
        """Raises `BadRecord`, and what `lookup` raises. `produced_at` is for a dead letter."""
        origin = (origin_of(record) if record.headers else None) or produced_at
        event, arrival = decode_event(record.value or b"", None, self.lookup), arrival_of(record)
        if event.id is None:
            place = origin or record
            event.id = position_id(place.partition, place.offset)
        # With a time of its own, each resend of a `run_start` would pass for a retry of the run.
        takes_time = produced_at or event.kind != "run_start"
        if origin and event.ts is None and not event.recorded and takes_time:
            event.ts = origin.arrival
        if self.signer:
            self.signer.check(event, arrival)
        return LoggedEvent(event, arrival, record.partition, record.offset, origin)

    def accepted(self, records: Iterable[Record]) -> Iterator[LoggedEvent]:
        """Without ticks and claims, and without what the workers put on the dead-letter topic."""
        for record in records:
            if record.key != TICK_KEY:
                with suppress(BadRecord):
                    if not is_claim((logged := self.decode(record)).event):
                        yield logged


def verdict_of(record: Record) -> Verdict | None:
    """None for a record that somebody else put on a topic of verdicts."""
    try:
        return decode_verdict(record.value or b"")
    except BadRecord as error:
        log.warning("Ignoring offset %d of %s: %s", record.offset, record.topic, error)
        return None


def grant_of(record: Record) -> Grant | None:
    try:
        return decode_grant(record.value or b"")
    except BadRecord as error:
        log.warning("Ignoring offset %d of %s: %s", record.offset, record.topic, error)
        return None


class _Versioned(msgspec.Struct):
    version: int


class _Stored(_Versioned):
    approval: Approval


def approval_record(approval: Approval) -> tuple[bytes, bytes]:
    """The value and the key."""
    return msgspec.json.encode(_Stored(APPROVAL_FORMAT, approval)), approval.id.encode()


def answer_of(record: Record) -> Approval | None:
    """None for a request that waits, and for an answer too old for any agent to want."""
    found = approval_of(record) if now_ms() - arrival_of(record) < KEEP_SETTLED else None
    return found if found and found.status != "waiting" else None


def approval_of(record: Record) -> Approval | None:
    try:
        version = msgspec.json.decode(record.value or b"", type=_Versioned).version
        if version > APPROVAL_FORMAT:
            log.error(NEWER_FORMAT, record.offset, record.topic, version)
            return None
        if version == APPROVAL_FORMAT:
            return msgspec.json.decode(record.value, type=_Stored).approval
    except (ValueError, RecursionError):
        pass
    log.warning("Ignoring offset %d of %s: not an approval", record.offset, record.topic)
    return None
