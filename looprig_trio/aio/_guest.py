"""One Trio run for each thread, as a guest of its asyncio loop, for as long as anybody needs it."""

import asyncio
import contextvars
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import outcome
import trio

from . import _interrupts

_SLICE_SECONDS = 0.001  # how long a busy Trio may keep the loop from its other work
_LINGERING_PASSES = 3


class _Thread(threading.local):
    guest: "Guest | None" = None


_thread = _Thread()


class Guest(trio.abc.Clock):
    """A Trio run that is the guest of an asyncio loop. It is also the run's clock, which is that of `loop.time()`."""

    is_real = True  # so its models share their limits with the rest of the process

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.users = 0
        self.unused, self.ended = trio.Event(), asyncio.Event()
        self.outcome: outcome.Outcome[None] = outcome.Value(None)
        self._context = contextvars.Context()
        self._next_pass: Callable[[], object] | None = None
        self._request: asyncio.Handle | None = None
        self._in_slice = self._idle = False
        self._lingering = 0

    def start(self) -> None:
        _interrupts.guard()  # first, or Trio would put its own handler in place of Python's default
        trio.lowlevel.start_guest_run(
            self.unused.wait,
            run_sync_soon_threadsafe=self._schedule_from_thread,
            run_sync_soon_not_threadsafe=self._schedule,
            done_callback=self._end,
            host_uses_signal_set_wakeup_fd=True,
            clock=self,
        )

    def run_soon(self) -> None:
        """Have the loop run Trio's next pass, if there is one. This replaces an earlier request."""
        if self._request is not None:
            self._request.cancel()
        self._request = self.loop.call_soon(self._run_slice, context=self._context)

    def guard(self) -> None:
        if _interrupts.guard():
            self.run_soon()  # while there was no guard, Ctrl-C may have cost the loop this callback

    def linger(self) -> None:
        """Have an idle Trio poll for a few more passes of the loop, since asyncio is likely to call back at once.

        Otherwise it would sleep in a helper thread, and waking that costs more than the rest of a crossing.
        """
        self._lingering = _LINGERING_PASSES

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.monotonic()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        self._idle = True  # Trio asks only when no task can run
        if self._lingering:
            self._lingering -= 1
            return 0
        return deadline - time.monotonic()

    def _schedule(self, next_pass: Callable[[], object]) -> None:
        self._next_pass = next_pass
        if not self._in_slice:
            self.run_soon()

    def _schedule_from_thread(self, next_pass: Callable[[], object]) -> None:
        self._next_pass = next_pass
        self.loop.call_soon_threadsafe(self._run_slice, context=self._context)

    def _run_slice(self) -> None:
        """Run several passes of Trio's scheduler within one of asyncio's."""
        if _thread.guest is not self:  # a spare callback, after the end
            return
        _interrupts.guard()
        self._in_slice, self._idle = True, False
        until = time.monotonic() + _SLICE_SECONDS
        try:
            while self._next_pass is not None and not self._idle and time.monotonic() < until:
                run_pass, self._next_pass = self._next_pass, None
                run_pass()
        finally:
            self._in_slice = False
            if self._next_pass is not None:
                self.run_soon()
            _interrupts.uncover_default()

    def _end(self, result: outcome.Outcome[None]) -> None:
        _thread.guest, self.outcome = None, result
        _interrupts.set_event(self.ended)


def current() -> Guest | None:
    """This thread's guest run of Trio, if it has one. One with no `users` is ending, and takes no new task."""
    return _thread.guest


def guard() -> None:
    """Keep Ctrl-C out until Trio has next run. Asyncio's side calls this before it changes anything of Trio's."""
    if (guest := _thread.guest) is not None:
        guest.guard()


def take_the_place_of_a_guest(guest: Guest | None) -> None:
    """For the explorer, in which Trio already runs, and steps the asyncio loop."""
    _thread.guest = guest


async def despite_cancellation(wait: Callable[[], Awaitable[object]]) -> asyncio.CancelledError | None:
    """Finish a wait that has a bound of its own. Returns the cancellation that came meanwhile, to be raised."""
    cancelled = None
    while True:
        try:
            await wait()
            return cancelled
        except asyncio.CancelledError as error:
            cancelled = error


@asynccontextmanager
async def running() -> AsyncIterator[Guest]:
    """Keep Trio running for a block: start a guest run, or share the one that this loop has."""
    while (guest := _thread.guest) is not None and not guest.users and guest.loop is asyncio.get_running_loop():
        await guest.ended.wait()
    if guest is None:
        if trio.lowlevel.in_trio_run():
            raise RuntimeError("this thread already runs Trio, so use lr.open_runtime in place of lr.aio's")
        guest = Guest()
        guest.start()
        _thread.guest = guest
    elif guest.loop is not asyncio.get_running_loop():
        raise RuntimeError("an earlier asyncio loop of this thread never left its `async with lr.aio.open_runtime`")
    guest.users += 1
    try:
        yield guest
    finally:
        guard()
        guest.users -= 1
        if not guest.users:
            guest.unused.set()
            cancelled = await despite_cancellation(guest.ended.wait)
            _interrupts.unguard()  # only now, since this task's own wake-up could have been lost
            guest.outcome.unwrap()
            if cancelled is not None:
                raise cancelled
