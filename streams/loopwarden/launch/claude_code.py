"""Claude Code, whose settings files outrank the environment. Only `--settings` outranks them.

Run as a module, this stands in for `claude` on the PATH of a script that starts it.
"""

import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from loopwarden.launch.command import Command, LocalUrl, ProviderUrl, option_values
from loopwarden.wire.loose import mapping

_VARIABLE = "ANTHROPIC_BASE_URL"
_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_MANAGED = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code",
    "managed-settings.json",
)


class ClaudeCode:
    def __init__(self, command: Command) -> None:
        self._command = command
        variables: dict[str, Any] = {}
        for settings in _layers(command):
            variables |= mapping(settings.get("env"))
        url = variables.get(_VARIABLE)
        self.upstreams = [ProviderUrl("anthropic", str(url))] if url else []
        if command.client == "claude":
            in_force = command.environment | variables
            for name in _CLOUDS:
                if str(in_force.get(name, "")).lower() in ("1", "true"):
                    command.notes.append(f"with {name}, Claude Code's calls are not guarded")
            if _VARIABLE in mapping(_load(str(_MANAGED)).get("env")):
                command.notes.append(f"{_MANAGED} sets {_VARIABLE}, so calls are not guarded")

    def apply(self, local_url: LocalUrl) -> None:
        command, environment = self._command, self._command.environment
        # Headers that tell a person's turns, sub-agents and side calls apart.
        environment.setdefault("CLAUDE_CODE_GATEWAY_HINT_HEADERS", "1")
        if not self.upstreams:
            return
        url, folder = local_url(self.upstreams[0]), command.private_folder()
        if command.client == "claude":
            _override(command, url, folder)
        if shutil.which("claude", path=environment.get("PATH")):
            words = shlex.join([sys.executable, "-P", "-m", __name__, url, str(folder)])
            (folder / "claude").write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (folder / "claude").chmod(0o700)
            environment["PATH"] = f"{folder}{os.pathsep}{environment.get('PATH', os.defpath)}"


def _layers(command: Command) -> list[dict[str, Any]]:
    """Later ones outrank earlier ones."""
    arguments = command.arguments if command.client == "claude" else []
    files = {
        "user": command.folder("CLAUDE_CONFIG_DIR", ".claude") / "settings.json",
        "project": Path(".claude/settings.json"),
        "local": Path(".claude/settings.local.json"),
    }
    for _, sources in option_values(arguments, "--setting-sources")[-1:]:
        files = {name: file for name, file in files.items() if name in sources}
    state = command.folder("CLAUDE_CONFIG_DIR", "") / ".claude.json"
    given = [value for _, value in option_values(arguments, "--settings")[-1:]]
    return [_load(str(source)) for source in (state, *files.values(), *given)]


def _load(source: str) -> dict[str, Any]:
    """JSON, or the name of a file of it. Claude Code itself reports what is unreadable."""
    try:
        loaded = json.loads(source if source.lstrip()[:1] == "{" else Path(source).read_bytes())
    except (OSError, ValueError):
        return {}
    return mapping(loaded)


def _override(command: Command, url: str, folder: Path) -> None:
    """Only the last `--settings` counts, so the person's own is copied. It may hold a key."""
    at, settings = command.arguments_at, {}
    for index, value in option_values(command.arguments, "--settings")[-1:]:
        at, settings = command.arguments_at + index + 1, _load(value)
    descriptor, file = tempfile.mkstemp(".json", dir=folder)
    with open(descriptor, "w") as written:
        json.dump({**settings, "env": {**mapping(settings.get("env")), _VARIABLE: url}}, written)
    command.words[at:at] = ["--settings", file]


def _stand_in(url: str, folder: str, *arguments: str) -> None:
    command = Command(["claude", *arguments], dict(os.environ))
    _override(command, url, Path(folder))
    # The next `claude` may be a script that looks for another on the PATH.
    folders = [one for one in os.get_exec_path() if one != folder]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe("claude", command.words, {**os.environ, "PATH": os.pathsep.join(folders)})


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])
