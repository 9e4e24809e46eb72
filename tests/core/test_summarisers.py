"""A summariser of the user's: a hustle, the name of one, or a model."""

import asyncio
import json
from types import SimpleNamespace as Hook

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel, check_rig, recorded_model
from restarts import of
from support import Script, call, journal, running

MODEL = Script()


def full(reply="ok"):
    return lr.ModelResponse(reply, usage=lr.Usage(900), model="large")


def notes(model, name="notes", **options):
    return lr.Hustle(name, model=model, instructions="Take notes.", **options)


def rig_of(model, summariser, **options):
    return lr.Rig(lr.Loop("main", model=model, compact=1000, summariser=summariser), **options)


@pytest.mark.parametrize(
    ("make", "name", "prompt"),
    [
        (lambda large, small: rig_of(large, notes(small)), "notes", "Take notes."),
        (lambda large, small: rig_of(large, "notes", hustles=[notes(small)]), "notes", "Take notes."),
        (rig_of, "compaction", "Summarise the conversation"),
    ],
    ids=["a hustle", "a name", "a model"],
)
async def test_it_writes_every_summary_at_its_own_cost(make, name, prompt):
    large, store = Script(full()), lr.MemoryStore()
    small = Script(lr.ModelResponse("NOTES", usage=lr.Usage(7), model="small"), "MORE")
    async with lr.open_runtime(make(large, small), store=store) as runtime:
        session = await runtime.session("s")
        await session.ask("go")
        assert (await session.ask("more")).usage == lr.Usage(7)
        assert (await runtime.status("s")).usage_by_model == {"large": lr.Usage(900), "small": lr.Usage(7)}
        assert await session.compact()
    assert large.requests[-1].messages[0].text.endswith("NOTES")
    assert [(each.loop, each.instructions.startswith(prompt)) for each in small.requests] == [(name, True)] * 2
    runs = of(event.HustleStarted, await journal(store))
    assert [(run.name, run.lane, run.compacts) for run in runs] == [(name, "blocking", True)] * 2


async def test_it_may_have_the_loops_model_tools_and_a_type_and_hooks_see_it():
    @lr.tool
    async def todo() -> str:
        return "wash up"

    async def watch(request, call, ctx):
        seen.append(request.loop)
        return await call(request)

    seen, model = [], Script(full(), call("todo"), '{"open": ["wash up"]}', "ok", "no JSON")
    summariser = notes("loop", tools=[todo], output=dict[str, list[str]])
    async with running(rig_of(model, summariser, hooks=[Hook(around_model=watch)])) as session:
        await session.ask("go")
        await session.ask("more")
        with pytest.raises(errors.RunError, match="invalid_output"):
            await session.compact()
    assert seen == ["main", "notes", "notes", "main", "notes"]
    assert json.loads(model.requests[3].messages[0].text.partition("\n\n")[2]) == {"open": ["wash up"]}


@pytest.mark.parametrize("told", [True, False], ids=["max_input", "refusals"])
async def test_a_smaller_model_reads_all_in_pieces_even_an_earlier_summary_that_is_too_large_for_it(told):
    def small(request):
        if len(request.messages[0].text.encode()) > 4000:
            assert not told
            raise errors.ModelError("too long", too_long=True)
        read.append(request.messages[0].text)
        return "S" * 500

    read, store = [], lr.MemoryStore()
    async with running(lr.Loop("main", model=Script("ok", "旧" * 5000)), store) as session:
        await session.ask("go")
        await session.compact()
    summariser = notes(FunctionModel(small), **{"max_input": 4000} if told else {})
    async with running(lr.Loop("main", model=Script(), compact=100_000, summariser=summariser), store) as session:
        for text in "é" * 9000, *"жжж":
            await session.ask(text)
        assert await session.compact()
    assert ["".join(read).count(each) for each in "旧éж"] == [5000, 9000, 3]
    assert len(read) < 25


@pytest.mark.parametrize("max_input", [256, 1000])
async def test_summaries_that_leave_no_room_to_read_are_clipped_so_that_compaction_goes_on(max_input, caplog):
    small = FunctionModel(lambda _: "S" * (max_input - 10))
    async with running(rig_of(Script(), notes(small, max_input=max_input))) as session:
        for _ in range(2):
            await session.ask("word" * 200)
            assert await session.compact()
    assert "raise the summariser's max_input" in caplog.text


async def test_a_hustle_that_is_only_named_like_the_built_in_one_writes_no_summary():
    other = Script()
    async with running(rig_of(Script(), None, hustles=[notes(other, "compaction")])) as session:
        await session.ask("go")
        assert (await session.compact(), other.requests) == (True, [])


async def test_its_timeout_holds(autojump_clock):
    async with running(rig_of(Script(full()), notes(Script(lambda _: trio.sleep_forever()), timeout=5))) as session:
        await session.ask("go")
        began = trio.current_time()
        assert (await session.ask("more")).text == "done"
        assert trio.current_time() - began == pytest.approx(5)


async def test_its_tokens_count_against_the_budget():
    rig = rig_of(Script(full()), Script(full("NOTES")), limits=lr.Limits(tokens_per_session=1000))
    async with running(rig) as session:
        await session.ask("go")
        with pytest.raises(errors.TurnFailedError, match="tokens_per_session"):
            await session.ask("more")


@pytest.mark.parametrize("given", [notes, lambda model: model], ids=["a hustle", "a model"])
@pytest.mark.parametrize("library", [trio, asyncio])
def test_its_model_is_entered_once_and_runs_on_the_programs_loop(library, given):
    class Managed:
        async def __aenter__(self):
            await self.note("enter")

        async def __aexit__(self, *error):
            await self.note("exit")

        async def respond(self, request, emit):
            await self.note("respond")
            return lr.ModelResponse("NOTES")

        async def note(self, what):
            await library.sleep(0.001)
            done.append(what)

    async def main(host):
        small = Managed()
        loops = [lr.Loop(name, model=Script(full()), compact=1000, summariser=given(small)) for name in "ab"]
        async with host.open_runtime(lr.Rig(*loops), store=lr.MemoryStore()) as runtime:
            for _ in range(2):
                await runtime.ref("s").ask("go")

    done = []
    trio.run(main, lr) if library is trio else asyncio.run(main(lr.aio))
    assert done == ["enter", "respond", "exit"]


async def test_a_workflows_child_has_its_own():
    async def work(input: str, ctx) -> str:
        return (await ctx.ask("asking", "child", input)).text

    small, large = Script("NOTES"), Script(full(call("nothing")))
    child = lr.Loop("child", model=large, compact=1000, summariser=small)
    async with running(lr.Rig(lr.Workflow("work", work, delegates=["child"]), child)) as session:
        assert (await session.ask("go")).text == "done"
        with pytest.raises(errors.SessionError, match="compaction_unsupported"):
            await session.compact()
    assert large.requests[-1].messages[0].text.endswith("NOTES")


async def test_a_recording_gives_its_summaries_again():
    async def answers(model, store=None):
        async with running(rig_of(model, notes(model)), store) as session:
            return [(await session.ask(input)).text for input in "ab"]

    await answers(Script(full("A"), "NOTES", "B"), store := lr.MemoryStore())
    assert await answers(await recorded_model(store, "s")) == ["A", "B"]


def test_the_explorer_runs_it():
    def large(request):
        return "ok" if request.messages[-1].role == "tool" else full(call("nothing"))

    def small(request):
        asked.append(request.loop)
        return "NOTES"

    asked = []
    rig = rig_of(FunctionModel(large), notes(FunctionModel(small)))
    check_rig(lambda: (rig, lambda: None), "go", max_runs=40)
    assert set(asked) == {"notes"}


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: rig_of(MODEL, lambda deps: MODEL), "summariser.*must be a Hustle"),
        (lambda: rig_of(MODEL, Script), "summariser.*must be a Hustle"),
        (lambda: rig_of(MODEL, "gpt-mini"), r"names 'gpt-mini', which is not in Rig\(hustles"),
        (lambda: rig_of(MODEL, notes(MODEL, max_input=10)), "max_input of 256"),
        (lambda: rig_of(MODEL, "notes", hustles=[notes(MODEL, max_input=10)]), "max_input of 256"),
        (lambda: lr.Loop("main", model=MODEL, compact=notes(MODEL)), "pass this as summariser="),
    ],
)
def test_what_could_not_summarise_is_refused_when_it_is_defined(define, words):
    with pytest.raises(errors.DefinitionError, match=words):
        define()
