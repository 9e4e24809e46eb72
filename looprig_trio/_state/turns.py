"""The rules by which a turn moves on when nobody has sent a command. Each gives the events to publish."""

from typing import TypeAlias

import attrs

from .. import event as ev
from .._base.kinds import ToolStatus
from .._base.kinds import TurnFailureReason as Failure
from .._base.text import clip, dump_json
from .._rig.limits import Limits
from ..messages import AssistantMessage, Part, ToolCall, ToolResult, Usage, UserMessage
from . import crashes, results
from .data import Call, Ending, LoopState, State, Turn
from .fold import steering_context

Events: TypeAlias = list[ev.DurableEvent]


@attrs.define
class Replied:
    """What came of asking a model. `misfit` says why a final answer is not of the loop's `output` type."""

    message: AssistantMessage
    usage: Usage = Usage()
    duration: float = 0.0
    context_tokens: int | None = None
    model: str = ""
    misfit: str | None = None
    may_be_empty: bool = False


def report_of(loop_id: str, end: ev.TurnDone | ev.TurnFailed) -> dict[str, str]:
    """What a parent's model is told of its child's turn."""
    if isinstance(end, ev.TurnFailed):
        return {"agent_id": loop_id, "state": "failed", "error": f"{end.reason}: {end.detail}"}
    return {"agent_id": loop_id, "state": "idle", "response": end.text}


def take_reports(state: State, loop: LoopState, limits: Limits) -> Events:
    """They pass `Limits.queued_inputs`: the work is done, and `busy_children` bounds their number."""
    events: Events = []
    for input_id, delegation_id in loop.reports.items():
        end = state.end_of(delegation_id)
        if not isinstance(end, ev.TurnDone | ev.TurnFailed):
            continue  # the child's turn is being retried, and will wake this loop again
        report = {name: clip(value, limits.tool_result_bytes) for name, value in report_of(end.loop_id, end).items()}
        message = UserMessage(f"Report from an agent that you started: {dump_json(report)}")
        events.append(
            ev.InputAccepted(**loop.tags(), input_id=input_id, message=message, steer=True, reports_on=delegation_id)
        )
    return events


def take_steering(state: State, loop: LoopState) -> Events:
    """A step runs under one context, so an input that brings a second one waits for the next step."""
    events: Events = []
    context = None
    for input_id in loop.queue:
        input = state.inputs[input_id]
        if input.accepted.steer:
            brought = steering_context(input)
            if None not in (context, brought) and brought != context:
                break
            context = context or brought
            events.append(ev.TurnFoldedInto(**loop.turn_tags(), input_id=input_id))
    return events


def reason_to_fail(state: State, turn: Turn, limits: Limits) -> tuple[Failure, str] | None:
    """Asked before each step, and before the calls of a restored one."""
    if turn.prompt_sent:
        return Failure.PROMPT_LOST, "the session stopped while the agent had the prompt, so it is not resent"
    if (why := crashes.verdict(state, turn, limits)) is not None:
        return Failure.CRASH_LIMIT, why
    if turn.calls:
        return None
    if turn.steps >= limits.steps_per_turn:
        return Failure.STEP_LIMIT, f"no answer in {turn.steps} steps (Limits.steps_per_turn)"
    if (why := out_of_tokens(state, turn.id, limits)) is not None:
        return Failure.TOKEN_LIMIT, why
    return None


def out_of_tokens(state: State, turn_id: str | None, limits: Limits, uncounted: int = 0) -> str | None:
    """Asked before each model call. `uncounted` tokens are spent, and not in the state yet."""
    if limits.tokens_per_turn is not None and turn_id is not None and turn_id in state.inputs:
        spent = state.root_of(turn_id).tokens + uncounted
        if spent >= limits.tokens_per_turn:
            return f"{spent:,} tokens are spent (Limits.tokens_per_turn)"
    if limits.tokens_per_session is not None:
        spent = state.usage.total_tokens + uncounted
        if spent >= limits.tokens_per_session:
            return f"{spent:,} tokens are spent (Limits.tokens_per_session)"
    return None


def take_reply(state: State, turn: Turn, reply: Replied, limits: Limits) -> Events:
    """A whole reply: it calls tools, answers, or has to be asked for again."""
    loop, message = state.loops[turn.loop_id], reply.message
    tags = loop.turn_tags()
    if message.tool_calls:
        content = _with_own_ids(turn, message.content)
        own = AssistantMessage(content, interrupted=message.interrupted, truncated=message.truncated)
        return [_record(loop, reply, own)]
    # A model that has called a tool and has nothing to add has not failed. One that was cut short has.
    follows_result = not loop.transcript or loop.transcript[-1].role == "tool"  # compaction may have taken it
    nothing_to_add = turn.calls_made and follows_result and not message.truncated
    if not (message.text or reply.may_be_empty or nothing_to_add):
        detail = "the model replied with no text and no tool call"
        return [*keep_part(loop, "", reply), *fail(state, turn, Failure.EMPTY_RESPONSE, detail)]
    events: Events = [_record(loop, reply, message)]
    if reply.misfit is None:
        done = ev.TurnDone(**tags, text=message.text, usage=turn.usage + reply.usage, truncated=message.truncated)
        return events + end(state, turn, done)
    text = f"That answer does not fit the schema: {reply.misfit}\nAnswer again, with the JSON alone."
    events.append(ev.OutputRejected(**tags, message=UserMessage(text)))
    if turn.rejected_outputs >= limits.output_retries:
        events += fail(state, turn, Failure.INVALID_OUTPUT, reply.misfit)
    return events


def keep_part(loop: LoopState, text: str, reply: Replied) -> Events:
    """A reply that was cut off still leaves the text that readers saw, and the tokens that it cost."""
    if not (text or reply.usage.total_tokens):
        return []
    return [_record(loop, reply, AssistantMessage(text or (), interrupted=True))]


def _record(loop: LoopState, reply: Replied, message: AssistantMessage) -> ev.ModelReplied:
    return ev.ModelReplied(
        **loop.turn_tags(),
        message=message,
        usage=reply.usage,
        duration=reply.duration,
        context_tokens=reply.context_tokens,
        model=reply.model,
    )


def _with_own_ids(turn: Turn, parts: tuple[Part, ...]) -> list[Part]:
    """A provider's ids may be missing or repeated. These are unique, since the turn's id is."""
    number, own = turn.calls_made, []
    for part in parts:
        if isinstance(part, ToolCall):
            number += 1
            part = ToolCall(part.name, part.arguments_json, id=f"{turn.id}-{number}", provider_id=part.id)
        own.append(part)
    return own


def fail(state: State, turn: Turn, reason: Failure, detail: str, *, refused: bool = False) -> Events:
    tags = state.loops[turn.loop_id].turn_tags()
    return end(state, turn, ev.TurnFailed(**tags, reason=reason, detail=detail, refused=refused))


def interrupt(state: State, turn: Turn, *, discarded_reply: bool = False) -> Events:
    tags = state.loops[turn.loop_id].turn_tags()
    return end(state, turn, ev.TurnInterrupted(**tags, discarded_reply=discarded_reply))


def end(state: State, turn: Turn, ending: Ending) -> Events:
    """Close the turn's gates, give each open call a truthful result, and only then end it."""
    tags = state.loops[turn.loop_id].turn_tags()
    why = "the turn was interrupted." if isinstance(ending, ev.TurnInterrupted) else "the turn failed."
    events: Events = [
        ev.GateResolved(**tags, gate_id=gate.id) for gate in state.gates.values() if gate.loop_id == turn.loop_id
    ]
    for call_id, call in turn.calls.items():
        if call.result is None:
            result = results.unknown(call_id, why) if call.started else results.not_started(call_id, why)
            events.append(completed(state.loops[turn.loop_id], call, result))
    events.append(ending)
    return events


def completed(loop: LoopState, call: Call, result: ToolResult) -> ev.ToolCallCompleted:
    """Every result of a call goes through here."""
    if call.early is not None and result.status is ToolStatus.UNKNOWN:
        result = call.early  # the tool is lost, but somebody has told us how it went
    if call.edited:
        note = f"[A person changed this call's arguments to {clip(call.request.arguments_json, 4096)}]\n"
        result = ToolResult(result.call_id, [note, *result.content], status=result.status)
    return ev.ToolCallCompleted(**loop.turn_tags(), tool=call.request.name, result=result)
