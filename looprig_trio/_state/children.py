"""The rule by which a turn may give a child work."""

from .. import event as ev
from .._base.kinds import SessionErrorKind
from .._rig.limits import Limits
from ..errors import SessionError, ToolError
from . import inputs
from .commands import Delegate
from .data import LoopState, State, Verdict

TURN_IS_OVER = "Not run: your turn is over."
_DEEPEST = SessionErrorKind.LOOP_DEPTH_EXCEEDED, "you may not delegate any deeper; do the work yourself"
_FULL = (
    SessionErrorKind.LOOP_QUOTA_EXCEEDED,
    "too many agents are at work, or have been started for this request; finish with those",
)


def delegate(state: State, loop: LoopState, command: Delegate, limits: Limits) -> Verdict:
    """Reserve a child. It counts against the quota before it exists, or parallel calls would all pass the check."""
    if loop.turn_id != command.turn_id:
        return [], ToolError(TURN_IS_OVER)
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
