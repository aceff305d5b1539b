"""The backend in front of Kafka, where workers do the judging."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from loopwarden.archive.store import Archive
from loopwarden.client import CAUGHT_UP, News
from loopwarden.client.kafka import KafkaClient, age_of
from loopwarden.client.replica import Outage, reconnecting
from loopwarden.kafka.connection import Connection
from loopwarden.kafka.feed import KafkaFeed
from loopwarden.kafka.records import EventDecoder
from loopwarden.kafka.registry import RegistryDown, SchemaRegistry
from loopwarden.kafka.search import EventSearch
from loopwarden.kafka.topics import Topics
from loopwarden.model.clock import now_ms
from loopwarden.model.erasure import Runs, erasure_event
from loopwarden.model.errors import LoopwardenError, Unreachable
from loopwarden.model.event import Event
from loopwarden.model.lease import Grant
from loopwarden.model.times import DAY, MINUTE, SECOND, format_duration
from loopwarden.model.verdict import Verdict
from loopwarden.policy.history import Published
from loopwarden.policy.names import SeenNames
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.server.backends.kafka_relay import ApprovalRelay
from loopwarden.server.backends.kafka_source import KafkaSource
from loopwarden.server.hub import VerdictHub
from loopwarden.server.operators.recorder import direct_policy_event
from loopwarden.server.options import Options

T = TypeVar("T")

MAX_CONCURRENT_SENDS = 64
MAX_CONCURRENT_SEARCHES = 4
MAX_WORKER_LAG = MINUTE
RECORD_POLICIES_FOR = 30 * DAY
POLL_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 1.0
FIRST_CATCH_UP_SECONDS = 30.0
RELAY_CATCH_UP_SECONDS = 10.0

_log = logging.getLogger(__name__)


class KafkaBackend:
    def __init__(self, bootstrap: str, options: Options, hub: VerdictHub) -> None:
        self._address = bootstrap, options.namespace
        self._hub = hub
        self._signer = options.signer
        self._registry_url = options.schema_registry
        self._searching = threading.Semaphore(MAX_CONCURRENT_SEARCHES)
        self._source: KafkaSource | None = None
        self._closed = threading.Event()
        self._caught_up = threading.Event()
        self._outage: str | None = None
        self._checkpoint: int | None = None
        self._silence: int | None = None
        self._deleted: list[str] = []
        self._worker_problem: str | None = "the workers have not been checked yet"
        with ExitStack() as opened:
            decoder, self._feed_decoder = self._decoder(opened), self._decoder(opened)
            self._senders = opened.enter_context(ThreadPoolExecutor(MAX_CONCURRENT_SENDS))
            self._client = opened.enter_context(closing(KafkaClient(*self._address)))
            for mismatch in self._client.prepare():
                _log.warning("%s", mismatch)
            if options.policy:
                self._client.start_with(options.policy)
            hub.policy = self._client.policy()
            opened.callback(self._closed.set)
            relay = opened.enter_context(closing(ApprovalRelay(*self._address, decoder, hub)))
            self._threads = [
                threading.Thread(target=task, name="loopwarden-kafka", daemon=True)
                for task in (
                    self._keep_following,
                    self._keep_checking,
                    self._record_direct_policies,
                    self._pass_grants,
                    relay.run,
                )
            ]
            for thread in self._threads:
                thread.start()
            self._caught_up.wait(FIRST_CATCH_UP_SECONDS)
            relay.caught_up.wait(RELAY_CATCH_UP_SECONDS)
            self._opened = opened.pop_all()

    async def store(self, events: Sequence[Event]) -> None:
        if outage := self._outage:  # Waiting would outlast an exporter's timeout.
            raise Unreachable(outage)
        try:
            await asyncio.wrap_future(self._senders.submit(self._client.send_admitted, events))
        except LoopwardenError as error:
            # Whatever Kafka objects to is not the sender's fault, who should keep the events.
            raise Unreachable(str(error)) from None

    async def publish(self, change: Policy | ManualShadow) -> None:
        await asyncio.to_thread(self._client.publish, change)

    async def erase(self, runs: Runs, copies: Sequence[Verdict]) -> bool:
        await self.store([self._signer.sign(erasure_event(copy), now_ms()) for copy in copies])
        return False

    def remember_file(self, policy: Policy) -> None:
        self._client.publish(policy, from_file=True)

    def policy_history(self) -> list[Published]:
        return self._client.policy_history()

    def recent_names(self) -> SeenNames:
        return self._search(self._client.recent_names)

    async def has_seen(self, fleet: str, run: str | None, agent: str | None) -> bool:
        def look(decoder: EventDecoder) -> bool:
            bootstrap, namespace = self._address
            search = EventSearch(fleet, run, agent, decoder._replace(signer=None))
            return asyncio.run(search.finds(Connection(bootstrap), Topics(namespace).events))

        return await asyncio.to_thread(self._search, look)

    def source(self, archive: Archive) -> KafkaSource:
        feed = self._opened.enter_context(closing(KafkaFeed(*self._address, self._feed_decoder)))
        self._source = KafkaSource(feed, archive, lambda: self._hub.policy)
        return self._source

    def is_archived(self, seconds: float) -> bool:
        """Waits for the other servers' partitions too, and for what open transactions hold up."""
        try:
            return self._source is not None and self._source.feed.wait_for_group(seconds)
        except LoopwardenError:
            return False

    def alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def problem(self) -> str | None:
        return self._hub.problem or self._worker_problem

    def gauges(self) -> dict[str, float]:
        gauges: dict[str, float] = {}
        if (behind := age_of(self._checkpoint)) is not None:
            gauges["worker_lag_seconds"] = behind / SECOND
        if (silence := self._silence) is not None:
            gauges["worker_silence_seconds"] = silence / SECOND
        if self._source:
            gauges["archive_lag_records"] = self._source.lag
            gauges["archive_lost_records"] = self._source.feed.lost
        return gauges

    def close(self) -> None:
        self._opened.close()

    def _search(self, look: Callable[[EventDecoder], T]) -> T:
        try:
            with self._searching, ExitStack() as opened:
                return look(self._decoder(opened))
        except RegistryDown as error:
            raise Unreachable(str(error)) from None

    def _decoder(self, opened: ExitStack) -> EventDecoder:
        """One for each thread, since a registry's cache isn't safe across them."""
        if self._registry_url is None:
            return EventDecoder(None, self._signer)
        registry = opened.enter_context(closing(SchemaRegistry(self._registry_url)))
        return EventDecoder(registry.schema, self._signer)

    def _keep_following(self) -> None:
        """No lift has to be made up: an outage ends every stream, and its reader catches up."""
        policy = self._hub.policy
        listed: list[Verdict] | None = []
        for item in reconnecting(self._follow, self._closed, MAX_BACKOFF_SECONDS):
            if isinstance(item, Outage):
                if not isinstance(item.error, LoopwardenError):
                    raise item.error
                if not self._outage:
                    _log.warning("%s", item.error)
                self._outage, listed = str(item.error), []
                self._hub.suspend(self._outage)
            elif item is CAUGHT_UP:
                self._outage = None
                self._hub.open(policy, listed or ())
                self._caught_up.set()
                listed = None
            elif listed is None:
                self._hub.post(item)
            elif isinstance(item, Policy):
                policy = item
            elif isinstance(item, Verdict):
                listed.append(item)

    def _record_direct_policies(self) -> None:
        """`policy apply --kafka` can't sign an action. Every server writes the same event for it,
        and again after a restart, and the archive keeps one."""
        seen, since = None, now_ms() - RECORD_POLICIES_FOR
        while not self._closed.wait(POLL_SECONDS):
            if (policy := self._hub.policy) is seen or self._outage or self._deleted:
                continue
            with suppress(LoopwardenError):  # The other threads report what is wrong with Kafka.
                for published, action in self._client.direct_actions(since):
                    event = direct_policy_event(published, action)
                    self._client.send_admitted([self._signer.sign(event, now_ms())])
                    since = max(since, (published.ts or 0) + 1)
                seen = policy

    def _pass_grants(self) -> None:
        for item in reconnecting(self._client.grants, self._closed, MAX_BACKOFF_SECONDS):
            if isinstance(item, Grant):
                self._hub.post(item)
            elif isinstance(item, Outage) and item.is_new:
                _log.warning("no budget can be leased: %s", item.error)

    def _follow(self) -> Iterable[News]:
        if problem := self._deletion():
            # An empty topic would pass for the default policy, and for every kill being lifted.
            self._hub.suspend(problem)
            self._outage = None
            self._caught_up.set()
            return ()
        return self._client.follow(shadow=True)

    def _deletion(self) -> str | None:
        deleted = self._client.deleted_topics()
        if deleted and deleted != self._deleted:
            _log.error("Deleted from Kafka: %s", ", ".join(deleted))
        self._deleted = deleted
        if needed := [topic for topic in deleted if topic in Topics(self._address[1]).backups]:
            return f"{needed[0]} was deleted, and no worker has restored it yet"
        return None

    def _keep_checking(self) -> None:
        while not self._closed.is_set():
            try:
                self._silence = self._client.workers_silence()
                self._checkpoint = self._client.last_checkpoint()
                self._worker_problem = self._deletion() or _worker_problem(age_of(self._checkpoint))
            except LoopwardenError as error:
                self._checkpoint, self._worker_problem = None, str(error)
            self._closed.wait(POLL_SECONDS)


def _worker_problem(behind: int | None) -> str | None:
    if behind is None:
        return (
            "no worker is running, so events are stored but not judged; start `loopwarden worker`"
        )
    return f"the workers are {format_duration(behind)} behind" if behind > MAX_WORKER_LAG else None
