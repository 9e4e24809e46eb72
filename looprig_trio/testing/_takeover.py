"""Putting in place all the replacements through which threads, clocks, sockets and locks come under a run's control."""

import asyncio
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import _clocks, _holdings, _outsiders, _postgres, _real, _sqlite, _threads
from ._asyncio import asks_for_a_loop
from ._patching import Patch, Run, applied
from ._tasks import own_packages


def _log_unless_over(run: Run, log: Callable[..., None], *args: object) -> None:
    if not run.story.over:  # what is unwound afterwards would fill the log with errors
        log(*args)


_PATCHES = [
    *_threads.PATCHES,
    *_real.PATCHES,
    *_outsiders.PATCHES,
    *_holdings.PATCHES,
    *_sqlite.PATCHES,
    *(Patch(module, "get_running_loop", asks_for_a_loop) for module in (asyncio, asyncio.events)),
    *(Patch(module, "get_event_loop", asks_for_a_loop) for module in (asyncio, asyncio.events)),
    Patch(logging.Logger, "callHandlers", _log_unless_over),
]


@contextmanager
def taking_real_code(*, every_await: bool) -> Iterator[None]:
    with (
        applied([*_PATCHES, *_postgres.patches()]),
        _clocks.virtual(everywhere=every_await),
        warnings.catch_warnings(),
    ):
        # A process that is killed closes nothing, and never starts what it was about to.
        warnings.simplefilter("ignore", ResourceWarning)
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        try:
            yield
        finally:
            own_packages.clear()
