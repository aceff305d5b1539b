"""Any event that is accepted can be judged, saved, restored, sent through Kafka and archived.

LOOPWARDEN_TEST_EXAMPLES sets how many runs are tried.
"""

import base64
import json
import os
from contextlib import closing, suppress
from itertools import count

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from loopwarden.archive.run_list import list_runs
from loopwarden.detect import Digest, Engine, RunStage, admit, decode_notes, note_records
from loopwarden.kafka.records import approval_record
from loopwarden.model.approval_book import ApprovalBook
from loopwarden.model.clock import now_ms
from loopwarden.model.codec import decode_event, decode_verdict, encode_event, encode_verdict
from loopwarden.model.errors import BadRecord
from loopwarden.model.event import KINDS, Event
from loopwarden.model.parse import NAME_FIELDS
from loopwarden.model.times import DAY, LAST_INSTANT
from loopwarden.policy.accounts import charged
from loopwarden.policy.loading import parse_policy
from tests.archive.opening import open_archive

EXAMPLES = int(os.environ.get("LOOPWARDEN_TEST_EXAMPLES", 40))
KAFKA_RECORD_BYTES = 1 << 20
NOW = 1_780_000_000_000
POLICY = parse_policy("""
prices.dear = { input = 1000000000, output = 1000000000 }
tools.a.approval = true
budgets.global.limit_usd = 100
budgets.monthly = { per = "label:a", limit_usd = 1000000000, window = "month" }
budgets.daily = { per = "fleet", limit_usd = 1, window = "day" }
fleets.a.kills.max_per_hour = 1
""")

NAMES = [
    *("a", "a", "b", "default", "main", "human", "dear", " ", "\0", "\ud800", "a/b", "'\\"),
    *("@0:1", "\x01" * 1024, "😀" * 1024),
]
TEXTS = [
    *("", " ", "again", "\0", "\ud800", "Traceback\n", "1e999", "null", '{"a": NaN}', "9" * 5000),
    *("[" * 199 + "]" * 199, '"' * 33_000, "😀" * 31_998, "Say it once more, please. " * 60),
    "password=" + "x" * 40,
]
ODD = [None, True, -1, 0, 2**63 - 1, 2**64 - 1, -(2**63), 1e308, "", "fleet", [], {}, {"id": "a"}]
DIGEST_VALUES = {
    int: [0, 1, -1, 2**63, 2**64 - 1, -(2**63)],
    bool: [True, False],
    type(None): [None, b"", b"abc", bytes(range(250)) * 20],
}
VALUES = {
    **dict.fromkeys(sorted(NAME_FIELDS - {"kind"}), NAMES),
    **dict.fromkeys(("text", "args", "result", "error"), TEXTS),
    **{name: [0, 1, 10**12] for name in Event.__struct_fields__ if name.endswith("_tokens")},
    "status": ["error", "refused", "granted", "denied", "kill", "lift", "ok", "\0"],
    "ts": [0, 1, NOW - 400 * DAY, NOW, NOW + DAY, LAST_INSTANT - 1],
    "cost_usd": [0.0, 5e-324, 0.5, 1e9],
    "retry_after": [0.0, 5e-324, 1e8],
    "recorded": [True, False],
}


def odd_digest(random):
    """Well-formed, in today's version, with any value that each field's type can hold."""
    version = admit(Event(kind="plan", text="x" * 40_000)).digest.partition(":")[0]
    fields = msgspec.structs.astuple(Digest())
    odd = [random.choice(DIGEST_VALUES.get(type(v), [v])) for v in fields]
    values = [new if random.random() < 0.4 else old for new, old in zip(odd, fields, strict=True)]
    return f"{version}:{base64.b64encode(msgspec.msgpack.encode(values)).decode()}"


def odd_event(random):
    fields = {name: random.choice(VALUES[name]) for name in VALUES if random.random() < 0.3}
    fields["kind"] = random.choice([*sorted(KINDS), *["tool_call", "plan", "wait"] * 3, "other"])
    for name in ("labels", "extra"):
        if random.random() < 0.2:
            fields[name] = {random.choice(NAMES): random.choice(NAMES) for _ in range(3)}
    if random.random() < 0.3:
        names = ("timeout", "by", "why", "scope", "verdict", "brake", "listens")
        fields["data"] = json.dumps({name: random.choice(ODD + TEXTS[:9]) for name in names})
    if random.random() < 0.3:
        fields["digest"] = random.choice([odd_digest(random)] * 5 + ["1:", "1:é", "junk"])
    return fields


def accepted_events(random):
    """A few odd events, each repeated and interleaved so that rules fire and sums grow."""
    place = {name: random.choice(NAMES) for name in ("fleet", "run") if random.random() < 0.5}
    kinds = [odd_event(random) for _ in range(random.randint(1, 4))]
    kinds = [fields | place if random.random() < 0.8 else fields for fields in kinds]
    for number in range(random.choice([4, 12, 40])):
        fields = dict(random.choice(kinds))
        if "id" in fields and random.random() < 0.9:
            fields["id"] = f"{number}{fields['id']}"[:1024]
        with suppress(BadRecord):
            raw = json.dumps(fields).encode()
            if random.random() < 0.5:
                with suppress(UnicodeEncodeError):  # Avro can't spell a lone surrogate.
                    raw = encode_event(Event(**fields))
            yield decode_event(raw)


@pytest.fixture(scope="module")
def empty_archive(tmp_path_factory):
    with closing(open_archive(None, tmp_path_factory.mktemp("any"), "any")) as archive:
        yield archive


def judge_and_save(events, random):
    """The verdicts. The state is saved and restored on the way, and all that is sent must fit."""
    engine, stage, book = Engine(POLICY), RunStage(POLICY), ApprovalBook()
    stored, verdicts, now = {}, [], NOW
    for offset, event in enumerate([*events, *[None] * 8]):
        now += random.choice([0, 10_000])
        if event is None:
            verdicts += engine.tick(now, offset)
        else:
            verdicts += engine.event(event, now, offset)
            stage.event(event, offset, now)
            for approval in book.take(admit(event), 0, offset, now):
                assert len(approval_record(approval)[0]) < KAFKA_RECORD_BYTES
                assert approval.to_json()
        if event is None or random.random() < 0.1:
            stored |= {write[:3]: write for write in engine.checkpoint()}
            assert not engine.take_evictions()["unsaved_rows"]
            engine = Engine(POLICY)
            engine.restore(stored.values())
    for notes in stage.take_notes().values():
        records = note_records(notes)
        assert max(map(len, records)) < KAFKA_RECORD_BYTES
        assert sum(len(decode_notes(record)) for record in records) == len(notes)
    return verdicts + engine.finish()


def test_any_accepted_event_can_be_judged_saved_sent_and_archived(empty_archive):
    all_events, all_verdicts, offsets = [], {}, count()

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A seed can't be made simpler.
        max_examples=EXAMPLES,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def check(random):
        given_events = list(accepted_events(random))
        admitted = [admit(event) for event in given_events]
        for event in admitted:
            assert len(raw := encode_event(event)) + len(event.key.encode()) < KAFKA_RECORD_BYTES
            assert decode_event(raw) == event
        # A worker judges events as they came, and a server as they were admitted.
        for verdict in judge_and_save(random.choice([given_events, admitted]), random):
            assert len(raw := encode_verdict(verdict)) < KAFKA_RECORD_BYTES
            assert decode_verdict(raw) == verdict and json.dumps(verdict.to_json())
            all_verdicts[verdict.incident, verdict.id] = verdict
        for event in admitted[:6]:
            all_events.append(charged(event, POLICY, now, 0, next(offsets)))

    now = now_ms()  # The archive deletes what arrived long ago.
    check()
    for start in range(0, len(all_events), 1000):
        empty_archive.insert_events(all_events[start : start + 1000])
    empty_archive.insert_verdicts(list(all_verdicts.values()))
    counts = "SELECT (SELECT uniqExact(fleet, run, id) FROM events), (SELECT count() FROM verdicts)"
    ((events, verdicts),) = empty_archive.database.rows(counts)
    assert events >= len({(item.event.key, item.event.id) for item in all_events}) > EXAMPLES
    assert verdicts == len(all_verdicts) > EXAMPLES / 2
    assert empty_archive.incidents() and list_runs(empty_archive.database)
