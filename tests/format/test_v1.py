"""What 0.1.0 stored still opens, whole. Nothing here shares code with make.py, which may move on."""

import re
import sqlite3
from contextlib import closing

import pytest

import looprig_trio as lr
from looprig_trio import errors, event, tools
from looprig_trio._journal import codec
from looprig_trio.stores import migrate
from support import Script, journal, names, running

from .helpers import assert_every_field_is_read_back, assert_no_damage, loaded, records_in, sql

IDS = "parked", "story"

# Every kind of record that 0.1.0 could write.
KINDS = """
Compacted DelegationRequested GateOpened GateResolved HistoryImported HustleCompleted HustleFailed HustleStarted
InputAccepted InputCancelled LeaseFence LoopStarted ModelReplied OutputRejected PromptSent RewindStarted
SessionStarted SessionStopped ToolCallCompleted ToolCallStarted ToolCallUnstarted TurnDone TurnFailed TurnFoldedInto
TurnInterrupted TurnRejected TurnRetried TurnStarted WorkspaceCheckpointed WorkspaceRestored
"""


@pytest.fixture
def v1(tmp_path):
    path = tmp_path / "store" / "v1.db"
    path.parent.mkdir()
    return loaded("v1.sql", path)


def reading(path):
    return lr.open_runtime(lr.Rig(lr.Loop("reader", model=Script())), store=path)


def of(kind, events):
    return [each for each in events if isinstance(each, kind)]


async def test_it_holds_every_kind_of_record(v1):
    assert {type(each) for each in await journal(v1, "story")} == {getattr(event, name) for name in KINDS.split()}


async def test_every_stored_field_is_read_back(v1):
    stored = records_in(v1)
    assert any("blob" in record for record in stored)
    await assert_every_field_is_read_back(v1, IDS)


async def test_verify_finds_no_damage(v1):
    await assert_no_damage(v1, IDS)


def test_it_names_no_real_host_or_path(v1):
    with closing(sqlite3.connect(v1)) as db:
        tables = "looprig_records", "looprig_blobs", "looprig_sessions"
        text = repr([db.execute(f"SELECT * FROM {table}").fetchall() for table in tables])
    assert set(re.findall(r"([\w.-]+):\d+:[0-9a-f]{8}", text)) == {"example"}
    assert not re.findall(r"/[\w.-]+/", text)


async def test_its_status_is_read_with_no_replay(v1):
    async with reading(v1) as runtime:
        parked, story = await runtime.list_sessions()
        assert story == await runtime.status("story")
        events = await runtime.read_events("story")
    assert (parked.id, parked.state, parked.unfinished, parked.holder) == ("parked", "waiting_on_gate", True, None)
    assert (story.id, story.state, story.unfinished, story.holder) == ("story", "running", True, None)
    assert [(gate.tool, gate.arguments) for gate in story.gates] == [("deploy", {"to": "production"})]
    spent = of(event.ModelReplied | event.HustleCompleted | event.HustleFailed, events)
    assert story.usage == sum((each.usage for each in spent), lr.Usage()) != lr.Usage()
    assert story.last_seq == len(events)
    assert [(wait.id, wait.kind) for wait in parked.waits] == [(parked.gates[0].id, "question")]
    lives = of(event.LeaseFence | event.SessionStopped, events)
    assert names(lives) == ["LeaseFence", "SessionStopped", "LeaseFence", "LeaseFence"]  # two of them crashed


def todays_rig(model, ran, **options):
    def to_deploy(to: str, ctx: lr.ToolContext):
        facts = {"kind": "deploy", "match": to, "description": "Deploy", "grant_class": "key", "grant_target": to}
        binding = {"command": "deploy", "working_directory": ".", "expires_at_unix_milli": 2**42}
        return tools.Request(
            requirements=[tools.Requirement(**facts, scope="site")], execution_id=ctx.call_id, **binding
        )

    @lr.tool(prepare=to_deploy)
    async def deploy(to: str):
        ran.append(to)

    @lr.tool
    async def charge():
        ran.append("charge")

    @lr.tool(idempotent=True)
    async def fetch():
        ran.append("fetch")

    worker = lr.Loop("worker", model=Script("worked"), tools=[charge, fetch])
    return lr.Rig(lr.Loop("main", model=model, tools=[deploy]), worker, **options)


async def test_its_transcript_and_keys_are_restored(v1):
    async with running(todays_rig(Script(), []), v1, "story") as session:
        history = await session.history()
        reply = await session.ask("Write a note.", key="note", context={"user": "ada"})
    assert (reply.text, reply.usage) == ("wrote it", lr.Usage(20, 10, cached_tokens=4))
    assert history[:5] == [
        lr.UserMessage(["caf\u00e9 \0 \ud800", lr.Image(b"\xff\xd8", "image/jpeg")]),
        lr.AssistantMessage(
            [lr.Reasoning("hm", provider="acme", data="opaque"), lr.ToolCall("old", {"n": 1}, id="c1")]
        ),
        lr.ToolResult("c1", "no such tool", status="error"),
        lr.AssistantMessage("cut sh", truncated=True),
        lr.UserMessage("Write a note."),
    ]
    assert lr.UserMessage("long " * 1000) in history
    assert lr.UserMessage("And be quick.") in history
    assert lr.UserMessage("Never mind this.") not in history
    assert lr.AssistantMessage("I was say", interrupted=True) in history
    assert [each.status for each in history if each.role == "tool"] == ["error", *["ok"] * 5, "unknown"]


async def test_its_unfinished_work_goes_on(v1):
    before, ran = len(await journal(v1, "story")), []
    model = Script("it is live", lr.ToolCall("deploy", {"to": "staging"}), "told you")
    async with lr.open_runtime(todays_rig(model, ran), store=v1) as runtime:
        [session] = await runtime.recover()
        assert (await session.ask("Work.", key="unfinished", loop="worker")).text == "worked"
        await session.answer(session.gates()[0].id, "approve")
        assert (await session.ask("Deploy to production.", key="at a gate")).text == "it is live"
        assert (await session.ask("Then tell me.", key="queued")).text == "told you"
        since = await runtime.read_events("story", before)
    assert ran == ["fetch", "production", "staging"]  # the last with no gate, by the stored approve_always
    assert [(each.tool, each.result.status) for each in of(event.ToolCallCompleted, since)][:2] == [
        ("charge", "unknown"),
        ("fetch", "ok"),
    ]
    assert [each.reason_code for each in of(event.HustleFailed, since)] == ["canceled"]
    assert model.requests[0].messages[0].text.endswith("They wrote a note.")
    assert model.requests[0].messages[1].text == "Write another."


async def test_its_parked_question_can_be_answered(v1):
    model = Script()
    async with running(lr.Rig(lr.Loop("asker", model=model, tools=[tools.ask_user])), v1, "parked") as session:
        await session.answer(session.gates()[0].id, "approve", text="Because.")
        await session.wait_idle()
    assert model.requests[0].messages[-1].text == "Because."


async def test_its_checkpoints_can_be_rewound_to(v1, tmp_path):
    rig = todays_rig(Script(), [], workspace=lr.Workspace(tmp_path / "files"))
    async with lr.open_runtime(rig, store=v1) as runtime:
        session = await runtime.session("story", unfinished="interrupt")
        await session.wait_idle()
        for trigger, text in ("manual", "first"), ("rewind", "second"):
            await session.rewind(next(each for each in session.checkpoints() if each.trigger == trigger))
            assert (tmp_path / "files" / "notes.txt").read_text() == text


def files(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def newer(column):
    return f"""{column} = CAST('{{"v":{codec.VERSION + 1}' || substr(CAST({column} AS TEXT), 7) AS BLOB)"""


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: runtime.session("story"),
        lambda runtime: runtime.session("story", wait=True),
        lambda runtime: runtime.status("story"),
        lambda runtime: runtime.read_events("story"),
        lambda runtime: runtime.delete_session("story"),
    ],
    ids=["session", "wait", "status", "read_events", "delete_session"],
)
async def test_a_session_that_a_newer_release_has_added_to_is_refused_and_left_alone(v1, use):
    await migrate(v1)
    sql(v1, f"UPDATE looprig_records SET {newer('data')} WHERE key = (SELECT max(key) FROM looprig_records)")
    sql(v1, f"UPDATE looprig_sessions SET {newer('details')} WHERE id = 'story'")
    before = files(v1)
    async with reading(v1) as runtime:
        with pytest.raises(errors.NewerFormatError, match="upgrade"):
            await use(runtime)
        assert await runtime.recover() == []
        listed = [(each.id, each.state, len(each.gates)) for each in await runtime.list_sessions()]
    assert listed == [("parked", "waiting_on_gate", 1), ("story", "running", 0)]
    assert files(v1) == before


async def test_newer_tables_are_refused_and_left_alone(v1):
    sql(v1, "UPDATE looprig_schema SET version = 1000")
    before = files(v1)
    with pytest.raises(errors.StoreError, match="upgrade"):
        await journal(v1, "story")
    assert files(v1) == before


async def test_its_children_compaction_and_history_go_on_under_the_new_format(v1):
    child_id = of(event.DelegationRequested, await journal(v1, "story"))[-1].child_id  # it worked in the background
    prompts, model = [], Script()

    class Vendor:
        async def prompt(self, turn, emit):
            prompts.append(turn.session_ref)
            await turn.sending("vendor-session-1")
            return lr.ModelResponse("coded again")

    main = lr.Loop("main", model=model, delegates=["coder"], handoffs=["billing"])
    others = lr.ForeignLoop("coder", engine="vendor"), lr.Loop("billing", model=model)
    rig = lr.Rig(main, *others, engines={"vendor": Vendor()})
    async with lr.open_runtime(rig, store=v1) as runtime:
        session = await runtime.session("story", unfinished="interrupt")
        await session.wait_idle()
        model.replies += [lr.ToolCall("message_agent", {"agent_id": child_id, "message": "More.", "wait": False})]
        await session.ask("Go on.")
        await session.wait_idle()
        model.replies += [lr.ToolCall("hand_off", {"agent": "billing"})]
        await session.ask("Bill me.")
        await session.compact()
        history = await session.history()
    assert prompts == ["vendor-session-1"]
    assert sum("Report from an agent" in each.text for each in history) == 2
    async with lr.open_runtime(rig, store=v1) as runtime:
        assert len(await (await runtime.fork("story")).history()) == len(history)
        session = await runtime.session("story")
        assert await session.history() == history
        assert (await session.ask("Write a note.", key="note", context={"user": "ada"})).text == "wrote it"
        assert (await session.ask("Who is there?")).loop == "billing"
    assert {record["v"] for record in records_in(v1)} == {1, codec.VERSION}
