"""Observing what a runtime does."""

from collections.abc import Sequence

import attrs

from ..event import DurableEvent, Wait
from ..messages import ToolCall, ToolResult
from ._model import Model, ModelRequest, ModelResponse
from ._report import ShutdownReport, StepReport
from ._tool import Deferred, Tool


@attrs.frozen(kw_only=True)
class TurnInfo:
    """In a child, `parent_call` of the turn `parent_turn_id` asked for it. `trace` came from `trace_context`."""

    session_id: str
    turn_id: str
    loop: str
    loop_id: str
    parent_turn_id: str | None
    parent_call: str | None
    trace: str | None


@attrs.frozen(kw_only=True, eq=False)
class ModelAttempt:
    """One request to a model: for the turn `turn_id`, or for the hustle's run `run_id`. `number` counts from 1."""

    session_id: str
    turn_id: str | None
    run_id: str | None
    model: Model
    request: ModelRequest
    number: int


@attrs.frozen(kw_only=True, eq=False)
class ToolAttempt:
    """One run of a tool: for the turn `turn_id`, or for the hustle's run `run_id`."""

    session_id: str
    turn_id: str | None
    run_id: str | None
    tool: Tool
    call: ToolCall


class Instrument:
    """Subclass it, and override what you want to hear of. Methods run on the Trio thread, and must not block.
    One that raises is logged, and harms nothing.

    A call's `started` and `ended` methods run in the task that makes the call, and get the same object.
    """

    def session_opened(self, session_id: str) -> None:
        """This runtime now owns the session."""

    def trace_context(self) -> str | None:
        """Called in the task that submits an input. What it returns, up to 1,024 characters, is stored with that."""
        return None

    def turn_started(self, turn: TurnInfo) -> None:
        """A loop has taken up a turn: a new one, or one that is retried or restored. `committed` shows its end."""

    def load_changed(self, session_id: str, queued: int, waits: Sequence[Wait]) -> None:
        """After each commit: how many inputs are in the session's queues, and what it waits for."""

    def committed(self, session_id: str, events: Sequence[DurableEvent], duration: float) -> None:
        """The store has taken `events`, in `duration` seconds. Nothing has acted on them yet."""

    def model_call_started(self, attempt: ModelAttempt) -> None:
        """A model is about to be asked."""

    def model_call_ended(self, attempt: ModelAttempt, outcome: ModelResponse | BaseException) -> None:
        """It answered, failed or was cancelled."""

    def tool_call_started(self, attempt: ToolAttempt) -> None:
        """A tool is about to run."""

    def tool_call_ended(self, attempt: ToolAttempt, outcome: ToolResult | Deferred | BaseException) -> None:
        """It returned, raised or was cancelled."""

    def teardown_step_ended(self, session_id: str, step: StepReport) -> None:
        """A step of teardown is over, in time or not."""

    def session_stopped(self, session_id: str, report: ShutdownReport) -> None:
        """Teardown is over."""
