"""What every reader is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from loopwarden.ingest.conversation import Conversation
from loopwarden.ingest.items import Unreadable
from loopwarden.ingest.shapes import CALL, RESULT, Shape, moved_cache_count
from loopwarden.ingest.signs import has_counts, holds_calls, holds_usage, holds_work
from loopwarden.ingest.spans.traces import Traces
from loopwarden.model.bounded import Recent
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.times import parse_instant
from loopwarden.wire.loose import Fields, first, mapping, mappings, short_hash, word
from loopwarden.wire.turns import Turn, is_result, read_turn, unknown_role

MAX_REMEMBERED_RECORDS = 300_000
MAX_KINDS_UNREAD = 20
_MAX_STEM_LENGTH = 200
_MAX_DESCRIPTION_LENGTH = 160
_READ_KEYS = ("content", "parts", "tool_calls", "toolCalls", "function_call")
_CALL_KEYS = ("function", "functionCall", "function_call", "toolUse")
_MISPLACED_CONTENT = ("message", "text", "value", "body", "output", "result")


class NoEvents(BadRecord):
    """A well-formed record that leaves out what the rules judge."""


@dataclass(slots=True)
class Context:
    """What the readers know of the file at hand, and remember of those before it."""

    traces: Traces = field(default_factory=Traces)
    stem: str = ""
    live: bool = False
    """Someone waits for each event, so a reader should hold none back for the sake of order."""
    line: int = 0
    """Where the record at hand begins; 0 once the file has ended."""
    copied: bool = False
    """Some of this file was left out, since it had been read before."""
    totals: Recent[str, Fields] = field(default_factory=lambda: Recent(MAX_REMEMBERED_RECORDS))
    """Running totals of usage that go on from one file to the next, by run."""
    logged: bool = False
    """The file has a whole call's content for a span, which may be in another file."""
    _unread: dict[str, tuple[int, int]] = field(default_factory=dict)
    _seen: Recent[int, int] = field(default_factory=lambda: Recent(MAX_REMEMBERED_RECORDS))

    def unread(self, what: str, line: int | None = None) -> None:
        """Says that something which may hold calls, results or usage was not understood.

        `what` is a noun phrase, such as "a part of type 'x'". Equal ones are reported once, with
        their count, and the command exits with 2. Give `line` for a record that was held back.
        """
        what = what[:_MAX_DESCRIPTION_LENGTH]
        if what not in self._unread and len(self._unread) >= MAX_KINDS_UNREAD:
            what = "something of yet another kind"
        where, times = self._unread.get(what, (self.line if line is None else line, 0))
        self._unread[what] = where, times + 1

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """While a record that was held back is read."""
        before, self.line = self.line, line
        try:
            yield
        finally:
            self.line = before

    def take_unread(self) -> list[Unreadable]:
        found = []
        for what, (line, times) in self._unread.items():
            more = f" (and {times - 1:,} more like it)" if times > 1 else ""
            found.append(Unreadable(line, f"not understood: {what}{more}"))
        self._unread = {}
        return found

    def times_seen(self, *key: str) -> int:
        """How often this was asked before."""
        times = self._seen.get(hash(key), 0)
        self._seen[hash(key)] = times + 1
        return times

    def has_seen(self, *key: str) -> bool:
        return hash(key) in self._seen

    def is_copy(self, *key: str) -> bool:
        """Whether the record with this identity has been read, from this file or another."""
        found = self.times_seen(*key) > 0
        self.copied |= found
        return found

    def name_run(self, content: object) -> str:
        """A name for a run that has none. The hash keeps equally named files apart."""
        name = f"{self.stem[:_MAX_STEM_LENGTH]}-{short_hash(content)[:8]}"
        times = self.times_seen("run", name)
        return f"{name}-{times + 1}" if times else name


class FormatReader(ABC):
    """One instance reads one file.

    It raises `BadRecord` for a record that it can't use, and tells `context.unread` of a part.
    """

    name: str
    """What users call the format."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.conversation = partial(Conversation, on_unread=context.unread)

    @staticmethod
    @abstractmethod
    def recognises(record: Fields) -> bool: ...

    @abstractmethod
    def read(self, record: Fields, array: int) -> Iterable[Fields]:
        """`array` tells the records of one list from those of the next."""

    def claims(self, record: Fields) -> bool:
        """Whether a record that follows one of this format's is of it too, however it looks."""
        return False

    def passes_over(self, record: Fields) -> bool:
        """Whether a record that no reader recognises is this format's bookkeeping."""
        return "type" in record and not holds_work(record)

    def finish(self) -> Iterable[Fields]:
        return ()

    def turn(self, message: Fields, role: str | None = None, usage: Fields | None = None) -> Turn:
        """Reads a chat message, and reports what is left of it. `usage` is what was read of it."""
        turn = read_turn(message, role)
        if what := unknown_role(message, role):
            self.context.unread(what)
        self._check_turn(message, turn, usage)
        return turn

    def _check_turn(self, message: Fields, turn: Turn, usage: Fields | None) -> None:
        parts = mappings(first(message, "content", "parts"))
        for part in parts if turn.unread else ():
            if holds_work(part):
                for name in read_turn({"role": "user", "content": [part]}).unread:
                    self.context.unread(name)
        if turn.role == "system":
            return
        self._check_calls(message, parts, turn)
        if usage:
            self.check_cache(first(message, "usage", "usage_metadata", "usageMetadata"), usage)
        for part in parts if any(not result.text for result in turn.results) else ():
            if word(part, "type") == "tool_result" and "content" not in part:
                self._check_content(part, (*_MISPLACED_CONTENT, "run"))
        if "role" in message and message.keys().isdisjoint(_READ_KEYS):
            self._check_content(message, _MISPLACED_CONTENT)
            if turn.role == "tool":
                self.context.unread("a result without its content")
        elif (
            turn.role == "tool"
            and not any(r.id or r.tool for r in turn.results)
            and holds_calls(parts)
        ):
            self.context.unread(f"part {quoted(word(parts[0], 'type'))}")
        if turn.role == "assistant" or not turn.results:
            self.check_rest(message, _READ_KEYS, turn.calls, usage)

    def _check_calls(self, message: Fields, parts: list[Fields], turn: Turn) -> None:
        if any(call.args is None for call in turn.calls):
            for part in (*parts, *mappings(first(message, "tool_calls", "toolCalls"))):
                call = mapping(first(part, *_CALL_KEYS)) or part
                if word(call, "name", "toolName") and not is_result(part):
                    self.check(CALL, call)
        for part in filter(is_result, parts if turn.results else ()):
            self.check(RESULT, part.get("toolResult", part))

    def check(self, shape: Shape, fields: object) -> None:
        """Reports a field that seems to have been renamed or wrapped."""
        for what in shape.moved(mapping(fields)):
            self.context.unread(what)

    def check_cache(self, given: object, usage: Fields) -> None:
        for what in moved_cache_count(mapping(given), usage):
            self.context.unread(what)

    def _check_content(self, fields: Fields, names: Collection[str]) -> None:
        for name in filter(fields.get, names):
            self.context.unread(f"content under {quoted(name)}")

    def check_rest(
        self, record: Fields, known: Collection[str], calls: object, usage: Fields | None
    ) -> None:
        """Other fields often repeat the calls and the usage, so they matter if none were read."""
        lacks_usage = usage is not None and not has_counts(usage)
        for key, value in record.items():
            if isinstance(value, dict | list) and key not in known:
                if not calls and holds_calls({key: value}):
                    self.context.unread(f"calls or results under {quoted(key)}")
                elif lacks_usage and holds_usage({key: value}):
                    self.context.unread(f"token counts under {quoted(key)}")

    def checked(self, usage: Fields) -> Fields:
        """A reply has both counts, so one alone means that the other was missed."""
        for has, lacks in (("input", "output"), ("output", "input")):
            count = usage.get(f"{has}_tokens")
            if isinstance(count, int) and count > 0 and usage.get(f"{lacks}_tokens") is None:
                self.context.unread(f"usage without its {lacks} tokens")
        return usage


def time_of(record: Fields) -> int | None:
    """A transcript is judged as well without times, so one that can't be read is left out."""
    try:
        return parse_instant(first(record, "timestamp", "created_at", "created", "ts"))
    except ValueError:
        return None
