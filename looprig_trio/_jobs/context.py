"""The runtime's side of `LoopContext` and `ToolContext`."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Generator, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import trio

from .._base.interrupts import protected
from .._rig.limits import Limits
from ..event import ToolProgress
from ..protocols._access import Grant
from .jobs import current_job
from .site import Site

T = TypeVar("T")


@protected
class LoopScope:
    def __init__(self, site: Site) -> None:
        self.site = site

    @property
    def session_id(self) -> str:
        return self.site.env.session_id

    @property
    def loop(self) -> str:
        return self.site.loop.name

    @property
    def loop_id(self) -> str:
        return self.site.loop.id

    @property
    def deps(self) -> Any:
        return self.site.env.deps

    @property
    def context(self) -> Any:
        turn = self.site.state.turns.get(self.site.turn_id or "")
        return None if turn is None or turn.context_json is None else json.loads(turn.context_json)

    @property
    def workspace(self) -> Path | None:
        workspace = self.site.env.workspace
        return None if workspace is None else workspace.root

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        return await self.site.env.resources.get(key, factory)


class _Checkpoint:
    """A checkpoint that, unlike a coroutine, does not have to be awaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return trio.lowlevel.checkpoint().__await__()  # noqa: ASYNC105


@protected
class CallScope(LoopScope):
    grants: tuple[Grant, ...] = ()
    answer: str | None = None
    ran = False  # whether the tool itself was called, and not only its hooks
    _submitted = 0

    def __init__(self, site: Site, call_id: str, tool: str) -> None:
        self.site, self.call_id, self._tool = site, call_id, tool

    @property
    def limits(self) -> Limits:
        return self.site.env.limits

    @property
    def in_hustle(self) -> bool:
        return self.site.run_id is not None

    def progress(self, text: str) -> Awaitable[None]:
        if trio.lowlevel.in_trio_task():
            self._show(str(text))
        else:
            trio.from_thread.run_sync(self._show, str(text), trio_token=self.site.env.jobs.token)
        return _Checkpoint()

    def _show(self, text: str) -> None:
        hub, loop = self.site.session.hub, self.site.loop
        turn = self.site.state.running_turn(loop)
        if turn and (call := turn.calls.get(self.call_id)) and call.result is None:
            hub.show(ToolProgress(**loop.turn_tags(), call_id=self.call_id, tool=self._tool, text=text))

    async def run_hustle(self, name: str, input: Any, **options: Any) -> Any:
        return await self.site.session.run_hustle(name, input, self.site.turn_id, self.call_id, **options)

    async def submit(self, input: Any, *, delay: float = 0) -> Any:
        self._submitted += 1
        # The same when the call runs again. Hashed, or ids would grow with each link in a chain of such inputs.
        input_id = hashlib.sha256(f"{self.call_id} submits {self._submitted}".encode()).hexdigest()[:24]
        return await self.site.session.submit_from_tool(self.site, input_id, input, delay)

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        job = current_job.get()
        assert job is not None, "a ToolContext works only inside its own call"
        # A test's clock jumps while a thread works, which would use up `prepare_timeout` at once.
        with job.off_the_clock() if self.site.env.world.is_virtual and not self.ran else nullcontext():
            return await self.site.env.threads.run(job, fn)
