"""Keeps a broker that has stopped answering from holding up the work that others can do.

A frozen broker takes connections and never answers. aiokafka's client connects to one broker at a
time, asks for metadata one at a time, and waits out each timeout, so its delays add up to minutes.
This overrides private parts of it; `tests/worker/test_failover.py` tries them.
"""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.conn import CloseReason, create_conn
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    NodeNotReadyError,
    RequestTimedOutError,
    for_code,
)
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.metadata import MetadataRequest

log = logging.getLogger(__name__)

Address = tuple[str, int]

HEAD_START_SECONDS = 0.5
"""For what any broker can answer: how long one has before the next is asked too."""
OVERDUE_SECONDS = 3.0
"""Longer than a fetch waits for records."""
RECHECK_SECONDS = 1.0
MAX_LOOKUPS, LOOKUPS_SECONDS = 3, 0.5
"""So many in that time. While a partition has no leader, aiokafka asks again without a pause."""

_FAILURES = (OSError, KafkaError)
_HEARTBEATS = ConnectionGroup.COORDINATION + 1
"""A connection of their own. A broker serves each connection in order, and holds a commit for
5 s while a replica is frozen, so a heartbeat behind commits would miss its session."""


class _Pending(NamedTuple):
    node: int
    since: float


class FailoverClient(AIOKafkaClient):  # type: ignore[misc]
    """While a request is overdue it asks the other brokers, and gives up on one that they dropped.

    Timeouts stay long, so a broker that is only slow loses no request.
    """

    @classmethod
    def adopt(cls, client: Any, settings: dict[str, Any], seen: set[Address], resend: bool) -> None:
        """aiokafka's producers and consumers make their own client, and take no other.

        `settings` are for its connections. `seen` holds the brokers that earlier clients found.
        Without `resend`, a request that was sent gets its whole timeout.
        """
        client.__class__ = cls
        client._prepare(settings, seen, resend)

    def _prepare(self, settings: dict[str, Any], seen: set[Address], resend: bool) -> None:
        self._settings, self._seen, self._resend = settings, seen, resend
        self._connecting: dict[tuple[int, int], asyncio.Task[Any]] = {}
        self._pending: dict[object, _Pending] = {}
        """By the task that connects, or the request's own token and its connection."""
        self._recheck: asyncio.TimerHandle | None = None
        self._lookups = deque[float](maxlen=MAX_LOOKUPS)

    async def bootstrap(self) -> None:
        given = [(host, port) for host, port, _ in self.hosts]
        metadata = await _first_answer(self._ask_address, [*given, *self._seen.difference(given)])
        if metadata is None:
            raise KafkaConnectionError(f"Unable to bootstrap from {given}")
        self._learn(self.cluster, metadata)
        self._sync_task: Any = self._sync_task or asyncio.create_task(self._md_synchronizer())

    async def close(self) -> None:
        if self._recheck:
            self._recheck.cancel()
        for task in self._connecting.values():
            task.cancel()
        await super().close()

    def get_random_node(self) -> int | None:
        return next(iter(self._nodes()), None)

    async def coordinator_lookup(self, coordinator_type: int, coordinator_key: str) -> int:
        request = FindCoordinatorRequest(coordinator_key, coordinator_type)
        answer = await _first_answer(lambda node: self.send(node, request), self._nodes())
        if answer is None:
            raise NodeNotReadyError("no broker named the coordinator")
        if answer.error_code:
            raise for_code(answer.error_code)()
        return int(answer.coordinator_id)

    async def send(
        self, node_id: int, request: Any, *, group: int = ConnectionGroup.DEFAULT
    ) -> Any:
        # aiokafka shields a commit in a task, whose error nobody takes once its caller has left.
        if isinstance(request, OffsetCommitRequest) and (task := asyncio.current_task()):
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        if isinstance(request, HeartbeatRequest):
            group = _HEARTBEATS
        if self._was_dropped(node_id) and not isinstance(request, MetadataRequest):
            self.force_metadata_update()
            raise NodeNotReadyError(f"Kafka has dropped broker {node_id}")
        if (connection := await self._get_conn(node_id, group=group)) is None:
            raise NodeNotReadyError(f"no connection to broker {node_id}")
        self._watch(key := (object(), connection), node_id)
        try:
            with _reset_as_lost(connection):
                response = await connection.send(request)
        except TimeoutError as error:
            connection.close(reason=CloseReason.CONNECTION_TIMEOUT)
            raise RequestTimedOutError from error
        finally:
            del self._pending[key]
        # aiokafka would take a coordinator that has moved for a group with no offsets.
        if (
            isinstance(request, OffsetFetchRequest)
            and response.API_VERSION >= 2
            and response.error_code
        ):
            raise for_code(response.error_code)()
        return response

    async def _get_conn(self, node_id: int, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        key = node_id, group
        if (connection := self._conns.get(key)) and connection.connected():
            return connection
        if not (task := self._connecting.get(key)):
            task = self._connecting[key] = asyncio.create_task(self._connect(key))
            self._watch(task, node_id)
            task.add_done_callback(
                lambda done: (self._connecting.pop(key), self._pending.pop(done))
            )
        await asyncio.wait([task])
        if connection := None if task.cancelled() else task.result():
            return connection
        self.force_metadata_update()
        return None

    async def _connect(self, key: tuple[int, int]) -> Any:
        if (broker := self.cluster.broker_metadata(key[0])) is None:
            return None
        try:
            self._conns[key] = await self._open(
                (broker.host, broker.port), self._on_connection_closed
            )
        except _FAILURES:
            return None
        return self._conns[key]

    async def _open(self, address: Address, on_close: Any = None) -> Any:
        with _reset_as_lost():
            return await create_conn(
                *address,
                client_id=self._client_id,
                request_timeout_ms=self._request_timeout_ms,
                max_idle_ms=self._connections_max_idle_ms,
                on_close=on_close,
                **self._settings,
            )

    async def _ask_address(self, address: Address) -> Any:
        connection = await self._open(address)
        try:
            with _reset_as_lost():
                metadata = await connection.send(MetadataRequest([]))
        finally:
            connection.close()
        return metadata if metadata.brokers else None

    async def _metadata_update(self, cluster_metadata: Any, topics: Iterable[str] | None) -> bool:
        """An error would end aiokafka's task for this unseen, and leave all that wait for it."""
        if len(self._lookups) == MAX_LOOKUPS:
            await asyncio.sleep(self._lookups[0] + LOOKUPS_SECONDS - time.monotonic())
        self._lookups.append(time.monotonic())
        try:
            return await self._find_leaders(cluster_metadata, topics)
        except Exception:
            log.exception("Kafka's leaders were not looked up")
            return False

    async def _find_leaders(self, cluster_metadata: Any, topics: Iterable[str] | None) -> bool:
        async def ask(node: int) -> Any:
            metadata = await self.send(node, MetadataRequest(list(topics) if topics else None))
            return metadata if metadata.brokers else None

        if (metadata := await _first_answer(ask, self._nodes())) is None:
            cluster_metadata.failed_update(None)
            return False
        self._learn(cluster_metadata, metadata)
        self._abandon({node for node, *_ in metadata.brokers})
        return True

    def _learn(self, cluster: Any, metadata: Any) -> None:
        cluster.update_metadata(metadata)
        found = {(host, port) for _, host, port, *_ in metadata.brokers}
        # Clients on other threads read the set, so a live broker is never missing from it.
        self._seen |= found
        self._seen &= found

    def _was_dropped(self, node: int) -> bool:
        """Another client of this process has found that out, while this one was idle."""
        broker = self.cluster.broker_metadata(node)
        return broker is not None and (broker.host, broker.port) not in self._seen

    def _nodes(self) -> list[int]:
        """In random order, but those that keep a request waiting come last."""
        late = {pending.node for pending in self._overdue().values()}
        late.update(node for node, _ in self._connecting)
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        return sorted(random.sample(nodes, len(nodes)), key=late.__contains__)

    def _overdue(self) -> dict[object, _Pending]:
        limit = time.monotonic() - OVERDUE_SECONDS
        return {key: pending for key, pending in self._pending.items() if pending.since <= limit}

    def _watch(self, key: object, node: int) -> None:
        self._pending[key] = _Pending(node, time.monotonic())
        self._recheck = self._recheck or self._loop.call_later(OVERDUE_SECONDS, self._check)

    def _check(self) -> None:
        """One timer serves all requests, and none runs while the client is idle."""
        self._recheck = None
        if oldest := next(iter(self._pending.values()), None):
            left = oldest.since + OVERDUE_SECONDS - time.monotonic()
            if left <= 0:
                self.force_metadata_update()
            self._recheck = self._loop.call_later(max(left, RECHECK_SECONDS), self._check)

    def _abandon(self, alive: set[int]) -> None:
        """Their callers get the errors of a lost connection, and turn to the new leaders."""
        for key, pending in self._overdue().items():
            if pending.node in alive:
                continue
            if isinstance(key, asyncio.Task):
                key.cancel()
            elif self._resend and isinstance(key, tuple):
                key[1].close(reason=CloseReason.CONNECTION_TIMEOUT)


@contextmanager
def _reset_as_lost(connection: Any = None) -> Iterator[None]:
    """Under uvloop, a write just after the broker has reset the socket raises `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if "the handler is closed" not in str(error):
            raise
        if connection:
            connection.close(reason=CloseReason.CONNECTION_BROKEN)
        raise KafkaConnectionError("the broker has reset the connection") from None


async def in_live_cluster(consumer: Any) -> bool:
    """It knows several brokers, and one of them answers."""
    client = consumer._client
    if len(client.cluster.brokers()) < 2:
        return False
    await asyncio.wait([update := client.force_metadata_update()], timeout=OVERDUE_SECONDS)
    return bool(update.done() and update.result())


async def _first_answer(ask: Callable[[Any], Coroutine[Any, Any, Any]], whom: list[Any]) -> Any:
    """Asks one after another, without waiting long for each. None if all of them fail."""

    async def attempt(one: Any) -> Any:
        try:
            return await ask(one)
        except _FAILURES:
            return None

    asked: set[asyncio.Task[Any]] = set()
    try:
        while whom or asked:
            if whom:
                asked.add(asyncio.create_task(attempt(whom.pop(0))))
            done, asked = await asyncio.wait(
                asked,
                timeout=HEAD_START_SECONDS if whom else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if answers := [answer for task in done if (answer := task.result())]:
                return answers[0]
        return None
    finally:
        for task in asked:
            task.cancel()
