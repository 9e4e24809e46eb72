"""`open_runtime`: everything between entering and leaving the block."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import trio

from .._base import probe as _probe
from .._base.kinds import StopReason
from .._rig.definitions import Rig, need, takes_one_argument
from .._rig.limits import check_seconds, shutdown_bound
from .._session.handle import failed_shutdown
from ..errors import SessionError, SessionStoppedError, TurnRejectedError
from ..protocols._store import Store
from ..stores._open import open_store
from .runtime import Runtime, random_id
from .signals import Watchdog

log = logging.getLogger("looprig_trio")


@asynccontextmanager
async def open_runtime(
    rig: Rig,
    *,
    store: str | os.PathLike[str] | Store,
    deps: Callable[[str], Awaitable[Any] | Any] | None = None,
    grace: float = 0,
    lease_ttl: float = 15,
    idle_timeout: float | None = None,
    handle_signals: bool = False,
    ids: Callable[[], object] = random_id,
) -> AsyncIterator[Runtime]:
    """Host a rig's sessions for the length of an `async with` block. Leaving it shuts them all down.

    - `store`: the path of a SQLite file, a `postgresql://` URL, or an object such as `MemoryStore()`.
    - `deps`: builds `ctx.deps` from a session's id, each time that the session opens.
    - `grace`: seconds that running tools get when the block is left.
    - `lease_ttl`: seconds after which a runtime that has gone silent loses its sessions.
    - `idle_timeout`: seconds after which a session that nobody uses is shut down.
    - `handle_signals`: SIGINT or SIGTERM shuts down in order, and ends the process within the bound.
    - `ids`: mints the ids of sessions, inputs, children and runs. They must never repeat.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("looprig-trio runs on Trio, not asyncio: start the program with trio.run(main)")
    need(isinstance(rig, Rig), "rig", f"must be a Rig, such as Rig(Loop(...)); got {rig!r}")
    need(deps is None or takes_one_argument(deps), "deps", "must be a function of the session's id")
    need(callable(ids), "ids", "must be a function")
    check_seconds("grace", grace, zero=True)
    check_seconds("lease_ttl", lease_ttl)
    if idle_timeout is not None:
        check_seconds("idle_timeout", idle_timeout)

    block = _Block(grace)
    watchdog = Watchdog(shutdown_bound(rig.limits) + grace, block.interrupt, block.running)
    async with AsyncExitStack() as outer:
        if handle_signals:
            outer.enter_context(watchdog.watching())
        for model in _managed_models(rig):
            await outer.enter_async_context(model)
        opened = await outer.enter_async_context(open_store(store, rig.limits.store_timeout))
        try:
            async with trio.open_nursery() as nursery:
                block.runtime = Runtime(
                    nursery,
                    rig,
                    _probe.substitute("store", opened),
                    deps=deps,
                    ids=ids,
                    lease_ttl=lease_ttl,
                    idle_timeout=idle_timeout,
                    on_keyboard_interrupt=block.keyboard_interrupt,
                )
                nursery.start_soon(block.attend, block.runtime, name="looprig runtime")
                try:
                    with block.scope:
                        yield block.runtime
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


def _managed_models(rig: Rig) -> list[AbstractAsyncContextManager[object]]:
    models = {id(model): model for user in (*rig.loops, *rig.hustles) if (model := getattr(user, "model", None))}
    return [model for model in models.values() if isinstance(model, AbstractAsyncContextManager)]


class _Block:
    """The user's `async with` block, and the ways in which it can end."""

    runtime: Runtime | None = None
    error: BaseException | None = None

    def __init__(self, grace: float) -> None:
        self.scope = trio.CancelScope()
        self._grace = grace
        self._stopped = trio.Event()
        self._leaving = trio.Event()
        self._interrupted = False
        self._failures: dict[str, list[Exception]] = {}

    def interrupt(self) -> None:
        """The latch comes first, so that a cancelled `ask` leaves its turn to be resumed."""
        if self.runtime is not None:
            self.runtime._latch(StopReason.SIGNAL, self._grace)
        self.scope.cancel()

    def keyboard_interrupt(self) -> None:
        """Ctrl-C landed in a tool or a model, and is meant for the program."""
        self._interrupted = True
        self.interrupt()

    def running(self) -> list[str]:
        return self.runtime._running() if self.runtime else []

    @trio.lowlevel.enable_ki_protection
    async def attend(self, runtime: Runtime) -> None:
        """In a task of its own, since Ctrl-C gets through any shield in the main task."""
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as renewal:
                if not _probe.exploring():
                    renewal.start_soon(runtime._services.leases.keep_renewed)
                await self._leaving.wait()
                self._failures = await runtime._join()
                renewal.cancel_scope.cancel()
        self._stopped.set()

    @trio.lowlevel.enable_ki_protection
    async def leave(self) -> None:
        assert self.runtime is not None
        self.runtime._latch(StopReason.RUNTIME_CLOSED, self._grace)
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
