"""Reads every event and verdict for the archive, as a member of its consumer group."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, UnknownMemberIdError

from loopwarden.kafka.admin import create_missing, group_offsets
from loopwarden.kafka.blocking import BlockingClient, blocking
from loopwarden.kafka.connection import DEADLINE_SECONDS, opened, started
from loopwarden.kafka.reader import Offsets, TopicReader
from loopwarden.kafka.records import EventDecoder, LoggedEvent, Record, origin_of, verdict_of
from loopwarden.model.verdict import Verdict

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class FeedBatch(NamedTuple):
    events: list[LoggedEvent]
    verdicts: list[Verdict]
    drained: bool
    """Everything that could be read at the last call of `lag` has been read."""


class KafkaFeed(BlockingClient):
    """What was read and not committed is read again, by this feed's successor."""

    def __init__(self, bootstrap: str, namespace: str, decoder: EventDecoder | None = None) -> None:
        super().__init__(bootstrap, namespace)
        self.lost = 0
        """Records that Kafka deleted before this feed had read them."""
        self._decoder = decoder or EventDecoder()
        self._undecoded: list[Record] = []
        self._reader: TopicReader | None = None
        self._group = self._topics.archive_group
        self._known: Mapping[TopicPartition, int] = {}
        self._ends: Offsets = {}
        self._fetched: Offsets = {}
        self._uncommitted: Offsets = {}
        self._places: list[TopicPartition] = []

    def use_archive(self, archive_id: str, known: Mapping[TopicPartition, int]) -> None:
        """Before the first read. `known` is where to go on if Kafka has no offsets for it."""
        self._group, self._known = f"{self._topics.archive_group}.{archive_id}", known

    def offsets(self) -> Offsets:
        """What the group has committed, through this feed or another."""
        return self._call(self._offsets())

    def read(self, limit: int = 5000, wait: float = 1.0) -> FeedBatch:
        """A misrouted event comes from where its producer put it, and its copy is left out.

        If the registry can't answer, this raises, and the next call tries the same records again.
        """
        self._fetch(limit, wait)
        records, topic = self._undecoded, self._topics.events
        originals = (r for r in records if r.topic == topic and not origin_of(r))
        events = list(self._decoder.accepted(originals))
        verdicts = [verdict for r in records if r.topic != topic and (verdict := verdict_of(r))]
        drained = all(self._fetched.get(p, end) >= end for p, end in self._ends.items())
        self._uncommitted, self._undecoded = dict(self._fetched), []
        return FeedBatch(events, verdicts, drained)

    @blocking
    async def commit(self) -> None:
        """Say that everything read so far is stored."""
        ours = self._reader.consumer.assignment() if self._reader else set()
        offsets = {place: at for place, at in self._uncommitted.items() if place in ours}
        if self._reader and offsets:
            async with self._connection.deadline():
                # After a rebalance the new owner reads them again, which does no harm.
                with suppress(CommitFailedError, IllegalStateError):
                    await self._reader.consumer.commit(offsets)

    @blocking
    async def lag(self) -> int:
        """Records that this feed's partitions hold now and that it hasn't read, ticks included."""
        async with self._connection.deadline(2 * DEADLINE_SECONDS):
            consumer = (self._reader or await self._join()).consumer
            while True:
                # A rebalance may take a partition away between these requests.
                with suppress(IllegalStateError):
                    self._ends = await consumer.end_offsets(list(consumer.assignment()))
                    # What waits behind an open transaction shows only in the high watermark.
                    ends = {p: max(e, consumer.highwater(p) or 0) for p, e in self._ends.items()}
                    return sum([max(0, e - await consumer.position(p)) for p, e in ends.items()])

    @blocking
    async def wait_for_group(self, seconds: float) -> bool:
        """Until the group has committed all that is in the topics now. Safe on any thread."""
        deadline = time.monotonic() + seconds
        async with self._connection.admin_session(DEADLINE_SECONDS + seconds) as admin:
            ends = await self._connection.high_watermarks(self._places)
            while True:
                found = await group_offsets(admin, self._group)
                if ends and all(p in found and found[p].offset >= ends[p] for p in ends):
                    return True
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(_POLL_SECONDS)

    @blocking
    async def _fetch(self, limit: int, wait: float) -> None:
        async with self._connection.deadline(2 * DEADLINE_SECONDS + wait):
            reader = self._reader or await self._join()
            self._undecoded = self._undecoded or await reader.read(int(wait * 1000), limit)
            await self._advance(reader.consumer)

    async def _advance(self, consumer: Any) -> None:
        """Positions, unlike records' offsets, pass transaction markers and aborted records."""
        reached = Offsets()
        firsts = {(r.topic, r.partition): r.offset for r in reversed(self._undecoded)}
        for place in consumer.assignment():
            with suppress(IllegalStateError):  # a rebalance has taken it
                reached[place] = await consumer.position(place)
        jumps = {}
        for place, position in reached.items():
            was = self._fetched.get(place)
            was = await consumer.committed(place) if was is None else was
            if was is not None and was < (first := firsts.get(place, position)):
                jumps[place] = was, first
        for place, start in (await consumer.beginning_offsets(list(jumps))).items():
            was, first = jumps[place]
            if (lost := min(start, first) - was) > 0:
                self.lost += lost
                log.error(
                    "%d record(s) of %s, partition %d, passed retention before they were archived",
                    *(lost, *place),
                )
        self._fetched = reached

    async def _join(self) -> TopicReader:
        topics = self._topics
        async with opened(self._connection.admin()) as admin:
            shapes = await create_missing(admin, topics.public())
        names = [topics.events, topics.control, topics.shadow]
        self._places = [TopicPartition(n, p) for n in names for p in range(shapes[n].partitions)]
        if self._known and not await self._offsets():
            await self._commit_known()
        # A request for offsets queues behind a fetch that is waiting for records.
        reader = TopicReader(self._connection, self._group, fetch_max_wait_ms=100)
        reader.consumer.subscribe(names)
        self._reader = await started(reader)
        return reader

    async def _commit_known(self) -> None:
        known = {place: at for place, at in self._known.items() if place in self._places}
        async with opened(self._connection.consumer(self._group)) as consumer:
            consumer.assign(list(known))
            with suppress(CommitFailedError, UnknownMemberIdError):  # another server was first
                await consumer.commit(known)

    async def _offsets(self) -> Offsets:
        async with self._connection.admin_session() as admin:
            found = await group_offsets(admin, self._group)
        return {place: commit.offset for place, commit in found.items()}
