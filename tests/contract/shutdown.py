"""Each phase really times out, and what else a teardown can report."""

import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import Misbehaviour
from support import Script, call, journal, running, until

from .table import Refusing, hang, loop, provokes, quietly, row, wedge

TIMED_OUT = "ShutdownCleanupTimeoutError", "SessionErrorKind.context_done"
WEDGED, FAILING = Misbehaviour("ignores_cancellation"), Misbehaviour("fails")


async def overrun(session, store, phase, straggler):
    """Only that phase fails, it names what hung, and the later ones still do their work."""
    with pytest.raises(errors.SessionError) as caught:
        await session.shutdown()
    timeout = caught.value.cause
    assert (timeout.phase, timeout.stragglers, type(timeout.cause)) == (phase, (straggler,), trio.TooSlowError)
    [step] = [step for step in session.shutdown_report.steps if step.errors]
    assert step.duration >= step.timeout * 0.99
    assert step.timeout == timeout.timeout
    assert phase == "hub_stop" or isinstance((await journal(store))[-1], lr.event.SessionStopped)
    assert phase == "lease_release" or (await store.describe("s")).holder is None
    return caught.value


def patient(**phases):
    """For cases in real time: however slow the machine, no other phase times out."""
    unhurried = dict.fromkeys(map(str, errors.ShutdownCleanupPhase), 60)
    return lr.Limits(store_timeout=60, shutdown=lr.ShutdownTimeouts(**unhurried | phases))


@provokes("ShutdownCleanupPhase.loop_send", *TIMED_OUT)
async def _():
    class Deaf:
        async def prompt(self, turn, emit):
            try:
                await hang()
            finally:
                with turn.cancelling(), trio.CancelScope(shield=True):
                    await trio.sleep(3)

    store = lr.MemoryStore()
    async with running(lr.Rig(lr.ForeignLoop("deaf", engine="e"), engines={"e": Deaf()}), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        return await overrun(session, store, "loop_send", "loop 'deaf'")


@provokes("ShutdownCleanupPhase.loop_drain", *TIMED_OUT)
async def _():
    store = lr.MemoryStore()
    async with running(loop(call("upload"), tools=[WEDGED.tool("upload")]), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        return await overrun(session, store, "loop_drain", "tool 'upload'")


@provokes("ShutdownCleanupPhase.hustle_drain", *TIMED_OUT)
async def _():
    store = lr.MemoryStore()
    rig = lr.Rig(loop(), hustles=[lr.Hustle("title", model=WEDGED.model(), instructions="")])
    async with running(rig, store) as session, trio.open_nursery() as nursery:
        nursery.start_soon(quietly, session.run_hustle, "title", "x")
        await trio.sleep(1)
        return await overrun(session, store, "hustle_drain", "hustle 'title'")


@provokes("ShutdownCleanupPhase.collab_broker", *TIMED_OUT, real_time=True)
async def _():
    servers, store = [], lr.MemoryStore()

    class Agent:
        async def prompt(self, turn, emit):
            servers.append(await turn.delegation_server())
            return lr.ModelResponse("done")

    boss = lr.ForeignLoop("boss", engine="e", delegates=["main"])
    rig = lr.Rig(boss, loop(), engines={"e": Agent()}, limits=patient(collab_broker=0.1))
    async with running(rig, store) as session, trio.open_nursery() as nursery:
        await session.ask("go")
        [(command, env)] = servers
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        client = await nursery.start(partial(trio.run_process, command, env=os.environ | env, check=False, **pipes))
        async with client.stdin, client.stdout:
            # The answer repeats the id, which is more than a socket and a pipe hold. We read only its start.
            await client.stdin.send_all(json.dumps({"id": "x" * 8_000_000, "method": "ping"}).encode() + b"\n")
            await client.stdout.receive_some(1)
            return await overrun(session, store, "collab_broker", "broker connection of loop 'boss'")


@provokes("ShutdownCleanupPhase.checkpoint_drain", *TIMED_OUT, real_time=True)
async def _():
    store, saving = lr.MemoryStore(), []
    store.put_blobs = lambda *blobs: hang(saving.append(blobs))
    rig = lr.Rig(loop(), workspace=lr.Workspace("."), limits=patient(checkpoint_drain=0.1))
    async with running(rig, store) as session, trio.open_nursery() as nursery:
        nursery.start_soon(quietly, session.checkpoint)
        await until(lambda: saving)
        return await overrun(session, store, "checkpoint_drain", "checkpoint 'manual'")


@provokes("ShutdownCleanupPhase.session_resources", *TIMED_OUT)
async def _():
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        await session.resource("db", WEDGED.resource)
        return await overrun(session, store, "session_resources", "resource 'db'")


async def wedged_store(method, phase):
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        setattr(store, method, wedge)
        return await overrun(session, store, phase, "a write to the store")


row(f"ShutdownCleanupPhase.hub_stop {' '.join(TIMED_OUT)}", wedged_store, "append", "hub_stop")
row(f"ShutdownCleanupPhase.lease_release {' '.join(TIMED_OUT)}", wedged_store, "release", "lease_release")


@provokes("ShutdownErrorSet", "ResourceError", "CallerCancelledError")
async def _():
    async with running(loop()) as session:
        await session.resource("db", FAILING.resource)
        with trio.move_on_after(0):
            await session.shutdown()


@provokes("ShutdownReentryError")
async def _():
    @asynccontextmanager
    async def impatient():
        yield await session.shutdown()

    async with running(loop()) as session:
        await session.resource("impatient", impatient)


async def stopped(by, store=None, **options):
    async with running(lr.Loop("main", model=Script()), store, **options) as session:
        await quietly(by, session)
    return session.shutdown_report


row("StopReason.shutdown", stopped, lambda session: session.shutdown())
row("StopReason.runtime_closed", stopped, lambda _: trio.sleep(1))
row("StopReason.idle", stopped, lambda _: trio.sleep(9), idle_timeout=1)
row("StopReason.fault", stopped, lambda session: session.ask("go"), Refusing("InputAccepted"))


@provokes("StopReason.deleted")
async def _():
    async with lr.open_runtime(lr.Rig(lr.Loop("main", model=Script())), store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        await runtime.ref("s").delete()
    return session.shutdown_report


SIGNALLED = """
import signal, trio, looprig_trio as lr
from looprig_trio.testing import FunctionModel

async def main():
    rig = lr.Rig(lr.Loop("main", model=FunctionModel(str)))
    async with lr.open_runtime(rig, store="s.db", handle_signals=True) as runtime:
        await runtime.session("s")
        signal.raise_signal(signal.SIGTERM)
        await trio.sleep_forever()

trio.run(main)
"""


@provokes("StopReason.signal", real_time=True)
async def _():
    assert (await trio.run_process([sys.executable, "-c", SIGNALLED], check=False)).returncode == 128 + 15
    return (await journal("s.db"))[-1]
