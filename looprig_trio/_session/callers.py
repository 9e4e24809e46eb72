"""Who is using a session, and what they have been told."""

import trio

from .._base.interrupts import protected
from ..errors import SessionError, SessionStoppedError, find


@protected
class Callers:
    """`with callers:` wraps each call on a handle.

    `received` holds the failures that some caller has been given, which leaving the runtime does not raise again.
    """

    def __init__(self) -> None:
        self.waiting = 0
        self.closing = False
        self.last_seen = trio.current_time()
        self.received: set[BaseException | None] = set()

    def touch(self) -> None:
        self.last_seen = trio.current_time()

    def __enter__(self) -> None:
        self.waiting += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.waiting -= 1
        self.touch()
        if self.closing and (told := find(error, SessionError) or find(error, SessionStoppedError)):
            self.received.add(told.cause)
