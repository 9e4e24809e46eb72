"""Replacing functions of Python and of Trio for the length of an exploration, and telling whose run a caller is in.

A replacement acts only in the threads of a run, and calls the original everywhere else. So a server that the test has
started keeps the real clock, and a reference to a replacement that outlives the exploration does no harm.
"""

import ctypes
import gc
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import wraps
from typing import Any, NamedTuple, Protocol

_IMMUTABLE_TYPE = 1 << 8
_MISSING = object()


class Run(Protocol):
    """What a replacement needs of the run that it is in. Its parts are of higher modules, and so are `Any` here."""

    options: Any
    main: Any
    story: Any
    strands: Any
    timers: Any
    real: Any
    holdings: Any
    sqlite: Any
    clocks: Any
    loop: Any
    trio_token: Any
    asked_for_asyncio: list[RuntimeError]
    batches: int
    varies: bool

    @property
    def stepping(self) -> Any: ...
    def step_of(self, strand: Any) -> AbstractContextManager[None]: ...
    def living_strands(self) -> list[Any]: ...
    def can_move(self, runner: Any) -> bool: ...
    def current_time(self) -> float: ...
    def pass_time(self, until: float) -> None: ...
    def could_not_try(self, what: str) -> None: ...
    def notice(self, what: str, error: BaseException) -> None: ...
    def raised(self, what: str, error: BaseException) -> None: ...
    def fail(self, kind: str, message: str) -> None: ...


class _Here(threading.local):
    """The run that the calling thread belongs to, if any. `thread` is `None` in the one that runs Trio."""

    run: Run | None = None
    thread: Any = None


here = _Here()
os.register_at_fork(after_in_child=lambda: vars(here).clear())


def callers_context() -> Context:
    """The context variables of the calling task, or those of whoever started the calling thread."""
    return here.thread.context.copy() if here.thread else copy_context()


@contextmanager
def for_real() -> Iterator[None]:
    """Leave the run for a block, so that no replacement acts in it."""
    run, here.run = here.run, None
    try:
        yield
    finally:
        here.run = run


def _assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # A lock or a connection that was made before the run is of the built-in type, so a subclass would miss it.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a block, even one of a built-in type."""
    original = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    try:
        yield
    finally:
        _assign(owner, name, original)


class Patch(NamedTuple):
    """Inside a run, a call to `owner.name` becomes `instead(run, original, *args, **options)`."""

    owner: object
    name: str
    instead: Callable[..., Any]

    def function(self) -> Callable[..., Any]:
        original, instead = getattr(self.owner, self.name), self.instead

        @wraps(original)
        def call(*args: Any, **options: Any) -> Any:
            if (run := here.run) is None:
                return original(*args, **options)
            return instead(run, original, *args, **options)

        return call


CALLER = 2
"""How many frames above an `instead` function its caller's is."""


@contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(replaced(patch.owner, patch.name, patch.function()))
        yield
