"""A person's answer to a gate."""

from typing import TYPE_CHECKING

from .._base.kinds import Decision
from .._base.kinds import GateErrorKind as Kind
from .._base.text import size_of
from .._jobs.access import close_gate
from .._state.fold import GateState
from ..errors import GateError, InputTooLargeError, InvalidArgumentError

if TYPE_CHECKING:
    from .supervisor import Supervisor


async def answer(
    session: "Supervisor", gate_id: str, said: str, by: str | None, reason: str | None, text: str | None
) -> Decision:
    if not isinstance(gate_id, str):
        raise InvalidArgumentError(f"answer() takes a gate's id, such as gate.id; got a {type(gate_id).__name__}")
    gate = session.state.gates.get(gate_id)
    if gate is None:
        raise GateError(Kind.NOT_FOUND, gate_id, "is not one of this session's; see session.gates()")
    if said not in tuple(Decision):
        raise GateError(Kind.ACTION_INVALID, gate_id, f"takes {', '.join(Decision)}; got {said!r}")
    if not all(isinstance(value, str | None) for value in (by, reason, text)):
        raise GateError(Kind.ACTION_INVALID, gate_id, "takes text as by, reason and text")
    if (size := size_of(f"{by}{reason}{text}")) > session.limits.input_bytes:
        raise InputTooLargeError(size, session.limits.input_bytes)
    decision = Decision(said)
    if gate.gate.question and decision is not Decision.DENY:
        text = reason if text is None else text
        if decision is not Decision.APPROVE or text is None:
            raise GateError(Kind.ACTION_INVALID, gate_id, "is a question: approve it with text=..., or deny it")
    if gate.resolved is None:
        _decide(session, gate, decision, by, reason, text)
    assert gate.resolved is not None
    await session.hub.wait_stored(gate.resolved.seq)
    stored = gate.resolved.decision
    if stored is None:
        raise GateError(Kind.CLOSED, gate_id, "closed when its turn ended")
    same = (stored is Decision.DENY) == (decision is Decision.DENY)
    if not same or (gate.gate.question and text != gate.resolved.text):
        raise GateError(Kind.ALREADY_DECIDED, gate_id, f"was answered {stored} by {gate.resolved.by or 'somebody'}")
    return stored


def _decide(
    session: "Supervisor",
    gate: GateState,
    decision: Decision,
    by: str | None,
    reason: str | None,
    text: str | None,
) -> None:
    offered = [(rule.kind, rule.match) for need in gate.gate.requirements for rule in need.candidates]
    covers = tuple(offered) if decision is Decision.APPROVE_ALWAYS else ()
    close_gate(session, gate, decision, by=by, reason=reason, text=text, covers=covers)
    session.team.wake(gate.turn.loop)
    for other in list(session.state.open_gates.values()) if covers else ():
        if all(map(session.state.covers, other.gate.requirements)):
            close_gate(session, other, Decision.APPROVE, by=by, reason=f"covered by {gate.gate.id}")
            session.team.wake(other.turn.loop)
