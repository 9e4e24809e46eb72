"""Observing what a runtime does."""

from collections.abc import Sequence

import attrs

from ..event import DurableEvent, Wait
from ..messages import ToolCall, ToolResult, Usage
from ._model import Model, ModelRequest, ModelResponse
from ._report import ShutdownReport, StepReport
from ._tool import Deferred, Tool


@attrs.frozen(kw_only=True)
class TurnInfo:
    """A turn, as `Instrument.turn_started` is told of it.

    For a child's turn, `parent_call` is the tool call that asked for it, in the turn `parent_turn_id`. `trace` is what
    `trace_context` gave when the input was submitted.
    """

    session_id: str
    turn_id: str
    loop: str
    loop_id: str
    parent_turn_id: str | None
    parent_call: str | None
    trace: str | None
    is_workflow: bool = False


@attrs.define(kw_only=True, eq=False)
class ModelAttempt:
    """One request to a model: for the turn `turn_id`, or for the hustle's run `run_id`. `number` counts from 1.

    Once it has ended, in whatever way, `usage` is what it has cost, and `first_event` the seconds until the model
    first emitted anything, if it did.
    """

    session_id: str
    turn_id: str | None
    run_id: str | None
    model: Model
    request: ModelRequest
    number: int
    usage: Usage = Usage()
    first_event: float | None = None


@attrs.frozen(kw_only=True, eq=False)
class ToolAttempt:
    """One run of a tool: for the turn `turn_id`, or for the hustle's run `run_id`."""

    session_id: str
    turn_id: str | None
    run_id: str | None
    tool: Tool
    call: ToolCall


@attrs.frozen(kw_only=True, eq=False)
class StepAttempt:
    """One run of the step `name`, in the durable function that runs as the call `call_id` of the turn `turn_id`."""

    session_id: str
    turn_id: str
    call_id: str
    step_id: str
    name: str
    idempotent: bool


class Instrument:
    """An observer of a runtime, for traces and metrics. Subclass it, and override what you want to hear of.

    Methods run on the Trio thread, and must not block. One that raises is logged, and harms nothing. A call's `started`
    and `ended` methods run in the task that makes the call, and get the same object.
    """

    def session_opened(self, session_id: str) -> None:
        """Called when this runtime has become the session's owner."""

    def trace_context(self) -> str | None:
        """Give the trace context to store with an input, in up to 1,024 characters.

        It is called in the task that submits the input.
        """
        return None

    def turn_started(self, turn: TurnInfo) -> None:
        """Called when a loop takes up a turn: a new, retried or restored one. `committed` shows its end."""

    def load_changed(self, session_id: str, queued: int, waits: Sequence[Wait]) -> None:
        """Called after each commit, with how many inputs are in the session's queues, and what it waits for."""

    def committed(self, session_id: str, events: Sequence[DurableEvent], duration: float) -> None:
        """Called when the store has taken `events`, in `duration` seconds. Nothing has acted on them yet."""

    def model_call_started(self, attempt: ModelAttempt) -> None:
        """Called just before a model is asked."""

    def model_call_ended(self, attempt: ModelAttempt, outcome: ModelResponse | BaseException) -> None:
        """Called when a model has answered, failed or been cancelled."""

    def tool_call_started(self, attempt: ToolAttempt) -> None:
        """Called just before a tool runs."""

    def tool_call_ended(self, attempt: ToolAttempt, outcome: ToolResult | Deferred | BaseException) -> None:
        """Called when a tool has returned, raised or been cancelled."""

    def workflow_call_started(self, turn: TurnInfo) -> None:
        """Called just before each run of a workflow's function, in a task that ends with that run."""

    def step_call_started(self, attempt: StepAttempt) -> None:
        """Called just before the function that was given to `ctx.step` runs."""

    def step_call_ended(self, attempt: StepAttempt, error: BaseException | None) -> None:
        """Called when that function has returned, raised or been cancelled."""

    def teardown_step_ended(self, session_id: str, step: StepReport) -> None:
        """Called when a step of teardown is over, in time or not."""

    def session_stopped(self, session_id: str, report: ShutdownReport) -> None:
        """Called when the session's teardown is over."""
