"""A turn's events as AG-UI's. Ids follow from the journal, so a turn that is read again has the same ones."""

from collections.abc import Container, Sequence
from datetime import UTC, datetime

from ag_ui import core as ag

from .. import event as ev
from ..messages import AssistantMessage
from ..wire import to_json

_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}},
    "required": ["approved"],
}
_ANSWER = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def interrupt_of(gate: ev.Gate, *, shows_calls: bool) -> ag.Interrupt:
    """A gate as an interrupt. It names no call if it is a `ctx.approval`, or if the client is shown no calls."""
    is_a_calls = shows_calls and gate.call.id != gate.id
    question = gate.arguments.get("question") if gate.question else None
    return ag.Interrupt(
        id=gate.id,
        reason="input_required" if gate.question else "tool_call" if is_a_calls else "confirmation",
        message=str(question or gate.summary or f"Allow {gate.tool}?"),
        tool_call_id=gate.call.id if is_a_calls else None,
        response_schema=_ANSWER if gate.question else _APPROVAL,
        expires_at=None if gate.expires_at is None else datetime.fromtimestamp(gate.expires_at, UTC).isoformat(),
        metadata={"gate": to_json(gate)},
    )


class Translator:
    """Turns the events of a turn into AG-UI events, for one run.

    It tracks the messages that the client has, so that none is sent twice and a wrong one can be taken back.
    """

    def __init__(self, messages: Sequence[ag.Message], workflows: Container[str]) -> None:
        self._workflows = workflows
        self._shown = {message.id: message for message in messages}
        self._id = ""  # of the model's next reply
        self._streamed: list[str] = []
        self._length = 0

    def translate(self, event: ev.TurnEvent | ev.LiveEvent) -> list[ag.BaseEvent]:
        events: list[ag.BaseEvent] = []
        match event:
            case ev.TokenDelta():
                return self._delta(event)
            case ev.ModelRetrying() | ev.TurnFailed() | ev.TurnInterrupted():  # what has streamed was not stored
                return self._take_back()
            case ev.ModelReplied():
                events = self._reply(event.message)
            case ev.TurnDone() if event.is_json or event.loop in self._workflows:  # no model has said it
                self._id = f"{event.turn_id}-{event.seq}"
                return self._reply(AssistantMessage(event.text))
            case ev.ToolCallCompleted():
                events = [*self.close(), *self._result(event)]
            case ev.TurnStarted():
                events = self.close()
            case _:
                return []
        self._id = f"{event.turn_id}-{event.seq}"
        return events

    def close(self) -> list[ag.BaseEvent]:
        """End the message that is streaming, if there is one."""
        if not self._streamed:
            return []
        self._shown[self._id] = ag.AssistantMessage(id=self._id, content="".join(self._streamed))
        self._streamed, self._length = [], 0
        return [ag.TextMessageEndEvent(message_id=self._id)]

    def _delta(self, delta: ev.TokenDelta) -> list[ag.BaseEvent]:
        if delta.offset == 0:  # a retry, or a restart after a crash
            return [*self._take_back(), *self._text(delta.text)]
        # After a delta that was dropped, the rest comes with the stored reply.
        return self._text(delta.text) if delta.offset == self._length else []

    def _text(self, text: str) -> list[ag.BaseEvent]:
        if not text:
            return []
        start = [] if self._streamed else [ag.TextMessageStartEvent(message_id=self._id, role="assistant")]
        self._streamed.append(text)
        self._length += len(text)
        return [*start, ag.TextMessageContentEvent(message_id=self._id, delta=text)]

    def _take_back(self) -> list[ag.BaseEvent]:
        """Remove the current reply from the client. The protocol can do that only by listing all the other messages."""
        events = self.close()
        if self._shown.pop(self._id, None) is not None:
            events.append(ag.MessagesSnapshotEvent(messages=list(self._shown.values())))
        return events

    def _reply(self, message: AssistantMessage) -> list[ag.BaseEvent]:
        text, id, shown = message.text, self._id, self._shown.get(self._id)
        calls = [
            ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=call.arguments_json))
            for call in message.tool_calls
        ]
        had = ((shown.content or ""), len(shown.tool_calls or ())) if isinstance(shown, ag.AssistantMessage) else None
        if had == (text, len(calls)):
            return []
        # A hook may have changed the text after it was streamed.
        events = [] if shown is None and text.startswith("".join(self._streamed)) else self._take_back()
        events += [*self._text(text[self._length :]), *self.close()]
        for call in calls:
            events += [
                ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=id),
                ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments),
                ag.ToolCallEndEvent(tool_call_id=call.id),
            ]
        if text or calls:
            self._shown[id] = ag.AssistantMessage(id=id, content=text or None, tool_calls=calls or None)
        return events

    def _result(self, event: ev.ToolCallCompleted) -> list[ag.BaseEvent]:
        id, text = f"{event.call_id}-result", event.result.text
        if id in self._shown:
            return []
        self._shown[id] = ag.ToolMessage(id=id, tool_call_id=event.call_id, content=text)
        status = {"status": event.result.status}
        return [ag.ToolCallResultEvent(message_id=id, tool_call_id=event.call_id, content=text, metadata=status)]
