import pytest

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from restarts import crash_at_each_write, near_and_far, of, reached
from support import Script, call, journal, results, running


def costing(tokens, reply="done"):
    return lr.ModelResponse(reply, usage=lr.Usage(tokens))


def within(tokens, *loops, **options):
    return lr.Rig(*loops, limits=lr.Limits(tokens_per_session=tokens), **options)


async def assert_spent(session):
    with pytest.raises(errors.TurnFailedError, match="tokens_per_session") as caught:
        await session.ask("more")
    assert caught.value.reason == "token_limit"


@pytest.mark.parametrize("tokens", [0, -1, 1.5, "100", True])
def test_the_budget_is_a_whole_number(tokens):
    with pytest.raises(errors.DefinitionError, match="tokens_per_session"):
        lr.Limits(tokens_per_session=tokens)


@near_and_far
async def test_children_and_hustles_count_across_restarts(far, autojump_clock):
    store, model = lr.MemoryStore(), Script(costing(10, call("start_agent", agent="child", task="Work.")), costing(10))
    loops = lr.Loop("main", model=model, delegates=["child"]), lr.Loop("child", model=Script(costing(40)))
    rig = within(100, *loops, hustles=[lr.Hustle("title", model=Script(costing(40)), instructions="")])
    async with reached(rig, store, far) as session:
        await session.ask("go")
    async with running(rig, store) as session:
        await session.run_hustle("title", "Title it.")
        with pytest.raises(errors.RunError, match="tokens_per_session"):
            await session.run_hustle("title", "Again.")
    async with reached(rig, store, far) as session:
        await assert_spent(session)
    assert len(model.requests) == 2
    async with running(rig, store, "another") as session:
        assert (await session.ask("go")).text == "done"


async def test_the_calls_of_the_last_reply_run_and_a_higher_budget_lets_the_turn_go_on():
    @lr.tool
    async def fetch() -> str:
        return "data"

    store, loop = lr.MemoryStore(), lr.Loop("main", model=Script(costing(100, call("fetch"))), tools=[fetch])
    async with running(within(100, loop), store) as session:
        ticket = await session.submit("go")
        await session.wait_idle()
        await ticket.retry()
        with pytest.raises(errors.TurnFailedError, match="token_limit"):
            await ticket.reply()
        assert [each.text for each in await results(session)] == ["data"]
    async with running(within(200, loop), store) as session:
        await session.ticket(ticket.id).retry()
        assert (await session.ticket(ticket.id).reply()).text == "done"


async def test_a_child_that_spends_it_all_stops_its_parent_too():
    parent = Script(call("start_agent", agent="child", task="Work."))
    child = lr.Loop("child", model=FunctionModel(lambda _: costing(30, call("nothing"))))
    async with running(within(100, lr.Loop("main", model=parent, delegates=["child"]), child)) as session:
        await assert_spent(session)
        assert (session.usage.total_tokens, len(parent.requests)) == (120, 1)


@pytest.mark.parametrize("replies", [[costing(90)], [costing(10), errors.ModelError("long", too_long=True)]])
async def test_no_model_call_follows_a_compaction_that_spent_the_rest(replies):
    model = Script(*replies, costing(95, "summary"))
    async with running(within(100, lr.Loop("main", model=model, compact=100))) as session:
        await session.ask("go")
        await assert_spent(session)
    assert model.requests[-1].loop == "compaction"


async def test_reasoning_counts_against_a_budget():
    thinking = lr.ModelResponse("done", usage=lr.Usage(5, 95, reasoning_tokens=90))
    async with running(within(100, lr.Loop("main", model=Script(thinking)))) as session:
        await session.ask("go")
        await assert_spent(session)


async def test_a_fork_has_what_was_left_at_that_point():
    rig = within(100, lr.Loop("main", model=Script(costing(60), costing(60))))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").ask("one")
        await (second := await runtime.ref("s").submit("two")).reply()
        await assert_spent(await runtime.fork("s"))
        assert (await (await runtime.fork("s", before=second.id)).ask("two, edited")).text == "done"


async def test_no_crash_refills_the_budget(autojump_clock):
    async def story(runtime):
        with pytest.raises(errors.TurnFailedError, match="token_limit"):
            await runtime.ref("s").ask("go", key="k")

    async def verify(store):
        assert len(of(event.ModelReplied, await journal(store))) == 4

    loop = lr.Loop("main", model=FunctionModel(lambda _: costing(30, call("nothing"))))
    await crash_at_each_write(lambda: (within(100, loop), story, verify))
