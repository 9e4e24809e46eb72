"""The planner as a table: after these events, with these facts, it publishes that and wants this. No Trio runs."""

import copy
import itertools

import pytest

import looprig_trio as lr
from journals import (
    APPROVED,
    CALL,
    CALLED,
    DEFERRED,
    DELAYED,
    DONE,
    FENCE,
    GATED,
    IDLE,
    KID,
    NEED,
    RECEIVED,
    RUNNING,
    THINKING,
    TURN,
    delegated,
    extend,
    gate,
    gist,
    offer,
    state_after,
)
from looprig_trio import event as ev
from looprig_trio._state.activity import only_waits
from looprig_trio._state.commands import CallCutOff, CallDeferred, CallRan, CallRefused, CallScreened
from looprig_trio._state.plan import plan
from looprig_trio._state.rules import decide
from looprig_trio._state.wants import Facts, Stage
from looprig_trio.command import Interrupt
from looprig_trio.protocols import Tool
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Decision

LOOP = lr.Loop("main", model=FunctionModel(str))
LIMITS = lr.Limits(parallel_tool_calls=2)


def tools(**options):
    return {"pay": Tool(name="pay", description="", schema={}, run=None, **options)}


PLAIN, IDEMPOTENT, GUARDED = tools(), tools(idempotent=True), tools(approval=True, idempotent=True)
MIXED = IDEMPOTENT | {"save": Tool(name="save", description="", schema={}, run=None, sequential=True)}


def settle(state, loop_id="main", **facts):
    """Plan as an actor does, until there are no more events. Returns those, and what is wanted then, in words."""
    facts, published = Facts(**{"definition": LOOP, "restored": True, **facts}), []
    while True:
        untouched = copy.deepcopy(state)
        events, wants = plan(state, loop_id, facts, LIMITS)
        assert state == untouched
        if not events:
            break
        published += events
        extend(state, events)
    turn = state.running_turn(state.loops[loop_id])
    if turn is not None and facts.tools is not None:  # the summary, which has no facts, agrees on whether it is parked
        assert only_waits(turn) == (not wants.jobs and wants.calls.keys() <= turn.waiting.keys())
    wanted = [kind.name.lower() for kind, _ in wants.jobs] + [f"run:{id}" for id in wants.calls]
    return gist(*published), " ".join([*wanted, f"timer:{wants.timer:g}"] if wants.timer else wanted)


def calling(*names):
    calls = [lr.ToolCall(name, id=id) for id, name in zip("cdefg", names, strict=False)]
    return [*THINKING, ev.ModelReplied(**TURN, message=lr.AssistantMessage(calls))]


def started(id, tool="pay"):
    return ev.ToolCallStarted(**TURN, call_id=id, tool=tool)


DENIED = [*GATED, ev.GateResolved(**TURN, gate_id="g", decision=Decision.DENY)]
HELD = ev.WorkHeld(**TURN, call_id="c", detail="there is no such tool")
RESTARTED = [*RUNNING, FENCE, ev.ToolCallRestarted(**TURN, call_id="c", tool="pay")]
UNSTARTED = [*RUNNING, ev.ToolCallUnstarted(**TURN, call_id="c", tool="pay")]
BEHIND_A_CHILD = delegated([*calling("pay", "save"), started("c")])
ANSWER = ev.TurnDone(**KID, text="done")

# A call runs once, or its outcome is `unknown`. Only an idempotent tool's runs again.
AFTER_A_RESTORE = [
    (CALLED, PLAIN, "ToolCallStarted", "run:c"),
    (UNSTARTED, PLAIN, "ToolCallStarted", "run:c"),
    (RUNNING, PLAIN, "ToolCallCompleted:unknown", "ask_model"),
    (RUNNING, {}, "ToolCallCompleted:unknown", "ask_model"),
    (RUNNING, IDEMPOTENT, "ToolCallRestarted", "run:c"),
    (RUNNING, GUARDED, "", "screen_call"),
    (RUNNING, None, "", "load_tools"),
    (RESTARTED, PLAIN, "ToolCallCompleted:unknown", "ask_model"),
    (RECEIVED, PLAIN, "ToolCallCompleted:ok", "ask_model"),
    (RECEIVED, IDEMPOTENT, "ToolCallCompleted:ok", "ask_model"),
    (DEFERRED, IDEMPOTENT, "", ""),
    (DEFERRED, {}, "", ""),
    (CALLED, {}, "ToolCallCompleted:error", "ask_model"),
    (GATED, GUARDED, "", ""),
    ([*GATED, HELD], {}, "", ""),
    ([*GATED, HELD], None, "", ""),
    ([*APPROVED, HELD], {}, "ToolCallBlocked", ""),
    ([*DENIED[:-1], HELD, DENIED[-1]], {}, "WorkReleased ToolCallCompleted:denied", "ask_model"),
    (APPROVED, GUARDED, "", "screen_call"),
    (DENIED, GUARDED, "ToolCallCompleted:denied", "ask_model"),
    ([*RUNNING, FENCE, *DENIED[-2:]], GUARDED, "ToolCallCompleted:unknown", "ask_model"),
    (delegated(), IDEMPOTENT, "", ""),
    (delegated(), {}, "ToolCallCompleted:unknown", "ask_model"),
    ([*delegated(), ANSWER], IDEMPOTENT, "ToolCallRestarted", "run:c"),
    ([*delegated(), FENCE, ANSWER], IDEMPOTENT, "ToolCallRestarted", "run:c"),
    (BEHIND_A_CHILD, MIXED, "ToolCallBlocked", ""),
]
UNDER_ONE_OWNER = [
    (IDLE, PLAIN, "", ""),
    ([*IDLE, offer("a")], PLAIN, "TurnStarted", "ask_model"),
    ([*DONE, offer("b")], PLAIN, "TurnStarted", "ask_model"),
    (DELAYED, PLAIN, "", "timer:5"),
    ([*CALLED, gate(expires_at=7.0), offer("x", due=9.0)], GUARDED, "", "timer:7"),
    (RUNNING, PLAIN, "", "run:c"),
    (CALLED, GUARDED, "", "screen_call"),
    (calling("pay", "pay", "pay"), PLAIN, "ToolCallStarted ToolCallStarted", "run:c run:d"),
    (calling("pay", "save", "pay"), MIXED, "ToolCallStarted", "run:c"),
    (calling("save", "pay"), MIXED, "ToolCallStarted", "run:c"),
    (calling("save", "gone"), MIXED, "ToolCallStarted ToolCallCompleted:error", "run:c"),
    ([*calling("save", "pay"), gate()], MIXED, "ToolCallStarted", "run:d"),
    (
        delegated([*calling("pay", "pay", "pay"), started("c")]),
        PLAIN,
        "ToolCallStarted ToolCallStarted",
        "run:c run:d run:e",
    ),
    (BEHIND_A_CHILD, MIXED, "ToolCallBlocked", "run:c"),
    ([*BEHIND_A_CHILD, ANSWER], MIXED, "", "run:c"),
]


@pytest.mark.parametrize(
    ("before", "tools", "events", "wants"),
    [([*before, FENCE], *rest) for before, *rest in AFTER_A_RESTORE] + UNDER_ONE_OWNER,
)
def test_a_plan_gives_its_events_and_wants_and_changes_nothing(before, tools, events, wants):
    assert settle(state_after(before), tools=tools) == (events, wants)


def test_steering_enters_before_a_model_is_asked_and_not_meanwhile():
    state = state_after([*THINKING, offer("b", steer=True)])
    assert settle(state, asking=True) == ("", "ask_model")
    assert settle(state) == ("TurnFoldedInto", "ask_model")


def test_a_turn_fails_if_its_loop_is_gone_or_has_crashed():
    assert settle(state_after(THINKING), definition=None)[0] == "TurnFailed:loop_undefined"
    expected = "ToolCallCompleted:unknown TurnFailed:internal TurnStarted TurnFailed:internal"
    assert settle(state_after([*RUNNING, offer("b")]), crash="a bug") == (expected, "")


def test_a_child_stops_once_its_parent_no_longer_waits():
    state = state_after(delegated())
    extend(state, decide(state, "main", Interrupt(("a",)), Facts(), LIMITS)[0])
    assert (state.waits, settle(state, "kid")) == ({}, ("TurnInterrupted", ""))


def test_a_suspect_starts_nothing_until_it_is_admitted():
    state = state_after([*RESTARTED, FENCE])
    assert settle(state, tools=IDEMPOTENT) == ("", "run_alone")
    assert settle(state, tools=IDEMPOTENT, admitted=True) == ("ToolCallRestarted", "run_alone run:c")


OK, ERROR, REFUSAL = (lr.ToolResult("c", "text", status=status) for status in ("ok", "error", "denied"))
CLOSING, ENDING = {"stage": Stage.CLOSING}, {"ending": True}
REPORTS = [
    (RUNNING, CallRan(OK), {}, "ToolCallCompleted:ok"),
    (RUNNING, CallRan(OK), CLOSING, "ToolCallCompleted:ok"),
    (RUNNING, CallRan(REFUSAL), {}, "ToolCallCompleted:denied"),
    (RESTARTED, CallRan(REFUSAL), {}, "ToolCallCompleted:unknown"),
    (CALLED, CallRefused(ERROR), {}, "ToolCallCompleted:error"),
    ([*RUNNING, FENCE], CallRefused(ERROR), {}, "ToolCallCompleted:unknown"),
    (RUNNING, CallDeferred("c", None), {}, "ToolCallDeferred"),
    (RECEIVED, CallDeferred("c", None), {}, "ToolCallCompleted:ok"),
    (RUNNING, CallCutOff("c", began=False), CLOSING, "ToolCallUnstarted"),
    (RESTARTED, CallCutOff("c", began=False), CLOSING, ""),
    (RUNNING, CallCutOff("c", began=True), CLOSING, ""),
    (RUNNING, CallCutOff("c", began=True), {}, "ToolCallCompleted:unknown"),
    (RUNNING, CallCutOff("c", True, ERROR), {}, "ToolCallCompleted:error"),
    (RUNNING, CallCutOff("c", True, ERROR), CLOSING, ""),
    (RUNNING, CallCutOff("c", True, ERROR), ENDING, ""),
    (CALLED, CallScreened(CALL), {}, ""),
    (CALLED, CallScreened(CALL, (NEED,)), {}, "GateOpened"),
    (APPROVED, CallScreened(CALL, (NEED,)), {}, ""),
    (APPROVED, CallScreened(CALL, (NEED,), moved=True), {}, "GateOpened"),
]


@pytest.mark.parametrize(("before", "report", "facts", "expected"), REPORTS)
def test_a_jobs_report_records_only_what_is_known(before, report, facts, expected):
    assert gist(*decide(state_after(before), "main", report, Facts(**facts), LIMITS)[0]) == expected


MOVES = {
    "crash": lambda state: [FENCE],
    "interrupt": lambda state: decide(state, "main", Interrupt(("a",)), Facts(), LIMITS)[0],
    "stop before it begins": lambda state: decide(state, "main", CallCutOff("c", False), Facts(**CLOSING), LIMITS)[0],
    "stop while it runs": lambda state: decide(state, "main", CallCutOff("c", True), Facts(**CLOSING), LIMITS)[0],
    "return": lambda state: decide(state, "main", CallRan(OK), Facts(), LIMITS)[0],
    "raise": lambda state: decide(state, "main", CallCutOff("c", True, ERROR), Facts(), LIMITS)[0],
}


@pytest.mark.parametrize("idempotent", [False, True])
def test_in_every_order_of_faults_a_call_runs_once_or_is_unknown(idempotent):
    for moves in itertools.product(MOVES, repeat=3):
        state, runs = state_after(CALLED), 0
        for move in *moves, "return":
            if settle(state, tools=tools(idempotent=idempotent), admitted=True)[1].endswith("run:c"):
                runs += move != "stop before it begins"
                stop = [ev.SessionStopped(reason="shutdown"), FENCE] * move.startswith("stop")
                extend(state, [*MOVES[move](state), *stop])
                last = move
        [result] = [message for message in state.loops["main"].transcript if message.role == "tool"]
        assert runs == 1 or (idempotent and runs > 1), moves
        assert result.status == {"return": "ok", "raise": "error"}.get(last, "unknown"), moves
