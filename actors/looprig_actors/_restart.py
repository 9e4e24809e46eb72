"""How often an actor that crashes is started again."""

from collections import deque

import attrs
import trio


@attrs.frozen(kw_only=True)
class Restart:
    """A limit for `spawn(restart=...)`: start a crashed actor again, at most `times` times in any `within` seconds.

    Raises `ValueError` unless `times` is a whole number from 0 up and `within` is a number above 0.
    """

    times: int = 3
    within: float = 5

    def __attrs_post_init__(self) -> None:
        if type(self.times) is not int or self.times < 0:
            raise ValueError(f"times must be a whole number from 0 up, not {self.times!r}")
        if isinstance(self.within, bool) or not (isinstance(self.within, int | float) and self.within > 0):
            raise ValueError(f"within must be a number of seconds above 0, not {self.within!r}")


class RestartBudget:
    """The recent restarts of one actor, counted against its limit."""

    def __init__(self, limit: Restart) -> None:
        self._limit = limit
        self._recent: deque[float] = deque()

    def spend(self) -> bool:
        """Count one more restart, or return False if that would pass the limit."""
        now = trio.current_time()
        while self._recent and now - self._recent[0] >= self._limit.within:
            self._recent.popleft()
        if len(self._recent) >= self._limit.times:
            return False
        self._recent.append(now)
        return True
