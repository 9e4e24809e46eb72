"""Who is using a session, and what they have been told."""

from collections.abc import Callable

from .._base.interrupts import protected
from .._jobs.site import Lifecycle
from ..errors import SessionError, SessionStoppedError, find


@protected
class Callers:
    """Counts the calls that are under way on a session: `with callers:` wraps each.

    `received` holds the failures that some caller has been given, which leaving the runtime does not raise again.
    `has_handle` says that somebody has asked for a `Session`, and `has_called` that some call has ended since.
    """

    has_handle = has_called = False

    def __init__(self, lifecycle: Lifecycle, clock: Callable[[], float]) -> None:
        self._lifecycle, self._clock = lifecycle, clock
        self.waiting = 0
        self.last_seen = clock()
        self.received: set[BaseException | None] = set()

    def touch(self) -> None:
        self.last_seen = self._clock()

    def __enter__(self) -> None:
        self.waiting += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.waiting -= 1
        self.has_called, self.last_seen = True, self._clock()
        if (
            error
            and self._lifecycle.closing
            and (told := find(error, SessionError) or find(error, SessionStoppedError))
        ):
            self.received.add(told.cause)
