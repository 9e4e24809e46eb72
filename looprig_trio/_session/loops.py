"""A session's loops: which exist, their actors, and what passes between them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import trio

from looprig_actors import ActorExitedError

from .._actors.loop.actor import LoopActor
from .._base.kinds import SessionErrorKind as Kind
from .._rig.definitions import ForeignLoop, Loop
from .._state.fold import Input, LoopState, Turn
from ..command import Interrupt, Retry, Shutdown, Submit
from ..errors import LoopTerminatedError, SessionError
from ..event import InputAccepted, LoopStarted, TurnRejected
from ..protocols import Tool
from .delegation import delegation_tools, report_back

if TYPE_CHECKING:
    from .supervisor import Supervisor

_CAUSES_KEPT = 64


class Team:
    """A loop that takes input from the user has its name as its id. `causes` are those of recent failures."""

    def __init__(self, session: "Supervisor") -> None:
        self._session, self._state, self._rig = session, session.state, session.rig
        self._actors: dict[str, LoopActor] = {}
        self._crashes: dict[str, LoopTerminatedError] = {}
        self.causes: dict[str, BaseException] = {}
        self.starting: set[str] = set()  # children between a delegation's intent and its admission
        self.first_id = self._rig.loops[0].name
        first = self._state.first_loop
        if first is not None and self._rig._loop(first) is None and self.first_id not in self._state.loops:
            self.first_id = first  # the first loop has been renamed, and keeps its conversation

    def definition(self, loop: LoopState) -> Loop | ForeignLoop | None:
        return self._rig.loops[0] if loop.id == self.first_id else self._rig._loop(loop.name)

    def delegation_tools(self, definition: Loop | ForeignLoop) -> Sequence[Tool]:
        return delegation_tools(definition.delegates) if definition.delegates else ()

    def find(self, name: str | None) -> LoopState:
        """By a definition's name or a child's id. A loop comes into being when it is first addressed."""
        loop_id = self.first_id if name in (None, self._rig.loops[0].name) else str(name)
        if loop_id not in self._state.loops:
            if self._rig._loop(loop_id) is None:
                known = ", ".join(loop.name for loop in self._rig.loops)
                raise SessionError(Kind.LOOP_NOT_FOUND, f"the rig has no loop named {name!r}; it has {known}")
            self._session.hub.publish(LoopStarted(loop=loop_id, loop_id=loop_id))
        return self._state.loops[loop_id]

    async def submit(self, offer: InputAccepted) -> InputAccepted | TurnRejected:
        """Returns the loop's decision, which is not stored yet."""
        try:
            return await self._actor(self._state.loops[offer.loop_id]).ref.ask(partial(Submit, offer))
        except ActorExitedError:
            raise self._exited(offer.loop_id) from self._crashes.get(offer.loop_id)

    async def retry(self, input: Input) -> None:
        try:
            await self._actor(input.loop).ref.ask(partial(Retry, input.id))
        except ActorExitedError:
            raise self._exited(input.loop.id) from self._crashes.get(input.loop.id)

    def cancel(self, loop_id: str, input_ids: Iterable[str], *, priority: bool = True) -> None:
        if (actor := self._actors.get(loop_id)) is not None:
            actor.ref.post(Interrupt(tuple(input_ids)), priority=priority)

    async def interrupt(self, loops: Iterable[LoopState]) -> bool:
        """Every loop is told before any runs again, so none mistakes another's interruption for a result."""
        doomed = []
        for loop in loops:
            if inputs := [input for input in loop.unfinished() if input.turn or not input.from_user]:
                self.cancel(loop.id, [input.id for input in inputs])
                doomed += inputs
        await self._session.hub.until(lambda: all(self.has_ended(input) for input in doomed))
        return bool(doomed)

    async def restore(self, *, resume: bool) -> None:
        """Returns once every loop with work has looked at it, and what it settled is stored."""
        busy = list(self._state.busy.values())
        actors = [self._actor(loop) for loop in busy]
        looked = [trio.Event() for _ in actors]
        for actor, event in zip(actors, looked, strict=True):
            actor.ref.post(event.set)
        if not resume:
            await self.interrupt(busy)  # on the priority lane, so ahead of the above
        for event in looked:
            await event.wait()
        await self._session.hub.wait_stored()

    def has_ended(self, input: Input) -> bool:
        """Whether its end is stored."""
        return (end := input.end) is not None and end.seq <= self._session.hub.stored

    def wake(self, loop: LoopState) -> None:
        if not self._session.closing and loop.id not in self._crashes:
            self._actor(loop).wake()

    def turn_ended(self, turn: Turn, cause: BaseException | None) -> None:
        self.causes.pop(turn.id, None)
        if cause is not None:
            self.causes[turn.id] = cause
            if len(self.causes) > _CAUSES_KEPT:
                del self.causes[next(iter(self.causes))]
        if (parent := turn.loop.parent) is None:
            self._session.turn_ended()
        elif report_back(self._session, turn, parent):
            self.wake(parent)
        if turn.loop.children:
            for child in [loop for loop in self._state.busy.values() if loop.parent is turn.loop]:
                self.wake(child)  # it may be working for the turn that has just ended

    def snapshot(self) -> list[LoopActor]:
        return [actor for actor in self._actors.values() if not actor.ref.exited]

    def send_shutdown(self, actors: Iterable[LoopActor], grace: float) -> dict[str, trio.Event]:
        """Returns, for each loop at work, the signal that it has the command."""
        signals = {}
        for actor in actors:
            command = Shutdown(grace, trio.Event())
            actor.ref.post(command, priority=True)
            if not actor.ref.exited and actor.loop.turn is not None:
                signals[actor.loop.name if actor.loop.parent is None else actor.loop.id] = command.received
        return signals

    def _actor(self, loop: LoopState) -> LoopActor:
        actor = self._actors.get(loop.id)
        if actor is None or actor.ref.exited:
            if self._session.closing or loop.id in self._crashes:
                raise self._exited(loop.id)
            on_crash = partial(self._crashed, loop)
            actor = self._actors[loop.id] = self._session.jobs.context.run(LoopActor, self._session, loop, on_crash)
        return actor

    def _exited(self, loop_id: str) -> SessionError:
        if loop_id in self._crashes:
            return SessionError(Kind.LOOP_EXITED, cause=self._crashes[loop_id])
        return self._session.why_closing()

    def _crashed(self, loop: LoopState, crash: Exception) -> None:
        error = self._crashes[loop.id] = LoopTerminatedError(loop.id, crash)
        try:
            self._actors[loop.id].fail_all(error)
        except Exception as second:  # its state cannot be trusted, so nothing more of it may be stored
            self._session.hub.fail(LoopTerminatedError(loop.id, second))
        self._session.crashed(error, fatal=loop.parent is None)
