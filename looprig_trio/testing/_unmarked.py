"""Where the user's code awaits with no `pause`, so that a pass of `explore` is not taken for more than it shows."""

from collections.abc import Iterable

from trio.lowlevel import Task

from .._base.text import printable
from ._tasks import at, awaited_by_user, frames_of, in_our_code, is_in_users_code, job_of, name_of, users_place

_MOST_NAMED = 5


def note_unmarked(places: dict[str, str], tasks: Iterable[Task]) -> None:
    """Add to `places`, by job, where each of these tasks awaits anything but the runtime."""
    for task in filter(is_in_users_code, tasks):
        if (job := str(job_of(task))) not in places:
            frames = frames_of(task)
            awaited = awaited_by_user(frames)
            joins = any(frame.f_code.co_qualname.startswith("Nursery") for frame in awaited)
            if awaited and not joins and not any(map(in_our_code, awaited)):
                places[job] = printable(f"{name_of(task)}{at(users_place(frames))}")


def unmarked(places: dict[str, str], marked: set[str]) -> tuple[str, ...]:
    """The places of jobs that never came to a pause. Tasks outside any job count only if there was no pause at all."""
    if marked:
        marked = marked | {str(None)}
    return tuple(place for job, place in places.items() if job not in marked)[:_MOST_NAMED]
