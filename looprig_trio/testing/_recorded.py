"""A stored session as a model, so that a conversation from production can be run again in a test."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import attrs
import trio

from .. import event as ev
from .._base.kinds import ToolStatus
from .._runtime.client import connect
from ..aio._calls import on_trio
from ..errors import ModelError
from ..messages import AssistantMessage, Message, Reasoning, ToolCall, ToolResult, UserMessage
from ..protocols import Model, ModelRequest, ModelResponse
from ..protocols._store import Store
from ._choices import current_run
from ._model import FunctionModel

# The statuses that a fault or a person gives a call. They say nothing of the tool, and change what later calls find.
_CUT_OFF = (ToolStatus.UNKNOWN, ToolStatus.NOT_STARTED, ToolStatus.DENIED)
_SHOWN = 200


class ConversationDiffersError(ModelError, AssertionError):
    """A request differs from the recording. It fails the turn and, as a failed assertion, an exploration too."""


class _Entry(NamedTuple):
    """A message of the recording. One that is not `exact` holds ids that the runtime makes anew, or a summary."""

    message: Message
    seq: int
    response: ModelResponse | None = None
    exact: bool = True


_Segment: TypeAlias = list[_Entry]  # a message of the user's, and all that follows it up to the next


class _Difference(NamedTuple):
    position: int
    told: str


async def recorded_model(store: str | os.PathLike[str] | Store, id: str) -> Model:
    """A model that gives the stored replies of the session `id` again, to each of its loops and children.

    It can be made on Trio or on asyncio. It keeps no state, so any number of runs can share it. If a request differs
    from the stored conversation, it fails and says where. Results are not compared once a call has been cut off or
    denied, there or here. Past the end of a turn that has no stored answer it raises `ModelError`, as it does for a
    hustle, whose reply is not stored.

    Raises `SessionNotFoundError` if the store has no such session, and `StoreError` if it cannot be opened.
    """
    if not trio.lowlevel.in_trio_task():
        return await on_trio(recorded_model, store, id)
    events: list[ev.DurableEvent] = []
    async with connect(store) as client:
        while page := await client.read_events(id, after=len(events)):
            events += page
    return FunctionModel(_Recording(id, events).reply)


class _Recording:
    def __init__(self, session_id: str, events: Iterable[ev.DurableEvent]) -> None:
        self._id = session_id
        self._transcripts: dict[str, list[_Entry]] = defaultdict(list)  # by the loop's id
        self._names: dict[str, set[str]] = defaultdict(set)
        self._inputs: dict[str, _Entry] = {}
        self._delegations: set[str] = set()
        self._hustles: set[str] = set()
        self._summarisers = {"compaction"}  # older journals do not mark their runs
        self._compactions: list[ev.Compacted] = []
        for event in events:
            if isinstance(event, ev.LoopEvent):
                self._names[event.loop_id].add(event.loop)
                self._transcripts[event.loop_id] += self._entries_of(event)
            elif isinstance(event, ev.HustleStarted):
                self._hustles.add(event.name)
                if event.compacts:
                    self._summarisers.add(event.name)
        self._conversations = [(id, _segments(entries)) for id, entries in self._transcripts.items()]
        for compacted in self._compactions:
            summary = _Entry(UserMessage(compacted.summary), compacted.seq, exact=False)
            rest = _in_order(self._transcripts[compacted.loop_id])[compacted.upto :]
            self._conversations.append((compacted.loop_id, _segments([summary, *rest])))

    def _entries_of(self, event: ev.LoopEvent) -> list[_Entry]:
        match event:
            case ev.HistoryImported():
                return [_Entry(message, event.seq) for message in event.messages]
            case ev.InputAccepted():
                self._inputs[event.input_id] = _Entry(event.message, event.seq, exact=event.reports_on is None)
            case ev.TurnStarted(turn_id=id) | ev.TurnFoldedInto(input_id=id):
                return [self._inputs[id]]
            case ev.OutputRejected():
                return [_Entry(event.message, event.seq)]
            case ev.ModelReplied() if event.message.content:
                return [_Entry(event.message, event.seq, _response_of(event))]
            case ev.TurnDone(from_tool=True) if event.text:  # it may be clipped, and its result has been compared
                return [_Entry(AssistantMessage(event.text), event.seq, exact=False)]
            case ev.DelegationRequested():
                self._delegations.add(event.call_id)
            case ev.ToolCallCompleted():
                return [_Entry(event.result, event.seq, exact=event.call_id not in self._delegations)]
            case ev.HandedOff(to=name) | ev.Forked(answering=name):
                self._names[event.loop_id].add(name)
            case ev.InputDropped():  # from here on the model saw a note in its place
                transcript, dropped = self._transcripts[event.loop_id], self._inputs[event.input_id]
                transcript[:] = [
                    entry._replace(exact=False) if entry.seq >= dropped.seq else entry for entry in transcript
                ]
            case ev.Compacted():
                self._compactions.append(event)
        return []

    def reply(self, request: ModelRequest) -> ModelResponse:
        asked = _segments(_Entry(message, position) for position, message in enumerate(request.messages, 1))
        stored = [segments for id, segments in self._conversations if request.loop in self._names[id]]
        if not stored and request.loop in self._summarisers and self._compactions:
            return ModelResponse(self._summary(request))
        if not stored:
            error = ModelError if request.loop in self._hustles else ConversationDiffersError
            raise error(f"the session {self._id!r} has no stored replies of {request.loop!r}")
        found = [_follow(asked, segments) for segments in stored]
        for response in found:
            if isinstance(response, ModelResponse):
                return response
        if None in found:
            raise ModelError(f"the session {self._id!r} has no further reply in this turn of {request.loop!r}")
        position, told = max(each for each in found if isinstance(each, _Difference))
        raise ConversationDiffersError(
            f"message {position} of {request.loop!r} differs from the session {self._id!r}: {told}"
        )

    def _summary(self, request: ModelRequest) -> str:
        """The stored summary with which to answer a compaction: the one after the last that the request holds."""
        summaries = [compacted.summary for compacted in self._compactions]
        done = [number for number, summary in enumerate(summaries, 1) if summary in request.messages[0].text]
        return summaries[min(max(done, default=0), len(summaries) - 1)]


def _response_of(event: ev.ModelReplied) -> ModelResponse:
    """Rebuild a stored reply as the provider gave it, before the runtime put ids of its own on the calls."""
    parts = [
        ToolCall(part.name, part.arguments_json, id=part.provider_id) if isinstance(part, ToolCall) else part
        for part in event.message.content
    ]
    message = attrs.evolve(event.message, content=parts)
    return ModelResponse(message, usage=event.usage, model=event.model)


def _in_order(entries: Iterable[_Entry]) -> list[_Entry]:
    """Put results after their reply, in the order of its calls, as a model gets them. They are stored as they come."""
    ordered: list[_Entry] = []
    entries = list(entries)
    results = {entry.message.call_id: entry for entry in entries if isinstance(entry.message, ToolResult)}
    for entry in entries:
        if not isinstance(entry.message, ToolResult):
            ordered.append(entry)
        if isinstance(entry.message, AssistantMessage):
            ordered += [results[call.id] for call in entry.message.tool_calls if call.id in results]
    return ordered


def _segments(entries: Iterable[_Entry]) -> list[_Segment]:
    segments: list[_Segment] = []
    for entry in _in_order(entries):
        if isinstance(entry.message, UserMessage) or not segments:
            segments.append([])
        if not (isinstance(entry.message, AssistantMessage) and entry.message.interrupted):
            segments[-1].append(entry)
    return segments


def _follow(asked: Sequence[_Segment], stored: Sequence[_Segment]) -> ModelResponse | _Difference | None:
    """Compare a request with a recording, and return the next reply, the first difference, or `None` for no reply.

    An earlier segment may have been cut short.
    """
    disturbed = (run := current_run()) is not None and run.disturbed
    remaining, theirs = iter(stored), list[_Entry]()
    for ours in asked:
        theirs = next(remaining, [])
        while disturbed and theirs and not _alike(ours[0].message, theirs[0]):  # that turn never came about here
            theirs = next(remaining, [])
        for entry, recorded in zip_longest(ours, theirs[: len(ours)]):
            if recorded is None and isinstance(entry.message, ToolResult):
                return None  # the session stopped with this call open
            if recorded is None:
                return _Difference(entry.seq, f"it is {_shown(entry.message)}, and the recording has ended")
            if isinstance(entry.message, ToolResult) and isinstance(recorded.message, ToolResult):
                disturbed = disturbed or entry.message.status in _CUT_OFF or recorded.message.status in _CUT_OFF
                if disturbed:
                    continue
            if not _alike(entry.message, recorded):
                told = f"it is {_shown(entry.message)}, where event {recorded.seq} has {_shown(recorded.message)}"
                return _Difference(entry.seq, told)
        disturbed = disturbed or (len(ours) < len(theirs) and ours is not asked[-1])
    return theirs[len(asked[-1])].response if len(theirs) > len(asked[-1]) else None


def _alike(message: Message, recorded: _Entry) -> bool:
    if message.role != recorded.message.role or not recorded.exact:
        return message.role == recorded.message.role
    return _gist(message) == _gist(recorded.message)


def _gist(message: Message) -> list[object]:
    parts = [part for part in message.content if not isinstance(part, Reasoning)]
    gist: list[object] = [(part.name, part.arguments_json) if isinstance(part, ToolCall) else part for part in parts]
    return [*gist, message.status] if isinstance(message, ToolResult) else gist


def _shown(message: Message) -> str:
    text = repr(message.text[:_SHOWN])
    if isinstance(message, ToolResult):
        return f"the result {text} ({message.status})"
    if isinstance(message, AssistantMessage) and message.tool_calls:
        return f"a call to {', '.join(call.name for call in message.tool_calls)}"
    return f"the {message.role}'s {text}"
