"""An accepted input, and its answer."""

from typing import Any, Protocol

import attrs

from .._base.interrupts import protected
from .._base.kinds import CommitCancelReason, SessionErrorKind, TurnFailureReason
from .._jobs.host import Host
from .._journal.inputs import Progress
from .._journal.journals import Journals
from .._rig.definitions import Loop, Rig, find_loop, shape_of
from .._state.data import Ending
from ..command import Cancel, Retry
from ..errors import CommitError, LoopTerminatedError, SessionError, TurnFailedError, TurnInterruptedError
from ..errors._base import safe_text
from ..event import InputCancelled, TurnDone, TurnFailed, TurnInterrupted
from ..messages import Usage
from .callers import Callers
from .desk import Desk
from .loops import Loops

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


class Issuer(Protocol):
    """What stands behind a ticket: a live session, or a ref."""

    session_id: str

    async def reply(self, input_id: str) -> Reply: ...
    async def cancel(self, input_id: str) -> None: ...
    async def retry(self, input_id: str) -> None: ...


@protected
class Ticket:
    """An input that is stored, and will be answered. `submit` makes one."""

    def __init__(self, issuer: Issuer, id: str) -> None:
        self._issuer, self._id = issuer, id

    @property
    def id(self) -> str:
        """The input's id, and that of the turn which it opens."""
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and (other._issuer.session_id, other.id) == (self._issuer.session_id, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Ticket {self.id!r}>"

    async def reply(self) -> Reply:
        """Wait for the answer. Cancelling only ends the wait.

        Raises `TurnFailedError` or `TurnInterruptedError`. A `Session`'s ticket raises `SessionError` if the session
        stops first, where a ref's goes on waiting.
        """
        return await self._issuer.reply(self.id)

    async def cancel(self) -> None:
        """Withdraw the input, or interrupt its turn. Cancelling this ends the wait, and takes nothing back.

        If its turn has failed at the model or a guard, the model sees a note in its place from now on, so that an
        input which is refused does not fail every later turn. Otherwise an input that has ended stays as it is.
        """
        await self._issuer.cancel(self.id)

    async def retry(self) -> None:
        """Continue a failed turn from its last step, with fresh limits. `reply()` then waits for it again.

        Raises `RetryError` if it did not fail, or if the loop has begun another turn since. After a cancellation
        the turn may or may not go on.
        """
        await self._issuer.retry(self.id)


@protected
class Tickets:
    """The issuer of a live session's tickets."""

    def __init__(self, host: Host, loops: Loops, desk: Desk, journals: Journals, callers: Callers) -> None:
        self._host, self._loops, self._desk, self._journals, self._callers = host, loops, desk, journals, callers
        self.session_id = host.id

    async def reply(self, input_id: str) -> Reply:
        hub, state = self._host.hub, self._host.state
        with self._callers:
            await hub.until(lambda: hub.has_ended(input_id))
            if (end := state.end_of(input_id)) is None:
                progress = Progress(input_id, state.archived[input_id])
                await progress.read(self._journals, self.session_id, hub.stored)
                end = progress.end
            assert end is not None
            return reply_of(end, self._host.rig, self._loops.causes.get(getattr(end, "turn_id", "")))

    async def cancel(self, input_id: str) -> None:
        hub, end = self._host.hub, self._host.state.end_of(input_id)
        with self._callers:
            can_drop = isinstance(end, TurnFailed) and not self._host.closing
            if can_drop or (end is None and input_id not in self._host.state.archived):
                await self._desk.apply(Cancel(input_id))
                await hub.wait_stored()
            await hub.until(lambda: hub.has_ended(input_id))

    async def retry(self, input_id: str) -> None:
        with self._callers:
            await self._desk.apply(Retry(input_id))
            await self._host.hub.wait_stored()


def reply_of(end: Ending | InputCancelled, rig: Rig | None, cause: BaseException | None = None) -> Reply:
    """Or raise what the caller gets in its place."""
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
