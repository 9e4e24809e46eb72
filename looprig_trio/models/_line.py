"""The line in which the attempts of a `Limited` wait. Any thread or event loop of the process may stand in it."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable

import trio

from .._base.interrupts import protected
from ..protocols.bridge import runs_on_trio
from ._callers import Caller
from ._commons import Commons, commons

_MINUTE = 60.0
_AS_GOOD_AS_NOW = 1e-6  # a sleep may end a rounding error short


class _Line:
    """Sessions take turns, and each one's attempts keep their order. `starts` are the times of the last minute's."""

    def __init__(self, at_once: int | None, per_minute: int | None) -> None:
        self._at_once, self._per_minute = at_once or math.inf, per_minute
        self._sessions = OrderedDict[str, dict["Place", None]]()
        self._starts = deque[float]()
        self._running = 0

    @property
    def first(self) -> "Place | None":
        return next(iter(next(iter(self._sessions.values()))), None) if self._sessions else None

    def is_forgotten(self, now: float) -> bool:
        """Whether a new line would do as well."""
        return not (self._sessions or self._running or (self._starts and self._starts[-1] + _MINUTE > now))

    def join(self, place: "Place") -> None:
        self._sessions.setdefault(place.session_id, {})[place] = None

    def delay(self, place: "Place", now: float) -> float:
        """How long `place` has to wait. That is infinite if it is up to others."""
        if place is not self.first or self._running >= self._at_once:
            return math.inf
        return self._starts[0] + _MINUTE - now if len(self._starts) == self._per_minute else 0

    def start(self, place: "Place", now: float) -> None:
        self._sessions.move_to_end(place.session_id)
        self.drop(place)
        self._running += 1
        if len(self._starts) == self._per_minute:
            self._starts.popleft()
        if self._per_minute:
            self._starts.append(now)

    def drop(self, place: "Place") -> None:
        del self._sessions[place.session_id][place]
        if not self._sessions[place.session_id]:
            del self._sessions[place.session_id]

    def end(self, started: float, *, counts: bool) -> None:
        self._running -= 1
        if not counts and started in self._starts:
            self._starts.remove(started)


@protected
class Place:
    """One attempt's place in the line with this `key`. Whoever makes one calls `leave`, however `wait` has ended."""

    _line: _Line | None = None
    _started: float | None = None

    def __init__(self, key: Hashable, at_once: int | None, per_minute: int | None, session_id: str) -> None:
        self._key, self._limits, self.session_id = key, (at_once, per_minute), session_id
        self._woken = trio.Event()

    @runs_on_trio
    @trio.lowlevel.enable_ki_protection
    async def wait(self, caller: Caller) -> None:
        """Wait until the attempt may start, with the deadlines of `caller` stopped."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._shared, self._token = commons(), trio.lowlevel.current_trio_token()
        with self._shared.lock:
            self._line = line = _line_in(self._shared, self._key, *self._limits)
            line.join(self)
        if delay := self._try_to_start(line):
            with caller.waiting():
                while delay:
                    with trio.move_on_after(delay):
                        await self._woken.wait()
                    await trio.lowlevel.checkpoint_if_cancelled()
                    delay = self._try_to_start(line)

    def leave(self, *, counts: bool) -> None:
        """Give up the place or the turn. An attempt that reached no model `counts` against no minute."""
        if (line := self._line) is None:
            return
        with self._shared.lock:
            if self._started is None:
                line.drop(self)
            else:
                line.end(self._started, counts=counts)
            self._wake_the_first(line)

    def _try_to_start(self, line: _Line) -> float:
        """Start and return 0, or return how long to wait unless woken."""
        with self._shared.lock:
            now = self._shared.now()
            if (delay := line.delay(self, now)) > _AS_GOOD_AS_NOW:
                self._woken = trio.Event()
                return delay
            line.start(self, now)
            self._started = now
            self._wake_the_first(line)
            return 0

    def _wake_the_first(self, line: _Line) -> None:
        if (first := line.first) is not None:
            self._shared.wake(first._woken, first._token)


def _line_in(shared: Commons, key: Hashable, at_once: int | None, per_minute: int | None) -> _Line:
    lines, now = shared.lines, shared.now()
    for _ in range(min(len(lines), 2)):  # more than one, so that they are forgotten faster than they are made
        oldest, line = lines.popitem(last=False)
        if not line.is_forgotten(now):
            lines[oldest] = line
    if key not in lines:
        lines[key] = _Line(at_once, per_minute)
    return lines[key]  # type: ignore[no-any-return]
