"""The records by which the steps and waits of a durable function end, whichever rule ends them."""

from collections.abc import Container
from typing import Any

from .. import event as ev
from .._base.kinds import Decision, StepKind, StepStatus, ToolStatus
from .._base.text import clip, dump_json, parse_json
from ..messages import ToolResult
from . import results
from .data import Events, Function, State, Step, TurnTags

CUT_OFF = "it was cut off"
_LISTED_BYTES = 2000


class StepTags(TurnTags):
    call_id: str
    step_id: str
    name: str
    kind: StepKind


def tags(state: State, id: str, step: Step | None = None) -> StepTags:
    found = state.find_function(id)
    assert found is not None
    turn, call, function = found
    step = step or function.steps[id]
    where = state.loops[turn.loop_id].turn_tags()
    return {**where, "call_id": call.request.id, "step_id": id, "name": step.name, "kind": step.kind}


def ended(state: State, id: str, status: StepStatus, **outcome: Any) -> ev.StepEnded:
    return ev.StepEnded(**tags(state, id), status=status, **outcome)


def answered(state: State, gate: ev.Gate, answer: ev.GateResolved) -> ev.StepEnded:
    """The end of an approval. Its value has the fields of an `Approval`."""
    arguments = parse_json(answer.arguments_json or gate.call.arguments_json)
    value = {"approved": answer.decision is not Decision.DENY, "by": answer.by, "reason": answer.reason}
    return ended(
        state, gate.id, StepStatus.OK, value_json=dump_json(value | {"text": answer.text, "arguments": arguments})
    )


def withdrawn(state: State, id: str) -> Events:
    """Withdraw a step or a wait. A child then finds that it is an orphan, and stops."""
    event = ev.StepWithdrawn(**tags(state, id))
    gate = [ev.GateResolved(**state.loops[event.loop_id].turn_tags(), gate_id=id)] if id in state.gates else []
    return [*gate, event]


def close(state: State, function: Function, *, interrupted: bool = False) -> Events:
    """Withdraw all that a function has open as it ends."""
    events: Events = []
    for id, kind in function.open.items():
        events += [] if function.steps[id].withdrawn else withdrawn(state, id)
        if kind is StepKind.STEP:
            is_its_doing = interrupted and not was_cut_off(state, function, id)
            events.append(ended(state, id, StepStatus.UNKNOWN, error=CUT_OFF, interrupted=is_its_doing))
    return events


def was_cut_off(state: State, function: Function, id: str) -> bool:
    """Whether a step was running under an earlier owner."""
    start = function.steps[id].start
    return id in function.open and start is not None and start.seq < state.fence


def is_unsettled(function: Function, id: str) -> bool:
    """Whether a step may have acted, must not run again, and has no word from outside."""
    step = function.steps[id]
    is_unknown = step.end is None or step.end.status is StepStatus.UNKNOWN
    return (
        step.kind is StepKind.STEP
        and is_unknown
        and id not in function.kept
        and bool(step.start and not step.start.idempotent)
    )


def unsettled(state: State, function: Function, fatal: Container[str]) -> list[str]:
    """The steps that a retry would find unknown: among the `fatal` ones, those cut off, and those of such children."""
    ids = []
    for id, step in function.steps.items():
        if not (id in fatal or id in function.open or step.withdrawn):
            continue
        ids += [id] if is_unsettled(function, id) else []
        if step.kind is StepKind.ASK and (child := state.turns.get(id)) is not None and child.is_workflow:
            for call in [child.set_aside] if child.set_aside else child.calls.values():
                ids += unsettled(state, call.function or Function(), getattr(child.end, "step_ids", ()))
    return ids


def account(function: Function) -> str:
    """Which steps and children a function that did not finish has left done, and which in doubt."""
    done, unknown = [], []
    for step in function.steps.values():
        status = step.end.status if step.end else StepStatus.UNKNOWN if step.start else None
        if status is StepStatus.OK and step.kind in (StepKind.STEP, StepKind.ASK):
            done.append(repr(step.name))
        elif status is StepStatus.UNKNOWN and step.kind is StepKind.STEP:
            unknown.append(repr(step.name))
    lists = ("Steps that were done", done), ("Steps whose outcome is unknown", unknown)
    return "".join(f" {what}: {clip(', '.join(names), _LISTED_BYTES)}." for what, names in lists if names)


def result_of(function: Function, result: ToolResult) -> ToolResult:
    """What the model is told of a durable call. One that failed halfway must not pass for one that had no effect."""
    if result.status is ToolStatus.OK:
        return result
    steps = function.steps.values()
    has_acted = any(step.kind is StepKind.STEP and step.start and not step.start.idempotent for step in steps)
    if has_acted and result.status is not ToolStatus.UNKNOWN:
        result = results.unknown(result.call_id, f"it failed partway. {result.text}")
    told = account(function)
    return ToolResult(result.call_id, [*result.content, told], status=result.status) if told else result
