"""A report for people."""

import textwrap
from collections.abc import Iterator

from loopwarden.archive.report.ledger import BURN_WINDOW
from loopwarden.archive.report.types import BudgetUse, FleetReport
from loopwarden.archive.table import table_lines
from loopwarden.model.errors import counted, printable
from loopwarden.model.money import format_dollars
from loopwarden.model.times import format_duration, to_datetime
from loopwarden.model.verdict import describe_target

WIDTH = 96


def print_report(report: FleetReport) -> None:
    sections = ("\n".join(part(report)) for part in (_rules, _latest, _budgets, _spend))
    print("\n\n".join(filter(None, sections)))


def _rules(report: FleetReport) -> Iterator[str]:
    since = "" if report.since is None else f" since {_when(report.since)} UTC"
    if not report.rules:
        yield f"No incidents{since}."
        return
    yield f"Incidents by rule{since}"
    head = ("rule", "incidents", "warned", "blocked", "killed", "shadow", "standing")
    rows = [
        [printable(count.rule), *(f"{getattr(count, name):,}" for name in head[1:])]
        for count in report.rules
    ]
    yield from table_lines(head, rows, right=range(1, len(head)), indent="  ")
    if recorded := sum(count.recorded for count in report.rules):
        yield f"  About recordings, in which nobody was stopped: {recorded:,} of these."


def _latest(report: FleetReport) -> Iterator[str]:
    if report.latest:
        yield "Latest incidents (UTC)"
    for incident in report.latest:
        notes = ["recording"] if incident.incident in report.recordings else []
        notes += [name for name in ("shadow", "lifted") if getattr(incident, name)]
        if incident.stands:
            notes.append("a lesser verdict stands" if incident.lifted else "stands")
        notes += ["false alarm"] if incident.false_alarm else []
        remark = f"  ({', '.join(notes)})" if notes else ""
        yield printable(
            f"  {_when(incident.last_ts)}  {incident.action.upper():5} {incident.rule}  "
            f"{describe_target(incident)}{remark}"
        )
        yield from _wrapped(printable(incident.reason), " " * 6)


def _budgets(report: FleetReport) -> Iterator[str]:
    if not report.budgets:
        yield "No budget is in force."
        return
    yield (
        f"Budgets as of {_when(report.as_of)} UTC "
        f"(burn rate over the last {format_duration(BURN_WINDOW)})"
    )
    head = ("budget", "for", "window", "spent", "limit", "used", "burn rate")
    rows = [[printable(cell) for cell in _budget_row(use)] for use in report.budgets]
    yield from table_lines(head, rows, right=range(3, len(head)), indent="  ")
    if any(use.advisory for use in report.budgets):
        yield "  An advisory budget only warns. Give it a limit_usd in the policy to enforce it."


def _budget_row(use: BudgetUse) -> list[str]:
    name = use.name
    if name and use.per.startswith("label:"):
        name = f"{use.per.removeprefix('label:')}={name}"
    return [
        use.budget + (f" ({use.caveat})" if use.caveat else ""),
        " ".join(filter(None, (use.fleet, name))) or "all fleets",
        use.window,
        format_dollars(use.spent_usd),
        format_dollars(use.limit_usd),
        f"{use.spent_usd / use.limit_usd:.0%}" if use.limit_usd else "-",
        "-" if use.recorded or use.ended else f"{format_dollars(use.burn_usd_per_hour)}/h",
    ]


def _spend(report: FleetReport) -> Iterator[str]:
    kills = report.avoided.kills
    yield f"Spent, as measured: {format_dollars(report.spent_usd)}"
    yield f"Avoided, an estimate: {format_dollars(report.avoided.usd)} by {counted(kills, 'kill')}"
    if kills:
        yield from _wrapped(printable(report.avoided.method), "  ")


def _when(instant: int) -> str:
    return f"{to_datetime(instant):%Y-%m-%d %H:%M:%S}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent=indent)
