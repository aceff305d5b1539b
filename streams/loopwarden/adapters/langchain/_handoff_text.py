"""What the nodes of a graph have added since the last handoff, as that handoff's text."""

import os
from collections.abc import Container, Iterable
from string import ascii_lowercase
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from xxhash import xxh3_64

from loopwarden.adapters.langchain._state import fields_of, updates_in
from loopwarden.detect import is_pending
from loopwarden.guard.values import as_json, as_result
from loopwarden.wire.senders import ADVICE_MARK
from loopwarden.wire.turns import text_of

MAX_QUOTED = 3
"""More, as after a fan-out, would read like one text that repeats itself."""
MAX_STATUS = 1000
_MANAGED = ("remaining_steps", "is_last_step")


def identity(message: object) -> object:
    return getattr(message, "id", None) or id(message)


class HandoffText:
    """The last messages are quoted. The rest may be private, and only makes a mark differ."""

    def __init__(self) -> None:
        self._quoted: list[str] = []
        self._state: set[bytes] = set()

    def add(self, output: object, known: Container[object] = ()) -> list[BaseMessage]:
        """Returns the messages in a node's output that are not `known`."""
        added: list[BaseMessage] = []
        for update in updates_in(output):
            for name, value in fields_of(update).items():
                if name == "messages" and (messages := _new_messages(value, known)) is not None:
                    added += messages
                elif name not in _MANAGED:
                    self.add_value(name, value)
        for message in added:
            (self._mark if isinstance(message, ToolMessage) else self.quote)(_words(message))
        return added

    def quote(self, text: str) -> None:
        if text and text not in self._quoted:
            self._quoted.append(text)
        if len(self._quoted) > MAX_QUOTED:
            self._mark(self._quoted.pop(0))

    def add_value(self, name: object, value: object) -> None:
        text = as_result(value)
        # A value that can't be compared may have changed.
        self._mark(f"{name}={os.urandom(8).hex() if text is None else text}")

    def add_wait(self) -> None:
        """A round in which the graph waits is no repeat."""
        self._mark(os.urandom(8).hex())

    def add_prompt(self, messages: Iterable[BaseMessage], known: Container[object]) -> None:
        """What a node wrote for its model. As a set, so that a history of repeats adds nothing."""
        own = (message for message in messages if identity(message) not in known)
        if words := {word for message in own for word in message.text.split()}:
            self._mark(" ".join(sorted(words)))

    def _mark(self, text: str) -> None:
        self._state.add(xxh3_64(text.encode(errors="replace")).digest())

    def take(self) -> str | None:
        lines, self._quoted = self._quoted, []
        if self._state:
            # In letters, since the rules take a changed id for noise.
            digest = xxh3_64(b"".join(sorted(self._state))).digest()
            lines.append(f"[state {''.join(ascii_lowercase[6 + byte % 20] for byte in digest)}]")
        self._state.clear()
        return "\n".join(lines) or None


def reads_as_waiting(output: object, added: list[BaseMessage]) -> bool:
    """Whether a node's output holds a status such as "pending"."""
    fields = (item for update in updates_in(output) for item in fields_of(update).items())
    texts = [str(message.text) for message in added]
    for name, value in fields:
        if name != "messages":
            texts += [value if isinstance(value, str) else "", as_json({str(name): value}) or ""]
    return any(is_pending(text[:MAX_STATUS].lower()) for text in texts)


def _new_messages(value: Any, known: Container[object]) -> list[BaseMessage] | None:
    """None if these are no chat messages."""
    given = value if isinstance(value, list) else [value]
    try:
        return convert_to_messages(one for one in given if identity(one) not in known)
    except (ValueError, TypeError, KeyError, NotImplementedError):
        return None


def _words(message: BaseMessage) -> str:
    text = text_of(message.content or None).partition(ADVICE_MARK)[0].strip()
    calls = (
        f"{call['name']} {as_json(call['args'])}" for call in getattr(message, "tool_calls", ())
    )
    return "\n".join(filter(None, (text, *calls)))
