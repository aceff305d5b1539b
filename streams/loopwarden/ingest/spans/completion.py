"""Completes spans that came without content, from log records and from the model's messages.

An event can't be mended once it is stored. So a tool's span waits if its content is known to be
on its way. A model's span never waits, since it carries spend: its words follow when they come.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from loopwarden.ingest.spans.conventions import with_events
from loopwarden.ingest.spans.held import SizedCache
from loopwarden.ingest.spans.logs import Logs
from loopwarden.ingest.spans.span import SpanKey, SpanStep
from loopwarden.model.bounded import Recent

MAX_WAIT_SECONDS = 60
MAX_WAITING_TOOLS = 2_000
MAX_BARE_TEXT = 32 * 2**20
MAX_REMEMBERED_CALLS = 50_000
MAX_REMEMBERED_SERVICES = 1_000


class Completion:
    """Nothing is forgotten until `settle`, so a request that is sent again gives the same steps."""

    def __init__(self) -> None:
        self.logs = Logs()
        self._bare: SizedCache[SpanKey, SpanStep] = SizedCache(MAX_BARE_TEXT)
        """Steps that were reported without content."""
        self.overdue: set[SpanKey] = set()
        """Those of them whose logs came while they were being stored."""
        self._waiting: dict[SpanKey, tuple[SpanStep, float]] = {}
        self._tools: Recent[int, SpanKey] = Recent(MAX_REMEMBERED_CALLS)
        """The spans without content, by trace and call id."""
        self._asked: Recent[int, bool] = Recent(MAX_REMEMBERED_CALLS)
        self._logs_late: Recent[int, bool] = Recent(MAX_REMEMBERED_SERVICES)

    def ready(
        self, arrived: list[SpanStep], logged: list[SpanKey], now: float, final: bool
    ) -> list[SpanStep]:
        """The steps to report now: of those that arrived, that waited, and that have new logs."""
        steps = {step.key: self._with_logs(step, final) for step in arrived}
        for key in (*logged, *self.overdue):
            old = None if key in steps else self._earlier(key)
            if old and not (step := self._with_logs(old, final)).lacks_content:
                steps[key] = step
        self.overdue &= steps.keys()
        for step in steps.values():
            if step.call and step.call.id and step.lacks_content:
                self._tools[hash((step.trace, step.call.id))] = step.key
        for step in list(steps.values()):
            steps.update({tool.key: tool for tool in self._tools_in_history(step, steps)})
        for key, step in steps.items():
            if step.call and step.reported is not None:
                self._logs_late[hash(step.service)] = True
            elif step.call and step.lacks_content and self._has_more_to_come(step):
                self._waiting.setdefault(key, (step, now))
        known = [s for s in steps.values() if not (s.lacks_content and s.key in self._waiting)]
        due = self._due(known, float("inf") if final else now)
        return list({step.key: step for step in (*due, *known)}.values())

    def settle(self, steps: list[SpanStep]) -> None:
        for step in steps:
            self._waiting.pop(step.key, None)
            self.overdue.discard(step.key)
            if step.lacks_content:
                self._bare.put(step.key, step, len(repr(step)))
                if not self._with_logs(step, final=False).lacks_content:
                    self.overdue.add(step.key)
            else:
                self._bare.pop(step.key)
                self.logs.pop(step.key)
        self._bare.trim()

    def _earlier(self, key: SpanKey) -> SpanStep | None:
        if key in self._waiting:
            return self._waiting[key][0]
        step = self._bare.get(key)
        return step and replace(step, reported=step.parts, unread=[])

    def _with_logs(self, step: SpanStep, final: bool) -> SpanStep:
        events = self.logs.of(step.key, even_partial=final or bool(step.failure))
        return with_events(step, events) if events else step

    def _tools_in_history(
        self, model: SpanStep, at_hand: dict[SpanKey, SpanStep]
    ) -> Iterator[SpanStep]:
        for call in model.said.calls if model.said else ():
            if call.id and call.args is not None:
                self._asked[hash((model.trace, call.id))] = True
        calls = {call.id: call for turn in model.heard for call in turn.calls}
        for result in (result for turn in model.heard for result in turn.results):
            key, asked = self._tools.get(hash((model.trace, result.id))), calls.get(result.id)
            tool = key and (at_hand.get(key) or self._earlier(key))
            if not (tool and tool.call and tool.lacks_content and tool.start <= model.start):
                continue
            if asked and asked.args is not None:
                yield replace(tool, call=tool.call._replace(args=asked.args), result=result)

    def _has_more_to_come(self, tool: SpanStep) -> bool:
        asked = tool.call and hash((tool.trace, tool.call.id)) in self._asked
        return bool(asked) or hash(tool.service) in self._logs_late

    def _due(self, known: list[SpanStep], now: float) -> Iterator[SpanStep]:
        """A tool's span waits no longer than until a later step of its trace has its content.

        Or else the agent would seem to plan and plan, and never to act.
        """
        passed: defaultdict[str, int] = defaultdict(int)
        ended = {step.trace for step in known if not step.parent}
        for step in known:
            if step.heard or step.said:
                passed[step.trace] = max(passed[step.trace], step.start)
        surplus = len(self._waiting) - MAX_WAITING_TOOLS
        for place, (tool, since) in enumerate(self._waiting.values()):
            if (
                place < surplus
                or now - since > MAX_WAIT_SECONDS
                or tool.end <= passed.get(tool.trace, -1)
                or (tool.trace in ended and hash(tool.service) not in self._logs_late)
            ):
                yield tool
