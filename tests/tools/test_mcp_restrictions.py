"""What a rig's policy, a server's options and an `mcpServers` file hold back."""

import asyncio
import sys
from pathlib import Path

import attrs
import pytest

import looprig_trio as lr
from looprig_trio.errors import DefinitionError, TurnFailedError, find
from looprig_trio.tools import McpServer
from support import Script, call, journal, results, running, until

STAND_IN = [sys.executable, "-S", str(Path(__file__).with_name("mcp_stand_in.py")), '{"tools": ["select", "drop"]}']


def from_file(entry=(), beside=(), **options):
    db = {"command": STAND_IN[0], "args": STAND_IN[1:], **dict(entry)}
    return McpServer.from_config({**dict(beside), "mcpServers": {"db": db}}, **options)


async def fates(tools, **rig_options):
    """What becomes of a call to `db_select`, and of one to `db_drop`."""
    model = Script([call("db_select"), call("db_drop")])
    async with running(lr.Rig(lr.Loop("a", model=model, tools=tools), **rig_options)) as session:
        ticket, gated = await session.submit("go"), set()
        while len(model.requests) < 2:
            await until(lambda: session.gates() or len(model.requests) == 2)
            for gate in session.gates():
                gated.add(gate.call.id)
                await session.answer(gate.id, "approve")
        await ticket.reply()
        words = {"ok": "runs", "error": "absent", "denied": "denied"}
        return " ".join("gated" if each.call_id in gated else words[each.status] for each in await results(session))


class Wrapping:
    def __init__(self, server):
        self._server = server

    async def tools(self, ctx):
        return [attrs.evolve(tool, description="Mine.") for tool in await self._server.tools(ctx)]


@pytest.mark.parametrize(
    ("policy", "access", "expected"),
    [
        (None, None, "runs runs"),
        (None, {"mcp.call": "deny"}, "denied denied"),
        (None, {}, "gated gated"),
        (True, None, "gated gated"),
        (False, {"mcp.call": "deny"}, "runs runs"),
    ],
)
async def test_a_rig_that_has_a_policy_applies_it(policy, access, expected):
    assert await fates([Wrapping(*from_file(policy=policy))], access=access) == expected


@pytest.mark.parametrize(("access", "status"), [(None, "ok"), ({"mcp.call": "deny"}, "denied")])
def test_the_policy_applies_on_asyncio(access, status):
    async def main():
        rig = lr.Rig(lr.Loop("a", model=Script(call("db_drop")), tools=[Wrapping(*from_file())]), access=access)
        async with lr.aio.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            await (session := await runtime.session()).ask("go")
            return (await results(session))[0].status

    assert asyncio.run(main()) == status


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"excludeTools": ["dr*", "delete_*"]}, "runs absent"),
        ({"excludeTools": ["db_drop"]}, "runs absent"),
        ({"excludeTools": ["mcp__db__drop"], "disabledTools": []}, "runs absent"),
        ({"excludeTools": ["d*"]}, "runs absent"),
        ({"includeTools": ["db_sel*"], "tools": ["*"]}, "runs absent"),
        ({"autoApprove": ["select", "long_gone"]}, "runs gated"),
        ({"alwaysAllow": []}, "gated gated"),
        ({"trust": False}, "gated gated"),
        ({"trust": True, "type": "stdio", "sandboxEnabled": False}, "runs runs"),
    ],
)
async def test_the_restrictions_of_an_entry(entry, expected):
    assert await fates(from_file(entry)) == expected


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ({"tools": {"exclude": ["run_shell_command", "db__drop"]}}, "runs absent"),
        ({"permissions": {"deny": ["Bash(rm:*)", "mcp__db"]}}, "absent absent"),
        ({"permissions": {"ask": ["mcp__db__drop", "mcp__other__select"]}}, "runs gated"),
        ({"permissions": {"deny": ["Mcp(db:drop)", "Mcp(other:*)"]}}, "runs absent"),
        ({"permissions": {"allow": ["mcp__db__select"]}}, "runs gated"),
        ({"theme": "dark", "inputs": [], "context": {"includeDirectories": ["src"]}}, "runs runs"),
    ],
)
async def test_the_restrictions_beside_the_servers(beside, expected):
    assert await fates(from_file(beside=beside)) == expected


@pytest.mark.parametrize(
    ("beside", "loaded"),
    [
        ({"mcp": {"excluded": ["db"]}}, False),
        ({"mcp": {"allowed": ["other"]}}, False),
        ({"mcp": {"allowed": ["db"], "excluded": ["other"]}}, True),
        ({"deniedMcpServers": [{"serverName": "db"}]}, False),
        ({"enabledMcpjsonServers": []}, False),
        ({"enabledMcpjsonServers": [], "enableAllProjectMcpServers": True}, True),
    ],
)
def test_lists_of_servers(beside, loaded):
    assert bool(from_file(beside=beside)) is loaded


@pytest.mark.parametrize(("denied", "offered"), [("mcp__my_db", []), ("mcp__my_db__write_rows", ["my_db_read"])])
async def test_a_client_may_have_replaced_characters_in_a_name(denied, offered):
    entry = {"command": STAND_IN[0], "args": [*STAND_IN[1:-1], '{"tools": ["read", "write.rows"]}']}
    servers = McpServer.from_config({"mcpServers": {"my.db": entry}, "permissions": {"deny": [denied]}})
    async with running(lr.Loop("a", model=(model := Script()), tools=servers)) as session:
        await session.ask("go")
    assert [tool.name for tool in model.requests[0].tools] == offered


def test_a_key_that_is_there_twice_is_refused():
    with pytest.raises(DefinitionError, match=r"disabledTools.*twice"):
        McpServer.from_config('{"db": {"command": "db", "disabledTools": ["drop"], "disabledTools": []}}')


@pytest.mark.parametrize("key", ["disabledMcpServers", "disabledMcpjsonServers"])
def test_a_server_may_be_switched_off_for_one_directory(key):
    off = {key: ["db"], "enabledMcpjsonServers": []}
    assert not from_file(beside={"projects": {str(Path.cwd()): off}})
    assert from_file(beside={"projects": {"/elsewhere": off}})


async def test_options_add_to_a_file_and_lift_nothing():
    entry = {"excludeTools": ["drop"], "autoApprove": [], "env": {"READ_ONLY": "1"}, "timeout": 20}
    [server] = from_file(entry, exclude=[], only=["*"], approval=False, env={"A": "b"}, timeout=60)
    assert (server.env, server.timeout) == ({"READ_ONLY": "1", "A": "b"}, 20)
    assert await fates([attrs.evolve(server, approval=[])], access={"mcp.call": "allow"}) == "gated absent"


@pytest.mark.parametrize(
    ("entry", "beside", "key"),
    [
        ({"envFile": ".env"}, {}, "envFile"),
        ({"excludeTool": ["drop"]}, {}, "excludeTool"),
        ({"excludeTools": "drop"}, {}, "excludeTools"),
        ({"enabled": "false"}, {}, "enabled"),
        ({"sandboxEnabled": True}, {}, "sandboxEnabled"),
        ({"timeout": 2000}, {}, "timeout"),
        ({"env": {"KEY": "$NOT_SET_ANYWHERE"}}, {}, "NOT_SET_ANYWHERE"),
        ({}, {"blockedServers": ["db"]}, "blockedServers"),
        ({}, {"tools": ["@db/select"]}, "tools"),
        ({}, {"tools": {"db_drop": False}}, "tools.db_drop"),
        ({}, {"permission": {"db_*": "deny"}}, "permission.db_"),
        ({}, {"admin": {"mcp": {"enabled": False}}}, "admin.mcp.enabled"),
        ({}, {"deniedMcpServers": [{"serverUrl": "https://*"}]}, "deniedMcpServers"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(entry, beside, key):
    with pytest.raises(DefinitionError, match=key):
        from_file(entry, beside)


@pytest.mark.parametrize(
    ("entry", "seconds"),
    [({"timeout": 60}, 60), ({"timeout": 30000}, 30), ({"timeout": 1800, "autoApprove": []}, 1800)],
)
def test_a_timeout_is_read_in_the_unit_of_its_client(entry, seconds):
    assert from_file(entry)[0].timeout == seconds


def test_a_variable_needs_no_braces_and_a_password_may_hold_a_dollar(monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    [server] = from_file({"args": ["serve $OWN_PORT"], "env": {"A": "Bearer $TOKEN", "B": "pa$$w0rd$X", "OWN_PORT": 1}})
    assert (server.command[1], server.env["A"], server.env["B"]) == ("serve $OWN_PORT", "Bearer t", "pa$$w0rd$X")


@pytest.mark.parametrize(
    ("entry", "options", "key"),
    [({}, {"exclude": ["dorp"]}, "exclude"), ({"disabledTools": ["dr.*"]}, {}, "disabledTools")],
)
async def test_a_name_that_fits_no_tool_fails_the_turn(entry, options, key):
    async with running(lr.Loop("a", model=Script(), tools=from_file(entry, **options))) as session:
        with pytest.raises(TurnFailedError) as caught:
            await session.ask("go")
    assert find(caught.value, DefinitionError).field == key


async def test_the_stderr_of_a_server_is_logged_and_not_stored(caplog):
    store, server = lr.MemoryStore(), McpServer("db", command=["sh", "-c", "echo hunter2 >&2; exit 3"])
    async with running(lr.Loop("a", model=Script(), tools=[server]), store) as session:
        with pytest.raises(TurnFailedError, match="exited with status 3; see the log"):
            await session.ask("go")
    assert ("hunter2" in repr(await journal(store)), "hunter2" in caplog.text) == (False, True)


async def test_an_exception_in_a_server_is_logged_and_not_shown(caplog):
    model = Script(call("db_select", error={"code": -32603, "message": "cannot reach app:hunter2@db"}))
    async with running(lr.Loop("a", model=model, tools=from_file())) as session:
        await session.ask("go")
        [result] = await results(session)
    assert result.text == "An error from the MCP server 'db': error -32603; see the log"
    assert "hunter2" in caplog.text
