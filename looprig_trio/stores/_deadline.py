"""A deadline on a call to a store that measures the store's work, and not the wait for a turn at it."""

import contextvars
from typing import Any, Self

import trio


class Deadline:
    """A timeout like `trio.move_on_after(seconds)`, whose clock a database store holds while its queue moves."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.scope = trio.CancelScope(relative_deadline=seconds)
        self.task = trio.lowlevel.current_task()

    @trio.lowlevel.enable_ki_protection
    def __enter__(self) -> Self:
        self.scope.__enter__()
        self._token = _current.set(self)
        return self

    @trio.lowlevel.enable_ki_protection
    def __exit__(self, *error: Any) -> bool:
        _current.reset(self._token)
        return self.scope.__exit__(*error)


_current: contextvars.ContextVar[Deadline | None] = contextvars.ContextVar("looprig_trio.deadline", default=None)


def current_deadline() -> Deadline | None:
    deadline = _current.get()
    # A child task inherits the variable, and may outlive the block.
    return deadline if deadline is not None and deadline.task is trio.lowlevel.current_task() else None
