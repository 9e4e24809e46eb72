"""A reply that is whole is accepted however it is dressed, and one that was cut is not."""

import json

import anthropic
import httpx2
import openai
import pytest
import trio

import looprig_trio as lr
from looprig_trio.errors import ModelError, TurnFailedError
from looprig_trio.messages import Reasoning, ToolCall, UserMessage
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel, OpenAIResponsesModel
from provider_server import Says, Status, Stream, chunk

DONE = b"data: [DONE]\n\n"
TOTALS = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}


def calling(arguments):
    return chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "add", "arguments": arguments}}])


async def test_a_reply_with_no_finish_reason(server, call):
    async with server.model("openai") as model:
        for ending in ([DONE], [TOTALS], [TOTALS, DONE]):
            server.default = Stream([chunk(content="Four.") | {"model": "dated"}, calling("{}"), *ending])
            response = await call(model)
            assert (response.message.text, len(response.message.tool_calls), response.model) == ("Four.", 1, "dated")
        for events in ([DONE], [calling('{"a": '), DONE], [chunk(content="Fo"), TOTALS, chunk(content="ur")]):
            server.default = Stream(events)
            with pytest.raises(ModelError, match="ended before") as caught:
                await call(model)
            assert caught.value.retryable


async def test_the_models_name_stands_in_if_the_server_gives_none(server, protocol, call):
    assert (await call(server.model(protocol))).model == "mock-model"


@pytest.mark.parametrize(
    ("content", "thought", "answer"),
    [
        ("\n<think>\n{} hm</think>\n\nIt is </think> 4.", "\n{} hm", "It is </think> 4."),
        ("<think></think>4", "", "4"),
        ("Write <think>a</think> so.", None, None),
        ("  <thinker>", None, None),
        ("<think>never closed", None, None),
        ("<", None, None),
    ],
)
async def test_a_leading_think_block_is_reasoning(server, caller, content, thought, answer):
    async with server.model("openai") as model:
        for size in (1, 5, 100):
            pieces = [chunk(content=content[start : start + size]) for start in range(0, len(content), size)]
            server.replies.append(Stream([*pieces, chunk("stop")]))
            message = (await (call := caller())(model)).message
            assert message.text == call.text == (answer or content)
            thoughts = [part.text for part in message.content if isinstance(part, Reasoning)]
            assert thoughts == ([] if thought is None else [thought])
            await call(model, UserMessage("Go"), message)
            assert server.requests[-1].body["messages"][1]["content"] == content


async def test_a_wrapped_answer_is_found_after_a_lead_in(server, call):
    server.default = Says('<think>{"value": 1}</think>Here it is:\n```json\n{"value": [2]}\n```')
    response = await call(server.model("anthropic"), output_schema={"type": "array", "items": {"type": "integer"}})
    assert response.message.text == call.text == "[2]"


class Slow(httpx2.AsyncByteStream):
    """Events, with a minute of pings wherever one is `None`."""

    def __init__(self, events):
        self._events = iter(events)

    def __aiter__(self):
        return self

    async def __anext__(self):
        event = next(self._events, StopAsyncIteration)
        if event is StopAsyncIteration:
            raise event
        if event is None:
            await trio.sleep(60)
            return b': processing\n\ndata: {"type": "ping"}\n\n'
        return event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()


@pytest.mark.parametrize(("minutes", "answered"), [(10, True), (20, False)])
async def test_pings_count_while_the_model_thinks_but_not_for_ever(protocol, autojump_clock, minutes, answered):
    sdk, adapter, thinks_after = {
        "openai": (openai.AsyncOpenAI, OpenAIModel, 1),
        "responses": (openai.AsyncOpenAI, OpenAIResponsesModel, 2),
        "anthropic": (anthropic.AsyncAnthropic, AnthropicModel, 3),
    }[protocol]
    events = Says(Reasoning("hm", data="sig"), "42").stream(protocol, None).events
    events[thinks_after:thinks_after] = [None] * minutes
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, stream=Slow(events)))
    async with sdk(base_url="http://127.0.0.1", api_key="k", http_client=httpx2.AsyncClient(transport=transport)) as c:
        limits = lr.Limits(silence_timeout=90, model_retries=0)
        rig = lr.Rig(lr.Loop("a", model=adapter("m", client=c)), limits=limits)
        autojump_clock.autojump_threshold = 0.005  # the SDKs look at the platform in a thread
        async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            session = await runtime.session()
            if answered:
                assert (await session.ask("Go")).text == "42"
            else:
                with pytest.raises(TurnFailedError, match="silent"):
                    await session.ask("Go")


GROQ = {"message": "`/a`: expected integer", "code": "tool_use_failed", "failed_generation": '{"name": "add"}'}


@pytest.mark.parametrize(
    ("rejection", "told"),
    [
        (Status(400, {"error": GROQ}), "expected integer"),
        (Says("Let me see.", error=GROQ), "expected integer"),
        (Status(500, {"error": {"message": "error parsing tool call: raw='{]'"}}), "raw='{]'"),
        (Stream([chunk("function_call_filter: MALFORMED_FUNCTION_CALL")]), "MALFORMED"),
    ],
)
async def test_the_model_is_told_of_a_call_that_its_server_rejected(server, rejection, told):
    ran = []

    @lr.tool
    async def add(a: int = 0) -> None:
        """Add."""
        ran.append(a)

    server.replies += [rejection, Says(ToolCall("add", {"a": 1}))]
    rig = lr.Rig(lr.Loop("a", model=server.model("openai"), tools=[add]), limits=lr.Limits(model_retries=0))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        assert (await (await runtime.session()).ask("Go")).text == "Hello."
    assert told in server.requests[1].body["messages"][-1]["content"]
    assert ran == [1]


async def test_a_rejected_call_with_no_tools_on_offer_is_tried_again(server, call):
    server.default = Status(400, {"error": GROQ})
    with pytest.raises(ModelError, match="expected integer") as caught:
        await call(server.model("openai"))
    assert caught.value.retryable


OVERFLOWS = [
    "The input token count (9000) exceeds the maximum number of tokens allowed (8000).",
    "This model's maximum prompt length is 8000 but the request contains 9000 tokens.",
    "Please reduce the length of the messages or completion.",
    "The number of tokens to keep from the initial prompt is greater than the context length",
    "Your input exceeds the context window of this model.",
    "invalid params, context window exceeds limit",
    "Your request exceeded model token limit: 8000",
    "prompt token count of 9000 exceeds the limit of 8000",
    "Prompt contains 9000 tokens, too large for model with 8000 maximum context length",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8000",
    "Range of input length should be [1, 8000]",
    "Input is too long for requested model.",
    "Invalid 'messages[1].content': string too long. Expected a string with maximum length 10485760",
    "too many tokens: total number of tokens in the prompt cannot exceed 8000",
    "context size has been exceeded",
]
OTHER_REFUSALS = [
    "Too many tokens, please wait before trying again.",
    "max_tokens is too large: 9000. This model supports at most 4096 completion tokens",
    "Invalid 'tools': array too long.",
    "context deadline exceeded",
]


async def test_an_overflow_is_known_by_its_wording(server, call):
    async def is_too_long(body):
        server.default = Status(400, body)
        with pytest.raises(ModelError) as caught:
            await call(model)
        return caught.value.too_long

    async with server.model("openai") as model:
        said = OVERFLOWS + OTHER_REFUSALS
        assert [words for words in said if await is_too_long({"error": {"message": words}})] == OVERFLOWS
        assert await is_too_long([{"error": {"message": OVERFLOWS[0]}}])
        assert await is_too_long({"error": {"message": "Provider returned error", "metadata": {"raw": OVERFLOWS[1]}}})
