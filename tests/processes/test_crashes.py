"""kill -9 at chosen instants."""

import json
import signal

import pytest

from looprig_trio import event as ev
from processes.effects import wait_for
from processes.plans import child, pay, send, upsert


@pytest.mark.parametrize("scene", ["sqlite", "postgres"], indirect=True)
def test_a_call_with_no_result_is_unknown_unless_it_is_safe_to_repeat(scene):
    first = scene.start([send("mail", "wait"), upsert("row", "wait")], [send("after")])
    scene.wait_for_effect("mail")
    scene.wait_for_effect("row")
    first.crash()
    scene.release("row")
    assert scene.resume() == "unknown ok ok"
    assert scene.labels() == ["after", "mail", "row", "row"]
    assert len(set(scene.call_ids("row"))) == 1
    assert "may or may not have taken effect" in scene.events(ev.ToolCallCompleted)[0].result.text


@pytest.mark.parametrize("finished", ["cb", "ac"])
def test_parallel_results_are_matched_by_id_whatever_their_order(scene, finished):
    first = scene.start([upsert(label, "wait") for label in "abc"])
    for label in "abc":
        scene.wait_for_effect(label)
    for count, label in enumerate(finished, 1):
        scene.release(label)
        wait_for(lambda count=count: len(scene.events(ev.ToolCallCompleted)) == count)
    first.crash()
    scene.release(*"abc")

    async def results(runtime):
        session = await runtime.session("s")
        await session.wait_idle()
        return [(message.text, message.call_id) for message in await session.history() if message.role == "tool"]

    assert scene.use_runtime(results) == [(label, scene.call_ids(label)[0]) for label in "abc"]
    assert scene.labels() == sorted([*"abc", *set("abc") - set(finished)])


def test_a_gate_outlives_a_kill_and_the_mail_beside_it_goes_once(scene):
    first = scene.start([send("mail"), pay("invoice")])
    scene.wait_for_effect("mail")
    wait_for(lambda: scene.events(ev.ToolCallCompleted) and scene.events(ev.GateOpened))
    first.crash()

    async def approve(runtime):
        [listed] = (await runtime.status("s")).gates
        assert (listed.tool, listed.arguments) == ("pay", {"label": "invoice"})
        assert await runtime.recover() == []  # waiting takes no worker
        session = await runtime.session("s")
        assert session.gates() == [listed]
        assert scene.labels() == ["mail"]
        await session.answer(listed.id, "approve")
        await session.wait_idle()
        return (await session.history())[-1].text

    assert scene.use_runtime(approve) == "ok ok"
    assert scene.labels() == ["invoice", "mail"]


def test_a_step_that_crashes_the_process_three_times_fails(scene):
    plan = [[send("before")], [upsert("poison", "crash")]]
    assert [scene.start(*plan).status() for _ in range(3)] == [-signal.SIGKILL] * 3
    assert scene.start(*plan).last_words() == "failed: crash_limit"
    assert scene.labels() == ["before", "poison", "poison", "poison"]
    assert [event.result.status for event in scene.events(ev.ToolCallCompleted)] == ["ok", "unknown"]

    async def go_on(runtime):
        return (await (await runtime.session("s")).ask(json.dumps([[send("later")]]))).text

    assert scene.use_runtime(go_on) == "ok"


def test_a_waiting_parent_finds_its_children_again_however_often_it_is_killed(scene):
    steps = ["one", "two", "three"]
    plan = [child(*([send(label, "wait")] for label in steps)), child([send("quick")])]
    for label in steps:
        process = scene.start(plan)
        scene.wait_for_effect(label)
        wait_for(lambda: scene.events(ev.TurnDone))
        process.crash()
    assert scene.resume() == "ok ok"
    assert scene.labels() == sorted([*steps, "quick"])
    assert [event.loop for event in scene.events(ev.LoopStarted)] == ["lead", "child", "child"]
    reports = [event.result.text for event in scene.events(ev.ToolCallCompleted) if event.tool == "start_agent"]
    assert [json.loads(report)["response"] for report in reports] == ["ok", "unknown unknown unknown"]


@pytest.mark.parametrize("scene", ["sqlite", "postgres"], indirect=True)
def test_recover_shares_out_the_sessions_of_a_dead_worker(scene):
    doomed = scene.start([send("cut", "wait")], [send("after")], hoards=12)
    heirs = [scene.start(recovers=4, lease_ttl=600) for _ in range(3)]
    scene.wait_for_effect("cut", times=12)
    wait_for(lambda: all(heir.lines for heir in heirs))
    doomed.crash()
    scene.release("recovery")
    wait_for(lambda: all(len(heir.lines) == 2 for heir in heirs))
    shares = [heir.lines[1].split() for heir in heirs]
    assert sorted(id for share in shares for id in share) == sorted(f"s{number}" for number in range(12))
    assert scene.labels() == ["after"] * 12 + ["cut"] * 12
    assert len(set(scene.call_ids("after"))) == 12
