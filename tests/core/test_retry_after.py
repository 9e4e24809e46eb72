"""A 429's `Retry-After` holds back all calls to its model."""

import asyncio

import attrs
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.models import Fallback, Limited
from model_doubles import Provider, Wrapper, as_it_is, ask_all, runtime_of, too_many

AROUND = pytest.mark.parametrize(
    "around",
    [as_it_is, Wrapper, Limited, lambda model: Wrapper(Limited(model)), lambda model: lambda deps: model],
    ids=["alone", "in a wrapper", "limited", "in both", "from a function"],
)


async def refused(runtime, id="first"):
    with pytest.raises(errors.TurnFailedError) as caught:
        await runtime.ref(id).ask("go")
    return errors.find(caught.value, errors.ModelError)


@AROUND
async def test_other_runtimes_and_hustles_wait_on_no_deadline_and_spend_no_retry(around, autojump_clock):
    model = Provider(errors.ModelError(status=429, retry_after=40))
    wrapped, tight = around(model), {"timeout": 1, "silence_timeout": 1, "model_retries": 0}
    async with runtime_of(wrapped, **tight) as one, runtime_of(wrapped, **tight) as other:
        await refused(one)
        await trio.sleep(10)
        async with trio.open_nursery() as nursery:
            nursery.start_soon((await one.session("s")).run_hustle, "title", "It.")
            await ask_all(other, "ab")
    assert model.times == [0, 40, 40, 40]


async def test_readers_are_told_and_an_interrupt_ends_the_wait(autojump_clock):
    async with runtime_of(Provider(too_many(40), name="m"), model_retries=0) as runtime:
        await refused(runtime)
        session = await runtime.session("s")
        async with session.subscribe() as events:
            await session.submit("go")
            async for told in events:
                if isinstance(told, event.ModelRetrying):
                    break
        assert (told.delay, "'m' are held back" in told.error) == (40, True)
        assert await session.interrupt()
        assert trio.current_time() == 0


@AROUND
async def test_a_long_hold_fails_fast_and_ends_within_an_hour(around, autojump_clock):
    model = Provider(too_many(10**9))
    async with runtime_of(around(model)) as runtime:
        await refused(runtime)
        error = await refused(runtime, "second")
        assert (error.status, error.retry_after, trio.current_time()) == (429, 3600, 0)
        await trio.sleep(3590)
        await ask_all(runtime, "a")
    assert model.times == [0, 3600]


async def test_holds_that_follow_one_another_do_not_keep_a_call_for_ever(autojump_clock):
    class Late(Provider):
        async def respond(self, request, emit):
            await trio.sleep(int(request.session_id))
            raise too_many(50)

    async with runtime_of(Late(), model_retries=0, silence_timeout=1000) as runtime:
        for seconds in range(1, 500, 40):
            await runtime.ref(str(seconds)).submit("go")
        await trio.sleep(2)
        assert "held back" in str(await refused(runtime, "0"))
        assert trio.current_time() <= 62


@pytest.mark.parametrize("around", [as_it_is, Wrapper, Limited])
async def test_a_fallback_goes_on_and_waits_only_if_all_are_held(around, autojump_clock):
    first, second = Provider(too_many(40)), Provider()
    async with runtime_of(around(Fallback(Limited(first, per_minute=1), second)), model_retries=0) as runtime:
        for id in "ab":
            await ask_all(runtime, id)
        second.failures = [too_many(10)]
        await refused(runtime)
        await ask_all(runtime, "c")
    assert (first.times, second.times) == ([0], [0, 0, 0, 10])


async def test_a_wrapper_is_not_held_for_one_of_the_models_that_it_stands_for(autojump_clock):
    models = {"x": Provider(too_many(40)), "y": Provider()}

    class PerTenant:
        async def respond(self, request, emit):
            try:
                return await Limited(models[request.session_id]).respond(request, emit)
            except errors.ModelError as error:
                raise errors.ModelError("theirs", status=error.status, retry_after=error.retry_after) from None

    async with runtime_of(PerTenant()) as runtime:
        await refused(runtime, "x")
        await ask_all(runtime, "y")
    assert models["y"].times == [0]


async def test_equal_models_are_one_and_one_with_no_hash_is_itself(autojump_clock):
    providers = {"x": Provider(too_many(40)), "y": Provider(too_many(5))}

    async def respond(self, request, emit):
        return await providers[self.key].respond(request, emit)

    Frozen = attrs.make_class("Frozen", ["key"], class_body={"respond": respond}, frozen=True)
    unhashable = attrs.make_class("Mutable", ["key"], class_body={"respond": respond})("y")
    async with runtime_of(lambda id: unhashable if id[0] == "y" else Frozen("x"), deps=str, model_retries=0) as runtime:
        await refused(runtime, "x1")
        await refused(runtime, "y1")
        await ask_all(runtime, ["x2", "y2"])
    assert [provider.times for provider in providers.values()] == [[0, 40], [0, 5]]


@pytest.mark.parametrize("options", [{"status": 503, "retry_after": 9}, {"status": 429, "retry_after": float("nan")}])
async def test_only_a_429_with_a_time_holds(options, autojump_clock):
    model = Provider(errors.ModelError(**options))
    async with runtime_of(model) as runtime:
        await refused(runtime)
        await ask_all(runtime, "a")
    assert model.times == [0, 0]


def test_a_hold_is_the_processs_on_real_clocks_and_the_runs_on_virtual_ones():
    model = Provider(too_many(3000), too_many(3000))

    async def main(host=lr):
        async with runtime_of(model, host=host) as runtime:
            try:
                return (await runtime.ref("s").ask("go")).text
            except errors.TurnFailedError as error:
                return "held" if "held back" in str(error) else "refused"

    def virtual():
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))

    outcomes = [virtual(), asyncio.run(main(lr.aio)), trio.run(main), asyncio.run(main(lr.aio)), virtual()]
    assert outcomes == ["refused", "refused", "held", "held", "ok"]
