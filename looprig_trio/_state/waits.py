"""The rules by which waits begin and end: gates, deferred results, and whatever has a due time.

The first answer or result wins, and a repeat is harmless, so a sender who has lost the outcome can send it again.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import attrs

from .. import event as ev
from .._base.kinds import CompletionErrorKind, Decision, GateErrorKind, StepKind, StepStatus, WaitKind
from .._base.step_ids import is_step_id
from .._rig.limits import Limits
from ..command import Answer, Complete
from ..errors import CompletionError, GateError
from ..messages import ToolCall
from . import results, schedules, sizes, step_ends, steps
from .commands import Expire, OpenGate, PutOff, Sent
from .data import Call, Events, LoopState, State, Verdict, fingerprint, is_covered
from .turns import completed


def open_gate(state: State, command: OpenGate, *, question: bool = False, schema_digest: str = "") -> Verdict:
    """Open a gate, unless its turn is over. The outcome is its id."""
    turn = state.turns[command.turn_id]
    if turn.end is not None:
        return [], None
    loop = state.loops[turn.loop_id]
    gate = ev.Gate(
        id=f"{command.call.id}-gate{state.seq + 1}",
        loop=loop.name,
        loop_id=loop.id,
        call=command.call,
        summary=command.summary,
        requirements=command.requirements,
        question=question,
        expires_at=command.expires_at,
    )
    return [ev.GateOpened(**loop.turn_tags(), gate=gate, whole=True, schema_digest=schema_digest)], gate.id


def resolve(state: State, gate_id: str, decision: Decision | None, **answer: Any) -> Events:
    if (gate := state.gates.get(gate_id)) is None:
        return []
    resolved = ev.GateResolved(**state.loops[gate.loop_id].turn_tags(), gate_id=gate_id, decision=decision, **answer)
    return [resolved, step_ends.answered(state, gate, resolved)] if is_step_id(gate_id) else [resolved]


def expire(state: State, loop_id: str, command: Expire) -> Events:
    """End the waits of a loop that are due, the earliest first."""
    now = max(command.by, command.now)
    return [event for wait in _due(state, loop_id, command.by) for event in _expiry(state, wait, now)]


def _due(state: State, loop_id: str, by: float) -> Iterator[ev.Wait]:
    return takewhile(lambda wait: (wait.due or 0) <= by, map(state.waits.__getitem__, state.alarms.get(loop_id, ())))


def _expiry(state: State, wait: ev.Wait, now: float) -> Events:
    """End a wait at its due time. This is the one place that knows what that means for each kind."""
    loop = state.loops[wait.loop_id]
    if wait.id in state.gates:
        return resolve(state, wait.id, Decision.DENY, by="timeout", reason="nobody answered in time.")
    if wait.kind is WaitKind.DELAYED_INPUT:
        return [ev.InputDue(**loop.tags(), input_id=wait.id)]
    if wait.kind is WaitKind.SCHEDULE:
        return schedules.fire(state, wait.name or "", now)
    if is_step_id(wait.id):
        return [step_ends.ended(state, wait.id, StepStatus.OK if wait.kind is WaitKind.SLEEP else StepStatus.TIMED_OUT)]
    call = state.turns[loop.turn_id or ""].calls[wait.id]
    return completed(state, loop, call, results.unknown(wait.id, "its result did not come in time."))


def _rivals_due(state: State, id: str, sent: Sent | None) -> Events:
    """End the other waits of a step's function that were due when a command for it was sent: they have won the race."""
    if not is_step_id(id) or id not in state.waits or sent is None:
        return []
    rivals = (wait for wait in _due(state, state.waits[id].loop_id, sent.time or 0) if wait.id != id)
    return [event for wait in rivals if is_step_id(wait.id) for event in _expiry(state, wait, sent.time or 0)]


def _if_late(state: State, id: str, sent: Sent | None) -> Events | None:
    """The expiry of a wait, if a command for it was sent too late. The inbox is applied before anything expires."""
    wait = state.waits.get(id)
    if wait is None or wait.due is None or sent is None or (sent.time or 0) <= (wait.late_after or wait.due):
        return None
    if wait.late_after:
        return []  # it stays open for another command, which came in time
    return _rivals_due(state, id, Sent(0, wait.due)) + _expiry(state, wait, wait.due)


def answer(state: State, answer: Answer, sent: Sent | None, limits: Limits) -> Verdict:
    """Decide a gate. The outcome is the decision that counts."""
    id, decision, text = answer.gate_id, answer.decision, answer.text
    if (refusal := sizes.too_large(answer, limits)) is not None:
        return [], refusal
    if (gate := state.gates.get(id)) is None:
        return [], _repeated(state, answer)
    if not answer.screened and (late := _if_late(state, id, sent)) is not None:  # or else its claim was in time
        return late, "deny" if late and decision is Decision.DENY else _expired(id)
    if gate.question and decision is not Decision.DENY:
        text = answer.reason if text is None else text
        if decision is not Decision.APPROVE or text is None:
            return [], GateError(
                GateErrorKind.ACTION_INVALID, id, "is a question: approve it with text=..., or deny it"
            )
    if answer.arguments_json is not None and (decision is not Decision.APPROVE or gate.question):
        return [], GateError(GateErrorKind.ACTION_INVALID, id, "takes other arguments only with 'approve'")
    covers: tuple[tuple[str, str], ...] = ()
    if decision is Decision.APPROVE_ALWAYS:
        covers = tuple((rule.kind, rule.match) for needed in gate.requirements for rule in needed.candidates)
    edit = {"arguments_json": answer.arguments_json, "requirements": answer.requirements}
    events = _rivals_due(state, id, sent)
    events += resolve(state, id, decision, by=answer.by, reason=answer.reason, text=text, covers=covers, **edit)
    # Nobody should be asked again what they have just answered for good. But a question needs its text.
    always = [*state.always, *covers]
    for other in state.gates.values() if covers else ():
        is_for_a_person = other is gate or other.question or other.call.id in state.held
        if not is_for_a_person and all(is_covered(each, always) for each in other.requirements):
            events += resolve(state, other.id, Decision.APPROVE, by=answer.by, reason=f"covered by {id}")
    return events, str(decision)


def _repeated(state: State, answer: Answer) -> str | GateError:
    """The outcome of an answer to a gate that is not open."""
    id = answer.gate_id
    if id not in state.answers:
        return _unknown_gate(id)
    if not (earlier := state.answers[id].partition(" ")[0]):
        return GateError(GateErrorKind.CLOSED, id, "closed when its turn ended")
    # Only a question's fingerprint has its text, which may have come as the reason.
    same = [fingerprint(Decision(earlier), answer.arguments_json, text) for text in (None, answer.text, answer.reason)]
    agrees = (earlier == Decision.DENY) == (answer.decision is Decision.DENY)
    if agrees and state.answers[id] in same:
        return earlier
    by = state.decided[id].by if id in state.decided else None
    return GateError(GateErrorKind.ALREADY_DECIDED, id, f"was answered {earlier} by {by or 'somebody'}")


def _unknown_gate(id: str) -> GateError:
    return GateError(GateErrorKind.NOT_FOUND, id, "is not one of this session's; see session.gates()")


def _expired(id: str) -> GateError:
    return GateError(GateErrorKind.ALREADY_DECIDED, id, "was answered deny by timeout: it has expired")


def complete(state: State, command: Complete, sent: Sent | None, limits: Limits) -> Verdict:
    """Give a call or a step the result that has come from outside."""
    id = command.result.call_id
    if (verdict := _unless_open(state, id, command.digest, None if command.screened else sent, limits)) is not None:
        return verdict
    if is_step_id(id):
        if (refusal := sizes.too_large(command, limits)) is not None:
            return [], refusal
        return _rivals_due(state, id, sent) + steps.complete(state, command.result, command.digest, limits), None
    found = state.find_call(id)
    assert found is not None
    loop, call = found
    result = sizes.fit(command.result, limits)
    if not call.deferred:  # a quick webhook can overtake the tool that asked for it
        return [ev.ResultReceived(**loop.turn_tags(), call_id=id, digest=command.digest, early=result)], None
    return [
        ev.ResultReceived(**loop.turn_tags(), call_id=id, digest=command.digest),
        *completed(state, loop, call, result),
    ], None


def _unless_open(state: State, id: str, digest: str, sent: Sent | None, limits: Limits) -> Verdict | None:
    """The verdict on a result that is a repeat, or that its call cannot take."""
    if (earlier := state.completions.get(id)) is not None:
        other = CompletionError(CompletionErrorKind.ALREADY_COMPLETED, id, "has been given another result")
        return [], None if earlier == digest else other
    if is_step_id(id):
        if (refusal := steps.why_not_open(state, id, limits)) is not None:
            return [], refusal
        found = state.find_function(id)
        assert found is not None
        call = found[1]
    elif (of_a_tool := state.find_call(id)) and _takes_a_result(state, *of_a_tool):
        call = of_a_tool[1]
    else:
        return [], CompletionError(CompletionErrorKind.NOT_OPEN, id, "is unknown, has not started, or has ended")
    # One that is claimed came in time, though its first sender was stopped.
    if digest not in call.claimed and (late := _if_late(state, id, sent)) is not None:
        return late, CompletionError(CompletionErrorKind.NOT_OPEN, id, "has timed out")
    return None


def _takes_a_result(state: State, loop: LoopState, call: Call) -> bool:
    is_a_tools = call.request.id not in state.delegations and not state.turns[loop.turn_id or ""].is_workflow
    return is_a_tools and call.started and call.result is None


def put_off(state: State, command: PutOff, sent: Sent | None, limits: Limits) -> Verdict:
    """Keep a wait open while hooks look at its answer or result.

    The outcome is what the hooks are told of the wait, or `None` for a result that the session has already.
    """
    id, wait = command.wait_id, state.waits.get(command.wait_id)
    if command.digest is not None:
        if (verdict := _unless_open(state, id, command.digest, sent, limits)) is not None:
            return verdict
    elif id not in state.gates and id not in state.answers:
        return [], _unknown_gate(id)
    elif (late := _if_late(state, id, sent)) is not None:
        return late, _for_hooks(state, id) if late else _expired(id)
    if wait is None or wait.due is None or wait.due >= command.until:  # most claims come long before the due time
        return [], _for_hooks(state, id)
    claimed = ev.WaitClaimed(**state.loops[wait.loop_id].tags(), wait_id=id, until=command.until, digest=command.digest)
    return [claimed], _for_hooks(state, id)


def _as_it_ran(call: Call) -> ToolCall:
    return attrs.evolve(call.request, arguments=call.coerced_json or call.request.arguments_json)


def _for_hooks(state: State, id: str) -> dict[str, Any]:
    """The loop, the context and the call of a gate or a call, as JSON, and whether a result for it `settles` a step."""
    settles = False
    loop, turn_id, call = state.first_loop, None, None  # of a gate that a compaction has forgotten
    if (resolved := state.decided.get(id)) is not None:  # so that a repeated answer is screened as the first one was
        loop, turn_id, call = resolved.loop, resolved.turn_id, ToolCall("", resolved.arguments_json)
    elif (gate := state.gates.get(id)) is not None:
        loop, turn_id, call = gate.loop, state.loops[gate.loop_id].turn_id, gate.call
    elif is_step_id(id) and (durable := state.find_function(id)) is not None:  # as a result of its function's call
        loop, turn_id = state.loops[durable[0].loop_id].name, durable[0].id
        call = attrs.evolve(_as_it_ran(durable[1]), id=id)
        settles = id in durable[2].steps and durable[2].steps[id].kind is StepKind.STEP
    elif (found := state.find_call(id)) is not None:
        loop, turn_id, call = found[0].name, found[0].turn_id, _as_it_ran(found[1])
    turn, call = state.turns.get(turn_id or ""), call or ToolCall("")
    fields = {"name": call.name, "arguments": call.arguments_json, "id": call.id, "provider_id": call.provider_id}
    return {"loop": loop, "context_json": turn and turn.context_json, "call": fields, "settles": settles}
