"""The messages that a page has, and the events that change them.

Events can only add. What is wrong is taken back by a snapshot, which the client merges: it keeps its own order for the
messages that it has, and keeps its reasoning unless the snapshot has some.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ag_ui import core as ag

from ... import event as ev
from .._answers import encode
from .messages import call_of, calls_of, reasoning_id, shortened, text_of

Events: TypeAlias = list[ag.BaseEvent]

_SNAPSHOT_BYTES = 8 * 2**20  # the client gives up on an event of 10 MiB
_SMALLEST_ROOM = 2**16
_DELTA_CHARACTERS = 2**19  # of up to 12 bytes each
_PASSING_THOUGHT = ag.ReasoningMessage(id="reordering", content="")  # makes a snapshot count for reasoning too


class Page:
    """What the client of one run shows. It sends all of that with its next run, in `max_body` bytes at most."""

    def __init__(self, messages: Iterable[ag.Message], max_body: int) -> None:
        self._most_bytes = max(max_body // 3, _SMALLEST_ROOM)  # the rest holds the largest input, in base64
        self._left_out: set[str] = set()  # of the last snapshot, whole or in part
        self._shown = {each.id: each for each in messages if not _is_blank(each)}
        self._draft: _Draft | None = None

    def stream(self, reply_id: str, delta: ev.Delta) -> Events:
        """Show a piece of the reply that will have this id."""
        events = self.take_back() if self._draft and self._draft.is_voided_by(delta) else []
        self._draft = self._draft or _Draft(reply_id, delta.attempt)
        return events + self._draft.add(delta)

    def take_back(self) -> Events:
        """Remove the reply that is streaming."""
        return self.show(list(self._shown.values()))

    def catch_up(self, messages: Sequence[ag.Message]) -> Events:
        """Make the page show `messages`. What it lacks of earlier turns comes in a snapshot, and not as if new."""
        last_input = max((n for n, each in enumerate(messages) if each.role == "user"), default=-1)
        return self.show(messages) if all(map(self._has, messages[: last_input + 1])) else self._replace(messages)

    def show(self, messages: Sequence[ag.Message]) -> Events:
        """Make the page show `messages`, and end the reply that is streaming."""
        wanted, events = {each.id: each for each in messages}, Events()
        if (draft := self._draft) is not None:
            events += draft.finish(wanted)
            self._shown.update({each.id: each for each in draft.messages()})
            self._draft = None
        missing = [each for each in messages if not self._has(each)]
        if any(each.role == "user" for each in missing):
            return events + self._replace(messages)
        right = [each for each in self._shown.values() if _is_same(each, wanted.get(each.id))]
        if len(right) < len(self._shown):
            events += self._replace(right)
        for message in missing:
            events += self._add(message)
        if list(self._shown) != list(wanted):
            events += self._replace(messages)
        self._shown = wanted
        return events

    def make_room(self) -> Events:
        """Take old attachments and messages off a page that would soon be too large to send."""
        held = sum(_size_of(each) for each in self._shown.values() if each.id not in self._left_out)
        return self._replace(list(self._shown.values())) if held > self._most_bytes else []

    def _has(self, message: ag.Message) -> bool:
        return _is_same(message, self._shown.get(message.id))

    def _add(self, message: ag.Message) -> Events:
        shown = list(self._shown.values())
        place = len(shown)
        if isinstance(message, ag.ToolMessage):  # the client puts it behind its call, and that reply's other results
            for n in reversed(range(place)):
                if any(call.id == message.tool_call_id for call in calls_of(shown[n])):
                    place = next((k for k in range(n + 1, place) if shown[k].role != "tool"), place)
                    break
            events = [_result_event(message)]
        else:
            events = _Draft(message.id.removesuffix(reasoning_id("")), 0).finish({message.id: message})
        shown.insert(place, message)
        self._shown = {each.id: each for each in shown}
        return events

    def _replace(self, messages: Sequence[ag.Message]) -> Events:
        sent, events = _within(messages, min(_SNAPSHOT_BYTES, self._most_bytes)), Events()
        ids = {each.id for each in sent}
        kept = [id for id in self._shown if id in ids]
        in_order = next((n for n, id in enumerate(kept) if id != sent[n].id), len(kept))
        if in_order < len(kept):  # a message can move only by being removed first
            has_reasoning = any(each.role == "reasoning" for each in sent)
            events.append(self._snapshot([*sent[:in_order], *([_PASSING_THOUGHT] if has_reasoning else [])]))
        events.append(self._snapshot(sent))
        self._shown = {each.id: each for each in messages}  # what is too large to send is not tried again
        self._left_out = self._shown.keys() - {each.id for each in sent if each is self._shown[each.id]}
        return events

    def _snapshot(self, messages: list[ag.Message]) -> ag.BaseEvent:
        if not any(each.role == "reasoning" for each in messages):
            # The client would keep all its reasoning. So it is left with the last, made blank.
            thoughts = [each.id for each in self._shown.values() if each.role == "reasoning"]
            messages = [*messages, *(ag.ReasoningMessage(id=id, content="") for id in thoughts[-1:])]
        return ag.MessagesSnapshotEvent(messages=messages)


class _Draft:
    """One attempt at a reply, as far as it has been sent: its reasoning, its text and each call's arguments."""

    def __init__(self, id: str, attempt: int) -> None:
        self._id, self._reasoning_id, self._attempt = id, reasoning_id(id), attempt
        self._pieces: dict[str, list[str]] = {}  # by the id of the reasoning, the reply or a call
        self._lengths: dict[str, int] = {}
        self._tools: dict[str, str] = {}
        self._open: dict[str, Events] = {}  # with the events that close each

    def is_voided_by(self, delta: ev.Delta) -> bool:
        """Whether a delta shows that the model has begun again, though the `ModelRetrying` was missed."""
        return delta.attempt != self._attempt or (delta.offset == 0 and self._lengths.get(self._id_of(delta), 0) > 0)

    def add(self, delta: ev.Delta) -> Events:
        id = self._id_of(delta)
        if delta.offset != self._lengths.get(id, 0):  # after one that was dropped, the rest comes with the stored reply
            return []
        return self._write(id, delta.text, delta.tool if isinstance(delta, ev.ToolCallDelta) else None)

    def finish(self, stored: dict[str, ag.Message]) -> Events:
        """Send the rest of each stored part whose beginning is what has streamed, and close them all."""
        events = Events()
        for id in self._reasoning_id, self._id:
            if (message := stored.get(id)) is not None:
                events += self._rest(id, text_of(message))
                for call in calls_of(message):
                    events += self._rest(call.id, call.function.arguments, call.function.name)
        return events + [event for closing in self._open.values() for event in closing]

    def messages(self) -> list[ag.Message]:
        texts = {id: "".join(pieces) for id, pieces in self._pieces.items()}
        calls = [call_of(id, tool, texts[id]) for id, tool in self._tools.items()]
        reply = ag.AssistantMessage(id=self._id, content=texts.get(self._id), tool_calls=calls or None)
        thought = ag.ReasoningMessage(id=self._reasoning_id, content=texts.get(self._reasoning_id, ""))
        return [thought if id == self._reasoning_id else reply for id in texts]  # in the order that they began

    def _id_of(self, delta: ev.Delta) -> str:
        if isinstance(delta, ev.ToolCallDelta):
            return delta.call_id
        return self._reasoning_id if isinstance(delta, ev.ReasoningDelta) else self._id

    def _rest(self, id: str, whole: str, tool: str | None = None) -> Events:
        sent = "".join(self._pieces.get(id, ()))
        return self._write(id, whole[len(sent) :], tool) if whole.startswith(sent) else []

    def _write(self, id: str, text: str, tool: str | None) -> Events:
        if not text and (tool is None or id in self._tools):
            return []
        events = [] if id == self._reasoning_id else self._open.pop(self._reasoning_id, [])
        if id not in self._open:
            opening, self._open[id] = self._brackets(id, tool)
            events += opening
        self._pieces.setdefault(id, []).append(text)
        self._lengths[id] = self._lengths.get(id, 0) + len(text)
        deltas = [text[start : start + _DELTA_CHARACTERS] for start in range(0, len(text), _DELTA_CHARACTERS)]
        if tool is not None:
            self._tools.setdefault(id, tool)
            return [*events, *(ag.ToolCallArgsEvent(tool_call_id=id, delta=delta) for delta in deltas)]
        kind = ag.ReasoningMessageContentEvent if id == self._reasoning_id else ag.TextMessageContentEvent
        return [*events, *(kind(message_id=id, delta=delta) for delta in deltas)]

    def _brackets(self, id: str, tool: str | None) -> tuple[Events, Events]:
        if tool is not None:
            start = ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=tool, parent_message_id=self._id)
            return [start], [ag.ToolCallEndEvent(tool_call_id=id)]
        if id == self._id:
            return [ag.TextMessageStartEvent(message_id=id, role="assistant")], [ag.TextMessageEndEvent(message_id=id)]
        return (
            [ag.ReasoningStartEvent(message_id=id), ag.ReasoningMessageStartEvent(message_id=id, role="reasoning")],
            [ag.ReasoningMessageEndEvent(message_id=id), ag.ReasoningEndEvent(message_id=id)],
        )


def _result_event(result: ag.ToolMessage) -> ag.BaseEvent:
    content = text_of(shortened(result) if _size_of(result) > _SNAPSHOT_BYTES else result)
    return ag.ToolCallResultEvent(
        message_id=result.id, tool_call_id=result.tool_call_id, content=content, metadata=result.metadata
    )


def _is_blank(message: ag.Message) -> bool:
    return message.role in ("assistant", "reasoning") and not (message.content or calls_of(message))


def _is_same(one: ag.Message, other: ag.Message | None) -> bool:
    return one is other or (other is not None and _gist(one) == _gist(other))


def _gist(message: ag.Message) -> object:
    calls = [(call.id, call.function.name, call.function.arguments) for call in calls_of(message)]
    return message.role, text_of(message), calls


def _within(messages: Sequence[ag.Message], room: int) -> list[ag.Message]:
    """The last messages that fit into `room` bytes. One that would take half of the room left is shortened."""
    kept = list[ag.Message]()
    for message in reversed(messages):
        if (size := _size_of(message)) > room // 2:
            size = _size_of(message := shortened(message))
        if (room := room - size) < 0:
            break
        kept.append(message)
    while kept and kept[-1].role == "tool":  # whose call is left out
        kept.pop()
    return kept[::-1]


def _size_of(message: ag.Message) -> int:
    return len(encode(message.model_dump(by_alias=True)))
