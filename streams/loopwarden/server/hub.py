"""Holds the verdicts that stand, and passes new ones to the open streams. Safe across threads."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from loopwarden.model.approval import Approval
from loopwarden.model.approval_book import ApprovalBook, concerns
from loopwarden.model.bounded import Recent
from loopwarden.model.clock import now_ms
from loopwarden.model.erasure import Runs, is_erased, may_quote
from loopwarden.model.errors import HttpError, Unreachable
from loopwarden.model.lease import Grant
from loopwarden.model.standing import Standing, applies, stands_at
from loopwarden.model.times import HOUR
from loopwarden.model.verdict import Verdict
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import Policy
from loopwarden.server.alerts.alerter import Alerter

MAX_READERS = 10_000
MAX_RECENT = 1000
KEEP_RECENT = HOUR

Update = Verdict | Policy | Approval | Grant


class HubListener(Protocol):
    """Its methods are called on any thread, with the hub locked, and must not wait."""

    fleet: str | None
    run: str | None
    process: str | None
    """If it has one, it is told that process's grants and nothing else."""

    def tell(self, news: Update) -> None: ...

    def end(self) -> None: ...


class VerdictHub:
    def __init__(self, alerter: Alerter | None = None) -> None:
        self.approvals_problem: str | None = "the calls that wait have not been read yet"
        self._alerter = alerter
        self._approvals = ApprovalBook()
        self.policy = parse_policy("")
        self.problem: str | None = "the verdicts that stand have not been read yet"
        self._lock = threading.Lock()
        self._standing = Standing()
        self._recent = Recent[str, tuple[int, Verdict]](MAX_RECENT)
        self._readers: set[HubListener] = set()
        self._lessees: dict[tuple[str | None, str | None], HubListener] = {}
        self._posted = Counter[tuple[str, str, bool]]()

    @property
    def readers(self) -> int:
        return len(self._readers)

    def open(self, policy: Policy, verdicts: Iterable[Verdict]) -> None:
        standing = Standing(packs_warnings=True)
        for verdict in verdicts:
            standing.add(verdict)
        with self._lock:
            self.policy, self._standing, self.problem = policy, standing, None
            if self._alerter:
                self._alerter.catch_up(self._matching(None, None))

    def open_approvals(self, book: ApprovalBook) -> None:
        """Takes over what the book holds, and tells readers what they have missed."""
        now = now_ms()
        with self._lock:
            for approval in (*book.settled(now), *book.waiting(now)):
                if self._approvals.add(approval):
                    self._tell(approval)
            self.approvals_problem = None
            if self._alerter:
                self._alerter.catch_up(book.waiting(now))

    def suspend(self, problem: str) -> None:
        """The hub is out of date. Every stream ends, so that none seems healthy and quiet."""
        with self._lock:
            self.problem = problem
            while self._readers:
                self._readers.pop().end()

    def post(self, news: Update) -> None:
        with self._lock:
            if isinstance(news, Grant):
                if reader := self._lessees.get((news.fleet, news.process)):
                    reader.tell(news)
                return
            if isinstance(news, Policy):
                self.policy = news
            elif not self._add(news):
                if self._alerter and isinstance(news, Verdict) and is_erased(news):
                    self._alerter.tell(news)  # Its alert may still be waiting.
                return
            elif self._alerter:
                self._alerter.tell(news)
            self._tell(news)

    def standing(self, fleet: str | None = None, run: str | None = None) -> list[Verdict]:
        with self._lock:
            return self._matching(fleet, run)

    def recent(self, incidents: Collection[str]) -> list[Verdict]:
        """Oldest first: their verdicts issued or lifted in the last hour, and the lifts."""
        since = now_ms() - KEEP_RECENT
        with self._lock:
            found = [v for at, v in self._recent.values() if v.incident in incidents and at > since]
        return sorted(found, key=lambda verdict: (verdict.ts, verdict.action == "lift"))

    def forget(self, runs: Runs) -> None:
        with self._lock:
            for name in [name for name, (_, v) in self._recent.items() if may_quote(v, runs)]:
                del self._recent[name]

    def stopping(self) -> list[Verdict]:
        """Every block and kill that stands."""
        with self._lock:
            return self._current_verdicts().stopping(now_ms())

    def stands(self, verdict_id: str) -> bool:
        with self._lock:
            verdict = self._standing.get(verdict_id)
            return verdict is not None and stands_at(verdict, now_ms())

    def approvals(self, fleet: str | None = None, run: str | None = None) -> list[Approval]:
        """The calls that wait, oldest first."""
        with self._lock:
            found = self._current_approvals().waiting(now_ms(), fleet, run)
        return sorted(found, key=lambda approval: approval.asked)

    def approval(self, approval_id: str) -> Approval | None:
        with self._lock:
            return self._current_approvals().get(approval_id, now_ms())

    def answers(self, fleet: str | None, run: str | None) -> Sequence[Approval]:
        with self._lock:
            return self._approvals.settled(now_ms(), fleet, run)

    def join(self, reader: HubListener) -> tuple[Policy, list[Verdict]]:
        """The reader is told everything that comes after what this returns."""
        with self._lock:
            if len(self._readers) >= MAX_READERS:
                raise HttpError(429, f"this server has its limit of {MAX_READERS:,} open streams")
            standing = self._matching(reader.fleet, reader.run)
            self._readers.add(reader)
            if reader.process:
                self._lessees[reader.fleet, reader.process] = reader
            return self.policy, standing

    def leave(self, reader: HubListener) -> None:
        with self._lock:
            self._readers.discard(reader)
            if self._lessees.get((reader.fleet, reader.process)) is reader:
                del self._lessees[reader.fleet, reader.process]

    def posted(self) -> dict[tuple[str, str, bool], int]:
        """How many verdicts were new, by rule, action and whether they are shadow."""
        with self._lock:
            return dict(self._posted)

    def _tell(self, news: Verdict | Policy | Approval) -> None:
        for reader in self._readers:
            if _is_for(reader, news):
                reader.tell(news)

    def _current_approvals(self) -> ApprovalBook:
        if problem := self.approvals_problem:
            raise Unreachable(problem)
        return self._approvals

    def _add(self, news: Verdict | Approval) -> bool:
        """Whether it is new."""
        if isinstance(news, Approval):
            return self._approvals.add(news)
        self._standing.sweep(now_ms())
        lifted = self._standing.get(news.key)
        if is_new := self._standing.add(news):
            for verdict in filter(None, (lifted, news)):
                self._recent[verdict.id] = now_ms(), verdict
            self._posted[news.rule, news.action, news.shadow] += 1
        return is_new

    def _matching(self, fleet: str | None, run: str | None) -> list[Verdict]:
        return self._current_verdicts().matching(now_ms(), fleet, run)

    def _current_verdicts(self) -> Standing:
        if self.problem:
            raise Unreachable(self.problem)
        return self._standing


def _is_for(reader: HubListener, news: Verdict | Policy | Approval) -> bool:
    if isinstance(news, Approval):
        return news.status != "waiting" and concerns(news, reader.fleet, reader.run)
    return isinstance(news, Policy) or (not news.shadow and applies(news, reader.fleet, reader.run))
