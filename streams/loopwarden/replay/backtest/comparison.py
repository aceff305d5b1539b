"""Lists the runs that two sources of verdicts treat differently, given the same events."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Literal

from loopwarden.detect import as_shadow
from loopwarden.model.bounded import Recent
from loopwarden.model.coverage import Act, covers
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.standing import applies, has_lapsed, issued_at
from loopwarden.model.times import SECOND
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import SEVERITY, Verdict
from loopwarden.replay.backtest.outcomes import Outcomes, ended_well, outcome_of
from loopwarden.replay.backtest.sources import ArchivedVerdicts, VerdictSource
from loopwarden.replay.recording import RunKey, time_of

MAX_SHARED_PER_TARGET = 32
MAX_LIFTS = 100_000

_Target = tuple[str | None, object]
"""A fleet, and a label or an agent type. None matches all."""
MAX_RUNS = 2_000_000
MAX_NAMES_PER_RUN = 512
_UNSETTLED = 2 * SECOND

Kind = Literal["stopped", "spared", "moved"]


@dataclass(slots=True)
class Stop:
    verdict: Verdict
    event: str | None
    """The run's own event at which it was stopped."""
    spent_after: int = 0

    @property
    def rank(self) -> tuple[int, bool, int]:
        """A kill before a block, the run's own verdict before a shared one, then the earlier."""
        verdict = self.verdict
        return SEVERITY[verdict.action], verdict.run is not None, -verdict.ts


class Stops:
    """Which runs one side of a backtest stops, and what they spent afterwards."""

    def __init__(self) -> None:
        self.by_run: dict[RunKey, Stop] = {}
        self._shared: dict[_Target, deque[Verdict]] = {}
        self._lifted: Recent[str, int] = Recent(MAX_LIFTS)

    def add_verdict(self, verdict: Verdict) -> None:
        if verdict.action == "lift" and verdict.run is None:
            self._lifted[verdict.key] = verdict.ts
        elif verdict.stops and verdict.run is None:
            label = min((verdict.labels or {}).items(), default=None)
            target = verdict.fleet, label or verdict.agent_type
            self._shared.setdefault(target, deque(maxlen=MAX_SHARED_PER_TARGET)).append(verdict)
        elif verdict.stops:
            self._keep((verdict.fleet or "", verdict.run or ""), Stop(verdict, verdict.event))

    def check_event(self, item: ArchivedEvent, agent_type: str, labels: dict[str, str]) -> None:
        """Before the event's own verdicts: a budget's block stops the next call, not its cause."""
        event = item.event
        if not self._shared:
            return
        acts = [Act("call", event.agent, agent_type, tool=event.tool)]
        acts += [Act("spend", event.agent, agent_type)] if item.charged else []
        for target in product((event.fleet, None), (None, agent_type, *labels.items())):
            for verdict in self._shared.get(target, ()):
                concerned = applies(verdict, event.fleet, event.run, labels)
                covered = concerned and any(covers(verdict, act) for act in acts)
                if covered and self._stood(verdict, item):
                    self._keep((event.fleet, event.run), Stop(verdict, event.id))

    def spend(self, item: ArchivedEvent) -> None:
        stop = self.by_run.get((item.event.fleet, item.event.run))
        if stop and (stop.event != item.event.id or stop.verdict.run is None):
            # The record tells of a timer's verdict as soon as the timer starts.
            now = time_of(item)
            if now is None or now >= stop.verdict.ts or not item.arrival:
                stop.spent_after += item.charged

    def _stood(self, verdict: Verdict, item: ArchivedEvent) -> bool:
        event = item.event
        if has_lapsed(verdict.expires, item.arrival):
            return False
        now = (time_of(item) if event.recorded else None) or item.arrival or event.ts
        end = verdict.until if event.recorded or not item.arrival else verdict.expires
        if not (now and verdict.ts <= now < (end or now + 1)):
            return False
        return now < self._lifted.get(verdict.id, now + 1)

    def _keep(self, key: RunKey, stop: Stop) -> None:
        if key not in self.by_run or stop.rank > self.by_run[key].rank:
            self.by_run[key] = stop


@dataclass(frozen=True, slots=True)
class RunChange:
    kind: Kind
    """Newly stopped, or more harshly; spared, or less harshly; or stopped at another point."""
    fleet: str
    run: str
    succeeded: bool | None
    before: Stop | None
    after: Stop | None


@dataclass(slots=True)
class _RunFacts:
    succeeded: bool | None = None
    labels: dict[str, str] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)


class Comparison:
    """Holds a few facts about each run, and none of its events."""

    def __init__(
        self,
        old: VerdictSource,
        new: VerdictSource,
        outcomes: Outcomes,
        erased: Collection[RunKey],
        horizon: int | None,
    ) -> None:
        self.events = 0
        self.before, self.after = Stops(), Stops()
        self.runs: dict[RunKey, _RunFacts] = {}
        self._old, self._new = old, new
        self._outcomes = outcomes
        self._erased = erased
        self._horizon = horizon

    def judge(self, items: Iterable[ArchivedEvent]) -> None:
        for item in items:
            event, run = item.event, self._note(item)
            self._add_verdicts(self._old.before(item), self._new.before(item))
            for stops in (self.before, self.after):
                stops.check_event(item, run.types.get(event.agent, event.agent), run.labels)
            self._add_verdicts(self._old.at(item), self._new.at(item))
            if item.charged:
                self.before.spend(item)
                self.after.spend(item)
        self._add_verdicts(self._old.finish(), filter(self._is_settled, self._new.finish()))

    def succeeded(self, key: RunKey) -> bool | None:
        return outcome_of(self._outcomes, *key, self.runs[key].succeeded)

    def changes(self) -> Iterator[RunChange]:
        for key in self.runs:
            before, after = self.before.by_run.get(key), self.after.by_run.get(key)
            if kind := _kind(before, after):
                yield RunChange(kind, *key, self.succeeded(key), before, after)

    def _note(self, item: ArchivedEvent) -> _RunFacts:
        event = item.event
        key = event.fleet, event.run
        run = self.runs.get(key) or self.runs.setdefault(key, _RunFacts())
        check_run_count(len(self.runs))
        self.events += 1
        if event.kind == "run_end":
            run.succeeded = ended_well(event)
        if event.labels and len(run.labels) < MAX_NAMES_PER_RUN:
            run.labels.update(event.labels)
        if event.agent_type and len(run.types) < MAX_NAMES_PER_RUN:
            run.types[event.agent] = event.agent_type
        return run

    def _add_verdicts(self, old: Iterable[Verdict], new: Iterable[Verdict]) -> None:
        for verdict in old:
            self.before.add_verdict(verdict)
            if self._lacks_text(verdict):
                self.after.add_verdict(verdict)
        for verdict in new:
            if not (self._lacks_text(verdict) or self._was_in_manual_shadow(verdict)):
                self.after.add_verdict(verdict)

    def _lacks_text(self, verdict: Verdict) -> bool:
        """It can't be judged again, so the old verdict holds for both sides."""
        erased = (verdict.fleet, verdict.run) in self._erased
        return erased and not traits_of(verdict).only_counts

    def _was_in_manual_shadow(self, verdict: Verdict) -> bool:
        """The same policy gave this verdict live, while a person had put it in shadow."""
        if not (verdict.stops and isinstance(self._old, ArchivedVerdicts)):
            return False
        return self._old.policies.get(as_shadow(verdict).id) == verdict.policy

    def _is_settled(self, verdict: Verdict) -> bool:
        """A timer that was due at the very end may not have had its tick yet."""
        if not (isinstance(self._old, ArchivedVerdicts) and self._horizon):
            return True
        return verdict.id in self._old.policies or issued_at(verdict) < self._horizon - _UNSETTLED


def _kind(before: Stop | None, after: Stop | None) -> Kind | None:
    was, now = (SEVERITY[stop.verdict.action] if stop else 0 for stop in (before, after))
    if was != now:
        return "stopped" if now > was else "spared"
    if not (before and after):
        return None
    one, other = before.verdict, after.verdict
    # A timer's verdict names the event that started it, so only its limit shows that it moved.
    retimed = one.limit != other.limit and abs(one.ts - other.ts) > _UNSETTLED
    return "moved" if (one.rule, before.event) != (other.rule, after.event) or retimed else None


def check_run_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise LoopwardenError(f"over {MAX_RUNS:,} runs; choose fewer, with --since or --fleet")
