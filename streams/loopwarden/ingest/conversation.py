"""Turns the messages of one agent's chat into events, and pairs calls with their results."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from loopwarden.model.bounded import Recent
from loopwarden.model.event import MAIN_AGENT, USER
from loopwarden.wire.loose import Fields
from loopwarden.wire.senders import ENVIRONMENT, machine_behind
from loopwarden.wire.turns import Result, ToolRequest, Turn

MAX_OPEN_CALLS = 1024


def how_it_ended(reply: Turn) -> Fields:
    """A model call's fields for a reply that is cut off, or empty. Any other has its own events."""
    fields: Fields = {"status": reply.status} if reply.status else {}
    return fields if reply.texts or reply.calls or reply.thoughts else {**fields, "text": ""}


@dataclass(eq=False)
class Conversation:
    run: str
    agent: str = MAIN_AGENT
    parent: str | None = None
    agent_type: str | None = None
    on_unread: Callable[[str], None] = lambda what: None

    def __post_init__(self) -> None:
        self._open: list[ToolRequest] = []
        self._asked: Recent[str, bool] = Recent(MAX_OPEN_CALLS)
        self._has_replied = False

    def event(self, kind: str, ts: Any, **fields: Any) -> Fields:
        own = {"kind": kind, "run": self.run, "agent": self.agent, "parent": self.parent}
        return {**own, "agent_type": self.agent_type, "ts": ts, **fields}

    def spend(self, ts: Any, **usage: Any) -> Fields:
        """For usage that belongs to no one model call, such as a run's total."""
        return self.event("custom", ts, name="usage", **usage)

    def take(
        self, turn: Turn, ts: Any = None, usage: Fields | None = None, awaited: Container[str] = ()
    ) -> Iterator[Fields]:
        """`awaited` has the ids of earlier calls whose results are still to come."""
        if turn.role == "assistant":
            yield from self.finish(awaited)
            yield self.event("llm_call", ts, **{**how_it_ended(turn), **(usage or {})})
            yield from self.words(turn, ts)
            self.expect(turn.calls)
        yield from self.results(turn.results, ts)
        if turn.role == "user":
            yield from self.heard(turn, ts)

    def words(self, turn: Turn, ts: Any) -> Iterator[Fields]:
        """Text that comes with a call is a plan; text alone is the answer."""
        if turn.thoughts:
            yield self.event("plan", ts, text="\n".join(turn.thoughts))
        if turn.texts and turn.calls:
            # Models often give their thought once more as text, which is no repeated plan.
            if turn.texts != turn.thoughts:
                yield self.event("plan", ts, text=turn.text)
        elif turn.texts:
            yield self.event("message", ts, text=turn.text, to=self.parent or USER)

    def heard(self, turn: Turn, ts: Any) -> Iterator[Fields]:
        by_sender: dict[str, list[str]] = {}
        for text in turn.texts:
            by_sender.setdefault(machine_behind(text) or self.parent or USER, []).append(text)
        for sender, texts in by_sender.items():
            yield self.message(sender, "\n".join(texts), ts)

    def message(self, sender: str, text: str | None, ts: Any) -> Fields:
        heading = {"kind": "message", "run": self.run, "agent": sender, "to": self.agent}
        return {**heading, "ts": ts, "text": text}

    def expect(self, calls: list[ToolRequest]) -> None:
        self._open += calls
        self._has_replied = True
        for call in calls:
            self._asked[call.id] = True
            if not call.tool:
                self.on_unread("a call without a tool's name")

    def awaits(self, call_id: str) -> bool:
        return any(call.id == call_id for call in self._open[:MAX_OPEN_CALLS])

    def results(self, results: list[Result], ts: Any) -> Iterator[Fields]:
        for result in results:
            if call := self._answered(result):
                yield self.call(call, result, ts)
            elif result.tool and not (result.id and result.id in self._asked):
                yield self.call(ToolRequest(result.id, result.tool, None), result, ts)
            else:
                # A history that was cut may begin with results, but later ones had a call.
                if result.id and self._has_replied and result.id not in self._asked:
                    self.on_unread("a result whose call is missing")
                if result.text:
                    yield self.message(ENVIRONMENT, result.text, ts)

    def _answered(self, result: Result) -> ToolRequest | None:
        for index, call in enumerate(self._open[:MAX_OPEN_CALLS]):
            if result.answers(call):
                return self._open.pop(index)
        return None

    def call(self, call: ToolRequest, result: Result | None, ts: Any) -> Fields:
        event = self.event("tool_call", ts, tool=call.tool or None, args=call.args)
        if result and result.failed:
            event.update({"error": result.text} if result.text else {"status": "error"})
        elif result:
            event["result"] = result.text
        return event

    def finish(self, awaited: Container[str] = ()) -> Iterator[Fields]:
        """Calls that got no answer still count, with an unknown result."""
        unanswered = [call for call in self._open if call.id not in awaited]
        self._open = [call for call in self._open if call.id in awaited]
        for call in unanswered:
            yield self.call(call, None, None)
