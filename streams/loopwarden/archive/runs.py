"""Reads of runs that stay quick however long the runs and their payloads are."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from loopwarden.archive.database import ClickHouse
from loopwarden.archive.quoting import all_of, equal, in_fleets, listed, names
from loopwarden.archive.rows import EVENT_COLUMNS, read_event
from loopwarden.model.attempts import meant_at
from loopwarden.model.event import ArchivedEvent, Event
from loopwarden.model.verdict import Evidence
from loopwarden.policy.names import MAX_NAMES, SeenNames

PREVIEW_LENGTH = 401
MAX_DIGEST_LENGTH = 4096
MAX_FLEET_NAMES = 500
_PAYLOADS = ("text", "args", "result", "error", "data")
_PLAIN = (
    *("kind", "run", "agent", "id", "name", "tool", "model", "input_tokens", "output_tokens"),
    *("to", "to_run", "resource", "parent", "ref", "status", "fleet", "recorded"),
)


def last_arrival(database: ClickHouse, fleets: Collection[str] | None) -> int | None:
    rows = database.rows(f"SELECT max(arrival) FROM span_rows WHERE {in_fleets(fleets)}")
    return rows[0][0] or None


def fleet_names(database: ClickHouse, fleets: Collection[str] | None) -> list[str]:
    rows = database.rows(
        f"SELECT DISTINCT fleet FROM span_rows WHERE {in_fleets(fleets)} "
        f"ORDER BY fleet LIMIT {MAX_FLEET_NAMES}"
    )
    return [fleet for (fleet,) in rows]


def archived_names(database: ClickHouse) -> SeenNames:
    (row,) = database.rows(f"""
        SELECT groupUniqArray({MAX_NAMES})(toString(fleet)),
            groupUniqArrayArray({MAX_NAMES})(mapKeys(given_labels)),
            groupUniqArray({MAX_NAMES})(ifNull(toString(tool), '')),
            groupUniqArray({MAX_NAMES})(toString(agent)),
            groupUniqArray({MAX_NAMES})(toString(agent_type))
        FROM event_rows WHERE kind != 'operator'""")
    return SeenNames("the archive", *map(set, row))


def outline(
    database: ClickHouse, fleet: str, run: str, limit: int, last_offset: int | None = None
) -> list[ArchivedEvent]:
    """A run's latest events, in the order judged, with only the start of each long payload."""
    wanted = equal(fleet=fleet, run=run)
    if last_offset is not None:
        wanted.append(f"log_offset <= {last_offset:d}")
    order = (
        "min(arrival) OVER (PARTITION BY log_partition) DESC, log_partition DESC, log_offset DESC"
    )
    return _outlines(database, f"{all_of(wanted)} ORDER BY {order} LIMIT {limit:d}")[::-1]


def cited(
    database: ClickHouse, fleets: Collection[str] | None, evidence: Iterable[Evidence], ts: int
) -> list[ArchivedEvent]:
    """In outline, oldest first, for a verdict that was given at `ts`."""
    proofs = set(evidence)
    if not proofs:
        return []
    runs, ids = listed({p.run for p in proofs}), listed({p.id for p in proofs})
    found = _outlines(
        database, f"{in_fleets(fleets)} AND run IN {runs} AND id IN {ids} ORDER BY ts, log_offset"
    )
    namesakes: dict[tuple[str, Evidence], list[ArchivedEvent]] = defaultdict(list)
    for item in found:
        if (proof := Evidence(item.event.run, item.event.id or "")) in proofs:
            namesakes[item.event.fleet, proof].append(item)
    meant = [items[meant_at(items, ts)] for items in namesakes.values()]
    return sorted(meant, key=lambda item: (item.ts, item.offset))


def whole_event(
    database: ClickHouse, fleet: str, run: str, event: str, attempt: int | None
) -> ArchivedEvent | None:
    """With no `attempt`, the latest that has the id."""
    wanted = equal(fleet=fleet, run=run, id=event)
    if attempt is not None:
        wanted.append(f"attempt = {attempt:d}")
    rows = database.rows(
        f"SELECT {names(EVENT_COLUMNS)} FROM events WHERE {all_of(wanted)} "
        "ORDER BY attempt DESC LIMIT 1"
    )
    return read_event(rows[0]) if rows else None


def _outlines(database: ClickHouse, selection: str) -> list[ArchivedEvent]:
    # A hash stands for the rest, so that payloads which differ late still differ.
    previews = ", ".join(
        f"if(length({name}) > {PREVIEW_LENGTH} AND kind != 'operator', "
        f"concat(leftUTF8({name}, {PREVIEW_LENGTH}), "
        f"if(lengthUTF8({name}) > {PREVIEW_LENGTH}, hex(cityHash64({name})), '')), {name})"
        for name in _PAYLOADS
    )
    rows = database.rows(
        f"SELECT {names(_PLAIN)}, {previews}, "
        f"if(length(digest) > {MAX_DIGEST_LENGTH}, NULL, digest), "
        "ts, arrival, log_partition, log_offset, "
        f"toInt128(charged_usd * 1000000000), priced, attempt FROM events WHERE {selection}"
    )
    fields = (*_PLAIN, *_PAYLOADS, "digest", "ts")
    return [
        ArchivedEvent(Event(**dict(zip(fields, row, strict=False))), *row[len(fields) :])
        for row in rows
    ]
