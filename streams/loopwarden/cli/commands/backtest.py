"""`loopwarden backtest`"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from loopwarden.archive.table import table_lines
from loopwarden.cli import options
from loopwarden.cli.options import option
from loopwarden.cli.output import print_json, print_note
from loopwarden.cli.recordings import OptionalFiles, RunSource
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError, counted, printable, quoted
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.money import format_usd, to_usd
from loopwarden.model.times import given_duration
from loopwarden.policy.loading import load_policy
from loopwarden.replay.backtest import suggestion
from loopwarden.replay.backtest.comparison import Comparison, RunChange, Stop
from loopwarden.replay.backtest.history import RecordedRuns, archived, in_files
from loopwarden.replay.backtest.outcomes import read_outcomes
from loopwarden.replay.backtest.suggestion import Suggestion, as_toml

_PROGRESS_EVENTS = 5000

Baseline = Annotated[
    Path | None,
    option("--baseline", "Compare with this policy, not the archive's verdicts.", "FILE"),
]
OutcomeFile = Annotated[
    Path | None, option("--outcomes", "A table with the columns run and outcome.", "FILE")
]
Rate = Annotated[
    str, option("--false-stop-rate", "The share of successful runs that may be stopped.", "RATE")
]
MAX_LISTED_RUNS = 20
_TITLES = {"stopped": "Newly stopped", "spared": "Spared", "moved": "Stopped at another point"}
_OUTCOMES = {True: "success", False: "failure", None: "unknown"}
_HOW_TO_SUCCEED = "No run is known to have succeeded: send run_end, or give --outcomes."


def command(
    source: RunSource,
    files: OptionalFiles = None,
    policy: Annotated[Path | None, option("--policy", "The policy to try.", "FILE")] = None,
    baseline: Baseline = None,
    suggest: Annotated[bool, option("--suggest", "Propose budgets and step limits.")] = False,
    false_stop_rate: Rate = "1%",
    outcomes: OutcomeFile = None,
    fleet: Annotated[str | None, option("--fleet", "Only this fleet's runs.", "NAME")] = None,
    since: Annotated[
        str | None, option("--since", "Only runs that began within, such as 7d.", "DURATION")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Tell what a policy would change for recorded runs, or suggest limits from them."""
    if not (policy or suggest):
        raise LoopwardenError("give the policy to try with --policy FILE, or ask for --suggest")
    if files and since:
        raise LoopwardenError("--since chooses runs of the archive; files are read whole")
    new, old = load_policy(policy), load_policy(baseline) if baseline else None
    rate = _rate(false_stop_rate)
    start = now_ms() - given_duration("--since", since) if since else None
    known = read_outcomes(outcomes) if outcomes else {}
    with ExitStack() as stack:
        if files:
            history = in_files(stack.enter_context(source.reading(files)), new, fleet)
        else:
            history = archived(source.stored, new, fleet, start)
            history.events = _with_progress(history.events)
        if suggest:
            found = suggestion.suggest(history.events, new, rate, known)
            stack.close()
            _check(history, len(found))
            _print_suggestions(found, rate, as_json)
        else:
            comparison = history.compare(old, new, known)
            stack.close()
            _check(history, comparison.events)
            erased = sum(key in history.erased for key in comparison.runs)
            _print_comparison(comparison, erased, as_json)
    source.exit()


def _check(history: RecordedRuns, found: int) -> None:
    if history.partial:
        print_note(f"loopwarden: left out {counted(len(history.partial), 'run')} begun earlier")
    if not found:
        raise LoopwardenError("there are no runs to go by; check the files, --fleet and --since")


def _with_progress(events: Iterable[ArchivedEvent]) -> Iterator[ArchivedEvent]:
    shown = sys.stderr.isatty()
    for number, item in enumerate(events, 1):
        if shown and not number % _PROGRESS_EVENTS:
            print(f"\r{number:,} events", end="", file=sys.stderr, flush=True)
        yield item
    if shown:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _rate(text: str) -> Fraction:
    number, percent, rest = text.replace(",", ".").partition("%")
    try:
        rate = Fraction(str(float(number + rest))) / (100 if percent else 1)
    except ValueError:
        rate = Fraction(0)
    if not 0 < rate < 1:
        raise LoopwardenError(f"--false-stop-rate is a share like 1% or 0.01, not {quoted(text)}")
    return rate


def _print_comparison(comparison: Comparison, erased: int, as_json: bool) -> None:
    changes = list(comparison.changes())
    groups = {kind: [change for change in changes if change.kind == kind] for kind in _TITLES}
    successful = sum(bool(comparison.succeeded(key)) for key in comparison.runs)
    if as_json:
        for change in changes:
            print_json(_change_json(change))
        totals = {"runs": len(comparison.runs), "events": comparison.events}
        counts = {kind: _group_json(group) for kind, group in groups.items()}
        print_json({"summary": {**totals, "successful": successful, "erased": erased, **counts}})
        return
    print(
        f"Replayed {counted(comparison.events, 'event')} of "
        f"{counted(len(comparison.runs), 'run')}, {successful:,} of them successful."
    )
    for kind, group in groups.items():
        if group:
            print("", *_group_lines(_TITLES[kind], group), sep="\n")
    if not changes:
        print("No change: the same runs are stopped, at the same points.")
    elif not successful:
        print(f"\n{_HOW_TO_SUCCEED}")
    if erased:
        print(
            f"\nThe text of {counted(erased, 'run')} has been erased, "
            "so only budgets and run limits were tried there."
        )


def _print_suggestions(found: Sequence[Suggestion], rate: Fraction, as_json: bool) -> None:
    if as_json:
        for one in found:
            counts = {"runs": one.runs, "successful": one.successful, "needed": one.needed}
            limits = {"max_steps": one.max_steps, "limit_usd": one.limit and to_usd(one.limit)}
            print_json({"fleet": one.fleet, **counts, **limits, "false_stop_rate": float(rate)})
    else:
        print(*as_toml(found, rate), sep="\n")
    if not any(one.successful for one in found):
        print_note(_HOW_TO_SUCCEED)


def _spent_after(change: RunChange) -> int:
    stop = change.before if change.kind == "spared" else change.after
    return stop.spent_after if stop else 0


def _group_lines(title: str, group: list[RunChange]) -> Iterator[str]:
    yield (
        f"{title}: {counted(len(group), 'run')}, {sum(bool(c.succeeded) for c in group):,} of them "
        f"successful. Spent after the stop: {format_usd(sum(map(_spent_after, group)))}."
    )
    ranked = sorted(group, key=lambda change: (not change.succeeded, -_spent_after(change)))
    rows = [
        [
            printable(f"{change.fleet}/{change.run}"),
            _OUTCOMES[change.succeeded],
            *map(_stop_text, (change.before, change.after)),
            format_usd(_spent_after(change)),
        ]
        for change in ranked[:MAX_LISTED_RUNS]
    ]
    head = ["run", "outcome", "before", "after", "spent after"]
    yield from table_lines(head, rows, right=[4], indent="  ")
    if len(group) > MAX_LISTED_RUNS:
        yield f"  and {len(group) - MAX_LISTED_RUNS:,} more; --json lists all"


def _stop_text(stop: Stop | None) -> str:
    if stop is None:
        return "-"
    shared = " (shared)" if stop.verdict.run is None else ""
    return printable(f"{stop.verdict.action} {stop.verdict.rule}{shared} at {stop.event}")


def _change_json(change: RunChange) -> dict[str, Any]:
    return {
        "change": change.kind,
        "fleet": change.fleet,
        "run": change.run,
        "outcome": _OUTCOMES[change.succeeded],
        "before": change.before and _stop_json(change.before),
        "after": change.after and _stop_json(change.after),
    }


def _stop_json(stop: Stop) -> dict[str, Any]:
    verdict = stop.verdict
    return {
        **{name: getattr(verdict, name) for name in ("rule", "action", "scope", "reason")},
        "shared": verdict.run is None,
        "event": stop.event,
        "spent_after_usd": to_usd(stop.spent_after),
    }


def _group_json(group: list[RunChange]) -> dict[str, Any]:
    return {
        "runs": len(group),
        "successful": sum(bool(change.succeeded) for change in group),
        "spent_after_usd": to_usd(sum(map(_spent_after, group))),
    }
