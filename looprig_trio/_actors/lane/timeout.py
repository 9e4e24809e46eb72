"""A hustle's timeout, which stops while its model waits for a turn."""

import trio


class Timeout:
    """Brings the deadline of `scope` forward to `seconds` from now. Time during a pause does not count."""

    def __init__(self, scope: trio.CancelScope, seconds: float) -> None:
        self._scope, self._left, self._latest = scope, seconds, scope.deadline
        self._pauses = 1
        self.resume()

    def pause(self) -> None:
        if not self._pauses:
            self._left = self._due - trio.current_time()
            if self._left > 0:
                self._scope.deadline = self._latest
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._due = trio.current_time() + self._left
            if not self._scope.cancel_called:  # or its deadline would no longer tell which limit has passed
                self._scope.deadline = min(self._latest, self._due)
