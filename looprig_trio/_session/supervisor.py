"""The task that owns a session: opens it, hands its actors what they need, and alone tears it down."""

import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import trio

from .._actors.hub.hub import Hub
from .._actors.lane import compaction
from .._actors.lane.lanes import Lanes, check_deadline
from .._base import probe as _probe
from .._base.kinds import RequestReason, StopReason
from .._base.kinds import SessionErrorKind as Kind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs.jobs import Jobs, Threads
from .._journal.leases import Leases
from .._journal.reader import Reader
from .._journal.writer import Writer
from .._rig.definitions import Rig
from .._rig.limits import phase_timeouts
from .._state.fold import LoopState, State, Turn
from ..errors import JournalNotReadyError, LoopTerminatedError, RequestError, SessionError
from ..protocols._store import Lease
from .loops import Team
from .opening import Opening, begin_life, check_ledger, restore
from .pacing import Crowd
from .report import ShutdownReport
from .resources import Resources
from .teardown import Teardown

if TYPE_CHECKING:
    from .broker.listener import Broker
    from .workspace import SessionWorkspace

T = TypeVar("T")

log = logging.getLogger("looprig_trio")

_FAILURES_KEPT = 100


@attrs.frozen(kw_only=True)
class Services:
    """What the sessions of one runtime share."""

    rig: Rig
    reader: Reader
    leases: Leases
    threads: Threads
    deps: Callable[[str], Awaitable[Any] | Any] | None
    ids: Callable[[], object]
    idle_timeout: float | None
    on_keyboard_interrupt: Callable[[], None]
    crowd: Crowd = attrs.Factory(Crowd)

    def mint(self, failure: Kind) -> str:
        try:
            made = self.ids()
            if made is None or not (text := str(made)).isprintable() or not 0 < len(text) <= 200:
                raise ValueError(f"ids() must give 1 to 200 printable characters, not {made!r}")
        except Exception as error:
            raise SessionError(failure, "no id could be made", error) from error
        return text


class Supervisor:
    """One life of a session. Its parts exist once it is `opened` with no `open_error`."""

    state: State
    jobs: Jobs
    hub: Hub
    team: Team
    lanes: Lanes
    resources: Resources

    def __init__(self, services: Services, id: str, opening: Opening) -> None:
        self.services, self.id, self._opening = services, id, opening
        self.rig, self.limits, self.mint = services.rig, services.rig.limits, services.mint
        self.deps: Any = None
        self.lease: Lease | None = None
        self.workspace: SessionWorkspace | None = None
        self.broker: Broker | None = None
        self.opened, self.stopped = trio.Event(), trio.Event()
        self.open_error: BaseException | None = None
        self.closing = False
        self.failures: dict[str, list[Exception]] = {}
        self.report: ShutdownReport | None = None
        self.received: set[BaseException | None] = set()  # failures that a caller has been given
        self.waiters = 0
        self.last_used = 0.0
        self._built = False
        self._teardown: Teardown | None = None
        self._alive = trio.CancelScope()

    @trio.lowlevel.enable_ki_protection
    async def run(self, on_stopped: Callable[["Supervisor"], None]) -> None:
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as nursery:
                self.jobs = Jobs(nursery, self.services.threads, self.services.on_keyboard_interrupt)
                try:
                    await self._live()
                finally:
                    # Before the nursery closes, so that a straggler holds up this task and nobody else.
                    on_stopped(self)
                    self.opened.set()
                    self.stopped.set()

    async def _live(self) -> None:
        with self._alive:
            try:
                await self._open()
            except BaseException as error:
                if isinstance(error, trio.Cancelled):
                    raise
                self.open_error = error
                self.stop(StopReason.FAULT)
            else:
                self.opened.set()
                await self._wait_until_unused()
                self.stop(StopReason.IDLE)
        if not self.opened.is_set():
            self.open_error = self.open_error or self.why_closing()
            if self._built and self.hub.fault and self.hub.stored < self._fence:
                self.open_error = JournalNotReadyError(self.id, self.hub.fault)
        if self._teardown is None:  # nothing was written
            self.jobs.cancel()
            if self.workspace is not None:
                self.workspace.release()
            if self.lease is not None:
                await self.services.leases.give_up(self.lease, phase_timeouts(self.limits)[Phase.LEASE_RELEASE])
            return
        self.report = await self._teardown.run()
        _probe.note("stopped", self)
        if self.report.errors or self.report.stragglers:
            log.log(logging.ERROR if self.report.errors else logging.WARNING, "%s", self.report)

    async def _open(self) -> None:
        services = self.services
        await services.crowd.take_turn()
        existed = await check_ledger(self, self._opening)
        self.lease = await services.leases.acquire(self.id, self.fault)
        self.state = await restore(self, self._opening, existed)
        if self.rig.workspace is not None:
            from .workspace import SessionWorkspace

            self.workspace = await _probe.substitute("workspace", SessionWorkspace).open(self)
        await trio.lowlevel.checkpoint_if_cancelled()
        writer = Writer(services.reader._store, self.lease, self.limits)
        self.hub = Hub(self.jobs.nursery, writer, self.state, lambda _: self._faulted())
        self.team = Team(self)
        self.resources = Resources(self.jobs, partial(self.note_failure, Phase.SESSION_RESOURCES))
        self.lanes = Lanes(self, self._lane_crashed, self._finalizer_failed)
        self._built, self._fence = True, self.state.seq + 1
        _probe.note("opened", self)
        await begin_life(self, self._opening)

    async def _wait_until_unused(self) -> None:
        timeout = self.services.idle_timeout
        if timeout is None or _probe.exploring():
            await trio.sleep_forever()
        assert timeout is not None
        self.touch()
        seq = self.state.seq
        while True:
            await trio.sleep(timeout / 4)
            at_work = self.hub.standing.due == 0 or self.lanes.busy or seq != self.state.seq
            if at_work or self.waiters:
                seq = self.state.seq
                self.touch()
            elif trio.current_time() >= self.last_used + timeout:
                return

    def at_work(self) -> list[str]:
        """What teardown would wait for, or has left running."""
        jobs = self.jobs.running if self._built else ()
        return [f"{job} of session {self.id!r}" for job in jobs if job.phase]

    def touch(self) -> None:
        if self.services.idle_timeout is not None:
            self.last_used = trio.current_time()

    def stop(self, reason: StopReason, grace: float = 0) -> None:
        """Step 1: latch and snapshot, with no checkpoint between. The first caller's reason and grace count."""
        if not self.closing:
            self.closing = True
            if self._built:
                self._teardown = Teardown(self, self.team.snapshot(), reason, grace)
            self._alive.cancel()

    def fault(self, error: Exception) -> None:
        """The journal, a lease or the workspace can no longer be trusted."""
        if self._built:
            self.hub.fail(error)
        elif not self.closing:
            self.open_error = SessionError(Kind.SESSION_FAULTED, cause=error)
            self.stop(StopReason.FAULT)

    def _faulted(self) -> None:
        self.stop(StopReason.FAULT)
        self.jobs.cancel(Phase.LOOP_DRAIN)  # at once, whatever grace a shutdown had given

    def crashed(self, error: LoopTerminatedError, *, fatal: bool) -> None:
        if fatal or self.closing:
            self.note_failure(Phase.LOOP_DRAIN, error)
            self.stop(StopReason.FAULT)

    def _lane_crashed(self, name: str, crash: Exception) -> None:
        self.crashed(LoopTerminatedError(name, crash), fatal=True)

    def _finalizer_failed(self, error: Exception) -> None:
        log.error("session %r: %s", self.id, error, exc_info=error)
        if self.closing:
            self.note_failure(Phase.HUSTLE_DRAIN, error)

    def note_failure(self, phase: Phase, error: Exception) -> None:
        """For the report, under `phase`."""
        if len(kept := self.failures.setdefault(phase, [])) < _FAILURES_KEPT:
            kept.append(error)
        if self.report is not None or not self.closing:
            log.error("session %r: %s", self.id, error, exc_info=error)

    def check_open(self) -> None:
        if self.closing:
            raise self.why_closing()
        self.touch()

    def why_closing(self) -> SessionError:
        if self._built and self.hub.fault is not None:
            return self.hub.why_closed()
        return SessionError(Kind.SESSION_CLOSING, "the session takes no more work; runtime.session(id) restores it")

    async def release_leases(self) -> None:
        assert self.lease is not None
        try:
            if self.workspace is not None:
                self.workspace.release()
        finally:
            await self.services.leases.release(self.lease)

    # The rest is what actors and tools are handed, as the `Host`.

    @property
    def workspace_root(self) -> Path | None:
        return None if self.workspace is None else self.workspace.root

    async def workspace_ready(self) -> None:
        if self.workspace is not None:
            await self.workspace.ready()

    async def workspace_settled(self) -> None:
        if self.workspace is not None:
            await self.workspace.settled()

    def turn_ended(self) -> None:
        if self.workspace is not None:
            self.workspace.turn_ended()

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        return await self.resources.get(key, factory)

    async def compact(self, loop: LoopState, turn: Turn | None, *, keep_recent: bool = False) -> bool:
        return await compaction.compact(self, self.lanes, loop, turn, keep_recent)

    async def run_hustle(
        self, name: str, input: Any, turn: Turn | None, *, loop: str | None = None, **options: Any
    ) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        check_deadline(options.get("deadline"))
        if not self.rig.hustles:
            raise RequestError(RequestReason.RUNTIME_UNAVAILABLE, "the rig has no hustles; see Rig(hustles=...)")
        hustle = next((hustle for hustle in self.rig.hustles if hustle.name == name), None)
        if hustle is None:
            known = ", ".join(hustle.name for hustle in self.rig.hustles)
            raise RequestError(RequestReason.UNKNOWN_DEFINITION, f"no hustle is named {name!r}; the rig has {known}")
        try:
            asker = turn.loop if turn and loop is None else self.team.find(loop)
        except SessionError:
            raise RequestError(RequestReason.INVALID_CAUSE, f"there is no loop named {loop!r}") from None
        return await self.lanes.run(hustle, input, asker, turn, **options)

    async def delegation_server(self, loop: LoopState) -> tuple[Sequence[str], Mapping[str, str]]:
        self.check_open()
        if self.broker is None:
            from .broker.listener import Broker

            self.broker = _probe.substitute("broker", Broker)(self)
        return await self.broker.endpoint(loop)
