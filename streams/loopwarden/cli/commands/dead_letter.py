"""`loopwarden dead-letter`"""

import base64
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

import typer

from loopwarden.cli import options
from loopwarden.cli.options import option
from loopwarden.cli.output import print_json
from loopwarden.client.kafka import KafkaClient
from loopwarden.kafka.dead_letters import DeadLetter, DeadLetters
from loopwarden.kafka.records import arrival_of
from loopwarden.kafka.registry import SchemaRegistry
from loopwarden.model.codec import SchemaLookup
from loopwarden.model.errors import BadRecord, LoopwardenError, printable
from loopwarden.model.event import Event
from loopwarden.model.times import format_instant

UNREADABLE_STATUS = 1
MAX_BATCH = 1000
MAX_BATCH_BYTES = 32 << 20


def command(
    resend: Annotated[bool, option("--resend", "Send again those that can be read now.")] = False,
    kafka: options.Kafka = None,
    schema_registry: options.RegistryUrl = None,
    namespace: options.Namespace = options.DEFAULT_NAMESPACE,
    as_json: options.Json = False,
) -> None:
    """List the records that workers refused, each with its reason, or send them again.

    With --resend, exits with 1 if some still can't be read.
    """
    if not kafka:
        raise LoopwardenError("dead letters are kept in Kafka: give --kafka HOST:PORT")
    lookup = SchemaRegistry(schema_registry).schema if schema_registry else None
    sent = left = 0
    with closing(DeadLetters(kafka, namespace)) as letters:
        if resend:
            with closing(KafkaClient(kafka, namespace)) as client:
                for letter, was_sent in _resend(letters, client, lookup):
                    sent, left = sent + was_sent, left + (not was_sent)
                    _print(letter, was_sent, as_json)
        else:
            for letter in letters.waiting():
                left += 1
                _print(letter, False, as_json)
    if not as_json:
        totals = f"Sent again: {sent:,}. Still unreadable: {left:,}."
        print(totals if resend else f"Dead letters: {left:,}." if left else "No dead letters.")
    raise typer.Exit(UNREADABLE_STATUS if resend and left else 0)


def _resend(
    letters: DeadLetters, client: KafkaClient, lookup: SchemaLookup | None
) -> Iterator[tuple[DeadLetter, bool]]:
    """Each letter, and whether it was sent. One that wasn't has today's reason."""
    batch: list[tuple[DeadLetter, Event]] = []

    def send() -> Iterator[tuple[DeadLetter, bool]]:
        client.send([event for _, event in batch])
        letters.mark_resent([letter.source for letter, _ in batch])
        yield from ((letter, True) for letter, _ in batch)
        batch.clear()

    size = 0
    for letter in letters.waiting():
        try:
            batch.append((letter, letters.event_in(letter, lookup)))
            size += len(letter.record.value)
        except BadRecord as error:
            yield letter._replace(reason=str(error)), False
        if len(batch) >= MAX_BATCH or size > MAX_BATCH_BYTES:
            size = 0
            yield from send()
    if batch:
        yield from send()


def _print(letter: DeadLetter, was_sent: bool, as_json: bool) -> None:
    record = letter.record
    refused = format_instant(arrival_of(record))
    key = None if record.key is None else record.key.decode(errors="replace")
    if as_json:
        place = {"source": letter.source, "ts": refused, "key": key}
        print_json({**place, "reason": letter.reason, "resent": was_sent, **_value(record.value)})
    elif not was_sent:
        print(printable(f"{refused}  {letter.source}  {(key or '(no key)')[:200]}"))
        print(f"    {printable(letter.reason)}")


def _value(raw: bytes | None) -> dict[str, Any]:
    try:
        return {"value": (raw or b"").decode()}
    except UnicodeDecodeError:
        return {"value_base64": base64.b64encode(raw or b"").decode()}
