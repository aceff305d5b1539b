"""Reads requests and answers back from the events topic, and publishes them to waiting agents.

So nobody hears of a grant before it is in its run's partition. Every server relays every partition:
they all come to the same result, and readers drop the repeats.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress

from loopwarden.detect import admit
from loopwarden.kafka.blocking import BlockingClient, ClientClosed
from loopwarden.kafka.connection import opened
from loopwarden.kafka.reader import Offsets, TopicReader, read_whole
from loopwarden.kafka.records import (
    EventDecoder,
    Record,
    approval_of,
    approval_record,
    partition_of,
)
from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import ApprovalBook
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import BadRecord, LoopwardenError
from loopwarden.model.times import DAY
from loopwarden.runtime.backoff import Backoff
from loopwarden.server.hub import VerdictHub

FIRST_LOOK_BACK = DAY
COMMIT_SECONDS = 5.0
_RECORDS_A_READ = 5000

_log = logging.getLogger(__name__)


class ApprovalRelay(BlockingClient):
    def __init__(
        self, bootstrap: str, namespace: str, decoder: EventDecoder, hub: VerdictHub
    ) -> None:
        super().__init__(bootstrap, namespace)
        self.caught_up = threading.Event()
        self._decoder = decoder
        self._hub = hub
        self._book = ApprovalBook()

    def run(self) -> None:
        """Until `close`."""
        with suppress(ClientClosed):
            self._call(self._keep_relaying())

    async def _keep_relaying(self) -> None:
        backoff = Backoff(longest=1.0)
        while True:
            try:
                async with AsyncExitStack() as stack:
                    await self._relay(stack)
            except LoopwardenError as error:
                if not self._hub.approvals_problem:
                    _log.warning("approvals are held up: %s", error)
                self._hub.approvals_problem = str(error)
            await backoff.sleep()

    async def _relay(self, stack: AsyncExitStack) -> None:
        connection, topic = self._connection, self._topics.approvals
        async with connection.deadline():
            producer = await stack.enter_async_context(opened(connection.producer()))
            reader = TopicReader(connection, self._topics.approvals_group)
            await stack.enter_async_context(opened(reader))
            ends = await self._resume(reader)
        # After the offsets, so that it holds all that another server relayed before them.
        self._book = ApprovalBook()
        async for record in read_whole(connection, topic):
            if approval := approval_of(record):
                self._book.add(approval)
        committed, is_open = time.monotonic(), False
        while True:
            if not is_open and all([await reader.position(p) >= ends[p] for p in ends]):
                is_open = True
                self._hub.open_approvals(self._book)
                self.caught_up.set()
            changes = list(self._take(await reader.read(1000, _RECORDS_A_READ), len(ends)))
            async with connection.deadline():
                sent = [await producer.send(topic, *approval_record(c), 0) for c in changes]
                await asyncio.gather(*sent)
                for change in changes if is_open else ():
                    self._hub.post(change)
                if time.monotonic() - committed > COMMIT_SECONDS:
                    await reader.consumer.commit()
                    committed = time.monotonic()

    async def _resume(self, reader: TopicReader) -> Offsets:
        """Returns where each partition ends now."""
        consumer, since = reader.consumer, now_ms() - FIRST_LOOK_BACK
        reader.assign(partitions := await self._connection.partitions(self._topics.events))
        ends = await self._connection.high_watermarks(partitions)
        recent = await consumer.offsets_for_times(dict.fromkeys(partitions, since))
        starts = await consumer.end_offsets(partitions)
        for partition in partitions:
            if (committed := await consumer.committed(partition)) is not None:
                starts[partition] = committed
            elif found := recent.get(partition):
                starts[partition] = found.offset
        reader.resume_at(starts)
        return ends

    def _take(self, records: list[Record], partitions: int) -> Iterator[Approval]:
        for logged in self._decoder.accepted(filter(self._may_matter, records)):
            with suppress(BadRecord):  # The workers put it on the dead-letter topic.
                event = logged.event
                if event.kind in ("approval_request", "approval"):  # Only their text is passed on.
                    event = admit(event)
                # A misrouted event counts once a worker has forwarded it.
                if partition_of(event.key, partitions) == logged.partition:
                    yield from self._book.take(
                        event, logged.partition, logged.offset, logged.arrival
                    )

    def _may_matter(self, record: Record) -> bool:
        """Spares decoding nearly every event."""
        key = (record.key or b"").decode(errors="replace")
        value = record.value or b""
        return "/" not in key or self._book.has_waiting(key) or b"approval" in value.lower()
