"""SIGTERM and Ctrl-C. A tool that is never released never ends, so an exit at all shows that a bound held."""

import json
import signal
import time

import pytest
import trio

from looprig_trio import event as ev
from processes.effects import wait_for
from processes.plans import child, send, upsert


def stop_reasons(scene):
    return [event.reason for event in scene.events(ev.SessionStopped)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_polite_tool_in_order_and_the_turn_resumes(scene, number):
    process = scene.start(
        [send("mail", "wait"), upsert("row", "wait")], [send("after")], handle_signals=True, grace=0, fresh=True
    )
    scene.wait_for_effect("row")
    scene.wait_for_effect("mail")
    process.send_signal(number)
    assert (process.status(), process.log) == (128 + number, "")
    assert stop_reasons(scene) == ["signal"]
    scene.release("row")
    assert scene.resume() == "unknown ok ok"
    assert scene.labels() == ["after", "mail", "row", "row"]


@pytest.mark.parametrize(("then", "named"), [("shield", "still running: tool 'send'"), ("block", "is in act")])
def test_one_sigterm_ends_the_process_whatever_its_tool_does(scene, then, named):
    process = scene.start([send("stuck", then)], [send("after")], handle_signals=True, quick=True, grace=0, fresh=True)
    scene.wait_for_effect("stuck")
    process.terminate()
    assert process.status() == 143
    assert "it has not stopped within 3 s" in process.log
    assert named in process.log
    assert scene.resume() == "unknown ok"
    assert scene.labels() == ["after", "stuck"]


def test_grace_lets_the_running_call_finish_and_starts_no_other(scene):
    plan = [[send("mail", "wait"), child([send("slow", "wait")], [send("next")])]]
    process = scene.start(*plan, handle_signals=True, grace=600, fresh=True)
    scene.wait_for_effect("mail")
    scene.wait_for_effect("slow")
    process.terminate()
    scene.release("mail")
    wait_for(lambda: scene.events(ev.ToolCallCompleted))  # by now the signal has been seen
    scene.release("slow")
    assert process.status() == 143
    assert scene.labels() == ["mail", "slow"]
    assert scene.resume() == "ok ok"
    assert {event.result.status for event in scene.events(ev.ToolCallCompleted)} == {"ok"}
    assert scene.labels() == ["mail", "next", "slow"]


@pytest.mark.parametrize(("number", "handled"), [(signal.SIGTERM, True), (signal.SIGINT, True), (signal.SIGINT, False)])
def test_with_no_grace_given_a_tool_that_needs_one_more_second_gets_it(scene, number, handled):
    process = scene.start([send("mail", "wait")], handle_signals=handled, fresh=True)
    scene.wait_for_effect("mail")
    process.send_signal(number)
    time.sleep(1)
    scene.release("mail")
    process.status()
    assert [event.result.status for event in scene.events(ev.ToolCallCompleted)] == ["ok"]


def test_a_second_signal_does_not_wait_for_a_child_that_will_not_exit(scene):
    plan = [child([upsert("polite", "wait")]), child([send("stuck", "shield")], [send("after")])]
    process = scene.start(plan, handle_signals=True, grace=0, fresh=True)
    scene.wait_for_effect("polite")
    scene.wait_for_effect("stuck")
    process.send_signal(signal.SIGINT)
    wait_for((scene.directory / "cancelled polite").exists)  # or the two signals could merge
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.status() == 130
    assert "a second signal came" in process.log
    assert "still running: tool 'send'" in process.log
    scene.release("polite")
    assert scene.resume() == "ok ok"
    assert scene.labels() == ["after", "polite", "polite", "stuck"]


@pytest.mark.parametrize("then", ["wait", "spin", "block"])
def test_without_handle_signals_ctrl_c_is_a_plain_keyboard_interrupt_and_keyed_work_resumes(scene, then):
    process = scene.start([send("busy", then)], [send("after")], grace=0, fresh=True)
    scene.wait_for_effect("busy")
    process.send_signal(signal.SIGINT)
    assert (process.last_words(), process.log) == ("a plain KeyboardInterrupt", "")
    assert len(stop_reasons(scene)) == 1
    assert scene.resume() == "unknown ok"
    assert scene.labels() == ["after", "busy"]


LONG_TURN = [[send("long", "wait")], [send("after")]]


@pytest.mark.parametrize(("number", "stops"), [(signal.SIGTERM, ["signal"]), (signal.SIGKILL, [])])
def test_the_journal_tells_a_deploy_from_a_crash_and_both_resume(scene, number, stops):
    process = scene.start(*LONG_TURN, handle_signals=True, grace=0, fresh=True)
    scene.wait_for_effect("long")
    process.send_signal(number)
    process.status()
    assert stop_reasons(scene) == stops
    assert scene.resume() == "unknown ok"
    assert not scene.events(ev.TurnInterrupted)


def test_a_turn_that_its_user_stopped_stays_stopped(scene):
    async def stop(runtime):
        session = await runtime.session("s")
        await session.submit(json.dumps(LONG_TURN))
        await trio.to_thread.run_sync(scene.wait_for_effect, "long")
        assert await session.interrupt()

    scene.use_runtime(stop)
    assert scene.resume().startswith("Outcome unknown: the turn was interrupted.")
    assert len(scene.events(ev.TurnInterrupted)) == 1
    assert scene.labels() == ["long"]
