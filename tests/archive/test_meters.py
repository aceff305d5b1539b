"""The report's budgets hold what the rule counts."""

from dataclasses import replace

import pytest

from loopwarden.archive.accounts import breakdown
from loopwarden.archive.report.build import report_from_archive, report_from_memory
from loopwarden.archive.report.render import print_report
from loopwarden.detect import Engine
from loopwarden.model.money import to_nanos
from loopwarden.model.parse import parse_event
from loopwarden.model.times import DAY, HOUR, MINUTE
from loopwarden.policy.accounts import charged
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import ManualShadow
from tests.archive.conftest import fresh_archive
from tests.archive.samples import NOW, verdict

POLICY = parse_policy("""
[budgets.global]
limit_usd = 1000
[budgets.task]
per = "run"
limit_usd = 500
[budgets.team]
per = "label:team"
limit_usd = 700
[fleets.trial]
mode = "shadow"
""")
SHADOWED = replace(POLICY, manual_shadows=(ManualShadow("shadowed", None, NOW - MINUTE),))


def call(fleet, usd, ago, **more):
    return {
        "kind": "llm_call",
        "fleet": fleet,
        "run": "r",
        "cost_usd": usd,
        "ts": NOW - ago,
        **more,
    }


def start(ago):
    return {"kind": "run_start", "fleet": "live", "run": "r", "id": "s", "ts": NOW - ago}


def lift(ref, ago, **data):
    fields = {"status": "lift", "ref": ref, "ts": NOW - ago, "data": {"by": "me", **data}}
    return {"kind": "operator", "fleet": "live", "run": "operators", **fields}


RED, BLUE = {"labels": {"team": "red"}}, {"labels": {"team": "blue"}}
STORY = [
    call("live", 64, DAY + HOUR, run="yesterday"),
    start(5 * HOUR),
    call("live", 1, 4 * HOUR, id="a", **RED),
    call("shadowed", 8, 3 * HOUR, **BLUE),
    lift("red", 2 * HOUR),
    lift("blue", MINUTE // 2, brake=True),
    start(HOUR),
    call("live", 2, 2 * MINUTE, id="a", **RED),
    call("trial", 4, MINUTE),
    call("shadowed", 16, MINUTE - 1),
    call("live", 32, 2 * HOUR, run="tape", recorded=True),
]
EVENTS = [
    charged(event, SHADOWED, NOW if event.recorded else event.ts, 0, offset)
    for offset, event in enumerate(map(parse_event, STORY))
]
_OF_TEAM = {"rule": "cost_overrun", "fleet": None, "run": None, "extra": {"budget": "team"}}
VERDICTS = [verdict(t, t, "block", labels={"team": t}, **_OF_TEAM) for t in ("red", "blue")]


@pytest.fixture(scope="module")
def archive(place):
    with fresh_archive(place) as archive:
        archive.insert_events(EVENTS)
        archive.insert_verdicts(VERDICTS)
        yield archive


@pytest.fixture(scope="module")
def report(archive):
    return report_from_archive(archive, POLICY, NOW)


def spent(report, budget):
    found = (use for use in report.budgets if use.budget == budget)
    return {(use.fleet, use.name, use.caveat): use.spent_usd for use in found}


def test_recordings_and_fleets_in_shadow_are_counted_apart(report):
    assert spent(report, "global") == {
        (None, None, None): 1 + 2 + 16,
        (None, None, "shadow"): 4 + 8,
        (None, None, "recordings"): 32,
    }
    assert (report.as_of, report.spent_usd) == (NOW, 127)
    assert report == report_from_memory(EVENTS, VERDICTS, POLICY, NOW)


def test_a_lift_clears_an_account_and_a_manual_shadow_does_not(report):
    assert spent(report, "team") == {
        (None, "red", None): 2,
        (None, "blue", None): 16,
        (None, "blue", "shadow"): 8,
    }


def test_the_budget_of_a_run_begins_afresh_with_its_retry(report):
    assert spent(report, "task")["live", "r", None] == 2


def test_a_budget_with_no_limit_in_the_policy_is_called_advisory(report, capsys):
    assert {use.budget for use in report.budgets if use.advisory} == {"agent"}
    print_report(report)
    assert "agent (advisory)" in capsys.readouterr().out


def test_who_spent_adds_up_to_each_meter(archive, report):
    assert len(report.budgets) > 12
    for use in report.budgets:
        spenders, slots = breakdown(archive.database, None, POLICY, use, 1, NOW)
        totals = {split.total for split in spenders.values()}
        assert totals == {sum(nanos for _, nanos in slots)} == {to_nanos(use.spent_usd)}


@pytest.mark.parametrize("per", ["agent", "fleet", "global", "label:team"])
@pytest.mark.parametrize("window", ["1h", "day"])
def test_a_meter_holds_what_each_verdict_counted_as_the_window_slides(per, window):
    policy = parse_policy(f"[budgets.b]\nper = '{per}'\nwindow = '{window}'\nlimit_usd = 500")
    engine, events, verdicts = Engine(policy), [], []

    def take(fields):
        item = charged(parse_event(fields), policy, fields["ts"], 0, len(events))
        events.append(item)
        verdicts.extend(new := engine.event(item.event, item.arrival))
        return [v for v in new if v.extra.get("budget") == "b" and v.action == "block"]

    compared, midnight = 0, NOW % DAY + DAY
    for n in range(200):
        ago = midnight - (n - 30) * 61_700
        for block in take(call("live", 1 + n / 10, ago, **RED)):
            uses = report_from_memory(events, verdicts, policy, block.ts).budgets
            assert [float(u.spent_usd) for u in uses if u.budget == "b"] == [block.spent_usd]
            take({**lift(block.id, ago - 1, verdict=block.to_json()), **RED})
            compared += 1
    assert compared >= 3


def test_ended_runs_and_recordings_have_no_burn_rate(place, capsys):
    def end(fleet):
        return {"kind": "run_end", "fleet": fleet, "run": "r", "ts": NOW}

    story = [
        *(call("over", 5, 3 * MINUTE), end("over")),
        *(call("brief", 5, MINUTE), end("brief")),
        call("slow", 5, 3 * MINUTE),
        call("tape", 5, 0, recorded=True),
    ]
    events = [charged(parse_event(e), POLICY, e["ts"], 0, n) for n, e in enumerate(story)]
    with fresh_archive(place) as archive:
        archive.insert_events(events)
        report = report_from_archive(archive, POLICY, NOW)
    assert report == report_from_memory(events, [], POLICY, NOW)
    rates = {(u.budget, u.fleet): u.burn_usd_per_hour for u in report.budgets if u.fleet}
    assert rates == {
        ("agent", "over"): 0,
        ("agent", "brief"): 30,
        ("agent", "slow"): 30,
        ("task", "over"): 0,
        ("task", "brief"): 0,
        ("task", "slow"): 30,
        ("agent", "tape"): 0,
        ("task", "tape"): 0,
    }
    print_report(report)
    rows = [line.split() for line in capsys.readouterr().out.split("\n")]
    printed = {row[-7]: row[-1] for row in rows if row[:1] == ["task"]}
    assert printed == {"over": "-", "brief": "-", "slow": "$30.00/h", "tape": "-"}
