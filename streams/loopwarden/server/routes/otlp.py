"""OpenTelemetry's traces and logs come in here, over HTTP or through `server/otlp_grpc.py`."""

from functools import partial

from fastapi import APIRouter, Request, Response

from loopwarden.detect import admit
from loopwarden.ingest import otlp
from loopwarden.model.errors import BadRecord, HttpError, LoopwardenError
from loopwarden.model.event import Event
from loopwarden.server.access.callers import caller, check_sender
from loopwarden.server.refusal import headers_for, status_of
from loopwarden.server.services import services

router = APIRouter()


async def _answer(signal: otlp.Signal, request: Request) -> Response:
    content_type = request.headers.get("content-type", "")
    try:
        status, body = 200, await _export(request, content_type, signal)
    except LoopwardenError as error:
        # Exporters send again after a 503, and drop their spans after a 507.
        status = 503 if status_of(error) == 507 else status_of(error)
        body = otlp.status_body(status, str(error), content_type)
    return Response(body, status, headers_for(status), otlp.media_type(content_type))


async def _export(request: Request, content_type: str, signal: otlp.Signal) -> bytes:
    found, sender = services(request), caller(request)
    receiver = found.traces[sender.fleets]
    refused: list[BadRecord] = []

    def read(body: bytes) -> tuple[otlp.Export, list[Event]]:
        export = receiver.read(body, content_type, signal)
        events = []
        for event in export.events:
            try:
                check_sender(event, sender)
                events.append(admit(event))
            except BadRecord as error:
                refused.append(error)
        return export, events

    async with found.bodies.read(request) as body:
        export, events = await found.bodies.parse(body, read)
        await found.intake.store(events, len(body))
        if export.stored():
            more, late = await found.bodies.parse(b"", read)
            await found.intake.store(late, len(body))
            more.stored()
            found.otlp.count(more)
    found.rejected[f"/v1/{signal}"] += export.rejected + len(refused)
    found.otlp.count(export)
    if refused:  # As an error, since not every exporter reports a partial success.
        raise HttpError(
            403, f"{len(refused):,} events refused, {len(events):,} stored; {refused[0]}"
        )
    return export.response


for _path, _signal in otlp.SIGNALS.items():
    router.add_api_route(_path, partial(_answer, _signal), methods=["POST"], name=_signal)
