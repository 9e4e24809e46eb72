"""Workflows, durable tools, values and schedules, over HTTP and AG-UI."""

import json

import pytest
import trio

import looprig_trio as lr
from serve import desk, office
from serve.helpers import TOKEN, problem, serving
from serve.pages import APPROVE, Page, answers, deltas, run, user

DAILY = {"name": "inputs", "input": {"do": "echo"}, "cron": "0 9 * * *", "tz": "Europe/Berlin"}


async def parked(http, name):
    status = await http.status_when(lambda status: [wait["name"] for wait in status["waits"]] == [name])
    return status["waits"][0]["id"]


async def test_an_object_goes_in_and_a_workflows_output_comes_out():
    async with serving(office.rig) as http:
        for value in {"a": [1, "é\ud800"]}, 12, "12", "", None:
            assert (await http.ask({"do": "echo", "value": value}))["output"] == value
        misfit = await http.ask({})
        assert (misfit["reason"], misfit["step_ids"], "do" in misfit["detail"]) == ("invalid_input", [], True)
        to_a_model = await http.ask({"n": 1}, loop="billing")
        assert (to_a_model["text"], "output" in to_a_model) == ('got {"n": 1}', False)


async def test_a_receive_takes_any_json_value_on_another_server():
    store = lr.MemoryStore()
    values = ["12", 12, None, False, {"a": None}]
    async with serving(office.rig, store) as http, serving(office.rig, store) as other:
        reply = await http.submit({"do": "receive", "value": len(values)})
        for n, value in enumerate(values):
            path = f"/sessions/s/calls/{await parked(other, f'hook {n} é/')}/complete"
            if n == 0:
                assert problem(await other.post(path, json={"result": "x" * 2**20})) == (413, "input_too_large")
            assert (await other.post(path, json={"result": value, "error": None})).status_code == 200
        assert (await other.read(reply.path))["output"] == values


@pytest.mark.parametrize("settlement", [{"result": 12}, {"error": "not charged"}])
async def test_an_unknown_step_is_settled_and_its_turn_retried(settlement):
    async with serving(office.rig) as http:
        reply = await http.submit({"do": "charge"})
        [step_id] = (await http.read(reply))["step_ids"]
        await http.ask({"do": "echo"})
        assert (await http.post(f"/sessions/s/calls/{step_id}/complete", json=settlement)).status_code == 200
        assert (await http.post(reply.path.replace("/reply", "/retry"))).status_code == 202
        assert (await http.read(reply)).get("output") == settlement.get("result")
        events = await http.runtime.read_events("s")
    starts = [event.name for event in events if isinstance(event, lr.event.StepStarted)]
    assert (starts.count("reserve"), starts.count("charge")) == (2, 1 + ("error" in settlement))


async def test_an_approval_takes_edited_arguments_and_the_stream_has_every_event():
    async with serving(office.rig) as http:
        await http.post("/sessions/s/schedule", json=DAILY)
        await http.post("/sessions/s/unschedule", json={"name": "inputs"})
        reply = await http.submit({"do": "approve"})
        edit = {"decision": "approve", "arguments": {"cents": 3}}
        assert (await http.post(f"/sessions/s/gates/{await parked(http, 'boss')}", json=edit)).status_code == 200
        assert (await http.read(reply))["output"] == {"cents": 3}
        async with http.events() as frames:
            last = {frame["event"]: frame["data"] for frame in await frames.until("TurnDone")}
    assert {"WorkflowStarted", "StepStarted", "ScheduleRemoved"} < last.keys()
    assert (last["StepEnded"]["name"], last["StepEnded"]["kind"]) == ("boss", "approval")
    assert (last["ValuesSet"]["changes"], last["TurnDone"]["is_json"]) == ([["stage", '"approve"']], True)
    assert json.loads(last["ScheduleSet"]["message"]["content"][0]["text"]) == DAILY["input"]


async def test_values_and_schedules_work_from_either_server(store):
    async with serving(office.rig, store) as http, serving(office.rig, store) as other:
        await http.post("/sessions/s/values", json={"values": {"self": [1], "gone": 1}})
        assert (await other.post("/sessions/s/values", json={"values": {"gone": None, "é": "12"}})).status_code == 200
        for server in http, other:
            assert (await server.post("/sessions/s/schedule", json=DAILY)).status_code == 200
            too_large = await server.post("/sessions/s/values", json={"values": {"a": "x" * 2**16}})
            assert problem(too_large) == (413, "input_too_large")
        [status] = (await other.read("/sessions"))["sessions"]
        assert status["values"] == {"self": [1], "é": "12"}
        assert [(wait["kind"], wait["name"]) for wait in status["waits"]] == [("schedule", "inputs")]
        for removed in True, False:
            assert (await other.post("/sessions/s/unschedule", json={"name": "inputs"})).json() == {"removed": removed}


async def test_a_deep_value_does_not_break_the_list():
    deep = json.loads("[" * 400 + "]" * 400)
    async with serving(office.rig) as http:
        await http.runtime.ref("s").set_values(deep=deep)
        assert (await http.read("/sessions"))["sessions"][0]["values"] == {"deep": deep}


async def test_bad_or_unauthorized_values_and_schedules_create_nothing():
    async with serving(lr.Rig(*desk.loops, hooks=[desk.Guard()], limits=lr.Limits(input_bytes=100))) as http:
        for change in {"cron": "daily"}, {"cron": "0 0 31 2 *"}, {"tz": "../x"}, {"name": "a\nb"}, {"input": ""}:
            assert problem(await http.post("/sessions/s/schedule", json=DAILY | change)) == (400, "invalid_argument")
        for input, refusal in ("x" * 101, (413, "input_too_large")), ("forbidden", (422, "guard")):
            assert problem(await http.post("/sessions/s/schedule", json=DAILY | {"input": input})) == refusal
        for body in '{"a": 1}', '{"values": []}', '{"values": {"": 1}}', '{"values": {"a": 1e999}}':
            assert problem(await http.post("/sessions/s/values", content=body)) == (400, "invalid_argument")
        assert problem(await http.post("/sessions/s/unschedule", json={"name": "a"})) == (404, "session_not_found")
        for route, body in ("values", {"values": {"a": 1}}), ("schedule", DAILY), ("unschedule", {"name": "a"}):
            refused = await http.post(f"/sessions/s/{route}", json=body, headers={"Authorization": f"Basic {TOKEN}"})
            assert problem(refused) == (401, "unauthorized")
        assert await http.runtime.list_sessions() == []


@pytest.mark.parametrize(
    ("rig", "input", "answer"),
    [
        (office.rig, '{"do": "approve"}', '{"cents": 9}'),
        (office.rig, '{"do": "ask", "value": "refund"}', "refunded 9"),
        (office.agent, "approve", 'got {"cents": 9}'),
    ],
)
async def test_the_ag_ui_client_approves_and_gets_the_answer_once(rig, input, answer):
    edit = {"approved": True, "editedArgs": {"amount" if "refund" in input else "cents": 9}}
    async with serving(rig) as http:
        page = Page(http)
        assert await page.say(input) == "interrupt"
        [interrupt] = page.interrupts
        assert (await page.run({"status": "resolved", "payload": edit}), await page.run()) == ("success", "success")
        await page.check_reload()
    assert (interrupt["reason"], "toolCallId" in interrupt) == ("confirmation", False)
    [said] = [each["content"] for each in page.messages if each["role"] == "assistant" and each.get("content")]
    assert answer in said


async def test_an_ag_ui_run_goes_on_after_a_restart_and_after_a_retry():
    store = lr.MemoryStore()
    async with serving(office.rig, store) as http:
        paused = await run(http, user('{"do": "approve"}'))
    async with serving(office.rig, store) as http:
        with trio.fail_after(60):
            assert deltas(await run(http, resume=answers(paused, APPROVE))) == ['{"cents": 5}']
        assert (await run(http, user('{"do": "charge"}')))[-1]["code"] == "workflow_error"
        [failed] = [each for each in await http.runtime.read_events("s") if isinstance(each, lr.event.TurnFailed)]
        await http.runtime.ref("s").complete(failed.step_ids[0], 12)
        await http.runtime.ref("s").ticket(failed.turn_id).retry()
        events = await run(http, user('{"do": "charge"}'))
    # If the turn has ended before the run begins, its answer comes with the stored conversation.
    stored = [message for each in events if each["type"] == "MESSAGES_SNAPSHOT" for message in each["messages"]]
    assert (deltas(events) or [stored[-1]["content"]], events[-1]["type"]) == (["12"], "RUN_FINISHED")
