"""Answers a report's questions from lists of events and verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from loopwarden.archive.incidents import Incident, group_incidents, worst_verdict
from loopwarden.archive.report.ledger import (
    BURN_WINDOW,
    HORIZON,
    BudgetReset,
    Cell,
    KillSpend,
    RecentSpend,
    Since,
)
from loopwarden.archive.report.types import RuleCount
from loopwarden.archive.run_states import Inherited
from loopwarden.model.attempts import each_once
from loopwarden.model.event import DEFAULT, ArchivedEvent
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Verdict


class _Spend(NamedTuple):
    ts: int
    agent_type: str
    labels: dict[str, str]
    item: ArchivedEvent


class MemoryLedger:
    def __init__(
        self, events: Iterable[ArchivedEvent], verdicts: Iterable[Verdict], now: int
    ) -> None:
        self._spend: dict[tuple[str, str], list[_Spend]] = defaultdict(list)
        self._attempts: dict[tuple[str, str], int] = defaultdict(int)
        self._ended: set[tuple[tuple[str, str], int]] = set()
        self._live: set[tuple[tuple[str, str], int]] = set()
        self._lifts: dict[str | None, int] = {}
        self._acks: dict[str | None, int] = {}
        self._labels: dict[tuple[str | None, str | None], dict[int, tuple[int, dict[str, str]]]]
        self._labels = defaultdict(dict)
        """By attempt, when it began and its labels."""
        self._verdicts = list(verdicts)
        runs, false_alarms = defaultdict[str, Inherited](Inherited), set()
        for item in each_once(events):
            event = item.event
            names, run = runs[event.key].attribute(item), (event.fleet, event.run)
            self._attempts[run] = max(self._attempts[run], item.attempt)
            at = min(item.ts, item.arrival)
            began, _ = self._labels[run].get(item.attempt, (at, {}))
            self._labels[run][item.attempt] = min(began, at) if item.attempt else 0, names[1]
            if not event.recorded and event.kind not in ("operator", "ack", "approval"):
                self._live.add((run, item.attempt))
            if event.kind == "ack":
                self._acks[event.ref] = min(self._acks.get(event.ref, item.ts), item.ts)
            if event.kind == "run_end":
                self._ended.add((run, item.attempt))
            if item.charged:
                self._spend[run].append(_Spend(at, *names, item))
            action = event.status if event.kind == "operator" else None
            if action == "false_alarm":
                false_alarms.add(event.ref)
            elif action == "lift" and not event.data_field("brake"):
                self._lifts[event.ref] = item.arrival
        self._incidents = group_incidents(self._verdicts, false_alarms, now, self._run_labels)

    def newest(self, recorded: bool) -> tuple[int, int] | None:
        spends = (s for run in self._spend.values() for s in run)
        times = ((s.item.arrival, s.ts) for s in spends if s.item.event.recorded == recorded)
        return max(times, default=None)

    def rule_counts(self, since: int) -> list[RuleCount]:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for incident in self._since(since):
            outcome = "shadow" if incident.shadow else incident.action
            counts[incident.rule].update({"all": 1, outcome: 1, "stands": int(incident.stands)})
            counts[incident.rule]["recorded"] += len(self.recordings([incident]))
        columns = ("all", "warn", "block", "kill", "shadow", "stands", "recorded")
        return [RuleCount(rule, *(count[c] for c in columns)) for rule, count in counts.items()]

    def latest(self, since: int, limit: int) -> list[Incident]:
        return self._since(since)[:limit]

    def recordings(self, incidents: Sequence[Incident]) -> list[str]:
        def is_recording(run: tuple[str, str]) -> bool:
            return run in self._attempts and (run, self._attempts[run]) not in self._live

        return [one.incident for one in incidents if is_recording((one.fleet or "", one.run or ""))]

    def total(self, since: int) -> int:
        return sum(s.item.charged for run in self._spend.values() for s in run if s.ts >= since)

    def cells(self, per: str, starts: Sequence[Since], recorded: bool, limit: int) -> list[Cell]:
        sums: dict[tuple[str, str, tuple[str, ...]], list[int]]
        sums = defaultdict(lambda: [0] * len(starts))
        for (fleet, run), spends in self._spend.items():
            for spend in spends:
                is_apart = run == DEFAULT or spend.item.attempt < self._attempts[fleet, run]
                if (per == "run" and is_apart) or spend.item.event.recorded != recorded:
                    continue
                label = spend.labels.get(per.removeprefix("label:"))
                name = {"fleet": "all", "agent": spend.agent_type, "run": run}.get(per, label)
                for index, start in enumerate(starts):
                    if name and spend.ts >= start.ts and spend.item.arrival >= start.arrival:
                        sums[fleet, name, spend.item.shadow_budgets][index] += spend.item.charged
        cells = [Cell(*key, found) for key, found in sums.items()]
        return sorted(cells, key=lambda c: (-c.sums[0], c.fleet, c.name))[:limit]

    def spenders(self, since: int, ended_since: int, limit: int) -> list[RecentSpend]:
        found = {}
        for run, spends in self._spend.items():
            for ts, agent_type, labels, item in spends:
                has_ended = (run, item.attempt) in self._ended
                if ts >= (ended_since if has_ended else since) and not item.event.recorded:
                    key = run, agent_type, has_ended, *labels.items()
                    found[key] = RecentSpend(*run, agent_type, labels, has_ended)
        return list(found.values())[:limit]

    def resets(self, since: int, until: int, limit: int) -> list[BudgetReset]:
        found = []
        for v in self._verdicts:
            if traits_of(v).is_budget and since <= (ts := self._lifts.get(v.id, -1)) < until:
                name = v.agent_type or v.run or next(iter((v.labels or {}).values()), None)
                found.append(BudgetReset(v.extra.get("budget", ""), v.fleet, name, v.shadow, ts))
        return sorted(found, key=lambda reset: -reset.arrival)[:limit]

    def budget_starts(self) -> Mapping[str, int]:
        return {}

    def kills(self, since: int) -> list[KillSpend]:
        episodes: dict[str, list[Verdict]] = defaultdict(list)
        for verdict in self._verdicts:
            episodes[verdict.incident].append(verdict)
        enforced = [
            worst_verdict(episodes[found.incident])
            for found in self._since(since)
            if found.action == "kill" and not (found.shadow or found.lifted or found.false_alarm)
        ]
        first: dict[tuple[str, str], Verdict] = {}
        for kill in sorted(enforced, key=lambda kill: (kill.ts, kill.incident)):
            if kill.fleet and kill.run:
                first.setdefault((kill.fleet, kill.run), kill)
        obeyed = (
            _obeyed(kill, self._acks[kill.id], self._spend.get(run, []))
            for run, kill in first.items()
            if kill.id in self._acks
        )
        return [kill for kill in obeyed if kill]

    def _since(self, since: int) -> list[Incident]:
        return [incident for incident in self._incidents if incident.last_ts >= since]

    def _run_labels(self, verdict: Verdict) -> dict[str, str]:
        attempts = sorted(self._labels.get((verdict.fleet, verdict.run), {}).items(), reverse=True)
        return next((labels for _, (began, labels) in attempts if began <= verdict.ts), {})


def _obeyed(kill: Verdict, acked: int, spends: list[_Spend]) -> KillSpend | None:
    victim = kill.agent if kill.scope == "agent" else None
    own = [(s.ts - kill.ts, s.item.charged) for s in spends if victim in (None, s.item.event.agent)]
    if any(max(acked - kill.ts, 0) < gap <= HORIZON for gap, _ in own):
        return None
    before = [(gap, nanos) for gap, nanos in own if -BURN_WINDOW <= gap <= 0]
    return KillSpend(
        spending_for=max((-gap for gap, _ in before), default=0),
        before=sum(nanos for _, nanos in before),
        after=sum(nanos for gap, nanos in own if 0 < gap <= HORIZON),
    )
