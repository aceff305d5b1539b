"""A real worker and a real server with tokens, from their start to SIGTERM."""

import json
import re
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from loopwarden.model.signing import Signer
from loopwarden.policy.loading import parse_policy
from tests.operations.tools import DEPLOY
from tests.operations.watching import (
    address_in,
    complaints,
    messages,
    reading,
    replace_file,
    scrape,
)
from tests.server.running import serve, spending
from tests.support import LOOPWARDEN, ROOT, cli, json_lines, wait_until
from tests.worker.cluster import Worker, new_namespace
from tests.worker.probe import Probe, stuck_run

KEY = "k" * 32
WEBHOOK_SECRET = "whsec_" + "A" * 32
POLICY = "[budgets.agent]\nlimit_usd = 20\n[budgets.global]\nlimit_usd = 5000\n"
STRICTER = POLICY + "[useless_retry]\nblock_after = 2\nkill_after = 3\n"
PRIVATE = "what-an-agent-said"


@pytest.fixture
def live(kafka, tmp_path, monkeypatch):
    namespace, policy, tokens = new_namespace(), tmp_path / "policy.toml", tmp_path / "tokens.toml"
    policy.write_text(POLICY)
    made = cli("token", "create", "watcher", "--role", "read", "--tokens", tokens)
    token = re.search(r"lw_\w+", made.stdout)[0]
    monkeypatch.setenv("LOOPWARDEN_SIGNING_KEY", KEY)
    program = ["env", "LOOPWARDEN_METRICS_PORT=0", f"LOOPWARDEN_POLICY={policy}", *LOOPWARDEN]
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(kafka, namespace, None, program=program))
        worker.wait_for("budget global")
        refusing = stack.enter_context(socket.socket())
        refusing.bind(("127.0.0.1", 0))
        webhook = f"http://127.0.0.1:{refusing.getsockname()[1]}/"
        flags = ["--kafka", kafka, "--namespace", namespace, "--tokens", tokens]
        flags += ["--webhook", webhook, "--webhook-secret", WEBHOOK_SECRET, "--alert-on", "kill"]
        server = stack.enter_context(serve(tmp_path, *flags, archive=True))
        worker.ready()
        monkeypatch.setenv("LOOPWARDEN_TOKEN", token)
        metrics = address_in(worker.output, "Metrics on")
        yield SimpleNamespace(
            worker=worker,
            server=server,
            probe=Probe(kafka, namespace),
            policy=policy,
            token=token,
            of_worker=lambda: scrape(metrics),
            of_server=lambda: scrape(f"{server.url}/metrics", token),
            parts={
                "namespace": namespace,
                "kafka": kafka,
                "url": server.url,
                "worker_metrics": [metrics],
                "policy": policy,
            },
        )


def test_a_deployment_from_start_to_stop(live, monkeypatch):
    """One test, since each step would otherwise pay for starting the processes."""
    the_doctor_finds_nothing_wrong(live)
    metrics_count_what_happened(live)
    every_metric_that_is_named_exists(live)
    a_good_policy_is_taken_and_a_bad_one_is_not(live)
    the_doctor_names_each_fault(live, monkeypatch)
    both_stop_cleanly(live)


def the_doctor_finds_nothing_wrong(live):
    live.probe.wait_for_checkpoints()
    wait_until(lambda: live.server.http.get("/readyz").is_success, "the server to see the worker")
    parts = live.parts | {"worker_metrics": live.parts["worker_metrics"][0]}
    done = cli("doctor", "--json", *(f"--{n.replace('_', '-')}={v}" for n, v in parts.items()))
    findings = json_lines(done.stdout)
    assert (done.returncode, [f for f in findings if f["status"] != "ok"]) == (0, [])
    checked = {finding["check"] for finding in findings}
    assert checked >= {"server", "token", "broker", "topics", "workers", "policy", "signing"}


def metrics_count_what_happened(live):
    events = [*stuck_run("a", args={"q": PRIVATE}), spending("a", 15, "s", "shop")]
    live.probe.produce("events", [f"{{{PRIVATE}", *events], key="shop/a")
    wait_until(lambda: len(live.probe.verdicts()) == 4, "three retry verdicts and the budget's")
    samples = live.of_worker()
    assert reading(samples, "verdicts_total", rule="useless_retry") == 3
    assert reading(samples, "verdicts_total", rule="cost_overrun", action="warn") == 1
    assert reading(samples, "event_to_verdict_seconds_bucket", le="60.0") == 4
    assert reading(samples, "event_to_verdict_seconds_sum") > 0
    assert reading(samples, "events_judged_total") >= len(events)
    assert reading(samples, "dead_letters_total") == 1
    assert reading(samples, "partitions") == 2
    assert reading(samples, "state_rows") >= 2
    assert 0 <= reading(samples, "lag_seconds") < 60
    wait_until(lambda: reading(live.of_server(), "alerts_queued"), "the kill's alert")
    assert reading(live.of_server(), "verdicts_seen_total", action="kill") == 1


def every_metric_that_is_named_exists(live):
    exported = {sample.name for sample in (*live.of_worker(), *live.of_server())}
    exported.add("loopwarden_unjudged_records")  # Only with no broker: see test_no_broker.py.
    exported.add("loopwarden_evictions_total")  # It has a sample only after an eviction.
    for path in (DEPLOY / "prometheus" / "alerts.yml", DEPLOY / "grafana" / "dashboard.json"):
        named = set(re.findall(r"\b(?:loopwarden|process)_\w+", path.read_text()))
        assert named
        assert named <= exported
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    ours = (name.removeprefix("loopwarden_") for name in exported if name.startswith("loopwarden"))
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in ours}
    assert [name for name in families if not re.search(rf"`{name}[`{{]", pages)] == []


def a_good_policy_is_taken_and_a_bad_one_is_not(live):
    first, second = parse_policy(POLICY).version, parse_policy(STRICTER).version
    assert {verdict.policy for verdict in live.probe.verdicts()} == {first}
    replace_file(live.policy, STRICTER)
    for samples in (live.of_worker, live.of_server):
        wait_until(lambda s=samples: reading(s(), "policy_info", version=second), "the new policy")
    replace_file(live.policy, "[useless_retry]\nblock_afer = 9")
    live.worker.wait_for("The policy in force stays")
    assert "block_after" in live.worker.output
    assert reading(live.of_worker(), "policy_file_refused") == 1
    live.probe.produce("events", stuck_run("b", tries=3), key="shop/b")
    assert live.probe.wait_for_verdict(run="b", action="kill").policy == second


def the_doctor_names_each_fault(live, monkeypatch):
    found = complaints(**live.parts, signer=Signer("x" * 32, live.parts["namespace"]))
    assert "fail signing: the keys differ" in found
    assert "warn dead-letters: 1 record" in found and "workers refused" not in found
    assert re.search("warn workers: .* has refused its --policy file", found)
    assert re.search("fail policy: .*block_after", found)
    monkeypatch.setenv("LOOPWARDEN_TOKEN", "lw_mistyped")
    assert complaints(url=live.server.url) == "fail token: the server refuses this token"
    monkeypatch.setenv("LOOPWARDEN_TOKEN", live.token)


def both_stop_cleanly(live):
    judged = len(live.probe.records("events"))
    live.probe.produce("events", stuck_run("c", tries=3), key="shop/c")
    live.probe.wait_for_verdict(run="c", action="kill")
    assert live.worker.stop() == 0
    assert live.probe.checkpointed() >= judged + 3
    assert messages(live.worker.output)[-1] == "Worker stopped"

    wait_until(lambda: reading(live.of_server(), "ready") == 0, "the server to miss the worker")
    found = complaints(**live.parts)
    assert "fail workers: none is judging events" in found
    assert "fail workers: can't reach worker" in found
    assert re.search("fail server: .* not ready: no worker", found)

    shown = json.dumps(live.of_server())
    assert live.server.stop() == 0
    shown += live.worker.output + live.server.log
    assert [
        secret for secret in (KEY, WEBHOOK_SECRET, live.token, PRIVATE) if secret in shown
    ] == []
