"""A session that is open in this runtime: its actors and services put together, and what can be asked of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._actors.hub.hub import Hub
from .._actors.lane.compaction import compact
from .._actors.lane.lanes import Lanes
from .._base.interrupts import protected
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.kinds import StopReason
from .._base.weak import weakly
from .._jobs.context import LoopScope
from .._jobs.jobs import Jobs
from .._jobs.reply import End
from .._jobs.resources import Resources
from .._jobs.site import Environment, Lifecycle, Site, Until
from .._journal.inputs import read_progress
from .._journal.mail import SessionCommand
from .._journal.reader import Reader
from .._journal.transcript import held_whole, id_of, replay_history
from .._journal.writer import Writer
from .._state.commands import Sent
from .._state.data import LoopState, State
from .._state.sizes import within
from ..command import Cancel, Submit
from ..errors import LoopTerminatedError, SessionError
from ..event import DurableEvent
from ..messages import Message
from ..protocols import Instrument
from .callers import Callers
from .failures import Failures
from .inbox import InboxReader
from .intake import Intake
from .loops import Loops
from .screening import screen_submit
from .services import Services
from .verbs import Ticket, Verbs

if TYPE_CHECKING:  # these two are imported on first use, since most rigs need neither
    from .broker.listener import Broker
    from .workspace import SessionWorkspace


@protected
class OpenSession:
    """What handles, refs and jobs all act through. It calls `stop` when it cannot go on, or its inbox says so."""

    broker: "Broker | None" = None

    def __init__(
        self,
        services: Services,
        writer: Writer,
        state: State,
        lifecycle: Lifecycle,
        jobs: Jobs,
        workspace: "SessionWorkspace | None",
        instrument: Instrument | None,
        stop: Callable[[StopReason, float], None],
    ) -> None:
        self.id, self.services, self.state, self.lifecycle = writer.lease.session_id, services, state, lifecycle
        self.found_held = tuple(state.held)  # by an earlier owner
        self.reader = Reader(services.journals, self.id, writer.trail.incarnation)
        self._stop, self.workspace, self.new_id = stop, workspace, services.checks.new_id
        self.callers, self.failures = Callers(lifecycle, services.world.clock), Failures(self.id, lifecycle)
        self.env = env = Environment(
            session_id=self.id,
            world=services.world,
            rig=services.rig,
            limits=services.rig.limits,
            jobs=jobs,
            threads=services.threads,
            resources=Resources(jobs, partial(self.failures.note, Phase.SESSION_RESOURCES)),
            workspace=workspace,
            instrument=instrument,
        )
        site_for, crashed, read_inbox = weakly(self._site_for), weakly(self._crashed), weakly(self._read_inbox)
        self.hub = hub = Hub(jobs.nursery, writer, state, weakly(self._faulted), instrument)
        self.loops = Loops(env, site_for, hub, state, lifecycle, services.suspects, read_inbox, crashed)
        self.lanes = Lanes(env, site_for, self.loops, hub.publish, crashed, self.failures.note_finalizer)
        self.run_hustle = self.lanes.run_named
        self.intake = Intake(env, site_for, self.loops, hub, services, self.reader)
        self.inbox = InboxReader(jobs, hub, self.loops, self.intake, stop)
        if workspace is not None:
            workspace.attach(env, hub, state)

    async def send(self, command: SessionCommand, until: Until = Until.STORED, sent: Sent | None = None) -> Any:
        with self.callers:
            return await self.intake.apply(command, until, sent)

    def withdraw(self, command: Submit) -> None:
        """Cancel an input, which may still be in its loop's mailbox. In teardown it stays, for the next owner."""
        if not self.lifecycle.closing:
            with suppress(SessionError):
                self.loops.post(self.loops.find(command.loop or None).id, Cancel(command.input_id))

    async def end_of(self, input_id: str, deadline: float = math.inf) -> End | None:
        """Wait until an input's end is stored, or `deadline`. Raises `SessionError` if the session stops first."""
        hub, state = self.hub, self.state
        if not hub.has_ended(input_id):
            self.loops.check_ticket(input_id)
            with trio.move_on_at(deadline):
                await hub.until(lambda: hub.has_ended(input_id))
            if not hub.has_ended(input_id):
                return None
        if (event := state.end_of(input_id)) is None:
            journals, position = self.services.journals, state.archived[input_id]
            event = (
                await self.reader.read(partial(read_progress, journals, self.id, input_id, position, hub.stored))
            ).end
        return None if event is None else End(event, self.loops.causes.get(getattr(event, "turn_id", "")))

    async def history(self, loop: str | None) -> list[Message]:
        id = self.loops.first_id if loop is None else id_of(self.state, self.env.rig, loop)
        transcript = held_whole(self.state, id)
        with suppress(SessionError):  # then the end of it was never stored
            await self.hub.wait_stored()
            if transcript is not None:
                return transcript
        return await self.reader.read(
            partial(replay_history, self.services.journals, self.id, self.hub.stored, self.env.rig, id)
        )

    async def compact(self, loop: LoopState, turn_id: str | None, *, keep_recent: bool) -> bool:
        return await compact(self._site_for(loop, turn_id), self.lanes.summarise, keep_recent)

    async def record_at(self, position: int) -> DurableEvent:
        await self.hub.wait_stored(position)
        return (await self.reader.page(position - 1, position))[0]

    async def submit_from_tool(self, site: Site, input_id: str, input: Any, delay: float) -> Ticket:
        """Give input to the conversation that a tool works for, which in a child is that of the loop at the top."""
        loop = site.loop
        while loop.parent_id is not None:
            loop = self.state.loops[loop.parent_id]
        command = self.services.checks.submit(input, None, LoopScope(site).context, False, loop.id, delay)
        command = attrs.evolve(command, input_id=input_id, from_turn=site.turn_id)
        # Not through the intake, which closes at the latch: a tool that has been given grace may still do this.
        if self.lifecycle.closing and all(actor.loop is not site.loop for actor in self.loops.live_actors()):
            raise self.loops.why_closing()  # but not a straggler, which no phase of teardown waits for
        if self.state.input_hooks and self.state.position_of(input_id) is None:
            env, command = self.env, within(command, self.env.limits)
            command = await screen_submit(self.id, env.rig, env.jobs, command, self.state.values)
        await self.loops.send(loop.id, command, Until.STORED)
        return Ticket(LocalVerbs(self), input_id)

    async def delegation_server(self, loop: LoopState) -> tuple[Sequence[str], Mapping[str, str]]:
        self.loops.check_open()
        if self.broker is None:
            from .broker.listener import Broker

            probe = self.env.world.probe
            self.broker = ((probe and probe.broker_type()) or Broker)(self.env.jobs)
        return await self.broker.endpoint(self._site_for(loop, None))

    def _site_for(self, loop: LoopState, turn_id: str | None) -> Site:
        return Site(self.env, self, loop, turn_id)

    async def _read_inbox(self) -> None:
        await self.inbox.poke().wait()

    def _faulted(self) -> None:
        self._stop(StopReason.FAULT, 0)
        self.env.jobs.cancel(Phase.LOOP_DRAIN)  # at once, whatever grace a shutdown had given

    def _crashed(self, crash: LoopTerminatedError, can_go_on: bool = False) -> None:
        if self.lifecycle.closing or not can_go_on:
            self.failures.note(Phase.LOOP_DRAIN, crash)
            self._stop(StopReason.FAULT, 0)


@protected
class LocalVerbs(Verbs):
    """The verbs of a session that is open here. They fail once it has stopped."""

    def __init__(self, session: OpenSession) -> None:
        super().__init__(session.id, session.services.checks, session.env.rig)
        self._session = session

    async def _send(self, command: SessionCommand, unscreened: bool = False) -> Any:
        return await self._session.send(command)

    async def _ask(self, command: Submit, unscreened: bool) -> tuple[str, End | None]:
        with self._session.callers:
            id, _ = await self._session.intake.apply(command, Until.ANSWERED)
            return id, await self._session.end_of(id)

    async def _end_of(self, input_id: str, place: Any) -> End | None:
        with self._session.callers:
            return await self._session.end_of(input_id)

    async def _withdraw(self, command: Submit) -> None:
        self._session.withdraw(command)
