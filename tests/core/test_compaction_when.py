"""When a loop compacts by itself: what fills the context is not what is billed, and a summary has to help."""

from types import SimpleNamespace as Hook

import attrs
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.models import Limited
from looprig_trio.testing import FunctionModel
from model_doubles import Wrapper, down
from support import Script, assert_valid, call, running

WINDOW = 10_000


@lr.tool
async def fetch(tokens: int, note: str = "") -> str:
    return "data" * tokens


class Provider(FunctionModel):
    """Takes `steps` steps that each add about `growth` tokens, and refuses what does not fit its `window`."""

    def __init__(self, steps=0, growth=100, summary="SUMMARY", window=WINDOW, reports=True, note=""):
        super().__init__(self.reply)
        self.steps, self.growth, self.summary, self.window = steps, growth, summary, window
        self.reports, self.note, self.summaries, self.refusals, self.seen = reports, note, 0, 0, []

    def reply(self, request):
        assert_valid(request.messages)
        calls = [each.arguments_json for message in request.messages for each in getattr(message, "tool_calls", ())]
        tokens = len("".join([request.instructions, *calls, *(message.text for message in request.messages)])) // 4
        if tokens > self.window:
            self.refusals += 1
            raise errors.ModelError("too long", too_long=True)
        if request.loop == "compaction":
            self.summaries += 1
            return self.summary() if callable(self.summary) else self.summary
        self.steps, self.seen = self.steps - 1, request.messages
        reply = call("fetch", tokens=self.growth, note=self.note) if self.steps >= 0 else "ok"
        return lr.ModelResponse(reply, usage=lr.Usage(tokens, 5 + len(self.note) // 4) if self.reports else lr.Usage())

    def rig(self, instructions=0):
        loop = lr.Loop("main", model=self, tools=[fetch], instructions="rule" * instructions, compact=WINDOW)
        return lr.Rig(loop, limits=lr.Limits(steps_per_turn=1000))

    async def run(self, instructions=0, input="go"):
        async with running(self.rig(instructions)) as session:
            assert (await session.ask(input)).text == "ok"
        return self


@pytest.mark.parametrize("reports", [True, False], ids=["usage", "no usage"])
@pytest.mark.parametrize(
    ("instructions", "options", "most"),
    [
        (0, {}, 10),
        (0, {"growth": 2900, "steps": 30}, 30),
        (0, {"growth": 0, "note": "text" * 300, "steps": 100}, 12),
        (8200, {"growth": 20}, 30),
        (9300, {"growth": 5}, 40),
        (5000, {"growth": 20, "summary": "long" * 3300}, 30),
    ],
    ids=["plain", "large results", "large calls", "long instructions", "longer instructions", "a long summary"],
)
async def test_a_long_turn_is_never_refused_and_seldom_summarised(instructions, options, most, reports):
    provider = await Provider(**{"steps": 200, **options}, reports=reports).run(instructions)
    assert provider.refusals == 0
    assert 0 < provider.summaries <= most


async def test_nothing_is_summarised_while_long_instructions_leave_room():
    assert (await Provider(steps=20, growth=20).run(instructions=8200)).summaries == 0


async def test_a_model_that_takes_more_than_it_is_said_to_is_not_summarised_at_every_step():
    assert 1 < (await Provider(steps=100, window=10 * WINDOW).run(instructions=12_000)).summaries < 10


async def test_a_huge_input_is_answered_whole_and_summarised_once_that_helps():
    provider = Provider()
    async with running(provider.rig()) as session:
        await session.ask("Hello.")
        await session.ask("huge" * 8500)
        assert provider.summaries == 0
        provider.steps, provider.growth = 20, 20
        await session.ask("Go on.")
    assert (provider.summaries, provider.refusals) == (3, 0)  # one compaction, in pieces


async def test_a_large_result_that_fits_is_read_whole():
    provider = await Provider(steps=1, growth=7000).run(input="task" * 2000)
    assert (provider.seen[-1].text, provider.refusals) == ("data" * 7000, 0)


@pytest.mark.parametrize("failures", [1, 4])
async def test_a_summariser_that_fails_is_tried_again_before_the_context_is_full(failures):
    provider = Provider(steps=300, growth=30, summary=lambda: "" if provider.summaries <= failures else "SUMMARY")
    await provider.run()
    assert provider.refusals == 0
    assert failures < provider.summaries <= failures + 3  # the last is in pieces


async def test_a_summariser_that_keeps_failing_is_not_tried_at_every_step():
    assert 2 < (await Provider(steps=300, growth=30, summary="", window=10 * WINDOW).run()).summaries < 12


@pytest.mark.parametrize("way", ["restore", "snapshot", "fork"])
async def test_a_try_that_freed_nothing_is_remembered(way):
    store, model = lr.MemoryStore(), FunctionModel(lambda _: lr.ModelResponse("ok", usage=lr.Usage(tokens)))
    rig, tokens = lr.Rig(lr.Loop("main", model=model, compact=1000)), 10

    async def summaries(runtime, id):
        return sum(isinstance(each, lr.event.Compacted) for each in await runtime.read_events(id, limit=1000))

    async with lr.open_runtime(rig, store=store) as runtime:
        for _ in range(20 if way == "snapshot" else 0):
            await runtime.ref("s").ask("go")
        tokens = 850
        for _ in range(3):
            await runtime.ref("s").ask("go")
        assert await summaries(runtime, "s") == 1
    async with lr.open_runtime(rig, store=store) as runtime:
        assert (await store.get_snapshot("s") is not None) == (way == "snapshot")
        session = await (runtime.fork("s") if way == "fork" else runtime.session("s"))
        before = await summaries(runtime, session.id)
        await session.ask("go")
        tokens = 930
        await session.ask("go")
        assert await summaries(runtime, session.id) == before
        session = await runtime.fork(session.id) if way == "fork" else session
        await session.ask("go")
        assert await summaries(runtime, session.id) == before + 1


async def test_a_compaction_that_was_interrupted_is_no_try(autojump_clock):
    model = Script(lr.ModelResponse("ok", usage=lr.Usage(850)), lambda _: trio.sleep_forever())
    async with running(lr.Loop("main", model=model, compact=1000)) as session:
        await session.ask("go")
        await session.submit("more")
        await trio.sleep(1)
        await session.interrupt()
        await session.ask("again")
    assert [request.loop for request in model.requests] == ["main", "compaction", "compaction", "main"]


async def test_an_imported_history_is_summarised_before_it_is_refused():
    provider = Provider()
    history = [kind("word" * 600) for _ in range(10) for kind in (lr.UserMessage, lr.AssistantMessage)]
    async with lr.open_runtime(provider.rig(), store=lr.MemoryStore()) as runtime:
        await (await runtime.session(history=history)).ask("go")
    assert (provider.summaries > 0, provider.refusals) == (True, 0)


def costing(tokens, text="ok", **options):
    return lr.ModelResponse(text, usage=lr.Usage(tokens), **options)


async def compacts_after(model, hooks=()):
    """Whether the second turn, which follows a restore, begins with a summary. And what the first was billed."""
    summariser, store = Script(), lr.MemoryStore()
    rig = lr.Rig(lr.Loop("main", model=model, compact=1000, summariser=summariser), hooks=hooks)
    async with running(rig, store) as session:
        billed = (await session.ask("go")).usage.total_tokens
    async with running(rig, store) as session:
        await session.ask("more")
    return bool(summariser.requests), billed


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lr.ModelResponse("ok", usage=lr.Usage(100, 5000, reasoning_tokens=4900)), (False, 5100)),
        (lr.ModelResponse("ok", usage=lr.Usage(100, 5000, reasoning_tokens=4200)), (True, 5100)),
        (costing(900, context_tokens=300), (False, 900)),
        (costing(10, context_tokens=900), (True, 10)),
        (lr.ModelResponse("word" * 900, usage=lr.Usage(0, 1)), (True, 1)),
    ],
)
@pytest.mark.parametrize("around", [Limited, lambda model: Wrapper(Limited(model))], ids=["ours", "wrapped"])
async def test_reasoning_and_repeated_requests_are_billed_and_fill_no_context(around, reply, expected):
    assert await compacts_after(around(Script(reply))) == expected


async def test_failed_attempts_fill_no_context():
    class Flaky:
        failures = 2

        async def respond(self, request, emit):
            await emit(lr.Usage(400))
            if self.failures:
                self.failures -= 1
                raise down()
            return lr.ModelResponse("ok")

    assert await compacts_after(Flaky()) == (False, 1200)


@pytest.mark.parametrize(
    ("tokens", "combine", "compacts"),
    [
        ((850, 20), lambda first, second: first, True),
        ((20, 850), lambda first, second: first, False),
        ((850, 20), lambda first, second: lr.ModelResponse("rewritten"), True),
        ((450, 460), lambda first, second: attrs.evolve(second, usage=first.usage + second.usage), False),
        ((450, 460), lambda first, second: lr.ModelResponse("both", usage=first.usage + second.usage), False),
        ((850, 20), lambda first, second: lr.ModelResponse("both", usage=first.usage + second.usage), True),
    ],
)
@pytest.mark.parametrize("by", ["hook", "wrapper"])
async def test_of_several_calls_for_one_reply_one_fills_the_context(by, tokens, combine, compacts):
    script = Script(costing(tokens[0], "first"), costing(tokens[1], "second"))

    async def twice(request, call, ctx):
        return combine(await call(request), await call(request)) if request.loop == "main" else await call(request)

    class Twice:
        async def respond(self, request, emit):
            return await twice(request, lambda request: Limited(script).respond(request, emit), None)

    found, _ = await (compacts_after(script, [Hook(around_model=twice)]) if by == "hook" else compacts_after(Twice()))
    assert found == compacts
