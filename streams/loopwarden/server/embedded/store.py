"""Reads and writes the log, the checkpoint and the verdicts. Safe across threads."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from loopwarden.detect import Write
from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import ends
from loopwarden.model.event import Event
from loopwarden.model.standing import can_stand, ends_at
from loopwarden.model.verdict import Verdict
from loopwarden.policy.schema import Policy
from loopwarden.runtime.sqlite import SqliteFile, lock_folder
from loopwarden.server.embedded.records import (
    Kind,
    LogRecord,
    from_row,
    pack,
    to_row,
    unpack_event,
    unpack_verdict,
)

MAX_READ_BYTES = 32 << 20
_BATCH_ROWS = 2000
_NO_PANE = (-1, -1)
LOG_FILE = "log.sqlite3"
FORMAT_VERSION = 1
MAX_IDLE_WAL_BYTES = 16 << 20
_APPLICATION_ID = int.from_bytes(b"LPWN")

_SCHEMA = """
CREATE TABLE log (position INTEGER PRIMARY KEY, arrival INTEGER NOT NULL,
                  kind INTEGER NOT NULL, body BLOB NOT NULL);
CREATE TABLE state (name TEXT NOT NULL, key TEXT NOT NULL, pane_start INTEGER NOT NULL,
                    pane_end INTEGER NOT NULL, value BLOB NOT NULL,
                    PRIMARY KEY (name, key, pane_start, pane_end));
CREATE TABLE verdicts (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
                       position INTEGER NOT NULL, ends INTEGER, body BLOB NOT NULL);
CREATE INDEX verdicts_by_end ON verdicts (ends);
CREATE TABLE approvals (id TEXT PRIMARY KEY, ends INTEGER NOT NULL, body BLOB NOT NULL);
CREATE TABLE marks (checkpoint INTEGER NOT NULL, policy TEXT NOT NULL, brakes BLOB NOT NULL,
                    archived_position INTEGER NOT NULL, archived_verdict INTEGER NOT NULL);
INSERT INTO marks VALUES (-1, '', x'90', -1, 0);
"""
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS a plain fsync stops short of the disk.
    f"journal_size_limit = {MAX_IDLE_WAL_BYTES}",
)


class Marks(NamedTuple):
    checkpoint: int
    """The last offset that the stored state reflects."""
    policy: str
    """The policy in force at that offset."""
    manual_shadows: bytes
    archived_offset: int
    archived_verdict: int


class EventLog(SqliteFile):
    """It locks the data folder against other processes. Any method may raise `StorageFailed`."""

    def __init__(self, folder: Path) -> None:
        with lock_folder(folder, "log.lock") as lock:
            path = folder / LOG_FILE
            super().__init__(path, _SCHEMA, FORMAT_VERSION, _PRAGMAS, 0.5, _APPLICATION_ID)
            self._folder_lock = lock.pop_all()

    def close(self) -> None:
        super().close()
        self._folder_lock.close()

    def marks(self) -> Marks:
        return Marks(*self.execute("SELECT * FROM marks")[0])

    def append(self, records: Sequence[LogRecord]) -> None:
        rows = [to_row(record) for record in records]
        self.execute_many("INSERT INTO log VALUES (?, ?, ?, ?)", rows)

    def records_after(self, offset: int, limit: int) -> list[LogRecord]:
        query = "SELECT * FROM log WHERE position > ? ORDER BY position LIMIT ?"
        return [from_row(*row) for row in self._read_some(query, offset, limit)]

    def latest_events(self) -> Iterator[Event]:
        """Newest first."""
        for rows in self.scan("log", f"kind = {Kind.EVENT}", backwards=True):
            yield from (unpack_event(body) for _, body in rows)

    def scan(
        self, table: str, condition: str = "true", backwards: bool = False
    ) -> Iterator[list[tuple[int, bytes]]]:
        """Batches of row ids and bodies. New events are stored in between."""
        beyond, order, last = ("<", "DESC", sys.maxsize) if backwards else (">", "ASC", -1)
        query = f"SELECT rowid, body FROM {table} WHERE {condition} AND rowid {beyond} ?"
        while rows := self._read_some(f"{query} ORDER BY rowid {order} LIMIT {_BATCH_ROWS}", last):
            yield rows
            last = rows[-1][0]

    def _read_some(self, query: str, *arguments: int) -> list[Any]:
        """The first rows, up to `MAX_READ_BYTES` in their last column."""
        rows, size = [], 0
        with self.transaction() as sql, closing(sql.execute(query, arguments)) as cursor:
            while size < MAX_READ_BYTES and (row := cursor.fetchone()):
                rows.append(row)
                size += len(row[-1])
        return rows

    def add_verdicts(self, verdicts: Iterable[tuple[int, Verdict]]) -> None:
        """Each comes with the offset that caused it. Repeats are dropped."""
        with self.transaction() as sql:
            for offset, verdict in verdicts:
                # From its end on, only the archive needs it.
                end = ends_at(verdict) if can_stand(verdict) else 0
                row = (verdict.id, offset, end, pack(verdict))
                sql.execute("INSERT OR IGNORE INTO verdicts VALUES (NULL, ?, ?, ?, ?)", row)
                if verdict.action == "lift":
                    sql.execute("UPDATE verdicts SET ends = 0 WHERE id = ?", (verdict.ref,))

    def verdicts_after(self, number: int, limit: int = -1) -> list[tuple[int, Verdict]]:
        query = "SELECT number, body FROM verdicts WHERE number > ? ORDER BY number LIMIT ?"
        rows = self.execute(query, number, limit)
        return [(number, unpack_verdict(body)) for number, body in rows]

    def standing_since(self, offset: int, now: int) -> list[Verdict]:
        """The verdicts that records after `offset` caused, and that have not ended."""
        query = "SELECT body FROM verdicts WHERE position > ? AND (ends IS NULL OR ends > ?)"
        rows = self.execute(f"{query} ORDER BY number", offset, now)
        return [unpack_verdict(body) for (body,) in rows]

    def save_approvals(self, approvals: Iterable[Approval]) -> None:
        rows = [(approval.id, ends(approval), pack(approval)) for approval in approvals]
        self.execute_many("REPLACE INTO approvals VALUES (?, ?, ?)", rows)

    def approvals(self) -> list[Approval]:
        rows = self.execute("SELECT body FROM approvals ORDER BY rowid")
        return [msgspec.msgpack.decode(body, type=Approval) for (body,) in rows]

    def save_checkpoint(self, offset: int, policy: Policy, writes: Iterable[Write]) -> None:
        with self.transaction() as sql:
            for write in writes:
                place = (write.table, write.key, *(write.window or _NO_PANE))
                if write.value is None:
                    where = "(name, key, pane_start, pane_end) = (?, ?, ?, ?)"
                    sql.execute(f"DELETE FROM state WHERE {where}", place)
                else:
                    sql.execute("REPLACE INTO state VALUES (?, ?, ?, ?, ?)", (*place, write.value))
            marks = offset, policy.text, pack(policy.manual_shadows)
            sql.execute("UPDATE marks SET checkpoint = ?, policy = ?, brakes = ?", marks)

    def checkpointed(self) -> Iterator[Write]:
        for table, key, start, end, value in self.execute("SELECT * FROM state"):
            yield Write(table, key, None if (start, end) == _NO_PANE else (start, end), value)

    def mark_archived(self, offset: int, verdict: int) -> None:
        query = "UPDATE marks SET archived_position = ?, archived_verdict = ?"
        self.execute(query, offset, verdict)
