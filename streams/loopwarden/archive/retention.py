"""How long things are kept, and erasing agents' text before its time."""

from collections.abc import Sequence
from dataclasses import dataclass

from loopwarden.archive.database import ClickHouse, Row
from loopwarden.archive.quoting import all_of, equal, has_label, numbers
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.times import DAY, SECOND

MAX_KEYS_PER_STATEMENT = 10_000
_VERDICT_KEY = "sipHash64(incident, id)"
# A verdict's sentences quote the plan or the error that caused it.
_TEXT = {
    "event_rows": {
        **dict.fromkeys(("text", "args", "result", "error", "data", "digest"), "NULL"),
        "extra": "map()",
    },
    "verdict_rows": {"args": "NULL", "reason": "''", "advice": "''"},
    "waste_rows": {"error": "''"},
}


@dataclass(frozen=True, slots=True)
class Retention:
    """Milliseconds since arrival, so that an old recording stays as long as a live run."""

    events: int = 90 * DAY
    text: int = 14 * DAY
    incidents: int = 365 * DAY

    def __post_init__(self) -> None:
        if min(self.events, self.text, self.incidents) < SECOND:
            raise LoopwardenError("a retention must be at least one second")


def apply_retention(database: ClickHouse, retention: Retention) -> None:
    kept = {
        **dict.fromkeys(("event_rows", "spend_rows", "span_rows"), retention.events),
        **dict.fromkeys(("attempt_rows", "waste_rows"), retention.events),
        **dict.fromkeys(("verdict_rows", "signal_rows"), retention.incidents),
        "run_rows": retention.events + DAY,
    }
    for table, duration in kept.items():
        changes = [f"MODIFY COLUMN {name} {_ttl(retention.text)}" for name in _TEXT.get(table, ())]
        database.command(f"ALTER TABLE {table} {', '.join([*changes, 'MODIFY ' + _ttl(duration)])}")


def _ttl(duration: int) -> str:
    return f"TTL toDateTime(arrival) + toIntervalSecond({duration // SECOND})"


def erase_text(
    database: ClickHouse, fleet: str | None, run: str | None, label: tuple[str, str] | None
) -> set[tuple[str, str]]:
    """Returns the runs that matched."""
    if run is None and label is None:
        raise LoopwardenError("name the run or the label to forget")
    wanted = equal(fleet=fleet, run=run)
    if label:
        wanted.append(has_label(*label))
    runs = f"SELECT DISTINCT toString(fleet) AS f, run AS r FROM event_rows WHERE {all_of(wanted)}"
    # A verdict over several runs may quote any of those in its evidence.
    verdicts = f"""
        SELECT DISTINCT {_VERDICT_KEY} FROM verdict_rows LEFT ARRAY JOIN evidence AS proof
        WHERE ({all_of(wanted)}) OR (fleet, run) IN ({runs}) OR (fleet, proof.run) IN ({runs})
            OR (fleet IS NULL AND proof.run IN (SELECT r FROM ({runs})))"""
    run_keys = database.rows(f"SELECT sipHash64(f, r), f, r FROM ({runs})")
    _blank(database, "verdict_rows", _VERDICT_KEY, database.rows(verdicts))
    _blank(database, "event_rows", "sipHash64(fleet, run)", run_keys)
    _blank(database, "waste_rows", "run_key", run_keys)
    return {(fleet, run) for _, fleet, run in run_keys}


def _blank(database: ClickHouse, table: str, key: str, found: Sequence[Row]) -> None:
    # Keys are listed because a mutation with a subquery hung the embedded engine.
    blanks = ", ".join(f"{name} = {blank}" for name, blank in _TEXT[table].items())
    for start in range(0, len(found), MAX_KEYS_PER_STATEMENT):
        keys = numbers(row[0] for row in found[start : start + MAX_KEYS_PER_STATEMENT])
        database.command(
            f"ALTER TABLE {table} UPDATE {blanks} WHERE {key} IN {keys} SETTINGS mutations_sync = 2"
        )
