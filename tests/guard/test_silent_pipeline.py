"""The connection stays open, and nothing judges."""

import signal
import threading
from contextlib import closing, contextmanager

import pytest

from loopwarden import Blocked, Killed
from loopwarden.client import Lag
from loopwarden.client.http import HttpClient
from loopwarden.client.kafka import KafkaClient
from loopwarden.guard import health, link
from loopwarden.guard.judge import LocalJudge
from loopwarden.guard.local_run import LocalRun
from loopwarden.guard.privacy import Privacy
from loopwarden.model.clock import now_ms
from loopwarden.model.event import Event
from loopwarden.policy.loading import parse_policy
from tests.gateway.site import Site
from tests.guard.support import fail, refusal, work
from tests.server.running import serve, spending
from tests.support import wait_until

TEN = "[budgets.agent]\nlimit_usd = 10\n"
UNLIMITED = '[fleets.unlimited.budgets.agent]\nmode = "off"\n'
NOTICE_SECONDS = 10
"""Generous, for a busy machine. Waiting for a connection to time out takes 15 s or more."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server"), policy=TEN + UNLIMITED) as running:
        yield running


@pytest.fixture
def fleet(request):
    return request.node.name[5:60]


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def spend(agent, most=55):
    """A dollar a call, until one is refused. Returns how many were made."""
    for made in range(most):
        try:
            with agent.model_call("m") as call:
                call.usage(cost_usd=1)
        except Blocked:
            return made
    return most


def lift_the_block(server, fleet):
    def blocks():
        return [v for v in server.verdicts(fleet=fleet) if v["action"] == "block"]

    body = {"by": "test", "why": "to see", "verdict": wait_until(blocks, "the block")[0]["id"]}
    server.http.post("/v1/lifts", json=body).raise_for_status()


def test_a_hung_server_lets_no_budget_be_overspent_and_a_lift_frees(make_guard, server, fleet):
    guard = make_guard(fleet, server.url)
    agent = guard.run().start().agent()
    with frozen(server.process):
        assert spend(agent) == 10
    lift_the_block(server, fleet)
    wait_until(lambda: not refusal(agent), "the lift")
    assert [v.action for v in guard.verdicts if v.action != "lift"] == ["warn", "block"]
    assert spend(agent) == 10


def test_a_raised_limit_frees_the_agent_and_forgives_nothing(make_guard, server, fleet):
    guard = make_guard(fleet, server.url)
    agent = guard.run().start().agent()
    assert spend(agent) == 10
    wait_until(lambda: any(v.action == "block" for v in guard.verdicts), "the block")
    raised = f"{TEN}[fleets.{fleet}.budgets.agent]\nlimit_usd = 15\n"
    server.http.put("/v1/policy", json={"toml": raised, "by": "test"}).raise_for_status()
    wait_until(lambda: not refusal(agent), "the new limit")
    with frozen(server.process):
        assert spend(agent) == 5


def test_a_block_and_its_lift_that_went_unheard_hold_nobody(make_guard, server, fleet, monkeypatch):
    listening, follow = threading.Event(), HttpClient.follow

    def when_listening(*arguments, **options):
        if not listening.is_set():
            raise OSError
        return follow(*arguments, **options)

    monkeypatch.setattr(HttpClient, "follow", when_listening)
    monkeypatch.setattr(link, "PROBE_EVERY_SECONDS", 0.05)
    guard = make_guard(fleet, server.url, policy=TEN)
    agent = guard.run().start().agent()
    assert spend(agent, 6) == 6
    assert guard.flush()
    server.post([spending("elsewhere", 5, "s1", fleet)])
    lift_the_block(server, fleet)
    listening.set()
    wait_until(lambda: guard._runtime.judge.following, "the stream")
    assert spend(agent, 4) == 4
    wait_until(lambda: not refusal(agent), "the guard to believe the pipeline", NOTICE_SECONDS)


def test_fail_closed_notices_a_hung_server_while_idle(make_guard, server, fleet, caplog):
    guard = make_guard(fleet, server.url, fail_closed=True)
    agent = guard.run().start().agent()
    for item in range(3000):
        work(agent, item)
    assert guard.flush(30)
    with frozen(server.process):
        assert wait_until(lambda: refusal(agent), "a refusal", NOTICE_SECONDS) == "fail_closed"
        wait_until(lambda: "not judging" in caplog.text, "a warning")
    wait_until(lambda: not refusal(agent), "it to open again")


def test_a_kill_that_was_left_to_a_hung_server_comes_after_all(
    make_guard, server, fleet, monkeypatch
):
    monkeypatch.setattr(health, "SEND_SECONDS", 0.25)
    monkeypatch.setattr(health, "TAKEOVER_SECONDS", 0.5)
    run = make_guard(fleet, server.url).run("t", join=True).start()
    with frozen(server.process), pytest.raises(Killed):
        fail(run.agent(), 5)
        wait_until(run.check, "the kill", NOTICE_SECONDS)


def test_a_named_runs_loop_costs_no_more_with_a_hung_server_than_alone(server, monkeypatch):
    monkeypatch.setattr(health, "SEND_SECONDS", 0.25)
    monkeypatch.setattr(health, "TAKEOVER_SECONDS", 2)

    def paid_until_stopped(site, agent):
        assert not all(agent.step() for _ in range(12))
        assert "stopped this agent" in agent.error
        return len(site.paid)

    headers = {"x-loopwarden-run": "t"}
    with Site() as site:
        alone = paid_until_stopped(site, site.agent("chat", headers=headers))
    with Site(guard={"url": server.url}) as site:
        agent = site.agent("chat", headers={**headers, "x-loopwarden-fleet": "unlimited"})
        assert agent.step()
        with frozen(server.process):
            assert paid_until_stopped(site, agent) == alone


def test_a_model_call_waits_for_a_pending_kill(make_guard, server, monkeypatch):
    monkeypatch.setattr(health, "SEND_SECONDS", 0.25)
    monkeypatch.setattr(health, "TAKEOVER_SECONDS", 0.5)
    agent = make_guard("unlimited", server.url).run("waits", join=True).start().agent()
    with frozen(server.process):
        fail(agent, 5)
        with pytest.raises(Killed):
            agent.check_model_call()


def test_it_goes_on_if_the_run_has_made_progress_elsewhere(make_guard, server, monkeypatch):
    monkeypatch.setattr(link, "PROBE_EVERY_SECONDS", 0.05)
    here, there = make_guard("unlimited", server.url), make_guard("unlimited", server.url)
    agent, person = (
        guard.run("progress", join=True).start().agent(name)
        for guard, name in ((here, "main"), (there, "user"))
    )
    fail(agent, 2)
    assert here.flush()
    person.message("main", "The order exists now. Please try again.")
    assert there.flush()
    with frozen(server.process):
        fail(agent, 3)
        assert agent.awaits_kill()
    agent.check_model_call()
    assert not (agent.awaits_kill() or agent.killed)

    # The kill that came to nothing doesn't hide the next loop.
    monkeypatch.setattr(health, "SEND_SECONDS", 0.25)
    monkeypatch.setattr(health, "TAKEOVER_SECONDS", 0.5)
    with frozen(server.process):
        fail(agent, 5, {"q": "C-5000"})
        assert agent.awaits_kill() or agent.killed
        with pytest.raises(Killed):
            agent.check_model_call()


def test_an_event_that_arrived_late_is_not_taken_for_judged():
    pipeline = health.PipelineHealth()
    pipeline.take_delivery(since=10_000, now=18_000)
    pipeline.take_lag(Lag(4000, 0), sent_until=20_000)
    assert pipeline.judged_until == 10_000
    pipeline.take_lag(Lag(4000, 0), sent_until=24_000)
    assert pipeline.judged_until == 19_000


def test_a_checkpoint_that_was_read_a_while_ago_is_that_much_older(monkeypatch):
    clock = iter([50_000, 58_000])
    monkeypatch.setattr("loopwarden.client.kafka.now_ms", lambda: next(clock))
    with closing(KafkaClient("127.0.0.1:1")) as client:
        client.workers_silence, client.last_checkpoint = lambda: 0, lambda: 47_000
        assert [client.lag().behind for _ in range(2)] == [3000, 11_000]


@pytest.mark.parametrize(
    ("lag", "expected"),
    [(Lag(6000, 1000), None), (Lag(None, 0), None), (Lag(90_000, 0), "fail_closed")],
)
def test_fail_closed_minds_how_far_behind_workers_are(
    make_guard, server, monkeypatch, lag, expected
):
    monkeypatch.setattr(HttpClient, "lag", lambda client: Lag(0, 0))
    guard = make_guard("lagging", server.url, fail_closed=True)
    agent, asked = guard.run().start().agent(), []
    monkeypatch.setattr(HttpClient, "lag", lambda client: asked.append(1) or lag)
    wait_until(lambda: len(asked) > 1, "the stand-in's answer to be taken")
    assert refusal(agent) == expected


def test_a_broker_with_no_worker(make_guard, kafka, namespace):
    with closing(KafkaClient(kafka, namespace)) as client:
        client.publish(parse_policy(TEN))
    options = {"url": f"kafka://{kafka}", "namespace": namespace}
    closed, guard = make_guard(fail_closed=True, **options), make_guard(**options)
    assert spend(guard.run().start().agent()) == 10
    assert refusal(closed.run().start().agent()) == "fail_closed"


def test_fail_closed_notices_a_hung_worker(make_guard, kafka, namespace, start_worker, tmp_path):
    worker = start_worker()
    with serve(tmp_path, "--kafka", kafka, "--namespace", namespace) as front:
        guards = [
            make_guard(url=url, namespace=namespace, fail_closed=True)
            for url in (f"kafka://{kafka}", front.url)
        ]
        agents = [guard.run().start().agent() for guard in guards]
        wait_until(lambda: not any(map(refusal, agents)), "both to open")
        with frozen(worker.process):
            wait_until(lambda: all(map(refusal, agents)), "refusals", NOTICE_SECONDS)
        wait_until(lambda: not any(map(refusal, agents)), "both to open again")
        for guard in guards:
            guard.close()


def test_a_kill_in_shadow_is_not_taken_for_overruled():
    judge = LocalJudge("f", parse_policy('mode = "shadow"'), Privacy("full", True), connected=True)
    judge.following, heard = True, []
    judge.on_verdict = lambda verdict: heard.append(verdict.action)
    judge.open(run := LocalRun("f", "r", joined=True, spans_processes=True))
    judge.health.take_lag(Lag(0, 0), now_ms() + 600_000)
    for _ in range(10):
        judge.record(run.address(Event(kind="tool_call", tool="get", args="{}", error="no")))
        judge.tick()
    assert heard == ["warn", "block"]
