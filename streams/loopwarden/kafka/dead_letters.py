"""Reads the dead-letter topic, and notes in it which letters have been sent again."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwarden.kafka.blocking import BlockingClient, blocking
from loopwarden.kafka.connection import opened
from loopwarden.kafka.reader import read_whole
from loopwarden.kafka.records import EventDecoder, ForwardedFrom, Record, arrival_of
from loopwarden.model.codec import SchemaLookup, decode_event
from loopwarden.model.errors import BadRecord, LoopwardenError
from loopwarden.model.event import Event
from loopwarden.model.signing import PEOPLES_KINDS

RECEIPT_KEY = b"/resent.v1"
"""Its value is the sources of letters that were sent again, one a line."""
LOSS_KEY = b"/lost.v1"
"""Its value tells, as text, of records that Kafka no longer held when a worker needed them."""
MAX_LETTERS = 5_000_000


class DeadLetter(NamedTuple):
    source: str
    """Where it was refused, as topic:partition:offset."""
    reason: str
    record: Record

    @property
    def is_refused_action(self) -> bool:
        """A person's event that can be read is refused only for its signature."""
        try:
            return decode_event(self.record.value or b"").kind in PEOPLES_KINDS
        except BadRecord:
            return False


class DeadLetters(BlockingClient):
    def waiting(self) -> Iterator[DeadLetter]:
        """Those not sent again yet, oldest first, without the repeats of a worker's replay."""
        self._require_topic()
        pending: dict[str, None] = {}
        resent: set[str] = set()
        for record in self._records():
            if letter := _letter(record):
                pending[letter.source] = None
            elif record.key == RECEIPT_KEY:
                resent.update((record.value or b"").decode(errors="replace").split("\n"))
            if max(len(pending), len(resent)) > MAX_LETTERS:
                raise LoopwardenError(f"there are over {MAX_LETTERS:,} dead letters")
        left = pending.keys() - resent
        for letter in filter(None, map(_letter, self._records())) if left else ():
            if letter.source in left:
                left.remove(letter.source)
                yield letter

    def losses(self) -> list[tuple[int, str]]:
        """When workers noticed each loss, and what it was. Oldest first."""
        found = (r for r in self._records() if r.key == LOSS_KEY and not _letter(r))
        return [(arrival_of(r), (r.value or b"").decode(errors="replace")) for r in found]

    def event_in(self, letter: DeadLetter, lookup: SchemaLookup | None) -> Event:
        """With the id and time that it would have had, so that a second copy counts once."""
        record = letter.record
        topic, *place = letter.source.split(":")
        if topic != self._topics.events or len(place) != 2 or not all(map(str.isdecimal, place)):
            raise BadRecord("it did not come from the events topic")
        if any(name == "truncated-from" for name, _ in record.headers):
            raise BadRecord("it was too large to be kept whole")
        produced_at = ForwardedFrom(int(place[0]), int(place[1]), arrival_of(record))
        event = EventDecoder(lookup).decode(record, produced_at).event
        if event.kind in PEOPLES_KINDS:
            raise BadRecord("a person's decision is not sent again; make it anew")
        return event

    @blocking
    async def mark_resent(self, sources: Sequence[str]) -> None:
        receipt = "\n".join(sources).encode()
        async with self._connection.deadline(), opened(self._connection.producer()) as producer:
            await producer.send_and_wait(self._topics.dead_letter, receipt, RECEIPT_KEY, 0)

    def _records(self) -> Iterator[Record]:
        return self._iterate(read_whole(self._connection, self._topics.dead_letter))

    @blocking
    async def _require_topic(self) -> None:
        async with self._connection.admin_session() as admin:
            names = await admin.list_topics()
        if self._topics.dead_letter not in names:
            raise LoopwardenError(
                f"Kafka at {self._connection} has no topic {self._topics.dead_letter}; "
                "check --namespace"
            )


def _letter(record: Record) -> DeadLetter | None:
    # The worker's headers come after the producer's own, and so win.
    headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
    if "source" not in headers:
        return None
    return DeadLetter(headers["source"], headers.get("reason", ""), record)
