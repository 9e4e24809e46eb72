"""Reasoning, calls and commentary as they stream."""

import attrs
import pytest

import looprig_trio as lr
from looprig_trio import event
from looprig_trio.errors import ModelError
from looprig_trio.messages import Reasoning, ToolCall, ToolResult, UserMessage
from looprig_trio.protocols import CallPiece, ReasoningPiece
from provider_server import Says, Stream, chunk, item_events

ADD = lr.protocols.Tool(name="add", description="Add.", schema={"type": "object"}, run=None)
DONE = {"type": "response.completed", "response": {"status": "completed"}}


def reasoning(call):
    return "".join(piece.text for piece in call.emitted if isinstance(piece, ReasoningPiece))


def calls(call):
    found = {}
    for piece in call.emitted:
        if isinstance(piece, CallPiece):
            found[piece.position, piece.name] = found.get((piece.position, piece.name), "") + piece.text
    return found


def assert_streamed_as_stored(call, message):
    assert call.text == message.text
    assert reasoning(call) == "".join(part.text for part in message.content if isinstance(part, Reasoning))
    assert calls(call) == {(at, made.name): made.arguments_json for at, made in enumerate(message.tool_calls)}


async def test_pieces_come_before_the_reply_ends_and_hold_nothing_opaque(server, protocol, call):
    parts = Reasoning("Let me think.", data="sealed"), Reasoning(data="redacted"), "So.", ToolCall("add", {"a": 1})
    server.default = Says(*parts, finish=False)
    with pytest.raises(ModelError, match="ended before"):
        await call(server.model(protocol))
    assert (reasoning(call), call.text, calls(call)) == ("Let me think.", "So.", {(0, "add"): parts[-1].arguments_json})


async def test_subscribers_get_the_ids_that_the_calls_will_have(server, protocol):
    @lr.tool
    async def add(a: int = 0) -> int:
        """Add."""
        return a

    server.replies.append(Says(Reasoning("Hm, hm.", data="s"), ToolCall("add"), ToolCall("add", {"a": 1})))
    rig = lr.Rig(lr.Loop("a", model=server.model(protocol), tools=[add]))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session()
        seen = []
        async with session.subscribe() as events:
            await session.submit("Go")
            async for each in events:
                seen.append(each)
                if isinstance(each, event.TurnDone):
                    break
        made = (await session.history())[1].tool_calls
    assert "".join(each.text for each in seen if isinstance(each, event.ReasoningDelta)) == "Hm, hm."
    deltas = [each for each in seen if isinstance(each, event.ToolCallDelta)]
    assert ["".join(d.text for d in deltas if d.call_id == c.id) for c in made] == [c.arguments_json for c in made]


async def test_a_call_with_no_arguments_keeps_its_place_in_a_reply_that_is_cut_short(server, protocol, call):
    @attrs.frozen
    class Bare(ToolCall):
        def __attrs_post_init__(self):
            object.__setattr__(self, "arguments_json", "")

    server.default = Says(Bare("first"), ToolCall("second", {"a": 1}), Bare("third"), truncated=True)
    made = (await call(server.model(protocol))).message.tool_calls
    assert [each.name for each in made] == ["first", "second"]
    assert calls(call) == {(0, "first"): "{}", (1, "second"): made[1].arguments_json, (2, "third"): ""}


def fragment(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment("{}", "a", index=0, id="1"), fragment('{"x"', "b", index=0, id="2"), fragment(":1}", index=0)],
        [fragment("{}", "a", index=7), fragment('{"x":1}', "b", index=3)],
        [fragment("{}", "a", id="1"), fragment("", "a", id="1"), fragment('{"x":1}', "b", id="2")],
        [fragment("{", index=0), fragment('{"x":1}', "b", index=1), fragment("}", "a", index=0)],
    ],
)
async def test_positions_whatever_the_server_makes_of_index(server, call, fragments):
    server.default = Stream([*fragments, chunk("tool_calls")])
    assert_streamed_as_stored(call, (await call(server.model("openai"))).message)
    assert calls(call) == {(0, "a"): "{}", (1, "b"): '{"x":1}'}


async def test_thinking_in_tags_streams_without_them(server, caller):
    text = " <think> a < b </th </think>\n\nSo <think>."
    async with server.model("openai") as model:
        for size in 1, 3, 5, 100:
            server.default = Stream([chunk(content=text[at : at + size]) for at in range(0, len(text), size)])
            with pytest.raises(ModelError, match="ended before"):
                await (call := caller())(model)
            assert (reasoning(call), call.text) == (" a < b </th ", "So <think>.")


async def test_pieces_have_the_tools_own_names(server, protocol, call):
    def use_it(request):
        [sent] = request.body["tools"]
        sent = sent.get("function", sent)
        [parameter] = (sent.get("parameters") or sent["input_schema"])["properties"]
        return Says(ToolCall(sent["name"], {parameter: 1}))

    server.default = use_it
    tool = attrs.evolve(ADD, name="odata.list", schema={"properties": {"$top": {}}})
    message = (await call(server.model(protocol), tools=[tool])).message
    assert [(made.name, made.arguments) for made in message.tool_calls] == [("odata.list", {"$top": 1})]
    assert_streamed_as_stored(call, message)


async def test_the_servers_own_calls_are_not_counted_across_a_pause(server, call):
    def claude(stop, kind, name):
        start = {"type": "content_block_start", "content_block": {"type": kind, "id": name, "name": name}}
        delta = {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": '{"q":1}'}}
        return Stream([start, delta, {"type": "message_delta", "delta": {"stop_reason": stop}}])

    server.replies += [claude("pause_turn", "server_tool_use", "web_search"), claude("tool_use", "tool_use", "add")]
    await call(server.model("anthropic"), tools=[ADD])
    assert calls(call) == {(0, "add"): '{"q":1}'}


async def test_a_call_that_had_begun_keeps_its_place_when_the_server_rejects_the_next(server, call):
    error = {"code": "tool_use_failed", "failed_generation": '{"name": "other"'}
    server.default = Says(ToolCall("add", {"a": 1}), error=error)
    made = (await call(server.model("openai"), tools=[ADD])).message.tool_calls
    assert list(calls(call)) == [(at, each.name) for at, each in enumerate(made)] == [(0, "add"), (1, "other")]
    assert not any(each.arguments for each in made)


async def test_passages_of_a_summary_stream_apart(server, call):
    item = {"type": "reasoning", "summary": [{"text": "One."}, {"text": "Two."}]}
    added, done = item_events(0, item)
    head = {"type": "response.reasoning_summary_text.delta", "output_index": 0}
    deltas = [head | {"summary_index": at, "delta": text} for at, text in enumerate(["One.", "Two."])]
    server.default = Stream([added, *deltas, done, DONE])
    assert_streamed_as_stored(call, (await call(server.model("responses"))).message)
    assert reasoning(call) == "One.\n\nTwo."


def said(text, phase):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], "phase": phase}


LOOKING, FOUND = said("Looking.", "commentary"), said("Found.", "final_answer")
CALL = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}


@pytest.mark.parametrize(
    ("output", "text"),
    [
        ([LOOKING, LOOKING, FOUND], "Found."),
        ([FOUND, LOOKING], "Found."),
        ([LOOKING, LOOKING, CALL], "Looking.\n\nLooking."),
        ([LOOKING], "Looking."),
        ([LOOKING, said("", "final_answer")], "Looking."),
    ],
)
async def test_commentary_is_text_only_where_there_is_no_answer(server, caller, output, text):
    texts = [item["content"][0]["text"] if "content" in item else "" for item in output]
    live = [
        each
        for at, item in enumerate(output)
        for each in item_events(at, item, *(("output_text", letter) for letter in texts[at]))
    ]
    whole = [{"type": "response.completed", "response": {"output": output}}]
    async with server.model("responses") as model:
        for events in [*live, DONE], whole:
            server.replies.append(Stream(events))
            message = (await (call := caller())(model)).message
            assert message.text == text
            assert_streamed_as_stored(call, message)
            await call(model, UserMessage("Go"), message, ToolResult("c", "3") if CALL in output else UserMessage("On"))
            sent = [(item["content"], item["phase"]) for item in server.requests[-1].body["input"] if "phase" in item]
            assert sent == [(words, item["phase"]) for words, item in zip(texts, output, strict=True) if words]


async def test_commentary_is_no_part_of_a_typed_answer(server, call):
    output = [said('Perhaps {"value": 2}.', "commentary"), said('{"value": 3}', "final_answer")]
    server.replies.append(Stream([{"type": "response.completed", "response": {"output": output}}]))
    assert (await call(server.model("responses"), output_schema={"type": "integer"})).message.text == call.text == "3"
