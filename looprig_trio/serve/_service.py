"""What the app does between requests. It runs in the runtime's own nursery, as a mounted app gets no lifespan."""

import logging

import trio
from trio_util import AsyncValue, move_on_when

from .._runtime.runtime import Runtime
from .._session.handle import Session

log = logging.getLogger("looprig_trio")

_RECOVERED_AT_ONCE = 100
_DRAIN_SECONDS = 1


class Service:
    """It is `stopped` once the runtime's sessions are, and `closed` once clients have had time to hear of that.

    Until then it keeps the runtime's nursery and store open. `requests` counts those that are being answered.
    """

    def __init__(self, runtime: Runtime, *, keep_alive: float, client_timeout: float, max_body: int) -> None:
        self.runtime, self.rig = runtime, runtime._sessions.services.rig
        self.keep_alive, self.client_timeout, self.max_body = keep_alive, client_timeout, max_body
        self.requests = AsyncValue(0)
        self.stopped, self.closed = trio.Event(), trio.Event()

    def start(self, recover_every: float) -> None:
        self.runtime._sessions.check_open()
        self.runtime._sessions.nursery.start_soon(self._run, recover_every, name="looprig recovery")

    async def owned(self, id: str) -> Session | None:
        """The session, if it runs here. This never restores one, nor counts as using it."""
        if (supervisor := self.runtime._sessions.live.get(id)) is None:
            return None
        await supervisor.opened.wait()
        gone = supervisor.open_error or supervisor.parts is None or supervisor.parts.hub.closed
        return None if gone else Session(supervisor)

    @trio.lowlevel.enable_ki_protection
    async def _run(self, recover_every: float) -> None:
        try:
            with trio.CancelScope(shield=True):  # a runtime latches on every way out, and its teardown is bounded
                async with move_on_when(self.runtime._sessions.latched.wait):
                    while True:
                        if await self._recover() < _RECOVERED_AT_ONCE:
                            await trio.sleep(recover_every)
                await self.runtime._sessions.join()
                self.stopped.set()
                with trio.move_on_after(_DRAIN_SECONDS):
                    await self.requests.wait_value(0)
        finally:
            self.closed.set()

    async def _recover(self) -> int:
        try:
            return len(await self.runtime.recover(_RECOVERED_AT_ONCE))
        except Exception as error:
            log.warning("recovery failed, and will be tried again: %s", error)
            return 0
