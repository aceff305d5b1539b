"""What a report holds. Times are milliseconds here, and ISO 8601 in JSON."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from loopwarden.archive.incidents import Incident
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.times import format_instant, parse_instant

_encoder = msgspec.json.Encoder(decimal_format="number")
_decoder = msgspec.json.Decoder(float_hook=Decimal)


class RuleCount(msgspec.Struct, frozen=True):
    """A rule's incidents. The enforced ones are counted by their worst action."""

    rule: str
    incidents: int
    warned: int
    blocked: int
    killed: int
    shadow: int
    standing: int
    recorded: int = 0
    """How many of them are about recordings, which nobody was stopped in."""


class BudgetUse(msgspec.Struct, frozen=True):
    """`name` is the agent type, run or label value; null in a fleet's or the global budget."""

    budget: str
    per: str
    fleet: str | None
    name: str | None
    window: str
    mode: str
    spent_usd: Decimal
    limit_usd: Decimal
    burn_usd_per_hour: Decimal
    """0 for recordings, and once its runs have `ended`."""
    advisory: bool = False
    """The policy sets no limit, so reaching this one only warns a person."""
    recorded: bool = False
    """It is what recordings spent, which stops no live run."""
    apart: bool = False
    """Of a budget that fleets share, it is the account of those in shadow."""
    as_of: int | None = None
    """Where its window ends."""
    since: int | None = None
    """Where its window begins."""
    cleared: int | None = None
    """What arrived before this doesn't count, since a lift forgave it or the budget was off."""
    ended: bool = False
    """The runs that spent from it lately have all ended."""

    @property
    def caveat(self) -> str | None:
        """Why it stops nobody, if it doesn't."""
        notes = ["recordings"] * self.recorded + ["advisory"] * self.advisory
        return ", ".join(notes + ["shadow"] * (self.mode == "shadow")) or None


class Estimate(msgspec.Struct, frozen=True):
    usd: Decimal
    kills: int
    method: str


class FleetReport(msgspec.Struct, frozen=True):
    as_of: int
    since: int | None
    spent_usd: Decimal
    rules: list[RuleCount]
    latest: list[Incident]
    budgets: list[BudgetUse]
    avoided: Estimate
    recordings: list[str] = []
    """Those of the `latest` incidents that are about recordings, by id."""

    def to_json(self) -> bytes:
        fields = msgspec.to_builtins(self, builtin_types=(Decimal,))
        return _encoder.encode(_with_times(fields, format_instant))

    @classmethod
    def from_json(cls, raw: bytes) -> "FleetReport":
        try:
            return msgspec.convert(_with_times(_decoder.decode(raw), parse_instant), cls)
        except (ValueError, KeyError, TypeError) as error:
            raise LoopwardenError(f"the answer is not a report: {error}") from None


def _with_times(fields: dict[str, Any], convert: Callable[[Any], object]) -> dict[str, Any]:
    times = [(fields, "as_of"), (fields, "since")]
    times += [(incident, name) for incident in fields["latest"] for name in ("first_ts", "last_ts")]
    times += [(use, name) for use in fields["budgets"] for name in ("as_of", "since", "cleared")]
    for holder, name in times:
        if holder.get(name) is not None:
            holder[name] = convert(holder[name])
    return fields
