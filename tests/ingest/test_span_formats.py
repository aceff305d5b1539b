"""Jaeger, span dumps and LangSmith, in the shapes that their fixtures don't have."""

import io
import json

import pytest
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import ConsoleLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from loopwarden.ingest.files import read_events
from loopwarden.ingest.formats import spans
from loopwarden.ingest.spans.content import DETAILS
from tests.ingest.samples import chat, lines, read, read_clean, save, tool, words
from tests.ingest.test_fixtures import FIXTURES
from tests.ingest.test_otlp import actions

TRACE, SPAN, PARENT = "ab" * 16, "cd" * 8, "ef" * 8
SECONDS, DATE = 1772442000, "2026-03-02T09:00:00Z"
CALL = tool('{"id": 8}')
NAMED = {"name": "execute_tool order"}
DUMPS = {
    "JavaScript's console": {
        "traceId": TRACE,
        "id": SPAN,
        "parentSpanContext": {"spanId": PARENT},
        "kind": 0,
        "timestamp": SECONDS * 10**6,
        "duration": 2 * 10**6,
        "attributes": CALL,
        **NAMED,
        "status": {"code": 2, "message": "Gone"},
    },
    "JavaScript's span": {
        "_spanContext": {"traceId": TRACE, "spanId": SPAN},
        "attributes": CALL,
        **NAMED,
        "startTime": [SECONDS, 0],
        "endTime": [SECONDS + 2, 0],
        "status": {"code": 2, "message": "Gone"},
    },
    "Go's stdout": {
        "Name": "order",
        "SpanContext": {"TraceID": TRACE, "SpanID": SPAN},
        "Parent": {"SpanID": "0" * 16},
        "StartTime": DATE,
        "EndTime": "2026-03-02T09:00:02Z",
        "Attributes": [
            {"Key": k, "Value": {"Type": "STRING", "Value": v}} for k, v in CALL.items()
        ],
        "Status": {"Code": "Error", "Description": "Gone"},
    },
    "ClickHouse's rows": {
        "TraceId": TRACE,
        "SpanId": SPAN,
        "SpanName": "order",
        "SpanAttributes": CALL,
        "Timestamp": "2026-03-02 09:00:00.000000000",
        "Duration": "2000000000",
        "StatusCode": "STATUS_CODE_ERROR",
        "StatusMessage": "Gone",
    },
    "nested": {
        "trace_id": TRACE,
        "span_id": PARENT,
        "timestamp": DATE,
        "duration": "PT3S",
        "child_spans": [
            {"trace_id": TRACE, "span_id": SPAN, "timestamp": DATE, "duration": "PT2S"}
            | {"span_attributes": CALL, "status_code": "Error", "status_message": "Gone"}
        ],
    },
    "Zipkin": {
        "traceId": TRACE,
        "id": SPAN,
        "timestamp": SECONDS * 10**6,
        "duration": 2 * 10**6,
        "tags": CALL | {"error": "Gone"},
        "localEndpoint": {"serviceName": "shop"},
        **NAMED,
    },
    "Phoenix's API": {
        "context": {"trace_id": TRACE, "span_id": SPAN},
        "id": "U3Bhbjox",
        "span_kind": "TOOL",
        "start_time": DATE,
        "end_time": "2026-03-02T09:00:02Z",
        "status_code": "ERROR",
        "status_message": "Gone",
        "attributes": {"tool": {"name": "order"}, "input": {"value": {"id": 8}}},
    },
    "MLflow": {
        "trace_id": TRACE,
        "span_id": SPAN,
        "name": "order",
        "start_time_unix_nano": SECONDS * 10**9,
        "end_time_unix_nano": (SECONDS + 2) * 10**9,
        "attributes": {"mlflow.spanType": '"TOOL"', "mlflow.spanInputs": '{"id": 8}'},
        "status": {"code": "STATUS_CODE_ERROR", "message": "Gone"},
    },
    "a column for each attribute": {
        "trace_id": TRACE,
        "span_id": SPAN,
        "timestamp": DATE,
        "duration_ms": 2000,
        **CALL,
        "status_code": 2,
        "status_message": "Gone",
    },
    "Jaeger's store": {
        "traceID": TRACE,
        "spanID": SPAN,
        "operationName": "order",
        "duration": 2 * 10**6,
        "startTime": SECONDS * 10**6,
        "tag": {key.replace(".", "@"): value for key, value in CALL.items()} | {"error": True},
        "logs": [
            {
                "fields": [
                    {"key": "event", "value": "exception"},
                    {"key": "exception.message", "value": "Gone"},
                ]
            }
        ],
    },
}


@pytest.mark.parametrize("name", DUMPS)
def test_one_failed_call_in_each_spelling(tmp_path, name):
    found = read_clean(tmp_path, [DUMPS[name]])
    assert found.calls == [("order", '{"id":8}', None, "Gone")]
    assert (found.events[0].run, found.events[0].ts) == (TRACE, (SECONDS + 2) * 1000)


def test_what_the_real_console_exporters_print_of_logs(tmp_path):
    printed, traces, logs = io.StringIO(), TracerProvider(), LoggerProvider()
    traces.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=printed)))
    logs.add_log_record_processor(SimpleLogRecordProcessor(ConsoleLogRecordExporter(out=printed)))
    said = {"gen_ai.output.messages": [{"role": "assistant", "parts": [words("Done.")]}]}
    with traces.get_tracer("test").start_as_current_span("chat", attributes=chat()):
        logs.get_logger("test").emit(event_name=DETAILS, attributes=chat() | said)
    found = read_clean(tmp_path, printed.getvalue())
    assert (found.tokens, found.events[-1].text) == ((100, 5), "Done.")


def test_what_the_real_console_exporter_prints(tmp_path):
    printed, provider = io.StringIO(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=printed)))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("task"):
        for _ in range(6):
            tracer.start_span("chat", attributes=chat()).end()
            with pytest.raises(KeyError), tracer.start_as_current_span("order", attributes=CALL):
                raise KeyError("no such order")
    found = read_clean(tmp_path, printed.getvalue())
    assert (len(found.calls), found.tokens) == (6, (600, 30))
    assert actions(found) == ["warn", "block", "kill"]


def test_a_dump_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "MAX_HELD_SPANS", 50)
    rows = [DUMPS["ClickHouse's rows"] | {"SpanId": f"{n + 1:016x}"} for n in range(3000)]
    path, progress = save(tmp_path, lines(rows)), []
    events = read_events(
        [str(path)],
        pytest.fail,
        pytest.fail,
        on_progress=lambda done, of: progress.append(done / of),
    )
    next(events)
    assert progress[-1] < 0.5
    assert len(list(events)) == 2999


def langsmith_runs():
    return [
        json.loads(line) for line in (FIXTURES / "langsmith-runs.jsonl").read_text().splitlines()
    ]


def nested(runs):
    bare = [
        {k: v for k, v in run.items() if k not in ("trace_id", "parent_run_id")} for run in runs
    ]
    return bare[0] | {"child_runs": bare[1:]}


def as_text(runs):
    """As in a bulk export."""
    fields = ("inputs", "outputs", "extra")
    return [run | {name: json.dumps(run[name]) for name in fields} for run in runs]


@pytest.mark.parametrize(
    "export",
    [
        nested,
        as_text,
        lambda runs: runs[::-1],
        lambda runs: {"runs": runs, "cursors": {"next": None}},
        lambda runs: [runs[0] | {"child_runs": runs[1:]}, *runs[1:]],
    ],
)
def test_langsmiths_exports_read_alike(tmp_path, export):
    flat = read(FIXTURES / "langsmith-runs.jsonl")
    assert read_clean(tmp_path, export(langsmith_runs())).events == flat.events
    assert [event.kind for event in flat.events] == [
        *("message", "llm_call", "tool_call", "tool_call", "llm_call", "message")
    ]
    assert {event.run for event in flat.events} == {"t1"}


def test_langsmiths_history_as_one_prompt_is_no_persons_word(tmp_path):
    root, model, _, failing, _ = langsmith_runs()
    runs, prompt = [root], "System: Be brief.\nHuman: Where is order 8?"
    for n in range(6):
        times = [{"start_time": SECONDS + 2 * n + s, "end_time": None} for s in (1, 2)]
        runs.append(model | times[0] | {"id": f"m{n}", "inputs": {"prompts": [prompt]}})
        runs.append(failing | times[1] | {"id": f"t{n}"})
        prompt += "\nAI: [{'name': 'order'}]\nTool: no such order"
    found = read_clean(tmp_path, runs)
    assert [event.text for event in found.of("message")] == ["Where is order 8?"]
    assert actions(found) == ["warn", "block", "kill"]


def test_langsmiths_own_totals_and_cost_stand_in_for_a_reply_without_usage(tmp_path):
    totals = {"prompt_tokens": 100, "completion_tokens": 5, "total_cost": "0.25"}
    details = {"prompt_token_details": {"cache_read": 60}, "outputs": {"content": "Hello"}}
    [call] = read_clean(tmp_path, [langsmith_runs()[1] | totals | details]).of("llm_call")
    assert (call.model, call.input_tokens, call.cache_read_tokens) == ("gpt-4o", 100, 60)
    assert call.cost_usd == 0.25


def test_langsmiths_hidden_content_and_interrupts_make_no_loop(tmp_path):
    run = langsmith_runs()[2]
    hidden = [run | {"id": f"h{n}", "inputs": {}, "outputs": {}} for n in range(8)]
    paused = [
        run | {"id": f"p{n}", "outputs": None, "error": "GraphInterrupt(())"} for n in range(8)
    ]
    found = read_clean(tmp_path, hidden + paused)
    assert (len(found.calls), actions(found)) == (16, [])


def test_langsmiths_root_runs_alone_are_refused(tmp_path):
    found = read(save(tmp_path, json.dumps(langsmith_runs()[0])))
    assert found.events == [] and "none is a model's or a tool's call" in found.problems[0]


def test_lists_in_the_content_and_arguments_of_phoenix_messages_stay_lists(tmp_path):
    model = json.loads((FIXTURES / "spans-phoenix.jsonl").read_text().splitlines()[0])
    parts = [{"type": "text", "text": "Where is order 7?"}]
    call = {"tool_call.function.name": "order", "tool_call.function.arguments": [7, 8]}
    model["attributes.llm.input_messages"] = [{"message.role": "user", "message.content": parts}]
    model["attributes.llm.output_messages"][0]["message.tool_calls"] = [call]
    found = read_clean(tmp_path, lines([model]))
    assert found.messages == [("user", "main", "Where is order 7?")]
    assert found.calls == [("order", "[7,8]", None, None)]
