import json

import attrs
import jsonschema
import msgspec
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from looprig_trio.messages import AssistantMessage, Image, Reasoning, Text, ToolCall, ToolResult, UserMessage
from looprig_trio.protocols import Tool
from provider_server import PROVIDERS, Says, provider_server

ADD = Tool(name="add", description="Add.", schema={"type": "object"}, run=None)
BUDGET = {"type": "enabled", "budget_tokens": 1024}
PNG = Image(b"\x89PNG")


def step(*calls):
    return [
        AssistantMessage(calls),
        *(ToolResult(made.id, "done") for made in calls if isinstance(made, ToolCall)),
    ]


def sent_calls(request):
    """Each call on the wire: its id, name and arguments."""
    if request.provider == "openai":
        calls = [made for message in request.body["messages"] for made in message.get("tool_calls", ())]
        return [(c["id"], c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
    blocks = [block for message in request.body["messages"] for block in message["content"]]
    return [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]


async def test_settings_reach_the_server(server, provider, call):
    model = server.model(provider, temperature=0, max_tokens=50, extra_body={"seed": 1, "tool_choice": "auto"})
    await call(model, instructions="Be brief.")
    body = server.requests[0].body
    assert (body["model"], body["temperature"], body["max_tokens"], body["seed"]) == ("mock-model", 0, 50, 1)
    assert "Be brief." in str(body.get("system") or body["messages"][0])


async def test_the_providers_id_is_used_if_it_is_valid_and_new(server, provider, call):
    given_ids = ["theirs", "theirs", "", "x" * 100, "functions.add:0"]
    calls = [ToolCall("add", id=f"ours{n}", provider_id=id) for n, id in enumerate(given_ids)]
    await call(server.model(provider), UserMessage("Go"), *step(*calls), tools=[ADD])
    last = "functions.add:0" if provider == "openai" else "ours4"
    assert [id for id, _, _ in sent_calls(server.requests[0])] == ["theirs", "ours1", "ours2", "ours3", last]


async def test_arguments_go_back_as_an_object(server, provider, call):
    deep = ['{"a":' * depth + "1" + "}" * depth for depth in (200, 5000)]
    written = ['{"a": 1}', '{"a": "\\ud83d"}', '{"a": ', "[1]", '{"a": NaN}', *deep]
    calls = [ToolCall("add", text, id=f"c{n}") for n, text in enumerate(written)]
    await call(server.model(provider), UserMessage("Go"), *step(*calls))
    assert [sent for _, _, sent in sent_calls(server.requests[0])] == [{"a": 1}, {"a": "\ufffd"}, *[{}] * 5]


async def test_a_tool_whose_name_and_schema_a_provider_would_refuse(server, provider, call):
    def call_the_tool(request):
        tool = request.body["tools"][0]
        return Says(ToolCall(tool.get("function", tool)["name"]))

    server.default = call_the_tool
    tool = attrs.evolve(ADD, name="files.read", schema={"anyOf": [{"required": ["a"]}]})
    assert (await call(server.model(provider), tools=[tool])).message.tool_calls[0].name == "files.read"


async def test_images_from_users_and_tools_reach_the_model(server, provider, call):
    reply = AssistantMessage([ToolCall("add", id="a"), ToolCall("add", id="b")])
    results = [ToolResult("a", [PNG, "A chart."]), ToolResult("b", Image(b"<svg/>", "image/svg+xml"))]
    await call(server.model(provider), UserMessage(["Look", PNG]), reply, *results, tools=[ADD])
    sent = json.dumps(server.requests[0].body)
    assert sent.count("iVBORw==") == 2
    assert "A chart." in sent
    assert "cannot be shown: image/svg+xml" in sent


async def test_nothing_that_was_said_is_lost(server, call):
    history = [UserMessage("a"), AssistantMessage(" "), UserMessage("b\0\ud83d"), *map(AssistantMessage, "cd")]
    await call(server.model("openai"), *history)
    said = [message["content"] for message in server.requests[0].body["messages"]]
    assert said == ["a\n\nb\0\ufffd", "c", "Continue.", "d", "Continue."]


async def test_only_signed_thinking_goes_back_and_only_to_its_provider(server, call):
    thoughts = [Reasoning("foreign", provider="other", data="sig"), Reasoning("unsigned", provider="anthropic")]
    history = [
        UserMessage("Go"),
        AssistantMessage([*thoughts, Reasoning("ours", provider="anthropic", data="s"), "A"]),
    ]
    for provider in PROVIDERS:
        await call(server.model(provider), *history)
    assert [request.body["messages"][1]["content"] for request in server.requests] == [
        "A",
        [{"type": "thinking", "thinking": "ours", "signature": "s"}, {"type": "text", "text": "A"}],
    ]


async def test_thinking_on_a_budget_waits_for_the_next_turn(server, call):
    model, history = (
        server.model("anthropic", thinking=BUDGET),
        [UserMessage("Go"), *step(ToolCall("add", id="a"))],
    )
    await call(model, *history, tools=[ADD])
    await call(model, *history, AssistantMessage("Done."), UserMessage("Again"), tools=[ADD])
    assert [request.body.get("thinking") for request in server.requests] == [None, BUDGET]


async def test_prompt_caching_is_on_unless_turned_off(server, call):
    history = [UserMessage("a"), *(kind("b") for kind in (AssistantMessage, UserMessage) * 2)]
    await call(server.model("anthropic"), *history, instructions="Be brief.")
    await call(server.model("anthropic", cache=False), *history, instructions="Be brief.")
    cached, plain = (request.body for request in server.requests)
    assert "cache_control" in cached["system"][0]
    assert [n for n, message in enumerate(cached["messages"]) if "cache_control" in str(message)] == [2, 4]
    assert "cache_control" not in str(plain)


words = st.sampled_from(["", " ", "\n", "\0", "\ud83d", "a", "add", "a b.c", "x" * 70, "é"])
shown = st.lists(words | st.builds(Image, st.binary(max_size=2), st.sampled_from(["image/png", "\ud83d"])), max_size=3)
arguments = words | st.sampled_from(["{}", "[]", '{"a": 1e999}', '{"\\udc00": "\ud83d"}', '{"a": 1} {}'])
reply_parts = (
    st.builds(Text, words)
    | st.builds(Reasoning, words, provider=st.sampled_from(PROVIDERS), data=words)
    | st.builds(ToolCall, words, arguments, provider_id=words)
)


@st.composite
def histories(draw):
    history = []
    for n in range(draw(st.integers(0, 6))):
        if draw(st.booleans()):
            history.append(UserMessage(draw(shown)))
            continue
        parts = [
            attrs.evolve(part, id=f"{draw(words)}{n}-{m}") if isinstance(part, ToolCall) else part
            for m, part in enumerate(draw(st.lists(reply_parts, max_size=4)))
        ]
        history.append(reply := AssistantMessage(parts, interrupted=draw(st.booleans())))
        statuses = st.sampled_from(["ok", "unknown"])
        history += [ToolResult(made.id, draw(shown), status=draw(statuses)) for made in reply.tool_calls]
    return history


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.tuples(histories(), words, st.booleans()), min_size=5, max_size=5))
def test_any_history_is_accepted(caller, cases):
    async def send():
        async with provider_server() as server:
            for model in (*map(server.model, ("openai", "responses")), server.model("anthropic", thinking=BUDGET)):
                async with model:
                    for history, instructions, with_tools in cases:
                        await caller()(model, *history, instructions=instructions, tools=[ADD] * with_tools)
            return len(server.requests)

    assert trio.run(send) == 15


class Point(msgspec.Struct):
    x: int


class Note(msgspec.Struct):
    at: Point
    text: str = ""


class Tree(msgspec.Struct):
    children: list["Tree"]


def enforced(request):
    """The schema that the server was given, and whether strictly."""
    if wanted := request.body.get("response_format"):
        return wanted["json_schema"]["schema"], wanted["json_schema"]["strict"]
    wanted = request.body.get("output_config", {}).get("format")
    return (wanted["schema"], True) if wanted else (None, False)


@pytest.mark.parametrize(
    ("schema", "value", "strict_at"),
    [
        (msgspec.json.schema(Point), {"x": 1}, PROVIDERS),
        (msgspec.json.schema(list[Point]), [{"x": 1}], PROVIDERS),
        (msgspec.json.schema(Point | None), None, PROVIDERS),
        (msgspec.json.schema(Note), {"at": {"x": 1}}, ["anthropic"]),
        (msgspec.json.schema(Tree), {"children": [{"children": []}]}, ["openai"]),
        (msgspec.json.schema(dict[str, int]), {"value": 1}, []),
        (msgspec.json.schema(tuple[int, str]), [1, "a"], []),
        ({"enum": ["yes", "no"]}, "yes", PROVIDERS),
        ({"type": "integer", "minimum": 3}, 10**30, ["openai"]),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], []),
        ({}, {"value": 1}, []),
    ],
)
async def test_the_answer_fits_the_callers_schema(server, provider, call, schema, value, strict_at):
    def answer(request):
        sent, _ = enforced(request)
        reply = {"value": value} if sent and sent.get("required") == ["value"] else value
        jsonschema.validate(reply, sent or schema)
        return Says(json.dumps(reply))

    server.default, before = answer, json.dumps(schema)
    response = await call(server.model(provider), output_schema=schema)
    assert json.loads(response.message.text) == value
    assert call.text == response.message.text
    assert enforced(server.requests[0])[1] == (provider in strict_at)
    assert json.dumps(schema) == before


async def test_output_beside_tools(server, provider, call):
    server.replies += [Says("Let me see.", ToolCall("add", id="a")), Says("```json\n[1]\n```")]
    model, fields = server.model(provider), {"tools": [ADD], "output_schema": msgspec.json.schema(list[int])}
    assert (await call(model, **fields)).message.content == (Text("Let me see."), ToolCall("add", id="a"))
    assert (await call(model, **fields)).message.text == "[1]"
    assert "fits this schema" in str(server.requests[0].body)
    assert "response_format" not in server.requests[0].body


async def test_a_server_can_be_trusted_with_a_schema_beside_tools(server, call):
    await call(server.model("openai", schema_beside_tools=True), tools=[ADD], output_schema={"type": "integer"})
    assert enforced(server.requests[0])[1]


async def test_effort_and_an_output_schema_share_their_setting(server, call):
    model = server.model("anthropic", extra_body={"output_config": {"effort": "low"}})
    await call(model, output_schema={"type": "integer"})
    assert server.requests[0].body["output_config"].keys() == {"effort", "format"}
