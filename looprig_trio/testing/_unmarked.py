"""What `explore` could not vary, so that passing is not taken for more than it shows."""

from trio.lowlevel import Task

from .._base.text import printable
from ._run import Chooser, ScenarioRun
from ._tasks import at, awaited_by_user, frames_of, in_our_code, is_in_users_code, job_of, name_of, users_place

_MOST_NAMED = 5


class UnmarkedRun(ScenarioRun):
    """A run that also notes where the user's code awaits anything but the runtime. Only the first run is one."""

    def __init__(self, chooser: Chooser, seed: int, max_deadlines: int, strict: bool) -> None:
        super().__init__(chooser, seed, max_deadlines, strict)
        self._awaited: dict[str, str] = {}  # by job

    def _hold_back(self, batch: list[Task]) -> None:
        for task in filter(is_in_users_code, batch):
            if (job := str(job_of(task))) in self._awaited or task in self.rounds.at_work:
                continue
            frames = frames_of(task)
            awaited = awaited_by_user(frames)
            joins = any(frame.f_code.co_qualname.startswith("Nursery") for frame in awaited)
            if awaited and not joins and not any(map(in_our_code, awaited)):
                self._awaited[job] = printable(f"{name_of(task)}{at(users_place(frames))}")

    def unmarked(self, marked: set[str]) -> tuple[str, ...]:
        """The jobs that never came to a pause. Tasks outside any job count only if there was no pause at all."""
        if marked:
            marked = marked | {str(None)}
        return tuple(place for job, place in self._awaited.items() if job not in marked)[:_MOST_NAMED]
