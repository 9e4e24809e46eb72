"""Real replies of both providers, cut anywhere, reordered and spoilt. tests/models makes events from nothing."""

import itertools
import json
import sys

import anthropic
import attrs
import httpx2
import openai
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import looprig_trio as lr
from load.fuzzing import dumps, fields_in, seeded, spoilt_bytes, spoilt_json
from looprig_trio.errors import ModelError
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel
from provider_server import PROVIDERS, Says, _check_anthropic, _check_openai, _parse, chunk

ADAPTERS = {
    "openai": (openai.AsyncOpenAI, OpenAIModel, _check_openai),
    "anthropic": (anthropic.AsyncAnthropic, AnthropicModel, _check_anthropic),
}
# Events that `Says` never sends.
RARE = {
    "openai": [
        {"error": {"message": "overloaded", "type": "server_error", "code": 503}},
        {"object": "error", "message": "overloaded"},
        chunk("content_filter", refusal="No."),
        chunk("length", content=[{"type": "text", "text": "part"}]),
        chunk(tool_calls=[{"function": {"name": "add", "arguments": {"a": 1}}}]),
    ],
    "anthropic": [
        {"type": "error", "error": {"message": "overloaded", "type": "overloaded_error"}},
        {"type": "message_delta", "delta": {"stop_reason": "refusal", "stop_details": {"explanation": "No."}}},
        {"type": "content_block_start", "content_block": {"type": "redacted_thinking", "data": "opaque"}},
        {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "add", "input": {"a": 1}}},
    ],
}

words = st.text('a {}"\n\u00e9\u2028\U0001f600', min_size=1, max_size=6)
calls = st.builds(lr.ToolCall, st.sampled_from(["add", "look"]), st.dictionaries(words, words, max_size=1))
thoughts = st.builds(lr.Reasoning, words, data=st.just("signature"))
replies = st.lists(words | calls | thoughts, min_size=1, max_size=3)


def events_of(provider, parts):
    return Says(*parts).stream(provider, itertools.count()).events


KNOWN_FIELDS = {
    provider: fields_in(RARE[provider] + events_of(provider, ["a", lr.ToolCall("add"), lr.Reasoning("b", data="c")]))
    for provider in PROVIDERS
}


def framed(events, encode=dumps):
    return b"".join(event if isinstance(event, bytes) else b"data: %s\n\n" % encode(event) for event in events)


class Pieces(httpx2.AsyncByteStream):
    """A socket would choose the reads itself."""

    def __init__(self, body, size):
        self._pieces = [body[start : start + size] for start in range(0, len(body), size)]

    async def __aiter__(self):
        for piece in self._pieces:
            yield piece


def as_stored(reply):
    """The reply and its results. The runtime gives each call an id of its own."""
    parts = [
        attrs.evolve(part, id=f"own{n}", provider_id=part.id) if isinstance(part, lr.ToolCall) else part
        for n, part in enumerate(reply.content)
    ]
    stored = attrs.evolve(reply, content=parts)
    return [stored, *(lr.ToolResult(call.id, "done") for call in stored.tool_calls)]


async def assemble(provider, body, size):
    """The reply and the text that streamed, once a strict provider has taken that reply back. Or `ModelError`."""
    sdk, adapter, check = ADAPTERS[provider]
    bodies, requests, streamed = [Pieces(body, size), Pieces(framed(events_of(provider, ["Fine."])), 10**6)], [], []

    def serve(request):
        requests.append(request.content)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=bodies.pop(0))

    async def emit(delta):
        streamed.append(delta if isinstance(delta, str) else "")

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(serve))
    async with sdk(base_url="http://127.0.0.1", api_key="unused", http_client=http) as client:
        model, question = adapter("fuzzed", client=client), lr.UserMessage("Hi")
        try:
            reply = (await model.respond(lr.ModelRequest(messages=[question]), emit)).message
        except ModelError as error:
            return error, None
        text = "".join(streamed)
        await model.respond(lr.ModelRequest(messages=[question, *as_stored(reply), question]), emit)
    check(_parse(requests[1].decode()))
    return reply, text


def check_outcome(provider, body):
    reply, _ = trio.run(assemble, provider, body, 4096)
    if isinstance(reply, ModelError):
        assert str(reply).isprintable()
        assert len(str(reply)) < 1100
    else:
        assert all(call.name for call in reply.tool_calls)
        assert not any("\ud800" <= char <= "\udfff" for char in reply.text)


@pytest.mark.parametrize("provider", PROVIDERS)
@seeded
@given(replies, st.integers(1, 200), st.sampled_from([b"\n", b"\r\n"]))
def test_a_reply_is_the_same_wherever_its_bytes_are_cut(provider, parts, size, newline):
    body = framed(events_of(provider, parts), lambda event: json.dumps(event, ensure_ascii=False).encode())
    reply, streamed = trio.run(assemble, provider, body.replace(b"\n", newline), size)
    assert reply.text == streamed == "".join(part for part in parts if isinstance(part, str))
    wanted = [(part.name, part.arguments) for part in parts if isinstance(part, lr.ToolCall)]
    assert [(call.name, call.arguments) for call in reply.tool_calls] == wanted


@pytest.mark.parametrize("provider", PROVIDERS)
@seeded
@given(replies, st.data())
def test_a_spoilt_stream_gives_a_valid_reply_or_a_model_error(provider, parts, data):
    events = events_of(provider, parts)
    hows = st.sampled_from(["spoil", "rare", "move", "repeat", "drop", "bytes"])
    for how in data.draw(st.lists(hows, min_size=1, max_size=4)):
        at, to = (data.draw(st.integers(0, len(events) - 1)) for _ in range(2))
        if how == "drop":
            del events[at]
        elif how in ("move", "repeat"):
            events.insert(to, events.pop(at) if how == "move" else events[at])
        elif how == "rare":
            rare = data.draw(st.sampled_from(RARE[provider]))
            events.insert(to, data.draw(spoilt_json(rare, KNOWN_FIELDS[provider]) | st.just(rare)))
        elif how == "spoil" and isinstance(events[at], dict):
            events[at] = data.draw(spoilt_json(events[at], KNOWN_FIELDS[provider]))
        else:
            events[at] = data.draw(spoilt_bytes(framed([events[at]]) or b"\n"))
        events = events or [b""]
    check_outcome(provider, framed(events))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_error_event_that_cannot_be_parsed_whole_is_a_model_error(provider):
    near_the_limit = range(sys.getrecursionlimit() - 100, sys.getrecursionlimit())
    for value in b"9" * 5000, *(b"[" * depth + b"]" * depth for depth in near_the_limit):
        event = b'data: {"type": "error", "object": "error", "more": %s}\n\n' % value
        assert isinstance(trio.run(assemble, provider, event, 4096)[0], ModelError)
