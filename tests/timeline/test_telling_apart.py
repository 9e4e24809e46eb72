"""Things that look alike in the journal, and must not on the page."""

import threading
from contextlib import suppress
from functools import partial

import pytest
import trio

import looprig_trio as lr
from durable.kit import DAY, agent, flow, ref_to
from looprig_trio.tools import ask_user
from support import Script, call, running, until
from timeline.pages import draw

HASTY = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=0.2))


@pytest.fixture
def block():
    """Blocks a thread until the test is over."""
    over = threading.Event()
    yield partial(over.wait, 60)
    over.set()


def roles(page):
    """What each call or step was to the teardown."""
    teardown = page.bars.index(page.one("teardown"))
    return [[name for name, id in bar.links if id == teardown] for bar in page.all("tool") + page.all("step")]


@pytest.mark.parametrize(
    ("earlier", "last", "expected"),
    [
        (["thread"], None, ["Left behind before"]),
        (["thread"], "thread", ["Left behind before", "Held up loop_drain"]),
        (["thread", "thread"], "task", ["Left behind before", "Left behind before", "Held up loop_drain"]),
        (["task"], "thread", ["Held up loop_drain", "Held up loop_drain"]),
        (["task", "thread"], None, ["May have held up loop_drain"] * 2),
    ],
)
async def test_a_thread_from_an_earlier_timeout_holds_up_nothing(block, earlier, last, expected):
    begun, over = [], trio.Event()

    @lr.tool
    async def work(how: str, ctx: lr.ToolContext) -> None:
        begun.append(how)
        if how == "thread":
            await ctx.run_in_thread(block)
        with trio.CancelScope(shield=True):
            await over.wait()

    hows = [*earlier, *filter(None, [last])]
    main = lr.Loop("main", model=Script(*(call("work", how=how) for how in hows)), tools=[work])
    async with running(lr.Rig(main, limits=HASTY), store := lr.MemoryStore()) as session:
        for count in range(1, len(hows) + 1):
            await session.submit("go")
            await until(lambda: len(begun) == count)  # noqa: B023
            await trio.sleep(0.05)
            if count <= len(earlier):
                await session.interrupt()
                await session.wait_idle()
        with suppress(lr.errors.SessionError):
            await session.shutdown()
        over.set()
    page = await draw(store)
    assert roles(page) == [[each] for each in expected]
    [drain] = [step for step in page.data["teardowns"][0]["steps"] if step["name"] == "loop_drain"]
    left_before = [page.bars[job["bar"]] for job in drain["jobs"] if job["outcome"] == "left before"]
    assert [bar.status for bar in left_before] == ["unknown, thread left behind"] * expected.count("Left behind before")


async def test_nor_does_the_thread_of_a_steps_earlier_try(block):
    begun = []

    def upload():
        begun.append(True)
        block()

    async def send(input, ctx):
        await ctx.step("upload", upload, idempotent=True, retries=1, timeout=1)

    async with running(flow(send, limits=HASTY), store := lr.MemoryStore()) as session:
        await session.submit("go")
        await until(lambda: len(begun) == 2)
        with suppress(lr.errors.SessionError):
            await session.shutdown()
    assert roles(await draw(store)) == [["Left behind before"], ["Held up loop_drain"]]


async def hustles(store, *seconds, ending="timeout", stubborn=0.0):
    """Runs that are admitted together, to a lane with one slot. Each is cut off after 5 s."""

    async def think(request):
        try:
            await trio.sleep(float(request.messages[0].text))
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.sleep(stubborn)
            raise
        return "ok"

    async def run(each):
        with suppress(lr.errors.LooprigError), trio.move_on_after(5 if ending == "caller" else 99):
            await session.run_hustle("h", str(each))

    hustle = lr.Hustle("h", model=Script(*[think] * 9), instructions="Go.", timeout=5 if ending == "timeout" else 99)
    rig = lr.Rig(lr.Loop("main", model=Script()), hustles=[hustle], limits=lr.Limits(lane_running=1))
    async with running(rig, store) as session, trio.open_nursery() as nursery:
        for each in seconds:
            nursery.start_soon(run, each)
            await trio.sleep(0.001)
        if ending == "shutdown":
            await trio.sleep(5)
            await session.shutdown()
    return await draw(store)


@pytest.mark.parametrize("ending", ["timeout", "caller", "shutdown"])
async def test_a_hustle_that_is_slow_to_cancel_never_queued(store, autojump_clock, ending):
    page = await hustles(store, 60, ending=ending, stubborn=0.7)
    bar = page.one("hustle")
    assert not page.all("queued")
    assert (bar.start, bar.end) == (0, pytest.approx(5.7, abs=0.01))
    assert "Note" not in bar.facts


async def test_a_hustle_that_did_queue_keeps_its_wait(store, autojump_clock):
    page = await hustles(store, 2, 60, 1)
    assert [bar.end for bar in page.all("queued")] == pytest.approx([2, 7])


async def test_a_hustle_that_may_have_done_both_says_so(store, autojump_clock):
    page = await hustles(store, 2, 60, stubborn=0.7)
    assert not page.all("queued")
    assert "does not say" in page.all("hustle")[1].facts["Note"]


async def test_an_input_that_waited_says_when_it_was_submitted(store, autojump_clock):
    async def slowly(_):
        await trio.sleep(60)
        return "done"

    async with ref_to(lr.Rig(agent(slowly)), store) as ref:
        await ref.submit("now")
        await ref.submit("next")
        await ref.submit("never", delay=9 * DAY)
        await (await ref.submit("soon", delay=600)).reply()
    inputs = [entry for entry in (await draw(store)).data["transcript"] if entry["role"] == "user"]
    submitted = "Submitted 2027-01-15 08:00:00 UTC"
    assert [(entry["heading"], entry["about"]) for entry in inputs] == [
        ("user", ""),
        ("user", submitted),
        ("user, delayed", f"{submitted}, due 2027-01-15 08:10:00 UTC"),
        ("user, delayed and not sent yet", f"{submitted}, due 2027-01-24 08:00:00 UTC"),
    ]


async def test_parallel_gates_and_their_answers_name_their_calls(store, autojump_clock):
    @lr.tool(approval=True)
    async def pay(to: str) -> str:
        return "paid"

    calls = [call("pay", to="ada"), call("pay", to="ada"), call("ask_user", question="Why?")]
    async with running(lr.Loop("main", model=Script(calls), tools=[pay, ask_user]), store) as session:
        await session.submit("go")
        await until(lambda: len(session.gates()) == 3)
        first, second, question = sorted(session.gates(), key=lambda gate: gate.id)
        await session.answer(second.id, "deny", by="ops")
        await session.answer(question.id, "approve", text="Because.")
        await session.answer(first.id, "approve")
        await session.wait_idle()
    page = await draw(store)
    said = {(entry["heading"], entry["about"]) for entry in page.data["transcript"]}
    assert said >= {
        ("calls pay (1 of 2)", ""),
        ("allow pay (1 of 2)?", '{"to": "ada"}'),
        ("allow pay (2 of 2)?", '{"to": "ada"}'),
        ("denied by ops", 'pay (2 of 2) {"to": "ada"}'),
        ("approved", 'pay (1 of 2) {"to": "ada"}'),
        ("answered", "Why?"),
        ("pay (1 of 2): ok", ""),
        ("pay (2 of 2): denied", ""),
    }
    assert len({bar.label for bar in page.all("gate")}) == 3


async def test_parallel_approvals_and_children_of_a_workflow(store, autojump_clock):
    async def claim(input, ctx):
        async with trio.open_nursery() as nursery:
            for name in "front", "back":
                nursery.start_soon(ctx.ask, name, "agent", "Check the photo.")
                nursery.start_soon(partial(ctx.approval, f"pay-{name}", "Pay?", arguments={"for": name}))

    async with running(flow(claim, agent(lambda _: "fine")), store) as session:
        await session.submit("go")
        await until(lambda: len(session.gates()) == 2)
        for gate in session.gates():
            await session.answer(gate.id, "approve")
        await session.wait_idle()
    page = await draw(store)
    answers = {entry["about"] for entry in page.data["transcript"] if entry["heading"] == "approved"}
    assert answers == {'pay-front {"for": "front"}', 'pay-back {"for": "back"}'}
    children = [row for row in page.data["rows"] if row["depth"]]
    assert [row["name"] for row in children] == ["agent 1", "agent 2"]
    assert {row["task"] for row in children} == {"front", "back"}
