"""Where two runs of a task part ways. Agents are compared one by one, however they interleave."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Literal, NamedTuple

from loopwarden.detect import UNKNOWN, digest_of
from loopwarden.model.event import Event
from loopwarden.replay.noise import Words, denoised, denoised_args

MAX_ALIGNED_STEPS = 500
"""After the first difference. Aligning takes more than the square of their number."""
_ACTIONS = frozenset(
    {"tool_call", "message", "handoff", "agent_start", "wait", "acquire", "approval_request"}
)

AgentKey = tuple[str, int]
"""A kind of agent, and which of them in order of appearance."""


class Choice(NamedTuple):
    number: int
    """Its place among all the run's events, from 1."""
    event: Event
    decision: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class Difference:
    kind: Literal["decision", "outcome"]
    """The agent did something else, or did the same and got another answer."""
    first: Choice | None
    second: Choice | None


def differences(first: Sequence[Event], second: Sequence[Event], text: bool) -> list[Difference]:
    """Earliest first. With `text`, the wording of plans and messages counts."""
    runs = first, second
    words = [Words(run) for run in runs]
    meant = words[0].all & words[1].all
    names = _paired(*map(_lanes, runs))
    hashed = any(_is_hashed(event) for run in runs for event in run)
    lacks_args = not all(any(event.args for event in run) for run in runs) and not hashed
    lanes: dict[AgentKey, tuple[list[Choice], list[Choice]]] = {}
    for side, run in enumerate(runs):
        for number, event in enumerate(run, 1):
            if event.kind in _ACTIONS or (text and event.kind == "plan"):
                args: object = None
                if hashed and event.tool:
                    args = digest_of(event).subject
                elif event.args and not lacks_args:
                    args = denoised_args(event.args, meant, words[side].issued)
                said = " ".join(denoised(event.text or "").casefold().split()) if text else None
                to = names[side].get(event.to or "", event.to)
                decision = event.kind, event.tool, args, to, denoised(event.resource or ""), said
                steps = lanes.setdefault(names[side][event.agent], ([], []))
                steps[side].append(Choice(number, event, decision))
    placed = [found for pair in lanes.values() for found in _compare(*pair)]
    return [found for _, found in sorted(placed, key=lambda pair: pair[0])]


def _is_hashed(event: Event) -> bool:
    """Only the fingerprint of its arguments was sent."""
    return bool(event.tool and event.digest and event.args is None and digest_of(event).subject)


def _lanes(events: Sequence[Event]) -> dict[str, AgentKey]:
    lanes: dict[str, AgentKey] = {}
    seen = Counter[str]()
    for event in events:
        if event.agent not in lanes:
            kind = event.agent_type or denoised(event.agent)
            seen[kind] += 1
            lanes[event.agent] = kind, seen[kind]
    return lanes


def _paired(first: dict[str, AgentKey], second: dict[str, AgentKey]) -> list[dict[str, AgentKey]]:
    """An agent keeps its lane by name, else by type. One that has neither was likely renamed."""
    lanes = {name: first[name] for name in second if name in first}
    free = dict.fromkeys(lane for name, lane in first.items() if name not in lanes)
    for by_type in (True, False):
        for name, own in second.items():
            if name not in lanes:
                fits = (lane for lane in free if lane[0] == own[0] or not by_type)
                if lane := next(fits, None):
                    lanes[name] = lane
                    del free[lane]
    return [first, {name: lanes.get(name, (name, 0)) for name in second}]


def _compare(first: list[Choice], second: list[Choice]) -> Iterator[tuple[int, Difference]]:
    """Each with a place to sort by, which never goes back within a lane."""
    place = 0
    for one, other in _aligned(first, second):
        place = max(place, min(step.number for step in (one, other) if step))
        if one is None or other is None or one.decision != other.decision:
            yield place, Difference("decision", one, other)
        elif _answers_differ(one.event, other.event):
            yield place, Difference("outcome", one, other)


def _aligned(
    first: list[Choice], second: list[Choice]
) -> Iterator[tuple[Choice | None, Choice | None]]:
    same = 0
    while same < min(len(first), len(second)) and first[same].decision == second[same].decision:
        same += 1
    yield from zip(first[:same], second[:same], strict=True)
    end = same + MAX_ALIGNED_STEPS
    ones, others = first[same:end], second[same:end]
    matcher = SequenceMatcher(None, [s.decision for s in ones], [s.decision for s in others])
    for _, start, stop, other_start, other_stop in matcher.get_opcodes():
        yield from zip_longest(ones[start:stop], others[other_start:other_stop])
    yield from zip_longest(first[end:], second[end:])


def _answers_differ(one: Event, other: Event) -> bool:
    if one.kind != "tool_call" or one.failed != other.failed:
        return one.failed != other.failed
    outcomes = digest_of(one).outcome, digest_of(other).outcome
    return UNKNOWN not in outcomes and outcomes[0] != outcomes[1]
