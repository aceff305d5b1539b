"""Finds a model's input and output, and a tool's arguments and result, in a span and its events."""

import re
from typing import Any

from loopwarden.ingest.spans.span import Span
from loopwarden.wire.loose import Fields, first, mapping, mappings, parsed, word
from loopwarden.wire.turns import Result, ToolRequest, Turn, read_turns, role_of, text_of

_WITHHELD = ("__REDACTED__", "[REDACTED]", "<redacted>", "redacted-by-litellm", "<elided>")
_WRAPPERS = frozenset({"message", "message_content", "tool_call"})
_INDEX = re.compile(r"\d{1,9}")
_MAX_PATH_LENGTH = 12
_INPUTS = ("gen_ai.input.messages", "ai.prompt.messages", "gcp.vertex.agent.llm_request")
_OUTPUTS = ("gen_ai.output.messages", "ai.response.text", "gcp.vertex.agent.llm_response")
_ANY_INPUT = ("input.value", "langfuse.observation.input", "mlflow.spanInputs", "gen_ai.prompt")
_ANY_OUTPUT = (
    *("output.value", "langfuse.observation.output", "mlflow.spanOutputs", "gen_ai.completion"),
)
_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "tool_arguments", "ai.toolCall.args", "ai.toolCall.input"),
    *("gcp.vertex.agent.tool_call_args", "traceloop.entity.input", "gen_ai.tool.args"),
    *("gen_ai.tool.arguments", "gen_ai.tool.input", *_ANY_INPUT),
)
_RESULTS = (
    *("gen_ai.tool.call.result", "tool_response", "ai.toolCall.result", "ai.toolCall.output"),
    *("gcp.vertex.agent.tool_response", "traceloop.entity.output", "gen_ai.output"),
    *("gen_ai.tool.result", "gen_ai.tool.output", *_ANY_OUTPUT),
)
CONTENT_KEYS = frozenset({*_INPUTS, *_OUTPUTS, *_ARGUMENTS, *_RESULTS, "ai.response.toolCalls"})
CHOICE = "gen_ai.choice"
DETAILS = "gen_ai.client.inference.operation.details"
_MESSAGE_EVENTS = {f"gen_ai.{r}.message": r for r in ("system", "user", "assistant", "tool")}
_ROLES_OF_CLASSES = {"Human": "user", "AI": "assistant", "Tool": "tool", "System": "system"}
_SPELLS_A_CALL = re.compile(r'"(?:tool_?(?:calls?|use)|function_?call)"\s*:\s*\[?\s*\{', re.I)


def is_content(event: str, fields: Fields) -> bool:
    return event in (CHOICE, DETAILS, *_MESSAGE_EVENTS) or not CONTENT_KEYS.isdisjoint(fields)


def ends_content(event: str, fields: Fields) -> bool:
    """Whether this is the last that is logged of a call."""
    if event == DETAILS and "gen_ai.input.messages" not in fields:
        return "gen_ai.system_instructions" not in fields or "gen_ai.output.messages" in fields
    return event == CHOICE or first(fields, *_OUTPUTS, *_RESULTS) is not None


def model_input(span: Span) -> list[Turn]:
    given = span.attributes
    messages = (
        _messages(first(given, *_INPUTS), "user")
        or _unflatten(given, "llm.input_messages.")
        or _unflatten(given, "gen_ai.prompt.")
        or _messages(first(given, *_ANY_INPUT), "user")
        or [event for event in _logged(span) if "role" in event]
        or [_said(f, _MESSAGE_EVENTS[name]) for name, f in span.events if name in _MESSAGE_EVENTS]
    )
    return [_known(turn) for turn in read_turns([_plain(m) for m in messages if not _is_schema(m)])]


def _said(event: Fields, role: str) -> Fields:
    """The message of an event. Attributes can't nest, so its parts may be JSON as text."""
    given = first(event, "message", "content", "gen_ai.event.content")
    content = parsed(given)
    if isinstance(content, dict) and content.keys() & {"role", "parts", "tool_calls"}:
        return {"role": role, **_said(mapping(content.get("message")), role), **content}
    parts = mappings(content)
    own: Fields = {key: event[key] for key in ("id", "tool_calls", "finish_reason") if key in event}
    if any("toolResult" in part for part in parts):
        role = "user"
    # A tool's or a person's own JSON stays text.
    is_parts = any(part.keys() & {"type", "text", "toolUse", "toolResult"} for part in parts)
    if isinstance(content, dict) and content.keys() <= {"content"}:
        given = content.get("content")
    return {**own, "role": role, "content": content if is_parts else given}


def _logged(span: Span) -> list[Fields]:
    """Older Pydantic AI has the messages, and the reply as a choice, in one attribute."""
    return mappings(parsed(span.attributes.get("events")))


def _is_schema(message: Fields) -> bool:
    """Langfuse lists the tools that a model was offered among its messages."""
    return message.get("role") == "tool" and "function" in mapping(message.get("content"))


def _plain(message: Fields) -> Fields:
    """Without a framework's serialisation around it, and with a role that models have."""
    if parts := mappings(message.get("parts")):  # Google's parts list all kinds, most as null
        given = [{key: value for key, value in p.items() if value is not None} for p in parts]
        return {**message, "parts": given}
    path = message.get("id")
    if "kwargs" in message and isinstance(path, list) and path:
        name = str(path[-1]).partition("Message")[0]
        return {"role": _ROLES_OF_CLASSES.get(name, name), **mapping(message["kwargs"])}
    if "content" in (inner := mapping(message.get("data"))):
        return {"type": message.get("type"), **inner}
    if word(message, "role") == "tool-call" or word(message, "type") == "AIMessageChunk":
        return {**message, "role": "assistant"}
    return message


def model_output(span: Span) -> Turn:
    given = span.attributes
    choices = [event for name, event in span.events if name == CHOICE]
    choices += [event for event in _logged(span) if event.get("event.name") == CHOICE]
    whole = first(given, *_OUTPUTS, *_ANY_OUTPUT)
    messages = (
        _messages(first(given, *_OUTPUTS), "assistant")
        or _unflatten(given, "llm.output_messages.")
        or _unflatten(given, "gen_ai.completion.")
        or _messages(first(given, *_ANY_OUTPUT), "assistant")
        or [_said(choice, "assistant") for choice in choices[:1]]
    )
    if calls := given.get("ai.response.toolCalls"):
        messages = [*messages, {"tool_calls": calls}]
    said = Turn("assistant")
    for turn in read_turns(list(map(_plain, messages)), "assistant"):
        said.extend(_known(turn))
    if not messages and whole and _SPELLS_A_CALL.search(text_of(whole)):
        said.unread.append("reply with calls")
    return said


def _messages(value: object, role: str) -> list[Fields]:
    content = parsed(value)
    if isinstance(content, dict):
        choices = mappings(unbatched(first(content, "choices", "generations", "candidates")))
        if choices:
            reply = first(choices[0], "message", "content", "text")
            return [reply if isinstance(reply, dict) else {"role": role, "content": reply}]
        inner = unbatched(first(content, "messages", "contents", "output", "input"))
        if mappings(inner):
            return mappings(inner)
        if isinstance(inner, dict | str) and inner:
            return _messages(inner, role) or [{"role": role, "content": text_of(inner)}]
        single = mapping(content.get("content")) or mapping(content.get("message")) or content
        is_message = single.keys() & {"role", "content", "parts", "tool_calls", "kwargs"}
        return [{"role": role, **single} if _lacks_role(single) else single] if is_message else []
    if any(role_of(_plain(item)) for item in mappings(content)):
        return mappings(content)
    if isinstance(content, list) and not any("type" in item for item in mappings(content)):
        content = content and text_of(content)  # a structured answer, and no list of parts
    return [{"role": role, "content": content}] if content else []


def _lacks_role(message: Fields) -> bool:
    return not message.keys() & {"role", "type", "kwargs"}


def unbatched(value: Any) -> Any:
    """LangChain has a list for each prompt of a batch, and traces each prompt by itself."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], list) else value


def _unflatten(attributes: Fields, prefix: str) -> list[Fields]:
    """Rebuild messages from keys such as 0.message.tool_calls.0.tool_call.function.name."""
    tree: Fields = {}
    for key, value in attributes.items():
        if not key.startswith(prefix):
            continue
        steps = key[len(prefix) :].split(".", _MAX_PATH_LENGTH)
        path = ["content" if s == "contents" else s for s in steps if s not in _WRAPPERS]
        branch: Any = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {}) if isinstance(branch, dict) else None
        if path and isinstance(branch, dict):
            branch.setdefault(path[-1], value)
    return mappings(_with_lists(tree))


def _with_lists(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    if tree and all(map(_INDEX.fullmatch, tree)):
        return [_with_lists(tree[index]) for index in sorted(tree, key=int)]
    return {name: _with_lists(branch) for name, branch in tree.items()}


def _known(turn: Turn) -> Turn:
    """With content switched off, a message keeps its parts but they hold nothing."""
    turn.texts = [t for t in turn.texts if t not in _WITHHELD and t != '{"type":"text"}']
    turn.thoughts = [text for text in turn.thoughts if text not in _WITHHELD]
    turn.calls = [call._replace(args=_whole(call.args)) for call in turn.calls]
    turn.results = [result._replace(text=_given(result.text)) for result in turn.results]
    return turn


def _given(value: Any) -> Any:
    return None if value in _WITHHELD else value


def _whole(args: Any) -> Any:
    """Arguments that a length limit cut off are unknown: different ones may begin alike."""
    if isinstance(args, str) and args.startswith(("{", "[")) and args.rstrip()[-1] not in "}]":
        return None
    return None if args == "" else _given(args)


def tool_exchange(span: Span, call_id: str, tool: str) -> tuple[ToolRequest, Result]:
    given = span.attributes
    args, output = first(given, *_ARGUMENTS), first(given, *_RESULTS)
    args = _whole(_arguments_as_message(span) if args is None else args)
    output = _given(_result_as_message(span) if output is None else output)
    if given.get("gcp.vertex.agent.tool_response") == "{}" and args == output == "{}":
        args = output = None  # how Google's ADK withholds content
    # OpenLLMetry wraps LangChain's arguments and result in metadata that changes with each step.
    if "input_str" in (wrapped := mapping(parsed(args))):
        args = first(wrapped, "inputs", "input_str")
    content, failed = _unwrapped(output)
    text = None if content is None else text_of(content)
    return ToolRequest(call_id, tool, args), Result(call_id, tool, text, failed)


def _arguments_as_message(span: Span) -> Any:
    """Strands gives a tool's span the events of a model's: a message in, and a choice out."""
    for name, event in span.events:
        if name == "gen_ai.tool.message":
            return event.get("content")
    parts = _parts(span.attributes.get("gen_ai.input.messages"))
    return first(parts[0], "arguments") if parts else None


def _result_as_message(span: Span) -> Any:
    for name, event in span.events:
        if name == CHOICE:
            return first(event, "message", "content")
    parts = _parts(span.attributes.get("gen_ai.output.messages"))
    return first(parts[0], "response", "result", "content") if parts else None


def _parts(messages: object) -> list[Fields]:
    return [part for m in mappings(parsed(messages)) for part in mappings(m.get("parts"))]


def _unwrapped(output: object) -> tuple[object, bool]:
    """The result without LangChain's tool message around it, and whether it says it failed."""
    value = parsed(output)
    if isinstance(value, list) and value and all(list(mapping(p)) == ["text"] for p in value):
        return "\n".join(text_of(part["text"]) for part in value), False  # Bedrock's blocks
    fields = mapping(value)
    is_boxed = list(fields) == ["output"] and "tool_call_id" in text_of(fields["output"])
    if is_boxed or fields.keys() == {"output", "kwargs"}:
        output = fields["output"]
        fields = mapping(output)
    message = mapping(first(fields, "kwargs", "data")) or fields
    if "tool_call_id" in message and "content" in message:
        return message["content"], message.get("status") == "error"
    return output, fields.get("isError") is True
