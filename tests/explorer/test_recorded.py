import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FunctionModel, check_rig, recorded_model
from support import Script, call, running

INPUTS = "What do a lamp and a desk cost?", "Thanks."


def shop(model, lamp=30):
    @lr.tool
    async def price(item: str) -> int:
        await trio.sleep(0.002 if item == "lamp" else 0)  # so that the results are stored out of order
        return lamp if item == "lamp" else 200

    return lr.Rig(lr.Loop("clerk", model=model, tools=[price]))


async def converse(rig, inputs=INPUTS, store=None):
    async with running(rig, store) as session:
        return [(await session.ask(input)).text for input in inputs], session.usage


async def record(store):
    total = lr.ModelResponse("230 in all.", usage=lr.Usage(7, 3))
    await converse(shop(Script([call("price", item="lamp"), call("price", item="desk")], total, "Bye.")), store=store)
    return await recorded_model(store, "s")


async def test_a_stored_session_is_given_again_as_often_as_it_is_asked(tmp_path):
    model = await record(tmp_path / "sessions.db")
    for _ in range(2):
        assert await converse(shop(model)) == (["230 in all.", "Bye."], lr.Usage(7, 3))
    with pytest.raises(lr.errors.SessionNotFoundError):
        await recorded_model(tmp_path / "sessions.db", "another")


@pytest.mark.parametrize(
    ("lamp", "inputs", "words"),
    [
        (31, INPUTS, r"message 3 of 'clerk' differs .* the result '31' \(ok\), where event \d+ has the result '30'"),
        (30, (INPUTS[0], "No."), "message 6 of 'clerk' differs .* the user's 'No.', where .* 'Thanks.'"),
        (30, (*INPUTS, "More."), "message 8 .* the recording has ended"),
    ],
)
async def test_it_says_where_the_conversation_differs(lamp, inputs, words):
    model = await record(lr.MemoryStore())
    with pytest.raises(lr.errors.TurnFailedError, match=words):
        await converse(shop(model, lamp), inputs)


def test_check_rig_runs_a_recording_through_faults_and_fails_on_a_real_difference():
    model = trio.run(record, lr.MemoryStore())

    def verify(outcomes):
        assert not any(isinstance(each, lr.errors.TurnFailedError) for each in outcomes), outcomes

    check_rig(lambda: (shop(model), verify), *INPUTS, max_runs=40)
    with pytest.raises(ExplorationError, match="message 3 of 'clerk' differs"):
        check_rig(lambda: (shop(model, lamp=31), lambda: None), *INPUTS)


async def test_a_turn_that_failed_fails_again_and_the_next_goes_on():
    async def outcomes(model, store=None):
        async with running(shop(model), store) as session:
            with pytest.raises(lr.errors.TurnFailedError) as caught:
                await session.ask("one")
            return str(caught.value), (await session.ask("two")).text

    await outcomes(Script(lr.errors.ModelError("down"), "Two."), store := lr.MemoryStore())
    failed, answer = await outcomes(await recorded_model(store, "s"))
    assert "no further reply" in failed
    assert answer == "Two."


async def test_each_child_gets_its_own_replies():
    def respond(request):
        if request.loop == "child":
            return request.messages[0].text.upper()
        calls = [call("start_agent", agent="child", task=task) for task in ("one", "two")]
        return calls if len(request.messages) == 1 else "Both are done."

    async def results(model, store=None):
        rig = lr.Rig(lr.Loop("lead", model=model, delegates=["child"]), lr.Loop("child", model=model))
        async with running(rig, store) as session:
            await session.ask("go")
            return [message.text for message in await session.history()][2:]

    await results(FunctionModel(respond), store := lr.MemoryStore())
    one, two, last = await results(await recorded_model(store, "s"))
    assert ("ONE" in one, "TWO" in two, last) == (True, True, "Both are done.")


async def test_a_compacted_conversation_goes_on_from_its_summary():
    async def answers(model, store=None):
        async with running(lr.Loop("clerk", model=model), store) as session:
            texts = []
            for input in "abc":
                texts.append((await session.ask(input)).text)
                await session.compact()
            return texts

    await answers(Script("A", "First summary.", "B", "Second summary.", "C", "Third."), store := lr.MemoryStore())
    assert await answers(await recorded_model(store, "s")) == ["A", "B", "C"]
