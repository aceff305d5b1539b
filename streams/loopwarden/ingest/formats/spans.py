"""What the readers of traces have in common."""

import re
from collections.abc import Iterable, Iterator

from loopwarden.ingest.formats.reader import Context, FormatReader
from loopwarden.ingest.spans.content import ends_content
from loopwarden.ingest.spans.conventions import read_step
from loopwarden.ingest.spans.logs import SortedLogs
from loopwarden.ingest.spans.span import Span, SpanKey, SpanStep
from loopwarden.model.errors import BadRecord
from loopwarden.model.times import parse_instant
from loopwarden.wire.loose import Fields

MAX_HELD_SPANS = 20_000
MAX_HELD_TEXT = 64 * 2**20
_MILLISECOND = 10**6
_BELOW_MILLISECONDS = re.compile(r":\d\d[.,]\d{3}(\d{1,6})")


class SpanReader(FormatReader):
    """Holds a file's spans back, within limits, so that children meet their parents."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._held: list[SpanStep] = []
        self._held_text = 0
        self._logged: list[SpanKey] = []
        self._lines: dict[SpanKey, int] = {}
        self._first_line: int | None = None
        self._has_activity = False

    def take(self, spans: Iterable[Span | BadRecord]) -> Iterator[Fields]:
        """The spans of one record. Those beside a bad one are still read."""
        refused = []
        for span in spans:
            if isinstance(span, BadRecord):
                refused.append(span)
            else:
                yield from self._hold(read_step(span))
        if self.context.live:
            yield from self._release(final=False)
        if refused:
            others = f" (and {len(refused) - 1:,} more spans)" if len(refused) > 1 else ""
            raise BadRecord(f"{refused[0]}{others}")

    def take_logs(self, logs: SortedLogs) -> Iterator[Fields]:
        for what in logs.unread:
            self.context.unread(what)
        self.context.logged |= any(ends_content(log.name, log.fields) for log in logs.content)
        self._logged += self.context.traces.logs.add(logs.content)
        yield from self.take(logs.spans)
        if self.context.traces.logs.full:
            yield from self._release(final=False)
            for _ in range(self.context.traces.give_up_logs(before=0)):
                self.context.unread("a call's log records, which lie too far before its span")

    def finish(self) -> Iterator[Fields]:
        yield from self._release(final=True)
        if self._first_line is not None and not self._has_activity:
            what = "spans of which none is a model's or a tool's call in a convention that we know"
            self.context.unread(what, self._first_line)

    def _hold(self, step: SpanStep) -> Iterator[Fields]:
        if self._first_line is None:
            self._first_line = self.context.line
        self._has_activity = self._has_activity or step.role not in ("other", "agent")
        self._lines[step.key] = self.context.line
        self._held.append(step)
        self._held_text += step.size
        if len(self._held) >= MAX_HELD_SPANS or self._held_text >= MAX_HELD_TEXT:
            yield from self._release(final=False)

    def _release(self, final: bool) -> Iterator[Fields]:
        batch = self.context.traces.read(self._held, self._logged, final=final)
        for step in batch.unread:
            self.context.unread(step.unread[0], self._lines.get(step.key))
        self._held, self._logged, self._lines, self._held_text = [], [], {}, 0
        yield from (event.fields for event in batch.events)
        self.context.traces.settle(batch)


def nanoseconds(value: object) -> int:
    """A span's time in any spelling. Calls may be less than a millisecond apart."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    try:
        whole = parse_instant(value) * _MILLISECOND
    except ValueError as error:
        raise BadRecord(str(error), "a span's time") from None
    if isinstance(value, int | float):
        return int(value * unit_of(value)) if value else 0
    finer = _BELOW_MILLISECONDS.search(str(value))
    return whole + (int(finer[1].ljust(6, "0")) if finer else 0)


def unit_of(unix_time: float) -> int:
    """In nanoseconds."""
    return next((unit for unit in (10**9, 10**6, 10**3) if unix_time * unit < 10**20), 1)
