"""Noticing that a run gives work to a thread that is not its own, such as a worker that was started on import."""

import asyncio
import queue
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from trio.lowlevel import TrioToken

from ._patching import Patch, Run
from ._tasks import frames_of_thread, package_of, running_frames


def _uses(frame: FrameType, thing: object) -> bool:
    """Whether a frame has `thing` in a variable, or in an attribute of one, that its code names."""
    names = frame.f_code.co_names
    for value in [*frame.f_locals.values(), *map(frame.f_globals.get, names)]:
        with suppress(AttributeError):
            if value is thing or any(object.__getattribute__(value, "__dict__").get(name) is thing for name in names):
                return True
    return False


def _signal(run: Run, signal: Any, thing: object, /, *args: Any, **options: Any) -> Any:
    """Before a queue, a condition or an event loop is given something. Log records do not count as work."""
    if thing is not run.loop and not run.real.gave_work and (outsiders := run.real.outsiders()):
        frames = (frame for each in outsiders for frame in frames_of_thread(each))
        if any(_uses(frame, thing) for frame in frames) and "logging" not in map(package_of, running_frames()):
            run.real.gives_work()
    return signal(thing, *args, **options)


def _run_on_a_loop(run: Run, submit: Any, coro: object, loop: object) -> Any:
    if loop is not run.loop and run.real.outsiders():  # uvloop's thread has no frame that shows the loop
        run.real.gives_work()
    return submit(coro, loop)


def _run_on_trio(run: Run, submit: Any, token: TrioToken, /, *args: Any, **options: Any) -> Any:
    if token is not run.trio_token and run.real.outsiders():
        run.real.gives_work()
    return submit(token, *args, **options)


PATCHES = [
    Patch(threading.Condition, "notify", _signal),
    Patch(queue.Queue, "put", _signal),
    *(Patch(queue.SimpleQueue, name, _signal) for name in ("put", "put_nowait")),
    Patch(asyncio.BaseEventLoop, "call_soon_threadsafe", _signal),
    Patch(asyncio, "run_coroutine_threadsafe", _run_on_a_loop),
    Patch(TrioToken, "run_sync_soon", _run_on_trio),
]
