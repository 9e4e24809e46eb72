"""What is billed, what fills the context, and why a reply ended."""

from looprig_trio.messages import ToolCall, Usage
from provider_server import Says, Stream, chunk


async def test_counts_under_every_name(server, call):
    thought = {"completion_tokens_details": {"reasoning_tokens": 50}}
    cases = [
        ({"completion_tokens": 60, "total_tokens": 160, **thought}, Usage(100, 60, reasoning_tokens=50)),
        ({"total_tokens": 160, **thought}, Usage(100, 60, reasoning_tokens=50)),
        ({"completion_tokens": 70, "total_tokens": 220, **thought}, Usage(100, 120, reasoning_tokens=50)),
        ({"total_tokens": 160}, Usage(100, 60, reasoning_tokens=50)),
        (thought, Usage(100, 60, reasoning_tokens=50)),
        ({"reasoning_tokens": 4}, Usage(100, 10, reasoning_tokens=4)),
        ({"prompt_cache_hit_tokens": 96, "prompt_tokens_details": None}, Usage(100, 10, cached_tokens=96)),
        ({"cached_tokens": 96, "prompt_tokens_details": {"cached_tokens": 0}}, Usage(100, 10, cached_tokens=96)),
        ({"num_cached_tokens": 96}, Usage(100, 10, cached_tokens=96)),
        ({"prompt_token_details": {"cached_tokens": 96}}, Usage(100, 10, cached_tokens=96)),
        ({"cache_creation_input_tokens": 96, "total_tokens": 110}, Usage(100, 10, cache_write_tokens=96)),
        ({"cache_read_input_tokens": 900, "total_tokens": 1010}, Usage(1000, 10, cached_tokens=900)),
        ({"cache_read_input_tokens": 900, "total_tokens": 110}, Usage(1000, 10, cached_tokens=900)),
        ({"total_tokens": "many", "cached_tokens": -1, "completion_tokens_details": []}, Usage(100, 10)),
    ]
    async with server.model("openai") as chat, server.model("responses") as responses:
        for fields, usage in cases:
            fields = {"prompt_tokens": 100, "completion_tokens": 10} | fields
            renamed = {k.replace("prompt_t", "input_t").replace("completion", "output"): v for k, v in fields.items()}
            server.replies += [
                Stream([chunk("stop", content="Hi."), {"choices": [], "usage": fields}]),
                Stream([{"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop", "usage": fields}]}]),
                Stream([{"type": "response.completed", "response": {"usage": renamed}}]),
            ]
            for model in chat, chat, responses:
                response = await call(model)
                assert (response.usage, response.context_tokens) == (usage, None), fields


async def test_counts_in_groqs_own_field(server, call):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    server.default = Stream([chunk("stop", content="Hi.") | {"x_groq": {"usage": usage}}])
    async with server.model("openai") as model:
        assert (await call(model)).usage == Usage(100, 10)


def claude(first_input, *blocks, stop="end_turn", **usage):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": first_input}}}]
    events += [{"type": "content_block_start", "index": at, "content_block": each} for at, each in enumerate(blocks)]
    ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 20} | usage}
    return Stream([*events, ending, {"type": "message_stop"}])


async def test_a_reply_that_claude_read_the_conversation_for_several_times(server, call):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found, text = {"type": "web_search_tool_result", "tool_use_id": "s"}, {"type": "text", "text": "Six."}
    thought = {"output_tokens_details": {"thinking_tokens": 15}}
    iterations = [
        {"type": "message", "input_tokens": 1000, "output_tokens": 12},
        {"type": "message", "input_tokens": 200, "cache_read_input_tokens": 1000, "output_tokens": 8},
        {"type": "compaction", "input_tokens": 500, "output_tokens": 100},
    ]
    cases = [
        ([claude(1000, text, **thought)], Usage(1000, 20, reasoning_tokens=15), None),
        ([claude(1000, {"type": "thinking"}, text, output_tokens=9000)], Usage(1000, 9000), 1002),
        ([claude(1000, search, stop="pause_turn"), claude(1500, found, text)], Usage(2500, 40), 1520),
        ([claude(1000, search, search, found, found, text, input_tokens=4000)], Usage(4000, 20), 3020),
        ([claude(1000, search, found, search, found, text, input_tokens=6000)], Usage(6000, 20), 3020),
        ([claude(1000, search, found, text)], Usage(1000, 20), None),
        ([claude(1000, text, input_tokens=2200, iterations=iterations)], Usage(2700, 120), 1208),
    ]
    async with server.model("anthropic") as model:
        for server.replies, usage, context in cases:
            response = await call(model)
            assert (response.usage, response.context_tokens) == (usage, context)


async def test_why_a_reply_ended(server, protocol, call):
    incomplete = {"type": "response.incomplete", "response": {"incomplete_details": {"reason": "content_filter"}}}
    filtered = {
        "openai": Stream([chunk("content_filter", content="Well")]),
        "responses": Stream([incomplete]),
        "anthropic": claude(1, stop="refusal"),
    }
    server.replies += [Says("Hi."), Says(ToolCall("add")), Says("Ha", truncated=True), filtered[protocol]]
    async with server.model(protocol) as model:
        reasons = [(await call(model)).finish_reason for _ in range(4)]
    assert reasons == ["stop", "tool_call", "length", "content_filter"]
