"""How each event changes the state. A `KeyError` or a failed assertion means that it contradicts those before it."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from .. import event as ev
from .._base.kinds import Decision, Lane, WaitKind
from ..messages import Usage
from ..protocols._access import identity
from .data import Call, DecidedGate, Delegation, Ending, Input, LoopState, State, Turn

F = TypeVar("F", bound=Callable[[State, Any], None])

_FOLDS: dict[type, Callable[[State, Any], None]] = {}


def fold(state: State, event: ev.DurableEvent) -> None:
    if (change := _FOLDS.get(type(event))) is not None:
        change(state, event)
    state.seq = event.seq


def _folds(fn: F) -> F:
    """Register a function for the types that its `event` parameter names."""
    kinds = fn.__annotations__["event"]
    _FOLDS.update(dict.fromkeys(getattr(kinds, "__args__", [kinds]), fn))
    return fn


def _update_busy(state: State, loop: LoopState) -> None:
    if loop.turn_id or loop.queue or loop.reports:
        if loop.id not in state.busy:
            state.busy.append(loop.id)
    elif loop.id in state.busy:
        state.busy.remove(loop.id)


def _charge(state: State, turn_id: str | None, usage: Usage) -> None:
    """To the session, to the user's input, and to the turn with every turn above it."""
    if not usage.total_tokens:
        return
    state.usage += usage
    if turn_id is not None:
        state.root_of(turn_id).tokens += usage.total_tokens
    while turn_id is not None:
        state.turns[turn_id].usage += usage
        origin = state.delegations.get(turn_id)
        turn_id = origin.turn_id if origin else None


@_folds
def _fence(state: State, event: ev.LeaseFence) -> None:
    crashed = not state.stopped
    state.stopped = False
    for loop_id in state.busy if crashed else ():
        turn = state.running_turn(state.loops[loop_id])
        if turn is not None and _was_running_user_code(state, turn):
            turn.crashes += 1


def _was_running_user_code(state: State, turn: Turn) -> bool:
    """A turn that was only waiting, at a gate or for a child, cannot have caused the crash."""
    running = [id for id, call in turn.calls.items() if call.started and call.result is None]
    return not turn.calls or any(id not in state.delegations for id in running)


@_folds
def _session_started(state: State, event: ev.SessionStarted) -> None:
    state.first_loop = event.loop


@_folds
def _session_stopped(state: State, event: ev.SessionStopped) -> None:
    state.stopped = True


@_folds
def _loop_started(state: State, event: ev.LoopStarted) -> None:
    loop = state.loops[event.loop_id] = LoopState(event.loop_id, event.loop, event.parent_id, event.parent_call)
    if event.parent_id is not None:
        parent = state.loops[event.parent_id]
        parent.children.append(loop.id)
        loop.depth = parent.depth + 1


@_folds
def _history_imported(state: State, event: ev.HistoryImported) -> None:
    state.loops[event.loop_id].transcript += event.messages


@_folds
def _input_accepted(state: State, event: ev.InputAccepted) -> None:
    id, loop = event.input_id, state.loops[event.loop_id]
    # A child's work, and the turn that its report starts, are counted to the input that led to the delegation.
    cause = state.delegations.get(id) if event.reports_on is None else state.delegations[event.reports_on]
    if cause is None:
        state.inputs[id] = Input(event, id, event.context_json)
    else:
        opener = state.inputs[cause.turn_id]
        is_follow_up = opener.is_follow_up or event.reports_on is not None
        state.inputs[id] = Input(event, opener.root_id, cause.context_json, is_follow_up)
        loop.reports.pop(id, None)
        _no_longer_starting(state, id)
    if event.key is not None:
        state.keys[event.key] = id
    loop.queue.append(id)
    _update_busy(state, loop)


def _no_longer_starting(state: State, call_id: str) -> None:
    if call_id in state.starting:
        state.starting.remove(call_id)


def _dequeue(state: State, loop: LoopState, input_id: str) -> Input:
    assert input_id in loop.queue
    loop.queue.remove(input_id)
    return state.inputs[input_id]


@_folds
def _input_rejected(state: State, event: ev.TurnRejected) -> None:
    _no_longer_starting(state, event.input_id)


@_folds
def _input_cancelled(state: State, event: ev.InputCancelled) -> None:
    loop = state.loops[event.loop_id]
    _dequeue(state, loop, event.input_id).withdrawn = event
    _update_busy(state, loop)


@_folds
def _turn_started(state: State, event: ev.TurnStarted) -> None:
    id, loop = event.turn_id, state.loops[event.loop_id]
    turn = state.turns[id] = Turn(id, loop.id, [], state.inputs[id].context_json)
    loop.turn_id = loop.last_turn_id = id
    _take_input(state, turn, id)


@_folds
def _turn_folded_into(state: State, event: ev.TurnFoldedInto) -> None:
    turn = state.turns[event.turn_id]
    _take_input(state, turn, event.input_id)
    if (context_json := steering_context(state.inputs[event.input_id])) is not None:
        turn.context_json = context_json


def steering_context(input: Input) -> str | None:
    """The context that an input brings to the turn which it joins. A report is nobody's request, and brings none."""
    return input.context_json if input.accepted.reports_on is None else None


def _take_input(state: State, turn: Turn, input_id: str) -> None:
    loop = state.loops[turn.loop_id]
    input = _dequeue(state, loop, input_id)
    input.turn_id = turn.id
    turn.input_ids.append(input_id)
    loop.transcript.append(input.accepted.message)


@_folds
def _turn_retried(state: State, event: ev.TurnRetried) -> None:
    turn, loop, root = state.turns[event.turn_id], state.loops[event.loop_id], state.root_of(event.turn_id)
    loop.turn_id, turn.end, turn.prompt_sent = turn.id, None, False
    turn.steps = turn.crashes = turn.rejected_outputs = root.tokens = root.follow_ups = 0
    _update_busy(state, loop)


@_folds
def _model_replied(state: State, event: ev.ModelReplied) -> None:
    turn, loop = state.turns[event.turn_id], state.loops[event.loop_id]
    turn.steps += 1
    _charge(state, turn.id, event.usage)
    if event.message.content:
        loop.transcript.append(event.message)
        loop.context_tokens = event.usage.total_tokens if event.context_tokens is None else event.context_tokens
    turn.calls = {call.id: Call(call) for call in event.message.tool_calls}
    turn.open_calls = len(turn.calls)
    turn.calls_made += len(turn.calls)


@_folds
def _output_rejected(state: State, event: ev.OutputRejected) -> None:
    turn = state.turns[event.turn_id]
    turn.rejected_outputs += 1
    turn.crashes = 0
    state.loops[event.loop_id].transcript.append(event.message)


@_folds
def _prompt_sent(state: State, event: ev.PromptSent) -> None:
    state.turns[event.turn_id].prompt_sent = True
    state.loops[event.loop_id].session_ref = event.session_ref


@_folds
def _call_started_or_not(state: State, event: ev.ToolCallStarted | ev.ToolCallUnstarted) -> None:
    state.turns[event.turn_id].calls[event.call_id].started = isinstance(event, ev.ToolCallStarted)


@_folds
def _call_completed(state: State, event: ev.ToolCallCompleted) -> None:
    turn = state.turns[event.turn_id]
    call = turn.calls[event.call_id]
    assert call.result is None
    call.result = event.result
    turn.open_calls -= 1
    _no_longer_starting(state, event.call_id)
    if not turn.open_calls:  # results enter the transcript together, in the order of their calls
        state.loops[event.loop_id].transcript += [call.result for call in turn.calls.values() if call.result]
        turn.calls, turn.crashes = {}, 0


@_folds
def _delegation_requested(state: State, event: ev.DelegationRequested) -> None:
    turn = state.turns[event.turn_id]
    state.delegations[event.call_id] = Delegation(turn.id, event.child_id, event.wait, turn.context_json)
    state.starting.append(event.call_id)
    if state.inputs[turn.id].is_follow_up and not event.wait:
        state.root_of(turn.id).follow_ups += 1


@_folds
def _gate_opened(state: State, event: ev.GateOpened) -> None:
    gate = state.gates[event.gate.id] = event.gate
    kind = WaitKind.QUESTION if gate.question else WaitKind.GATE
    state.waits[gate.id] = ev.Wait(id=gate.id, kind=kind, loop_id=event.loop_id, since=event.at, due=gate.expires_at)
    if (call := state.turns[event.turn_id].calls.get(gate.call.id)) is not None:  # a foreign loop's calls are its own
        call.gate_id = gate.id


@_folds
def _gate_resolved(state: State, event: ev.GateResolved) -> None:
    gate = state.gates.pop(event.gate_id)
    del state.waits[gate.id]
    state.decided[gate.id] = DecidedGate(event, gate.question)
    state.always.update(event.covers)
    call = state.turns[event.turn_id].calls.get(gate.call.id)
    if call is not None and event.decision in (Decision.APPROVE, Decision.APPROVE_ALWAYS):
        call.approved += tuple(map(identity, gate.requirements))


@_folds
def _turn_ended(state: State, event: Ending) -> None:
    turn, loop = state.turns[event.turn_id], state.loops[event.loop_id]
    assert loop.turn_id == turn.id
    assert not turn.calls
    turn.end, loop.turn_id = event, None
    if state.starting:
        state.starting = [id for id in state.starting if state.delegations[id].turn_id != turn.id]
    # An interrupted child sends no report: that would start a turn which nobody asked for.
    if loop.parent_id is not None and not isinstance(event, ev.TurnInterrupted):
        _owe_report(state, turn, state.loops[loop.parent_id], event.seq)
    _update_busy(state, loop)


def _owe_report(state: State, turn: Turn, parent: LoopState, seq: int) -> None:
    for id in turn.input_ids:
        if id in state.delegations and not state.delegations[id].wait and not state.is_orphaned(id):
            # Hashed, or ids would grow with each link in a chain of delegations and reports.
            parent.reports[hashlib.sha256(f"{id} {seq}".encode()).hexdigest()[:24]] = id
            _update_busy(state, parent)
            return


@_folds
def _compacted(state: State, event: ev.Compacted) -> None:
    loop = state.loops[event.loop_id]
    loop.summary, loop.compacted, loop.context_tokens = event.summary, event.upto, 0


@_folds
def _hustle_started(state: State, event: ev.HustleStarted) -> None:
    state.runs[event.run_id] = event
    state.blocking_runs += event.lane is Lane.BLOCKING


@_folds
def _hustle_ended(state: State, event: ev.HustleCompleted | ev.HustleFailed) -> None:
    started = state.runs.pop(event.run_id)
    state.blocking_runs -= started.lane is Lane.BLOCKING
    _charge(state, started.turn_id, event.usage)


@_folds
def _checkpointed(state: State, event: ev.WorkspaceCheckpointed) -> None:
    state.checkpoints[event.seq] = event


@_folds
def _rewind(state: State, event: ev.RewindStarted | ev.WorkspaceRestored) -> None:
    state.rewinding = event if isinstance(event, ev.RewindStarted) else None
