import json

import pytest

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.messages import Reasoning, Text, ToolCall, ToolResult, Usage, UserMessage
from provider_server import DROP, Says, Status, Stream, item_events

ADD = lr.protocols.Tool(name="add", description="Add.", schema={"type": "object"}, run=None)


def message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def ending(status="completed", **fields):
    return {"type": f"response.{status}", "response": {"status": status, **fields}}


async def test_settings_text_calls_and_usage(server, call):
    server.default = Says("Café 🙂", ToolCall("add", {"a": 1}, id="one"))
    extra_body = {"include": ["more"], "tools": [{"type": "web_search"}]}
    model = server.model("responses", max_tokens=50, extra_body=extra_body)
    response = await call(model, instructions="Be brief.", tools=[ADD])
    assert response.message.content == (Text("Café 🙂"), ToolCall("add", {"a": 1}, id="one"))
    assert (call.text, response.usage) == ("Café 🙂", Usage(10, 5, cached_tokens=4))
    [request] = server.requests
    assert (request.target, request.body["instructions"]) == ("/v1/responses", "Be brief.")
    assert (request.body["max_output_tokens"], request.body["include"]) == (50, ["reasoning.encrypted_content", "more"])
    assert [tool["type"] for tool in request.body["tools"]] == ["function", "web_search"]


async def test_items_go_back_as_they_came_and_in_order(server, call):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "sealed"}
    output = [
        thought | {"id": "rs_1"},
        message("Looking.", id="msg_1", phase="commentary"),
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "q"}},
        thought | {"id": "rs_2"},
        message("Found.", id="msg_2", phase="final_answer"),
        {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "add", "arguments": "{}", "namespace": "n"},
    ]
    events = [event for index, item in enumerate(output) for event in item_events(index, item)]
    server.replies.append(Stream([*events, ending(model="dated")]))
    async with server.model("responses") as model:
        response = await call(model)
        assert (response.message.text, call.text, response.model) == ("Found.", "Found.", "dated")
        await call(model, UserMessage("Go"), response.message, ToolResult("c", "3"))
    assert server.requests[1].body["input"][1:-1] == output


async def test_reasoning_that_the_server_could_not_use_stays_behind(server, call):
    async with server.model("responses") as model:
        for reply in (Says(Reasoning("unsealed"), "A"), Says("A", Reasoning("last", data="sealed"), truncated=True)):
            server.replies.append(reply)
            await call(model, UserMessage("Go"), (await call(model)).message)
            assert [item["type"] for item in server.requests[-1].body["input"]] == ["message"] * 3


async def test_a_model_that_does_not_reason(server, call):
    server.replies.append(Status(400, {"error": {"message": "Encrypted content is not supported with this model."}}))
    assert (await call(server.model("responses"))).message.text == "Hello."
    assert "include" not in server.requests[1].body


async def test_refusals_incomplete_replies_and_sparse_streams(server, caller):
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
    unwritten = {"type": "function_call", "call_id": "c", "name": "wipe", "arguments": ""}
    filtered = ending("incomplete", incomplete_details={"reason": "content_filter"})
    cases = [
        ([*item_events(0, refusal, ("refusal", "No.")), ending()], "No.", False),
        ([filtered], "The model declined to answer.", True),
        ([ending("incomplete", output=[message("So"), unwritten])], "So", True),
        ([{"type": "response.output_text.delta", "delta": "Bare"}, ending()], "Bare", False),
        ([*item_events(0, message("Whole")), b"data: [DONE]\n\n"], "Whole", False),
    ]
    async with server.model("responses") as model:
        for events, text, truncated in cases:
            server.default = Stream(events)
            reply = (await (call := caller())(model)).message
            assert (reply.content, call.text, reply.truncated) == ((Text(text),), text, truncated)


async def test_calls_in_a_stream_that_numbers_nothing(server, call):
    items = [{"type": "function_call", "call_id": f"fc_{name}", "name": name, "arguments": "{}"} for name in "ab"]
    events = []
    for item in items:
        events.append({"type": "response.output_item.added", "item": item | {"arguments": ""}})
        events.append({"type": "response.function_call_arguments.delta", "item_id": item["call_id"], "delta": "{}"})
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    server.default = Stream([*events, ending()])
    calls = (await call(server.model("responses"))).message.content
    assert calls == (ToolCall("a", id="fc_a"), ToolCall("b", id="fc_b"))


async def test_failures(server, call):
    cases = [
        (Says("Half", finish=False), True, False),
        (Says("Half", then=DROP), True, False),
        (Stream([ending("failed", error={"code": "server_error", "message": "Oops"})]), True, False),
        (Stream([ending("failed", error={"code": "invalid_prompt", "message": "No"})]), False, False),
        (Stream([{"type": "error", "code": "context_length_exceeded", "message": "Long"}]), False, True),
    ]
    async with server.model("responses") as model:
        for server.default, retryable, too_long in cases:
            with pytest.raises(ModelError) as caught:
                await call(model)
            assert (caught.value.retryable, caught.value.too_long) == (retryable, too_long)


async def test_a_structured_answer(server, call):
    server.default = Says(Reasoning("hm", data="sealed"), json.dumps({"value": 3}))
    model = server.model("responses", extra_body={"text": {"verbosity": "low"}})
    reply = (await call(model, output_schema={"type": "integer"})).message
    assert reply.text == call.text == "3"
    text = server.requests[0].body["text"]
    assert (text["verbosity"], text["format"]["type"], text["format"]["strict"]) == ("low", "json_schema", True)
    await call(model, UserMessage("Go"), reply)
    assert "sealed" in str(server.requests[1].body)
