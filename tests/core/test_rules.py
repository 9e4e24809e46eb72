"""The rules as a table: these events, then this command, give those events or that refusal. No Trio is running."""

import copy

import attrs
import pytest

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio._journal.replay import decode_snapshot, encode_snapshot
from looprig_trio._state.commands import CloseGate, Compact, Delegate, Expire, HandOff, OpenGate, SendPrompt
from looprig_trio._state.data import State
from looprig_trio._state.fold import fold
from looprig_trio._state.rules import decide, interruptible
from looprig_trio.command import Answer, Cancel, Complete, Interrupt, Retry, Submit
from looprig_trio.tools import Decision

MAIN = {"loop": "main", "loop_id": "main"}
TURN = {**MAIN, "turn_id": "a"}
CALL = lr.ToolCall("pay", {"sum": 3}, id="c")
NEED = ev.Requirement(
    kind="tool", match="pay", description="Pay", candidates=[ev.Candidate(kind="tool", match="pay", description="Pay")]
)


def offer(id, **fields):
    return ev.InputAccepted(**MAIN, input_id=id, message=lr.UserMessage(id), **fields)


def gate(id="g", call=CALL, **fields):
    return ev.GateOpened(**TURN, gate=ev.Gate(id=id, **MAIN, call=call, requirements=(NEED,), **fields))


def failed(reason):
    return ev.TurnFailed(**TURN, reason=errors.TurnFailureReason(reason), detail="")


IDLE = [ev.SessionStarted(loop="main"), ev.LoopStarted(**MAIN)]
THINKING = [*IDLE, offer("a", key="k"), ev.TurnStarted(**TURN)]
CALLED = [*THINKING, ev.ModelReplied(**TURN, message=lr.AssistantMessage(CALL))]
RUNNING = [*CALLED, ev.ToolCallStarted(**TURN, call_id="c", tool="pay")]
DEFERRED = [*RUNNING, ev.ToolCallDeferred(**TURN, call_id="c", tool="pay")]
GATED = [*CALLED, gate()]
APPROVED = [*GATED, ev.GateResolved(**TURN, gate_id="g", decision=Decision.APPROVE)]
DELAYED = [*IDLE, offer("d", due=5.0)]
FAILED = [*THINKING, failed("model_error")]
DONE = [*THINKING, ev.TurnDone(**TURN, text="")]
RECEIVED = [*RUNNING, ev.ResultReceived(**TURN, call_id="c", digest="1", early=lr.ToolResult("c", "paid"))]
PAID = Complete(lr.ToolResult("c", "paid"), "1")
DELEGATE = Delegate("a", "c", "child", wait=True, is_new=True)
TIGHT = lr.Limits(queued_inputs=1, delayed_inputs=1, delegation_depth=1, follow_ups=0)

TABLE = [
    (IDLE, Submit(offer("b")), "InputAccepted"),
    (THINKING, Submit(offer("b", key="k")), ""),
    (THINKING, Submit(offer("a")), "TurnRejected:internal"),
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
    (GATED, Expire("g"), "GateResolved:deny"),
    (APPROVED, Expire("g"), ""),
    (DELAYED, Expire("d"), "InputDue"),
    (DEFERRED, Expire("c"), "ToolCallCompleted:unknown"),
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
    (DONE, Compact("main", 0, 1, "summary"), "Compacted"),
    ([*DONE, ev.Compacted(**MAIN, upto=1, summary="")], Compact("main", 0, 1, "summary"), ""),
]
UNDER_TIGHT_LIMITS = [
    ([*THINKING, offer("b")], Submit(offer("x")), "TurnRejected:queue_full"),
    ([*THINKING, offer("b")], Submit(offer("x", due=1.0)), "InputAccepted"),
    (DELAYED, Submit(offer("x", due=1.0)), "TurnRejected:queue_full"),
    (RUNNING, DELEGATE, "DelegationRefused:loop_depth_exceeded"),
    (RUNNING, Submit(offer("b", from_turn="a")), "InputAccepted"),
    (
        [*THINKING, offer("b", from_turn="a"), ev.TurnDone(**TURN, text=""), ev.TurnStarted(**MAIN, turn_id="b")],
        Submit(offer("x", from_turn="b")),
        "TurnRejected:follow_up_limit",
    ),
]
WHILE_CLOSING = [(IDLE, Submit(offer("b")), "TurnRejected:shutting_down"), (GATED, Expire("g"), "")]


def state_after(events):
    state = State()
    for seq, event in enumerate(events, 1):
        fold(state, attrs.evolve(event, seq=seq))
    return state


def gist(outcome):
    detail = getattr(getattr(outcome, "result", outcome), "status", None)
    detail = detail or getattr(outcome, "decision", None) or getattr(outcome, "kind", None)
    detail = detail or (outcome.reason if isinstance(outcome, ev.TurnRejected) else None)
    return f"{type(outcome).__name__}:{detail}" if detail else type(outcome).__name__


@pytest.mark.parametrize(
    ("before", "command", "expected", "limits", "closing"),
    [(*row, lr.Limits(), False) for row in TABLE]
    + [(*row, TIGHT, False) for row in UNDER_TIGHT_LIMITS]
    + [(*row, lr.Limits(), True) for row in WHILE_CLOSING],
)
def test_a_command_gives_its_events_or_a_refusal_and_changes_nothing(before, command, expected, limits, closing):
    state = state_after(before)
    untouched = copy.deepcopy(state)
    verdict = decide(state, command, limits, closing=closing)
    assert " ".join(map(gist, verdict if isinstance(verdict, list) else [verdict])) == expected
    assert state == untouched
    if isinstance(verdict, list):
        after = state_after([*before, *verdict])
        assert decode_snapshot(encode_snapshot(after, "s"), "s", after.seq) == after


def test_an_interrupt_spares_queued_input_and_turns_that_began_after_it_was_sent():
    state = state_after([*THINKING, offer("b")])
    assert interruptible(state, ["main"]) == interruptible(state, ["main"], len(THINKING)) == {"main": ("a",)}
    assert interruptible(state, ["main"], len(THINKING) - 1) == {}


def test_the_commands_of_the_first_release_keep_their_constructors():
    assert Submit(offer("a"), object()) == Submit(offer=offer("a"), reply=object())
    assert Retry("a", object()) == Retry("a")
    assert lr.command.Shutdown(1, object()) == lr.command.Shutdown(grace=1, received=object())
