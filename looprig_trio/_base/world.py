"""What a runtime takes from its surroundings: the time of day, ids, chance, and the timers of its routine work."""

import os
import random
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal, Protocol, TypeAlias

import trio

from .clock import is_virtual, wall_clock

RoundKind: TypeAlias = Literal["renewal", "poll", "idle"]
"""Routine work: renewing leases, a look at the store, or a look at whether a session is still in use."""


def random_id() -> str:
    return os.urandom(12).hex()


class Probe(Protocol):
    """The explorer's view into a runtime, and its stand-ins for the disk and for sockets.

    Sessions and their parts are of a higher layer, and so are `Any` here.
    """

    def check_store(self, given: object) -> None: ...
    def store(self, real: Any) -> Any: ...
    def workspace_type(self) -> Any: ...
    def broker_type(self) -> Any: ...
    def instrument(self, supervisor: Any) -> Any: ...
    def finalizer_started(self, run_id: str) -> None: ...
    def shutdown_returned(self, supervisor: Any, failure: Any) -> None: ...


class World:
    """The surroundings of one runtime or client. This class is the real ones, and a test may give it a subclass.

    `now` gives the Unix time, and `clock` is `trio.current_time` at a third of its cost. `new_id` names what users see,
    such as inputs, and `new_token` what they do not. `process` says where the runtime is. If it `can_pause`, time may
    pass while no task runs, as during a garbage collection.
    """

    probe: Probe | None = None
    can_pause = True

    def __init__(self) -> None:
        self.now: Callable[[], float] = wall_clock()
        self.clock: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self.is_virtual = is_virtual()
        self.new_id: Callable[[], str] = random_id
        self.new_token: Callable[[], str] = random_id
        self.random = random.Random()
        self.process = f"{socket.gethostname()}:{os.getpid()}"

    def until_next_round(self, seconds: float, kind: RoundKind = "poll") -> AbstractContextManager[trio.CancelScope]:
        """A timeout between two rounds of work that recurs for ever, such as a poll."""
        return trio.move_on_after(seconds)

    async def next_round(self, seconds: float, kind: RoundKind = "poll") -> None:
        with self.until_next_round(seconds, kind):
            await trio.sleep_forever()


new_world: ContextVar[Callable[[], World]] = ContextVar("looprig_trio.world", default=World)
"""Makes the world of each runtime and client that is opened in this context."""

current_process: ContextVar[object] = ContextVar("looprig_trio.process", default=None)
"""Which of the processes that the explorer plays the caller is in."""
