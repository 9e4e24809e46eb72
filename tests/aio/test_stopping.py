"""Cancellation, errors and shutdown across the two loops."""

import asyncio
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress

import pytest

import looprig_trio as lr
from aio.loops import QUICK, on_asyncio, running, uses_asyncio
from looprig_trio import aio
from looprig_trio.errors import SessionError, TurnFailedError
from support import Script, call, results


class Waiting:
    """A tool that waits, and a loop that calls it. A stubborn one swallows cancellation until it is released."""

    def __init__(self, *, stubborn=False, **options):
        self.began, self.cleaned, self.release = asyncio.Event(), asyncio.Event(), asyncio.Event()

        @lr.tool(**options)
        async def wait():
            self.began.set()
            try:
                while not self.release.is_set():
                    with suppress(asyncio.CancelledError if stubborn else ()):
                        await self.release.wait()
                return "released"
            finally:
                await uses_asyncio()
                self.cleaned.set()

        self.rig = lr.Rig(
            lr.Loop("a", model=Script(call("wait")), tools=[wait]), limits=QUICK if stubborn else lr.Limits()
        )


@on_asyncio
async def test_a_timeout_around_ask_cancels_the_tool_whose_cleanup_can_await():
    waiting = Waiting()

    async def expire(timeout):
        await waiting.began.wait()
        timeout.reschedule(0)

    async with running(waiting.rig) as session:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await asyncio.gather(session.ask("go"), expire(timeout))
        await waiting.cleaned.wait()
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["unknown"]
        assert (await session.ask("again")).text == "done"


@on_asyncio
async def test_cancelling_a_wait_takes_nothing_back_and_loses_no_event():
    waiting = Waiting()
    async with running(waiting.rig) as session, session.subscribe(after=0) as events:
        ticket, seen = await session.submit("go"), []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ticket.reply(), 0.01)
        waiting.release.set()
        while not (seen and isinstance(seen[-1], lr.event.TurnDone)):
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    seen.append(await anext(events))
        assert (await ticket.reply()).text == "done"
    numbers = [event.seq for event in seen if isinstance(event, lr.event.DurableEvent)]
    assert numbers == list(range(1, len(numbers) + 1))


@on_asyncio
async def test_the_timeout_of_a_tool_cancels_it():
    waiting = Waiting(timeout=0.05)
    async with running(waiting.rig) as session:
        await session.ask("go")
        await waiting.cleaned.wait()
        assert [result.status for result in await results(session)] == ["unknown"]


@on_asyncio
async def test_a_tool_that_swallows_cancellation_is_named_and_left_behind(caplog):
    waiting = Waiting(stubborn=True)
    async with running(waiting.rig) as session:
        await session.submit("go")
        await waiting.began.wait()
        with pytest.raises(SessionError) as caught:
            async with asyncio.timeout(0.01):
                await session.shutdown()
        assert lr.errors.find(caught.value, lr.errors.ShutdownCleanupTimeoutError).phase == "loop_drain"
        assert session.shutdown_report.stragglers == ("wait",)
    assert "leaves running on asyncio: tool 'wait'" in caplog.text
    assert not waiting.cleaned.is_set()
    waiting.release.set()
    await waiting.cleaned.wait()


@on_asyncio
async def test_leaving_raises_for_a_resource_that_will_not_close():
    release = asyncio.Event()

    @asynccontextmanager
    async def stuck():
        yield
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    with pytest.raises(SessionError, match="did not stop cleanly"):
        async with running(lr.Rig(lr.Loop("a", model=Script()), limits=QUICK)) as session:
            await session.resource("pool", stuck)
    assert session.shutdown_report.stragglers == ("pool",)
    release.set()


@pytest.mark.parametrize("everything", [False, True])
@on_asyncio
async def test_a_cancelled_block_shuts_down_in_order_and_the_turn_resumes(everything):
    waiting, store = Waiting(idempotent=True), lr.MemoryStore()

    async def serve():
        async with running(waiting.rig, store) as session:
            await session.submit("go", key="k")
            await asyncio.Event().wait()

    task = asyncio.create_task(serve())
    await waiting.began.wait()
    for each in asyncio.all_tasks() - {asyncio.current_task()} if everything else ():
        each.cancel()
    while task.cancel():  # noqa: ASYNC110  # again and again, as an AnyIO cancel scope does
        await asyncio.sleep(0)
    assert task.cancelled()
    waiting.release.set()
    async with running(waiting.rig, store) as session:
        await session.ask("go", key="k")
        assert [result.text for result in await results(session)] == ["released"]


@on_asyncio
async def test_errors_arrive_as_themselves():
    mine = LookupError("mine")

    async def fail(_):
        raise await uses_asyncio(mine)

    with pytest.raises(LookupError) as caught:
        async with running(lr.Loop("a", model=Script()), deps=fail):
            pass
    assert caught.value is mine
    async with running(lr.Loop("a", model=Script(fail))) as session:
        with pytest.raises(TurnFailedError) as caught:
            await session.ask("go")
        assert caught.value.cause is mine
    with pytest.raises(LookupError) as caught:
        async with running(lr.Loop("a", model=Script())):
            raise mine
    assert caught.value is mine


@on_asyncio
async def test_a_stray_cancellation_in_user_code_does_not_cancel_the_caller():
    async def deps(_):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match="not by the runtime"):
        async with running(lr.Loop("a", model=Script()), deps=deps):
            pass


@on_asyncio
async def test_a_tool_may_not_shut_down_its_own_session():
    @lr.tool
    async def stop():
        with pytest.raises(lr.errors.ShutdownReentryError):
            await session.shutdown()
        return "refused"

    async with running(lr.Loop("a", model=Script(call("stop")), tools=[stop])) as session:
        await session.ask("go")
        assert [result.text for result in await results(session)] == ["refused"]


@on_asyncio
async def test_usage_that_was_emitted_before_a_cancellation_counts():
    began = asyncio.Event()

    class Slow:
        async def respond(self, request, emit):
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                await emit(lr.Usage(input_tokens=9))

    async with running(lr.Loop("a", model=Slow())) as session:
        await session.submit("go")
        await began.wait()
        await session.shutdown()
        assert session.usage.input_tokens == 9


PROGRAM = """
import asyncio, sys
import looprig_trio as lr
from looprig_trio import aio

class Model:
    async def respond(self, request, emit):
        print("asked", flush=True)
        await asyncio.Event().wait()

async def main():
    rig = lr.Rig(lr.Loop("a", model=Model()))
    async with aio.open_runtime(rig, store=sys.argv[1], handle_signals=sys.argv[2] == "True") as runtime:
        await (await runtime.session("s")).submit("go")
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize(("handle", "number", "code"), [(True, signal.SIGTERM, 143), (False, signal.SIGINT, -2)])
def test_a_signal_shuts_down_in_order(handle, number, code, tmp_path):
    async def last_event():
        async with aio.connect(tmp_path / "db") as client:
            return (await client.read_events("s"))[-1]

    arguments = [sys.executable, "-c", PROGRAM, tmp_path / "db", str(handle)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"asked\n"
            time.sleep(0.05)
            process.send_signal(number)
            assert process.wait(60) == code
        finally:
            process.kill()
    assert isinstance(asyncio.run(last_event()), lr.event.SessionStopped)
