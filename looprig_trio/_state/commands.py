"""What a loop is told by its own jobs and timers. Like those in `looprig_trio.command`, they are plain values."""

from collections.abc import Mapping
from typing import TypeAlias

import attrs
import msgspec

from .._base.kinds import StepKind, StepStatus, TurnFailureReason
from ..command import Answer, Cancel, Complete, Dismiss, Interrupt, Retry, Schedule, SetValues, Submit, Unschedule
from ..event import Requirement, ValueChanges
from ..messages import AssistantMessage, ToolCall, ToolResult, Usage, UserMessage


@attrs.frozen
class Sent:
    """When a command was sent: at this `position` of the journal, and this Unix `time` if it is known.

    A command that comes with one may have been applied before, or be late, or be for another `incarnation`.
    """

    position: int
    time: float | None = None
    incarnation: str | None = None


class Replied(msgspec.Struct):
    """A model's whole reply. `misfit` says why a final answer is not of the loop's `output` type.

    `usage` is that of `model`, and `others` has that of each other model which was tried, by name.
    """

    message: AssistantMessage
    usage: Usage = Usage()
    duration: float = 0.0
    context_tokens: int | None = None
    model: str = ""
    misfit: str | None = None
    may_be_empty: bool = False
    others: tuple[tuple[str, Usage], ...] = ()


@attrs.frozen
class ToolAnswered:
    """The answer that a tool gave has been checked. `misfit` says why it is not of the loop's `output` type."""

    misfit: str | None = None


@attrs.frozen
class ReplyCutOff:
    """A model call ended with only a `part` of its reply. With a `failure`, that fails the turn."""

    part: Replied
    failure: TurnFailureReason | None = None
    detail: str = ""
    refused: bool = False


@attrs.frozen
class CallScreened:
    """A call may run once all that is `gated` is approved. It has `moved` if an earlier gate showed other values."""

    call: ToolCall
    gated: tuple[Requirement, ...] = ()
    summary: str = ""
    expires_at: float | None = None
    question: bool = False
    moved: bool = False
    schema_digest: str = ""


@attrs.frozen
class CallsChecked:
    """Of a turn's calls that are at stake, the rig cannot carry on those that are `unfit`. Each comes with why."""

    unfit: tuple[tuple[ToolCall, str], ...]


@attrs.frozen
class CallRefused:
    """A call was stopped before its tool ran, and `result` says why."""

    result: ToolResult


class CallRan(msgspec.Struct, frozen=True):
    result: ToolResult


@attrs.frozen
class CallDeferred:
    call_id: str
    expires_at: float | None


@attrs.frozen
class CallCutOff:
    """A call's job was cancelled, or ended with an `error` that its tool did not mean to raise."""

    call_id: str
    began: bool
    error: ToolResult | None = None


@attrs.frozen
class Admitted:
    """A turn that is a crash suspect may go on, and runs `alone` if no other suspect does."""

    turn_id: str
    alone: bool


@attrs.frozen
class OpenGate:
    """A foreign agent asks for permission."""

    turn_id: str
    call: ToolCall
    summary: str
    requirements: tuple[Requirement, ...]
    expires_at: float | None


@attrs.frozen
class CloseGate:
    """Whoever waited at the gate has left."""

    gate_id: str


@attrs.frozen
class Expire:
    """End the loop's waits that were due `by` a Unix time. It may be later `now`, as after reading the inbox."""

    by: float
    now: float = 0


@attrs.frozen
class PutOff:
    """Keep a wait from expiring `until` this Unix time. It is a `Claim`, as the owner's clock has dated it."""

    wait_id: str
    until: float
    digest: str | None


@attrs.frozen
class Delegate:
    """Reserve a child for a call. `is_new` says that `child_id` has just been made up."""

    turn_id: str
    call_id: str
    child_id: str
    wait: bool
    is_new: bool


@attrs.frozen
class HandOff:
    turn_id: str
    call_id: str
    to: str


@attrs.frozen
class SendPrompt:
    turn_id: str
    session_ref: str


@attrs.frozen
class Compact:
    """Apply a `summary` of the transcript between `start` and `upto`, made when so many messages were `withdrawn`."""

    start: int
    upto: int
    withdrawn: int
    summary: str


@attrs.define
class BeginStep:
    """A durable function has come to a step or a wait. With `reopens`, it is let go on with one that is withdrawn.

    An approval has a `summary` and `arguments_json`. A `child` is a definition, an id for it, and its input.
    """

    step_id: str
    name: str
    kind: StepKind
    idempotent: bool = False
    due: float | None = None
    summary: str = ""
    arguments_json: str = "{}"
    child: tuple[str, str, UserMessage] | None = None
    reopens: bool = False


@attrs.define
class EndStep:
    step_id: str
    status: StepStatus
    value_json: str = "null"
    error: str = ""


@attrs.frozen
class WithdrawStep:
    step_id: str


@attrs.frozen
class OnlyWaits:
    """Every task of a durable function is in one of its waits."""

    call_id: str


@attrs.frozen
class WorkflowReturned:
    text: str
    is_json: bool


@attrs.frozen
class WorkflowFailed:
    reason: TurnFailureReason
    detail: str
    step_ids: tuple[str, ...] = ()


@attrs.define
class WriteValues:
    """A call changes the session's values. `made` counts this run's writes, these included, if a rerun repeats them."""

    turn_id: str
    call_id: str
    changes: ValueChanges
    made: Mapping[str, int] | None = None


CallEnded: TypeAlias = CallRan | CallRefused | CallDeferred | CallCutOff
_Replies: TypeAlias = Replied | ReplyCutOff | ToolAnswered
_Reports: TypeAlias = _Replies | CallScreened | CallsChecked | CallEnded | Admitted | Expire
_FromJobs: TypeAlias = OpenGate | CloseGate | Delegate | HandOff | SendPrompt | Compact | WriteValues
_FromFunctions: TypeAlias = BeginStep | EndStep | WithdrawStep | OnlyWaits | WorkflowReturned | WorkflowFailed
_FromUsers: TypeAlias = Submit | Retry | Interrupt | Cancel | Answer | Complete | SetValues | Schedule | Unschedule
Command: TypeAlias = _FromUsers | Dismiss | PutOff | _Reports | _FromJobs | _FromFunctions
