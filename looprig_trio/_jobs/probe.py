"""The one seam that the explorer needs. There is no probe in an ordinary run."""

from collections.abc import Callable
from typing import Any, Protocol

import trio

from .._base import clock
from ..protocols import Instrument, Store


class Probe(Protocol):
    """While one is installed, blocking functions run inline, and recurring timers are off.

    It replaces the parts that touch the world. Sessions and their parts are of a higher layer, and so are `Any` here.
    """

    def wall_time(self) -> float: ...
    def new_id(self) -> str: ...
    def store(self, real: Store) -> Store: ...
    def workspace_type(self) -> Any: ...
    def broker_type(self) -> Any: ...
    def instrument(self, supervisor: Any) -> Instrument: ...
    def finalizer_started(self, run_id: str) -> None: ...
    def shutdown_returned(self, supervisor: Any, failure: Any) -> None: ...


_probe: trio.lowlevel.RunVar[Probe | None] = trio.lowlevel.RunVar("looprig_trio.probe", default=None)
current: Callable[[], Probe | None] = _probe.get


def install(probe: Probe) -> None:
    _probe.set(probe)
    clock.source.set(probe.wall_time)
