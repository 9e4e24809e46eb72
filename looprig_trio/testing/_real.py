"""Waits that end in real time: for a socket, a process, or a thread that is blocked out of the run's sight.

The run waits for them before it chooses, so that its choices are the same each time. But one may depend on a task that
is held back, as a query does on a row lock. So while anything else can move, the run's patience is short.
"""

import enum
import math
import os
import select
import socket
import stat
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext, suppress
from time import monotonic
from typing import Any
from weakref import WeakSet

import trio
from trio.lowlevel import Task

from .._jobs.jobs import current_job
from ._internals import SocketType, times_yielded
from ._patching import Patch, Run, callers_context, here
from ._tasks import Wait, current_process, frames_of

LONGEST_WAIT = 10
POLL_SECONDS = 0.0005
PATIENCE = 0.1
_PATIENCE_WITH_THREADS = 1  # long, so that a busy machine does not make a thread look blocked
_LONGEST_POLL = 1  # a deadline that is further off is not taken for a look at whether a process has ended

_OUTSIDERS = "the timing of threads that are not the run's"
_WAITS_FOR_IO = frozenset({"wait_readable", "wait_writable"})


class Else(enum.Enum):
    """What the run could do instead of waiting."""

    STEP = enum.auto()
    END_A_SLEEP = enum.auto()
    PASS_A_DEADLINE = enum.auto()


class RealWaits:
    """Decides how long one run waits in real time.

    It has `met` something whose timing is real, and `gave_work` to a thread that is not its own.
    """

    met = gave_work = False

    def __init__(self, could_not_try: Callable[[str], None], own_threads: Callable[[], Iterable[object]]) -> None:
        self._could_not_try, self._own_threads = could_not_try, own_threads
        self._loops_thread = threading.current_thread()
        self._began: dict[Hashable, float] = {}
        self._at_rest_since: float | None = None
        self.has_sent: WeakSet[socket.socket] = WeakSet()
        self.served: set[object] = set()  # the addresses at which the run's event loops accept connections
        self.children: dict[subprocess.Popen[Any], bool] = {}  # and whether a job started each

    @property
    def patience(self) -> float:
        return PATIENCE if self.met else _PATIENCE_WITH_THREADS

    def note_sockets(self) -> None:
        self.note("the timing of real sockets and pipes")

    def note_processes(self) -> None:
        self.note("the timing of real processes")

    def note(self, what: str) -> None:
        self.met = True
        self._could_not_try(what)

    def outsiders(self) -> list[threading.Thread]:
        """The threads that are not the run's, and might end one of its waits."""
        others = set(threading.enumerate()) - {self._loops_thread, *self._own_threads()}
        return [each for each in others if not (each.name.startswith("Trio ") or type(each) is threading._DummyThread)]

    def gives_work(self) -> None:
        self.gave_work = True
        self.note(_OUTSIDERS)

    def of_socket(self, fd: int) -> Wait:
        with suppress(OSError), socket.socket(fileno=os.dup(fd)) if inode_of_socket(fd) else nullcontext() as sock:
            if sock is not None and self.served & {sock.getsockname(), sock.getpeername()}:
                return Wait.BRIEF
        return Wait.CERTAIN

    def hang_up(self, sock: socket.socket) -> None:
        """End a connection, and let the other side finish with what it was sent. That could spill into the next run."""
        with suppress(OSError):
            is_external = self.of_socket(sock.fileno()) is Wait.CERTAIN
            sock.shutdown(socket.SHUT_WR)
            if is_external:
                poll = select.poll()
                poll.register(sock, select.POLLIN)
                poll.poll(PATIENCE * 1000)
            sock.shutdown(socket.SHUT_RDWR)

    def of_trio(self, tasks: Callable[[], Iterable[Task]]) -> Iterator[tuple[Hashable, Wait]]:
        """The waits of Trio's tasks for a socket or a pipe."""
        io = trio.lowlevel.current_statistics().io_statistics
        if sum(getattr(io, f"tasks_waiting{kind}", 0) for kind in ("", "_read", "_write")) > 1:  # one is Trio's own
            for task in tasks():
                frames = {frame.f_code.co_name: frame for frame in frames_of(task)[:6]}
                for name in frames.keys() & _WAITS_FOR_IO:
                    self.note_sockets()
                    file = frames[name].f_locals["fd"]
                    wait = self.of_socket(file if isinstance(file, int) else file.fileno())
                    yield (task, times_yielded(task)), Wait.BRIEF if "accept" in frames else wait

    def holds_up(self, waits: dict[Hashable, Wait], instead: Else, gap: float) -> bool:
        """Whether to go on waiting, where `gap` is the time until the next sleep or deadline ends."""
        now = monotonic()
        self._at_rest_since = self._at_rest_since or now
        rested = now - self._at_rest_since

        def youngest(kind: Wait) -> float:
            ages = (now - self._began.setdefault(key, now) for key, wait in waits.items() if wait is kind)
            return min(ages, default=math.inf)

        certain = youngest(Wait.CERTAIN)
        if certain < self.patience or (Wait.BRIEF in waits.values() and rested < POLL_SECONDS):
            return True
        if instead is Else.END_A_SLEEP and certain < LONGEST_WAIT and rested < min(gap, PATIENCE):
            return True
        if instead is Else.PASS_A_DEADLINE and rested < gap:
            if Wait.POSSIBLE in waits.values() and not self.met:
                self._could_not_try(_OUTSIDERS)
            if min(certain, youngest(Wait.POSSIBLE)) < (LONGEST_WAIT if self.met else _PATIENCE_WITH_THREADS):
                return True
            if gap <= _LONGEST_POLL and any(child.returncode is None for child in self.children):
                return True
        if certain < math.inf:
            self.note(f"other timings of a wait that took over {self.patience:g} s of real time")
        self.something_moves()
        return False

    def something_moves(self) -> None:
        self._at_rest_since = None

    def end_children(self) -> None:
        """End what the run's tools have left running. A server that the test has started is left to it."""
        for child, is_of_a_job in self.children.items():
            if is_of_a_job and child.poll() is None:
                child.kill()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(LONGEST_WAIT)


def inode_of_socket(fd: int) -> int | None:
    """What tells the socket with this file descriptor from a later one, or `None` if there is no such socket."""
    with suppress(OSError):
        return found.st_ino if stat.S_ISSOCK((found := os.fstat(fd)).st_mode) else None
    return None


def open_sockets() -> set[tuple[int, int]]:
    """The file descriptor and the inode of each."""
    return {(fd, inode) for fd in map(int, os.listdir("/dev/fd")) if (inode := inode_of_socket(fd)) is not None}


def _connect(run: Run, connect: Any, sock: socket.socket, address: object) -> Any:
    run.real.note_sockets()
    run.holdings.hold_socket(sock.fileno(), callers_context().get(current_process))
    return connect(sock, address)


def _send(run: Run, send: Any, sock: socket.socket, *args: Any) -> Any:
    if sock.family != socket.AF_UNIX or sock.getpeername():  # an event loop wakes itself through a nameless pair
        run.real.note_sockets()
        run.real.has_sent.add(sock)
        if here.thread is not None:
            here.thread.has_sent = True
        elif run.loop is not None:
            run.loop.expect_an_answer(sock)
    return send(sock, *args)


def _close(run: Run, close: Any, sock: socket.socket) -> None:
    if sock in run.real.has_sent:
        run.real.has_sent.remove(sock)
        run.real.hang_up(sock)
    close(sock)


async def _use_on_trio(run: Run, use: Any, sock: Any, wait: Any, *args: Any, **options: Any) -> Any:
    if wait is trio.lowlevel.wait_writable:
        run.real.note_sockets()
        run.real.has_sent.add(sock._sock)
    elif sock.fileno() >= 0:
        if args[0].__name__ == "accept":
            run.real.served.add(sock.getsockname())
        await wait(sock)  # even if the answer is in, so that a timeout or a cancellation can come first
    return await use(sock, wait, *args, **options)


def _spawn(run: Run, init: Any, child: subprocess.Popen[Any], *args: Any, **options: Any) -> None:
    run.real.note_processes()
    init(child, *args, **options)
    run.real.children[child] = callers_context().get(current_job) is not None


def _runs_a_process(run: Run, call: Any, *args: Any, **options: Any) -> Any:
    run.real.note_processes()
    return call(*args, **options)


def _uses_a_socket(run: Run, call: Any, *args: Any, **options: Any) -> Any:
    run.real.note_sockets()
    return call(*args, **options)


PATCHES = [
    *(Patch(os, name, _runs_a_process) for name in ("system", "fork", "posix_spawn", "posix_spawnp")),
    Patch(socket.socket, "sendto", _uses_a_socket),
    *(Patch(socket.socket, name, _connect) for name in ("connect", "connect_ex")),
    *(Patch(socket.socket, name, _send) for name in ("send", "sendall", "sendmsg")),
    Patch(socket.socket, "_real_close", _close),
    Patch(SocketType, "_nonblocking_helper", _use_on_trio),
    Patch(subprocess.Popen, "__init__", _spawn),
]
