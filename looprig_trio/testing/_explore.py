"""The search over a scenario's orders, and the shrinking of one that fails."""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs
import trio

from .._base.text import printable
from ..errors import InvalidArgumentError, LooprigError
from . import _internals
from ._run import Chooser, OffCourseError, Option, Run, Scenario
from ._story import Failure

log = logging.getLogger("looprig_trio")

_SHRINK_RUNS = 500
_SHRINK_BATCHES = 100_000
_RARE_WEIGHT = 0.1
_MOST_RAISED = 20
_REPLAY = re.compile(r"s(\d{1,99})d(\d{1,99})(x?)((?:-\d{1,9})*)")  # seed, deadlines, strict, choices

_NOT_DETERMINISTIC = (
    "the scenario is not deterministic: {}. Make all its state inside it, and keep random numbers, "
    "real time and the order of sets out of it."
)


@attrs.frozen(kw_only=True)
class Exploration:
    """No order failed in `runs` runs. If it is `exhausted` those were all of them, and otherwise a sample.

    `raised` describes each distinct exception of a tool, model or callback that the runtime handled.
    """

    runs: int
    exhausted: bool
    raised: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.runs == 1:
            verdict = "the only order passes" if self.exhausted else "one order passes"
        else:
            verdict = f"all {self.runs:,} orders pass" if self.exhausted else f"a sample of {self.runs:,} orders passes"
        return ", but ".join([verdict, *self.raised])


class ExplorationError(LooprigError, AssertionError):
    """An order failed. The message tells its story, and `explore(scenario, replay=error.replay)` runs it again.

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
    if not callable(scenario):
        raise InvalidArgumentError(f"scenario must be an async function, not its result; got {scenario!r}")
    if trio.lowlevel.in_trio_run():
        raise InvalidArgumentError("explore() runs Trio itself, so call it from a plain function")
    for name, value, least in ("max_runs", max_runs, 1), ("max_deadlines", max_deadlines, 0), ("seed", seed, 0):
        if type(value) is not int or value < least:
            raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")
    if replay is not None:
        return _replay(scenario, replay, strict)

    tree, runs = _Tree(seed), 0
    with _Player(scenario, seed, max_deadlines, strict).in_charge() as player:
        while runs < max_runs and not tree.root.finished:
            runs += 1
            run = player.play(tree.choose)
            if run.failure is None:
                tree.end(run)
            if run.failure is not None:
                raise player.error(_shrink(player, run), runs)
    return player.result(runs, tree.root.finished)


def _replay(scenario: Scenario, replay: str, strict: bool) -> Exploration:
    parsed = _REPLAY.fullmatch(replay.strip()) if isinstance(replay, str) else None
    if parsed is None:
        raise InvalidArgumentError(f"replay must be the .replay of an ExplorationError; got {replay!r}")
    with _Player(scenario, int(parsed[1]), int(parsed[2]), strict or bool(parsed[3])).in_charge() as player:
        run = player.play(_by_number([int(number) for number in parsed[4].split("-")[1:]]))
        if run.failure is not None:
            raise player.error(run, 1)
    return player.result(1, False)


class _Player:
    _run: Run

    def __init__(self, scenario: Scenario, seed: int, max_deadlines: int, strict: bool) -> None:
        self._scenario, self._seed, self._max_deadlines, self._strict = scenario, seed, max_deadlines, bool(strict)
        self._raised: dict[str, Failure] = {}

    @contextmanager
    def in_charge(self) -> Iterator["_Player"]:
        def into_the_story(record: logging.LogRecord) -> bool:
            self._run.on_log(record)
            return False

        loggers = [logging.getLogger("looprig_trio"), logging.getLogger("looprig_actors")]
        for logger in loggers:
            logger.addFilter(into_the_story)
        try:
            with _internals.taking_over(lambda batch: self._run.order(batch), lambda: self._run.on_thread()):
                yield self
        finally:
            for logger in loggers:
                logger.removeFilter(into_the_story)

    def play(self, chooser: Chooser) -> Run:
        self._run = Run(chooser, self._seed, self._max_deadlines, self._strict)
        self._run.execute(self._scenario)
        for handled in self._run.handled:
            if len(self._raised) < _MOST_RAISED:
                self._raised.setdefault(handled.kind, handled)
        return self._run

    def result(self, runs: int, exhausted: bool) -> Exploration:
        raised = {printable(each.message): each.cause for each in self._raised.values()}
        for message, cause in raised.items():
            log.warning("%s. With strict=True, explore() fails on that", message, exc_info=cause)
        return Exploration(runs=runs, exhausted=exhausted, raised=tuple(raised))

    def error(self, run: Run, runs: int) -> ExplorationError:
        assert run.failure is not None
        numbers = _numbers(run)
        while numbers and not numbers[-1]:
            numbers.pop()
        replay = "-".join([f"s{self._seed}d{self._max_deadlines}{'x' * self._strict}", *map(str, numbers)])
        lines = [*map(printable, run.failure.message.splitlines()), ""]
        if story := run.story.lines():
            lines += ["The shortest order found:", *story, ""]
        lines.append(f'Found in run {runs:,}. To see it again: explore(scenario, replay="{replay}")')
        return ExplorationError("\n".join(lines), replay, runs, run.failure.cause)


@attrs.define(eq=False)
class _Node:
    options: Sequence[Option] | None = None
    children: dict[int, "_Node"] = attrs.Factory(dict)
    finished: bool = False

    def open_branches(self) -> list[int]:
        branches = range(len(self.options or ()))
        return [branch for branch in branches if branch not in self.children or not self.children[branch].finished]


class _Tree:
    """The orders so far. Each run walks down at random and avoids what is finished.

    So no order comes twice, a small tree is exhausted, and a large one is sampled from top to bottom.
    """

    def __init__(self, seed: int) -> None:
        self.root = _Node()
        self._random = random.Random(seed)
        self._path = [self.root]
        self._first = True
        self._weights: dict[Option, float] = {}

    def choose(self, options: Sequence[Option]) -> int:
        node = self._path[-1]
        if node.options is None:
            node.options = options
        elif node.options != options:
            raise OffCourseError(self._differs(options))
        branches = node.open_branches()
        taken = branches[0]
        if len(branches) > 1 and not self._first:
            [taken] = self._random.choices(branches, [self._weight(options[branch]) for branch in branches])
        if taken not in node.children:
            node.children[taken] = _Node()
        self._path.append(node.children[taken])
        return taken

    def _weight(self, option: Option) -> float:
        # Uneven, and kept for a whole run: with a fair coin at each step, no task would fall far behind.
        if option not in self._weights:
            self._weights[option] = self._random.lognormvariate(0, 1.5) * (_RARE_WEIGHT if option.rare else 1)
        return self._weights[option]

    def end(self, run: Run) -> None:
        if self._path[-1].options is not None:
            run.fail("off course", self._differs(()))
        for node in reversed(self._path):
            if node.open_branches():
                break
            node.finished = True
            node.children.clear()
        self._path, self._weights, self._first = [self.root], {}, False

    def _differs(self, options: Sequence[Option]) -> str:
        once, now = (", ".join(o.label for o in each or ()) or "its end" for each in (self._path[-1].options, options))
        return _NOT_DETERMINISTIC.format(f"the same order led once to {once}, and now to {now}")


def _numbers(run: Run) -> list[int]:
    return [step.taken for step in run.steps if len(step.options) > 1]


def _by_number(numbers: list[int]) -> Chooser:
    remaining = iter(numbers)

    def choose(options: Sequence[Option]) -> int:
        taken = next(remaining, 0) if len(options) > 1 else 0
        if taken >= len(options):
            raise OffCourseError("this replay does not fit the scenario, which has changed or is not deterministic")
        return taken

    return choose


def _by_preference(plan: list[Option]) -> Chooser:
    """Takes the earliest of the plan that is on offer, so that a plan still means something with a part cut out."""
    remaining = plan.copy()

    def choose(options: Sequence[Option]) -> int:
        for index, wanted in enumerate(remaining if len(options) > 1 else ()):
            if wanted in options:
                return options.index(remaining.pop(index))
        return 0

    return choose


def _size(run: Run) -> tuple[int, int, list[int]]:
    # Faults and deadlines count first: a needless one can cut a run short, and would mislead its reader.
    return sum(step.options[step.taken].rare for step in run.steps), len(run.steps), _numbers(run)


def _variations(run: Run) -> Iterator[list[Option]]:
    steps = [step for step in run.steps if len(step.options) > 1]
    plan = [step.options[step.taken] for step in steps]
    width = len(plan)
    while width:
        for start in range(0, len(plan), width):
            yield plan[:start] + plan[start + width :]
        width //= 2
    for index, step in enumerate(steps):
        for other in step.options:
            if other != plan[index]:
                yield [*plan[:index], other, *plan[index + 1 :]]


def _shrink(player: _Player, run: Run) -> Run:
    assert run.failure is not None
    kind = run.failure.kind
    if kind in ("off course", "unseen"):
        return run
    again = player.play(_by_number(_numbers(run)))
    if again.failure is None or again.failure.kind != kind:
        why = _NOT_DETERMINISTIC.format("an order failed once, and not in the same way when it was repeated")
        run.failure = run.failure._replace(message=f"{why}\nThe first time, {run.failure.message}")
        return run
    runs, batches, variations = 0, 0, _variations(run)
    while runs < _SHRINK_RUNS and batches < _SHRINK_BATCHES and (plan := next(variations, None)) is not None:
        tried = player.play(_by_preference(plan))
        runs, batches = runs + 1, batches + tried.batches
        if tried.failure is not None and tried.failure.kind == kind and _size(tried) < _size(run):
            run, variations = tried, _variations(tried)
    return run
