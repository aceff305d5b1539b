"""Finds the files to read, and opens them however they were compressed."""

import glob
import gzip
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STANDARD_INPUT = "-"
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".avro", ".traj", ".eval")
_OPENHANDS_EVENT = re.compile(r"event[-_](\d+)[-_][\w-]+\.json")
_OPENHANDS_STATE = "base_state.json"
UnpackingError = zstd.ZstdError
_PACKED = re.compile(r"\.(?:gz|zst)$", re.IGNORECASE)
_BUFFER_SIZE = 1 << 16


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str
    size: int | None
    named: bool = True
    """False for a file that was only found in a folder."""
    parts: tuple[str, ...] = ()
    """If `path` is a folder with a file for each record of one run, those files."""

    @property
    def label(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else self.path

    @property
    def stem(self) -> str:
        name = _PACKED.sub("", os.path.basename(self.path))
        return "stdin" if self.path == STANDARD_INPUT else os.path.splitext(name)[0]


def find_sources(path: str, on_problem: Callable[[str], None]) -> Iterator[InputFile]:
    if path == STANDARD_INPUT:
        yield InputFile(path, None)
    elif os.path.isdir(path):
        yield from _walk(path, on_problem)
    else:
        yield InputFile(path, _size(path))


def _walk(top: str, on_problem: Callable[[str], None]) -> Iterator[InputFile]:
    def report(error: OSError) -> None:
        on_problem(f"{error.filename}: {error.strerror}")

    for folder, folders, names in os.walk(top, onerror=report):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if os.path.isfile(f"{folder}.jsonl") and "tool-results" in folders:
            folders.remove("tool-results")  # Claude Code's large outputs, which may be any JSON
        if parts := _one_run(folder, names):
            yield InputFile(folder, sum(_size(part) or 0 for part in parts), False, parts)
            names = list(set(names) - set(map(os.path.basename, parts)))
        elif _OPENHANDS_STATE in names and _has_events(folder):
            names.remove(_OPENHANDS_STATE)
        for name in sorted(names):
            if not name.startswith(".") and _PACKED.sub("", name).lower().endswith(SUFFIXES):
                path = os.path.join(folder, name)
                yield InputFile(path, _size(path), named=False)


def _one_run(folder: str, names: list[str]) -> tuple[str, ...]:
    """The OpenHands SDK keeps a file for each event, and their usage in the folder above."""
    found = sorted((int(m[1]), m[0]) for m in map(_OPENHANDS_EVENT.fullmatch, names) if m)
    events = tuple(os.path.join(folder, name) for _, name in found)
    above, name = os.path.split(os.path.abspath(folder))
    state = os.path.join(above, _OPENHANDS_STATE)
    return (state, *events) if events and name == "events" and os.path.isfile(state) else events


def _has_events(folder: str) -> bool:
    names = glob.iglob("*", root_dir=os.path.join(folder, "events"))
    return any(map(_OPENHANDS_EVENT.fullmatch, names))


def _size(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else None


class _Counted(io.RawIOBase):
    """Hands on bytes as they come, and says how many."""

    def __init__(self, stream: Any, on_read: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read1(len(buffer))
        buffer[: len(chunk)] = chunk
        self._on_read(len(chunk))
        return len(chunk)


@contextmanager
def open_bytes(source: InputFile, on_read: Callable[[int], None]) -> Iterator[Any]:
    """A buffered stream of the content, unpacked if it is gzip or zstd."""
    with ExitStack() as stack:
        piped = source.path == STANDARD_INPUT
        raw = sys.stdin.buffer if piped else stack.enter_context(open(source.path, "rb"))
        stream = io.BufferedReader(_Counted(raw, on_read), _BUFFER_SIZE)
        if (start := stream.peek(4)).startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
            opened = gzip.GzipFile(fileobj=stream) if start[0] == 0x1F else zstd.ZstdFile(stream)
            unpacked = stack.enter_context(opened)
            stream = io.BufferedReader(_Counted(unpacked, lambda _: None), _BUFFER_SIZE)
        yield stream
