"""The habits of published MCP servers, and what a rig may say about them."""

import json
import threading
from http.server import ThreadingHTTPServer

import pytest

import looprig_trio as lr
from looprig_trio.errors import DefinitionError
from looprig_trio.tools import McpServer
from support import Script, call, results, running, until
from tools.mcp_kit import STAND_IN, Forgetful, offered, run, stand_in


@pytest.mark.parametrize("unknown", ["exit", "ignore"])
async def test_an_old_server_is_asked_nothing_that_it_does_not_know(unknown):
    assert (await run([stand_in({"unknown": unknown}, connect_timeout=9)], call("t")))[1] == [("ok", "ran t")]


async def test_a_server_that_speaks_only_the_newest_protocol():
    assert (await run([stand_in({"newest": True})], call("t")))[1] == [("ok", "ran t")]


async def test_a_server_with_no_tools_does_not_fail_the_turn():
    requests, _ = await run([stand_in({"hello": {"capabilities": {"prompts": {}}}, "tools": None}), stand_in()])
    assert offered(requests[0]) == ["t"]


async def test_sloppy_schemas_cost_no_tool():
    arms = [{"required": ["a"]}, {"required": ["b"]}]
    tools = [
        {"name": "untyped", "inputSchema": {"anyOf": arms}, "outputSchema": {"type": "array"}},
        {"name": "none", "description": None, "annotations": {"readOnlyHint": "perhaps"}},
        {"name": "odd", "inputSchema": {"type": ["object", "null"], "properties": {"a": "string"}, "required": True}},
    ]
    requests, _ = await run([stand_in({"tools": tools})])
    assert [tool.schema for tool in requests[0].tools] == [
        {"type": "object", "anyOf": arms},
        {"type": "object"},
        {"type": "object", "properties": {"a": {}}},
    ]


async def test_a_changed_list_is_offered_from_the_next_step_on():
    server = stand_in({"tools": ["t", "old"]}, only=["t", "old"]), stand_in({"tools": ["u"]}, exclude=["hid*"])
    changes = [call("t", tools=["t", "unwanted"]), call("u", tools=["u", "new", "hidden"])]
    requests, said = await run(server, changes, call("new"), call("u", tools=None))
    assert [offered(request) for request in requests] == [["t", "old", "u"], *[["t", "u", "new"]] * 3]
    assert said[2] == ("ok", "ran new")


async def test_instructions_reach_the_model_under_the_name_of_their_server():
    requests, _ = await run(
        [stand_in({"hello": {"instructions": "Unlock first."}}, prefix="m_"), stand_in(name="mute")]
    )
    said = "From the MCP server 'm', whose tools' names start with 'm_' here:\nUnlock first."
    assert requests[0].instructions.strip() == said


async def test_a_pdf_reaches_the_model():
    pdf = {"type": "resource", "resource": {"uri": "file:///a.pdf", "mimeType": "application/pdf", "blob": "JVBERg=="}}
    requests, _ = await run([stand_in()], call("t", result={"content": [pdf], "structuredContent": {"content": [pdf]}}))
    assert requests[-1].messages[-1].content[-1] == lr.Document(b"%PDF", "application/pdf")


LONG = "hello world\n" * 10
IMAGE = {"type": "image", "mimeType": "image/png", "data": "cG5n" * 30}


def text(value):
    return {"type": "text", "text": value}


async def test_a_structured_result_adds_only_what_the_content_lacks():
    cases = [
        ([text(LONG)], {"content": LONG}, LONG),
        ([text(LONG)], {"content": [text(LONG)]}, LONG),
        ([text(f"Read:\n{LONG}")], {"content": LONG}, f"Read:\n{LONG}"),
        ([IMAGE], {"content": [IMAGE]}, ""),
        ([IMAGE], {"chart": {"png": IMAGE["data"]}}, '{"chart": {"png": "[as in the content]"}}'),
        ([text('[\n {"b": 1, "a": 2}]')], {"rows": [{"a": 2, "b": 1}]}, '[\n {"b": 1, "a": 2}]'),
        ([text("1"), text("2")], {"result": [1, 2]}, "1\n2"),
        ([text("Gone.")], {"success": True, "message": "Gone."}, 'Gone.\n{"success": true}'),
        ([text("3")], {"count": 3, "page": 3}, '3\n{"count": 3, "page": 3}'),
        ([text("a city")], {"grade": "a"}, 'a city\n{"grade": "a"}'),
        ([], {"rows": []}, '{"rows": []}'),
    ]
    calls = [call("t", result={"content": content, "structuredContent": whole}) for content, whole, _ in cases]
    _, said = await run([stand_in()], [*calls, call("t", result={"structuredContent": {"a": 1}})])
    assert [text for _, text in said] == [*(expected for _, _, expected in cases), '{"a": 1}']


async def test_the_policy_allows_gates_and_denies_by_server_and_name():
    def policy(requirement):
        assert (requirement.kind, requirement.scope) == ("mcp.call", requirement.match.partition("/")[0])
        return {"db/read": "allow", "db/drop.all": "deny"}.get(requirement.match, "gate")

    db = stand_in({"tools": ["read", "write", "drop.all"]}, "db", policy=True)
    other = stand_in({"tools": ["write"]}, "other", policy=True, prefix="other_")
    free = stand_in(policy=False)
    model = Script([call("read"), call("drop_all"), call("t"), call("write")], call("write", a=1), call("other_write"))
    async with running(lr.Rig(lr.Loop("a", model=model, tools=[db, other, free]), access=policy)) as session:
        ticket = await session.submit("go")
        for match, decision in ("db/write", "approve_always"), ("other/write", "deny"):
            await until(session.gates)
            [gate] = session.gates()
            assert [requirement.match for requirement in gate.requirements] == [match]
            await session.answer(gate.id, decision)
        await ticket.reply()
        assert [result.status for result in await results(session)] == ["ok", "denied", "ok", "ok", "ok", "denied"]


@pytest.mark.parametrize("status", [400, 404])
async def test_a_restart_is_told_from_a_bad_call_and_no_call_runs_twice(status):
    with ThreadingHTTPServer(("127.0.0.1", 0), Forgetful) as http:
        http.sessions, http.calls, http.status = set(), [], status
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        try:
            server = McpServer("m", url=f"http://127.0.0.1:{http.server_port}/mcp")
            _, said = await run([server], call("bad"), call("restart"), [call("t") for _ in range(4)])
        finally:
            http.shutdown()
    assert said == [("error", "An error from the MCP server 'm': HTTP 400: bad city"), *[("ok", said[1][1])] * 5]
    assert http.calls == ["bad", "restart", *"tttt"]


async def test_servers_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "$ecret")
    local = {"type": "stdio", "command": STAND_IN[0], "args": [*STAND_IN[1:], '{"tools": ["t", "drop"]}']}
    entries = {
        "local": {
            **local,
            "env": {"PORT": 80, "KEY": "${env:TOKEN}", "AT": "${UNSET:-home}"},
            "disabledTools": ["drop"],
        },
        "web": {
            "serverUrl": "http://127.0.0.1/sse",
            "headers": {"Authorization": "Bearer ${TOKEN}"},
            "autoApprove": [],
        },
        "off": {"command": "${UNSET}", "disabled": True},
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}), encoding="utf-8-sig")
    for config in path, str(path), json.dumps({"mcpServers": entries}), {"servers": entries}, entries:
        first, second = McpServer.from_config(config, timeout=7)
        assert (first.name, first.timeout, first.env) == ("local", 7, {"PORT": "80", "KEY": "$ecret", "AT": "home"})
        assert (second.url, second.headers) == ("http://127.0.0.1/sse", {"Authorization": "Bearer $ecret"})
    requests, said = await run([first], call("local_t"))
    assert (offered(requests[0]), said) == (["local_t"], [("ok", "ran t")])


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ("{,}", "not JSON"),
        ({"mcpServers": []}, "must be like"),
        ({"a": {}}, "'a', command: give either"),
        ({"a": {"command": "x", "args": "-v"}}, "'a', args"),
        ({"a": {"command": "x", "env": {"KEY": "${input:key}"}}}, "'a', env: uses the variable 'input:key'"),
    ],
)
def test_a_wrong_file_says_where(config, why):
    with pytest.raises(DefinitionError, match=why):
        McpServer.from_config(config)


async def test_arguments_are_coerced_for_a_server_and_its_gate_shows_them():
    number = {"type": "number"}
    properties = {"a": number, "b": number, "c": {"type": "array"}, "d": number | {"nullable": True}}
    tools = [
        {"name": "t", "inputSchema": {"properties": properties}},
        {"name": "odd", "inputSchema": {"properties": {"a": {"$ref": 5}}}},
    ]
    server = stand_in({"tools": tools, "echo": True}, approval=["t"])
    model = Script([call("t", a="1", b=None, c="[2]", d=None), call("odd", a="1")])
    async with running(lr.Loop("a", model=model, tools=[server])) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        await session.answer(gate.id, "approve")
        await ticket.reply()
        sent = [json.loads(result.text) for result in await results(session)]
    assert gate.arguments == {"a": 1, "c": [2], "d": None}
    assert sorted(sent, key=len) == [{"a": "1"}, gate.arguments]


async def test_the_instructions_name_the_prefix_that_the_model_sees():
    [request], _ = await run([stand_in({"hello": {"instructions": "Be kind."}}, prefix="my docs.")])
    assert (offered(request), "'my_docs_'" in request.instructions) == (["my_docs_t"], True)


def test_a_file_may_have_comments_and_trailing_commas(tmp_path):
    text = '\ufeff// "mine\n{"servers": {"a": {"command": "x", /* b */ "args": ["//y", "/*,]",], // c\n},},}'
    (path := tmp_path / "mcp.json").write_text(text, encoding="utf-8")
    for config in text, path:
        assert [list(server.command) for server in McpServer.from_config(config)] == [["x", "//y", "/*,]"]]


async def test_edited_arguments_are_checked_against_the_servers_schema():
    tools = [{"name": "t", "inputSchema": {"properties": {"a": {"type": "number"}}}}]
    loop = lr.Loop("a", model=Script(call("t", a=1)), tools=[stand_in({"tools": tools}, approval=True)])
    async with running(loop) as session:
        await session.submit("go")
        await until(session.gates)
        with pytest.raises(lr.errors.LooprigError, match="does not fit"):
            await session.answer(session.gates()[0].id, "approve", arguments={"a": "many"})


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ({"first": ["a", ""], "": ["b", "c"], "c": ["c", None]}, "abc"),
        ({"first": ["a", "b"], "b": ["b", ""], "": ["a", "b"]}, "ab"),  # to it, an empty cursor is none
        ({"first": ["a", ""], "": ["b", ""]}, "ab"),
        ({"first": ["a", ""]}, "a"),  # it refuses its own
    ],
)
async def test_an_empty_cursor_is_followed_and_a_circle_ends(pages, expected):
    [request], _ = await run([stand_in({"pages": pages})])
    assert offered(request) == list(expected)
