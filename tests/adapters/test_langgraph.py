"""Graphs of several agents, and kills of calls in flight."""

import asyncio
import logging
import operator
from contextlib import nullcontext
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from langgraph_swarm import create_handoff_tool, create_swarm

from loopwarden import Killed
from loopwarden.adapters._invocation import Invocation
from loopwarden.adapters.langchain import _graph, guarded
from loopwarden.guard.admission import Admission
from loopwarden.guard.scope import AgentScope
from loopwarden.model.clock import monotonic_ms
from loopwarden.model.event import Event
from tests.adapters.script import Hang, Watched
from tests.adapters.teams import BUILDS, TASK, Routed, Work, by_edges, calling, model_of, supervisor

THREAD = {"configurable": {"thread_id": "t"}}
WITH_TOOLS = [build for build in BUILDS if build is not by_edges]
WAYS = {
    "sync": lambda graph: graph.invoke(TASK),
    "async": lambda graph: asyncio.run(graph.ainvoke(TASK)),
    "events": lambda graph: asyncio.run(drain(graph.astream_events(TASK))),
}


async def drain(stream):
    return [item async for item in stream]


def handoffs(watched):
    return [(event.agent, event.to) for event in watched.of("handoff")]


def reasons(watched):
    return [verdict.reason for verdict in watched.verdicts]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("build", BUILDS)
def test_ping_pong_is_killed(watched, build, way):
    work = Work(40, lambda n: "I can't do that without the figures.")
    with pytest.raises(Killed) as kill:
        WAYS[way](guarded(build(work), watched.guard))
    assert kill.value.verdict.rule in ("ping_pong", "repeated_plan") and work.done <= 7
    assert {("boss", "worker"), ("worker", "boss")} <= set(handoffs(watched))
    assert [end.status for end in watched.of("run_end")] == ["killed"]


@pytest.mark.parametrize("build", WITH_TOOLS)
def test_a_worker_that_finds_the_same_on_each_visit_is_stopped(watched, build):
    work = Work(40, lambda n: "", lambda n: "The folder has no figures for this quarter")
    with pytest.raises(Killed, match="went round"):
        guarded(build(work), watched.guard).invoke(TASK)
    assert work.done <= 7


NAMES = [f"{first} {last}" for first in ("Ana", "Ben", "Cho", "Dev") for last in "VWXYZ"]
HEALTHY = {
    "new reports": (BUILDS, lambda n: f"Chapter {n} is written.", None),
    "one report of new work": (WITH_TOOLS, lambda n: "Done.", lambda n: f"{NAMES[n]} has replied"),
    "polling": (WITH_TOOLS, lambda n: "Not yet.", lambda n: "status: running"),
}


@pytest.mark.parametrize(
    ("build", "case"), [(build, case) for case in HEALTHY for build in HEALTHY[case][0]]
)
def test_a_healthy_team_is_untouched(watched, build, case):
    work = Work(20, *HEALTHY[case][1:])
    guarded(build(work), watched.guard).invoke(TASK)
    assert (work.done, reasons(watched)) == (20, [])
    assert handoffs(watched).count(("boss", "worker")) == 20
    assert len(watched.of("agent_start")) == len(watched.of("agent_end")) <= 4


@pytest.mark.parametrize("build", WITH_TOOLS)
def test_a_worker_whose_results_only_count_up_is_left_to_the_rules_of_calls(watched, build):
    work = Work(12, lambda n: "Done.", lambda n: f"Order {n} has shipped")
    guarded(build(work), watched.guard).invoke(TASK)
    assert {(v.rule, v.action) for v in watched.verdicts} <= {("no_progress", "warn")}
    assert work.done == 12


def test_spend_goes_to_the_node_and_stays_in_the_graphs_budget(watched):
    guarded(by_edges(Work(1, str), name="desk"), watched.guard).invoke(TASK)
    spenders = [(call.agent, call.agent_type, call.parent) for call in watched.of("llm_call")]
    assert spenders == [(name, "desk", "desk") for name in ("boss", "worker", "boss")]


def test_the_model_reads_the_warning_in_its_transfers_result(watched):
    graph = guarded(
        supervisor(Work(40, lambda n: "No."), checkpointer=InMemorySaver()), watched.guard
    )
    with pytest.raises(Killed):
        graph.invoke(TASK, THREAD)
    messages = graph.get_state(THREAD).values["messages"]
    assert any("going round in circles" in m.text for m in messages if isinstance(m, ToolMessage))


class Grading(TypedDict, total=False):
    index: int
    grades: Annotated[list, operator.add]


def _counts(state):
    return {"index": state.get("index", 0) + 1}


def _counts_in_place(state):
    state["index"] = state.get("index", 0) + 1
    return {"index": state["index"]}


def _asks_of_the_next(state):
    return {"grades": [model_of(lambda _: "yes").invoke(f"Essay {len(state['grades'])}").content]}


@pytest.mark.parametrize("worker", [_counts, _counts_in_place, _asks_of_the_next])
def test_progress_outside_the_messages_counts_and_stays_private(watched, worker):
    turns = iter(["worker"] * 20 + [END])
    router = model_of(lambda _: next(turns))
    builder = StateGraph(Grading).add_node("worker", worker).add_edge("worker", "boss")
    builder.add_node("boss", lambda state: Command(goto=router.invoke("Who is next?").content))
    guarded(builder.add_edge(START, "boss").compile(), watched.guard).invoke({"grades": []})
    assert len(handoffs(watched)) == 40 and reasons(watched) == []
    assert not [e for e in watched.of("handoff") if "index" in e.text or "Essay" in e.text]


def test_plain_nodes_that_poll_are_untouched(watched):
    turns = iter(["wait"] * 20 + [END])
    builder = StateGraph(Grading).add_edge(START, "check")
    builder.add_node("check", lambda state: Command(goto=next(turns), update={"index": 0}))
    builder.add_node("wait", lambda state: Command(goto="check"))
    guarded(builder.compile(), watched.guard).invoke({})
    assert handoffs(watched) == [("check", "wait"), ("wait", "check")] and reasons(watched) == []


@pytest.mark.parametrize(
    ("update", "seconds", "is_killed"),
    [
        ({"next": "pending"}, 0, False),
        ({"messages": [("ai", "status: running")]}, 0, False),
        (None, 5, False),
        ({"next": "nothing found"}, 0, True),
    ],
)
def test_a_model_may_wait_through_a_plain_node(watched, monkeypatch, update, seconds, is_killed):
    monkeypatch.setattr(_graph, "monotonic_ms", lambda: monotonic_ms() + seconds * 1000)
    turns = iter(["check"] * 20 + [END])
    router = model_of(lambda _: next(turns))
    builder = StateGraph(Routed).add_edge(START, "boss")
    builder.add_node("boss", lambda state: Command(goto=router.invoke("What now?").content))
    builder.add_node("check", lambda state: Command(goto="boss", update=update))
    with pytest.raises(Killed) if is_killed else nullcontext():
        guarded(builder.compile(), watched.guard).invoke(TASK)
    assert bool(watched.verdicts) == is_killed


def test_an_agent_with_a_review_before_its_tools_is_one_agent(watched):
    @tool
    def job() -> str:
        """Tells the state of the job."""
        return "status: running"

    model = model_of(lambda seen: calling("job", text="Checking.") if len(seen) < 40 else "Done.")
    builder = StateGraph(MessagesState).add_node("act", ToolNode([job]))
    builder.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("review", lambda state: Command(goto="act"))
    builder.add_conditional_edges("think", tools_condition, {"tools": "review", END: END})
    builder.add_edge(START, "think").add_edge("act", "think")
    guarded(builder.compile(), watched.guard).invoke(TASK)
    assert {event.agent for event in watched.of("tool_call") + watched.of("llm_call")} == {"think"}
    assert handoffs(watched) == reasons(watched) == []


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("is_subgraph", [False, True])
def test_rounds_of_fan_out_are_untouched(watched, is_subgraph, concurrency):
    rounds, yes = iter(range(8)), model_of(lambda _: "yes")

    def fan_out(state):
        batch = next(rounds, None)
        items = [] if batch is None else [f"Essay {batch}.{n}" for n in range(24)]
        return [Send("grade", {"messages": [("user", item)]}) for item in items]

    def grade(state):
        return {"messages": [yes.invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_edge(START, "plan").add_edge("grade", "plan")
    builder.add_node("plan", grade).add_conditional_edges("plan", fan_out)
    builder.add_node("grade", create_agent(yes, []) if is_subgraph else grade)
    guarded(builder.compile(), watched.guard).invoke(TASK, {"max_concurrency": concurrency})
    assert len(watched.of("llm_call")) == 9 + 8 * 24 and reasons(watched) == []


@pytest.mark.parametrize("is_static", [False, True])
def test_a_pause_after_a_handoff_loses_nothing(watched, is_static):
    builder = StateGraph(MessagesState).add_edge(START, "draft")
    builder.add_node("draft", lambda state: Command(goto="review"))
    ask = (lambda question: None) if is_static else interrupt
    builder.add_node("review", lambda state: Command(goto="draft", update=ask("Good?")))
    options = {"interrupt_before": ["review"]} if is_static else {}
    graph = guarded(builder.compile(InMemorySaver(), **options), watched.guard)
    graph.invoke(TASK, THREAD)
    for _ in range(8):
        graph.invoke(None if is_static else Command(resume={"messages": ["Again"]}), THREAD)
    assert [start.run for start in watched.of("run_start")] == ["t"] * 9 and reasons(watched) == []


def lost(watched):
    return [verdict.agents for verdict in watched.verdicts if verdict.rule == "lost_handoff"]


def test_a_jump_to_a_node_that_is_not_there_is_a_lost_handoff(watched):
    builder = StateGraph(MessagesState).add_edge(START, "boss").add_node("worker", lambda _: None)
    builder.add_node("boss", lambda state: Command(goto="wroker"))
    guarded(builder.compile(), watched.guard).invoke(TASK)
    assert lost(watched) == [["boss", "wroker"]]


@pytest.mark.parametrize("targets", [["billing"], ["sales", "support"]])
def test_a_transfer_that_the_swarm_drops_is_a_lost_handoff(watched, targets):
    tools = [create_handoff_tool(agent_name=name) for name in targets]
    desk = create_agent(model_of(lambda _: calling(*(t.name for t in tools))), tools, name="desk")
    others = [create_agent(model_of(lambda _: "Hello"), [], name=n) for n in ("sales", "support")]
    builder = create_swarm([desk, *others], default_active_agent="desk")
    builder.nodes["desk"].ends = ()  # or it refuses to compile with an unknown name
    guarded(builder.compile(), watched.guard).invoke(TASK)
    (dropped,) = set(targets) - {call.agent for call in watched.of("llm_call")}
    assert lost(watched) == [["desk", dropped]]


def test_a_transfer_tool_that_goes_nowhere_is_a_repeated_call(watched):
    @tool
    def transfer_to_sales() -> str:
        """Hands over."""
        return "Error: nobody is there"

    agent = create_agent(model_of(lambda _: calling("transfer_to_sales")), [transfer_to_sales])
    with pytest.raises(Killed):
        guarded(agent, watched.guard).invoke(TASK)
    assert [call.status == "refused" for call in watched.of("tool_call")] == [0, 0, 0, 1, 1]


class Hanging(Hang):
    def in_tool(self):
        @tool
        async def fetch() -> str:
            """Hangs."""
            return await self()

        return create_agent(model_of(lambda _: calling("fetch")), [fetch])

    def in_model(self):
        class Silent(type(model_of(str))):
            _agenerate = lambda *given, **options: self()  # noqa: E731

        return create_agent(Silent(), [])

    def in_node(self):
        async def node(state):
            await self()

        return StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()

    def in_subgraph(self):
        builder = StateGraph(MessagesState).add_node("a", self.in_model())
        builder.add_node("b", self.in_tool()).add_edge(START, "a").add_edge(START, "b")
        return builder.compile()


@pytest.mark.parametrize("way", ["ainvoke", "astream", "astream_events"])
@pytest.mark.parametrize("place", ["in_tool", "in_model", "in_node", "in_subgraph"])
def test_a_kill_cancels_what_is_in_flight(place, way, caplog):
    hang = Hanging()
    graph = guarded(getattr(hang, place)(), hang.watched.guard)
    graph = graph.copy({"checkpointer": InMemorySaver()})
    work = getattr(graph, way)(TASK, THREAD)
    hang.assert_kill_ends(lambda: work if way == "ainvoke" else drain(work))
    assert not getattr(graph.get_state(THREAD).values["messages"][-1], "tool_calls", None)
    assert not [call for call in hang.watched.of("tool_call") if call.error]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_callers_own_cancellation_stays_one():
    hang = Hanging()

    async def main():
        task = asyncio.create_task(guarded(hang.in_tool(), hang.watched.guard).ainvoke(TASK))
        await hang.began.wait()
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_a_killed_deadlock_ends():
    """Its waits are only reported, as from another process, so no block can refuse them."""
    watched = Watched('[mutual_wait]\nkill_after = "0.1s"\n')
    locks, both = {"a": asyncio.Lock(), "b": asyncio.Lock()}, asyncio.Barrier(2)

    def clerk(first, second):
        @tool
        async def move() -> str:
            """Takes two locks."""
            agent = Invocation.current().agent
            async with locks[first], agent.holding(first):
                await both.wait()
                agent.record(Event(kind="wait", resource=second))
                async with locks[second]:
                    return "Moved"

        model = model_of(lambda seen: calling("move") if len(seen) == 1 else "Done")
        return guarded(create_agent(model, [move]), watched.guard).ainvoke(TASK)

    async def main():
        work = asyncio.gather(clerk("a", "b"), clerk("b", "a"), return_exceptions=True)
        return await asyncio.wait_for(work, 30)

    ends = asyncio.run(main())
    assert [end.verdict.rule for end in ends if isinstance(end, Killed)] == ["mutual_wait"]
    assert [end["messages"][-1].text for end in ends if isinstance(end, dict)] == ["Done"]


def test_the_event_loop_runs_while_a_call_waits_for_a_lease_or_an_approval(monkeypatch):
    """The lease is a stand-in, which only the event loop can grant."""
    granted = []

    async def approver(call):
        return asyncio.get_running_loop() is loop

    def is_decided(admission):
        if not hasattr(admission, "asked"):
            admission.asked = loop.call_soon_threadsafe(granted.append, admission)
        return admission in granted

    @tool
    async def pay() -> str:
        """Pays."""
        return "Paid"

    async def node(state):
        await model_of(lambda _: "Hello").ainvoke("Hi")
        return {"messages": [await pay.ainvoke({})]}

    monkeypatch.setattr(AgentScope, "admission", lambda agent, nanos=0: Admission(agent, nanos))
    monkeypatch.setattr(Admission, "_is_decided", is_decided)
    monkeypatch.setattr(Admission, "wait", lambda _: pytest.fail("The event loop is blocked"))
    watched = Watched("[tools.pay]\napproval = true", approver=approver)
    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile()
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        state = runner.run(guarded(graph, watched.guard).ainvoke(TASK))
    assert state["messages"][-1].text == "Paid" and len(granted) == 1
