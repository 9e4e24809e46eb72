import msgspec
import pytest

import looprig_trio as lr
from looprig_trio.errors import ModelError, TurnFailedError, TurnInterruptedError, find
from looprig_trio.messages import Reasoning, ToolCall, Usage
from provider_server import DROP, HANG, KEEP_ALIVES, Says, Status

pytestmark = pytest.mark.filterwarnings("error")

BUDGET = {"type": "enabled", "budget_tokens": 1024}
ADD = ToolCall("add", {"a": 1, "b": 2})


@lr.tool
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def open_runtime(model, store=None, output=None, **limits):
    loop = lr.Loop("helper", model=model, tools=[add], output=output)
    rig = lr.Rig(loop, limits=lr.Limits(**{"max_retry_delay": 0.01, **limits}))
    return lr.open_runtime(rig, store=store or lr.MemoryStore())


async def ask_once(model, store=None, **options):
    async with open_runtime(model, store, **options) as runtime:
        return await (await runtime.session("s")).ask("Go")


async def test_a_turn_with_a_tool_on_one_connection(server, provider):
    server.replies += [Says(ToolCall("add", {"a": 1, "b": 2}, id="theirs")), Says("It is 3.")]
    reply = await ask_once(server.model(provider))
    written = 2 if provider == "anthropic" else 0
    assert (reply.text, reply.usage) == ("It is 3.", Usage(20, 10, cached_tokens=8, cache_write_tokens=written))
    assert "theirs" in str(server.requests[1].body["messages"][-1])
    assert server.connections == 1
    await server.wait_until(lambda: not server.open_connections)


async def test_retry_after_is_honoured(server, provider):
    server.replies.append(Status(429, headers={"retry-after": "0.6"}))
    assert (await ask_once(server.model(provider), max_retry_delay=5)).text == "Hello."
    refused, served = server.requests
    assert served.time - refused.time >= 0.6


@pytest.mark.parametrize(
    "cut", [{"finish": False}, {"then": DROP}, {"error": {"type": "overloaded_error", "message": "Busy"}}]
)
async def test_subscribers_are_told_to_drop_a_failed_attempt(server, provider, cut):
    server.replies.append(Says("Half", **cut))
    seen = []
    async with open_runtime(server.model(provider)) as runtime:
        session = await runtime.session()
        async with session.subscribe() as events:
            await session.submit("Go")
            async for event in events:
                if isinstance(event, lr.event.TokenDelta):
                    seen.append(event.text)
                elif isinstance(event, lr.event.ModelRetrying):
                    seen.append("|")
                elif isinstance(event, lr.event.TurnDone):
                    break
        assert "".join(seen) == "Half|Hello."
        assert [message.text for message in await session.history()] == ["Go", "Hello."]


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (500, 3)])
async def test_retries_are_bounded(server, provider, status, attempts):
    server.default = Status(status)
    with pytest.raises(TurnFailedError, match=f"HTTP {status}") as caught:
        await ask_once(server.model(provider))
    assert find(caught.value, ModelError).status == status
    assert len(server.requests) == attempts


@pytest.mark.parametrize("then", [HANG, KEEP_ALIVES])
async def test_silence_fails_the_turn(server, provider, then):
    server.default = Says("Half", then=then)
    with pytest.raises(TurnFailedError, match=r"silent for 0\.1 s"):
        await ask_once(server.model(provider), first_event_timeout=60, silence_timeout=0.1, model_retries=1)
    assert len(server.requests) == 2
    await server.wait_until(lambda: not server.open_connections)


async def test_after_an_interrupt_text_is_kept_and_the_rest_is_not(server, provider):
    server.replies.append(Says(Reasoning("unsigned"), "Half", ToolCall("add", '{"a": 777'), then=HANG))
    async with open_runtime(server.model(provider)) as runtime:
        session = await runtime.session()
        async with session.subscribe() as events:
            ticket = await session.submit("Go")
            async for event in events:
                if isinstance(event, lr.event.TokenDelta):
                    break
        assert await session.interrupt()
        with pytest.raises(TurnInterruptedError):
            await ticket.reply()
        await server.wait_until(lambda: not server.open_connections)
        assert (await session.ask("Again")).text == "Hello."
    sent = str(server.requests[1].body["messages"])
    assert [word in sent for word in ("Half", "unsigned", "777")] == [True, False, False]


async def test_signed_thinking_is_the_same_after_a_restore(server, tmp_path):
    thoughts = [Reasoning(" one\n", data="sig1"), Reasoning(data="hidden"), Reasoning("two é", data="sig2")]
    server.replies += [Says(*thoughts[:2], ADD, thoughts[2]), Says(then=HANG)]
    model, store = server.model("anthropic", thinking=BUDGET), tmp_path / "sessions.db"
    async with open_runtime(model, store) as runtime:
        await (await runtime.session("s")).submit("Go")
        await server.wait_until(lambda: len(server.requests) == 2)
    async with open_runtime(model, store) as runtime:
        await (await runtime.session("s")).wait_idle()
    _, before, after = (request.body for request in server.requests)
    assert after == before
    assert after["messages"][1]["content"] == [
        {"type": "thinking", "thinking": " one\n", "signature": "sig1"},
        {"type": "redacted_thinking", "data": "hidden"},
        {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1, "b": 2}},
        {"type": "thinking", "thinking": "two é", "signature": "sig2"},
    ]


async def test_thinking_bound_to_a_changed_conversation_is_given_up(server):
    said = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
    server.replies.append(Status(400, {"error": {"type": "invalid_request_error", "message": said}}))
    assert (await ask_once(server.model("anthropic"))).text == "Hello."
    refused, served = server.requests
    assert "thinking" not in refused.body
    assert served.body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    assert served.headers["anthropic-beta"].startswith("thinking-binding-controls")


async def test_a_session_moves_between_providers(server, tmp_path):
    odd_calls = [
        ToolCall("add", ADD.arguments, id="functions.add:0"),
        ToolCall("no such tool!", "[", id="1" * 60),
    ]
    for provider in ("openai", "anthropic", "openai", "anthropic"):
        server.replies += [Says(Reasoning(f"{provider} thinks", data="sig"), *odd_calls), Says("Done.")]
        assert (await ask_once(server.model(provider), tmp_path / "sessions.db")).text == "Done."
    assert "anthropic thinks" not in str(server.requests[5].body)
    assert "openai thinks" in str(server.requests[5].body)
    assert "anthropic thinks" in str(server.requests[6].body)
    assert "openai thinks" not in str(server.requests[6].body)


async def test_a_typed_answer_after_a_tool(server, provider):
    class Sum(msgspec.Struct):
        total: int

    answer = '[{"total": 3}]'
    server.replies += [Says(ADD), Says(answer if provider == "openai" else f'{{"value": {answer}}}')]
    assert (await ask_once(server.model(provider), output=list[Sum])).output == [Sum(3)]


async def test_a_model_outlives_one_of_the_runtimes_that_share_it(server, provider):
    model = server.model(provider)
    async with open_runtime(model) as runtime:
        await ask_once(model)
        assert (await (await runtime.session()).ask("Go")).text == "Hello."
    assert server.connections == 1


@pytest.mark.parametrize("returns", ["the first", "the last", "its own", "the sum"])
@pytest.mark.parametrize("passes_emit", [False, True])
async def test_no_token_is_lost_when_a_wrapper_asks_in_private(server, passes_emit, returns):
    async def quiet(delta):
        pass

    class Judged:
        async def respond(self, request, emit):
            first = await model.respond(request, emit if passes_emit else quiet)
            last = await model.respond(request, quiet)
            spent.append(both := first.usage + last.usage)
            own = lr.protocols.ModelResponse(last.message, usage=both if returns == "the sum" else Usage())
            return {"the first": first, "the last": last}.get(returns, own)

    server.default, spent = Says("Hi."), []
    async with server.model("openai") as model:
        assert [(await ask_once(Judged())).usage] == spent != [Usage()]
