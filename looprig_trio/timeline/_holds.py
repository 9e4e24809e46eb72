"""Drawing the calls and workflows that a rig could not carry on."""

from typing import NamedTuple

from .. import event as ev
from ._calls import CallsView
from ._chart import OPEN, Bar, Chart


class _Hold(NamedTuple):
    detail: str
    work: Bar
    mark: Bar


class HoldsView:
    def __init__(self, chart: Chart, calls: CallsView) -> None:
        self._chart, self._calls = chart, calls
        self._held: dict[str, _Hold] = {}  # by the id that its trouble has: the call's, or a workflow's turn's

    def mark_of(self, trouble_id: str) -> Bar | None:
        return self._held[trouble_id].mark if trouble_id in self._held else None

    def add(self, event: ev.TurnEvent, turn: Bar) -> bool:
        """Draw an event of a hold. Returns whether it was one."""
        if not isinstance(event, ev.WorkHeld | ev.WorkReleased | ev.ToolCallBlocked):
            return False
        chart, id = self._chart, event.turn_id if turn.row.is_workflow else event.call_id
        name, work = self._calls.about(event.call_id) or (event.loop, turn)
        hold = self._held.get(id)
        if isinstance(event, ev.WorkReleased):
            mark = chart.mark(turn.row, f"{name} is released")
            if hold is not None:
                mark.link("Releases", self._held.pop(id).mark, "Released")
        elif isinstance(event, ev.WorkHeld) and (hold is None or hold.detail != event.detail):
            mark = chart.mark(turn.row, f"{name} is held", event.detail, bad=True)
            mark.link("Holds", work, "Held")
            self._held[id] = _Hold(event.detail, work, mark)
            self._calls.resting.add(event.call_id)  # it does not run, so the end of this process cuts nothing off
        elif hold is None:  # it is blocked by another call
            return False
        else:  # each owner says it again
            chart.cite(hold.mark)
        return True

    def finish(self) -> None:
        for hold in self._held.values():
            if hold.work.end == OPEN:
                hold.work.status = "held"
