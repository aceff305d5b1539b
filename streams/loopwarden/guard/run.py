"""Runs and their agents, as a program uses them."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from itertools import count
from typing import Any, Self

from loopwarden.detect import MAX_AGENTS, fingerprint, plan_hash
from loopwarden.guard.calls import ModelCall, ToolCall, reported_usage
from loopwarden.guard.cancellation import CancelScope, current_task
from loopwarden.guard.errors import Killed, outranks_kill, signals_in
from loopwarden.guard.local_run import LocalRun
from loopwarden.guard.report import Report
from loopwarden.guard.runtime import Runtime
from loopwarden.guard.scope import AgentScope, Scope
from loopwarden.guard.values import (
    UNSET,
    as_args,
    as_error,
    as_json,
    as_name,
    as_result,
    as_text,
    as_tool_name,
    field_at,
    mcp_failure,
)
from loopwarden.guard.waits import HoldBlock, WaitBlock
from loopwarden.model.bounded import trim
from loopwarden.model.coverage import Act
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.event import DEFAULT, MAIN_AGENT, Event, reply_status
from loopwarden.model.metering import Meter
from loopwarden.model.parse import parse_event
from loopwarden.model.providers import provider_id
from loopwarden.model.traits import traits_of
from loopwarden.model.verdict import Verdict
from loopwarden.policy.prices import is_priced_by_policy
from loopwarden.wire.senders import HARNESS

_entered: ContextVar[tuple[tuple[Run, Agent | None], ...]] = ContextVar("loopwarden", default=())
"""The runs and agents whose `with` blocks the current thread or task is in."""


def innermost(guard: object) -> tuple[Run | None, Agent | None]:
    ours = (block for block in reversed(_entered.get()) if block[0].guard is guard)
    return next(ours, (None, None))


def _exit_context(run: Run, agent: Agent | None) -> None:
    """Unlike resetting a token, this does no harm in another context or out of order."""
    blocks = _entered.get()
    for index in reversed(range(len(blocks))):
        if blocks[index] == (run, agent):
            _entered.set(blocks[:index] + blocks[index + 1 :])
            return


class Run(Scope):
    """One task, with all the agents that work on it."""

    def __init__(self, guard: object, runtime: Runtime, name: str, join: bool, spans: bool) -> None:
        name = as_name(name, "a run's name")
        # The run `default` has no beginning or end, and each of its agents is judged alone.
        local = LocalRun(runtime.judge.fleet, name, join or name == DEFAULT, spans or join)
        super().__init__(runtime, local, name, None)
        self.guard = guard
        """Its threads end when nothing refers to it any more."""
        self.agents: dict[str, Agent] = {}
        self.conversations: object = None
        """Those of the guarded clients that were used inside its block."""
        self._ended = False
        self._end: Verdict | str | None = None

    def agent(
        self, name: str = MAIN_AGENT, *, agent_type: str | None = None, parent: str | None = None
    ) -> Agent:
        """The agent of this name. `parent` is for one that another process has started."""
        if found := self.agents.get(name):
            return found
        name = as_name(name, "an agent's name")
        with self.judge.lock:
            outer = self.agent(parent) if parent else self
            return self.agents.get(name) or Agent(self, name, agent_type, outer)

    def label(self, /, **labels: object) -> None:
        self.add_labels(labels)
        if self.local.started:
            self.judge.refresh(self.local)
            self._record(Event(kind="custom", name="labels"))

    def add_labels(self, labels: Mapping[str, object]) -> None:
        with self.judge.lock:
            event = parse_event({"kind": "custom", "labels": {**self.local.labels, **labels}})
            self.local.labels, self.local.labels_sent = event.labels or {}, False

    def start(self) -> Self:
        self.runtime.get_ready()
        with self.judge.lock:
            if not self.local.started:
                self.local.started = True
                self.judge.open(self.local)
                if not self.local.joined:
                    self._record(Event(kind="run_start", data='{"listens":true}'))
        return self

    def end(self, error: object = None) -> None:
        own = error.verdict if isinstance(error, Killed) and error.report.run == self.name else None
        self._finish(self.find_kill() or own, error)

    def report(self) -> Report:
        end = self.find_kill() or self._end
        with self.judge.lock:
            return self.totals.report(self.name, None, end, self.judge.privacy.clean)

    def top_agents(self) -> list[Agent]:
        roles = self.judge.settings.agents
        return [
            agent
            for agent in list(self.agents.values())
            if agent.outer is self
            and not (agent.name in roles.people or agent.name in roles.machinery)
        ]

    def enter(self) -> None:
        self.is_block = True
        _entered.set((*_entered.get(), (self, None)))
        self._cancel_scope = self.watch()

    def leave(self, error: BaseException | None) -> None:
        _exit_context(self, None)
        cancelled_for, signals = self.unwatch(error), signals_in(error)
        own = [signal.verdict for signal in signals if signal.killed.report.run == self.name]
        verdict = cancelled_for or self.find_kill() or next(iter(own), None) or self._kill_of_all()
        killed = self._obey_kill(verdict) if verdict else None
        self._finish(verdict, error)
        if killed and len(own) == len(signals) and not outranks_kill(error, cancelled_for):
            raise killed from error

    def _finish(self, kill: Verdict | None, error: object) -> None:
        with self.judge.lock:
            if self._ended or not self.local.started:
                return
            self._ended, self._end = True, kill or as_error(error)
            if kill:
                self.ack(kill)
            if not self.local.joined:
                status = "killed" if kill else "error" if error else "ok"
                self._record(Event(kind="run_end", status=status))
                self.judge.retire(self.name)

    def _record(self, event: Event) -> None:
        event.agent = HARNESS
        self.judge.record(self.local.address(event))

    def _kill_of_all(self) -> Verdict | None:
        """Nobody is left alive, and the caller hasn't been given a `Killed` for it."""
        verdicts = [None if agent.reported else agent.find_kill() for agent in self.top_agents()]
        return verdicts[0] if verdicts and all(verdicts) else None


class Agent(AgentScope):
    """Once the agent is killed, whatever would have it do more raises."""

    def __init__(self, run: Run, name: str, agent_type: str | None, outer: Scope) -> None:
        """Call it under the lock."""
        super().__init__(run.runtime, run.local, name, outer)
        self.run, self.holders = run, {}
        self.agent_type = None if agent_type is None else as_name(agent_type, "an agent's type")
        self.first_objects: dict[str, int] = {}
        """By tool that is a method, the number of the object that it was first called on."""
        self.reported = False
        """Its `with` block has ended in `Killed`."""
        self._alive = self.ended = False
        self._blocks: list[tuple[object, CancelScope | None]] = []
        run.agents[name] = self
        trim(run.agents, MAX_AGENTS)

    def plan(self, text: str) -> None:
        written = as_text(text) or ""
        self.check()
        self.record_step(Event(kind="plan", text=written))
        self.check()
        if self.local.stops:
            plan = Act("plan", self.name, subject=fingerprint(plan_hash(written)))
            if verdict := self.find_block(plan):
                self.refuse(verdict)

    def tool(self, name: str, args: object = None, *, reserve_usd: float | None = None) -> ToolCall:
        return ToolCall(self, as_tool_name(name), as_args(args), reserve_usd)

    def tool_call(
        self,
        name: str,
        args: object = None,
        *,
        result: object = UNSET,
        error: object = None,
        status: str | None = None,
        id: str | None = None,
    ) -> None:
        """Report a call that has happened already."""
        event = parse_event({"kind": "tool_call", "status": status, "id": id})
        event.tool, event.args = as_tool_name(name), as_args(args)
        if error is None and (error := mcp_failure(result)):
            result = UNSET
        event.result, event.error = as_result(result), as_error(error)
        self.stops()
        self.record_step(event)
        self.check()

    def refusal(self, name: str, args: object = None) -> Verdict | None:
        """The verdict that would refuse this call. Nothing is reported."""
        tool, text = as_tool_name(name), as_args(args)
        stop = self.find_kill() or self.call_block(tool, text, False)
        return stop or self.call_limit(tool, text)[1]

    def model_call(
        self,
        model: str | None = None,
        *,
        input_tokens: int | None = None,
        max_output_tokens: int | None = None,
        reserve_usd: float | None = None,
        provider: object = None,
        request: object = None,
    ) -> ModelCall:
        """With `max_output_tokens` or `reserve_usd`, the worst case is set aside until it ends.

        `provider` is a name or a base URL. `request` is what is sent, to estimate `input_tokens`.
        """
        return ModelCall(
            self, model, input_tokens, max_output_tokens, reserve_usd, provider, request
        )

    def llm_call(
        self,
        model: str | None = None,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        cost_usd: float | None = None,
        text: str | None = None,
        error: object = None,
        id: str | None = None,
        finish_reason: str | None = None,
        provider: object = None,
        usage: object = None,
        request: object = None,
        reply: object = None,
    ) -> None:
        """Report a model call that has happened already. It is charged even if this raises.

        `usage` is the provider's reply or its usage. What it lacks is estimated from `request`
        and `reply`.
        """
        billed_by = provider_id(provider)
        given = {
            "model": model,
            "provider": billed_by,
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "cost_usd": cost_usd,
        }
        fields = reported_usage(usage, billed_by, given)
        if is_priced_by_policy(fields.get("model"), billed_by, self.judge.settings):
            fields["cost_usd"] = cost_usd  # A framework knows only the list price.
        # Without a model there is no price, and an estimate would be made-up spend.
        if fields.get("model") and not (fields.get("input_tokens") and fields.get("output_tokens")):
            meter = Meter(request)
            meter.count(usage if reply is None else reply)
            meter.report(fields)
            fields = meter.fields() if meter.generated or not error else fields
        event = parse_event({"kind": "llm_call", "id": id, **fields})
        event.text, event.error = text and as_text(text), as_error(error)
        event.status = reply_status(finish_reason)
        overrun = self.budget_block()
        if self.has_spent and not (overrun or self.asks_ahead):
            overrun = self.lease_block()
        self.record_step(event)
        self.check()
        if overrun and not self.asks_ahead:
            self.refuse(overrun)

    def message(self, to: str | Agent | None, text: object, *, to_run: str | None = None) -> None:
        self._do(Event(kind="message", text=as_text(text), **self._other(to, to_run)))

    def handoff(self, to: str | Agent, text: object = None, *, to_run: str | None = None) -> None:
        task = None if text is None else as_text(text)
        self._do(Event(kind="handoff", text=task, **self._other(to, to_run)))

    def accept(self) -> None:
        """Take on what was handed to this agent."""
        self._do(Event(kind="handoff_accept"))

    def heartbeat(self) -> None:
        self._do(Event(kind="heartbeat"))

    def custom(self, name: str, data: Mapping[str, object] | None = None) -> None:
        self._do(Event(kind="custom", name=as_name(name, "name"), data=as_json(data)))

    def snapshot(self, state: object, *fields: str, name: str | None = None) -> None:
        """Record these keys or attributes of `state`, and nothing else. "a.b" reaches inside."""
        if not fields:
            raise LoopwardenError("a snapshot needs the names of the fields to keep")
        chosen = {
            field: value for field in fields if (value := field_at(state, field)) is not UNSET
        }
        self._do(Event(kind="snapshot", name=name and as_name(name, "name"), data=as_json(chosen)))

    def wait(
        self,
        to: str | Agent | None = None,
        *,
        to_run: str | None = None,
        resource: str | None = None,
    ) -> WaitBlock:
        if to is None and resource is None:
            raise LoopwardenError("a wait needs `to` or `resource`")
        other = self._other(to, to_run)
        resource = None if resource is None else as_name(resource, "resource")
        return WaitBlock(self, other["to"], other["to_run"], resource)

    def holding(self, resource: str) -> HoldBlock:
        return HoldBlock(self, as_name(resource, "resource"))

    def acquire(self, resource: str) -> None:
        self.holding(resource).start()

    def release(self, resource: str) -> None:
        self.holding(resource).end()

    def spawn(self, name: str, *, agent_type: str | None = None) -> Agent:
        """A sub-agent. If one of this name is at work or a rule killed it, this is `name#2`."""
        self.check()
        name, run = as_name(name, "an agent's name"), self.run
        with self.judge.lock:
            dead = {
                v.agent for v in self.stops() if v.action == "kill" and not traits_of(v).by_person
            }
            for number in count(1):
                free = name if number == 1 else f"{name}#{number}"
                taken = run.agents.get(free)
                if free in dead or free in self.lineage:
                    continue
                if not taken or taken.ended:
                    break
            agent_type = agent_type or (None if free == name else name)
            return Agent(run, free, agent_type, self)

    def start(self) -> Self:
        if self._alive:
            return self
        try:
            self.check()
            self._alive, self.ended = True, False
            self._do(Event(kind="agent_start"))
        except BaseException as error:
            self.ended = True
            self._contain(error, None)
            raise
        return self

    def end(self, error: object = None) -> None:
        status = "killed" if self.find_kill() else "error" if error else "ok"
        with self.judge.lock:
            if not self.ended:
                self._alive, self.ended = False, True
                self.record(Event(kind="agent_end", status=status))

    def enter(self) -> None:
        _entered.set((*_entered.get(), (self.run, self)))
        self.is_block = True
        with self.judge.lock:
            self._blocks.append((current_task(), self.watch()))

    def leave(self, error: BaseException | None) -> None:
        """Several threads or tasks may be in it at once. The last to leave ends the agent."""
        _exit_context(self.run, self)
        with self.judge.lock:
            task, blocks = current_task(), self._blocks
            own = [index for index, (owner, _) in enumerate(blocks) if owner is task]
            watch = blocks.pop(own[-1] if own else -1)[1]
            cancelled_for = watch.close(error) if watch else None
            last = not blocks
        if last:
            self.end(error)
            self._contain(error, cancelled_for)
        self.after_block(error, cancelled_for)

    def _contain(self, error: BaseException | None, cancelled_for: Verdict | None) -> None:
        """A kill of this very agent goes no further than its block."""
        kill = self.find_kill()
        if not kill or self.target_of(kill) is not self or outranks_kill(error, cancelled_for):
            return
        if all(signal.killed.report.run == self.run.name for signal in signals_in(error)):
            self.reported = True
            raise self._obey_kill(kill) from error

    def _do(self, event: Event) -> None:
        self.check()
        self.record(event)
        self.check()

    def _other(self, to: str | Agent | None, to_run: str | None) -> dict[str, Any]:
        if isinstance(to, Agent):
            to_run = to_run or (None if to.run is self.run else to.run.name)
            to = to.name
        return {
            "to": None if to is None else as_name(to, "to"),
            "to_run": None if to_run is None else as_name(to_run, "to_run"),
        }
