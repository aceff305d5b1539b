"""Judges this process's events, and merges the pipeline's verdicts with its own."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

from loopwarden.detect import (
    RESERVED_TIMEOUT,
    Engine,
    Headroom,
    Spender,
    Wallet,
    awaits_resource,
    has_limits,
)
from loopwarden.guard.health import PipelineHealth
from loopwarden.guard.local_run import LocalRun
from loopwarden.guard.privacy import Privacy
from loopwarden.guard.send_buffer import SendBuffer
from loopwarden.model.bounded import trim
from loopwarden.model.clock import monotonic_ms, now_ms
from loopwarden.model.event import Event
from loopwarden.model.lifts import to_lift
from loopwarden.model.standing import Standing, stands_at
from loopwarden.model.times import SECOND
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import ADVISORY, Verdict
from loopwarden.policy.adapted import for_one_process
from loopwarden.policy.schema import Policy, Settings

log = logging.getLogger("loopwarden.guard")
T = TypeVar("T")

MAX_ENDED_RUNS = 256
MAX_OWN_VERDICTS = 4096
MAX_KILL_WAIT = 30 * SECOND
"""For a pipeline that lags, and is never silent for long enough to count as lost."""


class LocalJudge:
    def __init__(
        self,
        fleet: str,
        policy: Policy,
        privacy: Privacy,
        connected: bool,
        budget_usd: float | None = None,
    ) -> None:
        self.fleet = fleet
        self._budget_usd = budget_usd
        self.privacy = privacy
        self.lock = threading.RLock()
        self.engine = Engine(for_one_process(policy, budget_usd))
        self.buffer = SendBuffer(lambda: self.settings) if connected else None
        self.health = PipelineHealth()
        self.reserved = Counter[str]()
        """By account, what the calls in flight may still cost."""
        self.streaming = Counter[str]()
        """By account, what the streams under way have cost so far."""
        self.running: dict[str, Counter[int]] = {}
        """By run and key, the calls in flight of tools that have `max_calls`."""
        self.wallet, self.wallet_changed = Wallet(os.urandom(6).hex()), threading.Event()
        self.following = False
        self.awaits_policy_until = monotonic_ms() + RESERVED_TIMEOUT if connected else 0
        self.was_disconnected = False
        """A budget may have been blocked and lifted while this guard wasn't listening."""
        self._deferred_start: Event | None = None
        self.on_event: Callable[[Event], object] | None = None
        self.on_verdict: Callable[[Verdict], object] | None = None
        self._runs: WeakValueDictionary[str, WeakSet[LocalRun]] = WeakValueDictionary()
        """Held weakly: a run that nobody refers to needs no verdicts."""
        self._standing = Standing()
        self._own: dict[str, None] = {}
        """Issued here, and not by the pipeline so far."""
        self._provisional: dict[str, Verdict] = {}
        """Shared verdicts that stand in for the pipeline's while it is away."""
        self._deferred: dict[str, Verdict] = {}
        """Left to the pipeline, which isn't known to have got that far."""
        self._ended: dict[str, None] = {}

    @property
    def settings(self) -> Settings:
        return self.engine.policy.for_fleet(self.fleet)

    @property
    def pipeline_is_up(self) -> bool:
        connected = self.following and self.buffer is not None and not self.buffer.failing
        return connected and not self.health.is_lost

    @property
    def is_supervised(self) -> bool:
        return self.pipeline_is_up and self.health.problem is None

    def open(self, run: LocalRun) -> None:
        with self.lock:
            run.same_name = self._runs.setdefault(run.name, WeakSet())
            run.same_name.add(run)
            self._ended.pop(run.name, None)
            if not run.joined:
                now = now_ms()
                run.begin_afresh(now, self._standing.matching(now, self.fleet, run.name))
            self.refresh(run)

    def refresh(self, run: LocalRun) -> None:
        with self.lock:
            for verdict in self._standing.matching(now_ms(), self.fleet, run.name):
                if not run.is_stale(verdict):
                    run.add(verdict)

    def retire(self, name: str) -> None:
        with self.lock:
            self._ended[name] = None
            if len(self._ended) > MAX_ENDED_RUNS:
                del self._ended[oldest := next(iter(self._ended))]
                self.engine.forget(self.fleet, oldest)
                for verdict in self._standing.matching(now_ms(), self.fleet, oldest):
                    if verdict.run and self.buffer is None:
                        self._own.pop(verdict.id, None)
                        self._standing.add(to_lift(verdict, verdict.ts, "", ""))

    def record(self, event: Event, send: bool = True) -> None:
        with self.lock:
            if start := self._deferred_start:
                if event.ref == start.id and event.kind == "tool_call":
                    self._deferred_start = event.ref = None
                else:
                    self.flush_start()
            self._take_event(event, now_ms(), send)

    def defer_start(self, start: Event) -> None:
        """A call that ends before anything else happens needs no `tool_start`: half the work."""
        with self.lock:
            if self._deferred_start:
                self.flush_start()
            start.ts, self._deferred_start = now_ms(), start

    def flush_start(self) -> None:
        with self.lock:
            start, self._deferred_start = self._deferred_start, None
            if start:
                self._take_event(start, start.ts or 0, True)

    def stops(self, run: LocalRun) -> list[Verdict]:
        if not run.stops:
            return []
        with self.lock:
            now = now_ms()
            run.stops = tuple(verdict for verdict in run.stops if stands_at(verdict, now))
            return [verdict for verdict in run.stops if not self._in_manual_shadow(verdict, now)]

    def pending_kills(self, run: LocalRun) -> list[Verdict]:
        """Those that this process's part of the run calls for, until the pipeline has ruled."""
        if not run.spans_processes:
            return []
        with self.lock:
            now = now_ms()
            return [
                verdict
                for verdict in self._deferred.values()
                if (verdict.action, verdict.run) == ("kill", run.name)
                and not (verdict.shadow or traits_of(verdict).on_silence)
                and now - verdict.ts < MAX_KILL_WAIT
                and not self.engine.policy.in_manual_shadow(self.fleet, verdict.rule, now)
                and self._is_in_force(verdict)
            ]

    def may_be_over_budget(self) -> bool:
        """A quick test, nearly always false, of whether this process alone has spent a budget."""
        return self.buffer is not None and bool(
            self.engine.has_shared_verdicts or self.health.problem
        )

    def headroom(self, spender: Spender) -> list[Headroom]:
        """Call it under the lock."""
        if self.is_capped():
            return []
        budgets = self.engine.headroom(spender, now_ms())
        return [
            budget
            for budget in budgets
            if budget.spent < budget.limit or not self._was_lifted(budget)
        ]

    @property
    def leases(self) -> bool:
        """A quick test of whether any call may need a lease."""
        return self.buffer is not None and has_limits(self.settings)

    def leased(self, budgets: list[Headroom], run: LocalRun) -> list[Headroom]:
        """Those that other processes may spend from too."""
        if self.buffer is None:
            return []
        return [budget for budget in budgets if budget.per != "run" or run.spans_processes]

    def _was_lifted(self, budget: Headroom) -> bool:
        """The pipeline has judged all this spend and holds no block, so a lift went unheard."""
        complete = self.buffer is not None and not self.buffer.dropped_nanos
        if not (self.was_disconnected and complete and self.is_supervised):
            return False
        standing = self._standing.matching(now_ms(), self.fleet, "")
        if any(v.stops and v.extra.get("budget") == budget.name for v in standing):
            return False
        return self.engine.forgive_if_older(budget.account, self.health.judged_until)

    def tick(self) -> None:
        with self.lock:
            self.flush_start()
            now = now_ms()
            for verdict in self.engine.tick(now):
                self._take_own(verdict)
            self.health.tick()
            self._settle_deferred()
            self.end_provisional()
            self._standing.sweep(now)

    def take_policy(self, policy: Policy) -> None:
        with self.lock:
            self.engine.policy = for_one_process(policy, self._budget_usd)
            self.awaits_policy_until = 0

    def take_remote(self, verdict: Verdict) -> None:
        with self.lock:
            lifted = self._standing.get(verdict.key) if verdict.action == "lift" else None
            self._own.pop(verdict.id, None)
            self._deferred.pop(verdict.key, None)
            if self._publish(verdict, remote=True) and lifted:
                for own in self.engine.forgive(self.fleet, lifted, verdict, now_ms()):
                    self._take_own(own)

    def remote_verdicts(self) -> list[Verdict]:
        with self.lock:
            return [v for v in self._standing.matching(now_ms()) if v.id not in self._own]

    def end_provisional(self) -> None:
        with self.lock:
            if self._provisional and self.is_supervised:
                provisional, self._provisional = self._provisional, {}
                for verdict in provisional.values():
                    self._publish(to_lift(verdict, now_ms(), "", "The pipeline is back."))

    def reset_in_child(self) -> None:
        """After a fork. The parent still sends its own events, and begins and ends its runs."""
        self.lock = threading.RLock()
        self.following, self.was_disconnected, self.health = False, True, PipelineHealth()
        self.reserved, self.streaming, self._deferred_start = Counter(), Counter(), None
        self.wallet, self.wallet_changed = Wallet(os.urandom(6).hex()), threading.Event()
        self.buffer = self.buffer and SendBuffer(lambda: self.settings)
        for run in self._open_runs(None):
            run.joined = run.spans_processes = True
            run.renumber()

    def _open_runs(self, name: str | None) -> list[LocalRun]:
        if name is not None:
            return list(self._runs.get(name, ()))
        return [run for same_name in list(self._runs.values()) for run in same_name]

    def _settle_deferred(self) -> None:
        if self.health.is_lost:
            deferred, self._deferred = self._deferred, {}
            for verdict in deferred.values():
                self._take_own(verdict)
        for verdict in list(self._deferred.values()):
            # A guard that isn't listening can't tell a verdict's absence from its loss.
            if verdict.ts >= self.health.probably_judged_until or not self.following:
                break
            self._deferred.pop(verdict.id, None)
            if self._is_overruled_kill(verdict):
                # While the engine holds a kill it finds no other, and an outage would hide a loop.
                lift = to_lift(verdict, now_ms(), "", "The pipeline has seen progress.")
                for own in self.engine.forgive(self.fleet, verdict, lift, lift.ts):
                    self._take_own(own)

    def _is_overruled_kill(self, verdict: Verdict) -> bool:
        if verdict.action != "kill" or not verdict.run or traits_of(verdict).is_budget:
            return False
        if verdict.shadow:  # Guards don't hear of the pipeline's.
            return False
        standing = self._standing.matching(now_ms(), self.fleet, verdict.run)
        return not any(v.action == "kill" and v.agent in (None, verdict.agent) for v in standing)

    def _take_event(self, event: Event, now: int, send: bool) -> None:
        event.ts = now
        if send and self.buffer is not None:
            self.buffer.put(event)
        if self.on_event:
            _notify(self.on_event, self.privacy.outgoing(event))
        for verdict in self.engine.event(event, now):
            self._take_own(verdict)

    def _take_own(self, verdict: Verdict) -> None:
        shared = verdict.run is None and self.buffer is not None
        if verdict.action == "lift":
            self._deferred.pop(verdict.key, None)
            if provisional := self._provisional.pop(_provisional_id(verdict.key), None):
                self._publish(to_lift(provisional, verdict.ts, verdict.event or "", verdict.reason))
            elif not shared and self._standing.get(verdict.key):
                self._publish(verdict)
        elif self._is_left_to_pipeline(verdict):
            self._deferred[verdict.id] = verdict
            trim(self._deferred, MAX_OWN_VERDICTS)
        elif self._is_in_force(verdict):
            if shared:  # Ending it must not end the pipeline's verdict of the same cause.
                verdict.id = _provisional_id(verdict.id)
                self._provisional[verdict.id] = verdict
                trim(self._provisional, MAX_OWN_VERDICTS)
            if not verdict.shadow:
                self._own[verdict.id] = None
                trim(self._own, MAX_OWN_VERDICTS)
            self._publish(verdict)

    def _is_in_force(self, verdict: Verdict) -> bool:
        if traits_of(verdict).follows_verdict and not self._standing.get(verdict.ref or ""):
            return False
        return not (verdict.stops and self.is_capped())

    def _is_left_to_pipeline(self, verdict: Verdict) -> bool:
        if not self.pipeline_is_up:
            return False
        # This process sees only its own part of a fleet, and of a run that spans processes.
        if verdict.run is None or traits_of(verdict).on_silence:
            return True
        in_part = verdict.action == "kill" or awaits_resource(verdict)
        return in_part and any(run.spans_processes for run in self._open_runs(verdict.run))

    def is_capped(self) -> bool:
        standing = self._standing.matching(now_ms(), self.fleet, "")
        return any(traits_of(verdict).shadows_fleet for verdict in standing)

    def _in_manual_shadow(self, verdict: Verdict, now: int) -> bool:
        return verdict.id in self._own and self.engine.policy.in_manual_shadow(
            self.fleet, verdict.rule, now
        )

    def _publish(self, verdict: Verdict, remote: bool = False) -> bool:
        if not self._standing.add(verdict):
            return False
        if verdict.action == "lift":
            self._own.pop(verdict.key, None)
        if ADVISORY in verdict.extra:
            log.warning("%s", verdict.reason)
        log.info(
            "%s%s by %s in run %r (verdict %s)",
            *("shadow " * verdict.shadow, verdict.action, verdict.rule, verdict.run, verdict.id),
        )
        for run in [] if verdict.shadow else self._open_runs(verdict.run):
            if verdict.action == "lift":
                run.lift(verdict)
            elif not (remote and run.is_stale(verdict)):
                run.add(verdict)
        if self.on_verdict:
            _notify(self.on_verdict, verdict)
        return True


def _provisional_id(verdict_id: str) -> str:
    return f"local-{verdict_id}"


def _notify(callback: Callable[[T], object], item: T) -> None:
    try:
        callback(item)
    except Exception:
        log.exception("A callback of the guard failed")
