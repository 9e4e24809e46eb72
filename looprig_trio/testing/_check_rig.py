"""`check_rig`: a scenario that any rig can be put through. It plays the application, its users and bad luck."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import trio

from .._base.kinds import StepKind, TurnFailureReason, WaitKind
from .._base.step_ids import is_step_id
from .._rig.definitions import Rig, takes_one_argument
from .._runtime.hosting import open_runtime
from .._runtime.runtime import Runtime
from .._session.handle import Session
from ..errors import GateError, InvalidArgumentError, LooprigError, SessionError, SessionStoppedError, TurnFailedError
from ..event import Gate, StepStarted, Wait
from ..protocols._reply import Reply
from ..protocols._store import Lease, Summary
from . import _internals
from ._checkpoints import CRASH, CheckpointRun
from ._explore import Exploration, check_as
from ._faults import FaultyStore
from ._run import Option, current_run
from ._tasks import family

__tracebackhide__ = True  # pytest leaves this module's frames out

Make: TypeAlias = Callable[[], tuple[Rig, Callable[..., object]]]
Deps: TypeAlias = Callable[[str], Awaitable[Any] | Any] | None

_SESSION = "session"
_SHUTDOWN, _INTERRUPT = "the runtime is shut down", "the session is interrupted"
_DECISIONS = Option("the gate is approved"), Option("the gate is denied")
_NO_ANSWER = Option("nobody answers in time")
_MOST_LATER_TURNS = 3  # an agent may always set itself another reminder
_PATIENCE = 86_400  # seconds with nothing stored, after which a function is taken to need a value from outside


def check_rig(
    make: Make,
    *inputs: Any,
    deps: Deps = None,
    max_runs: int = 2000,
    seed: int = 0,
    replay: str | None = None,
) -> Exploration:
    """Give a rig some inputs, and shut it down, interrupt it or crash it at every point, in its tools and steps too.

    `make()` is called for each run, and gives `(rig, verify)`. The inputs are asked one after another, each gate is
    approved or denied, and the runtime is restarted until the work is over. Then `verify()` is called. One that
    takes an argument gets a list with each input's `Reply` or error. `deps` is as for `open_runtime`, and the other
    options are as for `check`.

    Raises `ExplorationError` if `verify` raises, if a teardown is not clean, and wherever `check` would.
    """
    if not callable(make):
        raise InvalidArgumentError(f"make must be a function that returns (rig, verify); got {make!r}")
    if not inputs:
        raise InvalidArgumentError('check_rig needs an input to give the rig, as in check_rig(make, "Hello.")')
    locks = _internals.Locks()

    async def scenario() -> None:
        locks.forget()
        made = make()
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], Rig) and callable(made[1])):
            raise InvalidArgumentError(f"make() must return (rig, verify); got {made!r:.200}")
        await _Trial(made[0], inputs, deps, locks).play(made[1])

    arguments = [getattr(make, "__name__", "make"), *map(repr, inputs)]
    if not arguments[0].isidentifier() or sum(map(len, arguments)) > 200:
        arguments = ["make", "*inputs"]
    arguments += [] if deps is None else ["deps=deps"]
    with locks.watching():
        return check_as(f"check_rig({', '.join(arguments)}", scenario, max_runs, seed, replay)


class _Store(FaultyStore):
    """The store of a `check_rig` run. Its only fault is `crash()`, and it sets `next_commit` on each append."""

    def __init__(self) -> None:
        super().__init__(script={})
        self.next_commit = trio.Event()

    async def append(self, lease: Lease, expected: int, records: Sequence[bytes], summary: Summary) -> None:
        await super().append(lease, expected, records, summary)
        self.next_commit.set()
        self.next_commit = trio.Event()


class _Trial:
    """One run: a process, at most one fault, and a second process if the fault ended the first."""

    def __init__(self, rig: Rig, inputs: tuple[Any, ...], deps: Deps, locks: _internals.Locks) -> None:
        run = current_run.get()
        assert isinstance(run, CheckpointRun)
        self._run, self._rig, self._inputs, self._deps, self._locks = run, rig, inputs, deps, locks
        self._store = _Store()
        self._outcomes: list[Reply | LooprigError] = []
        self._work = trio.CancelScope()
        self._ended = trio.Event()
        self._restart = False
        self._unanswered_until: str | None = None  # the end of the wait with this id

    async def play(self, verify: Callable[..., object]) -> None:
        async with trio.open_nursery() as processes:
            self._run.faults = {_SHUTDOWN: self._shut_down, CRASH: partial(self._crash, processes)}
            processes.start_soon(self._process, name="the application")
            await self._ended.wait()
            self._run.faults = {}
            if self._restart:
                self._run.story.tell("the process starts again")
                self._work, self._ended = trio.CancelScope(), trio.Event()
                processes.start_soon(self._process, name="the application")
                await self._ended.wait()
            await self._verify(verify)
            self._run.partial |= self._has_awaited_a_value()  # what the function does with one was not tried
            self._run.invariants.finish()
            self._run.end()  # only now may the dead be unwound

    def _has_awaited_a_value(self) -> bool:
        events = (event for owner in self._run.invariants.owners.values() for event in owner.events)
        return any(isinstance(event, StepStarted) and event.kind is StepKind.RECEIVE for event in events)

    async def _verify(self, verify: Callable[..., object]) -> None:
        try:
            verdict = verify(self._outcomes) if takes_one_argument(verify) else verify()
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
        except (KeyboardInterrupt, trio.Cancelled):
            raise
        except BaseException as error:  # pytest.fail() raises no Exception
            self._run.raised("verify() raised", error)
        else:
            if verdict is False:
                self._run.fail("verify", "verify() returned False")

    def _shut_down(self) -> None:
        self._restart = True
        self._work.cancel()

    def _crash(self, processes: trio.Nursery) -> None:
        self._restart = True
        self._run.kill([task for process in processes.child_tasks for task in family(process)])
        self._locks.reset()
        self._store.crash()
        self._run.invariants.crashed()
        self._ended.set()

    async def _process(self) -> None:
        try:
            async with open_runtime(self._rig, store=self._store, deps=self._deps, grace=0) as runtime:
                with self._work:
                    await self._serve(runtime, await runtime.session(_SESSION))
                for fault in _SHUTDOWN, _INTERRUPT:
                    self._run.faults.pop(fault, None)
        except Exception as error:
            self._run.raised("the runtime raised", error)
        self._ended.set()

    async def _serve(self, runtime: Runtime, session: Session) -> None:
        async with trio.open_nursery() as nursery:
            if self._run.faults:
                self._run.faults[_INTERRUPT] = partial(nursery.start_soon, session.interrupt)
            nursery.start_soon(self._attend, runtime, session, name="the user")
            while (number := len(self._outcomes)) < len(self._inputs):
                try:
                    self._outcomes.append(await session.ask(self._inputs[number], key=f"input {number + 1}"))
                except (SessionError, SessionStoppedError, InvalidArgumentError):
                    raise
                except LooprigError as error:
                    if isinstance(error, TurnFailedError) and error.reason is TurnFailureReason.INVALID_INPUT:
                        self._run.raised(f"input {number + 1} gave", error)  # or it would pass with nothing run
                    self._outcomes.append(error)
            await self._later_work(session)
            self._run.faults.pop(_INTERRUPT, None)
            nursery.cancel_scope.cancel()

    async def _later_work(self, session: Session) -> None:
        """Wait for what the inputs have left behind: children in the background, and input that is due later."""
        await session.wait_idle()
        for _ in range(_MOST_LATER_TURNS):
            commit = self._store.next_commit
            if await self._due() is None:
                return
            await commit.wait()
            await session.wait_idle()
        self._run.partial |= await self._due() is not None

    async def _attend(self, runtime: Runtime, session: Session) -> None:
        """Answers each gate, and ends a turn that waits for a result from outside, since none will come."""
        while True:
            commit = self._store.next_commit
            is_parked, waits = await self._due() != 0, await self._waits(runtime)
            if commit.is_set() or any(wait.id == self._unanswered_until for wait in waits):
                pass
            elif gates := session.gates():
                await self._answer(runtime, session, gates[0])
            elif any(wait.due is not None for wait in waits):
                if is_parked and _timed(waits):  # nothing else could move, so no fault would come in this wait
                    await self._run.pause("the function waits")
            elif waits and is_parked:
                await self._give_up(session, commit)
            elif any(wait.name and wait.kind is WaitKind.DEFERRED_RESULT for wait in waits):
                with trio.move_on_after(_PATIENCE):  # another of its tasks may be at work, or only wait for this one
                    await commit.wait()
                    continue
                await self._give_up(session, commit)
            await commit.wait()

    async def _give_up(self, session: Session, commit: trio.Event) -> None:
        await self._run.pause("no result comes from outside")
        if not commit.is_set():
            await session.interrupt()

    async def _due(self) -> float | None:
        row = await self._store.describe(_SESSION)
        return None if row is None else row.summary.due

    async def _waits(self, runtime: Runtime) -> Sequence[Wait]:
        return (await runtime.status(_SESSION)).waits if self._store._journals[_SESSION].entries else ()

    async def _answer(self, runtime: Runtime, session: Session, gate: Gate) -> None:
        await self._run.pause(f"the gate of {gate.tool!r}")
        timed = _timed(await self._waits(runtime))
        if gate not in session.gates():
            return
        what = repr(gate.tool) if is_step_id(gate.id) else f"the call to {gate.tool!r}"
        decision = self._run.choose((*_DECISIONS, _NO_ANSWER) if timed else _DECISIONS)
        self._run.story.tell(f"{what} is {('approved', 'denied', 'left unanswered')[decision]}")
        if decision == len(_DECISIONS):
            self._unanswered_until = min(timed, key=lambda wait: wait.due or 0).id
        else:
            with suppress(GateError):  # an interrupt may be on its way
                await session.answer(gate.id, "deny" if decision else "approve", text="yes" if gate.question else None)


def _timed(waits: Sequence[Wait]) -> list[Wait]:
    """Those waits of durable functions that end by themselves."""
    return [wait for wait in waits if is_step_id(wait.id) and wait.due is not None]
