"""Pydantic AI: `Agent(..., capabilities=[Guarded(guard)])`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import (
    AbstractCapability,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, SkipToolExecution, ToolFailed
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, UserPromptPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from loopwarden import Blocked, Guard, Killed
from loopwarden.adapters._invocation import Invocation, ToolRefused, fail_call, outcome_of
from loopwarden.guard.guard import runtime_of
from loopwarden.model.providers import provider_id

__all__ = ["Guarded"]


class Guarded(AbstractCapability[Any]):
    """A kill leaves `agent.run` as `Killed`, and a spent budget as `Blocked`."""

    _invocation: Invocation

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> "Guarded":
        return Guarded(self._guard)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        await runtime_of(self._guard).aget_ready()
        name = ctx.agent.name if ctx.agent else None
        self._invocation = Invocation(self._guard, name, _text(ctx.prompt))
        try:
            result = await handler()
        except BaseException as error:
            self._invocation.end(error)
            raise
        self._invocation.end()
        return result

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await self._invocation.abefore_model()
        *earlier, last = request_context.messages
        if isinstance(last, ModelRequest) and (advice := self._invocation.advice()):
            advised = replace(last, parts=[*last.parts, UserPromptPart(advice)])
            request_context.messages = [*earlier, advised]
        return request_context

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        model = request_context.model.model_name
        try:
            with self._invocation.cancellable():
                response = await handler(request_context)
        except (Killed, Blocked):
            raise
        except Exception as error:
            self._invocation.after_model(model=model, error=error)
            raise
        self._invocation.after_model(
            response.text or "",
            bool(response.tool_calls),
            all(part.part_kind in ("text", "thinking") for part in response.parts),
            finish_reason=response.finish_reason,
            model=response.model_name or model,
            provider=provider_id(response.provider_name, response.provider_url),
            usage={**(response.provider_details or {}), "usage": response.usage},
            request=_request(request_context),
            reply=response.parts,
        )
        return response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        try:
            running = await self._invocation.abegin_tool(call.tool_name, call.args or {})
        except ToolRefused as refusal:
            # ModelRetry would use up the tool's retries and end the run.
            raise ToolFailed(str(refusal)) from None
        try:
            with self._invocation.acting(), self._invocation.cancellable():
                result = await handler(args)
        except (Killed, Blocked) as stop:  # a delegate's; ours comes at the next model call
            running.end(error=stop.verdict.reason)
            raise ToolFailed(str(stop)) from None
        except BaseException as error:
            paused = isinstance(error, ApprovalRequired | CallDeferred | SkipToolExecution)
            fail_call(running, error, paused)
            raise
        running.end(**outcome_of(result))
        return result


def _request(context: ModelRequestContext) -> object:
    instructions = getattr(context.messages[-1], "instructions", None)
    tools = context.model_request_parameters.function_tools
    schemas = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
    return [instructions, [message.parts for message in context.messages], schemas]


def _text(prompt: str | Sequence[object] | None) -> str:
    parts = [prompt] if isinstance(prompt, str) else prompt or []
    return "\n".join(part for part in parts if isinstance(part, str))
