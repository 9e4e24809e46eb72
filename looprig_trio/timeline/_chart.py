"""What a page shows: bars on rows, and the transcript. Times are seconds since the first event."""

import math
from typing import Any

import attrs

from ..event import DurableEvent
from ..messages import Usage

OPEN = math.inf
"""The end of whatever the journal leaves unfinished."""

NOTICED_SECONDS = 0.05  # any less is the time that a write takes
_LABEL_CHARACTERS = 120


class Spent(dict[str, Usage]):
    """Tokens, by the name of the model that spent them."""

    @property
    def usage(self) -> Usage:
        return sum(self.values(), Usage())

    def add(self, model: str, usage: Usage) -> None:
        self[model] = self.get(model, Usage()) + usage


@attrs.define(eq=False)
class Row:
    """A line of the chart. A child has a `number` among those of its definition, and its first `task`."""

    agents: str
    kind: str
    parent: "Row | None" = None
    number: int | None = None
    task: str = ""
    spent: Spent = attrs.Factory(Spent)
    is_workflow: bool = False

    @property
    def name(self) -> str:
        return self.agents if self.number is None else f"{self.agents} {self.number}"

    def hand_to(self, agent: str) -> None:
        if agent not in self.agents.split(" → "):
            self.agents += f" → {agent}"


@attrs.define(eq=False)
class Bar:
    """One stretch of time on a row, such as a turn, a call or a wait.

    `gaps` are the stretches of it that the journal knows nothing of. It has not `ended` if its end is in one. `at` is
    the Unix time of its start. `spent` includes that of every bar which has it as `payer`.
    """

    id: int
    row: Row
    kind: str
    label: str
    at: float
    start: float
    end: float
    events: list[tuple[int, str]]
    status: str = ""
    bad: bool = False
    ended: bool = True
    gaps: list[tuple[float, float]] = attrs.Factory(list)
    spent: Spent = attrs.Factory(Spent)
    payer: "Bar | None" = None
    facts: dict[str, str] = attrs.Factory(dict)
    links: list[tuple[str, int]] = attrs.Factory(list)

    def link(self, relation: str, other: "Bar", inverse: str) -> None:
        self.links.append((relation, other.id))
        other.links.append((inverse, self.id))

    def note(self, **facts: str | None) -> None:
        self.facts |= {name: value for name, value in facts.items() if value}

    def lose_sight(self, since: float, status: str) -> None:
        self.status, self.ended, self.end = status, False, OPEN
        self.gaps.append((max(since, self.start), OPEN))

    def end_gap(self, at: float) -> None:
        self.end, self.gaps[-1] = at, (self.gaps[-1][0], at)


@attrs.define(eq=False)
class Entry:
    """One paragraph of the transcript. `about` is a line of the page's own, between the heading and the text."""

    bar: Bar
    role: str
    heading: str
    text: str
    at: float
    bad: bool
    about: str = ""


@attrs.define(eq=False)
class Chart:
    """All that has been drawn of a session so far: rows, bars and the transcript.

    `event` is the one being drawn, and `now` its time. `headline` says what state the session is in.
    """

    event: DurableEvent = DurableEvent()
    now: float = 0.0
    origin: float = 0.0
    headline: str = ""
    session: Row = attrs.Factory(lambda: Row("session", "session"))
    loops: dict[str, Row] = attrs.Factory(dict)
    lanes: dict[str, Row] = attrs.Factory(dict)
    bars: list[Bar] = attrs.Factory(list)
    transcript: list[Entry] = attrs.Factory(list)
    outages: list[tuple[float, float, bool]] = attrs.Factory(list)  # start, end, and whether a crash began it
    teardowns: list[dict[str, Any]] = attrs.Factory(list)
    spent: Spent = attrs.Factory(Spent)
    spending: list[tuple[float, int]] = attrs.Factory(list)
    source: str | None = None  # the session that this is a fork of
    inherited: int = 0  # the tokens that its history had cost there, which are not its own spending

    def begin(self, row: Row, kind: str, label: str, start: float | None = None) -> Bar:
        start = self.now if start is None else start
        at = self.event.at - (self.now - start)
        bar = Bar(len(self.bars), row, kind, label[:_LABEL_CHARACTERS], at, start, self.now, [])
        self.bars.append(bar)
        self.cite(bar)
        return bar

    def close(self, bar: Bar, status: str, *, bad: bool = False) -> Bar:
        bar.end, bar.status, bar.bad, bar.ended = self.now, str(status), bad, True
        self.cite(bar)
        return bar

    def cite(self, bar: Bar) -> None:
        """Name the current event among those that the bar is drawn from."""
        if not bar.events or bar.events[-1][0] != self.event.seq:
            bar.events.append((self.event.seq, type(self.event).__name__))

    def say(self, bar: Bar, role: str, heading: str, text: str = "", *, bad: bool = False) -> Entry:
        self.transcript.append(entry := Entry(bar, role, heading, text, self.event.at, bad))
        return entry

    def mark(self, row: Row, label: str, text: str = "", *, bad: bool = False) -> Bar:
        """Add something that takes no time to the chart and the transcript."""
        bar = self.close(self.begin(row, "mark", label), "", bad=bad)
        self.say(bar, "note", label, text, bad=bad)
        return bar

    def charge(self, bar: Bar, model: str, usage: Usage) -> None:
        if not usage.total_tokens:
            return
        self.spent.add(model, usage)
        bar.row.spent.add(model, usage)
        self.spending.append((self.now, self.spent.usage.total_tokens))
        payer: Bar | None = bar
        while payer is not None:
            payer.spent.add(model, usage)
            payer = payer.payer
