"""The broker, through a real agent with the official MCP client, and through its relay line by line."""

import json
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from support import journal, running, until

SOCKET, TOKEN = "LOOPRIG_BROKER_SOCKET", "LOOPRIG_BROKER_TOKEN"


async def work(request):
    task = request.messages[-1].text
    if task == "hang":
        await trio.sleep_forever()
    return "x" * 250_000 if task == "ramble" else f"did {task}"


WORKER = lr.Loop("worker", model=FunctionModel(work))


def start(task, agent="worker", **more):
    return ["start_agent", {"agent": agent, "task": task, **more}]


async def test_an_agent_delegates_over_mcp(vendor, caplog):
    store, rig = lr.MemoryStore(), vendor.rig(WORKER, cancel_timeout=60)

    async def use(*calls):
        return json.loads((await session.ask(f"mcp {json.dumps(calls)}")).text)

    async with running(rig, store) as session:
        (failed, a), (_, b), refused = await use(start("a"), start("b"), start("c", "coder"))
        assert (failed, json.loads(a)["response"], json.loads(b)["response"]) == (False, "did a", "did b")
        assert refused[0]
        [tools] = vendor.noted("tools")
        assert list(tools) == ["start_agent", "message_agent", "list_agents", "stop_agent"]
        assert tools["start_agent"]["properties"]["agent"]["enum"] == ["worker"]

        async with session.subscribe() as events:
            await session.submit(f"mcp {json.dumps([start('hang')])}")
            async for each in events:
                if isinstance(each, event.TurnStarted) and each.loop == "worker":
                    break
        await session.interrupt()
        await session.wait_idle()

        with pytest.raises(errors.TurnFailedError, match="exited with status 3"):
            await session.ask("crash")  # it logs its MCP servers
        assert "LOOPRIG_BROKER_TOKEN', value='<hidden>'" in caplog.text

    async with running(rig, store) as session:
        [(_, again)] = await use(["message_agent", {"agent_id": json.loads(a)["agent_id"], "message": "more"}])
        assert json.loads(again)["response"] == "did more"


class Holder:
    """An engine that gives the test its loop's MCP server, and ends the turn when told."""

    def __init__(self):
        self.servers, self.finish = {}, trio.Event()

    async def prompt(self, turn, emit):
        server = await turn.delegation_server()
        await turn.sending("chat")
        self.servers[turn.loop] = server
        await self.finish.wait()
        return lr.ModelResponse("done")


@asynccontextmanager
async def held(*names, store=None, **limits):
    """A session in which each of the foreign loops `names` is in a turn."""
    holder = Holder()
    loops = [lr.ForeignLoop(name, engine="e", delegates=["worker"]) for name in names]
    async with running(lr.Rig(*loops, WORKER, engines={"e": holder}, limits=lr.Limits(**limits)), store) as session:
        for name in names:
            await session.submit("go", loop=name)
        await until(lambda: len(holder.servers) == len(names))
        yield session, holder


class Client:
    def __init__(self, process):
        self.process, self._buffer = process, b""

    async def send(self, *messages):
        await self.process.stdin.send_all("".join(json.dumps(message) + "\n" for message in messages).encode())

    async def receive(self):
        """`None` once the relay has ended."""
        with trio.fail_after(60):
            while b"\n" not in self._buffer:
                if not (more := await self.process.stdout.receive_some()):
                    return None
                self._buffer += more
        line, self._buffer = self._buffer.split(b"\n", 1)
        return json.loads(line)

    async def ask(self, message):
        await self.send(message)
        return await self.receive()

    async def use(self, name, arguments):
        return outcome(await self.ask(request(0, name, arguments)))


PING = {"id": "ping", "method": "ping"}


def request(id, name, arguments):
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


def outcome(answer):
    text = answer["result"]["content"][0]["text"]
    return text if answer["result"]["isError"] else json.loads(text)


@asynccontextmanager
async def connected(server, **env):
    command, given = server
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await trio.lowlevel.open_process(command, env={**given, **env}, **pipes)
    try:
        yield Client(process)
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdio.aclose()


async def test_a_loop_reaches_only_its_own_children():
    async with held("one", "two") as (_, holder):
        async with connected(holder.servers["one"]) as one, connected(holder.servers["two"]) as two:
            child = (await one.use(*start("a")))["agent_id"]
            assert (await two.use("list_agents", {}))["agents"] == []
            assert "loop_not_found" in await two.use("stop_agent", {"agent_id": child})
            assert "loop_not_found" in await two.use("message_agent", {"agent_id": child, "message": "hi"})
            assert "worker" in await two.use(*start("a", "one"))
        async with connected(holder.servers["one"], **{TOKEN: "wrong"}) as stranger:
            assert await stranger.receive() is None


async def test_it_is_private_starts_on_need_and_leaves_nothing(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", short)
        holder, store = Holder(), lr.MemoryStore()
        holder.finish.set()
        loops = lr.ForeignLoop("alone", engine="e"), lr.ForeignLoop("boss", engine="e", delegates=["alone"])
        async with running(lr.Rig(*loops, engines={"e": holder}), store) as session:
            await session.ask("go")
            assert (holder.servers, list(Path(short).iterdir())) == ({"alone": None}, [])
            await session.ask("go", loop="boss")
            [directory] = Path(short).iterdir()
            assert directory.stat().st_mode & 0o777 == 0o700
        assert list(Path(short).iterdir()) == []
    command, env = holder.servers["boss"]
    assert env[TOKEN] not in repr(command) + repr(await journal(store))


async def test_a_long_temporary_directory(tmp_path, monkeypatch):
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    async with held("boss") as (_, holder), connected(holder.servers["boss"]) as client:
        assert (await client.use(*start("a")))["response"] == "did a"
    assert not Path(holder.servers["boss"][1][SOCKET]).parent.exists()


async def test_bad_calls_are_refused():
    async with held("boss", input_bytes=1000) as (session, holder):
        server = holder.servers["boss"]
        async with connected(server) as client:
            assert "Invalid arguments" in await client.use("start_agent", {"agent": "worker"})
            assert "the limit is 1,000" in await client.use(*start("x" * 1000))
            assert (await client.ask(request(1, "rm", {})))["error"]["code"] == -32602
            assert (await client.ask(request(1, "list_agents", [1])))["error"]["code"] == -32602
            assert (await client.ask({"id": 1, "method": "prompts/list"}))["error"]["code"] == -32601
            assert "not JSON-RPC" in (await client.ask("hello"))["error"]["message"]
            assert await client.receive() is None
        async with connected(server) as client:
            assert "a line of more than" in (await client.ask("x" * (2**20 + 1000)))["error"]["message"]
        holder.finish.set()
        await session.wait_idle()
        async with connected(server) as client:
            assert "only during your turn" in await client.use(*start("a"))


async def test_concurrency_is_bounded_and_a_cancelled_call_frees_its_place():
    async with held("boss") as (session, holder), connected(holder.servers["boss"]) as client:
        await client.send(*[request(n, *start("hang")) for n in range(1, 17)], PING)
        await client.receive()
        assert "16 of your calls are running" in await client.use("list_agents", {})
        await client.send({"method": "notifications/cancelled", "params": {"requestId": 1}}, PING)
        assert (await client.receive())["id"] == "ping"
        assert "agents" in await client.use("list_agents", {})
        await session.shutdown()
        answers = [await client.receive() for _ in range(15)]
        assert {answer["id"] for answer in answers} == set(range(2, 17))
        assert all("stopping" in outcome(answer) for answer in answers)
        assert await client.receive() is None


async def test_the_rate_is_bounded(mock_clock):
    mock_clock.rate = 1
    async with held("boss") as (_, holder), connected(holder.servers["boss"]) as client:
        mock_clock.rate = 0
        for _ in range(64):
            assert "agents" in await client.use("list_agents", {})
        assert "slow down" in await client.use("list_agents", {})
        mock_clock.jump(1.1)
        assert "agents" in await client.use("list_agents", {})
        mock_clock.rate = 1


async def test_connections_are_bounded():
    async with held("boss") as (_, holder):
        server = holder.servers["boss"]
        async with connected(server) as a, connected(server) as b, connected(server) as c, connected(server) as d:
            assert all([await client.ask(PING) for client in (a, b, c, d)])
            async with connected(server) as fifth:
                assert await fifth.receive() is None


async def test_call_ids_stay_unique_over_a_retry_in_a_later_life():
    store, children = lr.MemoryStore(), []
    async with held("boss", store=store) as (_, holder), connected(holder.servers["boss"]) as client:
        children.append(await client.use(*start("a")))
    first = next(each for each in await journal(store) if isinstance(each, event.InputAccepted))
    holder = Holder()
    rig = lr.Rig(lr.ForeignLoop("boss", engine="e", delegates=["worker"]), WORKER, engines={"e": holder})
    async with running(rig, store) as session:
        await session.ticket(first.input_id).retry()
        await until(lambda: holder.servers)
        async with connected(holder.servers["boss"]) as client:
            children.append(await client.use(*start("b")))
    assert [child["response"] for child in children] == ["did a", "did b"]


async def test_collab_broker_times_out_on_a_client_that_has_stopped_reading():
    store, shutdown = lr.MemoryStore(), lr.ShutdownTimeouts(collab_broker=0.1)
    async with held("boss", store=store, shutdown=shutdown) as (session, holder):
        server = holder.servers["boss"]
        async with connected(server) as client, session.subscribe() as events:
            await client.send(*[request(n, *start("ramble")) for n in range(16)])
            done = 0
            async for each in events:
                if (done := done + isinstance(each, event.TurnDone)) == 4:  # more than a socket and a pipe hold
                    break
            with pytest.raises(errors.SessionError) as caught:
                await session.shutdown()
    timeout = caught.value.cause
    assert isinstance(timeout, errors.ShutdownCleanupTimeoutError)
    assert (timeout.phase, timeout.stragglers) == ("collab_broker", ("broker connection of loop 'boss'",))
    assert not Path(holder.servers["boss"][1][SOCKET]).parent.exists()
    assert isinstance((await journal(store))[-1], event.SessionStopped)
