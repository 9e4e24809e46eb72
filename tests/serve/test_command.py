import re
import socket

import pytest
import trio

from serve.helpers import TOKEN, Client, Server, problem, read_all
from support import until


def looprig_serve(directory, rig="serve.helpers:rig", *options, **settings):
    main = "from looprig_trio._cli import main; main()"
    return Server(directory, "-c", main, "serve", rig, "--store", "s.db", "--port", "0", *options, **settings)


@pytest.mark.parametrize("tool", ["polite", "shielded", "blocking"])
async def test_one_sigterm_ends_the_process_and_the_next_start_resumes_unasked(tmp_path, tool):
    started = tmp_path / "go.started"
    with looprig_serve(tmp_path, "serve.helpers:" + ("rig" if tool == "polite" else "hasty")) as first:
        async with Client(await first.url()) as http:
            await http.ask("hi")
            async with http.events() as events, http.raw("POST /sessions/s/inputs", "Content-Length: 9"):
                body = b'{"input": "%s go"}' % tool.encode()
                async with http.raw("POST /sessions/s/inputs", f"Content-Length: {len(body)}", body=body):
                    await until(started.exists)
                first.terminate()
                if tool != "blocking":
                    stopped = (await events.until())[-1]
                    assert (stopped["event"], stopped["data"]["reason"]) == ("SessionStopped", "signal")
                assert await first.status() == 143
        assert first.log == "" if tool == "polite" else f"still running: tool '{tool}'" in first.log
    started.unlink()
    (tmp_path / "go").touch()
    with looprig_serve(tmp_path) as second:
        await until(started.exists, 60)
        async with Client(await second.url()) as http, http.events() as events:
            await events.until("TurnDone")
            assert (await events.until("TurnDone"))[-1]["data"]["text"] == "got released"


async def test_grace_lets_a_tool_finish_while_new_work_is_503_and_no_client_holds_up_the_exit(tmp_path):
    with looprig_serve(tmp_path, "serve.helpers:rig", "--grace", "600") as server:
        async with Client(await server.url()) as http:
            reply = await http.submit("x" * 12_000_000, "big")
            await http.submit("polite go")
            await until((tmp_path / "go.started").exists)
            async with (
                http.raw("GET /sessions/big/events") as stalled,
                http.raw(f"GET {reply.path}") as also_stalled,
                await trio.open_tcp_stream(http.base_url.host, http.base_url.port),
                http.events() as events,
            ):
                await stalled.receive_some(1)
                await also_stalled.receive_some(1)
                server.terminate()
                while (health := await http.get("/health")).status_code == 200:  # noqa: ASYNC110
                    await trio.sleep(0.01)
                assert problem(health) == (503, "session_closing")
                assert problem(await http.post("/sessions/s/inputs", json={"input": "x"})) == (503, "session_closing")
                (tmp_path / "go").touch()
                *_, result, stopped = await events.until()
                assert (result["data"]["result"]["status"], stopped["event"]) == ("ok", "SessionStopped")
                assert (await server.status(), server.log) == (143, "")


async def test_a_request_that_breaks_hypercorn_costs_only_its_own_connection(tmp_path):
    with looprig_serve(tmp_path) as server:
        async with Client(await server.url()) as http:
            await http.ask("hi")
            async with http.events() as events:
                await events.until("TurnDone")
                async with http.raw("GET /health", "Upgrade: h2c", "HTTP2-Settings: x") as malformed:
                    await read_all(malformed)
                await until(lambda: server.log.endswith("\n"))
                await http.ask("again")
                assert (await events.until("TurnDone"))[-1]["data"]["text"] == "got again"
    [line] = server.log.splitlines()
    assert "a connection was closed" in line
    assert TOKEN not in line


async def test_the_log_passes_no_command_to_a_terminal(tmp_path):
    with looprig_serve(tmp_path) as server:
        async with Client(await server.url()) as http:
            await http.ask("crash \x1b[2J")
    assert "ValueError: \\x1b[2J" in server.log
    assert "\x1b" not in server.log


async def test_a_token_is_made_and_printed_and_idle_sessions_are_let_go(tmp_path):
    with looprig_serve(tmp_path, "serve.helpers:rig", "--idle-timeout", "0.2", token="") as server:
        async with Client(await server.url()) as http:
            assert problem(await http.get("/sessions")) == (401, "unauthorized")
            http.headers["Authorization"] = "Bearer " + re.search(r"LOOPRIG_TOKEN=(\S{40,})", server.output)[1]
            assert (await http.ask("environ LOOPRIG_TOKEN"))["text"] == "got unset"
            async with http.events() as events:
                assert (await events.until())[-1]["data"]["reason"] == "idle"


@pytest.mark.parametrize(
    ("rig", "words"), [("serve.helpers:rig", "already in use"), ("nowhere:rig", "nowhere"), ("json:loads", "not a Rig")]
)
async def test_a_port_in_use_or_a_bad_rig_is_one_line(tmp_path, rig, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with looprig_serve(tmp_path, rig, "--port", str(taken.getsockname()[1])) as server:
            assert await server.status() == 1
    [line] = server.log.splitlines()
    assert words in line
    assert not (tmp_path / "s.db").exists()


async def test_deps_and_origins_reach_the_app(tmp_path):
    options = "--deps", "serve.desk:deps", "--cors-origin", "http://localhost:3000"
    with looprig_serve(tmp_path, "serve.desk:rig", *options) as server:
        async with Client(await server.url()) as http:
            assert (await http.ask("whose"))["text"] == "got deps of s"
            health = await http.get("/health", headers={"Origin": "http://localhost:3000"})
            assert health.headers["access-control-allow-origin"] == "http://localhost:3000"


async def test_a_rig_for_asyncio_is_served_and_a_tool_that_never_stops_does_not_hold_up_the_exit(tmp_path):
    with looprig_serve(tmp_path, "serve.asyncio_desk:rig", "--asyncio", "--deps", "serve.asyncio_desk:deps") as server:
        async with Client(await server.url()) as http:
            assert (await http.ask("whose"))["text"] == "deps of s"
            async with http.events() as events:
                await events.until("TurnDone")
                await http.submit("stubborn")
                await events.until("ToolCallStarted")
                await http.get("/health")
                server.terminate()
                assert (await events.until())[-1]["data"]["reason"] == "signal"
        assert await server.status() == 143
    assert "tool 'stubborn'" in server.log


@pytest.mark.parametrize(("own", "threshold"), [("", "50000"), ("gc.set_threshold(123)", "123")])
async def test_it_raises_the_garbage_collectors_threshold_unless_the_rigs_module_sets_one(tmp_path, own, threshold):
    (tmp_path / "tuned.py").write_text(
        f"import gc, looprig_trio as lr\n{own}\n"
        "async def threshold(input, ctx): return str(gc.get_threshold()[0])\n"
        "rig = lr.Rig(lr.Workflow('threshold', threshold))"
    )
    with looprig_serve(tmp_path, "tuned:rig") as server:
        async with Client(await server.url()) as http:
            assert (await http.ask("hi"))["text"] == threshold
