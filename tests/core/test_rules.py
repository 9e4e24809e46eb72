"""The rules as a table: these events, then this command, give those events or that refusal. No Trio is running."""

import ast
import copy
from pathlib import Path

import attrs
import pytest

import looprig_trio as lr
from journals import (
    APPROVED,
    CALL,
    CALLED,
    DEFERRED,
    DELAYED,
    DONE,
    FAILED,
    GATED,
    IDLE,
    KID,
    MAIN,
    NEED,
    RECEIVED,
    RUNNING,
    THINKING,
    TURN,
    delegated,
    extend,
    failed,
    gate,
    gist,
    offer,
    state_after,
)
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio._journal.replay import decode_snapshot, snapshot_lines
from looprig_trio._state.commands import (
    CloseGate,
    Compact,
    Delegate,
    Expire,
    HandOff,
    OpenGate,
    PutOff,
    SendPrompt,
    Sent,
)
from looprig_trio._state.inputs import interruptible
from looprig_trio._state.rules import decide
from looprig_trio._state.wants import Facts, Stage
from looprig_trio.command import Answer, Cancel, Complete, Interrupt, Retry, Submit
from looprig_trio.tools import Decision


def submit(id, text=None, **fields):
    return Submit(input_id=id, message=lr.UserMessage(text or id), **fields)


PAID = Complete(lr.ToolResult("c", "paid"), "1")
APPROVE = Answer("g", Decision.APPROVE)
DELEGATE = Delegate("a", "c", "child", wait=True, is_new=True)
EXPIRING = [*CALLED, gate(expires_at=5.0)]
CLAIMED = [*EXPIRING, ev.WaitClaimed(**MAIN, wait_id="g", until=9.0)]
TIMING_OUT = [*RUNNING, ev.ToolCallDeferred(**TURN, call_id="c", tool="pay", expires_at=5.0)]
FORGOTTEN = [*APPROVED, ev.Compacted(**MAIN, upto=1, summary="")]
TIGHT = lr.Limits(queued_inputs=1, delayed_inputs=1, delegation_depth=1, follow_ups=0, input_bytes=9, input_parts=2)

TABLE = [
    (IDLE, submit("b"), "InputAccepted"),
    (THINKING, submit("b", "a", key="k"), ""),
    (THINKING, submit("b", key="k"), "KeyConflictError"),
    ([*THINKING, offer("b", from_turn="a")], submit("b", from_turn="a"), ""),
    ([*THINKING, ev.TurnInterrupted(**TURN)], submit("b", from_turn="a"), "ToolError"),
    ([*THINKING, offer("b", from_turn="a"), offer("x")], Interrupt(("a", "b")), "TurnInterrupted InputCancelled"),
    ([*THINKING, offer("b", from_turn="a", due=5.0)], Cancel("a"), "TurnInterrupted InputCancelled"),
    ([*THINKING, offer("b", due=5.0)], Cancel("a"), "TurnInterrupted"),
    (THINKING, submit("a"), "TurnRejected:internal TurnRejectedError"),
    (THINKING, Interrupt(("a",)), "TurnInterrupted"),
    (THINKING, Interrupt(("stranger",)), ""),
    ([*THINKING, offer("b")], Interrupt(("b",)), "InputCancelled"),
    (GATED, Interrupt(("a",)), "GateResolved ToolCallCompleted:not_started TurnInterrupted"),
    (RUNNING, Interrupt(("a",)), "ToolCallCompleted:unknown TurnInterrupted"),
    (RECEIVED, Interrupt(("a",)), "ToolCallCompleted:ok TurnInterrupted"),
    (DONE, Interrupt(("a",)), ""),
    (DELAYED, Cancel("d"), "InputCancelled"),
    (FAILED, Cancel("a"), "InputDropped"),
    ([*THINKING, failed("step_limit")], Cancel("a"), ""),
    (FAILED, Retry("a"), "TurnRetried"),
    (DONE, Retry("a"), "RetryError"),
    ([*FAILED, ev.InputDropped(**MAIN, input_id="a")], Retry("a"), "RetryError"),
    ([*FAILED, offer("b"), ev.TurnStarted(**MAIN, turn_id="b")], Retry("a"), "RetryError"),
    (CALLED, OpenGate("a", CALL, "", (NEED,), None), "GateOpened"),
    (DONE, OpenGate("a", CALL, "", (NEED,), None), ""),
    ([*GATED, gate("h", question=True)], Answer("g", Decision.APPROVE_ALWAYS), "GateResolved:approve_always"),
    (FORGOTTEN, APPROVE, ""),
    (FORGOTTEN, Answer("g", Decision.DENY), "GateError:already_decided"),
    (FORGOTTEN, PutOff("g", 9.0, None), ""),
    (EXPIRING, PutOff("g", 9.0, None), "WaitClaimed"),
    (delegated(), PAID, "CompletionError:not_open"),
    ([*FAILED, ev.InputDropped(**MAIN, input_id="a")], Compact(0, 1, 0, "made before the drop"), ""),
    (GATED, Answer("g", Decision.APPROVE), "GateResolved:approve"),
    ([*GATED, gate("h")], Answer("g", Decision.APPROVE_ALWAYS), "GateResolved:approve_always GateResolved:approve"),
    (GATED, Answer("h", Decision.APPROVE), "GateError:not_found"),
    (GATED, Answer("g", Decision.DENY, arguments_json="{}"), "GateError:action_invalid"),
    ([*CALLED, gate(question=True)], Answer("g", Decision.APPROVE), "GateError:action_invalid"),
    (APPROVED, Answer("g", Decision.APPROVE), ""),
    (APPROVED, Answer("g", Decision.DENY), "GateError:already_decided"),
    (APPROVED, Answer("g", Decision.APPROVE, arguments_json="{}"), "GateError:already_decided"),
    ([*GATED, ev.GateResolved(**TURN, gate_id="g")], Answer("g", Decision.APPROVE), "GateError:closed"),
    (GATED, CloseGate("g"), "GateResolved"),
    (EXPIRING, Expire(4.0), ""),
    (CLAIMED, Expire(6.0), ""),
    (EXPIRING, Expire(5.0), "GateResolved:deny"),
    (APPROVED, Expire(5.0), ""),
    (DELAYED, Expire(5.0), "InputDue"),
    (TIMING_OUT, Expire(5.0), "ToolCallCompleted:unknown"),
    (DEFERRED, PAID, "ResultReceived ToolCallCompleted:ok"),
    (RUNNING, PAID, "ResultReceived"),
    (CALLED, PAID, "CompletionError:not_open"),
    (RECEIVED, PAID, ""),
    (RECEIVED, attrs.evolve(PAID, digest="2"), "CompletionError:already_completed"),
    (RUNNING, DELEGATE, "DelegationRequested"),
    (RUNNING, attrs.evolve(DELEGATE, child_id="main"), "SessionError:loop_id_generation_failed"),
    (RUNNING, HandOff("a", "c", "billing"), "HandedOff"),
    ([*RUNNING, ev.HandedOff(**TURN, call_id="c", to="billing")], HandOff("a", "c", "billing"), ""),
    (THINKING, SendPrompt("a", "theirs"), "PromptSent"),
    (DONE, SendPrompt("a", "theirs"), ""),
    (DONE, Compact(0, 1, 0, "summary"), "Compacted"),
    ([*DONE, ev.Compacted(**MAIN, upto=1, summary="")], Compact(0, 1, 0, "summary"), ""),
]
UNDER_TIGHT_LIMITS = [
    ([*THINKING, offer("b")], submit("x"), "TurnRejected:queue_full TurnRejectedError"),
    ([*THINKING, offer("b")], submit("x", due=1.0), "InputAccepted"),
    (DELAYED, submit("x", due=1.0), "TurnRejected:queue_full TurnRejectedError"),
    (RUNNING, DELEGATE, "DelegationRefused:loop_depth_exceeded SessionError:loop_depth_exceeded"),
    (RUNNING, submit("b", from_turn="a"), "InputAccepted"),
    (
        [*THINKING, offer("b", from_turn="a"), ev.TurnDone(**TURN, text=""), ev.TurnStarted(**MAIN, turn_id="b")],
        submit("x", from_turn="b"),
        "TurnRejected:follow_up_limit TurnRejectedError",
    ),
    (IDLE, submit("x", "nine byte"), "InputAccepted"),
    (IDLE, submit("x", "ten  bytes"), "InputTooLargeError"),
    (IDLE, submit("x", ["a", "b", "c"]), "InputTooLargeError"),
    (GATED, Answer("g", Decision.DENY, reason="ten  bytes"), "InputTooLargeError"),
]
WHILE_CLOSING = [
    (IDLE, submit("b"), "TurnRejected:shutting_down TurnRejectedError"),
    (RUNNING, submit("b", from_turn="a"), "InputAccepted"),
    (EXPIRING, Expire(5.0), ""),
]
# By mail, with the journal's position and the time at which it was sent.
SENT = [
    (THINKING, submit("a"), Sent(2), ""),
    (THINKING, submit("a"), Sent(3), "TurnRejected:internal TurnRejectedError"),
    ([*FAILED, ev.TurnRetried(**TURN), failed("model_error")], Retry("a"), Sent(len(FAILED)), ""),
    (EXPIRING, APPROVE, Sent(0, 5.0), "GateResolved:approve"),
    (EXPIRING, APPROVE, Sent(0, 6.0), "GateResolved:deny GateError:already_decided"),
    (EXPIRING, Answer("g", Decision.DENY), Sent(0, 6.0), "GateResolved:deny"),
    (CLAIMED, APPROVE, Sent(0, 6.0), "GateError:already_decided"),
    (CLAIMED, attrs.evolve(APPROVE, screened=True), Sent(0, 6.0), "GateResolved:approve"),
    (TIMING_OUT, PAID, Sent(0, 4.0), "ResultReceived ToolCallCompleted:ok"),
    (TIMING_OUT, PAID, Sent(0, 6.0), "ToolCallCompleted:unknown CompletionError:not_open"),
]


def verdict(state, loop_id, command, limits=None, stage=Stage.RUNNING, sent=None):
    untouched = copy.deepcopy(state)
    events, outcome = decide(state, loop_id, command, Facts(stage), limits or lr.Limits(), sent)
    assert state == untouched
    extend(state, events)
    assert list(decode_snapshot(b"".join(snapshot_lines(state, "s")), "s", state.seq)) == [state]
    return gist(*events, *[outcome] * isinstance(outcome, errors.LooprigError))


@pytest.mark.parametrize(
    ("before", "command", "expected", "options"),
    [(*row, {}) for row in TABLE]
    + [(*row, {"limits": TIGHT}) for row in UNDER_TIGHT_LIMITS]
    + [(*row, {"stage": Stage.CLOSING}) for row in WHILE_CLOSING]
    + [(before, command, expected, {"sent": sent}) for before, command, sent, expected in SENT],
)
def test_a_command_gives_its_events_or_a_refusal_and_changes_nothing(before, command, expected, options):
    assert verdict(state_after(before), "main", command, **options) == expected


@pytest.mark.parametrize(("wait", "expected"), [(True, "RetryError"), (False, "TurnRetried")])
def test_a_childs_turn_is_retried_only_if_its_parent_would_hear_of_it(wait, expected):
    failure = ev.TurnFailed(**KID, reason=errors.TurnFailureReason.MODEL_ERROR, detail="")
    state = state_after([*delegated(wait=wait), failure])
    assert verdict(state, "kid", Retry("c")) == expected
    assert not state.loops["main"].reports  # one of the failure could never be taken, and would keep the parent busy


def test_an_interrupt_spares_what_users_have_queued_and_turns_that_began_after_it_was_sent():
    state = state_after([*THINKING, offer("b"), offer("t", from_turn="a")])
    assert interruptible(state, ["main"], state.seq) == {"main": ("a", "t")}
    assert interruptible(state, ["main"], len(THINKING)) == {"main": ("a", "t")}
    assert interruptible(state, ["main"], len(THINKING) - 1) == {}


@pytest.mark.parametrize(("due", "stopped"), [(None, {"main": ("t",)}), (5.0, {})])
def test_a_late_interrupt_stops_the_turn_that_was_queued_next_and_not_a_reminder(due, stopped):
    before = [*THINKING, offer("t", from_turn="a", due=due)]
    falls_due = [ev.InputDue(**MAIN, input_id="t")] * (due is not None)
    state = state_after([*before, ev.TurnDone(**TURN, text=""), *falls_due, ev.TurnStarted(**MAIN, turn_id="t")])
    assert interruptible(state, ["main"], len(before)) == stopped


def test_stored_events_are_made_in_state_alone():
    stored = {name for name, kind in vars(ev).items() if isinstance(kind, type) and issubclass(kind, ev.DurableEvent)}
    stored.remove("DurableEvent")  # the base is never stored
    root, makers = Path(lr.__file__).parent, set()
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call):
                called = node.args[0] if ast.unparse(node.func).endswith("partial") else node.func
                if ast.unparse(called).removeprefix("ev.").removeprefix("event.") in stored:
                    makers.add(path.relative_to(root).parts[0])
    assert makers == {"_state"}
