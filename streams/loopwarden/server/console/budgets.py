"""The budgets' meters, and one budget's page: who spent it, and when it runs out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loopwarden.archive import accounts
from loopwarden.archive.accounts import Cutoff, Spenders
from loopwarden.archive.report.budgets import MAX_ROWS_PER_BUDGET
from loopwarden.archive.report.types import BudgetUse
from loopwarden.archive.run_list import run_summary
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import HttpError, quoted
from loopwarden.model.money import to_nanos
from loopwarden.model.times import DAY, HOUR, LAST_INSTANT, MINUTE, SECOND
from loopwarden.model.traits import BUDGET_RULE
from loopwarden.policy.accounts import pane_width, period_of, runs_out_in
from loopwarden.policy.description import describe_budget
from loopwarden.policy.schema import Budget
from loopwarden.server.access.views import policy_for
from loopwarden.server.console.parameters import required
from loopwarden.server.console.reads import Reads, Unavailable, attempt

MAX_ACCOUNTS = 30
MAX_SPENDERS = 10
BARS = 60
_BAR_WIDTHS = (
    *(SECOND, 10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE),
    *(HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY),
)


class BudgetMeter(NamedTuple):
    use: BudgetUse
    share: float
    level: str
    lasts: int | None
    """How long the rest would last at this burn rate. None if it doesn't run out."""
    only_warns: bool = False

    @property
    def address(self) -> dict[str, str | None]:
        """The parameters of its page."""
        use = self.use
        kind = "recordings" if use.recorded else "shadow" if use.apart else None
        return {"name": use.budget, "fleet": use.fleet, "holder": use.name, "of": kind}


class Meters(NamedTuple):
    shown: list[BudgetMeter]
    more: Counter[str]
    """By budget, how many accounts are left out."""


class SpendChart(NamedTuple):
    since: int
    width: int
    bars: list[int]
    """Nano-dollars."""


def meters(reads: Reads) -> Meters:
    """The first few of each budget. Only what runs out within a day is forecast."""
    found, seen = Meters([], Counter()), Counter[tuple[str, bool]]()
    for meter in _ranked(reads, reads.budgets()):
        seen[kind := (meter.use.budget, meter.use.recorded)] += 1
        if seen[kind] <= MAX_ROWS_PER_BUDGET:
            found.shown.append(_with_forecast(reads, meter, DAY))
        else:
            found.more[meter.use.budget] += 1
    return found


def budgets_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    return {"budgets": _visible(reads), "meters": attempt(lambda: meters(reads))}


def budget_page(reads: Reads, asked: Mapping[str, str]) -> dict[str, object]:
    name, visible = required(asked, "name"), _visible(reads)
    if name not in visible:
        raise HttpError(404, f"the policy has no budget {quoted(name)} that is on")
    page = {
        "name": name,
        "budget_rule": BUDGET_RULE,
        "terms": visible[name],
        "is_hidden": asked.get("fleet") and not reads.sees(asked["fleet"]),
        "found": None,
        "accounts": [],
        "more": 0,
    }
    ranked = attempt(lambda: _ranked(reads, reads.budgets(name)))
    if isinstance(ranked, Unavailable):
        return {**page, "found": ranked}
    listed = [meter for meter in ranked if meter.use.spent_usd or meter.use.cleared]
    wanted = {key: asked.get(key) for key in ("name", "fleet", "holder", "of")}
    names_one = any(wanted[key] for key in ("fleet", "holder", "of"))
    exact = [meter for meter in listed if meter.address == wanted]
    alike = [meter for meter in listed if meter.address | {"of": None} == wanted]
    chosen = next(iter(exact or alike or ([] if names_one else listed)), None)
    return {
        **page,
        "accounts": listed[:MAX_ACCOUNTS],
        "more": max(len(listed) - MAX_ACCOUNTS, 0),
        "found": chosen and attempt(lambda: _account(reads, chosen)),
    }


def who_spent(reads: Reads, use: BudgetUse, until: Cutoff) -> dict[str, Spenders]:
    wanted = reads.policy, use, MAX_SPENDERS, use.as_of or 0, until
    return reads.query(accounts.breakdown, *wanted).spenders


def _account(reads: Reads, meter: BudgetMeter) -> dict[str, object]:
    use = meter.use
    budget, latest = _budget_of(reads, use), use.as_of or 0
    window = budget and budget.window
    if use.per == "run" and (run := reads.query(run_summary, use.fleet or "", use.name or "")):
        latest, meter = run.last_ts, meter._replace(use=replace(use, ended=run.is_over))
    so_far = replace(use, as_of=LAST_INSTANT)
    spenders, slots = reads.query(accounts.breakdown, reads.policy, so_far, MAX_SPENDERS, latest)
    return {
        "meter": _with_forecast(reads, meter, LAST_INSTANT),
        "renews": period_of(window, latest)[1] if isinstance(window, str) else None,
        "chart": _chart(slots, latest) if slots else None,
        "spenders": spenders,
    }


def _chart(slots: Sequence[tuple[int, int]], latest: int) -> SpendChart:
    end = max(slots[-1][0], latest)
    needed = (end - slots[0][0]) // (BARS - 1)
    width = next((width for width in _BAR_WIDTHS if width > needed), (needed // DAY + 1) * DAY)
    since, bars = end - end % width - (BARS - 1) * width, [0] * BARS
    for start, nanos in slots:
        bars[(start - since) // width] += nanos
    return SpendChart(since, width, bars)


def _visible(reads: Reads) -> dict[str, list[tuple[str | None, str]]]:
    """Each budget that is on, with its terms and those of each fleet that has its own."""
    policy = policy_for(reads.fleets, reads.policy)
    found: dict[str, list[tuple[str | None, str]]] = {}
    for fleet, settings in [(None, policy.base), *policy.fleets.items()]:
        for name, budget in settings.budgets.items():
            if budget.mode != "off" and (fleet is None or budget != policy.base.budgets.get(name)):
                # Overrides name other fleets' agents and customers, and each meter has its limit.
                found.setdefault(name, []).append(
                    (fleet, describe_budget(budget, with_overrides=False))
                )
    return found


def _budget_of(reads: Reads, use: BudgetUse) -> Budget | None:
    everywhere = (reads.policy.for_fleet(use.fleet), *reads.policy.fleets.values())
    return next((s.budgets[use.budget] for s in everywhere if use.budget in s.budgets), None)


def _ranked(reads: Reads, uses: Sequence[BudgetUse]) -> list[BudgetMeter]:
    """The fullest first; but a run's account is kept for months, so those at rest come later."""

    def rank(meter: BudgetMeter) -> tuple[bool, bool, bool, float]:
        use = meter.use
        rests = use.per == "run" and not use.burn_usd_per_hour
        return use.recorded, bool(use.caveat), rests, -meter.share

    return sorted((_meter(reads, use) for use in uses), key=rank)


def _meter(reads: Reads, use: BudgetUse) -> BudgetMeter:
    budget = _budget_of(reads, use)
    share = float(use.spent_usd / use.limit_usd) if use.limit_usd else float(use.spent_usd > 0)
    if budget is None or use.advisory or use.recorded:
        return BudgetMeter(use, share, "warn" if share >= 1 else "ok", None)
    if reads.policy.in_manual_shadow(use.fleet, BUDGET_RULE, now_ms()):
        use = replace(use, mode="shadow")
    level = "kill" if share >= 1 else "warn" if share >= budget.warn_at else "ok"
    return BudgetMeter(use, share, level, None, budget.max_action == "warn")


def _with_forecast(reads: Reads, meter: BudgetMeter, horizon: int) -> BudgetMeter:
    """What stops nobody doesn't run out."""
    budget = _budget_of(reads, meter.use)
    if budget is None or meter.use.advisory or meter.use.recorded or meter.use.ended:
        return meter
    return meter._replace(lasts=_lasts(reads, meter.use, budget, horizon))


def _lasts(reads: Reads, use: BudgetUse, budget: Budget, horizon: int) -> int | None:
    left, rate = to_nanos(use.limit_usd - use.spent_usd), to_nanos(use.burn_usd_per_hour) / HOUR
    if not 0 < left < rate * horizon:
        return None
    if budget.window is None:
        return round(left / rate)
    width, panes = pane_width(budget.window), []
    if isinstance(budget.window, int):
        panes = reads.query(accounts.panes, reads.policy, use, width)
    ends = [(start + width, nanos) for start, nanos in panes]
    return runs_out_in(ends, left, rate, budget.window, use.as_of or 0)
