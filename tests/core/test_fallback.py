import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.models import Fallback
from restarts import of
from support import Script, journal, running

ANSWER = lr.ModelResponse("whole", usage=lr.Usage(10), model="second")


class Broken:
    """Streams a little, and then raises `error` or, with none, says no more."""

    calls = entered = 0

    def __init__(self, error=None, *, in_a_nursery=False):
        self._error = ExceptionGroup("", [error]) if in_a_nursery else error

    async def respond(self, request, emit):
        self.calls += 1
        await emit("hal")
        await emit(lr.Usage(3))
        if self._error is None:
            await trio.sleep_forever()
        raise self._error

    async def __aenter__(self):
        self.entered += 1

    async def __aexit__(self, *_):
        self.entered -= 1


class Wrapper:
    def __init__(self, model):
        self.respond = model.respond


def down(**options):
    return errors.ModelError("down", retryable=True, status=503, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda second: Fallback(Broken(down()), second),
        lambda second: Fallback(Broken(errors.ModelError("bad key", status=401)), second),
        lambda second: Fallback(Broken(down(), in_a_nursery=True), second),
        lambda second: Fallback(Broken(), second),
        lambda second: Fallback(Fallback(Broken()), Fallback(second)),
        lambda second: Wrapper(Fallback(Broken(down()), second)),
    ],
    ids=["down", "refused", "in a nursery", "silent", "nested", "inside another model"],
)
async def test_the_next_model_takes_the_step_and_the_first_ones_text_is_void(make, autojump_clock):
    store = lr.MemoryStore()
    async with running(lr.Loop("main", model=make(Script(ANSWER))), store) as session, session.subscribe() as events:
        assert (await session.ask("go")).text == "whole"
        await session.shutdown()
        seen = [each async for each in events]
    live = [(getattr(each, "text", "void"), each.attempt) for each in of(event.LiveEvent, seen)]
    assert live == [("hal", 1), ("void", 1), ("whole", 2)]
    assert [each.offset for each in of(event.TokenDelta, seen)] == [0, 0]
    spent = of(event.ModelUsed | event.ModelReplied, await journal(store))
    assert [(each.model, each.usage) for each in spent] == [("", lr.Usage(3)), ("second", lr.Usage(10))]


async def test_each_step_begins_with_the_first_model_which_is_entered_once():
    first = Broken(down())
    model = Fallback(first, Script())
    rig = lr.Rig(lr.Loop("main", model=model), hustles=[lr.Hustle("title", model=model, instructions="")])
    async with running(rig) as session:
        assert [(await session.ask("go")).text, await session.run_hustle("title", "It.")] == ["done", "done"]
        assert (first.calls, first.entered) == (2, 1)
    assert first.entered == 0


async def test_if_all_fail_they_are_retried_for_as_long_as_one_may_recover(autojump_clock):
    models = Broken(down()), Broken(down(retry_after=3600)), Broken(errors.ModelError("bad key", status=401))
    async with running(lr.Loop("main", model=Fallback(*models))) as session:
        with pytest.raises(errors.TurnFailedError, match="down"):
            await session.ask("go")
    assert [model.calls for model in models] == [3, 3, 3]


async def test_an_overflow_is_compacted_though_another_model_fails_otherwise():
    first = Script("one", errors.ModelError("long", too_long=True), "summary", "two")
    model = Fallback(first, Broken(errors.ModelError("bad key", status=401)))
    async with running(lr.Loop("main", model=model, compact=1000)) as session:
        await session.ask("go")
        assert (await session.ask("more")).text == "two"


async def test_neither_a_bug_nor_an_interrupt_passes_the_step_on(autojump_clock):
    second = Script()
    async with running(lr.Loop("main", model=Fallback(Broken(KeyError()), second))) as session:
        with pytest.raises(errors.TurnFailedError, match="KeyError"):
            await session.ask("go")
    async with running(lr.Loop("main", model=Fallback(Broken(), second))) as session:
        await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        await trio.sleep(1000)
    assert second.requests == []


@pytest.mark.parametrize("other", ["gpt", None, Script, [Script()]])
def test_it_takes_only_models(other):
    with pytest.raises(errors.DefinitionError, match="not a model"):
        Fallback(Script(), other)


async def test_a_model_that_gives_no_name_has_none():
    store = lr.MemoryStore()
    async with running(lr.Loop("main", model=Script(ANSWER)), store) as session:
        await session.ask("one")
        await session.ask("two")
    assert [each.model for each in of(event.ModelReplied, await journal(store))] == ["second", ""]
