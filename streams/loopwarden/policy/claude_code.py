"""The user's policy, as it applies to a person's Claude Code sessions."""

import tomllib
from dataclasses import replace
from pathlib import Path

from loopwarden.policy.loading import load_policy
from loopwarden.policy.schema import Policy

FLEET = "claude-code"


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
