"""Opening and closing the models that are async context managers, and keeping the adapters' connections."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from .._base.interrupts import protected
from .._base.logs import log
from .._jobs.jobs import Jobs
from .._jobs.resources import Resources
from .._rig.definitions import Loop, Rig
from .._rig.summariser import summariser_of
from ..errors import ResourceError
from ..models import Fallback, Limited, _keeping

_SECONDS_FOR_CONNECTIONS = 1.0


def _members(model: object) -> Iterator[object]:
    if isinstance(model, Fallback | Limited):
        for member in model.models if isinstance(model, Fallback) else [model.model]:
            yield from _members(member)
    else:
        yield model


@protected
class ManagedModels:
    """The models that a runtime holds open. `error` is the first that one raised while it was open, or in closing."""

    def __init__(self, rig: Rig, jobs: Jobs) -> None:
        self._rig = rig
        self._jobs = jobs
        self._resources = Resources(self._jobs, self._failed, "model of")
        self.error: BaseException | None = None
        _keeping.begin()  # for every adapter that is called, wherever it is made

    async def open(self) -> None:
        users = {f"loop {loop.name}": getattr(loop, "model", None) for loop in self._rig.loops}
        users |= {f"hustle {hustle.name}": hustle.model for hustle in self._rig.hustles}
        loops = [loop for loop in self._rig.loops if isinstance(loop, Loop)]
        users |= {f"summariser of {loop.name}": summariser_of(self._rig, loop).model for loop in loops}
        opened = set()
        for user, given in users.items():
            for number, model in enumerate(_members(given)):
                if isinstance(model, AbstractAsyncContextManager) and id(model) not in opened:
                    opened.add(id(model))
                    await self._open(f"{user}, fallback {number}" if number else user, model)

    async def _open(self, key: str, model: AbstractAsyncContextManager[Any]) -> None:
        timeout = self._rig.limits.deps_timeout
        try:
            with trio.move_on_after(timeout):
                await self._resources.get(key, lambda: model)
                return
        except ResourceError as error:
            raise error.cause or error from None
        slow = trio.TooSlowError(f"it took more than {timeout:g} s (Limits.deps_timeout)")
        raise ResourceError(f"model of {key}", "failed to open", slow)

    async def close(self, timeout: float) -> None:
        with trio.move_on_after(timeout) as phase:
            if (closing := self._resources.close(timeout)) is not None:
                await closing
        if names := self.at_work():
            log.error("closing timed out after %g s, waiting for: %s", timeout, ", ".join(names))
        self._jobs.cancel()
        try:
            await _keeping.end(min(max(phase.deadline - trio.current_time(), 0), _SECONDS_FOR_CONNECTIONS))
        except Exception as error:
            log.error("the connections of the models failed to close", exc_info=error)

    def at_work(self) -> list[str]:
        return [str(job) for job in self._jobs.running if job.phase]

    def _failed(self, error: Exception) -> None:
        log.error("%s", error, exc_info=error)
        if self.error is None and not isinstance(error.__cause__, trio.TooSlowError):
            self.error = error.__cause__
