"""Turns batches of spans into events, so that each call and each token counts once.

Every decision comes out the same when a batch is given again, since an exporter resends what
wasn't stored.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from loopwarden.ingest.conversation import Conversation, how_it_ended
from loopwarden.ingest.spans.completion import Completion
from loopwarden.ingest.spans.conventions import told_failure
from loopwarden.ingest.spans.order import LateCalls, TimedEvent, reply_times, undo_rounding
from loopwarden.ingest.spans.requested import AskedCalls
from loopwarden.ingest.spans.span import CALL, INPUT, OUTPUT, USAGE, SpanKey, SpanStep
from loopwarden.ingest.spans.tree import SpanAgent, SpanNode, Tree
from loopwarden.model.bounded import Recent
from loopwarden.model.event import TRACE
from loopwarden.model.times import to_datetime
from loopwarden.wire.loose import Fields, short_hash

MAX_REMEMBERED_TRACES = 50_000
MAX_CLAIMS = 200_000
_CALLS = ("model", "embedding", "tool")


@dataclass(slots=True)
class Batch:
    steps: list[SpanStep]
    events: list[TimedEvent] = field(default_factory=list)
    """Oldest first."""
    unread: list[SpanStep] = field(default_factory=list)
    ended_runs: list[str] = field(default_factory=list)


class Traces:
    def __init__(self) -> None:
        self._tree = Tree()
        self._completion = Completion()
        self.logs = self._completion.logs
        self._requested = AskedCalls()
        self._late_calls = LateCalls()
        self._runs: Recent[str, str] = Recent(MAX_REMEMBERED_TRACES)
        self._last_tool: Recent[str, int] = Recent(MAX_REMEMBERED_TRACES)
        """For a run whose tools have spans: when the latest of those that were reported began."""
        self._with_usage: Recent[str, bool] = Recent(MAX_REMEMBERED_TRACES)
        self._claims: Recent[int, tuple[SpanKey, int, int]] = Recent(MAX_CLAIMS)

    @property
    def has_more(self) -> bool:
        """Whether a `read` of nothing would give events."""
        return bool(self._completion.overdue)

    def give_up_logs(self, before: float) -> int:
        """Drops the content that is too old or too much, and counts the calls that are lost."""
        keys = self.logs.give_up(before)
        nodes = map(self._tree.node, keys)
        return sum(node.role in (None, "other") and not node.explained for node in nodes)

    def read(
        self,
        arrived: list[SpanStep],
        logged: Iterable[SpanKey] = (),
        now: float = 0,
        final: bool = False,
    ) -> Batch:
        """`now` is in seconds. With `final` no more is to come, and so nothing waits."""
        steps = [s for s in {s.key: s for s in arrived}.values() if not self._node(s).settled]
        undo_rounding(steps)
        for step in steps:
            self._tree.add(step)
        steps.sort(key=lambda step: (step.start, self._depth(step)))
        self._survey(steps)
        self._pair_tools(steps)
        batch = Batch(self._completion.ready(steps, list(logged), now, final))
        depths = {step.key: self._depth(step) for step in batch.steps}
        ends = reply_times(batch.steps, self._tree)
        timed: list[TimedEvent] = []

        def add(step: SpanStep, part: str, fields: Fields) -> None:
            at, end = fields["ts"], ends.get(step.key, step.end)
            depth = depths.get(step.key, 0) if at < end else -1
            timed.append(TimedEvent(at, depth, step.key, _stamped(step, part, fields)))

        for step in sorted(batch.steps, key=lambda s: (ends.get(s.key, s.end), -depths[s.key])):
            mark = "" if step.reported is None else "late"
            for number, fields in enumerate(self._events(step, ends.get(step.key, step.end))):
                add(step, f"{mark}{number}", fields)
        batch.ended_runs = self._requested.runs() if final else self._ended_runs(steps)
        for run in batch.ended_runs:
            for step, part, fields in self._unanswered(run):
                add(step, part, fields)
        timed.sort(key=lambda event: (event.at, event.depth))
        batch.events = list(self._late_calls.with_replies(timed))
        batch.unread = list(self._unread(batch.steps))
        return batch

    def settle(self, batch: Batch) -> None:
        """The batch's events are safe, so that its spans give none if they come again."""
        keys = {step.key for step in batch.steps}
        for step in batch.steps:
            self._node(step).settled = True
            if step.role == "tool" and (run := self._run(step)) in self._last_tool:
                self._last_tool[run] = max(self._last_tool[run], step.start)
        for run in {self._run(step) for step in batch.steps}:
            self._requested.settle(run, keys)
        for run in batch.ended_runs:
            self._requested.forget(run)
        self._completion.settle(batch.steps)
        self._late_calls.settle(batch.events)

    def _depth(self, step: SpanStep) -> int:
        return len(list(self._tree.ancestors(self._node(step))))

    def _run(self, step: SpanStep) -> str:
        return self._runs.get(step.trace, step.trace)

    def _node(self, step: SpanStep) -> SpanNode:
        return self._tree.node(step.key)

    def _survey(self, steps: list[SpanStep]) -> None:
        """A trace stays in the run that its first events went to."""
        for step in steps:
            if step.conversation:
                self._runs[step.trace] = self._runs.get(step.trace, step.conversation)
        for step in steps:
            if step.role != "other":
                self._runs[step.trace] = self._runs.get(step.trace, step.trace)
            if step.role in _CALLS:
                for above in self._tree.ancestors(self._node(step)):
                    above.explained = True
            if step.role == "tool":
                self._last_tool[self._run(step)] = self._last_tool.get(self._run(step), 0)
            elif step.role == "agent":
                self._tree.name_agent(step)

    def _pair_tools(self, steps: list[SpanStep]) -> None:
        """An MCP client's or server's span repeats the call above it, mostly without content."""
        tools = {step.key: step for step in steps if step.call}
        for step in tools.values():
            nodes = self._tree.ancestors(self._node(step))
            above = next((node for node in nodes if node.role != "other"), None)
            outer = tools.get(above.key) if above else None
            if not (step.call and outer and outer.call and outer.call.tool == step.call.tool):
                continue
            if step.call.args is None and outer.call.args is not None:
                step.call = step.call._replace(args=outer.call.args)
                step.result, step.failure = outer.result, outer.failure or step.failure
            if step.call.args == outer.call.args:
                self._node(outer).inner_tool = step.call.tool

    def _unread(self, steps: list[SpanStep]) -> Iterator[SpanStep]:
        """A span may repeat what the spans around it say, and that is no loss."""
        for step in steps:
            if step.usage:
                self._with_usage[step.trace] = True
        for step in (step for step in steps if step.unread):
            node = self._node(step)
            if step.role == "agent":
                repeats = step.trace in self._with_usage
            elif step.role == "other":
                repeats = node.explained or any(
                    n.role in _CALLS for n in self._tree.ancestors(node)
                )
            else:
                repeats = bool(node.below & USAGE)
            if not repeats:
                yield step

    def _ended_runs(self, steps: list[SpanStep]) -> list[str]:
        """A conversation goes on after its trace, and so may a model call that is a trace."""
        roots = (step for step in steps if not step.parent and step.role not in _CALLS)
        return [step.trace for step in roots if self._run(step) == step.trace]

    def _unanswered(self, run: str) -> Iterator[tuple[SpanStep, str, Fields]]:
        """Calls whose result no request showed still count, with an unknown result."""
        for request in () if run in self._last_tool else self._requested.unanswered(run):
            if request.call.id and hash(("answered", request.call.id)) in self._claims:
                continue  # in another trace, and so in another run
            event = request.speaker.call(request.call, None, request.step.end)
            yield request.step, f"call{request.place}", event

    def _events(self, step: SpanStep, end: int) -> Iterator[Fields]:
        node = self._node(step)
        if step.role == "agent":
            yield from self._agent(step, node)
        elif step.role != "other":
            speaker = self._speaker(step, self._tree.actor(step))
            if step.role == "tool":
                yield from self._tool(step, node, speaker)
            elif step.role == "handoff":
                # The span ends when the handoff has been made, so none of these is lost.
                yield speaker.event("handoff", step.end, to=step.to)
                yield Conversation(speaker.run, step.to).event("handoff_accept", step.end)
            else:
                yield from self._model(step, node, speaker, end)
        if node.role != "tool" and (node.own or node.below):
            for above in self._same_call(node):
                # A span around several calls has the last one's reply.
                earlier = above.below & ~OUTPUT if node.role == "model" else above.below
                above.below = earlier | node.own | node.below

    def _speaker(self, step: SpanStep, actor: SpanAgent) -> Conversation:
        agent_type = None if actor.type == actor.name else actor.type
        return Conversation(self._run(step), actor.name, actor.parent, agent_type)

    def _same_call(self, node: SpanNode) -> Iterator[SpanNode]:
        """The spans above that may report the same model call. A tool's call is another one."""
        return takewhile(lambda above: above.role != "tool", self._tree.ancestors(node))

    def _agent(self, step: SpanStep, node: SpanNode) -> Iterator[Fields]:
        actor = node.actor
        if actor and actor.parent and all(n.actor != actor for n in self._tree.ancestors(node)):
            speaker = self._speaker(step, actor)
            yield speaker.event("agent_start", step.start)
            yield speaker.event("agent_end", step.end)

    def _tool(self, step: SpanStep, node: SpanNode, speaker: Conversation) -> Iterator[Fields]:
        call, result = step.call, step.result
        assert call
        if step.parent:
            self._tree.node((step.trace, step.parent)).inner_tool = call.tool
        if node.inner_tool == call.tool:
            return
        if call.id and (
            hash((speaker.run, "from history", call.id)) in self._claims
            or not self._claim(step, (step.trace, "call", call.id, call.tool), while_open=True)
        ):
            return
        event = speaker.call(call, result, step.end)
        if (failure := told_failure(step)) and "error" not in event:
            # Without a message, what the tool returned is the best account of its failure.
            told = event.pop("result", None)
            event.update({"error": told} if told and "status" in failure else failure)
        yield event

    def _model(
        self, step: SpanStep, node: SpanNode, speaker: Conversation, end: int
    ) -> Iterator[Fields]:
        """Of the spans that report one call, the first to have each part of it gives that part."""
        given = node.below
        for above in self._same_call(node):
            given |= above.own
        response = (step.trace, "response", step.response_id)
        if step.response_id and not self._claim(step, response, while_open=True):
            given |= self._tree.node(self._claims[hash(response)][0]).own
        if step.response_id:
            self._claim(step, ("reply", step.response_id, str(step.is_logged)))
            if twin := self._claims.get(hash(("reply", step.response_id, str(not step.is_logged)))):
                given |= self._tree.node(twin[0]).own
        node.own = step.parts & ~given
        new = node.own & ~(step.reported or 0)
        if new & INPUT:
            yield from self._input(step, speaker)
        if new & CALL and step.role == "model":
            usage = step.billing | (step.usage if new & USAGE else {})
            ending = step.failure or (how_it_ended(step.said) if step.said else {})
            status = {"status": step.status} if step.status and not step.failure else {}
            yield speaker.event("llm_call", end, **usage, **{**ending, **status})
        elif new & USAGE:
            yield speaker.spend(end, **step.billing, **step.usage)
        if step.said and new & OUTPUT:
            # Plans that come after the calls which followed them would look like idle talk.
            is_behind = step.reported is not None and self._last_tool.get(speaker.run, 0) >= end
            words = speaker.words(step.said, end)
            yield from (event for event in words if not (is_behind and event["kind"] == "plan"))
            if step.said.calls and speaker.run not in self._last_tool:
                self._requested.add(step, speaker, step.said.calls)

    def _input(self, step: SpanStep, speaker: Conversation) -> Iterator[Fields]:
        """What is new to the model: a person's words, and results if tools have no spans."""
        news = short_hash([(turn.texts, turn.results) for turn in step.heard])
        if not self._claim(step, (step.trace, speaker.agent, str(step.history_length), news)):
            return  # a retry of the same request
        from_history = speaker.run not in self._last_tool
        asked_here = [request.call for request in self._requested.of(speaker.run)]
        for turn in self._requested.as_results(step, speaker) if from_history else step.heard:
            if from_history:
                speaker.expect(turn.calls)
                for result in turn.results:
                    self._claim(step, (speaker.run, "from history", result.id))
                    if all(result.id != call.id for call in asked_here):
                        self._claim(step, ("answered", result.id))
                yield from speaker.results(turn.results, step.start)
            if turn.role == "user":
                yield from speaker.heard(turn, step.start)
        yield from ({**event, "ts": step.start} for event in speaker.finish())

    def _claim(self, step: SpanStep, what: tuple[str, ...], while_open: bool = False) -> bool:
        """Whether this span is the first to report `what`.

        Some providers give every call one id, so an id may hold only while its span is open.
        """
        owner, start, end = self._claims.get(hash(what), (step.key, 0, 0))
        if owner != step.key and (not while_open or (step.start < end and start < step.end)):
            return False
        self._claims[hash(what)] = (step.key, step.start, step.end)
        return True


def _stamped(step: SpanStep, part: str, fields: Fields) -> Fields:
    # Ids are unique in a conversation too, which may hold several traces.
    event_id = f"{step.trace[-8:]}-{step.id}-{part}"
    ts = to_datetime(fields["ts"] // 10**6) if fields["ts"] else None
    fields = {**fields, **step.tags, "id": event_id, "ts": ts}
    # A call that is a trace by itself is one more step of its conversation.
    if step.parent and fields["run"] != step.trace:
        fields["extra"] = {TRACE: step.trace}
    return fields
