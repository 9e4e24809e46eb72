"""Forgetting what compaction has put out of the model's sight, so that memory does not grow with the past.

It is part of the fold, so a snapshot and a replay forget the same things. Of an archived input only its id, its
key and the position of its record stay. The rest can be read from the journal.
"""

from .data import LoopState, State


def forget_finished(state: State, loop: LoopState) -> None:
    """An input goes together with all that it led to, since those records refer to each other."""
    kept = _roots_in_use(state, loop)
    for id, input in list(state.inputs.items()):
        if input.root_id not in kept:
            state.archived[id] = input.accepted.seq
            del state.inputs[id]
    # Made anew, since a dict keeps the room of what is deleted from it.
    state.inputs = dict(state.inputs.items())
    chains = {input.chain_id for input in state.inputs.values()}
    state.follow_ups = {id: count for id, count in state.follow_ups.items() if id in chains}
    state.turns = {id: turn for id, turn in state.turns.items() if id in state.inputs}
    state.delegations = {id: each for id, each in state.delegations.items() if each.turn_id in state.turns}


def _roots_in_use(state: State, loop: LoopState) -> set[str]:
    in_use = [run.turn_id for run in state.runs.values()] + [loop.last_turn_id]  # which may be retried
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
