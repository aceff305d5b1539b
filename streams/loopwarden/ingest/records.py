"""Finds the reader for each record of one file, by what the record holds."""

from collections.abc import Iterable, Iterator

from loopwarden.ingest.foreign import foreign_format
from loopwarden.ingest.formats.ai_sdk import AI_SDK
from loopwarden.ingest.formats.atif import AtifReader
from loopwarden.ingest.formats.chat import ChatReader, reply_in
from loopwarden.ingest.formats.claude_code import ClaudeCodeReader
from loopwarden.ingest.formats.codex import CodexReader
from loopwarden.ingest.formats.codex_exec import CodexExecReader, OlderCodexExecReader
from loopwarden.ingest.formats.exchanges import ExchangeReader
from loopwarden.ingest.formats.flat_spans import FlatSpanReader
from loopwarden.ingest.formats.gemini_cli import GeminiCliReader, GeminiStreamReader
from loopwarden.ingest.formats.jaeger import JaegerReader
from loopwarden.ingest.formats.langfuse import LangfuseReader
from loopwarden.ingest.formats.langsmith import LangSmithReader
from loopwarden.ingest.formats.opencode import OpenCodeReader
from loopwarden.ingest.formats.openhands import OpenHandsReader
from loopwarden.ingest.formats.otlp_json import OtlpReader
from loopwarden.ingest.formats.pydantic_ai import PydanticAiReader
from loopwarden.ingest.formats.reader import Context, FormatReader, NoEvents
from loopwarden.ingest.formats.swe_agent import SweAgentReader
from loopwarden.ingest.items import OWN_FORMAT, Item, Unreadable
from loopwarden.ingest.signs import has_counts, holds_transcript, holds_usage, holds_work
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.event import KINDS, Event
from loopwarden.model.parse import TOO_DEEP, snake_case
from loopwarden.wire.loose import Fields, mapping, mappings, word

_READERS: tuple[type[FormatReader], ...] = (
    *(OtlpReader, AtifReader, LangfuseReader),
    *(CodexReader, CodexExecReader, OlderCodexExecReader, GeminiCliReader, GeminiStreamReader),
    *(OpenCodeReader, OpenHandsReader, PydanticAiReader, SweAgentReader),
    *(JaegerReader, LangSmithReader, FlatSpanReader),
    *(ClaudeCodeReader, ExchangeReader, ChatReader),
)
FORMATS = (OWN_FORMAT, *sorted({AI_SDK, *(reader.name for reader in _READERS)}, key=str.lower))
MAX_WRAPPERS = 3
MAX_LEADING_RECORDS = 100
MAX_SEARCHED_RECORDS = 1000
"""For token counts, in a file of which none have been read so far."""
_UNKNOWN = "so this is no event; nor is it a trace or a chat in a known format"
_FIELDS = frozenset(Event.__struct_fields__)
_SIDES = frozenset({"inputs", "outputs"})
"""Each side of a traced step has a copy of the chat."""


class _Refusal(Exception):
    """The whole file is of a format that we don't read."""


def _reader_for(record: Fields) -> type[FormatReader] | None:
    return next((reader for reader in _READERS if reader.recognises(record)), None)


def _is_known(record: Fields) -> bool:
    return _is_event(record) or bool(foreign_format(record) or _reader_for(record))


class Records:
    """Gives an item for each event, which holds the event's fields."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._readers: dict[type[FormatReader], FormatReader] = {}
        self._last: FormatReader | None = None
        self._own_events = False
        self._inner_arrays = 0
        self._leading: list[Item] = []
        """Unknown records before the first known one, which may be that format's bookkeeping."""
        self._has_events = self._has_usage = False
        self._searched = 0
        self._usage_line: int | None = None

    def read(self, items: Iterable[Item | Unreadable]) -> Iterator[Item | Unreadable]:
        try:
            yield from self._read(items)
        except _Refusal as refusal:
            self._context.take_unread()  # The refusal stands for all of it.
            cause = f"is {refusal}, which loopwarden doesn't read"
            yield Unreadable(0, cause, foreign=True, has_work=True)

    def _read(self, items: Iterable[Item | Unreadable]) -> Iterator[Item | Unreadable]:
        context = self._context
        for item in items:
            context.line = item.line
            if self._leading and (self._readers or self._own_events):
                yield from self._unknown()
            if isinstance(item, Unreadable):
                yield item
            elif isinstance(record := item.value, dict) and _is_plain_event(record):
                self._own_events = True
                if self._leading:
                    yield from self._unknown()
                yield item
            else:
                self._look_for_usage(item)
                yield from _catching(item.line, self._record(item, MAX_WRAPPERS))
            if context.live:
                yield from context.take_unread()
        yield from self._unknown()
        context.line = 0
        for reader in self._readers.values():
            yield from _catching(0, self._items(0, reader, reader.finish()))
        chat = self._readers.get(ChatReader)
        if isinstance(chat, ChatReader) and chat.loose_line and len(self._readers) > 1:
            context.unread("chat messages among the records of another format", chat.loose_line)
        is_missed = self._has_events and not (self._has_usage or context.copied)
        if is_missed and self._usage_line is not None:
            context.unread("token counts", self._usage_line)
        yield from context.take_unread()

    def _look_for_usage(self, item: Item) -> None:
        """A new version of a format may move its usage, and the run would then seem free."""
        if self._has_usage or self._usage_line is not None:
            return
        self._searched += 1
        if self._searched <= MAX_SEARCHED_RECORDS and holds_usage(item.value):
            self._usage_line = item.line

    def _record(self, item: Item, wrappers: int) -> Iterator[Item | Unreadable]:
        record = item.value
        if isinstance(record, list) and wrappers:
            yield from self._each(item, record, wrappers)
        elif not isinstance(record, dict):
            cause = f"an event is a JSON object, not {quoted(record)}"
            yield Unreadable(item.line, cause, foreign=not self._own_events)
        elif _is_event(record) or (self._own_events and _is_custom_event(record, True)):
            yield self._event(item)
        elif self._last and self._last.claims(record):
            yield from self._items(item.line, self._last, self._last.read(record, item.array))
        elif name := foreign_format(record):
            if not (self._has_events or self._own_events):
                raise _Refusal(name)
            self._context.unread(f"a record of {name}")
        elif kind := _reader_for(record):
            reader = self._last = self._readers.get(kind) or kind(self._context)
            self._readers[kind] = reader
            yield from self._items(item.line, reader, reader.read(record, item.array))
        elif _is_custom_event(record, False) and not self._readers:
            yield self._event(item)
        elif wrappers and (inner := _unwrapped(record, wrappers)):
            for values in inner:
                yield from self._each(item, values, wrappers)
        elif self._own_events and not _has_kind(record):
            yield item
        else:
            self._leading.append(item)
            may_lead = "type" in record or _has_kind(record)
            if self._readers or not may_lead or len(self._leading) >= MAX_LEADING_RECORDS:
                yield from self._unknown()

    def _event(self, item: Item) -> Item:
        self._own_events = True
        if not _is_event(record := item.value) and record.get("tool") and record.get("args"):
            self._context.unread(f"a call of kind {quoted(record.get('kind'))}", item.line)
        return item

    def _unknown(self) -> Iterator[Item | Unreadable]:
        held, self._leading = self._leading, []
        for item in held:
            record = item.value
            if self._own_events and _is_custom_event(record, True):
                yield self._event(item)
            elif any(reader.passes_over(record) for reader in self._readers.values()):
                continue
            elif self._has_events or self._readers:
                name = word(record, "role", "type", "kind") or ", ".join(map(str, record))
                self._context.unread(f"record {quoted(name)}", item.line)
            else:
                kind = f"{quoted(record['kind'])} is unknown" if "kind" in record else "is missing"
                has_work = holds_transcript(record) or ("type" in record and holds_work(record))
                yield Unreadable(item.line, f"kind: {kind}, {_UNKNOWN}", True, has_work)

    def _each(
        self, outer: Item, values: list[object], wrappers: int
    ) -> Iterator[Item | Unreadable]:
        """A record alone in an envelope belongs with those in the envelopes beside it."""
        self._inner_arrays -= 1
        is_envelope = len(values) == 1 and isinstance(outer.value, dict)
        line, array = outer.line, outer.array if is_envelope else self._inner_arrays
        for value in values:
            yield from _catching(line, self._record(Item(line, value, array), wrappers - 1))

    def _items(self, line: int, reader: FormatReader, events: Iterable[Fields]) -> Iterator[Item]:
        for fields in events:
            self._has_events = True
            if line == self._usage_line and fields["kind"] == "llm_call" and fields.get("error"):
                self._usage_line = None  # a failed call isn't billed
            self._has_usage = self._has_usage or has_counts(fields)
            yield Item(line, fields, format=reader.name)


def _is_plain_event(record: Fields) -> bool:
    return word(record, "kind") in KINDS and "parts" not in record


def _catching(line: int, found: Iterator[Item | Unreadable]) -> Iterator[Item | Unreadable]:
    try:
        yield from found
    except BadRecord as error:
        yield Unreadable(line, str(error), foreign=isinstance(error, NoEvents))
    except RecursionError:
        yield Unreadable(line, TOO_DEEP)


def _has_kind(record: Fields) -> bool:
    if "attributes" in record and record.keys() & {"spanId", "span_id", "context"}:
        return False  # a span has a kind too
    return any(snake_case(str(key)) == "kind" for key in record)


def _is_event(record: Fields) -> bool:
    """Of a kind that we know. A message of the A2A protocol has such a kind, and parts."""
    is_known = snake_case(word(record, "kind", "Kind", "KIND")) in KINDS
    return is_known and not ("parts" in record and "role" in record)


def _is_custom_event(record: Fields, among_events: bool) -> bool:
    """Of a kind that its sender made up."""
    if not _has_kind(record):
        return False
    names = {snake_case(str(key)) for key in record}
    if names <= _FIELDS:
        return True
    return (among_events or bool(names & {"run", "fleet"})) and not holds_transcript(record)


def _unwrapped(record: Fields, depth: int) -> list[list[object]]:
    """The lists of records in a wrapper such as {"data": [...]}, if all its work is known.

    A wrapper may have a run under each of its keys, such as tasks' ids.
    """
    if "role" in record:
        return []
    lists: list[list[object]] = []
    objects: list[object] = []
    others: list[object] = []
    for name, value in record.items():
        if isinstance(value, list):
            if snake_case(str(name)) == "events" and any(map(_has_kind, mappings(value)[:1])):
                return [value]
            is_lone = len(value) == 1 and name != "data" and _is_message(mapping(value[0]))
            (lists if not is_lone and _opens(value, depth) else others).append(value)
        elif isinstance(value, dict):
            # One message in an envelope is a fragment of a format that we don't know.
            is_run = not _is_message(value) and _opens([value], depth)
            (objects if is_run else others).append(value)
    if not (lists or objects) or record.keys() >= _SIDES or holds_transcript(others):
        return []
    # An object beside a list of records is a summary, or a copy of one of them.
    return lists or [objects]


def _is_message(record: Fields) -> bool:
    return not _is_event(record) and (reply_in(record) is not None or "parts" in record)


def _opens(values: list[object], depth: int) -> bool:
    """The first few decide, since a file may begin with bookkeeping."""
    if values and isinstance(values[0], list):
        return depth > 1 and _opens(values[0], depth - 1)
    return any(
        _is_known(inner) or (depth > 1 and _unwrapped(inner, depth - 1))
        for inner in mappings(values[:3])
    )
