from collections.abc import Iterator
from typing import Any, TypeVar

import trio

from .._base.kinds import CompletionErrorKind, GateErrorKind, RequestValidationKind

E = TypeVar("E", bound=BaseException)


class LooprigError(Exception):
    """The base of every error in this package.

    Its message may be stored and served, so it names only the type of a `cause` that is not this package's own.
    """

    def __init__(self, message: str = "", cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.__cause__ = cause

    @property
    def cause(self) -> BaseException | None:
        """The error behind this one: the same as `__cause__`."""
        return self.__cause__

    def _secondary(self) -> list[BaseException]:
        return []

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with the message, which is not what these constructors take.
        return rebuild, (type(self), self.args, self.__cause__), self.__dict__


def rebuild(kind: type[E], args: tuple[Any, ...], cause: BaseException | None) -> E:
    error = kind.__new__(kind, *args)
    error.args, error.__cause__ = args, cause
    return error


def find(error: BaseException | None, kind: type[E]) -> E | None:
    """The first `kind` in the tree of `error`: itself, its cause, its members, then its cleanup failures."""
    return next((each for each in tree_of(error) if isinstance(each, kind)), None)


def tree_of(error: BaseException | None) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        yield error
        seen.add(id(error))
        if isinstance(error, LooprigError):
            pending += reversed(error._secondary())
        if isinstance(error, BaseExceptionGroup):
            pending += reversed(error.exceptions)
        pending.append(error.__cause__)


def first_error(error: BaseException) -> BaseException:
    """The first exception in a group, however deep; or `error` itself."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def safe_text(error: BaseException) -> str:
    """The text of an error that may be stored or served: our own message, or only the type of any other error.

    Other errors' messages may quote secrets.
    """
    is_ours = isinstance(error, LooprigError) or type(error) is trio.TooSlowError  # Trio gives those no message
    return describe(error) if is_ours else type(error).__name__


def foreign_cause(error: BaseException | None) -> BaseException | None:
    """The error behind ours whose text `safe_text` leaves out, and which therefore belongs in the log."""
    while isinstance(error, LooprigError):
        error = error.__cause__
    return None if type(error) is trio.TooSlowError else error


def log_text(error: BaseException) -> str:
    """One line for the log: the error, and what `safe_text` leaves out of the one behind it."""
    cause = foreign_cause(error)
    return describe(error) if cause is None or cause is error else f"{describe(error)} ({describe(cause)})"


def describe(error: BaseException) -> str:
    """One line about any error, even one whose `__str__` is broken. It may quote a secret, so do not store it."""
    try:
        text = str(error)[:2000]
    except Exception:
        text = ""
    if isinstance(error, LooprigError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class DefinitionError(LooprigError, ValueError):
    """A rig, loop, hustle, tool or limit is defined wrongly. `field` says where."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class InvalidArgumentError(LooprigError, ValueError):
    """A call was refused for its arguments. Nothing was stored."""


class InputTooLargeError(InvalidArgumentError):
    """An input or a value is too large: its `size`, in bytes or as a count, is over `limit`."""

    def __init__(self, size: int, limit: int, unit: str = "bytes", of: str = "input") -> None:
        verb = "is" if unit in ("bytes", "parts") else "would have"
        problem = f"the {of.replace('_', ' ')} {verb} {size:,} {unit} and the limit is {limit:,}"
        super().__init__(f"{problem}; send less, or raise Limits.{of}_{unit}")
        self.size, self.limit = size, limit


class KeyConflictError(InvalidArgumentError):
    """The idempotency key `key` was used before, with another input."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key[:100]!r} belongs to a different input; use a new key")
        self.key = key


class ModelError(LooprigError):
    """A model call failed.

    The runtime tries again if it is `retryable`, after `retry_after` seconds if given. `too_long` says that
    the request does not fit the model's context. `status` is the HTTP status, if there was one.
    """

    _forbids_retry = False  # the server said so, which holds even while another model in a `Fallback` is retried

    def __init__(
        self,
        message: str = "the model call failed",
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        too_long: bool = False,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable, self.retry_after, self.too_long, self.status = retryable, retry_after, too_long, status


class ToolError(LooprigError):
    """A tool call failed. Raise it in a tool to show the model `message`."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class OutcomeUnknownError(ToolError):
    """Nobody can tell whether an effect happened. Raise it in a tool or a step to give that the status `unknown`.

    `ctx.step` raises it for a step that was cut off, timed out or raised this, and gives it `step` and `step_id`.
    """

    step: str | None = None
    step_id: str | None = None


class StepError(ToolError):
    """The step or wait named `step` has failed, and a rerun is told so again. `step_id` is its id."""

    step: str
    step_id: str


class WaitTimeoutError(ToolError, TimeoutError):
    """No value came in time for the `ctx.receive` named `step`, whose id is `step_id`."""

    step: str
    step_id: str


class InvalidStepError(ToolError, InvalidArgumentError):
    """A durable function's code is at fault, as when it uses a name twice. No step was run, and none is run again."""


_MALFORMED = {
    RequestValidationKind.INVALID_FIELD: "is empty, padded or inconsistent",
    RequestValidationKind.DUPLICATE_REQUIREMENT: "repeats an earlier requirement",
    RequestValidationKind.DUPLICATE_CANDIDATE: "repeats an earlier candidate",
    RequestValidationKind.DUPLICATE_GRANT_PAIR: "sets only one of grant_class and grant_target",
    RequestValidationKind.INVALID_COMMAND_GRANT: "needs the command as match and grant_target, in 'command.start.v1'",
    RequestValidationKind.MISSING_GRANT_BINDING: "is needed by a requirement with a grant",
}


class RequestValidationError(LooprigError, ValueError):
    """A `tools.Request` is malformed at `field`. The value there is never included."""

    def __init__(self, kind: RequestValidationKind, field: str) -> None:
        super().__init__(f"{kind}: in the tool's request, {field} {_MALFORMED[kind]}")
        self.kind, self.field = kind, field


class GateError(LooprigError):
    """An answer to the gate `gate_id` was refused."""

    def __init__(self, kind: GateErrorKind, gate_id: str, problem: str) -> None:
        super().__init__(f"{kind}: gate {gate_id!r} {problem}")
        self.kind, self.gate_id = kind, gate_id


class CompletionError(LooprigError):
    """A result for the call `call_id` was refused."""

    def __init__(self, kind: CompletionErrorKind, call_id: str, problem: str) -> None:
        super().__init__(f"{kind}: call {call_id!r:.250} {problem}")
        self.kind, self.call_id = kind, call_id


class GuardError(LooprigError):
    """A hook refused an input, a model call or a tool call. Raise it in the hook; `reason` is stored and shown."""

    _is_verdict = False  # whether a hook raised it. One for a hook's failure says nothing about what it was given

    def __init__(self, reason: str, cause: BaseException | None = None) -> None:
        super().__init__(reason, cause)
        self.reason = reason


class WorkspaceError(LooprigError):
    """A workspace could not be opened, checkpointed or rewound."""


class WorkspaceBusyError(WorkspaceError):
    """Another session, `holder`, has the directory `root`."""

    def __init__(self, root: str, holder: str) -> None:
        super().__init__(f"the workspace {root!r} is held by {holder}; shut that session down first")
        self.root, self.holder = root, holder
