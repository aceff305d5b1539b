"""What the archive must know of a run to store its next events.

It is read anew for each batch, since another archiver may have had the partition in between, and
is stored after the batch's events. So a batch that is repeated after a crash finds either the state
from before it, or a watermark that covers it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
import xxhash

from loopwarden.archive.database import ClickHouse, Row
from loopwarden.archive.quoting import numbers
from loopwarden.archive.rows import event_row
from loopwarden.archive.waste import waste_row
from loopwarden.model.attempts import Attempts, KnownIds
from loopwarden.model.bounded import trim
from loopwarden.model.event import DEFAULT, ArchivedEvent
from loopwarden.model.parse import MAX_LABELS
from loopwarden.model.times import DAY

MAX_STATE_BYTES = 32 << 20
MAX_KEYS_PER_QUERY = 2000
"""A query's text may have 256 KiB by default."""

RUN_COLUMNS = (
    *("run_key", "fleet", "run", "attempt", "labels", "agent_types", "attempts"),
    *("arrival", "log_partition", "log_offset", "revision"),
)
_KEY = "xxh3(concat(fleet, '/', run))"
_Name = tuple[str, str]
T = TypeVar("T")
MAX_AGENT_TYPES = 4096


@dataclass(slots=True)
class Inherited:
    """An attempt keeps its labels once given, and an agent its type: later events get them too."""

    attempt: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    agent_types: dict[str, str] = field(default_factory=dict)
    changed: bool = False

    def attribute(self, item: ArchivedEvent) -> tuple[str, dict[str, str]]:
        """The agent type and the labels in force at this event. Call it in the log's order."""
        event = item.event
        if item.attempt > self.attempt:
            self.attempt, self.changed = item.attempt, True
            if event.run != DEFAULT:
                self.labels, self.agent_types = {}, {}
        agent_type = event.agent_type or self.agent_types.get(event.agent, event.agent)
        labels = self.labels
        if event.labels and not event.labels.items() <= labels.items():
            # A new dict, since the rows of earlier events hold the old one.
            labels = dict(list({**labels, **event.labels}.items())[-MAX_LABELS:])
        if item.attempt == self.attempt:
            self._keep(event.agent, event.agent_type, labels)
        return agent_type, labels

    def _keep(self, agent: str, agent_type: str | None, labels: dict[str, str]) -> None:
        if labels is not self.labels:
            self.labels, self.changed = labels, True
        if agent_type and self.agent_types.get(agent) != agent_type:
            self.agent_types[agent], self.changed = agent_type, True
            trim(self.agent_types, MAX_AGENT_TYPES)


@dataclass(slots=True)
class _StoredRun:
    inherited: Inherited = field(default_factory=Inherited)
    attempts: Attempts = field(default_factory=Attempts)
    arrival: int = 0
    partition: int = -1
    offset: int = -1
    revision: int = 0
    stored: tuple[Attempts, int] = field(default_factory=lambda: (Attempts(), 0))
    """The attempts and the arrival, as they were read."""
    first_ts: int | None = None
    """Read only for a run whose first `run_start` is in the batch."""

    def is_past(self, item: ArchivedEvent) -> bool:
        # Offsets begin again in a new log, but arrivals go on.
        same_log = item.partition == self.partition and item.arrival <= self.arrival
        return same_log and item.offset <= self.offset

    def may_have_copies(self, item: ArchivedEvent) -> bool:
        """In another attempt, or from a batch that is repeated. The table drops any others."""
        began = bool(self.attempts.starts) or self.first_ts is not None
        restarts = item.event.kind == "run_start" and began
        return restarts or self.attempts.latest > 0 or self.is_past(item)

    @property
    def changed(self) -> bool:
        attempts, arrival = self.stored
        # A run that goes on is stored anew each day, or retention would take its row.
        aged = self.revision > 0 and self.arrival > arrival + DAY
        return self.inherited.changed or self.attempts != attempts or aged


class RunStates:
    def __init__(self, database: ClickHouse, items: Sequence[ArchivedEvent]) -> None:
        self.waste_rows: list[Row] = []
        """Filled as `event_rows` is read."""
        self._database = database
        self._items = items
        self._runs = {_name(item): _StoredRun() for item in items}
        self._known = KnownIds()
        self._load_runs()
        self._load_first_events()
        self._load_ids()

    def event_rows(self) -> Iterator[Row]:
        repeated = [self._is_stored(item) for item in self._items]
        for item, is_stored in zip(self._items, repeated, strict=True):
            if is_stored:
                continue
            event, run = item.event, self._runs[_name(item)]
            attempt = run.attempts.place(item, self._known.copies(event), run.first_ts)
            self._known.add(event.key, event.id, event.ts, attempt)
            run.first_ts = item.ts if run.first_ts is None else run.first_ts
            run.arrival = max(run.arrival, item.arrival)
            run.partition, run.offset = item.partition, item.offset
            placed = msgspec.structs.replace(item, attempt=attempt)
            inherited = run.inherited.attribute(placed)
            if placed.wasted is not None:
                self.waste_rows.append(waste_row(placed, *inherited))
            yield event_row(placed, *inherited)

    def changed_rows(self) -> Iterator[Row]:
        for name, run in self._runs.items():
            if run.changed:
                kept = run.inherited.attempt, run.inherited.labels, run.inherited.agent_types
                attempts = msgspec.json.encode(run.attempts).decode()
                watermark = run.arrival, run.partition, run.offset
                yield _key(name), *name, *kept, attempts, *watermark, run.revision + 1

    def _is_stored(self, item: ArchivedEvent) -> bool:
        return self._runs[_name(item)].is_past(item) and bool(self._known.copies(item.event))

    def _load_runs(self) -> None:
        found = self._database.rows(
            f"SELECT {', '.join(RUN_COLUMNS[1:])} FROM run_rows "
            f"WHERE run_key IN {numbers(map(_key, self._runs))} "
            "ORDER BY revision DESC LIMIT 1 BY fleet, run",
            max_bytes=MAX_STATE_BYTES,
        )
        for fleet, run, attempt, labels, agent_types, text, arrival, *place, revision in found:
            attempts = msgspec.json.decode(text or "{}", type=Attempts)
            self._runs[fleet, run] = _StoredRun(
                Inherited(attempt, labels, agent_types),
                attempts,
                arrival,
                place[0],
                place[1],
                revision,
                stored=(msgspec.structs.replace(attempts), arrival),
            )

    def _load_first_events(self) -> None:
        """Whether a run's first `run_start` has events before it. Few have, so spans go first."""
        starts: dict[_Name, ArchivedEvent] = {}
        for item in self._items:
            if item.event.kind == "run_start" and not self._runs[_name(item)].attempts.starts:
                starts.setdefault(_name(item), item)
        for names in _pieces(list(starts)):
            for fleet, run, arrival, offset, ts in self._database.rows(
                "SELECT fleet, run, min(arrival), min(log_offset), argMax(ts, precedence) "
                f"FROM event_rows WHERE {_of_runs(names)} GROUP BY fleet, run"
            ):
                start = starts[fleet, run]
                if arrival < start.arrival or offset < start.offset:
                    self._runs[fleet, run].first_ts = ts

    def _load_ids(self) -> None:
        wanted = {_name(i) for i in self._items if self._runs[_name(i)].may_have_copies(i)}
        for items in _pieces([item for item in self._items if _name(item) in wanted]):
            ids = numbers(_hash(item.event.id or "") for item in items)
            times = numbers(item.ts for item in items)
            runs = {_key(_name(i)): self._runs[_name(i)].attempts.latest for i in items}
            # Attempts beyond the stored state are what a failed try at this batch left behind.
            latest = f"transform({_KEY}, {list(runs)}::Array(UInt64), {list(runs.values())}, 0)"
            for fleet, run, event_id, ts, *span in self._database.rows(f"""
                SELECT fleet, run, id, if(has_ts AND at IN {times}, at, NULL) AS same_ts,
                    min(attempt), max(attempt)
                FROM (
                    SELECT fleet, run, id, attempt, has_ts, toUnixTimestamp64Milli(ts) AS at
                    FROM event_rows WHERE {_of_runs(map(_name, items))} AND xxh3(id) IN {ids}
                        AND attempt <= {latest}
                )
                GROUP BY fleet, run, id, same_ts"""):
                for attempt in span:
                    self._known.add(f"{fleet}/{run}", event_id, ts, attempt)


def _name(item: ArchivedEvent) -> _Name:
    return item.event.fleet, item.event.run


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _key(name: _Name) -> int:
    return _hash("/".join(name))


def _of_runs(names: Iterable[_Name]) -> str:
    """By hash, since names can be long; through the spans, so that the primary key is used."""
    keys = numbers(map(_key, names))
    spans = f"SELECT fleet, run FROM span_rows WHERE {_KEY} IN {keys}"
    return f"(fleet, run) IN ({spans})"


def _pieces(values: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(values), MAX_KEYS_PER_QUERY):
        yield values[start : start + MAX_KEYS_PER_QUERY]
