"""The rules by which waits begin and end: gates, deferred results and delayed inputs."""

from typing import Any

from .. import event as ev
from .._base.kinds import CompletionErrorKind, Decision, GateErrorKind, WaitKind
from ..command import Answer, Complete
from ..errors import CompletionError, GateError
from . import results
from .commands import Expire, OpenGate, PutOff
from .data import Call, LoopState, State, is_covered
from .turns import Events, completed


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
    return [ev.GateOpened(**loop.turn_tags(), gate=gate, whole=True)]


def resolve(state: State, gate_id: str, decision: Decision | None, **answer: Any) -> Events:
    if (gate := state.gates.get(gate_id)) is None:
        return []
    return [ev.GateResolved(**state.loops[gate.loop_id].turn_tags(), gate_id=gate_id, decision=decision, **answer)]


def put_off(state: State, command: PutOff) -> Events:
    """Most claims come long before the due time, and need no record."""
    wait = state.waits.get(command.wait_id)
    if wait is None or wait.due is None or wait.due >= command.until:
        return []
    tags = state.loops[wait.loop_id].tags()
    return [ev.WaitClaimed(**tags, wait_id=wait.id, until=command.until, digest=command.digest)]


def expire(state: State, command: Expire) -> Events:
    """The one place that knows what the due time means for each kind of wait."""
    wait = state.waits.get(command.wait_id)
    if wait is None or command.due not in (None, wait.due):
        return []
    loop, wait_id = state.loops[wait.loop_id], wait.id
    match wait.kind:
        case WaitKind.GATE | WaitKind.QUESTION:
            return resolve(state, wait_id, Decision.DENY, by="timeout", reason="nobody answered in time.")
        case WaitKind.DELAYED_INPUT:
            return [ev.InputDue(**loop.tags(), input_id=wait_id)]
        case WaitKind.DEFERRED_RESULT | WaitKind.CHILD:
            call = state.turns[loop.turn_id or ""].calls[wait_id]
            return [completed(loop, call, results.unknown(wait_id, "its result did not come in time."))]


def unknown_gate(id: str) -> GateError:
    return GateError(GateErrorKind.NOT_FOUND, id, "is not one of this session's; see session.gates()")


def answer(state: State, answer: Answer) -> Events | GateError:
    """A repeat is harmless, so a caller who has lost the outcome can simply answer again."""
    id, decision, text = answer.gate_id, answer.decision, answer.text
    if (gate := state.gates.get(id) or state.decided.get(id)) is None:
        return unknown_gate(id)
    if gate.question and decision is not Decision.DENY:
        text = answer.reason if text is None else text
        if decision is not Decision.APPROVE or text is None:
            return GateError(GateErrorKind.ACTION_INVALID, id, "is a question: approve it with text=..., or deny it")
    if answer.arguments_json is not None and (decision is not Decision.APPROVE or gate.question):
        return GateError(GateErrorKind.ACTION_INVALID, id, "takes other arguments only with 'approve'")
    if isinstance(gate, ev.Gate):
        return _decide_gate(state, gate, answer, text)
    earlier = gate.resolved
    if earlier.decision is None:
        return GateError(GateErrorKind.CLOSED, id, "closed when its turn ended")
    agrees = (earlier.decision is Decision.DENY) == (decision is Decision.DENY)
    if agrees and answer.arguments_json == earlier.arguments_json and (not gate.question or text == earlier.text):
        return []
    return GateError(
        GateErrorKind.ALREADY_DECIDED, id, f"was answered {earlier.decision} by {earlier.by or 'somebody'}"
    )


def _decide_gate(state: State, gate: ev.Gate, answer: Answer, text: str | None) -> Events:
    covers: tuple[tuple[str, str], ...] = ()
    if answer.decision is Decision.APPROVE_ALWAYS:
        covers = tuple((rule.kind, rule.match) for needed in gate.requirements for rule in needed.candidates)
    events = resolve(
        state,
        gate.id,
        answer.decision,
        by=answer.by,
        reason=answer.reason,
        text=text,
        covers=covers,
        arguments_json=answer.arguments_json,
        requirements=answer.requirements,
    )
    if covers:  # nobody should be asked again what they have just answered for good
        always = [*state.always, *covers]
        for other in state.gates.values():
            if other is not gate and all(is_covered(needed, always) for needed in other.requirements):
                events += resolve(state, other.id, Decision.APPROVE, by=answer.by, reason=f"covered by {gate.id}")
    return events


def defer(loop: LoopState, call: Call, expires_at: float | None) -> Events:
    """The tool has returned `Deferred`."""
    if call.early is not None:
        return [completed(loop, call, call.early)]
    request = call.request
    return [ev.ToolCallDeferred(**loop.turn_tags(), call_id=request.id, tool=request.name, expires_at=expires_at)]


def complete(state: State, command: Complete) -> Events | CompletionError:
    """As with a gate, the first wins and a repeat is harmless: webhooks are delivered at least once."""
    id = command.result.call_id
    if (earlier := state.completions.get(id)) is not None:
        if earlier == command.digest:
            return []
        return CompletionError(CompletionErrorKind.ALREADY_COMPLETED, id, "has been given another result")
    loop, call = state.find_call(id) or (None, None)
    if loop is None or call is None or not call.started or call.result is not None or id in state.delegations:
        return CompletionError(CompletionErrorKind.NOT_OPEN, id, "is unknown, has not started, or has ended")
    if not call.deferred:  # a quick webhook can overtake the tool that asked for it
        return [ev.ResultReceived(**loop.turn_tags(), call_id=id, digest=command.digest, early=command.result)]
    received = ev.ResultReceived(**loop.turn_tags(), call_id=id, digest=command.digest)
    return [received, completed(loop, call, command.result)]
