"""A policy in words."""

from loopwarden.model.money import format_dollars
from loopwarden.model.times import format_duration
from loopwarden.policy.schema import Budget, Policy, Settings


def describe(policy: Policy) -> list[str]:
    """The mode and the budgets in force, as a server or a worker prints them when it starts."""
    lines = [f"policy {policy.version}: mode {policy.base.mode}", *_budgets(policy.base, None)]
    for name, settings in policy.fleets.items():
        lines += [f"fleet {name}: mode {settings.mode}", *_budgets(settings, policy.base)]
    return lines


def _budgets(settings: Settings, base: Settings | None) -> list[str]:
    return [
        f"  budget {name}: {describe_budget(budget)}"
        for name, budget in settings.budgets.items()
        if base is None or budget != base.budgets.get(name)
    ]


def describe_budget(budget: Budget, with_overrides: bool = True) -> str:
    if budget.mode == "off":
        return "off"
    per = {"agent": "per agent type", "global": "for all fleets"}.get(budget.per)
    others = ", ".join(f"{n} {format_dollars(usd)}" for n, usd in budget.overrides.items())
    parts = (
        format_dollars(budget.limit_usd),
        per or f"per {budget.per.removeprefix('label:')}",
        describe_window(budget),
        f"({others})" if others and with_overrides else "",
        "in shadow" if budget.mode == "shadow" else "",
        "(only a warning, until limit_usd is set)" if budget.advisory else "",
    )
    return " ".join(filter(None, parts))


def describe_window(budget: Budget) -> str:
    if budget.window is None:
        return ""
    if isinstance(budget.window, str):
        return f"in a UTC {budget.window}"
    return f"in {format_duration(budget.window)}"
