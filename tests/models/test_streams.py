import json
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from looprig_trio.errors import ModelError
from looprig_trio.messages import Reasoning, Text, ToolCall, Usage
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel
from looprig_trio.protocols import ModelResponse
from provider_server import DROP, HANG, PROVIDERS, Says, Stream, chunk

CAPTURES = Path(__file__).parent / "captures"
PARIS = '{"city": "Paris"}'


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "arguments", "usage"),
    [
        ("openai_text", "The capital of France is Paris.", [], Usage(27, 8, cached_tokens=17)),
        ("anthropic_text", "The capital of France is Paris.", [], Usage(27, 8, cached_tokens=26)),
        ("openai_tool_call", "", [PARIS], Usage(215, 31, cached_tokens=214)),
        ("anthropic_tool_call", "", [PARIS], Usage(215, 31, cached_tokens=214)),
    ],
)
async def test_captures_of_a_real_server_in_small_pieces(server, call, name, text, arguments, usage, line_end):
    raw = (CAPTURES / f"{name}.sse").read_bytes().replace(b"\n", line_end).rstrip()
    server.default = Stream([raw[start : start + 7] for start in range(0, len(raw), 7)])
    response = await call(server.model(name.split("_")[0]))
    assert response.message.text == call.text == text
    assert [made.arguments_json for made in response.message.tool_calls] == arguments
    assert response.usage == usage == call.emitted[-1]


async def test_text_calls_and_usage(server, provider, call):
    calls = (ToolCall("add", {"a": 1}, id="one"), ToolCall("add", '{"a": ', id="two"))
    server.default = Says("Café 🙂", *calls)
    response = await call(server.model(provider))
    assert response.message.content == (Text("Café 🙂"), *calls)
    assert response.usage == Usage(10, 5, cached_tokens=4, cache_write_tokens=int(provider == "anthropic"))
    assert call.text == "Café 🙂"


@pytest.mark.parametrize("part", [Reasoning("let me think"), ToolCall("add", {"a": 123456})])
async def test_progress_that_is_not_text_is_emitted_empty(server, provider, call, part):
    server.default = Says(part)
    await call(server.model(provider))
    assert call.text == ""
    assert call.emitted.count("") >= 3


async def test_keep_alives_are_not_progress(server, provider, call):
    server.default = Stream([b": hello\n\n", {"type": "ping"}, chunk(role="assistant", content=""), b"data:\n\n"])
    with pytest.raises(ModelError, match="ended before"):
        await call(server.model(provider))
    assert call.emitted == []


async def test_input_tokens_are_emitted_before_the_text(server, call):
    await call(server.model("anthropic"))
    assert call.emitted[0] == Usage(10, cached_tokens=4, cache_write_tokens=1)


async def test_a_length_stop_is_truncated_and_invents_no_arguments(server, provider, call):
    events = Says("So", ToolCall("wipe", "~"), truncated=True).stream(provider, iter("1")).events
    server.default = Stream([event for event in events if "~" not in str(event)])
    message = (await call(server.model(provider))).message
    assert message.truncated
    assert message.content == (Text("So"),)


def anthropic_stop(**delta):
    return [{"type": "message_delta", "delta": delta}, {"type": "message_stop"}]


@pytest.mark.parametrize(
    ("provider", "events", "text"),
    [
        ("openai", [chunk(refusal="I can"), chunk(refusal="not."), chunk("stop")], "I cannot."),
        ("openai", [chunk("content_filter")], "The model declined to answer."),
        ("anthropic", anthropic_stop(stop_reason="refusal", stop_details={"explanation": "No."}), "No."),
        ("openai", [chunk(content="\ud83d"), chunk(content="\ude42"), chunk("stop")], "🙂"),
        ("openai", [chunk("stop", content=[{"type": "text", "text": "Parts."}])], "Parts."),
        ("openai", [b'data: {"choices":\ndata: [{"delta": {"content": "A"}}]}\n\n', chunk("stop")], "A"),
    ],
)
async def test_refusals_and_odd_text(server, call, provider, events, text):
    server.default = Stream(events)
    assert (await call(server.model(provider))).message.text == text


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


A, B = '{"a": 1}', '{"b": 2}'


@pytest.mark.parametrize("at", [{"index": 0}, {}])
@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([("f", A, "1"), ("f", B, "2")], [("f", A, "1"), ("f", B, "2")]),
        ([("f", A, ""), ("g", B, "")], [("f", A, ""), ("g", B, "")]),
        ([("f", A, ""), ("f", A, "")], [("f", A, ""), ("f", A, "")]),
        ([("f", A, "1"), ("f", B, "1")], [("f", A, "1"), ("f", B, "1")]),
        ([("f", A, ""), ("f", "", ""), ("", B, "")], [("f", A, ""), ("f", B, "")]),
        ([("f", A[:3], "1"), ("g", B, "2"), ("", A[3:], "1")], [("f", A, "1"), ("g", B, "2")]),
        ([("f", A[:3], "1"), ("f", A[3:], "1"), ("f", "", "1")], [("f", A, "1")]),
        ([("f", A[:3], "1"), ("", A[3:], "2")], [("f", A, "1")]),
        ([("f", '{"a": ', ""), ("f", "{}", ""), ("f", "}", "")], [("f", '{"a": {}}', "")]),
        (
            [("f", None, "1"), ("g", "", "2"), ("h", "null", "")],
            [("f", "{}", "1"), ("g", "{}", "2"), ("h", "{}", "")],
        ),
        ([("f", {"a": 1}, "")], [("f", A, "")]),
        ([("f", A, "1"), ("", B, "")], None),
        ([("f", A[:3], ""), ("g", B, "")], None),
        ([("f", A[:3], "1"), ("g", B[:3], "2"), ("", A[3:], "")], None),
        ([("f", A, ""), ("f", "", "")], None),
        ([("", A, "1")], None),
    ],
)
async def test_calls_are_told_apart_or_refused(server, call, at, fragments, expected):
    events = [fragment(name, arguments, id=id, **at) for name, arguments, id in fragments]
    server.default = Stream([*events, chunk("stop")])
    if expected is None:
        with pytest.raises(ModelError, match="malformed"):
            await call(server.model("openai"))
    else:
        calls = (await call(server.model("openai"))).message.tool_calls
        assert [(made.name, made.arguments_json, made.id) for made in calls] == expected


async def test_calls_that_take_turns_by_index(server, call):
    heads = [fragment("f", A[:3], index=0), fragment("f", B[:3], index=1)]
    server.default = Stream([*heads, fragment(None, A[3:], index=0), fragment(None, B[3:], index=1), chunk("stop")])
    assert (await call(server.model("openai"))).message.tool_calls == (ToolCall("f", A), ToolCall("f", B))


@pytest.mark.parametrize("then", [None, DROP])
async def test_a_stream_that_ends_early_can_be_retried(server, provider, call, then):
    server.default = Says("Half", ToolCall("add", {}), finish=False, then=then)
    with pytest.raises(ModelError, match=r"mock-model.*stream") as caught:
        await call(server.model(provider))
    assert caught.value.retryable


@pytest.mark.parametrize("then", [HANG, DROP])
async def test_a_whole_reply_does_not_depend_on_how_the_body_ends(server, provider, call, then):
    server.default = Stream(Says("Whole.").stream(provider, None).events, then)
    assert (await call(server.model(provider))).message.text == "Whole."


@pytest.mark.parametrize("events", [[b"data: " + b"x" * 5000], [b": idle\n\n"] * 1000])
async def test_the_size_of_a_stream_is_bounded(server, provider, call, events):
    server.default = Stream(events, HANG)
    with pytest.raises(ModelError, match="over 4,000 bytes") as caught:
        await call(server.model(provider, max_stream_bytes=4000))
    assert not caught.value.retryable


texts = st.sampled_from(["", " ", "f", "{", "}", "{}", '{"a":', "1", "\ud83d", "\0", "é"])
anything = st.sampled_from([None, True, -1, 2**70, 1e308, float("nan"), "x", [], [1], {}, {"\udc00": 1}])


def shape(**fields):
    """Mostly what the protocol says, so that a stream gets past its first event."""
    return st.fixed_dictionaries(
        {},
        optional={
            key: st.integers(0, 30).flatmap(lambda n, v=v: anything if n == 7 else v) for key, v in fields.items()
        },
    )


def one_of(words):
    return st.sampled_from(words.split())


small, counts = st.integers(0, 1), anything | st.integers()
errors = shape(type=st.just("error"), error=shape(message=texts, code=counts, type=texts), object=st.just("error"))
fragments = st.lists(shape(index=small, id=texts, function=shape(name=texts, arguments=texts | anything)), max_size=3)
deltas = shape(content=texts, refusal=texts, reasoning=texts, tool_calls=fragments)
usages = shape(prompt_tokens=counts, completion_tokens=counts, input_tokens=counts, output_tokens=counts)
blocks = shape(
    type=one_of("text tool_use thinking redacted_thinking other"),
    name=texts,
    id=texts,
    data=texts,
    input=anything,
)
EVENTS = {
    "openai": shape(
        choices=st.lists(shape(delta=deltas, finish_reason=one_of("stop length content_filter")), max_size=2),
        usage=usages,
    ),
    "anthropic": shape(
        type=one_of("content_block_start content_block_delta message_start message_delta ping"),
        index=small,
        content_block=blocks,
        delta=shape(text=texts, partial_json=texts, signature=texts, stop_reason=one_of("refusal max_tokens")),
        message=shape(usage=usages),
        usage=usages,
    ),
}
noise = st.binary() | st.binary().map(lambda data: b"data:" + data + b"\n\n") | st.just(b"data:" + b"[" * 5000)


@pytest.mark.parametrize("provider", PROVIDERS)
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(data=st.data())
def test_any_stream_gives_a_response_or_a_model_error(caller, provider, data):
    events = data.draw(st.lists(EVENTS[provider], max_size=6) | st.lists(errors | noise, max_size=3))
    events += [chunk("stop"), {"type": "message_stop"}][: data.draw(st.sampled_from([2, 2, 0]))]
    body = b"".join(e if isinstance(e, bytes) else f"data: {json.dumps(e)}\n\n".encode() for e in events)
    sdk, adapter = {
        "openai": (openai.AsyncOpenAI, OpenAIModel),
        "anthropic": (anthropic.AsyncAnthropic, AnthropicModel),
    }[provider]

    async def respond():
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=body)))
        async with sdk(base_url="http://127.0.0.1", api_key="unused", http_client=http) as client:
            try:
                return await caller()(adapter("fuzzed", client=client))
            except ModelError as error:
                return error

    outcome = trio.run(respond)
    assert isinstance(outcome, ModelResponse) or str(outcome).isprintable()
