"""The task that owns a session: it opens it, holds it, and alone tears it down.

Everybody else only calls `stop`, which returns at once. Because one task runs the teardown, it happens once, in one
order, however many callers there are and whichever of them are cancelled.
"""

import logging
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log, log_trouble
from .._base.weak import weakly
from .._jobs.instruments import combined
from .._jobs.jobs import Job, Jobs
from .._jobs.site import Lifecycle, closing_error
from .._journal.trails import Trail
from .._rig.limits import phase_timeouts
from .._state import records
from .._state.wants import Stage
from ..errors import JournalNotReadyError, LooprigError, SessionError
from ..messages import Message
from ..protocols import Lease, SessionRow
from ..protocols._report import ShutdownReport
from .deps import Deps, UserCode
from .open_session import OpenSession
from .opening import (
    Opening,
    as_a_suspect,
    check_journal,
    note_setback,
    read_state,
    row_under_lease,
    screen_history,
)
from .resting import wait_until_only_held, wait_until_unused
from .services import Services
from .snapshots import SnapshotKeeper
from .teardown import Teardown

if TYPE_CHECKING:
    from .workspace import SessionWorkspace


@protected
class Supervisor:
    """Owns one session. It has a `session` once `opened` with no `open_error`, and a `report` once stopped.

    It `takes_stops` from its first commit on, which is before it has opened.
    """

    def __init__(self, services: Services, id: str) -> None:
        self.services, self.id = services, id
        self.lifecycle, self.takes_stops, self.opened = Lifecycle(), trio.Event(), trio.Event()
        self.open_error: BaseException | None = None
        self.lease: Lease | None = None
        self.jobs: Jobs | None = None
        self.session: OpenSession | None = None
        self.report: ShutdownReport | None = None
        self._row: SessionRow | None = None  # as it was found
        self._history: tuple[Message, ...] = ()  # what it starts from, if it is new
        self._has_mail = self.is_deleted = False
        self._deps: Deps | None = None
        self._workspace: SessionWorkspace | None = None
        self._gave_up = False  # on opening it, for a reason of its own
        self._teardown: Teardown | None = None
        self._letting_go: Job[None] | None = None
        self._holding, self._acquiring = trio.CancelScope(), trio.CancelScope(shield=True)

    async def run(self, opening: Opening, on_stopped: Callable[["Supervisor"], None]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.shield = True
            self.jobs = Jobs(nursery, self.services.jobs.on_keyboard_interrupt, weakly(self._fault))
            try:
                # Actors and jobs are shielded, so nothing may cancel the one task that can stop them.
                with trio.CancelScope(shield=True):
                    await self._hold(opening, self.jobs)
                    await self._tear_down(self.jobs)
            finally:
                # Before the nursery closes, so that a straggler holds up this task and nobody else.
                on_stopped(self)
                self.takes_stops.set()
                self.opened.set()
                self.lifecycle.stopped.set()
        if self.session is not None:
            self.session.loops.forget_actors()

    def stop(self, reason: StopReason, grace: float = 0) -> None:
        """Begin to stop. This is the latch: it refuses new work and lists the loops. The first caller counts."""
        self.is_deleted |= reason is StopReason.DELETED
        if not self.lifecycle.closing:
            self._holding.cancel()
            if self.lease is None:  # one that is granted after it has stopped waiting would be held until it lapsed
                self._acquiring.deadline = trio.current_time() + self.services.rig.limits.shutdown.lease_release
            if self._deps is not None:
                self._deps.cancel()
            self.lifecycle.stage = Stage.CLOSING
            if self.session is not None:
                self._teardown = Teardown(self.session, weakly(self._release_leases), reason, grace)

    def poke(self) -> None:
        """Have the session look for mail in its inbox."""
        if self.session is not None and self.opened.is_set():
            self.session.inbox.poke()
            return
        self._has_mail = True
        if self.session is not None and self.takes_stops.is_set():
            self.session.inbox.look_for_stops()
        elif self._deps is not None:
            self._deps.poke()

    def at_work(self) -> list[str]:
        """What teardown would wait for, or has left running."""
        return [f"{job} of session {self.id!r}" for job in (self.jobs.running if self.jobs else ()) if job.phase]

    async def _hold(self, opening: Opening, jobs: Jobs) -> None:
        """Open the session and hold it until `stop`, which may come at any point of the opening."""
        first_seq = 0
        with self._holding:
            try:
                session = self.session = await self._build(opening, jobs)
                first_seq = session.state.seq + 1
                await self._begin(session, opening)
            except trio.Cancelled:
                raise
            except BaseException as error:
                self.open_error, self._gave_up = error, True
                self.stop(StopReason.FAULT)
            else:
                self.opened.set()
                if self._has_mail:
                    session.inbox.poke()
                await wait_until_unused(session, self.services.idle_timeout)
                self.stop(StopReason.IDLE)
        if not self.opened.is_set():
            hub = self.session and self.session.hub
            if hub and hub.fault and hub.stored < first_seq:
                self.open_error = JournalNotReadyError(self.id, hub.fault)
            self.open_error = self.open_error or (self.session.loops.why_closing() if self.session else closing_error())

    async def _build(self, opening: Opening, jobs: Jobs) -> OpenSession:
        """Take the lease and restore the state. It writes no record, so a session that is refused needs no teardown."""
        services, probe = self.services, self.services.world.probe
        await services.pacing.take_turn()
        existed = await check_journal(services, self.id, opening)
        with self._acquiring:
            self.lease = await services.leases.acquire(self.id, self._fault)
        await trio.lowlevel.checkpoint_if_cancelled()
        assert self.lease is not None
        self._row = await row_under_lease(services, self.lease, opening, existed)
        if self._row is None and opening.history:  # a fork's has been through the hooks already
            self._history = (
                opening.history if opening.fork else await screen_history(services, self.id, jobs, opening.history)
            )
        async with as_a_suspect(services, self._row, self.lease):
            self._deps = Deps(UserCode(services.rig, services.deps, jobs), self.id)
            tip = self._row.tip if self._row else 0
            if self._has_mail or (self._row and self._row.has_mail):
                self._deps.poke()
            early = await self._deps.wait_unless_stopped(services, tip)
            if services.rig.workspace is not None:
                from .workspace import SessionWorkspace

                kind = probe.workspace_type() if probe else SessionWorkspace
                self._workspace = workspace = kind(services.rig.workspace, services.journals, self.lease)
                await workspace.open()
            # Last, so that a session which keeps failing to open does not cost a replay each time.
            state, snapshot_at = early or await read_state(services, self.id, tip)
            if self._workspace is not None:
                await self._workspace.look_for_a_move(state)
            await trio.lowlevel.checkpoint_if_cancelled()
        instrument = combined(services.instruments)
        if probe:
            watcher = probe.instrument(self)
            instrument = combined([watcher, instrument]) if instrument else watcher
        incarnation = state.incarnation if state.seq else services.world.new_token()
        trail = Trail(self.id, incarnation, state.seq, self._row.summary.details if self._row else b"")
        writer = services.leases.writer(self.lease, services.rig.limits, trail)
        stop = weakly(self.stop)
        session = OpenSession(services, writer, state, self.lifecycle, jobs, self._workspace, instrument, stop)
        session.hub.consider_a_snapshot = SnapshotKeeper(weakref.proxy(session), self.lease, snapshot_at).consider
        session.loops.on_held = weakly(self._let_go_when_only_held)
        services.on_open(self.id, session.hub)
        return session

    async def _begin(self, session: OpenSession, opening: Opening) -> None:
        """Store the first commit, apply the inbox, and only then let the loops go on."""
        assert self.lease is not None
        assert self._deps is not None
        env, state, hub, loops = session.env, session.state, session.hub, session.loops
        if env.instrument is not None:
            env.instrument.session_opened(self.id)
        if state.seq and not state.stopped:
            log_trouble("takeover", self.id, "taken over from an owner that did not stop in order")
        incarnation = hub.writer.trail.incarnation
        for event in records.opened(state, env.rig, self.lease, incarnation, self._history, opening.fork):
            hub.publish(event)
        self._history = ()
        if opening.fork:
            opening.fork.kept.clear()  # `opening` lives as long as the session
        await hub.wait_stored()
        self.takes_stops.set()
        with nullcontext() if self._deps.ended.is_set() else session.inbox.held_up(0):
            env.deps = await self._deps.get()
        if session.workspace is not None:
            await session.workspace.begin()
        if not opening.resume:
            await loops.interrupt(state.busy)
        now = env.world.now()  # before the inbox is read, so that no wait expires whose answer came in time
        if self._row is not None:
            await self.services.journals.ride_out(session.inbox.drain)
        self.lifecycle.stage = max(self.lifecycle.stage, Stage.RUNNING)
        await loops.resume(now)
        await session.inbox.clear()

    def _let_go_when_only_held(self) -> None:
        async def let_go(session: OpenSession) -> None:
            if await wait_until_only_held(session):
                self.stop(StopReason.HELD)

        assert self.jobs is not None
        assert self.session is not None
        if self._letting_go is None or self._letting_go.finished:
            self._letting_go = self.jobs.internal("timer", "", None, partial(let_go, self.session)).start()

    async def _tear_down(self, jobs: Jobs) -> None:
        if self._teardown is not None:
            self.report = await self._teardown.run()
            if self.is_deleted or (self.session and self.session.hub.ended):
                self.services.leases.trails.forget(self.id)
            if self.report.errors or self.report.stragglers:
                log.log(
                    logging.ERROR if self.report.errors else logging.WARNING,
                    "%s",
                    self.report,
                    extra={"session_id": self.id, "event": "shutdown"},
                )
            if self._deps is not None and self._deps.failed:  # after the session had opened far enough for a Stop
                await self._note_setback()
            return
        jobs.cancel()  # nothing was written
        if self._workspace is not None:
            self._workspace.release()
        await self._note_setback()
        if self.lease is not None:
            timeout = phase_timeouts(self.services.rig.limits)[Phase.LEASE_RELEASE]
            await self.services.leases.give_up(self.lease, timeout)

    async def _note_setback(self) -> None:
        if self._row is not None and self._gave_up and self.open_error is not None:
            await note_setback(self.services, self._row, self.open_error)

    async def _release_leases(self) -> None:
        """Release both leases, the workspace's first: whoever takes the journal's next needs the directory too."""
        assert self.lease is not None
        try:
            if self._workspace is not None:
                self._workspace.release()
            if self.is_deleted:
                await self._delete(self.lease)
        finally:
            await self.services.leases.release(self.lease)

    async def _delete(self, lease: Lease) -> None:
        """Remove the session. If that fails, the command is still in its inbox, and its sender still waits."""
        journals = self.services.journals
        # The first commit counts, and the store goes on with a large session's other pieces by itself.
        with trio.move_on_after(self.services.rig.limits.shutdown.lease_release * 0.8), suppress(LooprigError):
            await journals.bounded(journals.store.delete(lease))

    def _fault(self, error: Exception) -> None:
        if self.session is not None:
            self.session.hub.fail(error)
        elif not self.lifecycle.closing:
            self.open_error = SessionError(SessionErrorKind.SESSION_FAULTED, cause=error)
            self.stop(StopReason.FAULT)
