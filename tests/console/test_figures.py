"""What the pages say of money and obedience is true, and they answer the morning's questions."""

import re
import time

import pytest
from playwright.sync_api import expect

from loopwarden.policy.loading import parse_policy
from tests.console.figures import (
    PHONE,
    call,
    incident_of,
    overspend,
    retrying,
    rows,
    send,
    two_prompts,
)
from tests.console.test_pages import serving, with_tokens, words
from tests.server.running import plans
from tests.support import wait_until

_CUT_OFF = """cells => cells.filter(cell => {
    const box = cell.getBoundingClientRect();
    const card = cell.closest(".card, .tile").getBoundingClientRect();
    return !box.width || box.left < card.left || box.right > Math.min(card.right, innerWidth);
}).map(cell => cell.outerHTML)"""


_ASTRAY = """heads => heads.filter(head => {
    const cell = head.closest("table").tBodies[0].rows[0].cells[head.cellIndex];
    const [above, below] = [head, cell].map(one => one.getBoundingClientRect());
    return above.width && (above.left != below.left || above.bottom > below.top + 1);
}).map(head => head.outerHTML)"""


def assert_fits_a_phone(page):
    """And on a desk, each heading is above its column."""
    size = page.viewport_size
    assert page.eval_on_selector_all("thead th", _ASTRAY) == []
    page.set_viewport_size(PHONE)
    figures = "[data-figure]:not(#over-time *)"
    assert page.locator(figures).count() and page.eval_on_selector_all(figures, _CUT_OFF) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.set_viewport_size(size)


def listed(page):
    return [row[0] for row in rows(page, "#list tbody tr")]


def test_a_budgets_incident_names_who_spent_it_and_who_went_on(page, site, fleet):
    incident = overspend(site, fleet)
    page.goto(site.at(f"/incidents/{incident}"))
    expect(page.locator("#obeyed")).to_contain_text("No, 1 run went on")
    expect(page.locator("#obeyed")).to_contain_text("deaf took 2 more steps")
    expect(page.locator("#by-run tbody tr").first).to_contain_text("greedy")
    expect(page.locator("#by-run tbody tr").first).to_contain_text("59 %")
    assert_fits_a_phone(page)
    cost = rows(page, "#spent")

    page.get_by_role("link", name="The budget now").click()
    expect(page.locator("#forecast")).to_contain_text("Used up")
    assert_fits_a_phone(page)
    site.act("/v1/lifts", verdict=incident)
    incident_of(site, fleet, "block", "lifted")
    expect(page.locator("#spent strong")).to_have_text("$0.00")
    # An agent whose clock is behind spends after the lift all the same.
    lift = f"FROM verdicts WHERE incident = '{incident}' AND action = 'lift'"
    ((lifted,),) = site.sql(f"SELECT toUnixTimestamp64Milli(min(ts)) {lift}")
    send(site, call(fleet, "deaf", 0.5, agent="analyst", ts=(lifted - 2) / 1000))
    expect(page.locator("#spent strong")).to_have_text("$0.50")
    expect(page.locator("#forecast strong")).to_contain_text("In ")
    assert rows(page, "#by-run tbody tr") == [["deaf", "1", "1,234", "$0.50", "100\xa0%"]]

    page.goto(site.at(f"/incidents/{incident}"))
    assert rows(page, "#spent") == cost == [["$2.12"]]
    assert rows(page, "#went-on tbody tr") == [["deaf", "2", "$0.22"]]
    assert [row[0] for row in rows(page, "#by-run tbody tr")] == ["greedy", "polite", "deaf"]


def test_no_live_run_defies_the_block_of_a_recording(page, embedded_site, fleet):
    site, analyst = embedded_site, {"agent": "analyst"}
    then = time.time() - 30 * 3600
    site.post([call(fleet, "live", 1, ts=then + 60, **analyst)])
    site.post([call(fleet, "tape", 3, ts=then, recorded=True, **analyst)])
    page.goto(site.at(f"/incidents/{incident_of(site, fleet, 'block')}"))
    expect(page.locator("#obeyed")).to_contain_text("Not told")
    assert rows(page, "#by-run tbody tr") == [["tape", "1", "1,234", "$3.00", "100\xa0%"]]


def test_a_meter_that_stops_nobody_for_now_says_so(page, embedded_site, fleet):
    overspend(embedded_site, fleet)
    page.goto(embedded_site.at("/budget", name="agent", fleet=fleet, holder="analyst"))
    expect(page.locator("h1")).not_to_contain_text("in shadow")
    embedded_site.act("/v1/brakes", fleet=fleet)
    expect(page.locator("h1")).to_contain_text("in shadow")
    embedded_site.act("/v1/brakes/end", fleet=fleet)


def test_a_fleets_kill_is_obeyed_only_while_no_run_goes_on(page, site, fleet):
    send(site, call(fleet, "default", 1), call(fleet, "deaf", 1))
    site.act("/v1/kills", fleet=fleet, all=True, force=True)
    incident = incident_of(site, fleet, "kill")
    (kill,) = site.verdicts(fleet=fleet)
    step = {"kind": "tool_call", "fleet": fleet, "tool": "get"}
    ack = {"kind": "ack", "fleet": fleet, "run": "polite", "ref": kill["id"]}
    send(site, ack, {**step, "run": "polite", "status": "refused"})
    send(site, {**step, "run": "tape", "recorded": True})
    page.goto(site.at(f"/incidents/{incident}"))
    expect(page.locator("#obeyed")).to_contain_text("1 run acknowledged the kill")
    expect(page.locator("#spent")).to_contain_text("None counted")
    send(site, {**step, "run": "deaf"}, {**step, "run": "polite"})
    expect(page.locator("#obeyed")).to_contain_text("No, 2 runs went on")
    assert sorted(row[0] for row in rows(page, "#went-on tbody tr")) == ["deaf", "polite"]


def test_an_incidents_cost_ends_with_it_and_what_is_over_has_no_kill(page, site, fleet):
    site.post(retrying(fleet, "nightly", 3, "v1", 1))
    page.goto(site.at(f"/incidents/{incident_of(site, fleet, 'block')}"))
    expect(page.get_by_role("button", name="Kill")).to_be_visible()
    send(site, call(fleet, "nightly", 2), *retrying(fleet, "nightly", 1, "v2", 4))
    expect(page.locator("#summary")).to_contain_text("The run has begun afresh since.")
    assert (rows(page, "#spent"), page.inner_text("#labels").strip()) == ([["$3.00"]], "prompt=v1")
    expect(page.get_by_role("button", name="Kill")).to_have_count(0)

    site.post({**event, "recorded": True} for event in retrying(fleet, "tape", 3, "v1"))
    taped = incident_of(site, fleet, "block", "run = 'tape'")
    page.goto(site.at(f"/incidents/{taped}"))
    expect(page.locator("#summary")).to_contain_text("The run is a recording.")
    expect(page.get_by_role("button", name="Kill")).to_have_count(0)
    page.goto(site.at("/runs", fleet=fleet, state="recording"))
    assert listed(page) == ["tape"]


def test_from_the_comparison_to_the_runs_and_a_mistyped_filter(page, site, fleet):
    two_prompts(site, fleet)
    page.goto(site.at("/compare", fleet=fleet, label="promt", since="soon"))
    expect(page.locator("[aria-invalid]")).to_have_count(2)
    assert [row[:5] for row in rows(page, "#groups tbody tr")] == [
        ["v2", "2", "1", "1", "50\xa0%"],
        ["v1", "1", "0", "0", "0\xa0%"],
    ]
    assert_fits_a_phone(page)
    page.locator("#tools").get_by_role("link", name="get_order").click()
    expect(page.get_by_label("Since")).to_have_attribute("aria-invalid", "true")
    expect(page.locator(".incident-row")).to_have_count(1)
    page.go_back()
    page.get_by_role("link", name="v2", exact=True).click()
    page.get_by_role("link", name="Spent").click()
    expect(page.locator("[aria-sort]")).to_have_text("Spent")
    expect(page.get_by_label("Since")).to_have_value("soon")
    expect(page.locator(".faults")).to_contain_text("is not a time like 24h")
    assert listed(page) == ["dear", "stuck"]
    assert_fits_a_phone(page)
    page.get_by_label("Verdict").select_option("stuck")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#list tbody tr")).to_have_count(1)
    assert listed(page) == ["stuck"]


@pytest.mark.parametrize(
    ("query", "field", "runs"),
    [
        ("sort=dearest", "sort", 1),
        ("state=alive", "state", 1),
        ("verdict=x", "verdict", 1),
        ("label==v1", "label", 1),
        ("since=1h&until=2h", "until", 1),
        ("until=30", "until", 1),
        ("label=promt=v1", "label", 0),
        ("agent_type=mian", "agent_type", 0),
    ],
)
def test_a_filter_that_cannot_be_meant_is_marked(embedded_site, fleet, query, field, runs):
    send(embedded_site, *retrying(fleet, "r", 1, "v1"))
    text = embedded_site.http.get(f"/runs?fleet={fleet}&{query}").raise_for_status().text
    assert (text.count("aria-invalid"), text.count('data-figure="run"')) == (1, runs)
    assert f'aria-describedby="fault-{field}"' in text


def test_names_stay_text_on_every_page(page, embedded_site, fleet):
    site, name = embedded_site, "<img src=x onerror=alert(1)>'\"\\&=%s {{7*7}} " + "w" * 90
    events = [{**event, "labels": {"a b": name}} for event in retrying(fleet, name, 5, "")]
    failure = {"tool": name, "error": name}
    site.post({**e, "agent": name, **(failure if "tool" in e else {"model": name})} for e in events)
    incident = incident_of(site, fleet, "kill")
    for address in (
        site.at("/runs", fleet=fleet, label=f"a b={name}", agent_type=name),
        site.at("/compare", fleet=fleet, label="a b", value=name),
        site.at("/budget", name="agent", fleet=fleet, holder=name),
    ):
        page.goto(address)
        assert name in page.locator("[data-figure]").all_text_contents()
        assert_fits_a_phone(page)
    page.goto(site.at("/incidents", tool=name, label=f"a b={name}"))
    expect(page.locator(".incident-row")).to_have_attribute("href", f"/incidents/{incident}")


def test_a_fleets_token_sees_a_global_block_and_only_its_own_money(page, tmp_path):
    with with_tokens(tmp_path, policy=parse_policy("budgets.global.limit_usd = 8")) as api:
        api.post(plans("stubborn", 5))
        send(api, call("demo", "ours", 2), call("secret", "classified", 6.75))
        wait_until(lambda: len(api.sql("SELECT 1 FROM incidents WHERE stands")) == 2, "the block")
        send(api, call("secret", "classified", 0.33))
        page.set_extra_http_headers(
            {"authorization": api.holders["lead"].http.headers["authorization"]}
        )
        for link in ("All 2", "Incidents"):
            page.goto(api.url)
            expect(page.locator(".trend > .number")).to_have_text(["1", "1"])
            page.get_by_role("link", name=link, exact=True).click()
            expect(page.locator(".incident-row")).to_have_count(2)
        page.locator(".incident-row", has_text="all fleets").click()
        expect(page.locator("#spent strong")).to_have_text("$8.75")
        assert rows(page, "#by-run tbody tr") == [["ours", "1", "1,234", "$2.00", "23\xa0%"]]
        expect(page.locator("#by-run")).to_contain_text("23 %")
        for path in (
            page.url.removeprefix(api.url),
            *("/budgets", "/budget?name=global", "/budget?name=agent&fleet=secret&holder=main"),
            *("/compare", "/compare?fleet=demo", "/runs?sort=cost"),
        ):
            text = api.holders["lead"].http.get(path).raise_for_status().text
            assert not [
                word
                for word in ("secret", "classified", "6.75", "7.08", "9.08", "0.33")
                if word in text
            ], path
        page.goto(f"{api.url}/budget?name=agent&fleet=secret&holder=main")
        expect(page.locator("main")).to_contain_text("Your token doesn't cover that fleet")


def test_what_runs_out_and_what_does_not(tmp_path):
    policy = parse_policy(
        "[budgets.task]\nper = 'run'\nlimit_usd = 11\n"
        "[budgets.hour]\nper = 'fleet'\nwindow = '1h'\nlimit_usd = 10"
    )
    with serving(tmp_path, policy=policy) as api:
        now = time.time()
        # Six more dollars an hour, while the six of 55 minutes ago leave the window.
        send(api, call("a", "old", 6, ts=now - 3300), call("a", "r", 1), call("b", "r", 4))
        send(api, {"kind": "run_end", "fleet": "b", "run": "r"})
        for account, forecast in {
            "hour&fleet=a": "Not at this rate",
            "hour&fleet=b": "In 15 min",
            "task&fleet=a&holder=r": "In 1.7 h",
            "task&fleet=b&holder=r": "Never The run has ended",
        }.items():
            assert f"Runs out {forecast}" in words(api.http, f"/budget?name={account}")
        assert re.findall(r"(\S+ \S+) left", words(api.http, "/")) == ["15 min", "1.7 h"]
        assert "no budget 'nope'" in words(api.http, "/budget?name=nope", 404)


def test_while_the_archive_hangs_no_page_passes_for_empty(page, hanging, fleet):
    incident = overspend(hanging, fleet)
    with hanging.hang():
        page.goto(hanging.at(f"/incidents/{incident}"))
        expect(page.locator("#evidence")).to_contain_text("Can't read")
        assert rows(page, "#spent") == [["$2.12"]]
        expect(page.locator("#obeyed")).to_have_count(0)
        page.goto(hanging.at("/incidents", fleet=fleet, standing=1, since="soon"))
        expect(page.locator(".incident-row")).to_have_count(1)
        for path in ("/runs", "/budgets", "/compare", "/budget?name=agent"):
            page.goto(hanging.url + path)
            expect(page.locator("main")).to_contain_text("Can't read")
            assert not rows(page, "main")[0]
    expect(page.locator("#by-run")).to_be_visible()
