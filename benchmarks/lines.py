"""The lines of a table, and the way that their figures are written."""

from dataclasses import dataclass, field

OURS, FLOOR = "looprig-trio", "Floor"


@dataclass
class Line:
    """A line of a table. `bars` are its panel in the chart: for each name, a value and its label."""

    cells: list[str]
    bars: dict[str, tuple[float, str]] = field(default_factory=dict)


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def mib(value):
    return f"{figure(value)} MiB"


def ratio(value, other):
    return f"{value / other:.2f}x"
