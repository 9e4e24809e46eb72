"""The rules for what users and tools do with inputs: submit, retry, cancel and interrupt."""

import json
from collections.abc import Iterable

from .. import event as ev
from .._base.kinds import RejectReason, SessionErrorKind, TurnFailureReason, WaitKind
from .._rig.limits import Limits
from ..command import Submit
from ..errors import KeyConflictError, RetryError, SessionError, ToolError, TurnRejectedError
from . import sizes, turns
from .commands import Sent
from .data import Input, LoopState, State, Turn, Verdict
from .wants import Facts, Stage


def submit(state: State, loop: LoopState, command: Submit, sent: Sent | None, facts: Facts, limits: Limits) -> Verdict:
    """Accept an input. The outcome is its id, or that of an earlier one with its key, and that record's position."""
    id, position = command.input_id, state.position_of(command.input_id)
    # Repeats come before any refusal: a caller who repeats an input must find it, whatever has changed.
    if position is not None and (command.from_turn or (sent is not None and position > sent.position)):
        return [], (id, position)
    if command.key in state.keys:
        earlier = state.inputs.get(id := state.keys[command.key])
        return [], (earlier and key_conflict(earlier.accepted, loop.id, command)) or (id, state.position_of(id))
    if id not in state.delegations and (refusal := sizes.too_large(command, limits)) is not None:
        return [], refusal
    if command.from_turn and _is_stopped(state, command.from_turn):
        return [], ToolError("Not submitted: your turn was stopped.")
    if (reason := _reason_to_reject(state, loop, command, facts, limits)) is not None:
        reused = SessionError(SessionErrorKind.ID_GENERATION_FAILED, "ids() gave an id that is in use")
        rejected = TurnRejectedError(reason, reused if reason is RejectReason.INTERNAL else None)
        return [ev.TurnRejected(**loop.tags(), input_id=id, reason=reason)], rejected
    accepted = ev.InputAccepted(
        **loop.tags(),
        input_id=id,
        message=command.message,
        key=command.key,
        context_json=command.context_json,
        steer=command.steer,
        due=command.due,
        from_turn=command.from_turn,
        trace=command.trace,
        until_next=command.until_next,
    )
    is_next = loop.id in state.alarms and command.due is None and not (command.from_turn or id in state.delegations)
    ahead = _waiting_for_the_next(state, loop) if is_next else []
    return [*ahead, accepted], (id, state.seq + len(ahead) + 1)


def _waiting_for_the_next(state: State, loop: LoopState) -> list[ev.InputDue]:
    delayed = (id for id in state.alarms[loop.id] if state.waits[id].kind is WaitKind.DELAYED_INPUT)
    waiting = {each.seq: id for id in delayed if (each := state.inputs[id].accepted).until_next}
    return [ev.InputDue(**loop.tags(), input_id=waiting[seq]) for seq in sorted(waiting)]


def key_conflict(earlier: ev.InputAccepted, loop_id: str, command: Submit) -> KeyConflictError | None:
    """The refusal of an input that has the key of an `earlier` one, and is not the same."""
    offered = loop_id, command.message, json.loads(command.context_json or "null"), command.steer
    is_same = offered == (earlier.loop_id, earlier.message, earlier.context, earlier.steer)
    return None if is_same else KeyConflictError(command.key or "")


def _is_stopped(state: State, turn_id: str) -> bool:
    """Whether a turn has been interrupted, is about to be since one above it has, or is too long over to tell."""
    end = next((turn.end for turn in state.turn_and_above(turn_id) if turn.end), None)
    return isinstance(end, ev.TurnInterrupted) or turn_id in state.archived


def _reason_to_reject(
    state: State, loop: LoopState, command: Submit, facts: Facts, limits: Limits
) -> RejectReason | None:
    if facts.stage is Stage.CLOSING and not command.from_turn:  # a tool that has been given grace may finish its work
        return RejectReason.SHUTTING_DOWN
    if command.due is None:  # while the session opens the queue cannot drain, and the inbox has a bound of its own
        is_full = len(loop.queue) >= limits.queued_inputs and facts.stage is not Stage.OPENING
    else:
        delayed = (wait.kind is WaitKind.DELAYED_INPUT for wait in state.waits.values())
        is_full = len(state.waits) >= limits.delayed_inputs and sum(delayed) >= limits.delayed_inputs
    if is_full:
        return RejectReason.QUEUE_FULL
    if state.position_of(command.input_id) is not None:
        return RejectReason.INTERNAL
    if command.from_turn and is_out_of_follow_ups(state, command.from_turn, limits):
        return RejectReason.FOLLOW_UP_LIMIT
    return None


def is_out_of_follow_ups(state: State, turn_id: str, limits: Limits) -> bool:
    """Whether a turn may not cause another, since too many have followed from one input of a user's."""
    opener = state.inputs.get(turn_id)
    return opener is not None and opener.is_follow_up and state.follow_ups.get(opener.chain_id, 0) >= limits.follow_ups


def retry(state: State, loop: LoopState, input_id: str, sent: Sent | None) -> Verdict:
    """Let a failed turn go on. Of a conversation's, only the last can, since the transcript continues from there."""
    turn = state.turns.get(state.inputs[input_id].turn_id or input_id) if input_id in state.inputs else None
    if turn and sent and turn.retried and turn.began > sent.position:
        return [], None  # a repeat must not also retry the failure that its first application led to
    if input_id not in state.archived and not isinstance(state.end_of(input_id), ev.TurnFailed):
        return [], RetryError("only a turn that has failed can be retried")
    if turn is None or not (turn.is_workflow or loop.last_turn_id == turn.id) or turn.dropped:
        return [], RetryError("the conversation has moved on since that turn; submit a new input")
    if any(state.is_orphaned(id) or (id in state.delegations and state.delegations[id].wait) for id in turn.input_ids):
        return [], RetryError("it is a child's turn, and its parent no longer waits for it; ask the parent again")
    if loop.turn_id is not None:  # a workflow that has gone on to a later input
        return [ev.InputRequeued(**loop.tags(), input_id=turn.id)], None
    return [ev.TurnRetried(**loop.tags(), turn_id=turn.id)], None


def cancel(state: State, loop: LoopState, input_id: str, facts: Facts) -> Verdict:
    """Interrupt an input, or hide it from the model if a turn has failed in a way that may be its doing."""
    end = state.end_of(input_id)
    if not isinstance(end, ev.TurnFailed | ev.TurnInterrupted):
        return turns.interrupt(state, loop, [input_id], facts), None
    turn = state.turns[end.turn_id]
    if not _may_cause_failures(state, loop, turn) or (turn.dropped and len(turn.input_ids) == 1):
        return [], None
    return [ev.InputDropped(**loop.tags(), input_id=input_id)], None


def _may_cause_failures(state: State, loop: LoopState, turn: Turn) -> bool:
    """Whether a turn has failed at the model, or was stopped and is still in sight of a last turn that was refused."""
    if isinstance(turn.end, ev.TurnFailed):
        return turn.end.reason in (TurnFailureReason.MODEL_ERROR, TurnFailureReason.GUARD)
    last = state.end_of(loop.last_turn_id or "")
    return isinstance(last, ev.TurnFailed) and last.refused and not turn.is_workflow and turn.ends_at > loop.compacted


def interruptible(state: State, loop_ids: Iterable[str], sent_at: int) -> dict[str, tuple[str, ...]]:
    """What an interrupt of these loops stops, by loop: all that they owe, but for input that users have queued.

    It was sent when the journal ended at `sent_at`, and spares the work that has begun by itself since then.
    """

    def is_stopped(loop: LoopState, id: str) -> bool:
        if id in loop.queue and state.is_from_user(id):
            return False
        return _was_under_way(state, state.root_of(loop.reports.get(id, id)), sent_at)

    owed = {
        id: tuple(each for each in state.unfinished(state.loops[id]) if is_stopped(state.loops[id], each))
        for id in loop_ids
    }
    return {loop_id: input_ids for loop_id, input_ids in owed.items() if input_ids}


def queued_by(state: State, sent: Sent) -> list[ev.InputAccepted]:
    """The inputs that were queued when a command was sent, and the delayed ones that were due or `until_next`."""
    delayed = (state.inputs[id].accepted for ids in state.alarms.values() for id in ids if id in state.inputs)
    due = (each for each in delayed if each.until_next or (state.waits[each.input_id].due or 0) <= (sent.time or 0))
    queued = (state.inputs[id].accepted for busy in state.busy for id in state.loops[busy].queue)
    return [each for each in (*queued, *due) if each.seq <= sent.position]


def _was_under_way(state: State, root: Input, seq: int) -> bool:
    """Whether an input's turn had begun by a position of the journal, or was queued by a tool of one that had."""
    while root.turn_id is None or state.turns[root.turn_id].began > seq:
        accepted = root.accepted
        if accepted.from_turn and accepted.seq <= seq:
            return accepted.due is None or root.turn_id is None
        if accepted.from_turn not in state.inputs:
            return False
        root = state.root_of(accepted.from_turn)
    return True
