"""What one invocation leaves for the next. Sessions share the budgets and nothing else."""

import os
import sqlite3
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from loopwarden.model.errors import LoopwardenError
from loopwarden.runtime.sqlite import SqliteFile

FORMAT = 1
LOCK_TIMEOUT = 10.0
KEEP_SESSIONS = 14 * 24 * 3600 * 1000
_SHARED = ""
_NO_PANE = (-1, -1)
_SCHEMA = """
CREATE TABLE state (session TEXT, kind TEXT, key TEXT, start INT, stop INT, value BLOB,
                    PRIMARY KEY (session, kind, key, start, stop));
CREATE TABLE verdicts (id TEXT PRIMARY KEY, session TEXT, expires INT, value BLOB);
CREATE TABLE sessions (session TEXT PRIMARY KEY, seen INT, value BLOB);
CREATE TABLE replies (id TEXT PRIMARY KEY, seen INT);
"""
# A power cut may cost the counts, which is cheaper than a flush on every tool call.
_PRAGMAS = ("synchronous = OFF",)

StateRow = tuple[str, str, tuple[int, int] | None, bytes | None]


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "loopwarden"


class HookStore:
    def __init__(self, folder: Path, session: str) -> None:
        self.session = session.encode("utf-8", "replace").decode() or "unnamed"
        self._path = folder / "hook.sqlite"

    def __enter__(self) -> Self:
        try:
            self._file = SqliteFile(self._path, _SCHEMA, FORMAT, _PRAGMAS, LOCK_TIMEOUT)
        except LoopwardenError as error:
            self._replace_if_damaged(error.__cause__)
            raise
        self._db = self._file.connection
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._file.close()
        self._replace_if_damaged(error and (error.__cause__ or error))
        if isinstance(error, sqlite3.Error):
            raise LoopwardenError(f"{self._path}: {error}")

    def _replace_if_damaged(self, error: BaseException | None) -> None:
        if getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
            self._path.replace(self._path.with_suffix(".damaged"))
            raise LoopwardenError(f"{self._path} was damaged; the next call starts a new one")

    def transaction(self) -> AbstractContextManager[object]:
        """Hooks run in parallel; they take turns here."""
        return self._file.transaction("BEGIN IMMEDIATE")

    def state(self) -> list[StateRow]:
        rows = self._db.execute(
            "SELECT kind, key, start, stop, value FROM state WHERE session IN (?, ?)",
            (self.session, _SHARED),
        )
        return [(k, key, None if (a, b) == _NO_PANE else (a, b), v) for k, key, a, b, v in rows]

    def write(self, stored: StateRow, *, shared: bool) -> None:
        kind, key, pane, value = stored
        place = (_SHARED if shared else self.session, kind, key, *(pane or _NO_PANE))
        if value is None:
            self._db.execute(
                "DELETE FROM state WHERE (session, kind, key, start, stop) = (?, ?, ?, ?, ?)", place
            )
        else:
            self._db.execute("REPLACE INTO state VALUES (?, ?, ?, ?, ?, ?)", (*place, value))

    def verdicts(self) -> list[bytes]:
        query = "SELECT value FROM verdicts WHERE session IN (?, ?) ORDER BY rowid"
        return [value for (value,) in self._db.execute(query, (self.session, _SHARED))]

    def hold(self, verdict_id: str, session: str | None, expires: int | None, value: bytes) -> None:
        row = (verdict_id, session or _SHARED, expires, value)
        self._db.execute("REPLACE INTO verdicts VALUES (?, ?, ?, ?)", row)

    def lift(self, verdict_id: str) -> None:
        self._db.execute("DELETE FROM verdicts WHERE id = ?", (verdict_id,))

    def notes(self) -> bytes | None:
        query = "SELECT value FROM sessions WHERE session = ?"
        return next((value for (value,) in self._db.execute(query, (self.session,))), None)

    def keep_notes(self, value: bytes, now: int) -> None:
        self._db.execute("REPLACE INTO sessions VALUES (?, ?, ?)", (self.session, now, value))

    def is_new_reply(self, reply_id: str, now: int) -> bool:
        """A forked session's transcript begins with a copy of replies that were paid for once."""
        query = "INSERT OR IGNORE INTO replies VALUES (?, ?)"
        return bool(self._db.execute(query, (reply_id, now)).rowcount)

    def is_new_call(self, call_id: str, now: int) -> bool:
        """A call comes up in its own hook and its batch's, and again in each settings file."""
        return self.is_new_reply(self._call_key(call_id), now)

    def knows_call(self, call_id: str) -> bool:
        query = "SELECT 1 FROM replies WHERE id = ?"
        return bool(self._db.execute(query, (self._call_key(call_id),)).fetchone())

    def _call_key(self, call_id: str) -> str:
        return ascii((self.session, call_id))

    def prune(self, now: int) -> None:
        oldest = (now - KEEP_SESSIONS,)
        idle = "session IN (SELECT session FROM sessions WHERE seen < ?)"
        for table in ("state", "verdicts", "sessions"):
            self._db.execute(f"DELETE FROM {table} WHERE {idle}", oldest)
        self._db.execute("DELETE FROM replies WHERE seen < ?", oldest)
        self._db.execute("DELETE FROM verdicts WHERE expires <= ?", (now,))
