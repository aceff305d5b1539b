"""Rules about several agents: ping_pong, lost_handoff, stalled, runaway_spawn, retry_storm."""

from tests.detect.driver import (
    ELSEWHERE,
    WORDS,
    call,
    fail,
    happen,
    judge,
    outline,
    say,
    stops,
    work,
)

HOUR = 3600
STARTED = happen("run_start")


def test_bare_handoffs_back_and_forth_are_killed_at_five_rounds():
    rally = [happen("handoff", "a", to="b"), happen("handoff", "b", to="a")]
    verdicts = judge(rally * 9)
    assert outline(verdicts) == ["warn e8", "kill e10"]
    assert "in 21 s" in verdicts[1].reason and verdicts[0].incident == verdicts[1].incident


def test_a_burst_is_one_round():
    bursts = [say("a", "b", "Thanks!")] * 9 + [say("b", "a", "Thanks!")] * 9
    assert outline(judge(bursts), "ping_pong") == []


def test_a_group_chat_with_no_recipients_goes_round_too():
    turns = [say(agent, None, "Agreed, sounds good.") for agent in "abc" * 7]
    assert sorted(stops(judge(turns))[0].agents) == ["a", "b", "c"]


def test_a_form_filled_in_with_one_item_after_another_is_work():
    talk = [
        step
        for word in WORDS
        for step in (
            say("a", "b", f"Please check the contract with {word} for unusual terms and report."),
            say("b", "a", f"I have read the contract with {word} and found nothing unusual."),
        )
    ]
    assert judge(talk) == []


def test_a_late_acceptance_lifts_the_warning():
    verdicts = judge(
        [say("a", "b", "Audit", "handoff"), happen("heartbeat", "b"), 90, work(1, agent="b")]
    )
    assert outline(verdicts) == ["warn e1", "lift e3"]


def test_a_handoff_is_lost_when_its_run_ends_and_a_person_can_accept_one():
    handoff = say("a", "human", "Decide", "handoff")
    assert outline(judge([handoff, happen("run_end"), 600, ELSEWHERE])) == ["warn e1"]
    assert judge([handoff, say("user", "a", "On it"), 600, ELSEWHERE]) == []


def test_waiting_for_an_agent_that_has_ended():
    events = [happen("wait", to="b"), happen("agent_end", "b"), 70, happen("wait_end")]
    assert outline(judge(events), "lost_handoff") == ["warn e1", "lift e3"]


def test_a_silent_run_is_only_warned_of_and_only_if_it_announced_itself():
    assert outline(judge([STARTED, work(1), 9 * HOUR, ELSEWHERE])) == ["warn e2"]
    assert judge([work(1), 9 * HOUR, ELSEWHERE]) == []
    assert judge([STARTED, say("a", "user", "Which one?"), 9 * HOUR, ELSEWHERE]) == []


def test_heartbeats_keep_a_long_call_alive():
    beats = [600, happen("heartbeat")] * 20
    assert judge([STARTED, happen("tool_start", tool="train"), *beats]) == []


def test_a_tools_own_timeout_replaces_the_hour():
    events = [STARTED, happen("tool_start", tool="ping"), 2 * HOUR, ELSEWHERE]
    (kill,) = judge(events, '[tools.ping]\ntimeout = "30s"')
    assert (kill.action, kill.value) == ("kill", 30)
    assert not stops(judge(events, '[tools.ping]\ntimeout = "3h"'))


def test_a_parent_in_a_call_is_not_silent_while_its_child_works():
    child = [step for n in range(20) for step in (600, work(n, agent="b", parent="a"))]
    assert judge([STARTED, happen("tool_start", tool="delegate"), *child]) == []


def test_silence_counts_from_when_somebody_began_to_wait():
    busy = [step for n in range(20) for step in (600, work(n))]
    events = [STARTED, work(0, agent="b"), *busy, happen("wait", to="b"), 600, ELSEWHERE]
    assert judge(events) == []


def test_sub_agents_nested_too_deep():
    chain = [happen("agent_start", f"n{n + 1}", parent=f"n{n}") for n in range(9)]
    assert outline(judge(chain)) == ["warn e6", "kill e7"]


def test_a_descent_may_go_deeper_while_each_level_finds_something_of_its_own():
    def descent(step):
        return [
            event
            for n in range(15)
            for event in (
                happen("agent_start", f"n{n + 1}", parent=f"n{n}"),
                call(result=f"part {n * step}", agent=f"n{n + 1}"),
            )
        ]

    assert stops(judge(descent(1)))[0].value == 13
    assert stops(judge(descent(0)))[0].value == 7
    assert stops(judge(descent(1), "[runaway_spawn]\nkill_depth = 8"))[0].value == 9


def test_sub_agents_that_end_do_not_add_up():
    lives = [
        happen(kind, f"h{n}", parent="lead")
        for n in range(1500)
        for kind in ("agent_start", "agent_end")
    ]
    assert judge(lives, gap=0) == []


def test_a_sub_agent_that_outlives_its_run_is_warned_and_then_killed():
    orphan = [step for n in range(6) for step in (37, work(n, agent="b", parent="a"))]
    assert outline(judge([happen("run_end"), *orphan])) == ["warn e3", "kill e5"]


def family(status):
    parents = [happen("agent_start", "b", parent="a"), happen("agent_start", "c", parent="b")]
    late = [step for n in range(6) for step in (37, work(n, agent="c"))]
    return [*parents, happen("agent_end", "b", status=status), *late]


def test_a_sub_agent_that_outlives_its_parent_is_killed_only_if_that_failed():
    assert outline(judge(family("success"))) == ["warn e5"]
    warning, kill = judge(family("killed"))
    assert (warning.event, kill.event, kill.scope, kill.agent) == ("e5", "e7", "agent", "c")


def test_a_flat_fan_out_has_a_limit_too_and_a_policys_own_limit_applies_to_it():
    crowd = [happen("agent_start", f"h{n}", parent="a") for n in range(1010)]
    assert outline(judge(crowd, gap=0)) == ["warn e801", "kill e1001"]
    assert outline(stops(judge(crowd[:30], "[runaway_spawn]\nkill_alive = 20"))) == ["kill e21"]


def outage(runs):
    return [
        fail({"city": f"{n}/{again}"}, "503 Service Unavailable", run=f"r{n}")
        for n in range(runs)
        for again in range(2)
    ]


def test_a_storm_needs_ten_runs_and_over_half_of_the_calls():
    assert outline(judge(outage(30), gap=1)) == ["warn e20"]
    assert judge(outage(9), gap=1) == []
    healthy = [call({"n": n}, run=f"ok{n}") for n in range(30)]
    assert judge([*healthy, *outage(15)], gap=1) == []


def test_a_policy_can_make_a_storm_block_the_tool():
    (block,) = judge(outage(12), '[retry_storm]\nmax_action = "block"', gap=1)
    assert (block.action, block.scope, block.tool, block.run) == ("block", "tool", "fetch", None)


def test_one_call_failing_in_five_runs_in_a_row():
    nightly = [fail(run=f"night{n}") for n in range(6)]
    assert outline(judge(nightly, gap=86_400)) == ["warn e5"]
    assert judge([*nightly[:3], call(run="lucky"), *nightly[3:]], gap=86_400) == []


def test_failing_tests_in_many_runs_are_no_storm():
    def run_tests(run, failing):
        call = {"tool": "shell", "args": {"command": f"pytest tests/part_{run}"}}
        return {"kind": "tool_call", "run": f"r{run}", "error": f"{failing} failed", **call}

    assert judge([run_tests(run, failing) for failing in (2, 1) for run in range(15)], gap=1) == []
