"""The state of a session, and plain questions about it."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TypeAlias, TypedDict, overload

import attrs

from .. import event as ev
from .._base.kinds import Decision, StepKind
from .._base.step_ids import call_of, is_step_id
from ..messages import Message, ToolCall, ToolResult, Usage, UserMessage

Ending: TypeAlias = ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted
Events: TypeAlias = list[ev.DurableEvent]
Verdict: TypeAlias = tuple[Events, Any]  # a command's events, and its outcome: JSON, or the error that refuses it


class LoopTags(TypedDict):
    loop: str
    loop_id: str
    parent_call: str | None


class TurnTags(LoopTags):
    turn_id: str


@attrs.frozen(eq=False, repr=False)
class Messages(Sequence[Message]):
    """A view of a transcript that copies nothing: `head`, then a stretch of a list that is only appended to."""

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


@attrs.define
class Input:
    """An accepted input. `position` is where its message stands in the whole transcript.

    `root_id` names the input from a user or a tool that led to this one, or this one itself. `chain_id` names the
    user's input that began it all. `is_follow_up` marks work that no user is waiting for: a turn that a child's report
    started or a tool submitted, and whatever those delegate.

    A root counts the `tokens` of all that it led to, and `crashes` by what was running then. `ran_alone` is what has
    been running with no other suspect, and `to_blame` what was doing so at a crash.
    """

    accepted: ev.InputAccepted
    root_id: str
    chain_id: str
    context_json: str | None
    is_follow_up: bool = False
    turn_id: str | None = None
    withdrawn: ev.InputCancelled | None = None
    tokens: int = 0
    position: int = 0
    crashes: dict[str, int] | None = None
    ran_alone: tuple[str, ...] = ()
    to_blame: tuple[str, ...] = ()


@attrs.define
class Delegation:
    """Work that the turn `turn_id` gave to a child. The call, the delegation and the child's input share an id.

    `seq` is the position of its record.
    """

    turn_id: str
    child_id: str
    wait: bool
    context_json: str | None
    seq: int = 0


@attrs.define
class Step:
    """A step or a wait of a durable function, as of its latest `start`.

    If that turns out not to run, the `earlier` one of an idempotent step takes its place, or else `None`.

    Its outcome is `end`, which stands at `position` among the function's. `failures` counts the tries that are retried.
    `withdrawn` is the position in the journal at which that happened; after a retry of the turn it `may_reopen`.
    """

    name: str
    kind: StepKind
    start: ev.StepStarted | None = None
    earlier: ev.StepStarted | None = None
    end: ev.StepEnded | None = None
    position: int = 0
    failures: int = 0
    withdrawn: int = 0
    may_reopen: bool = False


@attrs.define
class Function:
    """What a call of a durable function has done, by the ids of its steps and waits.

    `open` has those that have started and not ended, and `ended` the others, in the order of their outcomes. `kept` has
    the results from outside that no step has taken yet.
    """

    steps: dict[str, Step] = attrs.Factory(dict)
    open: dict[str, StepKind] = attrs.Factory(dict)
    ended: list[str] = attrs.Factory(list)
    kept: dict[str, ev.StepResultKept] = attrs.Factory(dict)


@attrs.define
class Schedule:
    """A schedule as it was set, and the id of the last input that it gave. Its wait has the next time."""

    set: ev.ScheduleSet
    last_input: str | None = None


@attrs.define
class Call:
    """A tool call of the current step. It is a `repeat` if an earlier owner started it.

    `answer` closed its latest gate, and `approved` holds the identities of the requirements that a person has allowed.
    `shown` is the gate whose values it has to run with. `request` is `edited` if a person approved other arguments.
    `early` is a result that came while the tool ran, and `claimed` has the digests of those that are with the hooks.
    A durable call has a `function`. `writes` counts the session's values that it has set, by digest. One that
    `ends_turn` offers its `turn_answer` once it has succeeded. `coerced_json` is `ToolCallStarted`'s.
    """

    request: ToolCall
    started: bool = False
    repeat: bool = False
    result: ToolResult | None = None
    gate_id: str | None = None
    answer: ev.GateResolved | None = None
    approved: tuple[tuple[str, ...], ...] = ()
    edited: bool = False
    deferred: bool = False
    early: ToolResult | None = None
    shown: ev.GateOpened | None = None
    claimed: tuple[str, ...] = ()
    function: Function | None = None
    writes: dict[str, int] | None = None
    ends_turn: bool = False
    turn_answer: str | None = None
    coerced_json: str | None = None

    @property
    def wait_id(self) -> str | None:
        """Its latest wait, which may be over."""
        return self.request.id if self.deferred else self.gate_id


@attrs.define
class Turn:
    """A turn, which has the id of the input that opened it.

    `calls` are those of the current step, until all have a result. So that nobody has to search them, three indexes go
    from a call's id to its tool's name, in order: `line` has those that have yet to start, `running` those that this
    owner has started, and `waiting` those that only wait, for a child or in a durable function. The line is `blocked`
    if only those hold it up. A turn that `is_workflow` has one call, which is `set_aside` while it may be retried.

    `began` is the position in the journal at which it started or was last retried, and `since` the Unix time at
    which its current model call or tool calls did. `ends_at` is the length of the whole transcript at its end.
    `note` enters the transcript after the results of the current step. It is `held` as a whole if its loop is gone.
    `answer` is the one that a tool of its last step gave, in place of the model's.
    """

    id: str
    loop_id: str
    input_ids: list[str]
    context_json: str | None
    began: int
    since: float
    calls: dict[str, Call] = attrs.Factory(dict)
    line: dict[str, str] = attrs.Factory(dict)
    running: dict[str, str] = attrs.Factory(dict)
    waiting: dict[str, str] = attrs.Factory(dict)
    blocked: bool = False
    open_calls: int = 0
    open_waits: int = 0
    calls_made: int = 0
    steps: int = 0
    rejected_outputs: int = 0
    prompt_sent: bool = False
    usage: Usage = Usage()
    handoff: ev.HandedOff | None = None
    end: Ending | None = None
    ends_at: int = 0
    retried: bool = False
    dropped: bool = False
    note: UserMessage | None = None
    is_workflow: bool = False
    set_aside: Call | None = None
    held: bool = False
    answer: str | None = None


@attrs.define
class LongResult:
    """Where a long result is kept: each of its records' position, and the offsets at which that starts and ends."""

    source: str
    pieces: list[tuple[int, int, int]] = attrs.Factory(list)

    @property
    def length(self) -> int:
        return self.pieces[-1][2]


@attrs.define
class LoopState:
    """One conversation. `name` is the definition that has it now.

    The model sees `summary` in place of the first `compacted` messages, and then `transcript`. Where that has a note
    for a withdrawn message, `withdrawn` has the message, by its position in the whole transcript.

    The first `counted` messages filled `context_tokens` of the context, which is 0 if that is not known. `floor` is
    the least that it has held since compaction was last tried.

    `reports` are the answers of background children that it has yet to take in: from the id that each will have as
    an input, to its delegation. `long_results` are those that its model can read, by id.
    """

    id: str
    name: str
    parent_id: str | None = None
    parent_call: str | None = None
    depth: int = 0
    children: list[str] = attrs.Factory(list)
    transcript: list[Message] = attrs.Factory(list)
    withdrawn: dict[int, Message] = attrs.Factory(dict)
    queue: list[str] = attrs.Factory(list)
    reports: dict[str, str] = attrs.Factory(dict)
    turn_id: str | None = None
    last_turn_id: str | None = None
    summary: str = ""
    compacted: int = 0
    context_tokens: int = 0
    counted: int = 0
    floor: int = 0
    session_ref: str | None = None
    has_run_a_workflow: bool = False
    long_results: dict[str, LongResult] = attrs.Factory(dict)

    def tags(self) -> LoopTags:
        return {"loop": self.name, "loop_id": self.id, "parent_call": self.parent_call}

    def turn_tags(self) -> TurnTags:
        assert self.turn_id is not None
        return {"loop": self.name, "loop_id": self.id, "parent_call": self.parent_call, "turn_id": self.turn_id}

    def context(self) -> Messages:
        head = (UserMessage(f"Summary of the conversation so far:\n\n{self.summary}"),) if self.compacted else ()
        return Messages(head, self.transcript, range(len(self.transcript)))

    def as_written(self) -> list[Message]:
        """The transcript, with the withdrawn messages in place of their notes."""
        return [self.withdrawn.get(position, each) for position, each in enumerate(self.transcript, self.compacted)]

    @property
    def length(self) -> int:
        """The number of messages, the compacted ones included."""
        return self.compacted + len(self.transcript)


@attrs.define
class State:
    """All that a session knows, as of the record `seq`.

    `busy` lists the loops with unfinished work. `starting` goes from each delegation whose child has no input yet to
    that child. `alarms` has, by loop, the ids of the waits that have a due time, the earliest first. `follow_ups`
    counts, by chain, the further work that follow-ups have asked for. `files_at` is the checkpoint that was last taken
    or rewound to. `values` has JSON texts. It, `usage_by_model` and `trouble` are replaced at each change, so that a
    reader may keep them. `held` has the calls that the last owner to look could not carry on. A fork's history had cost
    `inherited_tokens`.

    A repeat is known for good, by very little: `archived` has the position of each input that compaction has put out
    of sight, `answers` the fingerprint of each gate's decision, and `completions` the digest of each outside result.
    `commands` has the position of the latest that were applied from the inbox or that set values, by id.
    `started_as` has the first definition of every child that there has been, by its id.
    """

    seq: int = 0
    fence: int = 0
    epoch: int = 0
    holder: str = ""
    rig: str | None = None
    incarnation: str = ""
    input_hooks: bool = False
    tool_hooks: bool = False
    size_limits: tuple[tuple[str, int], ...] = ()
    last_interrupt: int = 0
    last_compaction: int = 0
    last_failure: str | None = None
    first_loop: str | None = None
    stopped: bool = False
    usage: Usage = Usage()
    usage_by_model: dict[str, Usage] = attrs.Factory(dict)
    inherited_tokens: int = 0
    trouble: dict[str, ev.Trouble] = attrs.Factory(dict)
    trouble_dropped: int = 0
    held: dict[str, ev.WorkHeld] = attrs.Factory(dict)
    loops: dict[str, LoopState] = attrs.Factory(dict)
    started_as: dict[str, str] = attrs.Factory(dict)
    busy: list[str] = attrs.Factory(list)
    inputs: dict[str, Input] = attrs.Factory(dict)
    archived: dict[str, int] = attrs.Factory(dict)
    follow_ups: dict[str, int] = attrs.Factory(dict)
    answers: dict[str, str] = attrs.Factory(dict)
    completions: dict[str, str] = attrs.Factory(dict)
    commands: dict[str, int] = attrs.Factory(dict)
    keys: dict[str, str] = attrs.Factory(dict)
    turns: dict[str, Turn] = attrs.Factory(dict)
    delegations: dict[str, Delegation] = attrs.Factory(dict)
    starting: dict[str, str] = attrs.Factory(dict)
    waits: dict[str, ev.Wait] = attrs.Factory(dict)
    alarms: dict[str, list[str]] = attrs.Factory(dict)
    gates: dict[str, ev.Gate] = attrs.Factory(dict)
    decided: dict[str, ev.GateResolved] = attrs.Factory(dict)
    always: list[tuple[str, str]] = attrs.Factory(list)
    values: dict[str, str] = attrs.Factory(dict)
    schedules: dict[str, Schedule] = attrs.Factory(dict)
    runs: dict[str, ev.HustleStarted] = attrs.Factory(dict)
    blocking_runs: int = 0
    checkpoints: dict[int, ev.WorkspaceCheckpointed] = attrs.Factory(dict)
    files_at: int = 0
    rewinding: ev.RewindStarted | None = None

    @property
    def idle(self) -> bool:
        return not self.busy and not self.blocking_runs

    def running_turn(self, loop: LoopState) -> Turn | None:
        return None if loop.turn_id is None else self.turns[loop.turn_id]

    def running_turns(self) -> list[Turn]:
        turns = []
        for id in self.busy:
            if (turn_id := self.loops[id].turn_id) is not None:
                turns.append(self.turns[turn_id])
        return turns

    def unfinished(self, loop: LoopState) -> list[str]:
        """The ids of the inputs that the loop owes an answer."""
        running = self.turns[loop.turn_id].input_ids if loop.turn_id else ()
        return [*running, *loop.queue, *loop.reports]

    def end_of(self, input_id: str) -> Ending | ev.InputCancelled | None:
        if (input := self.inputs.get(input_id)) is None:
            return None
        return input.withdrawn if input.turn_id is None else self.turns[input.turn_id].end

    def position_of(self, input_id: str) -> int | None:
        """The position of the record that accepted an input."""
        return self.inputs[input_id].accepted.seq if input_id in self.inputs else self.archived.get(input_id)

    def find_call(self, call_id: str) -> tuple[LoopState, Call] | None:
        """A call of a step that is under way, and its loop."""
        found = (turn for turn in self.running_turns() if call_id in turn.calls)
        return next(((self.loops[turn.loop_id], turn.calls[call_id]) for turn in found), None)

    def find_function(self, step_id: str) -> tuple[Turn, Call, Function] | None:
        """The durable call that a step's id belongs to, while that has no result or may be retried."""
        call_id = call_of(step_id)
        if (turn := self.turns.get(call_id.rpartition("-")[0])) is None:  # a call's id is its turn's and a number
            return None
        call = turn.calls.get(call_id, turn.set_aside)
        return (turn, call, call.function) if call and call.function and call.request.id == call_id else None

    def name_of(self, held: ev.WorkHeld) -> str:
        """The name of the tool or the loop that is held."""
        call = self.turns[held.turn_id].calls.get(held.call_id)
        return held.loop if call is None else call.request.name

    def root_of(self, input_id: str) -> Input:
        return self.inputs[self.inputs[input_id].root_id]

    def family(self, loop_id: str) -> list[str]:
        """The ids of a loop and of all its descendants."""
        family = [loop_id]
        for id in family:
            family += self.loops[id].children
        return family

    def turn_and_above(self, turn_id: str | None) -> Iterator[Turn]:
        """A turn, then the one that delegated it, and so on, for as far as they are remembered."""
        while turn_id in self.turns:
            yield self.turns[turn_id]
            turn_id = self.delegations[turn_id].turn_id if turn_id in self.delegations else None

    def is_from_user(self, input_id: str) -> bool:
        return input_id in self.inputs and self.inputs[input_id].chain_id == input_id

    def is_orphaned(self, input_id: str) -> bool:
        """Whether a child's input is for a turn that no longer wants the answer."""
        origin = self.delegations.get(input_id)
        if origin is not None and is_step_id(input_id):
            return input_id not in self.waits
        if origin is None or (end := self.turns[origin.turn_id].end) is None:
            return False
        return origin.wait or isinstance(end, ev.TurnInterrupted)

    def expects_report(self, input_id: str) -> bool:
        """Whether a child's input is from a parent that went on, and still wants to hear of its end."""
        return input_id in self.delegations and not self.delegations[input_id].wait and not self.is_orphaned(input_id)

    def covers(self, requirement: ev.Requirement) -> bool:
        """Whether an earlier `approve_always` covers a requirement."""
        return is_covered(requirement, self.always)


def is_covered(requirement: ev.Requirement, always: Sequence[tuple[str, str]]) -> bool:
    matches = [requirement.match, *(candidate.match for candidate in requirement.candidates)]
    return any((requirement.kind, match) in always for match in matches)


def report_id(delegation_id: str, seq: int) -> str:
    """The id of a report as an input. It is hashed, or ids would grow along a chain of delegations and reports."""
    return hashlib.sha256(f"{delegation_id} {seq}".encode()).hexdigest()[:24]


def fingerprint(decision: Decision | None, arguments_json: str | None, text: str | None) -> str:
    """A gate's answer in a few bytes: the decision, and a digest of the arguments and the text that came with it."""
    digest = hashlib.sha256(ascii((arguments_json, text)).encode()).hexdigest()[:16]
    return f"{decision or ''} {digest}"
