"""A session's values."""

import datetime
from types import SimpleNamespace

import pytest
import trio

import looprig_trio as lr
from durable.kit import agent, flow, ref_to
from looprig_trio import errors, event
from restarts import near_and_far, of, reached
from support import Script, call, journal

CHAT = lr.Rig(agent(lambda request: repr(request)))


async def test_they_are_json_that_anybody_can_read_and_the_model_cannot(store):
    async with lr.open_runtime(CHAT, store=store) as runtime, lr.connect(store) as client:
        await runtime.ref("s").set_values(tenant="acme", tags=("a",), self=1, on=datetime.date(2030, 1, 2), gone=0)
        await client.ref("s").set_values(gone=None, never=None, **{"odd key/\u00e9": "\0\ud800"})
        expected = {"tenant": "acme", "tags": ["a"], "self": 1, "on": "2030-01-02", "odd key/\u00e9": "\0\ud800"}
        session = await runtime.session("s")
        session.values["tags"].append("changed")
        with pytest.raises(TypeError):
            session.values["tenant"] = "other"
        assert (
            session.values == (await client.status("s")).values == (await client.list_sessions())[0].values == expected
        )
        assert "acme" not in (await session.ask("hi")).text
    async with lr.open_runtime(CHAT, store=store) as runtime:
        assert (await runtime.session("s")).values == expected
        assert (await runtime.verify("s")).ok


async def test_a_write_that_is_too_large_creates_no_session(memory):
    async with lr.open_runtime(CHAT, store=memory) as runtime:
        with pytest.raises(errors.InputTooLargeError):
            await runtime.ref("s").set_values(letter="x" * 100_000)
        assert await runtime.list_sessions() == []


async def test_a_write_that_changes_nothing_stores_nothing(memory):
    async with ref_to(CHAT, memory) as ref:
        for _ in range(3):
            await ref.set_values(tenant="acme", other=None)
    assert len(of(event.ValuesSet, await journal(memory))) == 1


@near_and_far
@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"b": object()}, "no JSON form"),
        ({"b": float("inf")}, "cannot be stored"),
        ({"b\n": 1}, "printable"),
        ({"b": "x" * 20}, "Limits.value_bytes"),
        ({"b": 1, "c": 1}, "Limits.session_values"),
    ],
)
async def test_a_bad_write_is_refused_whole(values, said, far, memory, autojump_clock):
    rig = lr.Rig(*CHAT.loops, limits=lr.Limits(value_bytes=20, session_values=2))
    async with reached(rig, memory, far) as session, lr.connect(memory) as client:
        await session.set_values(a=1)
        with pytest.raises(errors.InvalidArgumentError, match=said):
            await session.set_values(a=2, **values)
        assert (await client.status("s")).values == {"a": 1}


@near_and_far
async def test_tools_and_hooks_read_them_wherever_they_run(far, memory, autojump_clock):
    seen = []

    def note(where, ctx, value):
        seen.append((where, ctx.values["tenant"]))
        return value

    @lr.tool
    async def work(ctx: lr.ToolContext) -> lr.Deferred:
        await ctx.set_values(call=ctx.call_id)
        return note("tool", ctx, lr.Deferred())

    hook = SimpleNamespace(
        on_input=lambda message, ctx: note("input", ctx, message),
        around_model=lambda request, call, ctx: note("model", ctx, call(request)),
        around_tool=lambda call, run, ctx: note("around", ctx, run()),
    )
    rig = lr.Rig(lr.Loop("main", model=Script(call("work")), tools=[work]), hooks=[hook])
    async with reached(rig, memory, far) as session, lr.connect(memory) as client:
        await session.set_values(tenant="acme")
        ticket = await session.submit("go")
        await trio.sleep(1)
        await session.complete((await client.status("s")).values["call"], "x")
        await ticket.reply()
    assert seen == [(where, "acme") for where in ("input", "model", "around", "tool", "around", "model")]


async def test_a_rerun_skips_the_writes_that_it_has_made_and_no_others(memory, autojump_clock):
    async def fn(input, ctx):
        for round in range(2):
            await ctx.set_values(stage="review")
            await ctx.sleep(f"review {round}", 1000)
            await ctx.set_values(stage="rework")
            await ctx.sleep(f"rework {round}", 1000)

    async with ref_to(flow(fn), memory, idle_timeout=60, recover_every=100) as ref:
        await ref.submit("go")
        await trio.sleep(500)
        await ref.set_values(stage="on hold")
        await trio.sleep(5000)
    stages = [each.changes[0][1].strip('"') for each in of(event.ValuesSet, await journal(memory))]
    assert stages == ["review", "on hold", "rework", "review", "rework"]


async def test_a_write_that_is_sent_again_does_not_undo_a_later_one(memory):
    """As when its first owner stored it and then faulted, so that its sender cannot tell."""
    async with lr.open_runtime(CHAT, store=memory) as runtime:
        session = await runtime.session("s")
        for command in "new", "paid", "new":
            await session._send(lr.command.SetValues(command, (("stage", f'"{command}"'),)))
        assert session.values == {"stage": "paid"}


async def test_a_fork_has_the_values_of_its_point(memory):
    async with lr.open_runtime(CHAT, store=memory) as runtime:
        ref = runtime.ref("s")
        await ref.set_values(stage="first")
        await (ticket := await ref.submit("hi")).reply()
        await ref.set_values(stage="second")
        forks = await runtime.fork("s", before=ticket.id), await runtime.fork("s")
        assert [(await runtime.status(each.id)).values for each in forks] == [{"stage": "first"}, {"stage": "second"}]
