import traceback

from .._base.kinds import (
    AdmissionReason,
    EvidenceReason,
    OutputReason,
    QueueFailureReason,
    RequestReason,
    RunReasonCode,
    RunStage,
    ToolResponseReason,
)
from ._base import LooprigError, safe_text

_BOUNDS = {
    "too_large": "max_output",
    "result_too_large": "max_result",
    "evidence_too_large": "max_evidence",
    "rounds_exceeded": "max_rounds",
    "calls_exceeded": "max_calls",
    "calls_per_round_exceeded": "max_calls_per_round",
}


def _explained(reason: str) -> str:
    return f"({reason}); see Hustle.{_BOUNDS[reason]}" if reason in _BOUNDS else f"({reason})"


class RequestError(LooprigError):
    """A request to run a hustle is wrong. No run exists, and the finalizer is not called."""

    def __init__(self, reason: RequestReason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


class AdmissionError(LooprigError):
    """A lane did not take the run. No run exists, and the finalizer is not called."""

    stage, reason_code = RunStage.QUEUE, RunReasonCode.REJECTED

    def __init__(self, reason: AdmissionReason, detail: str, cause: BaseException | None = None) -> None:
        super().__init__(f"{reason}: {detail}", cause)
        self.reason = reason


class _OwnedRunError(LooprigError):
    """The base of the errors of an admitted run: its first failure, with slots for later ones that may not hide it."""

    terminal_err: BaseException | None = None
    finalizer_err: BaseException | None = None
    cleanup_err: BaseException | None = None

    def _secondary(self) -> list[BaseException]:
        return [error for error in (self.terminal_err, self.finalizer_err, self.cleanup_err) if error]


def attach(primary: _OwnedRunError, slot: str, error: BaseException) -> None:
    """Keep a later failure beside the first, where `find` and a printed traceback both show it."""
    setattr(primary, slot, error)
    primary.add_note(f"\nAlso, {slot}:\n{''.join(traceback.format_exception(error)).rstrip()}")


class RunError(_OwnedRunError):
    """An admitted run of the hustle `name` failed at `stage`, for `reason_code`.

    `cause` is the primary failure. `terminal_err`: its last record was not stored. `finalizer_err`: its
    finalizer failed. `cleanup_err`: its worker would not stop.
    """

    def __init__(
        self, name: str, run_id: str, stage: RunStage, reason_code: RunReasonCode, cause: BaseException | None
    ) -> None:
        why = f": {safe_text(cause)}" if cause else ""
        super().__init__(f"the hustle {name!r} failed at {stage} ({reason_code}){why}", cause)
        self.name, self.run_id, self.stage, self.reason_code = name, run_id, stage, reason_code


class QueueFailureError(_OwnedRunError):
    """An admitted run never got its slot. It has `reason`, and the same slots for failures as `RunError`."""

    stage = RunStage.QUEUE

    def __init__(self, name: str, run_id: str, reason: QueueFailureReason, cause: BaseException | None) -> None:
        super().__init__(f"the hustle {name!r} never left its queue ({reason})", cause)
        self.name, self.run_id, self.reason = name, run_id, reason
        self.reason_code = {
            QueueFailureReason.TIMEOUT: RunReasonCode.TIMEOUT,
            QueueFailureReason.POISONED: RunReasonCode.INTERNAL,
        }.get(reason, RunReasonCode.CANCELED)


class FinalizerError(_OwnedRunError):
    """The finalizer of `run_id` raised, or overran its bound. It is raised by itself if the run succeeded."""

    stage, reason_code = RunStage.FINALIZATION, RunReasonCode.FINALIZATION

    def __init__(self, run_id: str, cause: BaseException) -> None:
        super().__init__(f"the finalizer of run {run_id!r} failed: {safe_text(cause)}", cause)
        self.run_id = run_id


class OutputError(LooprigError):
    """A hustle's answer was unusable, for `reason`. It holds nothing that the model wrote."""

    def __init__(self, reason: OutputReason, cause: "CallbackPanicError | None" = None) -> None:
        super().__init__(f"the answer is unusable {_explained(reason)}", cause)
        self.reason = reason


class ToolResponseError(LooprigError):
    """A hustle's model asked for tools wrongly, for `reason`. It holds nothing that the model wrote."""

    def __init__(self, reason: ToolResponseReason) -> None:
        super().__init__(f"the model's tool calls are unusable {_explained(reason)}")
        self.reason = reason


class EvidenceError(LooprigError):
    """A hustle's tools failed or ran past a limit, for `reason`. It holds no arguments and no results."""

    def __init__(self, reason: EvidenceReason, cause: "EvidenceWorkerPanicError | None" = None) -> None:
        super().__init__(f"gathering evidence failed {_explained(reason)}", cause)
        self.reason = reason


class WorkerPanicError(LooprigError):
    """The model of `run_id` raised something other than `ModelError`. The traceback is in the log."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"the model of run {run_id!r} raised an unexpected exception; see the log")
        self.run_id = run_id


class EvidenceWorkerPanicError(LooprigError):
    """A tool of `run_id` raised something other than `ToolError`. The traceback is in the log."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"a tool of run {run_id!r} raised an unexpected exception; see the log")
        self.run_id = run_id


class CallbackPanicError(LooprigError):
    """A validator raised something other than `ValueError`. The traceback is in the log."""

    def __init__(self, stage: RunStage) -> None:
        super().__init__(f"the callback at the {stage} stage raised an unexpected exception; see the log")
        self.stage = stage


class WorkerPoisonError(LooprigError):
    """The worker of `run_id` ignored cancellation. The lanes take no more runs until the next restore."""

    def __init__(self, run_id: str, cause: BaseException) -> None:
        super().__init__(f"the worker of run {run_id!r} ignored cancellation, which closed the lanes", cause)
        self.run_id = run_id
