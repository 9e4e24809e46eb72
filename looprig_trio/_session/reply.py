"""An input's end, and the reply or the error that its sender gets for it."""

from typing import Any, NamedTuple

import attrs

from .._base.kinds import CommitCancelReason, SessionErrorKind, TurnFailureReason
from .._rig.definitions import Loop, Rig, find_loop, shape_of
from .._state.data import Ending
from ..errors import CommitError, LoopTerminatedError, SessionError, TurnFailedError, TurnInterruptedError
from ..errors._base import safe_text
from ..event import InputCancelled, TurnDone, TurnFailed, TurnInterrupted
from ..messages import Usage

_REFUSED = "Later turns may fail the same way, until you cancel the ticket of the first input that did."


@attrs.frozen(kw_only=True)
class Reply:
    """A turn's answer. `output` is of the loop's `output` type, if it has one, and otherwise `None`.

    `usage` includes the turn's children and hustles. It is `truncated` if the provider cut it short. `loop`
    names the definition that answered, which after a handoff is not the one that was asked.
    """

    text: str
    output: Any = None
    usage: Usage = Usage()
    truncated: bool = False
    loop: str = attrs.field(default="", eq=False)


class End(NamedTuple):
    """The record that ended an input, and the error behind a failure if this process has it."""

    event: Ending | InputCancelled
    cause: BaseException | None = None


def reply_of(ended: End | None, rig: Rig | None) -> Reply:
    """The reply for an input's end. Raises what the caller gets in its place."""
    assert ended is not None  # only a wait with a deadline has none
    end, cause = ended
    if isinstance(end, TurnDone):
        output = None if rig is None else _output(rig, end)
        return Reply(text=end.text, output=output, usage=end.usage, truncated=end.truncated, loop=end.loop)
    if isinstance(cause, LoopTerminatedError):
        raise SessionError(SessionErrorKind.LOOP_EXITED, cause=cause)
    if isinstance(end, TurnFailed):
        detail = safe_text(cause) if cause else end.detail
        raise TurnFailedError(end.reason, f"{detail}. {_REFUSED}" if end.refused else detail, cause)
    discarded = isinstance(end, TurnInterrupted) and end.discarded_reply
    raise TurnInterruptedError(CommitError(CommitCancelReason.TURN_CANCELLED) if discarded else None)


def _output(rig: Rig, end: TurnDone) -> Any:
    definition = find_loop(rig, end.loop) or rig.loops[0]  # the first loop may have been renamed
    if not isinstance(definition, Loop) or (shape := shape_of(definition)) is None:
        return None
    try:
        return shape.parse(end.text)
    except ValueError as error:
        detail = f"the answer is from an earlier rig, and does not fit this one's output type ({error!s:.2000})"
        advice = "Its text is in history(). To ask again, use a new key"
        raise TurnFailedError(TurnFailureReason.INVALID_OUTPUT, f"{detail}. {advice}") from None
