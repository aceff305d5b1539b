"""Topics that are deleted, and records that expire unread."""

from contextlib import closing

import pytest
from confluent_kafka import Producer

from loopwarden.client.kafka import KafkaClient
from loopwarden.model.clock import now_ms
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import ManualShadow
from loopwarden.server.options import Options
from loopwarden.server.running import Server
from tests.operations.watching import address_in, complaints, reading, scrape
from tests.server.running import Api
from tests.support import LOOPWARDEN, wait_until
from tests.worker.probe import stuck_run

pytestmark = pytest.mark.faults

POLICY = "[useless_retry]\nblock_after = 2\nkill_after = 3\n"
WITH_METRICS = ["env", "LOOPWARDEN_METRICS_PORT=0", *LOOPWARDEN]


def killed(api):
    return {verdict["run"] for verdict in api.verdicts() if verdict["action"] == "kill"}


def is_copied(probe, name):
    copies = {record.value() for record in probe.records(f"{name}-backup")}
    return copies >= {record.value() for record in probe.records(name)}


def test_deleted_topics_are_noticed_and_restored(kafka, namespace, probe, start_worker, tmp_path):
    worker = start_worker(POLICY, partitions=1, program=WITH_METRICS)
    options = Options(tmp_path, kafka=kafka, namespace=namespace, archive=False)
    with (
        Server(options) as server,
        (api := Api(server.url)).http as http,
        closing(KafkaClient(kafka, namespace)) as client,
    ):
        client.publish(shadow := ManualShadow("lab", None, now_ms() // 1000 * 1000 + 3_600_000))
        api.post(stuck_run("a", tries=3) + stuck_run("lifted", tries=3))
        wait_until(lambda: killed(api) == {"a", "lifted"}, "the kills")
        http.post(
            "/v1/lifts", json={"fleet": "shop", "run": "lifted", "by": "me"}
        ).raise_for_status()
        wait_until(lambda: killed(api) == {"a"}, "the lift")
        packed = Producer(
            {"bootstrap.servers": kafka, "compression.type": "gzip", "message.max.bytes": 10**8}
        )
        packed.produce(probe.topic("policy"), b"x" * 2_000_000, "stray")
        assert packed.flush(30) == 0
        wait_until(lambda: is_copied(probe, "control") and is_copied(probe, "policy"), "copies")

        probe.delete("control", "policy")
        for name in ("control", "policy"):
            worker.wait_for(f"{probe.topic(name)} was deleted or emptied")
        assert (client.policy().text, client.policy().manual_shadows) == (POLICY, (shadow,))
        assert {verdict.run for verdict in probe.verdicts()} == {"a"}
        assert probe.settings("control")["cleanup.policy"] == "compact,delete"
        metrics = address_in(worker.output, "Metrics on")
        assert reading(scrape(metrics), "deleted_topics_total") == 2
        wait_until(lambda: http.get("/readyz").is_success, "the server")
        api.post(stuck_run("b", tries=3))
        wait_until(lambda: killed(api) == {"a", "b"}, "a kill on the new topic")
        wait_until(
            lambda: probe.records("control-backup")[-1].key() == probe.records("control")[-1].key(),
            "its copy",
        )
        assert worker.stop() == 0

    probe.delete("control", "policy", "workers-spend-changelog")
    wait_until(lambda: not probe.partitions("control"), "the topic to go")
    probe.create("control", 1)
    with Server(options) as server, (api := Api(server.url)).http as http:
        assert "was deleted, and no worker has restored" in http.get("/readyz").json()["error"]
        assert http.get("/v1/verdicts").status_code == 503
        found = complaints(namespace, kafka=kafka)
        assert f"fail topics: {probe.topic('policy')} was deleted" in found
        assert f"{probe.topic('control')} was deleted or emptied; " in found

        worker = start_worker(None, partitions=1)
        assert "spend-changelog was deleted or emptied; what it held is lost" in worker.output
        assert parse_policy(POLICY).version in worker.output
        wait_until(lambda: http.get("/v1/verdicts").is_success, "the server")
        assert killed(api) == {"a", "b"}
        assert http.get("/v1/policy").json()["toml"] == POLICY


def test_records_that_expired_unjudged_are_reported(kafka, namespace, probe, start_worker):
    worker = start_worker(partitions=1)
    probe.wait_for_checkpoints(["events"])
    wait_until(probe.checkpointed, "a checkpoint")
    assert worker.stop() == 0
    probe.produce("events", stuck_run("missed"), key="shop/missed")
    lost = probe.expire("events") - probe.checkpointed()
    assert lost >= 5
    assert f"fail losses: {lost} record(s) passed retention" in complaints(namespace, kafka=kafka)

    worker = start_worker(partitions=1, program=WITH_METRICS)
    worker.wait_for(told := f"{lost} record(s) of {probe.topic('events')}, partition 0, passed")
    assert reading(scrape(address_in(worker.output, "Metrics on")), "lost_records_total") == lost
    probe.produce("events", stuck_run("next"), key="shop/next")
    probe.wait_for_verdict(run="next", action="kill")
    assert worker.stop() == 0
    assert told in complaints(namespace, kafka=kafka)


def test_only_committed_events_are_judged(probe, start_worker):
    start_worker(partitions=1)
    probe.transaction("events", stuck_run("aborted"), key="shop/aborted").abort_transaction()
    pending = probe.transaction("events", stuck_run("committed"), key="shop/committed")
    probe.produce("events", stuck_run("behind"), key="shop/behind")
    pending.commit_transaction()
    probe.wait_for_verdict(run="behind", action="kill")
    assert {verdict.run for verdict in probe.verdicts()} == {"committed", "behind"}
