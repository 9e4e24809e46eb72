"""The app, mounted in FastAPI under a real uvicorn."""

import re
import signal
from contextlib import asynccontextmanager

import pytest
import trio

import looprig_trio as lr
from serve.helpers import Client, Server, ids, problem

RUN = {"threadId": "s", "runId": "r", "state": {}, "tools": [], "context": [], "forwardedProps": {}}


@asynccontextmanager
async def site(directory, *options):
    with Server(directory, "-m", "uvicorn", "serve.fastapi_site:app", "--port", "0", *options) as server:
        with trio.fail_after(60):
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", server.log)):
                assert server.poll() is None, server.log
                await trio.sleep(0.02)
        async with Client(f"{found[0]}/agent") as client:
            yield server, client
        assert "Traceback" not in server.log, server.log
        assert "ERROR" not in server.log, server.log


async def until_requests(client, count):
    with trio.fail_after(10):
        while await client.read(client.base_url.join("/requests")) != count:  # noqa: ASYNC110
            await trio.sleep(0.02)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
async def test_routes_streams_and_disconnects(tmp_path, loop):
    async with site(tmp_path, "--loop", loop) as (_, client):
        assert (await client.ask("hi"))["text"] == "got hi"
        assert problem(await client.get("/health", headers={"Authorization": "no"})) == (401, "unauthorized")
        assert problem(await client.post("/sessions/s/inputs", json={"input": "forbidden"})) == (403, "forbidden")
        assert problem(await client.post("/sessions/s/inputs", json={"input": "x" * 10**6})) == (413, "input_too_large")
        assert problem(await client.get("/nothing")) == (404, "not_found")

        reply = await client.submit("gated")
        async with client.events() as frames:
            gate = (await frames.until("GateOpened"))[-1]["data"]["gate"]["id"]
            async with client.raw(f"GET {reply.path}?wait=300"):
                await until_requests(client, 2)
            await until_requests(client, 1)
            await client.post(f"/sessions/s/gates/{gate}", json={"decision": "approve"})
            await frames.until("TurnDone")
        await until_requests(client, 0)
        assert (await client.read(reply))["text"] == "got allowed"

        for route, body in [
            ("fork", {"id": "copy"}),
            ("values", {"values": {"a": 1}}),
            ("schedule", {"name": "n", "input": "hi", "cron": "0 0 1 6 *"}),
            ("unschedule", {"name": "n"}),
            ("read-token", {}),
            ("interrupt", {}),
        ]:
            assert (await client.post(f"/sessions/s/{route}", json=body)).is_success, route
        for path in "/sessions", "/sessions/copy/history", "/sessions/copy/timeline":
            assert (await client.get(path)).is_success, path
        run = RUN | {"messages": [{"id": "m", "role": "user", "content": "hello"}]}
        assert "RUN_FINISHED" in (await client.post("/sessions/s/ag-ui", json=run)).text
        async with client.events() as frames:
            assert (await client.post("/sessions/s/shutdown")).json()["report"]["reason"] == "shutdown"
            seen = await frames.until()
        assert seen[-1]["event"] == "SessionStopped"
        assert ids(seen) == sorted(set(ids(seen)))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_ends_streams_and_waits_and_then_the_sessions(tmp_path, signum):
    async with site(tmp_path) as (server, client), trio.open_nursery() as nursery:

        async def wait_for(reply):
            assert problem(await client.get(reply, params={"wait": 300})) == (503, "session_closing")

        nursery.start_soon(wait_for, await client.submit("gated", id="parked"))
        await client.submit("slow")
        async with client.events() as frames:
            await frames.until("ToolCallStarted")
            await until_requests(client, 2)
            server.send_signal(signum)
            await frames.until()
        await server.status()
    async with lr.connect(tmp_path / "site.db") as store:
        events = await store.read_events("s")
        assert [event.result.text for event in events if isinstance(event, lr.event.ToolCallCompleted)] == ["slept"]
        assert isinstance(events[-1], lr.event.SessionStopped)
        assert [status.holder for status in await store.list_sessions()] == [None, None]
