"""`decide`: from a command to the events that it leads to, or to a refusal.

No events and no refusal means that there is nothing left to do: the command is late, or a repeat. The state then
says how the matter was settled.
"""

from collections.abc import Iterable

from .. import event as ev
from .._base.kinds import RejectReason, SessionErrorKind, TurnFailureReason, WaitKind
from .._rig.limits import Limits
from ..command import Answer, Cancel, Complete, Interrupt, Retry, Submit
from ..errors import LooprigError, RetryError, SessionError, ToolError
from . import turns, waits
from .commands import CloseGate, Command, Compact, Delegate, Expire, HandOff, OpenGate, PutOff, SendPrompt
from .data import LoopState, State
from .turns import Events


def decide(state: State, command: Command, limits: Limits, *, closing: bool = False) -> Events | LooprigError:
    """`closing` says that teardown has begun."""
    match command:
        case Submit():
            return _submit(state, command.offer, limits, closing)
        case Interrupt():
            return _interrupt(state, command.input_ids)
        case Retry():
            return _retry(state, command.input_id)
        case Answer():
            return waits.answer(state, command)
        case Complete():
            return waits.complete(state, command)
        case Cancel():
            return _cancel(state, command.input_id)
        case HandOff():
            return _hand_off(state, command)
        case OpenGate():
            return waits.open_gate(state, command)
        case CloseGate():
            return waits.resolve(state, command.gate_id, None)
        case Expire():
            return [] if closing else waits.expire(state, command)  # shutdown neither approves nor denies
        case PutOff():
            return waits.put_off(state, command)
        case Delegate():
            return _delegate(state, command, limits)
        case SendPrompt():
            tags = state.loops[state.turns[command.turn_id].loop_id].turn_tags
            over = state.turns[command.turn_id].end is not None
            return [] if over else [ev.PromptSent(**tags(), session_ref=command.session_ref)]
        case Compact():
            loop = state.loops[command.loop_id]
            overtaken = loop.compacted != command.start  # by another compaction
            return [] if overtaken else [ev.Compacted(**loop.tags(), upto=command.upto, summary=command.summary)]


def interruptible(state: State, loop_ids: Iterable[str], sent_at: int | None = None) -> dict[str, tuple[str, ...]]:
    """What an interrupt of these loops stops, by loop: all that they owe, but for input that users have queued.

    One that was sent when the journal ended at `sent_at` spares what users have started since.
    """

    def is_stopped(loop: LoopState, id: str) -> bool:
        if id in loop.queue and state.is_from_user(id):
            return False
        root = state.root_of(loop.reports.get(id, id))
        return sent_at is None or state.turns[root.turn_id or ""].began <= sent_at

    doomed = {}
    for loop in map(state.loops.__getitem__, loop_ids):
        if ids := tuple(id for id in state.unfinished(loop) if is_stopped(loop, id)):
            doomed[loop.id] = ids
    return doomed


def _submit(state: State, offer: ev.InputAccepted, limits: Limits, closing: bool) -> Events:
    if offer.key in state.keys:  # before any refusal: a caller who repeats an input must find it, whatever has changed
        return []
    loop = state.loops[offer.loop_id]
    if offer.due is None:
        is_full = len(loop.queue) >= limits.queued_inputs
    else:
        is_full = sum(wait.kind is WaitKind.DELAYED_INPUT for wait in state.waits.values()) >= limits.delayed_inputs
    if closing:
        reason = RejectReason.SHUTTING_DOWN
    elif is_full:
        reason = RejectReason.QUEUE_FULL
    elif state.position_of(offer.input_id) is not None:
        reason = RejectReason.INTERNAL
    elif offer.from_turn is not None and _is_out_of_follow_ups(state, offer.from_turn, limits):
        reason = RejectReason.FOLLOW_UP_LIMIT
    else:
        return [offer]
    return [ev.TurnRejected(**loop.tags(), input_id=offer.input_id, reason=reason)]


def _is_out_of_follow_ups(state: State, turn_id: str, limits: Limits) -> bool:
    """A report, or an input from a tool, starts a turn with fresh steps, which may ask for another. This ends that."""
    opener = state.inputs.get(turn_id)
    return opener is not None and opener.is_follow_up and state.follow_ups.get(opener.chain_id, 0) >= limits.follow_ups


def _interrupt(state: State, input_ids: Iterable[str]) -> Events:
    events: Events = []
    stopped = set()
    for id in input_ids:
        if (input := state.inputs.get(id)) is None or state.end_of(id) is not None:
            continue
        if input.turn_id is None:
            events.append(ev.InputCancelled(**state.loops[input.accepted.loop_id].tags(), input_id=id))
        elif input.turn_id not in stopped:  # steering inputs share a turn
            stopped.add(input.turn_id)
            events += turns.interrupt(state, state.turns[input.turn_id])
    return events


def _retry(state: State, input_id: str) -> Events | RetryError:
    """Only the last turn can go on, since the transcript continues from where it failed."""
    moved_on = RetryError("the conversation has moved on since that turn; submit a new input")
    if not isinstance(end := state.end_of(input_id), ev.TurnFailed):
        return moved_on if input_id in state.archived else RetryError("only a turn that has failed can be retried")
    loop = state.loops[end.loop_id]
    if loop.last_turn_id != end.turn_id or state.turns[end.turn_id].dropped:
        return moved_on
    return [ev.TurnRetried(**loop.tags(), turn_id=end.turn_id)]


def _cancel(state: State, input_id: str) -> Events:
    """A failure at the model may be the input's doing, and would then come again in every later turn."""
    end = state.end_of(input_id)
    if not isinstance(end, ev.TurnFailed):
        return _interrupt(state, [input_id])
    turn = state.turns[end.turn_id]
    may_recur = end.reason in (TurnFailureReason.MODEL_ERROR, TurnFailureReason.GUARD)
    if not may_recur or (turn.dropped and len(turn.input_ids) == 1):
        return []
    return [ev.InputDropped(**state.loops[end.loop_id].tags(), input_id=input_id)]


def _hand_off(state: State, command: HandOff) -> Events | ToolError:
    turn = state.turns[command.turn_id]
    if command.call_id not in turn.calls:
        return ToolError("Not run: your turn is over.")
    if turn.handoff is None:
        return [ev.HandedOff(**state.loops[turn.loop_id].turn_tags(), call_id=command.call_id, to=command.to)]
    if turn.handoff.call_id == command.call_id:
        return []
    return ToolError(f"Not run: another call has already handed the conversation to {turn.handoff.to}.")


def _delegate(state: State, command: Delegate, limits: Limits) -> Events | SessionError:
    """A child counts against the quota from here, before it exists, or parallel calls would all pass the check."""
    turn = state.turns[command.turn_id]
    if turn.end is not None or command.call_id in state.delegations:
        return []
    loop = state.loops[turn.loop_id]
    starting = {state.delegations[id].child_id for id in state.starting}
    if command.is_new and (command.child_id in state.loops or command.child_id in starting):
        return SessionError(SessionErrorKind.LOOP_ID_GENERATION_FAILED, "ids() gave an id that is in use")
    at_work = starting | {id for id in state.busy if state.loops[id].parent_id is not None}
    is_full = command.child_id not in at_work and len(at_work) >= limits.busy_children
    if loop.depth + 1 >= limits.delegation_depth:
        kind = SessionErrorKind.LOOP_DEPTH_EXCEEDED
    elif is_full or (not command.wait and _is_out_of_follow_ups(state, turn.id, limits)):
        kind = SessionErrorKind.LOOP_QUOTA_EXCEEDED
    else:
        tags = loop.turn_tags()
        return [ev.DelegationRequested(**tags, call_id=command.call_id, child_id=command.child_id, wait=command.wait)]
    return [ev.DelegationRefused(**loop.turn_tags(), call_id=command.call_id, kind=kind)]
