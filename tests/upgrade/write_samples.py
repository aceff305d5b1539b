"""Writes this version's samples: `python -m tests.upgrade.write_samples`.

Run it for a release that changes a stored format. A released version's samples never change.
"""

import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from loopwarden.archive.retention import Retention
from loopwarden.client.kafka import KafkaClient
from loopwarden.detect.storage import FLEET_TABLES
from loopwarden.hook.session import Session
from loopwarden.hook.store import HookStore
from loopwarden.model.times import SECOND, parse_duration
from loopwarden.policy.adapted import hook_policy
from loopwarden.runtime.tokens import Token, hashed, save_tokens
from loopwarden.server.alerts.message import incident_alert
from loopwarden.server.alerts.outbox import OUTBOX_FILE, AlertOutbox
from loopwarden.server.backends.embedded import LogSource
from loopwarden.server.embedded.store import LOG_FILE
from loopwarden.server.options import Options
from loopwarden.server.running import Server
from loopwarden.worker.topics import TABLES
from tests.archive.opening import open_archive
from tests.embedded.rig import START, Rig
from tests.server.running import Api
from tests.support import wait_until
from tests.upgrade import stored, story
from tests.worker.cluster import Worker, broker, new_namespace
from tests.worker.probe import Probe


def of_serve(folder):
    rig = Rig(folder, story.POLICY)
    rig.send(*story.CHECKPOINTED)
    rig.wait(2 * SECOND, SECOND)
    rig.judge.checkpoint()
    source = LogSource(rig.store, rig.judge)
    batch = source.read(1000)
    kept = Retention(*[parse_duration(story.LONG)] * 3)
    with closing(open_archive(None, folder, stored.DATABASE, kept)) as archive:
        archive.store_policy(batch.policy)
        archive.insert_events(batch.events)
        archive.insert_verdicts(batch.verdicts, rig.now)
        yield "archive.sql", stored.dump_archive(archive.database)
    source.commit(batch)
    rig.judge.append([story.MANUAL_SHADOW])
    rig.send(*story.AFTER_THE_CHECKPOINT)
    rig.store.close()
    yield "log.sql", stored.dump_sqlite(folder / LOG_FILE)

    with closing(AlertOutbox(folder, START)) as outbox:
        (kill,) = [verdict for verdict in batch.verdicts if verdict.action == "kill"]
        outbox.add(incident_alert(kill, True, START), ["receiver"], START, kill.expires)
    yield "alerts.sql", stored.dump_sqlite(folder / OUTBOX_FILE)

    save_tokens(folder / "tokens.toml", {"sample": Token(hashed(story.TOKEN), "read")})
    yield "tokens.toml", (folder / "tokens.toml").read_text()


def of_the_hook(folder):
    for number in range(1, 5):
        for event in ("PreToolUse", "PostToolUseFailure"):
            with HookStore(folder, "s") as store, store.transaction():
                Session(store, hook_policy(None), story.hook_input(event, number), START).answer()
    yield "hook.sql", stored.dump_sqlite(folder / "hook.sqlite")


def of_kafka(folder):
    """The fleets stage is taken earlier than the runs stage, as if it had lagged."""

    def changelogs(tables):
        return [r for t in tables for r in stored.dump_topic(probe, f"workers-{t}-changelog")]

    namespace = new_namespace()
    with broker() as kafka, Worker(kafka, namespace, story.POLICY, stored.PARTITIONS) as worker:
        worker.ready()
        probe = Probe(kafka, namespace)
        with closing(KafkaClient(kafka, namespace)) as client:
            client.publish(story.MANUAL_SHADOW)
        with Server(Options(folder, kafka=kafka, namespace=namespace, archive=False)) as server:
            api = Api(server.url)
            api.post(story.CHECKPOINTED)
            wait_until(lambda: len(probe.records("approvals")) == 3, "two requests and an answer")
            probe.wait_for_checkpoints()
            lines = stored.dump_commits(kafka, probe, "notes") + changelogs(FLEET_TABLES)
            api.post(story.AFTER_THE_CHECKPOINT)
            probe.wait_for_checkpoints(["events"])
        assert worker.stop() == 0
        lines += stored.dump_commits(kafka, probe, "events")
        lines += changelogs(table for table in TABLES if table not in FLEET_TABLES)
        for name in ("events", "notes", "control", "policy", "approvals"):
            lines += stored.dump_topic(probe, name)
    yield "kafka.jsonl", stored.as_lines(lines)


def main():
    samples = stored.SAMPLES / version("loopwarden")
    samples.mkdir(parents=True, exist_ok=True)
    for part in (of_serve, of_the_hook, of_kafka):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in part(Path(folder)):
                (samples / name).write_text(text, encoding="utf-8")
                print(f"{samples / name}: {len(text):,} characters")


if __name__ == "__main__":
    main()
