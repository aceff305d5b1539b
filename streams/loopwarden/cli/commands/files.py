"""The commands that read files of events."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from loopwarden.cli import ERROR_STATUS
from loopwarden.cli.connecting import Endpoint
from loopwarden.cli.options import Json, PolicyFile, argument
from loopwarden.cli.output import print_event, print_note, print_result, print_verdict
from loopwarden.cli.reading import EventReader, Files
from loopwarden.cli.transcripts import offer_folders
from loopwarden.cli.understood import InputSummary
from loopwarden.detect import Engine, condense
from loopwarden.model.errors import counted
from loopwarden.model.event import Event
from loopwarden.model.verdict import SEVERITY, Verdict
from loopwarden.policy.loading import load_policy
from loopwarden.policy.schema import Policy

STOPPED_STATUS = 1

_ABOUT = (
    "Events, traces or transcripts: files, folders, or - for standard input. "
    "With none, it offers the transcripts of Claude Code, Codex and Gemini CLI."
)
FilesOrUsual = Annotated[list[str] | None, argument(_ABOUT, "[FILE]...")]


def scan(files: FilesOrUsual = None, policy: PolicyFile = None, as_json: Json = False) -> None:
    """Judge recorded runs and print the verdicts.

    Exits with 2 if any input was unreadable, else with 1 if anything is blocked or killed.
    """
    in_force = load_policy(policy)
    tally: Counter[tuple[str, str, bool]] = Counter()
    stopped = False
    understood = InputSummary(in_force)
    with EventReader(files or offer_folders()) as reading:
        for verdict in _judge(reading, in_force, understood):
            reading.clear()
            print_verdict(verdict, as_json)
            tally[verdict.rule, verdict.action, verdict.shadow] += 1
            stopped = stopped or verdict.stops
    if reading.events and as_json:
        for line in understood.lines(reading.formats):
            print_note(line)
    elif reading.events:
        print("\n".join(_summary(reading, tally, understood)))
    raise typer.Exit(ERROR_STATUS if reading.problems else STOPPED_STATUS if stopped else 0)


def _judge(events: Iterable[Event], policy: Policy, understood: InputSummary) -> Iterator[Verdict]:
    engine = Engine(policy)
    for event in events:
        understood.add(event)
        yield from engine.event(condense(event))
    yield from engine.finish()
    for kind, count in engine.take_evictions().items():
        print_note(f"loopwarden: a cap dropped state, which may hide a loop: {kind} ({count:,})")


def _summary(
    reading: EventReader, tally: Counter[tuple[str, str, bool]], understood: InputSummary
) -> Iterator[str]:
    if tally:
        yield ""
    verdicts = counted(tally.total(), "verdict") if tally else "no verdicts"
    yield f"Judged {counted(reading.events, 'event')}: {verdicts}."
    by_rule: dict[str, list[str]] = {}
    for rule, action, shadow in sorted(tally, key=lambda key: (key[0], -SEVERITY[key[1]], key[2])):
        number = tally[rule, action, shadow]
        by_rule.setdefault(rule, []).append(counted(number, action) + " in shadow" * shadow)
    for rule, parts in by_rule.items():
        yield f"  {rule:<18} {', '.join(parts)}"
    yield from understood.lines(reading.formats)
    if reading.problems:
        yield f"Not all of the input was judged: {counted(reading.problems, 'problem')} in reading."


def convert(files: Files) -> None:
    """Print the events that `scan` would read, as JSON Lines."""
    output = sys.stdout.buffer
    at_once = "-" in files or sys.stdout.isatty()
    with EventReader(files) as reading:
        for event in reading:
            print_event(event)
            if at_once:
                reading.clear()
                output.flush()
    output.flush()
    if reading.problems:
        raise typer.Exit(ERROR_STATUS)


def send(endpoint: Endpoint, files: Files, as_json: Json = False) -> None:
    """Send events to a server or to Kafka.

    Exits with 2 if any input was unreadable; the rest is still sent.
    """
    from loopwarden.cli.sending import BatchSender

    with EventReader(files, live=True) as reading, BatchSender(endpoint.client()) as sender:
        for event in reading:
            sender.add(event)
    problems = reading.problems + sender.refused
    totals = {"sent": sender.sent, "problems": problems}
    print_result(as_json, totals, f"Sent {counted(sender.sent, 'event')}.")
    if problems:
        raise typer.Exit(ERROR_STATUS)
