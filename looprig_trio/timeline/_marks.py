"""Drawing values and schedules, whose changes take no time."""

from .. import event as ev
from ._chart import Bar, Chart, Row
from ._words import body, moment


def values_set(chart: Chart, event: ev.ValuesSet, by: Bar | None) -> None:
    lines = (f"{key} was removed" if text is None else f"{key} = {text}" for key, text in event.changes)
    mark = chart.mark(chart.session, "values set", "\n".join(lines))
    if by is not None:
        mark.links.append(("Set by", by.id))


def schedule(chart: Chart, row: Row, event: ev.ScheduleSet | ev.ScheduleFired | ev.ScheduleRemoved) -> Bar:
    name = f"schedule {event.name}"
    if isinstance(event, ev.ScheduleRemoved):
        return chart.mark(row, f"{name} removed")
    if isinstance(event, ev.ScheduleSet):
        mark = chart.mark(row, f"{name} set", f"{event.cron} in {event.tz}\n{body(event.message)}")
    elif event.input_id is None:
        mark = chart.mark(row, f"{name} skipped", "Its last input was still queued.")
    else:
        mark = chart.mark(row, f"{name} fired")
    mark.note(Next=moment(event.due))
    return mark
