"""One call of a tool or a model: admitted, perhaps approved, run, and charged however it ends."""

from collections import Counter
from contextlib import suppress
from typing import Any, NoReturn, Self

from loopwarden.detect import denied
from loopwarden.guard.admission import Admission
from loopwarden.guard.errors import outranks_kill, signals_in
from loopwarden.guard.scope import AgentScope, Block
from loopwarden.guard.values import UNSET, as_cost, as_delay, as_error, as_result, mcp_failure
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.event import ESTIMATED, Event, reply_status
from loopwarden.model.metering import Meter, estimate_input
from loopwarden.model.money import to_nanos
from loopwarden.model.parse import parse_event
from loopwarden.model.providers import provider_id
from loopwarden.model.usage import read_usage
from loopwarden.model.verdict import Verdict
from loopwarden.policy.prices import charge, has_price


class _GuardedCall(Block):
    running = False
    _admission: Admission | None = None

    def __init__(self, agent: AgentScope) -> None:
        self.agent, self.runtime = agent, agent.runtime

    def enter(self) -> None:
        self._cancel_scope = self.agent.watch()

    def _release(self) -> bool:
        """Call it under the lock. False if the call has ended already."""
        was_running, self.running = self.running, False
        if self._admission:
            self._admission.release()
        return was_running


class ToolCall(_GuardedCall):
    """Set `result`, or `error` for a failure that raises nothing."""

    error: object = None
    retry_after: float | None = None
    cost_usd: float | None = None
    _result: object = UNSET
    _ref: str | None = None
    _key = 0
    """Under `max_calls`, while it is in flight."""

    def __init__(self, agent: AgentScope, tool: str, args: str | None, reserve_usd: float | None):
        super().__init__(agent)
        self.tool, self._args, self._reserve_usd = tool, args, as_cost(reserve_usd)

    @property
    def result(self) -> Any:
        return None if self._result is UNSET else self._result

    @result.setter
    def result(self, result: object) -> None:
        self._result = result

    def start(self) -> Self:
        if request := self._admit():
            try:
                denial = self.runtime.approvals.ask(request, self.agent.check)
            except BaseException:
                self._report_refusal()
                raise
            self._take_answer(denial)
        admission = self._ask_budgets()
        return self._begin(admission.wait() if admission else None)

    async def astart(self) -> Self:
        await self.runtime.aget_ready()
        if request := self._admit():
            self.enter()
            try:
                denial = await self.runtime.approvals.aask(request)
            except BaseException as error:
                self._report_refusal()
                self.agent.after_block(error, self.unwatch(error))
                raise
            self.unwatch(None)
            self._take_answer(denial)
        admission = self._ask_budgets()
        return self._begin(await admission.await_() if admission else None)

    def end(
        self, result: object = UNSET, *, error: object = None, retry_after: float | None = None
    ) -> None:
        result = self._result if result is UNSET else result
        error = self.error if error is None else error
        if error is None and (error := mcp_failure(result)):
            result = UNSET
        self._finish(
            Event(
                kind="tool_call",
                result=as_result(result),
                error=as_error(error),
                retry_after=as_delay(
                    self.retry_after if retry_after is None else retry_after, error
                ),
            )
        )

    def abandon(self) -> None:
        """End it as neither a success nor a failure."""
        self._finish(Event(kind="tool_call", status="cancelled"))

    def reserve(self, usd: float | None) -> Admission | None:
        """For one that began before its cost was known. Give `go_on` what comes of the wait."""
        if not usd:
            return None
        if self._admission:
            with self.agent.judge.lock:
                self._admission.release()
        self._reserve_usd = usd
        return self._ask_budgets()

    def go_on(self, refusal: Verdict | None) -> None:
        self.agent.check()
        if refusal:
            self._refuse(refusal)

    def _admit(self) -> Event | None:
        """Raise unless the call may run. Returns the request, if a person has to be asked."""
        self._check()
        if not self.agent.judge.settings.needs_approval(self.tool):
            return None
        request = Event(kind="approval_request", tool=self.tool, args=self._args)
        self._ref = self.agent.address(request).id
        return request

    def _check(self) -> None:
        self.agent.check_call()
        if verdict := self.agent.call_block(self.tool, self._args, bool(self._reserve_usd)):
            self._refuse(verdict)
        if verdict := self.agent.call_limit(self.tool, self._args)[1]:
            self._refuse(verdict)

    def _claim_key(self) -> None:
        """Checked and counted in one step, so that two threads can't both have the last call."""
        agent, judge = self.agent, self.agent.judge
        if self.tool not in judge.settings.tools:
            return
        with judge.lock:
            key, verdict = agent.call_limit(self.tool, self._args)
            if key and not verdict:
                self._key = key
                judge.running.setdefault(agent.local.name, Counter())[key] += 1
        if verdict:
            self._refuse(verdict)

    def _release_key(self) -> None:
        running, run = self.agent.judge.running, self.agent.local.name
        running[run] -= Counter([self._key])
        if not running[run]:
            del running[run]
        self._key = 0

    def _take_answer(self, denial: str | None) -> None:
        if denial is None:
            self._check()
            return
        finding = denied(self.tool, self._args, denial, self._ref or "")
        self._refuse(self.agent.own_block(finding))

    def _ask_budgets(self) -> Admission | None:
        agent = self.agent
        if self._reserve_usd or (agent.has_spent and not agent.asks_ahead):
            self._admission = agent.admission(to_nanos(self._reserve_usd or 0))
        return self._admission

    def _begin(self, refusal: Verdict | None) -> Self:
        agent = self.agent
        if refusal:
            self._refuse(refusal)
        self._claim_key()
        start = Event(kind="tool_start", tool=self.tool, args=self._args, ref=self._ref)
        agent.judge.defer_start(agent.address(start))
        if self._ref:  # It ties the call to its approval.
            agent.judge.flush_start()
        self._ref, self.running = start.id, True
        if agent.find_kill():
            self._finish(Event(kind="tool_call", status="refused"))
            agent.check()
        return self

    def _refuse(self, verdict: Verdict) -> NoReturn:
        self._report_refusal()
        self.agent.refuse(verdict)

    def _report_refusal(self) -> None:
        self.running = True
        self._finish(Event(kind="tool_call", status="refused"))

    def _finish(self, event: Event) -> None:
        event.tool, event.args, event.ref = self.tool, self._args, self._ref
        with self.agent.judge.lock:
            if self._key:
                self._release_key()
            if self._release():
                event.cost_usd = as_cost(self.cost_usd)
                ran = not event.error and event.status != "refused"
                if self._reserve_usd and event.cost_usd is None and ran:
                    event.cost_usd, event.extra = self._reserve_usd, {ESTIMATED: "true"}
                self.agent.record_step(event)

    def leave(self, error: BaseException | None) -> None:
        cancelled_for = self.unwatch(error)
        if error is None:
            self.end()
        elif outranks_kill(error) or self.agent.find_kill():
            self.abandon()
        else:
            self.end(error=next((signal.killed for signal in signals_in(error)), error))
        self.agent.after_block(error, cancelled_for)


class ModelCall(_GuardedCall):
    def __init__(
        self,
        agent: AgentScope,
        model: str | None,
        input_tokens: int | None,
        max_output_tokens: int | None,
        reserve_usd: float | None,
        provider: object = None,
        request: object = None,
    ) -> None:
        super().__init__(agent)
        if input_tokens is None and request is not None:
            input_tokens = estimate_input(request)  # Now, as the caller may add the reply to it.
        self._worst = _usage(
            model=model,
            provider=provider_id(provider),
            input_tokens=input_tokens,
            output_tokens=max_output_tokens,
        )
        self._worst.cost_usd = as_cost(reserve_usd)
        self._meter = Meter(provider=self._worst.provider)
        self._renamed = False

    def start(self) -> Self:
        admission = self._ask_budgets()
        return self._begin(admission.wait() if admission else None)

    async def astart(self) -> Self:
        await self.runtime.aget_ready()
        admission = self._ask_budgets()
        return self._begin(await admission.await_() if admission else None)

    def _ask_budgets(self) -> Admission | None:
        agent, worst = self.agent, self._worst
        agent.check_known_stops()
        reserves = worst.cost_usd is not None or worst.output_tokens is not None
        self._admission = agent.admission(charge(worst, agent.judge.settings)[0] if reserves else 0)
        return self._admission

    def _begin(self, refusal: Verdict | None) -> Self:
        if refusal:
            self.agent.refuse(refusal)
        self.running = True
        return self

    def streamed(self, text: object) -> None:
        """Count a provider's chunk, or a piece of text. Raises if the agent is killed."""
        self._meter.feed(text)
        self.agent.check()

    def usage(
        self,
        usage: object = None,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        cost_usd: float | None = None,
        model: str | None = None,
        text: str | None = None,
        finish_reason: str | None = None,
    ) -> None:
        """The provider's reply or its usage, or the counts. A later call replaces what it gives."""
        given = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
            "cost_usd": cost_usd,
            "model": model,
            "text": text,
            "status": reply_status(finish_reason),
        }
        fields = reported_usage(usage, self._worst.provider, given)
        _usage(**fields)
        self._meter.count(usage if "output_tokens" not in fields else None)
        self._meter.report(fields)
        self._renamed |= model is not None

    def end(self, error: object = None) -> None:
        aborted = isinstance(error, BaseException) and (outranks_kill(error) or signals_in(error))
        meter, worst = self._meter, self._worst
        failure = None if aborted else as_error(error)
        # A request that failed before its first token isn't billed.
        is_billed = meter.generated or not failure
        fields = (
            meter.fields(worst.input_tokens, error is not None) if is_billed else meter.reported
        )
        event = _usage(**{"model": worst.model, "provider": worst.provider, **fields})
        # A reply's name for the model may be one that the policy or the provider's list lacks.
        replied = event.model != worst.model and not self._renamed
        if replied and has_price(worst, self.agent.judge.settings):
            event.model = worst.model
        event.error = failure
        event.status = "cancelled" if aborted else event.status
        counts = (event.input_tokens, event.output_tokens, event.usage_details, event.cost_usd)
        if is_billed and worst.cost_usd is not None and all(count is None for count in counts):
            event.cost_usd, event.extra = worst.cost_usd, {ESTIMATED: "true"}
        charge(event, self.agent.judge.settings)  # The first one loads prices: not under the lock.
        with self.agent.judge.lock:
            if self._release():
                self.agent.record_step(event)

    def leave(self, error: BaseException | None) -> None:
        cancelled_for = self.unwatch(error)
        self.end(error)
        self.agent.after_block(error, cancelled_for)


def reported_usage(usage: object, provider: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """An event's fields. What the caller has `given` by name wins over the provider's `usage`."""
    if isinstance(usage, str | bytes | int | float | list | tuple):
        raise BadRecord(f"must be a provider's reply or its usage, not {quoted(usage)}", "usage")
    raw = getattr(usage, "http_response", None)
    if raw is not None:  # The SDKs' `with_raw_response`.
        with suppress(ValueError, RuntimeError):  # A stream has no body to read yet.
            usage = raw.json()
    read = {} if usage is None else read_usage(usage, provider)
    return read | {name: value for name, value in given.items() if value is not None}


def _usage(**fields: object) -> Event:
    return parse_event({"kind": "llm_call", **fields})
