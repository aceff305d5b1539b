"""Signs and stores a person's events, and waits to see them take effect."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from loopwarden.detect import admit
from loopwarden.model.actions import Action
from loopwarden.model.approval import PERSON
from loopwarden.model.clock import now_ms
from loopwarden.model.event import DEFAULT, Event
from loopwarden.model.jsontext import to_text
from loopwarden.model.redaction import redact
from loopwarden.model.signing import Signer
from loopwarden.model.verdict import Verdict, derive_id
from loopwarden.policy.history import Published
from loopwarden.server.backends import Backend

T = TypeVar("T")

EFFECT_SECONDS = 5.0
MAX_CARRIED_ARGS = 1000
_LOOK_SECONDS = 0.02
_EVENTS_A_WRITE = 1000

_log = logging.getLogger("loopwarden.operators")
_log.setLevel(logging.INFO)  # Without an archive these lines are the only lasting record.


class Recorder:
    def __init__(self, backend: Backend, signer: Signer) -> None:
        self._backend = backend
        self._signer = signer

    async def store(self, events: Sequence[Event], action: Action) -> None:
        """Past the intake, so that a flooding fleet can't keep its own kill out."""
        for start in range(0, len(events), _EVENTS_A_WRITE):
            some = map(admit, events[start : start + _EVENTS_A_WRITE])
            await self._backend.store([self._signer.sign(event, now_ms()) for event in some])
        for event in events:
            _log.info(
                "%s %s by %r: %r", event.status, _target(event), action.by, redact(action.why)
            )


def _target(event: Event) -> str:
    target = {"fleet": event.fleet, "run": event.run, "agent": event.to, "ref": event.ref}
    target |= {name: event.data_field(name) for name in ("scope", "brake", "version", "erased")}
    return to_text({name: value for name, value in target.items() if value})


def operator_event(
    status: str, action: Action, fleet: str | None, run: str | None, **data: object
) -> Event:
    """What concerns no one run is kept in the run `default`."""
    given = {name: value for name, value in data.items() if value is not None}
    return Event(
        kind="operator",
        fleet=fleet or DEFAULT,
        run=run or DEFAULT,
        agent=PERSON,
        id=uuid.uuid4().hex,
        status=status,
        data=to_text({"by": action.by, "why": action.why, **given}),
    )


def direct_policy_event(published: Published, action: Action) -> Event:
    """It is the same whoever makes it, and whenever."""
    event = operator_event("policy", action, None, None, version=published.version)
    event.id, event.ts = derive_id("policy", published.version, published.ts), published.ts
    return admit(event)


def lift_event(verdict: Verdict, action: Action, **data: object) -> Event:
    # It carries only the target: the event must stay small enough never to be shortened.
    args = verdict.args if len(verdict.args or "") <= MAX_CARRIED_ARGS else None
    target = replace(verdict, args=args, evidence=[], agents=[], reason="", advice="", extra={})
    data["verdict"] = target.to_json()
    event = operator_event("lift", action, verdict.fleet, verdict.run, **data)
    event.ref = verdict.id
    return event


async def effect(look: Callable[[], T]) -> T:
    """The first true result. A false one means that the workers are down or behind."""
    deadline = time.monotonic() + EFFECT_SECONDS
    while not (seen := look()) and time.monotonic() < deadline:
        await asyncio.sleep(_LOOK_SECONDS)
    return seen
