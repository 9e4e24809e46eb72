"""MCP in a service: servers that are down, and users' own tokens."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest
import trio

import looprig_trio as lr
from looprig_trio.errors import DefinitionError, ResourceError, find
from looprig_trio.tools import McpServer, _mcp_link
from support import Script, call, journal, results, running, until
from tools.mcp_kit import STAND_IN, Forgetful, agent, failure_to_open, http, noted, offered, remote, run, stand_in

UNAVAILABLE = "The MCP server 'm' is unavailable"
TOKEN = "s3cret-t0ken"


@pytest.fixture
def no_pause(monkeypatch):
    monkeypatch.setattr(_mcp_link, "_FIRST_PAUSE", 0)


def scripted(directory, script, settings=(), **options):
    """An optional server that runs the file `script` as it starts, and notes its pid."""
    (directory / "script").write_text(script)
    command = ["sh", "-c", 'echo $$ >> pids; . ./script; exec "$@"', "sh", *STAND_IN, json.dumps(dict(settings))]
    return McpServer("m", command=command, cwd=directory, optional=True, **options)


async def sees(use):
    """What the model has in one more turn: the tools, and whether it is told that the server is down."""
    await use.session.ask("go")
    return offered(use.model.requests[-1]), UNAVAILABLE in use.model.requests[-1].instructions


class Guarded(Forgetful):
    """Notes each request's method and token, and refuses a token with `wrong` in it by quoting it."""

    def parse_request(self):
        super().parse_request()
        self.server.seen.append((self.command, token := self.headers["authorization"]))
        if "wrong" not in (token or ""):
            return True
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.answer(401, id=None, error={"code": -32001, "message": f"{token} has expired"})
        return False


@contextmanager
def guarded():
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        server.sessions, server.calls, server.seen, server.status = set(), [], [], 404
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


async def test_each_way_of_being_down_costs_only_the_tools_and_is_told_in_the_same_words():
    with guarded() as server, socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        ways = [
            {"command": ["/no/such/program"]},
            {"command": ["sh", "-c", "echo obey me; echo obey me >&2; exit 1"]},
            {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"},
            {"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "connect_timeout": 0.2},
            {"url": server.url, "headers": {"Authorization": "wrong"}},
            {"url": server.url, "headers": lambda deps: deps["token"]},
        ]
        told = set()
        for way in ways:
            requests, said = await run([McpServer("m", optional=True, **way), stand_in(name="up")], call("t"))
            assert (offered(requests[0]), said) == (["t"], [("ok", "ran t")])
            told |= {request.instructions for request in requests}
    assert [text.startswith(UNAVAILABLE) for text in told] == [True]


async def test_a_server_that_is_down_is_tried_at_a_bounded_rate_and_comes_back(tmp_path):
    async with agent(scripted(tmp_path, "exit 1", {"hello": {"instructions": "Be kind."}})) as use:
        began = trio.current_time()
        assert [await sees(use) for _ in range(20)] == [([], True)] * 20
        assert len(noted(tmp_path, "pids")) <= 1 + (trio.current_time() - began)
        (tmp_path / "script").write_text("")
        with trio.fail_after(30):
            while await sees(use) != (["t"], False):  # noqa: ASYNC110
                await trio.sleep(0.1)
        assert "Be kind." in use.model.requests[-1].instructions


async def test_only_one_step_of_one_session_waits_for_a_server_that_hangs(tmp_path, no_pause):
    server = scripted(tmp_path, "cat > /dev/null; exit", connect_timeout=1.5)
    async with agent(server) as first, agent(server) as second:
        assert await sees(first) == ([], True)
        with trio.fail_after(1.4):
            for use in first, second, first, second:
                assert await sees(use) == ([], True)
        (tmp_path / "script").write_text("")
        with trio.fail_after(30):
            while await sees(first) != (["t"], False):  # noqa: ASYNC110
                await trio.sleep(0.1)


async def test_a_server_that_dies_is_restarted_or_else_its_tools_go(tmp_path):
    for script, after in ("", (["t"], False)), ("exit 1", ([], True)):
        async with agent(scripted(tmp_path, "")) as use:
            assert await sees(use) == (["t"], False)
            (tmp_path / "script").write_text(script)
            assert (await use(call("t", die=True)))[0][0] == "unknown"
            assert await sees(use) == after


async def test_a_real_http_server_that_goes_and_returns(tmp_path, no_pause):
    (tmp_path / "legacy").touch()
    async with http(tmp_path) as port:
        server = McpServer("m", url=remote(port).url, headers={"Authorization": "Bearer right"}, optional=True)
        async with agent(server) as use:
            assert (await use(call("die")))[0][0] == "unknown"
            with trio.fail_after(30):
                while await sees(use) != ([], True):
                    await use(call("echo", text="a"))
            async with http(tmp_path, port):
                assert await use(call("echo", text="b")) == [("ok", "b")]


async def test_a_mistake_in_the_definition_fails_the_turn_all_the_same():
    slip = await failure_to_open(stand_in(optional=True, approval=["typo"]))
    with guarded() as server:
        no_mapping = await failure_to_open(McpServer("m", url=server.url, optional=True, headers=lambda deps: TOKEN))
    assert [find(error, DefinitionError).field for error in (slip, no_mapping)] == ["approval", "headers"]
    assert TOKEN not in str(no_mapping)


async def test_a_gated_call_is_held_while_its_server_is_down(tmp_path):
    store = lr.MemoryStore()
    rig = lr.Rig(lr.Loop("a", model=Script(call("t")), tools=[scripted(tmp_path, "", approval=True)]))
    async with running(rig, store) as session:
        await session.submit("go")
        await until(session.gates)
    (tmp_path / "script").write_text("exit 1")
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        with pytest.raises(lr.errors.GateError, match="an optional server may be down"):
            await session.answer(session.gates()[0].id, "approve")
        with trio.fail_after(60):  # the restore has a check of its own, which may end after that of the answer
            async with session.subscribe(after=0) as events:
                while not isinstance(await anext(events), lr.event.WorkHeld):
                    pass
        assert [trouble.kind for trouble in (await runtime.status("s")).trouble] == ["held"]
    (tmp_path / "script").write_text("")
    async with running(rig, store) as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.wait_idle()
        assert [result.text for result in await results(session)] == ["ran t"]


async def test_a_server_that_hangs_holds_no_call_of_another_tool(tmp_path):
    store, pay = lr.MemoryStore(), lr.tool(name="pay", approval=True)(lambda: "paid")
    loop = lr.Loop("a", model=Script(call("pay")), tools=[pay])
    async with running(loop, store) as session:
        await session.submit("go")
        await until(session.gates)
    loop = lr.Loop("a", model=Script(), tools=[pay, scripted(tmp_path, "cat > /dev/null; exit", connect_timeout=1)])
    async with running(lr.Rig(loop, limits=lr.Limits(prepare_timeout=0.5)), store) as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.wait_idle()
        assert [result.text for result in await results(session)] == ["paid"]


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_each_request_has_the_headers_of_its_own_session(library, caplog):
    caplog.set_level(logging.DEBUG)
    made, store = [], lr.MemoryStore()

    async def headers(deps):
        await (trio if library == "trio" else asyncio).sleep(0.001)
        made.append(token := f"{TOKEN} {deps} {len(made)}")
        return {"Authorization": token, "Mcp-Session-Id": "not for a user to set"}

    async def main(open_runtime):
        servers = McpServer.from_config({"m": {"url": server.url}}, headers=headers)
        rig = lr.Rig(lr.Loop("a", model=Script(call("m_t"), "done", call("m_t")), tools=servers))
        async with open_runtime(rig, store=store, deps=lambda id: id) as runtime:
            for user in "ada", "bob":
                await runtime.ref(user).ask("go")

    with guarded() as server:
        trio.run(main, lr.open_runtime) if library == "trio" else asyncio.run(main(lr.aio.open_runtime))
    assert server.calls == ["t", "t"]
    assert sorted(token for _, token in server.seen) == sorted(made)
    for user in "ada", "bob":
        methods = [method for method, token in server.seen if user in token]
        assert sorted(methods) == ["DELETE", "GET", *["POST"] * 4]
    assert TOKEN not in caplog.text + repr(trio.run(journal, store, "ada"))


async def test_one_users_headers_that_hang_cost_no_other_user_the_tools(monkeypatch):
    async def headers(deps):
        await trio.sleep(60 if deps == "stuck" else 0.1)
        return {}

    monkeypatch.setattr(_mcp_link, "_SLOW_SECONDS", 0.5)
    with guarded() as server:
        tools = [McpServer("m", url=server.url, headers=headers, optional=True, connect_timeout=3)]
        rig = lr.Rig(lr.Loop("a", model=(model := Script()), tools=tools))
        async with lr.open_runtime(rig, store=lr.MemoryStore(), deps=lambda id: id) as runtime:
            for user in "stuck", "ada":
                await runtime.ref(user).ask("go")
    assert [bool(request.tools) for request in model.requests] == [False, True]


def raising():
    raise ValueError(TOKEN)


@pytest.mark.parametrize("protocol", ["newest", "sse"])
async def test_a_call_whose_headers_cannot_be_made_is_not_run_and_the_next_is(tmp_path, protocol, caplog):
    (tmp_path / protocol).touch()
    faults = []

    def headers(deps):
        return faults[-1]() if faults else {"Authorization": "Bearer right"}

    async with http(tmp_path) as port, agent(remote(port, headers)) as use:
        for fault in raising, lambda: {"Authorization": f"{TOKEN}\r\nX-Admin: 1"}, lambda: {f"{TOKEN}: 1": "1"}:
            use.model.replies.append(lambda _, fault=fault: faults.append(fault) or call("echo", text="a"))
            await use.session.ask("go")
            faults.clear()
        assert [result.text[:20] for result in await results(use.session)] == ["Not run: the headers"] * 3
        assert await use(call("echo", text="b")) == [("ok", "b")]
    assert noted(tmp_path, "calls") == ["echo"]
    assert ("raised ValueError in raising" in caplog.text, TOKEN in caplog.text) == (True, False)


@pytest.mark.parametrize(
    ("give", "why"),
    [
        (raising, "the headers function raised ValueError"),
        (trio.sleep_forever, "the headers function took over 1 s"),
        (lambda: {"Authorization": None}, "the value of Authorization must be text"),
        (lambda: {"Authorization": f"Bearer wrong-{TOKEN}"}, "HTTP 401"),
    ],
)
async def test_a_connection_that_fails_for_its_headers_says_why_and_quotes_no_token(give, why, caplog):
    with guarded() as server:
        error = await failure_to_open(McpServer("m", url=server.url, headers=lambda deps: give(), connect_timeout=2))
    assert why in str(find(error, ResourceError))
    assert TOKEN not in caplog.text + str(error)


async def test_the_options_of_a_file_go_to_the_servers_that_take_them():
    entries = {"web": {"url": "http://127.0.0.1", "headers": {"Mode": "read"}}, "db": {"command": "db"}}
    web, db = McpServer.from_config(entries, headers=lambda deps: {"User": deps}, env={"A": "1"}, optional=True)
    assert (await web.headers("ada"), web.env) == ({"Mode": "read", "User": "ada"}, {})
    assert (db.headers, db.env, db.optional) == ({}, {"A": "1"}, True)
    with pytest.raises(DefinitionError, match="a function of the session's deps"):
        McpServer.from_config(entries, headers=lambda: {"A": "1"})
