"""The spend in one account of a budget: over time, and by who spent it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from loopwarden.archive.activity import first_copies
from loopwarden.archive.database import ClickHouse, Row
from loopwarden.archive.quoting import (
    all_of,
    equal,
    has_label,
    in_fleets,
    instant,
    listed,
    literal,
    numbers,
)
from loopwarden.archive.report.budgets import Spending, account_key
from loopwarden.archive.report.from_archive import ArchiveLedger
from loopwarden.archive.report.types import BudgetUse
from loopwarden.archive.store import Archive
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.money import to_nanos
from loopwarden.model.standing import issued_at
from loopwarden.model.times import HOUR, LAST_INSTANT, MINUTE, SECOND
from loopwarden.model.verdict import Verdict
from loopwarden.policy.accounts import label_of, layout_of
from loopwarden.policy.schema import Policy

SPLITS = ("run", "agent", "model")
FINE_FOR, FINE, COARSE = HOUR, SECOND, 5 * MINUTE


class SpendRow(NamedTuple):
    """A model is of no fleet."""

    fleet: str
    name: str
    calls: int
    tokens: int
    nanos: int


class Spenders(NamedTuple):
    greatest: list[SpendRow]
    others: int
    """How many more there are."""
    total: int
    """Nano-dollars, of the others too."""


class Breakdown(NamedTuple):
    spenders: dict[str, Spenders]
    """By `run`, `agent` and `model`, except the one that the account itself is."""
    slots: list[tuple[int, int]]
    """Like `panes`, but `FINE` for a while before the latest time, and `COARSE` earlier."""


class Cutoff(NamedTuple):
    """Where the log was at a verdict."""

    arrival: int
    cause: ArchivedEvent | None
    """The rest of its batch arrived in the same millisecond, and was not counted yet."""


def account_of(
    archive: Archive, policy: Policy, verdict: Verdict, recorded: bool
) -> BudgetUse | None:
    """What a budget's verdict had counted. None if the policy no longer has that budget."""
    name = verdict.extra.get("budget", "")
    budget = policy.for_fleet(verdict.fleet).budgets.get(name)
    if budget is None:
        return None
    label = (verdict.labels or {}).get(label_of(budget))
    holder = {"agent": verdict.agent_type, "run": verdict.run}.get(budget.per, label)
    if holder is None and budget.per not in ("fleet", "global"):
        return None
    recorded &= budget.per != "run"  # A run has one account, however its events came.
    key = account_key(policy, name, verdict.fleet, holder, verdict.shadow and not recorded)
    spending = Spending(ArchiveLedger(archive, None), policy, verdict.ts, recorded)
    return spending.as_it_was(name, budget, key, issued_at(verdict))


def breakdown(
    database: ClickHouse,
    fleets: Collection[str] | None,
    policy: Policy,
    use: BudgetUse,
    limit: int,
    latest: int,
    until: Cutoff | None = None,
) -> Breakdown:
    """In one pass, since a month's budget may count millions of calls."""
    at = "toUnixTimestamp64Milli(ts)"
    fine, coarse = (f"intDiv({at}, {width}) * {width}" for width in (FINE, COARSE))
    columns = f"""run_key, fleet, agent_type, model, charged_usd, input_tokens + output_tokens AS n,
        if({at} >= {latest - FINE_FOR:d}, {fine}, {coarse}) AS slot"""
    by_then = "" if until is None else f" AND {_before(until)}"
    rows = database.rows(f"""
        SELECT split, count(), sum(usd),
            groupArraySortedIf({limit:d})((
                -usd, run_key, toString(fleet), toString(if(split = 'agent', agent_type, model)),
                calls, tokens
            ), split != 'time'),
            groupArrayIf((slot, usd), split = 'time')
        FROM (
            SELECT run_key, fleet, agent_type, model, slot,
                multiIf(NOT grouping(run_key), 'run', NOT grouping(fleet), 'agent',
                    NOT grouping(model), 'model', 'time') AS split,
                count() AS calls, sum(toInt128(n)) AS tokens, sum(charged_usd) AS usd
            FROM ({_counted(columns, fleets, policy, use)}{by_then})
            GROUP BY GROUPING SETS ((run_key), (fleet, agent_type), (model), (slot))
        )
        GROUP BY split""")
    spenders, slots = {split: Spenders([], 0, 0) for split in SPLITS if split != use.per}, []
    for split, count, total, greatest, timed in rows:
        slots += [(slot, to_nanos(usd)) for slot, usd in sorted(timed)]
        if split in spenders:
            found = _named(database, greatest, split)
            spenders[split] = Spenders(found, count - len(found), to_nanos(total))
    return Breakdown(spenders, slots)


def _named(database: ClickHouse, greatest: Sequence[Row], split: str) -> list[SpendRow]:
    runs = _run_names(database, [key for _, key, *_ in greatest]) if split == "run" else {}
    found = [
        SpendRow(*runs.get(key, (fleet, name)), calls, tokens, to_nanos(-negated))
        for negated, key, fleet, name, calls, tokens in greatest
    ]
    return sorted(found, key=lambda spender: (-spender.nanos, spender.fleet, spender.name))


def panes(
    database: ClickHouse, fleets: Collection[str] | None, policy: Policy, use: BudgetUse, width: int
) -> list[tuple[int, int]]:
    """The start of each stretch of `width` ms in which something was spent, and nano-dollars."""
    rows = database.rows(f"""
        SELECT intDiv(toUnixTimestamp64Milli(ts), {width:d}) * {width:d} AS start, sum(charged_usd)
        FROM ({_counted("ts, charged_usd", fleets, policy, use)}) GROUP BY start ORDER BY start""")
    return [(start, to_nanos(usd)) for start, usd in rows]


def _before(cutoff: Cutoff) -> str:
    by_then, cause = f"arrival <= {instant(cutoff.arrival)}", cutoff.cause
    if cause is None:
        return by_then
    since = instant(cause.arrival)
    since_cause = f"arrival >= {since} AND {by_then}"
    return f"""{by_then} AND event_key NOT IN (
        SELECT sipHash64(fleet, run, id) + attempt FROM event_rows FINAL
        WHERE (fleet, run) IN (
            SELECT fleet, run FROM spend_rows WHERE arrival_day >= toDate({since})
                AND arrival_day <= toDate({instant(cutoff.arrival)}) AND {since_cause}
        ) AND {since_cause}
        AND log_partition = {cause.partition:d} AND log_offset > {cause.offset:d}
    )"""


def _run_names(database: ClickHouse, keys: Collection[int]) -> dict[int, tuple[str, str]]:
    wanted = f"run_key IN {numbers(keys)}"
    rows = database.rows(f"SELECT DISTINCT run_key, fleet, run FROM attempt_rows WHERE {wanted}")
    return {key: (fleet, run) for key, fleet, run in rows}


def _counted(columns: str, fleets: Collection[str] | None, policy: Policy, use: BudgetUse) -> str:
    wanted = [in_fleets(fleets), "charged_usd > 0", *equal(fleet=use.fleet)]
    if use.as_of not in (None, LAST_INSTANT):
        wanted.append(f"ts <= {instant(use.as_of or 0)}")
    if use.cleared:
        wanted.append(f"arrival >= {instant(use.cleared)}")
    if use.per == "run":
        key = f"run_key = sipHash64({literal(use.fleet or '')}, {literal(use.name or '')})"
        begun = f"{key} AND first_ts <= {instant(use.as_of or 0)}"
        wanted += [key, f"attempt = (SELECT max(attempt) FROM attempt_rows WHERE {begun})"]
    else:
        wanted.append(f"recorded = {use.recorded}")
    if use.per == "agent":
        wanted += equal(agent_type=use.name)
    elif use.per.startswith("label:"):
        wanted.append(has_label(use.per.removeprefix("label:"), use.name))
    if use.fleet is None:
        wanted.append(_sharing(policy, use.budget))
        if not use.recorded:
            wanted.append(f"has(shadow_budgets, {literal(use.budget)}) = {use.apart}")
    return f"{first_copies(columns, use.since or 0)} AND {all_of(wanted)}"


def _sharing(policy: Policy, budget: str) -> str:
    """The fleets whose spend a shared budget counts."""
    by_default = budget in layout_of(policy.base).shared
    exceptions = [
        fleet
        for fleet, settings in policy.fleets.items()
        if (budget in layout_of(settings).shared) != by_default
    ]
    return f"(fleet IN {listed(exceptions)}) = {not by_default}" if exceptions else str(by_default)
