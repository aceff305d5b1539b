"""Anthropic's Messages."""

from loopwarden.wire.api import EditableApi, Stream, replace
from loopwarden.wire.loose import Fields, mapping, mappings, parsed, word
from loopwarden.wire.sse import framed

_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
_PIECES = {
    "text": "text",
    "thinking": "thinking",
    "signature": "signature",
    "partial_json": "input",
}


class _MessagesStream(Stream):
    def __init__(self) -> None:
        self._message: Fields = {}
        self._usage: Fields = {}
        self._blocks: dict[str, Fields] = {}
        self._pieces: dict[tuple[str, str], list[str]] = {}

    def take(self, event: Fields) -> bool:
        delta = mapping(event.get("delta"))
        if "index" in event:
            index = str(event["index"])
            for key, piece in delta.items():
                if key in _PIECES and isinstance(piece, str):
                    self._pieces.setdefault((index, _PIECES[key]), []).append(piece)
            if block := mapping(event.get("content_block")):
                self._blocks[index] = block
            return block.get("type") == "tool_use"
        message = mapping(event.get("message"))
        self._message |= message or delta
        counts = mapping((message or event).get("usage"))
        self._usage |= {name: count for name, count in counts.items() if count is not None}
        self.error = event.get("error") or self.error
        self.ended |= bool(delta.get("stop_reason"))
        self.is_closed |= event.get("type") == "message_stop"
        return bool(MESSAGES.calls_in(message))

    def reply(self) -> Fields:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, key), pieces in self._pieces.items():
            if index in blocks and (text := "".join(pieces)):
                blocks[index][key] = parsed(text) if key == "input" else text
        content = [*mappings(self._message.get("content")), *blocks.values()]
        return self._message and {**self._message, "content": content, "usage": self._usage}


class Messages(EditableApi):
    name = "messages"
    stream = _MessagesStream
    provider = "anthropic"
    refusal_status = 402  # After a 400, Claude Code tries again, and then tries other models.
    keep_alive = framed({"type": "ping"}, "ping")

    def previous(self, request: Fields) -> str:
        return word(mapping(request.get("thread")), "previous_message_id")

    def names_of(self, request: Fields, reply: Fields) -> list[str]:
        return [word(reply, "id")] if request.get("thread") else []

    def reply_items(self, reply: Fields) -> list[Fields]:
        return [reply] if isinstance(reply.get("content"), list) else []

    def finish_reason(self, reply: Fields) -> str:
        return word(reply, "stop_reason")

    def calls_in(self, item: Fields) -> list[Fields]:
        return _blocks(item, "tool_use")

    def results_in(self, item: Fields) -> list[Fields]:
        return _blocks(item, "tool_result")

    def rename(self, call: Fields, name: str) -> Fields:
        return replace(call, name=name, input={})

    def rename_in_stream(self, events: list[Fields], names: dict[int, str]) -> None:
        blanks: dict[str, str] = {}
        number = 0
        for event in events:
            index, block = word(event, "index"), mapping(event.get("content_block"))
            whole = self.calls_in(mapping(event.get("message")))
            for call in [block] if block.get("type") == "tool_use" else whole:
                if number in names:
                    self.rename(call, names[number])
                    blanks[index] = "{}"
                number += 1
            if index in blanks and "partial_json" in (delta := mapping(event.get("delta"))):
                delta["partial_json"], blanks[index] = blanks[index], ""

    def refuse(self, result: Fields, call: Fields, text: str) -> None:
        result.update(content=text, is_error=True)

    def advise(self, items: list[Fields], index: int, text: str) -> None:
        if results := self.results_in(items[index]):
            blocks = items[index]["content"]
            blocks.insert(blocks.index(results[-1]) + 1, {"type": "text", "text": text})
        else:
            super().advise(items, index, text)

    def error(self, status: int, message: str) -> Fields:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, message: str) -> bytes:
        return framed(self.error(self.refusal_status, message), "error")


def _blocks(item: Fields, kind: str) -> list[Fields]:
    return [block for block in mappings(item.get("content")) if block.get("type") == kind]


MESSAGES = Messages()
