"""What the processes of a run hold: locks, connections and pools. The end of a process frees them, as in production."""

import asyncio
import fcntl
import math
import os
import queue
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import trio

from . import _internals
from ._patching import Patch, Run, callers_context, for_real, here
from ._real import RealWaits, inode_of_socket
from ._tasks import Kind, current_process
from ._threads import attempt_for


class Holdings:
    """For each thing that a process holds, which process that is, and how to free it."""

    def __init__(self, real: RealWaits, could_not_try: Callable[[str], None]) -> None:
        self._real, self._could_not_try = real, could_not_try
        self.held: dict[Any, tuple[object, Callable[[], object]]] = {}
        self.freed: set[object] = set()  # the processes that have ended
        self._shares: Counter[tuple[Any, object]] = Counter()  # by lock and process
        self._users: dict[object, object] = {}  # the living process that last used each lock

    def hold(self, thing: object, free: Callable[[], object]) -> None:
        if (process := _callers_process()) is None:
            self.held.pop(thing, None)
        else:
            self.held[thing] = process, free

    def uses(self, lock: object, process: object) -> None:
        if process is not None and self._users.setdefault(lock, process) is not process:
            self._could_not_try("replicas with a lock each: they share the one that make() built")

    def share(self, lock: Any, process: object, change: int) -> None:
        """Count what a process has taken of a semaphore, or of a lock that knows no owner."""

        def free() -> None:
            with suppress(RuntimeError, ValueError):  # another has released it
                for _ in range(self._shares.pop((lock, process))):
                    lock.release()

        if process is not None:
            self.uses(lock, process)
            self._shares[lock, process] += change
            self.held[lock, process] = process, free

    def hold_in_this_thread(self, thing: object, free: Callable[[], object]) -> None:
        """Note a thing that only the calling thread may free."""
        thread = here.thread
        self.hold(thing, lambda: free() if thread is None or thread.is_done else thread.errands.append(free))

    def hold_thread_lock(self, lock: Any, *, is_the_users: bool) -> None:
        if is_the_users:
            self.uses(lock, _callers_process())
        self.hold_in_this_thread(lock, partial(_release, lock))

    def hold_socket(self, fd: int, process: object) -> None:
        if process is not None and (inode := inode_of_socket(fd)) is not None:
            self.held[fd, inode] = process, partial(self.hang_up, fd, inode)

    def hang_up(self, fd: int, inode: int) -> None:
        if inode_of_socket(fd) == inode:  # or the number has gone to another
            with socket.socket(fileno=os.dup(fd)) as sock:
                self._real.hang_up(sock)

    def free(self, process: object, frames: Iterable[FrameType] = ()) -> None:
        """Free all that `process` holds. `frames` are those that its threads were in."""
        self.freed.add(process)
        self._users = {lock: user for lock, user in self._users.items() if user is not process}
        for frame in frames:  # or a dead thread would take the next `notify`
            if frame.f_code is threading.Condition.wait.__code__:
                with suppress(KeyError, ValueError):
                    frame.f_locals["self"]._waiters.remove(frame.f_locals["waiter"])
        with for_real():
            for thing, (holder, free) in list(self.held.items()):
                if holder is process:
                    del self.held[thing]
                    free()

    def free_all(self) -> None:
        for process in {holder for holder, _ in self.held.values()}:
            self.free(process)


def _callers_process() -> object:
    return callers_context().get(current_process)


def _release(lock: Any) -> None:
    with suppress(RuntimeError):  # until it is not locked, or not by this thread
        while True:
            lock.release()


def _take_trios_lock(run: Run, acquire: Any, lock: Any) -> None:
    task = trio.lowlevel.current_task()  # which may get the lock later, from its queue
    run.holdings.uses(lock, _callers_process())
    run.holdings.hold((lock, task), partial(_internals.release_for, lock, task))
    acquire(lock)


def _borrow(run: Run, acquire: Any, limiter: trio.CapacityLimiter, borrower: object) -> None:
    def free() -> None:
        if borrower in limiter.statistics().borrowers:
            limiter.release_on_behalf_of(borrower)

    run.holdings.hold((limiter, borrower), free)
    acquire(limiter, borrower)


def _take_a_share(run: Run, acquire: Any, semaphore: Any, *args: Any, **options: Any) -> Any:
    if (got := acquire(semaphore, *args, **options)) is not False:
        run.holdings.share(semaphore, _callers_process(), 1)
    return got


async def _wait_for_a_share(run: Run, acquire: Any, lock: Any) -> Any:
    def stop_waiting() -> None:  # so that the lock passes on what it has promised to a dead task
        with suppress(asyncio.CancelledError):
            waiting.throw(asyncio.CancelledError())

    run.holdings.hold(waiting := acquire(lock), stop_waiting)
    try:
        await waiting
    finally:
        run.holdings.held.pop(waiting, None)
    run.holdings.share(lock, _callers_process(), 1)
    return True


def _give_back(run: Run, release: Any, lock: Any, *args: Any, **options: Any) -> None:
    if _callers_process() in run.holdings.freed:  # it is being unwound, and its end has given back its share
        return
    if isinstance(lock, trio.Semaphore) and (heir := _internals.next_in_line(lock)) is not None:
        run.holdings.share(lock, heir.context.get(current_process), 1)
    release(lock, *args, **options)
    run.holdings.share(lock, _callers_process(), -1)


def _loop_of(run: Run, _: object, lock: object) -> asyncio.AbstractEventLoop:
    return asyncio.events.get_running_loop()  # so that a lock in a global is not bound to the first run's loop


class _Workers(dict[threading.Thread, None]):
    """Stands in for a pool's set of threads, so that `shutdown` joins them in the same order in each run."""

    add = dict.setdefault


def _submit(run: Run, submit: Any, pool: Any, /, *args: Any, **options: Any) -> Any:
    """Give the pool a new set of threads for each process that uses it, until that or the run ends."""
    holder, put_back = run.holdings.held.get(pool, (None, None))
    if put_back is None or holder is not _callers_process():
        new = {"_threads": _Workers(), "_work_queue": queue.SimpleQueue(), "_idle_semaphore": threading.Semaphore(0)}
        put_back = put_back or partial(vars(pool).update, {name: getattr(pool, name) for name in new})
        run.holdings.held[pool] = _callers_process(), put_back
        vars(pool).update(new)
    return submit(pool, *args, **options)


def _flock(run: Run, flock: Any, file: Any, operation: int) -> None:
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


PATCHES = [
    Patch(_internals.TrioLock, "acquire_nowait", _take_trios_lock),
    Patch(trio.CapacityLimiter, "acquire_on_behalf_of_nowait", _borrow),
    Patch(trio.Semaphore, "acquire_nowait", _take_a_share),
    *(Patch(threading.Semaphore, name, _take_a_share) for name in ("acquire", "__enter__")),
    *(Patch(lock, "acquire", _wait_for_a_share) for lock in (asyncio.Lock, asyncio.Semaphore)),
    *(
        Patch(lock, "release", _give_back)
        for lock in (trio.Semaphore, asyncio.Lock, asyncio.Semaphore, threading.Semaphore, threading.BoundedSemaphore)
    ),
    Patch(asyncio.mixins._LoopBoundMixin, "_get_loop", _loop_of),
    Patch(ThreadPoolExecutor, "submit", _submit),
    Patch(fcntl, "flock", _flock),
]
