"""The runtime's side of `LoopContext` and `ToolContext`."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

import trio

from .._base.interrupts import protected
from .._base.step_ids import step_id
from .._base.values import Values
from .._rig.limits import Limits
from .._rig.stored import changes_of
from .._state.commands import WriteValues
from .._state.values import digest_of_write
from ..errors import InvalidStepError
from ..event import ToolProgress
from ..protocols._access import Grant
from ..protocols._reply import Approval, Reply
from .durable import methods
from .durable.checks import check_name, submitted_id
from .durable.run import DurableRun
from .jobs import current_job
from .site import Site

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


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
    def values(self) -> Mapping[str, Any]:
        return Values(self.site.state.values)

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
    durable: DurableRun | None = None
    _submitted = 0
    _writes: Counter[str] | None = None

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

    async def submit(self, input: Any, *, delay: float = 0, name: str | None = None) -> Any:
        run = self._run_that_calls()
        if self.durable is not None and name is None:
            raise InvalidStepError("in a durable function, ctx.submit needs a name=, by which a rerun knows it")
        if run is not None and name is not None:
            await run.take_name(name, is_submit=True)
        self._submitted += name is None
        input_id = submitted_id(self.call_id, name or self._submitted)  # the same when the call runs again
        async with run.writing() if run else nullcontext():
            return await self.site.session.submit_from_tool(self.site, input_id, input, delay)

    async def set_values(self, /, **values: Any) -> None:
        site, run = self.site, self._run_that_calls()
        command = WriteValues(site.turn_id or "", self.call_id, changes_of(values))
        await trio.lowlevel.checkpoint_if_cancelled()
        if run is not None:
            await run.check_running()
        if run is self.durable and not self.in_hustle:  # no rerun comes to a step's or a hustle's write again
            made, digests = self._writes or Counter(), list(map(digest_of_write, command.changes))
            command.made = {digest: made[digest] + 1 for digest in digests}
            made.update(digests)
            self._writes = made
        async with run.writing() if run else nullcontext():
            site.session.loops.decide(site.loop.id, command)
            await site.session.hub.wait_stored()

    def _run_that_calls(self) -> DurableRun | None:
        """The run, if the caller is its function and not one of its steps."""
        return None if self.durable is None or self.durable.is_in_a_step() else self.durable

    async def run_in_thread(self, fn: Callable[[], T]) -> T:
        job = current_job.get()
        assert job is not None, "a ToolContext works only inside its own call"
        # A test's clock jumps while a thread works, which would use up `prepare_timeout` at once.
        with job.off_the_clock() if self.site.env.world.is_virtual and not self.ran else nullcontext():
            return await self.site.env.threads.run(job, fn)

    def run_durably(self, function: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        self.durable = DurableRun(self.site, self.call_id)
        return self.durable.call(function)

    def _run(self, method: str) -> DurableRun:
        if self.durable is None:
            raise InvalidStepError(f"ctx.{method} works only in a durable function: a Workflow, or @tool(durable=True)")
        return self.durable

    async def step(
        self,
        name: str,
        fn: Callable[[*Arguments], Any],
        *args: *Arguments,
        idempotent: bool = False,
        retries: int = 0,
        timeout: float | None = None,
    ) -> Any:
        run = self._run("step")
        if not callable(fn):
            raise InvalidStepError(f"ctx.step takes a function and then its arguments; got a {type(fn).__name__}")
        return await methods.step(run, name, partial(fn, *args), idempotent, retries, timeout)

    def step_id(self, name: str) -> str:
        self._run("step_id")
        check_name(name)
        return step_id(self.call_id, name)

    async def sleep(self, name: str, seconds: float) -> None:
        await methods.sleep(self._run("sleep"), name, seconds)

    async def approval(
        self, name: str, summary: str, *, arguments: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> Approval:
        return await methods.approval(self._run("approval"), name, summary, arguments, timeout)

    async def receive(self, name: str, *, timeout: float | None = None) -> Any:
        return await methods.receive(self._run("receive"), name, timeout)

    async def ask(self, name: str, agent: str, input: Any) -> Reply:
        return await methods.ask(self._run("ask"), name, agent, input)
