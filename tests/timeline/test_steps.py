"""Steps, waits, values and schedules on the timeline."""

from contextlib import suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, Effects, agent, failure, flow, race, ref_to, wait_named
from looprig_trio import errors
from looprig_trio import event as ev
from support import Script, call, running
from timeline.pages import Copy, draw, events_of


def tries(page, name):
    return [bar.status for bar in page.all("step", name)]


def has_only_known_events_and_no_model(page):
    return not [bar for bar in page.bars if "Fields" in bar.facts or bar.kind == "model"]


async def as_if_killed(store):
    return await Copy([each for each in await events_of(store) if not isinstance(each, ev.SessionStopped)]).draw()


async def test_each_step_and_wait_is_one_bar_across_restarts(store, autojump_clock):
    ran = Effects()

    async def claim(input, ctx):
        await ctx.ask("read", "agent", "the letter")
        await ctx.step("look", ran.step("look", lr.ToolError("busy"), takes=1), idempotent=True, retries=1)
        await ctx.set_values(stage="approval", old=None)
        await ctx.approval("adjuster", "Pay 12?", arguments={"cents": 12})
        await ctx.sleep("cool off", DAY)
        with suppress(TimeoutError):
            await ctx.receive("never", timeout=5)
        return {"paid": await ctx.receive("bank")}

    rig = flow(claim, agent(lambda _: lr.ModelResponse("12 cents", usage=lr.Usage(7, 0))))
    async with ref_to(rig, store) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(10)
    assert (await draw(store)).one("gate").status == "still waiting"
    await trio.sleep(DAY)
    async with ref_to(rig, store) as ref:
        await ref.answer((await ref.status()).gates[0].id, "deny", by="ada", text="too much")
        await trio.sleep(1)
        await ref.complete(f"{ticket.id}-1.bank.step", "receipt")
    parked = await draw(store)
    assert (parked.one("sleep").status, parked.one("sleep").ended) == ("still waiting", False)
    async with ref_to(rig, store) as ref:
        await ref.ticket(ticket.id).reply()

    for page in await draw(store), await as_if_killed(store):
        assert tries(page, "look") == ["failed, to be tried again", "ok"]
        gate, sleep, ask = page.one("gate", "adjuster"), page.one("sleep"), page.one("ask")
        assert (gate.status, gate.facts["By"], gate.gaps) == ("denied", "ada", [])
        assert gate.end - gate.start > DAY
        assert (sleep.end - sleep.start, sleep.gaps) == (pytest.approx(DAY), [])
        assert [bar.status for bar in page.all("receive")] == ["timed out", "ok"]
        assert page.linked(page.one("receive", "bank"), "Came early")
        assert page.linked(ask, "Started") == [page.one("turn", "the letter")]
        assert ask.usage[0] == page.one("turn", "go").usage[0] == 7
        assert len(page.all("model")) == 1
        assert sum(end - start for start, end, _ in page.data["folds"]) > 2 * DAY
        assert not [bar for bar in page.bars if "Fields" in bar.facts]
        assert set(page.said) >= {
            ("ask read", "the letter"),
            ("ask read: ok", "12 cents"),
            ("step look: failed, to be tried again", "busy"),
            ("step look: ok", '"look"'),
            ("values set", 'stage = "approval"\nold was removed'),
            ("approval adjuster", "Pay 12?"),
            ("denied by ada", "too much"),
            ("receive bank: ok", '"receipt"'),
            ("flow returned", '{"paid": "receipt"}'),
        }


@pytest.mark.parametrize("happened", [True, False])
async def test_steps_that_a_crash_cut_off_and_one_that_a_person_settles(store, autojump_clock, happened):
    ran = Effects()

    async def pay(input, ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(ctx.step, "read", ran.step("read", takes=5), idempotent=True))
            await trio.sleep(10 if ran.count("charge") == 1 and not ran.count("late") else 0)
            ran.extend(["late"] * ran.count("charge"))
            await ctx.step("charge", ran.step("charge", takes=5))

    async with ref_to(flow(pay), store) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    dead = await as_if_killed(store)
    assert [(bar.status, bar.bad) for bar in dead.all("step")] == [("cut off by a crash", True)] * 2
    await trio.sleep(59)
    async with ref_to(flow(pay), store) as ref:
        await failure(ref.ticket(ticket.id))
        id = dead.one("step", "charge").facts["Step"]
        await (ref.complete(id, "receipt") if happened else ref.complete(id, error="not charged"))
        await ref.ticket(ticket.id).retry()
        await ref.ticket(ticket.id).reply()
    page = await as_if_killed(store)
    assert tries(page, "read") == ["cut off by a crash", "ok"]
    settled = "unknown, cut off by a crash, then settled as"
    assert tries(page, "charge") == ([f"{settled} done"] if happened else [f"{settled} not done", "ok"])
    lost = page.all("step", "charge")[0]
    assert (lost.end, lost.ended, lost.bad) == (pytest.approx(60), False, True)  # at the restore, and not 10 s later
    assert page.linked(page.all("turn")[0], "Failed at") == [lost]
    assert (("step charge: ok, as it was settled", '"receipt"') in page.said) == happened
    assert has_only_known_events_and_no_model(page)


async def test_the_losers_of_a_race_are_withdrawn(store, autojump_clock):
    async def slowly(_):
        await trio.sleep(99)

    async def racing(input, ctx):
        await race(
            partial(ctx.sleep, "short", 1),
            partial(ctx.sleep, "long", 99),
            partial(ctx.step, "work", trio.sleep, 99),
            partial(ctx.approval, "boss", "May I?"),
            partial(ctx.ask, "child", "agent", "task"),
        )

    async with ref_to(flow(racing, agent(slowly)), store) as ref:
        await ref.ask("go")
        await trio.sleep(1)
    page = await draw(store)
    assert {bar.label: (bar.status, round(bar.end)) for bar in page.bars if "Step" in bar.facts} == {
        "short": ("ok", 1),
        "long": ("withdrawn", 1),
        "work": ("withdrawn, unknown", 1),
        "boss": ("withdrawn", 1),
        "child": ("withdrawn", 1),
    }


async def test_a_retry_waits_behind_a_later_turn_and_takes_up_its_child(store, autojump_clock):
    async def asking(input, ctx):
        await (ctx.ask("child", "agent", "task") if input == "first" else ctx.sleep("nap", 10))

    child = lr.Loop("agent", model=Script(errors.ModelError("down"), "found"))
    async with ref_to(flow(asking, child), store) as ref:
        await failure(ticket := await ref.submit("first"))
        await ref.submit("second")
        await wait_named(ref, "nap")
        await ticket.retry()
        assert ("a retry, queued again and not sent yet", "") in (await draw(store)).said
        await ticket.reply()
    page = await draw(store)
    assert [bar.status for bar in page.all("ask")] == ["failed", "ok"]
    assert [page.linked(bar, "Started") for bar in page.all("ask")] == [[bar] for bar in page.all("turn", "task")]
    waited = page.all("queued", "queued again")[0]
    assert (waited.end, page.linked(waited, "Became")) == (pytest.approx(10), page.all("turn", "first")[1:])
    assert ("ask child: ok", "found") in page.said
    assert not [bar for bar in page.bars if bar.open]


async def test_a_durable_call_that_only_waits_is_not_cut_off(store, autojump_clock):
    @lr.tool(durable=True)
    async def order(ctx: lr.ToolContext):
        await ctx.step("reserve", trio.sleep, 1)
        await ctx.sleep("delivery", DAY)

    main = lr.Loop("main", model=Script(call("order")), tools=[order])
    async with running(main, store) as session:
        await session.submit("go")
        await trio.sleep(2)
    assert (await as_if_killed(store)).one("durable").status == "still waiting"
    await trio.sleep(DAY)
    async with running(main, store):
        await trio.sleep(1)
    page = await as_if_killed(store)
    bar = page.one("durable", "order")
    assert (bar.status, bar.gaps, len(page.all("model")), len(page.data["folds"])) == ("ok", [], 2, 1)
    assert page.linked(page.one("step"), "In call") == page.linked(page.one("sleep"), "In call") == [bar]


@pytest.mark.parametrize("in_a_step", [True, False])
async def test_what_holds_up_a_teardown_is_marked(store, autojump_clock, in_a_step):
    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(99)

    async def stuck(input, ctx):
        await (ctx.step("upload", stubborn) if in_a_step else stubborn())

    async with running(flow(stuck), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        with suppress(errors.SessionError):
            await session.shutdown()
    page = await draw(store)
    left = {(bar.label, bar.status, bar.bad) for bar in page.linked(page.one("teardown"), "Left running")}
    assert left == {("flow", "stopping, left running", True)} | (
        {("upload", "left running", True)} if in_a_step else set()
    )
    assert not page.one("turn").bad
    assert has_only_known_events_and_no_model(page)


async def test_schedules(store, autojump_clock):
    async def slow(input, ctx):
        await ctx.sleep("nap", 1000)

    async with ref_to(flow(slow), store) as ref:
        await ref.schedule("often", "tick", cron="* * * * *")
        await ref.set_values(tenant="acme")
        await trio.sleep(190)
        await ref.unschedule("often")
    page = await draw(store)
    what = ["set", "fired", "fired", "skipped", "removed"]
    assert [bar.label for bar in page.all("mark") if bar.label != "values set"] == [f"schedule often {w}" for w in what]
    assert page.linked(page.one("turn"), "Submitted by")[0].label == "schedule often fired"
    assert {("input from the schedule often", "tick"), ("values set", 'tenant = "acme"')} <= set(page.said)
    assert has_only_known_events_and_no_model(page)
