"""Copies the policy, control and approvals topics, and restores one that was deleted.

The offsets of the group `backup` say how far each is copied. The group has an offset on every other
topic too: Kafka drops it with the topic, so a missing one shows a deletion, whenever it happened.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import MessageSizeTooLargeError

from loopwarden.kafka.admin import group_offsets
from loopwarden.kafka.connection import opened
from loopwarden.kafka.policy import is_manual_shadow, policy_of
from loopwarden.kafka.reader import LASTING_POLL_MS, read_whole, tailing
from loopwarden.kafka.records import Record, answer_of, approval_of, verdict_of
from loopwarden.kafka.topics import MAX_RECORD_BYTES
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import Unreachable
from loopwarden.model.standing import stands_at
from loopwarden.policy.schema import Policy
from loopwarden.worker.context import WorkerContext
from loopwarden.worker.topics import backup_topics, own_topics, prepare_topics, state_is_void

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
GATHER_SECONDS = 0.2
"""To copy each verdict by itself would cost more than to send it."""
RESTORE_SECONDS = 3600
COMMIT_SECONDS = 10
RENEW_SECONDS = 3600

_MAX_COPY_BYTES = MAX_RECORD_BYTES - 1024

Commits = dict[str, Any]
"""By topic. The metadata of a copied topic is the first offset that it held."""


class Backup:
    def __init__(self, context: WorkerContext, policy: Policy | None) -> None:
        topics, partitions = context.topics, context.partitions
        self._connection, self._topics, self._partitions = context.connection, topics, partitions
        self._publisher, self._producer = context.publisher, context.producer
        self._policy = policy
        self._replaced: set[str] = set()
        self._state = [topics.events, *(spec.name for spec in own_topics(topics, partitions))]
        self._names = {
            *self._state,
            *(s.name for s in topics.public() + backup_topics(topics, None)),
        }

    async def restore(self) -> list[str]:
        """Returns the topics that were deleted. All must exist again by now."""
        connection, backups = self._connection, self._topics.backups
        async with AsyncExitStack() as stack:
            admin, group = await self._open_group(stack)
            async with connection.deadline():
                commits = await self._commits(admin)
                found = await group.beginning_offsets([TopicPartition(t, 0) for t in backups])
                copies = await group.end_offsets([TopicPartition(t, 0) for t in backups.values()])
            starts = {place.topic: offset for place, offset in found.items()}
            commits = {t: commit for t, commit in commits.items() if t not in self._replaced}
            deleted = sorted(self._names - commits.keys()) if commits else []
            restored = {
                topic: await self._refill(topic) if copies[backups[topic], 0] else 0
                for topic in self._shortened(commits, starts)
            }
            for topic in sorted({*deleted, *(t for t, count in restored.items() if count)}):
                self._report(topic, restored.get(topic), deleted)
            await self._publisher.drain()
            if deleted or restored:
                copied = {
                    t: commits[t].offset for t, copy in backups.items() if {t, copy} <= set(commits)
                }
                await self._commit(group, copied, starts)
        self._replaced = set()
        return deleted

    async def keep(self, is_ours: Callable[[], bool]) -> None:
        """For ever. Only one worker copies, and only while `is_ours`."""
        while True:
            await asyncio.sleep(CHECK_SECONDS / 2)
            try:
                if is_ours() and await self._copy(is_ours):
                    async with self._connection.deadline(RESTORE_SECONDS):
                        await self._repair()
            except Unreachable as error:
                log.warning("The backup of topics is held up: %s", error)
                await asyncio.sleep(CHECK_SECONDS)

    async def _repair(self) -> None:
        await prepare_topics(self._connection, self._topics, self._partitions, self._policy)
        if gone := [topic for topic in await self.restore() if topic in self._state]:
            raise state_is_void(self._topics, f"{gone[0]} was deleted or made anew")

    async def _copy(self, is_ours: Callable[[], bool]) -> bool:
        """True when a topic has gone, or has lost records."""
        backups = self._topics.backups
        async with AsyncExitStack() as stack:
            admin, group = await self._open_group(stack)
            if (commits := await self._intact_commits(admin)) is None:
                return True
            copied = {topic: commits[topic].offset for topic in backups}
            # From the last record copied, by which the tail can tell the topic from a new one.
            offsets = {topic: max(0, at - 1) for topic, at in copied.items()}
            tail = await stack.enter_async_context(
                tailing(self._connection, [*backups], (), offsets, LASTING_POLL_MS)
            )
            stored, stored_at = dict(copied), time.monotonic()
            while is_ours():
                until = time.monotonic() + CHECK_SECONDS
                while time.monotonic() < until:
                    records = await tail.read(int(CHECK_SECONDS * 1000))
                    async with self._connection.deadline():
                        copies = [(backups[r.topic], r) for r in records if _fits(r)]
                        await _send(self._producer, copies)
                    copied |= {record.topic: record.offset + 1 for record in records}
                    self._replaced |= tail.replaced
                    if records:
                        await asyncio.sleep(GATHER_SECONDS)
                if self._replaced or await self._intact_commits(admin) is None:
                    return True
                starts = {place.topic: offset for place, offset in (await tail.starts()).items()}
                if self._shortened(commits, starts):
                    return True
                # Seldom, since a commit that meets a deletion gives the new topic an offset.
                pause = RENEW_SECONDS if copied == stored else COMMIT_SECONDS
                if time.monotonic() - stored_at > pause and await self._intact_commits(admin):
                    await self._commit(group, copied, starts)
                    stored, stored_at = dict(copied), time.monotonic()
        return False

    async def _refill(self, topic: str) -> int:
        """Sends what counts in the copy, unless the topic has its own record under that key."""
        topics, wanted = self._topics, dict[bytes, Record]()
        async for record in self._valid(topics.backups[topic], topic):
            wanted.pop(record.key, None)
            if topic == topics.control:
                verdict = verdict_of(record)
                if verdict and (verdict.action == "lift" or stands_at(verdict, now_ms())):
                    wanted[record.key] = record
            elif topic == topics.policy or answer_of(record) or _waits(record):
                wanted[record.key] = record
        if wanted:
            async for record in self._valid(topic, topic):
                wanted.pop(record.key, None)
        records = list(wanted.values())
        if topic == topics.control:
            records = _without_lifted(records)
        if records:
            async with opened(self._connection.producer(idempotent=False)) as producer:
                try:
                    await _send(producer, [(topic, record) for record in records])
                except MessageSizeTooLargeError:
                    log.error("A record is too large to be restored to %s", topic)
        return len(records)

    async def _valid(self, topic: str, original: str) -> AsyncIterator[Record]:
        async for record in read_whole(self._connection, topic):
            if original != self._topics.policy or is_manual_shadow(record) or policy_of(record):
                yield record

    def _report(self, topic: str, restored: int | None, deleted: list[str]) -> None:
        backups = self._topics.backups
        if topic in backups.values():
            outcome = "it is being copied again"
        elif topic in backups and backups[topic] not in deleted:
            outcome = f"{restored} record(s) that still count were restored from {backups[topic]}"
        else:
            outcome = "what it held is lost"
        self._publisher.counts["deleted topics"] += 1
        self._publisher.loss(f"{topic} was deleted or emptied; {outcome}")

    def _shortened(self, commits: Commits, starts: dict[str, int]) -> list[str]:
        return [t for t in starts if t not in commits or commits[t].metadata != str(starts[t])]

    async def _open_group(self, stack: AsyncExitStack) -> tuple[Any, Any]:
        connection = self._connection
        async with connection.deadline(60):
            admin = await stack.enter_async_context(opened(connection.admin()))
            group = connection.consumer(self._topics.backup_group)
            await stack.enter_async_context(opened(group))
        group.assign([TopicPartition(topic, 0) for topic in self._names])
        group.pause(*group.assignment())
        return admin, group

    async def _commits(self, admin: Any) -> Commits:
        found = await group_offsets(admin, self._topics.backup_group)
        return {place.topic: commit for place, commit in found.items()}

    async def _intact_commits(self, admin: Any) -> Commits | None:
        async with self._connection.deadline():
            commits = await self._commits(admin)
        return commits if self._names <= commits.keys() else None

    async def _commit(self, group: Any, copied: dict[str, int], starts: dict[str, int]) -> None:
        """All in one request, so that Kafka also expires them together."""
        offsets = {
            TopicPartition(topic, 0): (copied.get(topic, 0), str(starts.get(topic, "")))
            for topic in self._names
        }
        async with self._connection.deadline():
            await group.commit(offsets)


async def _send(producer: Any, records: Iterable[tuple[str, Record]]) -> None:
    sent = [await producer.send(t, r.value, r.key, 0, None, list(r.headers)) for t, r in records]
    await asyncio.gather(*sent)


def _fits(record: Record) -> bool:
    """A foreign record may lack the key that compaction needs, or be too large uncompressed."""
    size = sum(len(name) + len(value or b"") + 10 for name, value in record.headers)
    return bool(record.key) and size + len(record.key) + len(record.value or b"") <= _MAX_COPY_BYTES


def _waits(record: Record) -> bool:
    approval = approval_of(record)
    return approval is not None and approval.status == "waiting" and now_ms() < approval.until


def _without_lifted(records: list[Record]) -> list[Record]:
    verdicts = [(record, verdict) for record in records if (verdict := verdict_of(record))]
    lifted = {verdict.key for _, verdict in verdicts if verdict.action == "lift"}
    return [record for record, verdict in verdicts if verdict.key not in lifted]
