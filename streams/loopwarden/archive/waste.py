"""The steps that added nothing, as the core marks them on their way into the archive."""

import logging
import re
from collections.abc import Sequence

from msgspec.structs import replace

from loopwarden.archive.database import Row
from loopwarden.detect import WasteMeter, telling_line, without_noise
from loopwarden.model.event import ArchivedEvent, Event
from loopwarden.model.money import to_decimal
from loopwarden.policy.loading import parse_policy
from loopwarden.policy.schema import Policy

WASTE_COLUMNS = (
    *("fleet", "run", "id", "attempt", "ts", "agent", "agent_type", "labels"),
    *("kind", "tool", "error", "wasted_usd", "arrival"),
)
MAX_ERROR_LENGTH = 160
# Three digits from 400 to 599 are kept, since they are most often an HTTP status.
_NUMBER = re.compile(r"(?<![\w.])[45]\d\d(?![\w]|\.\d)|(\d+(?:\.\d+)?)")

log = logging.getLogger("loopwarden.archive")


class WasteMarker:
    """For one thread. It remembers the open runs, so each event is given once, in order."""

    def __init__(self) -> None:
        self._meter = WasteMeter(parse_policy(""))
        self._has_failed = False

    def marked(self, events: Sequence[ArchivedEvent], policy: Policy | None) -> list[ArchivedEvent]:
        self._meter.policy = policy or self._meter.policy
        return [self._mark(item) for item in events]

    def _mark(self, item: ArchivedEvent) -> ArchivedEvent:
        try:
            wasted = self._meter.weigh(item)
        except Exception as error:
            # It must not keep the event, and all after it, from the archive.
            if not self._has_failed:
                log.error("the waste of an event was not measured: %s", type(error).__name__)
            self._has_failed = True
            return item
        return item if wasted is None else replace(item, wasted=wasted)


def waste_row(item: ArchivedEvent, agent_type: str, labels: dict[str, str]) -> Row:
    event = item.event
    return (
        *(event.fleet, event.run, event.id, item.attempt, min(item.ts, item.arrival)),
        *(event.agent, agent_type, labels, event.kind, event.tool or "", _error_of(event)),
        *(to_decimal(item.wasted or 0), item.arrival),
    )


def _error_of(event: Event) -> str:
    """One line, the same for errors that differ only in numbers, times and ids."""
    if not event.failed:
        return ""
    if event.status == "refused":
        return "refused"
    line = telling_line(event.error or event.result or "")[: 4 * MAX_ERROR_LENGTH]
    line = without_noise(line.encode(errors="replace")).decode(errors="replace")
    line = _NUMBER.sub(lambda found: "#" if found[1] else found[0], line)
    return line if len(line) <= MAX_ERROR_LENGTH else f"{line[: MAX_ERROR_LENGTH - 1]}…"
