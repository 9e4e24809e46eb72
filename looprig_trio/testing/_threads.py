"""The threads of a run. They are real, but take turns: one runs only while the run waits for it to stop again.

A thread stops before each line of the user's own code, and wherever it would block on a lock, a queue or a sleep. One
that blocks anywhere else, as on a socket, is `away`, and the run may go on without it.
"""

import _thread
import builtins
import io
import math
import queue
import selectors
import socket
import socketserver
import sys
import threading
from collections import Counter
from collections.abc import Callable
from itertools import islice
from time import monotonic, sleep
from types import FrameType
from typing import Any

import outcome

from ._internals import Abandoned, ThreadCache
from ._patching import CALLER, Patch, Run, callers_context, for_real, here
from ._real import LONGEST_WAIT, PATIENCE, POLL_SECONDS, open_sockets
from ._tasks import (
    Kind,
    Place,
    Strand,
    Timer,
    Wait,
    at,
    current_process,
    frames_from,
    frames_of_thread,
    in_own_code,
    package_of,
    running_frames,
    users_place,
)

_STOPS_AT_A_LINE = 3  # or a long loop would use up a run's choices
_LINES_WITHOUT_A_STOP = 1000  # so that a loop that only watches a flag lets others set it
_MOST_STEPS_WHILE_BLOCKED = 100_000

_RUNS_A_CALL = "worker_fn", "_WorkItem.run"  # in the threads of Trio and of an executor
_TIMES_ABANDONED = 20

_acquire_for_real = _thread.LockType.acquire


class TurnTakingThread(Strand):
    """A thread that was started in a run. `errands` are calls that only this thread may make, such as a rollback."""

    is_doomed = has_sent = _is_busy = False
    alarm: Timer | None = None
    error: BaseException | None = None

    def __init__(self, run: Run, thread: threading.Thread) -> None:
        super().__init__("a thread", callers_context(), here.thread or run.stepping)
        self._run, self.thread = run, thread
        self._turn, self._stopped = _thread.allocate_lock(), _thread.allocate_lock()
        _acquire_for_real(self._turn)
        _acquire_for_real(self._stopped)
        self._until: Callable[[], object] | None = None
        self._passes: Counter[Place] = Counter()
        self._lines = self._line_with_a_file = self._abandoned = 0
        self._sockets: set[tuple[int, int]] = set()  # that were open before its step
        self._last: Place | None = None
        self.errands: list[Callable[[], object]] = []

    @property
    def is_ready(self) -> bool:
        if self.away or self.is_done:
            return False
        is_due = self.alarm is not None and self.alarm.deadline <= self._run.current_time()
        return self._until is None or is_due or self.is_doomed or bool(self._until())

    @property
    def is_idle(self) -> bool:
        if self.away or self.is_ready or (self.alarm is not None and self.alarm.kind is Kind.SLEEP) or self._is_busy:
            return False
        return not any(in_own_code(frame) or frame.f_code.co_qualname.endswith(_RUNS_A_CALL) for frame in self.frames())

    @property
    def pending_alarm(self) -> Timer | None:
        alarm = self.alarm
        is_pending = alarm is not None and alarm.deadline > self._run.current_time() and not self.away
        return alarm if is_pending and (self._until is None or not self._until()) else None

    @property
    def real_wait(self) -> Wait | None:
        if self.away:
            return Wait.CERTAIN
        ends_by_itself = self.alarm is not None and (self.alarm.kind is Kind.SLEEP or not self._run.real.gave_work)
        return None if self.is_ready or self.is_idle or ends_by_itself else Wait.POSSIBLE

    def frames(self) -> list[FrameType]:
        return list(frames_of_thread(self.thread))

    def step(self) -> None:
        self.steps += 1
        self.away, self._sockets = True, open_sockets()
        self._turn.release()
        self.look(self._run.real.patience)

    def look(self, seconds: float = 0) -> None:
        """See whether a thread that is away has stopped, and have it do its errands."""
        if self.away and _acquire_for_real(self._stopped, True, seconds):
            self.away = False
            for fd, inode in open_sockets() - self._sockets:  # a library may have opened one in C
                self._run.real.note_sockets()
                if (fd, inode) not in self._run.holdings.held:
                    self._run.holdings.hold_socket(fd, self.context.get(current_process))
            if self.is_done and self._until is None:
                with for_real():
                    self.thread.join(LONGEST_WAIT)  # so that `is_alive` does not depend on real time
        if self.errands and not (self.away or self.is_done):
            self.step()

    def main(self, work: Callable[[], object]) -> None:
        _acquire_for_real(self._turn)
        here.run, here.thread = self._run, self
        try:
            if not self.is_doomed:
                if self._run.options.every_await:
                    sys.settrace(self._on_call)
                work()
        except (Abandoned, SystemExit):
            pass
        except BaseException as error:
            self.error = error
        finally:
            self.leave(goes_on=False)

    def leave(self, *, goes_on: bool) -> None:
        """Take the calling thread out of the run, because it ends or because it `goes_on` as part of the outside."""
        if here.thread is self:
            sys.settrace(None)
            here.run = here.thread = None
            self.is_done, self._until = True, bool if goes_on else None
            self._stopped.release()

    def wait(self, until: Callable[[], object] | None, seconds: float, kind: Kind) -> None:
        self._until, self._is_busy = until, kind in (Kind.FAULT, Kind.DEADLINE)  # in a call to SQLite, say
        self._passes.clear()
        if seconds < math.inf:
            self.alarm = self._run.timers.make(self._run.current_time() + seconds, self, kind)
        try:
            self._stop()
        finally:
            self._until = self.alarm = None

    def opens_a_file(self) -> None:
        """Stop before a line's second file, as between the reading and the writing of `save(load() + 1)`."""
        is_second, self._line_with_a_file = self._line_with_a_file == self._lines, self._lines
        if is_second and self._lines and self._last and self._passes[self._last] <= _STOPS_AT_A_LINE:
            self._passes[self._last] += 1
            self._stop()

    def _stop(self) -> None:
        while not self.is_doomed:
            self._stopped.release()
            _acquire_for_real(self._turn)
            if not self.errands:
                break
            with for_real():
                while self.errands:
                    self.errands.pop(0)()
        if self.is_doomed:
            self._abandoned += 1
            if self._abandoned > _TIMES_ABANDONED:  # it catches everything, and tries again
                self.leave(goes_on=True)
                _acquire_for_real(self._turn)
            raise Abandoned

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        return self._on_line if in_own_code(frame) and not _is_importing(frame) else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._lines += 1
            place = Place(frame.f_code, frame.f_lineno)
            # The thread's start was a stop already, and a comprehension counts as one line.
            is_next = self._last is not None and self._last.line != place.line
            self._last = place
            self._passes[place] += is_next
            if (is_next and self._passes[place] <= _STOPS_AT_A_LINE) or not self._lines % _LINES_WITHOUT_A_STOP:
                self._stop()
            elif is_next and self._passes[place] == _STOPS_AT_A_LINE + 1:
                name = frame.f_code.co_qualname.rpartition(".")[2]
                self._run.could_not_try(f"stopping a thread at a line of {name}() more than {_STOPS_AT_A_LINE} times")
        return self._on_line


def wait(run: Run, until: Callable[[], object], seconds: float, kind: Kind = Kind.TIMEOUT) -> None:
    """Block the calling thread until `until()` is true, or for `seconds` of the run's time."""
    if here.thread is not None:
        here.thread.wait(until, seconds, kind)
        return
    # This blocks the event loop, as it would in production. Only threads can move, and there is nobody to choose.
    deadline, patience_ends = run.current_time() + seconds, monotonic() + min(seconds, _patience(run, seconds, kind))
    for _ in range(_MOST_STEPS_WHILE_BLOCKED):
        threads = [each for each in run.living_strands() if isinstance(each, TurnTakingThread)]
        for thread in threads:
            thread.look()
        if until():
            return
        if ready := [thread for thread in threads if thread.is_ready]:
            if run.options.every_await and any(in_own_code(frame) for each in ready for frame in each.frames()):
                run.could_not_try(f"the order of threads while the loop is blocked{at(users_place(running_frames()))}")
            min(ready, key=lambda thread: thread.steps).step()
        elif monotonic() < patience_ends and _may_end_in_real_time(run, threads):
            sleep(POLL_SECONDS)
        elif (soonest := min([deadline, *(each.alarm.deadline for each in threads if each.alarm)])) < math.inf:
            run.pass_time(soonest)
            if soonest == deadline:
                return
        else:
            break
    run.fail("deadlock", f"deadlock: the event loop is blocked for good{at(users_place(running_frames()))}")
    raise Abandoned


def _may_end_in_real_time(run: Run, threads: list[TurnTakingThread]) -> bool:
    """Whether a thread that is not under the run's control may end the event loop's wait."""
    if run.real.gave_work or any(each.away for each in threads):
        return True
    return not any(each.alarm for each in threads) and bool(run.real.outsiders())


def _patience(run: Run, seconds: float, kind: Kind) -> float:
    """How long the event loop's thread really waits for threads that are not under the run's control."""
    if kind is Kind.SLEEP:
        return PATIENCE
    return LONGEST_WAIT if seconds == math.inf or run.real.gave_work else run.real.patience


def attempt_for(
    run: Run, seconds: float, attempt: Callable[[], bool], may_work: Callable[[], object], kind: Kind
) -> bool:
    """Repeat `attempt` whenever it `may_work`, until it does or `seconds` have passed. Returns whether it did."""
    deadline = run.current_time() + seconds
    while not attempt():
        if run.current_time() >= deadline:
            return False
        wait(run, may_work, deadline - run.current_time(), kind)
    return True


def _start(run: Run, start: Callable[..., None], thread: threading.Thread) -> None:
    caller = sys._getframe(CALLER).f_globals.get("__name__", "")
    if caller.startswith(("multiprocessing", "concurrent.futures.process")):
        run.real.note_processes()
    elif thread.ident is None and not thread.name.startswith("looprig-"):  # the runtime's own wait for signals
        strand, work = TurnTakingThread(run, thread), thread.run
        thread.run, thread.daemon = lambda: strand.main(work), True  # type: ignore[method-assign]
        run.strands[strand] = None
    with for_real():
        start(thread)


def _start_for_trio(run: Run, _: object, cache: object, fn: Any, deliver: Any, name: object = None) -> None:
    threading.Thread(target=lambda: deliver(outcome.capture(fn)), daemon=True).start()


def _join(run: Run, join: Any, thread: threading.Thread, timeout: float | None = None) -> None:
    for strand in list(run.strands):
        if isinstance(strand, TurnTakingThread) and strand.thread is thread and strand is not here.thread:
            wait(run, lambda: strand.is_done, math.inf if timeout is None else max(timeout, 0))  # noqa: B023
            if not strand.is_done:
                return
    with for_real():
        join(thread, timeout)


def _acquire(run: Run, acquire: Any, lock: Any, blocking: bool = True, timeout: float = -1) -> bool:
    seconds = 0 if not blocking else math.inf if timeout < 0 else timeout
    got = attempt_for(run, seconds, lambda: acquire(lock, False), lambda: _is_free(lock), Kind.TIMEOUT)
    if got and package_of(sys._getframe(CALLER)) != "threading":  # which uses locks as signals too
        run.holdings.hold_thread_lock(lock, is_the_users=any(map(in_own_code, islice(running_frames(), 1))))
    return got


def _enter(run: Run, _: object, lock: Any) -> bool:
    return bool(lock.acquire())


def _reacquire(run: Run, restore: Any, lock: Any, state: object) -> None:
    while not _is_free(lock):
        wait(run, lambda: _is_free(lock), math.inf)
    restore(lock, state)


def _is_free(lock: object) -> bool:
    return repr(lock).startswith("<unlocked")  # before Python 3.14, an RLock has no other way to say so


def _get(run: Run, get: Any, items: Any, block: bool = True, timeout: float | None = None) -> Any:
    seconds = 0 if not block else math.inf if timeout is None else timeout
    attempt_for(run, seconds, items.qsize, items.qsize, Kind.TIMEOUT)
    return get(items, False)


def _serve(run: Run, serve: Any, *args: Any, **options: Any) -> Any:
    """A thread that serves a socket is the outside world, and runs freely from here on."""
    if here.thread is not None:
        run.real.note_sockets()
        here.thread.leave(goes_on=True)
    elif isinstance(args[0], socket.socket):
        run.real.served.add(args[0].getsockname())
    return serve(*args, **options)


def _open(run: Run, open: Any, /, *args: Any, **options: Any) -> Any:
    if here.thread is not None and not _is_importing(sys._getframe()):
        here.thread.opens_a_file()
    return open(*args, **options)


def _is_importing(frame: FrameType) -> bool:
    """Whether a frame is part of an import, in which no thread stops, since only the first run would make it."""
    return any(each.f_code.co_name == "_find_and_load" for each in frames_from(frame))


def _receive(run: Run, receive: Any, sock: socket.socket, *args: Any) -> Any:
    """Stop once the answer to a request is in, so that the socket's timeout, or a fault, can come before it is read."""
    if (thread := here.thread) is not None and thread.has_sent and (seconds := sock.gettimeout()) != 0:
        thread.has_sent = False
        with for_real(), selectors.PollSelector() as selector:
            selector.register(sock, selectors.EVENT_READ)
            is_in = selector.select(seconds)
        deadline = run.current_time() + (seconds or math.inf)
        if is_in:
            thread.wait(None, seconds or math.inf, Kind.TIMEOUT)
        if not is_in or run.current_time() >= deadline:
            raise TimeoutError("timed out")
    return receive(sock, *args)


PATCHES = [
    *(Patch(module, "open", _open) for module in (builtins, io)),
    *(Patch(socket.socket, name, _receive) for name in ("recv", "recv_into")),
    Patch(threading.Thread, "start", _start),
    Patch(threading.Thread, "join", _join),
    Patch(ThreadCache, "start_thread_soon", _start_for_trio),
    *(Patch(lock, "acquire", _acquire) for lock in (_thread.LockType, _thread.RLock)),
    *(Patch(lock, "__enter__", _enter) for lock in (_thread.LockType, _thread.RLock)),
    Patch(_thread.RLock, "_acquire_restore", _reacquire),
    Patch(queue.SimpleQueue, "get", _get),
    Patch(socketserver.BaseServer, "serve_forever", _serve),
    Patch(socket.socket, "accept", _serve),
]
