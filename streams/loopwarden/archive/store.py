"""The archive: what goes in, and the reads that need no SQL from the caller."""

import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from loopwarden.archive.activity import active_since
from loopwarden.archive.database import ClickHouse
from loopwarden.archive.incidents import Incident
from loopwarden.archive.migrations import migrate, require_current
from loopwarden.archive.query import Limits, QueryResult, run_query
from loopwarden.archive.quoting import (
    all_of,
    equal,
    has_label,
    in_fleets,
    instant,
    listed,
    literal,
    names,
    numbers,
)
from loopwarden.archive.retention import Retention, apply_retention, erase_text
from loopwarden.archive.rows import select_verdicts
from loopwarden.archive.runs import last_arrival
from loopwarden.archive.writer import ArchiveWriter
from loopwarden.model.clock import now_ms, now_ns
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.verdict import Verdict
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import Policy

FOLDER = "archive"
MAX_INSERT_EVENTS = 10_000
MAX_INCIDENT_VERDICTS = 10_000
MAX_RUN_VERDICTS = 1000
_BUDGET_STARTS = "budget_starts"
_RUN_KEY = "sipHash64(ifNull(fleet, ''), ifNull(run, ''))"


class Archive:
    """Every call blocks, is safe across threads, and may raise `ArchiveUnavailable`."""

    def __init__(
        self, clickhouse: str | None, data: Path | None, namespace: str, retention: Retention | None
    ) -> None:
        """On the server if one is named, else in the data folder. No server is asked yet.

        With no `retention` it is a reader's, and neither migrates nor changes a setting.
        """
        self._database = ClickHouse(_place(clickhouse, data, retention is not None), namespace)
        self._retention = retention
        self._prepared = False
        self._preparing = threading.Lock()
        self._writer = ArchiveWriter(self._database)

    @property
    def database(self) -> ClickHouse:
        """Prepared at first use, so that a server which is down holds up nobody's start."""
        if not self._prepared:
            self.prepare()
        return self._database

    @property
    def set_aside(self) -> int:
        """The events and verdicts that this process could not store."""
        return self._writer.set_aside

    def ping(self) -> None:
        """It doesn't wait for a migration."""
        self._database.rows("SELECT 1", inside=False)

    def prepare(self) -> None:
        with self._preparing:
            if self._prepared:
                return
            if self._retention is None:
                require_current(self._database)
            else:
                _set_up(self._database, self._retention)
            self._prepared = True

    def insert_events(self, events: Sequence[ArchivedEvent]) -> None:
        """Each run's events come in the log's order. Repeats are harmless: the first one counts."""
        for start in range(0, len(events), MAX_INSERT_EVENTS):
            self.prepare()
            self._writer.write_events(events[start : start + MAX_INSERT_EVENTS])

    def insert_verdicts(self, verdicts: Sequence[Verdict], arrival: int | None = None) -> None:
        self.prepare()
        self._writer.write_verdicts(verdicts, now_ms() if arrival is None else arrival)

    def setting(self, name: str) -> str | None:
        return _setting(self.database, name)

    def store_setting(self, name: str, value: str) -> None:
        _store_setting(self.database, name, value)

    def store_policy(self, policy: Policy, quiet_until: int = 0) -> None:
        """Before the events that it applies to, none of which arrived before `quiet_until`."""
        before = self.setting("policy")
        if before not in (None, policy.text):
            self._note_new_budgets(before or "", policy, quiet_until)
        self.store_setting("policy", policy.text)

    def budget_starts(self) -> dict[str, int]:
        """By `FLEET/BUDGET`, with no fleet for the others, the first arrival that it counted."""
        return msgspec.json.decode(self.setting(_BUDGET_STARTS) or "{}", type=dict[str, int])

    def _note_new_budgets(self, before: str, policy: Policy, quiet_until: int) -> None:
        """The rule doesn't count what was spent before a budget was there."""
        try:
            old = parse_policy(before)
        except LoopwardenError:  # A later release may have stored it.
            return
        first = max((last_arrival(self.database, None) or -1) + 1, quiet_until)
        known, starts = self.budget_starts(), {}
        for fleet, settings in {"": policy.base, **policy.fleets}.items():
            earlier = old.for_fleet(fleet or None).budgets
            for name, budget in settings.budgets.items():
                was = earlier.get(name)
                goes_on = was and was.mode != "off" and was.per == budget.per
                former = known.get(f"{fleet if fleet in old.fleets else ''}/{name}", 0)
                starts[f"{fleet}/{name}"] = former if goes_on else first
        counted = {key: arrival for key, arrival in starts.items() if arrival}
        self.store_setting(_BUDGET_STARTS, msgspec.json.encode(counted).decode())

    def stored_policy(self) -> Policy:
        """The default policy, if none was stored."""
        return parse_policy(self.setting("policy") or "")

    def query(self, sql: str, limits: Limits | None = None) -> QueryResult:
        """Run a user's SELECT, which sees every fleet."""
        return run_query(self.database, sql, limits or Limits())

    def incidents(
        self,
        *,
        fleets: Collection[str] | None = None,
        incident: str | None = None,
        run: str | None = None,
        rule: str | None = None,
        agent: str | None = None,
        tool: str | None = None,
        label: tuple[str, str | None] | None = None,
        among: Collection[str] | None = None,
        since: int | None = None,
        until: int | None = None,
        standing: bool | None = None,
        skip: int = 0,
        limit: int = 100,
        with_labels: bool = True,
    ) -> list[Incident]:
        """Latest first. Each was going on at some time from `since` to `until`.

        It is quicker without their runs' labels.
        """
        # The view `incidents` looks up the labels of every run, which only that filter needs.
        view, more = ("incidents", "") if label else ("episode_rows", f", {_RUN_KEY}, worst_ts")
        wanted = equal(incident=incident, run=run, rule=rule, tool=tool)
        if label:
            wanted.append(has_label(*label))
        if among is not None:
            wanted.append(f"incident IN {listed(among)}")
        if of_verdict := equal(run=run, rule=rule):
            wanted.append(
                f"incident IN (SELECT incident FROM verdict_rows WHERE {all_of(of_verdict)})"
            )
        if agent is not None:
            wanted.append(f"(agent = {literal(agent)} OR has(agents, {literal(agent)}))")
        if since is not None:
            wanted.append(active_since(since))
        if until is not None:
            wanted.append(f"first_ts < {instant(until)}")
        if standing is not None:
            wanted.append("stands" if standing else "NOT stands")
        narrowing = (incident, run, rule, agent, tool, label, among, until, standing)
        if all(given is None for given in narrowing):
            wanted.append(_among_latest(fleets, skip + limit))
        rows = self.database.rows(
            f"SELECT {names(Incident.__struct_fields__)}{more} FROM {view} "
            f"WHERE {all_of([in_fleets(fleets), *wanted])} "
            f"ORDER BY last_ts DESC, incident LIMIT {limit:d} OFFSET {skip:d}"
        )
        if label:
            return [Incident(*row) for row in rows]
        attempts = _labels_of(self.database, {row[-2] for row in rows if with_labels})
        found = []
        for *fields, run_key, judged in rows:
            episode = Incident(*fields)
            own = next((labels for began, labels in attempts[run_key] if began <= judged), {})
            found.append(msgspec.structs.replace(episode, labels=own | episode.labels))
        return found

    def incident_verdicts(self, incident: str) -> list[Verdict]:
        """Oldest first."""
        return self._verdicts(f"incident = {literal(incident)}")

    def run_verdicts(self, fleet: str, run: str) -> list[Verdict]:
        """Oldest first: the run's own, and those that cite it."""
        own = f"ifNull(fleet, {literal(fleet)}) = {literal(fleet)}"
        about = f"{own} AND (run = {literal(run)} OR has(evidence.run, {literal(run)}))"
        found = self.database.rows(
            f"SELECT DISTINCT incident, id FROM verdict_rows WHERE {about} LIMIT {MAX_RUN_VERDICTS}"
        )
        incidents, ids = listed({row[0] for row in found}), listed(row[1] for row in found)
        lifts = f"action = 'lift' AND ref IN {ids}"
        return self._verdicts(f"incident IN {incidents} AND (id IN {ids} OR {lifts})")

    def _verdicts(self, wanted: str) -> list[Verdict]:
        order = "ORDER BY ts, indexOf(['warn', 'block', 'kill', 'lift'], action), id"
        return select_verdicts(self.database, f"{wanted} {order} LIMIT {MAX_INCIDENT_VERDICTS}")

    def forget(
        self, fleet: str | None = None, run: str | None = None, label: tuple[str, str] | None = None
    ) -> set[tuple[str, str]]:
        """Erase the text of a run, or of every run with a label. Returns the runs that matched."""
        return erase_text(self.database, fleet, run, label)

    def close(self) -> None:
        self._database.close()


def read_archive(clickhouse: str | None, data: Path | None, namespace: str) -> Archive:
    """Open an archive that exists, and change nothing."""
    archive = Archive(clickhouse, data, namespace, None)
    with ExitStack() as undo:
        undo.callback(archive.close)
        archive.prepare()
        undo.pop_all()
    return archive


def _labels_of(
    database: ClickHouse, run_keys: Collection[int]
) -> dict[int, list[tuple[int, dict[str, str]]]]:
    """By run, when each attempt began and its labels, the latest first."""
    found: dict[int, list[tuple[int, dict[str, str]]]] = defaultdict(list)
    if run_keys:
        for run_key, began, labels in database.rows(
            "SELECT run_key, intDiv(place, 65536), labels FROM judged_attempt_rows "
            f"WHERE run_key IN {numbers(run_keys)} ORDER BY place DESC"
        ):
            found[run_key].append((began, labels))
    return found


def _among_latest(fleets: Collection[str] | None, count: int) -> str:
    """Finding the latest incidents is far less work than describing them all."""
    return (
        f"incident IN (SELECT incident FROM verdict_rows FINAL WHERE {in_fleets(fleets)} "
        "GROUP BY incident HAVING countIf(action != 'lift') > 0 "
        f"ORDER BY max(ts) DESC, incident LIMIT {count:d})"
    )


def _set_up(database: ClickHouse, retention: Retention) -> None:
    migrate(database)
    # Setting a TTL rewrites what is stored, so it is done only when the setting changes.
    if _setting(database, "retention") != repr(retention):
        apply_retention(database, retention)
        _store_setting(database, "retention", repr(retention))


def _place(clickhouse: str | None, data: Path | None, create: bool) -> str | Path:
    if clickhouse:
        return clickhouse
    if data is None:
        raise LoopwardenError("the archive needs a ClickHouse server or a data folder")
    folder = data / FOLDER
    if not create and not (folder / "metadata").is_dir():
        raise LoopwardenError(f"there is no archive in {data}; `loopwarden serve` creates one")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise LoopwardenError(f"can't create {folder}: {error.strerror}") from None
    return folder


def _setting(database: ClickHouse, name: str) -> str | None:
    rows = database.rows(f"SELECT value FROM setting_rows FINAL WHERE name = {literal(name)}")
    return str(rows[0][0]) if rows else None


def _store_setting(database: ClickHouse, name: str, value: str) -> None:
    database.insert("setting_rows", ("name", "value", "revision"), [(name, value, now_ns())])
