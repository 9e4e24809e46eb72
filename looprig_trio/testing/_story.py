"""What happened in a run, for a person to read."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from .._base.text import printable

UNIX_TIME_AT_START = 2.0**30
_MOST_LINES = 120


class Failure(NamedTuple):
    """Why a run failed. Two failures of one `kind` are taken for the same bug."""

    kind: str
    message: str
    cause: BaseException | None


class Story:
    def __init__(self) -> None:
        self.now = 0.0
        self.over = False
        self._lines: list[tuple[float, str, list[str]]] = []

    def tell(self, text: str) -> None:
        if not self.over:
            self._lines.append((self.now, text, []))

    def tell_item(self, text: str, item: str) -> None:
        """Tell `text` with an item after it. Items of one text that follow each other at one moment share a line."""
        if not self.over:
            if not self._lines or self._lines[-1][:2] != (self.now, text):
                self.tell(text)
            self._lines[-1][2].append(item)

    def keep(self, wanted: Callable[[float, str], bool]) -> None:
        """Drop the lines whose time and text are not `wanted`."""
        self._lines = [line for line in self._lines if wanted(*line[:2])]

    def lines(self, *, whole: bool = False) -> list[str]:
        lines = []
        for number, ((at, text, items), repeats) in enumerate(groupby(self._lines), 1):
            times = len(list(repeats))
            line = f"{number:>3}. {f'{at:.5g}' if at < 1e5 else round(at):>6} s  {text} {', '.join(items)}".rstrip()
            lines.append(printable(line + f" ({times} times)" * (times > 1)))
        if len(lines) > _MOST_LINES and not whole:
            lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["     ..."]
        return lines
