"""OpenAI's Chat Completions."""

from loopwarden.model.jsontext import dumps
from loopwarden.wire.api import EditableApi, Stream, first_choice, replace
from loopwarden.wire.loose import Fields, first, mapping, mappings, word

_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")


class _ChatStream(Stream):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._texts: dict[str, list[str]] = {}
        self._order = _CallOrder()
        self._calls: dict[int, list[Fields]] = {}
        self._finish_reason: object = None

    def take(self, event: Fields) -> bool:
        choice = first_choice(event)
        if not self._head.get("model") or event.get("usage") or "x_groq" in event:
            self._head |= {key: value for key, value in event.items() if value}
        if usage := choice.get("usage"):  # Moonshot
            self._head["usage"] = usage
        if error := event.get("error"):
            self.error = error
        if reason := choice.get("finish_reason"):
            self._finish_reason, self.ended = reason, True
        delta = mapping(choice.get("delta"))
        for key, text in delta.items():
            if key in _TEXTS and isinstance(text, str):
                self._texts.setdefault(key, []).append(text)
        if not (delta.get("tool_calls") or delta.get("function_call")):
            return False
        for piece in CHAT.calls_in(delta):
            self._calls.setdefault(self._order.number_of(piece), []).append(piece)
        return True

    def reply(self) -> Fields:
        message: Fields = {key: "".join(texts) for key, texts in self._texts.items()}
        message |= {"role": "assistant", "tool_calls": list(map(_joined, self._calls.values()))}
        choices = [{"message": message, "finish_reason": self._finish_reason}]
        return {**self._head, "choices": choices if self._head else []}


class Chat(EditableApi):
    name = "chat"
    stream = _ChatStream
    provider = "openai"

    def reply_items(self, reply: Fields) -> list[Fields]:
        message = mapping(first_choice(reply).get("message"))
        return [message] if message else []

    def finish_reason(self, reply: Fields) -> str:
        return word(first_choice(reply), "finish_reason")

    def calls_in(self, item: Fields) -> list[Fields]:
        return mappings(item.get("tool_calls")) or mappings([item.get("function_call")])

    def results_in(self, item: Fields) -> list[Fields]:
        return [item] if item.get("role") in ("tool", "function") else []

    def rename(self, call: Fields, name: str) -> Fields:
        if "custom" in call:
            return replace(_named(call), name=name, input="")
        return replace(_named(call), name=name, arguments="{}")

    def restore(self, call: Fields, original: Fields) -> None:
        replace(_named(call), **original)

    def rename_in_stream(self, events: list[Fields], names: dict[int, str]) -> None:
        order, renamed = _CallOrder(), set()
        for event in events:
            for piece in self.calls_in(mapping(first_choice(event).get("delta"))):
                if (number := order.number_of(piece)) in renamed:
                    inner = _named(piece)
                    inner.pop("name", None)
                    inner.update(dict.fromkeys(inner.keys() & {"arguments", "input"}, ""))
                elif number in names:
                    self.rename(piece, names[number])
                    renamed.add(number)

    def refuse(self, result: Fields, call: Fields, text: str) -> None:
        result["content"] = text
        if "name" in result and call:
            result["name"] = self.read_call(call).tool


def asking_for_usage(request: Fields, body: bytes) -> bytes | None:
    """A stream has no usage unless it is asked for. None if `body` needs no change."""
    options = mapping(request.get("stream_options"))
    if request.get("stream") is not True or options.get("include_usage"):
        return None
    if "stream_options" in request or not body.startswith(b"{"):
        return dumps({**request, "stream_options": {**options, "include_usage": True}})
    return b'%b,"stream_options":{"include_usage":true}}' % body.rstrip()[:-1]


def is_only_usage(event: Fields) -> bool:
    return bool(event.get("usage")) and not event.get("choices")


def _named(call: Fields) -> Fields:
    inner = first(call, "function", "custom")
    return inner if isinstance(inner, dict) else call


class _CallOrder:
    """Some servers give all calls one index, or none, so a new id also begins a call."""

    def __init__(self) -> None:
        self._count = 0
        self._latest: dict[str, tuple[int, str]] = {}

    def number_of(self, piece: Fields) -> int:
        index, given = word(piece, "index"), word(piece, "id")
        number, known = self._latest.get(index, (-1, ""))
        if number < 0 or (given and known and given != known and _named(piece).get("name")):
            number, self._count = self._count, self._count + 1
            self._latest[index] = number, given
        return number


def _joined(pieces: list[Fields]) -> Fields:
    kind, key = ("custom", "input") if "custom" in pieces[0] else ("function", "arguments")
    inner = [_named(piece) for piece in pieces]
    name = next(filter(None, (word(one, "name") for one in inner)), "")
    given = [one[key] for one in inner if one.get(key) is not None]
    # A server that doesn't stream arguments may send them as an object.
    args = "".join(given) if all(isinstance(part, str) for part in given) else given[-1]
    call_id = next(filter(None, (word(piece, "id") for piece in pieces)), "")
    signed = {key: piece[key] for piece in pieces for key in piece.keys() & {"extra_content"}}
    return {**signed, "id": call_id, "type": kind, kind: {"name": name, key: args}}


CHAT = Chat()
