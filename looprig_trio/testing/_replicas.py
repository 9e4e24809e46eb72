"""The processes of a `check_rig` run, the store that they share, and the faults that can come to them."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import outcome
import trio

from .._runtime.client import LEASE_TTL
from .._runtime.hosting import open_runtime
from .._runtime.runtime import Runtime
from ..aio._calls import on_host
from ..errors import LeaseHeldError, SessionError, SessionStoppedError, StoreError
from ..protocols._store import Lease, Summary
from ._asyncio import AsyncioTask
from ._choices import ChoosingRun, Option
from ._faults import FaultyStore
from ._ownership import Ownership
from ._tasks import Runner, current_process, name_of

T = TypeVar("T")

SESSION = "session"

_OUTAGE = 2 * LEASE_TTL  # a shorter one is ridden out, and no tool hears of it
_LONGEST_FREEZE = 4 * LEASE_TTL
_RECOVER_EVERY = 5
_SECONDS_TO_EXIT = 3600  # for what a process has left running
_SECONDS_TO_TRY_AGAIN = 5


class SharedStore(FaultyStore):
    """The store of a `check_rig` run. It knows which process took each lease, and sets `news` when it changes."""

    def __init__(self) -> None:
        super().__init__(script={})
        self.news = trio.Event()
        self.takers: dict[Lease, object] = {}

    def announce(self) -> None:
        self.news.set()
        self.news = trio.Event()

    @property
    def has_the_session(self) -> bool:
        return SESSION in self._journals and bool(self._journals[SESSION].records)

    @property
    def owner(self) -> object:
        """The process that took the session last, unless it has let go."""
        journal = self._journals.get(SESSION)
        return self.takers.get(journal.lease) if journal and journal.lease else None

    def drop_leases(self, process: object) -> None:
        for journal in self._journals.values():
            if journal.lease and self.takers[journal.lease] is process:
                journal.lease = None

    async def acquire(self, session_id: str, holder: str, ttl: float) -> Lease:
        lease = await super().acquire(session_id, holder, ttl)
        self.takers[lease] = current_process.get()
        return lease

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        await super().append(lease, expected, records, summary)
        self.announce()

    def _is_away(self) -> bool:
        return current_process.get() is not None and super()._is_away()  # the harness can always look


class Process:
    """One life of a replica. It takes commands while it has a `runtime`, and `waiters` are those that it has taken."""

    runtime: Runtime | None = None
    commands: trio.Nursery
    is_frozen = is_leaving = restarts = False

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context = name, context.copy()
        self.context.run(current_process.set, self)
        self.work = trio.CancelScope()
        self.waiters: set[trio.Event] = set()

    def drop_commands(self) -> None:
        for waiter in self.waiters:
            waiter.set()


class Replicas:
    """Keeps `count` processes running, each with a runtime that `options` describe, and starts again any that ends."""

    def __init__(
        self,
        run: ChoosingRun,
        nursery: trio.Nursery,
        count: int,
        on_restart: Callable[[], object] | None,
        **options: Any,
    ) -> None:
        self._run, self._nursery, self._on_restart = run, nursery, on_restart
        self.store = SharedStore()
        self._options: dict[str, Any] = {
            "store": self.store,
            "grace": 0,
            "recover_every": _RECOVER_EVERY if count > 1 else None,
        } | options
        self._names = ["the process"] if count == 1 else [f"replica {number + 1}" for number in range(count)]
        self._processes: list[Process] = []
        self._may_have_lost_a_lease = False
        self.restarts = 0
        for name in self._names:
            self._start(Process(name, run.context))

    def _start(self, process: Process, *, again: bool = False) -> None:
        self._processes.append(process)
        name = "the application" if len(self._names) == 1 else process.name
        process.context.run(partial(self._nursery.start_soon, self._live, process, again, name=name))

    async def _live(self, process: Process, again: bool) -> None:
        try:
            if again:
                self._run.story.tell(f"{process.name} starts again", stressed=True)
                if self._on_restart is not None:
                    await call_users(self._run, self._on_restart)
            async with open_runtime(**self._options) as runtime:
                with process.work:
                    async with trio.open_nursery() as process.commands:
                        process.runtime = runtime
                        await trio.sleep_forever()
        except Exception as error:
            if not (isinstance(error, SessionError) and self._only_the_store_failed(process)):
                self._run.raised("the runtime raised", error)
        await self._let_the_rest_end(process)
        if process.restarts:
            self._replace(process)
        else:
            self._processes.remove(process)

    def _only_the_store_failed(self, process: Process) -> bool:
        """Whether a freeze or an outage explains why its teardown was not clean."""
        reports = [owner.report for owner in self._owners_in(process) if owner.report]
        failed = {step.name for report in reports for step in report.steps if step.errors}
        is_the_users = "session_resources" in failed or any(report.stragglers for report in reports)
        return self._may_have_lost_a_lease and (failed <= {"hub_stop", "lease_release"} or not is_the_users)

    def _owners_in(self, process: Process) -> list[Ownership]:
        return [owner for lease, owner in self._run.invariants.owners.items() if self.store.takers[lease] is process]

    async def _let_the_rest_end(self, process: Process) -> None:
        """As a program does on its way out: cancel the asyncio tasks, and wait for them and for the threads."""

        def busy() -> list[Runner]:
            return [each for each in self._run.strands_of(process) if not each.is_idle]

        for strand in busy():
            if isinstance(strand, AsyncioTask):
                self._run.story.tell(f"{process.name} ends, and cancels {name_of(strand)}")
                strand.task.cancel()
        with trio.move_on_after(_SECONDS_TO_EXIT if busy() else float("inf")):
            await self._run.until(lambda: not busy())
        for strand in busy():
            self._run.could_not_try(f"the rest of {name_of(strand)}, which still ran an hour after its process")

    def _replace(self, process: Process) -> None:
        self.restarts += 1
        self._run.clocks.restart()
        self._processes.remove(process)
        self._run.kill_process(process, heir := Process(process.name, self._run.context))
        process.drop_commands()
        self._start(heir, again=True)

    # Commands

    def serving(self) -> list[Process]:
        ready = (each for each in self._processes if each.runtime and not (each.is_leaving or each.is_frozen))
        return sorted(ready, key=lambda process: process.name)

    async def send(self, command: Callable[[Runtime], Awaitable[T]], what: str | None = None) -> T:
        """Run a command in a process, and again in another if that ends first, as a client would.

        One that is named by `what` lands on any replica, and any other on the session's owner.
        """
        while True:
            await self._run.until(self.serving)
            if not (serving := self.serving()):
                continue
            process = next((each for each in serving if each is self.store.owner), serving[0])
            if what is not None and len(serving) > 1:
                process = serving[self._run.choose([Option(f"{what}: {each.name}", answer=True) for each in serving])]
                self._run.story.tell(f"{what} goes to {process.name}")
            try:
                if (result := await self._run_in(process, command)) is not None:
                    return result.unwrap()
            except (LeaseHeldError, SessionError, SessionStoppedError, StoreError):
                if not (self._may_have_lost_a_lease or (self._run.disturbed and len(self._names) > 1)):
                    raise
                await trio.sleep(_SECONDS_TO_TRY_AGAIN)

    async def _run_in(self, process: Process, command: Callable[[Runtime], Awaitable[T]]) -> outcome.Outcome[T] | None:
        results: list[outcome.Outcome[T]] = []
        ended, scope = trio.Event(), trio.CancelScope()

        async def run(runtime: Runtime) -> None:
            with scope:
                try:
                    results.append(outcome.Value(await command(runtime)))
                except Exception as error:
                    results.append(outcome.Error(error))
                ended.set()

        assert process.runtime is not None
        process.context.run(partial(process.commands.start_soon, run, process.runtime, name="the user"))
        process.waiters.add(ended)
        try:
            await ended.wait()
        finally:
            process.waiters.remove(ended)
            scope.cancel()
        return results[0] if results else None

    async def stop(self) -> None:
        """Have every process leave its runtime. It returns early if one crashes meanwhile, and so starts again."""
        await self._run.until(lambda: len(self.serving()) == len(self._processes))
        restarts = self.restarts
        for process in self.serving():
            process.is_leaving = True
            process.work.cancel()
        await self._run.until(lambda: self.restarts > restarts or not self._processes)

    @property
    def are_stopped(self) -> bool:
        return not self._processes

    # Faults

    def faults(self) -> dict[str, Callable[[], None]]:
        faults: dict[str, Callable[[], None]] = {}
        serving = self.serving()
        for process in sorted(self._processes, key=lambda process: process.name):
            if not (process.is_leaving or process.is_frozen):
                name = "the runtime" if len(self._names) == 1 else process.name
                faults[f"{name} is shut down"] = partial(self._shut_down, process)
            faults[f"{process.name} crashes"] = partial(self._crash, process)
            if process in serving and len(serving) > 1 and process is self.store.owner:
                faults[f"{process.name} freezes"] = partial(self._freeze, process)
        if len(serving) > 1:
            faults[f"the store goes away for {_OUTAGE} s"] = self._take_the_store_away
        return faults

    def crash_of(self, runner: Runner) -> str | None:
        process = runner.context.get(current_process)
        return f"{process.name} crashes" if isinstance(process, Process) and process in self._processes else None

    def _shut_down(self, process: Process) -> None:
        process.is_leaving = process.restarts = True
        process.work.cancel()
        process.drop_commands()

    def _crash(self, process: Process) -> None:
        self.store.drop_leases(process)
        for owner in self._owners_in(process):
            owner.crashes()
        self._replace(process)

    def _freeze(self, process: Process) -> None:
        async def wake() -> None:
            with trio.move_on_after(_LONGEST_FREEZE):
                await self._run.until(lambda: self.store.owner is not process)
            # In production its tools race with the renewal that tells it of the loss.
            for what, thaw in zip(("wakes", "reaches the store again"), thaws, strict=True):
                await self._run.pause(f"{process.name} {what}", is_told=False)
                if process in self._processes:
                    self._run.story.tell(f"{process.name} {what}", stressed=True)
                    thaw()
            process.is_frozen = False

        thaws = self._run.freeze_process(process)
        process.is_frozen = self._may_have_lost_a_lease = True
        process.drop_commands()
        for owner in self._owners_in(process):
            owner.unrenewed = owner.has_frozen = True
        self.start_soon(wake, "the machine")

    def _take_the_store_away(self) -> None:
        self._may_have_lost_a_lease = True
        self.store.outage(_OUTAGE)

    def start_soon(self, fn: Callable[[], Awaitable[object]], name: str) -> None:
        """Start a task that is part of no process."""
        self._run.context.copy().run(partial(self._nursery.start_soon, fn, name=name))


async def call_users(run: ChoosingRun, fn: Callable[..., Any], *args: object) -> Any:
    """Call a function of the test on the user's event loop, and await what it returns if that can be awaited."""
    if run.loop is not None:
        return await on_host(fn, *args)
    value = fn(*args)
    return await value if inspect.isawaitable(value) else value
