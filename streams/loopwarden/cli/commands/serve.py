import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from loopwarden.cli import options
from loopwarden.cli.extras import has_extra, install_line, require_extra
from loopwarden.cli.logs import Log, LogFormat
from loopwarden.cli.options import option
from loopwarden.client.addresses import is_loopback
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.signing import Signer
from loopwarden.model.times import given_duration
from loopwarden.policy.description import describe
from loopwarden.policy.loading import load_policy
from loopwarden.policy.manual_shadows import active_shadows, describe_shadow
from loopwarden.runtime.listening import on_stop_signal

if TYPE_CHECKING:
    from loopwarden.server.options import Options
    from loopwarden.server.running import Server

_CHECK_SECONDS = 0.25
OTLP_GRPC_PORT = 4317

GrpcPort = Annotated[
    int | None,
    option("--grpc-port", "For OTLP over gRPC; by default 4317, if free.", "N", min=0, max=65535),
]
PublicUrl = Annotated[str | None, option("--public-url", "Where a proxy offers the server.", "URL")]
KeepEvents = Annotated[str | None, option("--keep-events", "Retention of events.", "TIME")]
KeepText = Annotated[str | None, option("--keep-text", "Retention of agents' text.", "TIME")]
KeepIncidents = Annotated[str | None, option("--keep-incidents", "Retention of verdicts.", "TIME")]
WebhookSecrets = Annotated[
    list[str] | None, option("--webhook-secret", "Signs webhooks.", "SECRET")
]
Slack = Annotated[list[str] | None, option("--slack", "A Slack incoming webhook.", "URL")]
AlertOn = Annotated[str | None, option("--alert-on", "Actions and rules that alert.", "LIST")]


def command(
    data: options.Data = options.DEFAULT_DATA,
    port: options.Port = options.DEFAULT_PORT,
    grpc_port: GrpcPort = None,
    no_grpc: Annotated[bool, option("--no-grpc", "Take OTLP over HTTP only.")] = False,
    host: options.Host = "127.0.0.1",
    tokens: options.Tokens = None,
    public_url: PublicUrl = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    policy: options.PolicyFile = None,
    kafka: options.Kafka = None,
    schema_registry: options.RegistryUrl = None,
    clickhouse: options.ClickHouse = None,
    namespace: options.Namespace = options.DEFAULT_NAMESPACE,
    no_archive: Annotated[bool, option("--no-archive", "Run without an archive.")] = False,
    keep_events: KeepEvents = None,
    keep_text: KeepText = None,
    keep_incidents: KeepIncidents = None,
    signing_key: options.SigningKey = None,
    webhook: Annotated[list[str] | None, option("--webhook", "Send alerts here.", "URL")] = None,
    webhook_secret: WebhookSecrets = None,
    slack: Slack = None,
    alert_on: AlertOn = None,
    log_format: LogFormat = None,
) -> None:
    """Run the HTTP API and the archive, and with no --kafka the rules too."""
    with Log(log_format) as log:
        require_extra("server", "serve")
        from loopwarden.archive.retention import Retention
        from loopwarden.server.alerts.receivers import read_settings
        from loopwarden.server.options import Options

        given = Options(
            data=data or options.DEFAULT_DATA,
            host=host,
            port=port,
            grpc_port=None if no_grpc else _grpc_port(grpc_port, port),
            grpc_optional=grpc_port is None,
            tokens=tokens,
            public_url=public_url,
            tls_cert=tls_cert,
            tls_key=tls_key,
            policy=load_policy(policy) if policy else None,
            namespace=namespace,
            kafka=kafka and kafka.removeprefix("kafka://"),
            schema_registry=schema_registry or None,
            clickhouse=clickhouse or None,
            archive=not no_archive and bool(clickhouse or has_extra("embedded")),
            signer=Signer(signing_key, namespace),
            alerts=read_settings(webhook or (), webhook_secret or (), slack or (), alert_on),
            retention=Retention(
                **_durations(events=keep_events, text=keep_text, incidents=keep_incidents)
            ),
        )
        _run(given, policy, log)


def _grpc_port(given: int | None, http_port: int) -> int:
    """A server on a free port is a private one, and leaves the well-known port to others."""
    if given is not None:
        return given
    return OTLP_GRPC_PORT if http_port else 0


def _durations(**given: str | None) -> dict[str, int]:
    return {n: given_duration(f"--keep-{n}", text) for n, text in given.items() if text is not None}


def _run(given: "Options", policy_file: Path | None, log: Log) -> None:
    from loopwarden.server.running import Server, following_file

    stopping: list[bool] = []  # Not an Event, whose lock a signal handler must not take.
    on_stop_signal(lambda: stopping.append(True))
    with Server(given) as server, following_file(server.services, policy_file, given.policy):
        log.greet(_greeting(server, given))
        while not stopping:
            if not server.alive:
                raise LoopwardenError("a thread of the server has failed; start it again")
            time.sleep(_CHECK_SECONDS)


def _greeting(server: "Server", given: "Options") -> list[str]:
    policy = server.services.hub.policy
    lines = [f"Log: Kafka at {given.kafka}" if given.kafka else f"Log: {given.data}"]
    if given.archive:
        lines.append(f"Archive: {'ClickHouse server' if given.clickhouse else given.data}")
    elif has_extra("embedded"):
        lines.append("No archive, so no SQL and no report.")
    else:
        lines.append(f"No archive, so no SQL and no report. For one: {install_line('embedded')}")
    if server.grpc_url:
        lines.append(f"OTLP over gRPC: {server.grpc_url}")
    elif given.grpc_port:
        lines.append(
            f"No OTLP over gRPC: another program has port {given.grpc_port}, and gets what "
            "exporters send by default. Choose a port with --grpc-port."
        )
    if given.policy is None and policy.text:
        lines.append("The policy that was given last stays in force; --policy replaces it.")
    if receivers := given.alerts.receivers:
        lines.append(f"Alerts: {', '.join(receiver.name for receiver in receivers)}")
    shadows = [f"Manual shadow: {describe_shadow(s)}" for s in active_shadows(policy, now_ms())]
    return [*lines, *describe(policy), *shadows, *_access(given), f"Listening on {server.url}"]


def _access(given: "Options") -> Iterator[str]:
    if given.tokens is None:
        return
    yield f"Tokens: {given.tokens}"
    if not is_loopback(given.address):
        yield f"Open to other machines, at {given.address}"
        if not (given.tls_cert or (given.public_url or "").startswith("https")):
            yield "Tokens cross the network unencrypted; give --tls-cert, or use a proxy with TLS."
    if given.kafka and not given.signer.has_key:
        yield "Whoever can write to the events topic can act as a person; give --signing-key."
