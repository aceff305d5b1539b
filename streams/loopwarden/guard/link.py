"""The threads that join a guard to the pipeline: to send, to follow verdicts, and to probe."""

import threading
from functools import partial

from loopwarden.client import CAUGHT_UP, connect
from loopwarden.client.replica import Outage, replicate
from loopwarden.guard.approvals import Approvals
from loopwarden.guard.judge import LocalJudge, log
from loopwarden.guard.lease_link import LeaseLink
from loopwarden.guard.send_buffer import MAX_BATCH, SendBuffer
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import Refused, cause_of
from loopwarden.model.event import Event
from loopwarden.model.money import format_usd
from loopwarden.model.sequence import Sequencer
from loopwarden.model.verdict import Verdict
from loopwarden.policy.schema import Policy
from loopwarden.runtime.backoff import Backoff

LINGER_SECONDS = 0.02
PROBE_EVERY_SECONDS = 5.0
EAGER_PROBE_EVERY_SECONDS = 0.5
REPORT_EVERY_SECONDS = 10.0

Address = tuple[str, str, str | None]
"""The URL, the namespace and the token."""


class PipelineLink:
    def __init__(
        self,
        address: Address,
        judge: LocalJudge,
        buffer: SendBuffer,
        approvals: Approvals,
        fail_closed: bool,
    ) -> None:
        self.first_contact = threading.Event()
        """Set once the guard knows what stands, or knows that it can't find out."""
        self.first_healthy = threading.Event()
        """Set once a probe has found the pipeline judging."""
        self._fail_closed = fail_closed
        self._client = connect(*address)
        self._judge, self._buffer, self._approvals = judge, buffer, approvals
        self._closed = threading.Event()
        self.leases = LeaseLink(self._client, judge, self._closed)
        self._reported_drops, self._next_report, self._was_unhealthy = 0, 0.0, False
        for work in (self._send, self._follow, self._probe):
            threading.Thread(target=work, name="loopwarden-link", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.first_contact.set()
        self.give_up()
        self._client.close()

    def give_up(self) -> None:
        self._buffer.abandon()
        self._report_drops()

    def report(self) -> None:
        """Called at each tick, since the other threads may be waiting for an answer."""
        health = self._judge.health
        if (problem := health.problem) and self._judge.following and not self._was_unhealthy:
            log.warning("The pipeline is not judging: %s", problem)
        self._was_unhealthy = bool(problem) and (self._was_unhealthy or self._judge.following)
        if self._buffer.dropped > self._reported_drops and health.clock >= self._next_report:
            self._next_report = health.clock + REPORT_EVERY_SECONDS
            self._report_drops()

    def _send(self) -> None:
        """The first event after a quiet spell goes at once, and those after it in batches."""
        outgoing, health = self._judge.privacy.outgoing, self._judge.health
        sequencer = Sequencer()
        while self._buffer.filled.wait() and not self._closed.is_set():
            if batch := self._buffer.take():
                events = [sequencer.stamp(outgoing(event)) for event in batch]
                health.sending_since = health.clock
                lost = self._deliver(events)
                health.sending_since = None
                health.take_delivery(batch[0].ts or now_ms(), now_ms())
                self._buffer.settle(lost)
                if len(batch) < MAX_BATCH:
                    self._closed.wait(LINGER_SECONDS)

    def _deliver(self, events: list[Event]) -> list[Event]:
        """Returns those that were lost."""
        backoff = Backoff()
        while True:
            try:
                self._client.send(events)
            except Refused as refusal:
                log.warning("Events were refused: %s", refusal)
                self._buffer.failing = not refusal.rejected
                return [events[index] for index in refusal.rejected] or events
            except Exception as error:
                if not (self._buffer.failing or self._closed.is_set()):
                    log.warning("Events are kept until they can be sent: %s", cause_of(error))
                self._buffer.failing = True
                if not backoff.wait(self._closed):
                    return events
            else:
                self._buffer.failing = False
                return []

    def _follow(self) -> None:
        judge = self._judge
        follow = partial(self._client.follow, judge.fleet, approvals=True)
        inherited = judge.remote_verdicts()  # By a forked child.
        for item in replicate(follow, self._closed, "The pipeline has lifted it.", inherited):
            if isinstance(item, Verdict):
                judge.take_remote(item)
            elif isinstance(item, Policy):
                judge.take_policy(item)
            elif isinstance(item, Approval):
                self._approvals.take(item)
            elif item is CAUGHT_UP:
                judge.following = True
                judge.end_provisional()
                self.first_contact.set()
            elif isinstance(item, Outage):
                if item.is_new:
                    log.warning(
                        "Judging alone until the pipeline is back: %s", cause_of(item.error)
                    )
                judge.following, judge.was_disconnected = False, True
                self.first_contact.set()

    def _probe(self) -> None:
        """An open connection proves nothing: its other end may hang, or have no worker."""
        health = self._judge.health
        self.first_contact.wait()
        while not self._closed.is_set():
            unsent = self._buffer.oldest()
            sent_until = (unsent and unsent.ts) or now_ms()
            health.probing_since = health.clock
            try:
                health.take_lag(self._client.lag(), sent_until)
            except Exception as error:
                health.take_failure(cause_of(error))
            health.probing_since = None
            if health.problem is None:
                self.first_healthy.set()
            eager = EAGER_PROBE_EVERY_SECONDS
            hurry = self._fail_closed or (health.problem and not health.is_lost)
            self._closed.wait(eager if hurry else PROBE_EVERY_SECONDS)

    def _report_drops(self) -> None:
        if self._buffer.dropped > self._reported_drops:
            self._reported_drops = self._buffer.dropped
            log.warning(
                "%d events, with %s of spend, have not reached the pipeline",
                *(self._reported_drops, format_usd(self._buffer.dropped_nanos)),
            )
