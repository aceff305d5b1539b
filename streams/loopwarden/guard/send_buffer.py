"""Events on their way to the pipeline. Putting one in never waits, and spend is dropped last."""

import threading
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from loopwarden.detect import GAP, longest_jump
from loopwarden.guard.privacy import Privacy
from loopwarden.model.bounded import trim
from loopwarden.model.event import Event
from loopwarden.policy.prices import charge
from loopwarden.policy.schema import Settings
from loopwarden.wire.senders import HARNESS

MAX_EVENTS = 20_000
MAX_CHARACTERS = 64 << 20
MAX_BATCH = 2000
_LASTING = frozenset({"run_start", "run_end", "agent_end", "approval_request", "ack"})
"""Kinds that later events are judged by, even after a gap."""
_fingerprints_only = Privacy("fingerprints", redact=False).outgoing


def _size(event: Event) -> int:
    return sum(
        map(len, filter(None, (event.text, event.args, event.result, event.error, event.data)))
    )


class SendBuffer:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self.dropped = 0
        self.dropped_nanos = 0
        self.failing = False
        self.filled = threading.Event()
        self._settings = settings
        self._changed = threading.Condition()  # Reentrant, since a signal handler drains it.
        self._sending: list[Event] = []
        self._kept: deque[Event] = deque()
        """What was worth keeping when it overflowed. It goes before the rest."""
        self._fresh: deque[Event] = deque()
        self._in_gap: dict[str, None] = {}
        """The runs whose latest kept or sent event says that a gap follows."""
        self._refused: dict[str, None] = {}
        """The runs of which the pipeline has refused events, and has yet to hear of that gap."""
        self._characters = self._settled = 0
        self._abandoned = False

    def put(self, event: Event) -> None:
        if 2 * self._characters >= MAX_CHARACTERS and event.kind != "approval_request":
            event = _fingerprints_only(event)
        with self._changed:
            full = self._characters >= MAX_CHARACTERS and event.kind == "approval_request"
            if full or self._abandoned:
                self._count_lost(event)
                return
            self._fresh.append(event)
            self._characters += _size(event)
            if self._waiting() > MAX_EVENTS:
                self._drop_heartbeats()
                if self._waiting() > MAX_EVENTS * 0.9:
                    self._shed()
        if not self.filled.is_set():
            self.filled.set()

    def take(self) -> list[Event]:
        """They count against the bounds until they are settled."""
        with self._changed:
            queue = self._kept or self._fresh
            self._sending = [queue.popleft() for _ in range(min(len(queue), MAX_BATCH))]
            if self._in_gap and queue is self._fresh:
                for event in self._sending:
                    self._in_gap.pop(event.run, None)
            if not (self._sending or self._abandoned):
                self.filled.clear()
            return self._after_refusals(self._sending) if self._refused else self._sending

    def settle(self, lost: list[Event]) -> None:
        with self._changed:
            if not self._abandoned:
                self._characters -= sum(map(_size, self._sending))
                self._settled += len(self._sending)
                self._sending = []
                for event in lost:
                    self._refused[event.run] = None
                    if event.id:  # Only the notice of a gap has none.
                        self._count_lost(event)
                trim(self._refused, MAX_EVENTS)
                self._changed.notify_all()

    def oldest(self) -> Event | None:
        """Of those that are not settled."""
        with self._changed:
            queue = self._sending or self._kept or self._fresh
            return queue[0] if queue else None

    def drain(self, timeout: float) -> bool:
        """Wait for what was put in before this call."""
        with self._changed:
            goal = self._settled + self._waiting()
            return self._changed.wait_for(
                lambda: self._settled >= goal or not self._waiting(), timeout
            )

    def abandon(self) -> None:
        """What is left, and whatever follows, counts as dropped."""
        with self._changed:
            self._abandoned = True
            self.filled.set()
            for event in (*self._sending, *self._kept, *self._fresh):
                self._count_lost(event)
            self._sending, self._kept, self._fresh = [], deque(), deque()
            self._changed.notify_all()

    def _after_refusals(self, batch: list[Event]) -> list[Event]:
        events = []
        for event in batch:
            if event.run in self._refused:
                del self._refused[event.run]
                notice = Event(kind="custom", agent=HARNESS, name=GAP, extra={GAP: "true"})
                events.append(replace(notice, fleet=event.fleet, run=event.run, ts=event.ts))
            events.append(event)
        return events

    def _waiting(self) -> int:
        return len(self._sending) + len(self._kept) + len(self._fresh)

    def _drop_heartbeats(self) -> None:
        """All but those without which an agent would seem to have been silent for long."""
        spacing = longest_jump(self._settings())
        kept = dict(enumerate(self._fresh))
        heard: dict[tuple[str, str], int] = {}
        droppable: dict[tuple[str, str], int] = {}
        for place, event in enumerate(self._fresh):
            if event.kind == "ack":  # It is no sign of life.
                continue
            agent, ts = (event.run, event.agent), event.ts or 0
            if (before := droppable.pop(agent, None)) is not None:
                if ts - heard[agent] <= spacing:
                    self._count_lost(kept.pop(before))
                else:
                    heard[agent] = kept[before].ts or 0
            if event.kind == "heartbeat" and not event.labels and agent in heard:
                droppable[agent] = place
            else:
                heard[agent] = ts
        self._fresh = deque(kept.values())

    def _shed(self) -> None:
        """Keep the spend, and mark each gap, so that no rule judges from incomplete events."""
        fresh, self._fresh = self._fresh, deque()
        for event in fresh:
            if self._waiting() < self._cap_for(event):
                self._kept.append(replace(event, extra={**(event.extra or {}), GAP: "true"}))
                self._in_gap[event.run] = None
            else:
                self._characters -= _size(event)
                self._count_lost(event)
        trim(self._in_gap, 3 * MAX_EVENTS)

    def _cap_for(self, event: Event) -> int:
        if self._cost(event):
            return 3 * MAX_EVENTS
        if event.run not in self._in_gap:  # It will announce the gap.
            return 2 * MAX_EVENTS
        return 3 * MAX_EVENTS // 2 if event.kind in _LASTING or event.labels else 0

    def _cost(self, event: Event) -> int:
        return charge(event, self._settings())[0]

    def _count_lost(self, event: Event) -> None:
        self.dropped += 1
        self.dropped_nanos += self._cost(event)
