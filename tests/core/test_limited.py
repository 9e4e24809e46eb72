"""`Limited`, and all that it meets."""

import asyncio
import threading

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.models import Fallback, Limited
from looprig_trio.testing import FunctionModel, check_rig, pause
from model_doubles import Provider, Wrapper, as_it_is, ask_all, down, runtime_of, too_many

AROUND = pytest.mark.parametrize(
    "around",
    [as_it_is, Wrapper, Fallback, lambda model: Wrapper(Fallback(model)), lambda model: lambda deps: model],
    ids=["alone", "in a wrapper", "in a fallback", "in both", "from a function"],
)


class Passing:
    async def around_model(self, request, call, ctx):
        return await call(request)


@AROUND
async def test_attempts_wait_their_turn_on_no_deadline(around, autojump_clock):
    model = Provider(seconds=4)
    limits = {"first_event_timeout": 5, "silence_timeout": 5, "hook_timeout": 1, "model_retries": 0}
    async with runtime_of(around(Limited(model, at_once=2)), hooks=[Passing()], **limits) as runtime:
        assert await ask_all(runtime, range(7)) == ["ok"] * 7
    assert model.times == [0, 0, 4, 4, 8, 8, 12]


@AROUND
async def test_no_minute_has_more_starts_than_allowed_and_retries_count(around, autojump_clock):
    model = Provider(down())
    async with runtime_of(around(Limited(model, per_minute=2)), silence_timeout=5) as runtime:
        await ask_all(runtime, "a")
        await trio.sleep(30)
        await ask_all(runtime, "bcd")
    assert model.times == [0, 0, 60, 60, 120]


@AROUND
async def test_the_deadline_runs_again_after_the_wait(around, autojump_clock):
    model = Provider(seconds=1000)
    async with runtime_of(around(Limited(model, at_once=1)), first_event_timeout=5, model_retries=0) as runtime:
        for ticket in [await runtime.ref(id).submit("go") for id in "ab"]:
            with pytest.raises(errors.TurnFailedError, match="silent for 5 s"):
                await ticket.reply()
        assert trio.current_time() == 10


async def test_a_busy_session_does_not_crowd_out_the_others(autojump_clock):
    model = Provider(seconds=1)
    async with runtime_of(Limited(model, at_once=1)) as runtime, trio.open_nursery() as nursery:
        busy = await runtime.session("a")
        for _ in range(4):
            nursery.start_soon(busy.run_hustle, "title", "It.")
        await trio.sleep(0.5)
        await ask_all(runtime, "bc")
    assert "".join(id for _, id in model.starts) == "aabcaa"


@AROUND
async def test_a_hustles_timeout_counts_only_its_work(around, autojump_clock):
    model = Provider(seconds=4)
    async with runtime_of(around(Limited(model, per_minute=1)), timeout=5) as runtime:
        session = await runtime.session("s")
        assert [await session.run_hustle("title", "It.") for _ in range(2)] == ["ok", "ok"]
        with pytest.raises(errors.RunError, match="caller's deadline"):
            await session.run_hustle("title", "It.", deadline=trio.current_time() + 10)
        model.seconds = 6
        with pytest.raises(errors.RunError, match="timeout of 5 s"):
            await session.run_hustle("title", "It.")
        assert trio.current_time() == 125


async def test_nor_does_a_hook_pay_for_the_wait_of_a_model_or_hustle_of_its_own(autojump_clock):
    judge = Limited(Provider(), per_minute=1)

    async def ignore(_):
        pass

    class Judging:
        async def on_input(self, message, ctx):
            await judge.respond(lr.ModelRequest(messages=[message]), ignore)
            return message

        async def around_tool(self, call, run, ctx):
            await ctx.run_hustle("judge", "It.")
            return await run()

    @lr.tool
    async def act() -> str:
        """Act."""
        return "acted"

    model = FunctionModel(lambda asked: asked.messages[-1].text if asked.messages[1:] else lr.ToolCall("act"))
    rig = lr.Rig(
        lr.Loop("a", model=model, tools=[act]),
        hustles=[lr.Hustle("judge", model=judge, instructions="")],
        hooks=[Judging()],
        limits=lr.Limits(hook_timeout=1),
    )
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        assert await ask_all(runtime, "ab") == ["acted"] * 2
        assert trio.current_time() == 180


@AROUND
async def test_an_interrupt_or_a_shutdown_ends_the_wait_at_once_and_leaks_no_turn(around, autojump_clock):
    model = Provider(seconds=50)
    limited = around(Limited(model, at_once=1))
    async with runtime_of(limited) as runtime:
        for id in "abcd":
            await runtime.ref(id).submit("go")
            await trio.sleep(1)
        await runtime.ref("b").interrupt()
        await runtime.ref("a").interrupt()
        await trio.sleep(1)
    async with runtime_of(limited) as runtime:
        await ask_all(runtime, "e")
    assert model.starts == [(0, "a"), (4, "c"), (5, "e")]


async def test_each_model_of_a_limited_fallback_has_its_own_deadline_and_is_entered(autojump_clock):
    class Managed(Provider):
        entered = 0

        async def __aenter__(self):
            self.entered += 1

        async def __aexit__(self, *_):
            pass

    silent, second = Provider(seconds=1000), Managed(seconds=4)
    async with runtime_of(Limited(Fallback(silent, Limited(second)), at_once=1), silence_timeout=5) as runtime:
        await ask_all(runtime, "ab")
    assert (silent.times, second.times, second.entered) == ([0, 9], [5, 14], 1)


async def test_those_made_for_each_call_share_a_line_and_others_do_not(autojump_clock):
    models = {"x": Provider(seconds=1), "y": Provider(seconds=1)}
    async with runtime_of(lambda id: Limited(Fallback(models[id[0]]), at_once=1), deps=str) as runtime:
        await ask_all(runtime, ["x1", "x2", "y1", "y2"])
    assert [model.times for model in models.values()] == [[0, 1], [0, 1]]

    shared = Provider(seconds=1)
    quotas = {tenant: Limited(shared, at_once=1) for tenant in "xy"}
    async with runtime_of(lambda id: quotas[id[0]], deps=str) as runtime:
        await ask_all(runtime, ["x1", "x2", "y1", "y2"])
    assert shared.times == [2, 2, 3, 3]


@AROUND
async def test_the_end_of_a_hold_lets_no_burst_through(around, autojump_clock):
    model = Provider(too_many(50))
    async with runtime_of(around(Limited(model, at_once=1, per_minute=3))) as runtime:
        await ask_all(runtime, range(6))
    assert model.times == [0, 50, 50, 60, 110, 110, 120]


def test_no_run_on_a_virtual_clock_sees_anothers_minute():
    model = Provider()
    limited = Limited(model, per_minute=1)

    async def main():
        async with runtime_of(limited) as runtime:
            await ask_all(runtime, "ab")

    for _ in range(2):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert model.times == [0, 60, 0, 60]


def test_one_limit_holds_across_threads_and_event_loops():
    model, answers = Provider(seconds=0.02), []
    limited, ready = Limited(model, at_once=2), threading.Barrier(3)

    async def main(host, around):
        async with runtime_of(around(limited), host=host) as runtime:
            ready.wait(30)
            answers.extend(await ask_all(runtime, range(8)))

    runs = [
        lambda: trio.run(main, lr, as_it_is),
        lambda: asyncio.run(main(lr.aio, as_it_is)),
        lambda: asyncio.run(main(lr.aio, Wrapper)),
    ]
    threads = [threading.Thread(target=run, daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (len(answers), model.most) == (24, 2)


@AROUND
def test_on_asyncio_the_wait_is_on_no_deadline_and_is_interrupted(around):
    """The place is taken from a runtime with long deadlines, so that only waiting is done under the short one."""
    model, taken, release = Provider(), asyncio.Event(), asyncio.Event()

    class Holding(Wrapper):
        async def respond(self, request, emit):
            taken.set()
            await release.wait()
            return await super().respond(request, emit)

    async def main():
        limited = around(Limited(Holding(model), at_once=1))
        async with (
            runtime_of(limited, host=lr.aio) as patient,
            runtime_of(limited, host=lr.aio, silence_timeout=0.6, model_retries=0) as hasty,
        ):
            first = await patient.ref("first").submit("go")
            await taken.wait()
            _, last = [await hasty.ref(id).submit("go") for id in ("stopped", "last")]
            await asyncio.sleep(0.8)
            assert await hasty.ref("stopped").interrupt()
            release.set()
            assert [(await ticket.reply()).text for ticket in (first, last)] == ["ok", "ok"]

    asyncio.run(main())
    assert [id for _, id in model.starts] == ["first", "last"]


@pytest.mark.parametrize("on_asyncio", [False, True])
@pytest.mark.parametrize("around", [Wrapper, lambda model: lambda deps: model], ids=["wrapped", "from a function"])
def test_a_turn_ends_with_the_process_that_the_explorer_crashes(around, on_asyncio):
    refusals = []

    async def answer(request):
        await pause("the model")
        if refusals:
            raise refusals.pop()
        return lr.ToolCall("titles") if request.loop == "a" and request.messages[-1].role == "user" else "ok"

    @lr.tool(idempotent=True)
    async def titles(ctx: lr.ToolContext) -> str:
        """Have two runs stand in line."""
        if on_asyncio:
            await asyncio.gather(*(ctx.run_hustle("title", "It.") for _ in range(2)))
        else:
            async with trio.open_nursery() as nursery:
                for _ in range(2):
                    nursery.start_soon(ctx.run_hustle, "title", "It.")
        return "done"

    limited = Limited(FunctionModel(answer), at_once=1, per_minute=2)

    def make():
        refusals[:] = [too_many(5)]
        title = lr.Hustle("title", model="loop", instructions="")
        rig = lr.Rig(lr.Loop("a", model=around(limited), tools=[titles]), hustles=[title])
        return rig, lambda outcomes: not isinstance(outcomes[0], errors.TurnFailedError)

    assert check_rig(make, "go", asyncio=on_asyncio, max_runs=50).runs > 20


@pytest.mark.parametrize("limits", [{"at_once": 0}, {"per_minute": 1.5}, {"at_once": True}, {"per_minute": "9"}])
def test_it_takes_only_a_model_and_whole_numbers(limits):
    with pytest.raises(errors.DefinitionError, match="whole number"):
        Limited(Provider(), **limits)
    with pytest.raises(errors.DefinitionError, match="not a model"):
        Limited(lambda deps: Provider(), at_once=1)
