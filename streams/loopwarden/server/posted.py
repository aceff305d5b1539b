"""The events in a request's body, and what is wrong with the other items."""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from loopwarden.detect import admit
from loopwarden.ingest.items import Item, Unreadable
from loopwarden.ingest.jsonstream import JsonStream
from loopwarden.model.clock import now_ms
from loopwarden.model.errors import BadRecord, HttpError
from loopwarden.model.event import Event
from loopwarden.model.parse import parse_event
from loopwarden.model.sequence import number_long_runs
from loopwarden.model.signing import PEOPLES_KINDS, Signer
from loopwarden.model.text import decode_stream
from loopwarden.server.access.callers import Caller, Forbidden, check_sender
from loopwarden.server.bodies import SMALL_BODY_BYTES

MAX_ITEMS = 100_000
MAX_BRACKETS = 4_000_000
"""An empty array takes twenty times as much memory as it takes text."""
MAX_LISTED_FAULTS = 1000
MAX_NOTICES = 20


class ItemError(msgspec.Struct):
    item: int
    """Counted from 1."""
    line: int
    field: str | None
    error: str


@dataclass(slots=True)
class Posted:
    signer: Signer
    sender: Caller
    arrival: int = field(default_factory=now_ms)
    events: list[Event] = field(default_factory=list)
    rejected: int = 0
    forbidden: bool = False
    faults: list[ItemError] = field(default_factory=list)
    notices: dict[str, None] = field(default_factory=dict)

    def add(self, number: int, item: Item | Unreadable) -> None:
        try:
            if isinstance(item, Unreadable):
                raise BadRecord(item.cause)
            event = parse_event(item.value, self._notice)
            check_sender(event, self.sender)
            self.signer.check(event, self.arrival)
            admitted = admit(event)
            if admitted is not event and event.kind in PEOPLES_KINDS:
                admitted = self.signer.sign(admitted, self.arrival)
            self.events.append(admitted)
        except BadRecord as error:
            self.rejected += 1
            self.forbidden |= isinstance(error, Forbidden)
            if len(self.faults) < MAX_LISTED_FAULTS:
                self.faults.append(ItemError(number, item.line, error.field, error.cause))

    def summary(self) -> str:
        first = self.faults[0]
        return (
            f"{self.rejected:,} refused and {len(self.events):,} stored; "
            f"item {first.item}: {BadRecord(first.error, first.field)}"
        )

    def _notice(self, text: str) -> None:
        if len(self.notices) < MAX_NOTICES:
            self.notices[text] = None


def read_posted(body: bytes, signer: Signer, sender: Caller) -> Posted:
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise HttpError(413, f"the limit for a request is {MAX_BRACKETS:,} objects and arrays")
    if not body or body.isspace():
        raise HttpError(400, "the body is empty; send a JSON event, an array of them or JSON Lines")
    posted = Posted(signer, sender)
    for number, item in enumerate(_items(body), 1):
        if number > MAX_ITEMS:
            raise HttpError(413, f"the limit for a request is {MAX_ITEMS:,} events; send fewer")
        posted.add(number, item)
    number_long_runs(posted.events)
    return posted


def _items(body: bytes) -> Iterable[Item | Unreadable]:
    """One small object is the usual body, and a stream would cost more than its event."""
    if len(body) <= SMALL_BODY_BYTES and body.startswith(b"{"):
        with suppress(ValueError, RecursionError):
            return [Item(1, msgspec.json.decode(body))]
    return JsonStream(decode_stream(io.BufferedReader(io.BytesIO(body))), "", 1)
