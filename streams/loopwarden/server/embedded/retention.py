"""Removes from the log what is no longer needed, and text that a person wants erased."""

import sqlite3

from loopwarden.model.erasure import Runs, erased, may_quote, without_text
from loopwarden.server.embedded.records import Kind, pack, unpack_event, unpack_verdict
from loopwarden.server.embedded.store import EventLog, Marks

# With no archive the newest history is kept, for the day that one is installed.
MAX_UNARCHIVED_BYTES = 256 << 20
MAX_UNARCHIVED_VERDICTS = 100_000


class Pruner:
    """Deletes what neither a restart nor the archive still needs."""

    def __init__(self, log: EventLog, archived: bool) -> None:
        self._log = log
        self._archived = archived
        self._seen = -1
        self._kept_bytes = 0

    def prune(self, now: int) -> None:
        with self._log.transaction() as sql:
            marks = self._log.marks()
            fresh = "position > ? AND position <= ?", (self._seen, marks.checkpoint)
            sql.execute(f"DELETE FROM log WHERE {fresh[0]} AND kind != {Kind.EVENT}", fresh[1])
            (added,) = sql.execute(
                f"SELECT total(length(body)) FROM log WHERE {fresh[0]}", fresh[1]
            ).fetchone()
            kept_bytes = self._prune_events(sql, marks, self._kept_bytes + int(added))
            self._prune_verdicts(sql, marks, now)
            sql.execute("DELETE FROM approvals WHERE ends <= ?", (now,))
        self._seen, self._kept_bytes = marks.checkpoint, kept_bytes

    def _prune_events(self, sql: sqlite3.Connection, marks: Marks, kept_bytes: int) -> int:
        last = -1
        oldest_first = sql.execute(
            "SELECT position, length(body) FROM log WHERE position <= ? ORDER BY position",
            (marks.checkpoint,),
        )
        for offset, size in oldest_first:
            wanted = self._archived or kept_bytes <= MAX_UNARCHIVED_BYTES
            if wanted and offset > marks.archived_offset:
                break
            last, kept_bytes = offset, kept_bytes - size
        oldest_first.close()
        sql.execute("DELETE FROM log WHERE position <= ?", (last,))
        return kept_bytes

    def _prune_verdicts(self, sql: sqlite3.Connection, marks: Marks, now: int) -> None:
        last = marks.archived_verdict
        if not self._archived:
            (newest,) = sql.execute("SELECT coalesce(max(number), 0) FROM verdicts").fetchone()
            last = max(last, newest - MAX_UNARCHIVED_VERDICTS)
        # One that a replay would issue again stays, so that it is known for a repeat.
        sql.execute(
            "DELETE FROM verdicts WHERE ends <= ? AND +number <= ? AND position <= ?",
            (now, last, marks.checkpoint),
        )


def erase_runs(log: EventLog, runs: Runs) -> bool:
    """Down to the bytes in the files. False if none of the runs is stored.

    Only what is checkpointed is erased, so that a replay judges as before.
    """
    last = log.marks().checkpoint
    found = False
    for rows in log.scan("log", f"kind = {Kind.EVENT} AND position <= {last}"):
        events = ((row, unpack_event(body)) for row, body in rows)
        changes = [(pack(without_text(e)), row) for row, e in events if (e.fleet, e.run) in runs]
        found |= _rewrite(log, "log", changes)
    for rows in log.scan("verdicts"):
        verdicts = ((row, unpack_verdict(body)) for row, body in rows)
        changes = [(pack(erased(v)), row) for row, v in verdicts if may_quote(v, runs)]
        found |= _rewrite(log, "verdicts", changes)
    # Earlier versions of changed pages stay in the write-ahead log until this.
    log.pragma("wal_checkpoint(TRUNCATE)")
    return found


def _rewrite(log: EventLog, table: str, changes: list[tuple[bytes, int]]) -> bool:
    log.execute_many(f"UPDATE {table} SET body = ? WHERE rowid = ?", changes)
    return bool(changes)
