import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
import trio

import looprig_trio as lr
from looprig_trio.errors import DefinitionError, ResourceError, find
from looprig_trio.tools import McpServer
from support import Script, call, results, running, until
from tools.mcp_kit import SERVER, agent, failure_to_open, http, noted, remote, stdio


@pytest.fixture(params=["stdio", "newest", "legacy", "sse"])
async def connect(request, tmp_path):
    if request.param == "stdio":
        yield lambda **options: stdio(tmp_path, **options)
        return
    (tmp_path / request.param).touch()
    async with http(tmp_path) as port:
        yield lambda **options: remote(port, **options)


async def test_listing_results_errors_and_cancellation(connect, tmp_path):
    async with agent(connect()) as use:
        assert await use(call("echo", text="é\n"), call("fail"), call("picture")) == [
            ("ok", "é\n"),
            ("error", "no such city"),
            ("ok", "[image/svg+xml content left out]"),
        ]
        assert (await results(use.session))[-1].content[1] == lr.Image(b"png", "image/png")
        assert await use(call("data", text="Mild."), call("data", text='{"degrees":21}')) == [
            ("ok", 'Mild.\n{"degrees": 21}'),
            ("ok", '{"degrees":21}'),
        ]
        refused, odd, big = await use(
            call("refuse"), call("echo", text="\ud800"), call("echo", text="x", times=3 << 20)
        )
        assert (refused[0], "city is required" in refused[1]) == ("error", True)
        assert (odd[0], "surrogate" in odd[1]) == ("error", True)
        assert (big[0], "truncated from 3,145,728" in big[1]) == ("ok", True)

        *_, dotted, plain, long = names = [tool.name for tool in use.model.requests[0].tools]
        assert (len(set(names)), plain) == (12, "a_b")
        said = await use(call(dotted), call(plain), call(long))
        assert [text.split()[0] for _, text in said] == ["a.b", "a_b", "é" * 80]

        await use(call("echo", add="late"))
        with trio.fail_after(30):  # over HTTP, the news comes on a stream of its own
            while (await use(call("late")))[0][0] != "ok":  # noqa: ASYNC110
                await trio.sleep(0.05)

        use.model.replies.append(call("hang"))
        await use.session.submit("go")
        await until(lambda: "hang" in noted(tmp_path, "calls"))
        await use.session.interrupt()
        await until_no_handlers(use)


async def until_no_handlers(use):
    with trio.fail_after(30):
        while await use(call("hanging")) != [("ok", "0")]:  # noqa: ASYNC110
            await trio.sleep(0.05)


async def test_fifty_cancelled_calls_leave_no_handlers(connect, tmp_path):
    async with agent(connect(), parallel_tool_calls=50) as use:
        use.model.replies.append([call("hang") for _ in range(50)])
        await use.session.submit("go")
        await until(lambda: len(noted(tmp_path, "calls")) == 50, 90)
        await use.session.interrupt()
        assert [result.status for result in await results(use.session)] == ["unknown"] * 50
        await until_no_handlers(use)
    assert noted(tmp_path, "calls").count("hang") == 50
    assert len(noted(tmp_path, "pids")) == 1


async def test_a_call_that_times_out_is_unknown_and_the_connection_goes_on(tmp_path):
    async with agent(stdio(tmp_path, timeout=0.5)) as use:
        [(status, text)] = await use(call("hang"))
        assert (status, "timed out" in text) == ("unknown", True)
        await until_no_handlers(use)
    assert len(noted(tmp_path, "pids")) == 1


async def test_a_restart_does_not_count_against_the_timeout_of_a_call(tmp_path):
    slow = ["sh", "-c", 'test -e "$3/pids" && sleep 2; exec "$@"', "sh", *SERVER, str(tmp_path)]
    async with agent(McpServer("local", command=slow, timeout=2, connect_timeout=90)) as use:
        await use(call("die"))
        assert await use(call("echo", text="a")) == [("ok", "a")]


async def test_a_gated_call_is_sent_once_by_the_session_that_is_restored(tmp_path, alive):
    server, store = stdio(tmp_path, approval=True), lr.MemoryStore()
    rig = lr.Rig(lr.Loop("a", model=Script(call("echo", text="a")), tools=[server]))
    async with running(rig, store) as session:
        await session.submit("go")
        await until(session.gates, 90)
    assert (noted(tmp_path, "calls"), alive(noted(tmp_path, "pids")[0])) == ([], False)
    async with running(rig, store) as session, session.subscribe() as events:
        await session.answer(session.gates()[0].id, "approve")
        await session.wait_idle()
        assert [result.text for result in await results(session)] == ["a"]
        await session.shutdown()
        assert [event.text async for event in events if isinstance(event, lr.event.ToolProgress)] == ["1 of 2"]
    assert noted(tmp_path, "calls") == ["echo"]


async def test_a_server_that_dies_is_restarted_and_the_lost_call_is_not_resent(tmp_path, alive):
    launcher = tmp_path / "launcher"
    launcher.write_text('sleep 120 & echo $! >> "$3/pids"; exec "$@"')  # the grandchild keeps the pipes open
    async with agent(
        McpServer("local", command=["sh", str(launcher), *SERVER, str(tmp_path)], connect_timeout=90)
    ) as use:
        assert [status for status, _ in await use(call("hang"), call("die"))] == ["unknown", "unknown"]
        assert await use(call("echo", text="a"), call("echo", text="b")) == [("ok", "a"), ("ok", "b")]
        assert [alive(pid) for pid in noted(tmp_path, "pids")] == [False, False, True, True]
        assert noted(tmp_path, "calls").count("die") == 1

        grandchild, idle = noted(tmp_path, "pids")[2:]
        os.kill(int(idle), signal.SIGKILL)
        await until(lambda: not alive(grandchild))
        assert await use(call("echo", text="c")) == [("ok", "c")]

        launcher.write_text("exit 1")
        await use(call("die"))
        assert await use(call("echo", text="c")) == [("error", "Not run: the MCP server 'local' cannot be reached.")]


@pytest.mark.parametrize("protocol", ["newest", "legacy", "sse"])
async def test_an_http_server_that_fails_dies_and_returns(tmp_path, protocol):
    (tmp_path / protocol).touch()
    async with AsyncExitStack() as first, agent(remote(port := await first.enter_async_context(http(tmp_path)))) as use:
        assert await use(call("echo", text="a")) == [("ok", "a")]
        for code, expected in (502, "unknown"), (403, "error"):
            (tmp_path / "status").write_text(str(code))
            [(status, text)] = await use(call("echo", text="a"))
            assert (status, f"HTTP {code}" in text) == (expected, True)
        (tmp_path / "status").unlink()
        assert (await use(call("die")))[0][0] == "unknown"
        await first.aclose()  # a process that is still dying accepts a connection, and that call is unknown too
        assert await use(call("echo", text="b")) == [("error", "Not run: the MCP server 'remote' cannot be reached.")]
        async with http(tmp_path, port):
            assert await use(call("echo", text="c")) == [("ok", "c")]
    assert noted(tmp_path, "calls") == ["echo", "die", "echo"]


async def test_a_401_is_one_error_and_a_frozen_server_does_not_hold_up_shutdown(tmp_path):
    (tmp_path / "legacy").touch()
    async with http(tmp_path) as port:
        error = find(await failure_to_open(remote(port, {"Authorization": "Bearer wrong"})), ResourceError)
        assert error.key == "remote"
        assert "HTTP 401" in str(error)
        assert "wrong" not in str(error)

        async def fail_in_the_block():
            # Less than the 5 s for which the SDK would wait to send a cancellation.
            async with agent(remote(port), shutdown=lr.ShutdownTimeouts(loop_drain=4)) as use:
                use.model.replies.append([call("hang") for _ in range(3)])
                await use.session.submit("go")
                await until(lambda: len(noted(tmp_path, "calls")) == 3)
                os.kill(int(noted(tmp_path, "pids")[0]), signal.SIGSTOP)
                raise KeyError("mine")

        with pytest.raises(KeyError) as caught:
            await fail_in_the_block()
        assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["/no/such/program"], "FileNotFoundError"),
        (["sh", "-c", "echo TOKEN is not set >&2; exit 1"], "exited with status 1"),
        (["sh", "-c", "cat > /dev/null"], "connect_timeout"),
    ],
)
async def test_a_server_that_cannot_start_is_named(command, why):
    server = McpServer("broken", command=command, connect_timeout=0.3 if why == "connect_timeout" else 60)
    error = await failure_to_open(server)
    assert find(error, ResourceError).key == "broken"
    assert why in str(error)


async def test_two_servers_approval_per_tool_and_no_process_left(tmp_path, monkeypatch, alive):
    monkeypatch.setenv("SECRET_KEY", "hunter2")
    first = stdio(tmp_path, only=["echo", "spawn"], approval=["spawn"], env={"GIVEN": "yes"})
    async with agent(first, stdio(tmp_path, "other", only=["echo"], prefix="other_")) as use:
        use.model.replies.append([call("spawn"), call("echo", text="a"), call("other_echo", text="b")])
        ticket = await use.session.submit("go")
        await until(lambda: noted(tmp_path, "calls") == ["echo", "echo"], 90)
        [gate] = use.session.gates()
        await use.session.answer(gate.id, "approve")
        await ticket.reply()
        assert [result.text for result in await results(use.session)] == ["spawn yes None", "a", "b"]
        assert [tool.name for tool in use.model.requests[0].tools] == ["echo", "spawn", "other_echo"]
        assert [alive(pid) for pid in noted(tmp_path, "pids")] == [True] * 3
    assert not any(map(alive, noted(tmp_path, "pids")))


async def test_clashes_and_unknown_names_are_errors(tmp_path):
    async with http(tmp_path) as port:
        assert "two tools named 'echo'" in str(await failure_to_open(remote(port), remote(port)))
        assert find(await failure_to_open(remote(port, approval=["ecko"])), DefinitionError).field == "approval"


async def test_shutdown_in_the_handshake_stops_many_stubborn_servers(tmp_path, alive):
    script = "trap '' TERM; sleep 120 & echo $$ $! >> pids; wait"
    servers = [McpServer(f"s{n}", command=["sh", "-c", script], cwd=tmp_path) for n in range(6)]
    loops = [lr.Loop(server.name, model=Script(), tools=[server]) for server in servers]
    async with running(lr.Rig(*loops)) as session:
        for loop in loops:
            await session.submit("go", loop=loop.name)
        await until(lambda: len(noted(tmp_path, "pids")) == 12)
    assert not any(map(alive, noted(tmp_path, "pids")))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({}, "command"),
        ({"command": "python server.py"}, "command"),
        ({"url": "localhost"}, "url"),
        ({"url": "http://localhost", "headers": {"a": "secret\n"}}, "headers"),
        ({"command": ["x"], "approval": "delete"}, "approval"),
        ({"command": ["x"], "env": {"KEY": None}}, "env"),
    ],
)
def test_a_wrong_definition_names_its_field(options, field):
    with pytest.raises(DefinitionError) as caught:
        McpServer("s", **options)
    assert caught.value.field == field


def test_the_sdk_is_not_imported_until_it_is_used():
    code = "import sys, looprig_trio.tools.mcp; assert not {'mcp', 'anyio', 'httpx2', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
