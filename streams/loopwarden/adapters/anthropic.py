"""The `anthropic` SDK: `client = guarded(Anthropic(), guard)`."""

from collections.abc import Iterable
from typing import Any, TypeVar

from anthropic import APIRequest, AsyncCallNext, CallNext, Middleware
from anthropic._base_client import AsyncAPIClient, SyncAPIClient
from anthropic._utils._json import openapi_dumps
from httpx2 import Response

from loopwarden import Guard
from loopwarden.adapters._http import acarry, call_to, carry, guarded_copy
from loopwarden.gateway.call import GuardedCall
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.jsontext import loads

__all__ = ["guarded"]

_Client = TypeVar("_Client", bound=SyncAPIClient | AsyncAPIClient)


def guarded(client: _Client, guard: Guard) -> _Client:
    """A copy of the client whose model calls are judged and charged, as the gateway would.

    A refused tool call is taken out of the reply. If none is left, the model is told why and asked
    again. A kill raises `Killed`, and a spent budget `Blocked`.
    """
    if not isinstance(client, SyncAPIClient | AsyncAPIClient):
        raise LoopwardenError(f"guarded needs a client of anthropic, not {type(client).__name__}")
    return guarded_copy(client, guard, _WithMiddleware)


class _WithMiddleware:
    """Its middleware comes last, so that it sees each call that other middleware makes."""

    def __init__(self, *, middleware: Iterable[object] | None = None, **options: Any) -> None:
        others = [one for one in middleware or () if not isinstance(one, _Judging)]
        client: Any = super()
        client.__init__(middleware=[*others, _Judging(self)], **options)


class _Judging(Middleware):
    """Middleware sees a request before Bedrock's or Vertex's client rewrites and signs it."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def _call(self, request: APIRequest) -> GuardedCall | None:
        method, path = request.method.upper(), request.path
        return call_to(self._client, method, path, lambda: openapi_dumps(request.json))

    def handle(self, request: APIRequest, call_next: CallNext) -> Any:
        if (call := self._call(request)) is None:
            return call_next(request)
        given, answers = call.body, []

        def send(body: bytes) -> Response:
            answers.append(call_next(request if body is given else request.copy(body=loads(body))))
            return answers[-1].http_response

        response = carry(call, send, self._client._make_status_error_from_response)
        answers[-1].http_response = response
        return answers[-1]

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> Any:
        if (call := self._call(request)) is None:
            return await call_next(request)
        given, answers = call.body, []

        async def send(body: bytes) -> Response:
            sent = request if body is given else request.copy(body=loads(body))
            answers.append(await call_next(sent))
            return answers[-1].http_response

        response = await acarry(call, send, self._client._make_status_error_from_response)
        answers[-1].http_response = response
        return answers[-1]
