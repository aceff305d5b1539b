"""The hook's judgement, restored from its store for every event but without a new process."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from loopwarden.hook.session import Session
from loopwarden.hook.store import KEEP_SESSIONS, HookStore
from loopwarden.policy.adapted import hook_policy
from tests.hook.claude import Claude, context, decision

PRICES = "[prices.claude-sonnet-4-5]\ninput = 1\noutput = 10\ncache_read = 0.1\ncache_write = 2\n"
DAILY = PRICES + "[budgets.global]\nlimit_usd = 10\n"
PER_TURN = PRICES + '[budgets.turn]\nper = "run"\nlimit_usd = 10\n'


class Machine:
    def __init__(self, folder):
        self.folder, self.later = folder, 0
        self.policy = folder / "policy.toml"
        self.policy.write_text("")

    def hook(self, given):
        with HookStore(self.folder, given["session_id"]) as store, store.transaction():
            now = time.time_ns() // 10**6 + self.later
            return Session(store, hook_policy(self.policy), given, now).answer()

    def claude(self, session="s1", **subagent):
        claude = Claude(self.hook, self.folder, session, **subagent)
        assert (claude.send("SubagentStart") if subagent else claude.prompt()) == {}
        return claude


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def loop(claude, times):
    return [claude.bash("cat gone.txt", error="No such file") for _ in range(times)]


def test_editing_and_testing_is_untouched_whatever_it_costs(machine):
    claude = machine.claude()
    for step in range(12):
        claude.reply(output_tokens=5_000_000)
        assert claude.bash("pytest", error="Exit code 1\n" + f"{12 - step} failed") == ({}, {})
        assert claude.bash(f"patch -p1 < fix{step}.diff", f"patching part{step}.py") == ({}, {})


def test_polling_and_a_long_permission_prompt_are_untouched(machine):
    claude = machine.claude()
    for _ in range(20):
        assert claude.bash("gh run view 7", "status: in_progress") == ({}, {})
    machine.later = 5 * 3600 * 1000
    assert claude.bash("gh run view 7", "status: completed") == ({}, {})


def test_a_blocked_command_may_run_again_after_progress(machine):
    claude = machine.claude()
    assert loop(claude, 4)[3][1] is None
    claude.bash("git checkout gone.txt", "Updated 1 path")
    assert claude.bash("cat gone.txt", "Hello") == ({}, {})


def test_calls_that_the_person_interrupts_are_not_failures(machine):
    claude = machine.claude()
    call = {"tool_name": "Bash", "tool_input": {"command": "make"}, "error": "Interrupted"}
    for _ in range(6):
        assert claude.send("PostToolUseFailure", **call, is_interrupt=True) == {}


def test_a_kill_stays_within_its_sub_agent_and_its_session(machine):
    main, other = machine.claude(), machine.claude("s2")
    stuck = machine.claude(agent_id="a1", agent_type="Explore")
    sibling = machine.claude(agent_id="a2", agent_type="Explore")
    assert loop(stuck, 5)[4][0]["continue"] is False
    assert [loop(claude, 1) for claude in (other, sibling)] == [[({}, {})]] * 2
    assert stuck.send("SubagentStop", stop_hook_active=False) == {}
    before, after = main.bash("ls", "a.txt")
    assert before == {} and "continue" not in after and "sub-agent was stopped" in context(after)


def test_shadow_tells_only_the_person(machine):
    machine.policy.write_text('mode = "shadow"')
    tries = loop(machine.claude(), 6)
    assert [before for before, _ in tries] == [{}] * 6
    assert all(after.keys() <= {"systemMessage"} for _, after in tries)
    assert "shadow kill" in tries[4][1]["systemMessage"]


def test_a_tool_that_needs_approval_is_put_to_the_person(machine):
    machine.policy.write_text("[tools.Bash]\napproval = true")
    before, after = machine.claude().bash("ls", "a.txt")
    assert (decision(before), after) == ("ask", {})


def test_spend_counts_each_reply_once_with_its_cache(machine):
    machine.policy.write_text(PER_TURN)
    claude = machine.claude()
    million = {"cache_read_input_tokens": 10**6, "cache_creation_input_tokens": 10**6}
    claude.reply(input_tokens=10**6, output_tokens=400_000, **million)
    assert "$7.10 of $10" in context(claude.bash("ls", "a.txt")[1])
    assert claude.bash("pwd", "/") == ({}, {})
    machine.claude(agent_id="a1").reply(output_tokens=300_000)
    stop, _ = Claude(machine.hook, machine.folder, agent_id="a1").bash("id")
    assert stop["continue"] is False and "$10.10" in stop["stopReason"]
    assert decision(claude.bash("id")[0]) == "deny"
    claude.reply(output_tokens=2_000_000)
    claude.prompt()
    assert claude.bash("id", "me") == ({}, {})


def test_a_daily_budget_spans_sessions_until_it_is_raised(machine):
    machine.policy.write_text(DAILY)
    first, second = machine.claude(), machine.claude("s2")
    first.reply(output_tokens=600_000)
    assert first.send("Stop", stop_hook_active=False) == {}
    second.reply(output_tokens=600_000)
    assert "budgets.global.limit_usd" in second.bash("ls")[0]["stopReason"]
    assert first.prompt() == {}
    assert decision(first.bash("ls")[0]) == "deny"
    machine.policy.write_text(DAILY.replace("limit_usd = 10", "limit_usd = 50"))
    assert first.bash("ls", "a.txt") == ({}, {})


def test_the_history_of_a_resumed_or_forked_session_is_not_spent_again(machine):
    machine.policy.write_text(DAILY)
    old = Claude(machine.hook, machine.folder)
    old.reply(datetime.now(UTC) - timedelta(days=3), output_tokens=5_000_000)
    old.reply(output_tokens=600_000)
    old.prompt()
    (machine.folder / "s2.jsonl").write_text(old.transcript.read_text())
    assert machine.claude("s2").bash("ls", "a.txt") == ({}, {})


def test_idle_sessions_are_forgotten(machine):
    loop(machine.claude(), 5)
    machine.later = KEEP_SESSIONS + 60_000
    machine.claude("s2")
    with HookStore(machine.folder, "s1") as store:
        assert not store.verdicts() and not store.notes()
        assert not [key for kind, key, *_ in store.state() if kind == "runs" and "s1" in key]


def test_a_call_past_its_limit_is_denied_before_it_runs(machine):
    machine.policy.write_text('[tools.Bash]\nkey = ["command"]\nmax_calls = 1\n')
    claude = machine.claude()
    assert claude.bash("./deploy", "done") == ({}, {})
    assert decision(claude.bash("./deploy", "done")[0]) == "deny"


def test_dear_repeats_end_the_turn_with_no_budget_set(machine):
    claude, answers = machine.claude(), []
    for _ in range(8):
        claude.reply(output_tokens=200_000)
        answers += claude.bash("ls", "a.txt")
    assert any("wasted_spend" in answer.get("stopReason", "") for answer in answers if answer)


NOT_FOUND = "<tool_use_error>String to replace not found in file.</tool_use_error>"
NOTICE = "<task-notification>\n<task-id>b1</task-id>\n<status>failed</status>\n</task-notification>"


@pytest.mark.parametrize("response", [NOT_FOUND, [{"type": "text", "text": "Denied by a rule."}]])
def test_calls_that_never_ran_are_failures(machine, response):
    claude = machine.claude()
    answers = [claude.unrun(response, old_string="a") for _ in range(5)]
    assert answers[0] == {} and "change the arguments" in context(answers[1])
    assert [answer.get("continue", True) for answer in answers] == [True] * 4 + [False]


def test_a_budget_holds_for_calls_that_never_ran(machine):
    machine.policy.write_text(PER_TURN)
    claude, answers = machine.claude(), []
    for number in range(3):
        claude.reply(output_tokens=400_000)
        answers.append(claude.unrun(NOT_FOUND, old_string=str(number)))
    assert ["$12.00" in answer.get("stopReason", "") for answer in answers] == [False, False, True]


def test_calls_that_the_person_declines_are_not_failures(machine):
    claude = machine.claude()
    declined = "The user doesn't want to proceed with this tool use."
    assert [claude.unrun(declined, old_string="a") for _ in range(6)] == [{}] * 6


def test_a_batch_of_any_size_counts_no_call_again(machine):
    machine.policy.write_text("[run_limit]\nmax_steps = 100\n")
    claude = machine.claude()
    calls = [
        {"tool_name": "Read", "tool_input": n, "tool_use_id": f"t{n}", "tool_response": f"Part {n}"}
        for n in range(70)
    ]
    for call in calls:
        claude.send("PostToolUse", **call)
    assert claude.send("PostToolBatch", tool_calls=calls) == {}
    fresh = [{**call, "tool_use_id": f"u{n}"} for n, call in enumerate(calls)]
    assert claude.send("PostToolBatch", tool_calls=fresh)["continue"] is False


@pytest.mark.parametrize("calls", [None, 3, [], [None, {}, {"tool_use_id": 7}]])
def test_a_batch_without_calls_is_no_opinion(machine, calls):
    assert machine.claude().send("PostToolBatch", tool_calls=calls) == {}


@pytest.mark.parametrize("notice", [{"prompt": NOTICE}, {"prompt": "Go on", "source": "system"}])
def test_a_notice_clears_no_count_no_spend_and_no_kill(machine, notice):
    machine.policy.write_text(PER_TURN)
    looping, spending, tries = machine.claude(), machine.claude("s2"), []
    for number in range(6):
        tries += loop(looping, 1)
        spending.reply(output_tokens=200_000)
        before, _ = spending.bash(f"cat {number}.txt", f"Part {number}")
        for claude in (looping, spending):
            assert claude.send("UserPromptSubmit", **notice) == {}
    assert [after is not None for _, after in tries] == [True] * 3 + [False] * 3
    assert tries[5][0]["continue"] is before["continue"] is False
    looping.send("UserPromptSubmit", prompt='<channel source="chat">Again', source="system")
    assert loop(looping, 1) == [({}, {})]


def test_a_workflows_sub_agent_is_charged_as_it_goes(machine):
    machine.policy.write_text(PER_TURN)
    machine.claude()
    worker = machine.claude(agent_id="a1", agent_type="workflow-subagent")
    worker.reply(below="workflows/wf_1", output_tokens=1_100_000)
    assert "$11.00" in worker.bash("ls")[0]["stopReason"]
