"""OpenAI's Responses."""

from loopwarden.wire.api import EditableApi, Stream, replace
from loopwarden.wire.loose import Fields, first, mapping, mappings, word
from loopwarden.wire.sse import framed
from loopwarden.wire.turns import Result, ToolRequest, Turn, read_call, read_turn

_NAMED = ("function_call", "custom_tool_call")
_BUILT_IN = ("shell_call", "local_shell_call", "apply_patch_call")
"""Tools that OpenAI defines and the client runs. Their calls have no name."""
_OUTPUTS = tuple(f"{kind}_output" for kind in (*_NAMED, *_BUILT_IN))
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesStream(Stream):
    def __init__(self) -> None:
        self._response: Fields = {}
        self._done: list[Fields] = []
        self._pieces: list[str] = []
        """Of the item that isn't done."""

    def take(self, event: Fields) -> bool:
        if isinstance(delta := event.get("delta"), str):
            self._pieces += [] if event.get("type") == "response.audio.delta" else [delta]
            return False
        kind, item = event.get("type"), mapping(event.get("item"))
        if kind == "response.output_item.done":
            self._done.append(item)
            self._pieces.clear()
        elif kind == "error":
            self.error = event.get("error") or event
        elif response := mapping(event.get("response")):
            self._response, self.error = response, response.get("error")
            self.ended = self.is_closed = kind in _ENDS
            return any(map(RESPONSES.calls_in, RESPONSES.reply_items(response)))
        return bool(RESPONSES.calls_in(item))

    def reply(self) -> Fields:
        if self._response.get("output"):
            return self._response
        begun = [{"role": "assistant", "content": "".join(self._pieces)}] if self._pieces else []
        return {**self._response, "output": [*self._done, *begun]}


class Responses(EditableApi):
    name = "responses"
    stream = _ResponsesStream
    provider = "openai"
    history_key = "input"
    keep_alive = framed({"type": "keepalive"}, "keepalive")

    def items(self, request: Fields) -> list[Fields]:
        prompt = request.get("input")
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return mappings(prompt)

    def is_reply(self, item: Fields) -> bool:
        if "role" in item:
            return bool(item["role"] == "assistant")
        kind = word(item, "type")
        return kind in ("reasoning", "item_reference") or kind.endswith("_call")

    def turn(self, item: Fields) -> Turn:
        kind = word(item, "type")
        if kind in _BUILT_IN:
            return Turn("assistant", calls=[self.read_call(item)])
        if kind in _OUTPUTS[len(_NAMED) :]:
            return Turn("tool", results=[_built_in_result(item)])
        if kind not in _NAMED and (kind.endswith("_call") or kind == "item_reference"):
            return Turn("assistant")  # The provider ran it, or has it.
        return read_turn(item)

    def previous(self, request: Fields) -> str:
        stored = mapping(request.get("conversation"))
        return word(request, "previous_response_id", "conversation") or word(stored, "id")

    def names_of(self, request: Fields, reply: Fields) -> list[str]:
        stored = self.previous(request) if request.get("conversation") else ""
        last = [word(item, "id") for item in self.reply_items(reply)[-1:]]
        return list(filter(None, [word(reply, "id"), stored, *last]))

    def reply_items(self, reply: Fields) -> list[Fields]:
        return mappings(reply.get("output"))

    def finish_reason(self, reply: Fields) -> str:
        return word(reply, "status")

    def calls_in(self, item: Fields) -> list[Fields]:
        kind = item.get("type")
        is_hosted = kind == "shell_call" and "container_id" in mapping(item.get("environment"))
        return [item] if kind in _NAMED or (kind in _BUILT_IN and not is_hosted) else []

    def results_in(self, item: Fields) -> list[Fields]:
        return [item] if item.get("type") in _OUTPUTS else []

    def read_call(self, call: Fields) -> ToolRequest:
        if call.get("type") not in _BUILT_IN:
            return read_call(call)
        tool = call["type"].removesuffix("_call")
        return ToolRequest(word(call, "call_id"), tool, first(call, "action", "operation"))

    def rename(self, call: Fields, name: str) -> Fields:
        if call["type"] == "custom_tool_call":
            return replace(call, name=name, input="", namespace=None)
        gone = dict.fromkeys(("namespace", "action", "operation", "environment"))
        return replace(call, type="function_call", name=name, arguments="{}", **gone)

    def rename_in_stream(self, events: list[Fields], names: dict[int, str]) -> None:
        by_index: dict[str, tuple[str | None, str]] = {}
        blanked: set[str] = set()
        for event in events:
            index, item = _index_of(event), mapping(event.get("item"))
            if self.calls_in(item) and index not in by_index:
                by_index[index] = names.get(len(by_index)), item["type"]
            name, kind = by_index.get(index, (None, ""))
            if name and item:
                self.rename(item, name)
                if event.get("type") == "response.output_item.added" and "arguments" in item:
                    item["arguments"] = ""
            elif name and kind in _BUILT_IN:
                event.clear()
            elif name:
                blank = "{}" if kind == "function_call" else ""
                new = {"name": name, "arguments": blank, "input": blank}
                new["delta"] = "" if index in blanked else blank
                event.update({key: new[key] for key in new if key in event})
                blanked.add(index)
            whole = self.reply_items(mapping(event.get("response")))
            for number, call in enumerate(filter(self.calls_in, whole)):
                if number in names:
                    self.rename(call, names[number])

    def refuse(self, result: Fields, call: Fields, text: str) -> None:
        kind = word(call, "type")
        result.update({"type": f"{kind}_output"} if kind else {}, output=text)
        if "name" in result:
            replace(result, name=call.get("name"))
        if kind == "shell_call":
            outcome = {"type": "exit", "exit_code": 1}
            result["output"] = [{"stdout": "", "stderr": text, "outcome": outcome}]
        elif kind == "apply_patch_call":
            result["status"] = "failed"

    def error_event(self, message: str) -> bytes:
        # Codex tries again after any other code.
        response = {"status": "failed", "error": {"code": "invalid_prompt", "message": message}}
        return framed({"type": "response.failed", "response": response}, "response.failed")


def _index_of(event: Fields) -> str:
    return word(event, "output_index", "item_id") or word(mapping(event.get("item")), "call_id")


def _built_in_result(item: Fields) -> Result:
    output, failed = item.get("output"), item.get("status") == "failed"
    if runs := mappings(output):
        failed |= any(mapping(run.get("outcome")).get("exit_code") != 0 for run in runs)
        output = "\n".join(word(run, "stdout") + word(run, "stderr") for run in runs)
    return Result(word(item, "call_id", "id"), "", str(output or ""), failed)


RESPONSES = Responses()
