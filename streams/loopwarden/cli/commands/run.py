"""`loopwarden run`"""

import logging
import os
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from loopwarden.cli import options
from loopwarden.cli.extras import require_extra
from loopwarden.cli.options import argument, option, was_typed
from loopwarden.cli.output import print_note
from loopwarden.model.errors import LoopwardenError, counted, quoted
from loopwarden.model.money import format_dollars
from loopwarden.policy.loading import load_policy
from loopwarden.runtime.logs import set_up

if TYPE_CHECKING:
    from loopwarden.launch.supervisor import Outcome

KILLED_STATUS = 86
CONTEXT = {"allow_interspersed_args": False}
"""Options after the command's name are the command's, with or without `--`."""

Words = Annotated[list[str], argument("The command, with its arguments.", "-- COMMAND...")]
Dollars = Annotated[str | None, option("--budget", "Kill it when it has spent this much.", "USD")]
Labels = Annotated[list[str] | None, option("--label", "A label of the run.", "NAME=VALUE")]
Name = Annotated[str | None, option("--name", "The run's name. Default: a new one.", "NAME")]


def command(
    context: typer.Context,
    words: Words,
    budget: Dollars = None,
    policy: options.PolicyFile = None,
    url: options.Url = None,
    fleet: options.Fleet = None,
    label: Labels = None,
    name: Name = None,
) -> None:
    """Run an agent behind a private gateway, and end it if it loops or overspends.

    It exits with the command's status, or with 86 after a kill.
    """
    require_extra("gateway", "run")
    if sys.platform == "win32":
        raise LoopwardenError("run needs Linux or macOS; on Windows use WSL or loopwarden gateway")
    from loopwarden.gateway.naming import read_labels
    from loopwarden.gateway.server import run_async
    from loopwarden.guard.guard import Guard
    from loopwarden.launch.command import Command
    from loopwarden.launch.process import CannotStart, Process, exit_like
    from loopwarden.launch.remarks import VerdictLog
    from loopwarden.launch.supervisor import supervise

    environment = dict(os.environ)
    if was_typed(context, "token"):
        del environment["LOOPWARDEN_TOKEN"]  # It was given to loopwarden, and not to the agent.
    labels = read_labels(label or (), "--label")
    dollars = None if budget is None else _dollars(budget)
    name = name or f"{os.path.basename(words[0])[:40]}-{os.urandom(4).hex()}"
    rules, address = load_policy(policy), options.http_url(url) if url else ""
    set_up(as_json=False)
    logging.getLogger("loopwarden").setLevel(logging.WARNING)  # The terminal is the command's.
    process = Process()
    remarks = VerdictLog(name, labels)
    guard = Guard(
        fleet or "default", url=address, policy=rules, budget_usd=dollars, on_verdict=remarks.take
    )
    try:
        outcome = run_async(
            supervise(Command(words, environment), process, guard, name, labels, _say)
        )
    except CannotStart as error:
        _say(str(error))
        sys.exit(error.status)
    for line in remarks.lines(outcome.killed.verdict if outcome.killed else None):
        _say(line)
    _conclude(outcome)
    exit_like(KILLED_STATUS if outcome.killed else outcome.status)


def _dollars(text: str) -> float:
    found = re.fullmatch(r"(?i)\s*\$?(\d*\.?\d+(?:e-?\d)?)\.?\s*(?:usd)?\s*", text)
    if not (found and float(found[1])):
        raise LoopwardenError(
            f"--budget: write US dollars above 0, such as 5 or 0.50, not {quoted(text)}"
        )
    return float(found[1])


def _say(*lines: str) -> None:
    with suppress(OSError):  # A closed terminal or pipe must not change the exit status.
        for line in (f"loopwarden: {lines[0]}", *lines[1:]):
            print_note(line)


def _conclude(outcome: "Outcome") -> None:
    report = outcome.report
    if outcome.killed:
        rule = outcome.killed.verdict.rule
        _say(f"killed the run {report.run} ({rule})", *str(report).split("\n"))
    elif report.model_calls:
        calls = counted(report.model_calls, "model call"), counted(report.tool_calls, "tool call")
        _say(f"{', '.join(calls)}, {format_dollars(report.cost_usd)} in the run {report.run}")
    else:
        _say(
            "no model call came through the gateway, so nothing was guarded. If the command made "
            "any, it sets a base URL of its own or uses another API: see docs/run.md"
        )
    if outcome.survivors:
        _say(f"not permitted to end the processes {', '.join(map(str, outcome.survivors))}")
