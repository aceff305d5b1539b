"""Events and verdicts as table rows, and back."""

from operator import attrgetter
from typing import Any

import msgspec

from loopwarden.archive.database import ClickHouse, Row
from loopwarden.archive.quoting import names
from loopwarden.model.event import ArchivedEvent, Event
from loopwarden.model.lease import LEASES
from loopwarden.model.money import to_decimal, to_nanos
from loopwarden.model.sequence import SEQUENCE
from loopwarden.model.times import LAST_INSTANT
from loopwarden.model.verdict import Evidence, Verdict

_REWRITTEN = ("agent_type", "labels", "ts", "extra", "usage_details", "price_context")
_AS_GIVEN = tuple(name for name in Event.__struct_fields__ if name not in _REWRITTEN)
_as_given = attrgetter(*_AS_GIVEN)

EVENT_COLUMNS = (
    *_AS_GIVEN,
    *_REWRITTEN,
    *("has_agent_type", "given_labels", "has_ts", "failed", "charged_usd", "priced"),
    *("arrival", "log_partition", "log_offset", "attempt", "shadow_budgets"),
)
VERDICT_COLUMNS = (*Verdict.__struct_fields__, "arrival")


def event_row(item: ArchivedEvent, agent_type: str, labels: dict[str, str]) -> Row:
    event = item.event
    # The sequence number serves only the rules, to know a resend.
    extra = {k: text for k, text in (event.extra or {}).items() if k not in (SEQUENCE, LEASES)}
    return (
        *_as_given(event),
        *(agent_type, labels, item.ts, extra),
        *(event.usage_details or {}, event.price_context or {}),
        *(event.agent_type is not None, event.labels or {}, event.ts is not None, event.failed),
        *(to_decimal(item.charged), item.priced, item.arrival, item.partition, item.offset),
        *(item.attempt, item.shadow_budgets),
    )


def read_event(row: Row) -> ArchivedEvent:
    agent_type, _, ts, extra, details, context, has_agent_type, labels, *rest = row[
        len(_AS_GIVEN) :
    ]
    has_ts, _, charged_usd, priced, arrival, partition, offset, attempt, in_shadow = rest
    event = Event(
        **dict(zip(_AS_GIVEN, row, strict=False)),
        agent_type=agent_type if has_agent_type else None,
        labels=labels or None,
        ts=ts if has_ts else None,
        extra=extra or None,
        usage_details=details or None,
        price_context=context or None,
    )
    nanos = to_nanos(charged_usd)
    return ArchivedEvent(
        event, arrival, partition, offset, nanos, priced, attempt, tuple(in_shadow)
    )


def verdict_row(verdict: Verdict, arrival: int) -> Row:
    fields: dict[str, Any] = msgspec.structs.asdict(verdict)
    fields["labels"] = verdict.labels or {}
    fields["evidence"] = [(proof.run, proof.id) for proof in verdict.evidence]
    for name in ("until", "expires"):
        fields[name] = fields[name] and min(fields[name], LAST_INSTANT)
    return (*fields.values(), arrival)


def read_verdict(row: Row) -> Verdict:
    fields = dict(zip(Verdict.__struct_fields__, row, strict=False))
    fields["labels"] = fields["labels"] or None
    fields["evidence"] = [Evidence(**proof) for proof in fields["evidence"]]
    return Verdict(**fields)


def select_verdicts(database: ClickHouse, selection: str) -> list[Verdict]:
    query = f"SELECT {names(VERDICT_COLUMNS)} FROM verdict_rows FINAL WHERE {selection}"
    return [read_verdict(row) for row in database.rows(query)]
