"""The command as it will be started, and the interface of what points it at the gateway."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, TypeGuard

_LAUNCHERS = ("npx", "bunx", "pnpx", "pnpm", "yarn")
_LAUNCHER_VERBS = ("dlx", "exec")
_CLIENTS = {
    "claude": "claude",
    "@anthropic-ai/claude-code": "claude",
    "codex": "codex",
    "@openai/codex": "codex",
    "gemini": "gemini",
    "@google/gemini-cli": "gemini",
}


class ProviderUrl(NamedTuple):
    provider: str
    """Whose API it speaks."""
    url: str


def is_base_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(re.match(r"(?i)https?://[\w.\-\[\]:]+([/?]|$)", value))


LocalUrl = Callable[[ProviderUrl], str]
"""Gives the gateway's base URL that forwards there."""


@dataclass
class Command:
    words: list[str]
    environment: dict[str, str]
    cleanup: ExitStack = field(default_factory=ExitStack)
    notes: list[str] = field(default_factory=list)
    """For the person, before it starts."""

    def __post_init__(self) -> None:
        self.client, self.arguments_at = _find_client(self.words)

    @property
    def arguments(self) -> list[str]:
        """The client's own, up to a `--`."""
        given = self.words[self.arguments_at :] if self.client else []
        return given[: given.index("--")] if "--" in given else given

    def folder(self, variable: str, default: str) -> Path:
        """Where a client keeps its settings."""
        return Path(self.environment.get(variable) or self.home / default).absolute()

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())

    def private_folder(self) -> Path:
        return Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loopwarden-")))


class Redirect(Protocol):
    """Reads where one kind of client would send its calls, and makes it use the gateway."""

    upstreams: list[ProviderUrl]

    def apply(self, local_url: LocalUrl) -> None: ...


def option_values(words: list[str], *flags: str) -> list[tuple[int, str]]:
    """Each value of an option, as `--flag value`, `--flag=value` or `-fvalue`, with its place."""
    found = []
    for index, word in enumerate(words):
        for flag in flags:
            attached = f"{flag}=" if flag.startswith("--") else flag
            if word == flag and index + 1 < len(words):
                found.append((index + 1, words[index + 1]))
            elif word != flag and word.startswith(attached):
                found.append((index, word.removeprefix(attached).removeprefix("=")))
    return found


def _find_client(words: list[str]) -> tuple[str | None, int]:
    """Only the program counts: in `python agent.py claude` the word is somebody's argument."""
    name = os.path.basename(words[0])
    if name not in _LAUNCHERS:
        return _CLIENTS.get(name), 1
    for index, word in enumerate(words[1:], 1):
        if not (word.startswith("-") or word in _LAUNCHER_VERBS):
            return _CLIENTS.get(re.sub(r"(?<=.)@.*", "", word)), index + 1
    return None, 1
