"""OpenAI Agents SDK: `install(guard)` guards every `Runner.run`, and so agents used as tools."""

import copy
import inspect
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    Model,
    ModelResponse,
    ModelSettings,
    MultiProvider,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    RunResult,
    RunResultStreaming,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    default_tool_error_function,
)
from agents.mcp import MCPToolCustomDataContext
from agents.models import get_default_model
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.run_config import CallModelData, ModelInputData, ToolErrorFormatterArgs

from loopwarden import Guard, Killed
from loopwarden.adapters._invocation import Invocation, ToolRefused, outcome_of
from loopwarden.guard.calls import ToolCall
from loopwarden.guard.guard import runtime_of
from loopwarden.model.providers import provider_id
from loopwarden.model.usage import member
from loopwarden.wire.turns import text_of

__all__ = ["install"]

_FAILED = default_tool_error_function(RunContextWrapper(None), Exception())
_running: ContextVar["_RunnerHooks | None"] = ContextVar("loopwarden_hooks", default=None)


def install(guard: Guard) -> ExitStack:
    """For the whole process, until the result is closed or its `with` block ends.

    A kill leaves `Runner.run` as `Killed`, and a spent budget as `Blocked`.
    """
    undo, before = ExitStack(), get_default_agent_runner()
    undo.callback(set_default_agent_runner, before)
    inner = before.inner if isinstance(before, _Runner) else before
    set_default_agent_runner(_Runner(guard, inner))
    return undo


class _Runner(AgentRunner):
    def __init__(self, guard: Guard, inner: AgentRunner) -> None:
        self.guard, self.inner = guard, inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        await runtime_of(self.guard).aget_ready()
        hooks = _RunnerHooks(self.guard, starting_agent, input, options)
        with hooks.in_force(), hooks.invocation.cancellable(hooks.is_waiting):
            result = await self.inner.run(starting_agent, input, **options)
        hooks.end()
        return result

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        hooks = _RunnerHooks(self.guard, starting_agent, input, options)
        with hooks.in_force():
            result = self.inner.run_streamed(starting_agent, input, **options)
        if task := result.run_loop_task:
            task.add_done_callback(
                lambda _: hooks.end(None if task.cancelled() else task.exception())
            )
        return result


class _RunnerHooks(RunHooks[Any]):
    """One run's. It takes the place of the caller's hooks in `options`, and passes all on."""

    def __init__(
        self, guard: Guard, agent: Agent[Any], input: Any, options: dict[str, Any]
    ) -> None:
        self._parent = Invocation.current()
        self.invocation = Invocation(guard, agent.name, _task(input))
        self.calls: dict[str, ToolCall] = {}
        self._theirs: RunHooks[Any] = options.get("hooks") or RunHooks()
        self._config = _with_our_callbacks(options.get("run_config"))
        self._their_settings = self._config.model_settings
        self._request: object = None
        options.update(hooks=self, run_config=self._config)
        self._prepare(agent)

    def _prepare(self, agent: Agent[Any]) -> None:
        _add_guardrail(agent)
        for server in agent.mcp_servers:
            _McpFailures.watch(server)
        # Behind a custom base URL the SDK's streams ask for no usage. A choice that was made holds.
        chosen = agent.model_settings.resolve(self._their_settings)
        ours = ModelSettings(
            include_usage=chosen.include_usage is not False,
            preserve_raw_usage=chosen.preserve_raw_usage is not False,
        )
        self._config.model_settings = ours.resolve(self._their_settings)

    def in_force(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(self.invocation.acting())
        stack.callback(_running.reset, _running.set(self))
        stack.push(lambda kind, error, trace: self.end(error) if error else None)
        return stack

    def is_waiting(self) -> bool:
        """Between calls a kill can wait for the next model call, so that results are saved."""
        return bool(self.calls) or self.invocation.awaits_model

    def end(self, error: BaseException | None = None) -> None:
        while self.calls:
            self.calls.popitem()[1].abandon()
        self.invocation.end(error)
        if self._parent and isinstance(error, Killed):  # the SDK says only "An error occurred"
            self._parent.note(f"A sub-agent was stopped. {error.verdict.reason}")

    def _model(self, agent: Agent[Any]) -> str:
        model = self._config.model or agent.model or get_default_model()
        return model if isinstance(model, str) else getattr(model, "model", type(model).__name__)

    def _provider(self, agent: Agent[Any]) -> str | None:
        model, source = self._config.model or agent.model, self._config.model_provider
        # The SDK's own providers only make a model; somebody else's may do more.
        if not isinstance(model, Model) and type(source) in (MultiProvider, OpenAIProvider):
            model = source.get_model(model)
        return provider_id(url=getattr(getattr(model, "_client", model), "base_url", None))

    def _usage(self, agent: Agent[Any], response: ModelResponse) -> dict[str, Any]:
        # The SDK drops the tier that served the call, so this is the one that was asked for.
        settings = agent.model_settings.resolve(self._config.model_settings)
        tiers = (
            member(extra, "service_tier") for extra in (settings.extra_args, settings.extra_body)
        )
        return {
            "usage": response.raw_usage or response.usage,
            "output": response.output,
            "service_tier": next(filter(None, tiers), None),
        }

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        self._prepare(agent)
        await self._theirs.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._theirs.on_agent_end(context, agent, output)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        self.invocation.hand_off(to_agent.name, self.invocation.last_reply or None)
        await self._theirs.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(
        self, context: Any, agent: Agent[Any], system_prompt: str | None, input_items: Any
    ) -> None:
        await self.invocation.abefore_model()
        tools = [tool for tool in agent.tools if isinstance(tool, FunctionTool)]
        schemas = [(tool.name, tool.description, tool.params_json_schema) for tool in tools]
        self._request = [system_prompt, list(input_items), schemas]
        await self._theirs.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: ModelResponse) -> None:
        self.invocation.after_model(
            "\n".join(filter(None, map(ItemHelpers.extract_last_text, response.output))),
            any(item.type == "function_call" for item in response.output),
            all(item.type in ("message", "reasoning") for item in response.output),
            finish_reason=next(
                (getattr(item, "status", None) for item in response.output[-1:]), None
            ),
            model=self._model(agent),
            provider=self._provider(agent),
            usage=self._usage(agent, response),
            request=self._request,
        )
        await self._theirs.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Any) -> None:
        await self._theirs.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Any, result: object) -> None:
        if call := self.calls.pop(getattr(context, "tool_call_id", ""), None):
            if isinstance(result, str) and result == _FAILED:
                call.end(error=result)
            else:
                call.end(**outcome_of(result))
        elif not isinstance(tool, FunctionTool):  # a shell, a patch, a computer
            self.invocation.record_tool(tool.name, None, result=result)
        await self._theirs.on_tool_end(context, agent, tool, result)


async def _judge_call(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
    if hooks := _running.get():
        call = data.context
        try:
            begun = await hooks.invocation.abegin_tool(call.tool_name, call.tool_arguments or {})
        except ToolRefused as refusal:
            return ToolGuardrailFunctionOutput.reject_content(str(refusal))
        hooks.calls[call.tool_call_id] = begun
    return ToolGuardrailFunctionOutput.allow()


_GUARDRAIL: ToolInputGuardrail[Any] = ToolInputGuardrail(_judge_call, "loopwarden")


def _add_guardrail(agent: Agent[Any]) -> None:
    """Hooks can't refuse a call. The guardrail stays on the tool, idle outside a guarded run."""
    tools: list[Any] = [tool for tool in agent.tools if isinstance(tool, FunctionTool)]
    for holder in [*tools, *agent.mcp_servers]:
        guardrails = getattr(holder, "tool_input_guardrails", None) or []
        if _GUARDRAIL not in guardrails:
            holder.tool_input_guardrails = [*guardrails, _GUARDRAIL]


class _McpFailures:
    """The SDK shows a result's `isError` only to the server's `custom_data_extractor`."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    @classmethod
    def watch(cls, server: Any) -> None:
        theirs = getattr(server, "custom_data_extractor", None)
        if not isinstance(theirs, cls):
            server.custom_data_extractor = cls(theirs)

    async def __call__(self, result: MCPToolCustomDataContext) -> Any:
        hooks, call_id = _running.get(), getattr(result.run_context, "tool_call_id", "")
        if hooks and result.is_error and (call := hooks.calls.pop(call_id, None)):
            output = result.tool_output
            call.end(error=text_of([output] if isinstance(output, dict) else output) or "error")
        return await _call(self._theirs, result)


def _with_our_callbacks(given: RunConfig | dict[str, Any] | None) -> RunConfig:
    config = copy.copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
    their_filter, their_formatter = config.call_model_input_filter, config.tool_error_formatter

    async def add_advice(data: CallModelData[Any]) -> ModelInputData:
        filtered: ModelInputData = await _call(their_filter, data) or data.model_data
        if (hooks := _running.get()) and (advice := hooks.invocation.advice()):
            filtered.input = [*filtered.input, {"role": "user", "content": advice}]
        return filtered

    async def note_error(failure: ToolErrorFormatterArgs[Any]) -> str | None:
        """The only place that sees the exception: `on_tool_end` gets one sentence for all."""
        hooks, error = _running.get(), failure.error
        if hooks and error and (call := hooks.calls.pop(failure.call_id, None)):
            call.end(error=error)
        text: str | None = await _call(their_formatter, failure)
        return text

    config.call_model_input_filter, config.tool_error_formatter = add_advice, note_error
    return config


async def _call(function: Any, argument: object) -> Any:
    result = function and function(argument)
    return await result if inspect.isawaitable(result) else result


def _task(input: object) -> str:
    last = input[-1] if isinstance(input, list) and input else input
    content = last.get("content") if isinstance(last, dict) else last
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
