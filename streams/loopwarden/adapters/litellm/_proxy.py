"""The hook of LiteLLM's proxy."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from litellm.integrations.custom_logger import CustomLogger
from litellm.types.utils import Delta, ModelResponseStream, StreamingChoices

from loopwarden import Blocked, Guard, Killed
from loopwarden.adapters.litellm._request import Request, cost_in, naming_of
from loopwarden.model.errors import LoopwardenError
from loopwarden.model.event import MAIN_AGENT
from loopwarden.model.parse import MAX_NAME_LENGTH
from loopwarden.model.providers import provider_id
from loopwarden.model.usage import member
from loopwarden.wire.api import EditableApi
from loopwarden.wire.chat import CHAT
from loopwarden.wire.gemini import GEMINI
from loopwarden.wire.loose import Fields, mapping, word
from loopwarden.wire.messages import MESSAGES
from loopwarden.wire.responses import RESPONSES
from loopwarden.wire.senders import ADVICE_MARK

MAX_IN_FLIGHT = 10_000
_FORBIDDEN = 403  # clients retry 408, 409, 429 and 5xx
_APIS: dict[str, EditableApi] = {
    f"{prefix}{name}": api
    for name, api in {
        "completion": CHAT,
        "responses": RESPONSES,
        "anthropic_messages": MESSAGES,
        "generate_content": GEMINI,
        "generate_content_stream": GEMINI,
    }.items()
    for prefix in ("", "a")
}
_FREE = re.compile(r"get_|list|retrieve|delete|cancel|update|status|file|video_content")
"""In the names of the calls that spend nothing. A call that isn't known is taken to spend."""
_JUDGED = "loopwarden_judged"
"""In LiteLLM's record of a call, so that it isn't charged again when it is logged."""
_RECORDS = ("standard_logging_object", "litellm_params")


class ProxyHook(CustomLogger):
    """Guards every call that spends money through a LiteLLM proxy.

    Chat Completions, Responses, Messages and generateContent are judged. The rest is charged. A
    request of a killed run, or under a spent budget, gets status 403.
    """

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._in_flight: dict[int, Request] = {}
        """By LiteLLM's logging object: a call's id is the client's to choose."""

    def _take(self, data: Fields) -> Request | None:
        return self._in_flight.pop(id(data.get("litellm_logging_obj")), None)

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: Fields, call_type: str
    ) -> Fields:
        api, logging = _APIS.get(call_type), data.get("litellm_logging_obj")
        with _forbidding():
            if api and logging:
                await self._admit(Request(self._guard, api, data, user_api_key_dict.api_key), data)
            elif api or not _FREE.search(call_type):
                await self._check(data)
        return data

    async def _admit(self, request: Request, data: Fields) -> None:
        logging = data["litellm_logging_obj"]
        if earlier := self._take(data):  # The proxy has turned to another model.
            earlier.close(LoopwardenError("it was not sent"))
        with request.call.closing_on_error():
            await request.call.aadmit()
        data.update(request.changes)
        self._in_flight[id(logging)] = request
        logging.model_call_details[_JUDGED] = request.call.exchange is not None
        if len(self._in_flight) > MAX_IN_FLIGHT:
            self._in_flight.pop(next(iter(self._in_flight))).close()

    async def _check(self, data: Fields) -> None:
        """A run that is only joined reports nothing."""
        naming = naming_of(self._guard, data)
        run = await self._guard.run(uuid4().hex, labels=naming.labels, join=True).astart()
        await run.agent(naming.agent_type or MAIN_AGENT).acheck_model_call()

    async def async_log_success_event(
        self, kwargs: Fields, response_obj: Any, start_time: Any, end_time: Any
    ) -> None:
        """Charges what no hook is shown the reply of, such as pass-through routes."""
        logged, routed = (mapping(kwargs.get(key)) for key in _RECORDS)
        if kwargs.get(_JUDGED) or _FREE.search(word(kwargs, "call_type")):
            return
        cost = 0.0 if kwargs.get("cache_hit") else cost_in(logged) or cost_in(kwargs)
        usage = member(response_obj, "usage")
        request = mapping(mapping(routed.get("proxy_server_request")).get("body"))
        naming = naming_of(self._guard, request)
        run = await self._guard.run(labels=naming.labels).astart()
        with suppress(Killed, Blocked):  # It is charged all the same.
            run.agent(naming.agent_type or MAIN_AGENT).llm_call(
                word(kwargs, "model")[:MAX_NAME_LENGTH] or None,
                provider=provider_id(kwargs.get("custom_llm_provider"), routed.get("api_base")),
                usage={"usage": usage, "cost": cost},
                cost_usd=0.0 if cost == 0 else None,
            )
        run.end()

    async def async_post_call_success_hook(
        self, data: Fields, user_api_key_dict: Any, response: Any
    ) -> Any:
        if (request := self._take(data)) is None:
            return response
        with _forbidding(), request.closing():
            request.take(response)
            stop = await _judge(request)
            if not stop and (shown := request.settle(response)) is not None:
                return shown
            choice = response.choices[0]
            choice.message.content, choice.message.tool_calls = _last_words(request, stop), None
            choice.finish_reason = "stop"
        return response

    async def async_post_call_failure_hook(
        self,
        request_data: Fields,
        original_exception: Exception,
        user_api_key_dict: Any,
        traceback_str: str | None = None,
    ) -> None:
        if request := self._take(request_data):
            request.close(original_exception)

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: Any, request_data: Fields
    ) -> AsyncGenerator[Any, None]:
        request, chunk = self._take(request_data), None
        if request is None:
            async for chunk in response:
                yield chunk
            return
        with _forbidding(), request.closing():
            request.begin_stream(response)
            async for chunk in response:
                for passed in request.feed(chunk):
                    yield passed
            request.take_stream()
            stop = await _judge(request)
            if stop or (rest := request.settle_stream()) is None:
                delta = Delta(content=_last_words(request, stop))
                choices = [StreamingChoices(delta=delta, finish_reason="stop")]
                head = {name: member(chunk, name) for name in ("id", "model")}
                rest = [ModelResponseStream(**head, choices=choices)]
        for passed in rest:
            yield passed


async def _judge(request: Request) -> Killed | None:
    """In a chat, a kill that refuses the reply's calls becomes its last words."""
    try:
        await request.call.ajudge()
    except Killed as killed:
        if request.call.api is not CHAT:
            raise
        return killed
    return None


def _last_words(request: Request, killed: Killed | None) -> str:
    stop = killed or (request.call.exchange and request.call.exchange.block)
    return f"{ADVICE_MARK} Stopped. {stop.verdict.reason if stop else ''}"


@contextmanager
def _forbidding() -> Iterator[None]:
    from fastapi import HTTPException  # the proxy has it, and the SDK doesn't need it

    try:
        yield
    except (Killed, Blocked) as stop:
        raise HTTPException(_FORBIDDEN, f"loopwarden: {stop.verdict.reason}") from None
