"""What is drawn is what the journal knows."""

import json
import time
from contextlib import suppress

import attrs
import pytest
import trio

import looprig_trio as lr
from format.helpers import loaded
from looprig_trio import event as ev
from looprig_trio import timeline
from support import Script, call, running, until
from timeline.pages import Copy, Page, draw, events_of


@lr.tool
async def work(seconds: float, stubborn: bool = False) -> str:
    with trio.CancelScope(shield=stubborn):
        await trio.sleep(seconds)
    return "worked"


@lr.tool(approval=True)
async def pay() -> str:
    return "paid"


def loop(*replies, **options):
    return lr.Loop("main", model=Script(*replies), tools=[work, pay], **options)


async def stop_after_a_second(rig, store):
    async with running(rig, store) as session:
        await session.submit("go")
        await trio.sleep(1)
        with suppress(lr.errors.SessionError):
            await session.shutdown()


async def test_the_straggler_alone_is_blamed_and_a_slow_call_is_named(store, autojump_clock):
    calls = [call("work", seconds=99), call("work", seconds=99, stubborn=True), call("work", seconds=2, stubborn=True)]
    await stop_after_a_second(loop(calls), store)
    page = await draw(store)
    innocent, straggler, slow = page.all("tool")
    assert (innocent.status, innocent.bad) == ("cut off by the shutdown", False)
    assert (straggler.status, straggler.bad, straggler.ended) == ("left running", True, False)
    assert straggler.gaps[0][0] == pytest.approx(page.data["last"])
    [drain] = [step for step in page.data["teardowns"][0]["steps"] if step["name"] == "loop_drain"]
    named = [(page.bars[job["bar"]], job["outcome"]) for job in drain["jobs"]]
    assert named == [(straggler, "held"), (slow, "ended")]
    assert drain["jobs"][1]["duration"] == pytest.approx(1)
    assert page.linked(page.one("teardown"), "Left running") == [straggler]


async def test_a_journal_with_names_alone_blames_no_call(store, autojump_clock):
    await stop_after_a_second(loop([call("work", seconds=99), call("work", seconds=99, stubborn=True)]), store)
    *events, stopped = await events_of(store)
    steps = tuple(attrs.evolve(step, waited_for=()) for step in stopped.steps)
    page = await Copy([*events, attrs.evolve(stopped, steps=steps)]).draw()
    assert [(bar.status, bar.bad) for bar in page.all("tool")] == [("open at the shutdown", False)] * 2
    assert page.one("teardown").facts["Left running"] == "work"


async def test_a_call_that_outlasts_its_result_is_still_the_straggler(store, autojump_clock):
    async with running(loop(call("work", seconds=99, stubborn=True)), store) as session:
        await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        with suppress(lr.errors.SessionError):
            await session.shutdown()
    assert (await draw(store)).one("tool").status == "unknown, left running"


@pytest.mark.parametrize("owner", ["nobody", "the same", "another"])
async def test_nothing_is_drawn_as_lasting_past_the_last_event(store, autojump_clock, owner):
    await stop_after_a_second(loop([call("work", seconds=99), call("work", seconds=0.5)]), store)
    events = (await events_of(store))[:-1]
    await trio.sleep(3600)
    page = await Copy(events, {"nobody": None, "the same": events[0].holder}.get(owner, owner)).draw()
    assert page.data["last"] == pytest.approx(0.5)
    assert page.data["headline"].startswith("running at its last" if owner == "the same" else "dead since its last")
    assert len(page.all("crash")) == (owner != "the same")
    for bar in page.all("tool")[0], page.one("turn"):
        assert (bar.ended, bar.gaps[0][0]) == (False, pytest.approx(0.5))


async def test_a_call_lost_in_a_crash_has_one_bar_from_its_start(store, autojump_clock):
    await stop_after_a_second(loop([call("work", seconds=99), call("work", seconds=0.5)]), store)
    await trio.sleep(60)
    async with running(loop(), store) as session:
        await session.wait_idle()
    events = await events_of(store)
    events.remove(next(each for each in events if isinstance(each, ev.SessionStopped)))
    page = await Copy(events).draw()
    lost, _ = page.all("tool")
    assert (lost.start, lost.status, lost.bad, lost.ended) == (0, "unknown, cut off by a crash", True, False)
    assert lost.gaps == [pytest.approx([0.5, 61])]


async def test_a_gate_is_one_wait_across_restarts_and_a_clock_that_is_behind(store, autojump_clock, monkeypatch):
    await stop_after_a_second(loop(call("pay")), store)
    assert (await draw(store)).one("gate").status == "still waiting"
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.8e9 - 500)
        async with running(loop(), store):
            pass
    await trio.sleep(3599)
    async with running(loop(), store) as session:
        await session.answer(session.gates()[0].id, "approve", by="ops")
        await session.wait_idle()
    page = await draw(store)
    gate = page.one("gate")
    assert (gate.end - gate.start, gate.status, gate.gaps) == (pytest.approx(3600), "approved", [])
    assert page.linked(gate, "Call") == [page.one("tool")]
    assert page.one("mark").label.startswith("the clock went back")


async def test_the_transcript_is_whole_and_in_the_order_that_the_model_saw(store, autojump_clock):
    long, history = "x" * 50_000 + " the end", [lr.UserMessage("earlier"), lr.AssistantMessage("indeed")]
    first = lr.ModelResponse([lr.Reasoning("hm"), call("work", seconds=1)], model="small")
    async with lr.open_runtime(lr.Rig(loop(first, long, call("pay"))), store=store) as runtime:
        session = await runtime.session("s", history=history)
        await session.submit(["one", lr.Document(b"%PDF", "application/pdf", name="a.pdf")])
        await session.submit("two")
        await (await session.submit("three")).cancel()
        await session.submit("four")
        await until(session.gates)
    page = await draw(store)
    assert page.said == [
        ("history imported", "Messages: 2"),
        ("user, imported", "earlier"),
        ("assistant, imported", "indeed"),
        ("user", "one\n[a.pdf, application/pdf, 4 bytes]"),
        ("reasoning", "hm"),
        ("main (small)", ""),
        ("calls work", '{"seconds": 1}'),
        ("user, withdrawn and never sent", "three"),
        ("work: ok", "worked"),
        ("main", long),
        ("user", "two"),
        ("main", ""),
        ("calls pay", "{}"),
        ("allow pay?", "Use pay"),
        ("the session stopped: runtime_closed", ""),
        ("user, queued and not sent yet", "four"),
    ]
    waited = page.all("queued")[0]
    assert (waited.end - waited.start, page.linked(waited, "Became")[0].label) == (pytest.approx(1), "two")


async def test_a_call_links_to_what_it_started_with_the_cost(store, autojump_clock):
    @lr.tool
    async def rate(ctx: lr.ToolContext) -> str:
        return await ctx.run_hustle("rating", "this")

    def spending(tokens):
        return lr.ModelResponse("done", usage=lr.Usage(tokens, 0))

    calls = [call("start_agent", agent="child", task=f"task {number}") for number in range(3)]
    rig = lr.Rig(
        lr.Loop("main", model=Script([*calls, call("rate")], spending(1)), tools=[rate], delegates=["child"]),
        lr.Loop("child", model=Script(*[lambda request: spending(10 + int(request.messages[0].text[-1]))] * 3)),
        hustles=[lr.Hustle("rating", model=Script(spending(100)), instructions="Rate.")],
    )
    async with running(rig, store) as session:
        reply = await session.ask("go")
    page = await draw(store)
    started = {}
    for bar in *page.all("wait"), page.one("tool"):
        [other] = page.linked(bar, "Started")
        assert page.linked(other, "Started by") == [bar]
        started[other.label] = bar.usage[0]
    assert started == {"task 0": 10, "task 1": 11, "task 2": 12, "rating": 100}
    assert page.one("turn", "go").usage[0] == reply.usage.input_tokens == 134


async def test_an_unknown_event_is_a_mark(store, autojump_clock):
    @attrs.frozen(kw_only=True, eq=False, repr=False)
    class Invented(ev.TurnEvent):
        what: str

    await stop_after_a_second(loop(), store)
    events = await events_of(store)
    page = await Copy([*events, Invented(at=events[-1].at, loop="?", loop_id="?", turn_id="?", what="new")]).draw()
    assert "what: 'new'" in page.one("mark", "Invented").facts["Fields"]


async def test_every_record_of_format_1_is_drawn(tmp_path):
    path = loaded("v1.sql", tmp_path / "v1.db")
    await lr.stores.migrate(path)
    page = await draw(path, "story")
    assert not [bar for bar in page.bars if "Fields" in bar.facts]
    assert page.data["spending"][-1][1] == page.data["usage"]["input_tokens"] + page.data["usage"]["output_tokens"]
    assert (await draw(path, "parked")).data["headline"] == "stopped, waiting on gate"


async def test_from_a_runtime_on_postgres(postgres_url):
    async with lr.open_runtime(lr.Rig(loop(call("work", seconds=0))), store=postgres_url) as runtime:
        await (await runtime.session("s")).ask("go")
        html = await timeline.render(runtime, "s")
        with pytest.raises(lr.errors.SessionNotFoundError):
            await timeline.render(runtime, "other")
    assert timeline.CONTENT_SECURITY_POLICY in html
    assert Page(html).data["headline"].startswith("idle at its last event")
    assert ("work: ok", "worked") in Page(html).said


async def test_a_handoff_an_edited_approval_and_a_fork(store, autojump_clock):
    @lr.tool(approval=True)
    async def refund(amount: int) -> str:
        return f"refunded {amount}"

    done = lr.ModelResponse("done", usage=lr.Usage(7, 0))
    rig = lr.Rig(
        lr.Loop("triage", model=Script(call("hand_off", agent="billing")), handoffs=["billing"]),
        lr.Loop("billing", model=Script(call("refund", amount=900), done), tools=[refund]),
    )
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        await session.submit("my money")
        await until(session.gates)
        await session.answer(session.gates()[0].id, "approve", by="ops", arguments={"amount": 9})
        await session.wait_idle()
        await runtime.fork("s", id="copy")
    page, fork = await draw(store), await draw(store, "copy")
    assert [row["name"] for row in page.data["rows"]] == ["session", "triage → billing"]
    assert {("triage handed off to billing", ""), ("billing", "done")} <= set(page.said)
    assert page.one("gate").status == "approved with other arguments"
    assert json.loads(page.one("tool", "refund").facts["Arguments as approved"]) == {"amount": 9}
    assert {("forked from s", ""), ("user, imported", "my money")} <= set(fork.said)
    assert (fork.data["inherited"], fork.all("tool")) == (7, [])
    assert not [bar for bar in page.bars + fork.bars if "Fields" in bar.facts]


async def test_a_deferred_call_and_a_delayed_input_wait_across_a_restart(store, autojump_clock):
    @lr.tool
    async def order() -> lr.Deferred:
        return lr.Deferred()

    main = lr.Loop("main", model=Script(call("order")), tools=[order])
    async with running(main, store) as session:
        await session.submit("now")
        await session.submit("later", delay=150)
        await trio.sleep(1)
    page = await draw(store)
    assert (page.one("wait").status, page.one("queued", "delayed").status) == ("still waiting", "still waiting")
    await trio.sleep(59)
    async with running(main, store) as session:
        await session.complete(page.one("wait").facts["Call"], "shipped")
        await trio.sleep(100)
    page = await draw(store)
    waited, delayed = page.one("wait"), page.one("queued", "delayed")
    assert (waited.end - waited.start, waited.status, waited.gaps) == (pytest.approx(60), "ok", [])
    [due] = [each for each in await events_of(store) if isinstance(each, ev.InputDue)]
    assert (delayed.start, delayed.end) == (0, pytest.approx(due.at - page.data["origin"]))
    assert delayed.end > waited.end
    assert page.linked(delayed, "Became")[0].label == "later"
