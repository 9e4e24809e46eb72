"""`check_rig`: a scenario that any rig can be put through. It plays the application, its users and bad luck."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import attrs
import trio

from .._base.kinds import TurnFailureReason
from .._rig.definitions import Rig, need, takes_one_argument
from .._runtime.runtime import Runtime
from ..aio._rig import hosted, hosted_rig
from ..errors import (
    InvalidArgumentError,
    LooprigError,
    SessionError,
    SessionStoppedError,
    StoreError,
    TurnFailedError,
)
from ..protocols._reply import Reply
from ..protocols.bridge import runs_on_trio
from ._attendant import Attendant, due_time
from ._choices import ChoosingRun, current_run
from ._explore import Exploration, Explorer, check_arguments
from ._replicas import SESSION, Replicas, call_users
from ._strands import Options

__tracebackhide__ = True  # pytest leaves this module's frames out

Made: TypeAlias = tuple[Rig, Callable[..., object]]
Make: TypeAlias = Callable[[], Made | Awaitable[Made]]
Deps: TypeAlias = Callable[[str], Awaitable[Any] | Any] | None

_MOST_LATER_TURNS = 3  # an agent may always set itself another reminder
_SECONDS_FOR_THE_OUTSIDE = 86_400


def check_rig(
    make: Make,
    *inputs: Any,
    deps: Deps = None,
    asyncio: bool = False,
    max_faults: int = 1,
    replicas: int = 1,
    on_restart: Callable[[], object] | None = None,
    results: Mapping[str, Any] | None = None,
    max_runs: int = 2000,
    seed: int = 0,
    replay: str | None = None,
) -> Exploration:
    """Give a rig some inputs, and shut it down, interrupt it or crash it at every point, in its tools and steps too.

    `make()` is called for each run, and gives `(rig, verify)`. The inputs are asked one after another, each gate is
    approved or denied, and the runtime is restarted until the work is over. Then `verify()` is called. One that
    takes an argument gets a list with each input's `Reply` or error.

    - `deps`: as for `open_runtime`.
    - `asyncio`: your code is asyncio's, as under `lr.aio`.
    - `max_faults`: how many can come in one run. The passing of a tool's or a step's `timeout` is one too.
    - `replicas`: with several, a command lands on any, and a fault can also freeze one or take the store away.
    - `on_restart`: called whenever a process starts again, to empty what it would have lost.
    - `results`: the value for each tool that defers and each `ctx.receive`, by name. The default is `"ok"`. Each also
      gets an error, and nothing.

    The other options are as for `check`. Raises `ExplorationError` if `verify` raises, if a teardown is not clean,
    and wherever `check` would.
    """
    if not callable(make):
        raise InvalidArgumentError(f"make must be a function that returns (rig, verify); got {make!r}")
    if not inputs:
        raise InvalidArgumentError('check_rig needs an input to give the rig, as in check_rig(make, "Hello.")')
    check_arguments("check_rig", make, max_faults=max_faults, replicas=replicas, max_runs=max_runs, seed=seed)
    need(on_restart is None or callable(on_restart), "on_restart", "must be a function")
    need(results is None or isinstance(results, Mapping), "results", "must map names to values")
    unused = dict.fromkeys(results or ())

    @runs_on_trio
    async def scenario() -> None:
        run = current_run()
        assert run is not None
        run.varies = False
        made = await call_users(run, make)
        if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], Rig) and callable(made[1])):
            raise InvalidArgumentError(f"make() must return (rig, verify); got {made!r:.200}")
        options = {"rig": hosted_rig(made[0]), "deps": hosted(deps)} if asyncio else {"rig": made[0], "deps": deps}
        async with trio.open_nursery() as nursery:
            processes = Replicas(run, nursery, replicas, on_restart, **options)
            await _Trial(run, processes, Attendant(run, processes, results or {}, unused)).play(inputs, made[1])

    arguments = [getattr(make, "__name__", "make"), *map(repr, inputs)]
    if not arguments[0].isidentifier() or sum(map(len, arguments)) > 200:
        arguments = ["make", "*inputs"]
    arguments += [f"{name}={name}" for name, value in (("deps", deps), ("on_restart", on_restart)) if value]
    arguments += ["results=results"] * bool(results) + ["asyncio=True"] * bool(asyncio)
    arguments += [
        f"{name}={value}" for name, value in (("max_faults", max_faults), ("replicas", replicas)) if value != 1
    ]
    options = Options(seed, every_await=True, max_faults=max_faults, asyncio=bool(asyncio))
    result = Explorer(scenario, options, f"check_rig({', '.join(arguments)}").run(max_runs, replay)
    missed = tuple(f"results[{name!r}], since nothing of that name waited for a value" for name in unused)
    return attrs.evolve(result, not_tried=result.not_tried + missed, exhausted=result.exhausted and not missed)


class _Trial:
    """One run: the inputs, the work that they leave behind, the last teardown, and the verdict."""

    def __init__(self, run: ChoosingRun, replicas: Replicas, attendant: Attendant) -> None:
        self._run, self._replicas, self._attendant = run, replicas, attendant
        self._interrupts = 0  # that are on their way

    async def play(self, inputs: tuple[Any, ...], verify: Callable[..., object]) -> None:
        run, replicas = self._run, self._replicas
        run.varies, run.faults, run.crash_of = True, self._faults, replicas.crash_of
        replicas.start_soon(self._attendant.attend, "the user")
        await run.until(lambda: replicas.serving())
        outcomes = [await self._ask(number, input) for number, input in enumerate(inputs, 1)]
        while not replicas.are_stopped:
            await replicas.send(self._later_work)
            await run.until(lambda: not self._interrupts)
            await replicas.stop()
        if run.outside_calls:
            with trio.move_on_after(_SECONDS_FOR_THE_OUTSIDE) as waiting:
                await run.until(lambda: not run.outside_calls)
            if waiting.cancelled_caught:
                run.could_not_try("the end of a call to outside() that took over a day")
        run.varies = False
        await self._verify(verify, outcomes)
        run.last_look()
        run.invariants.finish()
        run.end()  # only now may the dead be unwound

    def _faults(self) -> dict[str, Callable[[], None]]:
        faults = self._replicas.faults()
        if self._replicas.serving() and self._replicas.store.has_the_session:
            faults["the session is interrupted"] = self._interrupt
        return faults

    def _interrupt(self) -> None:
        async def interrupt() -> None:
            await self._replicas.send(lambda runtime: runtime.ref(SESSION).interrupt(), "the interrupt")
            self._interrupts -= 1

        self._interrupts += 1
        self._replicas.start_soon(interrupt, "the user")

    async def _ask(self, number: int, input: Any) -> Reply | LooprigError:
        name = f"input {number}"
        try:
            return await self._replicas.send(lambda runtime: runtime.ref(SESSION).ask(input, key=name), name)
        except (SessionError, SessionStoppedError, StoreError, InvalidArgumentError) as error:
            self._run.raised("the runtime raised", error)
            return error
        except LooprigError as error:
            if isinstance(error, TurnFailedError) and error.reason is TurnFailureReason.INVALID_INPUT:
                self._run.raised(f"{name} gave", error)  # or it would pass with nothing run
            return error

    async def _later_work(self, runtime: Runtime) -> None:
        """Wait for what the inputs have left behind: children in the background, and input that is due later."""
        store, session = self._replicas.store, await runtime.session(SESSION)
        await session.wait_idle()
        for _ in range(_MOST_LATER_TURNS):
            news = store.news
            if due_time(store) is None:
                return
            await news.wait()
            await session.wait_idle()
        if due_time(store) is not None:
            self._run.could_not_try(f"input that is due after {_MOST_LATER_TURNS} more turns")

    async def _verify(self, verify: Callable[..., object], outcomes: list[Reply | LooprigError]) -> None:
        try:
            verdict = await call_users(self._run, verify, *[outcomes] * takes_one_argument(verify))
        except (KeyboardInterrupt, trio.Cancelled):
            raise
        except BaseException as error:  # pytest.fail() raises no Exception
            self._run.raised("verify() raised", error)
        else:
            if verdict is False:
                self._run.fail("verify", "verify() returned False")
