"""The files in deploy/, as far as they can be checked with no container engine."""

import json
import os
import re
import subprocess
from importlib import import_module

import pytest
import typer

from loopwarden.cli.options import with_shared_options
from loopwarden.policy.loading import load_policy
from tests.operations.tools import DEPLOY, compose_command, promtool
from tests.support import ROOT

SECRETS = {"SIGNING_KEY": "a" * 64, "CLICKHOUSE_PASSWORD": "b" * 64}
RULES = DEPLOY / "prometheus" / "alerts.yml"

# A value for each minute of half an hour: of a healthy deployment, and of one that is not.
_WORKER, _SERVER = '{job="loopwarden-worker"}', '{job="loopwarden-server"}'
_BUCKET = "loopwarden_event_to_verdict_seconds_bucket"
HEALTHY = {
    f"up{_WORKER}": "1x30",
    "loopwarden_worker_ready": "1x28 0 1",
    "loopwarden_ready": "1x30",
    "loopwarden_lag_seconds": "1x29 45",
    f'{_BUCKET}{{le="0.05"}}': "0+9x30",
    f'{_BUCKET}{{le="10"}}': "0+9x30",
    f'{_BUCKET}{{le="+Inf"}}': "0+9x30",
    "loopwarden_dead_letters_total": "3x30",
    "loopwarden_lost_records_total": "0x30",
    "loopwarden_items_rejected_total": "3x30",
    f"loopwarden_faults_total{_WORKER}": "0x30",
    f"loopwarden_unjudged_records{_SERVER}": "0x30",
    "loopwarden_partitions": "4x30",
    "loopwarden_state_rows": "200000x30",
    "loopwarden_evictions_total": "3x30",
    "loopwarden_policy_file_refused": "0x30",
    'loopwarden_policy_info{version="a"}': "1x30",
    'loopwarden_signing_key_info{id="a"}': "1x30",
    "loopwarden_archive_up": "1x30",
    "loopwarden_archive_lag_seconds": "2x30",
    "loopwarden_alerts_queued": "5x30",
    "loopwarden_alerts_delivered_total": "0+9x30",
}
TROUBLES = [
    ({}, ""),
    ({f"up{_WORKER}": "0x30"}, "Down"),
    ({"loopwarden_worker_ready": "1x20 stale"}, "NoWorker"),
    ({"loopwarden_worker_ready": "_x30"}, ""),
    ({'loopwarden_worker_ready{instance="b"}': "0x30"}, "WorkerNotReady"),
    ({"loopwarden_ready": "0x30"}, "ServerNotReady"),
    ({"loopwarden_lag_seconds": "0+5x30"}, "Lagging"),
    ({f'{_BUCKET}{{le="0.05"}}': "0+8x30"}, "SlowVerdicts"),
    ({"loopwarden_dead_letters_total": "0x25 1x4"}, "DeadLetters"),
    ({"loopwarden_lost_records_total": "7x30"}, "LostRecords"),
    ({"loopwarden_deleted_topics_total": "1x30"}, "LostRecords"),
    ({"loopwarden_archive_lost_records": "7x30"}, "LostRecords"),
    ({"loopwarden_items_rejected_total": "0x25 1x4"}, "RejectedEvents"),
    ({f"loopwarden_faults_total{_WORKER}": "0x25 1x4"}, "Faults"),
    ({f"loopwarden_unjudged_records{_SERVER}": "0x25 1x4"}, "Faults"),
    ({"loopwarden_partitions": "1x30"}, "ManyRuns"),
    ({"loopwarden_evictions_total": "0x25 1x4"}, "Evictions"),
    ({"loopwarden_policy_file_refused": "1x30"}, "PolicyRefused"),
    ({'loopwarden_policy_info{version="b"}': "1x30"}, "PoliciesDiffer"),
    ({'loopwarden_signing_key_info{id="b"}': "1x30"}, "SigningKeysDiffer"),
    ({"loopwarden_archive_up": "0x30"}, "ArchiveBehind"),
    ({"loopwarden_archive_lag_seconds": "0+60x30"}, "ArchiveBehind"),
    ({"loopwarden_alerts_delivered_total": "7x30"}, "AlertsStuck"),
]


def test_each_alert_fires_for_its_own_trouble_and_none_without(tmp_path):
    def case(changes, alert):
        firing = [{"labels": f'{{alertname="Loopwarden{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in (HEALTHY | changes).items()],
            "promql_expr_test": [{"expr": query, "eval_time": "30m", "exp_samples": firing}],
        }

    suite = {"rule_files": [str(RULES)], "tests": [case(*trouble) for trouble in TROUBLES]}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    promtool("test", "rules", tmp_path / "suite.yml")
    named = re.findall(r"alert: Loopwarden(\w+)", RULES.read_text())
    assert set(named) == {alert for _, alert in TROUBLES if alert}


def test_prometheus_takes_the_scrape_settings_and_the_dashboards_queries(tmp_path):
    promtool("check", "config", "--syntax-only", DEPLOY / "prometheus" / "prometheus.yml")
    panels = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def compose_config(secrets):
    command = [*compose_command(), "--env-file", os.devnull, "config", "--format", "json"]
    variables = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return subprocess.run(
        command, cwd=DEPLOY, env=variables | secrets, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(missing):
    done = compose_config({name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


def test_compose_publishes_only_the_server_and_only_on_loopback(services):
    ports = [(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", ())]
    assert ports == [("server", "127.0.0.1")] * 2  # HTTP and gRPC


@pytest.mark.parametrize("service", ["worker", "server"])
def test_every_variable_of_a_container_is_an_option_of_its_command(services, service):
    (name,) = services[service]["command"]
    app = typer.Typer(add_completion=False)
    app.command()(with_shared_options(import_module(f"loopwarden.cli.commands.{name}").command))
    known = {option.envvar for option in typer.main.get_command(app).params}
    assert services[service]["environment"].keys() <= known
    assert "LOOPWARDEN_LOG_FORMAT" in known


def test_the_image_is_built_from_files_that_exist_and_does_not_run_as_root():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"(?m)^COPY (\w.*) \S+$", text) for path in line.split()}
    let_in = re.findall(r"(?m)^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text())
    assert copied == set(let_in)
    assert all((ROOT / path).exists() for path in copied)
    assert re.search(r"(?m)^USER [1-9]\d*:", text.rpartition("\nFROM ")[2])


def test_the_policy_that_compose_mounts_enforces():
    assert load_policy(DEPLOY / "policy" / "policy.toml").base.mode == "enforce"
