"""The console judges an agent by the right events."""

import re
import time

import pytest

from loopwarden.archive.store import Archive
from loopwarden.detect.admission import seal
from loopwarden.model.clock import now_ms
from loopwarden.model.parse import parse_event
from loopwarden.model.times import parse_instant
from tests.console.test_pages import page_of, serving, words
from tests.server.running import plans, spending
from tests.support import wait_until


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("evidence")) as api:
        yield api


def failing(run, number, order, **more):
    fields = {"tool": "get", "args": {"order": order}, "error": "no such order", **more}
    return {"kind": "tool_call", "run": run, "id": f"c{number}", **fields}


def only_fingerprints(fields):
    event = seal(parse_event(fields))
    event.args = None
    return event.to_json()


def blocked(api, run, events):
    api.post(events)
    found = f"SELECT 1 FROM incidents WHERE run = '{run}' AND action != 'warn'"
    wait_until(lambda: api.sql(found), "the block")
    return words(api.http, page_of(api, run))


def test_an_agent_that_sends_only_fingerprints_is_judged_by_them(api):
    calls = [failing("hashed", n, order) for n, order in enumerate([1, 1, 1, 2])]
    assert "It seems so" in blocked(api, "hashed", map(only_fingerprints, calls))
    again = only_fingerprints(failing("hashed", 4, 1))
    assert "It took 1 more step" in blocked(api, "hashed", [again])


def test_long_arguments_are_compared_whole(api):
    calls = [failing("long", n, "x " * 400 + end) for n, end in enumerate("aaaba")]
    assert "It seems so" in blocked(api, "long", calls[:4])
    assert "It took 1 more step" in blocked(api, "long", calls[4:])


def test_a_recording_is_not_accused_of_going_on(api):
    calls = [failing("taped", n, 1, recorded=True) for n in range(7)]
    assert "Not told A recording" in blocked(api, "taped", calls)


def test_an_incident_of_a_retried_run_shows_the_events_of_its_own_attempt(api):
    def attempt(name, orders, began):
        start = {"kind": "run_start", "run": "retried", "id": name}
        calls = [failing("retried", n, order, cost_usd=1) for n, order in enumerate(orders)]
        return [{**event, "ts": began + n} for n, event in enumerate([start, *calls])]

    now = int(time.time())
    events = attempt("s1", ["first", "second"], now - 30) + attempt("s2", ["stuck"] * 3, now - 20)
    said = blocked(api, "retried", events + attempt("s3", ["third", "fourth"], now - 10))
    assert "stuck" in said and "$3.00 Spent by main" in said and "It seems so" in said
    assert not any(f'"{order}"' in said for order in ("first", "second", "third", "fourth"))
    assert "first" in words(api.http, "/event?run=retried&id=c0&attempt=0")
    assert "third" in words(api.http, "/event?run=retried&id=c0")


def test_an_advisory_budget_is_never_used_up(api):
    api.post([spending("dear", 500, "a")])
    wait_until(lambda: api.sql("SELECT 1 FROM spend WHERE run = 'dear'"), "the spend")
    said = words(api.http, "/")
    assert "only warns until it has a limit_usd" in said and "used up" not in said
    assert 'class="fill warn" width="100.0%"' in api.http.get("/").text


def test_a_lift_shows_at_once_while_the_archive_is_behind(api, monkeypatch):
    api.post(plans("forgiven", 5, fleet="behind"))
    wait_until(lambda: api.sql("SELECT 1 FROM incidents WHERE fleet = 'behind'"), "the kill")
    incident = api.verdicts(fleet="behind")[-1]["incident"]
    api.sql("SELECT 1")
    monkeypatch.setattr(Archive, "insert_verdicts", lambda archive, verdicts: None)
    api.http.post("/v1/lifts", json={"verdict": incident, "by": "ana"}).raise_for_status()
    assert "Kill Lifted" in words(api.http, f"/incidents/{incident}")
    assert "Killed, then lifted" in words(api.http, "/run?fleet=behind&run=forgiven")


def test_a_new_budget_counts_since_its_policy_and_not_since_the_event_before(api):
    api.post([spending("earlier", 3, "a", fleet="new")])
    ((heard,),) = api.sql("SELECT toUnixTimestamp64Milli(max(arrival)) FROM events")
    wait_until(lambda: now_ms() > heard + 1000, "a second of quiet")
    toml = "[budgets.team]\nper = 'fleet'\nlimit_usd = 5"
    api.http.put("/v1/policy", json={"toml": toml, "by": "ana"}).raise_for_status()
    api.sql("SELECT 1")
    api.post([spending("later", 1, "b", fleet="new")])
    api.sql("SELECT 1")
    page = api.http.get("/budget?name=team&fleet=new").text
    assert parse_instant(re.search(r'data-cleared="(.*?)"', page)[1]) > heard + 500
    assert 'data-figure="usd">$1.00<' in page


def test_a_share_of_failed_calls_is_shown_as_one(api):
    storm = [failing(f"s{n % 12}", n, n, fleet="storm") for n in range(36)]
    api.post(storm)
    ((incident,),) = api.sql("SELECT incident FROM incidents WHERE rule = 'retry_storm'")
    assert "100 % The threshold is 50 %." in words(api.http, f"/incidents/{incident}")
