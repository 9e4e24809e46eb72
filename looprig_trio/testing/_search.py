"""The search that picks which order to run next. It keeps a tree of the orders so far, so none comes twice."""

import random
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from ._choices import ChoosingRun, Option
from ._story import Failure

_NEW_WEIGHT_CHANCE = 0.15
_SHARE_WITHOUT_FAULTS = 0.1

NOT_DETERMINISTIC = (
    "the scenario is not deterministic: {}. Make all its state inside it, and keep os.urandom, "
    "what earlier runs have left behind and the order of sets out of it."
)

_Untried: TypeAlias = dict[int, tuple[int, int]]
"""By their number of faults, the fewest preemptions of any orders that have yet to run, and how many have so few."""

_ONE_ORDER: _Untried = {0: (0, 1)}


@attrs.define(eq=False)
class _Node:
    """A choice. `untried` is about the orders that go through it, counted from here on."""

    options: Sequence[Option] | None = None
    children: dict[int, "_Node"] = attrs.Factory(dict)
    untried: _Untried = _ONE_ORDER

    def branches(self) -> Iterator[tuple[int, int, int, int]]:
        """Each entry of each branch's `untried`, counted from here: the branch, faults, preemptions and how many."""
        for branch, option in enumerate(self.options or ()):
            below = self.children[branch].untried if branch in self.children else _ONE_ORDER
            for faults, (preemptions, count) in below.items():
                yield branch, faults + option.fault, preemptions + _is_a_preemption(branch, option), count

    def count_again(self) -> None:
        self.untried = {}
        for _, faults, preemptions, count in self.branches():
            fewest, so_far = self.untried.get(faults, (preemptions, 0))
            if preemptions <= fewest:
                self.untried[faults] = preemptions, count + so_far * (preemptions == fewest)
        if not self.untried:
            self.children.clear()


def _is_a_preemption(branch: int, option: Option) -> bool:
    return branch > 0 and not (option.fault or option.answer)


class Search:
    """Every other run takes an order with the fewest preemptions and faults, since most bugs need only one or two.

    The runs in between are random, for the bugs that need more. Orders with more faults wait until those with fewer
    are all run, or have had their share of `max_runs`. It has `strayed` if real things have made one order differ.
    """

    strayed = False

    def __init__(self, seed: int, max_runs: int, max_faults: int) -> None:
        self._root = _Node()
        self._random = random.Random(seed)
        self._max_runs, self._max_faults = max_runs, max_faults
        self._path = [self._root]
        self._most_faults = self._faults_left = 0
        self._preemptions_left: int | None = 0  # `None` in a random run
        self._weights: dict[Option, float] = {}
        self._rare_weight = 1.0
        self._differs: str | None = None
        self.runs = 0

    @property
    def finished(self) -> bool:
        return not self._root.untried

    @property
    def preemptions(self) -> int | None:
        """The number of preemptions up to which every order has run, if there is one."""
        fewest = min((preemptions for preemptions, _ in self._root.untried.values()), default=0)
        return fewest - 1 if fewest and not self.strayed else None

    def choose(self, options: Sequence[Option]) -> int:
        node = self._path[-1]
        if node.options is not None and node.options != options:
            self._stray(options)
            node = self._path[-1]
        node.options = options
        taken = self._pick(node, options) if len(options) > 1 else 0
        self._faults_left -= options[taken].fault
        self._path.append(node.children.setdefault(taken, _Node()))
        return taken

    def _stray(self, options: Sequence[Option]) -> None:
        """Go on at random, outside the tree."""
        once, now = (", ".join(o.label for o in each or ()) or "its end" for each in (self._path[-1].options, options))
        self._differs = NOT_DETERMINISTIC.format(f"the same order led once to {once}, and now to {now}")
        self._path, self._preemptions_left = [_Node()], None

    def _pick(self, node: _Node, options: Sequence[Option]) -> int:
        if self._preemptions_left is None:
            return self._pick_at_random(node, options)
        if not node.children:
            return 0
        wanted = self._faults_left, self._preemptions_left
        counts = {branch: count for branch, *cost, count in node.branches() if tuple(cost) == wanted}
        [taken] = self._random.choices(list(counts), list(counts.values()))
        self._preemptions_left -= _is_a_preemption(taken, options[taken])
        return taken

    def _pick_at_random(self, node: _Node, options: Sequence[Option]) -> int:
        branches = list({branch: None for branch, faults, _, _ in node.branches() if faults <= self._faults_left})
        for option in (options[branch] for branch in branches):
            if option not in self._weights:
                # Uneven, and kept for a while: with a fair coin at each step, no task would fall far behind.
                self._weights[option] = self._random.lognormvariate(0, 1.5) * (self._rare_weight if option.rare else 1)
        [taken] = self._random.choices(branches, [self._weights[options[branch]] for branch in branches])
        if self._random.random() < _NEW_WEIGHT_CHANCE:  # so that a task can get ahead, and then stall
            del self._weights[options[taken]]
        return taken

    def end(self, run: ChoosingRun) -> None:
        """Take note of a run. It fails here if it has left the path of an earlier one, with nothing real to blame."""
        if self._path[-1].options is not None and run.failure is None:
            self._stray(())
        if self._differs is not None and not run.may_stray:
            run.failure = Failure("off course", self._differs, None)
        self.strayed |= self._differs is not None
        for node in reversed(self._path):
            node.count_again()
        if not self.runs:  # about one rare thing in a run, as likely near its end as near its start
            self._rare_weight = 1 / max(sum(option.rare for step in run.steps for option in step.options), 1)
        self.runs += 1
        self._path, self._weights, self._differs = [self._root], {}, None
        if not self.finished:
            self._plan()

    def _plan(self) -> None:
        share = self._most_faults / self._max_faults if self._most_faults else _SHARE_WITHOUT_FAULTS
        self._most_faults += self._most_faults < self._max_faults and self.runs >= share * self._max_runs
        self._most_faults = max(self._most_faults, min(self._root.untried))
        if self.runs % 2:
            costs = ((faults, preemptions) for faults, (preemptions, _) in self._root.untried.items())
            allowed = (cost for cost in costs if cost[0] <= self._most_faults)
            self._faults_left, self._preemptions_left = min(allowed, key=lambda cost: (sum(cost), cost[1]))
        else:
            self._faults_left, self._preemptions_left = self._most_faults, None
