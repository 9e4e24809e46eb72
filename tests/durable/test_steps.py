"""What a step stores, and when it runs again."""

import contextvars
import dataclasses
import datetime
import decimal
import threading
from functools import partial

import attrs
import pydantic
import pytest
import trio

import looprig_trio as lr
from durable.kit import failure, flow, ref_to, wait_named
from looprig_trio import errors, event
from restarts import crash_at_each_write, of
from support import journal, names


@dataclasses.dataclass
class Receipt:
    cents: int
    paid_on: datetime.date
    token: str = dataclasses.field(default="", repr=False)


@attrs.frozen
class Hold:
    amounts: tuple[decimal.Decimal, ...]


class Claim(pydantic.BaseModel):
    claim_id: int = pydantic.Field(alias="id")


async def test_a_workflow_reads_its_input_and_gives_its_output_by_their_types(store):
    async def claim(input: Claim, ctx: lr.ToolContext) -> Receipt:
        return Receipt(await ctx.step("double", lambda n: 2 * n, input.claim_id), datetime.date(2030, 1, 2))

    async with ref_to(flow(claim), store) as ref:
        for input in Claim(id=21), {"id": 21}, '{"id": 21}':
            reply = await ref.ask(input)
            assert reply.output == Receipt(42, datetime.date(2030, 1, 2))
        assert reply.text == '{"cents": 42, "paid_on": "2030-01-02", "token": ""}'
        assert [each.text for each in await ref.history()][:2] == ['{"id": 21}', reply.text]
        async with lr.connect(store) as client:
            assert (await client.ref("s").ask({"id": 1})).output["cents"] == 2
            assert (await client.verify("s")).ok


@pytest.mark.parametrize(("value", "text"), [("12", "12"), (12, "12"), ("", ""), (None, "null"), ([1], "[1]")])
async def test_a_string_is_its_own_text_and_all_else_is_json(value, text, memory, autojump_clock):
    async def give(input, ctx):
        return value

    async with ref_to(flow(give), memory) as ref:
        reply = await ref.ask("go")
        assert (reply.text, reply.output, type(reply.output)) == (text, value, type(value))


@pytest.mark.parametrize(
    ("input", "named"),
    [({"cents": "many", "paid_on": "2030-01-02"}, "cents"), ({"cents": 1}, "paid_on"), ("hi", "JSON")],
)
async def test_an_input_that_does_not_fit_fails_its_turn_and_names_the_field(input, named, memory, autojump_clock):
    async def take(input: Receipt, ctx):
        return input.cents

    async with ref_to(flow(take), memory) as ref:
        error = await failure(await ref.submit(input))
        assert (error.reason, named in str(error)) == ("invalid_input", True)
        assert (await ref.ask(Receipt(3, datetime.date.min))).output == 3


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Receipt, Receipt(1, datetime.date.max, "kept"), None),
        (Hold, Hold((decimal.Decimal("0.10"),)), None),
        (list[Claim], [Claim(id=1)], None),
        (dict[int, bytes], {1: b"\xff"}, None),
        (set[str] | None, {"a"}, None),
        (str, "caf\u00e9 \0 \ud800", None),
        (int, 2**80, None),
        (None, (1, {2: Hold(())}), [1, {"2": {"amounts": []}}]),
    ],
)
async def test_a_steps_value_is_the_same_on_the_first_run_and_on_a_rerun(hint, value, expected, memory, autojump_clock):
    seen = []

    async def give():
        return value

    give.__annotations__ = {} if hint is None else {"return": hint}

    async def fn(input, ctx):
        seen.append(await ctx.step("give", give))
        await ctx.sleep("pause", 10)

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(fn), memory) as ref:
        await ref.ticket(ticket.id).reply()
    assert seen == [expected or value] * 2


async def test_a_plain_function_runs_in_a_thread_with_the_callers_context_and_its_arguments_are_not_stored(store):
    tenant = contextvars.ContextVar("tenant")

    def look(secret):
        return [threading.current_thread() is threading.main_thread(), tenant.get()]

    async def fn(input, ctx):
        tenant.set("acme")
        return await ctx.step("look", look, "hunter2")

    async with ref_to(flow(fn), store) as ref:
        assert (await ref.ask("go")).output == [False, "acme"]
    assert "hunter2" not in repr(await journal(store))


async def test_one_steps_end_and_the_next_ones_start_share_a_commit(memory, ran, autojump_clock):
    class Commits(list):
        def committed(self, session_id, events, duration):
            self.append(names(events))

    async def fn(input, ctx):
        for number in range(5):
            await ctx.step(str(number), ran.step("x"))
        await ctx.sleep("pause", 1)

    async with ref_to(flow(fn), memory, instruments=[commits := Commits()]) as ref:
        await ref.ask("go")
    assert commits[3:8] == [["StepEnded", "StepStarted"]] * 4 + [["StepEnded", "StepStarted", "FunctionWaiting"]]


async def test_after_a_crash_at_any_write_no_step_has_two_effects(autojump_clock):
    outcomes = set()

    def make():
        effects, answers = [], []

        async def act(name):
            effects.append(name)
            await trio.sleep(1)
            return name

        async def fn(input, ctx):
            done = [await ctx.step("look", act, "look", idempotent=True)]
            await ctx.set_values(stage="paying")
            try:
                done.append(await ctx.step("pay", act, "pay"))
            except errors.OutcomeUnknownError:
                done.append("unknown")
            await ctx.sleep("cool off", 100)
            return [*done, await ctx.step("mail", act, "mail", idempotent=True)]

        async def story(runtime):
            answers.append((await runtime.ref("s").ask("go", key="once")).output)

        async def verify(store):
            assert effects.count("pay") <= 1
            assert answers[-1] in (["look", "pay", "mail"], ["look", "unknown", "mail"])
            assert len(of(event.ValuesSet, await journal(store))) == 1
            outcomes.add(answers[-1][1])

        return flow(fn), story, verify

    await crash_at_each_write(make)
    assert outcomes == {"pay", "unknown"}


@pytest.mark.parametrize(("before", "after", "runs"), [(True, True, 2), (True, False, 1), (False, True, 1)])
async def test_a_step_that_was_cut_off_runs_again_only_if_it_was_and_is_idempotent(
    before, after, runs, memory, ran, autojump_clock
):
    async def fn(input, ctx, idempotent):
        try:
            return await ctx.step("pay", ran.step("pay", takes=10), idempotent=idempotent)
        except errors.OutcomeUnknownError as error:
            return error.step_id == ctx.step_id(error.step)

    async with ref_to(flow(partial(fn, idempotent=before)), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
        assert (await ref.status()).waiting_for == "step 'pay'"
    async with ref_to(flow(partial(fn, idempotent=after)), memory) as ref:
        assert (await ref.ticket(ticket.id).reply()).output == ("pay" if runs == 2 else True)
    assert len(ran) == runs


async def test_a_deploy_may_add_drop_and_reorder_steps(memory, ran, autojump_clock):
    async def fn(input, ctx, before, after):
        done = [await ctx.step(name, ran.step(name)) for name in before]
        await ctx.receive("go on")
        return done + [await ctx.step(name, ran.step(name)) for name in after]

    async with ref_to(flow(partial(fn, before="abc", after="d")), memory) as ref:
        ticket = await ref.submit("go")
        wait = await wait_named(ref, "go on")
    async with ref_to(flow(partial(fn, before="xc", after="ady")), memory) as ref:
        await ref.complete(wait.id)
        assert (await ref.ticket(ticket.id).reply()).output == list("xcady")
    assert ran == list("abcxdy")


async def test_a_failure_is_stored_without_a_foreign_errors_text_and_a_rerun_gets_it_again(memory, ran, autojump_clock):
    seen = []

    async def fn(input, ctx):
        for name, error in ("a", lr.ToolError("card declined")), ("b", KeyError("hunter2")), ("c", SystemExit(1)):
            with pytest.raises(errors.StepError) as caught:
                await ctx.step(name, ran.step(name, error))
            seen.append((caught.value.step, str(caught.value)))
        await ctx.sleep("pause", 10)

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(fn), memory) as ref:
        await ref.ticket(ticket.id).reply()
    assert seen[:3] == seen[3:]
    assert seen[:2] == [("a", "the step 'a' failed: card declined"), ("b", "the step 'b' failed: it raised KeyError")]
    assert ran == ["a", "b", "c"]
    assert "hunter2" not in repr(await journal(memory))


@pytest.mark.parametrize(("retries", "expected"), [(1, "StepError"), (2, "try")])
async def test_retries_are_counted_across_a_restart(retries, expected, memory, ran, autojump_clock):
    async def fn(input, ctx):
        try:
            return await ctx.step("try", ran.step("try", OSError(), OSError()), idempotent=True, retries=retries)
        except errors.StepError:
            return "StepError"

    async with ref_to(flow(fn), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(0.1)
    async with ref_to(flow(fn), memory) as ref:
        assert (await ref.ticket(ticket.id).reply()).output == expected
    assert len(ran) == retries + 1


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"idempotent": True, "retries": 2}, 3)])
async def test_a_timeout_is_unknown_and_holds_for_a_step_that_ignores_it(options, runs, memory, ran, autojump_clock):
    async def wedge():
        ran.append("wedge")
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    async def fn(input, ctx):
        await ctx.step("wedge", wedge, timeout=2, **options)

    async with ref_to(flow(fn), memory) as ref:
        assert "timed out after 2 s" in str(await failure(await ref.submit("go")))
        assert (len(ran), trio.current_time() < 3 * runs) == (runs, True)
        await trio.sleep(200)


@pytest.mark.parametrize("result", [object(), float("nan"), "x" * 100, {"a": threading.Lock()}], ids=type)
async def test_a_result_that_cannot_be_stored_says_that_the_step_happened_and_can_be_settled(
    result, memory, ran, autojump_clock
):
    async def fn(input, ctx):
        return await ctx.step("pay", ran.step("pay", result), idempotent=False)

    async with ref_to(flow(fn, limits=lr.Limits(step_result_bytes=64)), memory) as ref:
        ticket = await ref.submit("go")
        assert "did happen" in str(await failure(ticket))
        await ticket.retry()
        await ref.complete((await failure(ticket)).cause.step_id, "paid")
        await ticket.retry()
        assert ((await ticket.reply()).output, ran) == ("paid", ["pay"])


class Paid(pydantic.BaseModel):
    id: str


class Declined(pydantic.BaseModel):
    id: str


class Account(pydantic.BaseModel):
    iban: pydantic.SecretStr | None = None
    cents: int = pydantic.Field(0, validation_alias="amountCents")
    note: str = pydantic.Field("", exclude=True)


@pytest.mark.parametrize(
    ("hint", "value", "named"),
    [
        (list[Paid | Declined], [Paid(id="1"), Declined(id="1")], "Declined would come back as a Paid"),
        (Account, Account(iban="hunter2"), "iban"),
        (Account, Account(note="hunter2"), "note"),
        (dict[str, Account], {"a": Account(amountCents=5)}, "cents"),
    ],
)
async def test_a_value_that_json_would_change_is_refused(hint, value, named, memory, autojump_clock):
    async def give():
        return value

    async def take(input, ctx):
        await ctx.step("give", give)

    async def run(input, ctx):
        await ctx.step("give", give)

    give.__annotations__, take.__annotations__ = {"return": hint}, {"input": hint}
    async with ref_to(flow(run, lr.Workflow("take", take)), memory) as ref:
        said = str(await failure(await ref.submit("go")))
        assert ("did happen" in said, named in said, "hunter2" in said) == (True, True, False)
        if not isinstance(value, list):
            with pytest.raises(errors.InvalidArgumentError, match=named):
                await ref.submit(value, loop="take")


@pytest.mark.parametrize(
    "input", [Declined(id="1"), {"id": "1"}, lr.Text('{"id": "1"}'), lr.UserMessage('{"id": "1"}')]
)
async def test_an_input_of_any_form_is_read_as_the_workflows_type(input, memory):
    async def take(input: Paid, ctx):
        return repr(input)

    async with ref_to(flow(take), memory) as ref:
        assert (await (await ref.submit(input)).reply()).output == "Paid(id='1')"


async def test_a_stored_result_that_no_longer_fits_is_an_error_and_never_a_rerun(memory, ran, autojump_clock):
    def rig(hint):
        async def pay():
            ran.append("pay")
            return {"cents": 5}

        async def fn(input, ctx):
            paid = await ctx.step("pay", pay, idempotent=True)
            await ctx.sleep("pause", 10)
            return paid

        pay.__annotations__ = {"return": hint}
        return flow(fn)

    async with ref_to(rig(dict), memory) as ref:
        id = (await ref.submit("go")).id
        await trio.sleep(1)
    async with ref_to(rig(Receipt), memory) as ref:
        for _ in range(2):
            assert "paid_on" in str(await failure(ref.ticket(id)))
            await ref.ticket(id).retry()
        await failure(ref.ticket(id))
    async with ref_to(rig(dict), memory) as ref:
        await ref.ticket(id).retry()
        assert ((await ref.ticket(id).reply()).output, ran) == ({"cents": 5}, ["pay"])


async def nothing():
    pass


async def unreadable() -> threading.Thread:
    raise AssertionError("it must not run")


async def twice(ctx):
    await ctx.step("a", nothing)
    await ctx.sleep("a", 1)


async def too_many(ctx):
    for number in range(4):
        await ctx.step(str(number), nothing)


MISTAKES = {
    "used twice": twice,
    "Limits.durable_steps": too_many,
    "needs idempotent=True": lambda ctx: ctx.step("a", nothing, retries=1),
    "whole number": lambda ctx: ctx.step("a", nothing, retries=-1, idempotent=True),
    "above 0": lambda ctx: ctx.step("a", nothing, timeout=0),
    "takes a function": lambda ctx: ctx.step("a", 5),
    "printable": lambda ctx: ctx.step("a\n", nothing),
    "return type": lambda ctx: ctx.step("a", unreadable),
    "finite number": lambda ctx: ctx.sleep("a", float("nan")),
    "seconds": lambda ctx: ctx.receive("a", timeout=datetime.timedelta(1)),
    "no JSON form": lambda ctx: ctx.approval("a", "?", arguments={"x": object()}),
    "delegates": lambda ctx: ctx.ask("a", "nobody", "hi"),
    "needs a name=": lambda ctx: ctx.submit("later"),
}


@pytest.mark.parametrize("said", MISTAKES)
async def test_a_mistake_in_the_function_is_named(said, memory, autojump_clock):
    async def fn(input, ctx):
        with pytest.raises(errors.InvalidStepError, match=said):
            await MISTAKES[said](ctx)
        return "refused"

    async with ref_to(flow(fn, limits=lr.Limits(durable_steps=3)), memory) as ref:
        assert (await ref.ask("go")).text == "refused"


async def test_a_wait_inside_a_step_is_refused(memory, autojump_clock):
    async def fn(input, ctx):
        await ctx.step("outer", ctx.sleep, "inner", 1)

    async with ref_to(flow(fn), memory) as ref:
        assert "inside a step" in str(await failure(await ref.submit("go")))


@pytest.mark.parametrize(("before", "after"), [("step", "sleep"), ("step", "submit"), ("submit", "step")])
async def test_a_stored_name_may_not_become_another_kind(before, after, memory, autojump_clock):
    async def fn(input, ctx, kind):
        uses = {
            "step": partial(ctx.step, "x", nothing),
            "sleep": partial(ctx.sleep, "x", 1),
            "submit": partial(ctx.submit, "later", delay=1000, name="x"),
        }
        await uses[kind]()
        await ctx.sleep("pause", 10)

    async with ref_to(flow(partial(fn, kind=before)), memory) as ref:
        ticket = await ref.submit("go")
        await trio.sleep(1)
    async with ref_to(flow(partial(fn, kind=after)), memory) as ref:
        assert f"is stored as a ctx.{before}" in str(await failure(ref.ticket(ticket.id)))


async def test_a_steps_id_is_safe_in_a_url_and_differs_between_turns_and_names(memory, autojump_clock):
    async def fn(input, ctx):
        return [ctx.step_id(name) for name in ("pay", "pay/1", "pay 1", "zahl\u00e9", "x" * 200)]

    async with ref_to(flow(fn), memory) as ref:
        ids = (await ref.ask("go")).output + (await ref.ask("go")).output
    assert len(set(ids)) == 10
    assert all(id.isascii() and len(id) < 100 and not set(id) & set("/ %?#") for id in ids)


@pytest.mark.parametrize(
    ("define", "said"),
    [
        (lambda: lr.Workflow("w", lambda input, ctx: 1), "async function"),
        (lambda: lr.Workflow("w", nothing), r"\(input, ctx\)"),
        (lambda: lr.Workflow("w", swapped), "input first"),
        (lambda: lr.tool(durable=True, name="t")(lambda: 1), "async function"),
        (lambda: lr.Rig(lr.Workflow("w", nothing_of_two, delegates=["x"])), "no loop"),
        (lambda: lr.Hustle("h", model="loop", instructions="", tools=[lr.tool(durable=True)(nothing)]), "durable"),
    ],
)
def test_a_bad_definition_is_refused(define, said):
    with pytest.raises(errors.DefinitionError, match=said):
        define()


async def nothing_of_two(input, ctx):
    pass


async def swapped(ctx: lr.ToolContext, input: str):
    pass
