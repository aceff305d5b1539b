"""One worker on the real broker, shared by the tests that don't disturb it."""

import subprocess
import sys
from contextlib import closing
from itertools import takewhile

import psutil
import pytest

from loopwarden.client import CAUGHT_UP
from loopwarden.client.kafka import KafkaClient
from loopwarden.kafka.feed import KafkaFeed
from loopwarden.kafka.records import partition_of
from loopwarden.model.erasure import erased, erasure_event
from loopwarden.policy.loading import parse_policy
from tests.support import ROOT, wait_until
from tests.worker.cluster import Worker, new_namespace
from tests.worker.probe import stuck_run

PARTITIONS = 3
POLICY = """
[budgets.agent]
limit_usd = 12

[mutual_wait]
kill_after = "1s"

[fleets.trial]
mode = "shadow"
"""

# A worker whose core fails on one tool, as it might through a bug.
FAULTY_CORE = """
from loopwarden.cli import main
from loopwarden.detect import RunStage

judge = RunStage.event
def event(self, event, *place):
    if event.tool == "poison":
        raise KeyError(event.text)
    return judge(self, event, *place)
RunStage.event = event
main()
"""


@pytest.fixture(scope="module")
def namespace():
    return new_namespace()


@pytest.fixture(scope="module", autouse=True)
def worker(kafka, namespace):
    program = [sys.executable, "-c", FAULTY_CORE]
    with Worker(kafka, namespace, POLICY, PARTITIONS, program) as worker:
        yield worker.ready()
        print(worker.output)


@pytest.fixture
def client(kafka, namespace):
    with closing(KafkaClient(kafka, namespace)) as client:
        yield client


def home(run, fleet="shop"):
    return partition_of(f"{fleet}/{run}", PARTITIONS)


def test_it_says_what_is_in_force_and_opens_no_port(worker):
    assert "enforce" in worker.output
    assert "$12" in worker.output
    sockets = psutil.Process(worker.process.pid).net_connections()
    assert sockets
    assert not [socket for socket in sockets if socket.status == psutil.CONN_LISTEN]


def test_changelogs_are_only_compacted_and_refuse_a_late_write(probe):
    for table in ("runs", "plans", "retries", "fleets", "graph", "spend"):
        assert probe.partitions(f"workers-{table}-changelog") == PARTITIONS
        assert probe.settings(f"workers-{table}-changelog")["cleanup.policy"] == "compact"
    probe.produce("events", stuck_run("clock", tries=1), key="shop/clock")
    now = max(record.timestamp()[1] for record in probe.records("events"))
    (error,) = probe.produce("workers-runs-changelog", [b""], key='"x"', timestamp=now - 9000)
    assert error.name() == "INVALID_TIMESTAMP"


def test_the_plain_client_example_reads_its_kill(kafka, namespace):
    example = ROOT / "examples" / "python" / "plain_kafka.py"
    done = subprocess.run(
        [sys.executable, example, kafka, namespace], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["warn", "block", "kill"]
    code = example.read_text().partition("producer = ")[2]
    assert code in (ROOT / "docs" / "kafka.md").read_text()


def test_a_late_subscriber_learns_what_stands(probe, client):
    afresh = {"kind": "run_start", "fleet": "late", "run": "restarted"}
    probe.produce("events", [*stuck_run("restarted", "late"), afresh], key="late/restarted")
    probe.produce("events", stuck_run("dead", "late"), key="late/dead")
    kill = probe.wait_for_verdict(run="dead", action="kill")
    probe.wait_for_verdict(ref=probe.wait_for_verdict(run="restarted", action="kill").id)

    _, *standing = takewhile(lambda item: item is not CAUGHT_UP, client.follow(fleet="late"))
    assert [verdict for verdict in standing if verdict.action == "kill"] == [kill]
    (record,) = [r for r in probe.records("control") if r.key() == kill.id.encode()]
    assert dict(record.headers()) == {"action": b"kill", "fleet": b"late"}


def test_shadow_verdicts_have_their_own_topic(probe):
    probe.produce("events", stuck_run("quiet", "trial"), key="trial/quiet")
    wait_until(lambda: any(v.action == "kill" for v in probe.verdicts("shadow")), "a shadow kill")
    assert not [verdict for verdict in probe.verdicts() if verdict.fleet == "trial"]


def test_ticks_fire_a_timer_in_silence(probe):
    wait = {"kind": "wait", "fleet": "shop", "run": "knot"}
    waits = [{**wait, "agent": "a", "to": "b"}, {**wait, "agent": "b", "to": "a"}]
    probe.produce("events", waits, key="shop/knot")
    assert probe.wait_for_verdict(run="knot", action="kill").rule == "mutual_wait"


def test_what_cannot_be_judged_is_a_dead_letter_and_neighbours_are_judged(worker, probe):
    bad = {
        b"{ not json": "JSON",
        b"\xc3\x01" + bytes(12): "unknown Avro schema",
        b'{"kind": "llm_call", "cost_usd": -1}': "cost_usd",
        b"": "empty",
        b'{"kind":"plan","fleet":"shop","run":"amid","tool":"poison","text":"hunter2"}': "fault",
    }
    mixed = [item for pair in zip(bad, stuck_run("amid"), strict=True) for item in pair]
    probe.produce("events", mixed, key="shop/amid", partition=home("amid"), headers={"mine": "1"})
    probe.wait_for_verdict(run="amid", action="kill")

    wait_until(lambda: probe.records("dead-letter")[4:], "five dead letters")
    letters = probe.records("dead-letter")
    assert [letter.value() for letter in letters] == list(bad)
    for letter, cause in zip(letters, bad.values(), strict=True):
        headers = dict(letter.headers())
        assert cause in headers["reason"].decode()
        assert headers["source"].decode().startswith(f"{probe.topic('events')}:{home('amid')}:")
        assert (letter.key(), headers["mine"]) == (b"shop/amid", b"1")
    assert "KeyError" in worker.output
    assert "hunter2" not in worker.output


def test_misrouted_events_are_judged_in_order_and_archived_once(kafka, namespace, probe):
    probe.produce("events", stuck_run("astray"), partition=(home("astray") + 1) % PARTITIONS)
    kill = probe.wait_for_verdict(run="astray", action="kill")

    fed = []
    with closing(KafkaFeed(kafka, namespace)) as feed:
        wait_until(lambda: fed.extend(feed.read().events) or (fed and not feed.lag()), "the feed")
    ids = [row.event.id for row in fed if row.event.run == "astray"]
    assert len(ids) == 5
    assert kill.event == ids[-1]
    assert {evidence.id for evidence in kill.evidence} <= set(ids)


def test_a_misrouted_run_that_is_sent_again_counts_once(probe):
    run = {"fleet": "resent", "run": "twice"}
    astray = (partition_of("resent/twice", PARTITIONS) + 1) % PARTITIONS
    call = {**run, "kind": "llm_call", "id": "e2", "cost_usd": 5}
    events = [{**run, "kind": "run_start", "id": "e1"}, call]
    for _ in range(2):
        probe.produce("events", events, partition=astray)
        probe.wait_for_checkpoints(["events"])  # So that the copies arrive at different times.
    probe.produce("events", [{**call, "id": "e3", "cost_usd": 8}], partition=astray)
    assert probe.wait_for_verdict(fleet="resent", action="block").spent_usd == 13


def test_an_event_near_the_size_limit_is_forwarded_and_judged(probe):
    events = stuck_run("huge", tries=3, args={"file": "x" * 1_048_200})
    assert not probe.produce("events", events, partition=(home("huge") + 1) % PARTITIONS)
    assert probe.wait_for_verdict(run="huge", action="block").tool == "get_order"


def test_a_new_policy_takes_effect_and_a_bad_one_does_not(worker, probe, client):
    strict = parse_policy(POLICY + "[fleets.strict.run_limit]\nmax_steps = 1")
    client.publish(strict)
    worker.wait_for(strict.version)
    probe.produce("policy", ["[run_limt]"], key="policy")
    worker.wait_for("run_limt")
    probe.produce("events", stuck_run("brief", "strict", tries=2), key="strict/brief")
    assert probe.wait_for_verdict(run="brief", action="kill").rule == "run_limit"


def test_a_client_sees_that_workers_keep_up(kafka, client):
    wait_until(lambda: client.last_checkpoint() is not None, "the first checkpoints")
    assert client.lag().behind < 60_000
    with closing(KafkaClient(kafka, new_namespace())) as unattended:
        assert unattended.last_checkpoint() is None


def test_nothing_that_a_worker_derives_from_a_record_holds_its_key(probe):
    key = "sk-" + "Zq7" * 12
    events = stuck_run("leaky", args={"key": key}, error=key, labels={"key": key}, cost_usd=0.01)
    unreadable = events[0] | {"cost_usd": key}
    astray = (home("leaky") + 1) % PARTITIONS
    probe.produce("events", [unreadable, *events], partition=astray, headers={"api-key": "Zq7Zq7"})
    probe.produce("events", [e | {"run": "home"} for e in events], partition=home("home"))
    for run in ("leaky", "home"):
        probe.wait_for_verdict(run=run, action="kill")
    wait_until(lambda: any(b"leaky" in r.value() for r in probe.records("dead-letter")), "a letter")
    derived = [r for r in probe.records("events") if "loopwarden-origin" in dict(r.headers() or ())]
    derived += [r for topic in ("control", "notes", "dead-letter") for r in probe.records(topic)]
    assert "Zq7" not in str([(record.value(), record.headers()) for record in derived])


def test_an_erased_copy_takes_a_verdicts_key_and_readers_keep_the_copy(probe, client):
    probe.produce("events", stuck_run("erased", tries=3), partition=home("erased"))
    block = probe.wait_for_verdict(run="erased", action="block")
    client.send([erasure_event(erased(block))])
    assert probe.wait_for_verdict(id=block.id, args=None) == erased(block)
    assert [r.key() for r in probe.records("control")].count(block.id.encode()) == 2
    standing = takewhile(lambda item: item is not CAUGHT_UP, client.follow("shop", "erased"))
    assert erased(block) in list(standing)


def test_a_worker_checkpoints_sums_past_64_bits(worker, probe):
    spend = {"kind": "llm_call", "fleet": "trial", "run": "dear", "cost_usd": 500_000_000}
    probe.produce("events", [spend] * 40, partition=home("dear", "trial"))
    probe.wait_for_checkpoints()
    assert worker.process.poll() is None and "unsaved" not in worker.output
