"""Spans as plain objects: the SDKs' console exporters, Phoenix, Zipkin, MLflow, a database's rows.

None of these is a standard. They differ in how the same few fields are spelled.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec

from loopwarden.ingest.formats.spans import SpanReader, nanoseconds, unit_of
from loopwarden.ingest.spans.content import CONTENT_KEYS
from loopwarden.ingest.spans.logs import sort_logs
from loopwarden.ingest.spans.span import OtelLog, Span
from loopwarden.ingest.spans.wire import (
    SPAN_ID_BYTES,
    TRACE_ID_BYTES,
    attempt,
    checked,
    hex_id,
    json_attributes,
    log_record,
    status_failed,
)
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.parse import snake_case
from loopwarden.wire.loose import Fields, first, mapping, mappings, parsed, word

_TRACE_KEYS = (
    *("trace_id", "traceId", "traceID", "TraceId", "TraceID", "context.trace_id", "context"),
    *("span_context", "spanContext", "_spanContext", "SpanContext"),
)
_ONLY_SPANS_HAVE = ("localEndpoint", "instrumentationScope", "instrumentationLibrary")
_CONTEXT = ("context", "span_context")
_NAME = ("name", "span_name", "operation_name")
_PARENT = ("parent_span_id", "parent_id", "parent", "parent_span_context", "parent_span")
_START = (
    *("start_time", "start_time_unix_nano", "start_time_ns", "start_timestamp", "started_at"),
    *("start", "timestamp"),
)
_END = ("end_time", "end_time_unix_nano", "end_time_ns", "end_timestamp", "ended_at", "end")
_DURATIONS = {"duration_ms": 10**6, "duration_us": 10**3, "duration_ns": 1, "duration_nano": 1}
_ATTRIBUTES = ("attributes", "span_attributes", "tags")
_RESOURCE = ("resource", "resource_attributes")
_EVENTS = ("events", "span_events")
_CHILDREN = ("child_spans", "children")
_STATUS = ("code", "status_code", "description", "message")
_STATUS_CODE = ("status_code", "otel_status_code")
_STATUS_MESSAGE = ("status_message", "otel_status_message")
_OWN = frozenset(
    {*_CONTEXT, *_NAME, *_PARENT, *_START, *_END, *_ATTRIBUTES, *_RESOURCE, *_EVENTS, *_CHILDREN}
    | {*_STATUS_CODE, *_STATUS_MESSAGE, "status", "links", "logs", "span_kind", "kind"}
)
_INDEXED = ("llm.input_messages", "llm.output_messages")
_WHOLE = (CONTENT_KEYS | {"metadata", "mlflow.chat.tokenUsage"}) - {"gen_ai.output"}
_OPENINFERENCE_KINDS = frozenset({"LLM", "TOOL", "AGENT", "CHAIN", "EMBEDDING"})


def _respelled(record: object) -> Fields:
    given = mapping(record).items()
    return {snake_case(str(key)).lstrip("_"): value for key, value in given if _is_given(value)}


def _is_given(value: object) -> bool:
    return value is not None and value == value  # pandas writes NaN


def _ids(fields: Fields) -> tuple[str, str]:
    context = _respelled(parsed(first(fields, *_CONTEXT)))
    return (
        word(context, "trace_id") or word(fields, "trace_id", "context.trace_id"),
        word(context, "span_id") or word(fields, "span_id", "context.span_id", "id"),
    )


def _is_log(fields: Fields) -> bool:
    is_logged = not fields.keys().isdisjoint({"body", "observed_timestamp"})
    return is_logged and not fields.keys().isdisjoint({"severity_number", "event_name"})


class FlatSpanReader(SpanReader):
    name = "span dump"

    @staticmethod
    def recognises(record: Fields) -> bool:
        if record.keys().isdisjoint(_TRACE_KEYS):
            return False
        fields = _respelled(record)
        if not all(_ids(fields)):
            return False
        # Logs of requests have a trace's id and an `id` too.
        if not all(_ids({**fields, "id": None})) and not mapping(first(fields, *_ATTRIBUTES)):
            return not record.keys().isdisjoint(_ONLY_SPANS_HAVE)
        is_described = any(key in _ATTRIBUTES or key.startswith("attributes.") for key in fields)
        is_timed = first(fields, *_START) is not None
        has_extent = first(fields, *_END, "duration", *_DURATIONS) is not None
        return _is_log(fields) or (is_timed and (is_described or has_extent))

    def passes_over(self, record: Fields) -> bool:
        return "resource_metrics" in record

    def read(self, record: Fields, array: int) -> Iterator[Fields]:
        if not _is_log(fields := _respelled(record)):
            return self.take(_spans(record, ""))
        return self.take_logs(sort_logs([_log(fields)]))


def _spans(record: Fields, parent: str) -> Iterator[Span | BadRecord]:
    fields = _respelled(record)
    yield attempt(lambda: checked(_span(record, fields, parent)))
    for child in mappings(first(fields, *_CHILDREN)):
        yield from _spans(child, _ids(fields)[1])


def _span(record: Fields, fields: Fields, nested_in: str) -> Span:
    trace, span = _ids(fields)
    parent = first(fields, *_PARENT)
    parent = word(_respelled(parent), "span_id") or word(fields, *_PARENT) or nested_in
    attributes = _attributes(record, fields)
    status = _respelled(parsed(fields.get("status")))
    code = first(status, "code", "status_code") or first(fields, *_STATUS_CODE, "status")
    said = word(status, "description", "message") or word(fields, *_STATUS_MESSAGE)
    failed = status_failed(attributes.get("otel.status_code", code))
    if failed is None and attributes.get("error") not in (None, "", False, "false"):
        failed = True  # Zipkin's tag, which holds the message
    attributes |= _flattened({k: v for k, v in status.items() if k not in _STATUS}, "status.")
    start = _time(first(fields, *_START))
    return Span(
        trace=_id(trace, TRACE_ID_BYTES),
        id=_id(span, SPAN_ID_BYTES),
        parent=_id(parent, SPAN_ID_BYTES),
        name=word(fields, *_NAME),
        start=start,
        end=_time(end) if (end := first(fields, *_END)) else start + _duration(fields),
        attributes=attributes,
        resource=_resource(fields),
        failed=failed,
        status_message=said or (word(attributes, "error") if failed else ""),
        events=[
            (word(event, "name"), _pairs(event.get("attributes")))
            for event in map(_respelled, mappings(parsed(first(fields, *_EVENTS))))
        ],
    )


def _log(fields: Fields) -> OtelLog:
    trace, span = _ids(fields)
    time = first(fields, "timestamp", "observed_timestamp")
    return log_record(
        _id(trace, TRACE_ID_BYTES),
        _id(span, SPAN_ID_BYTES),
        _time(time) if time else 0,
        word(fields, "event_name"),
        _pairs(fields.get("attributes")),
        fields.get("body"),
        _resource(fields),
    )


def _id(text: str, size: int) -> str:
    return hex_id(text.removeprefix("0x"), size)


def _time(value: Any) -> int:
    if isinstance(value, list) and [type(part) for part in value] == [int, int]:
        return int(value[0] * 10**9 + value[1])  # JavaScript's seconds and nanoseconds
    return nanoseconds(value)


def _duration(fields: Fields) -> int:
    """A bare number has the unit of the start, or beside a date is in nanoseconds."""
    name = next((name for name in _DURATIONS if name in fields), "duration")
    value, start = parsed(fields.get(name, 0)), first(fields, *_START)
    unit = _DURATIONS.get(name) or (unit_of(start) if isinstance(start, int | float) else 1)
    try:
        if isinstance(value, str):
            return msgspec.convert(value, timedelta) // timedelta(microseconds=1) * 1000
        return _time(value) if isinstance(value, list) else int(value * unit)
    except (ValueError, TypeError, OverflowError):
        raise BadRecord(f"a span's duration can't be {quoted(value)}") from None


def _attributes(record: Fields, fields: Fields) -> Fields:
    """Columns that are no field of a span are attributes, as in a table with one for each."""
    columns = {
        str(key).removeprefix("attributes."): value
        for key, value in record.items()
        if snake_case(str(key)).lstrip("_") not in _OWN
    }
    attributes = _flattened(columns)
    for name in _ATTRIBUTES:
        attributes |= _flattened(_pairs(fields.get(name)))
    if (kind := word(fields, "span_kind", "kind").upper()) in _OPENINFERENCE_KINDS:
        attributes.setdefault("openinference.span.kind", kind)
    return attributes


def _resource(fields: Fields) -> Fields:
    given = parsed(first(fields, *_RESOURCE))
    resource = _flattened(_pairs(first(_respelled(given), "attributes", "raw_attributes") or given))
    service = word({**_respelled(fields.get("local_endpoint")), **fields}, "service_name")
    return {"service.name": service, **resource}


def _pairs(given: object) -> Fields:
    """An object, as text or not; OTLP's keys and values; or Go's, in its older and newer form."""
    pairs = parsed(given)
    if (listed := mappings(pairs)) and "Key" in listed[0]:
        return {word(pair, "Key"): mapping(pair.get("Value")).get("Value") for pair in listed}
    if listed and all(len(pair) == 1 and "key" not in pair for pair in listed):
        return {key: value for pair in listed for key, value in pair.items()}
    return json_attributes(pairs)


def _flattened(tree: Fields, prefix: str = "") -> Fields:
    """Phoenix nests attributes at their dots, and lists the messages that had numbered keys."""
    flat: Fields = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key in _INDEXED:
            value = parsed(value)
        is_content = key in _WHOLE or key.endswith((".arguments", ".content"))
        if isinstance(value, list) and key.startswith(_INDEXED) and not is_content:
            value = dict(enumerate(value))
        if isinstance(value, dict) and (not is_content or "0" in value):
            flat |= _flattened(value, f"{key}.")
        elif _is_given(value):
            flat[key] = value
    return flat
