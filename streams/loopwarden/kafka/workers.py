"""Whether workers are judging a namespace, as their ticks and their consumer group show."""

import time
from typing import Any

from aiokafka import TopicPartition

from loopwarden.kafka.admin import group_offsets, topic_shapes
from loopwarden.kafka.connection import Connection, opened, started
from loopwarden.kafka.topics import Topics

READY = "Worker ready"
"""Begins the documented line that a worker logs once it has its partitions."""


async def group_status(admin: Any, topics: Topics, partitions: int) -> tuple[int, int | None]:
    """The number of workers, and the oldest checkpoint's time: None while a partition has none."""
    commits = await group_offsets(admin, topics.worker_group)
    (described,) = await admin.describe_consumer_groups([topics.worker_group])
    # Workers commit, beside each offset, when the record before it arrived.
    arrivals = [int(c.metadata) for c in commits.values() if (c.metadata or "").isdigit()]
    oldest = min(arrivals, default=None) if len(arrivals) >= 2 * partitions else None
    return len(described.groups[0][5]), oldest


class TickWatcher:
    """Workers tick in each partition of notes every second. An agent's ACLs let it see that."""

    def __init__(self, connection: Connection, topics: Topics) -> None:
        self._connection, self._topic = connection, topics.notes
        self._consumer: Any = None
        self._partitions: list[TopicPartition] = []
        self._moved: dict[TopicPartition, tuple[int, float]] = {}
        """Each partition's end, and when it was first seen there."""

    async def silence(self) -> float | None:
        """Seconds for which some partition has stood still. None if no worker has ever run."""
        if self._consumer is None:
            async with opened(self._connection.admin()) as admin:
                shape = (await topic_shapes(admin)).get(self._topic)
            if shape is None:
                return None
            self._partitions = [TopicPartition(self._topic, n) for n in range(shape.partitions)]
            self._consumer = await started(self._connection.consumer())
        asked = time.monotonic()
        for partition, end in (await self._consumer.end_offsets(self._partitions)).items():
            if partition not in self._moved or self._moved[partition][0] != end:
                self._moved[partition] = end, time.monotonic()
        return max(0.0, asked - min(since for _, since in self._moved.values()))
