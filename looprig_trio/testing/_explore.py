"""`explore` and `check`: a scenario is run in one order after another, and the first that fails is told."""

import asyncio
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import trio

from .._base.logs import log
from .._base.text import printable
from ..errors import InvalidArgumentError, LooprigError
from ._choices import Chooser, ChoosingRun, current_run
from ._patching import here
from ._replay import MISFIT, Replay, by_number, digest_of, numbers_of
from ._run import Scenario, in_charge
from ._search import Search
from ._shrink import shrink
from ._story import Failure
from ._strands import Options
from ._takeover import taking_real_code
from ._unmarked import unmarked

__tracebackhide__ = True  # pytest leaves this module's frames out

_MOST_LISTED = 20


@attrs.frozen(kw_only=True)
class Exploration:
    """The result of an exploration in which no order failed. Its text says how much that shows.

    It is `exhausted` if its `runs` were all the orders within `max_faults`, and `not_tried` is empty. That holds, in
    words, what the runs met and could not vary. If `max_runs` ended the search, every order with up to `preemptions`
    was still run, unless that is `None`.

    From `explore`, `raised` describes each distinct exception of a tool, model or callback that the runtime handled,
    and `unmarked` names the code that awaited with no `pause`.
    """

    runs: int
    exhausted: bool
    not_tried: tuple[str, ...] = ()
    preemptions: int | None = None
    raised: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()
    _bounds: dict[str, int] = attrs.field(factory=dict, repr=False, hash=False)

    def __str__(self) -> str:
        if self.runs == 1:
            verdict = "the only order passes" if self.exhausted else "one order passes"
        elif "max_runs" in self._bounds:
            verdict = f"a sample of {self.runs:,} orders passes"
        else:
            verdict = f"{'all ' * self.exhausted}{self.runs:,} orders pass"
        if self._bounds:
            verdict += f" ({', '.join(f'{name}={bound}' for name, bound in self._bounds.items())})"
        if self.preemptions is not None:
            verdict += f", complete up to {self.preemptions} preemption{'s' * (self.preemptions != 1)}"
        verdict = ", but ".join([verdict, *self.raised, *([_hint(self.unmarked)] if self.unmarked else [])])
        return f"{verdict}. Not tried: {'; '.join(self.not_tried)}" if self.not_tried else verdict


def _hint(unmarked: tuple[str, ...]) -> str:
    return f"explore() had no pause() to vary in {', '.join(unmarked)}. testing.check needs no such marks"


class ExplorationError(LooprigError, AssertionError):
    """An order failed. The message tells its story, and passing `replay=error.replay` runs it again.

    `runs` is how many orders it took to find. `cause` is the exception, if the failure was one. `story` has every
    line, where the message folds those of undisturbed steps.
    """

    story = ""

    def __init__(self, message: str, replay: str, runs: int, cause: BaseException | None = None) -> None:
        super().__init__(message, cause)
        self.replay, self.runs = replay, runs


async def pause(label: str) -> None:
    """A point at which `explore` chooses who goes next. It can be cancelled. Elsewhere it is a plain checkpoint."""
    if not trio.lowlevel.in_trio_task():
        await asyncio.sleep(0)
    elif (run := current_run()) is None:
        await trio.lowlevel.checkpoint()
    else:
        await run.pause(str(label))


def explore(
    scenario: Scenario,
    *,
    max_runs: int = 2000,
    max_deadlines: int = 2,
    seed: int = 0,
    strict: bool = False,
    replay: str | None = None,
) -> Exploration:
    """Run `async scenario()` on a virtual clock, once for each order of pauses, deadlines and faults.

    - `max_runs`: with more orders than this, they are sampled.
    - `max_deadlines`: how often in one run a deadline may pass while a task is held at a pause.
    - `seed`: picks the sample, and the order of tasks that are runnable together.
    - `strict`: an exception in a tool, model or callback fails the order, unless it is one of this package's, such
      as `ToolError`. Otherwise only a failed `assert` does, and each of the others is logged once.
    - `replay`: runs just the order of an earlier `ExplorationError`.

    Raises `ExplorationError` if the scenario raises, hangs, or breaks an invariant of the runtime.
    """
    check_arguments("explore", scenario, max_runs=max_runs, max_deadlines=max_deadlines, seed=seed)
    options = Options(seed, every_await=False, strict=bool(strict), max_deadlines=max_deadlines)
    return Explorer(scenario, options, "explore(scenario").run(max_runs, replay)


def check(
    scenario: Scenario, *, asyncio: bool = False, max_runs: int = 2000, seed: int = 0, replay: str | None = None
) -> Exploration:
    """Run `async scenario()` on a virtual clock, once for each order of the awaits and threads in your own code.

    It needs no marks. Your sleeps and timeouts may end while another task could still run; the runtime's
    deadlines do not. With `asyncio=True` the scenario is asyncio code, and opens its runtime with `lr.aio`.
    `max_runs`, `seed` and `replay` are as for `explore`.

    Raises `ExplorationError` if the scenario raises or hangs, if a tool, model or callback raises anything but
    an error of this package, or if an invariant of the runtime breaks.
    """
    check_arguments("check", scenario, max_runs=max_runs, seed=seed)
    options = Options(seed, every_await=True, asyncio=bool(asyncio))
    return Explorer(scenario, options, "check(scenario" + ", asyncio=True" * options.asyncio).run(max_runs, replay)


def check_arguments(function: str, scenario: object, **counts: object) -> None:
    if not callable(scenario):
        raise InvalidArgumentError(f"scenario must be an async function, not its result; got {scenario!r}")
    if trio.lowlevel.in_trio_run() or asyncio._get_running_loop() is not None or here.run is not None:
        raise InvalidArgumentError(f"{function}() runs the event loop itself, so call it from a plain function")
    for name, value in counts.items():
        least = 1 if name in ("max_runs", "replicas") else 0
        if type(value) is not int or value < least:
            raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")


class Explorer:
    """Runs the orders of one scenario. `call` begins the line that tells the user how to replay a failure."""

    _run: ChoosingRun

    def __init__(self, scenario: Scenario, options: Options, call: str) -> None:
        self._scenario, self._options, self._call = scenario, options, call
        self._played = 0
        self._met_real_code = False
        self._not_tried: dict[str, None] = {}
        self._raised: dict[str, Failure] = {}
        self._awaited: dict[str, str] = {}
        self._marked: set[str] = set()

    def run(self, max_runs: int, replay: str | None) -> Exploration:
        if replay is None:
            return self._search(max_runs)
        order, options = Replay.parse(replay, of_check=self._options.every_await), self._options
        strict = options.strict or order.strict
        self._options = options._replace(seed=order.seed, max_deadlines=order.max_deadlines, strict=strict)
        return self._replay(order)

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        with in_charge(lambda: self._run), taking_real_code(every_await=self._options.every_await):
            try:
                yield
            finally:
                vars(self).pop("_run", None)
                if self._met_real_code:
                    gc.collect()  # here, where what the runs have left open gives no warning

    def _search(self, max_runs: int) -> Exploration:
        search = Search(self._options.seed, max_runs, self._options.max_faults or 0)
        with self._in_charge():
            while search.runs < max_runs and not search.finished:
                search.end(self._play(search.choose))
                if self._run.failure is not None:
                    raise self._error(shrink(self._play, self._run), search.runs)
        if search.strayed:
            self._not_tried["any order for certain, since the same choices did not always lead to the same place"] = (
                None
            )
        result = self._result(search.runs, None if search.finished else max_runs)
        return attrs.evolve(result, exhausted=search.finished and not result.not_tried, preemptions=search.preemptions)

    def _replay(self, order: Replay) -> Exploration:
        with self._in_charge():
            run = self._play(by_number(order.numbers))
            if not order.fits(run) and (run.failure is None or run.failure.kind != "off course"):
                if run.failure is None:
                    run.failure = Failure("off course", MISFIT, None)
                else:
                    run.failure = run.failure._replace(message=f"{run.failure.message}\nBut {MISFIT}")
            if run.failure is not None:
                raise self._error(run, 1)
            del run
        return self._result(1, None)

    def _play(self, chooser: Chooser) -> ChoosingRun:
        run = self._run = ChoosingRun(chooser, self._options)
        run.notes_unmarked, run.awaited = not self._played, self._awaited
        run.execute(self._scenario)
        self._played += 1
        self._met_real_code |= run.may_stray
        self._marked |= run.marked
        self._not_tried |= run.not_tried
        for handled in run.handled:
            if len(self._raised) < _MOST_LISTED:
                self._raised.setdefault(handled.kind, handled)
        return run

    def _result(self, runs: int, max_runs: int | None) -> Exploration:
        raised = {printable(each.message): each.cause for each in self._raised.values()}
        for message, cause in raised.items():
            log.warning("%s. With strict=True, explore() fails on that", message, exc_info=cause)
        not_tried = list(map(printable, self._not_tried))[:_MOST_LISTED]
        if places := unmarked(self._awaited, self._marked):
            log.warning("%s", _hint(places))
        bounds = {"max_faults": self._options.max_faults, "max_runs": max_runs}
        return Exploration(
            runs=runs,
            exhausted=False,
            not_tried=tuple(not_tried),
            raised=tuple(raised),
            unmarked=places,
            bounds={name: bound for name, bound in bounds.items() if bound is not None},
        )

    def _error(self, run: ChoosingRun, runs: int) -> ExplorationError:
        assert run.failure is not None
        options = self._options
        order = Replay(seed=options.seed, numbers=numbers_of(run), max_deadlines=options.max_deadlines)
        if options.every_await:
            replay = str(attrs.evolve(order, steps=len(run.steps), digest=digest_of(run.steps)))
        else:
            replay = str(attrs.evolve(order, strict=options.strict))
        lines = [*map(printable, run.failure.message.splitlines()), ""]
        if story := run.story.lines():
            lines += ["The shortest order found:", *story, ""]
        lines.append(f'Found in run {runs:,}. To see it again: {self._call}, replay="{replay}")')
        error = ExplorationError("\n".join(lines), replay, runs, run.failure.cause)
        error.story = "\n".join(run.story.lines(whole=True))
        return error
