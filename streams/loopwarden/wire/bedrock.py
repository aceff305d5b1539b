"""Amazon Bedrock's Converse, for reading."""

from loopwarden.wire.api import Api, Stream
from loopwarden.wire.loose import Fields, mapping, parsed, word


class _BedrockStream(Stream):
    """Takes ConverseStream's events as the SDKs decode them."""

    def __init__(self) -> None:
        self._head: Fields = {}
        self._calls: dict[str, Fields] = {}
        self._pieces: dict[str, list[str]] = {}

    def take(self, event: Fields) -> bool:
        self._head |= mapping(event.get("messageStop")) | mapping(event.get("metadata"))
        self.ended |= "messageStop" in event
        block = mapping(event.get("contentBlockStart") or event.get("contentBlockDelta"))
        index, delta = word(block, "contentBlockIndex"), mapping(block.get("delta"))
        if call := mapping(mapping(block.get("start")).get("toolUse")):
            self._calls[index] = call
        if call or "text" in delta or "toolUse" in delta:
            piece = word(delta, "text") or word(mapping(delta.get("toolUse")), "input")
            self._pieces.setdefault(index, []).append(piece)
        return index in self._calls

    def reply(self) -> Fields:
        content = [
            {"toolUse": {**self._calls[index], "input": parsed("".join(pieces) or "{}")}}
            if index in self._calls
            else {"text": "".join(pieces)}
            for index, pieces in self._pieces.items()
        ]
        return {**self._head, "output": {"message": {"role": "assistant", "content": content}}}


class Bedrock(Api):
    name = "bedrock"
    stream = _BedrockStream

    def reply_items(self, reply: Fields) -> list[Fields]:
        message = mapping(mapping(reply.get("output")).get("message"))
        return [message] if message else []

    def finish_reason(self, reply: Fields) -> str:
        return word(reply, "stopReason")


BEDROCK = Bedrock()
