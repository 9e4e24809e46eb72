"""Adapters that are made for each call, or wrapped: their keys, connections, quirks and holds."""

import asyncio
import gc
import ssl

import httpx2
import openai
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.models import Fallback, Limited, _clients
from looprig_trio.models.openai import OpenAIModel
from model_doubles import Wrapper, as_it_is, ask_all, runtime_of
from provider_server import HANG, Says, Status, Stream, chunk, provider_server

pytestmark = pytest.mark.filterwarnings("error")

HELD_FOR_LONG = Status(429, headers={"retry-after": "3000"})


def key_of(request):
    return (request.headers.get("x-api-key") or request.headers["authorization"]).removeprefix("Bearer ")


async def on(host, main):
    await (main() if host is lr else trio.to_thread.run_sync(lambda: asyncio.run(main())))


async def outcome(runtime, id):
    try:
        return (await runtime.ref(id).ask("go")).text
    except errors.TurnFailedError as error:
        return "held" if "held back" in str(error) else "refused"


@pytest.mark.parametrize("host", [lr, lr.aio], ids=["trio", "asyncio"])
@pytest.mark.parametrize("around", [as_it_is, Wrapper])
async def test_tenants_share_a_connection_and_no_key(server, provider, host, around, monkeypatch):
    monkeypatch.setattr(_clients, "MAX_REMEMBERED", 4)
    tenants = [f"key-{number % 10}" for number in range(20)]

    def count(kind):
        gc.collect()
        return sum(type(each) is kind for each in gc.get_objects())

    async def main():
        async with runtime_of(lambda key: around(server.model(provider, api_key=key)), host=host, deps=str) as runtime:
            await ask_all(runtime, tenants[:1])
            contexts, clients = count(ssl.SSLContext), count(openai.AsyncOpenAI)
            for tenant in tenants[1:]:
                await ask_all(runtime, [tenant])
            assert count(ssl.SSLContext) == contexts
            assert count(openai.AsyncOpenAI) <= clients + 3

    await on(host, main)
    assert ([key_of(request) for request in server.requests], server.connections) == (tenants, 1)
    await server.wait_until(lambda: not server.open_connections)


async def test_at_once_each_request_has_its_own_key_and_no_cookie(server, provider):
    server.replies.append(Status(500, headers={"set-cookie": "who=first", "retry-after": "0"}))
    async with runtime_of(lambda key: server.model(provider, api_key=key), deps=str) as runtime:
        await ask_all(runtime, ["first"])
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(runtime.ref(f"key-{number}").ask, f"<key-{number}>")
    assert all(f"<{key_of(request)}>" in str(request.body) for request in server.requests[2:])
    assert not any("cookie" in request.headers for request in server.requests)


async def test_a_runtime_that_closes_cuts_only_its_own_calls(server, provider):
    def model(_):
        return server.model(provider)

    async with runtime_of(model) as staying:
        server.replies += [Says("Half", then=HANG)] * 2
        await staying.ref("hangs").submit("go")
        async with runtime_of(model) as leaving:
            await leaving.ref("hangs").submit("go")
            await server.wait_until(lambda: len(server.requests) == 2)
            await ask_all(leaving, "a")
        await server.wait_until(lambda: server.open_connections == 2)
        await ask_all(staying, "a")
        assert server.connections == 3
    await server.wait_until(lambda: not server.open_connections)


async def test_closing_them_keeps_the_bound(server, monkeypatch):
    allowed = []

    async def hang(pool):
        allowed.append(trio.current_effective_deadline() - trio.current_time())  # which a slow machine only shortens
        await close(pool)
        await trio.sleep_forever()

    close = httpx2.AsyncClient.aclose
    monkeypatch.setattr(httpx2.AsyncClient, "aclose", hang)
    shutdown = lr.ShutdownTimeouts(session_resources=0.1)
    async with runtime_of(lambda _: server.model("openai"), shutdown=shutdown) as runtime:
        await ask_all(runtime, "a")
    assert allowed
    assert max(allowed) <= 0.1


async def test_a_new_adapter_knows_the_quirks_that_an_earlier_one_met(server):
    said = "Encrypted content is not supported with this model."
    server.replies.append(Status(400, {"error": {"message": said}}))
    async with runtime_of(lambda _: server.model("responses")) as runtime:
        for id in "ab":
            await ask_all(runtime, id)
    assert ["include" in request.body for request in server.requests] == [True, False, False]


@pytest.mark.parametrize("host", [lr, lr.aio], ids=["trio", "asyncio"])
async def test_a_429_holds_one_endpoint_key_and_name(server, host):
    server.replies.append(HELD_FOR_LONG)
    url = f"{server.url}/v1"

    class Routing:
        async def respond(self, request, emit):
            return await models[request.session_id]().respond(request, emit)

    async def main():
        async with runtime_of(Routing(), host=host) as runtime:
            assert [await outcome(runtime, id) for id in models] == ["refused"] + ["held"] * 3 + ["Hello."] * 3

    async with provider_server() as other, openai.AsyncOpenAI(base_url=url, api_key="one") as client:
        models = {
            "first": lambda: server.model("openai", api_key="one"),
            "again": lambda: server.model("openai", api_key="one", temperature=1),
            "api": lambda: server.model("responses", api_key="one"),
            "client": lambda: OpenAIModel("mock-model", client=client),
            "key": lambda: server.model("openai", api_key="two"),
            "name": lambda: OpenAIModel("another", base_url=url, api_key="one"),
            "endpoint": lambda: other.model("openai", api_key="one"),
        }
        await on(host, main)


@pytest.mark.parametrize("around", [as_it_is, Wrapper])
async def test_a_new_adapter_waits_out_the_hold(server, provider, around):
    server.replies.append(Status(429, headers={"retry-after": "0.6"}))
    async with runtime_of(lambda _: around(server.model(provider)), model_retries=0) as runtime:
        assert [await outcome(runtime, id) for id in "ab"] == ["refused", "Hello."]
    assert server.requests[1].time - server.requests[0].time >= 0.6


async def test_a_fallback_made_for_each_call_passes_over_a_held_adapter(server):
    server.replies.append(HELD_FOR_LONG)

    def model(_):
        return Fallback(Limited(server.model("openai"), at_once=1), server.model("anthropic"))

    async with runtime_of(model) as runtime:
        assert [await outcome(runtime, id) for id in "ab"] == ["Hello."] * 2
    assert [request.provider for request in server.requests] == ["openai", "anthropic", "anthropic"]


async def test_a_wrapped_adapters_failed_attempt_has_its_name(server):
    server.default = Says("Half", finish=False)
    async with runtime_of(Wrapper(server.model("anthropic")), model_retries=0) as runtime:
        await outcome(runtime, "s")
        assert list((await runtime.status("s")).usage_by_model) == ["mock-model"]


async def test_cache_writes_and_reasoning_are_counted(server, protocol, call):
    read, thought = {"cached_tokens": 4, "cache_write_tokens": 1}, {"reasoning_tokens": 2}
    events = Says("Hi").stream(protocol, iter([])).events
    if protocol == "openai":
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        usage |= {"prompt_tokens_details": read, "completion_tokens_details": thought}
        events = [chunk("stop", content="Hi"), {"choices": [], "usage": usage}]
    elif protocol == "responses":
        events[-1]["response"]["usage"] |= {"input_tokens_details": read, "output_tokens_details": thought}
    else:
        events[-2]["usage"]["output_tokens_details"] = {"thinking_tokens": 2}
    server.default = Stream(events)
    counts = lr.Usage(10, 5, cached_tokens=4, cache_write_tokens=1, reasoning_tokens=2)
    assert (await call(server.model(protocol))).usage == counts
