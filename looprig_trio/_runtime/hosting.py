"""`open_runtime`: everything between entering and leaving the block."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

import attrs
import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind, StopReason
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.logs import log
from .._base.world import World, new_world, random_id
from .._jobs.instruments import METHODS, combined
from .._jobs.jobs import Jobs
from .._jobs.threads import Threads
from .._journal.journals import Journals
from .._journal.leases import RENEWALS_PER_TTL, Leases
from .._rig.definitions import Rig, need, takes_one_argument
from .._rig.limits import check_seconds, shutdown_bound
from .._session.checks import Checks
from .._session.handle import failed_shutdown
from .._session.services import Services
from ..errors import DefinitionError, SessionError, SessionStoppedError, TurnRejectedError, find
from ..protocols import Store
from ..stores._open import open_store
from .client import LEASE_TTL
from .failover import keep_journals_whole
from .models import ManagedModels
from .recovery import keep_recovering
from .router import Router
from .runtime import Runtime
from .sessions import Sessions
from .signals import SIGNAL_GRACE, Watchdog, is_sigterm_handled
from .watcher import Reactions, StoreWatcher

_LEAST_TO_CLOSE_MODELS = 0.1


@protected
class _Protected(AbstractAsyncContextManager[Runtime]):
    """Keeps Ctrl-C out of contextlib's frames, where it would skip what follows `yield`, and leave sessions running."""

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
    grace: float | None = None,
    lease_ttl: float = LEASE_TTL,
    idle_timeout: float | None = None,
    max_sessions: int | None = None,
    handle_signals: bool = False,
    ids: Callable[[], object] = random_id,
    recover_every: float | None = None,
    instruments: Iterable[object] = (),
    on_stragglers: Callable[[list[str]], object] | None = None,
) -> AbstractAsyncContextManager[Runtime]:
    """Host a rig's sessions for the length of an `async with` block. Leaving it shuts them all down.

    - `store`: the path of a SQLite file, a `postgresql://` URL, or an object such as `MemoryStore()`.
    - `deps`: builds `ctx.deps` from a session's id, each time that the session opens.
    - `grace`: seconds that running tools get when the block is left. By default that is 5 after a signal, or if the
      program has a handler for SIGTERM, as under uvicorn; and otherwise 0.
    - `lease_ttl`: the longest outage or freeze, in seconds, that costs nothing. A runtime that stays silent for a fifth
      longer loses its sessions.
    - `idle_timeout`: seconds after which a session that nobody uses is shut down.
    - `max_sessions`: with so many live, idle ones are shut down to make room, and recovery takes no more.
    - `handle_signals`: SIGINT or SIGTERM shuts down in order, and ends the process within the bound.
    - `ids`: mints the ids of sessions, inputs, children and runs. They must never repeat.
    - `recover_every`: seconds between looks for sessions that are due and have no owner, which are then restored.
    - `instruments`: observers, with any of the methods of `protocols.Instrument`.
    - `on_stragglers`: gets, in place of the log, the names of what still runs once leaving has stopped all else.

    Entering raises `DefinitionError` for a bad option, and `StoreError` if the store cannot be opened. Leaving
    cannot be cancelled. It raises one `SessionError` for the failures of teardown that no caller has received.
    """
    options = _Options(
        rig, deps, grace, lease_ttl, idle_timeout, max_sessions, ids, recover_every, tuple(instruments), on_stragglers
    )
    return _Protected(_host(options, store, handle_signals))


@attrs.frozen
class _Options:
    rig: Rig
    deps: Callable[[str], Any] | None
    grace: float | None
    lease_ttl: float
    idle_timeout: float | None
    max_sessions: int | None
    ids: Callable[[], object]
    recover_every: float | None
    instruments: tuple[object, ...]
    on_stragglers: Callable[[list[str]], object] | None

    def check(self) -> None:
        if not isinstance(self.rig, Rig):
            raise DefinitionError("rig", f"must be a Rig, such as Rig(Loop(...)); got {self.rig!r}")
        need(self.deps is None or takes_one_argument(self.deps), "deps", "must be a function of the session's id")
        need(callable(self.ids), "ids", "must be a function")
        if self.grace is not None:
            check_seconds("grace", self.grace, zero=True)
        most = self.max_sessions
        need(most is None or (type(most) is int and most > 0), "max_sessions", f"must be 1 or more; got {most!r}")
        check_seconds("lease_ttl", self.lease_ttl)
        for name in "idle_timeout", "recover_every":
            if getattr(self, name) is not None:
                check_seconds(name, getattr(self, name))
        for each in self.instruments:
            observes = any(hasattr(each, name) for name in METHODS) and not isinstance(each, type)
            need(observes, "instruments", f"must be objects with methods of protocols.Instrument; got {each!r:.200}")


@asynccontextmanager
async def _host(
    options: _Options, store: str | os.PathLike[str] | Store, handle_signals: bool
) -> AsyncIterator[Runtime]:
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("open_runtime runs on Trio, not asyncio: use trio.run(main), or lr.aio.open_runtime")
    options.check()
    await trio.lowlevel.checkpoint()
    limits, block = options.rig.limits, _Block(options)
    watchdog = Watchdog(shutdown_bound(limits) + block.grace(signalled=True), block.interrupt, block.running)
    async with AsyncExitStack() as outer:
        if handle_signals:
            outer.enter_context(watchdog.watching())
        world = new_world.get()()
        if world.probe:  # before a database's thread can race with the explorer's clock
            world.probe.check_store(store)
        opened = await outer.enter_async_context(open_store(store, limits.store_timeout))
        try:
            async with trio.open_nursery() as nursery:
                runtime = block.begin(nursery, opened, world)
                try:
                    await block.open_models()
                    with block.scope:
                        yield runtime
                except BaseException as error:
                    block.error = error  # raised below, so that our nursery does not wrap it in a group
                await block.leave(options.on_stragglers or _warn_of)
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

    def __init__(self, options: _Options) -> None:
        self.scope = trio.CancelScope()
        self._options, self._rig = options, options.rig
        self._recovering = trio.CancelScope(shield=True)
        self._stopped = trio.Event()
        self._leaving = trio.Event()
        self._interrupted = False
        self._failures: dict[str, list[Exception]] = {}

    def begin(self, nursery: trio.Nursery, store: Store, world: World) -> Runtime:
        options, rig = self._options, self._rig
        store = world.probe.store(store) if world.probe else store
        journals = Journals(store, rig.limits.store_timeout, options.lease_ttl, world)
        leases = Leases(journals, options.lease_ttl)
        ids = world.new_id if options.ids is random_id else options.ids
        self._jobs = Jobs(nursery, self.keyboard_interrupt, self._failed)
        self._models = ManagedModels(rig, self._jobs)
        watcher = self._watcher = StoreWatcher(journals, leases, options.lease_ttl)
        services = Services(
            rig=rig,
            world=world,
            journals=journals,
            leases=leases,
            checks=Checks(rig.limits, world, ids, combined(options.instruments), rig),
            jobs=self._jobs,
            threads=Threads(rig.limits.tool_threads),
            deps=options.deps,
            instruments=options.instruments,
            idle_timeout=options.idle_timeout,
            on_open=watcher.attach,
        )
        sessions = self._sessions = Sessions(nursery, services, watcher.detach, options.max_sessions)
        router = Router(journals, services.checks, watcher, sessions)
        watcher.start(nursery, Reactions(sessions.has_mail, router.resume_for_readers))
        nursery.start_soon(self._attend, sessions, name="looprig runtime")
        return Runtime(sessions, router)

    async def open_models(self) -> None:
        await self._models.open()
        if self._options.recover_every is not None:  # only now, since a restored turn needs its model
            self._jobs.nursery.start_soon(self._recover, self._options.recover_every, name="looprig recovery")

    async def _recover(self, every: float) -> None:
        assert self._sessions is not None
        with self._recovering:
            await keep_recovering(self._sessions, every)

    def grace(self, *, signalled: bool) -> float:
        if self._options.grace is not None:
            return self._options.grace
        return SIGNAL_GRACE if signalled else 0

    def interrupt(self) -> None:
        """End the block for a signal. The latch is first, so that a cancelled `ask` leaves its turn to be resumed."""
        if self._sessions is not None:
            self._sessions.latch(StopReason.SIGNAL, self.grace(signalled=True))
        self.scope.cancel()

    def keyboard_interrupt(self) -> None:
        """End the block for a Ctrl-C that landed in a tool or a model, and is meant for the program."""
        self._interrupted = True
        self.interrupt()

    def _failed(self, error: Exception) -> None:
        """End the block for a bug in one of the runtime's own jobs."""
        self.error = self.error or error
        self.scope.cancel()

    def running(self) -> list[str]:
        return [*self._sessions.at_work(), *self._models.at_work()] if self._sessions else []

    async def _attend(self, sessions: Sessions) -> None:
        """Renew leases, and close all once the block is left. Not in the main task, where Ctrl-C passes any shield."""
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as renewal:
                renewal.start_soon(sessions.services.leases.keep_renewed)
                renewal.start_soon(keep_journals_whole, sessions, self._options.lease_ttl / RENEWALS_PER_TTL)
                await self._leaving.wait()
                deadline = trio.current_time() + shutdown_bound(self._rig.limits) + self.grace(signalled=True)
                self._recovering.cancel()
                self._jobs.cancel(Phase.LOOP_DRAIN)  # input hooks
                self._failures = await sessions.join()
                self._watcher.close(SessionError(SessionErrorKind.SESSION_CLOSING, "the runtime is closing"))
                renewal.cancel_scope.cancel()
            # Models close in what the sessions have left of the bound.
            left = max(deadline - trio.current_time(), _LEAST_TO_CLOSE_MODELS)
            await self._models.close(min(left, self._rig.limits.shutdown.session_resources))
        self.error = self.error or self._models.error
        self._stopped.set()

    async def leave(self, on_stragglers: Callable[[list[str]], object]) -> None:
        assert self._sessions is not None
        # A server that takes SIGTERM itself passes it on by leaving the block, and does not say why.
        signalled = is_sigterm_handled() or find(self.error, KeyboardInterrupt) is not None
        self._sessions.latch(StopReason.RUNTIME_CLOSED, self.grace(signalled=signalled))
        self._leaving.set()
        with trio.CancelScope(shield=True):  # bounded by the phases' deadlines
            await self._stopped.wait()
            await trio.lowlevel.checkpoint()  # whatever the last step cancelled gets to end
        if names := self.running():
            on_stragglers(names)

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


def _warn_of(stragglers: list[str]) -> None:
    log.warning("the runtime has stopped, and Trio requires it to wait for: %s", ", ".join(stragglers))


def _is_cancellation(error: BaseException) -> bool:
    return _consists_of(error, trio.Cancelled)


def _is_closing(error: BaseException) -> bool:
    """Whether an error is only what the block's tasks may be told between the latch and their cancellation."""
    return _consists_of(error, (trio.Cancelled, SessionError, SessionStoppedError, TurnRejectedError))


def _consists_of(error: BaseException, kinds: Any) -> bool:
    return error.split(kinds)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, kinds)
