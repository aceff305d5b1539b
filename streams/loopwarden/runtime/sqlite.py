"""How every SQLite file is opened: private to its owner, with a checked format."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from loopwarden.model.errors import LoopwardenError

IN_MEMORY = Path(":memory:")


class StorageFailed(LoopwardenError):
    """The disk is full or broken. What was being written is not stored."""


class SqliteFile:
    """One connection, which threads take turns on. `schema` is run if the file is new."""

    def __init__(
        self,
        path: Path,
        schema: str,
        version: int,
        pragmas: Sequence[str],
        timeout: float = 5.0,
        application_id: int = 0,
    ) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._errors("open"), ExitStack() as on_failure:
            if path != IN_MEMORY:
                _make_private(path)
            self.connection = sqlite3.connect(
                path, timeout=timeout, isolation_level=None, check_same_thread=False
            )
            on_failure.callback(self.connection.close)
            found = self._checked_format(version, application_id)
            # Not every build of SQLite has secure_delete on.
            for pragma in (*pragmas, "secure_delete = ON"):
                self.pragma(pragma)
            if not found:
                self._create(schema, version, application_id)
            on_failure.pop_all()

    @contextmanager
    def transaction(self, begin: str = "BEGIN") -> Iterator[sqlite3.Connection]:
        """It commits when the block ends. One inside another is part of the outer one."""
        with self._lock, self._errors("store in"):
            if self.connection.in_transaction:
                yield self.connection
                return
            with self.connection:
                self.connection.execute(begin)
                yield self.connection

    def execute(self, statement: str, *values: object) -> list[Any]:
        with self.transaction() as sql:
            return sql.execute(statement, values).fetchall()

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction() as sql:
            sql.executemany(statement, rows)

    def pragma(self, text: str) -> None:
        with self._lock, self._errors("store in"):
            self.connection.execute(f"PRAGMA {text}")

    def close(self) -> None:
        with self._lock:
            self.connection.close()

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StorageFailed(f"can't {verb} {self.path}: {error}") from error

    def _checked_format(self, version: int, application_id: int) -> int:
        """0 for a new file."""
        found, application, tables = self.connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if tables and application != application_id:
            raise LoopwardenError(
                f"{self.path} is not loopwarden's; choose another folder with --data"
            )
        if found > version:
            raise LoopwardenError(
                f"{self.path} has the newer format {found}, and this loopwarden reads up to "
                f"{version}; upgrade loopwarden"
            )
        return int(found)

    def _create(self, schema: str, version: int, application_id: int) -> None:
        with self.transaction("BEGIN IMMEDIATE") as sql:
            if not self._checked_format(version, application_id):  # Another process may be first.
                for statement in schema.split(";"):
                    sql.execute(statement)
                sql.execute(f"PRAGMA application_id = {application_id}")
                sql.execute(f"PRAGMA user_version = {version}")


def lock_folder(folder: Path, name: str) -> ExitStack:
    """Until it is closed. SQLite's lock works on every system, and ends with the process."""
    try:
        with ExitStack() as held:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = sqlite3.connect(folder / name, timeout=0.5, check_same_thread=False)
            held.callback(lock.close)
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
            return held.pop_all()
    except FileExistsError:
        raise LoopwardenError(f"{folder} is a file; --data needs a folder") from None
    except OSError as error:
        raise StorageFailed(f"can't use the data folder {folder}: {error.strerror}") from None
    except sqlite3.Error as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise StorageFailed(f"can't open {folder / name}: {error}") from None
        raise LoopwardenError(
            f"another loopwarden is using {folder}; stop it, or choose another folder with --data"
        ) from None


def _make_private(path: Path) -> None:
    """The files hold what agents said, and their folder may have been made for all to read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(0o600)
    for suffix in ("", "-wal", "-shm", "-journal"):  # New journals take the database's mode.
        # Another user's file was shared with us on purpose.
        with suppress(FileNotFoundError, PermissionError):
            Path(f"{path}{suffix}").chmod(0o600)
