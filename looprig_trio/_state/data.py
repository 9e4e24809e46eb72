"""The state of a session, and plain questions about it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeAlias, TypedDict, overload

import attrs

from .. import event as ev
from ..messages import Message, ToolCall, ToolResult, Usage, UserMessage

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


@attrs.define
class Input:
    """`root_id` names the input from a user that led to this one, or this one itself.

    The root counts the `tokens` of all that it led to. An input that a tool submitted is a root too, but stays in
    the chain of the user's input that began it all. `is_follow_up` marks work that no user is waiting for: a turn
    that a child's report started or a tool submitted, and whatever those delegate.

    The root also counts `crashes`, by what was running then. `ran_alone` is what has been running with no other
    suspect, and `to_blame` what was doing so at a crash.

    `position` is where its message stands in the whole transcript.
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
    """Work that the turn `turn_id` gave to a child. The call, the delegation and the child's input share an id."""

    turn_id: str
    child_id: str
    wait: bool
    context_json: str | None


@attrs.define
class Call:
    """`gate_id` is its latest gate. `approved` holds the identities of the requirements that a person has allowed.

    `request` is `edited` if a person approved other arguments. `early` is a result that came while the tool ran.
    `shown` is the record of the gate whose values it has to run with. `claimed` has the digests of results that came
    in time and went to the hooks.
    """

    request: ToolCall
    started: bool = False
    result: ToolResult | None = None
    gate_id: str | None = None
    approved: tuple[tuple[str, ...], ...] = ()
    edited: bool = False
    deferred: bool = False
    early: ToolResult | None = None
    shown: ev.GateOpened | None = None
    claimed: tuple[str, ...] = ()

    @property
    def wait_id(self) -> str | None:
        """Its latest wait, which may be over."""
        return self.request.id if self.deferred else self.gate_id


@attrs.define
class Turn:
    """It has the id of the input that opened it. `calls` are those of the current step, until all have a result.
    Those that are `running` have started, and have neither ended nor deferred.

    `began` is the position in the journal at which it started or was last retried, and `since` the Unix time at
    which its current model call or tool calls did. `ends_at` is the length of the whole transcript at its end.
    `note` enters the transcript after the results of the current step.
    """

    id: str
    loop_id: str
    input_ids: list[str]
    context_json: str | None
    began: int
    since: float
    calls: dict[str, Call] = attrs.Factory(dict)
    running: list[str] = attrs.Factory(list)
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


@attrs.define
class LoopState:
    """`name` is the definition that has the conversation now.

    The model sees `summary` in place of the first `compacted` messages, and `transcript` holds only those after them.

    `reports` are the answers of background children that it has yet to take in: from the id that each will have as
    an input, to its delegation.
    """

    id: str
    name: str
    parent_id: str | None = None
    parent_call: str | None = None
    depth: int = 0
    children: list[str] = attrs.Factory(list)
    transcript: list[Message] = attrs.Factory(list)
    queue: list[str] = attrs.Factory(list)
    reports: dict[str, str] = attrs.Factory(dict)
    turn_id: str | None = None
    last_turn_id: str | None = None
    summary: str = ""
    compacted: int = 0
    context_tokens: int = 0
    session_ref: str | None = None

    def tags(self) -> LoopTags:
        return {"loop": self.name, "loop_id": self.id, "parent_call": self.parent_call}

    def turn_tags(self) -> TurnTags:
        assert self.turn_id is not None
        return {"loop": self.name, "loop_id": self.id, "parent_call": self.parent_call, "turn_id": self.turn_id}

    def context(self) -> Messages:
        head = (UserMessage(f"Summary of the conversation so far:\n\n{self.summary}"),) if self.compacted else ()
        return Messages(head, self.transcript, range(len(self.transcript)))

    @property
    def length(self) -> int:
        """Of the whole transcript."""
        return self.compacted + len(self.transcript)


@attrs.define
class DecidedGate:
    resolved: ev.GateResolved
    question: bool


@attrs.define
class State:
    """`busy` lists the loops with unfinished work. `starting` holds the delegations whose child has no input yet.

    `archived` has the inputs that compaction has put out of the model's sight: for each, only the position of its
    record. `completions` has the digest of each result that came from outside. `follow_ups` counts, by chain, the
    further work that follow-ups have asked for. `files_at` is the checkpoint that was last taken or rewound to.
    """

    seq: int = 0
    fence: int = 0
    epoch: int = 0
    input_hooks: bool = False
    tool_hooks: bool = False
    size_limits: tuple[tuple[str, int], ...] = ()
    inbox_position: int = 0
    last_interrupt: int = 0
    last_compaction: int = 0
    last_failure: str | None = None
    first_loop: str | None = None
    stopped: bool = False
    usage: Usage = Usage()
    loops: dict[str, LoopState] = attrs.Factory(dict)
    busy: list[str] = attrs.Factory(list)
    inputs: dict[str, Input] = attrs.Factory(dict)
    archived: dict[str, int] = attrs.Factory(dict)
    follow_ups: dict[str, int] = attrs.Factory(dict)
    completions: dict[str, str] = attrs.Factory(dict)
    keys: dict[str, str] = attrs.Factory(dict)
    turns: dict[str, Turn] = attrs.Factory(dict)
    delegations: dict[str, Delegation] = attrs.Factory(dict)
    starting: list[str] = attrs.Factory(list)
    waits: dict[str, ev.Wait] = attrs.Factory(dict)
    gates: dict[str, ev.Gate] = attrs.Factory(dict)
    decided: dict[str, DecidedGate] = attrs.Factory(dict)
    always: list[tuple[str, str]] = attrs.Factory(list)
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

    def unfinished(self, loop: LoopState) -> list[str]:
        """The ids of the inputs that the loop owes an answer."""
        running = self.turns[loop.turn_id].input_ids if loop.turn_id else ()
        return [*running, *loop.queue, *loop.reports]

    def end_of(self, input_id: str) -> Ending | ev.InputCancelled | None:
        if (input := self.inputs.get(input_id)) is None:
            return None
        return input.withdrawn if input.turn_id is None else self.turns[input.turn_id].end

    def position_of(self, input_id: str) -> int | None:
        """Of the record that accepted it."""
        return self.inputs[input_id].accepted.seq if input_id in self.inputs else self.archived.get(input_id)

    def find_call(self, call_id: str) -> tuple[LoopState, Call] | None:
        """Among the calls of the steps that are under way."""
        for loop in map(self.loops.__getitem__, self.busy):
            if (turn := self.running_turn(loop)) is not None and call_id in turn.calls:
                return loop, turn.calls[call_id]
        return None

    def root_of(self, input_id: str) -> Input:
        return self.inputs[self.inputs[input_id].root_id]

    def is_from_user(self, input_id: str) -> bool:
        return input_id in self.inputs and self.inputs[input_id].root_id == input_id

    def is_orphaned(self, input_id: str) -> bool:
        """Cancellation flows down. As a rule over state, it holds across a crash too."""
        origin = self.delegations.get(input_id)
        if origin is None or (end := self.turns[origin.turn_id].end) is None:
            return False
        return origin.wait or isinstance(end, ev.TurnInterrupted)

    def covers(self, requirement: ev.Requirement) -> bool:
        """Whether an earlier `approve_always` does."""
        return is_covered(requirement, self.always)


def is_covered(requirement: ev.Requirement, always: Sequence[tuple[str, str]]) -> bool:
    matches = [requirement.match, *(candidate.match for candidate in requirement.candidates)]
    return any((requirement.kind, match) in always for match in matches)
