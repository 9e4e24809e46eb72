"""`decide`: from a command to the events that it leads to, or to a refusal.

No events and no refusal means that there is nothing left to do: the command is late, or a repeat. The state then
says how the matter was settled.
"""

from collections.abc import Iterable

from .. import event as ev
from .._base.kinds import Decision, GateErrorKind, RejectReason, SessionErrorKind
from .._rig.limits import Limits
from ..command import Answer, Interrupt, Retry, Submit
from ..errors import GateError, LooprigError, RetryError, SessionError
from . import turns
from .commands import CloseGate, Command, Compact, Delegate, Expire, OpenGate, SendPrompt
from .data import State, is_covered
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
            return _answer(state, command)
        case OpenGate():
            return open_gate(state, command)
        case CloseGate():
            return _resolve(state, command.gate_id, None)
        case Expire():
            return [] if closing else _expire(state, command.wait_id)  # shutdown neither approves nor denies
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


def interruptible(state: State, loop_ids: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """What an interrupt of these loops stops, by loop: all that they owe, but for input that users have queued."""
    doomed = {}
    for loop in map(state.loops.__getitem__, loop_ids):
        if ids := [id for id in state.unfinished(loop) if not (id in loop.queue and state.is_from_user(id))]:
            doomed[loop.id] = tuple(ids)
    return doomed


def _submit(state: State, offer: ev.InputAccepted, limits: Limits, closing: bool) -> Events:
    if offer.key in state.keys:
        return []
    loop = state.loops[offer.loop_id]
    if closing:
        reason = RejectReason.SHUTTING_DOWN
    elif len(loop.queue) >= limits.queued_inputs:
        reason = RejectReason.QUEUE_FULL
    elif offer.input_id in state.inputs:
        reason = RejectReason.INTERNAL
    else:
        return [offer]
    return [ev.TurnRejected(**loop.tags(), input_id=offer.input_id, reason=reason)]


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
    if not isinstance(end := state.end_of(input_id), ev.TurnFailed):
        return RetryError("only a turn that has failed can be retried")
    loop = state.loops[end.loop_id]
    if loop.last_turn_id != end.turn_id:
        return RetryError("the conversation has moved on since that turn; submit a new input")
    return [ev.TurnRetried(**loop.tags(), turn_id=end.turn_id)]


def open_gate(state: State, command: OpenGate) -> Events:
    turn = state.turns[command.turn_id]
    if turn.end is not None:
        return []
    loop = state.loops[turn.loop_id]
    gate = ev.Gate(
        id=f"{command.call.id}-gate{state.seq + 1}",
        loop=loop.name,
        loop_id=loop.id,
        call=command.call,
        summary=command.summary,
        requirements=command.requirements,
        question=command.question,
        expires_at=command.expires_at,
    )
    return [ev.GateOpened(**loop.turn_tags(), gate=gate)]


def _resolve(
    state: State,
    gate_id: str,
    decision: Decision | None,
    by: str | None = None,
    reason: str | None = None,
    text: str | None = None,
    covers: tuple[tuple[str, str], ...] = (),
) -> Events:
    if (gate := state.gates.get(gate_id)) is None:
        return []
    tags = state.loops[gate.loop_id].turn_tags()
    return [ev.GateResolved(**tags, gate_id=gate_id, decision=decision, by=by, reason=reason, text=text, covers=covers)]


def _expire(state: State, wait_id: str) -> Events:
    return _resolve(state, wait_id, Decision.DENY, "timeout", "nobody answered in time.")


def _answer(state: State, answer: Answer) -> Events | GateError:
    id, decision, text = answer.gate_id, answer.decision, answer.text
    if (gate := state.gates.get(id) or state.decided.get(id)) is None:
        return GateError(GateErrorKind.NOT_FOUND, id, "is not one of this session's; see session.gates()")
    if gate.question and decision is not Decision.DENY:
        text = answer.reason if text is None else text
        if decision is not Decision.APPROVE or text is None:
            return GateError(GateErrorKind.ACTION_INVALID, id, "is a question: approve it with text=..., or deny it")
    if isinstance(gate, ev.Gate):
        return _decide_gate(state, gate, answer, text)
    earlier = gate.resolved
    if earlier.decision is None:
        return GateError(GateErrorKind.CLOSED, id, "closed when its turn ended")
    agrees = (earlier.decision is Decision.DENY) == (decision is Decision.DENY)
    if agrees and (not gate.question or text == earlier.text):
        return []
    return GateError(
        GateErrorKind.ALREADY_DECIDED, id, f"was answered {earlier.decision} by {earlier.by or 'somebody'}"
    )


def _decide_gate(state: State, gate: ev.Gate, answer: Answer, text: str | None) -> Events:
    covers: tuple[tuple[str, str], ...] = ()
    if answer.decision is Decision.APPROVE_ALWAYS:
        covers = tuple((rule.kind, rule.match) for needed in gate.requirements for rule in needed.candidates)
    events = _resolve(state, gate.id, answer.decision, answer.by, answer.reason, text, covers)
    if covers:  # nobody should be asked again what they have just answered for good
        always = state.always.union(covers)
        for other in state.gates.values():
            if other is not gate and all(is_covered(needed, always) for needed in other.requirements):
                events += _resolve(state, other.id, Decision.APPROVE, answer.by, f"covered by {gate.id}")
    return events


def _delegate(state: State, command: Delegate, limits: Limits) -> Events | SessionError:
    turn = state.turns[command.turn_id]
    if turn.end is not None or command.call_id in state.delegations:
        return []
    loop = state.loops[turn.loop_id]
    starting = {state.delegations[id].child_id for id in state.starting}
    if command.is_new and (command.child_id in state.loops or command.child_id in starting):
        return SessionError(SessionErrorKind.LOOP_ID_GENERATION_FAILED, "ids() gave an id that is in use")
    at_work = starting | {id for id in state.busy if state.loops[id].parent_id is not None}
    crowded = command.child_id not in at_work and len(at_work) >= limits.busy_children
    # Each report starts a turn with fresh steps, which may ask for another report. This ends that chain.
    endless = state.inputs[turn.id].is_follow_up and state.root_of(turn.id).follow_ups >= limits.follow_ups
    if loop.depth + 1 >= limits.delegation_depth:
        kind = SessionErrorKind.LOOP_DEPTH_EXCEEDED
    elif crowded or (endless and not command.wait):
        kind = SessionErrorKind.LOOP_QUOTA_EXCEEDED
    else:
        tags = loop.turn_tags()
        return [ev.DelegationRequested(**tags, call_id=command.call_id, child_id=command.child_id, wait=command.wait)]
    return [ev.DelegationRefused(**loop.turn_tags(), call_id=command.call_id, kind=kind)]
