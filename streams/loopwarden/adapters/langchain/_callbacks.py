"""Reports a graph's steps, its model calls, and the tools that its nodes call themselves."""

import asyncio
import logging
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langgraph.errors import GraphBubbleUp, ParentCommand

from loopwarden import Blocked, Guard, Killed
from loopwarden.adapters._invocation import Invocation, ToolRefused, fail_call, outcome_of
from loopwarden.adapters.langchain._models import ask_for_usage, reply_of, usage_of
from loopwarden.adapters.langchain._tree import RunNode, RunTree
from loopwarden.guard.cancellation import current_task
from loopwarden.guard.guard import runtime_of
from loopwarden.model.bounded import Recent
from loopwarden.model.providers import provider_id

MAX_HEARD = 1024
_UNNAMED = "LangGraph"


def _is_no_verdict(record: logging.LogRecord) -> bool:
    """LangChain logs what a callback raises as that callback's fault."""
    return not isinstance(sys.exception(), Killed | Blocked)


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_no_verdict)
# When a model call is refused, LangChain drops the calls of later handlers that it has prepared.
warnings.filterwarnings("ignore", "coroutine 'ahandle_event' was never awaited", RuntimeWarning)


def outcome_of_output(output: object) -> dict[str, Any]:
    if not isinstance(output, ToolMessage):
        return outcome_of(output)
    if output.status == "error":
        return {"error": output.text or "error"}
    if isinstance(output.content, str):
        return outcome_of(output.content)
    # LangChain gives each block of an MCP result a random id.
    return outcome_of([_without_id(block) for block in output.content])


def _without_id(block: Any) -> Any:
    is_made_up = isinstance(block, dict) and str(block.get("id")).startswith("lc_")
    return {key: value for key, value in block.items() if key != "id"} if is_made_up else block


class Callbacks(BaseCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(self, guard: Guard) -> None:
        self.guard, self.tree, self.awaited = guard, RunTree(guard), _Awaited(self)
        self.judged: set[tuple[Invocation, str | None]] = set()
        """The calls that a ToolNode's wrapper is reporting."""
        self.refusals: dict[UUID, Killed | Blocked] = {}
        """Of model calls, from `_Awaited`, for this handler to raise as the later of the two."""
        self._heard, self._lock = Recent[UUID, None](MAX_HEARD), threading.Lock()

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **run: Any) -> None:
        name = None if run.get("name") == _UNNAMED else run.get("name")
        self.tree.open_chain(run_id, name, inputs, run)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **run: Any) -> None:
        self._end_chain(run_id, outputs, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        self._end_chain(run_id, None, error)

    def _end_chain(self, run_id: UUID, outputs: Any, error: BaseException | None) -> None:
        node = self.tree.close(run_id)
        if node is None:
            return
        if isinstance(error, asyncio.CancelledError):
            self._cancel_calls(node, error)
        jump = error.args[0] if isinstance(error, ParentCommand) else None
        if node.is_step and node.step:
            with suppress(Killed):  # The next step raises it. Here it would cut other handlers off.
                node.step.graph.end(node.step, outputs, jump)
        if node.graph and jump:
            node.graph.leave(jump)
        if node.graph and not node.is_member:
            node.graph.finish(None if isinstance(error, GraphBubbleUp) else error)

    def _cancel_calls(self, node: RunNode, error: BaseException) -> None:
        """LangChain tells of no end for a call that is cancelled."""
        for run_id in list(node.children):
            child = self.tree.get(run_id)
            if child and child.is_model:
                self.on_llm_error(error, run_id=run_id)
            elif child and child.is_tool:
                self.on_tool_error(error, run_id=run_id)

    def _is_first(self, run_id: UUID) -> bool:
        """Both handlers hear of a call. A sync call on an event loop reaches `_Awaited` last."""
        is_first = run_id not in self._heard and self.tree.get(run_id) is None
        with self._lock:
            self._heard[run_id] = None
        return is_first

    def model_node(self, serialized: Any, messages: Any, run: dict[str, Any]) -> RunNode | None:
        """None if it is no guarded call, or has been admitted already."""
        parent = self.tree.get(run.get("parent_run_id"))
        if parent is None or not self._is_first(run["run_id"]):
            return None
        about, options = run.get("metadata") or {}, run.get("invocation_params") or {}
        if openai := sys.modules.get("langchain_openai.chat_models.base"):
            ask_for_usage(openai.BaseChatOpenAI, Callbacks)
        step, invocation = parent.step, parent.invocation
        if step:
            prompt = messages[0] if isinstance(messages[0], list) else [HumanMessage(messages[0])]
            invocation = step.graph.for_model(step, prompt)
        url = ((serialized or {}).get("kwargs") or {}).get("openai_api_base")
        request, model = [messages, options.get("tools")], about.get("ls_model_name")
        provider = provider_id(about.get("ls_provider"), url)
        return RunNode(invocation, parent, step, model, request, is_model=True, provider=provider)

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        if refusal := self.refusals.pop(run["run_id"], None):
            raise refusal
        if node := self.model_node(serialized, messages, run):
            node.invocation.before_model()
            self.tree.open(run["run_id"], node)

    def on_llm_start(self, serialized: Any, prompts: Any, **run: Any) -> None:
        self.on_chat_model_start(serialized, prompts, **run)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **run: Any) -> None:
        if node := self.tree.close(run_id):
            reply = reply_of(response)
            is_chat = any(hasattr(one, "message") for some in response.generations for one in some)
            only_text = is_chat and bool(reply.text or not reply.content)
            usage = usage_of(reply, node.name, node.provider, node.inputs)
            node.invocation.after_model(reply.text, bool(reply.tool_calls), only_text, **usage)
            if node.step and reply.tool_calls:
                node.step.graph.note_calls(node.invocation, reply)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if node := self.tree.close(run_id):
            # A stream that was cut short is charged for what had arrived.
            reply = reply_of(run.get("response") or LLMResult(generations=[]))
            usage = usage_of(reply, node.name, node.provider, node.inputs)
            node.invocation.after_model(**usage, error=error)

    def tool_node(self, input_str: str, run: dict[str, Any]) -> RunNode | None:
        """None unless the call has yet to be admitted."""
        parent = self.tree.get(run.get("parent_run_id"))
        if parent is None or not self._is_first(run["run_id"]):
            return None
        args = input_str if run.get("inputs") is None else run["inputs"]
        node = RunNode(parent.for_tool(), parent, inputs=args, is_tool=True)
        if (node.invocation, run.get("tool_call_id")) not in self.judged:
            return node
        self.tree.open(run["run_id"], node)
        return None

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        """A tool that a node calls itself can only be refused by raising."""
        if node := self.tool_node(input_str, run):
            try:
                node.call = node.invocation.begin_tool(serialized["name"], node.inputs)
            except ToolRefused as refusal:
                raise refusal.__cause__ or refusal from None
            self.tree.open(run["run_id"], node)

    def on_tool_end(self, output: Any, *, run_id: UUID, **run: Any) -> None:
        if (node := self.tree.close(run_id)) and node.call:
            node.call.end(**outcome_of_output(output))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        if (node := self.tree.close(run_id)) and node.call:
            fail_call(node.call, error, isinstance(error, GraphBubbleUp))

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **run: Any) -> None:
        if parent := self.tree.get(run.get("parent_run_id")):
            self.tree.open(run_id, RunNode(parent.invocation, parent, parent.step))

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **run: Any) -> None:
        self.tree.close(run_id)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **run: Any) -> None:
        self.tree.close(run_id)


class _Awaited(BaseCallbackHandler):
    """Goes first in an async run, and awaits what `Callbacks` would block the event loop for: the
    pipeline, a lease, an approval. In a sync run LangChain would swallow its refusals."""

    raise_error = True
    run_inline = True

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks

    @property
    def ignore_llm(self) -> bool:
        return current_task() is None

    ignore_chat_model = ignore_agent = ignore_llm

    @property
    def ignore_chain(self) -> bool:
        return runtime_of(self._callbacks.guard).ready or current_task() is None

    async def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        await runtime_of(self._callbacks.guard).aget_ready()

    async def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        try:
            if node := self._callbacks.model_node(serialized, messages, run):
                await node.invocation.abefore_model()
                self._callbacks.tree.open(run["run_id"], node)
        except (Killed, Blocked) as refusal:
            self._callbacks.refusals[run["run_id"]] = refusal

    async def on_llm_start(self, serialized: Any, prompts: Any, **run: Any) -> None:
        await self.on_chat_model_start(serialized, prompts, **run)

    async def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        if node := self._callbacks.tool_node(input_str, run):
            try:
                node.call = await node.invocation.abegin_tool(serialized["name"], node.inputs)
            except ToolRefused as refusal:
                raise refusal.__cause__ or refusal from None
            self._callbacks.tree.open(run["run_id"], node)
