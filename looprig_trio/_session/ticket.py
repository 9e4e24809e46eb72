"""An accepted input, and its answer."""

from typing import Any

import attrs

from .._base.kinds import CommitCancelReason, SessionErrorKind
from .._rig.definitions import Loop
from .._state.fold import Input
from ..errors import (
    CommitError,
    LooprigError,
    LoopTerminatedError,
    SessionError,
    SessionStoppedError,
    TurnFailedError,
    TurnInterruptedError,
    find,
)
from ..errors._base import describe
from ..event import TurnDone, TurnFailed, TurnInterrupted
from ..messages import Usage
from .supervisor import Supervisor


@attrs.frozen(kw_only=True)
class Reply:
    """A turn's answer. `output` is of the loop's `output` type, if it has one, and otherwise `None`.

    `usage` includes the turn's children and hustles. It is `truncated` if the provider cut it short.
    """

    text: str
    output: Any = None
    usage: Usage = Usage()
    truncated: bool = False


class calling:
    """Marks the session as in use, and notes when a caller has been told what brought it down."""

    __slots__ = ("_session",)

    def __init__(self, session: Supervisor) -> None:
        self._session = session

    def __enter__(self) -> None:
        self._session.waiters += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._session
        session.waiters -= 1
        session.touch()
        if session.closing and (told := find(error, SessionError) or find(error, SessionStoppedError)):
            session.received.add(told.cause)


class Ticket:
    """An input that is stored, and will be answered. `Session.submit` makes one."""

    def __init__(self, session: Supervisor, input: Input) -> None:
        self._session, self._input = session, input

    @property
    def id(self) -> str:
        """The input's id, and that of the turn which it opens."""
        return self._input.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and (other._session.id, other.id) == (self._session.id, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Ticket {self.id!r}>"

    async def reply(self) -> Reply:
        """Wait for the answer, or raise `TurnFailedError` or `TurnInterruptedError`. Cancelling only ends the wait."""
        with calling(self._session):
            await self._ended()
            end = self._input.end
            if isinstance(end, TurnDone):
                return Reply(text=end.text, output=self._output(end.text), usage=end.usage, truncated=end.truncated)
            if isinstance(end, TurnFailed):
                raise self._failure(end)
            discarded = isinstance(end, TurnInterrupted) and end.discarded_reply
            raise TurnInterruptedError(CommitError(CommitCancelReason.TURN_CANCELLED) if discarded else None)

    async def cancel(self) -> None:
        """Withdraw the input, or interrupt its turn. Does nothing if it has ended."""
        with calling(self._session):
            if self._input.end is None:
                self._session.check_open()
                self._session.team.cancel(self._input.loop.id, [self.id])
            await self._ended()

    async def retry(self) -> None:
        """Continue a failed turn from its last step, with fresh limits. `reply()` then waits for it again.

        `RetryError` if it did not fail, or if the loop has begun another turn since.
        """
        with calling(self._session):
            self._session.check_open()
            await self._session.team.retry(self._input)
            await self._session.hub.wait_stored()

    async def _ended(self) -> None:
        await self._session.hub.until(lambda: self._session.team.has_ended(self._input))

    def _output(self, text: str) -> Any:
        definition = self._session.team.definition(self._input.loop)
        if not isinstance(definition, Loop) or definition._shape is None:
            return None
        try:
            return definition._shape.parse(text)
        except ValueError:  # answered under an earlier rig, with another type
            return None

    def _failure(self, end: TurnFailed) -> LooprigError:
        cause = self._session.team.causes.get(end.turn_id)
        if isinstance(cause, LoopTerminatedError):
            return SessionError(SessionErrorKind.LOOP_EXITED, cause=cause)
        return TurnFailedError(end.reason, describe(cause) if cause else end.detail, cause)
