"""Kafka: the broker, the topics, the workers' group and the dead letters."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from aiokafka import TopicPartition

from loopwarden.doctor.diagnosis import Diagnosis, Observed, clock_finding
from loopwarden.kafka.admin import TopicShape, deleted_topics, group_offsets, review, topic_shapes
from loopwarden.kafka.blocking import BlockingClient, blocking
from loopwarden.kafka.connection import opened
from loopwarden.kafka.dead_letters import DeadLetters
from loopwarden.kafka.policy import policy_after
from loopwarden.kafka.reader import read_whole, tailing
from loopwarden.kafka.workers import group_status
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.times import MINUTE, SECOND, format_duration, format_instant
from loopwarden.policy.schema import Policy
from loopwarden.worker.topics import backup_topics, own_topics

MAX_CHECKPOINT_AGE = MINUTE
MAX_LETTERS_READ = 50_000
MAX_LOSSES_SHOWN = 20

_KEEP_LONGER = "start what reads them, and raise retention.ms to outlast an outage"
_START_A_WORKER = "start `loopwarden worker`, with this --kafka and --namespace"


def check_kafka(bootstrap: str, namespace: str, observed: Observed) -> Iterator[Diagnosis]:
    with closing(_KafkaChecks(bootstrap, namespace)) as checks:
        try:
            yield checks.connect()
            if policy := checks.policy():
                observed.policies["the policy topic"] = policy
            yield from checks.check_topics(policy)
            yield from checks.check_retention()
            yield from checks.check_workers()
            if (count := checks.count_dead_letters()) is not None:
                yield from _dead_letters(bootstrap, namespace, count)
        except LoopwardenError as error:
            fix = "start the broker, or check --kafka, the --kafka-* credentials and their ACLs"
            yield Diagnosis("broker", "fail", str(error), fix)


class _KafkaChecks(BlockingClient):
    """It names only topics that exist, since a broker creates one that it is asked about."""

    shapes: dict[str, TopicShape]

    @blocking
    async def connect(self) -> Diagnosis:
        async with self._connection.admin_session() as admin:
            brokers = (await admin.describe_cluster())["brokers"]
            self.shapes = await topic_shapes(admin)
        return Diagnosis(
            "broker", "ok", f"{self._connection} answers, with {len(brokers)} broker(s)"
        )

    @blocking
    async def policy(self) -> Policy | None:
        if self._topics.policy not in self.shapes:
            return None
        return policy_after([r async for r in read_whole(self._connection, self._topics.policy)])

    @blocking
    async def check_topics(self, policy: Policy | None) -> list[Diagnosis]:
        topics, shapes = self._topics, self.shapes
        partitions = shapes[topics.events].partitions if topics.events in shapes else 1
        own = own_topics(topics, partitions)
        specs = [*topics.public(partitions, policy), *own]
        found = []
        if missing := [spec.name for spec in specs if spec.name not in shapes]:
            problem = f"{len(missing)} are missing or have no leader, such as {missing[0]}"
            found.append(Diagnosis("topics", "fail", problem, _START_A_WORKER))
        if any(s.name in shapes and shapes[s.name].partitions != partitions for s in own):
            problem = f"{topics.events} and the workers' topics differ in partitions"
            fix = 'follow "Adding partitions" in docs/operations.md'
            found.append(Diagnosis("topics", "fail", problem, fix))
        if present := [
            spec for spec in specs + backup_topics(topics, policy) if spec.name in shapes
        ]:
            async with self._connection.admin_session() as admin:
                lines = await review(admin, present, shapes, adopt=False)
                deleted = await deleted_topics(admin, topics)
            for name in deleted:
                problem = f"{name} was deleted, and no worker has restored it yet"
                found.append(Diagnosis("topics", "fail", problem, _START_A_WORKER))
            fix = "change the topic as that says"
            found += [Diagnosis("topics", "warn", line, fix) for line in lines]
        return found or [
            Diagnosis("topics", "ok", f"all are right, with {partitions} partition(s)")
        ]

    @blocking
    async def check_retention(self) -> list[Diagnosis]:
        """What has gone before a group read it. Workers record it when they get there."""
        topics, found = self._topics, []
        async with (
            self._connection.admin_session() as admin,
            opened(self._connection.consumer()) as consumer,
        ):
            groups = [group for group, *_ in await admin.list_consumer_groups()]
            archives = [group for group in groups if group.startswith(f"{topics.archive_group}.")]
            for group in (topics.worker_group, *archives):
                commits = await group_offsets(admin, group)
                starts = await consumer.beginning_offsets(
                    [place for place in commits if place.topic in self.shapes]
                )
                if lost := sum(max(0, start - commits[p].offset) for p, start in starts.items()):
                    problem = f"{lost:,} record(s) passed retention before {group} read them"
                    status: Any = "warn" if group in archives else "fail"
                    found.append(Diagnosis("losses", status, problem, _KEEP_LONGER))
        return found

    @blocking
    async def check_workers(self) -> list[Diagnosis]:
        topics, members = self._topics, 0
        if {topics.events, topics.notes} <= self.shapes.keys():
            partitions = self.shapes[topics.events].partitions
            async with self._connection.admin_session() as admin:
                members, oldest = await group_status(admin, topics, partitions)
        if not members:
            return [Diagnosis("workers", "fail", "none is judging events", _START_A_WORKER)]
        async with tailing(self._connection, [], [topics.notes]) as tail:
            ticks = await tail.read()
        if not ticks:
            problem = f"{members} in the group, but partition 0 has no ticks, so timers stand still"
            return [
                Diagnosis("workers", "fail", problem, "see their logs; a rebalance soon passes")
            ]
        now = ticks[-1].timestamp  # The broker's clock, as it stamps a record.
        return [_lag(members, oldest, now), clock_finding("the broker", now_ms() - now)]

    @blocking
    async def count_dead_letters(self) -> int | None:
        if self._topics.dead_letter not in self.shapes:
            return None
        place = TopicPartition(self._topics.dead_letter, 0)
        async with self._connection.deadline(), opened(self._connection.consumer()) as consumer:
            start = await consumer.beginning_offsets([place])
            return int((await consumer.end_offsets([place]))[place] - start[place])


def _lag(members: int, oldest: int | None, now: int) -> Diagnosis:
    if oldest is None:
        problem = f"{members} running, but some partitions have no checkpoint yet"
        return Diagnosis("workers", "warn", problem, "run this again in a minute")
    age = max(1, (now - oldest) // SECOND) * SECOND
    state = f"{members} running; the oldest checkpoint is {format_duration(age)} old"
    if age > MAX_CHECKPOINT_AGE:
        fix = "see their logs, and look for a producer's open transaction; if busy, add more"
        return Diagnosis("workers", "fail", state, fix)
    return Diagnosis("workers", "ok", state)


def _dead_letters(bootstrap: str, namespace: str, records: int) -> Iterator[Diagnosis]:
    fix = "`loopwarden dead-letter` lists them with the reasons, and --resend sends them again"
    if records > MAX_LETTERS_READ:
        yield Diagnosis("dead-letters", "warn", f"the topic holds {records:,} records", fix)
        return
    with closing(DeadLetters(bootstrap, namespace)) as letters:
        actions = Counter(letter.is_refused_action for letter in letters.waiting())
        losses = letters.losses()
    for when, what in losses[-MAX_LOSSES_SHOWN:]:
        problem = f"at {format_instant(when // SECOND * SECOND)}: {what}"
        advice = "check what stands and the budgets; this shows for as long as dead letters do"
        yield Diagnosis("losses", "warn", problem, advice)
    if actions:
        yield Diagnosis("dead-letters", "warn", f"{actions.total()} record(s) not judged", fix)
    else:
        yield Diagnosis("dead-letters", "ok", "there are none")
    if actions[True]:
        problem = f"workers refused {actions[True]} action(s) for their signatures"
        fix = "give servers and workers one key and clock; or a producer tried to act as a person"
        yield Diagnosis("signing", "warn", problem, fix)
