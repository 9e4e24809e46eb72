"""Which exceptions count as bugs, and how a failure tells of one."""

import queue
import traceback

import trio

from ..errors import InvalidStepError, LooprigError
from ..errors._base import describe
from ._story import Failure
from ._tasks import Place, in_own_code, in_users_code, users_place_among


class OnPurposeError(RuntimeError):
    """The error that a `Misbehaviour` raises, which an exploration does not count as a bug."""


def looks_like_a_bug(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup) and not isinstance(error, LooprigError):  # as when two steps fail together
        return any(map(looks_like_a_bug, error.exceptions))
    is_deliberate = isinstance(error, LooprigError | OnPurposeError) and not isinstance(error, InvalidStepError)
    return isinstance(error, Exception) and not is_deliberate


def failure_of(what: str, error: BaseException) -> Failure:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    users = error.__traceback__
    while users is not None and not in_users_code(users.tb_frame):
        users = users.tb_next
    error.__traceback__ = users or error.__traceback__  # so that it begins in the user's code
    said = one_line(error)
    if not error.args and (place := raised_at(error)) is not None:  # as a bare `assert` is, outside pytest
        said += f" at {place}: {place.source}"
    return Failure(f"{type(error).__name__} at {places[-1:]}", f"{what} {said}", error)


def raised_at(error: BaseException) -> Place | None:
    return users_place_among(reversed(list(traceback.walk_tb(error.__traceback__))))


def one_line(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, LooprigError):
        return "; ".join(map(one_line, error.exceptions))
    return f"{type(error).__name__}: {error}" if isinstance(error, LooprigError) else describe(error)


def comes_of_a_timeout(error: BaseException | None, depth: int = 10) -> bool:
    """Whether an error is a timeout's, or was made of one on purpose. A bug in the user's handler is neither."""
    if error is None or not depth:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(comes_of_a_timeout(each, depth - 1) for each in error.exceptions)
    if (
        isinstance(error, TimeoutError | trio.TooSlowError | queue.Empty | queue.Full)
        or "Timeout" in type(error).__name__
    ):
        return True
    if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
        return True
    by_the_user = any(in_own_code(frame) for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:])
    return comes_of_a_timeout(error.__cause__ or (None if by_the_user else error.__context__), depth - 1)
