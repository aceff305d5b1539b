"""Sorts log records, and keeps those with a span's content until that span is at hand."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from loopwarden.ingest.spans.content import DETAILS, ends_content, is_content
from loopwarden.ingest.spans.held import SizedCache
from loopwarden.ingest.spans.span import OtelLog, Span, SpanEvent, SpanKey
from loopwarden.ingest.spans.unread import agent_activity
from loopwarden.ingest.spans.wire import checked
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.wire.loose import short_hash

MAX_HELD_LOG_TEXT = 64 * 2**20
_RECORD_SIZE = 256


@dataclass(slots=True)
class SortedLogs:
    content: list[OtelLog] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    others: int = 0


def sort_logs(records: Iterable[OtelLog]) -> SortedLogs:
    found = SortedLogs()
    for record in records:
        if record.span and is_content(record.name, record.fields):
            found.content.append(record)
        elif record.name == DETAILS:
            try:
                found.spans.append(checked(_as_span(record)))
            except BadRecord:
                found.unread.append("a log record with a time that is out of range")
        elif is_content(record.name, record.fields):
            found.unread.append("a model's message in a log record that names no span")
        elif record.name and (key := agent_activity(record.fields)):
            found.unread.append(f"the log event {quoted(record.name)} with {quoted(key)}")
        else:
            found.others += 1
    return found


def _as_span(record: OtelLog) -> Span:
    """With tracing off, this event is all there is of a model call."""
    digest = short_hash(record.time, record.fields, record.resource)
    return Span(
        trace=digest * 2,
        id=digest,
        name=record.name,
        start=record.time,
        end=record.time,
        attributes={"gen_ai.operation.name": "chat", **record.fields},
        resource=record.resource,
    )


@dataclass(slots=True)
class _SpanLogs:
    key: SpanKey
    since: float
    records: dict[tuple[str, int], OtelLog] = field(default_factory=dict)
    complete: bool = False

    def shrink(self) -> int:
        """Only the history from the last reply on is news; of the rest, only its length counts."""
        records = sorted(self.records.values(), key=lambda record: record.time)
        replies = [n for n, r in enumerate(records) if r.name == "gen_ai.assistant.message"]
        for record in records[: max(replies, default=0)]:
            if record.name.endswith(".message"):
                record.fields = {}
        return sum(len(repr(record.fields)) + _RECORD_SIZE for record in records)


class Logs(SizedCache[SpanKey, _SpanLogs]):
    def __init__(self) -> None:
        super().__init__(MAX_HELD_LOG_TEXT)

    def add(self, records: Iterable[OtelLog], now: float = 0) -> list[SpanKey]:
        """The records of one request. Returns their spans, for the next `Traces.read`."""
        touched: dict[SpanKey, _SpanLogs] = {}
        copies: Counter[str] = Counter()
        for record in records:
            key = record.key
            logs = touched[key] = touched.get(key) or self.get(key) or _SpanLogs(key, now)
            # A resend adds nothing, but a looping agent's history has equal messages.
            digest = short_hash(key, record.time, record.name, record.fields)
            copies[digest] += 1
            logs.records.setdefault((digest, copies[digest]), record)
            logs.complete = logs.complete or ends_content(record.name, record.fields)
            logs.since = now
        for key, logs in touched.items():
            self.put(key, logs, logs.shrink())
        return list(touched)

    def of(self, key: SpanKey, even_partial: bool) -> list[SpanEvent]:
        """Half a history would make an old call look new, so it waits for the reply's record."""
        logs = self.get(key)
        if not logs or not (logs.complete or even_partial):
            return []
        return [(r.name, r.fields) for r in sorted(logs.records.values(), key=lambda r: r.time)]

    def give_up(self, before: float) -> list[SpanKey]:
        """Drops what is too old or too much. Returns the spans whose whole content that was."""
        dropped = self.trim()
        while (oldest := next(iter(self), None)) and oldest.since < before:
            self.pop(oldest.key)
            dropped.append(oldest)
        return [logs.key for logs in dropped if logs.complete]
