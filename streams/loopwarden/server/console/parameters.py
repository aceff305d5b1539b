"""Reads a page's parameters."""

from collections.abc import Collection, Mapping

from loopwarden.archive.run_list import MAX_CHOICES
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import HttpError, quoted, suggestion
from loopwarden.model.times import LAST_INSTANT, parse_moment

MAX_DIGITS = 9


def required(asked: Mapping[str, str], name: str) -> str:
    if name not in asked:
        raise HttpError(400, f"this address lacks its `{name}`")
    return asked[name]


def number(asked: Mapping[str, str], name: str) -> int | None:
    text = asked.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= MAX_DIGITS):
        raise HttpError(400, f"{name}: {quoted(text)} is not a whole number")
    return None if text is None else int(text)


class Filters:
    """A form's fields. One that can't be read is left out and marked, so that the list stays."""

    def __init__(self, asked: Mapping[str, str]) -> None:
        self.faults: dict[str, str] = {}
        self._asked = asked

    def period(self) -> tuple[int | None, int | None]:
        since, until = self._moment("since"), self._moment("until")
        if since is not None and until is not None and until <= since:
            self._leave_out("until", "is not after the time in Since")
            return since, None
        return since, until

    def choice(self, name: str, known: Collection[str]) -> str | None:
        text = self._asked.get(name)
        if text is None or text in known:
            return text
        self._leave_out(name, f"is none of {', '.join(known)}")
        return None

    def label(self) -> tuple[str, str | None] | None:
        """`name=value`, or a name alone for any value."""
        name, has_value, value = self._asked.get("label", "").partition("=")
        if name.strip():
            return name.strip(), value.strip() or None
        if has_value:
            self._leave_out("label", "is not like name=value")
        return None

    def mark_unseen(self, name: str, text: str | None, seen: Collection[str]) -> None:
        """For a filter that found nothing."""
        if text and seen and text not in seen and len(seen) < MAX_CHOICES:
            title = name.replace("_", " ")
            self.faults[name] = f"No run has the {title} {quoted(text)}; {suggestion(text, seen)}"

    def _moment(self, name: str) -> int | None:
        if not (text := self._asked.get(name, "").strip()):
            return None
        if (instant := parse_moment(text, now_ms())) is not None:
            return min(max(instant, 0), LAST_INSTANT)
        self._leave_out(name, "is not a time like 24h or 2026-03-02T09:00:00Z")
        return None

    def _leave_out(self, name: str, fault: str) -> None:
        given = quoted(self._asked[name])
        self.faults[name] = f"{name.capitalize()}: {given} {fault}. This filter is left out."
