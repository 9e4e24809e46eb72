import asyncio
import contextvars
import dataclasses
import itertools

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from support import Script, assert_valid, call, journal, names, results, running


@lr.tool
async def nap(seconds: float = 1) -> str:
    await trio.sleep(seconds)
    return "rested"


def loop(*replies, **options):
    return lr.Loop("main", model=Script(*replies), tools=[nap], **options)


def said(text, tokens):
    return lr.ModelResponse(text, usage=lr.Usage(tokens, 1))


class Streaming:
    """Emits its script: text or usage to emit, seconds to sleep, or an error to raise. One script per attempt."""

    def __init__(self, *scripts):
        self.scripts, self.began = list(scripts), []

    async def respond(self, request, emit):
        assert_valid(request.messages)
        self.began.append(trio.current_time())
        for item in self.scripts.pop(0) if self.scripts else ():
            if isinstance(item, Exception):
                raise item
            await (trio.sleep(item) if isinstance(item, int) else emit(item))
        return lr.ModelResponse("end")


async def test_a_turn_with_one_tool_takes_four_commits(autojump_clock):
    batches = []

    class Counting(lr.MemoryStore):
        async def append(self, lease, expected, records, summary):
            batches.append(len(records))
            await super().append(lease, expected, records, summary)

    store = Counting()
    async with running(loop(call("nap"), "three"), store) as session:
        batches.clear()
        assert (await session.ask("go")).text == "three"
        assert batches == [2, 2, 1, 2]
    assert names(await journal(store))[3:] == [
        *("InputAccepted", "TurnStarted", "ModelReplied", "ToolCallStarted", "ToolCallCompleted"),
        *("ModelReplied", "TurnDone", "SessionStopped"),
    ]


async def test_a_request_is_a_view_that_later_messages_do_not_change(autojump_clock):
    main = loop("a", "b")
    async with running(main) as session:
        await session.ask("one")
        await session.ask(["two", lr.Image(b"png")])
    first, second = (request.messages for request in main.model.requests)
    assert [message.text for message in first] == ["one"]
    assert [message.role for message in second[-2:]] == ["assistant", "user"]
    assert second[-1].content[1] == lr.Image(b"png")
    assert not hasattr(first, "append")
    with pytest.raises(IndexError):
        first[1]


async def test_a_key_gives_the_same_ticket_for_good(autojump_clock):
    store, main = lr.MemoryStore(), loop("once")
    async with running(main, store) as session:
        ticket = await session.submit("pay", key="k", context={"a": 1, "b": 2})
        assert await session.submit("pay", key="k", context={"b": 2, "a": 1}) == ticket
        await ticket.reply()
    async with running(main, store) as session:
        again = await session.submit("pay", key="k", context={"a": 1, "b": 2})
        assert (again.id, (await again.reply()).text) == (ticket.id, "once")
        assert session.ticket(ticket.id) == again
        with pytest.raises(errors.KeyConflictError):
            await session.submit("pay twice", key="k")
    assert len(main.model.requests) == 1


async def test_a_full_queue_rejects_durably_and_leaves_the_key_free(autojump_clock):
    store = lr.MemoryStore()
    async with running(loop(call("nap")), store) as session:
        tickets = [await session.submit(str(number)) for number in range(65)]
        with pytest.raises(errors.TurnRejectedError) as caught:
            await session.submit("over", key="k")
        assert caught.value.reason == "queue_full"
        assert names(await journal(store))[-1] == "TurnRejected"
        await session.wait_idle()
        assert [m.text for m in await session.history() if m.role == "user"] == list(map(str, range(65)))
        assert (await tickets[-1].reply()).text == (await session.ask("other", key="k")).text == "done"


async def test_steering_folds_in_after_the_results_and_shares_the_answer(autojump_clock):
    async with running(loop(call("nap"), "both", "later")) as session:
        first = await session.submit("one")
        await trio.sleep(0.5)
        queued, steered = await session.submit("queued"), await session.submit("also", steer=True)
        assert [(await ticket.reply()).text for ticket in (first, steered, queued)] == ["both", "both", "later"]
        assert [m.text for m in await session.history()] == ["one", "", "rested", "also", "both", "queued", "later"]


async def test_interrupt_keeps_what_finished_and_says_what_did_not(autojump_clock):
    calls = [call("nap", seconds=1), call("nap", seconds=9), call("nap", seconds=9)]
    async with running(lr.Rig(loop(calls), limits=lr.Limits(parallel_tool_calls=1))) as session:
        assert not await session.interrupt()
        ticket, queued = await session.submit("go"), await session.submit("next")
        await trio.sleep(2)
        assert await session.interrupt()
        with pytest.raises(errors.TurnInterruptedError):
            await ticket.reply()
        assert (await queued.reply()).text == "done"
        assert [result.status for result in await results(session)] == ["ok", "unknown", "not_started"]


async def test_two_interrupts_at_once_stop_one_turn(autojump_clock):
    async with running(loop(call("nap"), call("nap"))) as session, trio.open_nursery() as nursery:
        await session.submit("go")
        queued = await session.submit("next")
        await trio.sleep(0.5)
        nursery.start_soon(session.interrupt)
        nursery.start_soon(session.interrupt)
        assert (await queued.reply()).text == "done"


async def test_streamed_text_and_known_usage_survive_an_interrupt_and_a_restore(autojump_clock):
    store, main = lr.MemoryStore(), lr.Loop("main", model=Streaming([lr.Usage(7, 2), *"x" * 20, "", 99]))
    async with running(main, store) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await ticket.cancel()
        with pytest.raises(errors.TurnInterruptedError) as caught:
            await ticket.reply()
        assert errors.find(caught.value, errors.CommitError).reason == "turn cancelled"
    async with running(main, store) as session:
        await session.wait_idle()
        assert await session.history() == [lr.UserMessage("go"), lr.AssistantMessage("x" * 20, interrupted=True)]
        assert session.usage == lr.Usage(7, 2)


async def test_a_reply_that_comes_after_the_interrupt_runs_nothing(autojump_clock):
    async def stubborn(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
        return call("nap")

    async with running(loop(stubborn)) as session:
        await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        await trio.sleep(5)
        assert await session.history() == [lr.UserMessage("go")]


async def test_cancelling_ask_cancels_the_turn_unless_it_has_a_key(autojump_clock):
    async with running(loop(call("nap"), call("nap"))) as session:
        for key in None, "k":
            with trio.move_on_after(0.5):
                await session.ask("go", key=key)
            await session.wait_idle()
        assert [result.status for result in await results(session)] == ["unknown", "ok"]


async def test_an_ask_that_is_cancelled_before_its_input_is_taken_leaves_no_turn_running(autojump_clock):
    async with running(loop(call("nap"))) as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.ask, "go")
            await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await trio.sleep(5)
        assert "done" not in [message.text for message in await session.history()]


async def test_a_withdrawn_input_never_enters_the_conversation(autojump_clock):
    async with running(loop(call("nap"))) as session:
        first, second = await session.submit("one"), await session.submit("two")
        with trio.move_on_after(0.1):
            await first.reply()
        await second.cancel()
        await session.wait_idle()
        await first.cancel()
        assert (await first.reply()).text == "done"
        with pytest.raises(errors.TurnInterruptedError):
            await second.reply()
        assert "two" not in [message.text for message in await session.history()]


async def test_retry_continues_a_failed_turn_without_repeating_its_tools(autojump_clock):
    store, main = lr.MemoryStore(), loop(call("nap"), errors.ModelError("down"), "up", errors.ModelError())
    async with running(main, store) as session:
        with pytest.raises(errors.TurnFailedError, match="down") as caught:
            await session.ask("go", key="k")
        assert isinstance(caught.value.cause, errors.ModelError)
    async with running(main, store) as session:
        ticket = await session.submit("go", key="k")
        await ticket.retry()
        assert (await ticket.reply()).text == "up"
        assert len(await results(session)) == 1
        with pytest.raises(errors.RetryError, match="has failed"):
            await ticket.retry()
        failed = await session.submit("again")
        await session.ask("queued input survives a failure")
        with pytest.raises(errors.RetryError, match="moved on"):
            await failed.retry()


@pytest.mark.parametrize(
    ("replies", "limits", "reason"),
    [
        ([KeyError("secret")], {}, "model_error"),
        ([lambda request: 42], {}, "model_error"),
        ([""], {}, "empty_response"),
        ([call("nap")] * 3, {"steps_per_turn": 3}, "step_limit"),
        ([said(call("nap"), 9)] * 2, {"tokens_per_turn": 20}, "token_limit"),
    ],
)
async def test_a_failed_turn_names_its_reason_and_the_next_one_works(replies, limits, reason, autojump_clock):
    main = loop(*replies)
    async with running(lr.Rig(main, limits=lr.Limits(**limits))) as session:
        with pytest.raises(errors.TurnFailedError) as caught:
            await session.ask("go")
        assert (caught.value.reason, len(main.model.requests)) == (reason, len(replies))
        assert (await session.ask("next")).text == "done"


async def test_retries_honour_retry_after_and_tell_subscribers_to_drop_the_attempt(autojump_clock):
    model = Streaming(["a", lr.Usage(1, 1), errors.ModelError(retryable=True, retry_after=7)], ["b", "c", 500], ["d"])
    async with running(lr.Loop("main", model=model)) as session, session.subscribe() as events:
        assert (await session.ask("go")).usage == lr.Usage(1, 1)
        await session.shutdown()
        live = [e async for e in events if isinstance(e, event.LiveEvent)]
    assert [(getattr(e, "text", "drop"), e.attempt, getattr(e, "offset", None)) for e in live] == [
        *(("a", 1, 0), ("drop", 1, None), ("b", 2, 0), ("c", 2, 1), ("drop", 2, None), ("d", 3, 0))
    ]
    assert model.began[1] - model.began[0] == 7
    assert 120 < model.began[2] - model.began[1] < 122


@pytest.mark.parametrize(
    ("script", "attempts"),
    [([50], 3), (["a", 7], 3), ([errors.ModelError(retryable=True, retry_after=61)], 1), ([errors.ModelError()], 1)],
)
async def test_retries_are_bounded(script, attempts, autojump_clock):
    model = Streaming(*[script] * 9)
    limits = lr.Limits(first_event_timeout=30, silence_timeout=5)
    async with running(lr.Rig(lr.Loop("main", model=model), limits=limits)) as session:
        with pytest.raises(errors.TurnFailedError):
            await session.ask("go")
        assert len(model.began) == attempts


@dataclasses.dataclass
class Verdict:
    ok: bool


async def test_structured_output_is_corrected_a_bounded_number_of_times(autojump_clock):
    main = loop('{"ok": "false"}', '{"ok": false}', "no", "no", "no", output=Verdict)
    async with running(main) as session:
        assert (await session.ask("go")).output == Verdict(False)
        assert main.model.requests[0].output_schema["required"] == ["ok"]
        assert "$.ok" in main.model.requests[1].messages[-1].text
        with pytest.raises(errors.TurnFailedError, match="invalid_output"):
            await session.ask("again")


async def test_tools_get_deps_and_context_but_no_callers_variables(autojump_clock):
    variable = contextvars.ContextVar("variable", default="clean")

    @lr.tool
    async def look(ctx: lr.ToolContext) -> list:
        await ctx.progress("half")
        return [ctx.session_id, ctx.loop, ctx.deps, ctx.context, variable.get(), ctx.call_id]

    async def deps(session_id):
        return session_id.upper()

    main = lr.Loop("main", model=Script(call("look")), tools=[look], instructions=lambda deps: f"for {deps}")
    async with lr.open_runtime(lr.Rig(main), store=lr.MemoryStore(), deps=deps) as runtime:
        variable.set("leaked")
        session = await runtime.session("s")
        async with session.subscribe() as events:
            await session.ask("go", context={"user": 1})
            await session.shutdown()
            assert [e.text async for e in events if isinstance(e, event.ToolProgress)] == ["half"]
        [result] = await results(session)
    assert result.text == f'["s", "main", "S", {{"user": 1}}, "clean", "{result.call_id}"]'
    assert main.model.requests[0].instructions == "for S"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"input": 42}, errors.InvalidArgumentError),
        ({"input": {"text": object()}}, errors.InvalidArgumentError),
        ({"input": "x", "context": float("nan")}, errors.InvalidArgumentError),
        ({"input": "x", "context": object()}, errors.InvalidArgumentError),
        ({"input": "x", "key": 1}, errors.InvalidArgumentError),
        ({"input": "é" * (8 * 2**20) + "x"}, errors.InputTooLargeError),
        ({"input": "x", "loop": "nobody"}, errors.SessionError),
    ],
)
async def test_bad_input_is_refused_before_it_is_stored(arguments, error, autojump_clock):
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        with pytest.raises(error):
            await session.submit(**arguments)
    assert "InputAccepted" not in names(await journal(store))


async def test_each_loop_has_a_conversation_of_its_own(autojump_clock):
    async with running(lr.Rig(loop("first"), lr.Loop("other", model=Script("second")))) as session:
        assert (await session.ask("hi", loop="other")).text == "second"
        assert await session.history() == []


async def test_a_repeated_id_is_a_transient_rejection(autojump_clock):
    ids = itertools.chain(["a", "a"], itertools.count())
    async with running(loop(), ids=lambda: next(ids)) as session:
        await session.ask("one")
        with pytest.raises(errors.TurnRejectedError, match="internal"):
            await session.ask("two")
        assert (await session.ask("two")).text == "done"


async def test_a_slow_subscriber_loses_deltas_but_no_durable_event_and_holds_up_nobody(autojump_clock):
    main = lr.Loop("main", model=Script(*["x" * 2000] * 3, chunk=1))
    async with running(main) as session, session.subscribe(after=0) as slow, session.subscribe() as quick:
        seen = []

        async def keep_up():
            async for each in quick:
                seen.append(each)
                await trio.lowlevel.checkpoint()

        await anext(slow)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_up)
            for _ in range(100):
                await session.ask("go")
            await session.shutdown()
        late = [each async for each in slow]
    assert names(seen).count("TokenDelta") == 6000 + 97 * 4
    assert [e.seq for e in late if isinstance(e, event.DurableEvent)] == list(range(2, seen[-1].seq + 1))
    assert len(late) < len(seen)


async def test_a_replay_goes_past_the_stop_of_an_earlier_life(autojump_clock):
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        await session.ask("one")
    async with running(loop(), store) as session, session.subscribe(after=0) as events:
        await session.ask("two")
        await session.shutdown()
        assert [each async for each in events if isinstance(each, event.DurableEvent)] == await journal(store)
    with pytest.raises(errors.InvalidArgumentError, match="async with"):
        await anext(session.subscribe())


async def test_a_key_repeats_its_failure_and_says_how_to_go_on():
    async with running(lr.Loop("a", model=Script(errors.ModelError("wrong key")))) as session:
        for notes in 0, 1:
            with pytest.raises(errors.TurnFailedError, match="wrong key") as caught:
                await session.ask("go", key="k")
            assert len(getattr(caught.value, "__notes__", [])) == notes
        await session.ticket(caught.value.__notes__[0].split("'")[1]).retry()
        assert (await session.ask("go", key="k")).text == "done"


def test_asyncio_is_told_to_use_trio():
    async def main():
        async with running(lr.Loop("a", model=Script())):
            pass

    with pytest.raises(RuntimeError, match=r"trio\.run"):
        asyncio.run(main())
