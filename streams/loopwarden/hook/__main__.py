"""What Claude Code runs. Status 2 would block the agent, so every path here ends with 0."""

import json
import sys
from pathlib import Path
from typing import Any

from loopwarden.hook.store import HookStore, default_folder
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import LoopwardenError

_FLAGS = ("--policy", "--data")
_BEFORE_WORK = ("UserPromptSubmit", "PreToolUse")


def main() -> None:
    given: dict[str, Any] = {}
    try:
        given = _read_input()
        answer = _answer(given, _read_flags(sys.argv[1:]))
    except Exception as error:
        # Other errors may quote the agent's text.
        known = isinstance(error, LoopwardenError | OSError | ImportError)
        problem = f"loopwarden is not guarding: {error if known else type(error).__name__}"
        print(problem, file=sys.stderr)
        answer = {"systemMessage": problem} if given.get("hook_event_name") in _BEFORE_WORK else {}
    print(json.dumps(answer))


def _read_input() -> dict[str, Any]:
    try:
        given = json.loads(sys.stdin.buffer.read().decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict) or not isinstance(given.get("session_id"), str):
        raise LoopwardenError("the hook's input is not a JSON object with a session_id")
    return given


def _read_flags(arguments: list[str]) -> dict[str, Path]:
    names, values = arguments[::2], arguments[1::2]
    if len(names) != len(values) or not set(names) <= set(_FLAGS):
        raise LoopwardenError(
            "the hook takes only --policy FILE and --data DIR; run `loopwarden hook install` again"
        )
    return {name: Path(value) for name, value in zip(names, values, strict=True)}


def _answer(given: dict[str, Any], flags: dict[str, Path]) -> dict[str, Any]:
    with HookStore(flags.get("--data") or default_folder(), given["session_id"]) as store:
        # Without a policy there is no budget, so only an earlier verdict can refuse a call.
        if "--policy" not in flags and _reports_nothing(given, store) and not store.verdicts():
            return {}
        from loopwarden.hook.session import Session
        from loopwarden.policy.adapted import hook_policy

        policy = hook_policy(flags.get("--policy"))
        with store.transaction():
            begins = given.get("hook_event_name") == "UserPromptSubmit" and not store.notes()
            answer = Session(store, policy, given, now_ms()).answer()
    return answer | _notice_of_upgrade(given) if begins else answer


def _reports_nothing(given: dict[str, Any], store: HookStore) -> bool:
    name, calls = given.get("hook_event_name"), given.get("tool_calls")
    if name == "PostToolBatch" and isinstance(calls, list):
        ids = (call.get("tool_use_id") for call in calls if isinstance(call, dict))
        return all(store.knows_call(str(call_id)) for call_id in ids)
    return name == "PreToolUse"


def _notice_of_upgrade(given: dict[str, Any]) -> dict[str, Any]:
    """An upgrade of the package changes no settings, so the gap would go unnoticed."""
    from loopwarden.hook.install import installations

    for found in installations(Path(str(given.get("cwd") or "."))):
        if found.missing and found.flags == sys.argv[1:]:
            return {"systemMessage": f"loopwarden: {found.problem}. Run: {found.renewal}"}
    return {}


if __name__ == "__main__":
    main()
