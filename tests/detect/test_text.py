import pytest

from loopwarden.detect.admission import condense, seal
from loopwarden.detect.loops import cues
from loopwarden.detect.loops.noise import without_noise
from loopwarden.detect.sealing import digest_of
from loopwarden.model.parse import parse_event
from tests.detect.driver import call, outline, scan
from tests.support import ALL_SCENARIOS


def same(first, second):
    return without_noise(first.encode()) == without_noise(second.encode())


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("sent {}", "3f2b8c1e-9a4d-4e6f-8b1a-0c9d8e7f6a5b", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ('{{"message_id": {}}}', "17", "18"),
        ('{{"requestId":"{}"}}', "kQx", "zzP9"),
        ("queued as {}", "req_011CSHoEeqs5C35K2UUqR7Fy", "req_011CSHoFb8TQ9xkLmNp2VwZa"),
        ("trace {}", "9fceb02d", "a1b2c3d4"),
        ("ulid {}", "01ARZ3NDEKTSV4RRFFQ69G5FAV", "01BX5ZZKBKACTAV9WEVGEMMVRZ"),
        ("<Foo at {}>", "0x7f3a2c1b9d60", "0x7f3a2c1b9e80"),
        ("[{}] ready", "2026-03-02T09:00:01.120Z", "2026-03-03T10:41:59.007Z"),
        ("as of {}", "9:05 am", "11:47 PM"),
        ('{{"t": {}}}', "1772442001", "1772442007.25"),
        ("done in {}", "0.21s", "1m 3s"),
        ("took {} ms", "12", "1,340"),
        ('{{"elapsed_ms": {}}}', "12", "340"),
        ("耗时{}秒", "3", "12"),
        ("wrote /tmp/tmp{}/out", "k3jx_aqz", "pwmnvbcx"),
    ],
)
def test_ids_clock_times_and_durations_are_noise(template, first, second):
    assert same(template.format(first), template.format(second))


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("{} failed, 6 passed in 1.1s", "14", "13"),
        ("{}% done", "41", "42"),
        ("copied {} bytes", "12345678", "12345679"),
        ("{} steps left", "3", "2"),
        ("{} messages", "3", "2"),
        ("app.py:{}: error", "12:34", "12:35"),
        ("version {}", "1.2.3", "1.2.4"),
        ("due {}", "2026-03-02", "2026-03-03"),
        ("valid: {}", "1", "2"),
        ("wrote shard{}.parquet", "0001", "0002"),
    ],
)
def test_any_other_number_stays(template, first, second):
    assert not same(template.format(first), template.format(second))


@pytest.mark.parametrize(
    ("text", "pending"),
    [
        ("pending", True),
        ('{"state": "in_progress", "id": 4}', True),
        ("job 7\nstatus: queued\nposition 3", True),
        ('{"状态": "生成中"}', True),
        ('{"done": false}', True),
        ("nike running shoes, $80", False),
        ('{"category": "running"}', False),
        ("status: running shoes are sold out", False),
        ('{"status": "sent"}', False),
    ],
)
def test_only_a_whole_status_value_says_that_work_is_pending(text, pending):
    assert bool(cues.is_pending(text)) == pending


@pytest.mark.parametrize(
    ("tool", "args", "sleeps"),
    [
        ("sleep", "{}", True),
        ("mcp__clock__Wait", "{}", True),
        ("shell", '{"command":"make && sleep 5"}', True),
        ("python", '{"code":"time.sleep(2)"}', True),
        ("get_flight_delay", "{}", False),
        ("join_waitlist", "{}", False),
        ("wait_for_user", "{}", False),
        ("search", '{"q":"how to sleep 8 hours"}', False),
    ],
)
def test_only_a_whole_name_or_a_command_is_a_sleep(tool, args, sleeps):
    assert cues.sleeps(tool, args) == sleeps


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        ("429", True),
        ("HTTP/1.1 502", True),
        ("ReadTimeout", True),
        ("openai.RateLimitError", True),
        ("error code: 529", True),
        ("404 Not Found", False),
        ("app.py line 503: KeyError", False),
        ("500 failed, 3 passed", False),
        ("unexpected keyword argument 'timeout'", False),
    ],
)
def test_transient_failures(error, transient):
    assert bool(cues.is_transient(error.lower())) == transient


def test_a_huge_result_is_fingerprinted_whole_and_kept_short():
    halves = "row\n" * 500_000
    first, second = (condense(parse_event(call(result=f"{halves}{n}{halves}"))) for n in (1, 2))
    assert first.result == second.result and len(first.result) <= 32_000
    assert digest_of(first).outcome != digest_of(second).outcome


@pytest.mark.parametrize("scenario", ALL_SCENARIOS, ids=lambda scenario: scenario.name)
def test_fingerprints_alone_give_the_same_verdicts(scenario):
    bare = []
    for fields in scenario.events:
        event = seal(parse_event(fields))
        event.text = event.args = event.result = None
        event.error = event.error and "withheld"
        bare.append(event.to_json())
    whole, withheld = (scan(events, scenario.policy_text) for events in (scenario.events, bare))
    assert outline(withheld) == outline(whole)
    assert [verdict.id for verdict in withheld] == [verdict.id for verdict in whole]


def test_an_id_that_holds_the_digits_of_a_unix_time_is_still_an_id():
    ids = [b"be1912900510643b0702856c", b"aa311fa7f1897815773ee266", b"faac8e3c8489c8e12b940c72"]
    for form in (b"Request id %s", b"trace req_%s done", b"sha %s at 1767139200"):
        assert len({without_noise(form % one) for one in ids}) == 1
    assert without_noise(b"web1767139200") == without_noise(b"web1767139999")
