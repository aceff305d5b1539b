"""What a budget's verdicts say."""

from loopwarden.detect.account import Account, ShadowAccount
from loopwarden.detect.findings import Finding
from loopwarden.detect.issuing import evidence
from loopwarden.detect.run import LiveRun, Step
from loopwarden.model.money import format_usd, to_nanos, to_usd
from loopwarden.model.times import DAY, format_duration, format_instant
from loopwarden.model.traits import BUDGET_RULE
from loopwarden.model.verdict import ADVISORY, Action, Evidence, Scope
from loopwarden.policy.accounts import (
    limit_key,
    limit_of,
    warning_level,
)
from loopwarden.policy.description import describe_window
from loopwarden.policy.schema import Budget, Policy

_THRIFT = (
    "Finish with as few and as small model calls as you can, and start no new line of work. If "
    "you can't finish soon, report what is done and what is left."
)


def run_finding(
    run: LiveRun, step: Step, name: str, who: str, spent: int, forgiven: int
) -> Finding:
    budget = run.settings.budgets[name]
    limit = limit_of(budget, run.name)
    own = run.fleet if name in run.settings.own_budgets else None
    forecast, elapsed = "", run.state.now - run.state.first_ts
    if spent < limit and elapsed > 0 and spent > step.nanos and not (forgiven or run.shared):
        forecast = _forecast(round((limit - spent) * elapsed / (spent - step.nanos)))
    return Finding(
        rule=BUDGET_RULE,
        action="kill" if spent >= limit else "warn",
        scope="run",
        subject=f"{name}/{step.agent.name}/{forgiven}" if run.shared else name,
        event=step.id,
        lasts=run.settings.kills.stand_for,
        evidence=evidence(run, [step.id]),
        value=to_usd(spent),
        limit=to_usd(limit),
        extra={"budget": name},
        reason=f"{who} spent {format_usd(spent)} of its {format_usd(limit)}; "
        f"{limit_key(name, budget, run.name, own)} raises the limit.{forecast}",
        advice=f"This run has spent {format_usd(spent)} of {format_usd(limit)}. {_THRIFT}",
    )


def _forecast(duration: int | None) -> str:
    ends = "doesn't run out" if duration is None else f"runs out in {format_duration(duration)}"
    return f" At this rate it {ends}."


def as_advice(finding: Finding, who: str, name: str, budget: Budget) -> Finding:
    spent = " ".join((format_usd(to_nanos(finding.value or 0)), describe_window(budget))).strip()
    finding.action, finding.extra = "warn", {**finding.extra, ADVISORY: "true"}
    finding.reason = (
        f"{who} spent {spent}, and no budget is set, so nothing stops the spending. To set one, "
        f"give limit_usd under [budgets.{name}] in the policy; `loopwarden policy init` starts one."
    )
    finding.advice = "Carry on."
    return finding


def account_spender(account: Account, budget: Budget) -> tuple[Scope, str]:
    per, _, label = budget.per.partition(":")
    holder = account.state.holder
    apart = " in shadow" if isinstance(account, ShadowAccount) else ""
    scopes: dict[str, tuple[Scope, str]] = {
        "agent": ("agent", f"Agents of type {holder} have"),
        "fleet": ("fleet", f"The fleet {holder} has"),
        "global": ("global", f"All fleets{apart} together have"),
        "label": ("label", f"Runs{apart} for {label} {holder} have"),
    }
    return scopes[per]


def account_finding(
    account: Account, budget: Budget, action: Action, limit: int, policy: Policy
) -> Finding:
    state, spent = account.state, format_usd(account.total)
    per, _, label = budget.per.partition(":")
    scope, who = account_spender(account, budget)
    level = limit if action == "block" else warning_level(budget, limit)
    until = account.falls_below(level, budget.window or DAY)
    own = state.fleet if state.budget in policy.for_fleet(state.fleet).own_budgets else None
    forecast = ""
    if account.total < limit and (rate := account.rate()):
        forecast = _forecast(account.runs_out_in(limit, rate, budget.window or DAY))
    return Finding(
        rule=BUDGET_RULE,
        action=action,
        scope=scope,
        subject=f"{state.budget}/{state.holder}/{state.recent[-1][0]}/{until}",
        event=state.recent[-1][1],
        lasts=until - state.now,
        agent_type=state.holder if per == "agent" else None,
        labels={label: state.holder} if label else None,
        evidence=[Evidence(run, event) for run, event, _ in state.recent],
        agents=list(dict.fromkeys(agent for _, _, agent in state.recent)),
        value=to_usd(account.total),
        limit=to_usd(limit),
        extra={"budget": state.budget},
        reason=f"{who} spent {spent} of {format_usd(limit)} {describe_window(budget)}; "
        f"{limit_key(state.budget, budget, state.holder, own)} raises the limit.{forecast}",
        advice=f"The budget is used up until {format_instant(until)}. Make no more model calls: "
        "report what is done and what is left."
        if action == "block"
        else f"{spent} of a budget of {format_usd(limit)} is spent. {_THRIFT}",
    )
