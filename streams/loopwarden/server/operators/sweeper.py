"""Lifts what stands under a manual shadow, which a worker may hear of just after a verdict,
and the blocks of built-in budgets that an upgrade has left behind."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from loopwarden.model.actions import Action
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Verdict
from loopwarden.policy.manual_shadows import active_shadows
from loopwarden.policy.schema import ManualShadow, Policy
from loopwarden.server.hub import VerdictHub
from loopwarden.server.operators.recorder import Recorder, lift_event

SWEEP_SECONDS = 1.0
_SWEEP = Action(by="loopwarden", why="a person has put its fleet or rule in shadow")
_UNSET = Action(by="loopwarden", why="this budget has no limit_usd, so it only warns")


def is_under(verdict: Verdict, shadow: ManualShadow) -> bool:
    """A manual shadow lifts only what rules issued, so a person's kill stays."""
    named = shadow.covers(verdict.fleet, verdict.rule)
    return named and verdict.stops and not traits_of(verdict).by_person


def is_from_unset_budget(verdict: Verdict, policy: Policy) -> bool:
    """A worker of 0.1.0 enforced these. If it crashed before its checkpoint, no rule holds the
    block, and so none lifts it."""
    budget = policy.for_fleet(verdict.fleet).budgets.get(verdict.extra.get("budget", ""))
    return (
        verdict.action == "block"
        and budget is not None
        and budget.only_advises(verdict.agent_type or "")
        and verdict.limit == budget.limit_usd
    )


class Sweeper:
    def __init__(self, hub: VerdictHub, recorder: Recorder) -> None:
        self._hub = hub
        self._recorder = recorder
        self._handled: set[str] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loopwarden-sweeper", daemon=True)
        self._thread.start()

    @contextmanager
    def leaving(self, verdicts: Sequence[Verdict]) -> Iterator[None]:
        """The caller lifts these itself, in a person's name. If it fails they are swept."""
        ids = {verdict.id for verdict in verdicts}
        self._handled.update(ids)
        try:
            yield
        except BaseException:
            self._handled.difference_update(ids)
            raise

    def close(self) -> None:
        self._closed.set()
        self._thread.join(SWEEP_SECONDS)

    def _run(self) -> None:
        swept_budgets = False
        while not self._closed.wait(SWEEP_SECONDS):
            with suppress(LoopwardenError):  # The backend reports its own trouble.
                self._sweep()
                if not swept_budgets:
                    found = self._hub.standing()
                    policy = self._hub.policy
                    self._lift([v for v in found if is_from_unset_budget(v, policy)], _UNSET)
                    swept_budgets = True

    def _sweep(self) -> None:
        gone = [known for known in self._handled.copy() if not self._hub.stands(known)]
        self._handled.difference_update(gone)
        shadows = active_shadows(self._hub.policy, now_ms())
        missed = [
            verdict
            for verdict in (self._hub.stopping() if shadows else ())
            if verdict.id not in self._handled and any(is_under(verdict, s) for s in shadows)
        ]
        self._lift(missed, _SWEEP)

    def _lift(self, verdicts: Sequence[Verdict], action: Action) -> None:
        if verdicts:
            with self.leaving(verdicts):
                lifts = [lift_event(verdict, action, brake=True) for verdict in verdicts]
                asyncio.run(self._recorder.store(lifts, action))
