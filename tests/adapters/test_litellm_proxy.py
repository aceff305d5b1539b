"""The real proxy, served in this process on loopback, with the hook named in its config file."""

import asyncio
import json
import os
import socket
import threading
from types import SimpleNamespace

import anthropic
import httpx
import litellm
import openai
import pytest
import uvicorn

from loopwarden.model.clock import now_ms
from loopwarden.model.verdict import Verdict
from loopwarden.policy.prices import charge
from tests.adapters import loops
from tests.adapters.loops import CLAUDE, GPT, PRICES
from tests.adapters.provider import provider, work
from tests.adapters.script import ADVICE, ANSWER, MODEL, TINY_BUDGET, Watched
from tests.clients.provider import Provider
from tests.support import wait_until

KEY = "sk-only-for-this-test-0123456789"
CONFIG = """
model_list:
  - model_name: clerk
    litellm_params: {{model: openai/{model}, api_base: "{url}", api_key: none}}
  - model_name: gpt
    litellm_params: {{model: openai/gpt-4.1, api_base: "{strict}/v1", api_key: none}}
  - model_name: claude
    litellm_params: {{model: anthropic/claude-sonnet-4-5, api_base: "{strict}", api_key: none}}
  - model_name: gemini
    litellm_params: {{model: gemini/gemini-2.5-pro, api_base: "{strict}/v1beta", api_key: none}}
  - model_name: vectors
    litellm_params:
      {{model: openai/text-embedding-3-small, api_base: "{url}", api_key: none}}
litellm_settings:
  callbacks: guard_hook.hook
general_settings:
  master_key: {key}
"""
HOOK = """
from loopwarden import Guard
from loopwarden.adapters.litellm import ProxyHook

hook = ProxyHook(Guard("proxy"))
"""


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder, read = tmp_path_factory.mktemp("proxy"), []
    with (
        provider(read) as url,
        Provider(loops.model) as strict,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        os.environ.update(ANTHROPIC_API_BASE=strict.url, ANTHROPIC_API_KEY="none")
        (folder / "guard_hook.py").write_text(HOOK)
        (folder / "config.yaml").write_text(
            CONFIG.format(model=MODEL, url=url, strict=strict.url, key=KEY)
        )
        os.environ["CONFIG_FILE_PATH"] = str(folder / "config.yaml")
        server = uvicorn.Server(uvicorn.Config("litellm.proxy.proxy_server:app", log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert wait_until(lambda: server.started or not thread.is_alive(), "the proxy", 180)
        (hook,) = [one for one in litellm.callbacks if type(one).__name__ == "ProxyHook"]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield SimpleNamespace(
            client=openai.OpenAI(base_url=address, api_key=KEY),
            hook=hook,
            read=read,
            strict=strict,
            url=address,
        )
        server.should_exit = True
        thread.join()


def connect(proxy, watched, stream):
    proxy.hook._guard, watched.read = watched.guard, proxy.read
    proxy.read.clear()

    def ask(messages):
        reply = proxy.client.chat.completions.create(
            model="clerk", messages=messages, stream=stream
        )
        if stream:
            reply = litellm.stream_chunk_builder([chunk.model_dump() for chunk in reply])
        return reply.choices[0].message

    return ask


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_is_warned_and_then_ended(proxy, watched, stream):
    last_word = work(watched, connect(proxy, watched, stream), f"loop {stream}")
    assert last_word.startswith("[loopwarden] Stopped.") and "3 times" in last_word
    assert watched.looked_up == ["missing"] * 3
    assert [ADVICE in text for text in watched.read] == [False, False, True, True]


@pytest.mark.parametrize("stream", [False, True])
def test_a_healthy_run_is_untouched(proxy, watched, stream):
    assert work(watched, connect(proxy, watched, stream), f"healthy {stream}") == ANSWER
    watched.assert_untouched()


def test_a_spent_budget_is_a_status_that_clients_do_not_retry(proxy):
    watched = Watched(TINY_BUDGET)
    with pytest.raises(openai.PermissionDeniedError, match="limit_usd"):
        work(watched, connect(proxy, watched, False), "healthy but dear")
    assert len(watched.read) == 2


async def gemini(client, tools, task, stream, name):
    contents = [{"role": "user", "parts": [{"text": task}]}]
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    request = {"contents": contents, "tools": [{"functionDeclarations": [loops.TOOL]}]}
    while True:
        answer = client.post(f"/v1beta/models/{name}:{method}", json=request).raise_for_status()
        lines = [line[5:] for line in answer.text.splitlines() if line.startswith("data:")]
        replies = list(map(json.loads, lines if stream else [answer.text]))
        if "error" in replies[-1]:
            raise httpx.HTTPError(answer.text)
        parts = [p for r in replies for p in r["candidates"][0]["content"].get("parts", ())]
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        if not calls:
            return "".join(part.get("text", "") for part in parts if not part.get("thought"))
        results = [
            {"name": c["name"], "response": {"output": loops.execute(tools, c["name"], c["args"])}}
            for c in calls
        ]
        contents.append({"role": "model", "parts": parts})
        contents.append({"role": "user", "parts": [{"functionResponse": r} for r in results]})


class Tools(dict):
    """Like the coding agents, these clients answer a call of an unknown tool with an error."""

    def __missing__(self, name):
        return lambda: "Error: no such tool"


ROUTES = {
    "responses": (loops.responses, "gpt", PRICES[GPT]),
    "stored responses": (loops.stored_responses, "gpt", PRICES[GPT]),
    "messages": (loops.messages, "claude", PRICES[CLAUDE]),
    "gemini": (gemini, "gemini", 0.0024),  # By the policy, which wins over LiteLLM's price.
}


def clients(proxy, watched):
    proxy.hook._guard = watched.guard
    proxy.strict.requests.clear()
    proxy.read.clear()
    return {
        "gpt": proxy.client,
        "claude": anthropic.Anthropic(base_url=proxy.url, api_key=KEY),
        "gemini": httpx.Client(base_url=proxy.url, headers={"authorization": f"Bearer {KEY}"}),
    }


def spent(watched):
    settings = watched.guard.run().judge.settings
    return sum(charge(call, settings)[0] for call in watched.of("llm_call")) / 1e9


def run(proxy, watched, route, task, stream):
    loop, name, _ = ROUTES[route]
    client, tools = clients(proxy, watched)[name], Tools(look_up=watched.look_up)
    try:
        return asyncio.run(loop(client, tools, task, stream, name))
    finally:
        assert not any(watched.guard._traffic.faults.counts.values())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_each_api_is_untouched_when_healthy_and_paid_for(proxy, route, stream):
    watched = Watched('[prices."gemini-2.5-pro"]\ninput = 2\ncache_read = 1\noutput = 20\n')
    assert run(proxy, watched, route, "healthy", stream) == ANSWER
    assert not watched.verdicts and len(watched.of("tool_call")) == 5
    assert len(watched.of("run_start")) == len(watched.of("run_end")) == 1
    assert spent(watched) == pytest.approx(6 * ROUTES[route][2])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_loop_on_each_api_is_advised_refused_and_killed(proxy, watched, route, stream):
    with pytest.raises((openai.APIError, anthropic.APIError, httpx.HTTPError, RuntimeError)):
        run(proxy, watched, route, "loop", stream)
    assert watched.looked_up == ["missing"] * 3 and watched.verdicts[-1].action == "kill"
    read = [asked.history for asked in proxy.strict.answered]
    assert [ADVICE in str(history.texts) for history in read] == [False, False, True, True, True]
    assert "refused" in read[4].results[-1]


HELLO = [{"role": "user", "content": "healthy"}]
PASSED_THROUGH = {"model": CLAUDE, "max_tokens": 9, "messages": HELLO}
CHARGED = {
    "embeddings": ("/v1/embeddings", {"model": "vectors", "input": "Hi"}, 0.02),
    "pass-through": ("/anthropic/v1/messages", PASSED_THROUGH, PRICES[CLAUDE]),
    "streamed": ("/anthropic/v1/messages", {**PASSED_THROUGH, "stream": True}, PRICES[CLAUDE]),
    "messages to gpt": ("/v1/messages", {**PASSED_THROUGH, "model": "gpt"}, PRICES[GPT]),
    "streamed to gpt": (
        "/v1/messages",
        {**PASSED_THROUGH, "model": "gpt", "stream": True},
        PRICES[GPT],
    ),
    "responses to claude": (
        "/v1/responses",
        {"model": "claude", "input": "healthy", "stream": True},
        PRICES[CLAUDE],
    ),
}
SPENDING = {
    **{path: body for path, body, _ in CHARGED.values()},
    "/v1/chat/completions": {"model": "gpt", "messages": HELLO},
    "/v1beta/models/gemini:generateContent": {"contents": [{"parts": [{"text": "healthy"}]}]},
    "/v1/completions": {"model": "gpt", "prompt": "Hi"},
    "/v1/images/generations": {"model": "gpt", "prompt": "A cat"},
    "/v1/audio/speech": {"model": "gpt", "input": "Hi", "voice": "alloy"},
    "/v1/rerank": {"model": "gpt", "query": "Hi", "documents": ["Hi"]},
    "/v1/responses/compact": {"model": "gpt", "input": "Hi"},
}


@pytest.mark.parametrize("route", CHARGED)
def test_other_routes_are_charged_once_and_then_refused_by_the_budget(proxy, route):
    path, body, price = CHARGED[route]
    watched = Watched("[budgets.global]\nlimit_usd = 0.001\n")
    http = clients(proxy, watched)["gemini"]
    http.post(path, json=body).raise_for_status()
    wait_until(lambda: watched.of("llm_call"), "the charge")
    refused = http.post(path, json=body)
    assert refused.status_code == 403 and "limit_usd" in refused.text
    assert spent(watched) == pytest.approx(price)


@pytest.mark.parametrize("path", SPENDING)
def test_under_a_kill_of_the_fleet_no_route_spends(proxy, watched, path):
    kill = Verdict(
        id="k",
        ts=now_ms(),
        incident="k",
        rule="manual",
        action="kill",
        scope="fleet",
        fleet="default",
        reason="Enough",
    )
    watched.guard._runtime.judge.take_remote(kill)
    http = clients(proxy, watched)["gemini"]
    refused = http.post(path, json=SPENDING[path])
    assert refused.status_code == 403 and "Enough" in refused.text
    assert not (proxy.read or proxy.strict.requests)
    assert http.get("/v1/models").status_code == 200
