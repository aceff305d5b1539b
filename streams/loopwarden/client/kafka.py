"""Sends events to Kafka and follows its verdicts."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka.errors import KafkaError

from loopwarden.client import CAUGHT_UP, Lag, News
from loopwarden.client.admitting import admitted
from loopwarden.kafka.admin import create_missing, deleted_topics, review
from loopwarden.kafka.blocking import BlockingClient, ClientClosed, blocking
from loopwarden.kafka.connection import opened, shut, started
from loopwarden.kafka.policy import (
    direct_actions,
    history_in,
    policy_after,
    publish_policy,
    replaces_at_start,
)
from loopwarden.kafka.reader import read_whole, tailing
from loopwarden.kafka.records import (
    EventDecoder,
    Record,
    answer_of,
    grant_of,
    partition_of,
    verdict_of,
)
from loopwarden.kafka.search import recent_names
from loopwarden.kafka.workers import TickWatcher, group_status
from loopwarden.model.actions import Action
from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import MAX_SETTLED, concerns
from loopwarden.model.bounded import Recent
from loopwarden.model.clock import now_ms
from loopwarden.model.codec import encode_event
from loopwarden.model.erasure import is_erased
from loopwarden.model.errors import Refused, Unreachable
from loopwarden.model.event import Event
from loopwarden.model.standing import Standing, applies
from loopwarden.policy.history import Published
from loopwarden.policy.names import SeenNames
from loopwarden.policy.schema import ManualShadow, Policy

MAX_EVENTS_IN_FLIGHT = 2000
RECHECK_COMMITS_SECONDS = 10.0


def age_of(checkpoint: int | None) -> int | None:
    return None if checkpoint is None else max(0, now_ms() - checkpoint)


class KafkaClient(BlockingClient):
    """Connects on first use, and creates the topics that are missing."""

    def __init__(self, bootstrap: str, namespace: str = "loopwarden") -> None:
        super().__init__(bootstrap, namespace)
        self._connecting = asyncio.Lock()
        self._partitions = 0
        self._producer: Any = None
        self._admin: Any = None
        self._asking = asyncio.Lock()
        self._ticks = TickWatcher(self._connection, self._topics)
        self._checkpoint: int | None = None
        self._recheck_commits = 0.0

    def send(self, events: Sequence[Event]) -> None:
        """Events that raised `Unreachable` may still arrive: give them ids before sending again."""
        with admitted(events) as batch:
            self.send_admitted(batch.events)

    def send_admitted(self, events: Sequence[Event]) -> None:
        """As they are, which keeps a signature valid."""
        for start in range(0, len(events), MAX_EVENTS_IN_FLIGHT):
            some = events[start : start + MAX_EVENTS_IN_FLIGHT]
            self._send([(e.key, encode_event(e)) for e in some])

    def follow(
        self,
        fleet: str | None = None,
        run: str | None = None,
        shadow: bool = False,
        *,
        approvals: bool = False,
    ) -> Iterator[News]:
        """With `shadow`, the new verdicts include the shadow ones, and erased copies."""
        with suppress(ClientClosed):
            for news in self._iterate(self._follow(fleet, run, shadow, approvals)):
                yield from news

    def grants(self, fleet: str | None = None, process: str | None = None) -> Iterator[News]:
        """None stands for all."""
        with suppress(ClientClosed):
            for news in self._iterate(self._grants(fleet, process)):
                yield from news

    def policy(self) -> Policy:
        """The one in force: the defaults, if none was published."""
        return policy_after(self._policy_records())

    def policy_history(self) -> list[Published]:
        return history_in(self._policy_records())

    def direct_actions(self, since: int) -> list[tuple[Published, Action]]:
        return list(direct_actions(self._policy_records(), since))

    @blocking
    async def recent_names(self, decoder: EventDecoder | None = None) -> SeenNames:
        return await recent_names(self._connection, self._topics.events, decoder or EventDecoder())

    @blocking
    async def publish(
        self, change: Policy | ManualShadow, from_file: bool = False, action: Action | None = None
    ) -> None:
        """`action` is for one that passes no server. Servers put it on record."""
        async with self._connection.deadline():
            producer = await self._started_producer()
            await publish_policy(producer, self._topics, change, from_file, action)

    def start_with(self, file: Policy) -> None:
        """Publish a process's `--policy` file, unless that would undo a later change."""
        if replaces_at_start(file, self._policy_records()):
            self.publish(file, from_file=True)

    @blocking
    async def prepare(self) -> list[str]:
        """Connect now, and describe each way in which a topic isn't as it should be."""
        specs = self._topics.public()
        async with self._connection.admin_session() as admin:
            return await review(admin, specs, await create_missing(admin, specs))

    def lag(self) -> Lag:
        if (silence := self.workers_silence()) is not None:
            if time.monotonic() < self._recheck_commits:
                return Lag(age_of(self._checkpoint), silence)
            try:
                self._checkpoint = self.last_checkpoint()
                has_worker = self._checkpoint is not None or self._recheck_commits > 0
            except Refused:  # An agent's ACLs don't cover the workers' group.
                self._checkpoint, has_worker = None, True
            # The first look at the ticks proves nothing. Later ones know better than the group.
            if has_worker:
                self._recheck_commits = time.monotonic() + RECHECK_COMMITS_SECONDS
                return Lag(age_of(self._checkpoint), silence)
        raise Unreachable("no worker is running; start `loopwarden worker`")

    @blocking
    async def last_checkpoint(self) -> int | None:
        """The time of the slowest partition's. None while a partition has no worker."""
        async with self._connection.deadline():
            await self._create_topics()
        async with self._kept_admin() as admin:
            workers, oldest = await group_status(admin, self._topics, self._partitions)
        return oldest if workers else None

    @blocking
    async def workers_silence(self) -> int | None:
        """In ms, as far as earlier calls show. None if no worker has ever run."""
        async with self._connection.deadline(3):
            seconds = await self._ticks.silence()
        return None if seconds is None else round(seconds * 1000)

    @blocking
    async def deleted_topics(self) -> list[str]:
        """Those that no worker has restored yet. It needs a server's or a worker's rights."""
        async with self._kept_admin() as admin:
            return await deleted_topics(admin, self._topics)

    async def _follow(
        self, fleet: str | None, run: str | None, shadow: bool, approvals: bool
    ) -> AsyncGenerator[list[News], None]:
        """In lists, since each step is a trip between two threads."""
        topics = self._topics
        async with self._connection.deadline(), self._connecting:
            await self._create_topics()
        whole = [topics.policy, topics.control, *([topics.approvals] if approvals else [])]
        async with tailing(self._connection, whole, [topics.shadow] if shadow else []) as tail:
            standing, policies, answers = Standing(), [], Recent[str, Approval](MAX_SETTLED)
            async for record in tail.backlog():
                if record.topic == topics.policy:
                    policies.append(record)
                elif record.topic == topics.approvals:
                    if (answer := answer_of(record)) and answer.id not in answers:
                        answers[answer.id] = answer
                elif verdict := verdict_of(record):
                    standing.add(verdict)
            yield [policy := policy_after(policies), *standing.matching(now_ms(), fleet, run)]
            yield [*(a for a in answers.values() if concerns(a, fleet, run)), CAUGHT_UP]
            del policies, answers
            while True:
                news: list[News] = []
                for record in await tail.read():
                    if record.topic == topics.policy:
                        if (latest := policy_after([record], policy)) is not policy:
                            news.append(policy := latest)
                    elif record.topic == topics.approvals:
                        if (answer := answer_of(record)) and concerns(answer, fleet, run):
                            news.append(answer)
                    elif verdict := verdict_of(record):
                        is_new = standing.add(verdict) or (shadow and is_erased(verdict))
                        if is_new and applies(verdict, fleet, run):
                            news.append(verdict)
                yield news
                standing.sweep(now_ms())

    async def _grants(
        self, fleet: str | None, process: str | None
    ) -> AsyncGenerator[list[News], None]:
        """A connection of its own, so that a missing right or topic costs no verdicts."""
        async with self._connection.admin_session() as admin:
            await create_missing(admin, [self._topics.grants_spec()])
        key = process and process.encode()
        async with tailing(self._connection, [], [self._topics.grants]) as tail:
            yield [CAUGHT_UP]
            while True:
                found = (grant_of(r) for r in await tail.read() if key in (None, r.key))
                if ours := [grant for grant in found if grant and fleet in (None, grant.fleet)]:
                    yield [*ours]

    @blocking
    async def _policy_records(self) -> list[Record]:
        async with self._connection.deadline(), self._connecting:
            await self._create_topics()
        return [record async for record in read_whole(self._connection, self._topics.policy)]

    @blocking
    async def _send(self, records: list[tuple[str, bytes]]) -> None:
        async with self._connection.deadline():
            producer = await self._started_producer()
            topic, count = self._topics.events, self._partitions
            try:
                receipts = [
                    await producer.send(topic, value, key.encode(), partition_of(key, count))
                    for key, value in records
                ]
                await asyncio.gather(*receipts)
            except KafkaError:
                # A refused batch leaves a gap in the producer's sequence, which fails all after it.
                if self._producer is producer:
                    self._producer, self._partitions = None, 0
                    await shut(producer)
                raise

    async def _started_producer(self) -> Any:
        async with self._connecting:
            if self._producer is None:
                await self._create_topics()
                self._producer = await started(self._connection.producer())
            return self._producer

    async def _create_topics(self) -> None:
        if not self._partitions:
            async with opened(self._connection.admin()) as admin:
                shapes = await create_missing(admin, self._topics.public())
            self._partitions = shapes[self._topics.events].partitions

    @asynccontextmanager
    async def _kept_admin(self) -> AsyncIterator[Any]:
        """For what is asked every second: a new connection may begin with a frozen broker."""
        async with self._asking, self._connection.deadline():
            self._admin = self._admin or await started(self._connection.admin())
            try:
                async with self._connection.deadline(3):
                    yield self._admin
            except BaseException:
                admin, self._admin = self._admin, None
                await shut(admin)
                raise
