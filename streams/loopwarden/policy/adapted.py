"""The user's policy, as it applies inside one process, or to a person's Claude Code sessions."""

import tomllib
from dataclasses import replace
from pathlib import Path

from loopwarden.policy.accounts import OWN_BUDGET
from loopwarden.policy.loading import load_policy
from loopwarden.policy.schema import Budget, Duration, Policy, Settings

FLEET = "claude-code"


def for_one_process(policy: Policy, budget_usd: float | None) -> Policy:
    own = {OWN_BUDGET: Budget(per="run", limit_usd=budget_usd, window=None)} if budget_usd else {}

    def adapted(given: Settings) -> Settings:
        # No partition lags here, so a cycle through several runs needs no time to be confirmed.
        at_once = replace(given.mutual_wait, confirm_after=Duration(0))
        return replace(given, mutual_wait=at_once, budgets=given.budgets | own)

    fleets = {name: adapted(settings) for name, settings in policy.fleets.items()}
    return replace(policy, base=adapted(policy.base), fleets=fleets)


def hook_policy(path: Path | None) -> Policy:
    """The built-in budgets are off unless the file names them: a day's coding would trip them."""
    policy = load_policy(path)
    given = policy.for_fleet(FLEET)
    sections = {name.strip().lower(): table for name, table in tomllib.loads(policy.text).items()}
    named = {*sections.get("budgets", ()), *given.own_budgets}
    settings = replace(
        given,
        budgets={name: budget for name, budget in given.budgets.items() if name in named},
        # Silence is a person at lunch, and sessions are unrelated.
        stalled=replace(given.stalled, mode="off"),
        retry_storm=replace(given.retry_storm, mode="off"),
        # Claude Code's own permission prompt is the approval.
        unapproved_action=replace(given.unapproved_action, mode="off"),
    )
    return replace(policy, base=settings, fleets={})
