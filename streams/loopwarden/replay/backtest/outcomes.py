"""Whether a run succeeded: by its `run_end`, or by a table that the user keeps."""

import csv
import io
from pathlib import Path

from loopwarden.model.errors import LoopwardenError, quoted
from loopwarden.model.event import Event
from loopwarden.model.text import decode

_SUCCESS = frozenset(
    {"success", "successful", "succeeded", "ok", "done", "completed", "complete"}
    | {"pass", "passed", "resolved", "true", "yes", "1"}
)
_FAILURE = frozenset({"failure", "failed", "fail", "error", "killed", "false", "no", "0"})
_UNKNOWN = frozenset({"", "unknown"})
_SEPARATORS = ",\t;|"
_MAX_TITLE_LINES = 10

Outcomes = dict[str, bool]
"""By a run's name, or by FLEET/RUN."""


def ended_well(end: Event) -> bool:
    return not end.failed and (end.status is None or end.status in _SUCCESS)


def outcome_of(outcomes: Outcomes, fleet: str, run: str, by_its_end: bool | None) -> bool | None:
    return outcomes.get(f"{fleet}/{run}", outcomes.get(run, by_its_end))


def read_outcomes(path: Path) -> Outcomes:
    """A table with the columns `run` and `outcome`, and perhaps `fleet`."""
    try:
        lines = io.StringIO(decode(path.read_bytes()), newline=None).readlines()
    except OSError as error:
        raise LoopwardenError(f"can't read {path}: {error.strerror}") from None
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            try:
                head = [n.strip().lower() for n in next(csv.reader([line], delimiter=separator))]
                if {"run", "outcome"} <= set(head):
                    return _read(lines[start + 1 :], head, separator, path, start + 1)
            except csv.Error as error:
                raise LoopwardenError(f"{path}: {error}") from None
    raise LoopwardenError(f"{path}: needs a header with the columns run and outcome")


def _read(lines: list[str], head: list[str], separator: str, path: Path, above: int) -> Outcomes:
    outcomes: Outcomes = {}
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in rows:
        row = dict(zip(head, map(str.strip, cells), strict=False))
        word, place = row.get("outcome", "").lower(), f"{path}:{above + rows.line_num}"
        if word in _UNKNOWN:
            continue
        if word not in _SUCCESS | _FAILURE:
            raise LoopwardenError(f"{place}: {quoted(word)} is not success, failure or unknown")
        name = "/".join(filter(None, (row.get("fleet"), row.get("run"))))
        if outcomes.setdefault(name, word in _SUCCESS) != (word in _SUCCESS):
            raise LoopwardenError(f"{place}: {quoted(name)} has another outcome further up")
    return outcomes
