"""Reads files of any known format as one stream of events."""

import filecmp
import math
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
import xxhash

from loopwarden.ingest.containers import read_items
from loopwarden.ingest.formats.otlp_json import holds_logs
from loopwarden.ingest.formats.reader import Context
from loopwarden.ingest.items import Unreadable
from loopwarden.ingest.records import FORMATS, Records
from loopwarden.ingest.sources import STANDARD_INPUT, InputFile, find_sources
from loopwarden.model.errors import BadRecord
from loopwarden.model.event import Event
from loopwarden.model.parse import BILLING_FIELDS, parse_event
from loopwarden.model.sequence import Sequencer
from loopwarden.model.verdict import derive_id

MAX_NOTICES = 100
MAX_HELD_PROBLEMS = 1000

Say = Callable[[str], None]
Progress = Callable[[int, int | None], None]
MAX_COUNTED_RUNS = 500_000
_WHAT_WE_READ = f"Known formats: {', '.join(FORMATS)}"

_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def read_events(
    paths: Sequence[str],
    on_problem: Say,
    on_notice: Say,
    *,
    live: bool = False,
    on_progress: Progress | None = None,
    on_format: Say | None = None,
    on_skip: Say | None = None,
) -> Iterator[Event]:
    """The events of files, folders and standard input ("-"), as they are read. Each has an id.

    What can't be read goes to `on_problem`, and the rest is still read. With `live`, standard
    input is happening now: equal events get other ids the next time. `on_progress` hears of the
    bytes read and the bytes in all, and `on_format` of each format that a file's events come from.
    `on_skip` takes the notices of files without events, which may be many.
    """
    found = [(path, list(find_sources(path, on_problem))) for path in paths]
    every = [source for _, sources in found for source in sources]
    sizes = [source.size for source in every]
    size = None if None in sizes else sum(filter(None, sizes))
    on_skip = on_skip or on_notice
    reading = _FileSet(on_problem, on_notice, on_skip, live, on_progress, on_format, size)
    # Log records hold content for spans, which must be at hand when the spans are read.
    for source in filter(holds_logs, every) if len(every) > 1 else ():
        yield from reading.events(source)
    for path, sources in found:
        before = reading.files_with_events
        for source in sources:
            yield from reading.events(source)
        if reading.files_with_events == before and not (sources and sources[0].named):
            on_problem(f"{path}: holds no file with events")
    if lost := reading.context.traces.give_up_logs(before=math.inf):
        on_problem(f"not understood: the log records of {lost:,} calls, whose spans are in no file")


@dataclass
class _FileSet:
    on_problem: Say
    on_notice: Say
    on_skip: Say
    live: bool
    on_progress: Progress | None
    on_format: Say | None
    size: int | None

    def __post_init__(self) -> None:
        self.files_with_events = 0
        self._bytes_read = 0
        self._ids = IdMaker()
        self._sequencer = Sequencer()
        self.context = Context()
        self._noticed: set[str] = set()
        self._had_events: dict[str, bool] = {}
        self._by_size: dict[int | None, list[str]] = {}

    def events(self, source: InputFile) -> Iterator[Event]:
        # A file given twice, as itself and in its folder, would otherwise look like a loop.
        identity = os.path.realpath(source.path)
        if identity not in self._had_events:
            report = _Report(source, self)
            yield from self._read(source, report)
            is_copy = not report.has_events and (self.context.copied or self._is_copy(source))
            if not self.context.logged:
                report.close(is_copy)
            self._had_events[identity] = report.has_events or is_copy or self.context.logged
            if report.has_events and source.size and not source.parts:
                self._by_size.setdefault(source.size, []).append(source.path)
        self.files_with_events += self._had_events[identity]

    def _is_copy(self, source: InputFile) -> bool:
        with suppress(OSError):
            equally_long = self._by_size.get(source.size, ())
            return any(filecmp.cmp(source.path, other, shallow=False) for other in equally_long)
        return False

    def _read(self, source: InputFile, report: "_Report") -> Iterator[Event]:
        piped = source.path == STANDARD_INPUT
        self.context.stem, self.context.live = source.stem, self.live and piped
        self.context.copied = self.context.logged = False
        salt = f"-{secrets.token_hex(6)}" if self.context.live else ""
        notices: list[str] = []
        formats: set[str] = set()
        for item in Records(self.context).read(read_items(source, self._count)):
            if isinstance(item, Unreadable):
                report.problem(item)
                continue
            try:
                event = parse_event(item.value, notices.append)
            except BadRecord as error:
                report.problem(Unreadable(item.line, str(error)))
                continue
            finally:
                while notices:
                    self._notice(report.place(item.line), notices.pop())
            self._ids.give(event, salt)
            event.recorded = event.recorded or not piped
            if self.live:
                event = self._sequencer.stamp(event, partial(_stream_name, salt, source.size))
            if not report.has_events:
                report.found_events()
            if self.on_format and item.format not in formats:
                formats.add(item.format)
                self.on_format(item.format)
            yield event

    def _notice(self, place: str, text: str) -> None:
        if text not in self._noticed and len(self._noticed) < MAX_NOTICES:
            self._noticed.add(text)
            self.on_notice(f"{place}: {text}")

    def _count(self, size: int) -> None:
        self._bytes_read += size
        if self.on_progress:
            self.on_progress(self._bytes_read, self.size)


def _stream_name(salt: str, file_size: int | None, first: Event) -> str:
    """The same when a file is sent again, also after it has grown if its events have times."""
    return derive_id(salt, first.id, first.ts or file_size)[:12]


class IdMaker:
    """An id is the event's place in its run and a hash of its content.

    So a replay gives the same ids however the runs are interleaved, two equal events both count,
    and other events under a run's name, read at another time, aren't taken for repeats.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def give(self, event: Event, salt: str = "") -> None:
        run = xxhash.xxh3_64_intdigest(event.key.encode())
        ordinal = self._counts[run] = self._counts.pop(run, 0) + 1
        if event.id is None:
            # A file that is read again keeps its ids, however much more is learnt of its prices.
            fields = msgspec.structs.asdict(event).items()
            content = _encode(
                [pair for pair in fields if pair[1] and pair[0] not in BILLING_FIELDS]
            )
            event.id = f"{ordinal}-{xxhash.xxh32_hexdigest(content)}{salt}"
        if len(self._counts) > MAX_COUNTED_RUNS:
            self._counts = dict(list(self._counts.items())[MAX_COUNTED_RUNS // 4 :])


class _Report:
    """One file's problems. A file of no known format is one problem, not one a line."""

    def __init__(self, source: InputFile, files: _FileSet) -> None:
        self.has_events = False
        self._source = source
        self._files = files
        self._held: list[Unreadable] = []
        self._reported = False

    def place(self, line: int) -> str:
        return f"{self._source.label}:{line}" if line else self._source.label

    def problem(self, item: Unreadable) -> None:
        if not item.foreign or self.has_events:
            self._reported = True
            self._files.on_problem(f"{self.place(item.line)}: {item.cause}")
        elif len(self._held) < MAX_HELD_PROBLEMS:
            self._held.append(item)

    def found_events(self) -> None:
        self.has_events = True
        for item in self._held:
            self.problem(item)

    def close(self, is_copy: bool) -> None:
        if self.has_events or self._reported:
            return
        work = next((item for item in self._held if item.has_work), None)
        item = work or next(iter(self._held), None)
        if is_copy and not work:
            self._files.on_notice(
                f"{self._source.label}: skipped, since it repeats an earlier file"
            )
        # Folders of runs also hold settings, indexes and results.
        elif work or self._source.named or not self._source.size:
            if item:
                self._files.on_problem(f"{self.place(item.line)}: {item.cause}. {_WHAT_WE_READ}")
            else:
                self._files.on_problem(f"{self._source.label}: holds no events")
        else:
            self._files.on_skip(f"{self._source.label}: skipped, since it holds no events")
