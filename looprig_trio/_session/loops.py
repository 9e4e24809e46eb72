"""A session's directory of loops: it starts their actors, gets commands to them, and wakes one for another."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import trio

from .. import event as ev
from .._actors.hub.hub import Hub
from .._actors.loop.actor import LoopActor, Request, forgotten_child
from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, TurnFailureReason
from .._jobs.site import Environment, Lifecycle, SiteFor, Until, closing_error
from .._jobs.suspects import Suspects
from .._rig.definitions import find_loop
from .._state import records
from .._state.children import stopped_since, work_under
from .._state.commands import Command, Expire, Sent
from .._state.data import Ending, LoopState, State
from .._state.inputs import interruptible
from .._state.names import loops_called, only_one
from ..command import Interrupt
from ..errors import InvalidArgumentError, LooprigError, LoopTerminatedError, SessionError

_CAUSES_KEPT = 64
_FOR_THE_PARENT = ev.InputAccepted | ev.InputCancelled | Ending


@protected
class Loops:
    """The loops of one session. One that takes input from users has its name as its id.

    `causes` are the errors behind recent failed turns. `on_crash` is also told whether the session can go on.
    `on_held` is called when the rig turns out unable to carry some work on.
    """

    on_held: Callable[[], object] = bool

    def __init__(
        self,
        env: Environment,
        site_for: SiteFor,
        hub: Hub,
        state: State,
        lifecycle: Lifecycle,
        suspects: Suspects,
        read_inbox: Callable[[], Awaitable[None]],
        on_crash: Callable[[LoopTerminatedError, bool], None],
    ) -> None:
        self._env, self._site_for, self._hub, self._on_crash = env, site_for, hub, on_crash
        self.state, self.lifecycle, self.suspects, self.read_inbox = state, lifecycle, suspects, read_inbox
        self._actors: dict[str, LoopActor] = {}
        self._crashes: dict[str, LoopTerminatedError] = {}
        self.causes: dict[str, BaseException] = {}
        self.first_id = records.first_loop_id(env.rig, state)

    def check_open(self) -> None:
        if self.lifecycle.closing:
            raise self.why_closing()

    def check_ticket(self, input_id: str) -> None:
        if self.state.position_of(input_id) is None:
            raise InvalidArgumentError(f"session {self._env.session_id!r} has no ticket {input_id!r:.250}")

    def why_closing(self) -> SessionError:
        return self._hub.why_closed() if self._hub.fault is not None else closing_error()

    def find(self, name: str | None) -> LoopState:
        """The loop with a definition's name or a child's id. A loop comes into being when it is first addressed."""
        rig = self._env.rig
        id = self.first_id if name in (None, rig.loops[0].name) else str(name)
        if id not in self.state.loops and find_loop(rig, id) is None:
            problem = f"the rig has no loop named {name!r:.250}; it has {', '.join(loop.name for loop in rig.loops)}"
            raise SessionError(SessionErrorKind.LOOP_NOT_FOUND, problem)
        return self.state.loops.get(id) or self.start(id, id)

    def start(self, name: str, loop_id: str, call_id: str | None = None, parent_id: str | None = None) -> LoopState:
        """The loop with this id, which is made if it does not exist."""
        for event in records.loop_started(self.state, name, loop_id, call_id, parent_id):
            self._hub.publish(event)
        return self.state.loops[loop_id]

    async def send(self, loop_id: str, command: Command, until: Until, sent: Sent | None = None) -> Any:
        """Have a loop decide a command. Returns the outcome, or raises the refusal."""
        await trio.lowlevel.checkpoint_if_cancelled()
        hub, request = self._hub, Request(command, sent, trio.Event() if until is Until.DECIDED else None)
        loop = self.state.loops.get(loop_id)

        def is_over() -> bool:
            if hub.stored < request.seq:
                return False
            if until is Until.STORED or isinstance(request.outcome, LooprigError):
                return True
            is_running = loop is not None and loop.turn_id == request.outcome[0]  # as at most commits
            return not is_running and hub.has_ended(request.outcome[0])

        self._deliver(loop_id, request)
        try:
            await (hub.until(is_over) if request.decided is None else request.decided.wait())
        except SessionError:
            if hub.stored < request.seq:  # or else the command counts, and only its answer will not come from here
                raise
        if isinstance(request.outcome, LooprigError):
            raise request.outcome
        return request.outcome

    def post(self, loop_id: str, command: Command) -> None:
        """Send a command, and do not wait."""
        self._deliver(loop_id, Request(command))

    def decide(self, loop_id: str, command: Command) -> Any:
        """Have a loop decide a command in the caller's own task. Returns the outcome, or raises the refusal.

        Nothing can then come between a step's end and its record, or between that and the next step's start.
        """
        if loop_id not in self.state.loops:
            raise forgotten_child()
        request, seq = Request(command, decided=trio.Event()), self.state.seq
        try:
            (self._actors.get(loop_id) or self._new_actor(loop_id)).take(request)
        except Exception as error:  # its state cannot be trusted, and the job that called must not hide that
            self._hub.fail(LoopTerminatedError(loop_id, error))
        if self.state.seq > seq:
            self._deliver(loop_id, None)
        if isinstance(request.outcome, LooprigError):
            raise request.outcome
        return request.outcome

    async def interrupt(
        self, loop_ids: Iterable[str], sent_at: int | None = None, *, even_closing: bool = False
    ) -> bool:
        """Stop the work that these loops have, or had at a position of the journal. Returns whether there was any."""
        hub, sent_at, stopped = self._hub, self.state.seq if sent_at is None else sent_at, False
        await trio.lowlevel.checkpoint_if_cancelled()
        # Again, since a tool of one loop can give another a new turn before its own has heard.
        while doomed := interruptible(self.state, filter(self.state.loops.__contains__, loop_ids), sent_at):
            if not even_closing:
                self.check_open()
            # Every loop is told before any runs again, so none mistakes another's interruption for a result.
            for loop_id, input_ids in doomed.items():
                self._deliver(loop_id, Request(Interrupt(input_ids)), priority=True)
            await hub.until(lambda: all(hub.has_ended(id) for ids in doomed.values() for id in ids))
            stopped = True
        return stopped

    def interrupt_one(self, name: str, sent_at: int | None) -> bool:
        """Stop the work of the loop with this id or name, and its descendants'. Returns whether there was any.

        It is all one commit, and parents go first, so none mistakes its child's interruption for a result.
        """
        state, sent_at = self.state, self.state.seq if sent_at is None else sent_at
        called = loops_called(state, self._env.rig, name)
        target = only_one([id for id in called if work_under(state, id, sent_at)], name)
        # Again, since a child whose answer was in the mail ends with a report, which is more work for its parent.
        while target and (doomed := work_under(state, target, sent_at)):
            for loop_id, input_ids in doomed.items():
                self.decide(loop_id, Interrupt(input_ids, tells_parent=loop_id == target))
        return stopped_since(state, called, sent_at)  # so a repeat says what its first application did

    async def resume(self, now: float) -> None:
        """End the waits that were due by `now`, and have every loop carry on. Returns once that is stored."""
        looks = {id: trio.Event() for id in (*self.state.busy, *self.state.alarms)}
        for id, decided in looks.items():
            self._deliver(id, Request(Expire(now, self._env.world.now()), decided=decided))
        for decided in looks.values():
            await decided.wait()
        if self.state.seq > self._hub.stored:
            await self._hub.wait_stored()

    def live_actors(self) -> list[LoopActor]:
        return [actor for actor in self._actors.values() if not actor.ref.exited]

    def forget_actors(self) -> None:
        """Let go of the actors once all have exited, since each refers back to the session."""
        self._actors.clear()

    def published(self, loop_id: str, event: ev.DurableEvent, cause: BaseException | None) -> None:
        """Wake whoever else has to know of a loop's event."""
        loops = self.state.loops
        if isinstance(event, ev.LoopEvent) and event.loop_id != loop_id:
            self._deliver(event.loop_id, None)
        if isinstance(event, ev.StepWithdrawn) and event.step_id in self.state.delegations:
            self._deliver(self.state.delegations[event.step_id].child_id, None)
        if isinstance(event, _FOR_THE_PARENT) and (parent_id := loops[loop_id].parent_id):
            self._deliver(parent_id, None)
        if type(event) is ev.WorkHeld:
            self.on_held()
        if isinstance(event, ev.Compacted):
            self._actors = {id: actor for id, actor in self._actors.items() if id in loops}
        if not isinstance(event, Ending):
            return
        self.causes.pop(event.turn_id, None)
        if cause is not None and isinstance(event, ev.TurnFailed):
            self.causes[event.turn_id] = cause
            if len(self.causes) > _CAUSES_KEPT:
                del self.causes[next(iter(self.causes))]
        if isinstance(event, ev.TurnFailed) and event.reason is TurnFailureReason.CRASH_LIMIT:
            self.suspects.guilty_one_found()
        if loops[loop_id].parent_id is None and self._env.workspace is not None:
            self._env.workspace.turn_ended()
        for child_id in list(self.state.busy) if loops[loop_id].children else ():
            if loops[child_id].parent_id == loop_id:
                self._deliver(child_id, None)  # it may be working for the turn that has just ended

    def crashed(self, crash: LoopTerminatedError, *, acknowledges: bool) -> None:
        self._crashes[crash.loop_id] = crash
        if not acknowledges:  # otherwise its answer to `Stop` carries the error
            self._on_crash(crash, self.state.loops[crash.loop_id].parent_id is not None)

    def _new_actor(self, loop_id: str) -> LoopActor:
        site = self._site_for(self.state.loops[loop_id], None)
        return LoopActor(site, self._hub, self, self._crashes.get(loop_id))

    def _deliver(self, loop_id: str, request: Request | None, *, priority: bool = False) -> None:
        actor = self._actors.get(loop_id)
        if actor is not None and not actor.ref.exited:
            actor.ref.post(request, priority=priority)
        elif loop_id in self.state.loops:
            actor = self._new_actor(loop_id)
            if not self.lifecycle.closing:  # no task starts after the latch, or teardown would not know of it
                self._actors[loop_id] = actor
                actor.start().post(request, priority=priority)
            elif request is not None:
                actor.take(request)
        elif request is not None:
            request.settle(forgotten_child(), self.state.seq, self._hub)
