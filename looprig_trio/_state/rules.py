"""`decide`: from a command to the events that it leads to, and its outcome.

Applying a command twice does no more than applying it once. So one whose fate is unknown can be sent again, to this
owner or the next. Repeats, late commands and sizes are judged here, whoever sent them.
"""

from .. import event as ev
from .._base.kinds import SessionErrorKind
from .._rig.limits import Limits
from ..command import Answer, Cancel, Complete, Interrupt, Retry, Submit
from ..errors import SessionError, ToolError
from . import archive, calls, inputs, turns, waits
from . import commands as job
from .data import LoopState, State, Verdict
from .wants import Facts, Stage

_DEEPEST = SessionErrorKind.LOOP_DEPTH_EXCEEDED, "you may not delegate any deeper; do the work yourself"
_FULL = (
    SessionErrorKind.LOOP_QUOTA_EXCEEDED,
    "too many agents are at work, or have been started for this request; finish with those",
)
_TURN_IS_OVER = "Not run: your turn is over."


def decide(
    state: State, loop_id: str, command: job.Command, facts: Facts, limits: Limits, sent: job.Sent | None = None
) -> Verdict:
    """The events that a command to a loop leads to, and the outcome for its sender, which may be a refusal."""
    loop = state.loops[loop_id]
    match command:
        case Submit():
            return inputs.submit(state, loop, command, sent, facts, limits)
        case job.Replied():
            return turns.take_reply(state, state.turns[loop.turn_id or ""], command, limits), None
        case job.CallRan() | job.CallRefused() | job.CallDeferred() | job.CallCutOff():
            return calls.ended(loop, state.turns[loop.turn_id or ""], command, facts, limits), None
        case job.CallScreened():
            return calls.screened(state, state.turns[loop.turn_id or ""], command)
        case job.ReplyCutOff():
            return turns.cut_off(state, state.turns[loop.turn_id or ""], command), None
        case Interrupt():
            return turns.interrupt(state, loop, command.input_ids, facts, limits), None
        case Retry():
            return inputs.retry(state, loop, command.input_id, sent)
        case Cancel():
            return inputs.cancel(state, loop, command.input_id, facts, limits)
        case Answer():
            return waits.answer(state, command, sent, limits)
        case Complete():
            return waits.complete(state, command, sent, limits)
        case job.PutOff():
            return waits.put_off(state, command, sent)
        case job.OpenGate():
            return waits.open_gate(state, command)
        case job.CloseGate():
            return waits.resolve(state, command.gate_id, None), None
        case job.Expire():  # shutdown neither approves nor denies
            return [] if facts.stage is Stage.CLOSING else waits.expire(state, loop_id, command.by), None
        case job.Admitted():
            is_alone = command.alone and loop.turn_id == command.turn_id
            return [ev.ResumedAlone(**loop.turn_tags())] if is_alone else [], None
        case job.Delegate():
            return _delegate(state, loop, command, limits)
        case job.HandOff():
            return _hand_off(state, loop, command)
        case job.SendPrompt():
            is_over = loop.turn_id != command.turn_id
            return [] if is_over else [ev.PromptSent(**loop.turn_tags(), session_ref=command.session_ref)], None
        case job.Compact():
            if (loop.compacted, len(loop.withdrawn)) != (command.start, command.withdrawn):
                return [], False  # what was summarised has changed meanwhile
            forgotten = archive.finished_children(state, loop, command.upto, command.summary)
            return [ev.Compacted(**loop.tags(), upto=command.upto, summary=command.summary, forgotten=forgotten)], True


def _hand_off(state: State, loop: LoopState, command: job.HandOff) -> Verdict:
    turn = state.running_turn(loop)
    if turn is None or command.call_id not in turn.calls:
        return [], ToolError(_TURN_IS_OVER)
    if turn.handoff is None:
        return [ev.HandedOff(**loop.turn_tags(), call_id=command.call_id, to=command.to)], None
    if turn.handoff.call_id == command.call_id:
        return [], None
    return [], ToolError(f"Not run: another call has already handed the conversation to {turn.handoff.to}.")


def _delegate(state: State, loop: LoopState, command: job.Delegate, limits: Limits) -> Verdict:
    """Reserve a child. It counts against the quota before it exists, or parallel calls would all pass the check."""
    if loop.turn_id != command.turn_id:
        return [], ToolError(_TURN_IS_OVER)
    if command.call_id in state.delegations:
        return [], None
    if command.is_new and (command.child_id in state.loops or command.child_id in state.starting.values()):
        return [], SessionError(SessionErrorKind.LOOP_ID_GENERATION_FAILED, "ids() gave an id that is in use")
    if is_full := len(state.starting) + len(state.busy) >= limits.busy_children:  # only then are they worth counting
        at_work = {*state.starting.values(), *(id for id in state.busy if state.loops[id].parent_id is not None)}
        is_full = command.child_id not in at_work and len(at_work) >= limits.busy_children
    tags = loop.turn_tags()
    if loop.depth + 1 >= limits.delegation_depth:
        kind, advice = _DEEPEST
    elif is_full or (not command.wait and inputs.is_out_of_follow_ups(state, command.turn_id, limits)):
        kind, advice = _FULL
    else:
        requested = ev.DelegationRequested(
            **tags, call_id=command.call_id, child_id=command.child_id, wait=command.wait
        )
        return [requested], None
    return [ev.DelegationRefused(**tags, call_id=command.call_id, kind=kind)], SessionError(kind, advice)
