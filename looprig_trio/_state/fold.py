"""State as a fold of events. `State.apply` is the only thing that changes it, live and on replay alike."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias, TypedDict, TypeVar, overload

import attrs

from .. import event as ev
from .._base.kinds import Decision, Lane
from ..messages import Message, ToolCall, ToolResult, Usage, UserMessage
from ..protocols._access import Gate, Requirement

Ending: TypeAlias = ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted


class LoopTags(TypedDict):
    loop: str
    loop_id: str
    parent_call: str | None


class TurnTags(LoopTags):
    turn_id: str


@attrs.frozen(eq=False, repr=False)
class Messages(Sequence[Message]):
    """`head`, then a stretch of a list that only ever grows, so nothing has to be copied."""

    _head: tuple[Message, ...]
    _items: list[Message]
    _span: range

    def __len__(self) -> int:
        return len(self._head) + len(self._span)

    def __iter__(self) -> Iterator[Message]:
        return chain(self._head, map(self._items.__getitem__, self._span))

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Message, ...]: ...
    def __getitem__(self, index: int | slice) -> Message | tuple[Message, ...]:
        where = range(len(self._head) + len(self._span))[index]
        if isinstance(where, range):
            return tuple(self[each] for each in where)
        return self._head[where] if where < len(self._head) else self._items[self._span[where - len(self._head)]]

    def __repr__(self) -> str:
        return f"Messages({list(self)!r})"


@attrs.define(eq=False)
class Budget:
    """Tokens spent on one input from the user, by every turn and hustle that it led to."""

    spent: int = 0


@attrs.define(eq=False)
class Delegation:
    parent: "Turn"
    child_id: str
    wait: bool
    input: "Input | None" = None


@attrs.define(eq=False)
class Input:
    accepted: ev.InputAccepted
    loop: "LoopState"
    budget: Budget
    context_json: str | None
    origin: Delegation | None
    turn: "Turn | None" = None
    withdrawn: ev.InputCancelled | None = None

    @property
    def id(self) -> str:
        return self.accepted.input_id

    @property
    def end(self) -> Ending | ev.InputCancelled | None:
        return self.turn.end if self.turn else self.withdrawn

    @property
    def from_user(self) -> bool:
        return self.origin is None and self.accepted.reports_on is None

    @property
    def orphaned(self) -> bool:
        """Cancellation flows down. As a rule over state, it holds across a crash too."""
        if self.origin is None or self.origin.parent.end is None:
            return False
        return self.origin.wait or isinstance(self.origin.parent.end, ev.TurnInterrupted)


@attrs.define(eq=False)
class GateState:
    gate: Gate
    turn: "Turn"
    resolved: ev.GateResolved | None = None


@attrs.define(eq=False)
class Call:
    request: ToolCall
    started: bool = False
    result: ToolResult | None = None
    gate: GateState | None = None
    approved: frozenset[tuple[str, ...]] = frozenset()
    delegation: Delegation | None = None

    @property
    def at_gate(self) -> bool:
        return self.gate is not None and self.gate.resolved is None


@attrs.define(eq=False)
class Turn:
    """`calls` are those of the current step, until the last of them has its result."""

    id: str
    loop: "LoopState"
    tags: TurnTags
    inputs: list[Input]
    calls: dict[str, Call] = attrs.Factory(dict)
    open_calls: int = 0
    calls_made: int = 0
    steps: int = 0
    crashes: int = 0
    rejected_outputs: int = 0
    prompt_sent: bool = False
    usage: Usage = Usage()
    end: Ending | None = None

    @property
    def budget(self) -> Budget:
        return self.inputs[0].budget


@attrs.define(eq=False)
class LoopState:
    """The model sees `summary` in place of the first `compacted` messages of `transcript`."""

    id: str
    name: str
    tags: LoopTags
    parent: "LoopState | None"
    depth: int
    children: dict[str, "LoopState"] = attrs.Factory(dict)
    transcript: list[Message] = attrs.Factory(list)
    queue: dict[str, Input] = attrs.Factory(dict)
    turn: Turn | None = None
    last_turn: Turn | None = None
    summary: str = ""
    compacted: int = 0
    context_tokens: int = 0
    session_ref: str | None = None

    def unfinished(self) -> list[Input]:
        return [*(self.turn.inputs if self.turn else ()), *self.queue.values()]

    def context(self) -> Messages:
        head = (UserMessage(f"Summary of the conversation so far:\n\n{self.summary}"),) if self.compacted else ()
        return Messages(head, self.transcript, range(self.compacted, len(self.transcript)))


@attrs.define(eq=False)
class State:
    seq: int = 0
    first_loop: str | None = None
    stopped: bool = False
    usage: Usage = Usage()
    loops: dict[str, LoopState] = attrs.Factory(dict)
    busy: dict[str, LoopState] = attrs.Factory(dict)
    inputs: dict[str, Input] = attrs.Factory(dict)
    keys: dict[str, Input] = attrs.Factory(dict)
    delegations: dict[str, Delegation] = attrs.Factory(dict)
    gates: dict[str, GateState] = attrs.Factory(dict)
    open_gates: dict[str, GateState] = attrs.Factory(dict)
    rules: set[tuple[str, str]] = attrs.Factory(set)
    runs: dict[str, ev.HustleStarted] = attrs.Factory(dict)
    blocking_runs: int = 0
    checkpoints: dict[int, ev.WorkspaceCheckpointed] = attrs.Factory(dict)
    rewinding: ev.RewindStarted | None = None

    def apply(self, event: ev.DurableEvent) -> None:
        if (fold := _FOLDS.get(type(event))) is not None:
            fold(self, event)
        self.seq = event.seq

    @property
    def idle(self) -> bool:
        return not self.busy and not self.blocking_runs

    def turn(self, turn_id: str) -> Turn:
        turn = self.inputs[turn_id].turn
        assert turn is not None
        return turn

    def covers(self, requirement: Requirement) -> bool:
        """Whether an earlier `approve_always` does."""
        matches = [requirement.match, *(candidate.match for candidate in requirement.candidates)]
        return any((requirement.kind, match) in self.rules for match in matches)

    def _charge(self, turn: Turn | None, usage: Usage) -> None:
        if not usage.total_tokens:
            return
        self.usage += usage
        if turn is not None:
            turn.budget.spent += usage.total_tokens
        while turn is not None:
            turn.usage += usage
            origin = turn.inputs[0].origin
            turn = origin.parent if origin else None

    def _note_if_idle(self, loop: LoopState) -> None:
        if loop.turn is None and not loop.queue:
            del self.busy[loop.id]


F = TypeVar("F", bound=Callable[[State, Any], None])
_FOLDS: dict[type, Callable[[State, Any], None]] = {}


def _folds(fn: F) -> F:
    kinds = fn.__annotations__["event"]
    _FOLDS.update(dict.fromkeys(getattr(kinds, "__args__", [kinds]), fn))
    return fn


@_folds
def _fence(state: State, event: ev.LeaseFence) -> None:
    for loop in () if state.stopped else state.busy.values():  # the life before this one crashed
        if (turn := loop.turn) is not None:
            working = (c.started and c.result is None and c.delegation is None for c in turn.calls.values())
            turn.crashes += not turn.calls or any(working)
    state.stopped = False


@_folds
def _session_started(state: State, event: ev.SessionStarted) -> None:
    state.first_loop = event.loop


@_folds
def _session_stopped(state: State, event: ev.SessionStopped) -> None:
    state.stopped = True


@_folds
def _loop_started(state: State, event: ev.LoopStarted) -> None:
    parent = None if event.parent_id is None else state.loops[event.parent_id]
    tags = LoopTags(loop=event.loop, loop_id=event.loop_id, parent_call=event.parent_call)
    loop = LoopState(event.loop_id, event.loop, tags, parent, parent.depth + 1 if parent else 0)
    state.loops[loop.id] = loop
    if parent is not None:
        parent.children[loop.id] = loop


@_folds
def _history_imported(state: State, event: ev.HistoryImported) -> None:
    state.loops[event.loop_id].transcript += event.messages


@_folds
def _input_accepted(state: State, event: ev.InputAccepted) -> None:
    loop = state.busy[event.loop_id] = state.loops[event.loop_id]
    origin = state.delegations.get(event.input_id)
    # A child's work, and the turn that its report starts, spend the budget of the turn that delegated.
    cause = origin if event.reports_on is None else state.delegations[event.reports_on]
    if cause is None:
        input = Input(event, loop, Budget(), event.context_json, None)
    else:
        input = Input(event, loop, cause.parent.budget, cause.parent.inputs[0].context_json, origin)
    if origin is not None:
        origin.input = input
    state.inputs[input.id] = loop.queue[input.id] = input
    if event.key is not None:
        state.keys[event.key] = input


@_folds
def _input_cancelled(state: State, event: ev.InputCancelled) -> None:
    loop = state.loops[event.loop_id]
    loop.queue.pop(event.input_id).withdrawn = event
    state._note_if_idle(loop)


@_folds
def _turn_started(state: State, event: ev.TurnStarted) -> None:
    loop = state.loops[event.loop_id]
    loop.turn = loop.last_turn = Turn(event.turn_id, loop, {**loop.tags, "turn_id": event.turn_id}, [])
    _take_input(loop.turn, event.turn_id)


@_folds
def _turn_folded_into(state: State, event: ev.TurnFoldedInto) -> None:
    _take_input(state.turn(event.turn_id), event.input_id)


def _take_input(turn: Turn, input_id: str) -> None:
    input = turn.loop.queue.pop(input_id)
    input.turn = turn
    turn.inputs.append(input)
    turn.loop.transcript.append(input.accepted.message)


@_folds
def _turn_retried(state: State, event: ev.TurnRetried) -> None:
    turn = state.turn(event.turn_id)
    turn.loop.turn, turn.end, turn.prompt_sent = turn, None, False
    turn.steps = turn.crashes = turn.rejected_outputs = turn.budget.spent = 0
    state.busy[turn.loop.id] = turn.loop


@_folds
def _model_replied(state: State, event: ev.ModelReplied) -> None:
    turn = state.turn(event.turn_id)
    turn.steps += 1
    state._charge(turn, event.usage)
    if event.message.content:
        turn.loop.transcript.append(event.message)
        turn.loop.context_tokens = event.usage.total_tokens
    turn.calls = {call.id: Call(call) for call in event.message.tool_calls}
    turn.open_calls = len(turn.calls)
    turn.calls_made += len(turn.calls)


@_folds
def _output_rejected(state: State, event: ev.OutputRejected) -> None:
    turn = state.turn(event.turn_id)
    turn.rejected_outputs += 1
    turn.crashes = 0
    turn.loop.transcript.append(event.message)


@_folds
def _prompt_sent(state: State, event: ev.PromptSent) -> None:
    turn = state.turn(event.turn_id)
    turn.prompt_sent, turn.loop.session_ref = True, event.session_ref


@_folds
def _call_started_or_not(state: State, event: ev.ToolCallStarted | ev.ToolCallUnstarted) -> None:
    state.turn(event.turn_id).calls[event.call_id].started = isinstance(event, ev.ToolCallStarted)


@_folds
def _call_completed(state: State, event: ev.ToolCallCompleted) -> None:
    turn = state.turn(event.turn_id)
    call = turn.calls[event.call_id]
    assert call.result is None
    call.result = event.result
    turn.open_calls -= 1
    if not turn.open_calls:  # results enter the transcript together, in the order of their calls
        turn.loop.transcript += [call.result for call in turn.calls.values() if call.result]
        turn.calls, turn.crashes = {}, 0


@_folds
def _delegation_requested(state: State, event: ev.DelegationRequested) -> None:
    turn = state.turn(event.turn_id)
    delegation = state.delegations[event.call_id] = Delegation(turn, event.child_id, event.wait)
    if (call := turn.calls.get(event.call_id)) is not None:  # a foreign loop's calls are its own
        call.delegation = delegation


@_folds
def _gate_opened(state: State, event: ev.GateOpened) -> None:
    turn = state.turn(event.turn_id)
    gate = state.gates[event.gate.id] = state.open_gates[event.gate.id] = GateState(event.gate, turn)
    if (call := turn.calls.get(event.gate.call.id)) is not None:
        call.gate = gate


@_folds
def _gate_resolved(state: State, event: ev.GateResolved) -> None:
    gate = state.open_gates.pop(event.gate_id)
    gate.resolved = event
    state.rules.update(event.covers)
    call = gate.turn.calls.get(gate.gate.call.id)
    if call is not None and event.decision in (Decision.APPROVE, Decision.APPROVE_ALWAYS):
        call.approved |= {requirement._identity() for requirement in gate.gate.requirements}


@_folds
def _turn_ended(state: State, event: Ending) -> None:
    turn = state.turn(event.turn_id)
    assert turn.loop.turn is turn
    assert not turn.calls
    turn.end, turn.loop.turn = event, None
    state._note_if_idle(turn.loop)


@_folds
def _compacted(state: State, event: ev.Compacted) -> None:
    loop = state.loops[event.loop_id]
    loop.summary, loop.compacted, loop.context_tokens = event.summary, event.upto, 0


@_folds
def _hustle_started(state: State, event: ev.HustleStarted) -> None:
    state.runs[event.run_id] = event
    state.blocking_runs += event.lane is Lane.BLOCKING


@_folds
def _hustle_ended(state: State, event: ev.HustleCompleted | ev.HustleFailed) -> None:
    started = state.runs.pop(event.run_id)
    state.blocking_runs -= started.lane is Lane.BLOCKING
    state._charge(None if started.turn_id is None else state.turn(started.turn_id), event.usage)


@_folds
def _checkpointed(state: State, event: ev.WorkspaceCheckpointed) -> None:
    state.checkpoints[event.seq] = event


@_folds
def _rewind(state: State, event: ev.RewindStarted | ev.WorkspaceRestored) -> None:
    state.rewinding = event if isinstance(event, ev.RewindStarted) else None
