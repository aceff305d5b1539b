"""What a worker's `--metrics-port` shows. No label holds anything that a producer chose."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from loopwarden.detect import decode_notes
from loopwarden.kafka.records import TICK_KEY, Record, arrival_of
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.signing import Signer
from loopwarden.model.times import SECOND
from loopwarden.model.verdict import Verdict
from loopwarden.policy.schema import Policy
from loopwarden.runtime.metrics import (
    counter,
    gauge,
    observe_delay,
    process_registry,
    settings_readings,
    verdict_counter,
)
from loopwarden.worker.processors import PartitionProcessor, RunProcessor
from loopwarden.worker.worker import Worker

log = logging.getLogger(__name__)

_COUNTERS = {
    "events": ("events_judged", "Events, with those replayed after a crash."),
    "dead letters": ("dead_letters", "Records that could not be judged."),
    "forwarded": ("misrouted_events", "Events that were forwarded to their run's partition."),
    "lost": ("lost_records", "Records that passed retention before they were judged."),
    "deleted topics": ("deleted_topics", "Topics that were found deleted or emptied."),
    "faults": ("faults", "Records on which loopwarden itself failed. Any is a bug."),
}


class WorkerMetrics(Collector):
    """Apart from verdicts it reads what the worker keeps anyway, and only when it is scraped."""

    def __init__(self, signer: Signer) -> None:
        self.policy: Policy | None = None
        self._signer = signer
        self._worker: Worker | None = None
        self._notes_topic = ""
        self._verdicts = Counter[tuple[str, str, bool]]()
        self._last_cause: tuple[Record, int] = None, 0

    def listen(self, host: str, port: int) -> None:
        try:
            server, _ = start_http_server(port, host, process_registry(self))
        except OSError as error:
            raise LoopwardenError(
                f"can't serve metrics on {host}:{port}: {error.strerror}; "
                "each worker of a machine needs a --metrics-port of its own"
            ) from None
        # By default it prints a traceback for each scraper that hangs up.
        server.handle_error = lambda *_: None  # type: ignore[method-assign]
        shown = f"[{host}]" if ":" in host else host
        log.info("Metrics on http://%s:%d/metrics", shown, server.server_port)

    def watch(self, worker: Worker, notes_topic: str) -> None:
        self._worker, self._notes_topic = worker, notes_topic
        worker.publisher.on_verdict = self._count

    def collect(self) -> Iterator[Metric]:
        processors = self._worker.processors if self._worker else None
        counts = self._worker.publisher.counts if self._worker else Counter[str]()
        yield gauge(
            "worker_ready", "0 at the start and during a rebalance.", processors is not None
        )
        for kind, (name, about) in _COUNTERS.items():
            yield counter(name, about, counts[kind])
        yield verdict_counter("verdicts", "Verdicts issued.", self._verdicts.copy())
        yield from _processor_readings(processors or [])
        yield from settings_readings(self.policy, self._signer)

    def _count(self, verdict: Verdict, cause: Record) -> None:
        self._verdicts[verdict.rule, verdict.action, verdict.shadow] += 1
        if cause is None:
            return
        if cause is not self._last_cause[0]:
            self._last_cause = cause, self._first_arrival(cause)
        observe_delay(now_ms() - self._last_cause[1])

    def _first_arrival(self, cause: Record) -> int:
        """A budget's or a deadlock's time includes the trip through the first stage."""
        if cause.topic == self._notes_topic and cause.key != TICK_KEY:
            with suppress(Exception):  # An unreadable record is a dead letter already.
                return decode_notes(cause.value)[0].origin.arrival or arrival_of(cause)
        return arrival_of(cause)


def _processor_readings(processors: list[PartitionProcessor]) -> Iterator[Metric]:
    # Ticks arrive each second, so the last record judged is old only if judging is behind.
    arrivals = [position.arrival for processor in processors if (position := processor.position)]
    lag = max(0, now_ms() - min(arrivals)) / SECOND if arrivals else 0
    yield gauge("lag_seconds", "How far judging is behind on the slowest partition.", lag)
    held = sum(isinstance(processor, RunProcessor) for processor in processors)
    yield gauge("partitions", "Held by this worker.", held)
    rows = sum(processor.stage.size for processor in processors)
    yield gauge("state_rows", "Runs, fleets and budgets held.", rows)
