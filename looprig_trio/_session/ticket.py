"""An accepted input, and its answer."""

from typing import Any

import attrs

from .._base.interrupts import protected
from .._base.kinds import CommitCancelReason, SessionErrorKind
from .._rig.definitions import Loop, shape_of
from ..command import Interrupt, Retry
from ..errors import CommitError, LooprigError, LoopTerminatedError, SessionError, TurnFailedError, TurnInterruptedError
from ..errors._base import describe
from ..event import TurnDone, TurnFailed, TurnInterrupted
from ..messages import Usage
from .callers import Callers
from .parts import Parts


@attrs.frozen(kw_only=True)
class Reply:
    """A turn's answer. `output` is of the loop's `output` type, if it has one, and otherwise `None`.

    `usage` includes the turn's children and hustles. It is `truncated` if the provider cut it short.
    """

    text: str
    output: Any = None
    usage: Usage = Usage()
    truncated: bool = False


@protected
class Ticket:
    """An input that is stored, and will be answered. `Session.submit` makes one."""

    def __init__(self, parts: Parts, callers: Callers, id: str) -> None:
        self._parts, self._callers, self._id = parts, callers, id
        self._loop_id = parts.host.state.inputs[id].accepted.loop_id

    @property
    def id(self) -> str:
        """The input's id, and that of the turn which it opens."""
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and (other._parts.host.id, other.id) == (self._parts.host.id, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Ticket {self.id!r}>"

    async def reply(self) -> Reply:
        """Wait for the answer. Cancelling only ends the wait.

        Raises `TurnFailedError` or `TurnInterruptedError`, or `SessionError` if the session stops first.
        """
        with self._callers:
            await self._ended()
            end = self._parts.host.state.end_of(self.id)
            if isinstance(end, TurnDone):
                return Reply(text=end.text, output=self._output(end.text), usage=end.usage, truncated=end.truncated)
            if isinstance(end, TurnFailed):
                raise self._failure(end)
            discarded = isinstance(end, TurnInterrupted) and end.discarded_reply
            raise TurnInterruptedError(CommitError(CommitCancelReason.TURN_CANCELLED) if discarded else None)

    async def cancel(self) -> None:
        """Withdraw the input, or interrupt its turn. Does nothing if it has ended.

        Raises `SessionError` if the session stops first. Cancelling ends the wait, and takes nothing back.
        """
        with self._callers:
            if self._parts.host.state.end_of(self.id) is None:
                self._parts.host.check_open()
                self._parts.loops.post(self._loop_id, Interrupt((self.id,)), priority=True)
            await self._ended()

    async def retry(self) -> None:
        """Continue a failed turn from its last step, with fresh limits. `reply()` then waits for it again.

        Raises `RetryError` if it did not fail, or if the loop has begun another turn since. After a cancellation
        the turn may or may not go on.
        """
        with self._callers:
            self._parts.host.check_open()
            await self._parts.loops.send(self._loop_id, Retry(self.id))
            await self._parts.hub.wait_stored()

    async def _ended(self) -> None:
        hub = self._parts.hub
        await hub.until(lambda: hub.has_ended(self.id))

    def _output(self, text: str) -> Any:
        definition = self._parts.loops.definition(self._parts.host.state.loops[self._loop_id])
        if not isinstance(definition, Loop) or (shape := shape_of(definition)) is None:
            return None
        try:
            return shape.parse(text)
        except ValueError:  # answered under an earlier rig, with another type
            return None

    def _failure(self, end: TurnFailed) -> LooprigError:
        cause = self._parts.loops.causes.get(end.turn_id)
        if isinstance(cause, LoopTerminatedError):
            return SessionError(SessionErrorKind.LOOP_EXITED, cause=cause)
        return TurnFailedError(end.reason, describe(cause) if cause else end.detail, cause)
