"""A small history in which every view has something to show."""

from loopwarden.archive.quoting import literal, names
from loopwarden.archive.rows import EVENT_COLUMNS, read_event
from loopwarden.model.clock import now_ms
from loopwarden.model.parse import parse_event
from loopwarden.model.times import DAY, HOUR, MINUTE, SECOND
from loopwarden.model.verdict import Evidence, Verdict
from loopwarden.policy.accounts import charged
from loopwarden.policy.loading import parse_policy

NOW = now_ms() // SECOND * SECOND
POLICY = parse_policy("""
[budgets.agent]
overrides = { coder = 8 }
[budgets.customer]
per = "label:customer"
limit_usd = 20
window = "2h"
[budgets.task]
per = "run"
limit_usd = 50
[fleets.support.budgets.monthly]
per = "fleet"
limit_usd = 40
window = "month"
""")
HOSTILE = "=cmd|' /C calc'!A0\x1b[2J\nnext, \"line\" \\ %s {x:String} 日本語"


def logged(*events, arrival=NOW, offset=0, partition=0):
    return [
        charged(parse_event(fields), POLICY, arrival, partition, offset + index)
        for index, fields in enumerate(events)
    ]


def verdict(id, incident, action, ts=NOW, **more):
    fields = {"rule": "useless_retry", "scope": "run", "fleet": "dev", "run": "loop", **more}
    return Verdict(id=id, incident=incident, action=action, ts=ts, **fields)


def _run(fleet, run, *events):
    return [
        {"fleet": fleet, "run": run, "id": f"e{index}", "kind": kind, "ts": NOW - ago, **more}
        for index, (ago, kind, more) in enumerate(events)
    ]


def _call(usd, **more):
    return {"cost_usd": usd, "model": "big", "input_tokens": 100, "output_tokens": 10, **more}


EVENTS = logged(
    *_run(
        "dev",
        "loop",
        (9 * MINUTE, "run_start", {"labels": {"customer": "acme"}, "agent_type": "coder"}),
        (8 * MINUTE, "llm_call", _call(1)),
        (7 * MINUTE, "tool_call", {"tool": "fetch", "args": {"url": "u"}, "error": "429"}),
        (4 * MINUTE, "llm_call", _call(2)),
        (3 * MINUTE - 100, "llm_call", _call(0.5)),
        (3 * MINUTE - 250, "ack", {"ref": "kill"}),
        (MINUTE, "plan", {"text": HOSTILE}),
    ),
    *_run("dev", "old", (40 * DAY, "llm_call", _call(7, model="small"))),
    *_run(
        "support",
        "ticket",
        (3 * HOUR, "llm_call", _call(0.1, labels={"customer": "acme"})),
        (HOUR, "handoff", {"to": "billing"}),
        (HOUR, "handoff", {"to": "legal"}),
        (
            HOUR,
            "operator",
            {"status": "false_alarm", "ref": "b", "data": {"by": "ops", "why": "x"}},
        ),
        (0, "llm_call", _call(0.2, agent="billing")),
    ),
)

_TICKET = {"fleet": "support", "run": "ticket"}
_LOST = {"rule": "lost_handoff", **_TICKET}
VERDICTS = [
    verdict("warn", "a", "warn", NOW - 7 * MINUTE, agents=["main"], spent_usd=1, expires=NOW - 1),
    verdict(
        *("kill", "a", "kill", NOW - 3 * MINUTE),
        agents=["main", "helper"],
        spent_usd=3,
        expires=NOW + DAY,
        reason=f"main kept failing: {HOSTILE}",
        evidence=[Evidence("loop", "e2")],
    ),
    verdict("wrong", "b", "kill", NOW - 2 * HOUR, expires=NOW + DAY, **_TICKET),
    verdict("undo", "b", "lift", NOW - HOUR, ref="wrong", rule="operator", **_TICKET),
    verdict("lost", "c", "warn", NOW - 50 * MINUTE, event="e1", expires=NOW + DAY, **_LOST),
    verdict("late", "d", "warn", NOW - 49 * MINUTE, event="e2", expires=NOW + DAY, **_LOST),
    verdict("taken", "d", "lift", NOW - 48 * MINUTE, ref="late", **_LOST),
    verdict("trial", "e", "kill", NOW - MINUTE, rule="run_limit", shadow=True, **_TICKET),
    verdict(
        *("all", "f", "block", NOW - 30 * MINUTE),
        rule="cost_overrun",
        scope="global",
        fleet=None,
        run=None,
        until=NOW + DAY,
        expires=NOW - 1,
    ),
]


def fill(archive):
    """Everything goes in twice, as after a crash, and stays unmerged for a while."""
    for _ in range(2):
        archive.insert_events(EVENTS)
        archive.insert_verdicts(VERDICTS)
    archive.store_policy(POLICY)


def run_events(archive, fleet, run):
    """Whole, in the order that they were judged."""
    rows = archive.database.rows(
        f"SELECT {names(EVENT_COLUMNS)} FROM events "
        f"WHERE fleet = {literal(fleet)} AND run = {literal(run)} "
        "ORDER BY min(arrival) OVER (PARTITION BY log_partition), log_partition, log_offset"
    )
    return [read_event(row) for row in rows]
