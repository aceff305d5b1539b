import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from loopwarden import Guard
from loopwarden.client.kafka import KafkaClient
from loopwarden.kafka.feed import KafkaFeed
from loopwarden.kafka.records import EventDecoder
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.event import Event
from loopwarden.model.jsontext import to_text
from loopwarden.model.signing import Signer
from loopwarden.model.times import HOUR, format_instant, parse_instant
from loopwarden.policy.loading import parse_policy
from loopwarden.server.backends.kafka_source import KafkaSource
from tests.alerts.receiver import SECRET, SECRET_PATH
from tests.operations.watching import complaints
from tests.operators.deployment import KEY, POLICY
from tests.server.running import plans
from tests.support import cli, json_lines, wait_until
from tests.worker.probe import Probe


def refund(kind, fleet, run, usd=5, **more):
    return {
        "kind": kind,
        "fleet": fleet,
        "run": run,
        "tool": "refund",
        "args": {"usd": usd},
        **more,
    }


def test_kill_and_lift(site, fleet):
    site.server.post([{"kind": "agent_start", "fleet": fleet, "run": "r", "agent": "clerk"}])
    killed = site.cli("kill", "r", "--fleet", fleet, "--by", "ana", "--why", "wrong account")
    assert killed.stdout.startswith(f"{fleet}/r: Killed by ana: wrong account"), killed.stderr
    (verdict,) = site.stops(fleet)
    assert site.act("/v1/kills", fleet=fleet, run="r")["verdict"] == verdict
    with site.following(fleet) as (take, _):
        assert site.cli("lift", verdict["id"], "--by", "bo", "--why", "fixed").returncode == 0
        assert take().reason == "Lifted by bo: fixed"
    site.act("/v1/kills", fleet=fleet, run="r", agent="clerk")
    site.act("/v1/kills", fleet=fleet, all=True)
    assert {(v["scope"], v["run"]) for v in site.stops(fleet)} == {("agent", "r"), ("fleet", None)}
    assert len(site.act("/v1/lifts", fleet=fleet, rule="operator")["lifted"]) == 2
    assert site.stops(fleet) == []


def test_a_target_that_does_not_exist(site, fleet):
    site.server.post(plans("r", 1, fleet))
    for path, fields, cause in (
        ("/v1/kills", {"fleet": fleet, "run": "typo"}, "has no recent run 'typo'"),
        ("/v1/kills", {"fleet": fleet, "run": "r", "agent": "x"}, "has no agent 'x'"),
        ("/v1/kills", {"fleet": "typo", "all": True}, "from a fleet 'typo'"),
        ("/v1/brakes", {"fleet": "typo"}, "from a fleet 'typo'"),
        ("/v1/brakes/end", {"fleet": fleet}, "no manual shadow is on"),
        ("/v1/lifts", {"verdict": "typo"}, "no verdict stands with id 'typo'"),
        ("/v1/approvals/typo", {"status": "granted"}, "no call waits"),
        ("/v1/incidents/typo/false-alarm", {}, "no incident has the id"),
    ):
        assert cause in site.act(path, 404, **fields)["error"]
    assert site.stops(fleet) == []


def test_lifting_a_rule_since_a_time(site, fleet):
    site.server.post(plans("old", 3, fleet))
    since = parse_instant(site.wait_for(fleet, "old")["ts"]) + 1
    wait_until(lambda: now_ms() > since, "the clock to move")
    site.server.post([*plans("a", 3, fleet), *plans("b", 5, fleet), *plans("a", 3, f"{fleet}2")])
    for place in ((fleet, "a"), (f"{fleet}2", "a")):
        site.wait_for(*place)
    site.wait_for(fleet, "b", action="kill")
    lifted = site.act("/v1/lifts", fleet=fleet, rule="repeated_plan", since=format_instant(since))
    assert sorted(verdict["run"] for verdict in lifted["lifted"]) == ["a", "b", "b"]
    assert [verdict["run"] for verdict in site.stops(fleet)] == ["old"]
    assert site.stops(f"{fleet}2")


def test_a_grant_is_stored_before_the_agent_hears_and_covers_one_call(site, fleet):
    with site.following(fleet, approvals=True) as (take, _), site.following(fleet) as (plain, _):
        site.server.post(
            [refund("approval_request", fleet, "r", usd, id=f"q{usd}") for usd in (5, 9)]
        )
        small, large = site.waiting(fleet, 2)
        assert (small["tool"], small["args"]) == ("refund", {"usd": 5})
        assert small["id"] in site.cli("approve", "--fleet", fleet).stdout
        assert site.cli("approve", small["id"], "--by", "ana").returncode == 0
        answer = take()
        assert (answer.request, answer.status, answer.by) == ("q5", "granted", "ana")
        site.server.post([refund("tool_call", fleet, "r", result="done")])
        site.act(f"/v1/approvals/{large['id']}", status="denied")
        assert (take().status, site.waiting(fleet, 0)) == ("denied", [])
        late = site.act(f"/v1/approvals/{large['id']}", 409, status="granted")
        assert "already denied by ana" in late["error"]
        site.server.post([refund("tool_call", fleet, "r", 9, id="denied", result="done")])
        first = plain()
        assert (first.rule, first.event) == ("unapproved_action", "denied")
    asked = wait_until(lambda: site.alerts(fleet)[1:], "the second alert")[0]
    assert asked == ("approval.requested", large)


def test_a_guard_waits_for_its_grant(site, fleet):
    def work():
        with guard.run("r") as run, run.agent().tool("refund", {"usd": 5}) as call:
            call.result = "refunded"
            return call.result

    url = f"kafka://{site.kafka}" if site.kafka else site.server.url
    with (
        ThreadPoolExecutor() as threads,
        Guard(fleet, url=url, namespace=site.namespace, approval_timeout=30) as guard,
    ):
        outcome = threads.submit(work)
        (asked,) = site.waiting(fleet, 1)
        assert not outcome.done()
        site.act(f"/v1/approvals/{asked['id']}", status="granted")
        assert outcome.result() == "refunded"
    site.judged(fleet, "r")
    assert site.stops(fleet) == []


def test_a_manual_shadow_lifts_what_stands_and_can_be_ended(site, fleet):
    site.server.post([*plans("stuck", 5, fleet), *plans("bad", 1, fleet)])
    site.wait_for(fleet, "stuck", action="kill")
    persons = site.act("/v1/kills", fleet=fleet, run="bad")["verdict"]
    with site.following(fleet) as (take, _):
        (answer,) = json_lines(site.cli("shadow", "--fleet", fleet, "--json").stdout)
        assert take().in_manual_shadow(fleet, "stalled", now_ms())
    assert parse_instant(answer["brake"]["until"]) == pytest.approx(now_ms() + 2 * HOUR, abs=6e4)
    site.server.post(plans("during", 5, fleet))
    site.judged(fleet, "during")
    assert site.stops(fleet) == [persons]
    site.act("/v1/brakes/end", fleet=fleet)
    site.server.post(plans("after", 5, fleet))
    site.wait_for(fleet, "after", action="kill")


def test_a_manual_shadow_ends_by_itself(site, fleet):
    asked = {"fleet": fleet, "rule": "repeated_plan", "duration": "300ms", "force": True}
    until = parse_instant(site.act("/v1/brakes", **asked)["brake"]["until"])
    wait_until(lambda: now_ms() > until, "the manual shadow to end")
    site.server.post(plans("r", 3, fleet))
    site.wait_for(fleet, action="block")


def test_what_survives_a_crash_and_a_new_policy(site, fleet, tmp_path):
    site.server.post([refund("approval_request", fleet, run, id="q") for run in ("a", "b")])
    granted, waiting = site.waiting(fleet, 2)
    site.act(f"/v1/approvals/{granted['id']}", status="granted")
    shadow = site.act("/v1/brakes", fleet=fleet, rule="ping_pong")["brake"]
    (tmp_path / "new.toml").write_text(f"{POLICY}[stalled]\nwarn_after = '20m'")
    assert site.cli("policy", "apply", tmp_path / "new.toml").returncode == 0
    refused = site.server.http.put("/v1/policy", json={"by": "ana", "toml": "mod = 'off'"})
    assert "did you mean 'mode'" in refused.json()["error"]
    assert "20m" in site.get("/v1/policy")["toml"]
    wait_until(lambda: len(site.alerts(fleet)) == 2, "both requests' alerts")
    site.hook.answer = lambda body: 503
    site.act("/v1/kills", fleet=fleet, run="a")
    wait_until(lambda: "it answered 503" in site.server.log, "a failed alert")
    assert not any(secret in site.server.log for secret in (KEY, SECRET, SECRET_PATH))

    site.close()
    site.hook.answer = lambda body: 200
    site.start()
    assert site.waiting(fleet, 1) == [waiting]
    with site.following(fleet, approvals=True) as (_, before):
        assert before[0].text == (tmp_path / "new.toml").read_text()
        assert before[0].in_manual_shadow(fleet, "ping_pong", parse_instant(shadow["until"]) - 1)
        answers = [(item.id, item.status) for item in before if isinstance(item, Approval)]
        assert answers == [(granted["id"], "granted")]
    wait_until(lambda: site.alerts(fleet)[2:], "the alert from before the crash")
    assert [about.get("action") for _, about in site.alerts(fleet)] == [None, None, "kill"]


def test_an_agent_that_ignores_its_verdicts_is_killed_and_a_person_is_told(site, fleet):
    began = time.time() - 30

    def failing(second):
        call = {"tool": "search", "args": {"q": 1}, "error": "no such order"}
        return {"kind": "tool_call", "fleet": fleet, "run": "r", "ts": began + second, **call}

    start = {"kind": "run_start", "fleet": fleet, "run": "r", "data": {"listens": True}}
    site.server.post([{**start, "ts": began}, *map(failing, (1, 2, 3))])
    site.wait_for(fleet, action="block")
    site.server.post([{**failing(5), "kind": "tool_start", "error": None}])
    kill = site.wait_for(fleet, action="kill", rule="ignored_verdict")
    site.server.post([{**failing(8), "kind": "tool_start", "error": None}])
    wait_until(lambda: site.alerts(fleet)[2:], "three alerts")
    alerts = site.alerts(fleet)
    assert [(kind, about["rule"], about["action"]) for kind, about in alerts] == [
        ("incident.opened", "useless_retry", "block"),
        ("incident.updated", "ignored_verdict", "kill"),
        ("incident.updated", "ignored_verdict", "warn"),
    ]
    assert alerts[-1][1]["ref"] == kill["id"]
    assert "still running" in alerts[-1][1]["reason"]


def test_peoples_events_are_refused_over_http(site, fleet):
    signer = Signer(KEY, site.namespace)
    kill = signer.sign(Event(kind="operator", fleet=fleet, status="kill"), now_ms())
    events = [
        kill.to_json(),
        {"kind": "Operator"},
        refund("approval", fleet, "r", status="granted"),
    ]
    answer = site.server.http.post("/v1/events", json=events).json()
    assert (answer["accepted"], answer["rejected"]) == (0, 3)
    assert "not signed" in answer["errors"][2]["error"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "text/plain"}, 415),
        ({"origin": "https://example.test"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
    ],
)
def test_other_sites_cannot_act(embedded, fleet, headers, status):
    body = json.dumps({"by": "page", "fleet": fleet, "all": True, "force": True})
    headers = {"content-type": "application/json", **headers}
    for method, path in (
        *(("POST", f"/v1/{name}") for name in ("kills", "lifts", "brakes", "brakes/end")),
        ("POST", "/v1/approvals/x"),
        ("POST", "/v1/incidents/x/false-alarm"),
        ("PUT", "/v1/policy"),
    ):
        response = embedded.server.http.request(method, path, content=body, headers=headers)
        assert response.status_code == status
    assert embedded.stops(fleet) == []


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("kills", {"fleet": "f"}, "name the run"),
        ("kills", {"run": "r", "by": " "}, "$.by"),
        ("kills", {"run": "r", "agnet": "a"}, "unknown field `agnet`"),
        ("lifts", {"fleet": "f"}, "name what to lift"),
        ("lifts", {"rule": "stalled", "since": "30"}, "like 90m"),
        ("brakes", {"rule": "stald"}, "did you mean 'stalled'"),
        ("brakes", {"rule": "stalled", "duration": "90d"}, "up to 30 days"),
        ("brakes", {}, "name a fleet"),
    ],
)
def test_a_bad_action_names_its_cause(embedded, path, fields, cause):
    assert cause in embedded.act(f"/v1/{path}", 400, **fields)["error"]


@pytest.mark.kafka
def test_forged_and_moved_events_on_kafka_do_nothing(on_kafka, fleet):
    site, probe = on_kafka, Probe(on_kafka.kafka, on_kafka.namespace)
    site.server.post([refund("approval_request", fleet, run, id="q") for run in ("a", "b")])
    for_a = next(found for found in site.waiting(fleet, 2) if found["run"] == "a")
    site.act(f"/v1/approvals/{for_a['id']}", status="granted")
    signer = Signer(KEY, site.namespace)
    genuine = signer.sign(Approval.from_json(for_a).to_event(), now_ms())
    genuine.run, genuine.status = "b", "granted"
    unsigned = {"fleet": fleet, "run": "b", "agent": "human", "data": to_text({"by": "me"})}
    client = KafkaClient(site.kafka, site.namespace)
    client.send(
        [
            genuine,
            Event(kind="approval", ref="q", status="granted", **unsigned),
            Event(kind="operator", status="kill", **unsigned),
            Event(kind="approval_request", id="later", fleet=fleet, run="b"),
        ]
    )
    client.close()
    assert [found["request"] for found in site.waiting(fleet, 2)] == ["q", "later"]
    wait_until(lambda: len(probe.records("dead-letter")) == 3, "three dead letters")
    found = complaints(site.namespace, kafka=site.kafka)
    assert "warn signing: workers refused 3 action(s) for their signatures" in found
    assert site.stops(fleet) == []

    def archived_so_far():
        rows = source.read(5000).events
        kinds.extend(r.event.kind for r in rows if r.event.key == f"{fleet}/b")
        return kinds.count("approval_request") == 2

    kinds, policy = [], parse_policy("")
    archive = SimpleNamespace(setting=lambda _: None, store_setting=lambda *_: None)  # a stand-in
    with closing(KafkaFeed(site.kafka, site.namespace, EventDecoder(signer=signer))) as feed:
        source = KafkaSource(feed, archive, lambda: policy)
        wait_until(archived_so_far, "the archive's reader")
    assert kinds == ["approval_request"] * 2


@pytest.mark.kafka
def test_a_policy_applied_to_kafka_reaches_the_server(on_kafka, tmp_path):
    (tmp_path / "new.toml").write_text(f"{POLICY}[fleets.lab]\nmode = 'off'")
    broker = ("--kafka", on_kafka.kafka, "--namespace", on_kafka.namespace)
    assert cli("policy", "apply", tmp_path / "new.toml", *broker).returncode == 0
    wait_until(lambda: "fleets.lab" in on_kafka.get("/v1/policy")["toml"], "the new policy")
    assert "Mode: off" in on_kafka.cli("policy", "check", "--fleet", "lab").stdout
