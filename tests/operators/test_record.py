"""What is kept of people's actions, in a server with an archive."""

import asyncio
import json
from contextlib import closing

from loopwarden.detect import Engine
from loopwarden.model.clock import now_ms
from loopwarden.model.event import Event
from loopwarden.model.times import HOUR
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import ManualShadow
from loopwarden.server.embedded.store import EventLog
from loopwarden.server.options import Options
from loopwarden.server.running import Server
from tests.server.running import Api, plans
from tests.support import wait_until


def act(api, path, **fields):
    api.http.post(path, json={"by": "ana", "why": "on call", **fields}).raise_for_status()


def test_each_action_is_in_the_archive_with_who_and_why(tmp_path):
    with Server(Options(data=tmp_path)) as server:
        api = Api(server.url)
        api.post([*plans("r", 3), {"kind": "approval_request", "fleet": "demo", "run": "r"}])
        incident = api.verdicts()[0]["incident"]
        (waiting,) = api.http.get("/v1/approvals").json()["approvals"]
        act(api, "/v1/brakes", rule="repeated_plan")
        act(api, "/v1/brakes/end", rule="repeated_plan")
        act(api, f"/v1/approvals/{waiting['id']}", status="denied")
        act(api, "/v1/kills", fleet="demo", run="r")
        act(api, f"/v1/incidents/{incident}/false-alarm")
        rows = api.sql("SELECT status, data FROM events WHERE agent = 'human'")
        actions = api.sql("SELECT status, `by`, why FROM operator_actions ORDER BY status")
        marked = api.sql("SELECT incident FROM incidents WHERE false_alarm")
    statuses = ["denied", "false_alarm", "kill", "lift", "shadow", "shadow_end"]
    assert sorted(status for status, _ in rows) == statuses
    assert all({"by": "ana", "why": "on call"}.items() <= json.loads(d).items() for _, d in rows)
    assert actions == [[status, "ana", "on call"] for status in statuses]
    assert marked == [[incident]]


def test_manual_shadows_and_requests_outlive_the_log_that_held_them(tmp_path):
    options = Options(data=tmp_path, archive=False)
    with Server(options) as server:
        Api(server.url).post([{"kind": "approval_request", "fleet": "demo", "tool": "refund"}])
        act(Api(server.url), "/v1/brakes", rule="stalled")
    with Server(options) as server:
        hub = server.services.hub
        assert [found.tool for found in hub.approvals()] == ["refund"]
        assert hub.policy.in_manual_shadow("any", "stalled", now_ms())
        act(Api(server.url), "/v1/kills", fleet="demo", all=True)


def test_a_stop_that_slipped_past_a_manual_shadow_is_lifted(tmp_path):
    with Server(Options(data=tmp_path, archive=False)) as server:
        api = Api(server.url)
        api.post(plans("r", 5))
        assert api.verdicts()
        asyncio.run(server.services.backend.publish(ManualShadow("demo", None, now_ms() + HOUR)))
        wait_until(lambda: not api.verdicts(), "the sweep")


def test_a_block_that_no_rule_holds_is_lifted_if_its_budget_has_no_limit(tmp_path):
    """As a worker of 0.1.0 leaves it on the control topic when it crashes."""
    agent = "[budgets.agent]\nlimit_usd = 10\n"
    before = Engine(parse_policy(agent + "[budgets.global]\nlimit_usd = 100"))
    blocks = before.event(Event(kind="llm_call", cost_usd=500), now_ms())
    assert {block.extra["budget"] for block in blocks} == {"agent", "global"}
    with closing(EventLog(tmp_path)) as store:
        store.add_verdicts((-1, block) for block in blocks)
    with Server(Options(data=tmp_path, archive=False, policy=parse_policy(agent))) as server:
        api = Api(server.url)
        wait_until(lambda: len(api.verdicts()) < 2, "the sweep")
        assert [verdict["scope"] for verdict in api.verdicts()] == ["agent"]
