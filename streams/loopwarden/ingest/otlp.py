"""OTLP without its transport: a request's body in, events and the response's body out."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from loopwarden.ingest.spans import wire
from loopwarden.ingest.spans.conventions import read_step
from loopwarden.ingest.spans.logs import SortedLogs, sort_logs
from loopwarden.ingest.spans.span import OtelLog, Span, SpanKey, SpanStep
from loopwarden.ingest.spans.traces import Batch, Traces
from loopwarden.model.bounded import Recent
from loopwarden.model.errors import BadRecord, HttpError, quoted
from loopwarden.model.event import Event
from loopwarden.model.jsontext import loads, well_formed
from loopwarden.model.parse import TOO_DEEP, parse_event
from loopwarden.wire.loose import Fields

Signal = Literal["traces", "logs"]
SIGNALS: dict[str, Signal] = {"/v1/traces": "traces", "/v1/logs": "logs"}
"""By route."""
PROTOBUF = "application/x-protobuf"
JSON = "application/json"
MAX_LOG_AGE_SECONDS = 600
MAX_REMEMBERED_SERVICES = 1000
NO_ACTIVITY = "no span so far is a model's or a tool's call in a convention that loopwarden knows"
_ORPHAN = "a call's log records, whose span never came"
_RPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 413: 8, 415: 3, 429: 8, 500: 13, 503: 14, 504: 4}
_UNKNOWN_CODE = 2


@dataclass(frozen=True, slots=True)
class Export:
    events: list[Event]
    rejected: int
    outcomes: Counter[str]
    """How many of its spans or records were `read`, `unread`, or no agent's (`other`)."""
    warnings: list[str]
    """What went unread, by names alone: these hold no text of an agent's."""
    response: bytes
    stored: Callable[[], bool]
    """Call it once the events are safe; the same spans then give none if they are sent again.

    It returns whether their logs have come meanwhile, so that an empty request gives more events.
    """


class SpanReceiver:
    """One for each server, since a trace's spans come in several requests. Safe across threads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._traces = Traces()
        self._active: Recent[int, bool] = Recent(MAX_REMEMBERED_SERVICES)
        """The services that have sent an agent's span."""
        self._clock = clock
        self._lock = threading.Lock()

    def read(self, body: bytes, content_type: str | None, signal: Signal = "traces") -> Export:
        encoding = _encoding(content_type)
        if encoding is None:
            raise HttpError(415, f"Content-Type must be {PROTOBUF} or {JSON}")
        try:
            logs = sort_logs(_logs(body, encoding)) if signal == "logs" else SortedLogs()
            spans = _spans(body, encoding) if signal == "traces" else list(logs.spans)
            steps = [read_step(span) for span in spans if isinstance(span, Span)]
            with self._lock:
                now = self._clock()
                batch = self._traces.read(steps, self._traces.logs.add(logs.content, now), now)
                orphans = self._traces.give_up_logs(before=now - MAX_LOG_AGE_SECONDS)
                is_idle = self._is_idle(steps)
        except RecursionError:
            raise HttpError(400, f"the request {TOO_DEEP}") from None
        events, refused = _events(batch)
        faults = [*(str(span) for span in spans if isinstance(span, BadRecord)), *refused.values()]
        unread = {step.key: step for step in batch.unread if step.key not in refused}
        lost = [*logs.unread, *(s.unread[0] for s in unread.values() if s.role != "agent")]
        # The models' spans below an agent's may still come, and orphans came in other requests.
        doubts = [s.unread[0] for s in unread.values() if s.role == "agent"] + [_ORPHAN] * orphans
        warnings = [f"not understood: {what}" for what in lost + doubts] + [NO_ACTIVITY] * is_idle
        sound = [step for step in steps if step.key not in unread and step.key not in refused]
        others = sum(step.role == "other" for step in sound)
        outcomes = Counter(
            read=len(sound) - others + len(logs.content),
            unread=len(faults) + len(lost) + len(doubts),
            other=others + logs.others,
        )
        rejected = len(faults) + len(lost)
        response = _response(rejected, next(iter(faults + warnings), ""), encoding, signal)
        return Export(events, rejected, outcomes, warnings, response, lambda: self._settle(batch))

    def _is_idle(self, steps: list[SpanStep]) -> bool:
        """Whether these spans are all from services of which we have understood nothing."""
        for step in steps:
            if step.role != "other":
                self._active[hash(step.service)] = True
        return bool(steps) and not any(hash(step.service) in self._active for step in steps)

    def _settle(self, batch: Batch) -> bool:
        with self._lock:
            self._traces.settle(batch)
            return self._traces.has_more


def _events(batch: Batch) -> tuple[list[Event], dict[SpanKey, str]]:
    events: list[Event] = []
    refused: dict[SpanKey, str] = {}
    for _, _, key, fields in batch.events:
        try:
            events.append(parse_event(fields))
        except BadRecord as error:
            refused.setdefault(key, f"span {key[1]}: {error}")
    return events, refused


def _encoding(content_type: str | None) -> str | None:
    name = (content_type or "").partition(";")[0].strip().lower()
    return {JSON: JSON, PROTOBUF: PROTOBUF, "application/protobuf": PROTOBUF}.get(name)


def media_type(content_type: str | None) -> str:
    """The type to answer in: the request's, or JSON if that is no type of OTLP's."""
    return _encoding(content_type) or JSON


def _json(body: bytes, keys: tuple[str, ...]) -> Fields:
    try:
        request = loads(body) if body.strip() else {}
    except ValueError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(request, dict) or (request and request.keys().isdisjoint(keys)):
        raise HttpError(400, f"the body must be an object with {keys[0]}, not {quoted(request)}")
    for key in keys:
        if not isinstance(request.get(key) or [], list):
            raise HttpError(400, f"{key} must be an array, not {quoted(request[key])}")
    return request


def _spans(body: bytes, encoding: str) -> list[Span | BadRecord]:
    if encoding == JSON:
        return list(wire.json_spans(_json(body, wire.RESOURCE_KEYS)))
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    return list(wire.protobuf_spans(_protobuf(body, ExportTraceServiceRequest)))


def _logs(body: bytes, encoding: str) -> list[OtelLog]:
    if encoding == JSON:
        try:
            return list(wire.json_logs(_json(body, wire.LOG_KEYS)))
        except BadRecord as error:
            raise HttpError(400, str(error)) from None
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    return list(wire.protobuf_logs(_protobuf(body, ExportLogsServiceRequest)))


def _protobuf(body: bytes, message: Any) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message.FromString(body)
    except DecodeError:
        raise HttpError(400, f"the body is not a protobuf {message.__name__}") from None


def _response(rejected: int, cause: str, encoding: str, signal: Signal) -> bytes:
    """A cause with nothing rejected is a warning. In protobuf both signals answer alike."""
    if not cause:
        return b"{}" if encoding == JSON else b""
    if encoding == JSON:
        count = "rejectedSpans" if signal == "traces" else "rejectedLogRecords"
        partial = {count: str(rejected), "errorMessage": well_formed(cause)}
        return msgspec.json.encode({"partialSuccess": partial})
    return _protobuf_answer(rejected, cause, as_status=False)


def status_message(body: bytes) -> str:
    """Of a `status_body` in protobuf."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess

    return ExportTracePartialSuccess.FromString(body).error_message


def status_body(status: int, message: str, content_type: str | None) -> bytes:
    """The `google.rpc.Status` that goes with an HTTP error."""
    code = _RPC_CODES.get(status, _UNKNOWN_CODE)
    if media_type(content_type) == JSON:
        return msgspec.json.encode({"code": code, "message": well_formed(message)})
    return _protobuf_answer(code, message, as_status=True)


def _protobuf_answer(number: int, text: str, as_status: bool) -> bytes:
    """`google.rpc.Status` would take another package, and has a partial success's two fields."""
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb

    fields = pb.ExportTracePartialSuccess(rejected_spans=number, error_message=well_formed(text))
    answer = fields if as_status else pb.ExportTraceServiceResponse(partial_success=fields)
    return answer.SerializeToString()
