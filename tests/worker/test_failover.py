"""A client among stand-in brokers that stop answering. `test_cluster.py` has real ones."""

import asyncio
import gc
import socket
import struct
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import pytest
import uvloop
from aiokafka import TopicPartition
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.errors import (
    CoordinatorLoadInProgressError,
    CoordinatorNotAvailableError,
    KafkaConnectionError,
    NodeNotReadyError,
    NotCoordinatorError,
)
from aiokafka.protocol.admin import ApiVersionResponse_v0
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest, OffsetFetchResponse_v2
from aiokafka.protocol.coordination import FindCoordinatorResponse_v0
from aiokafka.protocol.group import HeartbeatRequest, HeartbeatResponse_v0
from aiokafka.protocol.metadata import MetadataRequest, MetadataResponse_v1

from loopwarden.kafka import admin as kafka_admin
from loopwarden.kafka import connection, failover
from loopwarden.kafka.connection import Connection, opened
from loopwarden.model.errors import Unreachable

METADATA, OFFSET_COMMIT, OFFSET_FETCH, API_VERSIONS = 3, 8, 9, 18
FIND_COORDINATOR, HEARTBEAT = 10, 12
NODES = (1, 2, 3)


class Brokers:
    def __init__(self):
        self.ports, self.frozen, self.dropped = {}, set(), set()
        self.descriptions, self._writers = 0, {}
        self.offset_errors = [NotCoordinatorError.errno]
        """The last is given again and again."""
        self.holds_a_commit = asyncio.Event()

    def connection(self, *nodes):
        return Connection(",".join(f"127.0.0.1:{self.ports[node]}" for node in nodes))

    async def serve(self, node, reader, writer):
        self._writers[node] = writer
        with suppress(EOFError, OSError, asyncio.CancelledError):
            while request := await reader.readexactly(int.from_bytes(await reader.readexactly(4))):
                if (key := int.from_bytes(request[:2])) == OFFSET_COMMIT:
                    self.holds_a_commit.set()
                    await reader.read()  # As in Kafka, what follows on the connection waits.
                elif node not in self.frozen:
                    answer = request[4:8] + self._answer(key).encode()
                    writer.write(struct.pack(">i", len(answer)) + answer)
        writer.close()

    def reset(self, node):
        """Its latest connection, as when it is killed."""
        transport, at_once = self._writers[node].transport, struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        transport.abort()

    async def describe_again(self, times):
        wanted = self.descriptions + times
        while self.descriptions < wanted:
            await asyncio.sleep(0.01)

    def _answer(self, key):
        if key == API_VERSIONS:
            versions = [(METADATA, 1, 1), (OFFSET_COMMIT, 2, 2), (OFFSET_FETCH, 2, 2)]
            versions += [(FIND_COORDINATOR, 0, 0), (HEARTBEAT, 0, 0)]
            return ApiVersionResponse_v0(0, versions)
        if key == FIND_COORDINATOR:
            return FindCoordinatorResponse_v0(0, 3, "127.0.0.1", self.ports[3])
        if key == HEARTBEAT:
            return HeartbeatResponse_v0(0)
        if key == OFFSET_FETCH:
            code, *later = self.offset_errors
            self.offset_errors = later or [code]
            return OffsetFetchResponse_v2([], code)
        self.descriptions += 1
        alive = [
            (n, "127.0.0.1", at, None) for n, at in self.ports.items() if n not in self.dropped
        ]
        return MetadataResponse_v1(alive, alive[0][0], [])


@pytest.fixture(autouse=True)
def no_timeout_helps(monkeypatch):
    monkeypatch.setattr(connection, "_REQUEST_MS", 3_600_000)
    for name in ("HEAD_START_SECONDS", "OVERDUE_SECONDS", "RECHECK_SECONDS", "LOOKUPS_SECONDS"):
        monkeypatch.setattr(failover, name, 0.02)


@asynccontextmanager
async def cluster():
    brokers = Brokers()
    async with AsyncExitStack() as stack, asyncio.timeout(60):
        for node in NODES:
            server = await asyncio.start_server(
                lambda *streams, node=node: brokers.serve(node, *streams), "127.0.0.1", 0
            )
            stack.callback(server.close)
            brokers.ports[node] = server.sockets[0].getsockname()[1]
        yield brokers


def ask(client, node):
    return asyncio.create_task(client.send(node, MetadataRequest([])))


@pytest.mark.parametrize("working", NODES)
def test_any_broker_that_answers_will_do_to_start_and_for_metadata(working):
    async def scenario():
        async with cluster() as brokers:
            brokers.frozen = set(NODES) - {working}
            async with opened(brokers.connection(*NODES).admin()) as admin:
                assert all([await admin._client.force_metadata_update() for _ in range(5)])

    asyncio.run(scenario())


def test_a_new_client_starts_from_the_brokers_that_an_earlier_one_found():
    async def scenario():
        async with cluster() as brokers, opened((only := brokers.connection(1)).admin()):
            brokers.frozen.add(1)
            async with opened(only.admin()) as admin:
                assert len(admin._client.cluster.brokers()) == 3

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("connected", "error"), [(True, KafkaConnectionError), (False, NodeNotReadyError)]
)
def test_a_request_waits_for_a_slow_broker_but_not_for_a_dropped_one(connected, error):
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            client = admin._client
            if connected:
                await ask(client, 2)
            brokers.frozen.add(2)
            stuck = ask(client, 2)
            await brokers.describe_again(5)
            assert (await ask(client, 3)).brokers
            assert not stuck.done()
            assert 2 not in {client.get_random_node() for _ in range(5)}
            brokers.dropped.add(2)
            with pytest.raises(error):
                await stuck

    asyncio.run(scenario())


def test_a_heartbeat_does_not_wait_behind_a_commit():
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            send = partial(admin._client.send, 1, group=ConnectionGroup.COORDINATION)
            commit = asyncio.create_task(send(OffsetCommitRequest("workers", 1, "me", -1, [])))
            await brokers.holds_a_commit.wait()
            assert (await send(HeartbeatRequest("workers", 1, "me"))).error_code == 0
            assert commit.cancel()

    asyncio.run(scenario())


def test_any_broker_that_answers_will_do_to_name_the_coordinator(monkeypatch):
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            brokers.frozen = {1, 2}
            monkeypatch.setattr(admin._client, "_nodes", lambda: list(NODES))
            assert await admin._client.coordinator_lookup(CoordinationType.GROUP, "workers") == 3

    asyncio.run(scenario())


def test_an_idle_client_sends_nothing_to_a_broker_that_another_found_dropped():
    async def scenario():
        async with cluster() as brokers, AsyncExitStack() as stack:
            shared = brokers.connection(1)
            idle, busy = [
                (await stack.enter_async_context(opened(shared.admin()))) for _ in range(2)
            ]
            request = HeartbeatRequest("workers", 1, "me")
            brokers.dropped.add(2)
            await busy._client.force_metadata_update()
            with pytest.raises(NodeNotReadyError, match="dropped"):
                await idle._client.send(2, request)
            brokers.dropped.clear()
            await idle._client.force_metadata_update()
            assert (await idle._client.send(2, request)).error_code == 0

    asyncio.run(scenario())


def test_a_write_that_is_not_idempotent_gets_its_whole_timeout():
    async def scenario():
        async with (
            cluster() as brokers,
            opened(brokers.connection(1).producer(idempotent=False)) as producer,
        ):
            await ask(producer.client, 2)
            brokers.frozen.add(2)
            brokers.dropped.add(2)
            stuck = ask(producer.client, 2)
            await brokers.describe_again(5)
            assert producer.client.cluster.broker_metadata(2) is None
            assert not stuck.done()
            stuck.cancel()

    asyncio.run(scenario())


def test_a_commit_that_fails_after_its_caller_gave_up_is_not_logged(caplog):
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            await ask(admin._client, 2)
            brokers.frozen.add(2)
            request = OffsetCommitRequest("workers", 1, "member", -1, [])
            commit = asyncio.create_task(admin._client.send(2, request))
            asyncio.shield(commit).cancel()  # As a deadline does to aiokafka's `commit`.
            brokers.dropped.add(2)
            await asyncio.wait([commit])

    asyncio.run(scenario())
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_a_write_to_a_socket_that_was_just_reset_is_a_lost_connection():
    """uvloop closes it at once, tells the connection later, and raises `RuntimeError` between."""

    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            client = admin._client
            await ask(client, 2)
            transport = client._conns[2, 0]._writer.transport
            brokers.reset(2)
            while "closed=True" not in repr(transport):
                await asyncio.sleep(0)
            with pytest.raises(KafkaConnectionError):
                await client.send(2, MetadataRequest([]))
            assert (await ask(client, 2)).brokers

    uvloop.run(scenario())


def test_no_error_ends_the_search_for_leaders(monkeypatch, caplog):
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            with monkeypatch.context() as patched:
                patched.setattr(admin._client.cluster, "update_metadata", lambda _: 1 / 0)
                assert not await admin._client.force_metadata_update()
            assert await admin._client.force_metadata_update()

    asyncio.run(scenario())
    assert "ZeroDivisionError" in caplog.text


def test_a_partition_with_no_leader_is_not_asked_for_without_a_pause(monkeypatch):
    monkeypatch.setattr(failover, "LOOKUPS_SECONDS", 3600)

    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).consumer()) as consumer:
            before = brokers.descriptions
            consumer.assign([TopicPartition("leaderless", 0)])
            for _ in range(100):  # Each gives the consumer time for a lookup of its own.
                await ask(consumer._client, 2)
            assert 0 < brokers.descriptions - before - 100 <= failover.MAX_LOOKUPS

    monkeypatch.setattr(failover, "HEAD_START_SECONDS", 3600)
    asyncio.run(scenario())


def test_a_coordinator_that_has_moved_is_not_taken_for_a_group_with_no_offsets():
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            with pytest.raises(NotCoordinatorError):
                await admin._client.send(1, OffsetFetchRequest("workers", None))

    asyncio.run(scenario())


def test_a_groups_offsets_wait_for_its_coordinator_but_not_for_ever(monkeypatch):
    async def scenario():
        async with cluster() as brokers, opened(brokers.connection(1).admin()) as admin:
            absent, loading = CoordinatorNotAvailableError, CoordinatorLoadInProgressError
            brokers.offset_errors = [absent.errno, loading.errno, NotCoordinatorError.errno, 0]
            assert await kafka_admin.group_offsets(admin, "workers") == {}
            brokers.offset_errors = [absent.errno]
            monkeypatch.setattr(kafka_admin, "COORDINATOR_SECONDS", 0.05)
            with pytest.raises(Unreachable, match="no coordinator for the group workers"):
                await kafka_admin.group_offsets(admin, "workers")

    asyncio.run(scenario())
