"""Every read that a page makes, so that one place decides which fleets a viewer sees."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from fastapi import Request

from loopwarden.archive import accounts, runs
from loopwarden.archive.database import ArchiveUnavailable, ClickHouse
from loopwarden.archive.incidents import Incident, group_incidents
from loopwarden.archive.report.build import budgets_from_archive
from loopwarden.archive.report.types import BudgetUse
from loopwarden.archive.run_list import RunName, judged_recordings
from loopwarden.archive.store import Archive
from loopwarden.model.approval import Approval
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import Unreachable
from loopwarden.model.event import ArchivedEvent
from loopwarden.model.verdict import Verdict
from loopwarden.policy.manual_shadows import active_shadows
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.server.access.callers import caller
from loopwarden.server.access.views import Fleets, verdict_for
from loopwarden.server.services import Services, services

T = TypeVar("T")
P = ParamSpec("P")

CATCH_UP_SECONDS = 0.5
PAGE_SECONDS = 20.0


class NoArchive(ArchiveUnavailable):
    def __init__(self) -> None:
        super().__init__("this server runs without an archive")


@dataclass(frozen=True, slots=True)
class Unavailable:
    """Takes the place of a part of a page that can't be read, which must not look empty."""

    cause: str
    no_archive: bool


def attempt(read: Callable[[], T]) -> T | Unavailable:
    try:
        return read()
    except (ArchiveUnavailable, Unreachable) as error:
        return Unavailable(str(error), isinstance(error, NoArchive))


def optional(read: Callable[[], T]) -> T | None:
    """For what a page can do without, since another part of it tells of the outage."""
    found = attempt(read)
    return None if isinstance(found, Unavailable) else found


@dataclass(frozen=True, slots=True)
class Reads:
    services: Services
    fleets: frozenset[str] | None = None
    """None is every fleet. As in the archive, what is for all fleets belongs to no set of them."""
    deadline: float | None = None
    """For all of a page's reads from the archive together."""

    @property
    def policy(self) -> Policy:
        return self.services.hub.policy

    def sees(self, fleet: str | None) -> bool:
        return self.fleets is None or fleet in self.fleets

    def within(self, fleet: str | None) -> "Reads":
        if fleet is None:
            return self
        return replace(self, fleets=frozenset([fleet] if self.sees(fleet) else []))

    def catch_up(self) -> None:
        """For what may have happened a moment ago."""
        if self.services.archiving:
            self.services.archiving.catch_up(CATCH_UP_SECONDS)

    def standing(self, fleet: str | None = None, run: str | None = None) -> list[Verdict]:
        """With what stops all fleets, or stopped agents would look like a calm fleet."""
        shown = (verdict_for(self.fleets, v) for v in self.services.hub.standing(fleet, run))
        return [verdict for verdict in shown if verdict]

    def recent_verdicts(self, incidents: Collection[str]) -> list[Verdict]:
        """From memory, since the archive may be behind, or away."""
        return [v for v in self.services.hub.recent(incidents) if self.sees(v.fleet)]

    def approvals(self, fleet: str | None = None, run: str | None = None) -> list[Approval]:
        return [a for a in self.services.hub.approvals(fleet, run) if self.sees(a.fleet)]

    def manual_shadows(self) -> list[ManualShadow]:
        active = active_shadows(self.services.hub.policy, now_ms())
        return [shadow for shadow in active if shadow.fleet is None or self.sees(shadow.fleet)]

    def query(
        self,
        read: Callable[Concatenate[ClickHouse, Fleets, P], T],
        *given: P.args,
        **named: P.kwargs,
    ) -> T:
        """Any read of the archive that takes the fleets which it may look at."""
        return self._ask(lambda archive: read(archive.database, self.fleets, *given, **named))

    def budgets(self, only: str | None = None) -> list[BudgetUse]:
        policy = self.policy
        return self._ask(lambda archive: budgets_from_archive(archive, policy, self.fleets, only))

    def account_of(self, verdict: Verdict, recorded: bool) -> BudgetUse | None:
        """It has no amounts, so it tells nothing of other fleets."""
        return self._ask(lambda a: accounts.account_of(a, self.policy, verdict, recorded))

    def shared_incidents(self) -> list[Incident]:
        """Those on all fleets, which are in no fleet's archive and are shown while they stand."""
        live = [] if self.fleets is None else optional(self.standing) or []
        return group_incidents([v for v in live if v.fleet is None], (), now_ms())

    def incidents(self, **filters: Any) -> list[Incident]:
        filters.setdefault("with_labels", False)
        return self._ask(lambda archive: archive.incidents(fleets=self.fleets, **filters))

    def incident_verdicts(self, incident: str) -> list[Verdict]:
        found = self._ask(lambda archive: archive.incident_verdicts(incident))
        return [verdict for verdict in found if self.sees(verdict.fleet)]

    def recordings(self) -> set[RunName]:
        """Their verdicts stopped nobody. With no archive to tell, there are none."""
        return optional(lambda: self.query(judged_recordings)) or set()

    def outline(
        self, fleet: str, run: str, limit: int, last_offset: int | None = None
    ) -> list[ArchivedEvent]:
        if not self.sees(fleet):
            return []
        return self._ask(lambda a: runs.outline(a.database, fleet, run, limit, last_offset))

    def run_verdicts(self, fleet: str, run: str) -> list[Verdict]:
        found = self._ask(lambda a: a.run_verdicts(fleet, run)) if self.sees(fleet) else []
        return [verdict for verdict in found if self.sees(verdict.fleet)]

    def event(self, fleet: str, run: str, event: str, attempt: int | None) -> ArchivedEvent | None:
        if not self.sees(fleet):
            return None
        return self._ask(lambda a: runs.whole_event(a.database, fleet, run, event, attempt))

    def _ask(self, read: Callable[[Archive], T]) -> T:
        if self.services.archiving is None:
            raise NoArchive
        return self.services.archiving.ask(read, self.deadline)


def reads_for(request: Request) -> Reads:
    return Reads(services(request), caller(request).fleets, time.monotonic() + PAGE_SECONDS)
