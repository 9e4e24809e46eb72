"""An order as a short text, which runs it again in any process."""

import re
import zlib
from collections.abc import Sequence

import attrs

from ..errors import InvalidArgumentError
from ._choices import Chooser, ChoosingRun, Option, Step
from ._run import OffCourseError

MISFIT = "this replay does not fit the scenario, which has changed or is not deterministic; run it without replay="

# The seed, the settings, and the number of the option taken wherever there were several.
_OF_EXPLORE = re.compile(r"s(?P<seed>\d{1,99})d(?P<deadlines>\d{1,99})(?P<strict>x?)(?P<numbers>(?:-\d{1,9})*)")
_OF_CHECK = re.compile(r"s(?P<seed>\d{1,99})c(?P<steps>\d{1,9})\.(?P<digest>[0-9a-f]{8})(?P<numbers>(?:-\d{1,9})*)")


@attrs.frozen(kw_only=True)
class Replay:
    """The seed, settings and choices that run one order again.

    One made by `check` has a `digest` of what its `steps` were called, since any edit may change what a number means.
    """

    seed: int
    numbers: list[int]
    max_deadlines: int = 0
    strict: bool = True
    steps: int = 0
    digest: str | None = None

    @classmethod
    def parse(cls, text: object, *, of_check: bool) -> "Replay":
        parsed = (_OF_CHECK if of_check else _OF_EXPLORE).fullmatch(text.strip()) if isinstance(text, str) else None
        if parsed is None:
            raise InvalidArgumentError(
                f"replay must be the .replay of an ExplorationError from this same function; got {text!r}"
            )
        seed, numbers = int(parsed["seed"]), [int(number) for number in parsed["numbers"].split("-")[1:]]
        if of_check:
            return cls(seed=seed, numbers=numbers, steps=int(parsed["steps"]), digest=parsed["digest"])
        return cls(seed=seed, numbers=numbers, max_deadlines=int(parsed["deadlines"]), strict=bool(parsed["strict"]))

    def __str__(self) -> str:
        numbers = self.numbers.copy()
        while numbers and not numbers[-1]:
            numbers.pop()
        how = f"d{self.max_deadlines}{'x' * self.strict}" if self.digest is None else f"c{self.steps}.{self.digest}"
        return "-".join([f"s{self.seed}{how}", *map(str, numbers)])

    def fits(self, run: ChoosingRun) -> bool:
        if self.digest is None:
            return len(numbers_of(run)) >= len(self.numbers)
        return len(run.steps) >= self.steps and digest_of(run.steps[: self.steps]) == self.digest


def numbers_of(run: ChoosingRun) -> list[int]:
    return [step.taken for step in run.steps if len(step.options) > 1]


def digest_of(steps: Sequence[Step]) -> str:
    return f"{zlib.crc32(ascii([step.options[step.taken].label for step in steps]).encode()):08x}"


def by_number(numbers: list[int]) -> Chooser:
    remaining = iter(numbers)

    def choose(options: Sequence[Option]) -> int:
        taken = next(remaining, 0) if len(options) > 1 else 0
        if taken >= len(options):
            raise OffCourseError(MISFIT)
        return taken

    return choose
