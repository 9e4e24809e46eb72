import gc

import anthropic
import openai
import pytest
import trio

from looprig_trio.errors import ModelError
from looprig_trio.messages import UserMessage
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel
from looprig_trio.protocols import ModelRequest
from provider_server import HANG, Says, Status

# Stricter than the suite: here not even the SDKs' generators may be left unfinished.
pytestmark = pytest.mark.filterwarnings("error")


async def test_one_connection_serves_until_the_last_entry_is_left(server, provider, call):
    model = server.model(provider)
    async with model:
        async with model:
            await call(model)
        await call(model)
        assert (server.connections, server.open_connections) == (1, 1)
    await server.wait_until(lambda: not server.open_connections)


async def test_one_model_serves_many_runs_in_turn_and_at_once(server, provider, call):
    model = server.model(provider)

    async def another_run():
        async with model:
            return (await call(model)).message.text

    async with model:
        await call(model)
        assert [await trio.to_thread.run_sync(trio.run, another_run) for _ in range(2)] == ["Hello."] * 2
        await call(model)
    assert server.connections == 3
    await server.wait_until(lambda: not server.open_connections)


@pytest.mark.parametrize("cut", ["cancelled in emit", "cancelled while reading", "emit raises"])
async def test_a_call_that_is_cut_leaves_nothing_open(server, provider, cut):
    server.default = Says("A reply that goes on", then=HANG)
    ended_by = None

    async def emit(delta):
        if cut == "emit raises":
            raise ZeroDivisionError
        scope.cancel()
        if cut == "cancelled in emit":
            await trio.lowlevel.checkpoint()

    with trio.CancelScope() as scope:
        try:
            await server.model(provider).respond(ModelRequest(messages=[UserMessage("Hi")]), emit)
        except ZeroDivisionError as error:
            ended_by = type(error)
    assert ended_by is ZeroDivisionError if cut == "emit raises" else scope.cancelled_caught
    gc.collect()
    await server.wait_until(lambda: not server.open_connections)


async def test_a_given_client_is_neither_retried_nor_closed(server, provider, call):
    sdk, adapter = (
        (openai.AsyncOpenAI, OpenAIModel) if provider == "openai" else (anthropic.AsyncAnthropic, AnthropicModel)
    )
    server.replies.append(Status(500))
    async with sdk(base_url=server.url, api_key="theirs", default_headers={"x-team": "blue"}) as client:
        async with adapter("mock-model", client=client) as model:
            with pytest.raises(ModelError, match="HTTP 500"):
                await call(model)
            await call(model, UserMessage("\ud83d"))
        assert not client.is_closed()
    assert [request.headers["x-team"] for request in server.requests] == ["blue", "blue"]


async def test_an_azure_client_finds_its_deployment(server, call):
    async with openai.AsyncAzureOpenAI(azure_endpoint=server.url, api_key="theirs", api_version="1") as client:
        await call(OpenAIModel("mine", client=client))
    assert server.requests[0].target == "/openai/deployments/mine/chat/completions?api-version=1"


async def test_the_key_comes_from_the_environment_unless_given(server, provider, call, monkeypatch):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", "from-environment")
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", server.url)
    await call(server.model(provider))
    await call(server.model(provider, api_key="from-argument"))
    assert "from-environment" in str(server.requests[0].headers)
    assert "from-argument" in str(server.requests[1].headers)
