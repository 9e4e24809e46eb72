"""Short journals, and the states that they fold to, for the tables of `decide` and `plan`."""

import attrs

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio._state.data import State
from looprig_trio._state.fold import fold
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
FENCE = ev.LeaseFence(epoch=2, holder="the next owner")
CHILD = {"loop": "clerk", "loop_id": "kid", "parent_call": "c"}
KID = {**CHILD, "turn_id": "c"}


def delegated(before=RUNNING, *, wait=True):
    return [
        *before,
        ev.DelegationRequested(**TURN, call_id="c", child_id="kid", wait=wait),
        ev.LoopStarted(**CHILD, parent_id="main"),
        ev.InputAccepted(**CHILD, input_id="c", message=lr.UserMessage("task")),
        ev.TurnStarted(**KID),
    ]


def extend(state, events):
    for event in events:
        fold(state, attrs.evolve(event, seq=state.seq + 1))
    return state


def state_after(events):
    return extend(State(), events)


def gist(*outcomes):
    """Events and errors by their type, and the status, decision or kind that tells them apart."""
    words = []
    for outcome in outcomes:
        detail = getattr(getattr(outcome, "result", outcome), "status", None)
        detail = detail or getattr(outcome, "decision", None) or getattr(outcome, "kind", None)
        detail = detail or (outcome.reason if isinstance(outcome, ev.TurnRejected | ev.TurnFailed) else None)
        words.append(f"{type(outcome).__name__}:{detail}" if detail else type(outcome).__name__)
    return " ".join(words)
