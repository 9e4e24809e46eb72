"""`explore` and `check`: a scenario is run in one order after another, and the first that fails is told."""

import attrs
import trio

from .._base.logs import log
from .._base.text import printable
from ..errors import InvalidArgumentError, LooprigError
from ._checkpoints import CheckpointRun
from ._replay import MISFIT, Replay, by_number, digest_of, numbers_of
from ._run import Chooser, Scenario, ScenarioRun, in_charge
from ._search import FewestChangesFirst, RandomSearch
from ._shrink import shrink
from ._story import Failure
from ._unmarked import UnmarkedRun

__tracebackhide__ = True  # pytest leaves this module's frames out


_MOST_RAISED = 20


@attrs.frozen(kw_only=True)
class Exploration:
    """The result of an exploration in which no order failed.

    If it is `exhausted`, its `runs` were all the orders, and otherwise a sample. `raised` describes each distinct
    exception of a tool, model or callback that the runtime handled. `unmarked` names the code that awaited with no
    `pause`, so that `explore` could not vary it.
    """

    runs: int
    exhausted: bool
    raised: tuple[str, ...] = ()
    unmarked: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.runs == 1:
            verdict = "the only order passes" if self.exhausted else "one order passes"
        else:
            verdict = f"all {self.runs:,} orders pass" if self.exhausted else f"a sample of {self.runs:,} orders passes"
        return ", but ".join([verdict, *self.raised, *([_hint(self.unmarked)] if self.unmarked else [])])


def _hint(unmarked: tuple[str, ...]) -> str:
    return f"explore() had no pause() to vary in {', '.join(unmarked)}. testing.check needs no such marks"


class ExplorationError(LooprigError, AssertionError):
    """An order failed. The message tells its story, and passing `replay=error.replay` runs it again.

    `runs` is how many orders it took to find. `cause` is the exception, if the failure was one.
    """

    def __init__(self, message: str, replay: str, runs: int, cause: BaseException | None = None) -> None:
        super().__init__(message, cause)
        self.replay, self.runs = replay, runs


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
    _check_arguments("explore", scenario, max_runs=max_runs, max_deadlines=max_deadlines, seed=seed)
    if replay is None:
        return _Pauses(scenario, seed, max_deadlines, bool(strict)).search(RandomSearch(seed), max_runs)
    order = Replay.parse(replay, of_check=False)
    return _Pauses(scenario, order.seed, order.max_deadlines, bool(strict) or order.strict).replay(order)


def check(scenario: Scenario, *, max_runs: int = 2000, seed: int = 0, replay: str | None = None) -> Exploration:
    """Run `async scenario()` on a virtual clock, once for each order of the checkpoints in your own code.

    It needs no marks. Your sleeps and timeouts may end while another task could still run; the runtime's
    deadlines do not. `max_runs`, `seed` and `replay` are as for `explore`.

    Raises `ExplorationError` if the scenario raises or hangs, if a tool, model or callback raises anything but
    an error of this package, or if an invariant of the runtime breaks.
    """
    return check_as("check(scenario", scenario, max_runs, seed, replay)


def check_as(call: str, scenario: Scenario, max_runs: int, seed: int, replay: str | None) -> Exploration:
    """Do what `check` does. `call` begins the line that tells the user how to replay a failure."""
    _check_arguments(call.partition("(")[0], scenario, max_runs=max_runs, seed=seed)
    if replay is None:
        return _Checkpoints(scenario, seed, call).search(FewestChangesFirst(seed), max_runs)
    order = Replay.parse(replay, of_check=True)
    return _Checkpoints(scenario, order.seed, call).replay(order)


def _check_arguments(function: str, scenario: object, **counts: object) -> None:
    if not callable(scenario):
        raise InvalidArgumentError(f"scenario must be an async function, not its result; got {scenario!r}")
    if trio.lowlevel.in_trio_run():
        raise InvalidArgumentError(f"{function}() runs Trio itself, so call it from a plain function")
    for name, value in counts.items():
        least = 1 if name == "max_runs" else 0
        if type(value) is not int or value < least:
            raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")


class _Player:
    """Runs orders of one scenario. A subclass says what the choices are."""

    _run: ScenarioRun
    _runs_to_shrink = 500

    def __init__(self, scenario: Scenario, seed: int, call: str) -> None:
        self._scenario, self._seed, self._call = scenario, seed, call

    def _new_run(self, chooser: Chooser) -> ScenarioRun:
        raise NotImplementedError

    def _replay_of(self, run: ScenarioRun) -> Replay:
        raise NotImplementedError

    def _result(self, runs: int, exhausted: bool) -> Exploration:
        return Exploration(runs=runs, exhausted=exhausted)

    def search(self, search: RandomSearch, max_runs: int) -> Exploration:
        whole = True
        with in_charge(lambda: self._run):
            while search.runs < max_runs and not search.finished:
                run = self._play(search.choose)
                search.end(run)
                whole = whole and not run.partial
                if run.failure is not None:
                    raise self._error(shrink(self._play, run, self._runs_to_shrink), search.runs)
        return self._result(search.runs, search.finished and whole)

    def replay(self, order: Replay) -> Exploration:
        with in_charge(lambda: self._run):
            run = self._play(by_number(order.numbers))
        if not order.fits(run) and (run.failure is None or run.failure.kind != "off course"):
            if run.failure is None:
                run.failure = Failure("off course", MISFIT, None)
            else:
                run.failure = run.failure._replace(message=f"{run.failure.message}\nBut {MISFIT}")
        if run.failure is not None:
            raise self._error(run, 1)
        return self._result(1, False)

    def _play(self, chooser: Chooser) -> ScenarioRun:
        self._run = self._new_run(chooser)
        self._run.execute(self._scenario)
        return self._run

    def _error(self, run: ScenarioRun, runs: int) -> ExplorationError:
        assert run.failure is not None
        replay = str(self._replay_of(run))
        lines = [*map(printable, run.failure.message.splitlines()), ""]
        if story := run.story.lines():
            lines += ["The shortest order found:", *story, ""]
        lines.append(f'Found in run {runs:,}. To see it again: {self._call}, replay="{replay}")')
        return ExplorationError("\n".join(lines), replay, runs, run.failure.cause)


class _Pauses(_Player):
    def __init__(self, scenario: Scenario, seed: int, max_deadlines: int, strict: bool) -> None:
        super().__init__(scenario, seed, "explore(scenario")
        self._max_deadlines, self._strict = max_deadlines, strict
        self._raised: dict[str, Failure] = {}
        self._marked: set[str] = set()
        self._first: UnmarkedRun | None = None

    def _new_run(self, chooser: Chooser) -> ScenarioRun:
        if self._first is not None:
            return ScenarioRun(chooser, self._seed, self._max_deadlines, self._strict)
        self._first = UnmarkedRun(chooser, self._seed, self._max_deadlines, self._strict)
        return self._first

    def _play(self, chooser: Chooser) -> ScenarioRun:
        run = super()._play(chooser)
        self._marked |= run.marked
        for handled in run.handled:
            if len(self._raised) < _MOST_RAISED:
                self._raised.setdefault(handled.kind, handled)
        return run

    def _replay_of(self, run: ScenarioRun) -> Replay:
        return Replay(seed=self._seed, numbers=numbers_of(run), max_deadlines=self._max_deadlines, strict=self._strict)

    def _result(self, runs: int, exhausted: bool) -> Exploration:
        raised = {printable(each.message): each.cause for each in self._raised.values()}
        for message, cause in raised.items():
            log.warning("%s. With strict=True, explore() fails on that", message, exc_info=cause)
        unmarked = self._first.unmarked(self._marked) if self._first else ()
        if unmarked:
            log.warning("%s", _hint(unmarked))
        return Exploration(runs=runs, exhausted=exhausted, raised=tuple(raised), unmarked=unmarked)


class _Checkpoints(_Player):
    _runs_to_shrink = 150  # its search tries the simple orders first

    def _new_run(self, chooser: Chooser) -> ScenarioRun:
        return CheckpointRun(chooser, self._seed)

    def _replay_of(self, run: ScenarioRun) -> Replay:
        return Replay(seed=self._seed, numbers=numbers_of(run), steps=len(run.steps), digest=digest_of(run.steps))
