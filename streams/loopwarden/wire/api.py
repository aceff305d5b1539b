"""What the model APIs have in common. A reply is a response's body; a history has items."""

from abc import ABC, abstractmethod
from typing import ClassVar

from loopwarden.model.event import reply_status
from loopwarden.wire.loose import Fields, first, mappings
from loopwarden.wire.sse import framed
from loopwarden.wire.turns import ToolRequest, Turn, read_call, read_turn


class Stream(ABC):
    """Puts one reply together from its events."""

    error: object = None
    """What the provider sent in place of the rest."""
    ended = False
    """The model has finished."""
    is_closed = False
    """The stream's last event has come, in an API that marks it."""

    @abstractmethod
    def take(self, event: Fields) -> bool:
        """True if the event belongs to a call that the client would run."""

    @abstractmethod
    def reply(self) -> Fields:
        """What has come so far, as it would have been without streaming."""


class Api(ABC):
    """Reads one API."""

    name: ClassVar[str]
    stream: ClassVar[type[Stream]]
    history_key: ClassVar[str] = "messages"

    def items(self, request: Fields) -> list[Fields]:
        return mappings(request.get(self.history_key))

    def is_reply(self, item: Fields) -> bool:
        return item.get("role") == "assistant"

    def turn(self, item: Fields) -> Turn:
        return read_turn(item)

    def previous(self, request: Fields) -> str:
        """The id under which the provider has the history that this request leaves out."""
        return ""

    def names_of(self, request: Fields, reply: Fields) -> list[str]:
        """The ids by which a later request may refer to this reply."""
        return []

    @abstractmethod
    def reply_items(self, reply: Fields) -> list[Fields]:
        """The reply as a later request would repeat it. Changing them changes the reply."""

    @abstractmethod
    def finish_reason(self, reply: Fields) -> str: ...

    def reply_turn(self, reply: Fields) -> Turn | None:
        turn, items = Turn("assistant"), self.reply_items(reply)
        for item in items:
            turn.extend(self.turn(item if "type" in item else {"role": "assistant", **item}))
        turn.status = reply_status(self.finish_reason(reply))
        return turn if items else None


class EditableApi(Api):
    """Also changes its requests and replies, and words its errors."""

    provider: ClassVar[str]
    refusal_status: ClassVar[int] = 400
    """The one at which the API's usual clients stop without trying again."""
    keep_alive: ClassVar[bytes] = b": waiting\n\n"
    """Means nothing in a stream."""

    def max_output(self, request: Fields) -> object:
        return first(request, "max_completion_tokens", "max_output_tokens", "max_tokens")

    @abstractmethod
    def calls_in(self, item: Fields) -> list[Fields]:
        """Those that the client runs. Changing them changes the item."""

    @abstractmethod
    def results_in(self, item: Fields) -> list[Fields]: ...

    def signature(self, reply: list[Fields]) -> str:
        """Tells a reply's items from others like them, where calls have no ids."""
        return ""

    def read_call(self, call: Fields) -> ToolRequest:
        return read_call(call)

    @abstractmethod
    def rename(self, call: Fields, name: str) -> Fields:
        """Make it a call of `name` with no arguments. Returns what `restore` needs."""

    def restore(self, call: Fields, original: Fields) -> None:
        replace(call, **original)

    @abstractmethod
    def rename_in_stream(self, events: list[Fields], names: dict[int, str]) -> None:
        """`events` begin with the first call's, and `names` are by the calls' order.

        An event that is emptied is not to be sent.
        """

    @abstractmethod
    def refuse(self, result: Fields, call: Fields, text: str) -> None:
        """Make `result` say that `call` failed with `text`. `call` is empty if it isn't known."""

    def advise(self, items: list[Fields], index: int, text: str) -> None:
        """Add user text after the item at `index`."""
        items.insert(index + 1, {"role": "user", "content": text})

    def error(self, status: int, message: str) -> Fields:
        """In OpenAI's shape, unless the API has another."""
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": "loopwarden"}}

    def error_event(self, message: str) -> bytes:
        """Ends a stream that has begun."""
        return framed(self.error(self.refusal_status, message))


def replace(fields: Fields, **changes: object) -> Fields:
    """Returns the values that were there. None stands for no value, in both directions."""
    original = {key: fields.get(key) for key in changes}
    for key, value in changes.items():
        if value is None:
            fields.pop(key, None)
        else:
            fields[key] = value
    return original


def first_choice(reply: Fields, key: str = "choices") -> Fields:
    """Of the alternatives under `key`, the one that clients go on with."""
    for choice in mappings(reply.get(key)):
        if not choice.get("index"):
            return choice
    return {}
