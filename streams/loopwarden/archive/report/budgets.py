"""Spend against each budget of a policy."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from loopwarden.archive.report.burning import mark_ended
from loopwarden.archive.report.ledger import BURN_WINDOW, Cell, Ledger, Since
from loopwarden.archive.report.types import BudgetUse
from loopwarden.model.money import to_decimal
from loopwarden.model.times import HOUR, LAST_INSTANT, format_duration
from loopwarden.policy.accounts import counted_from, is_shared, limit_of
from loopwarden.policy.schema import Budget, Policy

MAX_ROWS_PER_BUDGET = 5
MAX_CELLS = 10_000
MAX_RESETS = 100


class AccountKey(NamedTuple):
    fleet: str | None = None
    name: str | None = None
    apart: bool = False
    """Of a budget that fleets share, the account of those in shadow."""


_Cleared = dict[tuple[str, AccountKey], int]


@dataclass(slots=True)
class _Account:
    budget: Budget
    since: Since
    spent: int = 0
    recent: int = 0


@dataclass(slots=True)
class Spending:
    """Reads the spend once for each way that a budget splits it, with every window at once.

    As in the rule, recordings have accounts of their own.
    """

    ledger: Ledger
    policy: Policy
    as_of: int
    recorded: bool

    def budgets(self, most: int, only: str | None = None) -> list[BudgetUse]:
        """The fullest accounts of each budget, or of `only` one."""
        accounts: dict[str, dict[AccountKey, _Account]] = defaultdict(dict)
        budgets = [(name, budget) for name, budget in self._all_budgets() if only in (None, name)]
        earliest = min((self._start(budget) for _, budget in budgets), default=self.as_of)
        cleared, began = self._cleared(earliest, LAST_INSTANT), self.ledger.budget_starts()
        burning = Since(self.as_of - BURN_WINDOW)
        for split in sorted({_split(budget) for _, budget in budgets}):
            counted = {
                Since(self._start(budget), arrival)
                for name, budget in budgets
                if _split(budget) == split
                for arrival in _fresh_starts(name, cleared, began)
            }
            starts = [*sorted(counted), burning]
            for cell in self.ledger.cells(split, starts, self.recorded, MAX_CELLS):
                sums = dict(zip(starts, cell.sums, strict=True))
                for name, budget, holder in self._accounts_of(split, cell):
                    if only in (None, name):
                        since = self._since(name, budget, holder, cleared, began)
                        account = accounts[name].setdefault(holder, _Account(budget, since))
                        account.spent += sums[since]
                        account.recent += 0 if self.recorded else sums[burning]
        for name, budget in self.policy.base.budgets.items():
            is_unused = not any(
                a.spent or a.since.arrival > a.since.ts for a in accounts[name].values()
            )
            if budget.mode != "off" and only in (None, name) and is_unused:
                accounts[name] = {AccountKey(): _Account(budget, Since(self._start(budget)))}
        uses = (
            [self._use(name, holder, account) for holder, account in found.items()]
            for name, found in sorted(accounts.items())
        )
        fullest = [use for of_budget in uses for use in _fullest(of_budget)[:most]]
        return mark_ended(fullest, self.ledger, self.as_of)

    def as_it_was(self, name: str, budget: Budget, holder: AccountKey, arrival: int) -> BudgetUse:
        """What an account counted at `as_of`, which the log had at `arrival`. It has no amounts."""
        cleared = self._cleared(self._start(budget), arrival)
        began = {key: at for key, at in self.ledger.budget_starts().items() if at <= arrival}
        since = self._since(name, budget, holder, cleared, began)
        return self._use(name, holder, _Account(budget, since))

    def _since(
        self,
        name: str,
        budget: Budget,
        holder: AccountKey,
        cleared: _Cleared,
        began: Mapping[str, int],
    ) -> Since:
        own = holder.fleet if holder.fleet in self.policy.fleets else ""
        # A run's spend is known whether or not a budget counts it.
        switched_on = 0 if budget.per == "run" else began.get(f"{own}/{name}", 0)
        return Since(self._start(budget), max(cleared.get((name, holder), 0), switched_on))

    def _cleared(self, since: int, until: int) -> _Cleared:
        """From when the accounts count that a person's lift has cleared."""
        found: _Cleared = {}
        resets = [] if self.recorded else self.ledger.resets(since, until, MAX_RESETS)
        for name, fleet, holder, shadow, arrival in resets:
            key = account_key(self.policy, name, fleet, holder, shadow)
            found.setdefault((name, key), arrival + 1)
        return found

    def _accounts_of(self, split: str, cell: Cell) -> Iterator[tuple[str, Budget, AccountKey]]:
        settings = self.policy.for_fleet(cell.fleet)
        for name, budget in settings.budgets.items():
            holder = None if split == "fleet" else cell.name
            if budget.mode == "off" or _split(budget) != split:
                continue
            if is_shared(settings, name):
                apart = name in cell.shadow_budgets and not self.recorded
                shared = self.policy.base.budgets.get(name, budget)
                # A fleet may enforce a budget that the others have in shadow.
                shown = shared if shared.mode == "enforce" else budget
                yield name, shown, AccountKey(None, holder, apart)
            else:
                yield name, budget, AccountKey(cell.fleet, holder)

    def _all_budgets(self) -> list[tuple[str, Budget]]:
        everywhere = (self.policy.base, *self.policy.fleets.values())
        return [named for settings in everywhere for named in settings.budgets.items()]

    def _start(self, budget: Budget) -> int:
        return 0 if budget.window is None else max(counted_from(budget.window, self.as_of), 0)

    def _use(self, budget_name: str, holder: AccountKey, account: _Account) -> BudgetUse:
        budget, named = account.budget, holder.name or holder.fleet or ""
        window = budget.window or "run"
        return BudgetUse(
            budget=budget_name,
            per=budget.per,
            fleet=holder.fleet,
            name=holder.name,
            window=window if isinstance(window, str) else format_duration(window),
            mode="shadow" if holder.apart else budget.mode,
            spent_usd=to_decimal(account.spent),
            limit_usd=to_decimal(limit_of(budget, named)),
            burn_usd_per_hour=to_decimal(account.recent * HOUR // BURN_WINDOW),
            advisory=budget.only_advises(named),
            recorded=self.recorded,
            apart=holder.apart,
            as_of=self.as_of,
            since=account.since.ts or None,
            cleared=account.since.arrival if account.since.arrival > account.since.ts else None,
        )


def account_key(
    policy: Policy, budget: str, fleet: str | None, holder: str | None, shadow: bool
) -> AccountKey:
    """Of the account that a verdict for this fleet and holder is about."""
    settings = policy.for_fleet(fleet)
    if budget in settings.budgets and is_shared(settings, budget):
        return AccountKey(None, holder, shadow)
    return AccountKey(fleet, holder)


def _fresh_starts(name: str, cleared: _Cleared, began: Mapping[str, int]) -> set[int]:
    lifts = (arrival for (budget, _), arrival in cleared.items() if budget == name)
    return {0, *lifts, *(at for key, at in began.items() if key.partition("/")[2] == name)}


def _split(budget: Budget) -> str:
    return "fleet" if budget.per == "global" else budget.per


def _fullest(uses: list[BudgetUse]) -> list[BudgetUse]:
    """One that a lift has just emptied stays, so that the lift can be seen to have worked."""
    uses = [u for u in uses if u.spent_usd or u.cleared or (u.fleet, u.name) == (None, None)]
    uses.sort(
        key=lambda u: (-u.spent_usd / (u.limit_usd or to_decimal(1)), str(u.fleet), str(u.name))
    )
    return uses
