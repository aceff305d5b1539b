"""A span as it was sent, and the little of it that the rules need."""

from dataclasses import dataclass, field
from typing import Literal

from loopwarden.wire.loose import Fields
from loopwarden.wire.turns import Result, ToolRequest, Turn

Role = Literal["model", "embedding", "tool", "agent", "handoff", "other"]
SpanKey = tuple[str, str]
SpanEvent = tuple[str, Fields]
CALL, USAGE, INPUT, OUTPUT = 1, 2, 4, 8
"""The parts of a model call, as bits."""


@dataclass(slots=True, kw_only=True)
class Span:
    trace: str
    id: str
    parent: str = ""
    name: str = ""
    start: int = 0
    """In nanoseconds, like `end`."""
    end: int = 0
    attributes: Fields = field(default_factory=dict)
    resource: Fields = field(default_factory=dict)
    failed: bool | None = None
    """None if the status is unset."""
    status_message: str = ""
    events: list[SpanEvent] = field(default_factory=list)
    usage: Fields = field(default_factory=dict)
    """An event's fields, from a format that keeps usage as the provider gave it."""


@dataclass(slots=True, kw_only=True)
class OtelLog:
    trace: str
    span: str
    time: int
    name: str
    fields: Fields
    """Its attributes and its body."""
    resource: Fields

    @property
    def key(self) -> SpanKey:
        return self.trace, self.span


@dataclass(slots=True, kw_only=True)
class SpanStep:
    trace: str
    id: str
    parent: str
    start: int
    end: int
    role: Role
    conversation: str
    agent: str
    """Empty unless the span itself names its agent."""
    service: str
    tags: Fields
    """The fleet and the labels."""
    failure: Fields = field(default_factory=dict)
    status: str | None = None
    """Whether a model's reply was cut off."""
    billing: Fields = field(default_factory=dict)
    """The model and its provider."""
    usage: Fields = field(default_factory=dict)
    response_id: str = ""
    history_length: int = 0
    heard: list[Turn] = field(default_factory=list)
    """The model's input, from its last reply on."""
    said: Turn | None = None
    call: ToolRequest | None = None
    result: Result | None = None
    to: str = ""
    is_logged: bool = False
    """It was made of a log record that names no span, though the call may have one."""
    unread: list[str] = field(default_factory=list)
    """What it seems to hold of calls, results or usage, under names that we don't know."""
    reported: int | None = None
    """The parts that gave events before, if its content came after it."""

    @property
    def parts(self) -> int:
        return CALL | USAGE * bool(self.usage) | INPUT * bool(self.heard) | OUTPUT * bool(self.said)

    @property
    def lacks_content(self) -> bool:
        if self.call:
            return self.call.args is None and not (self.result and self.result.text)
        return self.role == "model" and not self.heard and not self.said

    @property
    def key(self) -> SpanKey:
        return self.trace, self.id

    @property
    def size(self) -> int:
        """Roughly, the characters that it holds."""
        return len(repr((self.heard, self.said, self.call, self.result)))
