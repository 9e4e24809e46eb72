"""Getting a command to a session wherever it is, and its outcome back.

If this runtime owns the session or can take it, the command goes straight to it. Otherwise it goes into the inbox, and
the sender follows the journal until `CommandApplied`. A command can be applied twice with no harm, so whenever its fate
is in doubt it is simply sent again.
"""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import trio

from .._base.interrupts import protected
from .._base.kinds import RejectReason, SessionErrorKind, StopReason
from .._jobs.site import Until
from .._journal.inputs import Positions, Progress
from .._journal.journals import Journals
from .._journal.mail import SessionCommand, decode_outcome, encode_command
from .._journal.status import details_of, status_of
from .._rig.definitions import hooks_for
from .._rig.limits import Limits
from .._session.checks import Checks
from .._session.open_session import OpenSession
from .._session.opening import Opening, build_deps
from .._session.reply import End
from .._session.screening import Screener, has_typed_text, screen_submit
from .._state.commands import Sent
from .._state.sizes import too_large, within
from ..command import Answer, Cancel, Complete, InterruptAll, Shutdown, Submit
from ..errors import (
    GuardError,
    JournalLeaseLostError,
    LeaseHeldError,
    LooprigError,
    NoOwnerError,
    SessionError,
    SessionNotFoundError,
    TurnRejectedError,
    find,
)
from ..event import CommandApplied, DurableEvent, SessionStopped
from ..protocols import SessionRow
from .feeds import Feed
from .sessions import Sessions
from .watcher import StoreWatcher

_FAULTS_IN_A_ROW = 2  # fewer than the crashes that would fail a turn which is running in that session
_CREATION_POLL_SECONDS = 0.02
_GONE = (SessionErrorKind.SESSION_CLOSING, SessionErrorKind.EVENT_CHANNEL_CLOSED, SessionErrorKind.SESSION_FAULTED)
_RESTORE = Opening(create=False, resume=True)


def is_ripe(row: SessionRow, now: float) -> bool:
    """Whether a session has no owner and something to do. One that only waits is left parked."""
    due = row.summary.due
    return row.holder is None and (row.has_mail or (due is not None and due <= now))


def _as_its_owner_takes_it(command: SessionCommand, row: SessionRow, *, needs_no_hooks: bool) -> SessionCommand:
    """Hold a command to the limits and hooks of the session's last owner, before it goes into the inbox."""
    owner = details_of(row)  # refuses a session in a newer format
    is_typed = isinstance(command, Submit) or (isinstance(command, Answer) and has_typed_text(command))
    hooks = "input" if owner.input_hooks and is_typed else None
    if owner.tool_hooks and isinstance(command, Complete):
        hooks = "tool"
    if hooks and not needs_no_hooks:
        advice = "Send this through one, or pass unscreened=True (or --unscreened) to let it lie in the store as it is"
        raise GuardError(f"session {row.id!r} has {hooks} hooks, which only a runtime with its rig can apply. {advice}")
    limits: dict[str, Any] = dict(owner.size_limits)
    return within(command, Limits(**limits))


class Restarts:
    """Counts the faults that one call has met. A session that faults each time is not restored for ever."""

    def __init__(self) -> None:
        self._faults = 0

    def allow(self, error: LooprigError) -> None:
        """Raise `error`, unless it only says that the session's owner has gone."""
        if isinstance(error, TurnRejectedError) and error.reason is RejectReason.SHUTTING_DOWN:
            return
        if not (isinstance(error, SessionError) and error.kind in _GONE):
            raise error
        self._faults += error.kind is SessionErrorKind.SESSION_FAULTED and not find(error, JournalLeaseLostError)
        if self._faults >= _FAULTS_IN_A_ROW:
            raise error


@protected
class Router:
    """Reaches any session of a store. With no `sessions` it cannot own one, and only posts and reads."""

    def __init__(self, journals: Journals, checks: Checks, watcher: StoreWatcher, sessions: Sessions | None) -> None:
        self.journals, self.checks, self.watcher, self.sessions = journals, checks, watcher, sessions
        self.rig = sessions.services.rig if sessions else None
        self._screens_input = bool(self.rig and hooks_for(self.rig, "on_input"))
        self._world, self._positions = journals.world, Positions(journals)

    def here(self, id: str) -> OpenSession | None:
        """The session, if it is open in this runtime."""
        supervisor = self.sessions.live.get(id) if self.sessions else None
        return (
            supervisor.session
            if supervisor and supervisor.opened.is_set() and not supervisor.lifecycle.closing
            else None
        )

    async def take(self, id: str, *, create: bool = False) -> OpenSession | None:
        """The session, opened here if need be, or `None` if somebody else has it."""
        if self.sessions is None:
            return None
        opening = partial(self.sessions.supervisor, id, Opening(create=create, resume=True))
        try:
            return self.here(id) or (await self.journals.ride_out(opening)).session
        except LooprigError as error:
            self.sessions.check_open()
            # While it opened, somebody shut it down, or this runtime was frozen and lost it again.
            was_stopped = isinstance(error, SessionError) and error.kind is SessionErrorKind.SESSION_CLOSING
            if isinstance(error, LeaseHeldError) or was_stopped or find(error, JournalLeaseLostError):
                return None
            raise

    async def row(self, id: str) -> SessionRow:
        return await self.journals.ride_out(partial(self.journals.row, id))

    async def send(
        self, id: str, command: SessionCommand, until: Until = Until.STORED, *, unscreened: bool = False
    ) -> tuple[Any, OpenSession | None]:
        """Send a command. Returns its outcome once that is stored, and the session if it was applied here."""
        first_sent, restarts = None, Restarts()
        if self.rig is not None and (refusal := too_large(command, self.rig.limits)) is not None:
            # Before hooks or a new session. But the limits of another owner, as during a deploy, may be larger.
            row = None if self.here(id) else await self.journals.bounded(self.journals.store.describe(id))
            if row is None or row.holder is None:
                raise refusal
        if self._screens_input and self.sessions is not None and isinstance(command, Submit):
            command = await screen_submit(id, self.sessions.services.rig, self.sessions.services.jobs, command)
        # A restore starts work at once, so what is meant to stop work waits for it in the inbox.
        stops_work = isinstance(command, InterruptAll | Cancel)
        while session := self.here(id) or (None if stops_work else await self._reach(id, command)):
            again, first_sent = first_sent, first_sent or Sent(session.hub.stored)
            try:
                return await session.send(command, until, again), session
            except LooprigError as error:
                await self._outlive(session, error, restarts)
        return await self._by_mail(id, command, first_sent, unscreened), None

    async def end_of(
        self,
        id: str,
        input_id: str,
        position: int | None = None,
        session: OpenSession | None = None,
        *,
        read_until: float | None = None,
    ) -> End | None:
        """Wait for the end of an input, whose record is at `position` and was last seen in `session`, if known.

        It keeps the session open, and takes it over whenever it has work and no owner. With `read_until` it only
        reads, and gives up at that time.
        """
        restarts, deadline = Restarts(), math.inf if read_until is None else read_until
        while True:
            if session := session or self.here(id):
                try:
                    with session.callers if read_until is None else nullcontext():
                        return await session.end_of(input_id, deadline)
                except SessionError as error:
                    if read_until is None:
                        await self._outlive(session, error, restarts)
                    session = None
                    continue
            row = await self.row(id)
            position = position or await self._positions.find(id, input_id, row.tip)
            await (progress := Progress(input_id, position)).read(self.journals, id, row.tip)
            if (
                progress.end is None
                and read_until is None
                and is_ripe(row, self._world.now())
                and (session := await self.take(id))
            ):
                continue
            if progress.end is None and trio.current_time() < deadline:
                with trio.move_on_at(deadline):
                    async with self.watcher.feed(id, row.tip) as feed:
                        await feed.wait_for(
                            progress.seen, progress.take, partial(self._resume, feed, read_until is None)
                        )
            return None if progress.end is None else End(progress.end)

    async def post(self, id: str, command: SessionCommand, sent: Sent) -> str:
        """Put a command into a session's inbox. Returns the command's id."""
        command_id, urgent = self._world.new_token(), isinstance(command, InterruptAll | Cancel | Shutdown)
        await self.journals.post(id, command_id, encode_command(command, sent), urgent=urgent)
        return command_id

    def resume_for_readers(self, feed: Feed) -> None:
        """Take over, for its subscribers, a session that has work and no owner, unless somebody has shut it down."""
        row, last = feed.row, feed.last
        if self.sessions is None or row is None or not is_ripe(row, self._world.now()) or not feed.subscriptions:
            return
        was_shut_down = isinstance(last, SessionStopped) and last.reason is StopReason.SHUTDOWN
        if not was_shut_down and not (row.setback and row.setback.retry_at > self._world.now()):
            self.sessions.start(feed.id, _RESTORE)

    async def _outlive(self, session: OpenSession, error: LooprigError, restarts: Restarts) -> None:
        """Wait until a session that has refused with `error` has stopped. Raises that if it says anything else."""
        assert self.sessions is not None
        restarts.allow(error)
        self.sessions.check_open()
        await session.lifecycle.stopped.wait()

    async def _resume(self, feed: Feed, may: bool) -> None:
        if may and feed.row is not None and is_ripe(feed.row, self._world.now()):
            await self.take(feed.id)

    async def _reach(self, id: str, command: SessionCommand) -> OpenSession | None:
        """Take a session, or else wait until it has an inbox: one that is just being created has an owner first."""
        await trio.lowlevel.checkpoint_if_cancelled()
        creates = isinstance(command, Submit)
        while (session := await self.take(id, create=creates)) is None and creates and self.sessions is not None:
            with suppress(SessionNotFoundError):
                await self.row(id)
                break
            await trio.sleep(_CREATION_POLL_SECONDS)
        return session

    async def _by_mail(self, id: str, command: SessionCommand, first_sent: Sent | None, unscreened: bool) -> Any:
        if isinstance(command, Answer | Complete) and self.sessions is not None:
            command = await self._screener(id, self.sessions).screened(command)
        row = await self.row(id)
        command = _as_its_owner_takes_it(command, row, needs_no_hooks=unscreened or self.sessions is not None)
        if isinstance(command, InterruptAll) and not (first_sent or status_of(row).unfinished):
            return False
        sent = Sent(first_sent.position if first_sent else row.tip)
        async with self.watcher.feed(id, row.tip) as feed:
            command_id = await self.post(id, command, sent)  # only now, so that its outcome cannot be missed
            feed.hear(row.tip)  # so that it looks again soon
            if row.holder is None:
                await self._take_over(id)

            def is_ours(event: DurableEvent) -> bool:
                return isinstance(event, CommandApplied) and event.command_id == command_id

            applied = await feed.wait_for(row.tip, is_ours, partial(self._take_over, id))
        assert isinstance(applied, CommandApplied)
        return decode_outcome(applied.outcome_json)

    def _screener(self, id: str, sessions: Sessions) -> Screener:
        services = sessions.services

        async def claim(command: SessionCommand) -> Any:
            return (await self.send(id, command))[0]

        return Screener(id, services.rig, services.jobs, claim, partial(build_deps, services, id, services.jobs))

    async def _take_over(self, id: str) -> None:
        if self.sessions is None:
            raise NoOwnerError(id)
        await self.take(id)
