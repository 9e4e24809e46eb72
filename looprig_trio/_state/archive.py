"""Forgetting what compaction has put out of the model's sight, so that memory does not grow with the past.

The fold does it, so a snapshot and a replay forget the same things. What is forgotten can be read from the journal.
"""

from collections.abc import Collection

from .. import event as ev
from ..messages import ToolCall
from .data import LoopState, State, Turn

_FAILED_WORKFLOWS_KEPT = 1000  # of each loop, for a retry


def compacted(state: State, loop: LoopState, upto: int, summary: str) -> ev.Compacted:
    forgotten = _finished_children(state, loop, upto, summary)
    return ev.Compacted(**loop.tags(), upto=upto, summary=summary, forgotten=forgotten)


def _retriable_workflows(state: State, loop: LoopState) -> list[Turn]:
    failed = [turn for turn in state.turns.values() if turn.set_aside and turn.loop_id == loop.id]
    return failed[-_FAILED_WORKFLOWS_KEPT:] + [turn for turn in failed if turn.id in loop.queue]


def _finished_children(state: State, loop: LoopState, upto: int, summary: str) -> tuple[str, ...]:
    """The idle children, with their descendants, whose ids a loop's model no longer sees once it has this summary."""
    seen = [*loop.transcript[upto - loop.compacted :], *(state.inputs[id].accepted.message for id in loop.queue)]
    calls = [part.arguments_json for message in seen for part in message.content if isinstance(part, ToolCall)]
    text, turn = "\n".join([summary, *calls, *(message.text for message in seen)]), state.running_turn(loop)
    owed = [*state.starting, *loop.reports.values(), *(turn.calls if turn else ())]
    durable = [*(turn.calls.values() if turn else ()), *(each.set_aside for each in _retriable_workflows(state, loop))]
    owed += [id for call in durable if call and call.function for id in call.function.steps]  # a rerun reads the answer
    in_use = {state.delegations[id].child_id for id in owed if id in state.delegations}
    in_use.update(state.busy, state.alarms, (run.loop_id or "" for run in state.runs.values()))
    families = (state.family(id) for id in loop.children if id not in text)
    return tuple(id for family in families if in_use.isdisjoint(family) for id in family)


def forget_finished(state: State, loop: LoopState, children: Collection[str]) -> None:
    """Forget these children, the loop's decided gates, and each input that is out of sight with all that it led to."""
    kept = _roots_in_use(state, loop)
    for id in children:
        del state.loops[id]
    loop.children = [id for id in loop.children if id in state.loops]
    for id, input in state.inputs.items():
        if input.root_id not in kept or input.accepted.loop_id not in state.loops:
            state.archived[id] = input.accepted.seq
    state.inputs = {id: input for id, input in state.inputs.items() if id not in state.archived}
    chains, gone = {input.chain_id for input in state.inputs.values()}, set(children)
    state.follow_ups = {id: count for id, count in state.follow_ups.items() if id in chains}
    state.turns = {id: turn for id, turn in state.turns.items() if id in state.inputs}
    state.delegations = {
        id: each for id, each in state.delegations.items() if each.turn_id in state.turns and each.child_id not in gone
    }
    state.decided = {
        id: each for id, each in state.decided.items() if each.loop_id != loop.id and each.loop_id not in gone
    }


def _roots_in_use(state: State, loop: LoopState) -> set[str]:
    in_use = [run.turn_id for run in state.runs.values()] + [loop.last_turn_id]  # which may be retried
    in_use += [turn.id for turn in _retriable_workflows(state, loop)]
    for other in map(state.loops.__getitem__, state.busy):
        in_use += other.reports.values()
    for id, input in state.inputs.items():
        turn = state.turns.get(input.turn_id or "")
        is_ours = input.accepted.loop_id == loop.id
        in_sight = is_ours and turn is not None and turn.ends_at > loop.compacted
        if state.end_of(id) is None or in_sight or (input.root_id == id and not is_ours):
            in_use.append(id)
    roots = {state.inputs[id].root_id for id in in_use if id in state.inputs}
    # Steering lets one turn serve several roots, which then stay or go together.
    shared = [
        {state.inputs[id].root_id for id in turn.input_ids} for turn in state.turns.values() if turn.input_ids[1:]
    ]
    while joined := [group for group in shared if group & roots and not group <= roots]:
        roots.update(*joined)
    return roots
