"""Codex, which takes its base URLs from its configuration and never from the environment."""

import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from loopwarden.gateway.settings import PROVIDERS
from loopwarden.launch.codex_home import CONFIG, Changes, Key, config_files, stand_in_home
from loopwarden.launch.command import Command, LocalUrl, ProviderUrl, is_base_url, option_values

_BUILT_IN: Key = ("openai_base_url",)
_CHATGPT = "https://chatgpt.com/backend-api/codex"
_SYSTEM_CONFIG = Path("/etc/codex/config.toml")
# The shared server has its own configuration, and would outlive the gateway.
_NO_DAEMON: Key = ("features", "daemon_auto_start")


class Codex:
    """Started directly it is given options. Anything else that may start it gets another home."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._home = home = command.folder("CODEX_HOME", ".codex")
        default = {_BUILT_IN: self._default_url()} | _urls(_load(_SYSTEM_CONFIG))
        self._files: dict[str, dict[Key, str]] = {}
        self._options: dict[Key, str] = {}
        if command.client == "codex":
            self._options = default | self._in_force(command.arguments)
        else:
            self._files = {file.name: _urls(_load(file)) for file in config_files(home)}
            self._files[CONFIG] = default | self._files.get(CONFIG, {})
        layers = (self._options, *self._files.values())
        self.upstreams = [ProviderUrl("openai", url) for urls in layers for url in urls.values()]

    def _default_url(self) -> str:
        environment = self._command.environment
        with suppress(OSError, ValueError, AttributeError):
            sign_in = json.loads((self._home / "auth.json").read_bytes())
            by_key = environment.get("CODEX_API_KEY") or sign_in.get("OPENAI_API_KEY")
            if sign_in.get("tokens") and not by_key:
                return _CHATGPT
        return environment.get("OPENAI_BASE_URL", "").strip() or PROVIDERS["openai"]

    def _in_force(self, arguments: list[str]) -> dict[Key, str]:
        names = [] if "--ignore-user-config" in arguments else [CONFIG]
        names += [f"{name}.{CONFIG}" for _, name in option_values(arguments, "--profile", "-p")]
        layers = [_load(self._home / name) for name in names]
        layers += [_parse_option(text) for _, text in option_values(arguments, "--config", "-c")]
        return {key: url for layer in layers for key, url in _urls(layer).items()}

    def apply(self, local_url: LocalUrl) -> None:
        def pointed(urls: dict[Key, str]) -> Changes:
            return {key: local_url(ProviderUrl("openai", url)) for key, url in urls.items()}

        command = self._command
        if command.client != "codex":
            changes = {name: pointed(urls) for name, urls in self._files.items()}
            changes[CONFIG][_NO_DAEMON] = False
            state = command.folder("XDG_STATE_HOME", ".local/state")
            home = stand_in_home(self._home, changes, state)
            command.environment["CODEX_HOME"] = str(command.cleanup.enter_context(home))
            if self._home.is_dir():
                command.environment.setdefault("CODEX_SQLITE_HOME", str(self._home))
            return
        # The last option wins.
        own = option_values(command.arguments, "--config", "-c")
        at = command.arguments_at + (own[-1][0] + 1 if own else 0)
        command.words[at:at] = [
            word
            for key, url in pointed(self._options).items()
            for word in ("-c", f"{'.'.join(key)}={json.dumps(url)}")
        ]


def _load(file: Path) -> dict[str, Any]:
    """Codex itself reports what is unreadable."""
    try:
        return tomllib.loads(file.read_text("utf-8"))
    except (OSError, ValueError):
        return {}


def _parse_option(text: str) -> dict[str, Any]:
    """`a.b=value`. A value that isn't TOML is text."""
    path, _, written = (part.strip() for part in text.partition("="))
    value: Any
    try:
        value = tomlkit.value(written).unwrap()
    except ValueError:
        value = written.strip("\"'")
    for name in reversed(path.split(".")):
        value = {name: value}
    return dict(value)


def _urls(config: dict[str, Any]) -> dict[Key, str]:
    urls = {_BUILT_IN: config.get(_BUILT_IN[0])}
    with suppress(AttributeError):
        for name, provider in config.get("model_providers", {}).items():
            if not name.startswith("amazon-bedrock"):  # Its requests are signed for their host.
                urls["model_providers", name, "base_url"] = provider.get("base_url")
    # A placeholder in a provider that isn't in use must not keep the command from starting.
    return {key: url for key, url in urls.items() if is_base_url(url)}
