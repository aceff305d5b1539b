"""Runs with their totals: filtered, sorted and paged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from loopwarden.archive.database import ClickHouse
from loopwarden.archive.quoting import all_of, has_label, in_fleets, instant, literal, numbers

STATES = ("live", "silent", "ended", "recording")
VERDICTS = ("kill", "block", "warn", "shadow", "stuck", "none")
MAX_CHOICES = 200
MAX_RECORDINGS = 20_000
JUDGED_RECORDINGS = """
    SELECT fleet, run FROM life_rows
    WHERE run_key IN (
        SELECT run_key FROM attempt_rows
        WHERE NOT any_live AND run_key IN (SELECT run_key FROM run_verdict_rows)
    )
    GROUP BY fleet, run HAVING argMax(state, attempt) = 'recording'"""

RunName = tuple[str | None, str | None]


class RunSummary(msgspec.Struct, frozen=True):
    """The views `runs` and `run_totals`. Times are milliseconds, and money is nano-dollars."""

    fleet: str
    run: str
    state: str
    outcome: str
    verdict: str
    labels: dict[str, str]
    agent_types: list[str]
    attempts: int
    first_ts: int
    last_ts: int
    last_heard: int
    events: int
    model_calls: int
    tool_calls: int
    errors: int
    input_tokens: int
    output_tokens: int
    charged: int
    priced: bool

    @property
    def is_over(self) -> bool:
        """Nothing is left to kill."""
        return self.state in ("ended", "recording")


ORDERS = {
    "latest": "max(last_heard)",
    "started": "min(first_ts)",
    "duration": "max(last_ts) - min(first_ts)",
    "cost": "any(usd)",
    "events": "any(events)",
}
_JOINED = {
    "cost": "SELECT run_key, sum(charged_usd) AS usd FROM spend_rows FINAL GROUP BY run_key",
    # FINAL would read and merge every attempt's keys, though few are in more than one row.
    "events": """
        WITH split AS (
            SELECT run_key FROM attempt_rows GROUP BY run_key, attempt HAVING count() > 1
        )
        SELECT run_key, sum(n) AS events FROM (
            SELECT run_key, length(event_keys) AS n FROM attempt_rows WHERE run_key NOT IN split
            UNION ALL
            SELECT run_key, uniqExactArray(event_keys) FROM attempt_rows WHERE run_key IN split
            GROUP BY run_key, attempt
        ) GROUP BY run_key""",
}


@dataclass(frozen=True, slots=True)
class RunFilter:
    """State and outcome are those of the latest attempt. Any attempt may meet the others."""

    search: str | None = None
    state: str | None = None
    outcome: str | None = None
    agent_type: str | None = None
    label: tuple[str, str | None] | None = None
    verdict: str | None = None
    since: int | None = None
    until: int | None = None

    def of_rows(self) -> Iterator[str]:
        if self.search:
            yield f"positionCaseInsensitiveUTF8(run, {literal(self.search)}) > 0"
        if self.verdict == "stuck":
            yield "run_key IN (SELECT run_key FROM stuck_rows WHERE stuck)"
        elif self.verdict == "none":
            yield "run_key NOT IN (SELECT run_key FROM run_verdict_rows)"
        elif self.verdict:
            wanted = f"verdict = {literal(self.verdict)}"
            yield f"run_key IN (SELECT run_key FROM run_verdict_rows WHERE {wanted})"

    def of_attempts(self) -> Iterator[str]:
        for name, value in (("state", self.state), ("outcome", self.outcome)):
            if value:
                yield f"argMax({name}, attempt) = {literal(value)}"
        if self.agent_type:
            yield f"max(has(agent_types, {literal(self.agent_type)}))"
        if self.label:
            yield f"max({self._of_labelled(has_label(*self.label))})"
        if self.since is not None:
            yield f"max(last_ts) >= {instant(self.since)}"
        if self.until is not None:
            yield f"min(first_ts) < {instant(self.until)}"

    def _of_labelled(self, labelled: str) -> str:
        """As in a comparison, also by a value that it has given up since it wasted steps."""
        attempts = "run_key + attempt IN (SELECT run_key + attempt FROM {} WHERE {})".format
        either = f"({labelled} OR {attempts('waste_rows', labelled)})"
        return (
            f"{either} AND {attempts('stuck_rows', 'stuck')}" if self.verdict == "stuck" else either
        )


class RunChoices(NamedTuple):
    """Some of the values that a filter can take."""

    outcomes: list[str]
    agent_types: list[str]
    labels: list[str]


def list_runs(
    database: ClickHouse,
    fleets: Collection[str] | None = None,
    wanted: RunFilter | None = None,
    order: str = "latest",
    skip: int = 0,
    limit: int = 100,
) -> list[RunSummary]:
    """The greatest first."""
    wanted = wanted or RunFilter()
    joined = f"LEFT JOIN ({_JOINED[order]}) AS j USING (run_key)" if order in _JOINED else ""
    rows = database.rows(f"""
        SELECT run_key FROM life_rows {joined}
        WHERE {all_of([in_fleets(fleets), *wanted.of_rows()])}
        GROUP BY run_key HAVING {all_of(wanted.of_attempts())}
        ORDER BY {ORDERS[order]} DESC, run_key LIMIT {limit:d} OFFSET {skip:d}""")
    found = _summaries(database, [key for (key,) in rows])
    return sorted(found, key=lambda run: -run.events) if order == "events" else found


def run_summary(
    database: ClickHouse, fleets: Collection[str] | None, fleet: str, run: str
) -> RunSummary | None:
    if fleets is not None and fleet not in fleets:
        return None
    ((key,),) = database.rows(f"SELECT sipHash64({literal(fleet)}, {literal(run)})")
    return next(iter(_summaries(database, [key])), None)


def states_of_judged(
    database: ClickHouse, fleets: Collection[str] | None, since: int
) -> dict[RunName, str]:
    """By fleet and run, of those with a verdict that have been heard of since then."""
    rows = database.rows(f"""
        SELECT fleet, run, argMax(state, attempt) FROM life_rows
        WHERE run_key IN (SELECT run_key FROM run_verdict_rows) AND {in_fleets(fleets)}
            AND last_heard >= {instant(since)}
        GROUP BY fleet, run""")
    return {(fleet, run): state for fleet, run, state in rows}


def judged_recordings(database: ClickHouse, fleets: Collection[str] | None) -> set[RunName]:
    """The latest to arrive, of the recordings that have a verdict."""
    rows = database.rows(f"""
        {JUDGED_RECORDINGS} AND {in_fleets(fleets)}
        ORDER BY max(last_heard) DESC LIMIT {MAX_RECORDINGS}""")
    return {(fleet, run) for fleet, run in rows}


def run_choices(database: ClickHouse, fleets: Collection[str] | None) -> RunChoices:
    ((outcomes, agent_types, labels),) = database.rows(f"""
        SELECT groupUniqArrayIf({MAX_CHOICES})(toString(outcome), outcome != ''),
            groupUniqArrayArray({MAX_CHOICES})(agent_types),
            groupUniqArrayArray({MAX_CHOICES})(mapKeys(labels))
        FROM attempt_rows WHERE {in_fleets(fleets)} AND last_heard > 0""")
    return RunChoices(sorted(outcomes), sorted(agent_types), sorted(labels))


def _summaries(database: ClickHouse, keys: Sequence[int]) -> list[RunSummary]:
    if not keys:
        return []
    # By hash, since a query's text is limited and names can be long.
    keyed = f"run_key IN {numbers(keys)}"
    named = f"(fleet, run) IN (SELECT fleet, run FROM attempt_rows WHERE {keyed})"
    rows = database.rows(f"""
        SELECT r.run_key, r.fleet, r.run, state, outcome, verdict, labels,
            agent_types, attempts, first_ts, last_ts, last_heard, events, model_calls, tool_calls,
            errors, input_tokens, output_tokens, toInt128(spent_usd * 1000000000), priced
        FROM (SELECT * FROM keyed_run_rows WHERE {keyed}) AS r
        INNER JOIN (SELECT * FROM run_totals WHERE {named}) AS t
            ON r.fleet = t.fleet AND r.run = t.run""")
    found = {key: RunSummary(*row) for key, *row in rows}
    return [found[key] for key in keys if key in found]
