"""How long the adapters keep their clients: while a runtime, an `async with` or a call is open in this run of Trio.

Connections belong to the run that opened them. This module imports no SDK, so that any runtime can use it.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import trio


class Closable(Protocol):
    async def aclose(self) -> None: ...


T = TypeVar("T", bound=Closable)


class _Keeping:
    users = 0
    kept: Closable | None = None


_keeping = trio.lowlevel.RunVar[_Keeping | None]("looprig_trio.model_clients", default=None)


def _in_this_run() -> _Keeping:
    if (keeping := _keeping.get()) is None:
        _keeping.set(keeping := _Keeping())
    return keeping


def begin() -> None:
    """Keep what the adapters open from now on, until `end`."""
    _in_this_run().users += 1


def kept(make: Callable[[], T]) -> T:
    """What is being kept, which is made at first use. It is for callers between a `begin` and its `end`."""
    keeping = _in_this_run()
    if keeping.kept is None:
        keeping.kept = make()
    return keeping.kept  # type: ignore[return-value]


async def end(timeout: float) -> None:
    """End one `begin`. The last closes what is kept, within `timeout` and even if it is cancelled."""
    keeping = _in_this_run()
    keeping.users -= 1
    if not keeping.users and keeping.kept is not None:
        closing, keeping.kept = keeping.kept, None
        with trio.move_on_after(timeout, shield=True):
            await closing.aclose()
