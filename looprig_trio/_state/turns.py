"""The rules for a turn: what it takes in, what a model's reply does to it, and how it ends."""

from collections.abc import Iterable
from typing import Any

import msgspec

from .. import event as ev
from .._base.kinds import StepStatus, ToolStatus
from .._base.kinds import TurnFailureReason as Failure
from .._base.step_ids import is_step_id
from .._base.text import clip, dump_json
from .._rig.limits import Limits
from ..messages import AssistantMessage, Part, Text, ToolCall, ToolResult, UserMessage
from . import results, step_ends
from .commands import Replied, ReplyCutOff, ToolAnswered, WorkflowReturned
from .data import Call, Ending, Events, Function, LoopState, State, Turn
from .fold import steering_context
from .long_results import shorten, shown_bytes
from .wants import Facts


def report_of(loop_id: str, end: ev.TurnDone | ev.TurnFailed) -> dict[str, str]:
    """What a parent's model is told of its child's turn."""
    if isinstance(end, ev.TurnFailed):
        return {"agent_id": loop_id, "state": "failed", "error": f"{end.reason}: {end.detail}"}
    return {"agent_id": loop_id, "state": "idle", "response": end.text}


def take_reports(state: State, loop: LoopState, *, keep: bool) -> Events:
    """Make inputs of the answers of a loop's background children. Unless it can `keep` a long one, that is clipped."""
    # They pass `Limits.queued_inputs`: the work is done, and `busy_children` bounds their number.
    events: Events = []
    for input_id, delegation_id in loop.reports.items():
        end = state.end_of(delegation_id)
        assert isinstance(end, ev.TurnDone | ev.TurnFailed)
        report = report_of(end.loop_id, end)
        for name in report.keys() & {"response", "error"}:
            if keep:
                kept, report[name] = shorten(state, loop, report[name], f"the report of {end.loop_id}")
                events += kept
            else:
                report[name] = clip(report[name], shown_bytes(state))
        events.append(as_input(loop, input_id, delegation_id, report))
    return events


def as_input(parent: LoopState, input_id: str, delegation_id: str, report: dict[str, str]) -> ev.InputAccepted:
    """A report, as the input that steers a parent's turn or starts one."""
    message = UserMessage(f"Report from an agent that you started: {dump_json(report)}")
    return ev.InputAccepted(**parent.tags(), input_id=input_id, message=message, steer=True, reports_on=delegation_id)


def take_steering(state: State, loop: LoopState) -> Events:
    """Fold the queue's steering inputs into the turn. A step has one context, so one that brings a second waits."""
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


def out_of_tokens(state: State, turn_id: str | None, limits: Limits, uncounted: int = 0) -> str | None:
    """Which budget forbids another model call, if one does. `uncounted` tokens are spent, and not in the state yet."""
    if limits.tokens_per_turn is not None and turn_id is not None and turn_id in state.inputs:
        spent = state.root_of(turn_id).tokens + uncounted
        if spent >= limits.tokens_per_turn:
            return f"{spent:,} tokens are spent (Limits.tokens_per_turn)"
    if limits.tokens_per_session is not None:
        spent = state.inherited_tokens + state.usage.total_tokens + uncounted
        if spent >= limits.tokens_per_session:
            return f"{spent:,} tokens are spent (Limits.tokens_per_session)"
    return None


def take_reply(state: State, turn: Turn, reply: Replied, limits: Limits) -> Events:
    """Record a whole reply, which calls tools, answers, or has to be asked for again."""
    loop, message = state.loops[turn.loop_id], reply.message
    if ToolCall in map(type, message.content):
        content = _with_own_ids(turn, message.content)
        own = AssistantMessage(content, interrupted=message.interrupted, truncated=message.truncated)
        return _record(loop, reply, own)
    # A model that has called a tool and has nothing to add has not failed. One that was cut short has.
    follows_result = not loop.transcript or loop.transcript[-1].role == "tool"  # compaction may have taken it
    nothing_to_add = turn.calls_made and follows_result and not message.truncated
    if not ((text := message.text) or reply.may_be_empty or nothing_to_add):
        detail = "the model replied with no text and no tool call"
        silence = msgspec.structs.replace(reply, message=AssistantMessage((), interrupted=True))
        return cut_off(state, turn, ReplyCutOff(silence, Failure.EMPTY_RESPONSE, detail))
    events = _record(loop, reply, message)
    if reply.misfit is None:
        usage = turn.usage + reply.usage
        for _, other in reply.others:
            usage += other
        done = ev.TurnDone(**loop.turn_tags(), text=text, usage=usage, truncated=message.truncated)
        return events + end(state, turn, done)
    return events + _reject(state, turn, reply.misfit, limits)


def take_tools_answer(state: State, turn: Turn, report: ToolAnswered, limits: Limits) -> Events:
    """End a turn with the answer that a tool has given, or have the model answer if that does not fit."""
    assert turn.answer is not None
    if report.misfit is not None:
        return _reject(state, turn, report.misfit, limits)
    tags = state.loops[turn.loop_id].turn_tags()
    return end(state, turn, ev.TurnDone(**tags, text=turn.answer, usage=turn.usage, from_tool=True))


def _reject(state: State, turn: Turn, misfit: str, limits: Limits) -> Events:
    text = f"That answer does not fit the schema: {misfit}\nAnswer again, with the JSON alone."
    rejected = ev.OutputRejected(**state.loops[turn.loop_id].turn_tags(), message=UserMessage(text))
    is_the_last = turn.rejected_outputs >= limits.output_retries
    return [rejected, *(fail(state, turn, Failure.INVALID_OUTPUT, misfit) if is_the_last else ())]


def cut_off(state: State, turn: Turn, report: ReplyCutOff) -> Events:
    """Record what a reply that was cut off still leaves: the text that readers saw, and the tokens that it cost."""
    part, loop = report.part, state.loops[turn.loop_id]
    events = _record(loop, part, part.message) if part.message.content or part.usage.total_tokens or part.others else []
    return events + (fail(state, turn, report.failure, report.detail, refused=report.refused) if report.failure else [])


def _record(loop: LoopState, reply: Replied, message: AssistantMessage) -> Events:
    events: Events = []
    for model, usage in reply.others:
        events.append(ev.ModelUsed(model=model, usage=usage, turn_id=loop.turn_id))
    replied = ev.ModelReplied(
        **loop.turn_tags(),
        message=message,
        usage=reply.usage,
        duration=reply.duration,
        context_tokens=reply.context_tokens,
        model=reply.model,
    )
    return [*events, replied]


def call_id_of(turn: Turn, index: int) -> str:
    """The id of the call at `index` among those of the turn's next reply."""
    return f"{turn.id}-{turn.calls_made + index + 1}"


def _with_own_ids(turn: Turn, parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """Give each call an id that is unique, since the turn's is. A provider's may be missing or repeated."""
    index, own = 0, []
    for part in parts:
        if isinstance(part, ToolCall):
            part = ToolCall(part.name, part.arguments_json, id=call_id_of(turn, index), provider_id=part.id)
            index += 1
        own.append(part)
    return tuple(own)


def finish_workflow(state: State, turn: Turn, report: WorkflowReturned) -> Events:
    tags = state.loops[turn.loop_id].turn_tags()
    return end(state, turn, ev.TurnDone(**tags, text=report.text, usage=turn.usage, is_json=report.is_json))


def fail(state: State, turn: Turn, reason: Failure, detail: str, **more: Any) -> Events:
    for call in turn.calls.values() if turn.is_workflow else ():
        function = call.function or Function()
        if told := step_ends.account(function):
            detail = f"{detail.removesuffix('.')}.{told}"
        more["unknown_steps"] = tuple(step_ends.unsettled(state, function, set(more.get("step_ids", ()))))
    tags = state.loops[turn.loop_id].turn_tags()
    return end(state, turn, ev.TurnFailed(**tags, reason=reason, detail=detail, **more))


def interrupt(
    state: State, loop: LoopState, input_ids: Iterable[str], facts: Facts, *, by_a_user: bool = True
) -> Events:
    """Withdraw these inputs of a loop, or stop the turn that has them.

    A turn that is stopped takes with it the input that it has led to: from its tools, its children and their tools.
    """
    named, turn, events = dict.fromkeys(input_ids), state.running_turn(loop), Events()
    reports = [each for each in take_reports(state, loop, keep=False) if isinstance(each, ev.InputAccepted)]
    if turn is not None and not named.keys().isdisjoint(turn.input_ids):
        ending = ev.TurnInterrupted(**loop.turn_tags(), discarded_reply=facts.discards_reply)
        events += end(state, turn, ending, is_interrupt=by_a_user)
        ids = [*state.waits, *(id for busy in state.busy for id in state.loops[busy].queue)]
        for to_come in *reports, *(state.inputs[id].accepted for id in ids if id in state.inputs):
            cause = state.delegations.get(to_come.reports_on or "")
            if any(each is turn for each in state.turn_and_above(cause.turn_id if cause else to_come.from_turn)):
                named[to_come.input_id] = None
    for report in reports:
        if report.input_id in named:  # it has yet to be taken in, and needs its record so that it can end
            events += [report, ev.InputCancelled(**loop.tags(), input_id=report.input_id)]
    for id in named:
        if (input := state.inputs.get(id)) is not None and input.turn_id is None and input.withdrawn is None:
            cancelled = ev.InputCancelled(**state.loops[input.accepted.loop_id].tags(), input_id=id)
            events += [*_to_the_asker(state, id, cancelled), cancelled]
    return events


def end(state: State, turn: Turn, ending: Ending, *, is_interrupt: bool = False) -> Events:
    """Close the turn's gates, give each open call a truthful result, and only then end it."""
    loop, events = state.loops[turn.loop_id], Events()
    why = "the turn was interrupted." if isinstance(ending, ev.TurnInterrupted) else "the turn failed."
    for gate in state.gates.values():
        if gate.loop_id == turn.loop_id and not is_step_id(gate.id):  # an approval's closes with its function
            events.append(ev.GateResolved(**loop.turn_tags(), gate_id=gate.id))
    for call_id, call in turn.calls.items():
        if turn.is_workflow and call.function:  # the turn's end is its result
            events += step_ends.close(state, call.function, interrupted=is_interrupt)
        elif call.result is None:
            result = results.unknown(call_id, why) if call.started else results.not_started(call_id, why)
            was_lost = call.started and call_id in turn.line and not (call.function or call_id in state.delegations)
            interrupted = is_interrupt and not was_lost  # with an earlier owner, before the interrupt came
            events += completed(state, loop, call, result, interrupted=interrupted)
    if turn.id in state.waits:
        events += _to_the_asker(state, turn.id, ending)
    events.append(ending)
    return events


def _to_the_asker(state: State, input_id: str, end: Ending | ev.InputCancelled) -> Events:
    """End the `ctx.ask` that waits for a child's input, if one does."""
    if not (is_step_id(input_id) and input_id in state.waits):
        return []
    return [step_ends.ended(state, input_id, StepStatus.OK if isinstance(end, ev.TurnDone) else StepStatus.FAILED)]


def completed(state: State, loop: LoopState, call: Call, result: ToolResult, *, interrupted: bool = False) -> Events:
    """The record of a call's result, after those of the steps that it leaves open. Every result goes through here."""
    events: Events = []
    if call.early is not None and result.status is ToolStatus.UNKNOWN:
        result = call.early  # the tool is lost, but somebody has told us how it went
    text = result.text
    answer = text if call.ends_turn and result.status is ToolStatus.OK else None
    kept, shown = shorten(state, loop, text, f"{call.request.name} {call.request.arguments_json}")
    if shown is not text:
        attachments = [part for part in result.content if not isinstance(part, Text)]
        result = ToolResult(result.call_id, [shown, *attachments], status=result.status)
    if call.function is not None:
        events = step_ends.close(state, call.function, interrupted=interrupted)
        result = step_ends.result_of(call.function, result)
    if call.edited:
        note = f"[A person changed this call's arguments to {clip(call.request.arguments_json, 4096)}]\n"
        result = ToolResult(result.call_id, [note, *result.content], status=result.status)
    tags, name = loop.turn_tags(), call.request.name
    return [
        *events,
        *kept,
        ev.ToolCallCompleted(**tags, tool=name, result=result, interrupted=interrupted, answer=answer),
    ]
