"""The sessions that one runtime owns: a supervisor for each, until it has stopped."""

import contextvars
import traceback
from collections.abc import Callable

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._session.handle import Session
from .._session.opening import Opening, taken
from .._session.services import Services
from .._session.supervisor import Supervisor
from ..errors import LeaseHeldError, SessionError, SessionNotFoundError
from .passed_over import PassedOver
from .room import Room

_LEASE_POLL_SECONDS = 0.1
_FAILURES_KEPT = 100
_NAMES_LOGGED = 50
_CAUSES_CLEARED = 10


@protected
class Sessions:
    """Opens and stops a runtime's sessions. It is `latched` once the runtime has begun to close."""

    has_named_other_rigs = False

    def __init__(
        self, nursery: trio.Nursery, services: Services, on_stopped: Callable[[str], None], most: int | None
    ) -> None:
        self._on_stopped = on_stopped
        self.nursery, self.services, self._context = nursery, services, contextvars.copy_context()
        self.latched = trio.Event()
        self.live: dict[str, Supervisor] = {}
        self.room, self.passed_over = Room(services, self.live, most), PassedOver(services.rig, services.journals)
        self._handles: dict[str, Session] = {}
        self._tasks: set[Supervisor] = set()  # also those that have stopped, and wait for stragglers
        self._failed: dict[str, list[Exception]] = {}
        self._received: dict[str, set[BaseException | None]] = {}

    async def open(self, id: str, opening: Opening, *, wait: bool = False, keeps_handle: bool = False) -> Session:
        supervisor = await self.supervisor(id, opening, wait=wait)
        assert supervisor.session is not None
        if keeps_handle:
            supervisor.session.callers.has_handle, supervisor.session.callers.has_called = True, False
        if self.live.get(id) is not supervisor:  # it has stopped already
            return Session(supervisor)
        if id not in self._handles:
            self._handles[id] = Session(supervisor)
        return self._handles[id]

    async def supervisor(self, id: str, opening: Opening, *, wait: bool = False, to_stop: bool = False) -> Supervisor:
        """Open a session, which all callers share. One who finds it stopping waits, and then opens it anew."""
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            if len(self.live) >= self.room.most and id not in self.live:
                await self.room.make()
            self.check_open()
            found = self.live.get(id)
            if found is not None and opening.fork is not None:
                raise taken(id)
            supervisor = found or self._start(id, opening)
            await (supervisor.takes_stops if to_stop else supervisor.opened).wait()
            error = supervisor.open_error
            # One that we started is returned even if it is closing: what brought it down at once would do so
            # again, and its methods say what.
            if error is None and supervisor.session and (found is None or not supervisor.lifecycle.closing):
                supervisor.session.callers.touch()
                return supervisor
            await supervisor.lifecycle.stopped.wait()
            if isinstance(error, LeaseHeldError) and wait:
                await trio.sleep(_LEASE_POLL_SECONDS)
            elif error is not None and not (found and opening.create and isinstance(error, SessionNotFoundError)):
                raise error

    def start(self, id: str, opening: Opening) -> None:
        """Open a session that nobody waits for. If that fails, its status says why."""
        if id not in self.live and not self.latched.is_set() and self.room.for_recovery() > 0:
            self._start(id, opening)

    def has_mail(self, id: str) -> None:
        """Have a session look at its inbox, if it is here."""
        if (supervisor := self.live.get(id)) is not None:
            supervisor.poke()

    def check_open(self) -> None:
        if self.latched.is_set():
            raise SessionError(SessionErrorKind.SESSION_CLOSING, "the runtime is closing")

    def forget(self, id: str) -> None:
        self._failed.pop(id, None)
        self._received.pop(id, None)

    def latch(self, reason: StopReason, grace: float) -> None:
        self.latched.set()
        for supervisor in self.live.values():
            supervisor.stop(reason, grace)

    async def join(self) -> dict[str, list[Exception]]:
        """Wait for every teardown. Returns the failures that no caller has been given."""
        for supervisor in list(self.live.values()):
            await supervisor.lifecycle.stopped.wait()
        unheard = {
            id: [each for each in errors if each not in self._received[id]] for id, errors in self._failed.items()
        }
        return {id: errors for id, errors in unheard.items() if errors}

    def at_work(self) -> list[str]:
        return [name for supervisor in self._tasks for name in supervisor.at_work()][:_NAMES_LOGGED]

    def _start(self, id: str, opening: Opening) -> Supervisor:
        supervisor = self.live[id] = Supervisor(self.services, id)
        self._tasks.add(supervisor)
        self.forget(id)
        if len(self.live) > self.room.most:
            self.room.trim_later()
        # From the runtime's own context, so that a session inherits no caller's variables.
        self._context.run(lambda: self.nursery.start_soon(self._supervise, supervisor, opening, name=f"session {id}"))
        return supervisor

    async def _supervise(self, supervisor: Supervisor, opening: Opening) -> None:
        await supervisor.run(opening, self._stopped)
        self._tasks.remove(supervisor)

    def _stopped(self, supervisor: Supervisor) -> None:
        id, report = supervisor.id, supervisor.report
        del self.live[id]
        self._on_stopped(id)
        self._handles.pop(id, None)
        if (session := supervisor.session) is not None:
            self.passed_over.note_stop(id, session.found_held, session.hub.summary.held)
        if report and report.errors and supervisor.session and not (supervisor.open_error or supervisor.is_deleted):
            for error in report.errors:
                _let_go_of_the_session(error)
            self._failed[id], self._received[id] = list(report.errors), supervisor.session.callers.received
            if len(self._failed) > _FAILURES_KEPT and not self.latched.is_set():
                self.forget(next(iter(self._failed)))  # it has been logged


def _let_go_of_the_session(error: BaseException | None) -> None:
    """Clear the variables of an error's traceback, which would keep the session's whole state in memory."""
    for _ in range(_CAUSES_CLEARED):
        if error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__ or error.__context__
