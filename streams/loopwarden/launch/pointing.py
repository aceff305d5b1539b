"""Finds where a command would send its model calls, and points it at the gateway instead."""

from collections import Counter
from collections.abc import Mapping

from loopwarden.launch.claude_code import ClaudeCode
from loopwarden.launch.codex import Codex
from loopwarden.launch.command import Command, ProviderUrl, Redirect
from loopwarden.launch.gemini_cli import keep_sign_in
from loopwarden.launch.variables import Variables


class Redirects:
    """Each base URL gets a route of its own, so that no key reaches another server than its own."""

    def __init__(self, command: Command) -> None:
        self._redirects: list[Redirect] = [Variables(command), ClaudeCode(command), Codex(command)]
        keep_sign_in(command)
        self._names: dict[ProviderUrl, str] = {}
        counts = Counter[str]()
        for upstream in (one for redirect in self._redirects for one in redirect.upstreams):
            if upstream not in self._names:
                counts[upstream.provider] += 1
                number = counts[upstream.provider]
                self._names[upstream] = upstream.provider + (f"-{number}" if number > 1 else "")

    @property
    def upstreams(self) -> dict[str, str]:
        """For the gateway's settings."""
        return {name: upstream.url for upstream, name in self._names.items()}

    def point_at(self, base_urls: Mapping[str, str]) -> None:
        for redirect in self._redirects:
            redirect.apply(lambda upstream: base_urls[self._names[upstream]])
