"""The parts of an open session, put together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .._actors.hub.hub import Hub
from .._actors.lane.lanes import Lanes
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs import probe
from .._jobs.host import Host
from .._jobs.jobs import Jobs
from .._jobs.resources import Resources
from .._state.data import LoopState, State
from ..errors import LoopTerminatedError
from ..protocols import Instrument, Lease
from .failures import Failures
from .loops import Loops
from .services import Services

if TYPE_CHECKING:  # these two are imported on first use, since most rigs need neither
    from .broker.listener import Broker
    from .workspace import SessionWorkspace


class Parts:
    """`on_fault` is called when the session cannot go on: a write has failed, or an actor has crashed."""

    def __init__(
        self,
        services: Services,
        lease: Lease,
        state: State,
        jobs: Jobs,
        deps: Any,
        workspace: "SessionWorkspace | None",
        instrument: Instrument | None,
        on_fault: Callable[[], None],
    ) -> None:
        self._on_fault, self.workspace = on_fault, workspace
        self.broker: Broker | None = None
        self.failures = Failures(lease.session_id)
        writer = services.leases.writer(lease, services.rig.limits)
        self.hub = Hub(jobs.nursery, writer, state, self._write_failed, instrument)
        self.host = host = Host(
            id=lease.session_id,
            rig=services.rig,
            limits=services.rig.limits,
            deps=deps,
            state=state,
            hub=self.hub,
            jobs=jobs,
            threads=services.threads,
            resources=Resources(jobs, partial(self.failures.note, Phase.SESSION_RESOURCES)),
            workspace=workspace,
            instrument=instrument,
            mint=services.mint,
            delegation_server=self._delegation_server,
        )
        self.loops = host.loops = Loops(host, self._crashed)
        self.lanes = host.hustles = Lanes(host, self._crashed, self.failures.note_finalizer)
        if workspace is not None:
            workspace.attach(host)

    def _write_failed(self) -> None:
        self._on_fault()
        self.host.jobs.cancel(Phase.LOOP_DRAIN)  # at once, whatever grace a shutdown had given

    def _crashed(self, crash: LoopTerminatedError, can_go_on: bool = False) -> None:
        if self.host.closing or not can_go_on:
            self.failures.note(Phase.LOOP_DRAIN, crash)
            self._on_fault()

    async def _delegation_server(self, loop: LoopState) -> tuple[Sequence[str], Mapping[str, str]]:
        self.host.check_open()
        if self.broker is None:
            from .broker.listener import Broker

            exploring = probe.current()
            self.broker = ((exploring and exploring.broker_type()) or Broker)(self.host)
        return await self.broker.endpoint(loop)
