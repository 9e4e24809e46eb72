import pytest
import trio

import looprig_trio as lr
from looprig_trio.serve import bearer_token, create_app
from serve.helpers import TOKEN, Client, ids, listen, make_rig, problem, rig, serving
from support import names, until

BIG = "x" * 6_000_000  # in three events, more than the sockets' buffers hold


def requests_in_progress():
    tasks, count = [trio.lowlevel.current_root_task()], 0
    for task in tasks:
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        count += task.name == "looprig request"
    return count


async def test_a_stream_replays_follows_with_deltas_and_ends_after_the_stop(store):
    async with serving(make_rig(chunk=1), store) as http:
        await http.ask("first")
        await http.post("/sessions/s/shutdown")
        await http.ask("second")
        async with http.events() as events:
            frames = await events.until("TurnDone") + await events.until("TurnDone")
            await http.ask("y" * 100)
            await http.post("/sessions/s/shutdown")
            frames += await events.until()
        stored = await http.runtime.read_events("s")
    durable = [frame for frame in frames if "id" in frame]
    assert ids(frames) == [frame["data"]["seq"] for frame in durable] == [event.seq for event in stored]
    assert [frame["event"] for frame in durable] == [frame["data"]["type"] for frame in durable] == names(stored)
    assert names(stored).count("SessionStopped") == 2
    assert "".join(frame["data"]["text"] for frame in frames if "id" not in frame) == "got " + "y" * 100


async def test_a_stream_resumes_from_any_id_of_a_stopped_session():
    async with serving() as http:
        await http.ask("hi")
        await http.post("/sessions/s/shutdown")
        last = (await http.runtime.status("s")).last_seq
        for after in range(last + 1):
            for options in (
                {"headers": {"Last-Event-ID": str(after)}, "params": {"after": 1}},
                {"params": {"after": after}},
            ):
                async with http.events(**options) as events:
                    assert ids(await events.until()) == list(range(after + 1, last + 1))


async def test_a_stream_follows_another_owner_and_keeps_the_connection_alive(store):
    async with serving(store=store, keep_alive=0.05) as http, lr.open_runtime(rig, store=store) as other:
        session = await other.session("s")
        async with http.events() as events:
            frames = await events.until("keep-alive")
            assert (await http.head("/sessions/s/events")).status_code == 200
            await session.ask("hi")
            await session.shutdown()
            frames += await events.until()
        assert ids(frames) == [event.seq for event in await other.read_events("s")]


async def test_a_stream_goes_on_through_a_fault_and_gets_deltas_again(tmp_path):
    class Failing(lr.MemoryStore):
        broken = False

        async def append(self, *arguments, **options):
            if self.broken:
                self.broken = False
                raise lr.errors.StoreError("the disk is full")
            return await super().append(*arguments, **options)

    store = Failing()
    async with serving(make_rig(chunk=2), store, recover_every=0.05) as http:
        await http.submit(f"polite {tmp_path}/go")
        async with http.events() as events:
            frames = await events.until("ToolCallStarted")
            store.broken = True
            await http.submit("next")  # which faults the session, and is then given to its next owner
            frames += await events.until("LeaseFence")
            frames += await events.until("InputAccepted")
            (tmp_path / "go").touch()
            frames += await events.until("TurnDone")
    assert ids(frames) == list(range(1, ids(frames)[-1] + 1))
    assert "".join(frame["data"]["text"] for frame in frames if "id" not in frame) == "got released"


async def test_an_input_that_faults_each_owner_is_a_503():
    class Refusing(lr.MemoryStore):
        async def append(self, *arguments, **options):
            if "unstorable" in repr(arguments):
                raise lr.errors.StoreError("the disk is full")
            return await super().append(*arguments, **options)

    async with serving(store=Refusing()) as http:
        assert problem(await http.post("/sessions/s/inputs", json={"input": "unstorable"})) == (503, "session_faulted")
        assert (await http.ask("hi"))["text"] == "got hi"


async def test_a_failure_in_mid_stream_is_an_event_and_a_clean_end():
    class Unreadable(lr.MemoryStore):
        async def read(self, *arguments):
            raise OSError("a bad sector")

    async with serving(store=Unreadable()) as http:
        await http.ask("hi")
        for _ in "here", "stopped":
            async with http.events() as events:
                [frame] = await events.until()
            assert (frame["event"], frame["data"]["kind"], "id" in frame) == ("Problem", "replay_read", False)
            await http.post("/sessions/s/shutdown")


async def test_streams_of_clients_that_vanish_or_stall_are_let_go():
    async with serving(client_timeout=2) as http:
        await http.runtime.session("s")
        async with http.events() as events:
            await events.until("SessionStarted")
            assert requests_in_progress() == 1
        await until(lambda: not requests_in_progress())
        await (await http.runtime.session("s")).ask(BIG)
        async with http.raw("GET /sessions/s/events") as stalled:
            await stalled.receive_some(1)
            await until(lambda: not requests_in_progress())


@pytest.mark.parametrize("way_out", ["return", "cancel"])
async def test_leaving_the_runtime_ends_every_request_of_a_server_outside_it(way_out, tmp_path):
    store, ready, leave, left = lr.MemoryStore(), [], trio.Event(), trio.Event()
    host = trio.CancelScope()

    async def hosting():
        with host:
            async with lr.open_runtime(rig, store=store) as runtime:
                await (await runtime.session("big")).ask(BIG)
                ready.append(create_app(runtime, authorize=bearer_token(TOKEN), client_timeout=600))
                await leave.wait()
        left.set()

    async with lr.open_runtime(rig, store=store) as other, trio.open_nursery() as nursery:
        await other.session("theirs")
        nursery.start_soon(hosting)
        await until(lambda: ready)
        async with Client(await listen(nursery, ready[0])) as http:
            reply = await http.submit(f"polite {tmp_path}/go")
            async with (
                http.raw(f"GET {reply.path}") as waiting,
                http.raw("POST /sessions/s/inputs", "Content-Length: 99", body=b"{") as uploading,
                http.raw("GET /sessions/big/events") as stalled,
                http.events() as ours,
                http.events("theirs") as theirs,
            ):
                await stalled.receive_some(1)
                host.cancel() if way_out == "cancel" else leave.set()
                with trio.fail_after(60):
                    await left.wait()
                assert (await ours.until())[-1]["event"] == "SessionStopped"
                assert (await theirs.until())[-1]["event"] == "LoopStarted"
                for stream in waiting, uploading:
                    assert (await stream.receive_some()).startswith(b"HTTP/1.1 503")
            assert problem(await http.get("/sessions/s/status")) == (503, "session_closing")
        nursery.cancel_scope.cancel()


async def test_a_server_can_stop_while_the_runtime_goes_on():
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        await session.ask(BIG)
        async with trio.open_nursery() as clients:
            async with trio.open_nursery() as server:
                url = await listen(server, create_app(runtime, authorize=bearer_token(TOKEN), client_timeout=600))

                async def stall(task_status):
                    async with Client(url) as http, http.raw("GET /sessions/s/events") as stalled:
                        await stalled.receive_some(1)
                        await trio.sleep(0.5)
                        task_status.started()
                        await trio.sleep_forever()

                await clients.start(stall)
                server.cancel_scope.cancel()
            await until(lambda: not requests_in_progress())
            clients.cancel_scope.cancel()
        assert (await session.ask("still here")).text == "got still here"
