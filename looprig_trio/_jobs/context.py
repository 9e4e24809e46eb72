"""The runtime's side of `LoopContext` and `ToolContext`."""

import json
from collections.abc import Awaitable, Callable, Generator, Hashable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar

import trio

from .._state.fold import LoopState, Turn
from ..event import ToolProgress
from ..protocols._access import Grant
from .host import Host
from .jobs import current_job

T = TypeVar("T")


class LoopScope:
    def __init__(self, host: Host, loop: LoopState, turn: Turn | None) -> None:
        self._host, self._loop, self._turn = host, loop, turn

    @property
    def session_id(self) -> str:
        return self._host.id

    @property
    def loop(self) -> str:
        return self._loop.name

    @property
    def loop_id(self) -> str:
        return self._loop.id

    @property
    def deps(self) -> Any:
        return self._host.deps

    @property
    def workspace(self) -> Path | None:
        return self._host.workspace_root

    async def resource(self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        return await self._host.resource(key, factory)


class _Checkpoint:
    """Unlike a coroutine, it does not have to be awaited."""

    def __await__(self) -> Generator[Any, None, None]:
        return trio.lowlevel.checkpoint().__await__()  # noqa: ASYNC105


class CallScope(LoopScope):
    grants: tuple[Grant, ...] = ()
    answer: str | None = None

    def __init__(self, host: Host, loop: LoopState, turn: Turn | None, call_id: str, tool: str) -> None:
        super().__init__(host, loop, turn)
        self.call_id, self._tool = call_id, tool

    @property
    def context(self) -> Any:
        text = self._turn.inputs[0].context_json if self._turn else None
        return None if text is None else json.loads(text)

    def progress(self, text: str) -> Awaitable[None]:
        if trio.lowlevel.in_trio_task():
            self._show(str(text))
        else:
            trio.from_thread.run_sync(self._show, str(text), trio_token=self._host.jobs.token)
        return _Checkpoint()

    def _show(self, text: str) -> None:
        turn = self._turn
        if turn and (call := turn.calls.get(self.call_id)) and call.result is None:
            self._host.hub.show(ToolProgress(**turn.tags, call_id=self.call_id, tool=self._tool, text=text))

    async def run_hustle(self, name: str, input: Any, **options: Any) -> Any:
        return await self._host.run_hustle(name, input, self._turn, **options)

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        job = current_job.get()
        assert job is not None, "a ToolContext works only inside its own call"
        return await self._host.jobs.threads.run(job, fn)
