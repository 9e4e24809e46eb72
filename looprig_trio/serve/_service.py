"""What the app does between requests. It runs as a task of the runtime, since a mounted app gets no lifespan."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from trio_util import AsyncValue, move_on_when

from .. import Runtime, Workflow
from ..aio import runs_on_trio
from ..errors import SessionError, SessionErrorKind
from ._access import Access
from ._answers import with_causes

log = logging.getLogger("looprig_trio")

_RECOVERED_AT_ONCE = 100
_DRAIN_SECONDS = 1
_WHOLE_READS_AT_ONCE = 2

_services = trio.lowlevel.RunVar[tuple["Service", ...]]("looprig_trio.serve", default=())


def open_services() -> tuple["Service", ...]:
    """The services of this Trio run that have started and are not closed."""
    return _services.get()


class Service:
    """What an app's requests share, and the task of the runtime that runs them and recovers sessions.

    It is `closed` once the runtime's sessions have stopped, and clients have had time to hear of that. Until then it
    keeps the store open. `requests` counts those that are being answered. One that holds a whole conversation in memory
    takes a place in `whole_reads` first.
    """

    def __init__(
        self, runtime: Runtime, access: Access, *, keep_alive: float, client_timeout: float, max_body: int
    ) -> None:
        self.runtime, self.access, self.limits = runtime, access, runtime.rig.limits
        self.keep_alive, self.client_timeout, self.max_body = keep_alive, client_timeout, max_body
        self.workflows = {loop.name for loop in runtime.rig.loops if isinstance(loop, Workflow)}
        self.requests = AsyncValue(0)
        self.whole_reads = trio.CapacityLimiter(_WHOLE_READS_AT_ONCE)
        self._running, self.closed = trio.Event(), trio.Event()

    def check_open(self) -> None:
        if self.runtime.closing:
            raise SessionError(SessionErrorKind.SESSION_CLOSING, "the runtime is closing")

    async def start_request(self, answer: Callable[[], Awaitable[None]]) -> None:
        if not self._running.is_set():
            await self._running.wait()
        if not self.closed.is_set():
            self._nursery.start_soon(answer, name="looprig request")

    @trio.lowlevel.enable_ki_protection
    @runs_on_trio
    async def _run(self, recover_every: float) -> None:
        async with trio.open_nursery() as self._nursery:
            self._running.set()
            try:
                async with move_on_when(self.runtime.wait_stopped):
                    while True:
                        if await self._recover() < _RECOVERED_AT_ONCE:
                            await trio.sleep(recover_every)
                await self.requests.wait_value(0)
            finally:
                self.closed.set()
                _services.set(tuple(service for service in open_services() if service is not self))

    def start(self, recover_every: float) -> None:
        self.runtime.start_task(partial(self._run, recover_every), linger=_DRAIN_SECONDS, name="looprig service")
        _services.set((*open_services(), self))

    async def _recover(self) -> int:
        try:
            return 0 if self.runtime.closing else len(await self.runtime.recover(_RECOVERED_AT_ONCE))
        except Exception as error:
            log.warning("recovery failed, and will be tried again: %s", with_causes(error))
            return 0
