from collections.abc import Sequence
from typing import Self

import trio

from .._base.kinds import (
    CommitCancelReason,
    RejectReason,
    SessionErrorKind,
    ShutdownCleanupPhase,
    TurnFailureReason,
)
from ._base import LooprigError, safe_text

_REJECTIONS = {
    RejectReason.QUEUE_FULL: "the loop's queue is full; wait for a reply, or raise Limits.queued_inputs",
    RejectReason.SHUTTING_DOWN: "the session is shutting down; restore it and submit again",
    RejectReason.INTERNAL: "the runtime could not take it just now; submit it again",
    RejectReason.FOLLOW_UP_LIMIT: "one input has led to as many more as Limits.follow_ups allows; see schedule()",
}


class SessionError(LooprigError):
    """A session could not do what was asked. `kind` says why."""

    def __init__(self, kind: SessionErrorKind | str, detail: str = "", cause: BaseException | None = None) -> None:
        self.kind = SessionErrorKind(kind)
        super().__init__(": ".join(filter(None, [self.kind, detail, safe_text(cause) if cause else ""])), cause)


class SessionStoppedError(LooprigError):
    """The session has stopped. `runtime.session(id)` restores it."""

    def __init__(self, session_id: str, cause: BaseException | None = None) -> None:
        super().__init__(f"session {session_id!r} has stopped; runtime.session(id) restores it", cause)
        self.session_id = session_id


class SessionNotFoundError(LooprigError, LookupError):
    """The store has no session `session_id`."""

    def __init__(self, session_id: str) -> None:
        super().__init__(f"the store has no session {session_id!r}; check the id and the store")
        self.session_id = session_id


class OtherRigError(LooprigError):
    """The session belongs to the rig named `rig`, so a runtime of another cannot run it."""

    def __init__(self, session_id: str, rig: str) -> None:
        advice = f"if that is this rig under an earlier name, keep the name with Rig(..., name={rig!r})"
        super().__init__(f"session {session_id!r} belongs to the rig {rig!r}; {advice}")
        self.session_id, self.rig = session_id, rig


class NoOwnerError(LooprigError):
    """No runtime owns the session, and a `Client`, or a runtime of another rig, cannot run it.

    The command waits in the session's inbox, and the session is due for recovery.
    """

    def __init__(self, session_id: str) -> None:
        super().__init__(f"no runtime has session {session_id!r}; the command waits until one restores it")
        self.session_id = session_id


class TurnRejectedError(LooprigError):
    """The loop refused an input, and stored a `TurnRejected`. The input's key is still free."""

    def __init__(self, reason: RejectReason, cause: BaseException | None = None) -> None:
        super().__init__(f"the input was rejected ({reason}): {_REJECTIONS[reason]}", cause)
        self.reason = reason


class InputRejectedError(LooprigError):
    """A child refused its parent's message."""

    def __init__(self, reason: RejectReason, cause: BaseException | None = None) -> None:
        super().__init__(f"the agent rejected the message ({reason}); wait for its answer first", cause)
        self.reason = reason


class TurnFailedError(LooprigError):
    """A turn ended with no answer. `ticket.retry()` continues it. There is a `cause` until the next restore."""

    def __init__(self, reason: TurnFailureReason, detail: str, cause: BaseException | None = None) -> None:
        super().__init__(f"the turn failed ({reason}): {detail}", cause)
        self.reason = reason


class TurnInterruptedError(LooprigError):
    """The turn was interrupted, or its input withdrawn."""

    def __init__(self, cause: BaseException | None = None) -> None:
        super().__init__("the turn was interrupted", cause)


class CommitError(LooprigError):
    """A model's reply was cancelled before it was handed to the journal, so none of its tool calls ran."""

    def __init__(self, reason: CommitCancelReason, cause: BaseException | None = None) -> None:
        super().__init__(f"the model's reply was discarded: {reason}", cause)
        self.reason = reason


class RetryError(LooprigError):
    """`ticket.retry()` found no failed turn that could go on."""


class LoopTerminatedError(LooprigError):
    """The actor `loop_id` crashed."""

    def __init__(self, loop_id: str, cause: BaseException) -> None:
        super().__init__(f"the actor {loop_id!r} crashed: {safe_text(cause)}", cause)
        self.loop_id = loop_id


class ResourceError(LooprigError):
    """The resource `key` failed to open, broke while open, or failed to close."""

    def __init__(self, key: object, what: str, cause: BaseException) -> None:
        super().__init__(f"the resource {key!r} {what}: {safe_text(cause)}", cause)
        self.key = key


class ShutdownCleanupTimeoutError(LooprigError):
    """A `phase` of teardown overran its `timeout`, waiting for `stragglers`. Later phases still ran."""

    def __init__(self, phase: ShutdownCleanupPhase, timeout: float, stragglers: Sequence[str] = ()) -> None:
        waiting = f", waiting for {', '.join(stragglers)}" if stragglers else ""
        super().__init__(f"{phase} timed out after {timeout:g} s{waiting}", trio.TooSlowError())
        self.phase, self.timeout, self.stragglers = phase, timeout, tuple(stragglers)


class ShutdownErrorSet(ExceptionGroup[Exception], LooprigError):
    """Several failures of teardown, in the order in which they happened."""

    def __init__(self, message: str, errors: Sequence[Exception]) -> None:
        super().__init__(message, errors)

    __reduce__ = LooprigError.__reduce__

    def derive(self, errors: Sequence[Exception]) -> Self:  # type: ignore[override]
        return type(self)(self.message, errors)


class CallerCancelledError(LooprigError):
    """The caller of `shutdown()` or of a hustle was cancelled. It stands for a `trio.Cancelled`, never stored."""

    def __init__(self) -> None:
        super().__init__("the caller was cancelled")


class ShutdownReentryError(LooprigError):
    """`shutdown()` was called by something that teardown would have to wait for."""

    def __init__(self, caller: str) -> None:
        super().__init__(f"{caller} cannot wait for its own session to stop; call shutdown() from another task")
