"""What the page says that things cost."""

import sys

import attrs

import looprig_trio as lr
from looprig_trio import event as ev
from looprig_trio.prices import cost_of
from support import Script, call
from timeline.pages import Copy, draw, events_of

KNOWN, USAGE = "gpt-4o", lr.Usage(10_000, 1_000)


def price(times):
    return str(cost_of({KNOWN: lr.Usage(10_000 * times, 1_000 * times)}))


async def spend(store, last=KNOWN):
    """One turn: a reply, a hustle that its call runs, and a reply from the model `last`."""

    @lr.tool
    async def rate(ctx: lr.ToolContext) -> str:
        return await ctx.run_hustle("rating", "this")

    def reply(content, model=KNOWN):
        return lr.ModelResponse(content, usage=USAGE, model=model)

    rig = lr.Rig(
        lr.Loop("main", model=Script(reply(call("rate")), reply("done", last), reply("again")), tools=[rate]),
        hustles=[lr.Hustle("rating", model=Script(reply("good")), instructions="Rate.")],
    )
    async with lr.open_runtime(rig, store=store) as runtime:
        await (await runtime.session("s")).ask("go")
        await runtime.fork("s", id="copy")
        await (await runtime.session("copy")).ask("more")


async def test_money_is_beside_the_tokens_and_a_fork_has_only_its_own(store, autojump_clock):
    await spend(store)
    page, fork = await draw(store), await draw(store, "copy")
    assert price(1).startswith("$0.0")
    assert [bar.label for bar in page.all("model")] == [f"11,000 tok, {price(1)}, {KNOWN}"] * 2
    assert (page.one("hustle").money, page.one("turn").money, page.data["money"]) == (price(1), price(3), price(3))
    assert (fork.data["money"], fork.data["spending"][-1][1], fork.data["inherited"]) == (price(1), 11_000, 33_000)


async def test_nor_does_a_fork_of_an_older_format_count_what_it_inherited(store, autojump_clock):
    await spend(store)
    async with lr.connect(store) as client:
        events = await client.read_events("copy")
    old = [attrs.evolve(each, tokens=0, usage=USAGE) if isinstance(each, ev.Forked) else each for each in events]
    data = (await Copy(old).draw()).data
    assert (data["money"], data["usage"]["input_tokens"], data["inherited"]) == (price(1), 10_000, 11_000)


async def test_an_unknown_model_is_unpriced(store, autojump_clock):
    await spend(store, "home-made")
    page = await draw(store)
    assert page.all("model")[1].money == "unpriced"
    assert page.one("turn").money == page.data["money"] == f"{price(2)} + unpriced"
    assert page.one("turn").models == f"{KNOWN}: 22,000 tok, {price(2)}\nhome-made: 11,000 tok, unpriced"


async def test_no_prices_no_money(store, autojump_clock, monkeypatch):
    await spend(store)
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    page = await draw(store)
    assert {page.data["money"], *(bar.money for bar in page.bars)} == {""}
    assert page.all("model")[0].label == f"11,000 tok, {KNOWN}"


async def test_the_tokens_of_other_models_count(store, autojump_clock):
    await spend(store)
    events = []
    for event in await events_of(store):
        if isinstance(event, ev.ModelReplied | ev.HustleCompleted):
            ids = {"turn_id": getattr(event, "turn_id", None), "run_id": getattr(event, "run_id", None)}
            events.append(ev.ModelUsed(at=event.at, model="home-made", usage=lr.Usage(5, 0), **ids))
        events.append(event)
    page = await Copy(events).draw()
    for bar in *page.all("model"), page.one("hustle"):
        assert (bar.usage[0], bar.money) == (10_005, f"{price(1)} + unpriced")
        assert "ModelUsed" in dict(bar.events).values()
    assert page.one("turn").usage[0] == page.data["usage"]["input_tokens"] == 30_015
    assert not page.all("mark")
