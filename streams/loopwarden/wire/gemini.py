"""Gemini's generateContent. Its fields are read in camel case and in snake case."""

from itertools import groupby

from loopwarden.wire.api import EditableApi, Stream, first_choice, replace
from loopwarden.wire.loose import Fields, first, mapping, mappings, word
from loopwarden.wire.turns import Turn, read_turn

_STATUSES = {400: "FAILED_PRECONDITION", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


class _GeminiStream(Stream):
    def __init__(self) -> None:
        self._head: Fields = {}
        self._candidate: Fields = {}
        self._parts: list[Fields] = []

    def take(self, event: Fields) -> bool:
        candidate = first_choice(event, "candidates")
        content = mapping(candidate.get("content"))
        self._head |= event
        self._candidate |= candidate
        self._parts += mappings(content.get("parts"))
        self.error = event.get("error") or self.error
        self.ended |= bool(candidate.get("finishReason"))
        return bool(GEMINI.calls_in(content))

    def reply(self) -> Fields:
        parts: list[Fields] = []
        for thought, run in groupby(self._parts, _kind_of_text):
            if thought is None:
                parts += run
            else:
                parts.append({"text": "".join(part["text"] for part in run), "thought": thought})
        candidate = {**self._candidate, "content": {"role": "model", "parts": parts}}
        return {**self._head, "candidates": [candidate] if self._candidate else []}


class Gemini(EditableApi):
    name = "gemini"
    stream = _GeminiStream
    provider = "gemini"
    history_key = "contents"
    keep_alive = b"\n"  # Google's clients take a comment for the beginning of an error.

    def items(self, request: Fields) -> list[Fields]:
        contents = request.get("contents")
        if isinstance(contents, str):
            return [{"role": "user", "parts": [{"text": contents}]}]
        return [contents] if isinstance(contents, dict) else mappings(contents)

    def is_reply(self, item: Fields) -> bool:
        return item.get("role") == "model"

    def turn(self, item: Fields) -> Turn:
        return read_turn(item, "user")

    def max_output(self, request: Fields) -> object:
        config = mapping(first(request, "generationConfig", "generation_config"))
        return first(config, "maxOutputTokens", "max_output_tokens")

    def reply_items(self, reply: Fields) -> list[Fields]:
        content = mapping(first_choice(reply, "candidates").get("content"))
        return [content] if content else []

    def finish_reason(self, reply: Fields) -> str:
        return word(first_choice(reply, "candidates"), "finishReason", "finish_reason")

    def calls_in(self, item: Fields) -> list[Fields]:
        return _inside(item, "functionCall", "function_call")

    def results_in(self, item: Fields) -> list[Fields]:
        return _inside(item, "functionResponse", "function_response")

    def signature(self, reply: list[Fields]) -> str:
        parts = (part for item in reply for part in mappings(item.get("parts")))
        calls = (part for part in parts if first(part, "functionCall", "function_call"))
        return word(next(calls, {}), "thoughtSignature", "thought_signature")

    def rename(self, call: Fields, name: str) -> Fields:
        return replace(call, name=name, args={})

    def rename_in_stream(self, events: list[Fields], names: dict[int, str]) -> None:
        items = (item for event in events for item in self.reply_items(event))
        for number, call in enumerate(call for item in items for call in self.calls_in(item)):
            if number in names:
                self.rename(call, names[number])

    def refuse(self, result: Fields, call: Fields, text: str) -> None:
        result.update(name=call.get("name") or result.get("name"), response={"error": text})

    def advise(self, items: list[Fields], index: int, text: str) -> None:
        items.insert(index + 1, {"role": "user", "parts": [{"text": text}]})

    def error(self, status: int, message: str) -> Fields:
        name = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": name}}


def _inside(item: Fields, *keys: str) -> list[Fields]:
    return mappings([first(part, *keys) for part in mappings(item.get("parts"))])


def _kind_of_text(part: Fields) -> bool | None:
    return bool(part.get("thought")) if isinstance(part.get("text"), str) else None


GEMINI = Gemini()
