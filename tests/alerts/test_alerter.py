import base64
import logging
import threading
from contextlib import closing

import pytest
from standardwebhooks import WebhookVerificationError

from loopwarden.model.clock import now_ms
from loopwarden.model.erasure import ERASED, erased
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.jsontext import loads, to_text
from loopwarden.model.times import DAY, HOUR
from loopwarden.model.verdict import Evidence, Verdict
from loopwarden.server.alerts import outbox, sender
from loopwarden.server.alerts.alerter import Alerter
from loopwarden.server.alerts.message import Alert, incident_alert
from loopwarden.server.alerts.receivers import Slack, read_settings
from loopwarden.server.hub import VerdictHub
from tests.alerts.receiver import SECRET, SECRET_PATH, receiver
from tests.support import wait_until


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_PAUSE_SECONDS", 0.005)


def verdict(name, action="kill", incident=None, rule="no_progress", **more):
    fields = {"ts": now_ms(), "fleet": "shop", "run": "r1", "scope": "run", **more}
    return Verdict(id=name, incident=incident or name, rule=rule, action=action, **fields)


def alerter(folder, *webhooks, secrets=(SECRET,), on=None):
    settings = read_settings([each.url for each in webhooks], secrets, [], on)
    return closing(Alerter(settings, folder, now_ms))


def told(posts):
    return [(post.verified()["type"], post.json["data"]["verdict"]["id"]) for post in posts]


def test_an_incident_alerts_once_for_each_step(tmp_path):
    with receiver() as hook, alerter(tmp_path, hook) as alerts:
        for news in (
            verdict("warning", "warn", "i"),
            verdict("block", "block", "i"),
            verdict("another block", "block", "i"),
            verdict("lift", "lift", "i", ref="block"),
            verdict("shadow", shadow=True),
            verdict("kill", "kill", "i"),
            verdict("kill", "kill", "i"),
            verdict("ignored", "warn", "i", "ignored_verdict"),
            verdict("cap", "warn", rule="kill_cap"),
        ):
            alerts.tell(news)
        assert told(hook.wait_for(4)) == [
            ("incident.opened", "block"),
            ("incident.updated", "kill"),
            ("incident.updated", "ignored"),
            ("incident.opened", "cap"),
        ]


def test_only_lifts_of_incidents_that_alerted_are_told(tmp_path):
    with receiver() as hook, alerter(tmp_path, hook, on="stalled, lift") as alerts:
        alerts.tell(verdict("kill"))
        alerts.tell(verdict("lift", "lift", "kill", ref="kill"))
        alerts.tell(verdict("silent", "warn", rule="stalled"))
        alerts.tell(verdict("heard", "lift", "silent", "stalled", ref="silent"))
        assert told(hook.wait_for(2)) == [
            ("incident.opened", "silent"),
            ("incident.lifted", "heard"),
        ]


def test_each_secret_verifies_and_no_other(tmp_path):
    new, other = ("whsec_" + base64.b64encode(byte * 25).decode() for byte in (b"n", b"o"))
    with receiver() as hook, alerter(tmp_path, hook, secrets=(new, SECRET)) as alerts:
        alerts.tell(verdict("kill", reason="naïve 🙂"))
        (post,) = hook.wait_for(1)
    assert post.verified(new) == post.verified(SECRET)
    assert post.json["version"] == 1
    with pytest.raises(WebhookVerificationError):
        post.verified(other)


def test_a_receiver_that_hangs_delays_no_other(tmp_path):
    let_go = threading.Event()
    with (
        receiver(lambda body: let_go.wait(60) and 200) as hanging,
        receiver() as healthy,
        alerter(tmp_path, hanging, healthy) as alerts,
    ):
        for number in range(20):
            alerts.tell(verdict(f"v{number}"))
        healthy.wait_for(20)
        assert not hanging.posts
        let_go.set()
        assert told(hanging.wait_for(20)) == told(healthy.taken)


def test_a_redirect_is_a_failure_and_no_log_shows_the_url(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    statuses = iter([307, 500, 429])
    with receiver(lambda body: next(statuses, 200)) as hook, alerter(tmp_path, hook) as alerts:
        alerts.tell(verdict("kill"))
        hook.wait_for(1)
    assert [post.status for post in hook.posts] == [307, 500, 429, 200]
    assert len({(post.headers["webhook-id"], post.body) for post in hook.posts}) == 1
    assert "alerts to webhook 1: it answered 500" in caplog.text
    assert SECRET_PATH not in caplog.text
    assert SECRET_PATH.encode() not in (tmp_path / outbox.OUTBOX_FILE).read_bytes()


def test_an_alert_that_is_always_refused_holds_back_only_its_incident(tmp_path):
    with (
        receiver(lambda body: 400 if b"poison" in body else 200) as hook,
        alerter(tmp_path, hook) as alerts,
    ):
        alerts.tell(verdict("poison", "block", "i"))
        alerts.tell(verdict("kill", "kill", "i"))
        alerts.tell(verdict("other"))
        assert told(hook.wait_for(1)) == [("incident.opened", "other")]


def test_gone_ends_the_tries(tmp_path):
    with receiver(lambda body: 410) as hook, alerter(tmp_path, hook) as alerts:
        alerts.tell(verdict("kill"))
        wait_until(lambda: not alerts.senders[0].thread.is_alive(), "the sender to stop")
    assert len(hook.posts) == 1


def test_catching_up_tells_only_what_was_missed(tmp_path):
    with receiver() as hook:
        with alerter(tmp_path, hook) as alerts:
            alerts.tell(sent := verdict("sent"))
            wait_until(lambda: alerts.senders[0].delivered, "the first alert")
        with alerter(tmp_path, hook) as alerts:
            alerts.catch_up([verdict("older", ts=now_ms() - HOUR), sent, verdict("missed")])
            assert [name for _, name in told(hook.wait_for(2))] == ["sent", "missed"]


def test_the_outbox_gives_up_the_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_QUEUED", 2)
    with closing(outbox.AlertOutbox(tmp_path, 0)) as box:
        for number in range(4):
            box.add(Alert(f"a{number}", "g", b""), ["r"], number * DAY, 9 * DAY)
        assert box.prune(3 * DAY) == 2
        assert [alert.id for alert in box.due("r", 0, 9)] == ["a2", "a3"]
        assert box.prune(5 * DAY + 1) == 1


def test_a_huge_verdict_makes_a_small_body():
    evidence = [Evidence("r1", f"e{number}") for number in range(32)]
    huge = verdict("v", args=to_text({"q": "x" * 500_000}), agents=["a"] * 128, evidence=evidence)
    assert len(incident_alert(huge, True, 0).body) < 5000


def test_slack_gets_one_section_an_incident_and_agents_text_stays_text():
    hostile = "<!channel> & <https://example.test|click>\n" + "&" * 5000
    news = [
        verdict("b", "block", "i", run=hostile),
        verdict("other"),
        verdict("k", "kill", "i", run=hostile, reason=hostile),
    ]
    alerts = [incident_alert(each, True, 0) for each in news]
    body, _ = Slack(1, "http://127.0.0.1/unused").request(alerts, 0)
    first, second = (block["text"] for block in loads(body)["blocks"])
    assert b"<" not in body
    assert first["type"] == "plain_text"
    assert first["text"].startswith("Killed: shop/&lt;!channel&gt; &amp; &lt;https")
    assert "\nBefore that: Blocked" in first["text"]
    assert len(first["text"]) <= 3000
    assert second["text"].startswith("Killed: shop/r1 (no_progress)")


def test_what_queues_for_slack_goes_in_one_message(tmp_path):
    with receiver() as slack:
        settings = read_settings([], [], [slack.url], None)
        with closing(Alerter(settings, tmp_path, now_ms)) as alerts:
            alerts.tell(verdict("first"))
            slack.wait_for(1)
            for number in range(5):
                alerts.tell(verdict(f"v{number}"))
            wait_until(lambda: alerts.senders[0].delivered == 6, "every alert")
    assert sum(len(post.json["blocks"]) for post in slack.posts) == 6
    assert len(slack.posts) < 6


@pytest.mark.parametrize(
    ("webhooks", "secrets", "on", "cause"),
    [
        (["http://127.0.0.1/T0KEN"], [], None, "needs --webhook-secret"),
        (["http://127.0.0.1/T0KEN"], ["T0KEN"], None, "24 bytes or more"),
        (["hooks/T0KEN"], [SECRET], None, "URL 1 must look like"),
        (["http://127.0.0.1:T0KEN/"], [SECRET], None, "URL 1 must look like"),
        ([], [], "kils", "did you mean 'kill'"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(webhooks, secrets, on, cause):
    with pytest.raises(LoopwardenError, match=cause) as refusal:
        read_settings(webhooks, secrets, [], on)
    assert "T0KEN" not in str(refusal.value)


def test_an_alert_that_waits_loses_its_text_when_the_run_is_forgotten(tmp_path):
    kill = verdict("kill", reason="It said Ada.")
    with receiver(lambda body: 500 if "Ada" in str(body) else 200) as hook:
        with alerter(tmp_path, hook) as alerts:
            hub = VerdictHub(alerts)
            hub.post(kill)
            hub.post(erased(kill))
            (post,) = hook.wait_for(1)
        assert post.json["data"]["verdict"]["reason"] == ERASED
