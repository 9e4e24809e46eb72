"""What version 2 of the format holds opens whole. Nothing here shares code with make.py, which may move on."""

import re
from types import SimpleNamespace

import attrs
import pytest

import looprig_trio as lr
from looprig_trio import errors, event
from restarts import of, texts
from support import Script, journal, names, running

from .helpers import assert_every_field_is_read_back, assert_no_damage, events_in, loaded, records_in, sql
from .test_v1 import KINDS, reading
from .test_v1 import todays_rig as rig_of_the_story

IDS = "parked", "story", "desk", "fork", "suspect"

ADDED_KINDS = """
CommandApplied DelegationRefused Forked HandedOff InputDropped InputDue ResultReceived ResumedAlone ToolCallDeferred
"""


@pytest.fixture
def v2(tmp_path):
    return loaded("v2.sql", tmp_path / "v2.db")


def todays_rig(billing):
    @lr.tool(approval=True)
    async def refund(euros: int):
        pytest.fail("every refund has run already")

    triage = lr.Loop("triage", model=Script("triage answered"), handoffs=["billing"])
    return lr.Rig(triage, lr.Loop("billing", model=billing, tools=[refund]))


async def test_it_holds_every_kind_of_record(v2):
    assert set(names(await events_in(v2, IDS))) == {*KINDS.split(), *ADDED_KINDS.split()}


async def test_every_stored_field_is_read_back(v2):
    stored = records_in(v2)
    assert any("blob" in record for record in stored)
    assert {record["v"] for record in stored} == {2}
    await assert_every_field_is_read_back(v2, IDS)


async def test_verify_finds_no_damage(v2):
    await assert_no_damage(v2, IDS)


def test_it_names_no_real_host_or_path(v2):
    tables = sql(v2, "SELECT name FROM sqlite_master WHERE type = 'table'")
    text = repr([sql(v2, f"SELECT * FROM {table}") for (table,) in tables])
    assert set(re.findall(r"([\w.-]+):\d+:[0-9a-f]{8}", text)) == {"example"}
    assert not re.findall(r"/[\w.-]+/", text)


async def test_its_status_is_read_with_no_replay(v2):
    async with reading(v2) as runtime:
        desk, story = await runtime.status("desk"), await runtime.status("story")
    assert (desk.state, desk.has_mail, desk.input_hooks) == ("waiting_on_result", True, True)
    assert [wait.kind for wait in desk.waits] == ["delayed_input", "delayed_input", "deferred_result"]
    assert (story.state, [gate.tool for gate in story.gates]) == ("running", ["deploy"])


@pytest.mark.parametrize("snapshots", [True, False])
async def test_its_unfinished_work_goes_on_with_its_snapshot_or_without(v2, snapshots):
    assert sql(v2, "SELECT count(*) FROM looprig_snapshots") != [(0,)]
    if not snapshots:
        sql(v2, "DELETE FROM looprig_snapshots")
    ran, model = [], Script("it is live", "told you")
    async with running(rig_of_the_story(model, ran), v2, "story") as session:
        assert (await session.ask("Work.", key="unfinished", loop="worker")).text == "worked"
        await session.answer(session.gates()[0].id, "approve")
        assert (await session.ask("Then tell me.", key="queued")).text == "told you"
        assert (await session.ask("Write a note.", key="note", context={"user": "ada"})).text == "wrote it"
    assert ran == ["fetch", "production"]
    assert model.requests[0].messages[0].text.endswith("They wrote a note.")


async def test_its_mail_is_applied_and_its_conversation_goes_on(v2):
    billing = Script("all settled")
    async with running(todays_rig(billing), v2, "desk") as session:
        reply = await session.ask("And the postage.", key="postage")
        assert (await session.ask("Refund it.", key="refund")).text == "refunded"
        history = await session.history()
        paid = next(each for each in history if each.text.endswith("the bank has paid"))
        await session.complete(paid.call_id, "the bank has paid")
        with pytest.raises(errors.CompletionError, match="already_completed"):
            await session.complete(paid.call_id, "it has not")
    assert (reply.text, reply.loop) == ("all settled", "billing")
    summary, *rest = texts(billing.requests[0].messages)
    assert (summary.endswith("They got a refund."), rest) == (True, ["And the postage.", "", "the postage is paid"])
    assert history[0].text == "Read this."  # it was withdrawn
    assert '"euros":50' in paid.text.replace(" ", "")


async def test_the_owner_screens_a_result_in_its_mail(v2):
    async def shout(tool_call, run, ctx):
        return lr.ToolResult(tool_call.id, (await run()).text.upper())

    billing = Script()
    rig = lr.Rig(*todays_rig(billing).loops, hooks=[SimpleNamespace(around_tool=shout)])
    async with running(rig, v2, "desk") as session:
        await session.ask("And the postage.", key="postage")
    assert billing.requests[0].messages[-1].text == "THE POSTAGE IS PAID"


async def test_its_gate_showed_no_defaults_and_runs_with_todays(v2):
    ran, story = [], rig_of_the_story(Script(), [])
    [deploy] = [tool for tool in story.loops[0].tools if tool.name == "deploy"]

    async def with_a_default(to: str, region: str = "north"):
        ran.append((to, region))

    newer = attrs.evolve(lr.tool(name="deploy")(with_a_default), prepare=deploy.prepare)
    rig = lr.Rig(lr.Loop("main", model=Script(), tools=[newer]), *story.loops[1:], engines=story.engines)
    async with running(rig, v2, "story") as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.ask("Then tell me.", key="queued")
    assert ran == [("production", "north")]


async def test_its_fork_keeps_the_summary_the_handoff_and_the_tokens(v2):
    billing = Script()
    [forked] = of(event.Forked, await journal(v2, "fork"))
    async with running(todays_rig(billing), v2, "fork") as session:
        assert session.usage == forked.usage != lr.Usage()
        assert (await session.ask("Hello?")).loop == "billing"
    assert billing.requests[0].messages[0].text.endswith("They got a refund.")


async def test_its_crashes_are_still_counted(v2):
    @lr.tool(idempotent=True)
    async def fetch():
        pytest.fail("it has crashed too often to run again")

    async with running(lr.Loop("worker", model=Script(), tools=[fetch]), v2, "suspect") as session:
        await session.wait_idle()
    assert [each.reason for each in of(event.TurnFailed, await journal(v2, "suspect"))] == ["crash_limit"]
