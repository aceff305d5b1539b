"""Runs side by side, by the values of a label; and what their waste went on."""

from collections.abc import Collection
from typing import NamedTuple

from loopwarden.archive.database import ClickHouse
from loopwarden.archive.quoting import all_of, has_label, in_fleets, instant, literal
from loopwarden.model.money import to_nanos


class Period(NamedTuple):
    since: int | None = None
    until: int | None = None

    def holds(self, column: str) -> list[str]:
        bounds = ((">=", self.since), ("<", self.until))
        return [f"{column} {sign} {instant(at)}" for sign, at in bounds if at is not None]


class Group(NamedTuple):
    """The attempts that have one value of the label; "" for those without it."""

    value: str
    runs: int
    warned: int
    stuck: int
    costed: int
    """How many reported a cost. The others' is unknown, so no average takes it for $0."""
    first_ts: int
    nanos: int
    median: int
    wasted: int


class Waste(NamedTuple):
    name: str
    """A tool, or for other steps their kind."""
    is_tool: bool
    error: str
    steps: int
    runs: int
    nanos: int


def label_names(database: ClickHouse, fleets: Collection[str] | None, limit: int) -> list[str]:
    """The best to compare by first: those with several values, but few."""
    rows = database.rows(f"""
        SELECT name FROM attempt_rows ARRAY JOIN mapKeys(labels) AS name, mapValues(labels) AS value
        WHERE {in_fleets(fleets)} GROUP BY name
        ORDER BY uniq(value) < 2, uniq(value) / count(), name LIMIT {limit:d}""")
    return [name for (name,) in rows]


def compare(
    database: ClickHouse, fleets: Collection[str] | None, label: str, period: Period, limit: int
) -> tuple[list[Group], int]:
    """Of the attempts that began in the period, the largest groups, and how many there are."""
    # The view `attempt_label_rows` for one label, which takes half as long this way.
    given = f"run_key + attempt AS key, labels[{literal(label)}] AS given"
    values = f"""
        SELECT key, argMaxIf(given, rank, given != '') AS value FROM (
            SELECT {given}, _block_number AS rank FROM attempt_rows
            UNION ALL
            SELECT {given}, bitShiftLeft(count(), 42) + toUInt64(toUnixTimestamp64Milli(max(ts)))
            FROM waste_rows GROUP BY key, given
        ) GROUP BY key"""
    rows = database.rows(f"""
        SELECT value, count() AS runs, countIf(warned), countIf(stuck), countIf(spent_usd > 0),
            min(first_ts), sum(spent_usd), medianExactLowIf(spent_usd, spent_usd > 0),
            sum(wasted_usd), count() OVER ()
        FROM attempts LEFT JOIN ({values}) AS v ON sipHash64(fleet, run) + attempt = v.key
        WHERE {all_of([in_fleets(fleets), *period.holds("first_ts")])}
        GROUP BY value ORDER BY value = '', runs DESC, value LIMIT {limit:d}""")
    groups = [Group._make((*row[:6], *map(to_nanos, row[6:-1]))) for row in rows]
    return groups, rows[0][-1] if rows else 0


def worst_waste(
    database: ClickHouse,
    fleets: Collection[str] | None,
    label: tuple[str, str | None] | None,
    period: Period,
    limit: int,
) -> tuple[list[Waste], list[Waste]]:
    """By tool, and by tool and error. The costliest first, and then that with most steps."""
    wanted = [in_fleets(fleets), *period.holds("ts"), *([has_label(*label)] if label else [])]
    rows = database.rows(f"""
        SELECT if(tool = '', kind, tool) AS name, toBool(tool != '') AS is_tool,
            error, count() AS steps, uniqExact(run_key), sum(wasted_usd) AS usd
        FROM waste_rows FINAL WHERE {all_of(wanted)}
        GROUP BY GROUPING SETS ((name, is_tool), (name, is_tool, error))
        HAVING grouping(error) OR error != ''
        ORDER BY usd DESC, steps DESC, name, error LIMIT {limit:d} BY grouping(error)""")
    found = [Waste._make((*row[:-1], to_nanos(row[-1]))) for row in rows]
    return [one for one in found if not one.error], [one for one in found if one.error]
