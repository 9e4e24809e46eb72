"""A chart as the JSON that the page draws."""

import heapq
from collections.abc import Iterator
from typing import Any

import attrs

from ..._journal.status import SessionStatus
from .chart import Bar, Chart, Row

_WORK = "model", "tool", "hustle", "teardown"
_SHORTEST_FOLD = 0.25


def lay_out(chart: Chart, status: SessionStatus) -> dict[str, Any]:
    rows = [*_family(chart.session, -1), *((row, 0) for _, row in sorted(chart.lanes.items()))]
    return {
        "id": status.id,
        "state": status.state,
        "events": status.last_seq,
        "usage": attrs.asdict(status.usage),
        "origin": chart.origin,
        "end": round(chart.now, 6),
        "rows": [
            {
                "name": row.name,
                "kind": row.kind,
                "depth": depth,
                "tokens": row.usage.total_tokens,
                "tracks": _tracks(row),
            }
            for row, depth in rows
        ],
        "outages": [_bar(bar) for bar in chart.outages],
        "folds": _folds([bar for row, _ in rows for bar in row.bars if bar.kind in _WORK], chart.now),
        "spending": [(round(at, 6), total) for at, total in chart.spending],
        "teardowns": [
            {**_bar(bar), "steps": [attrs.asdict(step) for step in stopped.steps]} for bar, stopped in chart.teardowns
        ],
    }


def _family(row: Row, depth: int) -> Iterator[tuple[Row, int]]:
    yield row, max(depth, 0)
    for child in row.children:
        yield from _family(child, depth + 1)


def _bar(bar: Bar) -> dict[str, Any]:
    fields = attrs.asdict(bar, recurse=False)
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in fields.items()}


def _tracks(row: Row) -> list[list[dict[str, Any]]]:
    """Turns have the first track. Every other bar takes the first that is free."""
    turns = [_bar(bar) for bar in row.bars if bar.kind == "turn"]
    tracks: list[list[dict[str, Any]]] = []
    free: list[int] = []
    busy: list[tuple[float, int]] = []
    for bar in sorted((bar for bar in row.bars if bar.kind != "turn"), key=lambda bar: bar.start):
        while busy and busy[0][0] <= bar.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        track = heapq.heappop(free)
        tracks[track].append(_bar(bar))
        heapq.heappush(busy, (bar.end, track))
    return [turns, *tracks] if turns else tracks


def _folds(work: list[Bar], end: float) -> list[tuple[float, float, float]]:
    """The long stretches in which nothing worked: start, end, and the seconds' width that each is drawn at."""
    gaps, reached = [], 0.0
    for bar in sorted(work, key=lambda bar: bar.start):
        gaps.append((reached, bar.start))
        reached = max(reached, bar.end if bar.known_until is None or bar.status == "running" else bar.known_until)
    gaps = [(start, stop) for start, stop in [*gaps, (reached, end)] if stop - start > _SHORTEST_FOLD]
    worked = max(end - sum(stop - start for start, stop in gaps), 0.001)
    width = worked * min(0.12, 0.5 / max(len(gaps), 1))  # together they take a third of the page at most
    return [(round(start, 6), round(stop, 6), width) for start, stop in gaps if stop - start > 1.5 * width]
