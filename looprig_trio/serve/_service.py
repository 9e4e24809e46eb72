"""What the app does between requests. It runs as a task of the runtime, since a mounted app gets no lifespan."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

import trio
from trio_util import AsyncValue, move_on_when

from .. import Client, Runtime, Workflow
from ..aio import runs_on_trio
from ..errors import SessionError, SessionErrorKind
from ._access import Access
from ._answers import with_causes
from ._asyncio import uvicorn_server

log = logging.getLogger("looprig_trio")

_RECOVERED_AT_ONCE = 100
_DRAIN_SECONDS = 1
_WHOLE_READS_AT_ONCE = 2
_SERVER_POLL_SECONDS = 0.25

_services = trio.lowlevel.RunVar[tuple["Service", ...]]("looprig_trio.serve", default=())


def open_services() -> tuple["Service", ...]:
    """The services of this Trio run that have started and are not closed."""
    return _services.get()


class ClientService:
    """What an app's requests share, and the task that runs them. It owns no session.

    `requests` counts those that are being answered. One that holds a whole conversation in memory takes a place in
    `whole_reads` first. With `unscreened`, answers and results are sent even if `client` lacks the session's hooks.
    """

    def __init__(
        self, client: Client, access: Access, *, client_timeout: float, max_body: int, unscreened: bool = False
    ) -> None:
        self.client, self.access, self.unscreened = client, access, unscreened
        self.client_timeout, self.max_body = client_timeout, max_body
        self.requests = AsyncValue(0)
        self.whole_reads = trio.CapacityLimiter(_WHOLE_READS_AT_ONCE)
        self.pricing = trio.CapacityLimiter(1)  # of its own, so that tools which hold every thread do not stop it
        self._running, self.closed = trio.Event(), trio.Event()

    @property
    def closing(self) -> bool:
        return False

    def check_open(self) -> None:
        if self.closing:
            raise SessionError(SessionErrorKind.SESSION_CLOSING, "the runtime is closing")

    async def start_request(self, answer: Callable[[], Awaitable[None]]) -> None:
        if not self._running.is_set():
            await self._running.wait()
        if not self.closed.is_set():
            self._nursery.start_soon(answer, name="looprig request")

    async def run(self, life: Callable[[], Awaitable[None]]) -> None:
        """Take requests for as long as `life` runs. Then the service is `closed`."""
        async with trio.open_nursery() as self._nursery:
            self._running.set()
            try:
                await life()
            finally:
                self.closed.set()


class Service(ClientService):
    """The service of a runtime, which also recovers sessions.

    It is `closed` once the runtime's sessions have stopped, and clients have had time to hear of that. Until then it
    keeps the store open.
    """

    def __init__(
        self, runtime: Runtime, access: Access, *, keep_alive: float, client_timeout: float, max_body: int
    ) -> None:
        super().__init__(runtime, access, client_timeout=client_timeout, max_body=max_body)
        self.runtime, self.limits, self.keep_alive = runtime, runtime.rig.limits, keep_alive
        self.workflows = {loop.name for loop in runtime.rig.loops if isinstance(loop, Workflow)}
        self._long_waits: set[trio.CancelScope] = set()
        self._watches_server = False

    @property
    def closing(self) -> bool:
        return self.runtime.closing

    def start(self, recover_every: float) -> None:
        self.runtime.start_task(partial(self._run, recover_every), linger=_DRAIN_SECONDS, name="looprig service")
        _services.set((*open_services(), self))

    @contextmanager
    def until_the_server_stops(self) -> Iterator[None]:
        """Leave a long wait once the sessions have stopped, or uvicorn is stopping, which waits for each response."""
        if not self._watches_server and uvicorn_server() is not None:
            self._watches_server = True
            self._nursery.start_soon(self._watch_server)
        with trio.CancelScope() as scope:
            self._long_waits.add(scope)
            try:
                yield
            finally:
                self._long_waits.remove(scope)

    async def _watch_server(self) -> None:
        while self._long_waits and not self.closed.is_set():
            if getattr(uvicorn_server(), "should_exit", False):
                for scope in self._long_waits:
                    scope.cancel()
            await trio.sleep(_SERVER_POLL_SECONDS)
        self._watches_server = False

    @trio.lowlevel.enable_ki_protection
    @runs_on_trio
    async def _run(self, recover_every: float) -> None:
        try:
            await self.run(partial(self._keep_recovering, recover_every))
        finally:
            _services.set(tuple(service for service in open_services() if service is not self))

    async def _keep_recovering(self, every: float) -> None:
        async with move_on_when(self.runtime.wait_stopped):
            while True:
                if await self._recover() < _RECOVERED_AT_ONCE:
                    await trio.sleep(every)
        for scope in self._long_waits:  # so that they can say why they end, before their connections are cut
            scope.relative_deadline = _DRAIN_SECONDS / 2
        await self.requests.wait_value(0)

    async def _recover(self) -> int:
        try:
            return 0 if self.closing else len(await self.runtime.recover(_RECOVERED_AT_ONCE))
        except Exception as error:
            log.warning("recovery failed, and will be tried again: %s", with_causes(error))
            return 0
