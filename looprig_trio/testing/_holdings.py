"""What the processes of a run hold: locks, connections and pools. The end of a process frees them, as in production."""

import asyncio
import fcntl
import math
import os
import queue
import socket
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import trio

from . import _internals
from ._patching import Patch, callers_context, for_real, here
from ._real import inode_of_socket
from ._tasks import Kind, current_process
from ._threads import attempt_for

if TYPE_CHECKING:
    from ._choices import ChoosingRun


class Holdings:
    """For each thing that a process has taken, which process had it last, and how to free it."""

    def __init__(self) -> None:
        self._held: dict[Any, tuple[object, Callable[[], object]]] = {}
        self.cursors: dict[sqlite3.Connection, weakref.WeakSet[sqlite3.Cursor]] = {}
        self.sqlite_calls = 0  # that have ended, and so may have freed a lock

    def hold(self, thing: object, free: Callable[[], object], *, keep_first: bool = False) -> None:
        if (process := callers_context().get(current_process)) is None:
            self._held.pop(thing, None)
        else:
            self._held[thing] = process, self._held[thing][1] if keep_first and thing in self._held else free

    def is_held(self, thing: object) -> bool:
        return thing in self._held

    def hold_in_this_thread(self, thing: object, free: Callable[[], object]) -> None:
        """Note a thing that only the calling thread may free."""
        thread = here.thread
        self.hold(thing, lambda: free() if thread is None or thread.is_done else thread.errands.append(free))

    def hold_thread_lock(self, lock: Any) -> None:
        self.hold_in_this_thread(lock, partial(_release, lock))

    def hold_socket(self, fd: int, process: object) -> None:
        if process is not None and (inode := inode_of_socket(fd)) is not None:
            self._held[fd, inode] = process, partial(_hang_up, fd, inode)

    def free(self, process: object, frames: Iterable[FrameType] = ()) -> None:
        """Free all that `process` holds. `frames` are those that its threads were in."""
        with for_real():
            for thing, (holder, free) in list(self._held.items()):
                if holder is process:
                    del self._held[thing]
                    free()
            for frame in frames:  # or a dead thread would take the next `notify`
                if frame.f_code is threading.Condition.wait.__code__:
                    with suppress(KeyError, ValueError):
                        frame.f_locals["self"]._waiters.remove(frame.f_locals["waiter"])
        self.sqlite_calls += 1

    def free_all(self) -> None:
        for process in {holder for holder, _ in self._held.values()}:
            self.free(process)


def _release(lock: Any) -> None:
    with suppress(RuntimeError):  # until it is not locked, or not by this thread
        while True:
            lock.release()


def _hang_up(fd: int, inode: int) -> None:
    if inode_of_socket(fd) == inode:  # or the number has gone to another
        with suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
            sock.shutdown(socket.SHUT_RDWR)


def _takes(reset: Callable[[Any], Callable[[], object]]) -> Callable[..., Any]:
    """Make the replacement of an `acquire`. `reset(lock)` gives the function that puts the lock back as it is now."""

    def acquire(run: "ChoosingRun", original: Any, lock: Any, *args: Any, **options: Any) -> Any:
        run.holdings.hold(lock, reset(lock), keep_first=True)
        return original(lock, *args, **options)

    return acquire


def _reset_count(semaphore: Any) -> Callable[[], object]:
    return partial(setattr, semaphore, "_value", semaphore._value)


def _reset_on_asyncio(lock: Any) -> Callable[[], object]:
    state = {"_locked": False} if isinstance(lock, asyncio.Lock) else {"_value": lock._value}

    def reset() -> None:
        vars(lock).update(state)
        for waiter in [waiter for waiter in lock._waiters or () if waiter.done()]:  # those of the dead are cancelled
            lock._waiters.remove(waiter)

    return reset


def _loop_of(run: "ChoosingRun", _: object, lock: object) -> asyncio.AbstractEventLoop:
    return asyncio.events.get_running_loop()  # so that a lock in a global is not bound to the first run's loop


def _submit(run: "ChoosingRun", submit: Any, pool: Any, /, *args: Any, **options: Any) -> Any:
    """Give the pool a new set of threads, until the process or the run ends."""
    if not run.holdings.is_held(pool):
        new = {"_threads": set(), "_work_queue": queue.SimpleQueue(), "_idle_semaphore": threading.Semaphore(0)}
        put_back = partial(vars(pool).update, {name: getattr(pool, name) for name in new})
        run.holdings._held[pool] = callers_context().get(current_process), put_back
        vars(pool).update(new)
    return submit(pool, *args, **options)


def _flock(run: "ChoosingRun", flock: Any, file: Any, operation: int) -> None:
    fd = file if isinstance(file, int) else file.fileno()
    inode = os.fstat(fd).st_ino

    def take() -> bool:
        with suppress(BlockingIOError):
            flock(fd, operation | fcntl.LOCK_NB)
            return True
        return False

    def free() -> None:
        with suppress(OSError):
            if os.fstat(fd).st_ino == inode:  # or the number has gone to another file
                flock(fd, fcntl.LOCK_UN)

    def is_free() -> bool:
        if taken := take():
            free()
        return taken

    if operation & (fcntl.LOCK_NB | fcntl.LOCK_UN):
        flock(fd, operation)
    else:
        attempt_for(run, math.inf, take, is_free, Kind.DEADLINE)
    run.holdings.hold((fd, inode), free)


def _use_sqlite(run: "ChoosingRun", method: Any, owner: Any, /, *args: Any, **options: Any) -> Any:
    holdings, connection = run.holdings, owner.connection if isinstance(owner, sqlite3.Cursor) else owner
    cursors = holdings.cursors.setdefault(connection, weakref.WeakSet())
    holdings.hold_in_this_thread(connection, partial(_roll_back, connection, cursors))
    if len(holdings.cursors) == 1 or "busy_timeout" in str(args[:1]).lower():
        result = method(owner, *args, **options)
    else:
        result = _wait_out_busy(run, connection, method, owner, *args, **options)
    holdings.sqlite_calls += 1
    if isinstance(result, sqlite3.Cursor):
        cursors.add(result)
    return result


def _wait_out_busy(run: "ChoosingRun", connection: sqlite3.Connection, method: Any, *args: Any, **options: Any) -> Any:
    """Call `method`, and wait for a lock on the run's clock. In real time, its holder could not move meanwhile."""
    if method.__name__ == "executemany":  # an attempt would use up an iterator
        args = (*args[:2], *map(list, args[2:]))
    results: list[Any] = []
    calls = 0

    def attempt() -> bool:
        nonlocal calls
        with for_real():
            sqlite3.Cursor(connection).execute("pragma busy_timeout = 0")
            try:
                results.append(method(*args, **options))
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or run.current_time() >= deadline:
                    raise
            finally:
                sqlite3.Cursor(connection).execute(f"pragma busy_timeout = {milliseconds}")
        calls = run.holdings.sqlite_calls
        return bool(results)

    with for_real():
        [milliseconds] = sqlite3.Cursor(connection).execute("pragma busy_timeout").fetchone()
    deadline = run.current_time() + milliseconds / 1000
    while not results:  # until the last attempt raises
        attempt_for(run, milliseconds / 1000, attempt, lambda: run.holdings.sqlite_calls != calls, Kind.DEADLINE)
    return results[0]


def _leave_sqlite(run: "ChoosingRun", leave: Any, connection: sqlite3.Connection, *error: object) -> Any:
    if error[0] is None and connection.in_transaction:
        try:
            connection.commit()  # here, since `__exit__` would not wait for a lock, and rolls back
        except BaseException:
            connection.rollback()
            raise
    return _free_sqlite(run, leave, connection, *error)


def _free_sqlite(run: "ChoosingRun", method: Any, *args: Any) -> Any:
    run.holdings.sqlite_calls += 1
    return method(*args)


def _roll_back(connection: sqlite3.Connection, cursors: Iterable[sqlite3.Cursor]) -> None:
    with suppress(sqlite3.Error):  # it may be closed
        for cursor in list(cursors):  # one with rows left holds a lock too
            if cursor.description is not None:
                with suppress(sqlite3.ProgrammingError):
                    cursor.execute("")
        connection.rollback()


_STATEMENTS = "execute", "executemany", "executescript"

PATCHES = [
    *(Patch(owner, name, _takes(reset)) for owner, name, reset in _internals.TRIOS_LOCKS),
    *(Patch(lock, "acquire", _takes(_reset_on_asyncio)) for lock in (asyncio.Lock, asyncio.Semaphore)),
    Patch(trio.Semaphore, "acquire_nowait", _takes(_reset_count)),
    *(Patch(threading.Semaphore, name, _takes(_reset_count)) for name in ("acquire", "__enter__")),
    Patch(asyncio.mixins._LoopBoundMixin, "_get_loop", _loop_of),
    Patch(ThreadPoolExecutor, "submit", _submit),
    Patch(fcntl, "flock", _flock),
    *(Patch(sqlite3.Cursor, name, _use_sqlite) for name in _STATEMENTS),
    *(Patch(sqlite3.Connection, name, _use_sqlite) for name in (*_STATEMENTS, "commit")),
    *(Patch(sqlite3.Connection, name, _free_sqlite) for name in ("rollback", "close")),
    Patch(sqlite3.Connection, "__exit__", _leave_sqlite),
]
