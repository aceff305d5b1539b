"""Where the demo's guards connect to: what it starts for them, and clears away afterwards."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from loopwarden.client import connect
from loopwarden.client.addresses import without_secrets
from loopwarden.demo.agents import POLICY
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import Policy

DEFAULT_NAMESPACE = "loopwarden"


@dataclass
class DemoBackend:
    description: str
    policy: Policy
    url: str | None = None
    """For the guards. With none, each judges alone."""
    namespace: str = DEFAULT_NAMESPACE
    report_url: str | None = None
    shared: bool = False
    """It has a history, so this demo needs fleets of its own, and its spend counts there."""

    def fleet_prefix(self) -> str:
        return f"demo-{secrets.token_hex(2)}-" if self.shared else ""


@contextmanager
def in_memory() -> Iterator[DemoBackend]:
    yield DemoBackend("the guard, in this process", parse_policy(POLICY))


@contextmanager
def running_server(url: str) -> Iterator[DemoBackend]:
    description = f"the guard and the server at {without_secrets(url)}"
    yield DemoBackend(description, _policy_at(url), url, report_url=url, shared=True)


@contextmanager
def own_server(data: Path | None, namespace: str | None, archive: bool) -> Iterator[DemoBackend]:
    """A data folder that was used before keeps its policy."""
    from loopwarden.server.options import Options
    from loopwarden.server.running import Server

    namespace = namespace or DEFAULT_NAMESPACE
    with _folder(data) as name:
        folder = Path(name)
        used = folder.is_dir() and any(folder.iterdir())
        policy = None if used else parse_policy(POLICY)
        with Server(Options(folder, policy=policy, namespace=namespace, archive=archive)) as server:
            yield DemoBackend(
                f"the guard and a server{' with ClickHouse' * archive}, in this process",
                _policy_at(server.url),
                server.url,
                namespace,
                report_url=server.url if archive else None,
                shared=used,
            )


@contextmanager
def on_kafka(
    bootstrap: str, data: Path | None, namespace: str | None, archive: bool
) -> Iterator[DemoBackend]:
    """A namespace that was named keeps its policy and topics, and its archiver its place."""
    from loopwarden.demo import kafka
    from loopwarden.server.options import Options
    from loopwarden.server.running import Server

    url, shared = f"kafka://{bootstrap}", namespace is not None
    with ExitStack() as stack:
        namespace = namespace or stack.enter_context(kafka.own_namespace(bootstrap))
        if not (shared and kafka.has_workers(bootstrap, namespace)):
            stack.enter_context(kafka.worker(bootstrap, namespace))
        report_url = None
        if archive and (data or not shared):
            folder = Path(stack.enter_context(_folder(data)))
            options = Options(folder, namespace=namespace, kafka=bootstrap)
            report_url = stack.enter_context(Server(options)).url
        description = f"the guard, Kafka and a Faust worker, in the namespace {namespace}"
        yield DemoBackend(
            description, _policy_at(url, namespace), url, namespace, report_url, shared
        )


def _folder(kept: Path | None) -> AbstractContextManager[Path | str]:
    return nullcontext(kept) if kept else tempfile.TemporaryDirectory(prefix="loopwarden-demo-")


def _policy_at(url: str, namespace: str = DEFAULT_NAMESPACE) -> Policy:
    with closing(connect(url, namespace)) as client:
        return client.policy()
