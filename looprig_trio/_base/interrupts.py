"""Keeping Ctrl-C out of the runtime's own bookkeeping.

Python raises KeyboardInterrupt between any two bytecodes. Half of a change, such as a session that is listed and
has no task, would leave teardown waiting for ever. In protected code, and in all that it calls, Trio postpones the
exception to the main task's next checkpoint.
"""

import inspect
from typing import TypeVar

import trio

C = TypeVar("C", bound=type)


def protected(cls: C) -> C:
    """Protect every method of a class that user code calls into. It costs nothing when they run."""
    for member in vars(cls).values():
        if inspect.isfunction(member):
            trio.lowlevel.enable_ki_protection(member)
    return cls
