"""The policy's sections, their keys and their defaults. `loading` reads them from TOML."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NewType

from loopwarden.model.times import DAY, HOUR, MINUTE, SECOND

Mode = Literal["enforce", "shadow", "off"]
Ceiling = Literal["warn", "block", "kill"]
Duration = NewType("Duration", int)
Share = NewType("Share", float)
Window = Duration | Literal["day", "month"]


def key(default: Any, about: str, *, newer: bool = False) -> Any:
    """A key of the policy file, with the line that explains it. 0.1.0 knows no `newer` one."""
    if isinstance(default, dict):
        return field(default_factory=dict, metadata={"about": about})
    return field(default=default, metadata={"about": about, "newer": newer})


@dataclass(frozen=True, slots=True)
class Rule:
    mode: Mode = key("enforce", "enforce, shadow (record only) or off")
    max_action: Ceiling = key("kill", "the most that this rule may do: warn, block or kill")


@dataclass(frozen=True, slots=True)
class RepeatedPlan(Rule):
    block_after: int = key(3, "block a plan that was stated this often with no progress")
    kill_after: int = key(5, "kill when it was stated this often")
    window: Duration = key(5 * MINUTE, "the sliding window in which statements count together")


@dataclass(frozen=True, slots=True)
class UselessRetry(Rule):
    warn_after: int = key(2, "warn when a call has failed the same way this often")
    block_after: int = key(3, "block the call at this many failures")
    kill_after: int = key(5, "kill at this many tries, refused ones included")
    window: Duration = key(5 * MINUTE, "failures count within it, or in an unbroken streak")
    block_for: Duration = key(5 * MINUTE, "how long a call is blocked")
    backoff: Duration = key(30 * SECOND, "the first block after a transient failure; it doubles")
    transient_for: Duration = key(HOUR, "how long tries that respect the blocks lead to no kill")


@dataclass(frozen=True, slots=True)
class MutualWait(Rule):
    confirm_after: Duration = key(2 * SECOND, "how long a cycle through several runs must last")
    kill_after: Duration = key(10 * SECOND, "kill the agent whose wait was refused after this")


@dataclass(frozen=True, slots=True)
class UnusualSpend(Rule):
    factor: int = key(4, "warn at this many times the usual busiest hour; half more in week one")
    min_usd: float = key(50.0, "an hour that costs less is never unusual")
    learn_for: Duration = key(DAY, "how long a fleet or an agent type is new, and not judged")


@dataclass(frozen=True, slots=True)
class UnpricedModel(Rule):
    input: float = key(5.0, "dollars charged per million input tokens of an unknown model")
    output: float = key(25.0, "dollars charged per million output tokens of an unknown model")


@dataclass(frozen=True, slots=True)
class RunLimit(Rule):
    max_steps: int | None = key(None, "tool calls or model calls that a run may make")
    max_duration: Duration | None = key(None, "how long a run may last")


@dataclass(frozen=True, slots=True)
class NoProgress(Rule):
    warn_after: int = key(4, "warn at this much doubt since the last progress")
    block_after: int = key(15, "block at this score of wasted steps")
    kill_after: int = key(30, "kill at this score")
    failure_block_after: int = key(15, "block a call whose error comes this often amid progress")
    block_for: Duration = key(5 * MINUTE, "how long a block lasts")
    text_repeats: int = key(10, "warn when one text repeats a passage this often")


@dataclass(frozen=True, slots=True)
class WastedSpend(Rule):
    limit_usd: float = key(10.0, "block an agent that has spent this on steps that added nothing")


@dataclass(frozen=True, slots=True)
class RepeatedRun(Rule):
    max_action: Ceiling = key("warn", "warn, or block to pause the agent type")
    warn_after: int = key(15, "runs of one agent type that add nothing, and keep no schedule")


@dataclass(frozen=True, slots=True)
class PingPong(Rule):
    warn_after: int = key(4, "warn after this many rounds with no progress")
    kill_after: int = key(5, "kill the run after this many rounds")


@dataclass(frozen=True, slots=True)
class LostHandoff(Rule):
    warn_after: Duration = key(MINUTE, "warn of a handoff that isn't accepted within this")


@dataclass(frozen=True, slots=True)
class Stalled(Rule):
    warn_after: Duration = key(15 * MINUTE, "warn after this much silence")
    kill_after: Duration = key(HOUR, "kill a silent agent that is in a call or is waited for")


@dataclass(frozen=True, slots=True)
class RunawaySpawn(Rule):
    warn_alive: int = key(100, "warn when more sub-agents than this are alive in a recursion")
    kill_alive: int = key(125, "kill the run when more than this are alive")
    warn_depth: int = key(5, "warn when sub-agents nest deeper than this")
    kill_depth: int = key(6, "kill the run when they nest deeper than this")
    after_end: Duration = key(MINUTE, "how long sub-agents may go on after their run or parent")
    warn_flat: int = key(800, "warn when more than this are alive with no recursion", newer=True)
    kill_flat: int = key(1000, "kill the run when more than this are alive so", newer=True)
    kill_descent: int = key(12, "the depth allowed while each level finds something", newer=True)


@dataclass(frozen=True, slots=True)
class RetryStorm(Rule):
    max_action: Ceiling = key("warn", "warn, or block to refuse the tool in the whole fleet")
    min_calls: int = key(20, "calls of a tool in the window before it is judged")
    min_runs: int = key(10, "runs that must see the same failure")
    failure_share: Share = key(0.5, "the share of the calls that the failure must exceed")
    window: Duration = key(2 * MINUTE, "the sliding window, and how long a block lasts")
    runs_in_a_row: int = key(5, "runs in a row in which one agent type's same call fails")


@dataclass(frozen=True, slots=True)
class IgnoredVerdict(Rule):
    grace: Duration = key(5 * SECOND, "the time that a verdict has to reach its run")


@dataclass(frozen=True, slots=True)
class Progress:
    similar_calls: int = key(16, "new tries that may find nothing before they count as waste")
    poll_for: Duration = key(2 * HOUR, "how long polling is allowed")
    max_polls: int = key(120, "polls allowed with no time between them")


@dataclass(frozen=True, slots=True)
class Kills:
    stand_for: Duration = key(7 * DAY, "how long a kill stands")
    default_run: Duration = key(5 * MINUTE, "how long a kill stands in the run named default")
    max_per_hour: int | None = key(None, "past this many kills an hour a fleet drops to shadow")


@dataclass(frozen=True, slots=True)
class Agents:
    people: frozenset[str] = key(frozenset({"user", "human"}), "agents that are people")
    machinery: frozenset[str] = key(frozenset({"system", "harness"}), "agents that are programs")


@dataclass(frozen=True, slots=True)
class Budget(Rule):
    per: str = key("fleet", "run, agent, fleet, global or label:NAME")
    limit_usd: float = key(0.0, "the limit in US dollars; setting it enforces the budget")
    window: Window | None = key(DAY, 'a sliding duration, or the UTC "day" or "month"')
    warn_at: Share = key(0.7, "warn at this share of the limit")
    overrides: dict[str, float] = key({}, "other limits for named agent types, fleets or values")
    advisory: ClassVar[bool] = False

    def only_advises(self, holder: str) -> bool:
        return self.advisory and holder not in self.overrides


@dataclass(frozen=True, slots=True)
class AdvisoryBudget(Budget):
    """A built-in budget to which the policy gives no `limit_usd`. It warns a person, once."""

    advisory: ClassVar[bool] = True


@dataclass(frozen=True, slots=True)
class Price:
    input: float = key(0.0, "dollars per million input tokens")
    output: float = key(0.0, "dollars per million output tokens")
    cache_read: float | None = key(None, "dollars per million tokens read from the cache")
    cache_write: float | None = key(None, "dollars per million tokens written to the cache")
    cache_write_1h: float | None = key(None, "the same, for a cache that lasts an hour", newer=True)
    web_searches: float | None = key(None, "dollars per thousand web searches", newer=True)


@dataclass(frozen=True, slots=True)
class Tool:
    approval: bool = key(False, "each call needs a person's grant")
    polls: bool = key(False, "repeated calls are waiting, not looping")
    timeout: Duration | None = key(None, "kill an agent that is silent in one call for this long")
    max_calls: int | None = key(None, "successful calls for each key in a run", newer=True)
    key: frozenset[str] = key(frozenset(), "the arguments that identify a call", newer=True)


BUILT_IN_BUDGETS = {
    "agent": AdvisoryBudget(per="agent", limit_usd=10.0),
    "global": AdvisoryBudget(per="global", limit_usd=100.0),
}


@dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """What is in force for one fleet. Each rule's and budget's `mode` is already resolved."""

    mode: Mode
    repeated_plan: RepeatedPlan
    useless_retry: UselessRetry
    mutual_wait: MutualWait
    cost_overrun: Rule
    unusual_spend: UnusualSpend = field(metadata={"newer": True})
    unpriced_model: UnpricedModel
    run_limit: RunLimit
    no_progress: NoProgress
    ping_pong: PingPong
    lost_handoff: LostHandoff
    stalled: Stalled
    runaway_spawn: RunawaySpawn
    retry_storm: RetryStorm
    unapproved_action: Rule
    ignored_verdict: IgnoredVerdict
    wasted_spend: WastedSpend = field(metadata={"newer": True})
    repeated_run: RepeatedRun = field(metadata={"newer": True})
    call_limit: Rule = field(metadata={"newer": True})
    progress: Progress
    kills: Kills
    agents: Agents
    budgets: dict[str, Budget]
    prices: dict[str, Price]
    tools: dict[str, Tool]
    own_budgets: frozenset[str] = frozenset()
    """Budgets that this fleet's own section defines or changes."""

    def needs_approval(self, tool: str) -> bool:
        own = self.tools.get(tool)
        return own is not None and own.approval and self.unapproved_action.mode != "off"


@dataclass(frozen=True, slots=True)
class ManualShadow:
    """A person put a fleet, a rule or both in shadow for a while. None matches all."""

    fleet: str | None
    rule: str | None
    until: int

    def covers(self, fleet: str | None, rule: str) -> bool:
        return self.fleet in (None, fleet) and self.rule in (None, rule)


@dataclass(frozen=True, slots=True, eq=False)
class Policy:
    text: str
    """The TOML that it was read from, which is how a policy travels."""
    version: str
    base: Settings
    fleets: dict[str, Settings]
    manual_shadows: tuple[ManualShadow, ...] = ()

    def in_manual_shadow(self, fleet: str | None, rule: str, now: int) -> bool:
        return any(now < s.until and s.covers(fleet, rule) for s in self.manual_shadows)

    def alone_in_manual_shadow(self, fleet: str, rule: str, now: int) -> bool:
        """In shadow by a person's hand, while other fleets are not."""
        return self.in_manual_shadow(fleet, rule, now) and not self.in_manual_shadow(
            None, rule, now
        )

    def for_fleet(self, fleet: str | None) -> Settings:
        return self.base if fleet is None else self.fleets.get(fleet, self.base)
