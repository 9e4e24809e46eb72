"""Events in words, and text made safe for a terminal."""

import re
from datetime import UTC, datetime

from .. import event as ev
from ..messages import Document, Image, Message, Text, ToolCall, Usage

# Controls but for tab and newline, and what reorders or breaks a line. Joiners stay: scripts and emoji need them.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def prose(text: str) -> str:
    """Escape the control characters that a terminal would obey, and keep lines and tabs."""
    return _OBEYED.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """Escape every character that does not print, which gives one line with nothing hidden."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def brief(text: str, width: int = 200) -> str:
    """The start of a text, on one line."""
    return printable(prose(text[:width]).replace("\n", " ").replace("\t", " ")) + "…" * (len(text) > width)


def utc(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out"


def content(message: Message) -> str:
    """A message as text: all but its reasoning, with a line in place of each file."""
    pieces = []
    for part in message.content:
        match part:
            case Text():
                pieces.append(part.text)
            case Image():
                pieces.append(f"[{part.media_type}, {count(len(part.data), 'byte')}]")
            case Document():
                pieces.append(f"[{part.name or 'document'}, {part.media_type}, {count(len(part.data), 'byte')}]")
            case ToolCall():
                pieces.append(f"{part.name} {part.arguments_json}")
    return "\n".join(pieces)


def short_id(event: ev.LoopEvent | ev.LiveEvent | ev.Gate) -> str:
    """A loop's name. A child's has enough of its id to tell it from its siblings."""
    if not event.loop_id.startswith(event.loop):  # the conversation was handed to it
        return f"{event.loop} ({event.loop_id if len(event.loop_id) <= 16 else event.loop_id[-6:]})"
    own = event.loop_id.removeprefix(event.loop)
    return event.loop + (own if len(own) <= 7 else f"-{own[-6:]}")


def question(gate: ev.Gate) -> str:
    return str(gate.arguments.get("question", gate.call.arguments_json))


def is_approval(gate: ev.Gate) -> bool:
    """Whether a gate is a `ctx.approval`, and not a tool call's."""
    return gate.id == gate.call.id


def asked(gate: ev.Gate) -> str:
    """What a gate would allow."""
    if not is_approval(gate):
        return f"{gate.tool} {gate.call.arguments_json}"
    return f"approval {gate.tool!r}: {gate.summary}" + (f" {gate.call.arguments_json}" if gate.arguments else "")


def when(at: float) -> str:
    return utc(at)[:-4]


def _step(event: ev.StepEvent) -> str:
    """A step or a wait in words. It has its id wherever a person may have to complete it."""
    what = f"{event.kind} {event.name!r}"
    match event:
        case ev.StepStarted():
            what += f" waits for a value, as {event.step_id}" if event.kind is ev.StepKind.RECEIVE else ""
            return what + ("" if event.due is None else f" until {when(event.due)} UTC")
        case ev.StepEnded(status=ev.StepStatus.UNKNOWN):
            return f"{what} unknown, as {event.step_id}: {event.error}"
        case ev.StepEnded():
            said = event.error or ("" if event.value_json == "null" else event.value_json)
            return f"{what} {event.status.replace('_', ' ')}" + (f": {said}" if said else "")
    return f"{what} withdrawn"


def gist(event: ev.DurableEvent) -> str:
    """What an event says beyond its name. Not yet safe to print."""
    match event:
        case ev.LeaseFence():
            return f"epoch {event.epoch}, held by {event.holder}" + (
                f", with the rig {event.rig!r}" if event.rig else ""
            )
        case ev.SessionStopped():
            left = [f"still running: {', '.join(event.stragglers)}"] if event.stragglers else []
            return "\n".join([event.reason, *(step.error for step in event.steps if step.error), *left])
        case ev.LoopStarted() if event.parent_id:
            return f"child of {event.parent_id}"
        case ev.HistoryImported():
            return count(len(event.messages), "message")
        case ev.Forked():
            spent = event.tokens or event.usage.total_tokens
            return f"from {event.source}" + (f", where its history cost {count(spent, 'token')}" if spent else "")
        case ev.ModelUsed():
            return f"{event.model or 'an unnamed model'}: {tokens(event.usage)}"
        case ev.WorkHeld():
            return f"call {event.call_id}: {event.detail}"
        case ev.TroubleDismissed():
            return event.trouble_id
        case ev.HandedOff():
            return f"to {event.to}"
        case ev.InputAccepted(due=due) if due is not None:
            return f"in {due - event.at:,.0f} s: {content(event.message)}"
        case ev.InputAccepted() | ev.ModelReplied() | ev.OutputRejected():
            return content(event.message)
        case ev.TurnRejected():
            return event.reason
        case ev.InputCancelled() | ev.TurnFoldedInto() | ev.InputDue() | ev.InputDropped() | ev.InputRequeued():
            return f"input {event.input_id}"
        case ev.Compacted():
            return f"{count(event.upto, 'message')}: {event.summary}"
        case ev.ToolCallStarted() | ev.ToolCallRestarted() | ev.ToolCallBlocked() | ev.ToolCallUnstarted():
            return event.tool
        case ev.ToolCallDeferred() | ev.ResultReceived() | ev.WorkReleased():
            return f"call {event.call_id}"
        case ev.CommandApplied():
            return event.outcome_json
        case ev.ToolCallCompleted():
            return f"{event.tool} {event.result.status}: {content(event.result)}"
        case ev.StepEvent():
            return _step(event)
        case ev.StepResultKept():
            return f"{event.step_id}: " + (event.value_json if event.error is None else f"error: {event.error}")
        case ev.ValuesSet():
            return ", ".join(f"{key} removed" if text is None else f"{key}={text}" for key, text in event.changes)
        case ev.ScheduleSet():
            return f"{event.name!r} at {event.cron!r} in {event.tz}: {content(event.message)}"
        case ev.ScheduleFired():
            outcome = f"gave input {event.input_id}" if event.input_id else "skipped, as its last input is still queued"
            return f"{event.name!r} {outcome}; next at {when(event.due)} UTC"
        case ev.ScheduleRemoved():
            return repr(event.name)
        case ev.DelegationRequested():
            return f"to {event.child_id}{'' if event.wait else ', in the background'}"
        case ev.DelegationRefused():
            return event.kind
        case ev.GateOpened():
            return f"{event.gate.id}: {asked(event.gate)}"
        case ev.GateResolved():
            said = event.text or event.arguments_json or event.reason
            return (
                (event.decision or "closed") + (f" by {event.by}" if event.by else "") + (f": {said}" if said else "")
            )
        case ev.LongResultKept():
            return f"{event.result_id}, {count(len(event.text), 'character')} from {event.offset:,}: {event.text}"
        case ev.TurnDone() if event.usage.total_tokens:
            return f"tokens: {tokens(event.usage)}"
        case ev.TurnFailed():
            return f"{event.reason}: {event.detail}"
        case ev.HustleStarted():
            return f"{event.name} in the {event.lane} lane"
        case ev.HustleCompleted():
            return f"{event.name} in {event.duration:.3f} s"
        case ev.HustleFailed():
            return f"{event.name}: {event.reason_code} at {event.stage}"
        case ev.WorkspaceCheckpointed():
            return f"{count(event.files, 'file')} ({event.trigger})"
        case ev.RewindStarted() | ev.WorkspaceRestored():
            return f"to checkpoint {event.checkpoint}"
    return ""
