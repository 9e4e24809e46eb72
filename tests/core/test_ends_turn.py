"""A tool whose result is the turn's answer."""

import dataclasses
from typing import Literal

import pydantic
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel, check_rig, recorded_model
from support import Script, call, journal, running


@lr.tool(ends_turn=True)
async def say(text: str, wait: float = 0) -> str:
    await trio.sleep(wait)
    if text == "fail":
        raise lr.ToolError("no")
    return text


@lr.tool
async def work(fails: bool = False) -> str:
    await trio.sleep(5)
    if fails:
        raise lr.ToolError("no")
    return "worked"


@dataclasses.dataclass
class Verdict:
    spam: bool


def loop_of(*replies, tools=(say, work), **options):
    return lr.Loop("a", model=Script(*replies), tools=tools, **options)


async def test_the_result_is_the_answer_even_at_the_last_step_and_the_next_turn_sees_it():
    first = lr.ModelResponse(call("say", text="hello"), usage=lr.Usage(10, 5))
    loop, store = loop_of(first, "again"), lr.MemoryStore()
    async with running(lr.Rig(loop, limits=lr.Limits(steps_per_turn=1, tokens_per_turn=10)), store) as session:
        reply = await session.ask("go")
        assert (reply.text, reply.usage.total_tokens, len(loop.model.requests)) == ("hello", 15, 1)
        assert (await session.ask("more")).text == "again"
    said = [(message.role, message.text) for message in loop.model.requests[1].messages[2:]]
    assert said == [("tool", "hello"), ("assistant", "hello"), ("user", "more")]
    assert [each.from_tool for each in await journal(store) if isinstance(each, ev.TurnDone)] == [True, False]


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        ([call("say", text="first", wait=2), call("say", text="second"), call("work")], "first"),
        ([call("say", text="")], ""),
        ([call("say", text="fail")], "done"),
        ([call("say")], "done"),
        ([call("work", fails=True), call("say", text="It worked.")], "done"),
    ],
    ids=["the first of two", "empty", "an error", "bad arguments", "another call fails"],
)
async def test_it_ends_the_turn_only_once_every_call_of_the_step_has_succeeded(calls, answer, autojump_clock):
    async with running(loop_of(calls)) as session:
        assert (await session.ask("go")).text == answer


@pytest.mark.parametrize(("text", "asked"), [('{"spam": true}', 1), ("yes", 2)])
async def test_the_answer_has_to_fit_the_output_type_or_the_model_gives_one(text, asked):
    loop = loop_of(call("say", text=text), '{"spam": true}', output=Verdict)
    async with running(loop) as session:
        assert ((await session.ask("go")).output, len(loop.model.requests)) == (Verdict(True), asked)


async def test_misfits_count_against_the_retries():
    async with running(loop_of(*[call("say", text="yes")] * 5, output=Verdict)) as session:
        with pytest.raises(errors.TurnFailedError, match="invalid_output"):
            await session.ask("go")


async def test_a_long_answer_is_whole_for_the_user_and_short_for_the_model():
    async with running(
        lr.Rig(loop_of(call("say", text="x" * 1000)), limits=lr.Limits(tool_result_bytes=200))
    ) as session:
        assert (await session.ask("go")).text == "x" * 1000
        assert max(len(message.text) for message in await session.history()) <= 200


async def test_input_that_steers_meanwhile_gets_an_answer_of_its_own(autojump_clock):
    async with running(loop_of(call("say", text="hello", wait=2), "steered")) as session:
        first = await session.submit("go")
        await trio.sleep(1)
        second = await session.submit("and this", steer=True)
        assert [(await each.reply()).text for each in (first, second)] == ["hello", "steered"]


async def test_it_is_what_the_hooks_leave_and_has_no_note_of_an_edit(autojump_clock):
    class Shout:
        async def around_tool(self, tool_call, run, ctx):
            return lr.ToolResult("", (await run()).text.upper())

    gated = lr.tool(ends_turn=True, approval=True)(say.function)
    async with running(lr.Rig(loop_of(call("say", text="a"), tools=[gated]), hooks=[Shout()])) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await session.answer(session.gates()[0].id, "approve", arguments={"text": "b"})
        assert (await ticket.reply()).text == "B"


async def test_a_deferred_result_ends_the_turn_after_a_restart(autojump_clock):
    @lr.tool(ends_turn=True)
    async def export() -> lr.Deferred:
        return lr.Deferred()

    loop, store = loop_of(call("export"), tools=[export]), lr.MemoryStore()
    async with running(loop, store) as session:
        await session.submit("go", key="k")
        await trio.sleep(1)
    async with lr.open_runtime(lr.Rig(loop), store=store) as runtime:
        [wait] = (await runtime.status("s")).waits
        await runtime.ref("s").complete(wait.id, "exported")
        assert ((await runtime.ref("s").ask("go", key="k")).text, len(loop.model.requests)) == ("exported", 1)


async def test_a_childs_answer_reaches_its_parent():
    lead = lr.Loop("lead", model=Script(call("start_agent", agent="a", task="x")), delegates=["a"])
    async with running(lr.Rig(lead, loop_of(call("say", text="hello")))) as session:
        await session.ask("go")
    assert '"response": "hello"' in lead.model.requests[1].messages[-1].text


async def test_a_handoff_beside_it_holds_from_the_next_turn_on():
    front = loop_of([call("hand_off", agent="b"), call("say", text="hello")], handoffs=["b"])
    async with running(lr.Rig(front, lr.Loop("b", model=Script("from b")))) as session:
        assert [(await session.ask("go")).text for _ in range(2)] == ["hello", "from b"]


@pytest.mark.parametrize(("old", "new", "output"), [(Verdict, None, Verdict(True)), (None, int, None)])
async def test_beside_a_handoff_it_is_the_answer_of_the_loop_that_called_it(old, new, output):
    front = loop_of([call("hand_off", agent="b"), call("say", text='{"spam": true}')], handoffs=["b"], output=old)
    async with running(lr.Rig(front, lr.Loop("b", model=Script("7"), output=new))) as session:
        first, second = await session.ask("go"), await session.ask("more")
    assert (first.loop, first.output, second.loop) == ("a", output, "b")


class Aliased(pydantic.BaseModel):
    user_id: int = pydantic.Field(alias="userId")


@dataclasses.dataclass
class Report:
    data: bytes
    body: str = dataclasses.field(default="", repr=False)


@dataclasses.dataclass
class Inside(Verdict):
    key: str = dataclasses.field(default="secret", repr=False)


def returning(value):
    @lr.tool(ends_turn=True)
    async def final():
        return value

    return final


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Literal["spam", "ham"], "spam"),
        (str, "hello"),
        (str | int, "12"),
        (str | None, "null"),
        (int | None, None),
        (Aliased, Aliased(userId=1)),
        (Report, Report(b"abcd", "the body")),
    ],
)
async def test_a_value_of_the_output_type_is_the_output(kind, value):
    loop = loop_of(call("final"), tools=[returning(value)], output=kind)
    async with running(loop) as session:
        assert ((await session.ask("go")).output, len(loop.model.requests)) == (value, 1)


async def test_fields_that_are_hidden_and_no_part_of_the_output_type_stay_hidden():
    async with running(loop_of(call("final"), tools=[returning(Inside(True))], output=Verdict)) as session:
        assert "secret" not in (await session.ask("go")).text


async def test_a_tool_that_returns_nothing_gives_an_empty_answer():
    async with running(loop_of(call("final"), tools=[returning(None)])) as session:
        assert (await session.ask("go")).text == ""


def test_a_hustle_has_no_turn_to_end():
    with pytest.raises(errors.DefinitionError, match="ends a turn"):
        lr.Hustle("h", model=Script(), instructions="", tools=[say])


def test_it_holds_under_every_fault_with_a_long_result():
    def respond(request):
        return call("say", text="x" * 500) if request.messages[-1].role == "user" else "it failed"

    def verify(outcomes):
        answers.update(each.text for each in outcomes if isinstance(each, lr.Reply))

    def make():
        return lr.Rig(lr.Loop("a", model=FunctionModel(respond), tools=[say]), limits=limits), verify

    limits, answers = lr.Limits(tool_result_bytes=200), set()
    assert check_rig(make, "go").exhausted
    assert answers == {"x" * 500, "it failed"}


@pytest.mark.parametrize("text", ["hello", "long " * 100, ""])
async def test_a_recording_of_it_plays_again(text):
    async def talk(model, store):
        rig = lr.Rig(lr.Loop("a", model=model, tools=[say]), limits=lr.Limits(tool_result_bytes=200))
        async with lr.open_runtime(rig, store=store) as runtime:
            return [(await runtime.ref("s").ask(input)).text for input in ("go", "and now?")]

    assert await talk(Script(call("say", text=text), "again"), store := lr.MemoryStore()) == [text, "again"]
    assert await talk(await recorded_model(store, "s"), lr.MemoryStore()) == [text, "again"]
