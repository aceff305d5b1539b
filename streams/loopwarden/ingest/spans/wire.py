"""Reads spans and log records from OTLP's two encodings."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from loopwarden.ingest.spans.span import OtelLog, Span
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.times import LAST_INSTANT
from loopwarden.wire.loose import Fields, first, mapping, mappings, parsed, word

RESOURCE_KEYS = ("resourceSpans", "resource_spans", "batches")
LOG_KEYS = ("resourceLogs", "resource_logs")
_SCOPE_KEYS = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_FAILED = {"1": False, "OK": False, "2": True, "ERROR": True}
_HEX = re.compile(r"[0-9a-fA-F]+")
TRACE_ID_BYTES = 16
SPAN_ID_BYTES = 8
_MAX_ID_LENGTH = 64


def json_spans(request: Fields) -> Iterator[Span | BadRecord]:
    try:
        for group in mappings(first(request, *RESOURCE_KEYS)):
            resource = json_attributes(mapping(group.get("resource")).get("attributes"))
            for scope in _listed(group, *_SCOPE_KEYS):
                for span in _listed(scope, "spans"):
                    yield attempt(_json_span, span, resource)
    except BadRecord as error:
        yield error


def _listed(parent: Fields, *names: str) -> list[Fields]:
    """Protobuf leaves an empty list out, so only another list in its place is a fault."""
    items = first(parent, *names)
    if items is None and not any(map(mappings, parent.values())):
        return []
    if not isinstance(items, list) or len(mappings(items)) < len(items):
        raise BadRecord(f"{names[0]} must be an array of objects, not {quoted(items)}")
    return items


def _json_span(span: Fields, resource: Fields) -> Span:
    status = mapping(span.get("status"))
    if "status" not in span and (other := next(filter(_is_status, span.items()), None)):
        raise BadRecord(f"a span's status must be under 'status', not {quoted(other[0])}")
    made = Span(
        trace=hex_id(word(span, "traceId", "trace_id"), TRACE_ID_BYTES),
        id=hex_id(word(span, "spanId", "span_id"), SPAN_ID_BYTES),
        parent=hex_id(word(span, "parentSpanId", "parent_span_id"), SPAN_ID_BYTES),
        name=word(span, "name"),
        start=_json_time(first(span, "startTimeUnixNano", "start_time_unix_nano")),
        end=_json_time(first(span, "endTimeUnixNano", "end_time_unix_nano")),
        attributes=json_attributes(span.get("attributes")),
        resource=resource,
        failed=status_failed(status.get("code")),
        status_message=word(status, "message"),
        events=[
            (word(event, "name"), json_attributes(event.get("attributes")))
            for event in mappings(span.get("events")) or _misplaced_events(span)
        ],
    )
    return checked(made)


def _misplaced_events(span: Fields) -> Iterator[Fields]:
    """Without their names, so that their content is reported and not guessed at."""
    for key in span.keys() - {"attributes", "links"}:
        for event in mappings(mapping(span[key]).get("events", span[key])):
            yield {"attributes": event.get("attributes")}


def _is_status(field: tuple[str, object]) -> bool:
    """Other unknown fields are ignored, as OTLP asks; but a failure would pass for a success."""
    return field[0] != "attributes" and not mapping(field[1]).keys().isdisjoint({"code", "status"})


def json_logs(request: Fields) -> Iterator[OtelLog]:
    for group in mappings(first(request, *LOG_KEYS)):
        resource = json_attributes(mapping(group.get("resource")).get("attributes"))
        for scope in _listed(group, "scopeLogs", "scope_logs"):
            for record in _listed(scope, "logRecords", "log_records"):
                time = _json_time(first(record, "timeUnixNano", "time_unix_nano"))
                seen = first(record, "observedTimeUnixNano", "observed_time_unix_nano")
                yield log_record(
                    hex_id(word(record, "traceId", "trace_id"), TRACE_ID_BYTES),
                    hex_id(word(record, "spanId", "span_id"), SPAN_ID_BYTES),
                    time or _json_time(seen),
                    word(record, "eventName", "event_name"),
                    json_attributes(record.get("attributes")),
                    _json_value(record.get("body")),
                    resource,
                )


def protobuf_logs(request: Any) -> Iterator[OtelLog]:
    for group in request.resource_logs:
        resource = _attributes(group.resource.attributes)
        for record in (record for scope in group.scope_logs for record in scope.log_records):
            yield log_record(
                record.trace_id.hex(),
                record.span_id.hex(),
                record.time_unix_nano or record.observed_time_unix_nano,
                record.event_name,
                _attributes(record.attributes),
                _value(record.body),
                resource,
            )


def log_record(
    trace: str, span: str, time: int, name: str, attributes: Fields, body: object, resource: Fields
) -> OtelLog:
    has_span = all(text.strip("0") and len(text) <= _MAX_ID_LENGTH for text in (trace, span))
    return OtelLog(
        trace=trace if has_span else "",
        span=span if has_span else "",
        time=time,
        name=name or word(attributes, "event.name"),
        fields={**attributes, **mapping(parsed(body))},
        resource=resource,
    )


def status_failed(code: object) -> bool | None:
    return _FAILED.get(str(code).upper().removeprefix("STATUS_CODE_").removesuffix(".0"))


def hex_id(text: str, size: int) -> str:
    """OTLP asks for hex, but protobuf's own JSON writers give base64."""
    if _HEX.fullmatch(text):
        return text.lower()
    with suppress(ValueError):
        if len(raw := base64.b64decode(text, validate=True)) == size:
            return raw.hex()
    return text


def _json_time(value: Any) -> int:
    try:
        return int(value or 0)
    except (TypeError, ValueError, OverflowError):
        raise BadRecord(f"a span's time must be in nanoseconds, not {quoted(value)}") from None


def json_attributes(pairs: object) -> Fields:
    if isinstance(pairs, dict):
        return pairs
    return {word(pair, "key"): _json_value(pair.get("value")) for pair in mappings(pairs)}


def _json_value(wrapped: object) -> Any:
    if not isinstance(wrapped, dict):
        return wrapped
    kind, value = next(((k, v) for k, v in wrapped.items() if v is not None), ("", None))
    if kind.startswith("array"):
        return [_json_value(item) for item in mappings(mapping(value).get("values"))]
    if kind.startswith("kvlist"):
        return json_attributes(mapping(value).get("values"))
    if kind.startswith("int") and isinstance(value, str):
        with suppress(ValueError):
            return int(value)
    return value


def protobuf_spans(request: Any) -> Iterator[Span | BadRecord]:
    for group in request.resource_spans:
        resource = _attributes(group.resource.attributes)
        for scope in group.scope_spans:
            for span in scope.spans:
                yield attempt(checked, _span(span, resource))


def _span(span: Any, resource: Fields) -> Span:
    return Span(
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        name=span.name,
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        attributes=_attributes(span.attributes),
        resource=resource,
        failed=_FAILED.get(str(span.status.code)),
        status_message=span.status.message,
        events=[(event.name, _attributes(event.attributes)) for event in span.events],
    )


def _attributes(pairs: Any) -> Fields:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(wrapped: Any) -> Any:
    kind = wrapped.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in wrapped.array_value.values]
    if kind == "kvlist_value":
        return _attributes(wrapped.kvlist_value.values)
    if kind == "bytes_value":
        return base64.b64encode(wrapped.bytes_value).decode()
    return getattr(wrapped, kind) if kind else None


def checked(span: Span) -> Span:
    for name, value in (("traceId", span.trace), ("spanId", span.id)):
        if not value.strip("0") or len(value) > _MAX_ID_LENGTH:
            raise BadRecord(f"the span {quoted(span.name)} has no valid {name}")
    if not span.parent.strip("0") or len(span.parent) > _MAX_ID_LENGTH:
        span.parent = ""
    span.start = span.start or span.end
    span.end = max(span.start, span.end)
    if span.start < 0 or span.end >= LAST_INSTANT * 10**6:
        raise BadRecord(f"the span {quoted(span.name)} has a time that is out of range")
    return span


def attempt(make: Callable[..., Span], *given: object) -> Span | BadRecord:
    """The span, or why it can't be read. Those beside a bad one are still read."""
    try:
        return make(*given)
    except BadRecord as error:
        return error
