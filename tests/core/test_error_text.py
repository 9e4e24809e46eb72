"""Of an error that is not the package's own, only the type is stored. The log has the rest, as plain text."""

import dataclasses
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import Script, call, journal, running

PASSWORD = "hunter2"


def fail(*_):
    raise ConnectionError(f"cannot reach app:{PASSWORD}@db\nERROR a forged line \x1b[2J")


@asynccontextmanager
async def fails_to_open():
    yield fail()


@asynccontextmanager
async def fails_to_close():
    yield
    fail()


@lr.tool
async def look_up(ctx: lr.ToolContext):
    await ctx.resource("db", fails_to_open)


@lr.tool
async def connect(ctx: lr.ToolContext):
    await ctx.resource("db", fails_to_close)


@lr.tool
async def in_a_group():
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(trio.to_thread.run_sync, fail)


@lr.tool
async def crash():
    raise BaseException(PASSWORD)


class Toolset:
    async def tools(self, ctx):
        return await ctx.resource("db", fails_to_open)


class FailingStore(lr.MemoryStore):
    async def put_blobs(self, lease, blobs):
        fail()


def calling(tool):
    return lr.Loop("main", model=Script(call(tool.name)), tools=[tool])


LOOPS = {
    "model": lambda: lr.Loop("main", model=Script(fail)),
    "instructions": lambda: lr.Loop("main", model=Script(), instructions=fail),
    "toolset": lambda: lr.Loop("main", model=Script(), tools=[SimpleNamespace(tools=fail)]),
    "toolset's resource": lambda: lr.Loop("main", model=Script(), tools=[Toolset()]),
    "tool's resource": lambda: calling(look_up),
    "closing": lambda: calling(connect),
    "group": lambda: calling(in_a_group),
    "crash": lambda: calling(crash),
}


async def assert_only_logged(store, told, caplog):
    async with lr.connect(store) as client:
        status = await client.status("s")
    assert PASSWORD not in f"{told} {status} {await journal(store)}"
    assert PASSWORD in caplog.text
    assert "\nERROR a forged" not in caplog.text
    assert "\x1b[2J" not in "".join(f"{record.getMessage()}{record.exc_text}" for record in caplog.records)


@pytest.mark.parametrize("where", LOOPS)
async def test_an_error_in_a_turn_or_a_teardown(where, caplog):
    store, told = lr.MemoryStore(), []
    async with running(LOOPS[where](), store) as session:
        for act in lambda: session.ask("go"), session.shutdown:
            try:
                await act()
            except errors.LooprigError as error:
                told.append(str(error))
    await assert_only_logged(store, [told, str(session.shutdown_report)], caplog)


async def test_an_error_of_deps(caplog):
    store, rig = lr.MemoryStore(), lr.Rig(lr.Loop("main", model=Script()))
    async with running(rig, store):
        pass
    async with lr.open_runtime(rig, store=store, deps=fail) as runtime:
        with pytest.raises(ConnectionError):
            await runtime.session("s")
        assert (await runtime.status("s")).open_error == "ConnectionError"
    await assert_only_logged(store, "", caplog)


async def test_an_error_of_a_store(tmp_path, caplog):
    store, rig = FailingStore(), lr.Rig(lr.Loop("main", model=Script()), workspace=lr.Workspace(tmp_path))
    with suppress(errors.SessionError):
        async with running(rig, store, lease_ttl=0.2) as session:
            with pytest.raises(errors.LooprigError) as caught:
                await session.ask("go")
    await assert_only_logged(store, caught.value, caplog)


async def test_an_answer_that_no_longer_fits_the_output_type_is_an_error():
    store, model = lr.MemoryStore(), Script('{"cents": 1}')
    old, new = (dataclasses.make_dataclass("Claim", [(name, int)]) for name in ("cents", "euros"))
    async with running(lr.Loop("main", model=model, output=old), store) as session:
        assert (await session.ask("Assess.", key="k")).output == old(1)
    async with lr.open_runtime(lr.Rig(lr.Loop("main", model=model, output=new)), store=store) as runtime:
        for asked in runtime.ref("s"), await runtime.session("s"):
            with pytest.raises(errors.TurnFailedError, match=r"invalid_output.*earlier rig"):
                await asked.ask("Assess.", key="k")
