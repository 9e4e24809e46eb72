"""Getting a command to a session wherever it is, and its outcome back.

If this runtime owns the session or can take it, the command goes straight to it. Otherwise it goes into the inbox, and
the sender follows the journal until `CommandApplied`. A command can be applied twice with no harm, so whenever its fate
is in doubt it is simply sent again.
"""

import math
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import attrs
import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._jobs.reply import End
from .._jobs.site import Until
from .._journal.inputs import Positions, read_progress
from .._journal.journals import Journals
from .._journal.mail import SessionCommand, Stop, decode_outcome
from .._journal.reader import Reader
from .._journal.replay import restore
from .._journal.status import details_of, status_of, values_of
from .._rig.definitions import hooks_for
from .._rig.limits import Limits
from .._session.checks import Checks
from .._session.deps import Deps, UserCode
from .._session.open_session import OpenSession
from .._session.opening import RESTORE, Opening, check_rig, is_anothers
from .._session.screening import Screener, has_typed_text, screen_submit
from .._state.children import work_under
from .._state.commands import PutOff, Sent
from .._state.names import loops_called, only_one
from .._state.sizes import too_large, within
from .._state.waits import put_off
from ..command import Answer, Claim, Complete, Dismiss, InterruptAll, Retry, Schedule, SetValues, Submit, Unschedule
from ..errors import (
    GuardError,
    InboxFullError,
    JournalLeaseLostError,
    LeaseHeldError,
    LooprigError,
    NoOwnerError,
    OtherRigError,
    ReplayDecodeError,
    SessionError,
    SessionNotFoundError,
    find,
)
from ..event import CommandApplied, DurableEvent, SessionStopped
from ..protocols import SessionRow
from .delivery import Delivery, Place, explain_doubt, is_neglected
from .feeds import Chore, Feed
from .passed_over import strangers_loop
from .sessions import Sessions
from .watcher import StoreWatcher

FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.02, 0.5
_CREATE = Opening(create=True, resume=True)
_Creating = Submit | SetValues | Schedule


def _check_hooks(command: SessionCommand, row: SessionRow) -> None:
    """Refuse what the hooks of the session's last owner have to see, before it goes into the inbox."""
    owner = details_of(row)
    is_typed = isinstance(command, Submit | Schedule) or (isinstance(command, Answer) and has_typed_text(command))
    hooks = "input" if owner.input_hooks and is_typed else None
    if owner.tool_hooks and isinstance(command, Complete):
        hooks = "tool"
    if hooks and not getattr(command, "screened", False):
        name = f", {row.summary.rig!r}," if row.summary.rig else ""
        problem = f"session {row.id!r} has {hooks} hooks, which only a program with its rig{name} can apply"
        advice = "Give connect that rig and its deps (--rig, --deps), or pass unscreened=True (--unscreened)"
        raise GuardError(f"{problem}. {advice} to store this as it is")


@protected
class Router:
    """Reaches any session of a store. With no `sessions` it cannot own one, and only posts and reads.

    With `code` it applies that rig's hooks to what it sends to that rig's sessions.
    """

    def __init__(
        self,
        journals: Journals,
        checks: Checks,
        watcher: StoreWatcher,
        sessions: Sessions | None = None,
        code: UserCode | None = None,
    ) -> None:
        self.journals, self.checks, self.watcher, self.sessions = journals, checks, watcher, sessions
        self._code = (
            UserCode(sessions.services.rig, sessions.services.deps, sessions.services.jobs) if sessions else code
        )
        self.rig = self._code.rig if self._code else None
        self._screens_input = bool(self.rig and hooks_for(self.rig, "on_input"))
        self._now, self._positions = journals.world.now, Positions(journals)

    def here(self, id: str) -> OpenSession | None:
        """The session, if it is open in this runtime, and cannot have moved on under another owner."""
        supervisor = self.sessions.live.get(id) if self.sessions else None
        if supervisor is None or not supervisor.opened.is_set() or supervisor.lifecycle.closing:
            return None
        # After a long freeze or outage it may have. It would refuse the tickets and gates that it does not know.
        return supervisor.session if trio.current_time() < supervisor.services.leases.live_until else None

    async def take(self, id: str, *, create: bool = False, to_stop: bool = False) -> OpenSession | None:
        """The session, opened here if need be, or `None` if somebody else has it.

        With `to_stop` it returns once the session takes Stops from its inbox, which may be before it has opened.
        """
        if self.sessions is None:
            return None
        opening = partial(self.sessions.supervisor, id, _CREATE if create else RESTORE, to_stop=to_stop)
        try:
            session = self.here(id) or (await self.journals.ride_out(opening)).session
            return session if trio.current_time() < self.sessions.services.leases.live_until else None
        except LooprigError as error:
            self.sessions.check_open()
            # While it opened, somebody shut it down, or this runtime was frozen and lost it again.
            was_stopped = isinstance(error, SessionError) and error.kind is SessionErrorKind.SESSION_CLOSING
            if isinstance(error, LeaseHeldError) or was_stopped or find(error, JournalLeaseLostError):
                return None
            raise

    async def send(
        self, id: str, command: SessionCommand, until: Until = Until.STORED, *, unscreened: bool = False
    ) -> tuple[Any, str | None, OpenSession | None]:
        """Send a command. Returns its outcome once that is stored, the incarnation, and the session if it is here."""
        as_given, delivery = command, Delivery()
        try:
            if self.rig is not None and (refusal := too_large(command, self.rig.limits)) is not None:
                await self._refuse_unless_owned_elsewhere(id, refusal)
            if self._screens_input and self._code is not None and isinstance(command, Submit | Schedule):
                command = await screen_submit(id, self._code.rig, self._code.jobs, command, await self._values(id))
            while True:
                # Opening takes time, after which work starts and waits expire. A command that stops work or ends a
                # wait goes into the inbox first, which is applied before either.
                creates = isinstance(command, _Creating) and self.sessions is not None and not delivery.in_doubt
                session = self.here(id)
                if session is None and isinstance(command, _Creating | Retry | Dismiss | Unschedule):
                    session = await self._reach(id, creates=creates)
                if session is None:
                    try:
                        return *await self._by_mail(id, command, delivery, unscreened), None
                    except SessionNotFoundError:
                        if creates and not delivery.in_doubt:  # it was deleted just now
                            continue
                        raise
                    except (InboxFullError, ReplayDecodeError):
                        # Opening it empties its inbox, and mends a summary that is damaged.
                        if not delivery.in_doubt and await self.take(id):
                            continue
                        raise
                incarnation = session.state.incarnation
                again = delivery.goes_to(id, incarnation, session.hub.stored)
                try:
                    return await session.send(command, until, again), incarnation, session
                except LooprigError as error:
                    self._outlive(delivery, error)
        except Exception as error:
            if delivery.in_doubt:
                explain_doubt(error)
            if delivery.in_doubt or not isinstance(error, OtherRigError):
                raise
        with_no_rig = Router(self.journals, self.checks, self.watcher)
        return await with_no_rig.send(id, as_given, until, unscreened=unscreened)

    async def _check_rig(self, row: SessionRow) -> None:
        """Raise `OtherRigError` unless a session is this rig's. One that has none yet goes to a runtime that asks."""
        check_rig(self.rig, row)
        if self.rig is not None and row.summary.rig is None and self.sessions is None:
            first = await self.journals.ride_out(partial(strangers_loop, self.journals, self.rig, row))
            if first is not None:
                raise OtherRigError(row.id, first)

    async def _refuse_unless_owned_elsewhere(self, id: str, refusal: LooprigError) -> None:
        """Refuse what is too large before any hook or new session. But another owner's limits may be larger."""
        with suppress(SessionNotFoundError):
            if not self.here(id):
                await self._check_rig(row := await Reader(self.journals, id).row())
                if row.holder is not None:
                    return
        raise refusal

    async def end_of(
        self,
        id: str,
        input_id: str,
        place: Place | None = None,
        session: OpenSession | None = None,
        *,
        read_until: float | None = None,
    ) -> End | None:
        """Wait for the end of an input, whose record is at `place` and was last seen in `session`, if known.

        It keeps the session open, and takes it over whenever it has work and no owner. With `read_until` it only
        reads, and gives up at that time.
        """
        delivery, deadline = None, math.inf if read_until is None else read_until
        incarnation, position = place or (None, 0)
        while True:
            session = session or self.here(id)
            # The store says which is right, if this is another session of the same id, or one that lacks the input.
            if session and incarnation in (session.state.incarnation, None) and position <= session.state.seq:
                try:
                    with session.callers if read_until is None else nullcontext():
                        return await session.end_of(input_id, deadline)
                except SessionError as error:
                    if read_until is None:
                        self._outlive(delivery := delivery or Delivery(), error)
                        await session.lifecycle.stopped.wait()
                    accepted = session.state.position_of(input_id) or 0
                    position = accepted if accepted <= session.hub.stored else 0
                    incarnation, session = session.state.incarnation, None
                    continue
            reader = Reader(self.journals, id, incarnation)
            row = await reader.row()
            position = position or await reader.read(partial(self._positions.find, id, input_id, row.tip))
            incarnation, tip = reader.incarnation, max(row.tip, position)
            progress = await reader.read(partial(read_progress, self.journals, id, input_id, position, tip))
            takes_over = progress.end is None and read_until is None
            if takes_over and self._is_ripe(row) and (session := await self.take(id)):
                continue
            if progress.end is None and trio.current_time() < deadline:
                resume = Chore(self._is_ripe, lambda row: self.take(row.id))
                with trio.move_on_at(deadline):
                    async with self.watcher.feed(reader, progress.seen) as feed:
                        await feed.wait_for(progress.seen - 1, progress.take, resume if takes_over else None)
            return None if progress.end is None else End(progress.end, is_anothers=is_anothers(self.rig, row))

    async def post(self, id: str, command: SessionCommand, delivery: Delivery) -> str:
        """Put a command into a session's inbox. Returns the command's id."""
        command_id = await delivery.post(self.journals, id, command)
        if self.sessions is not None:
            self.sessions.has_mail(id)
        return command_id

    def resume_for_readers(self, feed: Feed) -> None:
        """Take over, for its subscribers, a session that has work and no owner, unless somebody has shut it down."""
        row, last = feed.row, feed.last
        if self.sessions is None or row is None or not self._is_ripe(row) or not feed.subscriptions:
            return
        if row.summary.rig is None:  # only looking at a session from before format 3 must not make it this rig's
            return
        was_shut_down = isinstance(last, SessionStopped) and last.reason is StopReason.SHUTDOWN
        if not was_shut_down and not (row.setback and row.setback.retry_at > self._now()):
            self.sessions.start(row.id, RESTORE)

    def _is_ripe(self, row: SessionRow) -> bool:
        """Whether a session has no owner and something to do. One that only waits is left parked."""
        due = row.summary.due
        is_due = row.holder is None and (row.has_mail or (due is not None and due <= self._now()))
        return is_due and not (self.sessions and self.sessions.passed_over.has(row))

    def _outlive(self, delivery: Delivery, error: LooprigError) -> None:
        """Go on after a session here has refused with `error`, if that only says that it is stopping."""
        assert self.sessions is not None
        delivery.outlives(error)
        self.sessions.check_open()

    async def _reach(self, id: str, *, creates: bool) -> OpenSession | None:
        """Take a session, or else wait until it has an inbox: one that is just being created has an owner first."""
        await trio.lowlevel.checkpoint_if_cancelled()
        pause = FIRST_POLL_SECONDS
        while (session := await self.take(id, create=creates)) is None and creates:
            with suppress(SessionNotFoundError):
                await Reader(self.journals, id).row()
                break
            await trio.sleep(pause)
            pause = min(2 * pause, LONGEST_POLL_SECONDS)  # its creator may be in a slow `deps`, or dead
        return session

    async def _by_mail(
        self, id: str, command: SessionCommand, delivery: Delivery, unscreened: bool
    ) -> tuple[Any, str | None]:
        is_stop = isinstance(command, Stop)
        if self.sessions is not None and not is_stop:
            self.sessions.check_open()
        if isinstance(command, Answer | Complete) and self._code is not None:
            command = await self._screener(id, self._code).screened(command)
        row = await (reader := Reader(self.journals, id)).row()
        if not delivery.in_doubt:
            await self._check_rig(row)
        limits: dict[str, Any] = dict(details_of(row).size_limits)  # refuses a session in a newer format
        if self.sessions is None and not unscreened:
            _check_hooks(command, row)
        command = within(command, self.rig.limits if self.rig and row.holder is None else Limits(**limits))
        is_repeat = delivery.goes_to(id, reader.incarnation, row.tip) is not None
        if isinstance(command, InterruptAll) and not (is_repeat or await self._may_stop_any(reader, row, command)):
            return False, reader.incarnation

        def is_ours(event: DurableEvent) -> bool:
            return isinstance(event, CommandApplied) and event.command_id == command_id

        async def see_to_it(row: SessionRow) -> None:
            if not row.has_mail:
                delivery.was_lost(id)
                await self.post(id, command, delivery)
            if row.holder is None and self.sessions is None:
                raise NoOwnerError(id)
            if row.holder is None:
                await self.take(id, to_stop=is_stop)

        async with self.watcher.feed(reader, row.tip) as feed:
            command_id = await self.post(id, command, delivery)  # only now, so that its outcome cannot be missed
            feed.look_again()
            await see_to_it(attrs.evolve(row, has_mail=True))
            applied = await feed.wait_for(row.tip, is_ours, Chore(is_neglected, see_to_it))
        assert isinstance(applied, CommandApplied)
        return decode_outcome(applied.outcome_json), reader.incarnation

    async def _may_stop_any(self, reader: Reader, row: SessionRow, command: InterruptAll) -> bool:
        """Whether an interrupt is worth posting. A bad `loop` is refused here, if no owner is going to see to that."""
        is_unfinished, name = status_of(row).unfinished, command.loop
        if name is None or (is_unfinished and (row.holder or self.sessions)):
            return is_unfinished
        state, _ = await reader.read(partial(restore, self.journals, row.id, row.tip))
        at_work = [id for id in loops_called(state, self.rig, name) if work_under(state, id, row.tip)]
        return only_one(at_work, name) is not None

    async def _values(self, id: str) -> dict[str, str]:
        """A session's values, for hooks that run outside it."""
        if (session := self.here(id)) is not None:
            return session.hub.values
        with suppress(SessionNotFoundError):
            await self._check_rig(row := await self.journals.ride_out(partial(self.journals.row, id, entries=True)))
            return values_of(row)
        return {}

    def _screener(self, id: str, code: UserCode) -> Screener:
        async def claim(command: Claim) -> Any:
            await self._check_rig(await (reader := Reader(self.journals, id)).row())
            sent = Sent(0, self._now())
            with suppress(NoOwnerError):
                return (await self.send(id, command))[0]
            # The claim waits in the inbox, and the journal says what its owner will make of it.
            state, _ = await reader.read(partial(restore, self.journals, id, (await reader.row()).tip))
            _, outcome = put_off(state, PutOff(command.id, 0, command.digest), sent, code.rig.limits)
            if isinstance(outcome, LooprigError):
                raise outcome
            return outcome

        async def get_deps() -> Any:
            session = self.here(id)
            return session.env.deps if session else await Deps(code, id).get()

        return Screener(id, code.rig, code.jobs, claim, get_deps, partial(self._values, id), self.sessions is None)
