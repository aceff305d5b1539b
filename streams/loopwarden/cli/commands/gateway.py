import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

from loopwarden.cli import options
from loopwarden.cli.extras import require_extra
from loopwarden.cli.logs import Log, LogFormat
from loopwarden.cli.options import option
from loopwarden.client.addresses import is_loopback, without_secrets
from loopwarden.gateway.naming import read_labels
from loopwarden.gateway.settings import DEFAULT_PORT, MAX_BODY_MB, PROVIDERS, GatewaySettings
from loopwarden.guard.guard import Guard
from loopwarden.policy.description import describe
from loopwarden.policy.loading import load_policy
from loopwarden.runtime.listening import address_of, on_stop_signal

if TYPE_CHECKING:
    from loopwarden.gateway.server import Gateway

GRACE_SECONDS = 20.0
_VARIABLES = {
    "openai": "OPENAI_BASE_URL",
    "anthropic": "ANTHROPIC_BASE_URL",
    "gemini": "GOOGLE_GEMINI_BASE_URL",
}

OpenAI = Annotated[
    str, option("--openai", "The base URL of OpenAI, or of a server like it.", "URL")
]
Anthropic = Annotated[str, option("--anthropic", "The base URL of Anthropic.", "URL")]
Gemini = Annotated[str, option("--gemini", "The base URL of Gemini.", "URL")]
Labels = Annotated[list[str] | None, option("--label", "A label of every run.", "NAME=VALUE")]
MaxBody = Annotated[int, option("--max-body", "The largest request, in MiB.", "N", min=1)]


def command(
    port: options.Port = DEFAULT_PORT,
    host: options.Host = "127.0.0.1",
    openai: OpenAI = PROVIDERS["openai"],
    anthropic: Anthropic = PROVIDERS["anthropic"],
    gemini: Gemini = PROVIDERS["gemini"],
    policy: options.PolicyFile = None,
    url: options.Url = None,
    fleet: options.Fleet = None,
    label: Labels = None,
    data: options.Data = options.DEFAULT_DATA,
    tokens: options.Tokens = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    max_body: MaxBody = MAX_BODY_MB,
    log_format: LogFormat = None,
) -> None:
    """Stand between agents and their models' APIs, and stop those that loop or overspend."""
    with Log(log_format) as log:
        require_extra("gateway", "gateway")
        from loopwarden.gateway.server import Gateway, run_async

        settings = GatewaySettings(
            host=host,
            port=port,
            upstreams={"openai": openai, "anthropic": anthropic, "gemini": gemini},
            labels=read_labels(label or (), "--label"),
            data=data or options.DEFAULT_DATA,
            tokens=tokens,
            tls_cert=tls_cert,
            tls_key=tls_key,
            max_body=max_body * 2**20,
            grace=GRACE_SECONDS,
        )
        loaded, pipeline = load_policy(policy), options.http_url(url) if url else ""
        judging = [f"Pipeline: {without_secrets(pipeline)}"] if pipeline else describe(loaded)

        def guard_for(name: str) -> Guard:
            return Guard(name, url=pipeline, policy=loaded)

        with guard_for(fleet or "default") as guard:
            gateway = Gateway(guard, settings, guard_for)
            run_async(_serve(gateway, lambda: log.greet([*judging, *_where(gateway, settings)])))


async def _serve(gateway: "Gateway", greet: Callable[[], None]) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    on_stop_signal(lambda: loop.call_soon_threadsafe(stopping.set))
    async with gateway:
        greet()
        await stopping.wait()


def _where(gateway: "Gateway", settings: GatewaySettings) -> list[str]:
    lines = [f"Forwards to {without_secrets(base)}" for base in settings.upstreams.values()]
    if not (is_loopback(address_of(settings.host)) or settings.tls_cert):
        lines.append(
            "Keys cross the network unencrypted; give --tls-cert, or use a proxy with TLS."
        )
    lines += [f"export {_VARIABLES[name]}={base}" for name, base in gateway.base_urls.items()]
    return [*lines, f"Listening on {gateway.url}"]
