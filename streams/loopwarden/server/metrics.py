"""What `/metrics` shows. No label holds anything that a client chose."""

import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwarden.ingest.otlp import SIGNALS
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import Unreachable
from loopwarden.policy.manual_shadows import active_shadows
from loopwarden.runtime.metrics import (
    counter,
    gauge,
    settings_readings,
    verdict_counter,
)
from loopwarden.server.services import Services

GAUGES = {
    "ready": "1 if events are being stored and judged.",
    "verdict_streams": "Open streams of verdicts.",
    "intake_waiting_bytes": "Events that were let in and are not stored yet.",
    "grpc_port_taken": "1 if OTLP over gRPC is off, since another program has its default port.",
    "archive_up": "0 while the archive can't be written.",
    "archive_set_aside_records": "Events and verdicts that could not be archived since the start.",
    "archive_lag_records": "Records of the log that the archive has not read.",
    "archive_lost_records": "Records that passed retention unarchived, since the start.",
    "worker_lag_seconds": "The age of the oldest record that no worker has checkpointed.",
    "worker_silence_seconds": "How long it is since the workers ticked in every partition.",
    "approvals_waiting": "Calls that wait for a person.",
    "brakes_on": "Fleets and rules that a person has put in shadow.",
    "state_rows": "Runs, fleets and budgets held.",
    "archive_lag_seconds": "Since the archive last held all of the log.",
    "unjudged_records": "Records on which a rule failed since the start. Any is a bug.",
}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServerMetrics(Collector):
    def __init__(self, services: Services) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        services = self._services
        stored = services.intake.stored
        yield counter("events_stored", "Events stored through this server.", stored)
        rejected = {route: services.rejected[route] for route in ("/v1/events", *SIGNALS)}
        yield counter("items_rejected", "Events and spans that were unreadable.", rejected, "route")
        outcomes = services.otlp.outcomes
        yield counter("otlp_items", "Spans and log records received.", outcomes, "outcome")
        yield verdict_counter("verdicts_seen", "New verdicts.", services.hub.posted())
        yield from settings_readings(services.hub.policy, services.signer)
        if alerter := services.alerter:
            senders = alerter.senders
            queued = {s.receiver.name: alerter.queued.get(s.receiver.key, 0) for s in senders}
            delivered = {s.receiver.name: s.delivered for s in senders}
            yield gauge("alerts_queued", "Alerts not taken yet.", queued, "receiver")
            yield counter("alerts_delivered", "Alerts taken.", delivered, "receiver")
            yield counter("alerts_given_up", "Alerts dropped.", alerter.given_up)
        for name, value in self._gauges().items():
            yield gauge(name, GAUGES[name], value)

    def _gauges(self) -> dict[str, float]:
        services = self._services
        gauges = {
            "ready": services.backend.problem() is None,
            "verdict_streams": services.hub.readers,
            "intake_waiting_bytes": services.intake.waiting_bytes,
            "grpc_port_taken": services.otlp.grpc_port_taken,
            "brakes_on": len(active_shadows(services.hub.policy, now_ms())),
            **services.backend.gauges(),
        }
        with suppress(Unreachable):
            gauges["approvals_waiting"] = len(services.hub.approvals())
        if services.archiving:
            gauges["archive_up"] = services.archiving.problem is None
            gauges["archive_set_aside_records"] = services.archiving.archive.set_aside
            gauges["archive_lag_seconds"] = services.archiving.behind
        return gauges


class TimeRequests:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "loopwarden_http_request_seconds",
            "From a request's start to its answer's.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, timed)
