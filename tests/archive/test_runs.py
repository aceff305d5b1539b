"""Runs, their comparison and their waste, from events that the real core has judged."""

import re
from decimal import Decimal

import pytest

from loopwarden.archive.comparison import Period, compare, label_names, worst_waste
from loopwarden.archive.obedience import compliance
from loopwarden.archive.report.build import report_from_archive, report_from_memory
from loopwarden.archive.report.render import print_report
from loopwarden.archive.run_list import RunFilter, list_runs, run_summary
from loopwarden.archive.waste import WASTE_COLUMNS, WasteMarker, waste_row
from loopwarden.detect import Engine, WasteMeter, waste
from loopwarden.model.parse import parse_event
from loopwarden.model.times import HOUR, MINUTE, SECOND
from loopwarden.model.traits import RULES
from loopwarden.policy.accounts import charged
from loopwarden.policy.loading import parse_policy
from tests.archive.conftest import fresh_archive
from tests.archive.samples import NOW, logged, verdict
from tests.archive.test_query import EXAMPLES, OF_LOOPS, rows
from tests.support import ROOT

POLICY = parse_policy("")
CENT = 10**7
V1, V2 = {"prompt": "v1"}, {"prompt": "v2"}


def run_of(name, ago, labels, *steps, gap=SECOND, **common):
    start = {"kind": "run_start", "labels": labels}
    return [
        {"fleet": "shop", "run": name, "id": f"e{n}", "ts": NOW - ago + n * gap, **common, **step}
        for n, step in enumerate((start, *steps))
    ]


def think(usd):
    return {"kind": "llm_call", "cost_usd": usd, "input_tokens": 100, "output_tokens": 10}


def failing(times, tool="get_order", error="no order 4812", usd=0.01):
    call = {"kind": "tool_call", "tool": tool, "args": {"id": 1}, "error": error}
    return [think(usd), call] * times


def end(status):
    return {"kind": "run_end", "status": status}


STORY = [
    *run_of("nightly", 5 * HOUR, V1, think(0.5), end("ok")),
    *run_of("nightly", 4 * HOUR, V2, *failing(8), end("error")),
    *run_of("nightly", 3 * HOUR, V1, think(0.25), end("ok")),
    *run_of("forgotten", 2 * HOUR, V1, think(2), think(1), gap=40 * MINUTE, agent_type="reader"),
    *run_of("tape", HOUR, V2, *failing(6, "fetch", "no order 77", 0.1), recorded=True),
    *run_of("working", MINUTE, {}, think(0.125)),
]


def judged(story):
    """As a server would: each event arrives at its own time."""
    engine, marker = Engine(POLICY), WasteMarker()
    events = [charged(e, POLICY, e.ts, 0, n) for n, e in enumerate(map(parse_event, story))]
    verdicts = [v for item in events for v in engine.event(item.event, item.arrival)]
    return marker.marked(events, POLICY), verdicts


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    events, verdicts = judged(STORY)
    with fresh_archive((None, tmp_path_factory.mktemp("runs"))) as archive:
        for batch in (events[:9], events, *[events[-2:]] * 20):
            archive.insert_events(batch)
        archive.insert_verdicts(verdicts * 2)
        # `NOW` is when the tests were collected, and a run is live for only 15 minutes.
        archive.database.command(
            "INSERT INTO attempt_rows SELECT * REPLACE (now64(3, 'UTC') AS last_heard) "
            "FROM attempt_rows WHERE run = 'working' LIMIT 1"
        )
        yield archive


def names(archive, order="latest", **wanted):
    return [run.run for run in list_runs(archive.database, ["shop"], RunFilter(**wanted), order)]


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("latest", "working forgotten tape nightly"),
        ("started", "working tape forgotten nightly"),
        ("cost", "forgotten nightly tape working"),
        ("events", "nightly tape forgotten working"),
        ("duration", "nightly forgotten tape working"),
    ],
)
def test_repeated_events_change_no_order(archive, order, expected):
    assert names(archive, order) == expected.split()
    (last,) = list_runs(archive.database, ["shop"], None, order, skip=3, limit=2)
    assert last.run == expected.split()[-1]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"state": "live"}, "working"),
        ({"state": "silent"}, "forgotten"),
        ({"state": "recording"}, "tape"),
        ({"state": "ended", "outcome": "ok"}, "nightly"),
        ({"outcome": "error"}, ""),
        ({"agent_type": "reader"}, "forgotten"),
        ({"label": ("prompt", "v2")}, "tape nightly"),
        ({"label": ("prompt", None)}, "forgotten tape nightly"),
        ({"verdict": "kill"}, "tape nightly"),
        ({"verdict": "stuck", "search": "NIGHT"}, "nightly"),
        ({"verdict": "none"}, "working forgotten"),
        ({"since": NOW - 50 * MINUTE, "until": NOW - HOUR}, "forgotten"),
    ],
)
def test_filters(archive, wanted, expected):
    assert names(archive, **wanted) == expected.split()


def test_totals_cover_all_attempts_once(archive):
    run = run_summary(archive.database, None, "shop", "nightly")
    assert (run.attempts, run.events, run.model_calls, run.tool_calls) == (3, 24, 10, 8)
    assert (run.errors, run.input_tokens, run.output_tokens) == (8, 1000, 100)
    assert (run.charged, run.labels) == (83 * CENT, V1)
    assert run_summary(archive.database, ["other"], "shop", "nightly") is None


def test_an_incident_has_the_labels_and_the_cost_of_its_own_attempt(archive):
    (found,) = archive.incidents(run="nightly")
    assert (found.action, found.tool, found.labels) == ("kill", "get_order", V2)
    assert found.spent_usd == pytest.approx(0.05)
    assert archive.incidents(tool="get_order", label=("prompt", "v2")) == [found]
    assert archive.incidents(label=("prompt", "v1")) == []


def test_each_attempt_counts_for_its_own_label(archive):
    assert label_names(archive.database, None, 5) == ["prompt"]
    groups, count = compare(archive.database, ["shop"], "prompt", Period(), 10)
    assert [(g.value, g.runs, g.stuck, g.nanos, g.median, g.wasted) for g in groups] == [
        ("v1", 3, 0, 375 * CENT, 50 * CENT, 0),
        ("v2", 2, 2, 68 * CENT, 8 * CENT, 57 * CENT),
        ("", 1, 0, 125 * CENT // 10, 125 * CENT // 10, 0),
    ]
    lately = compare(archive.database, ["shop"], "prompt", Period(NOW - 90 * MINUTE), 1)
    assert (count, [g.value for g in lately[0]], lately[1]) == (3, ["v2"], 2)


def test_the_documented_queries_on_loops(archive):
    assert [sorted(rows(archive, EXAMPLES[title])) for title in sorted(OF_LOOPS)] == [
        [["fetch", "no order #", 0.5], ["get_order", "no order #", 0.07]],
        [["v1", 0, 1.25], ["v2", 1, 0.34]],
        [["fetch", 1], ["get_order", 1]],
    ]


def test_nothing_is_avoided_by_a_kill_that_nobody_obeyed(archive):
    assert report_from_archive(archive, POLICY, NOW).avoided.kills == 0
    stuck = run_of("heeds", 30 * MINUTE, {}, *failing(5), fleet="kills")
    kill = judged(stuck)[1][-1]

    def kills(*after):
        more = [
            {"fleet": "kills", "run": "heeds", "ts": kill.ts + 1 + n, **event}
            for n, event in enumerate(after)
        ]
        events, verdicts = judged([*stuck, *more])
        archive.insert_events(events)
        archive.insert_verdicts(verdicts)
        report = report_from_archive(archive, POLICY, NOW, fleets=["kills"])
        assert report.avoided == report_from_memory(events, verdicts, POLICY, NOW).avoided
        return report.avoided.kills, report.avoided.usd

    ack = {"kind": "ack", "ref": kill.id}
    assert kills() == (0, 0)
    assert kills(ack) == (1, 3)
    assert kills(ack, think(0.01)) == (0, 0)


def test_a_false_alarm_is_not_stuck_and_forgetting_erases_the_error(archive):
    events, verdicts = judged(run_of("fine", HOUR, V1, *failing(5, error="jo@x"), fleet="other"))
    archive.insert_events(events)
    archive.insert_verdicts(verdicts)
    stuck = "SELECT stuck FROM attempts WHERE fleet = 'other'"
    assert rows(archive, stuck) == [[True]]
    mark = {"kind": "operator", "fleet": "other", "run": "fine", "status": "false_alarm"}
    archive.insert_events(logged({**mark, "ref": verdicts[0].id}, offset=99))
    assert rows(archive, stuck) == [[False]]
    assert run_summary(archive.database, None, "other", "fine").state == "silent"

    def ranked():
        both = worst_waste(archive.database, ["other"], None, Period(), 1)
        return [[(row.name, row.error, row.steps) for row in found] for found in both]

    assert ranked() == [[("get_order", "", 4)], [("get_order", "jo@x", 4)]]
    archive.forget("other", "fine")
    assert ranked() == [[("get_order", "", 4)], []]


def test_an_attempt_is_compared_by_the_last_value_of_its_label(archive):
    for offset, value in enumerate(["b", "c", "a"]):
        event = {"kind": "heartbeat", "fleet": "relabelled", "run": "r", "labels": {"n": value}}
        archive.insert_events(logged(event, offset=offset))
        (group,), _ = compare(archive.database, ["relabelled"], "n", Period(), 10)
        assert (group.value, group.runs) == (value, 1)
        assert rows(archive, "SELECT labels['n'] FROM attempts WHERE run = 'r'") == [[value]]


def test_a_budget_counts_from_the_policy_that_added_it(archive):
    def spent(policy):
        budgets = report_from_archive(archive, policy, NOW, fleets=["late"]).budgets
        return {use.budget: use.spent_usd for use in budgets}

    added = parse_policy("[budgets.team]\nper = 'fleet'\nlimit_usd = 5")
    raised = parse_policy(added.text.replace("5", "6"))
    archive.store_policy(POLICY)
    archive.insert_events(logged({**think(8), "fleet": "late"}))
    assert spent(added) == {"agent": 8, "team": 8}, "it only asks what that policy would count"
    archive.store_policy(added)
    archive.insert_events(logged({**think(1), "fleet": "late"}, arrival=NOW + 1, offset=1))
    archive.store_policy(raised)
    assert spent(raised) == {"agent": 9, "team": 1}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"scope": "global"}, {"nightly": 10, "forgotten": 2, "working": 1}),
        ({"scope": "global", "spared_fleets": ["shop"]}, {}),
        ({"scope": "label", "labels": V2}, {"nightly": 8}),
        ({"scope": "agent", "agent_type": "reader", "until": NOW - HOUR}, {"forgotten": 1}),
        ({"scope": "tool", "tool": "get_order"}, {"nightly": 8}),
        ({"scope": "tool", "tool": "fetch"}, {}),
    ],
)
def test_only_the_live_runs_that_a_block_covers_can_go_on(archive, target, expected):
    block = verdict("b", "b", "block", NOW - 6 * HOUR, fleet=None, run=None, **target)
    found = compliance(archive.database, ["shop"], block, None, 9)
    assert {run.run: run.steps for run in found.costliest} == expected


def test_the_meter_counts_what_the_rule_does_and_goes_on_after_it():
    events, verdicts = judged(run_of("dear", HOUR, {}, *failing(9, usd=3)))
    said = next(given for given in verdicts if given.rule == "wasted_spend")
    counted = {proof.id for proof in said.evidence}
    wasted = {item.event.id: item.wasted for item in events if item.wasted is not None}
    assert sum(wasted[event] for event in counted) == Decimal(str(said.value)) * 10**9
    assert (len(wasted), said.extra["tool"]) == (8, "get_order")


def test_the_meter_keeps_few_runs_and_a_fault_in_it_loses_no_event(monkeypatch):
    monkeypatch.setattr(waste, "MAX_OPEN_RUNS", 3)
    meter = WasteMeter(POLICY)
    events = logged(*({"kind": "plan", "run": f"r{n}"} for n in range(9)))
    for item in (*events, *logged({"kind": "run_end", "run": "r8"})):
        meter.weigh(item)
    assert meter.size == 2
    monkeypatch.setattr(WasteMeter, "weigh", lambda self, item: 1 / 0)
    assert WasteMarker().marked(events, None) == events


NOT_STUCK = {
    *("cost_overrun", "unusual_spend", "unpriced_model", "run_limit", "call_limit"),
    *("retry_storm", "repeated_run", "unapproved_action", "ignored_verdict"),
    *("operator", "kill_cap"),
}


def test_every_rule_is_classed_as_finding_stuck_runs_or_not(archive):
    """Add a new rule to `NOT_STUCK`, or to the view `stuck_rows` in a new migration."""
    ((view,),) = archive.database.rows("SHOW CREATE stuck_rows")
    stuck = set(re.findall(r"'(\w+)'", re.search(r"rule IN \((.*?)\)", view, re.S)[1]))
    assert stuck == set(RULES) - NOT_STUCK
    assert stuck >= {name for name, traits in RULES.items() if traits.finds_loop}
    manual = re.search(r"^\| stuck \|.*", (ROOT / "docs/console.md").read_text(), re.M)[0]
    assert set(re.findall(r"`(\w+)`", manual)) == stuck


def test_an_error_that_is_cut_short_says_so():
    failed = {"kind": "tool_call", "fleet": "f", "run": "r", "tool": "t", "error": "denied " * 40}
    (item,) = logged(failed)
    error = waste_row(item, "main", {})[WASTE_COLUMNS.index("error")]
    assert (len(error), error[:7], error[-1]) == (160, "denied ", "…")


def test_a_run_that_falls_back_was_stuck_under_its_first_label(archive):
    fallback = [*failing(3), {**think(1), "labels": {"model": "strong"}}]
    runs = [
        *run_of("fell", HOUR, {"model": "cheap"}, *fallback, fleet="fallback"),
        *run_of("fine", HOUR, {"model": "strong"}, think(2), fleet="fallback"),
        *run_of("silent", HOUR, {"model": "strong"}, fleet="fallback"),
    ]
    events, verdicts = judged(runs)
    archive.insert_events(events)
    archive.insert_verdicts(verdicts)
    groups, _ = compare(archive.database, ["fallback"], "model", Period(), 10)
    expected = [["strong", 2, 0, 1], ["cheap", 1, 1, 1]]
    assert [[g.value, g.runs, g.stuck, g.costed] for g in groups] == expected
    assert (groups[0].median, groups[0].wasted) == (200 * CENT, 0)
    by_label = "SELECT value, sum(runs), sum(stuck), sum(costed_runs) FROM runs_by_label"
    by_label += " WHERE fleet = 'fallback' GROUP BY value ORDER BY value DESC"
    assert rows(archive, by_label) == expected
    stuck = RunFilter(label=("model", "cheap"), verdict="stuck")
    assert [run.run for run in list_runs(archive.database, ["fallback"], stuck)] == ["fell"]


def test_a_retry_is_not_stuck_under_the_label_of_a_healthy_attempt(archive):
    assert "nightly" in names(archive, label=("prompt", "v2"), verdict="stuck")
    assert names(archive, label=("prompt", "v1"), verdict="stuck") == []


def test_a_report_tells_recordings_from_live_runs(archive, capsys):
    live = run_of("live", HOUR, {}, *failing(5), fleet="mixed")
    old = [{**e, "recorded": True} for e in run_of("old", HOUR, {}, *failing(5), fleet="mixed")]
    events, verdicts = judged([*live, *old])
    archive.insert_events(events)
    archive.insert_verdicts(verdicts)
    for report in (
        report_from_archive(archive, POLICY, NOW, fleets=["mixed"]),
        report_from_memory(events, verdicts, POLICY, NOW),
    ):
        assert [(count.killed, count.recorded) for count in report.rules] == [(2, 1)]
        assert [one.run for one in report.latest if one.incident in report.recordings] == ["old"]
    print_report(report)
    assert len(re.findall(r"\(recording\b", capsys.readouterr().out)) == 1
