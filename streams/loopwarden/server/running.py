"""Starts and stops a server, on threads of its own: `with Server(options) as server`."""

import asyncio
import socket
import threading
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import Self

import uvicorn

from loopwarden.archive.announcement import announce_server
from loopwarden.client.addresses import is_loopback
from loopwarden.model.actions import NewPolicy
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError, quoted
from loopwarden.policy.schema import Policy
from loopwarden.runtime.listening import listen_on, url_of
from loopwarden.runtime.reload import reloading
from loopwarden.runtime.tls import server_context
from loopwarden.runtime.tokens import load_tokens
from loopwarden.server.alerts.alerter import Alerter
from loopwarden.server.app import new_app
from loopwarden.server.archiving import Archiving
from loopwarden.server.backends import Backend
from loopwarden.server.bodies import Bodies
from loopwarden.server.hub import VerdictHub
from loopwarden.server.intake import Intake
from loopwarden.server.operators.service import Operators
from loopwarden.server.options import Options
from loopwarden.server.services import Services

GRACE_SECONDS = 5
IDLE_CONNECTION_SECONDS = 75


class Server:
    """Inside the block it answers at `url`."""

    url: str
    grpc_url: str | None = None
    services: Services

    def __init__(self, options: Options) -> None:
        self._options = options

    def __enter__(self) -> Self:
        options = self._options
        with ExitStack() as opened:
            self._listener = opened.enter_context(listen(options))
            self.url = url_of(self._listener, options.scheme)
            self.services = _open_services(options, opened)
            self._start_http(opened)
            if options.grpc_port is not None:
                self._start_grpc(options.grpc_port, opened)
            if options.kafka is None or (options.archive and options.clickhouse is None):
                with suppress(OSError):  # A full disk is no reason to withhold what stands.
                    opened.enter_context(announce_server(options.data, self.url))
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Requests under way are answered, streams ended, and the archive and state written."""
        self._opened.close()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and self.services.backend.alive()

    def _start_http(self, opened: ExitStack) -> None:
        self._app = new_app(self.services, self._options)
        cert, key = self._options.tls_cert, self._options.tls_key
        server_context(cert, key)  # Tried here, where a failure can be explained.
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
            ssl_certfile=cert,
            ssl_keyfile=key,
        )
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._http.run, args=([self._listener],), name="loopwarden-http", daemon=True
        )
        self._thread.start()
        opened.callback(self._stop_http)
        while not self._http.started:
            self._thread.join(0.01)
            if not self._thread.is_alive():
                raise LoopwardenError("the HTTP server did not start")

    def _start_grpc(self, port: int, opened: ExitStack) -> None:
        from loopwarden.server.otlp_grpc import GrpcReceiver, PortTaken

        receiver, loop = GrpcReceiver(self._app, self._options), self._http.servers[0].get_loop()
        try:
            port = asyncio.run_coroutine_threadsafe(receiver.start(port), loop).result()
        except PortTaken:
            if not self._options.grpc_optional:
                raise
            self.services.otlp.grpc_port_taken = True
            return

        def stop() -> None:
            if self._thread.is_alive():
                asyncio.run_coroutine_threadsafe(receiver.stop(GRACE_SECONDS), loop).result()

        opened.callback(stop)
        self.grpc_url = f"{self.url.rpartition(':')[0]}:{port}"

    def _stop_http(self) -> None:
        self.services.hub.suspend("the server is stopping")
        self._http.should_exit = True
        self._thread.join()


def _open_services(options: Options, opened: ExitStack) -> Services:
    alerter = None
    if options.alerts.receivers:
        alerter = opened.enter_context(closing(Alerter(options.alerts, options.data, now_ms)))
    hub = VerdictHub(alerter)
    backend = opened.enter_context(closing(_open_backend(options, hub)))
    archiving = None
    if options.archive:
        archiving = opened.enter_context(closing(Archiving(options, backend)))
    bodies = opened.enter_context(closing(Bodies()))
    operators = opened.enter_context(closing(Operators(backend, hub, options.signer, archiving)))
    return Services(
        backend, hub, Intake(backend), bodies, archiving, operators, options.signer, alerter
    )


def _open_backend(options: Options, hub: VerdictHub) -> Backend:
    if options.kafka:
        from loopwarden.server.backends.kafka import KafkaBackend

        return KafkaBackend(options.kafka, options, hub)
    from loopwarden.server.backends.embedded import EmbeddedBackend

    return EmbeddedBackend(options, hub)


def following_file(
    services: Services, path: Path | None, started_with: Policy | None
) -> AbstractContextManager[None]:
    """Lets a running server follow its `--policy` file."""

    def publish(policy: Policy) -> None:
        change = NewPolicy(toml=policy.text, by="the --policy file")
        asyncio.run(services.operators.apply_policy(change))
        services.backend.remember_file(policy)

    return reloading(path, started_with, publish, lambda: services.hub.policy)


def listen(options: Options) -> socket.socket:
    """Beyond loopback only if callers need tokens."""
    fix = "Make tokens with `loopwarden token create`, and give their file as --tokens"
    if options.tokens:
        load_tokens(options.tokens)  # Before anything slow is opened.
    elif not is_loopback(options.address):
        raise LoopwardenError(
            f"won't listen on {quoted(options.address)} without tokens: anyone who reached the "
            f"server could stop your agents. {fix}"
        )
    elif options.public_url:
        raise LoopwardenError(f"--public-url lets other machines in, so it needs tokens. {fix}")
    return listen_on(options.address, options.port)
