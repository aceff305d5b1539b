"""What each release stored opens whole, and what a later one stored is refused."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from loopwarden.archive.database import ClickHouse
from loopwarden.archive.retention import Retention
from loopwarden.archive.store import FOLDER
from loopwarden.hook.session import Session
from loopwarden.hook.store import HookStore
from loopwarden.kafka.policy import policy_after
from loopwarden.kafka.records import approval_of
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.times import parse_duration
from loopwarden.policy.adapted import hook_policy
from loopwarden.policy.loading import parse_policy
from loopwarden.runtime.tokens import hashed, load_tokens
from loopwarden.server.alerts.outbox import OUTBOX_FILE, AlertOutbox
from loopwarden.server.embedded.store import LOG_FILE, EventLog
from loopwarden.server.options import Options
from loopwarden.server.running import Server
from tests.archive.opening import open_archive
from tests.embedded.rig import START
from tests.hook.claude import decision
from tests.server.running import Api
from tests.support import cli, json_lines, wait_until
from tests.upgrade import stored, story

RELEASES = sorted(stored.SAMPLES.iterdir())
KEPT = Retention(*[parse_duration(story.LONG)] * 3)
APPROVALS = {"granted": "granted", "asking": "waiting"}
FURTHER_VERDICTS = {
    ("useless_retry", "block", "retrying"),
    ("repeated_plan", "block", "planning"),
    ("cost_overrun", "warn", None),
    ("mutual_wait", "block", "right"),
}
LATER_FORMAT = 9


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def sample(request):
    return request.param


def goes_on_where_it_stopped(api):
    def standing():
        return {(v["rule"], v["action"], v["run"]): v for v in api.verdicts()}

    before = standing()
    assert [key for key in before if key[1] == "kill"] == [("useless_retry", "kill", "killed")]
    api.post(story.FURTHER)
    wait_until(lambda: len(standing().keys() - before) >= len(FURTHER_VERDICTS), "the verdicts")
    after = standing()
    assert after.keys() - before == FURTHER_VERDICTS
    assert after["cost_overrun", "warn", None]["value"] == 40 + 25.25 + 10
    assert {v["policy"] for v in after.values()} == {parse_policy(story.POLICY).version}


def with_archive(sample, data):
    with closing(ClickHouse(data / FOLDER, stored.DATABASE)) as database:
        stored.load_archive(sample / "archive.sql", database)


def test_the_log_and_the_archive_of_serve(sample, tmp_path):
    stored.load_sqlite(sample / "log.sql", tmp_path / LOG_FILE)
    with_archive(sample, tmp_path)
    with closing(EventLog(tmp_path)) as store:
        assert {approval.run: approval.status for approval in store.approvals()} == APPROVALS
    with Server(Options(tmp_path, retention=KEPT)) as server, (api := Api(server.url)).http:
        goes_on_where_it_stopped(api)
        sent = story.CHECKPOINTED + story.AFTER_THE_CHECKPOINT + story.FURTHER
        distinct = len({(event["run"], event["id"]) for event in sent})
        found = api.sql("SELECT count(), sum(cost_usd) FROM events WHERE kind != 'operator'")
        assert found == [[distinct, 75.25]]
        assert api.sql("SELECT run FROM verdicts WHERE action = 'kill' AND NOT shadow") == [
            ["killed"]
        ]


def test_an_upgraded_archive_is_like_a_new_one_and_a_newer_one_is_refused(sample, tmp_path):
    """It fails when a released migration is edited, where a new one should have been added."""

    def columns(namespace):
        with closing(open_archive(None, tmp_path, namespace, KEPT)) as archive:
            where = f"database = '{namespace}' ORDER BY table, position"
            return archive.database.rows(
                f"SELECT table, name, type FROM system.columns WHERE {where}"
            )

    with closing(ClickHouse(tmp_path / FOLDER, stored.DATABASE)) as database:
        stored.load_archive(sample / "archive.sql", database)
        assert columns(stored.DATABASE) == columns("new")
        database.command("INSERT INTO migrations (version, name) VALUES (9999, 'later')")
        with pytest.raises(LoopwardenError, match="newer release"):
            columns(stored.DATABASE)


def test_the_topics_of_workers(sample, kafka, namespace, probe, start_worker, tmp_path):
    stored.load_kafka(sample / "kafka.jsonl", kafka, probe)
    worker = start_worker(policy=None)
    options = Options(tmp_path, kafka=kafka, namespace=namespace, archive=False)
    with Server(options) as server, (api := Api(server.url)).http:
        goes_on_where_it_stopped(api)
    assert probe.records("dead-letter") == []

    probe.produce("notes", [bytes([LATER_FORMAT, 0x90])], key="shop")
    assert worker.process.wait(60) == 2
    assert f"format {LATER_FORMAT}" in worker.output.splitlines()[-1]
    assert probe.records("dead-letter") == []


def test_a_worker_refuses_newer_rows(kafka, namespace, probe):
    stored.load_kafka(RELEASES[-1] / "kafka.jsonl", kafka, probe)
    row = bytes([LATER_FORMAT, 0x90])
    assert probe.produce("workers-runs-changelog", [row], key='"shop/later"', partition=0) == []
    done = cli("worker", "--kafka", kafka, "--namespace", namespace)
    assert done.returncode == 2
    assert "upgrade loopwarden" in done.stderr.splitlines()[-1]


def record(key, value):
    return SimpleNamespace(
        key=key, value=value, topic="t", offset=0, timestamp=START, timestamp_type=1
    )


def records_of(sample, topic):
    lines = json_lines((sample / "kafka.jsonl").read_text())
    found = (line for line in lines if line.get("topic") == topic)
    return [record(stored.as_bytes(x["key"]), stored.as_bytes(x["value"])) for x in found]


def test_the_approvals_topic(sample, caplog):
    approvals = map(approval_of, records_of(sample, "approvals"))
    assert {approval.run: approval.status for approval in approvals} == APPROVALS
    assert approval_of(record(b"id", json.dumps({"version": LATER_FORMAT}).encode())) is None
    assert "upgrade loopwarden" in caplog.text


def test_the_policy_topic(sample, caplog):
    newer = [record(b"policy.v9", b'mode = "off"'), record(b"brake.v9:[null,null]", b"")]
    policy = policy_after(records_of(sample, "policy") + newer)
    assert (policy.text, policy.manual_shadows) == (story.POLICY, (story.MANUAL_SHADOW,))
    assert caplog.text.count("upgrade loopwarden") == 2


def test_the_outbox_of_alerts(sample, tmp_path):
    stored.load_sqlite(sample / "alerts.sql", tmp_path / OUTBOX_FILE)
    with closing(AlertOutbox(tmp_path, START)) as outbox:
        (alert,) = outbox.due("receiver", START, 10)
        assert json.loads(alert.body)["data"]["verdict"]["run"] == "killed"
        outbox.remove("receiver", [alert])
        outbox.add(alert, ["receiver"], START, START)
        assert outbox.counts() == {}


def hook_answer(folder, number):
    with HookStore(folder, "s") as store, store.transaction():
        given = story.hook_input("PreToolUse", number)
        return Session(store, hook_policy(None), given, START).answer()


def test_the_store_of_the_hook(sample, tmp_path):
    stored.load_sqlite(sample / "hook.sql", tmp_path / "hook.sqlite")
    answers = [hook_answer(tmp_path, number) for number in range(5, 9)]
    assert decision(answers[0]) == "deny"
    assert answers[-1]["continue"] is False


def test_the_file_of_tokens(sample, tmp_path):
    token = load_tokens(sample / "tokens.toml")["sample"]
    assert (token.sha256, token.role) == (hashed(story.TOKEN), "read")
    text = (sample / "tokens.toml").read_text().replace("version = 1", f"version = {LATER_FORMAT}")
    (tmp_path / "tokens.toml").write_text(text)
    with pytest.raises(LoopwardenError, match=r"version|format"):
        load_tokens(tmp_path / "tokens.toml")


def start_serve(folder):
    with Server(Options(folder, archive=False)):
        pass


@pytest.mark.parametrize(
    ("name", "file", "change", "open_it"),
    [
        ("log.sql", LOG_FILE, "PRAGMA user_version = 9", start_serve),
        ("log.sql", LOG_FILE, "UPDATE state SET value = x'0990'", start_serve),
        ("alerts.sql", OUTBOX_FILE, "PRAGMA user_version = 9", lambda at: AlertOutbox(at, START)),
        ("hook.sql", "hook.sqlite", "PRAGMA user_version = 9", lambda at: hook_answer(at, 5)),
    ],
    ids=["log", "state", "alerts", "hook"],
)
def test_a_newer_file_is_refused_and_left_as_it_is(name, file, change, open_it, tmp_path):
    stored.load_sqlite(RELEASES[-1] / name, tmp_path / file, then=change)
    before = stored.dump_sqlite(tmp_path / file)
    with pytest.raises(LoopwardenError, match="upgrade"):
        open_it(tmp_path)
    assert stored.dump_sqlite(tmp_path / file) == before
