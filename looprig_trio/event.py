"""Everything that a session tells its subscribers. A `DurableEvent` is a record in the journal as well.

The set may grow, so ignore events that you do not know.
"""

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

import attrs

from ._base.kinds import (
    Decision,
    Lane,
    RejectReason,
    RunReasonCode,
    RunStage,
    SessionErrorKind,
    StepKind,
    StepStatus,
    StopReason,
    TroubleKind,
    TurnFailureReason,
    WaitKind,
)
from ._base.step_ids import is_step_id
from .messages import AssistantMessage, Message, ToolCall, ToolResult, Usage, UserMessage

__all__ = [
    "Awaited",
    "Child",
    "CommandApplied",
    "Compacted",
    "DelegationRefused",
    "DelegationRequested",
    "Delta",
    "DurableEvent",
    "Event",
    "Forked",
    "FunctionWaiting",
    "GateOpened",
    "GateResolved",
    "HandedOff",
    "HistoryImported",
    "HustleCompleted",
    "HustleFailed",
    "HustleStarted",
    "InputAccepted",
    "InputCancelled",
    "InputDropped",
    "InputDue",
    "InputRequeued",
    "Lane",
    "LeaseFence",
    "LiveEvent",
    "LongResultKept",
    "LoopEvent",
    "LoopStarted",
    "ModelReplied",
    "ModelRetrying",
    "ModelUsed",
    "OutputRejected",
    "PromptSent",
    "ReasoningDelta",
    "ResultReceived",
    "ResumedAlone",
    "RewindStarted",
    "ScheduleFired",
    "ScheduleRemoved",
    "ScheduleSet",
    "SessionStarted",
    "SessionStopped",
    "StepEnded",
    "StepEvent",
    "StepKind",
    "StepResultKept",
    "StepStarted",
    "StepStatus",
    "StepWithdrawn",
    "StopReason",
    "TeardownStep",
    "TokenDelta",
    "ToolCallBlocked",
    "ToolCallCompleted",
    "ToolCallDeferred",
    "ToolCallDelta",
    "ToolCallRestarted",
    "ToolCallStarted",
    "ToolCallUnstarted",
    "ToolProgress",
    "Trouble",
    "TroubleDismissed",
    "TroubleKind",
    "TurnDone",
    "TurnEvent",
    "TurnFailed",
    "TurnFoldedInto",
    "TurnInterrupted",
    "TurnRejected",
    "TurnRetried",
    "TurnStarted",
    "ValuesSet",
    "Wait",
    "WaitClaimed",
    "WaitKind",
    "WorkHeld",
    "WorkReleased",
    "WorkflowStarted",
    "WorkspaceCheckpointed",
    "WorkspaceRestored",
]


ValueChanges: TypeAlias = tuple[tuple[str, str | None], ...]


def _as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(items)


@attrs.frozen(kw_only=True)
class Candidate:
    """A rule that `approve_always` would save.

    It covers every later requirement of this `kind` that has this `match`, or offers this same candidate.
    Nothing in `match` is a wildcard, so an argument that a model chose cannot widen a rule.
    """

    kind: str
    match: str
    description: str
    grant_class: str = ""
    grant_target: str = ""


@attrs.frozen(kw_only=True)
class Requirement:
    """One thing that a call needs, such as `kind="file.write"` with the file as `match`.

    `scope` is for the policy and `description` for people. With `grant_class` and `grant_target`, approval
    gives the tool a `Grant`.
    """

    kind: str
    match: str
    description: str
    scope: str = ""
    grant_class: str = ""
    grant_target: str = ""
    candidates: tuple[Candidate, ...] = attrs.field(default=(), converter=_as_tuple)


@attrs.frozen(kw_only=True)
class Gate:
    """A tool call that waits for `session.answer`. `expires_at` is a Unix time, after which it is denied.

    If it is a `question`, the answer needs `text`.
    """

    id: str
    loop: str
    loop_id: str
    call: ToolCall
    summary: str = ""
    requirements: tuple[Requirement, ...] = ()
    question: bool = False
    expires_at: float | None = None

    @property
    def tool(self) -> str:
        """The tool's name."""
        return self.call.name

    @property
    def arguments(self) -> dict[str, Any]:
        """Exactly what the tool will be called with, defaults included."""
        return self.call.arguments


@attrs.frozen(kw_only=True)
class Wait:
    """Something that a session waits for, and that needs no process meanwhile.

    `id` is that of the gate, the delayed input, the step, or the call that is deferred or waits for a child. A schedule
    and the waits of a durable function have a `name`. `since` and `due` are Unix times; with no `due` it waits for
    ever. If a `WaitClaimed` has put it off, `late_after` is the time that it first had.
    """

    id: str
    kind: WaitKind
    loop_id: str
    since: float
    due: float | None = None
    late_after: float | None = None
    name: str | None = None


@attrs.frozen(kw_only=True)
class Child:
    """A child that has unfinished work. `id` is its events' `loop_id`, and its parent's `agent_id`.

    `loop` is the definition that has it now.
    """

    id: str
    loop: str
    parent_id: str


@attrs.frozen(kw_only=True)
class Trouble:
    """Something that a person should look at, since the record `seq` and the Unix time `since`.

    `id` is that of the ticket, the call or the step, and `name` that of its loop, tool or step. It belongs to the turn
    `turn_id`. A workflow that is held has its ticket's id, unless it is a child.
    """

    kind: TroubleKind
    id: str
    since: float
    detail: str
    name: str
    turn_id: str
    seq: int

    @property
    def is_step(self) -> bool:
        """Whether it is a durable function's step, which `complete` can settle while the function can go on."""
        return is_step_id(self.id) and self.kind is TroubleKind.UNKNOWN_OUTCOME


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Event:
    """The base of all events. They compare by value."""

    # Written once here: generating these for every class would double the time that this module takes to import.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and attrs.astuple(self, recurse=False) == attrs.astuple(other, recurse=False)

    def __hash__(self) -> int:
        return hash(attrs.astuple(self, recurse=False))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in attrs.asdict(self, recurse=False).items())
        return f"{type(self).__name__}({fields})"


@attrs.frozen(kw_only=True, eq=False, repr=False)
class DurableEvent(Event):
    """An event that is stored. `seq` is its position in the journal, from 1 with no gaps, and `at` a Unix time."""

    seq: int = 0
    at: float = 0.0


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LeaseFence(DurableEvent):
    """A runtime took the session. Each ownership begins with this, and shuts out the one before.

    `input_hooks` says that its rig has an `on_input`, and `tool_hooks` an `around_tool`. A program with no rig cannot
    run them, and is refused what they would have to see. `size_limits` has those of its limits on the size of inputs
    and results that are not the default, by name. `rig` is the rig's name, and is `None` before format 3.
    """

    epoch: int
    holder: str
    input_hooks: bool = False
    tool_hooks: bool = False
    size_limits: tuple[tuple[str, int], ...] = ()
    rig: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class CommandApplied(DurableEvent):
    """The command at `position` in the session's inbox is dealt with. `outcome_json` is for its sender.

    It went `ahead` of its turn if it stops work, and the user's code was holding up the commands before it.
    """

    command_id: str
    position: int
    outcome_json: str
    ahead: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class SessionStarted(DurableEvent):
    """The session was created, with `loop` as the one that takes its input.

    `incarnation` tells it from other sessions that have had its id, or will. It is empty before format 3.
    """

    loop: str
    incarnation: str = ""


@attrs.frozen(kw_only=True)
class Awaited:
    """A job that a step of teardown waited for, during `duration` seconds. If not `finished`, it is a straggler.

    `id` is that of the tool call, the hustle's run or the model's turn.
    """

    kind: str
    name: str
    id: str = ""
    duration: float = 0.0
    finished: bool = True


@attrs.frozen(kw_only=True)
class TeardownStep:
    """One row of a teardown as it is stored: seconds taken and allowed, and what went wrong, if anything."""

    name: str
    duration: float
    timeout: float | None = None
    error: str = ""
    waited_for: tuple[Awaited, ...] = ()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class SessionStopped(DurableEvent):
    """The last event of an ownership that ended in order. `steps` and `stragglers` are those known by then."""

    reason: StopReason
    steps: tuple[TeardownStep, ...] = ()
    stragglers: tuple[str, ...] = ()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LoopEvent(DurableEvent):
    """An event of one loop: the instance `loop_id` of the definition `loop`. In a child, `parent_call` started it."""

    loop: str
    loop_id: str
    parent_call: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LoopStarted(LoopEvent):
    """A loop came into being, as a child of `parent_id` if that is set."""

    parent_id: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class HistoryImported(LoopEvent):
    """The loop's transcript begins with `messages`."""

    messages: tuple[Message, ...]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Forked(LoopEvent):
    """The session is a fork: its history is that of `source`, up to the input `before`, which had cost `tokens`.

    Those count against its budget, and stay out of its usage. Before format 3 they are in `usage`, and part of both.
    The definition `answering` has the conversation. It sees `summary` in place of the first `upto` messages, and a note
    in place of those at the positions `withdrawn`. The first `counted` messages filled `context_tokens` of its context,
    which had not held less than `floor` since compaction was last tried.
    """

    source: str
    before: str | None = None
    usage: Usage = Usage()
    answering: str = ""
    upto: int = 0
    summary: str = ""
    withdrawn: tuple[int, ...] = ()
    tokens: int = 0
    context_tokens: int = 0
    counted: int = 0
    floor: int = 0


@attrs.frozen(kw_only=True, eq=False, repr=False)
class InputAccepted(LoopEvent):
    """The loop took an input, and owes an answer to `message`.

    One with a `due` time, which is a Unix time, joins the queue only then, or with `until_next` just ahead of a user's
    next input. `reports_on` names a background delegation whose result it is, and `from_turn` the turn whose tool
    submitted it. `trace` is the submitter's trace context.
    """

    input_id: str
    message: UserMessage
    key: str | None = None
    context_json: str | None = None
    steer: bool = False
    reports_on: str | None = None
    due: float | None = None
    from_turn: str | None = None
    trace: str | None = None
    until_next: bool = False

    @property
    def context(self) -> Any:
        """A fresh copy of the context that was submitted."""
        return None if self.context_json is None else json.loads(self.context_json)


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnRejected(LoopEvent):
    """The loop refused an input."""

    input_id: str
    reason: RejectReason


@attrs.frozen(kw_only=True, eq=False, repr=False)
class InputCancelled(LoopEvent):
    """A queued input was withdrawn."""

    input_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class InputDue(LoopEvent):
    """A delayed input joined the queue."""

    input_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class InputRequeued(LoopEvent):
    """An input that had ended is in the queue again: a workflow's that is retried, or that of one of its children."""

    input_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ScheduleSet(LoopEvent):
    """The loop is to get `message` at each time of `cron` in the zone `tz`. The first is `due`, a Unix time."""

    name: str
    message: UserMessage
    cron: str
    tz: str
    due: float


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ScheduleFired(LoopEvent):
    """A schedule's time came, and the next is `due`. There is no `input_id` if its last input was still queued."""

    name: str
    due: float
    input_id: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ScheduleRemoved(LoopEvent):
    """A schedule gives no more inputs."""

    name: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ValuesSet(DurableEvent):
    """Some of the session's values changed. `changes` has each key with its JSON text, or `None` if it was removed.

    It was the work of the call `call_id` in the turn `turn_id`, or of the command `command_id`.
    """

    changes: ValueChanges
    turn_id: str | None = None
    call_id: str | None = None
    command_id: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class InputDropped(LoopEvent):
    """The input's turn had failed at the model, and was cancelled. The model now sees a note in its place."""

    input_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WaitClaimed(LoopEvent):
    """An answer or a result came in time, and is with the hooks. Its wait lasts `until` this Unix time at the most.

    `digest` is a result's, by which it is known if it is sent again.
    """

    wait_id: str
    until: float
    digest: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Compacted(LoopEvent):
    """The model now sees `summary` in place of the first `upto` messages of the transcript.

    `forgotten` has the ids of the idle children that the model can no longer name. They take no more input.
    """

    upto: int
    summary: str
    forgotten: tuple[str, ...] = ()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LongResultKept(LoopEvent):
    """A result that is too long to show, or the piece of it that starts `offset` characters in.

    The loop's model can read it in pages, by `result_id`. `source` tells it which call or child that was.
    """

    result_id: str
    source: str
    text: str
    offset: int = 0


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnEvent(LoopEvent):
    """An event of one turn. `turn_id` is the id of the input that opened it."""

    turn_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnStarted(TurnEvent):
    """The input `turn_id` entered the conversation."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnRetried(TurnEvent):
    """A failed turn goes on from its last step."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ResumedAlone(TurnEvent):
    """The turn was running at several crashes. It now runs with no other such turn, so that one more is its own."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class HandedOff(TurnEvent):
    """A call handed the conversation to the definition `to`, which has it once the step's calls have their results."""

    call_id: str
    to: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnFoldedInto(TurnEvent):
    """A steering input entered the running turn, and shares its answer."""

    input_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ModelReplied(TurnEvent):
    """A model call ended after `duration` seconds. One that was cut off may leave only its usage.

    `model` names the model that answered, and is empty if that is unknown. `usage` counts each of its attempts, and
    those of other models are in `ModelUsed`. `context_tokens` is what the conversation now fills of the context. If it
    is `None`, that is the input and the output of `usage`, less the reasoning.
    """

    message: AssistantMessage
    usage: Usage = Usage()
    duration: float = 0.0
    context_tokens: int | None = None
    model: str = ""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ModelUsed(DurableEvent):
    """`model` spent `usage` on a reply, or on the hustle's run `run_id`, that ended with another model.

    It comes just before the record of that end. The turn `turn_id` pays.
    """

    model: str
    usage: Usage
    turn_id: str | None = None
    run_id: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class OutputRejected(TurnEvent):
    """The answer does not fit the loop's `output` type, and `message` tells the model so."""

    message: UserMessage


@attrs.frozen(kw_only=True, eq=False, repr=False)
class PromptSent(TurnEvent):
    """A foreign agent is about to get the turn's input, in its own session `session_ref`."""

    session_ref: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallStarted(TurnEvent):
    """A call is about to run. From here on it may have had its effect. `durable` and `ends_turn` are its tool's.

    If the rig has an `around_tool` hook and the arguments had to be coerced, `coerced_json` is what that hook sees.
    """

    call_id: str
    tool: str
    durable: bool = False
    ends_turn: bool = False
    coerced_json: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallRestarted(TurnEvent):
    """An idempotent or `durable` call that an earlier owner started runs again."""

    call_id: str
    tool: str
    durable: bool = False
    ends_turn: bool = False
    coerced_json: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallBlocked(TurnEvent):
    """A call cannot start yet, and its loop has nothing else to do.

    It is sequential, and waits for the children that earlier calls started. Or it, or a call before it, is held.
    """

    call_id: str
    tool: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallUnstarted(TurnEvent):
    """The session stopped between storing the call's start and running it. It runs after a restore."""

    call_id: str
    tool: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallDeferred(TurnEvent):
    """The tool has returned, and its result will come from outside. At `expires_at`, a Unix time, it is `unknown`."""

    call_id: str
    tool: str
    expires_at: float | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ResultReceived(TurnEvent):
    """`complete` gave the call a result, whose `digest` tells a repeat from a contradiction.

    `early` holds it if the tool was still running. It then counts if the tool defers or is lost.
    """

    call_id: str
    digest: str
    early: ToolResult | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallCompleted(TurnEvent):
    """The one result of a call, whether it started or not. It is `interrupted` if an interrupt cut it off.

    `result` is as the model sees it. `answer` is its whole text, if the call succeeded and its tool ends the turn.
    """

    tool: str
    result: ToolResult
    interrupted: bool = False
    answer: str | None = None

    @property
    def call_id(self) -> str:
        """The call that this answers."""
        return self.result.call_id


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WorkflowStarted(TurnEvent):
    """A workflow's function is about to run from its first line, for the first time or again, as the call `call_id`."""

    call_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class FunctionWaiting(TurnEvent):
    """Every task of a durable function is in a wait, so it needs no process until one of those ends."""

    call_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WorkHeld(TurnEvent):
    """The owner's rig cannot carry a call or a workflow on, and leaves it as it is. `detail` says why.

    `call_id` is the turn's own id if the rig lacks its loop, and it has no call at stake.
    """

    call_id: str
    detail: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WorkReleased(TurnEvent):
    """A call or a workflow is no longer held: a rig can run it, or a person has decided that it need not run."""

    call_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TroubleDismissed(DurableEvent):
    """Somebody has taken `trouble_id` off the session's trouble. Nothing else changes."""

    trouble_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StepEvent(TurnEvent):
    """An event of the step or wait `name`, in the durable function that runs as the call `call_id`."""

    call_id: str
    step_id: str
    name: str
    kind: StepKind


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StepStarted(StepEvent):
    """A step is about to run, or a wait has begun and ends by the Unix time `due`. Each further try has one too.

    An approval's gate and a child's input have the step's id, and records of their own.
    """

    idempotent: bool = False
    due: float | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StepEnded(StepEvent):
    """A step or a wait ended, with `value_json` or `error`. A child's answer is in its own `TurnDone`.

    It has a `digest` if it came from `complete`, and is `interrupted` if an interrupt cut it off.
    """

    status: StepStatus
    value_json: str = "null"
    error: str = ""
    digest: str | None = None
    interrupted: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StepWithdrawn(StepEvent):
    """The function has cancelled a step or a wait, or has ended without it. A step still gets its `StepEnded`."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class StepResultKept(LoopEvent):
    """`complete` gave a value or an `error` for later: to a wait yet to begin, or to settle an unknown step."""

    turn_id: str
    step_id: str
    digest: str
    value_json: str = "null"
    error: str | None = None


@attrs.frozen(kw_only=True, eq=False, repr=False)
class DelegationRequested(TurnEvent):
    """The intent to give `child_id` an input. Its admission is the `InputAccepted` whose id is `call_id`."""

    call_id: str
    child_id: str
    wait: bool


@attrs.frozen(kw_only=True, eq=False, repr=False)
class DelegationRefused(TurnEvent):
    """A limit kept the call from giving a child work. `kind` is `loop_depth_exceeded` or `loop_quota_exceeded`."""

    call_id: str
    kind: SessionErrorKind


@attrs.frozen(kw_only=True, eq=False, repr=False)
class GateOpened(TurnEvent):
    """A call waits for a decision. The gate's arguments are `whole` if they include the defaults.

    `schema_digest` is that of the tool's schema, if the tool is no function.
    """

    gate: Gate
    whole: bool = False
    schema_digest: str = ""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class GateResolved(TurnEvent):
    """A gate closed, with no `decision` if its turn ended first. `text` answers a question.

    `covers` holds the (kind, match) rules that `approve_always` saved. If `by` approved other arguments than the
    gate's, those are `arguments_json`, and they need `requirements`.
    """

    gate_id: str
    decision: Decision | None = None
    by: str | None = None
    reason: str | None = None
    text: str | None = None
    covers: tuple[tuple[str, str], ...] = ()
    arguments_json: str | None = None
    requirements: tuple[Requirement, ...] = ()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnDone(TurnEvent):
    """The turn's answer. `usage` includes its children and hustles. A workflow's `is_json` unless it gave a string.

    One that is `from_tool` is the result of a tool that ends the turn, and no model has said it.
    """

    text: str
    usage: Usage = Usage()
    truncated: bool = False
    is_json: bool = False
    from_tool: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnFailed(TurnEvent):
    """The turn ended with no answer. `refused`: the provider or a hook would not take the request, and will not later.

    `step_ids` are the steps, waits and children whose errors ended a workflow. `unknown_steps` are the ids of those
    that somebody has to settle before a retry can get further, its children's too.
    """

    reason: TurnFailureReason
    detail: str
    refused: bool = False
    step_ids: tuple[str, ...] = ()
    unknown_steps: tuple[str, ...] = ()


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnInterrupted(TurnEvent):
    """The turn was stopped for good. `discarded_reply`: a model call was under way."""

    discarded_reply: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class HustleStarted(DurableEvent):
    """A hustle's run was admitted: for `loop_id`, at the cost of `turn_id`, and by the tool call `call_id`, if any.

    A run that `compacts` summarises that loop's conversation, or a piece of it.
    """

    run_id: str
    name: str
    lane: Lane
    loop_id: str | None = None
    turn_id: str | None = None
    call_id: str | None = None
    compacts: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class HustleCompleted(DurableEvent):
    """A hustle's run succeeded. `usage` is that of `model`. `duration` leaves out its time in the queue."""

    run_id: str
    name: str
    usage: Usage = Usage()
    duration: float = 0.0
    model: str = ""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class HustleFailed(DurableEvent):
    """A hustle's run failed. One that a crash cut off is closed on restore, as `canceled`."""

    run_id: str
    name: str
    stage: RunStage
    reason_code: RunReasonCode
    usage: Usage = Usage()
    duration: float = 0.0
    model: str = ""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WorkspaceCheckpointed(DurableEvent):
    """The workspace's files were saved. `digest` names the blob that lists them.

    `place` identifies the directory, so that the session knows whether it is still in the same one.
    """

    digest: str
    trigger: str
    files: int
    place: str = ""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class RewindStarted(DurableEvent):
    """The workspace is going from the checkpoint whose `seq` is `undo` to the one at `checkpoint`.

    With `moved`, nobody asked for it: the session has opened in another directory, or in an empty one.
    """

    checkpoint: int
    undo: int
    moved: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class WorkspaceRestored(DurableEvent):
    """The rewind to `checkpoint` is complete."""

    checkpoint: int


@attrs.frozen(kw_only=True, eq=False, repr=False)
class LiveEvent(Event):
    """An event that is never stored, and that a subscriber who is behind misses. It has a `TurnEvent`'s fields."""

    loop: str
    loop_id: str
    parent_call: str | None
    turn_id: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Delta(LiveEvent):
    """A piece of a reply as it streams. `attempt` counts from 1; `offset` characters of its kind came before it."""

    text: str
    attempt: int
    offset: int


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TokenDelta(Delta):
    """A piece of a reply's text."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ReasoningDelta(Delta):
    """A piece of the model's reasoning, as far as its provider shows it."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolCallDelta(Delta):
    """A piece of the arguments of a call to `tool`. It has the id `call_id` if this attempt's reply is stored."""

    call_id: str
    tool: str


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ModelRetrying(LiveEvent):
    """A model's `attempt` failed with `error`, so its deltas are void. The next begins in `delay` seconds."""

    attempt: int
    error: str
    delay: float


@attrs.frozen(kw_only=True, eq=False, repr=False)
class ToolProgress(LiveEvent):
    """What a tool passed to `ctx.progress`."""

    call_id: str
    tool: str
    text: str
