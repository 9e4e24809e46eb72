"""Reading a whole conversation from the journal, since a state holds only what its model can still see."""

from collections.abc import Callable

import attrs

from .. import event as ev
from .._rig.definitions import Rig, find_loop
from .._state.data import LoopState, State
from .._state.names import loops_called, only_one
from .._state.records import ForkPoint, first_loop_id
from ..errors import InvalidArgumentError
from ..messages import AssistantMessage, Message, ToolCall, ToolResult
from .journals import Journals
from .replay import fold_stored, restore


class _Reading:
    """A replay that keeps what compaction drops. It reads `loop_id`, or the loop that takes the session's input.

    `mark` is how that loop stood before the turn that the input `marked` joined.
    """

    def __init__(self, rig: Rig | None, marked: str | None = None, loop_id: str | None = None) -> None:
        self.state, self._rig, self._marked, self._loop_id = State(), rig, marked, loop_id
        self.mark: ForkPoint | None = None
        self._dropped: dict[str, list[Message]] = {}
        self._withdrawn: dict[str, set[int]] = {}
        self._before_turn: dict[str, ForkPoint] = {}

    async def run(self, journals: Journals, session_id: str, end: int) -> None:
        while self.state.seq < end:
            for event in await journals.page(session_id, self.state.seq, end):
                if self._marked is not None and _input_entering(event, self.loop.id) == self._marked:
                    self.mark = self.last_point()
                self._before(event)
                fold_stored(self.state, event, session_id)

    def _before(self, event: ev.DurableEvent) -> None:
        if isinstance(event, ev.Compacted) and self._loop_id in event.forgotten:
            self._dropped[self.loop.id] = self.messages()
        if not isinstance(event, ev.LoopEvent) or event.loop_id not in self.state.loops:
            return
        if event.parent_call and event.loop_id != self._loop_id:
            return
        loop = self.state.loops[event.loop_id]
        if isinstance(event, ev.Compacted | ev.Forked):
            self._dropped.setdefault(loop.id, []).extend(loop.as_written()[: event.upto - loop.compacted])
            self._withdrawn.setdefault(loop.id, set()).update(loop.withdrawn)
        elif isinstance(event, ev.TurnStarted):
            self._before_turn[loop.id] = self._now(loop)

    def _now(self, loop: LoopState) -> ForkPoint:
        values, tokens = tuple(self.state.values.items()), self.state.inherited_tokens + self.state.usage.total_tokens
        kept = tuple(position for each in loop.long_results.values() for position, _, _ in each.pieces)
        point = ForkPoint(
            loop.length, loop.compacted, loop.summary, loop.name, tokens, values=values, long_results=kept
        )
        return attrs.evolve(point, context_tokens=loop.context_tokens, counted=loop.counted, floor=loop.floor)

    @property
    def loop(self) -> LoopState:
        id = self._loop_id or first_loop_id(self._rig, self.state)
        return self.state.loops.get(id) or LoopState(id, id)  # a loop comes into being when it is first addressed

    def messages(self) -> list[Message]:
        return [*self._dropped.get(self.loop.id, ()), *self.loop.as_written()]

    def withdrawn(self) -> list[int]:
        return sorted({*self._withdrawn.get(self.loop.id, ()), *self.loop.withdrawn})

    def last_point(self) -> ForkPoint:
        return self._now(self.loop) if self.loop.turn_id is None else self._before_turn[self.loop.id]


def _input_entering(event: ev.DurableEvent, loop_id: str) -> str | None:
    """The id of the input that this event brings into a loop's conversation, or withdraws from its queue."""
    if not isinstance(event, ev.LoopEvent) or event.loop_id != loop_id:
        return None
    if isinstance(event, ev.TurnFoldedInto | ev.InputCancelled):
        return event.input_id
    return event.turn_id if isinstance(event, ev.TurnStarted) else None


def id_of(state: State, rig: Rig | None, name: str) -> str:
    """The id of the loop whose history is asked for. For one of the rig's that has had no input, that is its name."""
    return only_one(loops_called(state, rig, name), name) or name


def held_whole(state: State, id: str) -> list[Message] | None:
    """A loop's conversation, unless a part of it is only in the journal."""
    if (loop := state.loops.get(id)) is None:
        return None if id in state.started_as else []
    return None if loop.compacted else loop.as_written()


async def read_history(
    journals: Journals, session_id: str, end: int, rig: Rig | None, name: str | None
) -> list[Message]:
    """The conversation of the loop with this id or name, or of the first."""
    if name is None:
        return await replay_history(journals, session_id, end, rig, None)
    state, _ = await restore(journals, session_id, end)
    messages = held_whole(state, id := id_of(state, rig, name))
    return await replay_history(journals, session_id, end, rig, id) if messages is None else messages


async def replay_history(
    journals: Journals, session_id: str, end: int, rig: Rig | None, loop_id: str | None
) -> list[Message]:
    reading = _Reading(rig, loop_id=loop_id)
    await reading.run(journals, session_id, end)
    return reading.messages()


async def read_for_fork(
    journals: Journals, source: str, before: str | None, rig: Rig, new_id: Callable[[], str]
) -> tuple[tuple[Message, ...], ForkPoint]:
    """The finished turns before an input, with new ids for their calls: a call's id is an idempotency key."""
    reading = _Reading(rig, before)
    # To the end, since a refused input may be withdrawn later, and a fork has no ticket to withdraw it by.
    await reading.run(journals, source, (await journals.row(source)).tip)
    waiting = reading.state.inputs.get(before or "")
    if before is not None and not (reading.mark or (waiting and waiting.accepted.loop_id == reading.loop.id)):
        raise InvalidArgumentError(f"the conversation of session {source!r} has no input {before!r:.250}")
    point, prefix, ids = reading.mark or reading.last_point(), new_id(), dict[str, str]()
    made = 0
    messages: list[Message] = []
    for message in reading.messages()[: point.length]:
        if isinstance(message, ToolResult):
            message = attrs.evolve(message, call_id=ids[message.call_id])
        elif isinstance(message, AssistantMessage) and message.tool_calls:
            ids = {call.id: f"{prefix}-{number}" for number, call in enumerate(message.tool_calls, made + 1)}
            made += len(ids)
            parts = [
                attrs.evolve(part, id=ids[part.id]) if isinstance(part, ToolCall) else part for part in message.content
            ]
            message = attrs.evolve(message, content=parts)
        messages.append(message)
    withdrawn = tuple(position for position in reading.withdrawn() if point.upto <= position < point.length)
    answering = point.answering if find_loop(rig, point.answering) else ""
    records = [(await journals.page(source, position - 1, position))[0] for position in point.long_results]
    point = attrs.evolve(point, kept=[each for each in records if isinstance(each, ev.LongResultKept)])
    if reading.mark is None:  # a running turn is left out, but not a tenant that was set meanwhile
        point = attrs.evolve(point, values=tuple(reading.state.values.items()))
    return tuple(messages), attrs.evolve(point, source=source, before=before, answering=answering, withdrawn=withdrawn)
