"""A model call that waits for room in its budgets, for callers that didn't choose its size."""

from collections import Counter
from contextvars import ContextVar

from loopwarden.detect import shortfall
from loopwarden.guard.admission import Admission
from loopwarden.guard.calls import ModelCall
from loopwarden.guard.scope import AgentScope
from loopwarden.model.clock import monotonic_ms
from loopwarden.model.event import Event
from loopwarden.model.metering import Meter
from loopwarden.model.money import to_nanos
from loopwarden.model.times import SECOND
from loopwarden.model.usage import Fields
from loopwarden.model.verdict import Verdict
from loopwarden.policy.prices import charge, is_priced_by_policy

MAX_BUDGET_WAIT = 3 * SECOND
"""With other processes, whose calls in flight can't be told from their spend."""
_begun_here = ContextVar[tuple["_Reservation", ...]]("loopwarden_reservations", default=())
"""Of the streams that this thread or task, or the one that started it, has yet to read."""


class _Reservation(Admission):
    """It takes `most`, or all that is left if that is at least `least`."""

    def __init__(self, agent: AgentScope, least: int, most: int) -> None:
        super().__init__(agent, most)
        self.judge = agent.judge
        self._least, self._most, self._asks_again = least, most, 0

    def _is_decided(self) -> bool:
        agent, judge, call = self._agent, self.judge, self._call
        if kill := agent.find_kill():
            self._refusal = kill
            return True
        if monotonic_ms() < self._asks_again:
            return False
        with judge.lock:
            budgets = judge.headroom(call.spender)
            left = min((budget.limit - budget.spent for budget in budgets), default=self._most)
            if not call.awaited:
                call.nanos = max(self._least, min(self._most, left))
            is_full = any(shortfall(b, judge.reserved[b.account], call.nanos, "") for b in budgets)
            if is_full and call.nanos <= left:
                self._free_own_streams()
                return False  # Calls in flight hold the money, and will return most of it.
            is_decided = super()._is_decided()
            refusal = self._refusal
            # Without a value, the pipeline hasn't answered.
            if not (refusal and refusal.value and refusal.limit) or call.nanos > left:
                return is_decided
            # Other processes have spent the money, or hold it for their calls.
            if call.nanos > self._least:
                free = call.nanos - to_nanos(max(refusal.value - refusal.limit, 0))
                self._most = free if self._least <= free < call.nanos else self._least
            elif monotonic_ms() - call.began < MAX_BUDGET_WAIT:
                self._asks_again = monotonic_ms() + SECOND
            else:
                return True
            self._refusal = None
            return False

    def _free_own_streams(self) -> None:
        """They can't end while their reader waits here. `grow` still holds them to the budget."""
        for earlier in _begun_here.get():
            if earlier is not self and earlier.judge is self.judge:
                earlier.release()


class QueuedCall(ModelCall):
    """`request` is read only if the reply has no usage."""

    def __init__(
        self, agent: AgentScope, model: str | None, provider: str | None, request: object
    ) -> None:
        super().__init__(agent, model, None, None, None, provider)
        self._meter = Meter(request, self._worst.provider)
        self._least = self._most = 0
        self._billed: Fields = {}
        self.is_watched = False
        """It is a stream that has reserved money, and whose growth is told to `grow`."""
        self._sure: Fields = {}
        self._so_far, self._beyond = Counter[str](), Counter[str]()
        """By account: what its stream has cost, and the part of that which wasn't reserved."""

    def reserve(self, least: Fields, most: Fields) -> None:
        """The tokens that have to fit, and the worst case, as an event's fields."""
        self._sure, self._least, self._most = least, self._cost(least), self._cost(most)

    def _cost(self, tokens: Fields) -> int:
        worst = self._worst
        event = Event(kind="llm_call", model=worst.model, provider=worst.provider, **tokens)
        return charge(event, self.agent.judge.settings)[0]

    def grow(self, output_tokens: int) -> Verdict | None:
        """Its stream has come this far. A block, if the streams under way have spent the rest.

        What other calls have only reserved is no reason to end one.
        """
        agent, judge = self.agent, self.agent.judge
        cost = self._cost({**self._sure, "output_tokens": output_tokens})
        with judge.lock:
            if not (self._admission and self.running):
                return None
            self._shrink()
            budgets, event = judge.headroom(agent.spender), agent.local.next_id()
            found = (shortfall(b, judge.streaming[b.account], cost, event) for b in budgets)
            finding = next(filter(None, found), None)
            accounts = [budget.account for budget in budgets]
            self._so_far.update(dict.fromkeys(accounts, cost))
            self._beyond.update(dict.fromkeys(accounts, max(cost - self._admission.nanos, 0)))
            judge.streaming += self._so_far
            judge.reserved += self._beyond
            return agent.own_block(finding) if finding else None

    def _shrink(self) -> None:
        if self._so_far:
            judge = self.agent.judge
            judge.streaming -= self._so_far
            judge.reserved -= self._beyond
            self._so_far, self._beyond = Counter(), Counter()

    def _release(self) -> bool:
        self._shrink()
        return super()._release()

    def _ask_budgets(self) -> Admission | None:
        self.agent.check_known_stops()
        if self._most:
            self._admission = made = _Reservation(self.agent, max(self._least, 1), self._most)
            if self.is_watched:
                _begun_here.set((*(one for one in _begun_here.get() if one.nanos), made))
        else:
            self._admission = self.agent.admission()
        return self._admission

    def replied(self, reply: Fields, **fields: object) -> None:
        """Unlike `usage`, it passes over counts that can't be read."""
        self._meter.feed(reply)
        self._meter.report(fields)
        self._meter.report(self._billed)

    def bill(
        self, usage: Fields, model: str | None, provider: str | None, cost_usd: float | None
    ) -> None:
        """These stand, whatever the reply says. The request may have named an alias."""
        if cost_usd and is_priced_by_policy(model, provider, self.agent.judge.settings):
            cost_usd = None  # A router knows only the list price.
        given = {"model": model, "provider": provider, "cost_usd": cost_usd}
        self._billed = {name: value for name, value in given.items() if value is not None}
        self._renamed = True
        self.replied(usage)
