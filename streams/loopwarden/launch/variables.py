"""Points the SDKs, and whatever else reads their variables, at the gateway."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path

from dotenv import dotenv_values

from loopwarden.client.addresses import without_secrets
from loopwarden.gateway.settings import PROVIDERS
from loopwarden.launch.command import Command, LocalUrl, ProviderUrl, is_base_url
from loopwarden.model.errors import LoopwardenError

_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE"),
}
"""The provider's own comes first. The others are LangChain's and LiteLLM's, and are replaced only
if they are set: LangChain's Azure client refuses to start beside an OPENAI_API_BASE."""


class Variables:
    """A variable that is set hides the same one in a `.env` file, so that file is read here.

    Or else a key for the server that it names would be sent to the provider.
    """

    def __init__(self, command: Command) -> None:
        self._command = command
        self._by_name: dict[str, ProviderUrl] = {}
        # These two read no such file, and a repository must not be able to divert their keys.
        file = None if command.client in ("claude", "codex") else find_env_file(command)
        in_file = read_env_file(file)
        for provider, names in _VARIABLES.items():
            given = {}
            for name in names:
                if url := command.environment.get(name, "").strip():
                    given[name] = url
                elif file and (url := in_file.get(name, "")):
                    given[name] = url
                    self._accept(file, provider, name, url)
            for name, url in given.items():
                if not is_base_url(url):
                    raise LoopwardenError(
                        f"{name} must look like https://HOST/PATH, with no password"
                    )
            given.setdefault(names[0], next(iter(given.values()), PROVIDERS[provider]))
            self._by_name |= {name: ProviderUrl(provider, url) for name, url in given.items()}
        self.upstreams = list(self._by_name.values())

    def _accept(self, file: Path, provider: str, name: str, url: str) -> None:
        command = self._command
        if command.client is None:
            command.notes.append(f"{name} is taken from {file}")
        elif provider == "gemini" and file.parent not in (command.home, command.home / ".gemini"):
            raise LoopwardenError(
                f"{file} sets {name}, which Gemini CLI obeys only in a trusted folder. "
                f"To forward to {without_secrets(url)}, export the variable"
            )

    def apply(self, local_url: LocalUrl) -> None:
        environment = self._command.environment
        environment |= {name: local_url(upstream) for name, upstream in self._by_name.items()}
        _bypass_proxy(environment)


def find_env_file(command: Command) -> Path | None:
    names = (".gemini/.env", ".env") if command.client == "gemini" else (".env",)
    folders = [Path.cwd(), *Path.cwd().parents, *[command.home] * (command.client == "gemini")]
    for folder, name in product(folders, names):
        with suppress(OSError):
            file = folder / name
            # Another user's file in a folder such as /tmp must not divert this one's keys.
            if file.is_file() and (folder == Path.cwd() or file.stat().st_uid == os.getuid()):
                return file
    return None


def read_env_file(file: Path | None) -> Mapping[str, str]:
    logging.getLogger("dotenv").setLevel(logging.ERROR)  # Its odd lines are not ours to report.
    try:
        values = dotenv_values(file, encoding="utf-8-sig") if file else {}
    except (OSError, UnicodeError):  # Nor can the command read it.
        return {}
    return {name: value for name, value in values.items() if value}


def _bypass_proxy(environment: dict[str, str]) -> None:
    """A proxy can't reach this machine's loopback. Programs differ in the spelling they prefer."""
    given = {name: environment.get(name, "") for name in ("no_proxy", "NO_PROXY")}
    for name, own in given.items():
        hosts = own or "".join(given.values())
        if hosts.strip() != "*" and "127.0.0.1" not in map(str.strip, hosts.split(",")):
            hosts = f"{hosts},127.0.0.1".lstrip(",")
        environment[name] = hosts
