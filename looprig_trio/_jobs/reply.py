"""An input's end, and the reply or the error that its sender gets for it."""

from typing import Any, NamedTuple

from .._base.kinds import CommitCancelReason, SessionErrorKind, TurnFailureReason
from .._rig.definitions import ForeignLoop, Rig, Workflow, find_loop, shape_of
from .._rig.stored import value_of
from .._state.data import Ending
from ..errors import CommitError, LoopTerminatedError, SessionError, TurnFailedError, TurnInterruptedError
from ..errors._base import safe_text
from ..event import InputCancelled, TurnDone, TurnFailed, TurnInterrupted
from ..protocols._reply import Reply

_REFUSED = "Later turns may fail the same way, until you cancel the ticket of the first input that did."


class End(NamedTuple):
    """The record that ended an input, and the error behind a failure if this process has it.

    If the session `is_anothers`, this rig's types say nothing about its answer.
    """

    event: Ending | InputCancelled
    cause: BaseException | None = None
    is_anothers: bool = False


def reply_of(ended: End | None, rig: Rig | None) -> Reply:
    """The reply for an input's end. Raises what the caller gets in its place."""
    assert ended is not None  # only a wait with a deadline has none
    end, cause, is_anothers = ended
    if isinstance(end, TurnDone):
        output = _output(None if is_anothers else rig, end)
        return Reply(text=end.text, output=output, usage=end.usage, truncated=end.truncated, loop=end.loop)
    if isinstance(cause, LoopTerminatedError):
        raise SessionError(SessionErrorKind.LOOP_EXITED, cause=cause)
    if isinstance(end, TurnFailed):
        detail = safe_text(cause) if cause and end.reason is not TurnFailureReason.WORKFLOW_ERROR else end.detail
        by_provider = end.refused and end.reason is TurnFailureReason.MODEL_ERROR
        raise TurnFailedError(end.reason, f"{detail}. {_REFUSED}" if by_provider else detail, cause)
    discarded = isinstance(end, TurnInterrupted) and end.discarded_reply
    raise TurnInterruptedError(CommitError(CommitCancelReason.TURN_CANCELLED) if discarded else None)


def _output(rig: Rig | None, end: TurnDone) -> Any:
    definition = None if rig is None else find_loop(rig, end.loop)
    if rig is not None and definition is None and end.parent_call is None:
        definition = rig.loops[0]  # it has been renamed
    shape = None if definition is None or isinstance(definition, ForeignLoop) else shape_of(definition)
    try:
        if end.is_json:
            return value_of(end.text, shape if isinstance(definition, Workflow) else None)
        if isinstance(definition, Workflow):
            return end.text if shape is None else shape.convert(end.text)
        return None if shape is None else shape.parse(end.text)
    except ValueError as error:
        detail = f"the answer is from an earlier rig, and does not fit this one's output type ({error!s:.2000})"
        advice = "Its text is in history(). To ask again, use a new key"
        raise TurnFailedError(TurnFailureReason.INVALID_OUTPUT, f"{detail}. {advice}") from None
