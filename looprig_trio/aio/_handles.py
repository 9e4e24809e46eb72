"""What the runtime hands to asyncio code: sessions, tickets, a tool's `ctx`, streams of events, a model's `emit`."""

import asyncio
import functools
import inspect
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Self

import trio
from trio.lowlevel import in_trio_task

from .. import Rig, Usage, errors
from ..protocols import Emit
from . import _guest
from ._calls import HostCall, TrioCall, current_call, is_plain, needs_trio, on_host, on_trio, resource_on_host
from ._durable import as_caller

_EVENTS_READ_AHEAD = 256
_DELTAS_PER_CROSSING = 128
_PROGRESS_WAITING = 1024
_DELTAS = (str, Usage, errors.ModelError)

original_rigs: weakref.WeakKeyDictionary[Rig, Rig] = weakref.WeakKeyDictionary()


class Handle:
    """A stand-in for one of the runtime's objects that works from either loop.

    It is an instance of that object's class too.

    Every public member is passed on, async methods to a Trio task, so a new one needs no line here. The methods
    below are the few that take or give user code.
    """

    _inner: Any
    _loop: asyncio.AbstractEventLoop

    @property
    def __wrapped__(self) -> Any:
        return self._inner

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and bool(self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self._inner)


def _cross(handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
    if asyncio.get_running_loop() is not handle._loop:
        advice = "from another thread, use asyncio.run_coroutine_threadsafe"
        raise RuntimeError(f"{name}() must be awaited on the loop that opened the runtime; {advice}")
    return on_trio(getattr(handle._inner, name), *args, **kwargs)


async def _resource(handle: Handle, key: Any, factory: Any) -> Any:
    return await _cross(handle, "resource", key, factory if in_trio_task() else partial(resource_on_host, factory))


async def _run_hustle(handle: Handle, name: str, input: Any, **options: Any) -> Any:
    for option in "validate", "finalize":
        if callable(options.get(option)) and not in_trio_task():
            options[option] = partial(on_host, options[option])
    return await _cross(handle, "run_hustle", name, input, **options)


async def _run_in_thread(handle: Handle, fn: Callable[[], Any]) -> Any:
    [result] = await _cross(handle, "run_in_thread", lambda: [fn()])  # Trio's threads refuse a bare coroutine
    # A plain-function tool may return a coroutine, as a decorator around an async function does.
    return on_host(lambda: result) if inspect.isawaitable(result) and in_trio_task() else result


async def _step(handle: Handle, name: str, fn: Any, *args: Any, **options: Any) -> Any:
    if callable(fn) and not (in_trio_task() or needs_trio(fn)):
        fn = _hosted_step(fn)
    return await as_caller(partial(_cross, handle, "step", name, fn, *args, **options))


def _hosted_step(fn: Callable[..., Any]) -> Any:
    async def on_asyncio(*args: Any) -> Any:
        return await on_host(fn, *args)

    def in_a_thread(*args: Any) -> Any:  # a lambda may return a coroutine
        return on_host(lambda: result) if inspect.isawaitable(result := fn(*args)) else result

    hosted: Any = in_a_thread if is_plain(fn) else on_asyncio
    hosted.__wrapped__ = fn  # the runtime reads its return type
    return hosted


def _as_caller(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return for_asyncio(await as_caller(partial(_cross, handle, name, *args, **kwargs)))

    return method


def _start_task(handle: Handle, fn: Callable[[], Awaitable[object]], **options: Any) -> None:
    _guest.guard()
    handle._inner.start_task(fn if in_trio_task() or needs_trio(fn) else partial(on_host, fn), **options)


def _progress(handle: Handle, text: str) -> Awaitable[None]:
    show = partial(handle._inner.progress, text)
    if in_trio_task() or not trio.lowlevel.in_trio_run():  # the second is a thread
        show()
    elif (call := current_call.get()) is not None and call.is_awaited and not call.done:
        if len(call.posted) < _PROGRESS_WAITING:
            call.post(show)  # so that it is shown before the call's result
    else:
        trio.lowlevel.current_trio_token().run_sync_soon(show)
    return _Pause()


class _Pause:
    """An awaitable that lets other tasks run, on either loop. Unlike a coroutine, it does not have to be awaited."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from (trio.lowlevel.checkpoint() if in_trio_task() else asyncio.sleep(0)).__await__()  # noqa: ASYNC105


_BY_HAND: dict[str, object] = {
    "rig": property(lambda handle: handle._inner.rig and original_rigs[handle._inner.rig]),
    "resource": _resource,
    "run_hustle": _run_hustle,
    "run_in_thread": _run_in_thread,
    "start_task": _start_task,
    "progress": _progress,
}
_OF_A_CALL = {name: _as_caller(name) for name in ("sleep", "approval", "receive", "ask", "set_values", "submit")}
_OF_A_CALL["step"] = _step


def _passed_on(name: str, member: object) -> object:
    async def async_method(handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return for_asyncio(await _cross(handle, name, *args, **kwargs))

    def method(handle: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return for_asyncio(getattr(handle._inner, name)(*args, **kwargs))

    if name in _BY_HAND:
        return _BY_HAND[name]
    if inspect.isfunction(member):
        return functools.wraps(member)(async_method if inspect.iscoroutinefunction(member) else method)
    return property(lambda handle: getattr(handle._inner, name))


def _public_members(kind: type) -> dict[str, object]:
    return {name: inspect.getattr_static(kind, name) for name in dir(kind) if not name.startswith("_")}


@functools.cache
def _handle_class(kind: type) -> type[Handle]:
    members = {name: _passed_on(name, member) for name, member in _public_members(kind).items()}
    members |= _OF_A_CALL if "step" in members else {}
    return type(kind.__name__, (Handle, kind), members | {"__module__": __package__, "__doc__": kind.__doc__})


def handle_of(inner: object) -> Any:
    kind: type = type(inner)
    handle = object.__new__(_handle_class(kind))
    vars(handle).update(_inner=inner, _loop=asyncio.get_running_loop())
    return handle


_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


def _shared_handle(inner: object) -> Handle:
    """The one handle of `inner` that every caller gets.

    It keeps `inner` alive, so the id cannot be reused meanwhile.
    """
    if (handle := _handles.get(id(inner))) is None:
        handle = _handles[id(inner)] = handle_of(inner)
    return handle


@functools.cache
def _wrapper_for(kind: type) -> Callable[[Any], Any] | None:
    if kind is list:
        return lambda items: [for_asyncio(item) for item in items]
    if hasattr(kind, "__aenter__"):
        return lambda source: source if in_trio_task() else Events(source)
    return _shared_handle if any(map(inspect.iscoroutinefunction, _public_members(kind).values())) else None


def for_asyncio(result: Any) -> Any:
    """Wrap what a method of the runtime's returned, so that asyncio code can use it. Plain values stay as they are."""
    kind: type = type(result)
    wrap = _wrapper_for(kind)
    return result if wrap is None else wrap(result)


class Events:
    """A subscription or a follower, for asyncio code.

    One Trio task reads it a little ahead, so a cancelled read loses no event.
    """

    def __init__(self, source: AbstractAsyncContextManager[Any]) -> None:
        self._source = source
        self._events: deque[Any] = deque()
        self._room = trio.lowlevel.ParkingLot()
        self._open = False

    async def __aenter__(self) -> Self:
        self._reader = TrioCall(self._read)
        try:
            await self._reader.result(until=lambda: self._open)
        except BaseException:
            self._open = False
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        self._events.clear()
        self._reader.cancel()
        await self._reader.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._open and not self._events:
            _guest.guard()
            self._room.unpark()
            await self._reader.wait(until=lambda: self._events and self._open)
        if not self._open:
            raise errors.InvalidArgumentError("read events inside `async with subscribe() as events:`, or `follow()`")
        if not self._events:
            raise self._reader.error or StopAsyncIteration
        return self._events.popleft()

    async def _read(self) -> None:
        async with self._source as events:
            self._open = True
            self._reader.wake()
            async for event in events:
                self._events.append(event)
                self._reader.wake()
                if len(self._events) >= _EVENTS_READ_AHEAD:
                    await self._room.park()


class PostedEmit:
    """The `emit` of a model that runs on asyncio.

    Deltas cross in batches, and the job that waits for the model passes them on.
    """

    call: HostCall

    def __init__(self, emit: Emit) -> None:
        self._emit = emit

    async def __call__(self, delta: str | Usage | errors.ModelError) -> None:
        if not isinstance(delta, _DELTAS):
            raise TypeError(f"emit takes a str, a piece or a Usage, not {type(delta).__name__}")
        self.call.post(partial(self._emit, delta))
        while len(self.call.posted) >= _DELTAS_PER_CROSSING:
            await _Pause()
