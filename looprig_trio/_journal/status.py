"""What is stored beside each batch, so that a session can be seen with no replay."""

import logging

import attrs

from .._base.kinds import SessionState
from .._state.fold import Call, LoopState, State
from ..errors import NewerFormatError, ReplayDecodeError
from ..messages import Usage
from ..protocols._access import Gate
from ..protocols._store import SessionRow, Summary
from . import codec

log = logging.getLogger("looprig_trio")


@attrs.frozen
class Standing:
    """`due` is the Unix time from which a stopped session would have something to do."""

    state: SessionState
    due: float | None = None
    usage: Usage = Usage()
    gates: tuple[Gate, ...] = ()

    def to_summary(self) -> Summary:
        return Summary(self.state.value, self.due, codec.seal(codec.to_fields(self)))


@attrs.frozen(kw_only=True)
class SessionStatus:
    """A session as its store knows it. `holder` is the runtime that owns it now; `updated_at` is a Unix time.

    `unfinished` says that restoring it would carry on with some work, or wait at a gate.
    """

    id: str
    state: SessionState
    unfinished: bool
    gates: tuple[Gate, ...]
    usage: Usage
    last_seq: int
    holder: str | None
    updated_at: float


def status_of(row: SessionRow) -> SessionStatus:
    try:
        fields = codec.unseal(row.summary.details, row.id, row.tip)
        return _status(row, codec.from_fields(fields, Standing, row.id, row.tip))
    except NewerFormatError:
        raise
    except ReplayDecodeError as error:
        detail = "the summary stored with it is damaged; restoring the session writes a new one"
        raise ReplayDecodeError(row.id, row.tip, detail, error.cause) from error.cause


def listed_status(row: SessionRow) -> SessionStatus:
    """One session that is damaged, or in a newer format, must not hide the others."""
    try:
        return status_of(row)
    except ReplayDecodeError as error:
        log.warning("listed without its gates and usage: %s", error)
        known = row.summary.state in tuple(SessionState)
        return _status(row, Standing(SessionState(row.summary.state if known else "stopped"), row.summary.due))


def _status(row: SessionRow, standing: Standing) -> SessionStatus:
    return SessionStatus(
        id=row.id,
        state=standing.state,
        unfinished=standing.due is not None or bool(standing.gates),
        gates=standing.gates,
        usage=standing.usage,
        last_seq=row.tip,
        holder=row.holder,
        updated_at=row.updated_at,
    )


def standing_of(state: State) -> Standing:
    gates = tuple([open.gate for open in state.open_gates.values()]) if state.open_gates else ()
    due = 0.0 if state.busy or state.rewinding else None
    if gates and all(_waits_for_a_person(loop, state) for loop in state.busy.values()):
        # A foreign agent's request lives in its process, so that session cannot be parked.
        if not any(open.turn.prompt_sent for open in state.open_gates.values()):
            due = min((gate.expires_at for gate in gates if gate.expires_at is not None), default=None)
        return Standing(SessionState.WAITING_ON_GATE, due, state.usage, gates)
    live = SessionState.IDLE if state.idle else SessionState.RUNNING
    return Standing(SessionState.STOPPED if state.stopped else live, due, state.usage, gates)


def _waits_for_a_person(loop: LoopState, state: State) -> bool:
    if loop.turn is None:
        return False
    if not loop.turn.calls:
        return any(open.turn is loop.turn for open in state.open_gates.values())
    return all(call.result or call.at_gate or _waits_for_child(call) for call in loop.turn.calls.values())


def _waits_for_child(call: Call) -> bool:
    sent = call.delegation
    return sent is not None and sent.wait and sent.input is not None and sent.input.end is None
