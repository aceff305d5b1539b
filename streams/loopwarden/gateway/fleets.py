"""A guard for each fleet that requests name."""

from collections.abc import Callable, Iterator

from loopwarden.detect import may_stop
from loopwarden.gateway.conversations import Conversations
from loopwarden.guard.guard import Guard, runtime_of
from loopwarden.model.errors import LoopwardenError, quoted

MAX_FLEETS = 64


class FleetGuards:
    def __init__(
        self,
        guard: Guard,
        guard_for: Callable[[str], Guard] | None,
        begin: Callable[[Guard], Conversations],
    ) -> None:
        """`guard_for` makes the guards of other fleets, which `close` closes."""
        self.own, self._guard_for, self._begin = begin(guard), guard_for, begin
        self._others: dict[str, Conversations] = {}

    def __iter__(self) -> Iterator[Conversations]:
        return iter([self.own, *self._others.values()])

    async def get(self, fleet: str | None) -> Conversations:
        if fleet is None or fleet == self.own.guard.fleet or self.own.only:
            return self.own
        if fleet not in self._others:
            self._others[fleet] = self._begin(self._new_guard(fleet))
        await runtime_of(self._others[fleet].guard).aget_ready()
        return self._others[fleet]

    def _new_guard(self, fleet: str) -> Guard:
        own = self.own.guard
        if self._guard_for is None:
            raise LoopwardenError(f"this gateway serves only the fleet {quoted(own.fleet)}")
        if len(self._others) + 1 >= MAX_FLEETS:
            raise LoopwardenError(f"a gateway serves up to {MAX_FLEETS} fleets")
        if budget := _uncounted_budget(own):
            raise LoopwardenError(
                f"the budget {quoted(budget)} spans fleets, and a gateway without --url counts "
                f"each fleet apart; give it --url, or use only the fleet {quoted(own.fleet)}"
            )
        return self._guard_for(fleet)

    def close(self) -> None:
        for conversations in self:
            conversations.close()
        for conversations in self._others.values():
            conversations.guard.close()


def _uncounted_budget(guard: Guard) -> str | None:
    """One that spans fleets, if there is no pipeline to add up their guards' spend."""
    judge = runtime_of(guard).judge
    budgets = judge.settings.budgets.items() if judge.buffer is None else ()
    for name, budget in budgets:
        spans_fleets = budget.per.partition(":")[0] in ("global", "label")
        if spans_fleets and may_stop(budget, next(iter(budget.overrides), "")):
            return name
    return None
