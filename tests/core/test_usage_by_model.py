"""Every token is on an event that names its model."""

import asyncio

import attrs
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.models import Fallback, Limited
from model_doubles import Provider, Wrapper, as_it_is, down, rig_of, runtime_of
from support import Script

SPENDING = event.ModelUsed | event.ModelReplied | event.HustleCompleted | event.HustleFailed
AROUND = pytest.mark.parametrize(
    "around",
    [Limited, lambda model: Wrapper(Limited(model)), lambda model: Wrapper(Fallback(Wrapper(Limited(model))))],
    ids=["ours", "wrapped", "wrapped twice"],
)


async def spent(runtime):
    """The tokens on each event, with its model. They have to be all that the session has spent."""
    found = [each for each in await runtime.read_events("s") if isinstance(each, SPENDING) and each.usage.total_tokens]
    status, by_model = await runtime.status("s"), {}
    for each in found:
        assert type(each.usage) is lr.Usage
        by_model[each.model] = by_model.get(each.model, lr.Usage()) + each.usage
    assert by_model == status.usage_by_model
    return [(each.model, each.usage.total_tokens) for each in found]


@pytest.fixture(params=["trio", "asyncio"])
def spending(request):
    """Runs a turn, or a hustle, on either loop."""

    def run(model, hustle=False, **options):
        async def main(host):
            async with runtime_of(model, host=host, **options) as runtime:
                session = await runtime.session("s")
                try:
                    await (session.run_hustle("title", "It.") if hustle else session.ask("go"))
                except (errors.TurnFailedError, errors.RunError):
                    return [*await spent(runtime), "failed"]
                return await spent(runtime)

        return trio.run(main, lr) if request.param == "trio" else asyncio.run(main(lr.aio))

    return run


@AROUND
@pytest.mark.parametrize("hustle", [False, True])
def test_each_model_of_a_fallback_has_its_own_tokens(spending, around, hustle):
    models = Provider(down(), name="a"), Provider(down()), Provider(name="c")
    assert spending(around(Fallback(*models)), hustle) == [("a", 3), ("", 3), ("c", 10)]
    models = Provider(down(), down(), name="a"), Provider(down(), down(), name="b")
    assert spending(around(Fallback(*models)), hustle, model_retries=1) == [("a", 6), ("b", 6), "failed"]


@AROUND
@pytest.mark.parametrize("name", ["m", None])
def test_failed_attempts_stay_with_the_answer_of_their_model(spending, around, name):
    assert spending(around(Provider(down(), down(), name=name, answers_as="m-2027"))) == [("m-2027", 16)]


def test_a_wrapper_that_falls_back_by_itself_loses_no_token(spending):
    class Trying:
        name = "wrapper"

        async def respond(self, request, emit):
            for name in "ab":
                try:
                    return await Limited(Provider(down(), name=name)).respond(request, emit)
                except errors.ModelError:
                    continue
            return lr.ModelResponse("ok", usage=lr.Usage(1))

    assert spending(Trying()) == [("a", 3), ("b", 3), ("wrapper", 1)]


def test_a_hook_that_asks_twice_or_renames_the_reply_moves_no_token(spending):
    class Twice:
        async def around_model(self, request, call, ctx):
            first, _ = await call(request), await call(request)
            return attrs.evolve(first, model=rename or first.model)

    def model():
        return Script(*(lr.ModelResponse("ok", usage=lr.Usage(n), model=name) for name, n in (("a", 1), ("b", 2))))

    rename = ""
    assert spending(model(), hooks=[Twice()]) == [("b", 2), ("a", 1)]
    rename = "cache"
    assert spending(model(), hooks=[Twice()]) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize("around", [as_it_is, Wrapper])
async def test_so_do_attempts_that_are_cut_off(around, autojump_clock):
    class Hanging:
        name = "b"

        async def respond(self, request, emit):
            await emit(lr.Usage(7))
            await trio.sleep_forever()

    async with runtime_of(around(Fallback(Provider(down(), down(), name="a"), Hanging())), timeout=5) as runtime:
        session = await runtime.session("s")
        await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        with pytest.raises(errors.RunError):
            await session.run_hustle("title", "It.")
        assert await spent(runtime) == [("a", 3), ("b", 7)] * 2


async def test_a_hustles_tokens_are_stored_in_one_commit_and_compaction_names_its_model():
    commits = []

    class Watching:
        def committed(self, session_id, events, duration):
            commits.append([type(each) for each in events])

    first = Provider(name="a")
    rig = rig_of(Fallback(first, Provider(name="b")))
    async with lr.open_runtime(rig, store=lr.MemoryStore(), instruments=[Watching()]) as runtime:
        session = await runtime.session("s")
        await session.ask("go")
        first.failures = [down()]
        await session.compact()
        assert await spent(runtime) == [("a", 10), ("a", 3), ("b", 10)]
    assert [event.ModelUsed, event.HustleCompleted] in commits


async def test_an_overflow_keeps_its_tokens_though_compaction_spends_the_rest():
    model = Provider(name="m")
    rig = lr.Rig(lr.Loop("a", model=model, compact=1000), limits=lr.Limits(tokens_per_turn=10))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").ask("go")
        model.failures = [errors.ModelError(too_long=True)]
        with pytest.raises(errors.TurnFailedError, match="tokens_per_turn"):
            await runtime.ref("s").ask("more")
        assert await spent(runtime) == [("m", 10), ("m", 10), ("m", 3)]
