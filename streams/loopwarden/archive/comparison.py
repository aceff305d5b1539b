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
    nanos: int
    median: int
    wasted: int
    first_ts: int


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
    # Merging one value of each attempt's latest row takes a fifth as long as merging its labels.
    values = f"""
        SELECT run_key + attempt AS key, argMax(labels[{literal(label)}], _block_number) AS value
        FROM attempt_rows GROUP BY key"""
    rows = database.rows(f"""
        SELECT value, count() AS runs, countIf(warned), countIf(stuck),
            sum(spent_usd), medianExactLow(spent_usd), sum(wasted_usd),
            min(first_ts), count() OVER ()
        FROM attempts LEFT JOIN ({values}) AS v ON sipHash64(fleet, run) + attempt = v.key
        WHERE {all_of([in_fleets(fleets), *period.holds("first_ts")])}
        GROUP BY value ORDER BY value = '', runs DESC, value LIMIT {limit:d}""")
    groups = [
        Group(value, runs, warned, stuck, to_nanos(usd), to_nanos(median), to_nanos(wasted), began)
        for value, runs, warned, stuck, usd, median, wasted, began, _ in rows
    ]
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
