"""The parts of an open session, put together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from .._actors.hub.hub import Hub
from .._actors.lane.lanes import Lanes
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.kinds import StopReason
from .._jobs import probe
from .._jobs.context import LoopScope
from .._jobs.host import Host, Site
from .._jobs.jobs import Jobs
from .._jobs.resources import Resources
from .._state.data import LoopState, State
from ..command import Submit
from ..errors import LoopTerminatedError
from ..protocols import Instrument, Lease
from .callers import Callers
from .desk import Desk
from .failures import Failures
from .loops import Loops
from .mailroom import Mailroom
from .services import Services
from .ticket import Ticket, Tickets

if TYPE_CHECKING:  # these two are imported on first use, since most rigs need neither
    from .broker.listener import Broker
    from .workspace import SessionWorkspace


class Parts:
    """It calls `stop` when the session cannot go on, or a command from the inbox says so."""

    def __init__(
        self,
        services: Services,
        lease: Lease,
        state: State,
        jobs: Jobs,
        deps: Any,
        workspace: "SessionWorkspace | None",
        instrument: Instrument | None,
        callers: Callers,
        stop: Callable[[StopReason, float], None],
    ) -> None:
        self._stop, self.workspace, self.services = stop, workspace, services
        self.callers = callers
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
            mint=services.checks.mint,
            suspects=services.suspects,
            submit_from_tool=self._submit_from_tool,
            read_inbox=self._read_inbox,
            delegation_server=self._delegation_server,
        )
        self.loops = host.loops = Loops(host, self._crashed)
        self.lanes = host.hustles = Lanes(host, self._crashed, self.failures.note_finalizer)
        self.desk = Desk(host, self.loops, services.journals, services.checks)
        self.mailroom = Mailroom(host, self.desk, services.journals, lease, stop)
        self.tickets = Tickets(host, self.loops, self.desk, services.journals, callers)
        if workspace is not None:
            workspace.attach(host)

    async def _read_inbox(self) -> None:
        await self.mailroom.catch_up()

    async def _submit_from_tool(self, site: Site, input_id: str, input: Any, delay: float) -> Ticket:
        """To the conversation that the tool works for, which in a child is that of the loop at the top."""
        host, checks, loop = self.host, self.services.checks, site.loop
        while loop.parent_id is not None:
            loop = host.state.loops[loop.parent_id]
        offer = checks.submit(input, None, LoopScope(site).context, False, loop.id, delay).offer
        if host.state.position_of(input_id) is None:
            await self.desk.apply(Submit(attrs.evolve(offer, input_id=input_id, from_turn=site.turn_id)))
        await self.hub.wait_stored()
        return Ticket(self.tickets, input_id)

    def _write_failed(self) -> None:
        self._stop(StopReason.FAULT, 0)
        self.host.jobs.cancel(Phase.LOOP_DRAIN)  # at once, whatever grace a shutdown had given

    def _crashed(self, crash: LoopTerminatedError, can_go_on: bool = False) -> None:
        if self.host.closing or not can_go_on:
            self.failures.note(Phase.LOOP_DRAIN, crash)
            self._stop(StopReason.FAULT, 0)

    async def _delegation_server(self, loop: LoopState) -> tuple[Sequence[str], Mapping[str, str]]:
        self.host.check_open()
        if self.broker is None:
            from .broker.listener import Broker

            exploring = probe.current()
            self.broker = ((exploring and exploring.broker_type()) or Broker)(self.host)
        return await self.broker.endpoint(loop)
