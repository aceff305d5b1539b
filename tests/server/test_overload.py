import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from loopwarden.model.clock import now_ms
from loopwarden.model.verdict import Verdict
from loopwarden.server import bodies, intake, stream
from loopwarden.server.bodies import Shares
from loopwarden.server.options import Options
from loopwarden.server.routes import events
from loopwarden.server.running import Server
from tests.server.running import Api, following, plans
from tests.support import wait_until


def heartbeats(fleet, count):
    return [{"kind": "heartbeat", "fleet": fleet}] * count


def kill(number, reason=""):
    fields = {"rule": "operator", "action": "kill", "scope": "run", "reason": reason}
    return Verdict(id=str(number), incident="i", ts=now_ms(), run=str(number), **fields)


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.kafka)])
def either(request, tmp_path, namespace):
    """Like `inside`, in each mode."""
    kafka = request.getfixturevalue("kafka") if request.param == "kafka" else None
    with Server(Options(tmp_path, kafka=kafka, namespace=namespace, archive=False)) as running:
        api = Api(running.url)
        api.services = running.services
        with api.http:
            yield api


@contextmanager
def slow_log(api):
    """Holds back the fleet `flood` until the block ends. Gives threads, and the turns taken."""
    gate, turns, store = threading.Event(), [], api.services.backend.store

    async def held(events):
        turns.append((events[0].fleet, len(events)))
        if events[0].fleet == "flood":
            await asyncio.to_thread(gate.wait, 60)
        await store(events)

    api.services.backend.store = held
    with ThreadPoolExecutor() as pool:
        try:
            yield pool, turns
        finally:
            gate.set()


def long_plan(fleet, length):
    return [{"kind": "plan", "fleet": fleet, "text": "x" * length}]


def test_a_flooding_fleet_is_pushed_back_and_others_go_ahead(either, monkeypatch):
    """The flood alone is past the limit for all fleets together."""
    monkeypatch.setattr(intake, "MAX_FLEET_BYTES", 2 << 20)
    monkeypatch.setattr(intake, "MAX_WAITING_BYTES", 3 << 20)
    with slow_log(either) as (pool, turns):
        flood = [pool.submit(either.post, heartbeats("flood", 1600)) for _ in range(2)]
        wait_until(lambda: either.services.intake.waiting_bytes > 3 << 20, "the flood")
        refused = either.http.post("/v1/events", json=heartbeats("flood", 1))
        either.post(plans("r", 3, "calm"))
        assert turns == [("flood", 1000), ("calm", 3)]
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert [done.result()["accepted"] for done in flood] == [1600, 1600]
    assert either.metric("loopwarden_events_stored_total") == 3203
    assert either.post(heartbeats("flood", 1))["accepted"] == 1


def test_many_fleets_together_are_pushed_back(inside, monkeypatch):
    monkeypatch.setattr(intake, "MAX_WAITING_BYTES", 10_000)
    with slow_log(inside) as (pool, turns):
        pool.submit(inside.post, heartbeats("flood", 10))
        wait_until(lambda: turns, "the first request")
        assert inside.http.post("/v1/events", json=heartbeats("other", 1)).status_code == 429


def test_one_fleets_large_bodies_leave_room_for_anothers(inside, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_SHARE_BYTES", 200_000)
    with slow_log(inside) as (pool, turns):
        pool.submit(inside.post, long_plan("flood", 200_000))
        wait_until(lambda: turns, "the first large request")
        refused = inside.http.post("/v1/events", json=long_plan("flood", 100_000))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert inside.post(long_plan("calm", 300_000))["accepted"] == 1
    assert inside.post(long_plan("flood", 300_000))["accepted"] == 1


def test_one_fleets_large_bodies_leave_a_parser_for_anothers(inside, monkeypatch):
    gate, read = threading.Event(), events.read_posted

    def slow_for_the_flood(body, **more):
        assert b"flood" not in body or gate.wait(60)
        return read(body, **more)

    monkeypatch.setattr(events, "read_posted", slow_for_the_flood)
    with ThreadPoolExecutor(4) as pool:
        flood = [pool.submit(inside.post, long_plan("flood", 100_000)) for _ in range(4)]
        wait_until(lambda: inside.services.bodies._held > 400_000, "the flood")
        assert inside.post(long_plan("calm", 100_000))["accepted"] == 1
        assert not any(request.done() for request in flood)
        gate.set()


@pytest.mark.parametrize(
    "spelling",
    [
        b'{"kind":"plan","fleet" : "%s"}',
        b'{"key": "loopwarden.fleet", "value": {"stringValue": "%s"}}',
        b"\n\x10loopwarden.fleet\x12\x06\n\x04%s\n\x1c",
    ],
)
def test_a_body_counts_for_the_fleet_that_it_names_unless_its_token_is_limited(spelling):
    shares, token = Shares(), frozenset({"docs"})
    with shares.of(None, b'{"fleet": "shop"}') as shop, shares.of(token, b"") as limited:
        with (
            shares.of(None, spelling % b"shop") as same,
            shares.of(None, spelling % b"bank") as new,
        ):
            assert same is shop is not new
        with shares.of(token, spelling % b"shop") as posing:
            assert posing is limited


def test_large_bodies_do_not_crowd_out_small_ones(inside, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 300_000)
    with slow_log(inside) as (pool, turns):
        pool.submit(inside.post, long_plan("flood", 299_000))
        wait_until(lambda: turns, "the first large request")
        assert inside.http.post("/v1/events", json=long_plan("calm", 99_000)).status_code == 429
        assert inside.post(heartbeats("calm", 100))["accepted"] == 100
    assert inside.post(long_plan("calm", 299_000))["accepted"] == 1


def test_readers_who_join_amid_verdicts_miss_and_repeat_none(inside):
    hub, joined = inside.services.hub, threading.Event()

    def post():
        count = 0
        while not joined.wait(0.001):
            hub.post(kill(count))
            count += 1
        hub.post(kill(count, "last"))

    with ThreadPoolExecutor() as pool:
        pool.submit(post)
        with following(inside.url) as first, following(inside.url) as second:
            joined.set()
            for take, (_, *heard) in (first, second):
                while not heard or heard[-1].reason != "last":
                    heard.append(take())
                assert [int(verdict.id) for verdict in heard] == list(range(len(heard)))


def test_a_reader_that_has_stopped_reading_is_dropped(inside, monkeypatch):
    monkeypatch.setattr(stream, "MAX_BACKLOG", 200)
    hub, address = inside.services.hub, httpx.URL(inside.url)
    numbers = iter(range(20_000))

    def dropped():
        for _ in range(50):
            hub.post(kill(next(numbers), "x" * 10_000))
        return hub.readers == 0

    with socket.create_connection((address.host, address.port)) as stuck:
        stuck.sendall(b"GET /v1/verdicts HTTP/1.1\r\nHost: localhost\r\n")
        stuck.sendall(b"Accept: text/event-stream\r\n\r\n")
        wait_until(lambda: hub.readers == 1, "the reader")
        wait_until(dropped, "the reader to be dropped")


def test_a_quiet_stream_is_kept_alive_and_forgotten_when_closed(inside, monkeypatch):
    monkeypatch.setattr(stream, "KEEP_ALIVE_SECONDS", 0.01)
    accept = {"Accept": "text/event-stream"}
    with inside.http.stream("GET", "/v1/verdicts", headers=accept) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
    wait_until(lambda: inside.services.hub.readers == 0, "the stream to be forgotten")
