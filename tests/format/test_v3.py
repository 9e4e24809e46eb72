"""What version 3 of the format holds opens whole. Nothing here shares code with make.py, which may move on."""

import pytest

import looprig_trio as lr
from looprig_trio import event
from support import Script, running

from .helpers import assert_every_field_is_read_back, assert_no_damage, events_in, loaded, records_in

IDS = "parked", "story", "desk", "fork", "suspect", "moved", "team", "team fork", "claims", "deployed", "report"


@pytest.fixture
def v3(tmp_path):
    return loaded("v3.sql", tmp_path / "v3.db")


async def test_it_holds_every_kind_of_record(v3):
    kinds = [getattr(event, name) for name in event.__all__]
    durable = {kind for kind in kinds if issubclass(kind, event.DurableEvent)}
    bases = {base for kind in durable for base in kind.__bases__}
    assert {type(each) for each in await events_in(v3, IDS)} == durable - bases


async def test_every_stored_field_is_read_back(v3):
    stored = records_in(v3)
    assert {record["v"] for record in stored} == {3}
    await assert_every_field_is_read_back(v3, IDS)


async def test_verify_finds_no_damage(v3):
    await assert_no_damage(v3, IDS)


async def test_its_files_are_put_back_and_its_gate_runs_with_the_default_that_it_showed(v3, tmp_path):
    @lr.tool(approval=True)
    async def ship(parcels: int = 100):
        return f"shipped {parcels}"

    model = Script()
    rig = lr.Rig(lr.Loop("main", model=model, tools=[ship]), workspace=lr.Workspace(tmp_path / "files"))
    async with running(rig, v3, "moved") as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.ask("Ship it twice.", key="ship")
    *_, result, note = model.requests[0].messages
    assert (result.text, "restored" in note.text) == ("shipped 1", True)
    assert (tmp_path / "files" / "notes.txt").read_text() == "first"


async def test_its_long_result_can_still_be_read(v3):
    [kept] = [each for each in await events_in(v3, ["report"]) if isinstance(each, event.LongResultKept)]
    model = Script(lr.ToolCall("read_long_result", {"id": kept.result_id}), lambda request: request.messages[-1].text)
    async with running(lr.Rig(lr.Loop("main", model=model), name="reports"), v3, "report") as session:
        assert (await session.ask("Read it.")).text == " ".join(map(str, range(100))) + "\n[end]"


async def test_its_workflow_keeps_its_steps_its_values_and_its_schedule(v3):
    async def must_not_run():
        raise AssertionError

    async def claim(input, ctx):
        if input == "killed":
            quote = await ctx.step("quote", must_not_run, idempotent=True)
            await ctx.set_values(stage="approval")
            with pytest.raises(lr.errors.OutcomeUnknownError):
                await ctx.step("pay", must_not_run)
            return quote, (await ctx.ask("read", "clerk", "")).text, (await ctx.approval("adjuster", "")).by
        return await ctx.step("pay", must_not_run) if input == "unknown" else None

    async with lr.open_runtime(lr.Rig(lr.Workflow("claim", claim)), store=v3) as runtime:
        ref = runtime.ref("claims")
        await ref.set_values(stage="on hold")
        assert (await ref.ask("killed", key="killed")).output == [{"cents": 5}, "done", "ada"]
        assert (await ref.ask("unknown", key="unknown")).output == "paid"
        status = await ref.status()
    assert (status.values, [each.name for each in status.waits]) == ({"tenant": "acme", "stage": "on hold"}, ["leap"])
