"""The questions that a report asks. The archive and lists in memory give the same answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from loopwarden.archive.incidents import Incident
from loopwarden.archive.report.types import RuleCount
from loopwarden.model.times import HOUR, MINUTE

BURN_WINDOW = 10 * MINUTE
HORIZON = HOUR


class Since(NamedTuple):
    """Spend counts from a time on its own clock, and from one on the log's."""

    ts: int
    arrival: int = 0


class Cell(NamedTuple):
    """Nano-dollars since each of several times."""

    fleet: str
    name: str
    shadow_budgets: tuple[str, ...]
    sums: Sequence[int]


class RecentSpend(NamedTuple):
    fleet: str
    run: str
    agent_type: str
    labels: Mapping[str, str]
    has_ended: bool


class BudgetReset(NamedTuple):
    """A person lifted a verdict of a budget, which cleared that account."""

    budget: str
    fleet: str | None
    name: str | None
    shadow: bool
    arrival: int


class KillSpend(NamedTuple):
    """What a killed agent or run spent in the burn window before, and in the horizon after."""

    spending_for: int
    before: int
    after: int


class Ledger(Protocol):
    def newest(self, recorded: bool) -> tuple[int, int] | None:
        """The arrival and the time of the last spend to arrive, live or of a recording."""

    def rule_counts(self, since: int) -> list[RuleCount]: ...

    def latest(self, since: int, limit: int) -> list[Incident]: ...

    def recordings(self, incidents: Sequence[Incident]) -> list[str]:
        """The ids of those whose run is a recording."""

    def total(self, since: int) -> int: ...

    def cells(self, per: str, starts: Sequence[Since], recorded: bool, limit: int) -> list[Cell]:
        """By `fleet`, `agent`, `run` or `label:NAME`, the greatest first sum first.

        A run's cell holds its latest attempt, since its budget begins afresh with each. The run
        `default` has none, since each agent in it is counted alone.
        """

    def spenders(self, since: int, ended_since: int, limit: int) -> list[RecentSpend]:
        """Who has spent live `since` then; or in a run that has ended, since `ended_since`."""

    def resets(self, since: int, until: int, limit: int) -> list[BudgetReset]:
        """The latest first."""

    def budget_starts(self) -> Mapping[str, int]:
        """By `FLEET/BUDGET`, the arrival from which a new policy had it counted."""

    def kills(self, since: int) -> list[KillSpend]:
        """Each run's first enforced kill that wasn't lifted or a false alarm, if it was obeyed.

        That is, the run acknowledged it, and what was killed then spent nothing in the horizon.
        """
