"""The commands that show recorded runs."""

import shutil
import sys
from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated, Any

import msgspec

from loopwarden.archive.table import table_lines
from loopwarden.cli import options
from loopwarden.cli.output import print_event, print_json
from loopwarden.cli.recordings import OptionalFiles, Run, RunSource
from loopwarden.detect import listed
from loopwarden.model.errors import LoopwardenError, counted, printable
from loopwarden.model.event import ArchivedEvent, Event
from loopwarden.model.money import format_usd, to_usd
from loopwarden.model.times import SECOND, format_duration, format_instant
from loopwarden.policy.loading import load_policy
from loopwarden.replay.difference import Difference, differences
from loopwarden.replay.recording import Recording, time_of
from loopwarden.replay.timeline import LONGEST_ROUND, Fold, fold
from loopwarden.replay.wording import describe

_MARGIN = 16
DIFFERENT_STATUS = 1
MAX_SHOWN = 5
_CONTEXT = 20
_TITLES = {"decision": "a different decision", "outcome": "the same call, with another answer"}
_PIPED_WIDTH = 200
_LEAST_WIDTH = 24


def timeline(
    source: RunSource,
    run: Run,
    files: OptionalFiles = None,
    unfold: Annotated[bool, options.option("--unfold", "Show every repeat.")] = False,
    policy: options.PolicyFile = None,
    as_json: options.Json = False,
) -> None:
    """Show a run step by step, with its repeats folded and its verdicts where they fell.

    A run from a file is judged by --policy. One from the archive has the verdicts that it got.
    """
    (recording,) = source.recordings([run], files, load_policy(policy))
    folds = fold(recording.events, recording.verdicts, 0 if unfold else LONGEST_ROUND)
    if as_json:
        for found in folds:
            print_json(_fold_json(found))
        source.exit()
    times = [ts for item in recording.events if (ts := time_of(item)) is not None]
    print(_heading(recording, times), end="\n\n")
    for found in folds:
        print(*_fold_lines(found, min(times, default=0)), sep="\n")
    source.exit()


def _heading(recording: Recording, times: list[int]) -> str:
    agents = {item.event.agent for item in recording.events}
    parts = [counted(len(recording.events), "event"), counted(len(agents), "agent")]
    if times:
        parts.append(
            f"{format_duration(max(times) - min(times))} from {format_instant(min(times))}"
        )
    if spent := sum(item.charged for item in recording.events):
        parts.append(format_usd(spent))
    parts.append(counted(len(recording.verdicts), "verdict"))
    return f"{printable(recording.key)}: {', '.join(parts)}"


def _fold_lines(found: Fold, began: int) -> Iterator[str]:
    repeated, width = found.count > 1, _line_width() - _MARGIN
    if repeated:
        notes = [f"{found.count:,} times, to event {found.end:,}"]
        notes += [format_usd(found.charged)] if found.charged else []
        notes += [f"with other {listed(found.varies)}"] if found.varies else []
        if found.counted:
            notes += [f"{len(found.counted):,} counted by {listed(found.rules)}"]
        yield f"{'':{_MARGIN}}┌ {', '.join(notes)}"
    for number, item in enumerate(found.steps, found.start + 1):
        cost = f"  {format_usd(item.charged)}" if item.charged else ""
        text = "│ " * repeated + _event_line(item.event, width - len(cost) - 2 * repeated)
        mark = "*" if number - 1 in found.counted else " "
        yield f"{number:>5} {_elapsed(item, began):>8} {mark}{text}{cost}"
    for turn, verdict in found.verdicts:
        notes = [" (shadow)" * verdict.shadow, f", in round {turn:,}" * repeated]
        title = f"{verdict.action.upper():>{_MARGIN - 2}}  {verdict.rule}{''.join(notes)}"
        yield printable(f"{title}: {verdict.reason or '(its reason was erased)'}")


def _elapsed(item: ArchivedEvent, began: int) -> str:
    if (ts := time_of(item)) is None:
        return ""
    minutes, seconds = divmod((ts - began) // SECOND, 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _fold_json(found: Fold) -> dict[str, Any]:
    return {
        "number": found.start + 1,
        "count": found.count,
        "events": [item.event.to_json() for item in found.steps],
        "varies": found.varies,
        "counted": [index + 1 for index in found.counted],
        "charged_usd": to_usd(found.charged),
        "verdicts": [verdict.to_json() for _, verdict in found.verdicts],
    }


def diff(
    source: RunSource,
    first: Run,
    second: Run,
    files: OptionalFiles = None,
    text: Annotated[bool, options.option("--text", "Compare plans and messages too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where two runs of a task part ways. Exits with 1 if they do."""
    runs = source.recordings([first, second], files, load_policy(None))
    if any(run.erased for run in runs):
        raise LoopwardenError("runs can't be compared without their text")
    one, other = ([item.event for item in run.events] for run in runs)
    found = differences(one, other, text)
    if as_json:
        for difference in found:
            print_json(_difference_json(difference))
    else:
        print(*_summary(runs), "", *_difference_lines(found), sep="\n")
    source.exit(DIFFERENT_STATUS if found else 0)


def _summary(runs: list[Recording]) -> Iterator[str]:
    rows = []
    for side, run in zip("AB", runs, strict=True):
        calls = [item.event for item in run.events if item.event.kind == "tool_call"]
        counts = len(run.events), len(calls), sum(call.failed for call in calls)
        spent = format_usd(sum(item.charged for item in run.events))
        rows.append([side, printable(run.key), *(f"{count:,}" for count in counts), spent])
    return table_lines(["", "run", "events", "calls", "failed", "spent"], rows, range(2, 6))


def _difference_lines(found: list[Difference]) -> Iterator[str]:
    if not found:
        yield "No difference: the same steps with the same answers, ids and times aside."
    shown = found[:MAX_SHOWN]
    if all(difference.kind != "decision" for difference in shown):
        shown += [difference for difference in found if difference.kind == "decision"][:1]
    for number, difference in enumerate(shown):
        yield f"{'Later,' if number else 'They part ways at'} {_TITLES[difference.kind]}:"
        steps = difference.first, difference.second
        for side, step, opposite in zip("AB", steps, reversed(steps), strict=True):
            if step is None:
                yield f"  {side}        (no such step)"
            else:
                event = _from_mismatch(step.event, opposite.event) if opposite else step.event
                yield f"  {side} {step.number:>5}  {_event_line(event, _line_width() - 11)}"
    if len(found) > len(shown):
        yield f"And {counted(len(found) - len(shown), 'more difference')}; --json lists all."


def _from_mismatch(event: Event, opposite: Event) -> Event:
    """Long texts that begin alike would look the same when cut to a line."""
    later = {}
    for name in ("args", "result", "error", "text"):
        ours, theirs = getattr(event, name), getattr(opposite, name)
        if ours and theirs and ours != theirs:
            pairs = enumerate(zip_longest(ours, theirs))
            alike = next(index for index, (one, other) in pairs if one != other)
            later[name] = f"…{ours[alike - _CONTEXT :]}" if alike > 2 * _CONTEXT else ours
    return msgspec.structs.replace(event, **later)


def _difference_json(difference: Difference) -> dict[str, Any]:
    first, second = (
        step and {"number": step.number, "event": step.event.to_json()}
        for step in (difference.first, difference.second)
    )
    return {"difference": difference.kind, "first": first, "second": second}


def export(source: RunSource, run: Run, files: OptionalFiles = None) -> None:
    """Print a run's events as JSON Lines, ready for `scan` or for a regression test."""
    (recording,) = source.recordings([run], files, load_policy(None))
    for event in recording.scannable():
        print_event(event)
    sys.stdout.buffer.flush()
    source.exit()


def _line_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH


def _event_line(event: Event, width: int) -> str:
    """The detail and the outcome share the room that the rest leaves."""
    verb, subject, detail, outcome = map(printable, describe(event))
    head = " ".join(filter(None, (printable(event.agent), verb, subject)))
    if event.failed and outcome:
        outcome = f"FAILED {outcome}"
    room = max(width - len(head) - len("  -> "), _LEAST_WIDTH)
    detail = _cut(detail, max(room - len(outcome), room // 2))
    outcome = _cut(outcome, room - len(detail))
    return " ".join(filter(None, (head, detail, outcome and f"-> {outcome}")))


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
