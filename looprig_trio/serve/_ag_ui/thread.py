"""A session's conversation as a page sees it: a fold of the end of its journal.

Ids follow from the journal, so a message has the same one while it streams, after a reload and on any server.
"""

from collections.abc import Container, Iterable, Sequence
from typing import TypeAlias

import attrs
from ag_ui import core as ag

from ... import AssistantMessage, Document, Image, Message, Runtime, SessionStatus, ToolCall, ToolResult, UserMessage
from ... import event as ev
from .messages import reply_messages, tool_message, user_message

KEY = "ag-ui:"  # and the message's id

_MOST_MESSAGES = 500
_MOST_BYTES = 4 * 2**20
_MOST_BYTES_OF_ONE = 2**20  # a larger message counts for no more, so that it does not hide those before it
_MOST_EVENTS = 50_000
_EVENTS_PAST_THE_PAGE = 5_000  # once one of the page's messages is found, since children may have written most
_EVENTS_A_READ = 128

End: TypeAlias = ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted | ev.InputCancelled


@attrs.define
class Input:
    """An input to the conversation. It has a `message` if a user wrote it, and a `turn_id` once it has been read."""

    accepted: ev.InputAccepted
    message: ag.UserMessage | None
    turn_id: str | None = None
    is_withdrawn: bool = False


class Thread:
    """The conversation of the loop `loop_id`. It `is_cut` if it lacks the beginning.

    A result has the id that it has among the page's `own` messages, if it is there.
    """

    def __init__(self, loop_id: str, own: Iterable[ag.Message]) -> None:
        self.loop_id, self.is_cut = loop_id, False
        self._result_ids = {each.tool_call_id: each.id for each in own if isinstance(each, ag.ToolMessage)}
        self.messages: dict[str, ag.Message] = {}
        self.inputs: dict[str, Input] = {}
        self.by_message: dict[str, Input] = {}
        self.queued: dict[str, Input] = {}
        self.last_turn: str | None = None
        self.last_reply_seq = 0
        self.reply_id: str | None = None  # of the model's next reply
        self.calls: dict[str, ToolCall] = {}  # the loop's own that have no result
        self.other_calls: dict[str, ToolCall] = {}
        self.deferred: dict[str, ev.ToolCallDeferred] = {}
        self._ends: dict[str, End] = {}
        self._scheduled: str | None = None
        self._has_replied = False

    @property
    def running_turn(self) -> str | None:
        return None if self.last_turn in self._ends else self.last_turn

    def turn_of(self, input_id: str) -> str:
        return (input_id in self.inputs and self.inputs[input_id].turn_id) or input_id

    def end_of(self, input_id: str) -> End | None:
        return self._ends.get(self.turn_of(input_id))

    def owns(self, event: ev.Event) -> bool:
        return isinstance(event, ev.LoopEvent | ev.LiveEvent) and event.loop_id == self.loop_id

    def take(self, event: ev.DurableEvent) -> bool:
        """Fold the next event. Returns whether it settles what the page should show."""
        match event:
            case ev.ToolCallDeferred():
                self.deferred[event.call_id] = event
            case ev.ToolCallCompleted():
                self.deferred.pop(event.call_id, None)
                self.other_calls.pop(event.call_id, None)
            case ev.ModelReplied() if not self.owns(event):
                self.other_calls.update({call.id: call for call in event.message.tool_calls})
        if not self.owns(event):
            return False
        if isinstance(event, ev.TurnEvent):
            self.last_turn = event.turn_id
            return self._take_of_turn(event)
        match event:
            case ev.HistoryImported():
                self._import(event.messages)
            case ev.ScheduleFired():
                self._scheduled = event.input_id
            case ev.InputAccepted():
                self._accept(event)
            case ev.InputDue() | ev.InputRequeued() if event.input_id in self.inputs:
                self._ends.pop(event.input_id, None)
                self.queued[event.input_id] = self.inputs[event.input_id]
            case ev.InputDropped() if event.input_id in self.inputs:
                self.inputs[event.input_id].is_withdrawn = True
            case ev.InputCancelled():
                self.queued.pop(event.input_id, None)
                self._ends[event.input_id] = event
        return False

    def _take_of_turn(self, event: ev.TurnEvent) -> bool:
        id = f"{event.turn_id}-{event.seq}"
        match event:
            case ev.TurnStarted():
                self._enter(event.turn_id, event.turn_id)
            case ev.TurnFoldedInto():
                self._enter(event.input_id, event.turn_id)
                return True
            case ev.TurnRetried():
                self._ends.pop(event.turn_id, None)
                self.queued.pop(event.turn_id, None)
                return False
            case ev.ModelReplied() if self.reply_id is not None:  # or else its id lies before the cut
                self._add(reply_messages(self.reply_id, event.message))
                self.calls = {call.id: call for call in event.message.tool_calls}
            case ev.ToolCallCompleted() if self.calls.pop(event.call_id, None):
                self._add([self._result(event.result)])
            case ev.ModelReplied() | ev.ToolCallCompleted():
                pass
            case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                if isinstance(event, ev.TurnDone) and not self._has_replied and self.reply_id is not None:
                    self._add(reply_messages(id, AssistantMessage(event.text)))  # a workflow's answer, or a tool's
                self._ends[event.turn_id] = event
                return True
            case _:
                return False
        self.reply_id, self._has_replied = id, isinstance(event, ev.ModelReplied)
        self.last_reply_seq = event.seq if self._has_replied else self.last_reply_seq
        return True

    def _accept(self, event: ev.InputAccepted) -> None:
        key, id = event.key or "", event.input_id
        # What a child reports, a tool submits or a schedule says is meant for the model alone.
        is_a_users = not (event.reports_on or event.from_turn or id == self._scheduled)
        message_id = key.removeprefix(KEY) if key.startswith(KEY) else id
        input = self.inputs[id] = Input(event, user_message(message_id, event.message) if is_a_users else None)
        if is_a_users:
            self.by_message[message_id] = input
        if event.due is None or event.until_next:
            self.queued[id] = input

    def _enter(self, input_id: str, turn_id: str) -> None:
        self.queued.pop(input_id, None)
        if (input := self.inputs.get(input_id)) is not None:
            input.turn_id = turn_id
            self._add([input.message] if input.message else [])

    def _import(self, messages: Sequence[Message]) -> None:
        first = len(messages)
        size = 0
        while first and len(messages) - first < _MOST_MESSAGES and size < _MOST_BYTES:
            first -= 1
            size += _size_of(messages[first])
        self.is_cut = self.is_cut or first > 0
        for number, message in enumerate(messages[first:], first):
            if isinstance(message, UserMessage):
                self._add([user_message(f"history-{number}", message)])
            elif isinstance(message, AssistantMessage):
                self._add(reply_messages(f"history-{number}", message))
            elif self.messages:  # or else its call lies before the cut
                self._add([tool_message(f"history-{number}", message)])

    def _result(self, result: ToolResult) -> ag.Message:
        return tool_message(self._result_ids.get(result.call_id, f"{result.call_id}-result"), result)

    def _add(self, messages: Iterable[ag.Message]) -> None:
        self.messages.update({message.id: message for message in messages})


async def read_thread(runtime: Runtime, status: SessionStatus | None, own: Sequence[ag.Message]) -> Thread:
    """Read a session's conversation up to its `status`, backwards and within bounds."""
    first = runtime.rig.loops[0].name
    if status is None:
        return Thread(first, own)
    began = await runtime.read_events(status.id, 0, 2)
    stored = next((each.loop for each in began if isinstance(each, ev.SessionStarted)), first)
    # If the rig has renamed its first loop, that keeps its conversation.
    candidates = {first} if any(loop.name == stored for loop in runtime.rig.loops) else {first, stored}
    keys = {KEY + each.id for each in own if isinstance(each, ag.UserMessage)}
    events, after = await _read_back(runtime, status, candidates, keys)
    has_first = any(event.loop_id == first for event in events)
    thread = Thread(stored if stored in candidates and not has_first else first, own)
    thread.is_cut = after > 0
    for event in reversed(events):
        thread.take(event)
    return thread


async def _read_back(
    runtime: Runtime, status: SessionStatus, loop_ids: Container[str], keys: Container[str]
) -> tuple[list[ev.LoopEvent], int]:
    """The events of these loops and of others' open calls, the last first, and how many records lie before them."""
    events, completed = list[ev.LoopEvent](), set[str]()
    after, floor, messages, size = status.last_seq, max(status.last_seq - _MOST_EVENTS, 0), 0, 0
    while after > floor:
        count = min(after, _EVENTS_A_READ)
        for event in reversed(await runtime.read_events(status.id, after - count, count)):
            if not isinstance(event, ev.LoopEvent):
                continue
            if event.loop_id in loop_ids:
                events.append(event)
                if (message := _message_in(event)) is not None:
                    messages, size = messages + 1, size + _size_of(message)
                elif isinstance(event, ev.TurnDone):
                    size += min(len(event.text), _MOST_BYTES_OF_ONE)
                if isinstance(event, ev.InputAccepted) and event.key in keys:
                    floor = max(floor, min(event.seq, status.last_seq - _EVENTS_PAST_THE_PAGE))
                # Twice the bounds, to find a place where the cut parts no reply from its input or its results.
                spare = 1 if isinstance(event, ev.InputAccepted) else 2
                if messages >= spare * _MOST_MESSAGES or size >= spare * _MOST_BYTES:
                    return events, event.seq - 1
            elif isinstance(event, ev.ToolCallCompleted):
                completed.add(event.call_id)
            elif not completed.issuperset(_calls_in(event)):
                events.append(event)
        after -= count
    return events, after


def _message_in(event: ev.LoopEvent) -> Message | None:
    if isinstance(event, ev.ToolCallCompleted):
        return event.result
    return event.message if isinstance(event, ev.InputAccepted | ev.ModelReplied) else None


def _calls_in(event: ev.LoopEvent) -> list[str]:
    if isinstance(event, ev.ToolCallDeferred):
        return [event.call_id]
    return [call.id for call in event.message.tool_calls] if isinstance(event, ev.ModelReplied) else []


def _size_of(message: Message) -> int:
    """Roughly what a message adds to a snapshot. An attachment counts for less, since a note can stand in for it."""
    size = 0
    for part in message.content:
        if isinstance(part, Image | Document):
            size += len(part.data) // 8
        else:
            size += len(part.arguments_json if isinstance(part, ToolCall) else part.text)
    return min(size, _MOST_BYTES_OF_ONE)
