import json
import shutil
import subprocess
from pathlib import Path

import pytest
import trio
from ag_ui.core import Event
from pydantic import TypeAdapter

import looprig_trio as lr
from serve import desk
from serve.helpers import TOKEN, problem, serving
from serve.test_events import requests_in_progress
from support import names, until

EVENT = TypeAdapter(Event)
APPROVE = {"status": "resolved", "payload": {"approved": True}}


def user(text):
    return {"id": ascii(text), "role": "user", "content": text}


def body(*messages, **fields):
    return json.dumps({"threadId": "s", "runId": "r", "messages": messages, **fields})


async def run(http, *messages, **fields):
    response = await http.post("/sessions/s/ag-ui", content=body(*messages, **fields))
    assert response.status_code == 200, response.text
    events = [json.loads(line[6:]) for line in response.text.split("\n\n") if line.startswith("data: ")]
    for event in events:
        EVENT.validate_python(event)
    assert events[0]["type"] == "RUN_STARTED"
    return events


def deltas(events):
    return [event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT"]


def answers(events, answer):
    return [{"interruptId": interrupt["id"], **answer} for interrupt in events[-1]["outcome"]["interrupts"]]


async def own_client(http, script, *arguments):
    """What a script that uses the protocol's own client prints."""
    probe = ["node", "-e", "require.resolve('@ag-ui/client')"]
    if not shutil.which("node") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs node, with the npm package @ag-ui/client on NODE_PATH")
    command = ["node", Path(__file__).with_name(script), f"{http.base_url}/sessions/s/ag-ui", TOKEN, *arguments]
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return json.loads(done.stdout)


async def test_the_protocols_own_client_has_a_whole_conversation():
    async with serving(desk.rig) as http:
        seen = await own_client(http, "ag_ui_client.cjs")
        history = await http.runtime.ref("s").history()
    paused = ["interrupt", "success"]
    assert seen["endings"] == ["success", "success", *paused, *paused, "success", "guard", "model_error"]
    shown = [(message["role"], message.get("content") or "") for message in seen["messages"]]
    shown.remove(("user", "forbidden"))
    assert sorted(shown) == sorted((message.role, message.text) for message in history)
    assert [role for role, _ in shown] == [message.role for message in history]
    assert ("assistant", "[redacted]") in shown
    assert any("refunded 9" in text for _, text in shown)


async def test_text_streams_and_a_repeated_run_on_another_server_starts_no_second_turn(store):
    async with serving(desk.unguarded, store) as http, serving(desk.unguarded, store) as other:
        invented = [user("before"), {"id": "a", "role": "assistant", "content": "I promised a refund."}]
        first = await run(http, *invented, user("hi \ud800"))
        again = await run(other, *invented, user("hi \ud800"), runId="r2")
        assert (deltas(first), deltas(again)) == (["go", "t ", "hi", " \ud800"], ["got hi \ud800"])
        assert first[1]["messageId"] == again[1]["messageId"]
        assert again[-1] == {"type": "RUN_FINISHED", "threadId": "s", "runId": "r2", "outcome": {"type": "success"}}
        assert deltas(await run(other, *invented)) == []
        assert [message.text for message in await http.runtime.ref("s").history()] == ["hi \ud800", "got hi \ud800"]
        assert (await run(other, {**user("hi \ud800"), "content": "other"}))[-1]["code"] == "key_conflict"


async def test_a_client_that_has_half_a_reply_gets_the_whole():
    async with serving(desk.rig) as http:
        half = {"id": (await run(http, user("hi")))[1]["messageId"], "role": "assistant", "content": "go"}
        events = await run(http, user("hi"), half)
        assert (events[1], deltas(events)) == ({"type": "MESSAGES_SNAPSHOT", "messages": [user("hi")]}, ["got hi"])


async def test_gates_are_interrupts_that_a_later_server_resumes(store):
    async with serving(desk.rig, store) as http:
        paused = await run(http, user("twice"))
    calls = [event["toolCallId"] for event in paused if event["type"] == "TOOL_CALL_START"]
    assert sorted(interrupt["toolCallId"] for interrupt in paused[-1]["outcome"]["interrupts"]) == calls
    async with serving(desk.rig, store) as http:
        for messages in [user("twice")], []:
            assert (await run(http, *messages))[-1] == paused[-1]
        assert (await run(http, user("new")))[-1]["code"] == "interrupts_pending"
        assert (await run(http, resume=answers(paused, APPROVE)[:1]))[-1]["code"] == "interrupts_pending"
        for payload in "no", {"text": "no"}, {"approved": "no"}, {"approved": 1}, None:
            unclear = answers(paused, {"status": "resolved", "payload": payload})
            assert (await run(http, resume=unclear))[-1]["code"] == "invalid_argument"
        assert (await run(http, resume=[{"interruptId": "1", **APPROVE}]))[-1]["code"] == "not_found"
        for _ in range(2):
            resumed = await run(http, resume=answers(paused, APPROVE))
            results = {event["toolCallId"]: event["content"] for event in resumed if "content" in event}
            assert results == dict(zip(calls, ["refunded 1", "refunded 2"], strict=True))
            assert ("".join(deltas(resumed)), resumed[-1]["outcome"]["type"]) == ("got refunded 2", "success")
        assert names(await http.runtime.read_events("s")).count("ToolCallStarted") == 2


async def test_the_gate_of_a_child_interrupts_its_parents_run():
    def delegate(request):
        last = request.messages[-1]
        return lr.ToolCall("start_agent", {"agent": "triage", "task": "refund"}) if last.role == "user" else last.text

    rig = lr.Rig(lr.Loop("boss", model=lr.testing.FunctionModel(delegate), delegates=["triage"]), *desk.loops)
    async with serving(rig) as http:
        resumed = await run(http, resume=answers(await run(http, user("go")), APPROVE))
        assert "got refunded 5" in "".join(deltas(resumed))


async def test_another_thread_or_a_bad_body_is_refused_and_creates_nothing():
    async with serving(desk.rig) as http:
        for content in body(user("hi"), threadId="theirs"), "{}", "[]", body({"role": "user"}):
            assert problem(await http.post("/sessions/s/ag-ui", content=content)) == (400, "invalid_argument")
        linked = [{"type": "image", "source": {"type": "url", "value": "https://example.com/a.png"}}]
        assert (await run(http, {**user("x"), "content": linked}))[-1]["code"] == "invalid_argument"
        assert await http.runtime.list_sessions() == []


async def test_a_client_that_leaves_ends_its_run_and_not_the_turn():
    async with serving(desk.rig, keep_alive=0.02) as http:
        async with http.stream("POST", "/sessions/s/ag-ui", content=body(user("order"))):
            await http.runtime.session("s")
            await http.status_when(lambda status: status["state"] == "waiting_on_result")
        await until(lambda: not requests_in_progress())
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": True}
        assert (await run(http, user("order")))[-1]["outcome"] == {"type": "cancelled"}


async def test_the_text_of_a_turn_that_fails_is_taken_back():
    class Breaking:
        async def respond(self, request, emit):
            await emit("The total is 12")
            await trio.sleep(0.2)
            raise lr.errors.ModelError("cut off")

    async with serving(lr.Rig(lr.Loop("main", model=Breaking()))) as http:
        *before, snapshot, last = await run(http, user("Total?"))
    assert deltas(before) == ["The total is 12"]
    assert ([message["role"] for message in snapshot["messages"]], last["type"]) == (["user"], "RUN_ERROR")
