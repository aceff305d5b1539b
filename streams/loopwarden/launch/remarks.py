"""The verdicts that a person should hear of when the command has ended, since it may hide them."""

from collections.abc import Mapping

from loopwarden.model.bounded import Recent
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Verdict

MAX_REMARKS = 8


class VerdictLog:
    def __init__(self, run: str, labels: Mapping[str, str]) -> None:
        self._run, self._labels = run, labels
        self._latest = Recent[tuple[str, str | None], Verdict](MAX_REMARKS)

    def take(self, verdict: Verdict) -> None:
        is_shared = verdict.run is None and (verdict.labels or {}).items() <= self._labels.items()
        is_for_people = verdict.action == "warn" and traits_of(verdict).for_people
        if (verdict.run == self._run or is_shared) and (
            verdict.action in ("block", "kill") or is_for_people
        ):
            self._latest[verdict.rule, verdict.agent] = verdict

    def lines(self, reported: Verdict | None) -> list[str]:
        """Without those of the rule whose kill has a report of its own."""
        return [
            f"{'shadow ' * verdict.shadow}{verdict.action} by {verdict.rule}: {verdict.reason}"
            for verdict in list(self._latest.values())
            if not (reported and reported.rule == verdict.rule)
        ]
