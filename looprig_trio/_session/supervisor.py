"""The task that owns a session: it opens it, holds it, and alone tears it down.

Everybody else only calls `stop`, which returns at once. Because one task runs the teardown, it happens once, in one
order, however many callers there are and whichever of them are cancelled.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log_trouble
from .._jobs import probe
from .._jobs.host import closing_error
from .._jobs.instruments import combined
from .._jobs.jobs import Jobs
from .._rig.definitions import hooks_for
from .._rig.limits import phase_timeouts
from ..errors import JournalNotReadyError, SessionError
from ..event import HistoryImported, LeaseFence, SessionStarted
from ..messages import Message
from ..protocols import Lease, SessionRow
from ..protocols._report import ShutdownReport
from .callers import Callers
from .opening import (
    Opening,
    as_a_suspect,
    build_deps,
    check_journal,
    note_setback,
    read_state,
    row_under_lease,
    screen_history,
)
from .parts import Parts
from .services import Services
from .snapshots import SnapshotKeeper
from .teardown import Teardown

if TYPE_CHECKING:
    from .workspace import SessionWorkspace

log = logging.getLogger("looprig_trio")


@protected
class Supervisor:
    """It has `parts` once it is `opened` with no `open_error`, and then a `report` once it is `stopped`."""

    def __init__(self, services: Services, id: str) -> None:
        self.services, self.id = services, id
        self.callers = Callers()
        self.opened, self.stopped = trio.Event(), trio.Event()
        self.open_error: BaseException | None = None
        self.lease: Lease | None = None
        self.jobs: Jobs | None = None
        self.parts: Parts | None = None
        self.report: ShutdownReport | None = None
        self._row: SessionRow | None = None  # as it was found
        self._history: tuple[Message, ...] = ()  # what it starts from, if it is new
        self._has_mail = False
        self._workspace: SessionWorkspace | None = None
        self._gave_up = False  # on opening it, for a reason of its own
        self._teardown: Teardown | None = None
        self._holding = trio.CancelScope()

    @property
    def closing(self) -> bool:
        return self._holding.cancel_called

    async def run(self, opening: Opening, on_stopped: Callable[["Supervisor"], None]) -> None:
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as nursery:
                self.jobs = Jobs(nursery, self.services.on_keyboard_interrupt)
                try:
                    # Actors and jobs are shielded, so nothing may cancel the one task that can stop them.
                    with trio.CancelScope(shield=True):
                        await self._hold(opening, self.jobs)
                        await self._tear_down(self.jobs)
                finally:
                    # Before the nursery closes, so that a straggler holds up this task and nobody else.
                    on_stopped(self)
                    self.opened.set()
                    self.stopped.set()

    def stop(self, reason: StopReason, grace: float = 0) -> None:
        """The latch: refuse new work and list the loops, with no checkpoint between. The first caller counts."""
        if not self.closing:
            self._holding.cancel()
            self.callers.closing = True
            if self.parts is not None:
                self._teardown = Teardown(self.parts, self._release_leases, self.services.pacing, reason, grace)

    def poke(self) -> None:
        """There may be mail in the inbox."""
        if self.parts is not None and self.opened.is_set():
            self.parts.mailroom.poke()
        else:
            self._has_mail = True

    def at_work(self) -> list[str]:
        """What teardown would wait for, or has left running."""
        return [f"{job} of session {self.id!r}" for job in (self.jobs.running if self.jobs else ()) if job.phase]

    async def _hold(self, opening: Opening, jobs: Jobs) -> None:
        """Ends only by `stop`, which may come at any point of the opening."""
        first_seq = 0
        with self._holding:
            try:
                parts = self.parts = await self._build(opening, jobs)
                first_seq = parts.host.state.seq + 1
                await self._begin(parts, opening)
            except trio.Cancelled:
                raise
            except BaseException as error:
                self.open_error, self._gave_up = error, True
                self.stop(StopReason.FAULT)
            else:
                self.opened.set()
                if self._has_mail:
                    parts.mailroom.poke()
                await self._wait_until_unused(parts)
                self.stop(StopReason.IDLE)
        if not self.opened.is_set():
            hub = self.parts and self.parts.hub
            if hub and hub.fault and hub.stored < first_seq:
                self.open_error = JournalNotReadyError(self.id, hub.fault)
            self.open_error = self.open_error or (self.parts.host.why_closing() if self.parts else closing_error())

    async def _build(self, opening: Opening, jobs: Jobs) -> Parts:
        """Nothing here writes to the journal, so a session that is refused needs no teardown."""
        services, exploring = self.services, probe.current()
        await services.pacing.take_turn()
        existed = await check_journal(services, self.id, opening)
        self.lease = await services.leases.acquire(self.id, self._lease_lost)
        self._row = await row_under_lease(services, self.lease, opening, existed)
        if self._row is None and opening.history:  # a fork's has been through the hooks already
            self._history = (
                opening.history if opening.fork else await screen_history(services, self.id, jobs, opening.history)
            )
        async with as_a_suspect(services, self._row, self.lease):
            deps = await build_deps(services, self.id, jobs)
            if services.rig.workspace is not None:
                from .workspace import SessionWorkspace

                kind = exploring.workspace_type() if exploring else SessionWorkspace
                self._workspace = workspace = kind(services.rig.workspace, services.journals, self.lease)
                await workspace.open()
            # Last, so that a session which keeps failing to open does not cost a replay each time.
            state, snapshot_at = await read_state(services, self.id, self._row.tip if self._row else 0)
            if self._workspace is not None:
                await self._workspace.look_for_a_move(state)
        await trio.lowlevel.checkpoint_if_cancelled()
        instrument = combined(services.instruments)
        if exploring:
            watcher = exploring.instrument(self)
            instrument = combined([watcher, instrument]) if instrument else watcher
        parts = Parts(services, self.lease, state, jobs, deps, self._workspace, instrument, self.callers, self.stop)
        parts.hub.subscriptions[SnapshotKeeper(parts.host, services.journals, self.lease, snapshot_at)] = None
        services.on_open(self.id, parts.hub)
        return parts

    async def _begin(self, parts: Parts, opening: Opening) -> None:
        """The fence, the first loop and an imported history are one commit, so no session is half created."""
        assert self.lease is not None
        host, hub, loops = parts.host, parts.hub, parts.loops
        if host.instrument is not None:
            host.instrument.session_opened(self.id)
        is_new = host.state.seq == 0
        if not (is_new or host.state.stopped):
            log_trouble("takeover", self.id, "taken over from an owner that did not stop in order")
        lease, on_input, around_tool = self.lease, hooks_for(host.rig, "on_input"), hooks_for(host.rig, "around_tool")
        hub.publish(
            LeaseFence(epoch=lease.epoch, holder=lease.holder, input_hooks=bool(on_input), tool_hooks=bool(around_tool))
        )
        if is_new:
            hub.publish(SessionStarted(loop=loops.first_id))
        first = loops.find(None)
        if self._history:
            hub.publish(HistoryImported(**first.tags(), messages=self._history))
            self._history = ()
        if opening.fork is not None:
            hub.publish(attrs.evolve(opening.fork, **first.tags()))
        await parts.lanes.close_lost_runs()
        await hub.wait_stored()
        if parts.workspace is not None:
            await parts.workspace.begin()
        if not opening.resume:
            await loops.interrupt(host.state.busy)
        if self._row is not None and self._row.has_mail:  # before any work starts, and before any wait expires
            await parts.mailroom.drain()
            await parts.mailroom.clear()
        host.running = not host.closing
        await loops.resume()

    async def _wait_until_unused(self, parts: Parts) -> None:
        """Sampled, since a timer that every event had to move would cost each turn something."""
        timeout, callers, state = self.services.idle_timeout, self.callers, parts.host.state
        if timeout is None or probe.current():
            await trio.sleep_forever()
        assert timeout is not None
        callers.touch()
        seq = state.seq
        while True:
            await trio.sleep(timeout / 4)
            if parts.hub.summary.due == 0 or parts.lanes.busy or seq != state.seq or callers.waiting:
                seq = state.seq
                callers.touch()
            elif trio.current_time() >= callers.last_seen + timeout:
                return

    async def _tear_down(self, jobs: Jobs) -> None:
        if self._teardown is not None:
            self.report = await self._teardown.run()
            if self.report.errors or self.report.stragglers:
                log.log(
                    logging.ERROR if self.report.errors else logging.WARNING,
                    "%s",
                    self.report,
                    extra={"session_id": self.id, "event": "shutdown"},
                )
            return
        jobs.cancel()  # nothing was written
        if self._workspace is not None:
            self._workspace.release()
        if self._row is not None and self._gave_up and self.open_error is not None:
            await note_setback(self.services, self._row, self.open_error)
        if self.lease is not None:
            timeout = phase_timeouts(self.services.rig.limits)[Phase.LEASE_RELEASE]
            await self.services.leases.give_up(self.lease, timeout)

    async def _release_leases(self) -> None:
        """The workspace first: whoever takes the journal's lease next needs the directory too."""
        assert self.lease is not None
        try:
            if self._workspace is not None:
                self._workspace.release()
        finally:
            await self.services.leases.release(self.lease)

    def _lease_lost(self, error: Exception) -> None:
        if self.parts is not None:
            self.parts.hub.fail(error)
        elif not self.closing:
            self.open_error = SessionError(SessionErrorKind.SESSION_FAULTED, cause=error)
            self.stop(StopReason.FAULT)
