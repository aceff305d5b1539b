"""The `openai` SDK: `client = guarded(OpenAI(), guard)`."""

from typing import Any, NoReturn, TypeVar

from httpx2 import Request, Response
from openai import AsyncOpenAI, OpenAI

from loopwarden import Guard
from loopwarden.adapters._http import acarry, call_to, carry, guarded_copy
from loopwarden.gateway.call import GuardedCall
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.jsontext import dumps

__all__ = ["guarded"]

_Client = TypeVar("_Client", bound=OpenAI | AsyncOpenAI)


def guarded(client: _Client, guard: Guard) -> _Client:
    """A copy of the client whose model calls are judged and charged, as the gateway would.

    A refused tool call is taken out of the reply. If none is left, the model is told why and asked
    again. A kill raises `Killed`, and a spent budget `Blocked`.
    """
    if not isinstance(client, OpenAI | AsyncOpenAI):
        raise LoopwardenError(f"guarded needs a client of openai, not {type(client).__name__}")
    if not hasattr(client, "_send_request"):
        raise LoopwardenError("this version of openai can't be guarded; install loopwarden[openai]")
    return guarded_copy(client, guard, _Sync if isinstance(client, OpenAI) else _Async)


class _NoWebSockets:
    """Stands in for their base URL, which every `connect` reads."""

    def __str__(self) -> NoReturn:
        raise LoopwardenError("a WebSocket can't be guarded; use HTTP, or an unguarded client")

    __repr__ = __str__


class _HttpOnly:
    @property
    def websocket_base_url(self) -> _NoWebSockets:
        return _NoWebSockets()

    @websocket_base_url.setter
    def websocket_base_url(self, url: object) -> None:
        pass


class _Sync(_HttpOnly):
    def _send_request(self: Any, request: Request, **options: Any) -> Response:
        client: Any = super()
        if (call := _call(self, request)) is None:
            return client._send_request(request, **options)  # type: ignore[no-any-return]
        given = call.body

        def send(body: bytes) -> Any:
            sent = request if body is given else _with_body(self, request, body)
            if sent is not request:
                self._prepare_request(sent)
            return client._send_request(sent, **options)

        return carry(call, send, self._make_status_error_from_response)


class _Async(_HttpOnly):
    async def _send_request(self: Any, request: Request, **options: Any) -> Response:
        client: Any = super()
        if (call := _call(self, request)) is None:
            return await client._send_request(request, **options)  # type: ignore[no-any-return]
        given = call.body

        async def send(body: bytes) -> Any:
            sent = request if body is given else _with_body(self, request, body)
            if sent is not request:
                await self._prepare_request(sent)
            return await client._send_request(sent, **options)

        return await acarry(call, send, self._make_status_error_from_response)


def _call(client: Any, request: Request) -> GuardedCall | None:
    return call_to(client, request.method, request.url.path, lambda: _body_of(request))


def _body_of(request: Request) -> bytes:
    """Of a form with files, only the fields."""
    if (fields := getattr(request.stream, "fields", None)) is None:
        return request.read()
    return dumps({f.name: f.value for f in fields if isinstance(getattr(f, "value", None), str)})


def _with_body(client: Any, request: Request, body: bytes) -> Request:
    """Bedrock's authorization covers the body, so it is left for the client to give anew."""
    signs = getattr(client._provider_runtime, "prepare_request", None)
    stale = ("content-length", "authorization") if signs else ("content-length",)
    headers = [pair for pair in request.headers.multi_items() if pair[0] not in stale]
    return type(request)(
        request.method, request.url, headers=headers, content=body, extensions=request.extensions
    )
