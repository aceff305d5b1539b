import json

import pytest

from tests.ingest import samples
from tests.ingest.samples import (
    ANTHROPIC,
    ATIF,
    CALLS,
    EXCHANGES,
    LANGFUSE,
    ONE_STORY,
    OPENAI,
    lines,
    read,
    read_clean,
    save,
)

SAVED = {"lines": lines, "array": json.dumps, "indented": list, "wrapped": lambda r: {"data": r}}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", ONE_STORY)
def test_every_format_tells_the_same_story(tmp_path, name, saved):
    records, tokens = ONE_STORY[name]
    found = read_clean(tmp_path, SAVED[saved](records))
    assert found.calls == CALLS
    assert found.messages == [
        ("user", "main", "Where are orders 7 and 8?"),
        ("main", "user", "7 has shipped."),
    ]
    assert [event.text for event in found.of("plan")] == ["Looking them up."]
    assert len(found.of("llm_call")) == 2
    assert found.tokens == tokens
    assert not tokens[0] or found.of("llm_call")[0].cache_read_tokens in (80, 90)
    assert len({event.run for event in found.events}) == 1
    assert len({event.id for event in found.events}) == len(found.events)


@pytest.mark.parametrize(
    "content",
    [
        lines([{"messages": OPENAI}] * 2),
        lines([OPENAI] * 2),
        [OPENAI, OPENAI],
        {"simulations": [{"traj": OPENAI}, {"traj": OPENAI}]},
        EXCHANGES * 2,
    ],
    ids=["objects", "arrays", "nested", "wrapped", "exchanges"],
)
def test_each_conversation_is_a_run_of_its_own(tmp_path, content):
    found = read_clean(tmp_path, content)
    assert found.calls == CALLS * 2
    assert len({event.run for event in found.events}) == 2


def test_equally_named_files_are_different_runs(tmp_path):
    first, second = save(tmp_path, OPENAI, "a/log.json"), save(tmp_path, OPENAI[:2], "b/log.json")
    assert read(first).events[0].run != read(second).events[0].run


@pytest.mark.parametrize("difference", [("Where are", "Find"), ('"c7"', '"d7"')])
def test_interleaved_exchanges_find_their_conversations(tmp_path, difference):
    other = json.loads(json.dumps(EXCHANGES).replace(*difference))
    found = read_clean(tmp_path, [EXCHANGES[0], other[0], EXCHANGES[1], other[1]])
    runs = [event.run for event in found.of("llm_call")]
    assert runs[0] == runs[2] != runs[1] == runs[3]
    assert found.calls == CALLS * 2


def test_a_failed_request_and_its_retry(tmp_path):
    failed = {**EXCHANGES[1], "response": {"body": {"error": {"type": "overloaded_error"}}}}
    found = read_clean(tmp_path, [EXCHANGES[0], failed, EXCHANGES[1]])
    assert [event.failed for event in found.of("llm_call")] == [False, True, False]
    assert found.calls == CALLS


def test_a_call_without_an_answer_has_an_unknown_result(tmp_path):
    assert [call[2:] for call in read_clean(tmp_path, OPENAI[:3]).calls] == [(None, None)] * 2


def test_the_older_function_calls(tmp_path):
    asked = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    found = read_clean(tmp_path, [asked, {"role": "function", "name": "f", "content": "1"}])
    assert found.calls == [("f", "{}", "1", None)]


@pytest.mark.parametrize(
    ("content", "failed"),
    [
        ("ValueError: bad", True),
        ('{"error": {"code": 404}}', True),
        ('{"error": null, "rows": 3}', False),
        ("Errors found: 0", False),
        ("The log says Error: none", False),
    ],
)
def test_openai_has_no_mark_for_a_failure(tmp_path, content, failed):
    found = read_clean(tmp_path, [{"role": "tool", "name": "f", "content": content}])
    assert found.events[0].failed == failed


def test_anthropic_has_one_and_it_is_believed(tmp_path):
    answer = {"role": "user", "content": [samples.result("c7", "Error: this is the log's text")]}
    assert not read_clean(tmp_path, [*ANTHROPIC[:2], answer]).of("tool_call")[0].failed


def test_screenshots_are_the_same_result_only_if_they_are_the_same_picture(tmp_path):
    history = []
    for picture in ("AAAA", "BBBB", "AAAA"):
        image = {"type": "image", "source": {"type": "base64", "data": picture}}
        history.append({"role": "assistant", "content": [samples.use("c", "look")]})
        history.append({"role": "user", "content": [samples.result("c", [image])]})
    first, second, third = (call[2] for call in read_clean(tmp_path, history).calls)
    assert first == third != second


def test_a_bad_count_is_reported_and_the_rest_is_read(tmp_path):
    reply = {**OPENAI[5], "usage": {"prompt_tokens": -5}}
    found = read(save(tmp_path, [*OPENAI[:5], reply]))
    assert found.calls == CALLS
    assert ["input_tokens" in problem for problem in found.problems] == [True]


def test_atif_sub_agents_copied_steps_and_system_steps(tmp_path):
    child = {**ATIF, "trajectory_id": "t2", "agent": {"name": "finder"}}
    handed = {"source_call_id": "d", "subagent_trajectory_ref": [{"trajectory_id": "t2"}]}
    steps = [
        {**ATIF["steps"][1], "is_copied_context": True},
        {"step_id": 2, "source": "system", "message": "Context was summarised."},
        {
            "step_id": 3,
            "source": "agent",
            "tool_calls": [{"tool_call_id": "d", "function_name": "delegate", "arguments": {}}],
            "observation": {"results": [{**handed, "content": "done"}]},
        },
    ]
    found = read_clean(tmp_path, {**ATIF, "steps": steps, "subagent_trajectories": [child]})
    assert [(e.agent, e.parent, e.tool) for e in found.of("tool_call")] == [
        *[("finder#1", "main", "order")] * 2,
        ("main", None, "delegate"),
    ]
    assert [sender for sender, _, _ in found.messages] == ["harness", "main", "finder#1"]
    assert found.tokens == (100, 5)


def test_atif_totals_count_only_where_no_step_has_metrics(tmp_path):
    assert read_clean(tmp_path, {**ATIF, "steps": ATIF["steps"][:1]}).tokens == (100, 5)


def test_an_atif_step_with_calls_and_an_unknown_source_is_reported(tmp_path):
    steps = [*ATIF["steps"], {**ATIF["steps"][1], "source": "critic"}]
    [problem] = read(save(tmp_path, {**ATIF, "steps": steps})).problems
    assert problem.endswith("not understood: a step whose source is 'critic'")


def test_langfuses_zero_cost_is_an_unknown_price(tmp_path):
    assert read_clean(tmp_path, LANGFUSE).of("llm_call")[0].cost_usd is None


def test_langfuses_bulk_export_as_csv(tmp_path):
    table = (
        "id,trace_id,type,name,start_time,provided_model_name,usage_details,cost_details\n"
        'o1,t1,GENERATION,c,2026-03-02 09:00:00.000000,gpt-4o,"{""input"":7}","{""total"":0.5}"\n'
    )
    [event] = read_clean(tmp_path, table).events
    assert (event.run, event.model, event.input_tokens, event.cost_usd) == ("t1", "gpt-4o", 7, 0.5)


def test_a_collectors_file_whose_parents_come_lines_later(tmp_path):
    child = samples.span(1, samples.tool(), parent=9)
    parent = samples.span(9, samples.agent("clerk", **{"gen_ai.conversation.id": "c"}), at=(0, 9))
    requests = [samples.request(child), {"resourceLogs": []}, samples.request(parent, child)]
    assert [(e.run, e.agent) for e in read_clean(tmp_path, lines(requests)).events] == [
        ("c", "clerk")
    ]


def test_tempos_export_with_base64_ids(tmp_path):
    span = samples.span(1, samples.tool()) | {"traceId": "AAAAAAAAAAAAAAAAAAAA/w=="}
    span["status"] = {"code": "STATUS_CODE_ERROR"}
    document = {"batches": [{"instrumentationLibrarySpans": [{"spans": [span]}]}]}
    [event] = read_clean(tmp_path, document).events
    assert (event.run, event.failed) == (f"{255:032x}", True)
