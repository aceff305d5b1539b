"""What a span means under the GenAI conventions, OpenInference, OpenLLMetry or the AI SDK's."""

import re
from dataclasses import replace

from loopwarden.ingest.spans.content import (
    CONTENT_KEYS,
    DETAILS,
    is_content,
    model_input,
    model_output,
    tool_exchange,
)
from loopwarden.ingest.spans.span import Role, Span, SpanEvent, SpanStep
from loopwarden.ingest.spans.unread import unread_in
from loopwarden.ingest.spans.usage import billing, span_usage
from loopwarden.model.errors import quoted
from loopwarden.model.event import reply_status
from loopwarden.model.jsontext import to_text
from loopwarden.model.parse import MAX_LABELS, MAX_NAME_LENGTH
from loopwarden.wire.loose import Fields, first, parsed, word

_ROLE_KEYS = (
    *("gen_ai.operation.name", "openinference.span.kind"),
    *("langsmith.span.kind", "langfuse.observation.type", "mlflow.spanType"),
    *("traceloop.span.kind", "llm.request.type", "ai.operationId"),
)
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "llm", "completion"), "model"),
    **dict.fromkeys(("generation", "chat_model"), "model"),
    **dict.fromkeys(("embeddings", "embedding"), "embedding"),
    **dict.fromkeys(("execute_tool", "tool", "ai.toolcall"), "tool"),
    **dict.fromkeys(("invoke_agent", "agent"), "agent"),
    **dict.fromkeys(("handoff", "agent_handoff"), "handoff"),
}
_NO_SPEND = frozenset({"invoke_workflow", "create_agent", "chain", "workflow", "task"})
_CONVERSATION = (
    *("loopwarden.run", "gen_ai.conversation.id", "session.id"),
    "traceloop.association.properties.session_id",
)
_TOOL = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id")
_MODEL = (
    *("gen_ai.response.model", "llm.model_name", "gen_ai.request.model", "embedding.model_name"),
    *("ai.response.model", "langfuse.observation.model.name", "mlflow.llm.model"),
)
_ONLY_MODELS_HAVE = (
    *("gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response", "ai.prompt.messages"),
    *("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.completion.0.role"),
)
_STANDARD_LABELS = {
    "service.version": ("service.version",),
    "deployment.environment": ("deployment.environment.name", "deployment.environment"),
}
_FINISH_REASON = (
    *("gen_ai.response.finish_reasons", "gen_ai.completion.0.finish_reason"),
    "llm.finish_reason",
)
_TYPE_NAME = re.compile(r"[\w.]+")
_MAX_UNREAD_LENGTH = 80
_LABEL = "loopwarden.label."
_HANDOFF_SPAN = "handoff to "


def read_step(span: Span) -> SpanStep:
    _gather(span)
    given = {**span.resource, **span.attributes}
    role = _role(span)
    service = word(span.resource, "service.name")
    step = SpanStep(
        trace=span.trace,
        id=span.id,
        parent=span.parent,
        start=span.start,
        end=span.end,
        role=role,
        conversation=word(given, *_CONVERSATION),
        agent=_agent(span, role),
        service="" if service.startswith("unknown_service") else service,
        tags=_tags(given),
        failure=_failure(span),
    )
    if role in ("model", "embedding"):
        _read_model(span, step)
        reason = parsed(first(given, *_FINISH_REASON))
        step.status = reply_status(reason[0] if isinstance(reason, list) and reason else reason)
    elif role == "tool":
        tool = word(given, *_TOOL) or span.name.removeprefix("execute_tool ")
        step.call, step.result = tool_exchange(span, word(given, *_CALL_ID), tool)
    elif role == "handoff":
        step.to = word(given, "gen_ai.handoff.to_agent") or span.name.removeprefix(_HANDOFF_SPAN)
    if step.lacks_content and (event := _unknown_event(span)) is not None:
        step.unread.append(f"the span event {quoted(event)}" if event else "a span's event")
    if not _is_summary(span) and (what := unread_in(span, step, CONTENT_KEYS)):
        step.unread.append(what)
    return step


def with_events(step: SpanStep, events: list[SpanEvent]) -> SpanStep:
    """The step with what it lacks taken from the log records of its span."""
    span = Span(trace=step.trace, id=step.id, events=events)
    _gather(span)
    step = replace(step, unread=list(step.unread))
    if step.call and step.result:
        call, result = tool_exchange(span, step.call.id, step.call.tool)
        step.call = call if step.call.args is None else step.call
        step.result = result if step.result.text is None else step.result
    elif step.role == "model":
        step.usage = step.usage or span_usage(span.attributes)
        _read_messages(span, step)
    elif step.role == "other":
        step.unread = step.unread or ["a model's messages, logged for a span that is no model's"]
    return step


def _gather(span: Span) -> None:
    """Brings what events and MLflow's encoding hide into plain attributes."""
    if "mlflow.spanType" in span.attributes:
        span.attributes = {key: parsed(value) for key, value in span.attributes.items()}
    for name, attributes in span.events:
        if name.startswith("gen_ai.content.") or is_content(name, attributes):
            own = {key: value for key, value in attributes.items() if _is_qualified(key)}
            span.attributes = {**own, **span.attributes}


def _is_qualified(key: str) -> bool:
    return "." in key or key in CONTENT_KEYS


def _unknown_event(span: Span) -> str | None:
    with_content = ((n, f) for n, f in span.events if first(f, "content", "message") is not None)
    return next(
        (n for n, f in with_content if ("gen_ai" in n or not n) and not is_content(n, f)), None
    )


def _is_summary(span: Span) -> bool:
    """Google's ADK adds one for parallel calls, which have spans of their own."""
    return word(span.attributes, *_TOOL) == "(merged tools)"


def _role(span: Span) -> Role:
    given = span.attributes
    if _is_summary(span):
        return "other"
    said = [word(given, key).lower() for key in _ROLE_KEYS if key in given]
    role = next((_ROLES[name] for name in said if name in _ROLES), None)
    if role == "tool" and span.name.startswith(_HANDOFF_SPAN):
        return "handoff"
    if role == "agent" and span.name == "agent" and "langgraph" in word(given, "metadata"):
        return "other"  # the node that calls the model, in every step of LangGraph's own agent
    if role or _NO_SPEND.intersection(said):
        return role or "other"
    # Instrumentation from before there were operation names.
    if "gen_ai.tool.name" in given or span.name.startswith("execute_tool "):
        return "tool"
    if word(given, "ai.operationId").lower().endswith(".doembed"):
        return "embedding"
    has_messages = first(given, *_ONLY_MODELS_HAVE) is not None
    if word(given, *_MODEL) and (span_usage(given) or span.failed or has_messages):
        return "model"
    return "agent" if "agent_name" in given or span.name.startswith("invoke_agent ") else "other"


def _agent(span: Span, role: Role) -> str:
    given = span.attributes
    name = word(given, "gen_ai.handoff.from_agent", "gen_ai.agent.name", "agent.name")
    if name or role != "agent":
        return name
    name = word(given, "agent_name", "graph.node.id", "traceloop.entity.name", "gen_ai.agent.id")
    return name or span.name.removeprefix("invoke_agent").strip()


def _tags(given: Fields) -> Fields:
    # An exporter can't mend a span that is refused for its labels, and its spend would be lost.
    named = [(key[len(_LABEL) :], value) for key, value in given.items() if key.startswith(_LABEL)]
    labels = {_cut(key): _cut(value) for key, value in named[:MAX_LABELS]}
    for name, keys in _STANDARD_LABELS.items():
        if (value := word(given, *keys)) and len(labels) < MAX_LABELS:
            labels.setdefault(name, _cut(value))
    return {"fleet": given.get("loopwarden.fleet"), "labels": labels or None}


def told_failure(step: SpanStep) -> Fields:
    """With content withheld, a tool's failures that differ have only their type in common."""
    kind = step.failure.get("error", "")
    if step.call and step.call.args is None and _TYPE_NAME.fullmatch(kind):
        return {"status": "error", "data": {"error_type": kind}}
    return step.failure


def _failure(span: Span) -> Fields:
    raised = next((fields for name, fields in reversed(span.events) if name == "exception"), {})
    kind = word(span.attributes, "error.type")
    said = word(span.attributes, "gen_ai.tool.status", "langfuse.observation.level").lower()
    # Only the status ERROR may have a description.
    if said == "error" or (span.failed is None and span.status_message):
        span.failed = True
    # An exception on a span whose status is OK was handled.
    if not (span.failed or (span.failed is None and (kind or raised))):
        return {}
    parts = (word(raised, "exception.type"), word(raised, "exception.message"))
    error = (": ".join(filter(None, parts)) if parts[1] else span.status_message) or kind
    return {"error": error or parts[0]} if error or parts[0] else {"status": "error"}


def _read_model(span: Span, step: SpanStep) -> None:
    step.billing = {
        "model": word(span.attributes, *_MODEL, "ai.model.id"),
        **billing(span.attributes),
    }
    step.usage = span.usage or span_usage(span.attributes)
    step.is_logged = span.name == DETAILS
    if sum(bool(span_usage(fields)) for name, fields in span.events if name == DETAILS) > 1:
        step.unread.append("several model calls as events of one span")
    step.response_id = word(span.attributes, "gen_ai.response.id")
    if step.role == "model":
        _read_messages(span, step)


def _read_messages(span: Span, step: SpanStep) -> None:
    turns = []
    if not step.heard:
        history = model_input(span)
        replies = [index for index, turn in enumerate(history) if turn.role == "assistant"]
        turns = history[max(replies, default=0) :]
        step.history_length = len(history)
        step.heard = [turn for turn in turns if turn.role != "system"]
        if not any(turn.texts or turn.calls or turn.results for turn in step.heard):
            step.heard = []
    if not step.said:
        turns.append(said := model_output(span))
        step.said = said if said.texts or said.thoughts or said.calls else None
    if what := next((what for turn in turns for what in turn.unread), None):
        step.unread.append(f"a message's {what[:_MAX_UNREAD_LENGTH]}")


def _cut(value: object) -> object:
    text = value if value is None or isinstance(value, str) else to_text(value)
    return text and text[:MAX_NAME_LENGTH]
