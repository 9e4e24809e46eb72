"""Shrinking an order that fails to a short one that fails in the same way."""

from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from ._choices import Chooser, ChoosingRun, Option
from ._replay import by_number, numbers_of
from ._search import NOT_DETERMINISTIC

_SHRINK_RUNS = 500
_SHRINK_BATCHES = 100_000
_REAL_SECONDS = 5  # for runs that wait in real time


def _by_preference(plan: list[Option]) -> Chooser:
    """Make a chooser that takes the earliest option of `plan` that is on offer.

    So a plan still means something with a part cut out.
    """
    remaining = plan.copy()

    def choose(options: Sequence[Option]) -> int:
        for index, wanted in enumerate(remaining if len(options) > 1 else ()):
            if wanted in options:
                return options.index(remaining.pop(index))
        return 0

    return choose


def _size(run: ChoosingRun) -> tuple[int, int, list[int]]:
    # Faults and deadlines count first: a needless one can cut a run short, and would mislead its reader.
    return sum(step.options[step.taken].rare for step in run.steps), len(run.steps), numbers_of(run)


def _variations(run: ChoosingRun) -> Iterator[list[Option]]:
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


class _Played:
    """The orders that have been run. Most variations of a plan come to one of them, and need not run again."""

    def __init__(self) -> None:
        self._next: dict[int, _Played] = {}
        self._options: Sequence[Option] = ()  # none where a run has ended

    def add(self, run: ChoosingRun) -> None:
        node = self
        for step in run.steps:
            node._options = step.options
            node = node._next.setdefault(step.taken, _Played())

    def has(self, chooser: Chooser) -> bool:
        node: _Played | None = self
        while node is not None and node._options:
            node = node._next.get(chooser(node._options))
        return node is not None


def shrink(play: Callable[[Chooser], ChoosingRun], run: ChoosingRun) -> ChoosingRun:
    assert run.failure is not None
    kind = run.failure.kind
    if kind in ("off course", "unseen"):
        return run
    again = play(by_number(numbers_of(run)))
    if again.failure is None or again.failure.kind != kind:
        why = NOT_DETERMINISTIC.format("an order failed once, and not in the same way when it was repeated")
        message = f"{why}\nThe first time, {run.failure.message}"
        if run.may_stray:
            message = f"{run.failure.message}\nThis order met real threads, sockets or processes, and did not repeat."
        run.failure = run.failure._replace(message=message)
        return run
    runs, batches, variations = 0, 0, _variations(run)
    played, give_up = _Played(), monotonic() + _REAL_SECONDS
    played.add(run)
    while runs < _SHRINK_RUNS and batches < _SHRINK_BATCHES and (plan := next(variations, None)) is not None:
        runs += 1
        if run.real.met and monotonic() > give_up:
            break
        if played.has(_by_preference(plan)):
            continue
        tried = play(_by_preference(plan))
        played.add(tried)
        batches += tried.batches
        if tried.failure is not None and tried.failure.kind == kind and _size(tried) < _size(run):
            run, variations = tried, _variations(tried)
    return run
