"""Lists and objects that a model sends as JSON text."""

import json

import attrs
import pydantic
import pytest

import looprig_trio as lr
from looprig_trio.tools import command
from support import Script, call, results, running, until
from tools.mcp_kit import run, stand_in

text = json.dumps
LIST = {"type": "array", "items": {"type": "integer"}}


@attrs.frozen
class Crate:
    tags: list[str]


class Box(pydantic.BaseModel):
    tags: list[str]


class Watcher:
    def __init__(self):
        self.seen = []

    async def around_tool(self, tool_call, run, ctx):
        self.seen.append(tool_call.arguments)
        return await run()


@pytest.mark.parametrize("kind", [Crate, Box])
@pytest.mark.parametrize("layers", [0, 1, 2])
async def test_the_gate_the_hook_and_the_function_see_the_same_values(kind, layers):
    @lr.tool(approval=True)
    async def pack(boxes: list[kind] | None, note: str | list[str]):
        return [boxes[0].tags, note]

    written = text({"boxes": text(text([text({"tags": text(["a"])})])), "note": '["b"]'})
    for _ in range(layers):
        written = text(written)
    loop, watcher = lr.Loop("a", model=Script(lr.ToolCall("pack", written)), tools=[pack]), Watcher()
    async with running(lr.Rig(loop, hooks=[watcher])) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        await session.answer(gate.id, "approve")
        await ticket.reply()
        assert json.loads((await results(session))[0].text) == [["a"], '["b"]']
    assert watcher.seen == [gate.arguments] == [{"boxes": [{"tags": ["a"]}], "note": '["b"]'}]


async def test_a_policy_and_a_hook_see_the_command_that_runs(tmp_path):
    def policy(requirement):
        return "allow" if requirement.match == "echo hi" else "deny"

    calls, watcher = [call("run_command", argv=text([word, "hi"])) for word in ("echo", "true")], Watcher()
    _, said = await run([command(tmp_path)], calls, access=policy, hooks=[watcher])
    assert ([status for status, _ in said], watcher.seen) == (["ok", "denied"], [{"argv": ["echo", "hi"]}])


@pytest.mark.parametrize("in_toolset", [False, True])
async def test_a_hook_sees_the_same_call_again_with_its_deferred_result(in_toolset):
    @lr.tool
    async def order(items: list[int]):
        return lr.Deferred()

    class Shop:
        async def tools(self, ctx):
            return [order]

    tools = [Shop() if in_toolset else order]
    loop, watcher = lr.Loop("a", model=Script(call("order", items="[1]")), tools=tools), Watcher()
    async with running(lr.Rig(loop, hooks=[watcher])) as session, session.subscribe() as events:
        ticket = await session.submit("go")
        async for event in events:
            if isinstance(event, lr.event.ToolCallDeferred):
                break
        await session.complete(event.call_id, "sent")
        await ticket.reply()
    assert watcher.seen == [{"items": [1]}] * 2


@pytest.mark.parametrize("written", ['"hello"', '"[1]"', '"{oops"', '"{}" and more'])
async def test_text_that_holds_no_object_is_still_refused(written):
    _, [(status, said)] = await run([lr.tool(name="t")(lambda: "ran")], lr.ToolCall("t", written))
    assert (status, "not a JSON object" in said) == ("error", True)


async def test_each_way_in_which_a_server_says_that_it_wants_a_list():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": LIST}
    lists = [
        {"properties": {"a": {"$ref": "#/definitions/a~1b"}}, "definitions": {"a/b": LIST}},
        {"properties": {"a": {"$ref": "#/properties/b/anyOf/0"}, "b": {"anyOf": [LIST]}}},
        {"properties": {"a": {"allOf": [{"$ref": "#/$defs/d0"}]}}, "$defs": doubling},
        {"properties": {"a": LIST}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"properties": {"a": {"type": ["array", "null"], "items": [{"type": "integer"}]}}},
        {"properties": {"a": LIST}, "required": ["a", "one that it can do without"]},
    ]
    texts = [
        {"properties": {"a": {"type": ["array", "string"]}}},
        {"properties": {"a": {"oneOf": [LIST, {"$ref": "#/$defs/s"}]}}, "$defs": {"s": {"type": "string"}}},
        {"properties": {"a": {"description": "Anything."}}},
        {"patternProperties": {"^n": LIST, "^a": {"type": "string"}}},
    ]
    tools = [{"name": f"t{n}", "inputSchema": schema} for n, schema in enumerate(lists + texts)]
    calls, watcher = [call(tool["name"], a='["1"]') for tool in tools], Watcher()
    _, said = await run([stand_in({"tools": tools, "echo": True})], *calls, hooks=[watcher])
    sent = [json.loads(echo) for _, echo in said]
    assert sent == watcher.seen == [{"a": [1]}] * len(lists) + [{"a": '["1"]'}] * len(texts)
