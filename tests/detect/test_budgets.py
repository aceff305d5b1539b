from dataclasses import replace

import pytest

from loopwarden.model.standing import stands_at
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import ManualShadow
from tests.detect.driver import START, Live, fail, happen, judge, outline, spend, stops

PER_AGENT = "[budgets.agent]\nlimit_usd = 10"
PER_RUN = '[budgets.task]\nper = "run"\nlimit_usd = 2'
PER_CUSTOMER = '[budgets.customer]\nper = "label:customer"\nlimit_usd = 3'


def test_a_block_lasts_until_enough_spend_has_left_the_window():
    block = judge([spend(1), 3600, spend(5), 3600, spend(5)], PER_AGENT)[-1]
    assert 0 <= block.until / 1000 - (START + 3606 + 86_400) <= 86_400 / 60
    assert "budgets.agent.limit_usd" in block.reason and block.spent_usd == 11


def test_a_budget_per_run_kills_and_needs_no_times():
    verdicts = judge([spend(0.5)] * 30, PER_RUN, gap=None)
    assert outline(verdicts) == ["warn e3", "kill e4"]


def test_agents_of_one_type_share_a_budget():
    events = [spend(4, agent=f"w{n}", agent_type="worker", run=f"r{n}") for n in range(3)]
    block = judge(events, PER_AGENT)[-1]
    assert (block.action, block.agent, block.agent_type) == ("block", None, "worker")


def test_a_run_keeps_its_labels_and_a_label_spans_fleets():
    acme = {"labels": {"customer": "acme"}}
    events = [happen("run_start", **acme), spend(2), spend(1, fleet="other", **acme)]
    (block,) = stops(judge(events, PER_CUSTOMER))
    assert (block.fleet, block.labels) == (None, {"customer": "acme"})


def test_the_spend_of_a_killed_run_still_counts():
    assert stops(judge([*[fail()] * 5, spend(10)], PER_AGENT))[-1].rule == "cost_overrun"


def test_a_global_block_spares_a_fleet_in_shadow():
    policy = '[budgets.global]\nlimit_usd = 5\n[fleets.trial]\nmode = "shadow"'
    (block,) = stops(judge([spend(6)], policy))
    assert block.spared_fleets == ["trial"]


def test_a_fleet_that_enforces_alone_is_blocked_alone():
    policy = 'mode = "shadow"\n[budgets.global]\nlimit_usd = 5\n[fleets.live]\nmode = "enforce"'
    (block,) = stops(judge([spend(6), spend(6, fleet="live")], policy))
    assert (block.scope, block.fleet) == ("global", "live")


def test_raising_the_limit_lifts_the_block_though_the_agents_are_silent():
    live = Live(PER_AGENT)
    (block,) = live.send(spend(12))
    live.engine.policy = parse_policy("[budgets.agent]\nlimit_usd = 50")
    assert [(v.action, v.ref) for v in live.wait(1)] == [("lift", block.id)]


def test_a_block_is_extended_when_calls_in_flight_overshot():
    live = Live(PER_AGENT + '\nwindow = "1m"')
    (first,) = live.send(spend(10))
    live.wait(30)
    live.send(spend(10))
    (second,) = live.wait(120)
    assert second.action == "block" and second.id != first.id
    assert second.ts - first.until <= 1000 and second.until - first.until == 30_000


def test_a_lift_clears_the_spend_behind_the_block():
    live = Live(PER_AGENT)
    (block,) = live.send(spend(12))
    assert [v.ref for v in live.lift(block)] == [block.id]
    assert live.send(spend(6)) == []


def test_a_manual_shadow_spares_its_fleet_a_global_block_until_it_ends():
    live = Live("[budgets.global]\nlimit_usd = 5")
    live.send(spend(6))
    live.engine.policy = replace(
        live.engine.policy, manual_shadows=(ManualShadow("eu", None, live.now + 5000),)
    )
    assert [v.spared_fleets for v in stops(live.wait(10))] == [["eu"], []]


@pytest.mark.parametrize("age", [60, 7200, 10**7])
def test_a_recording_blocks_no_live_agent(age):
    live = Live(f"{PER_AGENT}\n[budgets.global]\nlimit_usd = 11")
    blocks = live.send(spend(12, ts=START - age, recorded=True))
    assert [verdict.action for verdict in blocks] == ["block"] * 2
    assert all(block.run == "r" or block.until < live.now for block in blocks)
    assert not any(stands_at(block, live.now) for block in blocks)
    assert live.send(spend(6, run="today")) + live.wait(120) == []


def test_a_recording_starts_no_storm_and_trips_no_cap_for_live_runs():
    live = Live('[retry_storm]\nmax_action = "block"\n[kills]\nmax_per_hour = 1')
    for number in range(5):
        live.send(*[fail(run=f"old{number}", ts=START - 5, recorded=True)] * 5)
    assert {"retry_storm", "kill_cap"} <= {verdict.rule for verdict in live.verdicts}
    assert all(verdict.run for verdict in live.verdicts)
    assert stops(live.send(*[fail(run="today")] * 5))[-1].action == "kill"


def test_the_built_in_budgets_warn_a_person_once_and_stop_nobody():
    week = [[spend(20, agent=f"type{n % 3}", run=f"r{n}"), 3600] for n in range(168)]
    verdicts = judge([step for hour in week for step in hour])
    assert [(v.action, v.extra["budget"]) for v in verdicts] == [
        ("warn", "agent"),
        ("warn", "global"),
    ]
    assert "limit_usd under [budgets.global]" in verdicts[1].reason


def test_an_override_of_a_built_in_budget_is_enforced_for_its_holder_alone():
    policy = "[budgets.agent]\noverrides = { validator = 5 }"
    verdicts = judge([spend(50), spend(5, agent="validator")], policy)
    assert [verdict.agent for verdict in stops(verdicts)] == ["validator"]


@pytest.mark.parametrize("per", ["global", "label:customer"])
@pytest.mark.parametrize("how", ["policy", "manual"])
def test_a_fleet_in_shadow_spends_no_shared_budget(per, how):
    policy = f'[budgets.shared]\nper = "{per}"\nlimit_usd = 5\n'
    live = Live(policy + '[fleets.trial]\nmode = "shadow"' * (how == "policy"))
    if how == "manual":
        manual_shadows = (ManualShadow("trial", None, live.now + 60_000),)
        live.engine.policy = replace(live.engine.policy, manual_shadows=manual_shadows)
    acme = {"labels": {"customer": "acme"}}
    (recorded,) = live.send(spend(6, fleet="trial", **acme))
    assert (recorded.action, recorded.shadow) == ("block", True)
    assert stops(live.send(spend(3, **acme)) + live.wait(90)) == []
    assert stops(live.send(spend(2, **acme)))


def test_an_agent_whose_clock_is_a_day_behind_spends_today():
    live = Live(PER_AGENT)
    assert stops(live.send(spend(6), spend(6, run="late", ts=START - 90_000)))
