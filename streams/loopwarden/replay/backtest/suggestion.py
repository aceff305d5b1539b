"""Limits that a fleet's successful runs stay within, at a stated rate of false stops.

If the next successful run is like the n before it, it is equally likely to fall at each of the
n + 1 places in their order. So it passes the k-th smallest with a chance of at most
1 - k / (n + 1), whatever the distribution (split conformal prediction). Two limits share the rate.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from loopwarden.model.event import DEFAULT, ArchivedEvent
from loopwarden.model.money import NANOS_PER_USD, to_decimal
from loopwarden.policy.schema import Policy
from loopwarden.replay.backtest.comparison import check_run_count
from loopwarden.replay.backtest.outcomes import Outcomes, ended_well, outcome_of
from loopwarden.replay.recording import RunKey


@dataclass(frozen=True, slots=True)
class Suggestion:
    fleet: str
    runs: int
    successful: int
    needed: int
    """The fewest successful runs that can promise the rate."""
    max_steps: int | None = None
    limit: int | None = None
    """In nano-dollars."""


@dataclass(slots=True)
class _RunTotals:
    tool_calls: int = 0
    llm_calls: int = 0
    spent: int = 0
    succeeded: bool | None = None

    @property
    def steps(self) -> int:
        return max(self.tool_calls, self.llm_calls)


def suggest(
    items: Iterable[ArchivedEvent], policy: Policy, rate: Fraction, outcomes: Outcomes
) -> list[Suggestion]:
    by_fleet: dict[str, list[_RunTotals]] = defaultdict(list)
    for key, usage in _usages(items, policy):
        usage.succeeded = outcome_of(outcomes, *key, usage.succeeded)
        by_fleet[key[0]].append(usage)
    return [_for_fleet(fleet, by_fleet[fleet], rate) for fleet in sorted(by_fleet)]


def upper_bound(values: Sequence[int], rate: Fraction) -> int | None:
    """A value that the next one exceeds with a chance of at most `rate`. None if too few."""
    rank = math.ceil((len(values) + 1) * (1 - rate))
    return sorted(values)[rank - 1] if rank <= len(values) else None


def as_toml(suggestions: Iterable[Suggestion], rate: Fraction) -> Iterator[str]:
    share = f"{float(rate * 100):g}%"
    yield f"# Expected to stop at most {share} of future successful runs that are like these."
    for found in suggestions:
        name = json.dumps(found.fleet)
        yield ""
        yield f"# {name}: {found.successful:,} of {found.runs:,} runs are known to have succeeded."
        if found.max_steps is None:
            yield f"# Too few to promise {share}, which takes {found.needed:,}."
            continue
        name = json.dumps(found.fleet, ensure_ascii=not found.fleet.isprintable())
        yield from (f"[fleets.{name}.run_limit]", f"max_steps = {found.max_steps}")
        if found.limit:
            yield from ("", f"[fleets.{name}.budgets.run]", 'per = "run"')
            yield f"limit_usd = {to_decimal(found.limit).normalize():f}"


def _usages(items: Iterable[ArchivedEvent], policy: Policy) -> Iterator[tuple[RunKey, _RunTotals]]:
    """Counted as the rules count. The run `default` is no one task, and is left out."""
    runs: dict[RunKey, _RunTotals] = {}
    for item in items:
        event = item.event
        key = event.fleet, event.run
        if event.run == DEFAULT or event.kind == "operator":
            continue
        earlier = runs.pop(key, None) if event.kind == "run_start" else None
        if earlier and (earlier.steps or earlier.succeeded is not None):
            yield key, earlier
        usage = runs.get(key) or runs.setdefault(key, _RunTotals())
        check_run_count(len(runs))
        roles = policy.for_fleet(event.fleet).agents
        judged = event.agent not in roles.people and event.agent not in roles.machinery
        if judged and event.status != "refused":
            usage.tool_calls += event.kind == "tool_call"
            usage.llm_calls += event.kind == "llm_call"
        usage.spent += item.charged
        if event.kind == "run_end":
            usage.succeeded = ended_well(event)
    yield from runs.items()


def _for_fleet(fleet: str, runs: list[_RunTotals], rate: Fraction) -> Suggestion:
    good = [usage for usage in runs if usage.succeeded]
    spends = any(usage.spent for usage in runs)
    each = rate / 2 if spends else rate
    steps = upper_bound([usage.steps for usage in good], each)
    spent = upper_bound([usage.spent for usage in good], each)
    needed = math.ceil(1 / each) - 1
    if steps is None:
        return Suggestion(fleet, len(runs), len(good), needed)
    return Suggestion(fleet, len(runs), len(good), needed, max(steps, 1), _above(spent))


def _above(spent: int | None) -> int | None:
    """The next round amount, since a run is killed on reaching its budget."""
    if not spent:
        return None
    unit = NANOS_PER_USD // (100 if spent >= NANOS_PER_USD // 10 else 10_000)
    return (spent // unit + 1) * unit
