"""What the checks of a store are written with."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs
import trio

from ..errors import LooprigError
from ..protocols._store import Lease, SessionRow, Store, Summary, missing_methods

LONG, SHORT = 3600.0, 0.05
IDLE = Summary("idle", None, b"{}")


class ConformanceError(LooprigError, AssertionError):
    """A store broke the `Store` protocol. The message has a line for each check that failed."""


async def opened(make_store: Callable[[], Any], stack: contextlib.AsyncExitStack) -> Store:
    made = make_store()
    store: Store = await made if inspect.isawaitable(made) else made
    if missing := missing_methods(store):
        raise ConformanceError(f"{type(store).__name__} is not a Store: it lacks {', '.join(missing)}")
    await store.open()
    stack.push_async_callback(store.close)
    return store


@attrs.define
class Probe:
    """Two stores on the same data, as a check uses them.

    It writes through `store`, reads or competes through `other`, and has its own `prefix` for ids.
    """

    make_store: Callable[[], Any]
    store: Store
    other: Store
    prefix: str = ""
    _leases: list[Lease] = attrs.Factory(list)

    async def acquire(self, name: str, holder: str = "a", ttl: float = LONG, on: Store | None = None) -> Lease:
        self._leases.append(lease := await (on or self.store).acquire(self.prefix + name, holder, ttl))
        return lease

    async def start(self, name: str, summary: Summary = IDLE, ttl: float = LONG) -> Lease:
        """Make a session with one record, and return its lease."""
        lease = await self.acquire(name, ttl=ttl)
        await self.store.append(lease, 0, [b"first"], summary)
        return lease

    async def read(self, lease: Lease, after: int = 0, limit: int = 1000) -> list[tuple[int, bytes]]:
        return [(seq, record) for seq, record in await self.other.read(lease.session_id, after, limit)]

    async def row(self, lease: Lease) -> SessionRow:
        if (row := await self.other.describe(lease.session_id)) is None:
            raise ConformanceError("describe must find a session that has records, but gave None")
        return row

    async def names(self, after: str = "", limit: int = 1000, **filters: Any) -> list[str]:
        rows = await self.other.list_sessions(after=self.prefix + after, limit=limit, **filters)
        return [row.id.removeprefix(self.prefix) for row in rows if row.id.startswith(self.prefix)]

    async def clear(self) -> None:
        leases, self._leases = self._leases, []
        for lease in leases:
            await self.store.release(lease)
        for session_id in {lease.session_id for lease in leases}:
            await self.store.delete(await self.store.acquire(session_id, "clearing", LONG))


def expect(found: object, wanted: object, rule: str) -> None:
    if found != wanted:
        raise ConformanceError(f"{rule}: expected {wanted!r:.300}, got {found!r:.300}")


@contextlib.contextmanager
def raises(kind: type[Exception], action: str, **fields: object) -> Iterator[None]:
    try:
        yield
    except kind as error:
        expect({name: getattr(error, name) for name in fields}, fields, f"the {kind.__name__} of {action}")
    except Exception as error:
        raise ConformanceError(f"{action} must raise {kind.__name__}, not {error!r}", error) from error
    else:
        raise ConformanceError(f"{action} must raise {kind.__name__}, but it returned")


async def let_lapse() -> None:
    await trio.sleep(SHORT * 3)


async def race(p: Probe, attempt: Callable[[Store, int], Awaitable[object]], loss: type[Exception]) -> int:
    wins = []

    async def run(store: Store, number: int) -> None:
        with contextlib.suppress(loss):
            wins.append(await attempt(store, number))

    async with trio.open_nursery() as nursery:
        for number, store in enumerate([p.store, p.other] * 4):
            nursery.start_soon(run, store, number)
    return len(wins)


async def cancel(name: str, call: Callable[[], Awaitable[object]]) -> None:
    """Cancel a call once it is under way. It is judged in turns of the scheduler, so load cannot fail it."""

    async def run() -> None:
        with scope:
            await call()

    scope = trio.CancelScope()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        for turn in range(20):
            await trio.lowlevel.checkpoint()
            if turn == 2:
                scope.cancel()
        expect(bool(nursery.child_tasks), False, f"whether {name} was still running after it was cancelled")


Check = Callable[[Probe], Awaitable[None]]


class Checks(list[Check]):
    """A list of checks, and the decorator that adds one."""

    def __call__(self, function: Check) -> Check:
        self.append(function)
        return function
