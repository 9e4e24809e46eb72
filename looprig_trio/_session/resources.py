"""Async context managers that live as long as their session. Each is entered and left in one task."""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

import trio

from .._base.kinds import SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs.jobs import Job, Jobs
from ..errors import ResourceError, SessionError

T = TypeVar("T")


class _Resource:
    value: Any
    job: Job[None]
    is_open = False
    error: BaseException | None = None

    def __init__(self) -> None:
        self.settled, self.close = trio.Event(), trio.Event()


class Resources:
    def __init__(self, jobs: Jobs, on_failure: Callable[[Exception], None]) -> None:
        self._jobs, self._on_failure = jobs, on_failure
        self._resources: dict[Hashable, _Resource] = {}  # the open ones stand in the order of their opening
        self._closing = False

    async def get(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        resource = self._resources.get(key)
        if resource is None and not self._closing:
            resource = self._resources[key] = _Resource()
            hold, ended = partial(self._hold, key, resource, factory), partial(self._ended, key, resource)
            resource.job = self._jobs.add("resource", str(key), Phase.SESSION_RESOURCES, hold, ended).start()
        if resource is not None:
            await resource.settled.wait()
            if resource.error is not None:
                raise ResourceError(key, "broke" if resource.is_open else "failed to open", resource.error)
            if resource.is_open and not resource.close.is_set():
                return resource.value  # type: ignore[no-any-return]
        raise SessionError(SessionErrorKind.SESSION_CLOSING, f"the resource {key!r} is closed")

    def close(self, timeout: float) -> Awaitable[None] | None:
        self._closing = True
        return self._close_all(trio.current_time() + timeout) if self._resources else None

    async def _close_all(self, deadline: float) -> None:
        # Those still opening go first, as they may be using the open ones.
        resources = sorted(self._resources.values(), key=lambda resource: not resource.is_open)
        while resources:
            share = max(deadline - trio.current_time(), 0) / len(resources)
            resource = resources.pop()
            resource.close.set()
            if not resource.is_open:
                resource.job.cancel()
            with trio.move_on_after(share):  # one that overruns is left running, and the next gets its turn
                await resource.job.wait()
        await self._jobs.join(Phase.SESSION_RESOURCES)

    async def _hold(
        self, key: Hashable, resource: _Resource, factory: Callable[[], AbstractAsyncContextManager[Any]]
    ) -> None:
        async with factory() as resource.value:
            resource.is_open = True
            self._resources[key] = self._resources.pop(key)
            resource.settled.set()
            await resource.close.wait()

    def _ended(self, key: Hashable, resource: _Resource, job: Job[None]) -> None:
        del self._resources[key]  # so the next caller tries again
        resource.error = job.error
        resource.settled.set()
        if job.error is not None and (resource.is_open or self._closing):
            what = "failed to close" if resource.close.is_set() else "broke"
            self._on_failure(ResourceError(key, what, job.error))
        resource.close.set()
