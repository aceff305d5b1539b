"""The alerts that each receiver has yet to take, on disk. Safe across threads."""

from collections.abc import Callable, Sequence
from pathlib import Path

from loopwarden.model.times import DAY
from loopwarden.runtime.sqlite import SqliteFile
from loopwarden.server.alerts.message import Alert

OUTBOX_FILE = "alerts.sqlite3"
FORMAT_VERSION = 1
MAX_QUEUED = 10_000
"""For each receiver. Past it the oldest go."""
MAX_REMEMBERED = 500_000
GIVE_UP_AFTER = 3 * DAY

_SCHEMA = """
CREATE TABLE queue (number INTEGER PRIMARY KEY, receiver TEXT NOT NULL, id TEXT NOT NULL,
                    topic TEXT NOT NULL, body BLOB NOT NULL, queued INTEGER NOT NULL,
                    due INTEGER NOT NULL, UNIQUE (receiver, id));
CREATE INDEX queue_in_order ON queue (receiver, number);
CREATE INDEX queue_by_topic ON queue (receiver, topic, due);
CREATE TABLE told (id TEXT NOT NULL UNIQUE, topic TEXT NOT NULL, ends INTEGER NOT NULL);
CREATE INDEX told_by_topic ON told (topic);
CREATE TABLE marks (created INTEGER NOT NULL);
INSERT INTO marks VALUES ({now});
"""
_DUE = """
SELECT id, topic, body FROM queue AS this WHERE receiver = :receiver AND NOT EXISTS
    (SELECT 1 FROM queue WHERE receiver = :receiver AND topic = this.topic AND due > :now)
ORDER BY number LIMIT :limit
"""
_DROP_OLDEST = """
DELETE FROM queue WHERE number IN
    (SELECT number FROM queue WHERE receiver = ? ORDER BY number LIMIT ?)
"""


class AlertOutbox(SqliteFile):
    def __init__(self, folder: Path, now: int) -> None:
        schema = _SCHEMA.format(now=now)
        super().__init__(folder / OUTBOX_FILE, schema, FORMAT_VERSION, ["journal_mode = WAL"])
        self.created: int = self.execute("SELECT created FROM marks")[0][0]

    def knows(self, group: str) -> bool:
        return bool(self.execute("SELECT 1 FROM told WHERE topic = ? LIMIT 1", group))

    def add(self, alert: Alert, receivers: Sequence[str], now: int, remember_until: int) -> None:
        """An alert that was added before is left out."""
        with self.transaction() as sql:
            told = (alert.id, alert.group, remember_until)
            if sql.execute("INSERT OR IGNORE INTO told VALUES (?, ?, ?)", told).rowcount:
                rows = [(receiver, *alert, now) for receiver in receivers]
                sql.executemany("INSERT OR IGNORE INTO queue VALUES (NULL, ?,?,?,?,?, 0)", rows)
            else:
                extend = "UPDATE told SET ends = max(ends, ?) WHERE id = ?"
                sql.execute(extend, (remember_until, alert.id))

    def rewrite(self, group: str, change: Callable[[bytes], bytes]) -> None:
        """The bodies of a group's alerts that still wait."""
        with self.transaction() as sql:
            rows = sql.execute("SELECT number, body FROM queue WHERE topic = ?", (group,))
            changed = [(change(body), number) for number, body in rows.fetchall()]
            sql.executemany("UPDATE queue SET body = ? WHERE number = ?", changed)

    def due(self, receiver: str, now: int, limit: int) -> list[Alert]:
        """Oldest first. An alert that is postponed holds back the rest of its group."""
        with self.transaction() as sql:
            rows = sql.execute(_DUE, {"receiver": receiver, "now": now, "limit": limit})
            return [Alert(*row) for row in rows]

    def remove(self, receiver: str, alerts: Sequence[Alert]) -> None:
        rows = [(receiver, alert.id) for alert in alerts]
        self.execute_many("DELETE FROM queue WHERE receiver = ? AND id = ?", rows)

    def postpone(self, receiver: str, alerts: Sequence[Alert], until: int) -> None:
        rows = [(until, receiver, alert.id) for alert in alerts]
        self.execute_many("UPDATE queue SET due = ? WHERE receiver = ? AND id = ?", rows)

    def counts(self) -> dict[str, int]:
        return dict(self.execute("SELECT receiver, count(*) FROM queue GROUP BY receiver"))

    def prune(self, now: int) -> int:
        """Returns how many alerts were given up."""
        with self.transaction() as sql:
            newest = "(SELECT max(rowid) FROM told)"
            forget = f"DELETE FROM told WHERE ends < ? OR rowid <= {newest} - {MAX_REMEMBERED}"
            sql.execute(forget, (now,))
            old = "DELETE FROM queue WHERE queued < ?"
            lost = sql.execute(old, (now - GIVE_UP_AFTER,)).rowcount
            for receiver, count in self.counts().items():
                lost += sql.execute(_DROP_OLDEST, (receiver, max(0, count - MAX_QUEUED))).rowcount
            return lost
