"""OpenAI's and Anthropic's messages: a list of them, one a line, or under a key of an object."""

import re
from collections.abc import Iterator

from loopwarden.ingest.conversation import Conversation
from loopwarden.ingest.formats.ai_sdk import AI_SDK, is_ai_sdk, plain_messages, step_as_message
from loopwarden.ingest.formats.reader import Context, FormatReader, time_of
from loopwarden.ingest.signs import holds_transcript, holds_work
from loopwarden.model.errors import quoted
from loopwarden.model.usage import read_reply
from loopwarden.wire.clients import plain_result
from loopwarden.wire.loose import Fields, first, mapping, mappings, parsed, word
from loopwarden.wire.turns import Turn, is_fragment, role_of, unboxed

MAX_HELD_MESSAGES = 10_000
_LISTS = ("messages", "traj", "trajectory", "history", "conversation", "input")
_RUN_KEYS = ("conversation_id", "session_id", "thread_id", "run_id")
_CALL_AS_TEXT = re.compile(
    r"^\s{0,8}<(?:tool_call>|function=|function_calls>|invoke name=|"
    r"(?:execute_command|execute_bash|execute_ipython|read_file|"
    r"write_to_file|replace_in_file|use_mcp_tool)>)",
    re.MULTILINE,
)
_Held = tuple[Fields, int]
"""A message and its line."""


def messages_in(record: Fields) -> list[Fields]:
    for name in _LISTS:
        messages = [unboxed(message) for message in mappings(parsed(record.get(name)))]
        if any(map(role_of, messages)):
            return messages
    return []


def reply_in(response: Fields) -> Fields | None:
    """The message of a chat completion, with the completion's model, usage and time."""
    choices = mappings(response.get("choices"))
    message = mapping(choices[0].get("message")) if choices else None
    if message:
        finish_reason = choices[0].get("finish_reason")
        return {**response, "role": "assistant", "finish_reason": finish_reason, **message}
    if response.get("object") == "response" and (items := mappings(response.get("output"))):
        return {**response, "role": "assistant", "content": _parts(items), "reasoning": None}
    response = unboxed(response)
    return response if role_of(response) else step_as_message(response)


def _parts(items: list[Fields]) -> list[Fields]:
    """The output of the Responses API as the parts of one message."""
    parts: list[Fields] = []
    for item in items:
        if "role" in item:
            content = item.get("content")
            parts += [{"text": content}] if isinstance(content, str) else mappings(content)
        elif role_of(item):
            parts.append(item)
        else:
            parts += as_function_items(item)
    return parts


def as_function_items(item: Fields) -> list[Fields]:
    """The Responses API has a type of item for each of its own tools, such as `mcp_call`."""
    kind, call_id = word(item, "type"), word(item, "call_id", "id")
    items: list[Fields] = []
    if kind.endswith("_call"):
        args = first(item, "arguments", "action", "actions", "queries", "code", "operation")
        name = word(item, "name") or kind.removesuffix("_call")
        items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": args})
    output = first(item, "error", "output", "outputs", "results")
    if kind.endswith("_call_output") or (items and output is not None):
        failed = bool(item.get("error")) or item.get("status") == "failed" or None
        answer = {"type": "function_call_output", "call_id": call_id, "is_error": failed}
        items.append({**answer, "output": output})
    return items


def _with_raw_calls(message: Fields) -> Fields:
    """LangChain keeps the calls that it couldn't parse apart; older versions, all of them."""
    if "additional_kwargs" not in message:
        return message
    calls = [*mappings(message.get("tool_calls")), *mappings(message.get("invalid_tool_calls"))]
    raw = mapping(message["additional_kwargs"])
    return {
        **message,
        "tool_calls": calls or raw.get("tool_calls"),
        "function_call": None if calls else raw.get("function_call"),
    }


class ChatReader(FormatReader):
    name = "chat messages"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._held: list[_Held] = []
        self._group: tuple[int, str] = (0, "")
        self._conversation: Conversation | None = None
        self.loose_line: int | None = None
        """Of the first message that stood in no record of a whole conversation."""
        self._last: tuple[Conversation, str, list[Fields]] | None = None
        """The last whole conversation, with the run that it named and its messages."""

    @staticmethod
    def recognises(record: Fields) -> bool:
        return bool(reply_in(record) or messages_in(record))

    def claims(self, record: Fields) -> bool:
        return bool(as_function_items(record)) and "sessionId" not in record

    def read(self, record: Fields, array: int) -> Iterator[Fields]:
        message = reply_in(record) or (record if self.claims(record) else None)
        if message is None:
            yield from self._whole(record)
            return
        self.loose_line = self.loose_line or self.context.line
        group = (array, word(record, *_RUN_KEYS))
        if group != self._group:
            yield from self.finish()
            self._group = group
        self._held.append((message, self.context.line))
        if len(self._held) >= MAX_HELD_MESSAGES or self.context.live:
            yield from self._release()

    def finish(self) -> Iterator[Fields]:
        yield from self._finish_whole()
        yield from self._release()
        if self._conversation:
            yield from self._conversation.finish()
        self._conversation = None

    def _release(self) -> Iterator[Fields]:
        held, self._held = self._held, []
        if held:
            if not self._conversation:
                run = self._group[1] or self.context.name_run([message for message, _ in held])
                self._conversation = self.conversation(run)
            yield from self._events(self._conversation, held)

    def _whole(self, record: Fields) -> Iterator[Fields]:
        messages, run = messages_in(record), word(record, *_RUN_KEYS)
        conversation, named, before = self._last or (None, "", [])
        known = len(before)
        # A log with a record for each request repeats the history, which counts once.
        goes_on = named == run and known < len(messages) and messages[:known] == before
        if not (conversation and goes_on):
            yield from self._finish_whole()
            conversation, known = self.conversation(run or self.context.name_run(messages)), 0
        self._last = conversation, run, messages
        usage = _usage(record)
        model = {"model": usage.pop("model")} if "model" in usage else {}
        for key, value in record.items():
            if key not in (*_LISTS, "tools", "functions") and _is_further_work(value, messages):
                self.context.unread(f"calls or messages under {quoted(key)}")
        new = [({**model, **message}, self.context.line) for message in messages[known:]]
        yield from self._events(conversation, new)
        if usage and not any(_usage(message).keys() - {"model"} for message in messages):
            yield conversation.spend(None, **model, **usage)

    def _finish_whole(self) -> Iterator[Fields]:
        last, self._last = self._last, None
        if last:
            yield from last[0].finish()

    def _events(self, conversation: Conversation, held: list[_Held]) -> Iterator[Fields]:
        turns: list[tuple[Turn, Fields, Fields, int]] = []
        for message, line in self._plain(held):
            with self.context.at(line):
                usage = _usage(message)
                turn = self.turn(message, usage=usage if role_of(message) == "assistant" else None)
                if turn.role == "assistant" and not turn.calls and _CALL_AS_TEXT.search(turn.text):
                    self.context.unread("a call that is written as text")
            turn.results = [plain_result(result) for result in turn.results]
            if (
                turns
                and turns[-1][0].role == turn.role == "assistant"
                and _same_reply(turns[-1][1], message)
            ):
                reply, before, earlier, line = turns.pop()
                reply.extend(turn)
                turn, message, usage = reply, {**before, **message}, {**earlier, **usage}
            turns.append((turn, message, usage, line))
        awaited = _awaited([turn for turn, *_ in turns])
        for (turn, message, usage, line), ids in zip(turns, awaited, strict=True):
            with self.context.at(line):
                if turn.role == "assistant":
                    self.checked(usage)
                yield from conversation.take(turn, time_of(message), usage, ids)

    def _plain(self, held: list[_Held]) -> Iterator[_Held]:
        for message, line in held:
            if is_ai_sdk(message):
                self.name = AI_SDK
                yield from ((plain, line) for plain in plain_messages(message))
            elif "role" in message or role_of(message):
                if message.get("role") != "exit":  # mini-SWE-agent's note of how it ended
                    yield _with_raw_calls(message), line
            elif items := as_function_items(message):
                yield from ((item, line) for item in items)
            elif holds_work(message):
                self.context.unread(f"item {quoted(word(message, 'type'))}", line)


def _is_further_work(value: object, messages: list[Fields]) -> bool:
    """Beside a list of messages there may be the reply to them, or a copy of some of them."""
    if not holds_transcript(value):
        return False
    listed = mappings(value) or messages_in(mapping(value)) or [mapping(value)]
    return listed[-1] not in messages


def _same_reply(before: Fields, message: Fields) -> bool:
    """A reply may be saved an item or a block at a time, each with the reply's id and usage."""
    reply_id = word(message, "id")
    if reply_id.startswith("msg_") and reply_id == word(before, "id"):
        return True
    return is_fragment(message) or before.get("type") == "reasoning"


def _awaited(turns: list[Turn]) -> list[set[str]]:
    """For each turn, the calls that are answered once the model has stopped speaking."""
    found: list[set[str]] = []
    ids: set[str] = set()
    replying = False
    for turn in reversed(turns):
        if replying and turn.role != "assistant":
            ids = set()
        replying = turn.role == "assistant"
        ids.update(result.id for result in turn.results if result.id)
        # Where each call has the same id, the result is the latest call's.
        if ids.intersection(call.id for call in turn.calls):
            ids = ids.difference(call.id for call in turn.calls)
        found.append(ids)
    return found[::-1]


def _usage(reply: Fields) -> Fields:
    # mini-SWE-agent keeps the provider's whole response beside each reply.
    beside = mapping(mapping(reply.get("extra")).get("response"))
    usage = read_reply({**beside, **reply})
    # LangChain's older messages have only the provider's usage.
    about = mapping(reply.get("response_metadata"))
    if "input_tokens" not in usage and (counts := first(about, "token_usage", "usage")):
        usage |= read_reply({**reply, "usage": counts})
    return usage
