import threading

import pytest
import trio

import looprig_trio as lr
from support import Script, call, results, running, until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def test_stuck_threads_starve_neither_the_store_nor_trios_own_pool(tmp_path, release):
    entered = []

    @lr.tool
    def block() -> None:
        entered.append(None)
        release.wait(120)

    model = Script([call("block") for _ in range(45)], "still here")
    rig = lr.Rig(lr.Loop("a", model=model, tools=[block]), limits=lr.Limits(parallel_tool_calls=45))
    async with lr.open_runtime(rig, store=tmp_path / "sessions.db") as runtime:
        stuck = await runtime.session("stuck")
        await stuck.submit("go")
        await until(lambda: len(entered) == 40)
        assert (await (await runtime.session("other")).ask("go")).text == "still here"
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        await stuck.interrupt()
        assert {result.status for result in await results(stuck)} == {"unknown"}
    assert len(entered) == 40
    assert "thread of tool 'block' (40 of them)" in str(stuck.shutdown_report)


async def test_a_childs_thread_that_writes_after_the_deadline_is_unknown_and_named(tmp_path, release):
    entered, store = threading.Event(), lr.MemoryStore()

    @lr.tool
    def export() -> str:
        entered.set()
        release.wait(120)
        (tmp_path / "late").touch()
        return "written"

    child = Script(call("export"))
    rig = lr.Rig(
        lr.Loop("parent", model=Script(call("start_agent", agent="child", task="t")), delegates=["child"]),
        lr.Loop("child", model=child, tools=[export]),
        limits=lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=0.2)),
    )
    async with running(rig, store) as session:
        await session.submit("go")
        await until(entered.is_set)
        with pytest.raises(lr.errors.SessionError):
            await session.shutdown()
    assert "export" in session.shutdown_report.stragglers
    entered.clear()
    release.set()
    await until((tmp_path / "late").exists)
    async with running(rig, store) as session:
        await session.wait_idle()
    assert (child.requests[-1].messages[-1].status, entered.is_set()) == ("unknown", False)


async def test_a_tool_can_choose_that_its_thread_is_waited_for(release):
    entered, ended = threading.Event(), threading.Event()

    def work():
        entered.set()
        release.wait(120)
        ended.set()

    @lr.tool
    async def patient() -> None:
        await trio.to_thread.run_sync(work)

    async def release_after(session):
        await until(lambda: session.shutdown_report)
        assert (session.shutdown_report.stragglers, ended.is_set()) == (("patient",), False)
        release.set()

    limits = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=0.2))
    rig = lr.Rig(lr.Loop("a", model=Script(call("patient")), tools=[patient]), limits=limits)
    async with trio.open_nursery() as nursery:
        async with running(rig) as session:
            await session.submit("go")
            await until(entered.is_set)
            with pytest.raises(lr.errors.SessionError):
                await session.shutdown()
            nursery.start_soon(release_after, session)
        assert ended.is_set()
