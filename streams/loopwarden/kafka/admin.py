"""Creates topics, and compares those that exist with what they should be."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiokafka import OffsetAndMetadata, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    CoordinatorLoadInProgressError,
    CoordinatorNotAvailableError,
    InvalidReplicationFactorError,
    NotCoordinatorError,
    TopicAlreadyExistsError,
    for_code,
)

from loopwarden.kafka.topics import Topics, TopicSpec
from loopwarden.model.errors import Refused, Unreachable
from loopwarden.runtime.backoff import Backoff

REPLICAS = 3
MIN_IN_SYNC = 2
COORDINATOR_SECONDS = 10.0

_SET_ON_THE_TOPIC = 1
_MORE_IS_FINE = (
    "retention.ms",
    "max.message.bytes",
    "min.compaction.lag.ms",
    "min.insync.replicas",
)


class TopicShape(NamedTuple):
    partitions: int
    replicas: int
    in_sync: int
    """The fewest replicas that any partition has in sync."""


async def create_missing(
    admin: AIOKafkaAdminClient, specs: Sequence[TopicSpec]
) -> dict[str, TopicShape]:
    """Returns each topic as it really is, once all its partitions have a leader."""
    shapes = await topic_shapes(admin)
    if missing := [spec for spec in specs if spec.name not in shapes]:
        await _create(admin, missing)
    while any(spec.name not in shapes for spec in specs):
        await asyncio.sleep(0.05)
        shapes = await topic_shapes(admin)
    return {spec.name: shapes[spec.name] for spec in specs}


async def review(
    admin: AIOKafkaAdminClient,
    specs: Sequence[TopicSpec],
    shapes: dict[str, TopicShape],
    adopt: bool = True,
) -> list[str]:
    """A line for each mismatch in settings or replicas.

    A topic with no settings of its own was created by the broker for an early client, and is
    given ours if `adopt`. What somebody chose is only reported.
    """
    is_cluster = await _known_brokers(admin) > 1
    asked = [ConfigResource(ConfigResourceType.TOPIC, spec.name) for spec in specs]
    (response,) = await admin.describe_configs(asked)
    found = {name: entries for _, _, _, name, entries in response.resources}
    lines = []
    for spec in specs:
        entries = found.get(spec.name, [])
        shape, actual = shapes[spec.name], {entry[0]: entry[1] for entry in entries}
        if adopt and _is_bare(entries) and await _configure(admin, spec, shape.replicas):
            lines.append(f"topic {spec.name} had the broker's defaults and now has its settings")
        else:
            lines += _mismatches(spec.name, spec.settings | _durability(shape.replicas), actual)
        if is_cluster and shape.replicas < REPLICAS:
            lines.append(
                f"topic {spec.name} has replication factor {shape.replicas}, not {REPLICAS}; add "
                f"replicas with kafka-reassign-partitions.sh, then set min.insync.replicas to 2"
            )
        if shape.in_sync < shape.replicas:
            lines.append(
                f"topic {spec.name} has {shape.in_sync} of {shape.replicas} replicas in sync; "
                "bring the missing broker back"
            )
    return lines


async def topic_shapes(admin: AIOKafkaAdminClient) -> dict[str, TopicShape]:
    # Asking for topics by name would make a broker create them, with its defaults.
    return {
        topic["topic"]: TopicShape(
            len(partitions),
            min(len(p["replicas"]) for p in partitions),
            min(len(p["isr"]) for p in partitions),
        )
        for topic in await admin.describe_topics()
        if (partitions := topic["partitions"]) and all(p["leader"] >= 0 for p in partitions)
    }


async def group_offsets(
    admin: AIOKafkaAdminClient, group: str
) -> dict[TopicPartition, OffsetAndMetadata]:
    """A new cluster sets up its coordinators only when one is first asked for."""
    backoff, last_try = Backoff(longest=0.5), time.monotonic() + COORDINATOR_SECONDS
    while time.monotonic() < last_try:
        try:
            return dict(await admin.list_consumer_group_offsets(group))
        except (CoordinatorNotAvailableError, CoordinatorLoadInProgressError, NotCoordinatorError):
            await backoff.sleep()
    raise Unreachable(
        f"Kafka has no coordinator for the group {group}; check that enough brokers are up for "
        "offsets.topic.replication.factor"
    )


async def deleted_topics(admin: AIOKafkaAdminClient, topics: Topics) -> list[str]:
    """The public topics that were deleted, and that no worker has seen to since.

    Workers keep an offset on every topic. Kafka drops it with the topic, so its absence shows a
    deletion even after a new topic has taken the name.
    """
    kept = {place.topic for place in await group_offsets(admin, topics.backup_group)}
    return [spec.name for spec in topics.public() if kept and spec.name not in kept]


async def _create(admin: AIOKafkaAdminClient, specs: Sequence[TopicSpec]) -> None:
    """Metadata leaves out a broker that is down, but the controller still gives it replicas."""
    fewest = min(REPLICAS, await _known_brokers(admin))
    for replicas in range(REPLICAS, fewest - 1, -1):
        response = await admin.create_topics(
            [NewTopic(s.name, s.partitions, replicas, None, _texts(s, replicas)) for s in specs]
        )
        too_few_brokers = False
        for name, code, cause in response.topic_errors:
            if code == InvalidReplicationFactorError.errno:
                too_few_brokers = True
            elif code not in (0, TopicAlreadyExistsError.errno):
                error = Unreachable if for_code(code).retriable else Refused
                raise error(f"can't create the topic {name}: {cause or for_code(code).__name__}")
        if not too_few_brokers:
            return
    raise Unreachable(f"the topic {specs[0].name} needs {fewest} replicas, and a broker is down")


async def _known_brokers(admin: AIOKafkaAdminClient) -> int:
    """Those that are up, and those that hold a replica."""
    up = {broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]}
    partitions = (p for topic in await admin.describe_topics() for p in topic["partitions"])
    return len(up.union(*(p["replicas"] for p in partitions)))


def _durability(replicas: int) -> dict[str, object]:
    return {"min.insync.replicas": MIN_IN_SYNC} if replicas >= REPLICAS else {}


def _texts(spec: TopicSpec, replicas: int) -> dict[str, str]:
    settings = spec.settings | spec.tuning | _durability(replicas)
    return {name: str(value) for name, value in settings.items()}


def _is_bare(entries: list[Any]) -> bool:
    return bool(entries) and all(entry[3] != _SET_ON_THE_TOPIC for entry in entries)


async def _configure(admin: AIOKafkaAdminClient, spec: TopicSpec, replicas: int) -> bool:
    change = ConfigResource(ConfigResourceType.TOPIC, spec.name, _texts(spec, replicas))
    (response,) = await admin.alter_configs([change])
    return not any(code for code, *_ in response.resources)


def _mismatches(topic: str, settings: dict[str, object], actual: dict[str, str]) -> list[str]:
    return [
        f"topic {topic} has {name}={actual[name]}; set it to {wanted} with kafka-configs.sh"
        for name, wanted in settings.items()
        if name in actual and not _satisfies(name, actual[name], str(wanted))
    ]


def _satisfies(name: str, actual: str, wanted: str) -> bool:
    if name in _MORE_IS_FINE:
        return int(actual) < 0 or int(actual) >= int(wanted)
    return set(actual.replace(" ", "").split(",")) == set(wanted.split(","))
