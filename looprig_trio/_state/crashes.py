"""Telling the work that kills the process from the work that was merely there.

A crash is counted against each model and each tool that was running, for the user's input that it worked for. So a
model that asks for the same tool again, itself or through a new child, does not start afresh. The count proves
nothing, since a neighbour may have crashed them all. A turn fails only once it has also crashed while it ran alone.

A tool that was given other arguments each time gets more chances, since a long turn can be killed in several calls
through no fault of its own.
"""

import zlib

from .._rig.limits import Limits
from .data import LoopState, State, Turn


def model_of(loop: LoopState) -> str:
    return f"the model of {loop.name!r}"  # no tool's name has a space


def about_to_run(state: State, turn: Turn) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, _ in _user_code(state, turn)))


def _user_code(state: State, turn: Turn, *, started: bool = False) -> list[tuple[str, str]]:
    """The model or the tools that the turn's step runs: each by its name, and by its name with its arguments."""
    if turn.held:
        return []
    if not turn.calls:
        return [(model_of(state.loops[turn.loop_id]),) * 2]
    return [
        (call.request.name, f"{call.request.name}({zlib.crc32(ascii(call.request.arguments_json).encode())})")
        for id, call in turn.calls.items()
        if call.result is None
        and (call.started or not started)
        and call.wait_id not in state.waits
        and id not in state.delegations
        and id not in turn.waiting
        and id not in state.held
    ]


def count(state: State) -> None:
    """Count a crash against all that was running. The fold calls it when an owner left no `SessionStopped`."""
    suspects = {
        (state.inputs[turn.id].root_id, name): None
        for turn in state.running_turns()
        for names in _user_code(state, turn, started=True)
        for name in names
    }
    for root_id, name in suspects:
        root = state.inputs[root_id]
        counts = root.crashes = root.crashes or {}
        counts[name] = counts.get(name, 0) + 1
        if name in root.ran_alone and name not in root.to_blame:
            root.to_blame += (name,)


def forget_who_ran_alone(state: State) -> None:
    for turn in state.running_turns():
        state.root_of(turn.id).ran_alone = ()


def clear(state: State, turn: Turn, name: str) -> None:
    """Forget the crashes of a model or a tool. The fold calls it when that has run to its end."""
    root = state.root_of(turn.id)
    if root.crashes and root.crashes.pop(name, None):
        root.crashes = {each: times for each, times in root.crashes.items() if not each.startswith(f"{name}(")}
        root.ran_alone = tuple(each for each in root.ran_alone if each != name)
        root.to_blame = tuple(each for each in root.to_blame if each != name)


def must_run_alone(state: State, turn: Turn, limits: Limits) -> bool:
    """Whether one more crash would reach the limit, so that the turn must run with no other suspect."""
    counts = state.root_of(turn.id).crashes
    threshold = max(limits.crashes_per_step - 1, 1)
    if not counts or max(counts.values()) < threshold:
        return False
    return any(counts.get(name, 0) >= threshold for name in about_to_run(state, turn))


def verdict(state: State, turn: Turn, limits: Limits) -> str | None:
    """Why its crashes forbid the turn to go on, if they do."""
    root, limit = state.root_of(turn.id), limits.crashes_per_step
    counts = root.crashes or {}
    for name, same_call in _user_code(state, turn) if counts and (root.to_blame or limit == 1) else ():
        times = counts.get(name, 0)
        is_enough = counts.get(same_call, 0) >= limit or times >= 2 * limit - 1
        if is_enough and (name in root.to_blame or limit == 1):
            what = f"the {'workflow' if turn.is_workflow else 'tool'} {name!r}" if turn.calls else name
            return f"the process crashed {times} times during {what}"
    return None
