"""Tells the ids and times that differ by chance between two runs from those that an agent chose.

In a result every id is noise. In arguments, asking for order 1043 and not 1042 is a decision.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from loopwarden.detect import without_noise
from loopwarden.model.event import Event
from loopwarden.model.jsontext import from_text, to_text
from loopwarden.model.parse import snake_case

MAX_WORDS = 500_000
_WORD = re.compile(r"[\w\-]+")
_PER_CALL_KEY = re.compile(
    r"(?:.*_)?(?:(?:request|req|trace|span|call|correlation|session|run)_id|idempotency_key|nonce"
    r"|timestamp|ts|now|(?:created|updated|sent|requested|started)_at)"
)
# A time on the full minute is likely an appointment, and not a reading of the clock.
_CLOCK_READING = re.compile(
    r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:(?!00(?:[.,]0+)?(?![.,]?\d))\d\d(?:[.,]\d+)?"
    r"|(?<!\d)1[5-9]\d{8}(?:\d{3}){0,3}\.\d+"
)
_GENERATED = re.compile(
    r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{12,}"
    r"|_(?=[A-Za-z]*\d+[A-Za-z])[0-9A-Za-z]{12,}|^tmp\w{8}$|^1[5-9]\d{8}(?:\d{3}){0,3}$"
)


class Words:
    """Where each word of a run first came from."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.all: set[str] = set()
        self.given: set[str] = set()
        """By a tool or in a message, before the agent used it in a call."""
        self.issued: set[str] = set()
        """The ids among those that a tool gave."""
        for event in events:
            if len(self.all) > MAX_WORDS:
                break
            self.all.update(_words(event.args))
            told = event.text if event.kind in ("message", "handoff") else event.result
            if new := set(_words(told)) - self.all:
                self.all |= new
                self.given |= new
                if event.result:
                    self.issued |= new - set(_words(denoised(event.result)))


def denoised(text: str) -> str:
    return without_noise(text.encode()).decode(errors="replace")


def denoised_args(args: str, meant: set[str], issued: Collection[str] = ()) -> str:
    """Blank the clock, and the generated or `issued` ids that aren't `meant`."""

    def word(found: re.Match[str]) -> str:
        if found[0] in meant:
            return found[0]
        return "~" if found[0] in issued else _GENERATED.sub("~", found[0])

    text = _CLOCK_READING.sub("~", to_text(_without_per_call_keys(from_text(args))))
    return _WORD.sub(word, text)


def _without_per_call_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_per_call_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "~" if _PER_CALL_KEY.fullmatch(snake_case(key)) else _without_per_call_keys(item)
        for key, item in value.items()
    }


def _words(text: str | None) -> Iterator[str]:
    return (found[0] for found in _WORD.finditer((text or "").replace("\\n", " ")))
