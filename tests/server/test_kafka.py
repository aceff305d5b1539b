"""What only the server in front of Kafka does."""

import threading
from contextlib import closing

import pytest

from loopwarden.client.kafka import KafkaClient
from loopwarden.model.errors import Unreachable
from loopwarden.policy.loading import parse_policy
from loopwarden.server.backends import kafka as backend
from loopwarden.server.options import Options
from loopwarden.server.running import Server
from tests.server.running import Api, following, plans
from tests.support import wait_until


@pytest.fixture
def options(tmp_path, kafka, namespace):
    return Options(tmp_path, kafka=kafka, namespace=namespace, archive=False)


def test_with_no_worker_events_are_stored_and_the_server_is_not_ready(options):
    with Server(options) as running, (api := Api(running.url)).http:
        assert api.post(plans("r", 1))["accepted"] == 1
        wait_until(lambda: "no worker" in api.http.get("/readyz").text, "the check for workers")
        assert api.http.get("/readyz").status_code == 503


def test_a_new_policy_is_passed_on_and_an_outage_does_not_look_calm(options, monkeypatch):
    """The outage is a stand-in: following raises as it does when the broker goes away."""
    down, follow = threading.Event(), KafkaClient.follow

    def fragile(client, **filters):
        for news in follow(client, **filters):
            if down.is_set():
                raise Unreachable("the broker is away")
            yield news

    monkeypatch.setattr(KafkaClient, "follow", fragile)
    monkeypatch.setattr(backend, "MAX_BACKOFF_SECONDS", 0.1)
    monkeypatch.setattr(backend, "POLL_SECONDS", 0.1)
    with (
        Server(options) as running,
        (api := Api(running.url)).http as http,
        closing(KafkaClient(options.kafka, options.namespace)) as client,
        following(running.url) as (take, _),
    ):
        client.publish(parse_policy('mode = "shadow"'))
        assert take().base.mode == "shadow"

        down.set()
        client.publish(parse_policy('mode = "off"'))
        assert take() is None
        for response in (http.get("/v1/verdicts"), http.post("/v1/events", json=plans("r", 1))):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")

        down.clear()
        wait_until(lambda: http.get("/v1/verdicts").status_code == 200, "the server to catch up")
        assert http.get("/v1/policy").json()["toml"] == 'mode = "off"'
        assert api.post(plans("r", 1))["accepted"] == 1
