"""How verdicts are enforced on a run and its agents, and how their events are recorded."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import NoReturn, Self

from loopwarden.detect import Finding, Spender, call_hash, fingerprint, overrun, unsupervised
from loopwarden.guard.admission import Admission
from loopwarden.guard.cancellation import CancelScope, current_task
from loopwarden.guard.errors import Blocked, Killed, KillSignal, outranks_kill, signals_in
from loopwarden.guard.local_run import MAX_REMEMBERED, LocalRun
from loopwarden.guard.report import Totals
from loopwarden.guard.runtime import Runtime
from loopwarden.model.bounded import trim
from loopwarden.model.clock import monotonic_ms, now_ms
from loopwarden.model.coverage import Act, covers, names
from loopwarden.model.event import Event
from loopwarden.model.lease import LEASES
from loopwarden.model.standing import stands_at
from loopwarden.model.verdict import Verdict
from loopwarden.policy.prices import charge
from loopwarden.wire.senders import HARNESS


class Block(ABC):
    """What runs, agents, calls and waits share: `with`, `async with`, or `start()` and `end()`."""

    runtime: Runtime
    _cancel_scope: CancelScope | None = None

    @abstractmethod
    def start(self) -> Self: ...

    @abstractmethod
    def enter(self) -> None: ...

    @abstractmethod
    def leave(self, error: BaseException | None) -> None: ...

    async def astart(self) -> Self:
        """Like `start`, but whatever it has to wait for doesn't hold up the event loop."""
        await self.runtime.aget_ready()
        return self.start()

    def __enter__(self) -> Self:
        self.start().enter()
        return self

    async def __aenter__(self) -> Self:
        (await self.astart()).enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.leave(error)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.leave(error)

    def unwatch(self, error: BaseException | None) -> Verdict | None:
        """Cancel its task no more. Returns the verdict for which that was done, if it was."""
        scope, self._cancel_scope = self._cancel_scope, None
        return scope.close(error) if scope else None


class Scope(Block):
    """A run, or an agent inside it. A kill of one stops all that are nested in it."""

    agent_type: str | None = None
    is_block = False
    """It was entered by `with`, which will turn a `KillSignal` into `Killed`."""

    def __init__(self, runtime: Runtime, local: LocalRun, name: str, outer: "Scope | None") -> None:
        self.runtime, self.judge, self.local = runtime, runtime.judge, local
        self.name, self.outer, self.totals = name, outer, Totals()
        self.root: Scope = outer.root if outer else self
        self.lineage: tuple[str, ...] = (name, *outer.lineage) if outer else ()
        """The agent's name and its ancestors'. A run has none."""

    def check(self) -> None:
        """Raise if it is killed."""
        if verdict := self.find_kill():
            raise self._to_raise(verdict)

    @property
    def killed(self) -> Killed | None:
        verdict = self.find_kill()
        return self._obey_kill(verdict) if verdict else None

    def warnings(self) -> list[Verdict]:
        """Those that nobody has collected yet. Show the model their `advice`, between turns.

        A run gives those of all its agents.
        """
        self.stops()
        with self.judge.lock:
            waiting, now = self.local.warnings, now_ms()
            own = [
                v
                for v in waiting.values()
                if (not self.outer or names(v, self.name, self.agent_type))
                and self.local.is_concerned_by(v)
            ]
            return [verdict for verdict in own if stands_at(waiting.pop(verdict.id), now)]

    def stops(self) -> list[Verdict]:
        """The run's blocks and kills. It starts the run, if nobody has."""
        if not (self.local.started and self.runtime.ready):
            self.root.start()
        return self.judge.stops(self.local)

    def find_kill(self) -> Verdict | None:
        """The widest, so that an agent's own kill doesn't hide its run's."""
        if self.local.started and self.runtime.ready and not self.local.stops:  # As nearly always.
            return None
        return max(
            filter(self._is_killed_by, self.stops()),
            key=lambda kill: -len(self.target_of(kill).lineage),
            default=None,
        )

    def awaits_kill(self) -> bool:
        return any(map(self._is_killed_by, self.judge.pending_kills(self.local)))

    def target_of(self, kill: Verdict) -> "Scope":
        if self.outer is None or (kill.scope == "agent" and kill.agent == self.name):
            return self
        return self.outer.target_of(kill)

    def watch(self, also: Callable[[Verdict], bool] = lambda _: False) -> CancelScope | None:
        """Have a kill, or a verdict that `also` picks, cancel the current task."""
        if (task := current_task()) is None:
            return None
        judge, scopes = self.judge, self.local.cancel_scopes
        scope = CancelScope(
            task, lambda v: self._is_killed_by(v) or also(v), lambda: judge.lock, scopes
        )
        with judge.lock:
            scopes[scope] = None
            for verdict in judge.stops(self.local):
                scope.offer(verdict)
        return scope

    def ack(self, verdict: Verdict) -> None:
        with self.judge.lock:
            if verdict.id not in self.local.acked:
                self.local.acked[verdict.id] = None
                trim(self.local.acked, MAX_REMEMBERED)
                ack = Event(kind="ack", agent=self.name if self.outer else HARNESS, ref=verdict.id)
                self.judge.record(self.local.address(ack))

    def _is_killed_by(self, verdict: Verdict) -> bool:
        return covers(verdict, Act("other", self.name if self.outer else "", None, self.lineage))

    def _obey_kill(self, kill: Verdict) -> Killed:
        target = self.target_of(kill)
        with self.judge.lock:
            target.ack(kill)
            agent = target.name if target.outer else None
            report = target.totals.report(self.local.name, agent, kill, self.judge.privacy.clean)
        return Killed(kill, report)

    def _to_raise(self, kill: Verdict) -> BaseException:
        """A signal, unless there is no `with` block to turn it into `Killed` in the end."""
        with self.judge.lock:
            for scope in self.local.cancel_scopes:
                scope.mark_delivered(current_task(), kill)
            killed = self._obey_kill(kill)
        return KillSignal(killed) if self.root.is_block or self.target_of(kill).is_block else killed


class AgentScope(Scope):
    """The part of `Agent` that its calls and waits use."""

    asks_ahead = False
    """It asks before its model calls, so a spent budget need not refuse anything else."""
    has_spent = False
    """From a lease."""
    holders: dict[str, list[object]]
    """By resource, the tasks and threads of this agent that hold it."""

    def address(self, event: Event) -> Event:
        event.agent, event.agent_type = self.name, self.agent_type
        event.parent = self.lineage[1] if len(self.lineage) > 1 else None
        return self.local.address(event)

    def record(self, event: Event) -> None:
        self.judge.record(self.address(event))

    def record_step(self, event: Event) -> None:
        """A plan, or a call that has ended."""
        nanos = charge(event, self.judge.settings, now_ms())[0]
        with self.judge.lock:
            scope: Scope | None = self
            while scope:
                scope.totals.add(event, nanos)
                scope = scope.outer
            if nanos and self.judge.leases:
                self._spend_leases(event, nanos)
            self.record(event)

    def _spend_leases(self, event: Event, nanos: int) -> None:
        judge, spender = self.judge, self.spender
        if budgets := judge.leased(judge.headroom(spender), self.local):
            leases = judge.wallet.spend(spender, budgets, nanos, monotonic_ms())
            event.extra = {**(event.extra or {}), LEASES: leases}
            self.has_spent = True
            judge.wallet_changed.set()

    def admission(self, nanos: int = 0) -> Admission | None:
        """None if nothing has to be set aside, leased or waited for."""
        is_needed = nanos or self.judge.leases or self.awaits_kill() or self.find_kill()
        return Admission(self, nanos) if is_needed else None

    def lease_block(self) -> Verdict | None:
        """For a call that reserves nothing. Near a limit, it waits for the pipeline."""
        admission = self.admission()
        return admission.wait() if admission else None

    @property
    def spender(self) -> Spender:
        run = self.local
        return Spender(run.fleet, run.name, self.name, self.agent_type or self.name, run.labels)

    def find_block(self, act: Act) -> Verdict | None:
        return next((v for v in self.stops() if v.action == "block" and covers(v, act)), None)

    def call_block(self, tool: str, args: str | None, costs: bool) -> Verdict | None:
        found = None
        if self.local.stops:
            call = fingerprint(call_hash(tool, args))
            found = self.find_block(Act("call", self.name, tool=tool, subject=call))
        elif not self.judge.may_be_over_budget():
            return None
        return found or (self.budget_block() if costs or not self.asks_ahead else None)

    def call_limit(self, tool: str, args: str | None) -> tuple[int, Verdict | None]:
        """The call's key under `max_calls`, or 0; and its refusal, if the key is used up."""
        judge, settings = self.judge, self.judge.settings.tools.get(tool)
        if not (settings and settings.max_calls):
            return 0, None
        call = Event(kind="tool_start", tool=tool, args=args, agent=self.name)
        call.fleet, call.run = judge.fleet, self.local.name
        with judge.lock:
            running = judge.running.get(call.run, Counter())
            key, finding = judge.engine.check_call(call, running, now_ms())
        return key, self.own_block(finding) if finding else None

    def budget_block(self) -> Verdict | None:
        judge, found = self.judge, self.find_block(Act("spend", self.name, self.agent_type))
        if found or not judge.may_be_over_budget():
            return found
        with judge.lock:
            for budget in judge.headroom(self.spender):
                # A run's own budget ends in a kill, unless that has to come from the pipeline.
                is_shared = judge.settings.budgets[budget.name].per != "run"
                if budget.spent >= max(budget.limit, 1) and (is_shared or judge.health.problem):
                    return self.own_block(overrun(budget, self.local.next_id()))
        return None

    def own_block(self, finding: Finding) -> Verdict:
        run = self.local
        return self.judge.engine.refusal(finding, run.fleet, run.name, self.name, now_ms())

    def refuse(self, verdict: Verdict) -> NoReturn:
        if verdict.until != verdict.ts:  # The guard's own blocks are known to nobody else.
            self.ack(verdict)
        self.check()
        raise Blocked(verdict)

    def check_call(self) -> None:
        """Raise if it may make no call at all."""
        self.check()
        if self.runtime.fail_closed and not self.judge.is_supervised:
            self.refuse(self.own_block(unsupervised(self.local.next_id())))

    def check_model_call(self) -> None:
        """Raise if the agent is killed or a budget of its is spent."""
        self.check_known_stops()
        if verdict := self.lease_block():
            self.refuse(verdict)

    async def acheck_model_call(self) -> None:
        """Like `check_model_call`, but the event loop runs on while it waits for a lease."""
        self.check_known_stops()
        if (admission := self.admission()) and (verdict := await admission.await_()):
            self.refuse(verdict)

    def check_known_stops(self) -> None:
        """The part of `check_model_call` that never waits."""
        self.asks_ahead = True
        self.check_call()
        if verdict := self.budget_block():
            self.refuse(verdict)

    def after_block(self, error: BaseException | None, cancelled_for: Verdict | None) -> None:
        """Raise what has to leave a block of this agent in place of `error`, if anything."""
        if error is None and cancelled_for is None:
            self.check()
            return
        if outranks_kill(error, cancelled_for):
            return
        signals = signals_in(error)
        if any(signal.killed.report.run != self.local.name for signal in signals):
            return
        kill = self.find_kill()
        if kill is None and signals:
            raise signals[0].killed from error  # A sub-agent's, which this agent survives.
        if kill and not any(signal.verdict.id == kill.id for signal in signals):
            self.check()
        if cancelled_for and not signals:
            if cancelled_for.action == "block":
                self.refuse(cancelled_for)
            raise self._to_raise(cancelled_for)
