import json
import os
import shutil
import socket
import subprocess

import pytest

from loopwarden.kafka.feed import KafkaFeed
from tests.embedded.rig import comparable, scanned
from tests.ingest.test_fixtures import FIXTURES
from tests.server.running import following, plans, serve
from tests.support import LOOPWARDEN, SCENARIOS, cli, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serve")) as running:
        yield running


def as_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events)


@pytest.mark.parametrize("name", ["retry_five_times", "cost_per_customer"])
def test_a_recording_gives_the_verdicts_of_scan(name, tmp_path):
    (scenario,) = [scenario for scenario in SCENARIOS if scenario.name == name]
    expected = scanned(scenario.events, scenario.policy_text)
    with serve(tmp_path, policy=scenario.policy_text) as server, following(server.url) as (take, _):
        done = cli("send", "--url", server.url, scenario.path)
        assert (done.returncode, done.stdout) == (0, f"Sent {len(scenario.events)} events.\n")
        heard = [take() for _ in expected]
    assert comparable(heard) == comparable(expected) != []


def test_unreadable_lines_are_named_and_the_rest_is_sent(server, tmp_path):
    filler = [{"kind": "heartbeat", "run": f"r{n}"} for n in range(2500)]
    path = tmp_path / "events.jsonl"
    path.write_text(as_lines(plans("mixed", 2)) + "{oops\n" + as_lines(filler + plans("mixed", 3)))
    done = cli("send", "--json", path, env=os.environ | {"LOOPWARDEN_URL": server.url})
    assert (done.returncode, json.loads(done.stdout)) == (2, {"sent": 2505, "problems": 1})
    assert "events.jsonl:3" in done.stderr
    assert [verdict["event"] for verdict in server.verdicts(run="mixed")] == ["p3"]


def test_standard_input_is_sent_as_it_comes(server):
    command = [*LOOPWARDEN, "send", "--url", server.url, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        process.stdin.write(as_lines(plans("piped", 3)))
        process.stdin.flush()
        wait_until(lambda: server.verdicts(run="piped"), "a verdict while the pipe is open")
    assert process.returncode == 0


def test_no_server_is_an_error():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        done = cli("send", "--url", address, "-", stdin=as_lines(plans("r", 3000)))
        both = cli("send", "--url", address, "--kafka", address, "-", stdin="")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"can't reach http://{address}" in done.stderr
    assert (both.returncode, "choose one" in both.stderr) == (2, True)


def test_only_events_from_files_reach_kafka_as_recorded(kafka, namespace, tmp_path):
    (tmp_path / "events.jsonl").write_text(as_lines(plans("file", 1)))
    target = ("--kafka", kafka, "--namespace", namespace)
    done = cli("send", *target, tmp_path / "events.jsonl", "-", stdin=as_lines(plans("pipe", 1)))
    assert done.returncode == 0, done.stderr
    feed, recorded = KafkaFeed(kafka, namespace), {}

    def read():
        recorded.update({found.event.run: found.event.recorded for found in feed.read().events})
        return len(recorded) == 2

    try:
        wait_until(read, "both events")
    finally:
        feed.close()
    assert recorded == {"file": True, "pipe": False}


def test_a_transcript_with_a_copy_of_it_is_sent_once(server, tmp_path):
    for name in "ab":
        shutil.copy(FIXTURES / "claude-code.jsonl", tmp_path / name)
    done = cli("send", "--url", server.url, tmp_path / "a", tmp_path / "b")
    assert (done.returncode, done.stdout) == (0, "Sent 7 events.\n")
    assert (
        done.stderr == f"loopwarden: {tmp_path / 'b'}: skipped, since it repeats an earlier file\n"
    )
