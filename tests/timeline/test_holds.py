"""Work that a rig cannot carry on, and trouble that somebody dismisses."""

from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, agent, failure, flow, ref_to
from support import Script, call
from timeline.pages import draw


@lr.tool(approval=True)
async def pay() -> str:
    return "paid"


@lr.tool(durable=True)
async def order(ctx: lr.ToolContext) -> None:
    await ctx.step("reserve", trio.sleep, 5, idempotent=True)


async def deploy(rig, store):
    async with lr.open_runtime(rig, store=store, lease_ttl=DAY) as runtime:
        with suppress(lr.errors.SessionError):
            await runtime.session("s")
        await trio.sleep(10)


@pytest.mark.parametrize(("tool", "kind"), [(pay, "gate"), (order, "durable")])
async def test_a_call_is_held_and_released(store, autojump_clock, tool, kind):
    def rig(*tools, replies=()):
        return lr.Rig(lr.Loop("main", model=Script(*replies), tools=tools))

    async with ref_to(rig(tool, replies=[call(tool.name)]), store) as ref:
        await ref.submit("go")
        await trio.sleep(1)
    for _ in range(2):
        await deploy(rig(), store)
    page = await draw(store)
    held = page.one("mark")
    assert (held.label, held.bad) == (f"{tool.name} is held", True)
    assert tool.name in dict(page.said)[held.label]
    assert page.linked(held, "Holds") == [page.one(kind)]
    assert page.one(kind).status == "held"

    await deploy(rig(tool), store)
    page = await draw(store)
    assert page.linked(page.one("mark", held.label), "Released") == [page.one("mark", f"{tool.name} is released")]
    assert "held" not in page.one(kind).status


async def test_a_workflow_is_held_and_that_is_dismissed(store, autojump_clock):
    async def nap(input, ctx):
        await ctx.sleep("nap", 5)

    async with ref_to(flow(nap), store) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    await deploy(other := lr.Rig(agent(lambda _: "done", "flow")), store)
    async with ref_to(other, store) as ref:
        assert await ref.dismiss(ticket.id)
    page = await draw(store)
    assert page.one("turn").status == "held"
    assert page.linked(page.one("mark", "trouble dismissed"), "Dismisses") == [page.one("mark", "flow is held")]


async def test_a_failed_turn_is_dismissed(store, autojump_clock):
    async with ref_to(lr.Rig(lr.Loop("main", model=Script(lr.errors.ModelError("down")))), store) as ref:
        await failure(ticket := await ref.submit("go"))
        assert await ref.dismiss(ticket.id)
    page = await draw(store)
    assert ("trouble dismissed", "go") in page.said
    assert page.linked(page.one("turn"), "Dismissed") == [page.one("mark")]
