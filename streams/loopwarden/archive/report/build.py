"""Puts a report together."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from loopwarden.archive.report.budgets import MAX_CELLS, MAX_ROWS_PER_BUDGET, Spending
from loopwarden.archive.report.from_archive import ArchiveLedger
from loopwarden.archive.report.from_memory import MemoryLedger
from loopwarden.archive.report.ledger import BURN_WINDOW, HORIZON, KillSpend, Ledger
from loopwarden.archive.report.types import BudgetUse, Estimate, FleetReport
from loopwarden.archive.store import Archive
from loopwarden.model.clock import now_ms
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.money import to_decimal
from loopwarden.model.times import MINUTE, format_duration
from loopwarden.model.verdict import Verdict
from loopwarden.policy.schema import Policy

LATEST_INCIDENTS = 10
# One costly call just before a kill is no rate.
SHORTEST_BURN = MINUTE

METHOD = (
    f"For each run's first kill, if it was acknowledged and nothing was spent after that: the "
    "burn rate of what was killed over the "
    f"{format_duration(BURN_WINDOW)} before (or since it began to spend, but at least "
    f"{format_duration(SHORTEST_BURN)}), carried on for {format_duration(HORIZON)}, less what it "
    "still spent. Blocks, and kills that were not obeyed, in shadow, lifted or false alarms, "
    "count as nothing."
)


def report_from_archive(
    archive: Archive,
    policy: Policy,
    now: int | None = None,
    *,
    since: int | None = None,
    fleets: Collection[str] | None = None,
) -> FleetReport:
    """`since` is a duration. It narrows incidents and the total; budgets keep their windows."""
    report = _build(ArchiveLedger(archive, fleets), policy, now or now_ms(), since)
    return replace(report, budgets=_known_whole(report.budgets, fleets))


def report_from_memory(
    events: Iterable[ArchivedEvent],
    verdicts: Iterable[Verdict],
    policy: Policy,
    now: int | None = None,
    *,
    since: int | None = None,
) -> FleetReport:
    now = now or now_ms()
    return _build(MemoryLedger(events, verdicts, now), policy, now, since)


def budgets_from_archive(
    archive: Archive,
    policy: Policy,
    fleets: Collection[str] | None = None,
    only: str | None = None,
) -> list[BudgetUse]:
    """The report's budgets alone, or `only` one, with all their accounts."""
    ledger = ArchiveLedger(archive, fleets)
    now = now_ms()
    uses = _budgets(ledger, policy, now, _clocks(ledger, now), MAX_CELLS, only)
    return _known_whole(uses, fleets)


def _known_whole(uses: list[BudgetUse], fleets: Collection[str] | None) -> list[BudgetUse]:
    """Some fleets' part of a shared budget would make it look emptier than it is."""
    return [use for use in uses if fleets is None or use.fleet is not None]


def _clocks(ledger: Ledger, now: int) -> dict[bool, int]:
    """Of live spend and then of recordings, where there is any: by `recorded`."""
    # The events' own clock, moved on by the silence since: now for a live fleet, and for a
    # recording that was just sent, its end.
    newest = {recorded: ledger.newest(recorded) for recorded in (False, True)}
    return {key: last[1] + max(now - last[0], 0) for key, last in newest.items() if last}


def _budgets(
    ledger: Ledger,
    policy: Policy,
    now: int,
    clocks: dict[bool, int],
    most: int,
    only: str | None = None,
) -> list[BudgetUse]:
    uses = [
        use
        for recorded, as_of in {False: now, **clocks}.items()
        for use in Spending(ledger, policy, as_of, recorded).budgets(most, only)
    ]
    spent = {use.budget for use in uses if use.spent_usd}
    shown = (
        use
        for use in uses
        if use.spent_usd or not (use.recorded or (use.budget in spent and not use.cleared))
    )
    return sorted(shown, key=lambda use: use.budget)


def _build(ledger: Ledger, policy: Policy, now: int, since: int | None) -> FleetReport:
    clocks = _clocks(ledger, now)
    as_of = next(iter(clocks.values()), now)
    start = 0 if since is None else max(as_of - since, 0)
    # The kills take as long as all the rest, and neither keeps two cores busy.
    with ThreadPoolExecutor(1) as pool:
        kills = pool.submit(ledger.kills, start)
        total, rules = ledger.total(start), ledger.rule_counts(start)
        latest = ledger.latest(start, LATEST_INCIDENTS)
        budgets = _budgets(ledger, policy, now, clocks, MAX_ROWS_PER_BUDGET)
    avoided = [nanos for kill in kills.result() if (nanos := _avoided(kill)) > 0]
    return FleetReport(
        as_of=as_of,
        since=None if since is None else start,
        spent_usd=to_decimal(total),
        rules=sorted(rules, key=lambda count: (-count.incidents, count.rule)),
        latest=latest,
        budgets=budgets,
        avoided=Estimate(to_decimal(sum(avoided)), len(avoided), METHOD),
        recordings=ledger.recordings(latest),
    )


def _avoided(kill: KillSpend) -> int:
    return kill.before * HORIZON // max(kill.spending_for, SHORTEST_BURN) - kill.after
