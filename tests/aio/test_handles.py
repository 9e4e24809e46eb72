"""The handles are those of Trio, and several runtimes share a process."""

import asyncio
import inspect
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import looprig_trio as lr
from aio.loops import on_asyncio, running
from looprig_trio import aio, timeline
from support import Script, names
from team import team

RIG = lr.Rig(lr.Loop("a", model=Script()))


def test_the_options_are_the_same():
    assert inspect.signature(aio.open_runtime) == inspect.signature(lr.open_runtime)


@on_asyncio
async def test_no_public_member_is_missing():
    async with aio.open_runtime(RIG, store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        handles = {lr.Runtime: runtime, lr.Session: session, lr.Ticket: await session.submit("go")}
        handles[lr.SessionRef] = runtime.ref("s")
        for kind, handle in handles.items():
            assert isinstance(handle, kind)
            for name, member in inspect.getmembers(kind):
                if not name.startswith("_"):
                    assert name in vars(type(handle)), "it would run on the wrong loop"
                    assert inspect.iscoroutinefunction(getattr(handle, name)) == inspect.iscoroutinefunction(member)


@on_asyncio
async def test_handles_lead_to_handles(store):
    async with aio.open_runtime(RIG, store=store) as runtime:
        session = await runtime.session("s")
        assert await runtime.session(id="s") is session
        assert runtime.rig is RIG
        assert repr(session) == "<Session 's'>"
        ticket = await session.submit("go")
        assert {ticket} == {session.ticket(ticket.id)}
        assert (await session.ticket(ticket.id).reply()).text == "done"
        assert "<html" in await timeline.render(runtime, "s")
        await session.shutdown()
        async with runtime.follow("s") as events:
            assert names([event async for event in events])[-2:] == ["TurnDone", "SessionStopped"]
        with pytest.raises(lr.errors.InvalidArgumentError):
            await anext(events)
        with pytest.raises(lr.errors.SessionNotFoundError):
            async with runtime.follow("unknown"):
                pass
    assert (await ticket.reply()).text == "done"
    with pytest.raises(lr.errors.SessionError):
        await runtime.session("s")


@on_asyncio
async def test_a_ref_reaches_the_session_of_another_runtime_on_the_same_loop(store):
    async with aio.open_runtime(RIG, store=store) as owner, aio.open_runtime(RIG, store=store) as other:
        await owner.session("s")
        ref = other.ref("s")
        async with ref.subscribe(after=0) as events:
            ticket = await ref.submit("go")
            while not isinstance(await anext(events), lr.event.TurnDone):
                pass
        assert (await ticket.reply()).text == (await ref.ticket(ticket.id).reply()).text == "done"
        assert (await (await other.fork("s")).ask("more")).text == "done"


@on_asyncio
async def test_runtimes_overlap_and_follow_each_other():
    async def converse(pause):
        for _ in range(4):
            for _ in range(pause):
                await asyncio.sleep(0)
            async with running(RIG) as session:
                assert (await session.ask("go")).text == "done"

    await asyncio.gather(*map(converse, [0, 7, 31]))


def test_each_thread_has_its_own_and_a_handle_belongs_to_its_loop():
    async def converse():
        async with running(RIG) as session:
            with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
                await asyncio.to_thread(asyncio.run, session.ask("go"))
            return (await session.ask("go")).text

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(asyncio.run, [converse(), converse()])) == ["done", "done"]


async def test_it_is_refused_under_trio():
    with pytest.raises(RuntimeError, match=r"use lr\.open_runtime"):
        async with running(RIG):
            pass


def test_signals_stay_the_hosts():
    async def main():
        heard, handler = asyncio.Event(), signal.getsignal(signal.SIGINT)
        loop.add_signal_handler(signal.SIGUSR1, heard.set)
        async with running(RIG):
            assert signal.getsignal(signal.SIGINT) is handler
            signal.raise_signal(signal.SIGUSR1)
            await asyncio.wait_for(heard.wait(), 30)

    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(main())
    finally:
        loop.close()


@on_asyncio
async def test_one_child_is_read_and_stopped():
    started, cancelled = asyncio.Event(), asyncio.Event()

    @lr.tool
    async def hang() -> None:
        started.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with aio.open_runtime(team(tools=[hang]), store=lr.MemoryStore()) as runtime:
        ref = runtime.ref("s")
        ticket = await ref.submit("ask coder hang")
        await started.wait()
        [child] = (await ref.status()).children
        assert await ref.interrupt(loop=child.id)
        await cancelled.wait()
        assert "was stopped" in (await ticket.reply()).text
        assert (await ref.history(loop=child.id))[-1].status == "unknown"
