"""A store, and tools, models, resources and finalizers, that go wrong on purpose."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import Literal, TypeAlias, TypeVar, get_args

import trio

from .._journal import codec
from .._rig.definitions import need
from .._rig.function import tool
from .._rig.limits import check_seconds
from ..aio._calls import on_host, on_trio
from ..errors import LooprigError, ModelError, StoreError
from ..protocols import Model, ModelRequest, Tool
from ..protocols._store import Lease, Summary
from ..stores import MemoryStore
from ._choices import Option, current_run
from ._failures import OnPurposeError
from ._model import FunctionModel

T = TypeVar("T")

Fault: TypeAlias = Literal["slow", "failed", "ambiguous", "lost", "crash", "outage"]
Way: TypeAlias = Literal["slow", "fails", "ignores_cancellation"]

_FAULTS: dict[Fault, str] = {
    "slow": "is slow",
    "failed": "fails",
    "ambiguous": "is stored, but the store cannot say so",
    "lost": "is not stored, but the store cannot say so",
    "crash": "is stored, and the process crashes",
    "outage": "meets an outage",
}


@lru_cache(maxsize=1024)
def _options(write: str, faults: tuple[Fault, ...]) -> tuple[Option, ...]:
    return Option(f"{write} is stored"), *[Option(f"{write} {_FAULTS[fault]}", rare=True) for fault in faults]


class FaultyStore(MemoryStore):
    """A `MemoryStore` whose writes to a journal or an inbox can go wrong. `writes` counts them, from 1.

    In an exploration any write may suffer any of `faults`, up to `max_faults` in a run. With `script`, such as
    `{3: "crash"}`, those writes suffer those faults and no others do, in an exploration or not. A slow write
    waits at a pause, or outside an exploration for `delay` seconds. An "outage", which is not among the default
    faults, lasts `delay` seconds. With `notifications=False` every notification is lost, so runtimes find each
    other's work by polling alone.
    """

    def __init__(
        self,
        *,
        faults: Iterable[Fault] = ("slow", "failed", "ambiguous", "lost", "crash"),
        max_faults: int = 1,
        script: Mapping[int, Fault] | None = None,
        delay: float = 1,
        notifications: bool = True,
    ) -> None:
        super().__init__()
        self._faults, self._script = tuple(faults), None if script is None else dict(script)
        kinds = ", ".join(map(repr, _FAULTS))
        need(all(fault in tuple(_FAULTS) for fault in self._faults), "faults", f"must be a list of any of {kinds}")
        for write, fault in (self._script or {}).items():
            fits = type(write) is int and write > 0 and fault in tuple(_FAULTS)
            need(fits, "script", f"must map the numbers of writes, from 1, to any of {kinds}")
        need(type(max_faults) is int and max_faults >= 0, "max_faults", "must be a whole number, 0 or more")
        check_seconds("delay", delay)
        self._max_faults, self._delay = max_faults, delay
        self._suffered = self._crashes = 0
        self._down, self._notifications = False, notifications
        self._away_until: float | None = None
        self._processes: list[trio.CancelScope] = []
        self.writes = 0

    def crash(self) -> None:
        """Act as after `kill -9`: no lease is held, and nothing answers until the next runtime opens the store."""
        self._down = True
        self._crashes += 1
        for journal in self._journals.values():
            journal.lease = None
        for scope in self._processes:
            scope.cancel()

    def outage(self, seconds: float) -> None:
        """Make every call fail with a passing `StoreError` for that long, and store nothing, as during a failover."""
        check_seconds("seconds", seconds)
        self._suffered += 1
        self._away_until = trio.current_time() + seconds

    async def survive(self, life: Callable[[], Awaitable[T]]) -> T:
        """Call `life`, which opens a runtime on this store, and call it again whenever a fault has ended it.

        A crash cancels it. After any fault, the runtime's own errors are taken to come of that; others are raised.
        """
        if not trio.lowlevel.in_trio_task():
            return await on_trio(self.survive, partial(on_host, life))
        while True:
            before = self._suffered, self._crashes
            with trio.CancelScope() as scope:
                self._processes.append(scope)
                try:
                    result = await life()
                    if not scope.cancel_called:
                        return result
                except (LooprigError, BaseExceptionGroup) as error:
                    others = BaseExceptionGroup("", [error]).split((LooprigError, trio.Cancelled))[1]
                    if others is not None or before == (self._suffered, self._crashes):
                        raise
                finally:
                    self._processes.remove(scope)
            await trio.lowlevel.checkpoint()  # a cancellation from outside may have been in the group

    async def open(self) -> None:
        await super().open()
        self._down = False

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        def holds() -> str:
            types = [codec.unseal(record, lease.session_id, 0).get("type", "a large record") for record in records]
            return ", ".join(types)

        await self._write(partial(super().append, lease, expected, records, summary), holds)

    async def post(self, session_id: str, id: str, data: bytes, *, urgent: bool = False) -> int:
        return await self._write(partial(super().post, session_id, id, data, urgent=urgent), lambda: "a command")

    async def clear_inbox(self, lease: Lease, through: int) -> None:
        await self._write(partial(super().clear_inbox, lease, through), lambda: "clearing the inbox")

    async def release(self, lease: Lease) -> None:
        if self._down:  # the crash has released it
            await trio.lowlevel.checkpoint()
        else:
            await super().release(lease)

    def publish(self, channel: str, payload: bytes) -> None:
        if self._notifications and not self._down and not self._is_away():
            super().publish(channel, payload)

    async def _begin(self) -> None:
        await super()._begin()
        self._check_up()

    async def _write(self, store: Callable[[], Awaitable[T]], holds: Callable[[], str]) -> T:
        self._check_up()
        self.writes += 1
        write, run = f"write {self.writes}", current_run()
        fault = self._next_fault(write)
        if fault is None:
            return await store()
        if run is not None:
            run.story.tell(f"{write} ({holds()}) {_FAULTS[fault]}", stressed=True)
        if fault == "outage":
            self.outage(self._delay)
            return await store()
        self._suffered += 1
        if fault == "slow":
            if run is None:
                await trio.sleep(self._delay)
            else:
                await run.pause(write)
            return await store()
        if fault in ("ambiguous", "crash"):
            await store()
        if fault == "crash":
            self.crash()
        raise StoreError(f"{write} {_FAULTS[fault]}", uncertain=fault != "failed")

    def _next_fault(self, write: str) -> Fault | None:
        if self._script is not None:
            return self._script.get(self.writes)
        if (run := current_run()) is None or self._suffered >= self._max_faults:
            return None
        return (None, *self._faults)[run.choose(_options(write, self._faults))]

    def _check_up(self) -> None:
        if self._down:
            raise StoreError("the process has crashed; open a new runtime on this FaultyStore")
        if self._is_away():
            raise StoreError("the store is away for a while", passing=True)

    def _is_away(self) -> bool:
        return self._away_until is not None and trio.current_time() < self._away_until


class Misbehaviour:
    """Makes tools, models, resources and finalizers that go wrong, for a test.

    The `ways` are "slow" for `seconds`, "fails", and "ignores_cancellation" for `seconds`. Given several,
    an exploration tries each, and elsewhere the first is taken.
    """

    def __init__(self, *ways: Way, seconds: float = 60) -> None:
        known = get_args(Way)
        need(ways and all(way in known for way in ways), "ways", f"must be one or more of {', '.join(known)}")
        check_seconds("seconds", seconds)
        self._ways, self._seconds = ways, seconds

    def tool(self, name: str = "misbehave", *, idempotent: bool = False) -> Tool:
        """Return a tool with no parameters. If it gets that far, it returns "done"."""

        async def misbehave() -> str:
            await self._happen(f"tool {name!r}", OnPurposeError)
            return "done"

        return tool(name=name, idempotent=idempotent)(misbehave)

    def model(self, answer: str = "done") -> Model:
        """Return a model for a loop or a hustle. It fails with a `ModelError` that is not retried."""

        async def reply(request: ModelRequest) -> str:
            await self._happen(f"the model of {request.loop!r}", ModelError)
            return answer

        return FunctionModel(reply)

    @asynccontextmanager
    async def resource(self) -> AsyncIterator[None]:
        """Open at once, and misbehave on closing. Pass this as the factory of `resource(key, factory)`."""
        yield
        await self._happen("a closing resource", OnPurposeError)

    async def finalizer(self, outcome: object) -> None:
        """Misbehave as a hustle's finalizer. Pass this as `run_hustle(finalize=...)`."""
        await self._happen("a finalizer", OnPurposeError)

    async def _happen(self, who: str, failure: Callable[[str], Exception]) -> None:
        if not trio.lowlevel.in_trio_task():
            return await on_trio(self._happen, who, failure)
        way = self._ways[0]
        if (run := current_run()) is not None:
            way = self._ways[run.choose([Option(f"{who}: {way}", answer=True) for way in self._ways])]
            run.story.tell(f"{who} misbehaves: {way}", stressed=True)
        if way == "fails":
            raise failure(f"{who} fails on purpose")
        with trio.CancelScope(shield=way == "ignores_cancellation"):
            return await trio.sleep(self._seconds)
