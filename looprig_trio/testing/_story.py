"""What happened in a run, for a person to read."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from .._base.text import printable

UNIX_TIME_AT_START = 2.0**30
_MOST_LINES = 120
_MOST_UNFOLDED = 16
_LINES_BEFORE = 2  # that are kept before one that is stressed, since they say where it struck
_LEAST_TO_FOLD = 3
_CALL = re.compile(r"((?:tool|step) '[^']*')( #\d+)?")


class Failure(NamedTuple):
    """Why a run failed. Two failures of one `kind` are taken for the same bug."""

    kind: str
    message: str
    cause: BaseException | None


class _Line(NamedTuple):
    time: float
    text: str
    items: list[str]
    stressed: bool


class Story:
    """The lines of a run. One that is `stressed` tells of something unusual: a fault, a preemption, a warning."""

    def __init__(self) -> None:
        self.now = 0.0
        self.over = self._stress_next = False
        self._lines: list[_Line] = []

    def tell(self, text: str, *, stressed: bool = False) -> None:
        if not self.over:
            self._lines.append(_Line(self.now, text, [], stressed or self._stress_next))
            self._stress_next = False

    def stress_next(self) -> None:
        self._stress_next = True

    def tell_item(self, text: str, item: str) -> None:
        """Tell `text` with an item after it. Items of one text that follow each other at one moment share a line."""
        if not self.over:
            if not self._lines or self._lines[-1][:2] != (self.now, text):
                self.tell(text)
            self._lines[-1].items.append(item)

    def keep(self, wanted: Callable[[float, str], bool]) -> None:
        """Drop the lines whose time and text are not `wanted`."""
        self._lines = [line for line in self._lines if wanted(line.time, line.text)]

    def lines(self, *, whole: bool = False) -> list[str]:
        """The story as text. Unless it is wanted `whole`, a long one has its undisturbed stretches folded."""
        told = [(line, len(list(repeats))) for line, repeats in groupby(self._lines)]
        kept = set(range(len(told))) if whole else _worth_reading([line for line, _ in told])
        lines = []
        for is_kept, group in groupby(range(len(told)), kept.__contains__):
            numbers = list(group)
            if is_kept or len(numbers) < _LEAST_TO_FOLD:
                lines += [_shown(number + 1, *told[number]) for number in numbers]
            else:
                lines.append(f"{'...':>8}       {len(numbers)} steps in the usual order")
        if len(lines) > _MOST_LINES and not whole:
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["     ..."]
        return lines


def _worth_reading(lines: list[_Line]) -> set[int]:
    """The numbers of the stressed lines, of those just before, and of all that tell of a call which they disturbed."""
    stressed = [number for number, line in enumerate(lines) if line.stressed]
    if len(lines) <= _MOST_UNFOLDED or not stressed:
        return set(range(len(lines)))
    kept = {number - back for number in stressed for back in range(_LINES_BEFORE + 1) if back <= number}
    calls = [_CALL.search(line.text) for line in lines]
    disturbed = set()
    for number in stressed:
        for call in filter(None, calls[max(number - 1, 0) : number + 1]):
            again = (each for each in calls[number:] if each and each[1] == call[1] and each[0] != call[0])
            disturbed |= {call[0], next(again, call)[0]}  # and its next run
    return kept | {
        number
        for number, call in enumerate(calls)
        if call and call[0] in disturbed and "(from " not in lines[number].text
    }


def _shown(number: int, line: _Line, times: int) -> str:
    time = f"{line.time:.5g}" if line.time < 1e5 else round(line.time)
    text = f"{number:>3}. {time:>6} s  {line.text} {', '.join(line.items)}".rstrip()
    return printable(text + f" ({times} times)" * (times > 1))
