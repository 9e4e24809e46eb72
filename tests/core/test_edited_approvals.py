import re
import socket
from types import MappingProxyType
from types import SimpleNamespace as Hook

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event, tools
from looprig_trio._jobs.json_schema import misfit
from looprig_trio.protocols import Tool
from looprig_trio.testing import FunctionModel
from restarts import crash_at_each_write, first_gate, near_and_far, of, reached
from support import Script, call, journal, results, running


def policy(requirement):
    euros = int(requirement.match)
    return "allow" if euros < 10 else "gate" if euros < 1000 else "deny"


def refunding(request):
    return call("refund", order="A", euros=500) if request.messages[-1].role == "user" else "done"


def shop(access=policy, **options):
    paid = []

    async def needs(order: str, euros: int) -> tools.Request:
        if order == "slow":
            await trio.sleep_forever()
        if order == "unknown":
            raise lr.ToolError("there is no such order")
        return tools.Request(requirements=[tools.Requirement(kind="refund", match=str(euros), description="Refund")])

    @lr.tool(prepare=needs)
    async def refund(order: str, euros: int) -> str:
        paid.append(euros)
        return f"refunded {euros}"

    return lr.Rig(lr.Loop("main", model=FunctionModel(refunding), tools=[refund]), access=access, **options), paid


def edit(euros, order="A"):
    return {"order": order, "euros": euros}


@near_and_far
@pytest.mark.parametrize("euros", [5, 50, 900], ids=["allowed", "less", "more"])
async def test_the_edited_call_runs_and_the_journal_keeps_both(euros, far, autojump_clock):
    store, (rig, paid) = lr.MemoryStore(), shop()
    async with running(rig, store) as session:
        ticket = await session.submit("go")
        gate = await first_gate(session)
    async with reached(rig, store, far) as session:
        assert await session.answer(gate.id, "approve", by="ada", arguments=edit(euros)) == "approve"
        await session.ticket(ticket.id).reply()
        _, asked, result, _ = await session.history()
    assert (paid, asked.tool_calls[0].arguments, result.status) == ([euros], edit(500), "ok")
    assert f'changed this call\'s arguments to {{"euros":{euros},' in result.text.replace(": ", ":")
    assert result.text.endswith(f"refunded {euros}")
    events = await journal(store)
    [opened], [resolved] = of(event.GateOpened, events), of(event.GateResolved, events)
    assert (opened.gate.arguments, resolved.by) == (edit(500), "ada")
    assert lr.ToolCall("refund", resolved.arguments_json).arguments == edit(euros)


@near_and_far
async def test_bad_arguments_leave_the_gate_open(far, autojump_clock):
    rig, paid = shop()
    async with reached(rig, lr.MemoryStore(), far) as session:
        ticket = await session.submit("go")
        gate = await first_gate(session)
        for decision, arguments, why in [
            ("approve", edit(5000), "forbids"),
            ("approve", edit("5000"), "forbids"),
            ("approve", edit("plenty"), "euros"),
            ("approve", edit(5, order=None), "order"),
            ("approve", {}, "order"),
            ("approve", edit(5) | {"extra": 1}, "extra"),
            ("approve", edit(5, "unknown"), "no such order"),
            ("approve", edit(5, "slow"), "too long"),
            ("approve", edit(object()), "JSON"),
            ("approve", edit(float("nan")), "JSON"),
            ("approve", [5], "JSON object"),
            ("approve_always", edit(5), "only with 'approve'"),
            ("deny", edit(5), "only with 'approve'"),
        ]:
            with pytest.raises(errors.GateError, match=why) as caught:
                await session.answer(gate.id, decision, arguments=arguments)
            assert (caught.value.kind, await first_gate(session), paid) == ("action_invalid", gate, [])
        await session.answer(gate.id, "approve")
        await ticket.reply()
        assert ((await results(session))[0].text, paid) == ("refunded 500", [500])


@near_and_far
async def test_the_first_edit_wins(far, autojump_clock):
    rig, paid = shop()
    async with reached(rig, lr.MemoryStore(), far) as session:
        ticket = await session.submit("go")
        gate = await first_gate(session)
        await session.answer(gate.id, "approve", arguments=edit(50))
        await session.answer(gate.id, "approve", arguments={"euros": 50, "order": "A"})
        for arguments in edit(60), None:
            with pytest.raises(errors.GateError, match="already_decided"):
                await session.answer(gate.id, "approve", arguments=arguments)
        await ticket.reply()
    assert paid == [50]


async def test_the_policy_is_asked_again_before_the_edited_call_runs(autojump_clock):
    said = iter(["gate", "gate", "deny"])
    rig, paid = shop(lambda _: next(said))
    async with running(rig) as session:
        await session.submit("go")
        await session.answer((await first_gate(session)).id, "approve", arguments=edit(50))
        await session.wait_idle()
        assert ((await results(session))[0].status, paid) == ("denied", [])


async def test_hooks_see_the_edit_in_a_child_too(autojump_clock):
    seen = []

    async def watch(tool_call, run, ctx):
        seen.append(tool_call.arguments)
        return await run()

    rig, paid = shop()
    boss = lr.Loop("boss", model=Script(call("start_agent", agent="main", task="Refund.")), delegates=["main"])
    async with running(lr.Rig(boss, *rig.loops, access=policy, hooks=[Hook(around_tool=watch)])) as session:
        await session.submit("go")
        await session.answer((await first_gate(session)).id, "approve", arguments=edit(50))
        await session.wait_idle()
    assert (seen[-1], paid) == (edit(50), [50])


async def test_a_question_takes_no_arguments(autojump_clock):
    async with running(lr.Loop("main", model=Script(call("ask_user", question="?")), tools=[tools.ask_user])) as s:
        await s.submit("go")
        with pytest.raises(errors.GateError, match="action_invalid"):
            await s.answer((await first_gate(s)).id, "approve", text="Yes.", arguments={"question": "!"})


SCHEMA = {
    "type": "object",
    "required": ["lines"],
    "additionalProperties": False,
    "properties": {
        "lines": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/line"}},
        "note": {"anyOf": [{"type": "string", "pattern": "^[a-z]+$", "maxLength": 5}, {"type": "null"}]},
    },
    "$defs": {
        "line": {
            "type": "object",
            "required": ["euros"],
            "properties": {"euros": {"type": "number", "exclusiveMinimum": 0, "maximum": 9}, "via": {"enum": ["card"]}},
        }
    },
}


@near_and_far
async def test_a_tool_that_checks_nothing_itself_has_its_schema_checked(far, autojump_clock):
    async def run(arguments, ctx):
        return "ran"

    refund = Tool(name="refund", description="", schema=SCHEMA, run=run, approval=True)
    rig = lr.Rig(lr.Loop("main", model=FunctionModel(refunding), tools=[refund]), limits=lr.Limits(gate_timeout=30))
    async with reached(rig, lr.MemoryStore(), far) as session:
        await session.submit("go")
        gate, good = await first_gate(session), {"lines": [{"euros": 1.5, "via": "card"}], "note": None}
        for change, why in [
            ({"extra": 1}, "'extra' was unexpected"),
            ({"lines": [{"euros": 10}]}, r"arguments.lines\[0\].euros .*maximum: 9"),
            ({"note": "UPPER"}, "arguments.note"),
        ]:
            with pytest.raises(errors.GateError, match=f"Invalid arguments: .*{why}"):
                await session.answer(gate.id, "approve", arguments=good | change)
        assert await session.answer(gate.id, "approve", arguments=good) == "approve"


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("root", "member", "value", "why"),
    [
        ({}, {"multipleOf": 5}, 7, "multipleOf: 5"),
        ({}, {"minimum": 0, "exclusiveMinimum": True}, 0, "minimum: 0"),
        ({}, {"minimum": 0, "exclusiveMinimum": True}, 0.5, None),
        ({}, {"dependencies": {"a": ["b"]}}, {"a": 1}, "dependencies"),
        (DRAFT_4, {"const": 1}, 2, "const: 1"),
        ({}, {"type": "text"}, "a", r"cannot be checked .* not valid at \$.properties.x.type"),
        ({}, {"pattern": r"\p{L}"}, "a", "cannot be checked .* bad escape"),
        ({}, {"$ref": "#/properties/x"}, 1, "cannot be checked .*Recursion"),
        ({}, {"pattern": "^(a+)+$"}, "a" * 60 + "!", "cannot be checked .* took over 2 s"),
    ],
    ids=["any keyword", "old draft", "fits", "dropped keyword", "later keyword", "broken", "dialect", "circle", "slow"],
)
def test_no_schema_lets_an_edit_through_unchecked(root, member, value, why):
    said = misfit({"x": value}, MappingProxyType(root | {"properties": {"x": member}}))
    assert said is None if why is None else re.search(why, said)


def test_a_reference_to_another_document_is_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        said = misfit({}, {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"})
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert re.search("cannot be checked .*Unresolvable", said)


async def test_no_crash_brings_back_the_models_own_arguments(autojump_clock):
    def make():
        rig, paid = shop()

        async def story(runtime):
            session = await runtime.session("s")
            ticket = await session.submit("go", key="k")
            await trio.sleep(1)
            for gate in session.gates():
                await session.answer(gate.id, "approve", arguments=edit(50))
            await ticket.reply()

        async def verify(store):
            [completed] = of(event.ToolCallCompleted, await journal(store))
            assert paid == [50] or (paid, completed.result.status) == ([], "unknown")
            assert "changed this call's arguments" in completed.result.text

        return rig, story, verify

    await crash_at_each_write(make)
