"""The calls that models asked for, in runs whose tools have no spans.

Their results are in a later request: as results, or as text if the framework rewrites its history.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loopwarden.ingest.conversation import Conversation
from loopwarden.ingest.spans.held import ENTRY_SIZE, SizedCache
from loopwarden.ingest.spans.span import SpanKey, SpanStep
from loopwarden.wire.turns import Result, ToolRequest, Turn, reads_as_error

MAX_REQUESTED_TEXT = 32 * 2**20
MAX_REQUESTS_A_RUN = 256
_OBSERVATION = re.compile(r"\s*(?:Call id: \S+\s*)?(?:(?i:observation):\s*|(?=Error:))")


@dataclass(slots=True)
class AskedCall:
    step: SpanStep
    """Of the model that asked."""
    place: int
    call: ToolRequest
    speaker: Conversation
    size: int
    closed_by: SpanKey | None = None


class AskedCalls:
    """A request stays until `settle`, so that a batch which is sent again finds it."""

    def __init__(self) -> None:
        self._runs: SizedCache[str, list[AskedCall]] = SizedCache(MAX_REQUESTED_TEXT)

    def add(self, step: SpanStep, speaker: Conversation, calls: list[ToolRequest]) -> None:
        bare = replace(step, heard=[], said=None)
        kept = [r for r in self.of(speaker.run) if r.step.key != step.key]
        new = [AskedCall(bare, n, call, speaker, len(repr(call))) for n, call in enumerate(calls)]
        self._keep(speaker.run, (kept + new)[-MAX_REQUESTS_A_RUN:])
        self._runs.trim()

    def as_results(self, step: SpanStep, speaker: Conversation) -> list[Turn]:
        """What the model heard, with each call that it answers as a call and a result."""
        waiting = [
            request
            for request in self.of(speaker.run)
            if request.closed_by in (None, step.key) and request.step.start <= step.start
        ]
        reply = step.heard[0] if step.heard and step.heard[0].role == "assistant" else None
        calls = list(reply.calls) if reply else []
        results = [result for turn in step.heard for result in turn.results]
        ids = {call.id for call in calls} | {result.id for result in results}
        text, tools = reply.text if reply else "", {call.tool for call in calls if not call.id}
        for request in waiting:
            call = request.call
            if (call.id in ids or _names(text, call.id)) if call.id else call.tool in tools:
                request.closed_by = step.key
                if call.id and all(call.id != known.id for known in calls):
                    calls.append(call)
        turns = [Turn("assistant", calls=calls), *step.heard[bool(reply) :]]
        if calls and not results and len(turns) > 1 and (head := _OBSERVATION.match(turns[1].text)):
            told = turns[1].text[head.end() :]
            answers = [Result(call.id, call.tool, told, reads_as_error(told)) for call in calls]
            turns[1] = Turn("tool", results=answers)
        return turns

    def of(self, run: str) -> list[AskedCall]:
        return self._runs.get(run) or []

    def unanswered(self, run: str) -> Iterator[AskedCall]:
        return (request for request in self.of(run) if request.closed_by is None)

    def runs(self) -> list[str]:
        return [requests[0].speaker.run for requests in self._runs]

    def settle(self, run: str, keys: set[SpanKey]) -> None:
        if requests := self._runs.get(run):
            self._keep(run, [request for request in requests if request.closed_by not in keys])

    def forget(self, run: str) -> None:
        self._runs.pop(run)

    def _keep(self, run: str, requests: list[AskedCall]) -> None:
        if requests:
            self._runs.put(run, requests, sum(request.size + ENTRY_SIZE for request in requests))
        else:
            self.forget(run)


def _names(text: str, call_id: str) -> bool:
    return f"'{call_id}'" in text or f'"{call_id}"' in text
