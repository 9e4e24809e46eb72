"""Async context managers that live as long as their session or runtime. Each is entered and left in one job."""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

import trio

from .._base.interrupts import protected
from .._base.kinds import SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from ..errors import ResourceError, SessionError
from .jobs import Job, Jobs

T = TypeVar("T")

_KEPT_FOR_THE_REST = 0.05  # of the phase, so that one resource that hangs does not leave all the others unclosed


class _Resource:
    value: Any
    job: Job[None]
    is_open = False
    error: BaseException | None = None

    def __init__(self) -> None:
        self.settled, self.close = trio.Event(), trio.Event()


async def _hold(
    resource: _Resource, factory: Callable[[], AbstractAsyncContextManager[Any]], opened: Callable[[], None]
) -> None:
    async with factory() as resource.value:
        opened()
        await resource.close.wait()


@protected
class Resources:
    def __init__(self, jobs: Jobs, on_failure: Callable[[Exception], None], kind: str = "resource") -> None:
        self._jobs, self._on_failure, self._kind = jobs, on_failure, kind
        self._resources: dict[Hashable, _Resource] = {}  # the open ones stand in the order of their opening
        self._closing = False

    async def get(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        resource = self._resources.get(key)
        if resource is None and not self._closing:
            resource = self._resources[key] = _Resource()
            hold = partial(_hold, resource, factory, partial(self._opened, key, resource))
            ended = partial(self._ended, key, resource)
            resource.job = Job(self._jobs, self._kind, str(key), Phase.SESSION_RESOURCES, hold, ended).start()
        if resource is not None:
            await resource.settled.wait()
            if resource.error is not None:
                raise ResourceError(key, "broke" if resource.is_open else "failed to open", resource.error)
            if resource.is_open and not resource.close.is_set():
                return resource.value  # type: ignore[no-any-return]
        raise SessionError(SessionErrorKind.SESSION_CLOSING, f"the resource {key!r} is closed")

    def refuse_new(self) -> bool:
        """Open no more. Returns whether there are any to close."""
        self._closing = True
        return bool(self._resources)

    def close(self, timeout: float) -> Awaitable[None] | None:
        """Close them one at a time, the last opened first, as each may be using those before it."""
        return self._close_all(timeout) if self.refuse_new() else None

    async def _close_all(self, timeout: float) -> None:
        deadline = trio.current_time() + timeout
        last_call = deadline - timeout * _KEPT_FOR_THE_REST
        # Those still opening go first, as they may be using the open ones.
        resources = sorted(self._resources.items(), key=lambda item: not item[1].is_open)
        overtaken = []
        while resources:
            key, resource = resources.pop()
            resource.close.set()
            if not resource.is_open:
                resource.job.cancel()
            now = trio.current_time()
            with trio.move_on_at(last_call if now < last_call else now + (deadline - now) / (len(resources) + 1)):
                await resource.job.wait()
            if resources and not resource.job.finished:
                overtaken.append((key, resources[-1][0]))
        await self._jobs.join(Phase.SESSION_RESOURCES)
        for key, earlier in overtaken:  # had it not ended after all, the phase's timeout would report it
            late = trio.TooSlowError("the time of the phase was running out")
            self._on_failure(ResourceError(key, f"was still closing when {earlier!r} was closed", late))

    def _opened(self, key: Hashable, resource: _Resource) -> None:
        resource.is_open = True
        self._resources[key] = self._resources.pop(key)
        resource.settled.set()

    def _ended(self, key: Hashable, resource: _Resource, job: Job[None]) -> None:
        del self._resources[key]  # so the next caller tries again
        resource.error = job.error
        resource.settled.set()
        if job.error is not None and (resource.is_open or self._closing):
            what = "failed to close" if resource.close.is_set() else "broke"
            self._on_failure(ResourceError(key, what, job.error))
        resource.close.set()
