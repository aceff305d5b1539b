"""Answers each request that the gateway gets."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from loopwarden.gateway.exchange import Exchange, Stopped
from loopwarden.gateway.faults import Faults
from loopwarden.gateway.fleets import FleetGuards
from loopwarden.gateway.http.access import Access
from loopwarden.gateway.http.bodies import decoded, invite, read_body
from loopwarden.gateway.http.forwarding import Forwarder, pass_on, passed_headers
from loopwarden.gateway.http.judged import JudgedCall
from loopwarden.gateway.http.upstreams import Target, Upstream, target_of
from loopwarden.gateway.naming import Naming, read_naming
from loopwarden.model.errors import HttpError, LoopwardenError
from loopwarden.model.jsontext import dumps
from loopwarden.runtime.metrics import counter, gauge, process_registry
from loopwarden.wire.api import EditableApi
from loopwarden.wire.chat import CHAT
from loopwarden.wire.routes import BY_PROVIDER, Route


class Proxy(Collector):
    def __init__(
        self,
        fleets: FleetGuards,
        upstreams: dict[str, Upstream],
        access: Access,
        forwarder: Forwarder,
        faults: Faults,
        max_body: int,
        on_stop: Callable[[Stopped], None],
    ) -> None:
        self._fleets, self._upstreams, self._access = fleets, upstreams, access
        self._forwarder, self._faults = forwarder, faults
        self._max_body, self._on_stop = max_body, on_stop
        self.in_flight: set[JudgedCall] = set()
        self._outcomes = Counter(dict.fromkeys(("judged", "passed", "stopped", "failed"), 0))
        self._refused_calls = 0
        self._registry = process_registry(self)

    def collect(self) -> list[Metric]:
        conversations = sum(map(len, self._fleets))
        return [
            counter("gateway_requests", "By what became of them.", self._outcomes, "outcome"),
            counter("gateway_refused_calls", "Tool calls kept from clients.", self._refused_calls),
            counter(
                "gateway_faults", "Own faults that let traffic by.", self._faults.counts, "stage"
            ),
            gauge("gateway_in_flight", "Model calls under way.", len(self.in_flight)),
            gauge("gateway_conversations", "Conversations in memory.", conversations),
        ]

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        api: EditableApi = CHAT
        try:
            self._access.check_origin(headers)
            if request.method in ("GET", "HEAD") and (own := self._own_route(request, headers)):
                return own
            target = target_of(request.method, request.raw_path, headers)
            api = target.route.api if target.route else BY_PROVIDER[target.provider]
            return await self._forward(request, headers, target)
        except Stopped as stopped:
            self._outcomes["stopped"] += 1
            self._on_stop(stopped)
            return _error_response(api, api.refusal_status, str(stopped))
        except LoopwardenError as error:
            self._outcomes["failed"] += 1
            status = error.status if isinstance(error, HttpError) else 400
            return _error_response(api, status, f"loopwarden gateway: {error}")
        except ConnectionError:  # The client has hung up.
            return web.Response(status=499)

    def _own_route(self, request: web.BaseRequest, headers: dict[str, str]) -> web.Response | None:
        if request.path in ("/healthz", "/readyz"):
            return web.json_response({"status": "ok"})
        if request.path == "/metrics":
            self._access.check_reader(headers)
            body = generate_latest(self._registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
        return None

    async def _forward(
        self, request: web.BaseRequest, headers: dict[str, str], target: Target
    ) -> web.StreamResponse:
        naming = read_naming(headers)
        caller = self._access.caller(headers, naming.fleet or self._fleets.own.guard.fleet)
        if "websocket" in headers.get("upgrade", "").lower():
            raise HttpError(426, "WebSockets are not served; use HTTP")  # Codex then does, at once.
        if (upstream := self._upstreams.get(target.upstream)) is None:
            raise HttpError(404, f"it has no upstream for {target.upstream}")
        if target.route:
            naming = naming._replace(caller=caller)
            return await self._judge(request, headers, target, target.route, upstream, naming)
        await invite(request)
        content = request.content.iter_any() if request.body_exists else None
        return await self._pass(request, target, upstream, content)

    async def _pass(
        self,
        request: web.BaseRequest,
        target: Target,
        upstream: Upstream,
        body: bytes | AsyncIterable[bytes] | None,
    ) -> web.StreamResponse:
        headers = passed_headers(request.headers)
        async with await self._forwarder.send(
            request.method, upstream, target, headers, body
        ) as answer:
            self._outcomes["passed"] += 1
            return await pass_on(request, answer)

    async def _judge(
        self,
        request: web.BaseRequest,
        headers: dict[str, str],
        target: Target,
        route: Route,
        upstream: Upstream,
        naming: Naming,
    ) -> web.StreamResponse:
        plain = given = await read_body(request, self._max_body)
        if encoding := headers.get("content-encoding"):
            plain = await asyncio.to_thread(decoded, given, encoding, self._max_body)
        conversations, call = await self._fleets.get(naming.fleet), None
        try:
            try:
                exchange = Exchange(
                    conversations, route, plain, headers, naming, upstream.billed_by
                )
                call = JudgedCall(request, exchange, upstream, self._faults)
                await exchange.aadmit()
            except Stopped:
                raise
            except Exception as error:
                self._faults.count("request", error)
                if call is None:
                    return await self._pass(request, target, upstream, given)
            self.in_flight.add(call)
            response = await call.carry(self._forwarder, target, given, plain)
            self._outcomes["judged"] += 1
            return response
        finally:
            if call:
                self.in_flight.discard(call)
                self._refused_calls += len(exchange.refused)
                call.close()


def _error_response(api: EditableApi, status: int, message: str) -> web.Response:
    """In the shape that the client's SDK can read."""
    headers = {"x-should-retry": "true" if status >= 500 else "false"}
    body = dumps(api.error(status, message))
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
