import sys
import threading
from collections.abc import Iterator
from typing import Annotated

from loopwarden.cli.connecting import Endpoint
from loopwarden.cli.options import Json, option
from loopwarden.cli.output import print_note, print_verdict
from loopwarden.client import CAUGHT_UP, Client
from loopwarden.client.replica import Outage, reconnecting
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import Unreachable
from loopwarden.model.standing import Standing
from loopwarden.model.verdict import Verdict

MAX_BACKOFF_SECONDS = 0.5


def command(
    endpoint: Endpoint,
    fleet: Annotated[str | None, option("--fleet", "Only what applies to it.", "NAME")] = None,
    run: Annotated[str | None, option("--run", "Only what applies to it.", "NAME")] = None,
    as_json: Json = False,
) -> None:
    """Print the verdicts that stand, and then each new one, until interrupted."""
    printed = Standing()
    for verdict in _verdicts(endpoint.client(), fleet, run):
        if printed.add(verdict):
            print_verdict(verdict, as_json)
        printed.sweep(now_ms())


def _verdicts(client: Client, fleet: str | None, run: str | None) -> Iterator[Verdict]:
    """Only the first connection may fail: a wrong address shouldn't look like a calm fleet."""
    reached = lost = False
    for news in reconnecting(
        lambda: client.follow(fleet, run), threading.Event(), MAX_BACKOFF_SECONDS
    ):
        if isinstance(news, Outage):
            if not (reached and isinstance(news.error, Unreachable)):
                raise news.error
            if news.is_new:
                print_note(f"loopwarden: {news.error} (reconnecting)")
            lost = True
        elif isinstance(news, Verdict):
            yield news
        elif news is CAUGHT_UP and (lost or sys.stderr.isatty()):
            print_note("Connected again." if lost else "Watching. Ctrl-C ends it.")
            lost = False
        reached = True
