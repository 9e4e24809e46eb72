"""The searches that pick which order to run next. Each keeps a tree of the orders so far, so none comes twice."""

import heapq
import random
from collections.abc import Sequence

import attrs

from ._run import OffCourseError, Option, ScenarioRun
from ._story import Failure

_RARE_WEIGHT = 0.1
_NEW_WEIGHT_CHANCE = 0.15
_MOST_PLANS = 50_000

NOT_DETERMINISTIC = (
    "the scenario is not deterministic: {}. Make all its state inside it, and keep random numbers, "
    "real time and the order of sets out of it."
)


@attrs.define(eq=False)
class _Node:
    options: Sequence[Option] | None = None
    children: dict[int, "_Node"] = attrs.Factory(dict)
    finished: bool = False

    def open_branches(self) -> list[int]:
        branches = range(len(self.options or ()))
        return [branch for branch in branches if branch not in self.children or not self.children[branch].finished]


class RandomSearch:
    """A search in which each run but the first walks down the tree of orders at random, avoiding what is finished.

    So a small tree is exhausted, and a large one is sampled from top to bottom.
    """

    def __init__(self, seed: int) -> None:
        self._root = _Node()
        self._random = random.Random(seed)
        self._path = [self._root]
        self._weights: dict[Option, float] = {}
        self.runs = 0

    @property
    def finished(self) -> bool:
        return self._root.finished

    def choose(self, options: Sequence[Option]) -> int:
        node = self._path[-1]
        if node.options is None:
            node.options = options
        elif node.options != options:
            raise OffCourseError(self._differs(options))
        branches = node.open_branches()
        taken = self._pick(options, branches) if len(branches) > 1 and self.runs else branches[0]
        if taken not in node.children:
            node.children[taken] = _Node()
        self._path.append(node.children[taken])
        return taken

    def _pick(self, options: Sequence[Option], branches: list[int]) -> int:
        for branch in branches:
            if options[branch] not in self._weights:
                self._weights[options[branch]] = self._new_weight(options[branch])
        return self._random.choices(branches, [self._weights[options[branch]] for branch in branches])[0]

    def _new_weight(self, option: Option) -> float:
        # Uneven, and kept for a whole run: with a fair coin at each step, no task would fall far behind.
        return self._random.lognormvariate(0, 1.5) * (_RARE_WEIGHT if option.rare else 1)

    def end(self, run: ScenarioRun) -> None:
        """Take note of a run, which fails here if it ended where another went on."""
        if self._path[-1].options is not None and run.failure is None:
            run.failure = Failure("off course", self._differs(()), None)
        for node in reversed(self._path):
            if node.open_branches():
                break
            node.finished = True
            node.children.clear()
        self._path, self._weights = [self._root], {}
        self.runs += 1

    def _differs(self, options: Sequence[Option]) -> str:
        once, now = (", ".join(o.label for o in each or ()) or "its end" for each in (self._path[-1].options, options))
        return NOT_DETERMINISTIC.format(f"the same order led once to {once}, and now to {now}")


class FewestChangesFirst(RandomSearch):
    """A search that tries the first order with one choice changed, then with two, and so on.

    Most bugs need only one or two things to go an unusual way, however long the run. Every other run follows such a
    plan. The runs in between are random, for the bugs that need more.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._plan: dict[int, int] | None = {}  # the branch to take, by the number of the step
        self._plans: list[tuple[int, float, tuple[tuple[int, int], ...]]] = []
        self._rare_weight = _RARE_WEIGHT

    def _pick(self, options: Sequence[Option], branches: list[int]) -> int:
        if self._plan is not None:
            wanted = self._plan.get(len(self._path) - 1, 0)
            return wanted if wanted in branches else branches[0]
        taken = super()._pick(options, branches)
        if self._random.random() < _NEW_WEIGHT_CHANCE:  # so that a task can get ahead, and then stall
            del self._weights[options[taken]]
        return taken

    def _new_weight(self, option: Option) -> float:
        weight = self._random.lognormvariate(0, 1.5)
        return weight * self._rare_weight if option.rare else weight

    def end(self, run: ScenarioRun) -> None:
        if not self.runs:  # about one rare thing in a run, as likely near its end as near its start
            self._rare_weight = 1 / max(sum(option.rare for step in run.steps for option in step.options), 1)
        if self._plan is not None and len(self._plans) < _MOST_PLANS:
            self._add_plans(run, tuple(self._plan.items()))
        super().end(run)
        self._plan = dict(heapq.heappop(self._plans)[2]) if self._plans and self.runs % 2 else None

    def _add_plans(self, run: ScenarioRun, changes: tuple[tuple[int, int], ...]) -> None:
        first = changes[-1][0] + 1 if changes else 0
        for number, step in enumerate(run.steps[first:], first):
            for branch in range(len(step.options)):
                if branch != step.taken:
                    plan = (*changes, (number, branch))
                    heapq.heappush(self._plans, (len(plan), self._random.random(), plan))
