"""A session that has stopped is freed by its reference counts, and leaves nothing for the garbage collector.

The exception is one with a failed turn, whose error keeps its traceback for the caller.
"""

import gc
import weakref
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import trio

import looprig_trio as lr
from support import call


class Model:
    """Calls the tool that the user names, and then answers."""

    async def respond(self, request, emit):
        last = request.messages[-1]
        await emit("so")
        if last.role == "user" and last.text == "start_agent":
            return lr.ModelResponse(call("start_agent", agent="child", task="plain"))
        if last.role == "user" and last.text in {tool.name for tool in request.tools}:
            return lr.ModelResponse(call(last.text))
        return lr.ModelResponse("done")


@asynccontextmanager
async def connection():
    yield object()


async def one() -> int:
    return 1


@lr.tool(timeout=60)
async def plain() -> int:
    return 1


@lr.tool
def in_a_thread() -> int:
    return 1


@lr.tool
async def raises() -> int:
    raise lr.errors.ToolError("no")


@lr.tool(approval=True)
async def gated() -> int:
    return 1


@lr.tool
async def slow() -> None:
    await trio.sleep_forever()


@lr.tool
async def opens(ctx: lr.ToolContext) -> None:
    await ctx.resource("connection", connection)


@lr.tool
async def hustles(ctx: lr.ToolContext) -> str:
    return await ctx.run_hustle("title", "text")


@lr.tool(durable=True)
async def steps(ctx: lr.ToolContext) -> int:
    return await ctx.step("one", one)


async def flow(input: str, ctx: lr.ToolContext) -> int:
    await ctx.step("one", one)
    await ctx.sleep("pause", float(input))
    return await ctx.step("two", one)


class Hooks:
    async def on_input(self, message, ctx):
        return message

    async def around_model(self, request, call, ctx):
        return await call(request)

    async def around_tool(self, call, run, ctx):
        return await run()


def make_rig(**options):
    tools = [plain, in_a_thread, raises, gated, slow, opens, hustles, steps]
    main = lr.Loop("main", model=Model(), tools=tools, delegates=["child"])
    title = lr.Hustle("title", model=Model(), instructions="Name it.")
    return lr.Rig(main, lr.Loop("child", model=Model()), lr.Workflow("flow", flow), hustles=[title], **options)


def asks(text, **options):
    async def use(session):
        await session.ask(text, **options)

    return use


def leaves_at(kind, text, **options):
    async def use(session):
        async with session.subscribe() as events:
            await session.submit(text, **options)
            async for event in events:
                if isinstance(event, kind):
                    break
        await trio.sleep(0.005)

    return use


async def approves(session):
    await leaves_at(lr.event.GateOpened, "gated")(session)
    await session.answer(session.gates()[0].id, "approve")
    await session.wait_idle()


async def interrupts(session):
    await leaves_at(lr.event.ToolCallStarted, "slow")(session)
    await session.interrupt()


async def compacts(session):
    await session.ask("plain")
    await session.compact()


USES = {
    **{text: asks(text) for text in ("plain", "in_a_thread", "raises", "opens", "hustles", "steps", "start_agent")},
    "workflow": asks("0", loop="flow"),
    "sleeping workflow": leaves_at(lr.event.FunctionWaiting, "1000", loop="flow"),
    "open gate": leaves_at(lr.event.GateOpened, "gated"),
    "running tool": leaves_at(lr.event.ToolCallStarted, "slow"),
    "delayed input": leaves_at(lr.event.InputAccepted, "plain", delay=1000),
    "approval": approves,
    "interrupt": interrupts,
    "compaction": compacts,
}


async def garbage_of(use, rig, store, **options):
    """What the collector finds after a session has been used, stopped, restored and stopped again, by type."""

    async def cycle(id):
        session = await runtime.session(id)
        await use(session)
        await session.shutdown()
        await (await runtime.session(id)).shutdown()
        await trio.sleep(0.005)

    async with lr.open_runtime(rig, store=store, **options) as runtime:
        await cycle("for what is made on first use")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            await cycle("s")
            gc.collect()
            return Counter(type(each).__name__ for each in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


@pytest.mark.parametrize("use", USES.values(), ids=USES)
async def test_a_stopped_session_leaves_no_cycle(use):
    assert not await garbage_of(use, make_rig(), lr.MemoryStore())


async def test_nor_with_hooks_deps_and_a_database(tmp_path):
    rig = make_rig(hooks=[Hooks()])
    assert not await garbage_of(USES["plain"], rig, tmp_path / "s.db", deps=lambda id: object(), idle_timeout=60)


async def test_nor_with_a_workspace(tmp_path):
    (tmp_path / "file").write_text("text")
    assert not await garbage_of(USES["plain"], make_rig(workspace=lr.Workspace(tmp_path)), lr.MemoryStore())


async def test_a_context_that_outlives_its_session_still_reads_and_is_refused():
    kept = []

    @lr.tool
    async def keeps(ctx: lr.ToolContext) -> None:
        await ctx.set_values(stage="paid")
        kept.append(ctx)

    title = lr.Hustle("title", model=Model(), instructions="Name it.")
    rig = lr.Rig(lr.Loop("main", model=Model(), tools=[keeps]), hustles=[title])
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        await session.ask("keeps")
        await session.shutdown()
        handle, [ctx] = weakref.ref(session), kept
        del session
        await trio.sleep(0.005)
        assert handle() is None
        assert ctx.values == {"stage": "paid"}
        for late in lambda: ctx.submit("more"), lambda: ctx.run_hustle("title", "x"), lambda: ctx.set_values(a=1):
            with pytest.raises(lr.errors.LooprigError):
                await late()
