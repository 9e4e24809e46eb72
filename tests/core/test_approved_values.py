"""A gate shows all the arguments of its call. Exactly those run, or a new gate opens."""

import copy
import dataclasses
import itertools
import math
import uuid
from typing import Annotated, Any

import pytest
import trio
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr

import looprig_trio as lr
from looprig_trio import event
from looprig_trio.protocols import Tool
from looprig_trio.testing import FunctionModel
from restarts import crash_at_each_write, first_gate, of
from support import call, journal, running

KEY = "sk-0123456789"


def paying(tool, **arguments):
    model = FunctionModel(lambda request: call("pay", **arguments) if len(request.messages) == 1 else "done")
    return lr.Loop("main", model=model, tools=[tool])


async def approve_after_a_deploy(before, after, **arguments):
    """Opens a gate with one tool, and approves all that come with another. Returns what each gate showed."""
    store = lr.MemoryStore()
    async with running(paying(before, **arguments), store) as session:
        await session.submit("go")
        await first_gate(session)
    async with running(paying(after, **arguments), store) as session:
        for _ in range(3):
            for gate in session.gates():
                await session.answer(gate.id, "approve")
            await trio.sleep(1)
        assert session.idle
    return [each.gate.arguments for each in of(event.GateOpened, await journal(store))]


def as_pay(fn, approval=True):
    return lr.tool(name="pay", approval=approval)(fn)


@pytest.mark.parametrize("still_gated", [True, False])
async def test_a_default_that_a_deploy_changes_runs_as_it_was_shown(still_gated, autojump_clock):
    ran = []

    async def before(cents: int, currency: str = "EUR"): ...

    async def after(cents: int, currency: str = "USD"):
        ran.append((cents, currency))

    shown = await approve_after_a_deploy(as_pay(before), as_pay(after, still_gated), cents="5")
    assert (shown, ran) == ([{"cents": 5, "currency": "EUR"}], [(5, "EUR")])


async def test_values_that_were_drawn_run_as_shown_and_no_validator_is_applied_twice(autojump_clock):
    clock, ran = itertools.count(1), []

    class Line(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        note: str = ""

    async def pay(
        lines: list[Line], at: Annotated[int, BeforeValidator(lambda at: next(clock) if at == "now" else at)]
    ):
        ran.append({"lines": [line.model_dump(mode="json") for line in lines], "at": at})
        assert "note" not in lines[0].model_fields_set

    shown = await approve_after_a_deploy(as_pay(pay), as_pay(pay), lines=[{"cents": 3}], at="now")
    assert (shown, ran[0]["lines"][0]["cents"]) == (ran, 300)


async def test_a_value_that_cannot_be_had_again_opens_a_new_gate(autojump_clock):
    numbers, ran = itertools.count(), []

    async def pay(reference: Annotated[str, AfterValidator(lambda text: f"{text}-{next(numbers)}")]):
        ran.append({"reference": reference})

    first, second = await approve_after_a_deploy(as_pay(pay), as_pay(pay), reference="rent")
    assert ran == [second] != [first]


async def test_a_parameter_that_a_deploy_adds_opens_a_new_gate(autojump_clock):
    async def before(cents: int): ...

    async def after(cents: int, fee: int = 9): ...

    assert await approve_after_a_deploy(as_pay(before), as_pay(after), cents=5) == [
        {"cents": 5},
        {"cents": 5, "fee": 9},
    ]


async def test_the_defaults_in_the_schema_of_any_tool_are_held_to(autojump_clock):
    ran = []

    async def run(arguments, ctx):
        ran.append(arguments)

    def server_tool(limit):
        schema = {"type": "object", "properties": {"limit": {"default": limit}, "fast": {"default": False}}}
        return Tool(name="pay", description="", schema=schema, run=run, approval=True)

    assert await approve_after_a_deploy(server_tool(10), server_tool(1000)) == [{"limit": 10, "fast": False}]
    assert ran == [{"limit": 10}]


class Client:
    def __str__(self):
        return KEY


@dataclasses.dataclass
class Account:
    name: str
    token: str = dataclasses.field(default=KEY, repr=False)


async def test_a_default_that_is_no_plain_data_is_neither_shown_nor_replaced(autojump_clock):
    client, secret, ran = Client(), SecretStr(KEY), []

    async def pay(account: Account, via: Any = client, key: SecretStr = secret, most: float = math.inf):
        ran.append((account, via, key, most))

    [shown] = await approve_after_a_deploy(as_pay(pay), as_pay(pay), account={"name": "ada"})
    assert (list(shown), KEY in str(shown)) == (["account", "via", "key", "most"], False)
    assert ran == [(Account("ada"), client, secret, math.inf)]

    async def after(account: Account, via: Any = None, key: SecretStr = secret, most: float = math.inf):
        ran.append(via)

    assert len(await approve_after_a_deploy(as_pay(pay), as_pay(after), account={"name": "ada"})) == 2
    assert ran[1:] == [None]


async def test_a_call_that_runs_again_after_a_crash_has_the_values_that_were_shown(autojump_clock):
    def make():
        ran = set()

        @lr.tool(approval=True, idempotent=True)
        async def pay(id: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]):
            ran.add(str(id))

        async def story(runtime):
            session = await runtime.session("s")
            ticket = await session.submit("go", key="k")
            await trio.sleep(1)
            for gate in session.gates():
                await session.answer(gate.id, "approve")
            await ticket.reply()

        async def verify(store):
            [opened] = of(event.GateOpened, await journal(store))
            assert ran == {opened.gate.arguments["id"]}

        return lr.Rig(paying(pay)), story, verify

    await crash_at_each_write(make)


Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


class Item(BaseModel):
    cents: Cents
    note: str = ""
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    key: SecretStr = SecretStr(KEY)


EDITS = {
    "nothing": lambda values: None,
    "at the top": lambda values: values.update(memo="fixed"),
    "in an object": lambda values: values["first"].update(note="fixed"),
    "in a default object": lambda values: values["options"].update(b=3),
    "in an item": lambda values: values["items"][1].update(note="fixed"),
    "an item removed": lambda values: values["items"].pop(0),
    "a number removed": lambda values: values["tips"].pop(0),
}


@pytest.mark.parametrize("edit", EDITS)
async def test_what_an_edit_leaves_alone_runs_as_it_was_shown(edit, autojump_clock):
    ran, secret, defaults = [], SecretStr(KEY), {"a": 1, "b": 2}

    async def pay(
        memo: str,
        first: Item,
        items: list[Item],
        tips: list[Cents],
        fee: Cents = 7,
        options: dict[str, int] = defaults,
        key: SecretStr = secret,
    ):
        assert {each.get_secret_value() for each in (key, first.key, *[item.key for item in items])} == {KEY}
        first, *items = [item.model_dump(mode="json") | {"key": hidden} for item in (first, *items)]
        ran.append({"memo": memo, "first": first, "items": items, "tips": tips, "fee": fee, "options": options})

    loop = paying(as_pay(pay), memo="typo", first={"cents": 1}, items=[{"cents": 2}, {"cents": 3}], tips=[4, 5])
    async with running(loop) as session:
        ticket, gate = await session.submit("go"), await first_gate(session)
        values, hidden = copy.deepcopy(gate.arguments), gate.arguments["key"]
        EDITS[edit](values)
        for _ in range(2):
            await session.answer(gate.id, "approve", arguments=values)
        with trio.fail_after(5):
            await ticket.reply()
    assert [each | {"key": hidden} for each in ran] == [values]
