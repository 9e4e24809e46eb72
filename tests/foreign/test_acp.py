"""Foreign loops, against real processes."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.foreign import AcpEngine
from looprig_trio.testing import FunctionModel
from support import Script, call, journal, results, running, until
from team import obey

PATIENT = 60  # as a cancel_timeout, for tests in which a slow machine must not get the agent killed
UNHURRIED = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_send=60, loop_drain=60, session_resources=60))


async def failure(session, input):
    with pytest.raises(errors.TurnFailedError) as caught:
        await session.ask(input)
    assert caught.value.reason == "model_error"
    assert isinstance(caught.value.cause, errors.ModelError)
    return str(caught.value)


async def streamed(session, input):
    async with session.subscribe() as events:
        ticket, deltas = await session.submit(input), []
        async for each in events:
            if isinstance(each, event.TokenDelta):
                deltas.append(each.text)
            elif isinstance(each, event.TurnDone | event.TurnFailed) and each.turn_id == ticket.id:
                await ticket.reply()
                return deltas
    raise AssertionError("the turn never ended")


async def gates(session, count):
    await until(lambda: len(session.gates()) == count, 60)
    return session.gates()


async def test_thoughts_and_the_cache_are_counted_once_however_an_agent_adds_them_up(vendor):
    parts = {"totalTokens": 150, "thoughtTokens": 20, "cachedReadTokens": 60, "cachedWriteTokens": 30}
    async with running(vendor.rig(limits=UNHURRIED)) as session:
        for read, written in (100, 50), (10, 50), (100, 30), (10, 30):
            reply = await session.ask("spend " + json.dumps(parts | {"inputTokens": read, "outputTokens": written}))
            assert reply.usage == lr.Usage(100, 50, cached_tokens=60, cache_write_tokens=30, reasoning_tokens=20)


async def test_a_conversation_in_one_process(vendor):
    async with running(vendor.rig(limits=UNHURRIED)) as session:
        assert await streamed(session, "say a|é\u2028|c") == ["a", "é\u2028", "c"]
        assert (await session.ask("say \ud800")).text == "?"
        reply = await session.ask("work")
        assert (reply.text, reply.usage) == ("Looking.\n\nGot -32601.", lr.Usage(10, 2))
        assert (await session.history())[-1].content[0] == lr.Reasoning("hmm")
        assert (await session.ask("stop max_tokens")).text == "part"
        assert (await session.history())[-1].truncated
        assert "refusal" in await failure(session, "stop refusal")
        assert "with an error (-32603); see the log" in await failure(session, "fail")
        assert "takes no images" in await failure(session, ["say it", lr.Image(b"png")])
        with pytest.raises(errors.SessionError) as caught:
            await session.compact()
        assert caught.value.kind == "compaction_unsupported"
        await session.ask("spawn")
        assert len(vendor.running()) == 2
    assert len(vendor.noted("started")) == 1


async def test_what_the_agent_is_given(vendor, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "not for the agent")
    pdf = lr.Document(b"%PDF", "application/pdf", name="a b.pdf")
    async with running(vendor.rig(env={"AGENT_SEES": "1"}, cwd=tmp_path)) as session:
        told = json.loads((await session.ask(["describe", lr.Image(b"png"), pdf])).text)
    assert told["cwd"] == [str(tmp_path)] * 2
    assert {"AGENT_SEES", "PATH", "A_SECRET"} & told["env"].keys() == {"AGENT_SEES", "PATH"}
    assert told["blocks"] == [
        {"type": "image", "data": "cG5n", "mimeType": "image/png"},
        {
            "type": "resource",
            "resource": {"uri": "attachment:a%20b.pdf", "blob": "JVBERg==", "mimeType": "application/pdf"},
        },
    ]
    assert told["servers"] == []


async def test_an_agent_written_with_the_official_sdk():
    engine = AcpEngine([sys.executable, Path(__file__).with_name("sdk_agent.py")], auth="key")
    async with running(lr.Rig(lr.ForeignLoop("coder", engine="e"), engines={"e": engine})) as session:
        ticket = await session.submit(["look", lr.Image(b"png")])
        [gate] = await gates(session, 1)
        assert gate.tool == "edit"
        await session.answer(gate.id, "approve")
        assert (await ticket.reply()).text == "key look image/png yes"


async def test_a_crash_fails_one_turn_and_the_next_reloads(vendor, caplog):
    async with running(vendor.rig()) as session:
        await session.ask("say one")
        text = await failure(session, "crash")
        assert "exited with status 3" in text
        assert ("last words" in text, "last words" in caplog.text) == (False, True)
        await until(lambda: not vendor.running())
        assert await streamed(session, "recall") == ["say one,crash"]


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        ("print Welcome!", "not JSON-RPC; see the log"),
        ("flood 5000", "a line of more than 4,096 bytes"),
        ("flood 100", "more than 4,096 bytes of text"),
        ("ask 65", "more than 64 permission requests"),
    ],
)
async def test_garbage_fails_the_turn_and_ends_the_process(vendor, prompt, problem):
    async with running(vendor.rig(max_bytes=4096)) as session:
        assert problem in await failure(session, prompt)
        assert not vendor.running()
        assert not session.gates()


def saying(*lines):
    return f"import sys, time; input(); print(*{lines!r}, sep='\\n', flush=True); time.sleep(600)"


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("import sys; sys.exit('no licence')", "exited with status 1; see the log"),
        ("import os, time; os.close(1); time.sleep(600)", "closed its"),
        (saying("[]"), "not JSON-RPC"),
        (saying('{"id": [], "result": 1}'), "not JSON-RPC"),
        (saying('{"method": 7}'), "not JSON-RPC"),
        (saying("[" * 20_000), "not JSON-RPC"),
        (saying('{"id": 1, "error": "no"}'), "with an error"),
        (saying('{"id": null, "error": {"message": "Parse error"}}'), "with an error"),
        (saying('{"id": 1, "result": {}}'), "malformed InitializeResponse"),
        (saying('\ufeff{"id": 1, "result": {"protocolVersion": 9}}\r'), "version 9"),
    ],
    ids=range(10),
)
async def test_a_program_that_is_no_agent(script, problem):
    engine = AcpEngine([sys.executable, "-X", "utf8", "-c", script])
    async with running(lr.Rig(lr.ForeignLoop("coder", engine="e"), engines={"e": engine})) as session:
        assert problem in await failure(session, "hello")


@pytest.mark.parametrize(
    "script",
    [
        "import sys; sys.exit('hunter2')",
        saying("hunter2"),
        saying('{"id": 1, "error": {"code": "hunter2", "message": "hunter2"}}'),
        saying('{"id": 1, "result": {"hunter2": 1}}'),
    ],
    ids=["stderr", "garbage", "error", "result"],
)
async def test_what_a_failing_agent_writes_is_logged_and_not_stored(script, caplog):
    store, engine = lr.MemoryStore(), AcpEngine([sys.executable, "-c", script], start_timeout=20)
    async with running(lr.Rig(lr.ForeignLoop("coder", engine="e"), engines={"e": engine}), store) as session:
        assert "hunter2" not in await failure(session, "hello")
    assert "hunter2" not in repr(await journal(store))
    assert "hunter2" in caplog.text


@pytest.mark.parametrize(
    ("engine", "problem"),
    [
        (AcpEngine(["sleep", "600"], start_timeout=0.1), "did not start in 0.1 s"),
        (AcpEngine(["no-such-agent"]), "FileNotFoundError"),
        (AcpEngine(["sleep", "600"], cwd="no-such-directory"), "could not be started"),
    ],
)
async def test_an_agent_that_does_not_start(engine, problem):
    async with running(lr.Rig(lr.ForeignLoop("coder", engine="e"), engines={"e": engine})) as session:
        assert problem in await failure(session, "hello")
        assert problem in await failure(session, "again")


async def test_an_agent_that_needs_a_login(vendor):
    async with running(vendor.rig(env={"AGENT_LOGIN_FOR": "new"})) as session:
        assert "Log in" in await failure(session, "say hello")


async def test_permission_requests_become_gates(vendor):
    async with running(vendor.rig()) as session:

        async def answer(prompt, *decisions):
            ticket = await session.submit(prompt)
            for gate, decision in zip(await gates(session, len(decisions)), decisions, strict=True):
                job = gate.arguments["job"]
                assert (gate.loop, gate.tool, gate.summary) == ("coder", "execute", f"Run job {job}")
                await session.answer(gate.id, decisions[job] if len(decisions) > 1 else decision)
            return (await ticket.reply()).text

        assert await answer("ask 3", "approve", "deny", "approve") == "allow_once,reject_once,allow_once"
        assert await answer("ask 2 allow_always reject_always", "approve", "deny") == "cancelled,cancelled"
        assert await answer("ask 1", "approve_always") == "allow_once"
        assert await answer("ask 2", "approve_always") == "allow_once,allow_once"  # only the new job is asked about
        assert await answer("ask 2") == "allow_once,allow_once"
        assert await answer("ask 1 allow_always", "approve_always") == "allow_always"  # it may cover more, so ask again
        assert await answer("ask 1 allow_always") == "allow_always"


async def test_a_gate_that_nobody_answers(vendor):
    async with running(vendor.rig(limits=lr.Limits(gate_timeout=0.05))) as session:
        assert (await session.ask("ask 1")).text == "reject_once"


async def test_interrupt_keeps_the_process_and_drops_late_updates(vendor):
    async with running(vendor.rig(cancel_timeout=PATIENT)) as session:
        async with session.subscribe() as events:
            ticket = await session.submit("wait")
            async for each in events:
                if isinstance(each, event.TokenDelta):
                    break
        assert await session.interrupt()
        assert await streamed(session, "say next") == ["next"]
        with pytest.raises(errors.TurnInterruptedError):
            await ticket.reply()
        assert [message.text for message in await session.history()] == ["wait", "so far", "say next", "next"]
        assert vendor.noted("late permission") == ["cancelled"]

        await session.submit("ask 2")
        await gates(session, 2)
        await session.interrupt()
        assert not session.gates()
        assert await vendor.notes("answers") == [["cancelled", "cancelled"]]
        assert len(vendor.noted("cancel")) == 2
        assert len(vendor.noted("started")) == 1


async def test_an_agent_that_ignores_a_cancel_is_killed(vendor):
    async with running(vendor.rig(cancel_timeout=0.2)) as session:
        await session.submit("ignore")
        await vendor.notes("waiting")
        await session.interrupt()
        assert await streamed(session, "recall") == ["ignore"]
        assert vendor.running() == vendor.noted("started")[1:]


async def test_interrupt_during_the_handshake(vendor):
    engine = AcpEngine(["sh", "-c", 'echo "[\\"started\\", $$]" >> log; sleep 600'], cwd=vendor.home)
    async with running(lr.Rig(lr.ForeignLoop("coder", engine="e"), engines={"e": engine})) as session:
        await session.submit("hello")
        await vendor.notes("started")
        await session.interrupt()
        await until(lambda: not vendor.running())


@pytest.mark.parametrize("reload", ["load", "resume", "offers resume, does load"])
async def test_shutdown_cancels_and_a_restore_does_not_resend(vendor, reload):
    store = lr.MemoryStore()
    rig = vendor.rig(env={"AGENT_RELOAD": reload}, cancel_timeout=PATIENT, limits=UNHURRIED)
    async with running(rig, store) as session:
        ticket = await session.submit("ask 1")
        await gates(session, 1)
    assert not session.shutdown_report.errors
    assert (vendor.noted("cancel"), vendor.noted("answers")) == ([None], [["cancelled"]])
    async with running(rig, store) as session:
        with pytest.raises(errors.TurnFailedError) as caught:
            await session.ticket(ticket.id).reply()
        assert caught.value.reason == "prompt_lost"
        assert not session.gates()
        assert await streamed(session, "recall") == ["ask 1"]
    assert vendor.noted("prompt") == ["ask 1", "recall"]


@pytest.mark.parametrize("reload", ["none", "load"])
async def test_a_conversation_that_cannot_be_reloaded_starts_afresh(vendor, caplog, reload):
    store, rig = lr.MemoryStore(), vendor.rig(env={"AGENT_RELOAD": reload})
    async with running(rig, store) as session:
        await session.ask("say one")
    next(vendor.home.glob("chat-*")).unlink()
    async with running(rig, store) as session:
        assert (await session.ask("recall")).text == ""
    assert "starts a new conversation" in caplog.text
    assert len({each.session_ref for each in await journal(store) if isinstance(each, event.PromptSent)}) == 2


async def test_an_agent_is_told_once_that_its_conversation_is_lost(vendor):
    async def added_to_the_input(session):
        return [block["text"] for block in json.loads((await session.ask("describe")).text)["blocks"]]

    store, rig = lr.MemoryStore(), vendor.rig(env={"AGENT_RELOAD": "none"})
    async with running(rig, store) as session:
        assert await added_to_the_input(session) == []
    async with running(rig, store) as session:
        [note] = await added_to_the_input(session)
        assert "could not be reloaded" in note
        assert await added_to_the_input(session) == []


async def test_loop_send_times_out_on_an_agent_that_has_stopped_reading(vendor):
    store = lr.MemoryStore()
    limits = lr.Limits(shutdown=lr.ShutdownTimeouts(loop_send=0.05, loop_drain=60, session_resources=60))
    async with running(vendor.rig(limits=limits, cancel_timeout=1.5), store) as session:
        await session.ask("freeze")
        os.kill(vendor.noted("started")[0], signal.SIGUSR1)
        await vendor.notes("frozen")
        async with session.subscribe() as events:
            await session.submit("say " + "more than a pipe holds " * 100_000)
            async for each in events:
                if isinstance(each, event.PromptSent):
                    break
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown()
    timeout = caught.value.cause
    assert isinstance(timeout, errors.ShutdownCleanupTimeoutError)
    assert (timeout.phase, timeout.stragglers) == ("loop_send", ("loop 'coder'",))
    assert not vendor.running()
    assert isinstance((await journal(store))[-1], event.SessionStopped)


async def test_finished_children_keep_few_processes_and_still_remember(vendor):
    def recall_first(request):
        first = json.loads(next(m for m in request.messages if m.role == "tool").text)["agent_id"]
        return call("message_agent", agent_id=first, message="recall")

    starts = [call("start_agent", agent="coder", task=task) for task in ("say 1", "say 2", "say 3", "fail")]
    boss = lr.Loop("boss", model=Script(starts[0], starts[1:], "done", recall_first), delegates=["coder"])
    rig = lr.Rig(boss, lr.ForeignLoop("coder", engine="acp"), engines={"acp": vendor.engine(max_idle=1)})
    async with running(rig) as session:
        await session.ask("go")
        await until(lambda: len(vendor.running()) == 1)
        await session.ask("again")
        *good, bad, recalled = await results(session)
    assert [json.loads(result.text)["response"] for result in [*good, recalled]] == ["1", "2", "3", "say 1"]
    assert bad.status == "error"
    assert len(vendor.noted("started")) == 5


async def test_a_child_streams_and_asks_in_its_parents_session(vendor):
    boss = lr.Loop("boss", model=Script(call("start_agent", agent="coder", task="ask 1")), delegates=["coder"])
    rig = lr.Rig(boss, lr.ForeignLoop("coder", engine="acp"), engines={"acp": vendor.engine()})
    async with running(rig) as session, session.subscribe() as events:
        ticket = await session.submit("go")
        [gate] = await gates(session, 1)
        await session.answer(gate.id, "approve")
        async for each in events:
            if isinstance(each, event.TokenDelta):
                break
        await ticket.reply()
        [result] = await results(session)
    assert (gate.loop, each.loop, each.text, each.parent_call) == ("coder", "coder", "allow_once", result.call_id)


async def test_a_missing_engine_is_refused_at_start_and_on_restore(vendor):
    store, without = lr.MemoryStore(), lr.Rig(lr.ForeignLoop("coder", engine="acp"))
    async with running(vendor.rig(), store, "old"):
        pass
    async with lr.open_runtime(without, store=store) as runtime:
        for id in "new", "old":
            with pytest.raises(errors.SessionError) as caught:
                await runtime.session(id)
            assert caught.value.kind == "foreign_builder_missing"
    assert not vendor.noted("started")


@pytest.mark.parametrize(
    "options",
    [
        {"command": "agent --acp"},
        {"command": []},
        {"command": ["agent", 1]},
        {"command": ["a\0"]},
        {"env": {"PORT": 1}},
        {"env": {"A=B": ""}},
        {"cwd": 3},
        {"auth": ""},
        {"start_timeout": 0},
        {"max_idle": -1},
    ],
)
def test_bad_options_name_the_field(options):
    with pytest.raises(errors.DefinitionError) as caught:
        AcpEngine(**{"command": ["agent"], **options})
    assert [caught.value.field] == list(options)


async def test_a_foreign_child_is_read_and_stopped_by_itself(vendor):
    foreign = lr.ForeignLoop("vendor", engine="acp")
    lead = lr.Loop("lead", model=FunctionModel(obey), delegates=["vendor"])
    async with running(lr.Rig(lead, foreign, engines={"acp": vendor.engine()})) as session:
        ticket = await session.submit("ask vendor wait")
        await vendor.notes("waiting")
        assert await session.interrupt(loop="vendor")
        assert "was stopped" in (await ticket.reply()).text
        await vendor.notes("cancel")
        assert (await session.history(loop="vendor"))[0].text == "wait"
