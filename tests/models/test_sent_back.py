"""What a server needs back reaches it, and no other."""

import json

import attrs
import pytest

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.messages import AssistantMessage, Reasoning, ToolCall, ToolResult, Usage, UserMessage
from looprig_trio.models.openai import OpenAIModel
from provider_server import Says, Status, Stream, chunk, provider_server

GO = UserMessage("Go")
FOREIGN_STEP = [GO, AssistantMessage(ToolCall("add", id="made_elsewhere")), ToolResult("made_elsewhere", "3")]
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"encrypted_content": "e"}]}


@lr.tool
async def add(a: int = 1) -> int:
    """Add."""
    return a + 1


async def ask(model, store):
    async with lr.open_runtime(lr.Rig(lr.Loop("a", model=model, tools=[add])), store=store) as runtime:
        return await (await runtime.session("s")).ask("Go")


async def sent_back(server, call, model, stream):
    """The assistant's message, as the next request has it."""
    server.replies.append(stream)
    reply = (await call(model)).message
    await call(model, GO, reply, *(ToolResult(made.id, "3") for made in reply.tool_calls))
    return server.requests[-1].body["messages"][1]


def refusal(message, status=400):
    return Status(status, {"error": {"message": message}})


async def test_reasoning_returns_after_a_restart_and_reaches_no_other_server(server, protocol, tmp_path):
    server.replies += [Says(Reasoning("private", data="sealed"), ToolCall("add")), Says("Done.")]
    await ask(server.model(protocol), tmp_path / "db")
    async with provider_server() as other:
        await ask(other.model(protocol), tmp_path / "db")
    await ask(server.model(protocol), tmp_path / "db")
    words = ["private"] if protocol == "openai" else ["private", "sealed"]
    assert all(word in str(server.requests[-1].body) for word in words)
    assert not any(word in str(other.requests[0].body) for word in words)


async def test_each_vendor_behind_a_gateway_is_another_server(server, call):
    server.replies.append(Says(Reasoning("private"), "Hi."))
    first, sibling, other = (OpenAIModel(name, base_url=server.url) for name in ("a/one", "a/two", "b/one"))
    reply = (await call(first)).message
    for model in (sibling, other):
        await call(model, GO, reply)
    assert ["private" in str(request.body) for request in server.requests[1:]] == [True, False]


async def test_unknown_fields_are_put_together_and_sent_back(server, call):
    def detail(**fields):
        return chunk(reasoning_details=[{"type": "reasoning.text", "format": "v1", "index": 0, **fields}])

    sealed = [{"type": "reasoning.encrypted", "index": 0, "id": name, "data": name} for name in "xy"]
    head = {"index": 0, "id": "c", "function": {"name": "add", "arguments": "{}"}}
    signature = {"google": {"thought_signature": "sig"}}
    events = [
        *[chunk(reasoning="ha", channel="analysis", label="same")] * 2,
        *(detail(text="", signature=""), detail(text="ha"), detail(text="ha"), detail(signature="s")),
        *(chunk(reasoning_details=[item]) for item in sealed),
        chunk(tool_calls=[head], reasoning_content=""),
        chunk("tool_calls", tool_calls=[{"index": 0, "extra_content": signature}]),
    ]
    message = await sent_back(server, call, server.model("openai"), Stream(events))
    assert message.pop("tool_calls")[0]["extra_content"] == signature
    thought = {"type": "reasoning.text", "format": "v1", "index": 0, "text": "haha", "signature": "s"}
    unknown = {"reasoning": "haha", "reasoning_content": "", "label": "same", "reasoning_details": [thought, *sealed]}
    assert message == {"role": "assistant", "content": None, **unknown}


async def test_a_field_that_the_server_will_not_take_back_is_left_out_from_then_on(server, call):
    def strict(request):
        return refusal("property 'mood' is unsupported") if "mood" in str(request.body) else Says("Fine.")

    server.default = strict
    model, stream = server.model("openai"), Stream([chunk("stop", content="Hi.", mood="good", reasoning="Hm.")])
    for _ in range(2):
        message = await sent_back(server, call, model, stream)
        assert message == {"role": "assistant", "content": "Hi.", "reasoning": "Hm."}
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("said", "accepts"),
    [
        ("The reasoning_content in the thinking mode must be passed back", lambda sent: "reasoning_content" in sent),
        ("Function call is missing a thought_signature", lambda sent: "extra_content" in sent["tool_calls"][0]),
        ("id must be a-z, A-Z, 0-9, with a length of 9.", lambda sent: len(sent["tool_calls"][0]["id"]) == 9),
    ],
)
async def test_another_models_call_is_given_what_this_server_insists_on(server, call, said, accepts):
    server.default = lambda request: Says("Fine.") if accepts(request.body["messages"][1]) else refusal(said)
    server.replies.append(Says(Reasoning("It is a server that reasons."), "Hi."))
    async with server.model("openai") as model:
        await call(model)
        assert (await call(model, *FOREIGN_STEP)).message.text == "Fine."


async def test_a_refusal_that_no_change_helps_is_raised(server, call):
    server.default = refusal("Function call is missing a thought_signature")
    with pytest.raises(ModelError, match="thought_signature"):
        await call(server.model("openai"), *FOREIGN_STEP)
    assert len(server.requests) == 2


async def test_reasoning_that_can_no_longer_be_read_is_left_out_of_that_conversation(server, call):
    def reads(request):
        return refusal("The encrypted content could not be verified.") if "stale" in str(request.body) else Says("Ok.")

    server.replies += [Says(Reasoning(data=data), "Hi.") for data in ("stale", "fresh")]
    server.default = reads
    async with server.model("responses") as model:
        for reply in [(await call(model)).message for _ in range(2)]:
            assert (await call(model, GO, reply)).message.text == "Ok."
    assert "fresh" in str(server.requests[-1].body)


def claude(*blocks, stop="end_turn", **more):
    """Each block is its start, and then its deltas."""
    events = [{"type": "message_start", "message": {"model": "dated", "usage": {"input_tokens": 10}}}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    ending = {"type": "message_delta", "delta": {"stop_reason": stop, **more}, "usage": {"output_tokens": 1}}
    return Stream([*events, ending, {"type": "message_stop"}])


async def test_a_paused_turn_goes_on_and_its_blocks_are_sent_back(server, call):
    looking, cited = {"type": "text", "text": "Looking."}, {"type": "text", "text": "Found."}
    server.replies += [
        claude([looking], [SEARCH, {"partial_json": '{"q": 1}'}], stop="pause_turn", container={"id": "box"}),
        claude([FOUND], [cited, {"citation": {"encrypted_index": "i"}}]),
    ]
    model = server.model("anthropic", extra_body={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    response = await call(model, tools=[add])
    assert response.message.text == call.text == "Looking.\n\nFound."
    assert (response.usage, response.model, response.message.truncated) == (Usage(20, 2), "dated", False)
    await call(model, GO, response.message)
    first, resumed, later = (request.body for request in server.requests)
    assert [tool["name"] for tool in first["tools"]] == ["add", "web_search"]
    so_far = [looking, SEARCH | {"input": {"q": 1}}]
    assert (resumed["container"], resumed["messages"][1]["content"]) == ("box", so_far)
    assert later["messages"][1]["content"] == [*so_far, FOUND, cited | {"citations": [{"encrypted_index": "i"}]}]


async def test_pauses_are_bounded_and_leave_no_call_without_its_result(server, call):
    server.default = claude([{"type": "text", "text": "."}], [SEARCH], stop="pause_turn")
    message = (await call(server.model("anthropic"))).message
    assert (len(server.requests), message.truncated) == (11, True)
    assert "srvtoolu" not in str(message)


async def test_claude_gets_room_to_think_unless_the_server_has_less(server, call):
    def small(request):
        return refusal("max_tokens: 32000 > 8192") if request.body["max_tokens"] > 8192 else Says("Fine.")

    server.default = small
    async with server.model("anthropic") as model:
        await call(model)
        await call(model)
    assert [request.body["max_tokens"] for request in server.requests] == [32_000, 8192, 8192]


async def test_a_parameter_whose_name_claude_refuses_keeps_it_for_the_tool(server, call):
    def use_it(request):
        return Says(ToolCall("add", json.dumps(dict.fromkeys(request.body["tools"][0]["input_schema"]["required"], 1))))

    server.default = use_it
    tool = attrs.evolve(add, schema={"properties": {"$top": {}, "_top": {}}, "required": ["$top", "_top"]})
    [made] = (await call(server.model("anthropic"), tools=[tool])).message.tool_calls
    assert made.arguments == {"$top": 1, "_top": 1}
