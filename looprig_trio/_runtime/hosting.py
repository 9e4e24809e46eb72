"""`open_runtime`: everything between entering and leaving the block."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from .._base.interrupts import protected
from .._base.kinds import StopReason
from .._jobs import probe
from .._jobs.threads import Threads
from .._journal.leases import Leases
from .._journal.ledgers import Ledgers
from .._rig.definitions import Rig, need, takes_one_argument
from .._rig.limits import check_seconds, shutdown_bound
from .._session.handle import failed_shutdown
from .._session.services import Services
from ..errors import SessionError, SessionStoppedError, TurnRejectedError
from ..protocols import Store
from ..stores._open import open_store
from .client import LEASE_TTL
from .models import ManagedModels
from .runtime import Runtime
from .sessions import Sessions
from .signals import Watchdog

log = logging.getLogger("looprig_trio")


_LEAST_TO_CLOSE_MODELS = 0.1


def random_id() -> str:
    return os.urandom(12).hex()


@protected
class _Protected(AbstractAsyncContextManager[Runtime]):
    """Ctrl-C in contextlib's own frames would skip the code after `yield`, and leave the sessions running."""

    def __init__(self, inner: AbstractAsyncContextManager[Runtime]) -> None:
        self._inner = inner

    async def __aenter__(self) -> Runtime:
        return await self._inner.__aenter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._inner.__aexit__(*error)


def open_runtime(
    rig: Rig,
    *,
    store: str | os.PathLike[str] | Store,
    deps: Callable[[str], Awaitable[Any] | Any] | None = None,
    grace: float = 0,
    lease_ttl: float = LEASE_TTL,
    idle_timeout: float | None = None,
    handle_signals: bool = False,
    ids: Callable[[], object] = random_id,
) -> AbstractAsyncContextManager[Runtime]:
    """Host a rig's sessions for the length of an `async with` block. Leaving it shuts them all down.

    - `store`: the path of a SQLite file, a `postgresql://` URL, or an object such as `MemoryStore()`.
    - `deps`: builds `ctx.deps` from a session's id, each time that the session opens.
    - `grace`: seconds that running tools get when the block is left.
    - `lease_ttl`: seconds after which a runtime that has gone silent loses its sessions.
    - `idle_timeout`: seconds after which a session that nobody uses is shut down.
    - `handle_signals`: SIGINT or SIGTERM shuts down in order, and ends the process within the bound.
    - `ids`: mints the ids of sessions, inputs, children and runs. They must never repeat.

    Entering raises `DefinitionError` for a bad option, and `StoreError` if the store cannot be opened. Leaving
    cannot be cancelled. It raises one `SessionError` for the failures of teardown that no caller has received.
    """
    return _Protected(_host(rig, store, deps, grace, lease_ttl, idle_timeout, handle_signals, ids))


@asynccontextmanager
async def _host(
    rig: Rig,
    store: str | os.PathLike[str] | Store,
    deps: Callable[[str], Any] | None,
    grace: float,
    lease_ttl: float,
    idle_timeout: float | None,
    handle_signals: bool,
    ids: Callable[[], object],
) -> AsyncIterator[Runtime]:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("looprig-trio runs on Trio, not asyncio: start the program with trio.run(main)")
    need(isinstance(rig, Rig), "rig", f"must be a Rig, such as Rig(Loop(...)); got {rig!r}")
    need(deps is None or takes_one_argument(deps), "deps", "must be a function of the session's id")
    need(callable(ids), "ids", "must be a function")
    check_seconds("grace", grace, zero=True)
    check_seconds("lease_ttl", lease_ttl)
    if idle_timeout is not None:
        check_seconds("idle_timeout", idle_timeout)

    await trio.lowlevel.checkpoint()
    block, exploring = _Block(rig, grace), probe.current()
    watchdog = Watchdog(shutdown_bound(rig.limits) + grace, block.interrupt, block.running)
    async with AsyncExitStack() as outer:
        if handle_signals:
            outer.enter_context(watchdog.watching())
        opened = await outer.enter_async_context(open_store(store, rig.limits.store_timeout))
        ledgers = Ledgers(exploring.store(opened) if exploring else opened, rig.limits.store_timeout)
        services = Services(
            rig=rig,
            ledgers=ledgers,
            leases=Leases(ledgers, lease_ttl),
            threads=Threads(rig.limits.tool_threads),
            deps=deps,
            ids=exploring.new_id if exploring and ids is random_id else ids,
            idle_timeout=idle_timeout,
            on_keyboard_interrupt=block.keyboard_interrupt,
        )
        try:
            async with trio.open_nursery() as nursery:
                sessions, models = block.begin(nursery, services)
                try:
                    await models.open()
                    with block.scope:
                        yield Runtime(sessions)
                except BaseException as error:
                    block.error = error  # raised below, so that our nursery does not wrap it in a group
                await block.leave()
        except BaseExceptionGroup as group:
            # Our tasks keep their failures as values, which leaves Ctrl-C and cancellation.
            if group.split((KeyboardInterrupt, trio.Cancelled))[1] is not None:
                raise
            block.error = block.error or (KeyboardInterrupt() if group.subgroup(KeyboardInterrupt) else None)
        except trio.Cancelled as cancelled:
            block.error = block.error or cancelled
    block.finish(watchdog.signal)


@protected
class _Block:
    """The user's `async with` block, and the ways in which it can end."""

    error: BaseException | None = None
    _sessions: Sessions | None = None

    def __init__(self, rig: Rig, grace: float) -> None:
        self.scope = trio.CancelScope()
        self._rig, self._grace = rig, grace
        self._stopped = trio.Event()
        self._leaving = trio.Event()
        self._interrupted = False
        self._failures: dict[str, list[Exception]] = {}

    def begin(self, nursery: trio.Nursery, services: Services) -> tuple[Sessions, ManagedModels]:
        self._models = ManagedModels(self._rig, nursery, self.keyboard_interrupt)
        self._sessions = Sessions(nursery, services)
        nursery.start_soon(self._attend, self._sessions, name="looprig runtime")
        return self._sessions, self._models

    def interrupt(self) -> None:
        """The latch comes first, so that a cancelled `ask` leaves its turn to be resumed."""
        if self._sessions is not None:
            self._sessions.latch(StopReason.SIGNAL, self._grace)
        self.scope.cancel()

    def keyboard_interrupt(self) -> None:
        """Ctrl-C landed in a tool or a model, and is meant for the program."""
        self._interrupted = True
        self.interrupt()

    def running(self) -> list[str]:
        return [*self._sessions.at_work(), *self._models.at_work()] if self._sessions else []

    async def _attend(self, sessions: Sessions) -> None:
        """In a task of its own, since Ctrl-C gets through any shield in the main task."""
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as renewal:
                if not probe.current():
                    renewal.start_soon(sessions.services.leases.keep_renewed)
                await self._leaving.wait()
                deadline = trio.current_time() + shutdown_bound(self._rig.limits) + self._grace
                self._failures = await sessions.join()
                renewal.cancel_scope.cancel()
            # Models close in what the sessions have left of the bound.
            left = max(deadline - trio.current_time(), _LEAST_TO_CLOSE_MODELS)
            await self._models.close(min(left, self._rig.limits.shutdown.session_resources))
        self.error = self.error or self._models.error
        self._stopped.set()

    async def leave(self) -> None:
        assert self._sessions is not None
        self._sessions.latch(StopReason.RUNTIME_CLOSED, self._grace)
        self._leaving.set()
        with trio.CancelScope(shield=True):  # bounded by the phases' deadlines
            await self._stopped.wait()
            await trio.lowlevel.checkpoint()  # whatever the last step cancelled gets to end
        if names := self.running():
            log.warning("the runtime has stopped, and Trio requires it to wait for: %s", ", ".join(names))

    def finish(self, signal: int | None) -> None:
        error = KeyboardInterrupt() if self._interrupted else self.error
        if signal is not None and (error is None or _is_cancellation(error) or _is_closing(error)):
            raise SystemExit(128 + signal)  # failures have been logged
        if self._failures:
            names = ", ".join(map(repr, list(self._failures)[:10]))
            errors = tuple(error for errors in self._failures.values() for error in errors)
            failure = failed_shutdown(f"session {names} did not stop cleanly", errors)
            if error is None or _is_cancellation(error):
                raise failure
            error.add_note(f"While leaving the runtime: {failure}")
        if error is not None:
            raise error


def _is_cancellation(error: BaseException) -> bool:
    return _consists_of(error, trio.Cancelled)


def _is_closing(error: BaseException) -> bool:
    """What the block's tasks may be told between the latch and their cancellation."""
    return _consists_of(error, (trio.Cancelled, SessionError, SessionStoppedError, TurnRejectedError))


def _consists_of(error: BaseException, kinds: Any) -> bool:
    return error.split(kinds)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)
