"""A loop's place in the runtime's line of crash suspects."""

from collections.abc import Callable

from ..._jobs.host import Host
from ..._jobs.jobs import Job
from ..._jobs.suspects import Place
from ..._state import crashes
from ..._state.data import Turn
from ...event import ResumedAlone


class Isolation:
    """`wake` has the loop look at its state again."""

    _place: Place | None = None
    _patience: Job[None] | None = None
    _alone: bool | None = None  # set when its place comes up, until that is recorded

    def __init__(self, host: Host, wake: Callable[[], None]) -> None:
        self._host, self._wake = host, wake

    def may_go(self, turn: Turn) -> bool:
        """Asked before user code starts."""
        host = self._host
        if not crashes.must_run_alone(host.state, turn, host.limits):
            self.end()
            return True
        if self._place is None:
            self._place = Place(bool(turn.calls), self._admitted)
            host.suspects.join(self._place)
        if self._alone:
            self._alone = None
            host.hub.publish(ResumedAlone(**host.state.loops[turn.loop_id].turn_tags()))
        return self._place.admitted

    def end(self) -> None:
        if self._place is not None:
            if self._patience is not None:
                self._patience.cancel()
            self._host.suspects.leave(self._place)
            self._place = self._patience = self._alone = None

    def _admitted(self, alone: bool) -> None:
        place, suspects = self._place, self._host.suspects
        assert place is not None
        place.admitted, self._alone = True, alone
        if not self._host.closing:
            self._patience = self._host.jobs.timer(suspects.patience, lambda: suspects.leave(place)).start()
            self._wake()
