"""The entry to the guard. The rules load with the first `Guard`, so that importing is quick."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

from loopwarden.model.errors import LoopwardenError

if TYPE_CHECKING:
    from loopwarden.guard.approvals import Approver
    from loopwarden.guard.privacy import Content, Redact
    from loopwarden.guard.run import Agent, Run
    from loopwarden.guard.runtime import Runtime, Traffic
    from loopwarden.model.event import Event
    from loopwarden.model.verdict import Verdict
    from loopwarden.policy.schema import Policy

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound="Traffic")


class Guard:
    """Judges the agents of one fleet in this process. Make one, and share it among threads.

    With a `url` it also sends their events to the pipeline, and takes its verdicts and its policy;
    `policy` then applies only until the pipeline has answered. `budget_usd` limits each run,
    whatever the policy says.
    """

    def __init__(
        self,
        fleet: str = "default",
        *,
        url: str | None = None,
        token: str | None = None,
        namespace: str | None = None,
        policy: str | os.PathLike[str] | Policy | None = None,
        budget_usd: float | None = None,
        content: Content = "full",
        redact: Redact = True,
        fail_closed: bool = False,
        approver: Approver | None = None,
        approval_timeout: float = 900.0,
        on_event: Callable[[Event], object] | None = None,
        on_verdict: Callable[[Verdict], object] | None = None,
    ) -> None:
        from loopwarden.guard.approvals import Approvals
        from loopwarden.guard.judge import LocalJudge
        from loopwarden.guard.privacy import Privacy
        from loopwarden.guard.runtime import Runtime
        from loopwarden.guard.values import as_fleet, as_policy

        self.fleet = as_fleet(fleet)
        url = os.environ.get("LOOPWARDEN_URL") if url is None else url
        namespace = namespace or os.environ.get("LOOPWARDEN_NAMESPACE") or "loopwarden"
        if fail_closed and not url:
            raise LoopwardenError("fail_closed needs a url, or every call would be refused")
        if not 0 < approval_timeout < math.inf:
            raise LoopwardenError("approval_timeout must be a positive number of seconds")
        if budget_usd is not None and not 0 < budget_usd < math.inf:
            raise LoopwardenError("a budget must be a positive number of US dollars")
        privacy = Privacy(content, redact)
        judge = LocalJudge(self.fleet, as_policy(policy), privacy, bool(url), budget_usd)
        judge.on_event, judge.on_verdict = on_event, on_verdict
        approvals = Approvals(judge, approver, approval_timeout)
        address = (url, namespace, token) if url else None
        self._runtime = Runtime(judge, approvals, address, fail_closed)
        self._default_run: Run | None = None
        self._traffic: Traffic | None = None
        weakref.finalize(self, self._runtime.abandon)

    def run(
        self,
        name: str | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        join: bool = False,
        spans_processes: bool = False,
    ) -> Run:
        """A run that begins afresh or, with `join`, one that somebody else begins and ends."""
        from loopwarden.guard.run import Run

        if join and name is None:
            raise LoopwardenError("joining a run needs its name")
        name = os.urandom(8).hex() if name is None else name
        run = Run(self, self._runtime, name, join, spans_processes)
        if labels:
            run.add_labels(labels)
        return run

    @overload
    def tool(self, function: F, /) -> F: ...

    @overload
    def tool(
        self, name: str | None = None, *, reserve_usd: float | None = None
    ) -> Callable[[F], F]: ...

    def tool(self, name: Any = None, *, reserve_usd: float | None = None) -> Any:
        """Decorate a function, so that each call is the current agent's tool call."""
        from loopwarden.guard.decorator import guarded

        if callable(name):
            return guarded(name, None, reserve_usd, self._some_agent, self._runtime)
        return lambda function: guarded(
            function, name, reserve_usd, self._some_agent, self._runtime
        )

    def current_run(self) -> Run | None:
        from loopwarden.guard.run import innermost

        return innermost(self)[0]

    def current_agent(self) -> Agent | None:
        """The one whose `with` block this is, or else the current run's first."""
        from loopwarden.guard.run import innermost

        run, agent = innermost(self)
        if run and not agent:
            return next(iter(run.top_agents()), None) or run.agent()
        return agent

    @property
    def dropped(self) -> int:
        """How many events will never reach the pipeline."""
        buffer = self._runtime.judge.buffer
        return buffer.dropped if buffer else 0

    def flush(self, timeout: float = 5.0) -> bool:
        """Wait until the events so far are sent. False if the time ran out."""
        return self._runtime.flush(timeout)

    def close(self) -> None:
        """Flush, and end the guard's threads. This happens at exit too."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self._runtime.aget_ready()
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    def _some_agent(self) -> Agent:
        if agent := self.current_agent():
            return agent
        from loopwarden.guard.decorator import current_reporter

        if (by := current_reporter.get()) and by.agent.run.guard is self and not by.ended:
            return by.agent
        with self._runtime.judge.lock:
            self._default_run = self._default_run or self.run("default")
        return self._default_run.agent()


def runtime_of(guard: Guard) -> Runtime:
    """For the gateway and the adapters. It is no part of the public API."""
    return guard._runtime


def traffic_of(guard: Guard, make: Callable[[Guard], T]) -> T:
    """A guard has one, however many clients it guards, and keeps it alive."""
    with guard._runtime.judge.lock:
        if guard._traffic is None:
            guard._traffic = make(guard)
            guard._runtime.traffic = weakref.ref(guard._traffic)
        return cast(T, guard._traffic)
