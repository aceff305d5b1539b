"""`loopwarden demo`"""

import io
import logging
import shlex
import signal
import sys
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loopwarden.cli.extras import has_extra, install_line, require_extra
from loopwarden.cli.options import DEFAULT_NAMESPACE, http_url, option
from loopwarden.model.errors import LoopwardenError

if TYPE_CHECKING:
    from loopwarden.demo.backend import DemoBackend

SURPRISE_STATUS = 1

Kafka = Annotated[
    str | None, option("--kafka", "Play over this broker, with a Faust worker.", "HOST:PORT")
]
Url = Annotated[str | None, option("--url", "Play against a running `loopwarden serve`.", "URL")]
Data = Annotated[Path | None, option("--data", "Keep the archive in this folder.", "DIR")]
Namespace = Annotated[
    str | None,
    option(
        "--namespace",
        "With --kafka, join this one and any workers in it. By default a new one is made, "
        "and deleted at the end.",
        "NAME",
    ),
]


def command(
    kafka: Kafka = None, url: Url = None, data: Data = None, namespace: Namespace = None
) -> None:
    """Watch simulated fleets at work: the stuck agents are stopped, the healthy ones aren't.

    Exits with 1 if a fault was missed or a healthy run was touched.
    """
    from loopwarden.demo.runner import Demo, went_well
    from loopwarden.demo.screen import Screen

    place = _choose_backend(kafka, url, data, namespace)
    _prepare_process()
    screen = Screen()
    with ExitStack() as stack:
        with screen.busy("Starting..."):
            demo = Demo(stack.enter_context(place))
        screen.introduce(demo)
        with screen.following(demo):
            demo.run(screen.verdict)
        with screen.busy("Reading the report..."):
            archived = demo.report_from_archive()
        screen.report(archived or demo.report_from_memory(), "ClickHouse" if archived else "memory")
        screen.outcome(demo)
    screen.suggest(_next_steps(demo.backend, data, bool(archived)))
    raise typer.Exit(0 if went_well(demo) else SURPRISE_STATUS)


def _choose_backend(
    kafka: str | None, url: str | None, data: Path | None, namespace: str | None
) -> "AbstractContextManager[DemoBackend]":
    from loopwarden.demo import backend

    if url and (kafka or data):
        other = "--kafka" if kafka else "--data"
        raise LoopwardenError(f"both --url and {other} are set; choose one")
    if url:
        return backend.running_server(http_url(url))
    if data:
        require_extra("embedded", "Keeping the demo's archive")
    if kafka:
        require_extra("server", "The demo on Kafka")
        bootstrap = kafka.removeprefix("kafka://")
        return backend.on_kafka(bootstrap, data, namespace, has_extra("embedded"))
    if has_extra("server"):
        return backend.own_server(data, namespace, has_extra("embedded"))
    return backend.in_memory()


def _prepare_process() -> None:
    # Both signals unwind, so that the worker is stopped and the temporary folder removed.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _next_steps(backend: "DemoBackend", data: Path | None, archived: bool) -> list[tuple[str, str]]:
    steps = [("Judge your own agents:", "loopwarden scan FILE")]
    if not has_extra("embedded") and not archived:
        return [("Add ClickHouse and SQL:", install_line("embedded")), *steps]
    if not data:
        return [("Keep the archive:", "loopwarden demo --data demo-data"), *steps]
    place = f"--data {shlex.quote(str(data))}"
    if backend.namespace != DEFAULT_NAMESPACE:
        place += f" --namespace {backend.namespace}"
    return [
        ("Query the archive:", f'loopwarden sql {place} "SELECT rule, reason FROM incidents"'),
        ("See the report again:", f"loopwarden report {place}"),
        ("Browse the incidents:", f"loopwarden serve {place}"),
        *steps,
    ]
