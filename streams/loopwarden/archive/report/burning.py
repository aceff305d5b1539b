"""Which accounts are still being spent from, as opposed to lately, by runs that have ended."""

from decimal import Decimal

from msgspec.structs import replace

from loopwarden.archive.report.ledger import BURN_WINDOW, Ledger
from loopwarden.archive.report.types import BudgetUse
from loopwarden.model.times import MINUTE

# A fleet of short runs is between two of them much of the time, and spends all the same.
PAUSE = 2 * MINUTE
MAX_RUNS = 20_000


def mark_ended(uses: list[BudgetUse], ledger: Ledger, as_of: int) -> list[BudgetUse]:
    """Takes the burn rate from each account whose runs have all ended."""
    if not any(use.burn_usd_per_hour for use in uses):
        return uses
    spenders = ledger.spenders(max(as_of - BURN_WINDOW, 0), as_of - PAUSE, MAX_RUNS)
    if len(spenders) == MAX_RUNS:  # Any account may have a run among those left out.
        return uses
    burning: set[tuple[str, str | None, str | None]] = set()
    for fleet, run, agent_type, labels, has_ended in spenders:
        names = {"global": None, "fleet": None, "agent": agent_type}
        names |= {f"label:{label}": value for label, value in labels.items()}
        if not has_ended:
            names["run"] = run
        # A budget that fleets share is of none of them.
        burning.update((per, of, name) for per, name in names.items() for of in (fleet, None))
    return [
        replace(use, burn_usd_per_hour=Decimal(0), ended=True)
        if use.burn_usd_per_hour and (use.per, use.fleet, use.name) not in burning
        else use
        for use in uses
    ]
