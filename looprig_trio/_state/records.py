"""The events that are no loop's decision: of a session's opening and stop, its inbox, its hustles and its workspace."""

import attrs

from .. import event as ev
from .._base.kinds import Lane, RunReasonCode, RunStage, StopReason
from .._rig.definitions import AnyLoop, Rig, find_loop, hooks_for
from ..messages import Message, Usage
from ..protocols import Lease
from .data import Events, LoopState, State
from .sizes import size_limits


@attrs.frozen
class ForkPoint:
    """How a loop stood between two turns. The fields are `Forked`'s, its `length`, and the session's `values`.

    `long_results` has the positions of the records that it could read in pages. `kept` has those records from when a
    fork has read them until it has stored them.
    """

    length: int
    upto: int
    summary: str
    answering: str
    tokens: int
    source: str = ""
    before: str | None = None
    withdrawn: tuple[int, ...] = ()
    values: tuple[tuple[str, str], ...] = ()
    context_tokens: int = 0
    counted: int = 0
    floor: int = 0
    long_results: tuple[int, ...] = ()
    kept: list[ev.LongResultKept] = attrs.Factory(list)


def first_loop_id(rig: Rig | None, state: State) -> str:
    """The id of the loop that takes the session's input. If the rig has renamed it, it keeps its conversation."""
    stored = state.first_loop
    if rig is None or (stored is not None and rig.loops[0].name not in state.loops and find_loop(rig, stored) is None):
        return str(stored)
    return rig.loops[0].name


def definition_of(rig: Rig, state: State, loop: LoopState) -> AnyLoop | None:
    """The rig's definition of a loop. If it has lost the one that a conversation was handed to, that goes back."""
    first_id = first_loop_id(rig, state)
    for name in loop.name, loop.id:
        if found := rig.loops[0] if name == first_id else find_loop(rig, name):
            return found
    return None


def opened(
    state: State, rig: Rig, lease: Lease, incarnation: str, history: tuple[Message, ...], fork: ForkPoint | None
) -> Events:
    """An owner's first commit. It has the first loop and an imported history too, so no session is half created."""
    id = first_loop_id(rig, state)
    fence = ev.LeaseFence(
        epoch=lease.epoch,
        holder=lease.holder,
        input_hooks=bool(hooks_for(rig, "on_input")),
        tool_hooks=bool(hooks_for(rig, "around_tool")),
        size_limits=size_limits(rig.limits),
        rig=rig.name,
    )
    events = [
        fence,
        *([] if state.seq else [ev.SessionStarted(loop=id, incarnation=incarnation)]),
        *loop_started(state, id, id),
    ]
    if history:
        events.append(ev.HistoryImported(loop=id, loop_id=id, messages=history))
    if fork is not None:
        fields = attrs.asdict(
            fork, recurse=False, filter=attrs.filters.exclude("length", "values", "long_results", "kept")
        )
        events.append(ev.Forked(loop=id, loop_id=id, **fields))
        events += [attrs.evolve(each, loop=id, loop_id=id) for each in fork.kept]
        events += [ev.ValuesSet(changes=fork.values)] if fork.values else []
    # Runs that a crash cut off are not repeated, and their finalizers are gone.
    lost = RunStage.INFERENCE, RunReasonCode.CANCELED
    return events + [run_ended(run.run_id, run.name, Usage(), 0.0, lost) for run in state.runs.values()]


def stopped(reason: StopReason, steps: tuple[ev.TeardownStep, ...], stragglers: tuple[str, ...]) -> ev.SessionStopped:
    return ev.SessionStopped(reason=reason, steps=steps, stragglers=stragglers)


def loop_started(state: State, name: str, id: str, call_id: str | None = None, parent_id: str | None = None) -> Events:
    return (
        [] if id in state.loops else [ev.LoopStarted(loop=name, loop_id=id, parent_call=call_id, parent_id=parent_id)]
    )


def applied(id: str, position: int, outcome_json: str, *, ahead: bool) -> ev.CommandApplied:
    return ev.CommandApplied(command_id=id, position=position, outcome_json=outcome_json, ahead=ahead)


def run_started(
    id: str, name: str, lane: Lane, loop_id: str, turn_id: str | None, call_id: str | None, compacts: bool
) -> ev.HustleStarted:
    return ev.HustleStarted(
        run_id=id, name=name, lane=lane, loop_id=loop_id, turn_id=turn_id, call_id=call_id, compacts=compacts
    )


def used(model: str, usage: Usage, turn_id: str | None, run_id: str) -> ev.ModelUsed:
    return ev.ModelUsed(model=model, usage=usage, turn_id=turn_id, run_id=run_id)


def run_ended(
    id: str, name: str, usage: Usage, duration: float, failure: tuple[RunStage, RunReasonCode] | None, model: str = ""
) -> ev.HustleCompleted | ev.HustleFailed:
    if failure is None:
        return ev.HustleCompleted(run_id=id, name=name, usage=usage, duration=duration, model=model)
    return ev.HustleFailed(
        run_id=id, name=name, usage=usage, duration=duration, stage=failure[0], reason_code=failure[1], model=model
    )


def checkpointed(digest: str, trigger: str, files: int, place: str) -> ev.WorkspaceCheckpointed:
    return ev.WorkspaceCheckpointed(digest=digest, trigger=trigger, files=files, place=place)


def rewind_started(checkpoint: int, undo: int, *, moved: bool) -> ev.RewindStarted:
    return ev.RewindStarted(checkpoint=checkpoint, undo=undo, moved=moved)


def rewound(checkpoint: int) -> ev.WorkspaceRestored:
    return ev.WorkspaceRestored(checkpoint=checkpoint)
