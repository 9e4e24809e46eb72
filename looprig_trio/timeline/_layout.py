"""A chart as the JSON that the page draws."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs

from .. import SessionStatus
from ._chart import OPEN, Bar, Chart, Row, Spent
from ._words import money, tokens

_WORK = "model", "tool", "step", "hustle", "teardown"
_SHORTEST_FOLD = 0.25
_ROOM_FOR_OPEN_ENDS = 0.15  # of the chart's width

_Fold = tuple[float, float, float]


def lay_out(chart: Chart, status: SessionStatus) -> dict[str, Any]:
    folds = _folds([bar for bar in chart.bars if bar.kind in _WORK], chart.now)
    drawn = max(chart.now - sum(stop - start - width for start, stop, width in folds), 0.001)
    end = chart.now + drawn * _ROOM_FOR_OPEN_ENDS * any(bar.end == OPEN for bar in chart.bars)

    def time(seconds: float) -> float:
        return round(min(seconds, end), 6)

    rows = {chart.session: 0, **dict(_loops(chart)), **{row: 0 for _, row in sorted(chart.lanes.items())}}
    bars_of: defaultdict[Row, list[Bar]] = defaultdict(list)
    for bar in chart.bars:
        bars_of[bar.row].append(bar)
    return {
        "id": status.id,
        "headline": chart.headline,
        "events": status.last_seq,
        "usage": attrs.asdict(chart.spent.usage),
        "money": money(chart.spent),
        "models": _by_model(chart.spent),
        "source": chart.source,
        "inherited": chart.inherited,
        "origin": chart.origin,
        "last": time(chart.now),
        "end": time(end),
        "rows": [
            {"name": row.name, "kind": row.kind, "depth": depth, "tokens": row.spent.usage.total_tokens}
            | {"money": money(row.spent)}
            | {"agents": row.agents, "number": row.number, "task": row.task, "tracks": _tracks(bars_of[row])}
            for row, depth in rows.items()
        ],
        "bars": [
            {name: getattr(bar, name) for name in ("kind", "label", "status", "bad", "ended", "at", "events")}
            | {"start": time(bar.start), "end": time(bar.end), "gaps": [list(map(time, gap)) for gap in bar.gaps]}
            | {"open": bar.end == OPEN, "facts": bar.facts, "links": bar.links}
            | {"usage": attrs.astuple(bar.spent.usage), "money": money(bar.spent)}
            | {"models": _by_model(bar.spent) if len(bar.spent) > 1 else ""}
            for bar in chart.bars
        ],
        "transcript": [
            {"bar": entry.bar.id, "role": entry.role, "heading": entry.heading, "text": entry.text}
            | {"at": entry.at, "bad": entry.bad, "about": entry.about}
            for entry in chart.transcript
        ],
        "outages": [(time(start), time(stop), crashed) for start, stop, crashed in chart.outages],
        "folds": folds,
        "spending": [(time(at), total) for at, total in chart.spending],
        "teardowns": chart.teardowns,
    }


def _by_model(spent: Spent) -> str:
    return "\n".join(f"{model or 'unnamed'}: {tokens({model: usage})}" for model, usage in spent.items())


def _loops(chart: Chart) -> Iterator[tuple[Row, int]]:
    """Each loop, followed by its descendants, with its depth."""
    children: defaultdict[Row | None, list[Row]] = defaultdict(list)
    for row in chart.loops.values():
        children[row.parent].append(row)

    def below(parent: Row | None, depth: int) -> Iterator[tuple[Row, int]]:
        for row in children[parent]:
            yield row, depth
            yield from below(row, depth + 1)

    return below(None, 0)


def _tracks(bars: list[Bar]) -> list[list[int]]:
    """Arrange a row's bars on tracks, as lists of their ids.

    Turns have the first track, and what is queued the last ones, so that neither pushes the work about.
    """
    turns = [bar for bar in bars if bar.kind == "turn"]
    queued = [bar for bar in bars if bar.kind == "queued"]
    return [*_pack(turns), *_pack([bar for bar in bars if bar.kind not in ("turn", "queued")]), *_pack(queued)]


def _pack(bars: list[Bar]) -> list[list[int]]:
    """Put each bar on the first track that is free at its start."""
    tracks: list[list[int]] = []
    free: list[int] = []
    busy: list[tuple[float, int]] = []
    for bar in sorted(bars, key=lambda bar: bar.start):
        while busy and busy[0][0] <= bar.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append(bar.id)
        heapq.heappush(busy, (bar.end, track))
    return tracks


def _folds(work: list[Bar], end: float) -> list[_Fold]:
    """The long stretches with no known work: start, end, and the seconds' width that each is drawn at."""
    stretches: list[tuple[float, float]] = []
    for bar in work:
        edges = [min(edge, end) for edge in (bar.start, *(edge for gap in bar.gaps for edge in gap), bar.end)]
        stretches += zip(edges[::2], edges[1::2], strict=True)
    pauses, reached = [], 0.0
    for start, stop in sorted([*stretches, (end, end)]):
        if start - reached > _SHORTEST_FOLD:
            pauses.append((reached, start))
        reached = max(reached, stop)
    worked = max(end - sum(stop - start for start, stop in pauses), 0.001)
    width = worked * min(0.12, 0.5 / max(len(pauses), 1))  # together they take a third of the page at most
    return [(round(start, 6), round(stop, 6), width) for start, stop in pauses if stop - start > 1.5 * width]
