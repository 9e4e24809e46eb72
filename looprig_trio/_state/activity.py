"""What a session is doing, in the few words that its status has."""

from .._base.kinds import SessionState, StepKind, WaitKind
from .crashes import model_of
from .data import Function, State, Turn


def only_waits(turn: Turn) -> bool:
    """Whether the planner wants nothing for a turn until one of its waits ends."""
    if turn.held:
        return True
    if not turn.calls:  # a foreign loop's calls are its own, and only their gates are known
        return turn.open_waits > 0
    return (turn.blocked or not turn.line) and turn.running.keys() <= turn.waiting.keys()


def activity_of(state: State) -> tuple[SessionState, float | None, str | None, float | None]:
    """The `state`, `due`, `waiting_for` and `waiting_since` of the session's summary."""
    is_at_work = state.busy or state.blocking_runs
    label = SessionState.STOPPED if state.stopped else SessionState.RUNNING if is_at_work else SessionState.IDLE
    due = 0.0 if state.busy or state.rewinding else None
    turns = state.running_turns() if state.busy else []
    if state.waits or state.held:
        has_reports = any(state.loops[id].reports for id in state.busy)
        parked = 0 < len(turns) == len(state.busy) and not has_reports and all(map(only_waits, turns))
        if parked:
            label = SessionState.WAITING_ON_GATE if state.gates else SessionState.WAITING_ON_RESULT
        # A foreign agent's request lives in its process, so that session cannot be parked.
        if due is None or (parked and not any(turn.prompt_sent for turn in turns)):
            due = min((state.waits[ids[0]].due or 0 for ids in state.alarms.values()), default=None)
    what, since = _waiting_for(state, turns) if turns or state.waits or state.held else (None, None)
    return label, due, what, since


def _waiting_for(state: State, turns: list[Turn]) -> tuple[str | None, float | None]:
    """The work that has gone on longest, or else the oldest wait. A parent only waits for its children."""
    work = []
    for turn in turns:
        if not (turn.calls or turn.open_waits or turn.held):
            work.append((turn.since, model_of(state.loops[turn.loop_id])))
        for id, tool in turn.running.items():
            if id not in state.delegations and id not in turn.waiting:
                function, what = turn.calls[id].function, "workflow" if turn.is_workflow else "tool"
                work.append((function and _step_at_work(function)) or (turn.since, f"{what} {tool!r}"))
                break
    if work:
        return min(work)[::-1]
    for held in state.held.values():
        return f"a rig that can run {state.name_of(held)!r}", state.turns[held.turn_id].since
    for wait in state.waits.values():
        if wait.kind is not WaitKind.CHILD and (wait.kind is not WaitKind.SCHEDULE or not turns):
            return wait.kind.replace("_", " ") + (f" {wait.name!r}" if wait.name else ""), wait.since
    return None, None


def _step_at_work(function: Function) -> tuple[float, str] | None:
    for id, kind in function.open.items():
        if kind is StepKind.STEP and (start := function.steps[id].start):
            return start.at, f"step {start.name!r}"
    return None
