"""One session's trouble is its own."""

import logging
import threading
from collections import Counter

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel
from support import Script, call, results, running


@pytest.mark.parametrize("innocents_use", ["the model", "a tool", "the same tool"])
@pytest.mark.parametrize("guilty", ["asks again", "checks first", "delegates", "is the model", "varies"])
async def test_the_session_that_kills_the_process_is_stopped_and_the_others_finish(
    guilty, innocents_use, autojump_clock
):
    store, kills, ids = FaultyStore(script={}), [], [*(f"s{number}" for number in range(8)), "s4 guilty"]

    async def kill():
        await trio.sleep(1)
        kills.append(1)
        store.crash()
        await trio.sleep_forever()

    async def work(ctx: lr.ToolContext, deadly: int = 0) -> str:
        await (kill() if deadly else trio.sleep(3))
        return "done"

    async def model(request):
        last = request.messages[-1]
        if "guilty" not in request.session_id:
            if innocents_use == "the model":
                await trio.sleep(3)
            elif getattr(last, "status", None) != "ok":
                return call("work" if innocents_use == "the same tool" else "other")
            return "fine"
        if guilty == "is the model":
            await kill()
        if guilty == "delegates" and request.loop == "main":
            return call("start_agent", agent="child", task="go")
        if guilty == "checks first" and getattr(last, "status", None) == "unknown":
            return call("other")
        return call("work", deadly=len(request.messages) if guilty == "varies" else 1)

    tools = [lr.tool(work), lr.tool(name="other")(work)]
    loops = [lr.Loop(name, model=FunctionModel(model), tools=tools, delegates=["child"]) for name in ("main", "child")]
    rig = lr.Rig(*loops, limits=lr.Limits(steps_per_turn=12))

    async def life():
        async with lr.open_runtime(rig, store=store) as runtime:
            tickets = [await runtime.ref(id).submit("go", key="k") for id in ids]
            ends = Counter()
            for id, ticket in zip(ids, tickets, strict=True):
                try:
                    ends[(await ticket.reply()).text] += 1
                except errors.TurnFailedError:
                    failures = [each for each in await runtime.read_events(id) if isinstance(each, event.TurnFailed)]
                    ends[f"{id}: {failures[0].reason}"] += 1
            return ends

    assert await store.survive(life) == {"fine": 8, "s4 guilty: crash_limit": 1}
    assert len(kills) == (5 if guilty == "varies" else 3)


async def test_a_timeout_measures_a_plain_function_and_not_its_wait_for_a_thread(mock_clock):
    entered, go = threading.Event(), threading.Event()

    def hog() -> str:
        entered.set()
        go.wait(30)
        return "done"

    tools = [lr.tool(hog), lr.tool(timeout=5, name="quick")(lambda: "done")]
    rig = lr.Rig(
        lr.Loop("main", model=Script([call("hog")], [call("quick")]), tools=tools), limits=lr.Limits(tool_threads=1)
    )
    async with lr.open_runtime(rig, store=lr.MemoryStore(), lease_ttl=1000) as runtime:
        await runtime.ref("hog").submit("go")
        await trio.to_thread.run_sync(entered.wait)
        session = await runtime.session("quick")
        await session.submit("go")
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(100)
        await trio.testing.wait_all_tasks_blocked()
        go.set()
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["ok"]


async def test_sessions_that_cannot_open_hold_up_no_others_and_are_tried_less_and_less(autojump_clock):
    store, ids, resumed, tries = lr.MemoryStore(), [f"s{number:02}" for number in range(60)], {}, Counter()
    bad = set(ids[:40])

    async def deps(id):
        tries[id] += 1
        if id in bad:
            await trio.sleep_forever()

    def model(request):
        resumed[request.session_id] = trio.current_time()
        return "done"

    async with lr.open_runtime(
        lr.Rig(lr.Loop("m", model=FunctionModel(lambda _: trio.sleep_forever()))), store=store
    ) as runtime:
        for id in ids:
            await runtime.ref(id).submit("go")
    rig = lr.Rig(lr.Loop("m", model=FunctionModel(model)), limits=lr.Limits(deps_timeout=10))
    async with lr.open_runtime(rig, store=store, deps=deps, recover_every=1) as runtime:
        await trio.sleep(5)
        assert set(resumed) == set(ids) - bad
        await trio.sleep(300)
        assert tries["s00"] <= 9
        assert "deps_timeout" in (await runtime.status("s00")).open_error
        bad.clear()
        await trio.sleep(320)
        assert (set(resumed), (await runtime.status("s00")).open_error) == (set(ids), None)


async def test_recover_makes_up_its_limit_from_those_that_open(autojump_clock):
    store, rig = lr.MemoryStore(), lr.Rig(lr.Loop("m", model=FunctionModel(lambda _: trio.sleep_forever())))
    async with lr.open_runtime(rig, store=store) as runtime:
        for id in "abcde":
            await runtime.ref(id).submit("go")
    async with lr.open_runtime(rig, store=store, deps=lambda id: 1 / (id > "b")) as runtime:
        assert [session.id for session in await runtime.recover(2)] == ["c", "d"]
        assert (await runtime.status("a")).open_error == "ZeroDivisionError"


async def test_an_input_of_too_many_parts_is_refused():
    async with running(lr.Rig(lr.Loop("m", model=Script()), limits=lr.Limits(input_parts=3))) as session:
        await session.ask(["a"] * 3)
        for parts in ["a"] * 4, lr.UserMessage(["a"] * 4), iter("abcd"):
            with pytest.raises(errors.InputTooLargeError, match=r"4 parts.*input_parts"):
                await session.submit(parts)


async def test_trouble_is_logged_by_session_with_nobodys_text_and_thinned_in_a_storm(autojump_clock, caplog):
    def model(request):
        raise errors.ModelError(f"bad key sk-secret for {request.messages[0].text}", retryable=True, status=503)

    async with lr.open_runtime(lr.Rig(lr.Loop("m", model=FunctionModel(model))), store=lr.MemoryStore()) as runtime:
        tickets = [await runtime.ref(f"s{number}").submit("private words") for number in range(50)]
        await trio.sleep(0.1)
        status = await runtime.status("s0")
        assert (status.state, status.waiting_for) == ("running", "the model of 'm'")
        assert status.waiting_since <= status.updated_at
        for ticket in tickets:
            with pytest.raises(errors.TurnFailedError):
                await ticket.reply()
        assert (await runtime.status("s0")).last_failure.startswith("model_error: bad key")
        await trio.sleep(10)
        with pytest.raises(errors.TurnFailedError):
            await runtime.ref("later").ask("private words")
    lines = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert Counter(record.event for record in lines) == {"retry": 22, "turn_failed": 21}
    assert (lines[-1].session_id, "30 like this were left out" in lines[-1].getMessage()) == ("later", True)
    assert "secret" not in caplog.text
    assert "private" not in caplog.text


async def test_a_damaged_session_is_not_replayed_each_time_that_it_is_tried(autojump_clock):
    class Damaging(lr.MemoryStore):
        records, damaged = 0, None

        async def read(self, session_id, after, limit):
            rows = await super().read(session_id, after, limit)
            self.records += len(rows)
            return [(seq, b"?" if seq == self.damaged else record) for seq, record in rows]

    store, rig = Damaging(), lr.Rig(lr.Loop("m", model=Script()))
    async with running(rig, store) as session:
        for _ in range(20):
            await session.ask("go")
    async with lr.open_runtime(rig, store=store) as runtime:
        for _ in range(2):
            store.records, store.damaged = 0, 70
            with pytest.raises(errors.ReplayDecodeError):
                await runtime.session("s")
        assert (store.records, "record 70" in (await runtime.status("s")).open_error) == (2, True)
        store.damaged = None
        assert len(await (await runtime.session("s")).history()) == 40


async def test_a_session_that_kills_the_process_as_it_opens_is_set_aside(autojump_clock):
    store, kills, ids = FaultyStore(script={}), [], ["a", "b", "guilty", "y", "z"]

    def kill():
        kills.append(1)
        store.crash()

    async def deps(id):
        if id == "guilty" and kills:
            await trio.sleep(0.1)
            kill()

    async def model(request):
        await trio.sleep(0.5)
        return "fine"

    async def run():
        rig = lr.Rig(lr.Loop("m", model=FunctionModel(model)))
        async with lr.open_runtime(rig, store=store, deps=deps, recover_every=60) as runtime:
            if not kills:
                for id in ids:
                    await runtime.ref(id).submit("go")
                kill()
            await trio.sleep(4)
            return [
                (each.id, each.state, bool(each.open_error))
                for each in await runtime.list_sessions()
                if each.unfinished or each.last_failure
            ]

    assert await store.survive(run) == [("guilty", "running", True)]
    assert len(kills) == 3


async def test_a_suspect_that_got_through_is_not_blamed_for_the_next_while_the_store_is_slow(autojump_clock):
    class Slow(FaultyStore):
        async def append(self, lease, *arguments, **options):
            await trio.sleep(2 if lease.session_id == "innocent" and answered else 0)
            return await super().append(lease, *arguments, **options)

    async def model(request):
        await trio.sleep(3 if request.session_id == "innocent" else 1)
        if request.session_id == "guilty":
            store.crash()
            await trio.sleep_forever()
        answered.append(1)
        return "fine"

    async def life():
        async with lr.open_runtime(lr.Rig(lr.Loop("a", model=FunctionModel(model))), store=store) as runtime:
            innocent = await runtime.ref("innocent").submit("go", key="k")
            await trio.sleep(0.1)
            with pytest.raises(errors.TurnFailedError, match="crashed 3 times"):
                await runtime.ref("guilty").ask("go", key="k")
            return (await innocent.reply()).text

    store, answered = Slow(script={}), []
    assert await store.survive(life) == "fine"
