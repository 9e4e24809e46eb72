"""Getting a command to a session wherever it is, and its outcome back.

If this runtime owns the session or can take it, the command goes straight to its desk. Otherwise it goes into the
inbox, and the sender follows the journal until `CommandApplied`. A command can be applied twice with no harm, so
whenever its fate is in doubt it is simply sent again.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio

from .._base.clock import wall_time
from .._base.interrupts import protected
from .._base.kinds import RejectReason, SessionErrorKind, StopReason
from .._journal.inputs import Positions
from .._journal.journals import Journals
from .._journal.mail import Sent, SessionCommand, decode_outcome, encode_command
from .._journal.status import SessionStatus, status_of
from .._session.checks import Checks
from .._session.opening import Opening, build_deps
from .._session.screening import Screener, has_typed_text
from .._session.supervisor import Supervisor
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
from .exchange import Exchange
from .feeds import Feed
from .sessions import Sessions

_FAULTS_IN_A_ROW = 2  # fewer than the crashes that would fail a turn which is running in that session
_CREATION_POLL_SECONDS = 0.02
_GONE = (SessionErrorKind.SESSION_CLOSING, SessionErrorKind.EVENT_CHANNEL_CLOSED, SessionErrorKind.SESSION_FAULTED)
_RESTORE = Opening(create=False, resume=True)


def is_ripe(row: SessionRow) -> bool:
    """Whether it has no owner and something to do. One that only waits is left parked, however many wait with it."""
    due = row.summary.due
    return row.holder is None and (row.has_mail or (due is not None and due <= wall_time()))


def _hooks_that_see(command: SessionCommand, status: SessionStatus) -> str | None:
    if status.input_hooks and (
        isinstance(command, Submit) or (isinstance(command, Answer) and has_typed_text(command))
    ):
        return "input"
    return "tool" if status.tool_hooks and isinstance(command, Complete) else None


class Restarts:
    """Counts the faults that one call has met. A session that faults each time is not restored for ever."""

    def __init__(self) -> None:
        self._faults = 0

    def allow(self, error: LooprigError) -> None:
        """Raises `error`, unless it only says that the session's owner has gone."""
        if isinstance(error, TurnRejectedError) and error.reason is RejectReason.SHUTTING_DOWN:
            return
        if not (isinstance(error, SessionError) and error.kind in _GONE):
            raise error
        self._faults += error.kind is SessionErrorKind.SESSION_FAULTED and not find(error, JournalLeaseLostError)
        if self._faults >= _FAULTS_IN_A_ROW:
            raise error


@protected
class Router:
    """With no `sessions` it cannot own any, and only posts."""

    def __init__(self, journals: Journals, checks: Checks, exchange: Exchange, sessions: Sessions | None) -> None:
        self.journals, self.checks, self.exchange, self.sessions = journals, checks, exchange, sessions
        self.positions = Positions(journals)

    def here(self, id: str) -> Supervisor | None:
        """The session, if it is open in this runtime."""
        supervisor = self.sessions.live.get(id) if self.sessions else None
        return supervisor if supervisor and supervisor.opened.is_set() and not supervisor.closing else None

    async def take(self, id: str, *, create: bool = False) -> Supervisor | None:
        """The session, opened here if need be, or `None` if somebody else has it."""
        if self.sessions is None:
            return None
        opening = partial(self.sessions.supervisor, id, Opening(create=create, resume=True))
        try:
            return self.here(id) or await self.journals.ride_out(opening)
        except LooprigError as error:
            self.sessions.check_open()
            # While it opened, somebody shut it down, or this runtime was frozen and lost it again.
            was_stopped = isinstance(error, SessionError) and error.kind is SessionErrorKind.SESSION_CLOSING
            if isinstance(error, LeaseHeldError) or was_stopped or find(error, JournalLeaseLostError):
                return None
            raise

    async def row(self, id: str) -> SessionRow:
        return await self.journals.ride_out(partial(self.journals.row, id))

    async def send(self, id: str, command: SessionCommand, *, unscreened: bool = False) -> Any:
        """Returns the command's outcome once that is stored. With no rig, only `unscreened` gets it past hooks."""
        await trio.lowlevel.checkpoint_if_cancelled()
        first_sent, restarts = None, Restarts()
        # A restore starts work at once, so what is meant to stop work waits for it in the inbox.
        stops_work = isinstance(command, InterruptAll | Cancel)
        while True:
            supervisor = self.here(id) or (None if stops_work else await self._reach(id, command))
            if supervisor is None or supervisor.parts is None:
                return await self._by_mail(id, command, first_sent, unscreened)
            again, first_sent = first_sent, first_sent or Sent(supervisor.parts.hub.stored)
            try:
                with supervisor.callers:
                    outcome = await supervisor.parts.desk.apply(command, again)
                    await supervisor.parts.hub.wait_stored()
                    return outcome
            except LooprigError as error:
                restarts.allow(error)
            await self.wait_until_stopped(supervisor)

    async def wait_until_stopped(self, supervisor: Supervisor) -> None:
        assert self.sessions is not None
        self.sessions.check_open()
        await supervisor.stopped.wait()

    async def wait_for(self, id: str, after: int, tip: int, wanted: Callable[[DurableEvent], bool]) -> DurableEvent:
        """Follow the journal, and take the session over whenever it has work and no owner."""
        async with self.exchange.feed(id, tip) as feed:

            async def when_free() -> None:
                if self.sessions is not None and feed.row is not None and is_ripe(feed.row):
                    await self.take(id)

            return await feed.wait_for(after, wanted, when_free)

    async def post(self, id: str, command: SessionCommand, sent: Sent) -> str:
        """Returns the command's id, once it is in the inbox."""
        command_id, urgent = os.urandom(12).hex(), isinstance(command, InterruptAll | Cancel | Shutdown)
        await self.journals.post(id, command_id, encode_command(command, sent), urgent=urgent)
        return command_id

    def resume_for_readers(self, feed: Feed) -> None:
        """A subscriber takes over a session that has work and no owner, unless somebody has shut it down."""
        row, last = feed.row, feed.last
        if self.sessions is None or row is None or not is_ripe(row) or not feed.subscriptions:
            return
        was_shut_down = isinstance(last, SessionStopped) and last.reason is StopReason.SHUTDOWN
        if not was_shut_down and not (row.setback and row.setback.retry_at > wall_time()):
            self.sessions.start(feed.id, _RESTORE)

    async def _reach(self, id: str, command: SessionCommand) -> Supervisor | None:
        """A session that somebody else is just creating has an owner before it has an inbox."""
        creates = isinstance(command, Submit)
        while (supervisor := await self.take(id, create=creates)) is None and creates and self.sessions is not None:
            with suppress(SessionNotFoundError):
                await self.row(id)
                break
            await trio.sleep(_CREATION_POLL_SECONDS)
        return supervisor

    async def _by_mail(self, id: str, command: SessionCommand, first_sent: Sent | None, unscreened: bool) -> Any:
        if isinstance(command, Answer | Complete) and self.sessions is not None:
            if (screened := await self._screener(id, self.sessions).screened(command)) is None:
                return None
            command = screened
        row = await self.row(id)
        status = status_of(row)  # refuses a session in a newer format
        if self.sessions is None and not unscreened and (which := _hooks_that_see(command, status)):
            advice = (
                "Send this through one, or pass unscreened=True (or --unscreened) to let it lie in the store as it is"
            )
            raise GuardError(f"session {id!r} has {which} hooks, which only a runtime with its rig can apply. {advice}")
        if isinstance(command, InterruptAll) and not (status.unfinished or first_sent):
            return False
        sent = Sent(first_sent.position if first_sent else row.tip)
        async with self.exchange.feed(id, row.tip) as feed:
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
        services, jobs = sessions.services, self.checks.jobs
        assert jobs is not None
        return Screener(id, services.rig, jobs, partial(self.send, id), partial(build_deps, services, id, jobs))

    async def _take_over(self, id: str) -> None:
        if self.sessions is None:
            raise NoOwnerError(id)
        await self.take(id)
