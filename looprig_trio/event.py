"""Everything that a session tells its subscribers. A `DurableEvent` is a record in the journal as well.

The set may grow, so ignore events that you do not know.
"""

import json
from typing import Any

import attrs

from ._kinds import Decision, Lane, RejectReason, RunReasonCode, RunStage, StopReason, TurnFailureReason
from ._requests import Gate
from .messages import AssistantMessage, Message, ToolResult, Usage, UserMessage


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events."""


@attrs.frozen(kw_only=True)
class DurableEvent(Event):
    """`seq` is the position in the session's journal, from 1 with no gaps. `at` is a Unix time."""

    seq: int = 0
    at: float = 0.0


@attrs.frozen(kw_only=True)
class LeaseFence(DurableEvent):
    """A runtime took the session. Each life of a session begins with this, and shuts out the one before."""

    epoch: int
    holder: str


@attrs.frozen(kw_only=True)
class SessionStarted(DurableEvent):
    """The session was created, with `loop` as the one that takes its input."""

    loop: str


@attrs.frozen(kw_only=True)
class TeardownStep:
    """One row of a teardown as it is stored: seconds taken, and what went wrong, if anything."""

    name: str
    duration: float
    error: str = ""


@attrs.frozen(kw_only=True)
class SessionStopped(DurableEvent):
    """The last event of a life that ended in order. `steps` and `stragglers` are those known by then."""

    reason: StopReason
    steps: tuple[TeardownStep, ...] = ()
    stragglers: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class LoopEvent(DurableEvent):
    """`loop` is the definition's name and `loop_id` the instance. In a child, `parent_call` started it."""

    loop: str
    loop_id: str
    parent_call: str | None = None


@attrs.frozen(kw_only=True)
class LoopStarted(LoopEvent):
    """A loop came into being, as a child of `parent_id` if that is set."""

    parent_id: str | None = None


@attrs.frozen(kw_only=True)
class HistoryImported(LoopEvent):
    """The loop's transcript begins with `messages`."""

    messages: tuple[Message, ...]


@attrs.frozen(kw_only=True)
class InputAccepted(LoopEvent):
    """The loop owes an answer to `message`. `reports_on` names a background delegation whose result it is."""

    input_id: str
    message: UserMessage
    key: str | None = None
    context_json: str | None = None
    steer: bool = False
    reports_on: str | None = None

    @property
    def context(self) -> Any:
        """A fresh copy of the context that was submitted."""
        return None if self.context_json is None else json.loads(self.context_json)


@attrs.frozen(kw_only=True)
class TurnRejected(LoopEvent):
    """The loop refused an input."""

    input_id: str
    reason: RejectReason


@attrs.frozen(kw_only=True)
class InputCancelled(LoopEvent):
    """A queued input was withdrawn."""

    input_id: str


@attrs.frozen(kw_only=True)
class Compacted(LoopEvent):
    """The model now sees `summary` in place of the first `upto` messages of the transcript."""

    upto: int
    summary: str


@attrs.frozen(kw_only=True)
class TurnEvent(LoopEvent):
    """`turn_id` is the id of the input that opened the turn."""

    turn_id: str


@attrs.frozen(kw_only=True)
class TurnStarted(TurnEvent):
    """The input `turn_id` entered the conversation."""


@attrs.frozen(kw_only=True)
class TurnRetried(TurnEvent):
    """A failed turn goes on from its last step."""


@attrs.frozen(kw_only=True)
class TurnFoldedInto(TurnEvent):
    """A steering input entered the running turn, and shares its answer."""

    input_id: str


@attrs.frozen(kw_only=True)
class ModelReplied(TurnEvent):
    """A model call ended after `duration` seconds. One that was cut off may leave only its usage."""

    message: AssistantMessage
    usage: Usage = Usage()
    duration: float = 0.0


@attrs.frozen(kw_only=True)
class OutputRejected(TurnEvent):
    """The answer does not fit the loop's `output` type, and `message` tells the model so."""

    message: UserMessage


@attrs.frozen(kw_only=True)
class PromptSent(TurnEvent):
    """A foreign agent is about to get the turn's input, in its own session `session_ref`."""

    session_ref: str


@attrs.frozen(kw_only=True)
class ToolCallStarted(TurnEvent):
    """From here on the call may have had its effect."""

    call_id: str
    tool: str


@attrs.frozen(kw_only=True)
class ToolCallUnstarted(TurnEvent):
    """The session stopped between storing the call's start and running it. It runs after a restore."""

    call_id: str
    tool: str


@attrs.frozen(kw_only=True)
class ToolCallCompleted(TurnEvent):
    """The one result of a call, whether it started or not."""

    tool: str
    result: ToolResult

    @property
    def call_id(self) -> str:
        """The call that this answers."""
        return self.result.call_id


@attrs.frozen(kw_only=True)
class DelegationRequested(TurnEvent):
    """The intent to give `child_id` an input. Its admission is the `InputAccepted` whose id is `call_id`."""

    call_id: str
    child_id: str
    wait: bool


@attrs.frozen(kw_only=True)
class GateOpened(TurnEvent):
    """A call waits for a decision."""

    gate: Gate


@attrs.frozen(kw_only=True)
class GateResolved(TurnEvent):
    """A gate closed, with no `decision` if its turn ended first. `text` answers a question.

    `covers` holds the (kind, match) rules that `approve_always` saved.
    """

    gate_id: str
    decision: Decision | None = None
    by: str | None = None
    reason: str | None = None
    text: str | None = None
    covers: tuple[tuple[str, str], ...] = ()


@attrs.frozen(kw_only=True)
class TurnDone(TurnEvent):
    """The turn's answer. `usage` includes that of its children and hustles."""

    text: str
    usage: Usage = Usage()
    truncated: bool = False


@attrs.frozen(kw_only=True)
class TurnFailed(TurnEvent):
    """The turn ended with no answer."""

    reason: TurnFailureReason
    detail: str


@attrs.frozen(kw_only=True)
class TurnInterrupted(TurnEvent):
    """The turn was stopped for good. `discarded_reply`: a model call was under way."""

    discarded_reply: bool = False


@attrs.frozen(kw_only=True)
class HustleStarted(DurableEvent):
    """A run was admitted, on behalf of `loop_id` and at the cost of `turn_id`, where there are such."""

    run_id: str
    name: str
    lane: Lane
    loop_id: str | None = None
    turn_id: str | None = None


@attrs.frozen(kw_only=True)
class HustleCompleted(DurableEvent):
    """A run succeeded. `duration` leaves out its time in the queue."""

    run_id: str
    name: str
    usage: Usage = Usage()
    duration: float = 0.0


@attrs.frozen(kw_only=True)
class HustleFailed(DurableEvent):
    """A run failed. One that a crash cut off is closed on restore, as `canceled`."""

    run_id: str
    name: str
    stage: RunStage
    reason_code: RunReasonCode
    usage: Usage = Usage()
    duration: float = 0.0


@attrs.frozen(kw_only=True)
class WorkspaceCheckpointed(DurableEvent):
    """The workspace's files were saved. `digest` names the blob that lists them."""

    digest: str
    trigger: str
    files: int


@attrs.frozen(kw_only=True)
class RewindStarted(DurableEvent):
    """The workspace is going from the checkpoint whose `seq` is `undo` to the one at `checkpoint`."""

    checkpoint: int
    undo: int


@attrs.frozen(kw_only=True)
class WorkspaceRestored(DurableEvent):
    """The rewind to `checkpoint` is complete."""

    checkpoint: int


@attrs.frozen(kw_only=True)
class LiveEvent(Event):
    """Never stored, and dropped for a subscriber that is behind. The fields are those of a `TurnEvent`."""

    loop: str
    loop_id: str
    parent_call: str | None
    turn_id: str


@attrs.frozen(kw_only=True)
class TokenDelta(LiveEvent):
    """Text as it streams. `attempt` counts from 1; `offset` characters of this attempt came before it."""

    text: str
    attempt: int
    offset: int


@attrs.frozen(kw_only=True)
class ModelRetrying(LiveEvent):
    """Drop the text of `attempt`: it failed with `error`, and the next begins in `delay` seconds."""

    attempt: int
    error: str
    delay: float


@attrs.frozen(kw_only=True)
class ToolProgress(LiveEvent):
    """What a tool passed to `ctx.progress`."""

    call_id: str
    tool: str
    text: str
