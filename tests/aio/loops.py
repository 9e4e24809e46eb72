"""Running a test on asyncio, with and without uvloop."""

import asyncio
import functools
import inspect
from contextlib import asynccontextmanager

import pytest
import trio
import uvloop

import looprig_trio as lr
from looprig_trio import aio

QUICK = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=0.2, session_resources=0.2))


def on_asyncio(test):
    @functools.wraps(test)
    def run(runner, **fixtures):
        runner(test(**fixtures))
        assert not trio.lowlevel.in_trio_run()

    parameters = [inspect.Parameter("runner", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    run.__signature__ = inspect.Signature([*parameters, *inspect.signature(test).parameters.values()])
    return pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])(run)


@asynccontextmanager
async def running(rig, store=None, **options):
    rig = rig if isinstance(rig, lr.Rig) else lr.Rig(rig)
    async with aio.open_runtime(rig, store=store or lr.MemoryStore(), **options) as runtime:
        yield await runtime.session("s")


async def uses_asyncio(value=None):
    """Fails anywhere but in an asyncio task."""
    async with asyncio.timeout(30):
        await asyncio.sleep(0.001)
    return value
