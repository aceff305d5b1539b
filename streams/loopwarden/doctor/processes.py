"""A server, through its routes, and a worker, through its metrics."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit

import httpx

from loopwarden.client.addresses import is_loopback, without_secrets
from loopwarden.client.http import HttpClient, httpx_settings, read_token
from loopwarden.doctor.diagnosis import Diagnosis, Observed, clock_finding
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.times import SECOND

TIMEOUT_SECONDS = 5.0

_ALARMS = {
    "policy_file_refused": ("has refused its --policy file", "its log says why"),
    "policy_file_overridden": (
        "has a --policy file that is not the policy in force",
        "give every process the same file, or none",
    ),
    "archive_lost_records": (
        "lacks records in its archive, which passed Kafka's retention first",
        "its log counts them; raise retention.ms to outlast an outage",
    ),
    "lost_records_total": (
        "has missed records, which passed Kafka's retention unjudged",
        "its log counts them; raise retention.ms to outlast an outage",
    ),
    "unjudged_records": ("has failed on some records", "report the traceback in its log"),
    "faults_total": ("has failed on some records", "report the traceback in its log"),
    'otlp_items_total{outcome="unread"}': (
        "was sent spans or log records that it did not understand",
        "its log names their attributes; see docs/traces.md for those that are read",
    ),
    "grpc_port_taken": (
        "takes no OTLP over gRPC, since another program has port 4317",
        "give it --grpc-port N, or --no-grpc",
    ),
    "alerts_given_up_total": ("has given up alerts", "its log names the receiver that fails"),
}


def check_server(url: str, observed: Observed) -> Iterator[Diagnosis]:
    url = url.rstrip("/") if "://" in url else f"http://{url}"
    name, token = without_secrets(url), read_token()
    try:
        ready = _get(f"{url}/readyz", token)
        yield from _readiness(name, ready)
        with suppress(ValueError):
            date = parsedate_to_datetime(ready.headers.get("date", ""))
            yield clock_finding("the server", now_ms() - int(date.timestamp() * SECOND))
        yield from _authenticated_checks(url, token, observed)
    except httpx.HTTPError as error:
        problem = f"can't reach {name}: {str(error) or type(error).__name__}"
        yield Diagnosis("server", "fail", problem, "start `loopwarden serve`, or check --url")
    except LoopwardenError as error:
        yield Diagnosis("server", "fail", str(error), "check --url, and any proxy in between")


def check_worker(url: str, observed: Observed) -> Diagnosis:
    url = url if "://" in url else f"http://{url}/metrics"
    name = f"worker {without_secrets(url)}"
    fix = "start it with --metrics-port, or check --worker-metrics"
    try:
        metrics = _get(url, None).text
    except httpx.HTTPError as error:
        return Diagnosis("workers", "fail", f"can't reach {name}: {type(error).__name__}", fix)
    if (ready := _value(metrics, "worker_ready")) is None:
        return Diagnosis("workers", "fail", f"{name} shows no worker's metrics", fix)
    if version := _label(metrics, "policy_info"):
        observed.policy_versions[name] = version
    if key := _label(metrics, "signing_key_info"):
        observed.key_ids[name], observed.has_worker_key = key, True
    if not ready:
        return Diagnosis("workers", "warn", f"{name} is starting or rebalancing", "see its log")
    return next(_alarms("workers", name, metrics), Diagnosis("workers", "ok", f"{name} is ready"))


def _readiness(name: str, response: httpx.Response) -> Iterator[Diagnosis]:
    try:
        answer = response.json()
        status, archive = answer["status"], answer.get("archive")
    except (ValueError, KeyError, TypeError):
        raise LoopwardenError(
            f"{name}/readyz answered {response.status_code}, and not as `loopwarden serve` does"
        ) from None
    if status == "ready":
        yield Diagnosis("server", "ok", f"{name} stores events, and they are judged")
    else:
        problem = f"{name} is not ready: {answer.get('error', 'its log says why')}"
        yield Diagnosis("server", "fail", problem, "remove that cause; it then goes on by itself")
    if set_aside := answer.get("archive_set_aside"):
        fix = "see their causes with `loopwarden sql 'SELECT * FROM set_aside'`"
        yield Diagnosis("archive", "warn", f"records that could not be stored: {set_aside}", fix)
    if archive == "ok":
        yield Diagnosis("archive", "ok", "the server is writing to it")
    elif archive == "none":
        fix = "give it --clickhouse or the extra 'embedded', unless another server archives"
        yield Diagnosis("archive", "warn", "the server has none, so no SQL and no report", fix)
    elif archive:
        yield Diagnosis("archive", "fail", str(archive), "mend it before the log's retention ends")


def _authenticated_checks(url: str, token: str | None, observed: Observed) -> Iterator[Diagnosis]:
    address = urlsplit(url)
    status = _get(f"{url}/v1/policy", token).status_code
    if status in (401, 403):
        problem = "the server refuses this token" if token else "the server wants a token"
        fix = "set LOOPWARDEN_TOKEN to one from `loopwarden token create`"
        yield Diagnosis("token", "fail", problem, fix)
        return
    if _get(f"{url}/v1/policy", None).is_success:
        yield Diagnosis("token", "ok", "the server needs none")
    elif address.scheme == "http" and not is_loopback(address.hostname or ""):
        fix = "use https:// beyond a network that you trust"
        yield Diagnosis("token", "warn", "the server takes it, but it travels in the clear", fix)
    else:
        yield Diagnosis("token", "ok", "the server takes it")
    with closing(HttpClient(url)) as client:
        observed.policies["the server"] = client.policy()
    metrics = _get(f"{url}/metrics", token)
    if key := _label(metrics.text, "signing_key_info"):
        observed.key_ids["the server"] = key
        yield from _alarms("server", "the server", metrics.text)
    else:
        yield Diagnosis("server", "skip", f"its metrics can't be read ({metrics.status_code})")


def _alarms(check: str, name: str, metrics: str) -> Iterator[Diagnosis]:
    for metric, (problem, fix) in _ALARMS.items():
        if _value(metrics, metric):
            yield Diagnosis(check, "warn", f"{name} {problem}", fix)


def _get(url: str, token: str | None) -> httpx.Response:
    with httpx.Client(timeout=TIMEOUT_SECONDS, **httpx_settings(url, token)) as client:
        return client.get(url)


def _value(metrics: str, name: str) -> float | None:
    found = re.search(rf"^loopwarden_{re.escape(name)} (\d+(?:\.\d+)?)", metrics, re.M)
    return float(found[1]) if found else None


def _label(metrics: str, name: str) -> str | None:
    found = re.search(rf'^loopwarden_{name}\{{\w+="(\w+)"', metrics, re.M)
    return found[1] if found else None
