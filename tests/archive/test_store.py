from decimal import Decimal
from itertools import product, zip_longest

import pytest
from msgspec.structs import replace

from loopwarden.archive.incidents import group_incidents
from loopwarden.archive.retention import Retention
from loopwarden.archive.store import read_archive
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.event import Event
from loopwarden.model.lifts import to_lift
from loopwarden.model.standing import Standing
from loopwarden.model.times import DAY
from loopwarden.model.verdict import Evidence
from tests.archive.conftest import fresh_archive
from tests.archive.opening import open_archive
from tests.archive.samples import HOSTILE, NOW, POLICY, VERDICTS, logged, run_events, verdict


def test_incidents_are_the_same_in_sql_and_in_memory(archive):
    found = archive.incidents(fleets=["dev", "support"])
    in_memory = group_incidents(VERDICTS, {"b"}, now_ms(), lambda verdict: {"customer": "acme"})
    assert found == [incident for incident in in_memory if incident.fleet]
    assert {i.incident: (i.action, i.stands, i.lifted, i.false_alarm) for i in found} == {
        "a": ("kill", True, False, False),
        "b": ("kill", False, True, True),
        "c": ("warn", True, False, False),
        "d": ("warn", False, True, False),
        "e": ("kill", False, False, False),
    }
    assert [i.incident for i in archive.incidents(agent="helper")] == ["a"]
    assert not archive.incidents(incident="f")[0].stands, "expires decides, not until"


def test_a_run_reads_back_identical_and_in_the_order_judged(archive):
    run = {"fleet": "back", "run": "INSERT INTO x' LIMIT 0"}
    full = {
        **dict.fromkeys(Event.__struct_fields__, HOSTILE),
        **dict.fromkeys(("input_tokens", "cache_read_tokens", "cache_write_tokens"), 10**12),
        "labels": {HOSTILE: HOSTILE},
        "extra": {"a": HOSTILE},
        "usage_details": {HOSTILE: 1.5, "web_searches": 10**12},
        "price_context": {HOSTILE: HOSTILE},
        "kind": "custom",
        "ts": 0,
        "retry_after": 0.1,
        "output_tokens": 0,
        "recorded": True,
        "cost_usd": 0.123456789,
    }
    events = logged({**full, **run}, {"kind": "plan", "text": "", **run}, partition=3, offset=9)
    events += logged({"kind": "plan", **run}, arrival=NOW - 5, partition=3, offset=11)
    events += logged({"kind": "run_end", "id": "!", **run}, arrival=NOW + 1, partition=1)
    archive.insert_events(events)
    assert run_events(archive, **run) == events


def test_a_verdict_reads_back_identical(archive):
    full = verdict(
        *("v", "whole", "block", 0),
        fleet="back",
        labels={"a": "b"},
        args='{"a":1}',
        evidence=[Evidence("r", HOSTILE)],
        spared_fleets=["x"],
        value=0.1,
        limit=3,
        until=5,
        extra={"k": "v"},
    )
    archive.insert_verdicts([full])
    assert archive.incident_verdicts("whole") == [full]


def test_the_first_copy_of_an_id_counts_even_a_month_later(archive):
    call = {"kind": "llm_call", "fleet": "twice", "id": "a"}
    archive.insert_events(logged({**call, "cost_usd": 1}, arrival=NOW - 35 * DAY))
    archive.insert_events(logged({**call, "cost_usd": 2}, {**call, "cost_usd": 3}, offset=1))
    for view in ("events", "spend"):
        rows = archive.database.rows(f"SELECT charged_usd FROM {view} WHERE fleet = 'twice'")
        assert rows == [(Decimal(1),)]


def test_spend_counts_once_however_its_copies_are_batched(archive):
    def copy(fleet, days_ago, dollars):
        call = {"kind": "llm_call", "fleet": fleet, "id": "a", "cost_usd": dollars}
        return logged(call, arrival=NOW - days_ago * DAY, offset=dollars)[0]

    copies = [(3, 1), (3, 2), (2, 3), (0, 4)]
    deliveries = {"as-one": ["0123", "23"], "apart": ["0", "1", "2", "02"], "late": ["0", "03"]}
    for step in zip_longest(*deliveries.values(), fillvalue=""):
        batch = zip(deliveries, step, strict=True)
        archive.insert_events([copy(f, *copies[int(n)]) for f, numbers in batch for n in numbers])
    assert archive.database.rows(
        f"SELECT calls, spent_usd FROM spend_by_fleet WHERE fleet IN {tuple(deliveries)}"
    ) == [(1, Decimal(1))] * len(deliveries)


def test_later_batches_get_the_labels_and_type_until_the_run_begins_afresh(archive):
    batches = [
        {"kind": "run_start", "id": "s", "labels": {"customer": "acme"}, "agent_type": "coder"},
        {"kind": "plan", "labels": {"tier": "gold"}},
        {"kind": "plan", "agent": "other"},
        {"kind": "run_start"},
    ]
    for offset, fields in enumerate(batches):
        archive.insert_events(logged({"fleet": "kept", "run": "r", **fields}, offset=offset))
    both = {"customer": "acme", "tier": "gold"}
    assert archive.database.rows(
        "SELECT agent_type, labels FROM events WHERE fleet = 'kept' ORDER BY log_offset"
    ) == [("coder", {"customer": "acme"}), ("coder", both), ("other", both), ("main", {})]


def test_forget_erases_text_and_nothing_else(archive):
    secret = {"kind": "tool_call", "fleet": "f", "args": "1", "error": "secret", "cost_usd": 1}
    events = logged(
        {**secret, "run": "one"},
        {"kind": "plan", "fleet": "f", "run": "one", "labels": {"user": "o'x"}},
        {**secret, "run": "two"},
    )
    archive.insert_events(events)
    quoting = {"fleet": "f", "reason": "secret"}
    archive.insert_verdicts(
        [
            verdict("1", "gone", "warn", run="one", **quoting),
            verdict("2", "gone", "warn", run=None, evidence=[Evidence("one", "x")], **quoting),
            verdict("3", "gone", "warn", run="two", **quoting),
        ]
    )
    assert archive.forget(label=("user", "o'x")) == {("f", "one")}
    assert run_events(archive, "f", "one")[0].event == replace(
        events[0].event, args=None, error=None
    )
    assert run_events(archive, "f", "two") == events[2:]
    assert [v.reason for v in archive.incident_verdicts("gone")] == ["", "", "secret"]
    assert archive.forget(fleet="f", run="two") == {("f", "two")}
    assert run_events(archive, "f", "two")[0].event.error is None
    with pytest.raises(LoopwardenError, match="name the run"):
        archive.forget(fleet="f")


def test_retention_goes_by_arrival_and_takes_text_first(archive, place):
    def kept():
        archive.database.command("OPTIMIZE TABLE event_rows FINAL")
        return {item.event.id: item.event.text for item in run_events(archive, "aged", "default")}

    for days in (0, 20, 100):
        plan = {"kind": "plan", "fleet": "aged", "id": days, "ts": 1, "text": "words"}
        archive.insert_events(logged(plan, arrival=NOW - days * DAY))
    archive.insert_verdicts([verdict("v", "aged", "kill", reason="words")], NOW - 100 * DAY)
    archive.database.command("OPTIMIZE TABLE verdict_rows FINAL")
    assert archive.incidents(incident="aged")[0].reason == ""
    assert kept() == {"0": "words", "20": None}
    open_archive(*place, archive.database.name, Retention(events=10 * DAY)).close()
    assert kept() == {"0": "words"}


def test_migrations_can_be_repeated_and_a_newer_database_is_refused(archive, place):
    name = archive.database.name
    archive.database.command("TRUNCATE TABLE migrations")
    with pytest.raises(LoopwardenError, match="has no archive"):
        read_archive(*place, name)
    open_archive(*place, name).close()
    assert archive.stored_policy().version == POLICY.version
    assert len(run_events(archive, "dev", "loop")) == 7
    archive.database.insert("migrations", ("version", "name"), [(9999, "future")])
    with pytest.raises(LoopwardenError, match="newer release"):
        open_archive(*place, name)


def test_the_view_and_the_model_agree_on_what_stands(place):
    ends = (None, NOW - DAY, NOW + DAY)
    cases = product(("warn", "block", "kill"), (False, True), ends, ends, (False, True))
    verdicts, standing = [], Standing()
    for number, (action, shadow, until, expires, lifted) in enumerate(cases):
        given = verdict(f"v{number}", f"i{number}", action, until=until, expires=expires)
        verdicts.append(replace(given, shadow=shadow))
        if lifted:
            verdicts.append(to_lift(verdicts[-1], NOW, "event", "Lifted."))
    for each in verdicts:
        standing.add(each)
    with fresh_archive(place) as archive:
        archive.insert_verdicts(verdicts)
        in_sql = archive.database.rows("SELECT id FROM verdicts WHERE stands")
    assert len(in_sql) == 15
    assert {row[0] for row in in_sql} == {v.id for v in standing.matching(now_ms())}
