"""Starts and stops a gateway: `async with Gateway(guard, settings) as gateway`."""

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, closing, suppress
from itertools import count
from typing import Any, Self, TypeVar

from aiohttp import web

from loopwarden.gateway.conversations import Conversations
from loopwarden.gateway.exchange import Stopped
from loopwarden.gateway.faults import Faults
from loopwarden.gateway.fleets import FleetGuards
from loopwarden.gateway.http.access import Access
from loopwarden.gateway.http.forwarding import Forwarder
from loopwarden.gateway.http.proxy import Proxy
from loopwarden.gateway.http.upstreams import Upstream
from loopwarden.gateway.settings import GatewaySettings
from loopwarden.gateway.store import Store
from loopwarden.guard.errors import Killed
from loopwarden.guard.guard import Guard, runtime_of
from loopwarden.guard.report import Report
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.usage import read_counts
from loopwarden.runtime.listening import address_of, listen_on, url_of
from loopwarden.runtime.tls import server_context

__all__ = ["Gateway", "GatewaySettings", "run_async"]

T = TypeVar("T")

CHECK_SECONDS = 0.05
CHECKS_PER_SWEEP = 200

_silent = logging.Logger("aiohttp", logging.CRITICAL)
"""aiohttp logs a request that it can't parse, whose line or header may have a key."""


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, on the event loop that relays a stream with the least CPU."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


class Gateway:
    """Inside the block it answers at `url`. `guard_for` makes the guards of other fleets."""

    url: str
    base_urls: dict[str, str]
    """By provider, what its clients are given."""

    def __init__(
        self,
        guard: Guard,
        settings: GatewaySettings | None = None,
        guard_for: Callable[[str], Guard] | None = None,
    ) -> None:
        self._guard, self._settings = guard, settings or GatewaySettings()
        self._guard_for, self.faults = guard_for, Faults()
        self._killed: Killed | None = None
        self._news = asyncio.Event()

    async def __aenter__(self) -> Self:
        settings, guard = self._settings, self._guard
        access, tls = Access(settings), server_context(settings.tls_cert, settings.tls_key)
        upstreams = {name: Upstream(name, base) for name, base in settings.upstreams.items()}
        guard.run(labels=settings.labels)  # Checks them.
        read_counts({})  # Loads the price list now, and not during the first reply.
        async with AsyncExitStack() as opened:
            listener = opened.enter_context(listen_on(address_of(settings.host), settings.port))
            self.url = url_of(listener, "https" if tls else "http")
            self.base_urls = {name: self.url + one.prefix for name, one in upstreams.items()}
            if any(f"{one.shown}/".startswith(f"{self.url}/") for one in upstreams.values()):
                raise LoopwardenError("the gateway can't be its own upstream")
            self._store = store = opened.enter_context(closing(Store(settings.data, self.faults)))
            await runtime_of(guard).aget_ready()
            self._fleets = fleets = FleetGuards(
                guard,
                self._guard_for,
                lambda own: Conversations(own, store, settings.run, settings.labels),
            )
            opened.callback(fleets.close)
            forwarder = await opened.enter_async_context(Forwarder())
            self._proxy = Proxy(
                fleets, upstreams, access, forwarder, self.faults, settings.max_body, self._note
            )
            server = web.Server(
                self._proxy,
                handler_cancellation=True,
                auto_decompress=False,
                access_log=None,
                logger=_silent,
                max_field_size=2**16,
            )
            runner = web.ServerRunner(server, shutdown_timeout=settings.grace / 2)
            await runner.setup()
            opened.callback(asyncio.create_task(self._keep_up()).cancel)
            opened.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener, ssl_context=tls, backlog=2048).start()
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Requests under way get `grace` to end, and are then charged for what has come."""
        await self._opened.aclose()

    async def killed(self) -> Killed:
        """Waits for the first run that is killed, or whose own budget is used up."""
        while (killed := self.find_killed()) is None:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._news.wait()
        return killed

    def find_killed(self) -> Killed | None:
        """What `killed` would return at once. It works after the block too."""
        if self._killed is None:
            runs = (held for fleet in self._fleets for held in fleet.runs.values())
            self._killed = next(filter(None, (held.killed for held in runs)), None)
        return self._killed

    def report(self) -> Report:
        """Of the run that the settings name."""
        if (held := self._fleets.own.only) is None:
            raise LoopwardenError("only a gateway for one run has a report")
        killed = held.killed
        return killed.report if killed and not killed.report.agent else held.run.report()

    def _note(self, stopped: Stopped) -> None:
        """`killed` learns of it before the client can exit, and before the run is forgotten."""
        self._news.set()
        if isinstance(cause := stopped.cause, Killed) and cause.report.agent is None:
            self._killed = self._killed or cause

    async def _keep_up(self) -> None:
        for number in count():
            with self.faults.passing("upkeep"):
                for call in self._proxy.in_flight:
                    call.obey_kill()
                if number % CHECKS_PER_SWEEP == 0:
                    for conversations in self._fleets:
                        conversations.sweep()
                    self._store.prune()
            await asyncio.sleep(CHECK_SECONDS)
