"""`loopwarden hook`"""

from pathlib import Path
from typing import Annotated

import typer

from loopwarden.cli.options import PolicyFile, option
from loopwarden.hook import install as entries
from loopwarden.hook.install import SettingsFile, default_path
from loopwarden.policy.adapted import hook_policy
from loopwarden.policy.description import describe_budget

group = typer.Typer(help="Guard Claude Code through its hooks.", no_args_is_help=True)

Settings = Annotated[
    Path | None,
    option("--settings", "Claude Code's settings. Default: ~/.claude/settings.json.", "FILE"),
]
State = Annotated[
    Path | None,
    option("--data", "Where the hook keeps its counts. Default: ~/.local/state/loopwarden.", "DIR"),
]


@group.command()
def install(settings: Settings = None, policy: PolicyFile = None, data: State = None) -> None:
    """Add the hook to Claude Code's settings, or update it. The rest of the file is kept."""
    in_force = hook_policy(policy).base
    file = SettingsFile(settings or default_path())
    earlier = entries.installation(file)
    changed = entries.install(file, entries.hook_command(policy, data))
    done = "Already installed" if not changed else "Updated" if earlier else "Installed"
    print(f"{done} in {file.path}.")
    if earlier and earlier.missing:
        print(f"It now also runs on {', '.join(earlier.missing)}.")
    given = {"--policy": policy, "--data": data}
    if earlier and (left := [flag for flag in given if flag in earlier.flags and not given[flag]]):
        print(f"It no longer has {' or '.join(left)}. To keep that, run: {earlier.renewal}")
    print(f"Mode: {in_force.mode}. It takes effect in Claude Code's next session.")
    for name, budget in in_force.budgets.items():
        print(f"Budget {name}: {describe_budget(budget)}")
    if not in_force.budgets:
        print("No budget is enforced. To set one, install again with --policy FILE.")
    if file.load().get("disableAllHooks"):
        print("This file sets disableAllHooks, so no hook runs until you remove that.")


@group.command()
def uninstall(settings: Settings = None) -> None:
    """Take the hook out of Claude Code's settings."""
    file = SettingsFile(settings or default_path())
    print(f"{'Removed from' if entries.uninstall(file) else 'Not installed in'} {file.path}.")
