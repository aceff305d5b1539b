"""Answers a new version of an agent with the tool results of a recorded run."""

import functools
import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, cast

from loopwarden.ingest.files import read_events
from loopwarden.model.errors import LoopwardenError, quoted
from loopwarden.model.event import Event
from loopwarden.model.jsontext import canonical, from_text
from loopwarden.model.redaction import redact
from loopwarden.policy.loading import parse_policy
from loopwarden.replay.noise import Words, denoised_args
from loopwarden.replay.recording import pick

_SHOWN_LENGTH = 300

Function = TypeVar("Function", bound=Callable[..., Any])
Call = tuple[str, Any]


class Diverged(AssertionError):
    """The agent's first decision that differs. A call is a tool and its arguments.

    `recorded` is None if the recording has no more calls, and `actual` if the agent made none.
    """

    def __init__(self, step: int, recorded: Call | None, actual: Call | None) -> None:
        super().__init__(
            f"at call {step} the recording has {_shown(recorded)}, "
            f"and the agent made {_shown(actual)}"
        )
        self.step = step
        self.recorded = recorded
        self.actual = actual


class RecordedFailure(Exception):
    """The recorded call failed, and this is its error."""


class Playback:
    """Safe across threads. Leaving its `with` block raises `Diverged`, even a swallowed one."""

    def __init__(self, path: str | os.PathLike[str], run: str | None = None) -> None:
        """`path` is any file that `scan` reads. `run` is needed if it holds several."""
        place = os.fspath(path)
        found = read_events([place], _refuse, lambda notice: None)
        (recording,) = pick(found, [run], parse_policy(""), place)
        events = [item.event for item in recording.events]
        self._meant = Words(events).given
        self._turns = _turns(events)
        self._lock = threading.Lock()
        self._served = 0
        self._diverged: Diverged | None = None

    def call(self, tool: str, args: object = None) -> Any:
        """The recorded result, parsed if it is JSON. Raises `RecordedFailure` or `Diverged`."""
        return from_text(self._answer(tool, args))

    def tool(self, function: Function) -> Function:
        """Stands in for a tool of the same name, which is never called. `-> str` gets text."""
        signature = inspect.signature(function)

        def answer(*given: Any, **named: Any) -> Any:
            bound = signature.bind(*given, **named)
            spelled = _flat(bound)
            bound.apply_defaults()
            text = self._answer(function.__name__, spelled, _flat(bound))
            return text if signature.return_annotation in (str, "str") else from_text(text)

        async def answer_later(*given: Any, **named: Any) -> Any:
            return answer(*given, **named)

        stand_in = answer_later if inspect.iscoroutinefunction(function) else answer
        return cast(Function, functools.wraps(function)(stand_in))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None and self._diverged is None and self._due():
            self._diverged = self._divergence(None)
        if self._diverged and error is not self._diverged and isinstance(error, Exception | None):
            raise self._diverged

    def _answer(self, tool: str, *spellings: object) -> str:
        texts = [canonical({} if args is None else args) for args in spellings]
        texts += [redact(text) for text in texts]  # as a pipeline has recorded them
        with self._lock:
            event = None if self._diverged else self._take(tool, texts)
            if event is None:
                self._diverged = self._diverged or self._divergence((tool, from_text(texts[0])))
                raise self._diverged
            self._served += 1
        if event.failed:
            raise RecordedFailure(event.error or event.result or event.status)
        if event.result is None:
            raise LoopwardenError(
                f"the recording lacks the result of {quoted(tool)}: it was not sent, or erased"
            )
        return event.result

    def _due(self) -> list[tuple[int, Event]]:
        return sorted(call for turns in self._turns.values() if turns for call in turns[0])

    def _take(self, tool: str, texts: list[str]) -> Event | None:
        plain = [denoised_args(text, self._meant) for text in texts]
        due = [(number, event) for number, event in self._due() if event.tool == tool]
        exact = [call for call in due if call[1].args in texts]
        for number, event in exact or due:
            if exact or event.args is None or denoised_args(event.args, self._meant) in plain:
                turns = self._turns[event.agent]
                turns[0].remove((number, event))
                if not turns[0]:
                    turns.popleft()
                return event
        return None

    def _divergence(self, actual: Call | None) -> Diverged:
        due = [event for _, event in self._due()]
        alike = [event for event in due if actual and event.tool == actual[0]]
        recorded = [(e.tool or "", e.args and from_text(e.args)) for e in (alike or due)[:1]]
        return Diverged(self._served + 1, recorded[0] if recorded else None, actual)


def _turns(events: Iterable[Event]) -> dict[str, deque[list[tuple[int, Event]]]]:
    """Each agent's calls. Those that one model call asked for may come in any order."""
    turns: dict[str, deque[list[tuple[int, Event]]]] = {}
    turn_is_open: dict[str, bool] = {}
    for number, event in enumerate(events):
        if event.kind == "llm_call":
            turn_is_open[event.agent] = False
        elif event.kind == "tool_call":
            own = turns.setdefault(event.agent, deque())
            if not turn_is_open.get(event.agent):
                own.append([])
            own[-1].append((number, event))
            if event.agent in turn_is_open:
                turn_is_open[event.agent] = True
    return turns


def _flat(bound: inspect.BoundArguments) -> dict[str, Any]:
    args = dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            args.update(args.pop(name, {}))
    return args


def _shown(call: Call | None) -> str:
    if call is None:
        return "no further call"
    args = canonical(call[1])
    return f"{call[0]}({args[:_SHOWN_LENGTH]}{'…' * (len(args) > _SHOWN_LENGTH)})"


def _refuse(problem: str) -> None:
    raise LoopwardenError(problem)
