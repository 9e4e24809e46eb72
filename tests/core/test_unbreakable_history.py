"""Whatever a conversation has come to hold, there is a way for it to go on."""

from types import SimpleNamespace as Hook

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from restarts import near_and_far, reached, texts
from support import Script, assert_valid, call, running

WINDOW = 2000  # in tokens, of four characters each


@lr.tool
async def read(text: str = "data", padding: int = 0) -> str:
    return "." * padding + text[::-1] + "." * padding  # backwards, so that the call does not hold it too


def main(model, **options):
    return lr.Loop("main", model=model, tools=[read], **options)


def strict(model):
    """Refuses what is too long, and the word BAD. Its summaries keep the word NEEDLE."""

    async def reply(request):
        assert_valid(request.messages)
        said = " ".join(texts(request.messages))
        if len(said) > WINDOW * 4:
            raise errors.ModelError("too long", status=400, too_long=True)
        if "BAD" in said:
            raise errors.ModelError("content filter", status=400)
        if request.loop == "compaction":
            return "A summary." + " NEEDLE" * ("NEEDLE" in said)
        return await model.function(request)

    return FunctionModel(reply)


@pytest.mark.parametrize("nothing", ["", lr.AssistantMessage([]), lr.Reasoning("That is all.")])
async def test_a_model_may_have_nothing_to_add_after_a_tool(nothing):
    store, model = lr.MemoryStore(), Script(["Reading it.", call("read")], nothing, "Yes.")
    async with running(main(model), store) as session:
        assert (await session.ask("Read it.")).text == ""
    async with running(main(model), store) as session:
        assert (await session.ask("Did you?")).text == "Yes."


@pytest.mark.parametrize("replies", [[""], [call("read"), lr.AssistantMessage("", truncated=True)]])
async def test_an_empty_reply_still_fails_if_nothing_was_done_or_it_was_cut_short(replies):
    async with running(main(Script(call("read"), "done", *replies))) as session:
        await session.ask("one")
        with pytest.raises(errors.TurnFailedError, match="empty_response"):
            await session.ask("two")


async def test_a_loop_with_an_output_type_is_asked_for_its_answer():
    async with running(main(Script(call("read"), "", '{"n": 1}'), output=dict[str, int])) as session:
        assert (await session.ask("go")).output == {"n": 1}


@pytest.mark.parametrize(
    "calls",
    [
        [call("read", text="ELDEEN", padding=10_000)],
        [call("read", text=each, padding=3000) for each in ("a", "ELDEEN")],
    ],
    ids=["one", "several"],
)
async def test_results_larger_than_the_context_are_summarised_and_the_model_is_told(calls):
    model = Script(calls, "", "Next.")
    async with running(main(strict(model), compact=WINDOW)) as session:
        await session.ask("Find the thing.")
        assert (await session.ask("Thanks.")).text == "Next."
        assert max(map(len, texts(await session.history()))) > 6000
    [summary] = texts(model.requests[1].messages)
    assert all(words in summary for words in ("NEEDLE", "too large", "Find the thing."))


@pytest.mark.parametrize(("padding", "stays"), [(1500, True), (3000, False), (10_000, False)])
async def test_a_result_that_comes_when_the_context_is_nearly_full_is_not_lost_unread(padding, stays):
    model = Script("Hello.", lr.ModelResponse(call("read", text="ELDEEN", padding=padding), usage=lr.Usage(WINDOW - 1)))
    async with running(main(strict(model), compact=WINDOW)) as session:
        await session.ask("Hi.")
        await session.ask("Find the thing.")
    seen = model.requests[-1].messages
    assert ("NEEDLE" in seen[-1].text, seen[-1].role == "tool", "too large" in seen[0].text) == (True, stays, not stays)


async def test_a_result_of_any_size_costs_a_bounded_number_of_summaries():
    summaries = []

    async def count(request, call, ctx):
        summaries.append(request.loop == "compaction")
        return await call(request)

    loop = main(strict(Script(call("read", padding=120_000))), compact=WINDOW)
    async with running(lr.Rig(loop, hooks=[Hook(around_model=count)])) as session:
        assert (await session.ask("go")).text == "done"
    assert 0 < sum(summaries) < 12


async def test_with_no_automatic_compaction_compact_and_retry_get_past_a_large_result():
    model = Script(call("read", text="ELDEEN", padding=10_000))
    async with running(main(strict(model))) as session:
        ticket = await session.submit("Find the thing.")
        with pytest.raises(errors.TurnFailedError, match="too long"):
            await ticket.reply()
        assert await session.compact()
        await ticket.retry()
        assert (await ticket.reply()).text == "done"
    assert all(words in model.requests[-1].messages[0].text for words in ("NEEDLE", "too large", "Find the thing."))


@near_and_far
@pytest.mark.parametrize(
    ("input", "replies"),
    [("BAD", []), ("x" * 10_000, []), ("Read it.", [[call("read"), call("read", text="DAB")]])],
    ids=["the input", "its size", "a result"],
)
async def test_what_a_provider_refused_stops_being_sent_once_its_ticket_is_cancelled(
    input, replies, far, autojump_clock
):
    store, model = lr.MemoryStore(), Script("Hello.", *replies)
    rig = lr.Rig(main(strict(model)))
    async with reached(rig, store, far) as session:
        await session.ask("Hi.")
        tickets = [await session.submit(input), await session.submit("Are you there?")]
        for ticket in tickets:
            with pytest.raises(errors.TurnFailedError, match=r"cancel.*ticket"):
                await ticket.reply()
    async with reached(rig, store, far) as session:
        refused = session.ticket(tickets[0].id)
        for _ in range(2):
            await refused.cancel()
        with pytest.raises(errors.RetryError):
            await refused.retry()
    async with running(rig, store) as session:
        assert (await session.ask("Sorry.")).text == "done"
        seen = texts(model.requests[-1].messages)
        assert await session.compact()
    assert (seen[:2], seen[-2:]) == (["Hi.", "Hello."], ["Are you there?", "Sorry."])


async def test_a_refused_steering_input_can_be_cancelled(autojump_clock):
    async def slowly(request):
        await trio.sleep(5)
        return call("read")

    model = Script(slowly)
    async with running(main(strict(model))) as session:
        await session.submit("Read it.")
        await trio.sleep(1)
        steering = await session.submit("BAD", steer=True)
        await session.wait_idle()
        await steering.cancel()
        assert (await session.ask("Sorry.")).text == "done"
    assert model.requests[-1].messages[0].text == "Read it."


async def test_an_outage_is_not_called_a_refusal_and_an_answered_input_stays():
    model = Script("Hello.", errors.ModelError("down", status=503))
    async with running(main(model)) as session:
        answered = await session.submit("Hi.")
        with pytest.raises(errors.TurnFailedError) as caught:
            await session.ask("Again.")
        await answered.cancel()
        await session.ask("And now?")
    assert "cancel" not in str(caught.value)
    assert texts(model.requests[-1].messages) == ["Hi.", "Hello.", "Again.", "And now?"]


async def test_history_from_dicts_can_be_restored_compacted_and_forked():
    called = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    exchange = [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": None, "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "c", "content": "NEEDLE"},
        lr.AssistantMessage("Read."),
    ]
    store, model = lr.MemoryStore(), Script()
    async with lr.open_runtime(lr.Rig(main(strict(model))), store=store) as runtime:
        await runtime.session("s", history=exchange)
    async with lr.open_runtime(lr.Rig(main(strict(model))), store=store) as runtime:
        fork = await runtime.fork("s")
        await fork.ask("Again.")
        await fork.compact()
        await fork.ask("And again.")
    assert texts(model.requests[0].messages) == ["Read it.", "", "NEEDLE", "Read.", "Again."]
    assert "NEEDLE" in model.requests[1].messages[0].text
