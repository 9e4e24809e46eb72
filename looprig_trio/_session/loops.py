"""The supervisor's directory of loops: it starts them, and gets mail to their actors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from looprig_actors import ActorExitedError

from .._actors.loop.actor import Envelope, Look, LoopActor
from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind as Kind
from .._jobs.host import Host
from .._rig.definitions import ForeignLoop, Loop, Rig, find_loop
from .._state.commands import Command
from .._state.data import LoopState, State, Turn
from .._state.rules import interruptible
from ..command import Interrupt
from ..errors import LoopTerminatedError, SessionError
from ..event import DurableEvent, LoopStarted

_CAUSES_KEPT = 64


def first_loop_id(rig: Rig | None, state: State) -> str:
    """Of the loop that takes the session's input. If it has been renamed in the rig, it keeps its conversation."""
    stored = state.first_loop
    if rig is None or (stored is not None and find_loop(rig, stored) is None and rig.loops[0].name not in state.loops):
        return str(stored)
    return rig.loops[0].name


@protected
class Loops:
    """A loop that takes input from the user has its name as its id. `causes` are those of recent failures."""

    def __init__(self, host: Host, on_crash: Callable[[LoopTerminatedError, bool], None]) -> None:
        """`on_crash` is also told whether the session can go on, as it can without a child."""
        self._host, self._state, self._rig, self._on_crash = host, host.state, host.rig, on_crash
        self._actors: dict[str, LoopActor] = {}
        self._crashes: dict[str, LoopTerminatedError] = {}
        self.causes: dict[str, BaseException] = {}
        self.first_id = first_loop_id(self._rig, self._state)

    def definition(self, loop: LoopState) -> Loop | ForeignLoop | None:
        """If the rig has lost the one that a conversation was handed to, that goes back to where it began."""
        for name in loop.name, loop.id:
            if found := self._rig.loops[0] if name == self.first_id else find_loop(self._rig, name):
                return found
        return None

    def find(self, name: str | None) -> LoopState:
        """By a definition's name or a child's id. A loop comes into being when it is first addressed."""
        loop_id = self.first_id if name in (None, self._rig.loops[0].name) else str(name)
        if loop_id not in self._state.loops and find_loop(self._rig, loop_id) is None:
            known = ", ".join(loop.name for loop in self._rig.loops)
            raise SessionError(Kind.LOOP_NOT_FOUND, f"the rig has no loop named {name!r:.250}; it has {known}")
        return self._state.loops.get(loop_id) or self.start(loop_id, loop_id)

    def start(self, name: str, loop_id: str, call_id: str | None = None, parent_id: str | None = None) -> LoopState:
        """Does nothing if the loop exists."""
        if loop_id not in self._state.loops:
            self._host.hub.publish(LoopStarted(loop=name, loop_id=loop_id, parent_call=call_id, parent_id=parent_id))
        return self._state.loops[loop_id]

    async def send(self, loop_id: str, command: Command) -> Sequence[DurableEvent]:
        """Returns the events that the command led to, which are not stored yet, or raises its refusal."""
        if loop_id in self._crashes or (actor := self._actor(loop_id)) is None:
            raise self._why_exited(loop_id)
        try:
            return await actor.ref.ask(partial(Envelope, command))
        except ActorExitedError:
            raise self._why_exited(loop_id) from self._crashes.get(loop_id)

    def post(self, loop_id: str, command: Command | Look, *, priority: bool = False) -> None:
        if (actor := self._actor(loop_id)) is not None:
            actor.ref.post(Envelope(command), priority=priority)

    def wake(self, loop_id: str) -> None:
        self.post(loop_id, Look())

    async def interrupt(self, loop_ids: Iterable[str], sent_at: int | None = None) -> bool:
        """Every loop is told before any runs again, so none mistakes another's interruption for a result."""
        doomed = interruptible(self._state, loop_ids, sent_at)
        for loop_id, input_ids in doomed.items():
            self.post(loop_id, Interrupt(input_ids), priority=True)
        hub = self._host.hub
        await hub.until(lambda: all(hub.has_ended(id) for input_ids in doomed.values() for id in input_ids))
        return bool(doomed)

    async def resume(self) -> None:
        """Returns once every loop with work or a wait has looked at it, and what it settled is stored."""
        ids = dict.fromkeys([*self._state.busy, *(wait.loop_id for wait in self._state.waits.values())])
        actors = filter(None, map(self._actor, ids))
        for looked in [actor.ref.ask_nowait(partial(Envelope, Look())) for actor in actors]:
            try:
                await looked.wait()
            except ActorExitedError:
                continue  # it has crashed, and has reported that itself
        if self._state.seq > self._host.hub.stored:
            await self._host.hub.wait_stored()

    def turn_ended(self, turn: Turn, cause: BaseException | None) -> None:
        self.causes.pop(turn.id, None)
        if cause is not None:
            self.causes[turn.id] = cause
            if len(self.causes) > _CAUSES_KEPT:
                del self.causes[next(iter(self.causes))]
        loops = self._state.loops
        if (parent_id := loops[turn.loop_id].parent_id) is None:
            if self._host.workspace is not None:
                self._host.workspace.turn_ended()
        elif loops[parent_id].reports:
            self.wake(parent_id)
        for child_id in [id for id in self._state.busy if loops[id].parent_id == turn.loop_id]:
            self.wake(child_id)  # it may be working for the turn that has just ended

    def live_actors(self) -> list[LoopActor]:
        return [actor for actor in self._actors.values() if not actor.ref.exited]

    def _actor(self, loop_id: str) -> LoopActor | None:
        """No actor starts after the latch, or teardown would not know of it."""
        actor = self._actors.get(loop_id)
        if actor is None or actor.ref.exited:
            if self._host.closing:
                return None
            loop, crash = self._state.loops[loop_id], self._crashes.get(loop_id)
            # From the session's own context, so that it inherits no caller's variables.
            actor = self._actors[loop_id] = self._host.jobs.context.run(
                LoopActor, self._host, loop, self._crashed, crash
            )
        return actor

    def _why_exited(self, loop_id: str) -> SessionError:
        if loop_id in self._crashes:
            return SessionError(Kind.LOOP_EXITED, cause=self._crashes[loop_id])
        return self._host.why_closing()

    def _crashed(self, crash: LoopTerminatedError, acknowledges: bool) -> None:
        self._crashes[crash.loop_id] = crash
        if not acknowledges:  # otherwise its answer to `Shutdown` carries the error
            self._on_crash(crash, self._state.loops[crash.loop_id].parent_id is not None)
