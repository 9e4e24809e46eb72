"""What the sender of one command knows of it, while it tries one owner after another."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from .._base.kinds import RejectReason, SessionErrorKind
from .._journal.journals import Journals
from .._journal.mail import SessionCommand, Stop, encode_command
from .._journal.reader import records_lost
from .._state.commands import Sent
from ..errors import (
    BlobUnavailableError,
    InboxFullError,
    JournalLeaseLostError,
    LooprigError,
    ReplayReadError,
    SessionError,
    SessionNotFoundError,
    StoreError,
    TurnRejectedError,
    find,
)
from ..protocols import SessionRow

_FAULTS_IN_A_ROW = 2  # fewer than the crashes that would fail a turn which is running in that session
_MOST_LOSSES = 3
_STORE_TROUBLE = StoreError, ReplayReadError, BlobUnavailableError
_GONE = (SessionErrorKind.SESSION_CLOSING, SessionErrorKind.EVENT_CHANNEL_CLOSED, SessionErrorKind.SESSION_FAULTED)


class Place(NamedTuple):
    """Where an input's record is."""

    incarnation: str | None
    position: int


class Delivery:
    """One call's tries. It was first `sent` at that place, and is `in_doubt` once a try may have taken effect."""

    sent: Sent | None = None
    in_doubt = False
    _faults = _losses = 0
    _command_id: str | None = None

    def goes_to(self, id: str, incarnation: str | None, position: int) -> Sent | None:
        """Begin a try, at a journal that ends at `position`. Returns where it was sent before, if it was."""
        if self.sent is not None and self.sent.incarnation == incarnation:
            return self.sent
        if self.in_doubt:  # it may have run in the session that is gone, and must not run in this one too
            raise SessionNotFoundError(id)
        self.sent = Sent(position, None, incarnation)
        return None

    def outlives(self, error: LooprigError) -> None:
        """Raise `error`, unless it only says that the owner has gone. One that faults each time is given up."""
        if isinstance(error, TurnRejectedError) and error.reason is RejectReason.SHUTTING_DOWN:
            return
        if not (isinstance(error, SessionError) and error.kind in _GONE):
            raise error
        self.in_doubt |= error.kind is not SessionErrorKind.SESSION_CLOSING
        self._faults += error.kind is SessionErrorKind.SESSION_FAULTED and not find(error, JournalLeaseLostError)
        if self._faults >= _FAULTS_IN_A_ROW:
            raise error

    def was_lost(self, id: str) -> None:
        """Note that the command is neither in the inbox nor applied. It is then posted again, but not for ever."""
        self._losses += 1
        if self._losses > _MOST_LOSSES:
            raise records_lost(id, passing=False)

    async def post(self, journals: Journals, id: str, command: SessionCommand) -> str:
        """Put the command into a session's inbox, under the same id each time, and return that."""
        command_id = self._command_id = self._command_id or journals.world.new_token()
        data, urgent = encode_command(command, self.sent or Sent(0)), isinstance(command, Stop)
        post = partial(journals.store.post, id, command_id, data, urgent=urgent)
        await self.write(journals, lambda: journals.bounded(post(), writes=True))
        return command_id

    async def write(self, journals: Journals, write: Callable[[], Awaitable[object]]) -> None:
        """Make a write that may be repeated, and wait out the store's trouble."""

        async def attempt() -> None:
            try:
                await write()
            except StoreError as error:
                self.in_doubt |= error.uncertain
                raise

        await journals.ride_out(attempt, repeatable=True)
        self.in_doubt = True


def is_neglected(row: SessionRow) -> bool:
    """Whether a command that has not been applied needs its sender: it has no owner to read it, or is not there."""
    return row.holder is None or not row.has_mail


def explain_doubt(error: Exception) -> None:
    """Keep an error from passing for a refusal, when it ends the call of a command that may take effect all the same.

    The store's trouble is raised again as an `uncertain` `StoreError`, and an error of the user's own gets a note.
    """
    trouble = find(error, StoreError)
    if isinstance(error, InboxFullError) or (trouble and isinstance(error, _STORE_TROUBLE)):
        problem = f"the command may still take effect, and its outcome is not known: {error}"
        raise StoreError(problem, error, uncertain=True, passing=trouble.passing if trouble else True) from error
    if not isinstance(error, LooprigError):
        error.add_note("The command may still take effect, once the session opens.")
