"""Trajectories in the Agent Trajectory Interchange Format, which Harbor writes."""

from collections.abc import Iterator

from loopwarden.ingest.conversation import Conversation
from loopwarden.ingest.formats.reader import FormatReader
from loopwarden.ingest.shapes import CALL, Shape, content, count
from loopwarden.ingest.signs import holds_calls, holds_work
from loopwarden.model.errors import quoted
from loopwarden.model.event import MAIN_AGENT
from loopwarden.wire.loose import Fields, first, mapping, mappings, short_hash, word
from loopwarden.wire.senders import ENVIRONMENT, HARNESS
from loopwarden.wire.turns import Result, ToolRequest, read_turn, reads_as_error, role_of, text_of

_TRAJECTORY = Shape(
    "a trajectory",
    {"steps": content},
    "schema_version session_id trajectory_id agent notes final_metrics extra "
    "continued_trajectory_ref subagent_trajectories",
)
_STEP = Shape(
    "a step",
    {
        "tool_calls": lambda key, value: holds_calls(value),
        "observation": lambda key, value: "results" in mapping(value),
    },
    "message metrics extra",
)
_METRICS = Shape("usage", {"cached_tokens": count}, "extra")
_OBSERVATION = Shape("an observation", {"results": content})
_RESULT = Shape("a result", {"content": content}, "source_call_id subagent_trajectory_ref extra")


class AtifReader(FormatReader):
    name = "ATIF"

    @staticmethod
    def recognises(record: Fields) -> bool:
        if word(record, "schema_version").upper().startswith("ATIF"):
            return True
        return any("step_id" in step and "source" in step for step in mappings(record.get("steps")))

    def read(self, record: Fields, array: int) -> Iterator[Fields]:
        run = word(record, "session_id", "trajectory_id") or self.context.name_run(record)
        yield from _Trajectory(self, record, self.conversation(run, _agent_type(record))).events()


def _agent_type(trajectory: Fields) -> str:
    return word(mapping(trajectory.get("agent")), "name") or MAIN_AGENT


class _Trajectory:
    def __init__(self, reader: AtifReader, record: Fields, conversation: Conversation) -> None:
        self._reader = reader
        self._record = record
        self._conversation = conversation
        self._model = word(mapping(record.get("agent")), "model_name")
        self._children = dict(enumerate(mappings(record.get("subagent_trajectories")), 1))

    def events(self) -> Iterator[Fields]:
        self._reader.check(_TRAJECTORY, self._record)
        # A continued trajectory begins with copies of steps that its predecessor has.
        steps = [s for s in mappings(self._record.get("steps")) if not s.get("is_copied_context")]
        for step in steps:
            yield from self._step(step)
        yield from self._conversation.finish()
        for number in list(self._children):
            yield from self._child(number)
        totals = _usage(mapping(self._record.get("final_metrics")), "total_")
        counts = (count for s in steps for count in _usage(mapping(s.get("metrics"))).values())
        itemised = self._record.get("subagent_trajectories") or any(counts)
        if any(totals.values()) and not itemised:
            yield self._conversation.spend(None, model=self._model, **totals)

    def _step(self, step: Fields) -> Iterator[Fields]:
        conversation, ts = self._conversation, step.get("timestamp")
        source = word(step, "source").strip().lower()
        turn = read_turn({**step, "role": source, "content": step.get("message")})
        observed = mappings(mapping(step.get("observation")).get("results"))
        if turn.role == "system" and turn.texts:
            yield conversation.message(HARNESS, turn.text, ts)
        usage = _usage(mapping(step.get("metrics")))
        self._check(step, observed, usage)
        usage["model"] = word(step, "model_name") or self._model
        for event in conversation.take(turn, ts, usage):
            if event["kind"] != "llm_call" or step.get("llm_call_count") != 0:
                yield event
        yield from self._delegated(observed)
        results = [_result(result) for result in observed]
        if len(results) == 1 and not results[0].id and turn.calls:
            results = _one_screen(turn.calls, results[0])
        for event in conversation.results(results, ts):
            from_harness = turn.role == "system" and event["agent"] == ENVIRONMENT
            yield {**event, "agent": HARNESS} if from_harness else event

    def _check(self, step: Fields, observed: list[Fields], usage: Fields) -> None:
        reader = self._reader
        source = word(step, "source")
        if not role_of({"role": source}) and holds_work(step):
            reader.context.unread(f"a step whose source is {quoted(source)}")
        reader.check(_STEP, step)
        reader.check(_OBSERVATION, step.get("observation"))
        for call in mappings(step.get("tool_calls")):
            reader.check(CALL, call)
        for result in observed:
            reader.check(_RESULT, result)
        reader.check(_METRICS, step.get("metrics"))
        reader.checked(usage)

    def _delegated(self, observed: list[Fields]) -> Iterator[Fields]:
        for result in observed:
            for reference in mappings(result.get("subagent_trajectory_ref")):
                wanted = word(reference, "trajectory_id", "session_id")
                for number, child in list(self._children.items()):
                    if word(child, "trajectory_id", "session_id") == wanted:
                        yield from self._child(number)

    def _child(self, number: int) -> Iterator[Fields]:
        record, parent = self._children.pop(number), self._conversation
        agent_type = _agent_type(record)
        place = f"{parent.agent.rpartition('#')[2]}.{number}" if parent.parent else number
        name = f"{agent_type}#{place}"
        conversation = self._reader.conversation(parent.run, name, parent.agent, agent_type)
        yield conversation.event("agent_start", None)
        yield from _Trajectory(self._reader, record, conversation).events()
        yield conversation.event("agent_end", None)


def _one_screen(calls: list[ToolRequest], screen: Result) -> list[Result]:
    """A terminal shows one screen after all the commands of a step.

    Of equal commands only the last gets it: what the same key did each time is unknown.
    """
    commands = [short_hash(call.tool, call.args) for call in calls]
    last = {command: index for index, command in enumerate(commands)}
    return [
        screen._replace(id=call.id) if last[command] == index else Result(call.id, "", None, False)
        for index, (call, command) in enumerate(zip(calls, commands, strict=True))
    ]


def _result(result: Fields) -> Result:
    content = result.get("content")
    text = None if content is None else text_of(content)
    flag = first({**mapping(result.get("extra")), **result}, "is_error", "tool_result_is_error")
    failed = reads_as_error(text or "") if flag is None else bool(flag)
    return Result(word(result, "source_call_id"), "", text, failed)


def _usage(metrics: Fields, prefix: str = "") -> Fields:
    return {
        "input_tokens": metrics.get(f"{prefix}prompt_tokens"),
        "cache_read_tokens": metrics.get(f"{prefix}cached_tokens"),
        "cache_write_tokens": mapping(metrics.get("extra")).get("cache_creation_input_tokens"),
        "output_tokens": metrics.get(f"{prefix}completion_tokens"),
        "cost_usd": metrics.get(f"{prefix}cost_usd") or None,  # 0 is a price that wasn't known
    }
