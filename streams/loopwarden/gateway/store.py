"""What outlives a restart: conversations, the replies that lead to them, and refused calls.

It holds hashes, names, and the redacted words of verdicts: no key, and no prompt.
"""

import hashlib
import secrets
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from loopwarden.gateway.faults import Faults
from loopwarden.model.clock import now_ms
from loopwarden.model.jsontext import dumps, loads
from loopwarden.model.times import DAY
from loopwarden.runtime.sqlite import IN_MEMORY, SqliteFile
from loopwarden.runtime.tokens import hashed
from loopwarden.wire.history import digest
from loopwarden.wire.loose import Fields

FILE = "gateway.sqlite"
KEEP = 30 * DAY
MAX_ROWS = 1_000_000
MAX_ROWS_IN_MEMORY = 100_000
_MAX_CANDIDATES = 64
_APPLICATION_ID = 0x4C574757
_SCHEMA = """
CREATE TABLE conversations (id TEXT UNIQUE, record BLOB, ts INTEGER);
CREATE TABLE links (
    mark TEXT, place TEXT, open INTEGER, origin TEXT, before TEXT, depth INTEGER,
    conversation TEXT, number INTEGER, ts INTEGER
);
CREATE INDEX links_by_mark ON links (mark, place, open);
CREATE TABLE refusals (id TEXT UNIQUE, sealed BLOB, ts INTEGER)
"""
_LINK = "SELECT rowid, conversation, number, open, origin, before, depth FROM links WHERE mark = ?"


class PlacedAdvice(msgspec.Struct, array_like=True):
    start: int
    """Where the reply that it follows begins in the history; -1 if it follows none."""
    mark: str
    text: str


class Record(msgspec.Struct, omit_defaults=True):
    """One conversation."""

    id: str
    run: str
    agent: str
    agent_type: str | None = None
    parent: str | None = None
    process: str = ""
    """The gateway that judged it last."""
    ended: bool = False
    """Its run has been ended, for being idle."""
    replies: int = 0
    mark: str = ""
    """Of the last reply."""
    awaits: bool = False
    """No request has answered the last reply."""
    answered: str = ""
    """A digest of the last round that was reported."""
    heard: set[str] = set()
    """Digests of that round's texts."""
    turn: str = ""
    """The client's id for the person's turn."""
    advice: list[PlacedAdvice] = []
    refused: dict[str, tuple[str, str]] = {}
    """By call id: the call's type and the refusal, for results that come without their call."""
    stop: tuple[str, int] | None = None
    """The reason of a kill, and when that ends."""
    is_spent: bool = False
    """The kill was a budget's."""


class Place(NamedTuple):
    """Where a reply stands in its history. It tells apart replies that are alike."""

    origin: str
    before: str
    depth: int

    @property
    def key(self) -> str:
        return digest(map(str, self))


class Link(NamedTuple):
    row: int
    conversation: str
    number: int
    is_open: bool
    place: Place


class Store:
    """If it fails, it finds and keeps nothing, and counts the fault."""

    def __init__(self, folder: Path | None, faults: Faults) -> None:
        path = folder / FILE if folder else IN_MEMORY
        pragmas = ("journal_mode = WAL", "synchronous = NORMAL")
        self._file = SqliteFile(path, _SCHEMA, 1, pragmas, application_id=_APPLICATION_ID)
        self._max_rows = MAX_ROWS if folder else MAX_ROWS_IN_MEMORY
        self._faults = faults

    def close(self) -> None:
        self._file.close()

    def _write(self, *statements: tuple[str, Sequence[object]]) -> None:
        with self._faults.passing("store"), self._file.transaction() as sql:
            for statement in statements:
                sql.execute(*statement)

    def _read(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._faults.passing("store"), self._file.transaction() as sql:
            return sql.execute(query, values).fetchall()
        return []

    def record(self, conversation: str) -> Record | None:
        rows = self._read("SELECT record FROM conversations WHERE id = ?", conversation)
        return msgspec.msgpack.decode(rows[0][0], type=Record) if rows else None

    def save(self, record: Record, links: list[tuple[str, Place]] | None = None) -> None:
        """`links` are the marks of the conversation's latest reply."""
        now = now_ms()
        row = (record.id, msgspec.msgpack.encode(record), now)
        rows = [(mark, at.key, *at, record.id, record.replies, now) for mark, at in links or ()]
        self._write(
            ("REPLACE INTO conversations VALUES (?, ?, ?)", row),
            *(("INSERT INTO links VALUES (?, ?, 1, ?, ?, ?, ?, ?, ?)", link) for link in rows),
        )

    def links(self, mark: str, place: Place) -> list[Link]:
        """The one at exactly this place, an unanswered one first; or else any with this mark."""
        exact = f"{_LINK} AND place = ? ORDER BY open DESC, rowid DESC LIMIT 1"
        rows = self._read(exact, mark, place.key)
        rows = rows or self._read(f"{_LINK} LIMIT ?", mark, _MAX_CANDIDATES)
        return [Link(row[0], row[1], row[2], bool(row[3]), Place(*row[4:])) for row in rows]

    def close_link(self, link: Link) -> None:
        self._write(("UPDATE links SET open = 0 WHERE rowid = ?", (link.row,)))

    def keep_refusal(self, original: Fields, text: str) -> str:
        """Returns the token that gets it back. Arguments may hold secrets, so they are sealed."""
        token = secrets.token_hex(16)
        row = (hashed(token), _masked(dumps([original, text]), token), now_ms())
        self._write(("INSERT INTO refusals VALUES (?, ?, ?)", row))
        return token

    def refusal(self, token: str) -> tuple[Fields, str] | None:
        for row in self._read("SELECT sealed FROM refusals WHERE id = ?", hashed(token)):
            original, text = loads(_masked(row[0], token))
            return original, text
        return None

    def prune(self) -> None:
        """Rows are in the order of their writing, so only the oldest need a look."""
        for table in ("conversations", "links", "refusals"):
            statement = (
                f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} ORDER BY rowid "
                f"LIMIT 5000) AND (ts < ? OR rowid <= (SELECT max(rowid) FROM {table}) - ?)"
            )
            self._write((statement, (now_ms() - KEEP, self._max_rows)))


def _masked(data: bytes, token: str) -> bytes:
    """Its own inverse. Each token is random, masks one text, and is kept only by the client."""
    pad = hashlib.shake_256(token.encode()).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(pad)).to_bytes(len(data))
