"""OTLP as JSON: one request, a collector's file with one a line, or Tempo's export."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

from loopwarden.ingest.formats.spans import SpanReader
from loopwarden.ingest.sources import InputFile, open_bytes
from loopwarden.ingest.spans.logs import sort_logs
from loopwarden.ingest.spans.wire import LOG_KEYS, RESOURCE_KEYS, json_logs, json_spans
from loopwarden.wire.loose import Fields

_LOOKED_AT_BYTES = 256


def holds_logs(source: InputFile) -> bool:
    """Whether a file begins with log records. A pipe can't be looked into."""
    start = b""
    if source.size and not source.parts:
        with suppress(OSError, EOFError, zlib.error), open_bytes(source, lambda _: None) as stream:
            start = stream.read(_LOOKED_AT_BYTES).replace(b"\0", b"")  # UTF-16 too
    return any(key.encode() in start for key in LOG_KEYS)


class OtlpReader(SpanReader):
    name = "OTLP JSON"

    @staticmethod
    def recognises(record: Fields) -> bool:
        return any(isinstance(record.get(key), list) for key in (*RESOURCE_KEYS, *LOG_KEYS))

    def passes_over(self, record: Fields) -> bool:
        return not record or "resourceMetrics" in record

    def read(self, record: Fields, array: int) -> Iterator[Fields]:
        yield from self.take_logs(sort_logs(json_logs(record)))
        yield from self.take(json_spans(record))
