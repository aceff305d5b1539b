"""Lets one call past a pending kill, and past the budgets: by own counts, and by leases."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import Protocol

from loopwarden.detect import Call, Denial, Finding, Spender, shortfall, unleased
from loopwarden.guard.judge import LocalJudge
from loopwarden.guard.local_run import LocalRun
from loopwarden.guard.runtime import Runtime
from loopwarden.model.clock import monotonic_ms
from loopwarden.model.verdict import Verdict

SHORTEST_PAUSE_SECONDS = 0.002
LONGEST_PAUSE_SECONDS = 0.05


class CallingAgent(Protocol):
    runtime: Runtime
    judge: LocalJudge
    local: LocalRun

    @property
    def spender(self) -> Spender: ...

    def find_kill(self) -> Verdict | None: ...

    def awaits_kill(self) -> bool: ...

    def own_block(self, finding: Finding) -> Verdict: ...


class Admission:
    def __init__(self, agent: CallingAgent, nanos: int = 0) -> None:
        """`nanos` is the call's worst case, or 0 if it declares none."""
        self._agent, self._wallet = agent, agent.judge.wallet
        self._call = Call(agent.spender, nanos, monotonic_ms())
        self._accounts: list[str] = []
        self._refusal: Verdict | None = None

    @property
    def nanos(self) -> int:
        """What it holds."""
        return self._call.nanos if self._accounts else 0

    def wait(self) -> Verdict | None:
        """Set the money aside in every budget that applies, or say why not."""
        with closing(self._pauses()) as pauses:
            for seconds in pauses:
                time.sleep(seconds)
        return self._refusal

    async def await_(self) -> Verdict | None:
        import asyncio

        with closing(self._pauses()) as pauses:
            for seconds in pauses:
                await asyncio.sleep(seconds)
        return self._refusal

    def release(self) -> None:
        """Call it under the lock, and record the call's cost before giving that up."""
        reserved = self._agent.judge.reserved
        self._wallet.release(self._call)
        while self._accounts:
            account = self._accounts.pop()
            if (left := reserved.pop(account, 0) - self._call.nanos) > 0:
                reserved[account] = left

    def _pauses(self) -> Generator[float, None, None]:
        # Only the pipeline sees all of the run. Waiting for it neither pays for a loop nor kills
        # a run that makes progress elsewhere.
        while self._agent.awaits_kill():
            yield LONGEST_PAUSE_SECONDS
            self._call.began = monotonic_ms()
        if kill := self._agent.find_kill():
            self._refusal = kill
            return
        pause = SHORTEST_PAUSE_SECONDS
        try:
            while not self._is_decided():
                yield pause
                pause = min(1.2 * pause, LONGEST_PAUSE_SECONDS)
        finally:
            if self._call.awaited:
                with self._agent.judge.lock:
                    self._wallet.withdraw(self._call)

    def _is_decided(self) -> bool:
        agent, judge, call = self._agent, self._agent.judge, self._call
        if call.awaited and (kill := agent.find_kill()):
            self._refusal = kill
            return True
        with judge.lock:
            budgets = judge.headroom(call.spender)
            for budget in budgets if call.nanos else ():
                reserved = judge.reserved[budget.account]
                if finding := shortfall(budget, reserved, call.nanos, agent.local.next_id()):
                    self._refusal = agent.own_block(finding)
                    return True
            leased = judge.leased(budgets, agent.local)
            if call.nanos and not leased and monotonic_ms() < judge.awaits_policy_until:
                return False  # The pipeline's policy may have a limit that this guard's lacks.
            answer = self._wallet.admit(call, leased, monotonic_ms())
            if leased and (link := agent.runtime.link):
                link.leases.start()
                judge.wallet_changed.set()
            if isinstance(answer, Denial):
                self._refusal = agent.own_block(unleased(answer, call.nanos, agent.local.next_id()))
            elif answer and call.nanos:
                self._accounts = [budget.account for budget in budgets]
                judge.reserved.update(dict.fromkeys(self._accounts, call.nanos))
            return bool(answer)
