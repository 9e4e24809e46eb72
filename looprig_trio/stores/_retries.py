"""When a call to a store is tried again: one policy above the `Store` protocol, and one below it.

A database store gets over a broken connection or a short lock by itself, within the deadline of one call. What lasts
longer it raises as `passing`, and the runtime waits that out for as long as a lease lasts.
"""

import math
import time

import trio

from ..errors import StoreError
from ._jobs import PATIENCE

_FIRST_PAUSE, LONGEST_PAUSE = 0.05, 0.5
_TRIES_IN_DOUBT = 3
_FIRST_DATABASE_PAUSE, _LONGEST_DATABASE_PAUSE = 0.01, 0.1


def is_passing(error: Exception) -> bool:
    """Return whether a call to a store that failed like this may succeed later."""
    if isinstance(error, StoreError):
        return error.passing
    return isinstance(error, trio.TooSlowError | TimeoutError | ConnectionError)


class Retries:
    """The policy by which the runtime repeats a call to a store.

    Trouble that may pass is waited out, with growing pauses, and the last try starts once `seconds` have passed. A
    write that is in doubt for any other reason is tried three times, if it is `repeatable`.
    """

    def __init__(self, seconds: float, *, repeatable: bool = False) -> None:
        self._end, self._is_over = trio.current_time() + seconds, seconds <= 0
        self._pause, self._doubts_left = _FIRST_PAUSE, _TRIES_IN_DOUBT - 1 if repeatable else 0

    async def allow(self, *, passing: bool, in_doubt: bool = False) -> bool:
        """Return whether to try again after a failure, once it is time to."""
        if not passing:
            self._doubts_left -= 1
            return in_doubt and self._doubts_left >= 0
        if self._is_over:
            return False
        await trio.sleep(self._pause)
        self._pause, self._is_over = min(2 * self._pause, LONGEST_PAUSE), trio.current_time() >= self._end
        return True


class DatabaseRetries:
    """The policy by which a database store repeats a call: for `PATIENCE` seconds, with growing pauses."""

    _end = math.inf
    _pause = _FIRST_DATABASE_PAUSE
    uncertain = False
    """Whether any attempt so far may have been stored."""

    async def pause(self, error: StoreError, began: float, *, repeatable: bool) -> None:
        """Wait for the next attempt, after one that `began` at that time and failed. Raises if there is to be none."""
        self._end = min(self._end, began + PATIENCE)
        self.uncertain |= error.uncertain
        if (self.uncertain and not repeatable) or time.monotonic() > self._end:
            raise StoreError(str(error), error.cause, uncertain=self.uncertain, passing=True) from error.cause
        await trio.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_DATABASE_PAUSE)
