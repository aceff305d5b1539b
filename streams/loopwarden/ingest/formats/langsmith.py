"""LangSmith's runs, as its API and SDK give them: one after another, or nested in `child_runs`.

Every chain's run repeats the history, so only the runs of models and tools are read.
"""

import re
from collections.abc import Iterator
from typing import Any

from loopwarden.ingest.formats.reader import Context
from loopwarden.ingest.formats.spans import SpanReader, nanoseconds
from loopwarden.ingest.shapes import Shape, arguments
from loopwarden.ingest.signs import has_counts
from loopwarden.ingest.spans.content import unbatched
from loopwarden.ingest.spans.span import Span
from loopwarden.ingest.spans.wire import attempt
from loopwarden.model.bounded import Recent
from loopwarden.model.errors import BadRecord, quoted
from loopwarden.model.parse import snake_case
from loopwarden.model.usage import read_counts, read_reply
from loopwarden.wire.loose import Fields, first, mapping, mappings, parsed, short_hash, word

MAX_REMEMBERED_PARENTS = 100_000
_OPERATIONS = {
    **dict.fromkeys(("llm", "chat_model"), "chat"),
    **dict.fromkeys(("chain", "prompt", "parser", "retriever"), "chain"),
    "tool": "execute_tool",
    "embedding": "embeddings",
}
_SPEAKER = re.compile(r"^(System|Human|AI|Tool|Function): ", re.MULTILINE)
_CONTROL_FLOW = ("GraphInterrupt", "ParentCommand", "NodeInterrupt")
_TOOL = Shape(
    "a tool's run",
    {"inputs": arguments},
    "outputs extra metadata custom_metadata serialized feedback_stats costs token_usage "
    "inputs_preview outputs_preview",
)
_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


class LangSmithReader(SpanReader):
    name = "LangSmith"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._traces: Recent[str, str] = Recent(MAX_REMEMBERED_PARENTS)

    @staticmethod
    def recognises(record: Fields) -> bool:
        is_run = "run_type" in record or "runType" in record
        marks = ("inputs", "outputs", "dotted_order", "parent_run_id", "child_runs", "trace_id")
        return is_run and any(mark in record for mark in marks)

    def read(self, record: Fields, array: int) -> Iterator[Fields]:
        return self.take(self._spans(record, None))

    def _spans(self, record: Fields, above: Span | None) -> Iterator[Span | BadRecord]:
        run = {snake_case(str(key)): value for key, value in record.items()}
        yield (span := attempt(self._span, run, above))
        if isinstance(span, BadRecord):
            return
        for key, value in run.items():
            children = mappings(value)
            if key == "child_runs" or any(map(self.recognises, children[:1])):
                for child in children:
                    yield from self._spans(child, span)

    def _span(self, run: Fields, above: Span | None) -> Span:
        kind = word(run, "run_type").lower().removeprefix("runtypeenum.")
        if kind not in _OPERATIONS:
            raise BadRecord(f"a run's run_type can't be {quoted(run.get('run_type'))}")
        run_id = word(run, "id", "run_id") or short_hash(run)
        # Each part of it is a time, a Z and an id, from the root down.
        path = [part.partition("Z")[2] for part in word(run, "dotted_order").split(".")]
        parent = word(run, "parent_run_id") or (above.id if above else "".join(path[-2:-1]))
        trace = word(run, "trace_id") or path[0] or self._traces.get(parent, parent) or run_id
        self._traces[run_id] = trace
        given = run.get("start_time")
        start = nanoseconds(given) if given or not above else above.start
        error = word(run, "error")
        failed = bool(error or run.get("status") == "error") and not error.startswith(_CONTROL_FLOW)
        is_blank = not any(map(run.get, ("error", "status"))) and run.get("outputs") is None
        if kind == "tool":
            if is_blank and run.get("inputs") and run.get("end_time"):
                self.context.unread("a tool's run that has ended with neither outputs nor an error")
            self.check(_TOOL, run)
        span = Span(
            trace=trace,
            id=run_id,
            parent=parent,
            name=word(run, "name"),
            start=start,
            end=max(start, nanoseconds(run["end_time"])) if run.get("end_time") else start,
            attributes=_attributes(run, _OPERATIONS[kind]),
            failed=failed,
            status_message=error.partition("Traceback (most recent")[0].strip() or error,
        )
        if _OPERATIONS[kind] in ("chat", "embeddings"):
            span.usage = _usage(run)
            model = span.usage.pop("model", None) or _requested_model(run)
            span.attributes["gen_ai.response.model"] = model
        return span


def _metadata(run: Fields) -> Fields:
    inner = mapping(parsed(run.get("extra"))).get("metadata")
    return mapping(parsed(inner or first(run, "metadata", "custom_metadata")))


def _attributes(run: Fields, operation: str) -> Fields:
    """The run in the names of the GenAI conventions. Its own `session_id` is its project's."""
    metadata = _metadata(run)
    given, output = parsed(run.get("inputs")), parsed(run.get("outputs"))
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": word(metadata, "thread_id", "session_id", "conversation_id"),
        "gen_ai.agent.name": word(metadata, "lc_agent_name", "agent_name"),
        "gen_ai.provider.name": word(metadata, "ls_provider"),
        "service.version": word(metadata, "revision_id"),
        "total_tokens": run.get("total_tokens"),
    }
    if operation == "execute_tool":
        result = output["output"] if list(mapping(output)) == ["output"] else output or None
        args = given["input"] if list(mapping(given)) == ["input"] else given
        # A client that hides content sends {} for both, which is not the same call each time.
        args = None if given == {} and result is None else args
        attributes |= {"gen_ai.tool.call.arguments": args, "gen_ai.tool.call.result": result}
        attributes["gen_ai.tool.call.id"] = mapping(parsed(run.get("extra"))).get("tool_call_id")
    elif operation == "chat":
        prompts = first(mapping(given), "prompts")
        history = _prompted(prompts[0]) if isinstance(prompts, list) and prompts else given
        attributes |= {"gen_ai.input.messages": history, "gen_ai.output.messages": output}
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _prompted(prompt: Any) -> list[Fields]:
    """A whole history as one text. Taken for a person's words, each step would be progress."""
    if not isinstance(prompt, str):
        return []
    before, *pieces = _SPEAKER.split(prompt)
    if before:
        pieces = ["Human", prompt]
    messages = [
        {"role": r, "content": t.strip()} for r, t in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    # A ReAct agent's prompt grows by its own notes.
    is_notes = messages and "\nObservation:" in messages[-1]["content"]
    return [] if is_notes else messages


def _usage(run: Fields) -> Fields:
    """From the reply if it is there, since the run's own totals leave out the cache's shares."""
    output = mapping(parsed(run.get("outputs")))
    choices = unbatched(output.get("generations"))
    message = mapping(next(iter(mappings(choices)), {}).get("message"))
    summary = mapping(first(output, "llm_output", "llmOutput"))
    replies = (
        mapping(first(message, "kwargs", "data")) or message,
        output,
        mapping(output.get("output")),
        {
            "usage": first(summary, "token_usage", "tokenUsage", "usage"),
            "model": summary.get("model_name"),
        },
        {"usage": _metadata(run).get("usage_metadata")},
    )
    usage: Fields = {}
    for found in (*map(read_reply, replies), read_counts(_totals(run))):
        if not has_counts(usage):
            usage = found | usage
    cost = parsed(first({**mapping(run.get("costs")), **run}, "total_cost"))
    return usage | ({"cost_usd": cost} if cost else {})  # 0 stands for a price that wasn't known


def _totals(run: Fields) -> Fields:
    totals = mapping(run.get("token_usage")) or run
    counts = {name: parsed(totals[name]) for name in _COUNTS if totals.get(name)}
    return {**counts, "input_token_details": mapping(parsed(run.get("prompt_token_details")))}


def _requested_model(run: Fields) -> str:
    asked = mapping(mapping(parsed(run.get("extra"))).get("invocation_params"))
    return word(_metadata(run), "ls_model_name") or word(asked, "model", "model_name")
