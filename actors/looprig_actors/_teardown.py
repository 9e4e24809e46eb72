"""Teardown as data: an ordered list of steps, each with a fresh deadline."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable

import attrs
import trio

_SHORTEST_PAUSE = 0.05


@attrs.frozen
class Step:
    """One step of a teardown. `run` is async, or a plain function that does not block. `timeout` is in seconds.

    An `inline` step runs in the caller's task, which costs less than one of its own. It must obey cancellation at once.
    No pause is excused for it, and a KeyboardInterrupt ends it as its deadline would.
    """

    name: str
    run: Callable[[], Awaitable[object] | None]
    timeout: float
    inline: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.timeout < math.inf:
            raise ValueError(f"step {self.name!r} needs a finite timeout, not {self.timeout!r}")


@attrs.frozen
class StepOutcome:
    """How a step ended: in time, with the `error` that it raised, or `timed_out`."""

    step: Step
    duration: float
    timed_out: bool = False
    error: Exception | None = None


@trio.lowlevel.enable_ki_protection
async def tear_down(
    steps: Iterable[Step],
    nursery: trio.Nursery,
    *,
    on_outcome: Callable[[StepOutcome], object] | None = None,
    excuse_pauses_until: float = -math.inf,
) -> list[StepOutcome]:
    """Run every step in order, whatever fails, hangs or cancels the caller.

    This takes at most the sum of the timeouts. Steps that are not `inline` run as tasks in `nursery`, so one that
    ignores the cancellation at its deadline holds up that nursery and nothing else. `on_outcome` is called after each.

    The whole process may pause for longer than a timeout, as when a large heap is collected. If a pause covers the
    middle of a step's time, and ends before `excuse_pauses_until` on Trio's clock, the step gets its second half after
    the pause. So a step that needs half of its timeout outlasts one pause of any length.

    It always lets other tasks run, but never raises `trio.Cancelled`, since the caller would lose the outcomes.
    A KeyboardInterrupt that arrives meanwhile is raised after the last step.
    """
    interrupts: list[KeyboardInterrupt] = []
    outcomes = []
    for step in steps:
        outcomes.append(await _run_step(step, nursery, excuse_pauses_until, interrupts))
        if on_outcome is not None:
            on_outcome(outcomes[-1])
    await trio.lowlevel.cancel_shielded_checkpoint()
    if interrupts:
        raise interrupts[0]
    return outcomes


class _Work:
    """The task of a step that has something to wait for."""

    __slots__ = ("done", "error", "scope")

    def __init__(self) -> None:
        self.done = trio.Event()
        self.error: Exception | None = None
        self.scope = trio.CancelScope(shield=True)  # the nursery may be cancelled already, and it still gets its time

    @trio.lowlevel.enable_ki_protection
    async def run(self, awaitable: Awaitable[object]) -> None:
        try:
            with self.scope:
                await awaitable
        except Exception as error:
            self.error = error
        self.done.set()

    async def wait(self, deadline: float, interrupts: list[KeyboardInterrupt]) -> None:
        with trio.CancelScope(deadline=deadline, shield=True):
            while not self.done.is_set():
                try:
                    await self.done.wait()
                except KeyboardInterrupt as interrupt:
                    # Trio wakes a waiting main task with this, through any shield. To leave now would skip the later
                    # steps, and nobody would cancel this one.
                    interrupts.append(interrupt)


async def _run_step(
    step: Step, nursery: trio.Nursery, excuse_pauses_until: float, interrupts: list[KeyboardInterrupt]
) -> StepOutcome:
    began = trio.current_time()
    try:
        awaitable = step.run()
    except Exception as error:
        return StepOutcome(step, 0.0, error=error)
    if awaitable is None or not inspect.isawaitable(awaitable):
        return StepOutcome(step, trio.current_time() - began)
    if step.inline:
        try:
            with trio.CancelScope(relative_deadline=step.timeout, shield=True) as scope:
                await awaitable
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)
            return StepOutcome(step, trio.current_time() - began, timed_out=True)
        except Exception as error:
            return StepOutcome(step, trio.current_time() - began, error=error)
        return StepOutcome(step, trio.current_time() - began, scope.cancelled_caught)

    work = _Work()
    nursery.start_soon(work.run, awaitable, name=f"teardown: {step.name}")
    deadline = trio.current_time() + step.timeout
    if (middle := deadline - step.timeout / 2) < excuse_pauses_until:
        await work.wait(middle, interrupts)
        if middle + _SHORTEST_PAUSE < (now := trio.current_time()) < excuse_pauses_until:
            deadline += now - middle
    if not work.done.is_set():
        await work.wait(deadline, interrupts)
    # Judged by the completion signal: a shield inside the step would hide the deadline from a cancel scope.
    if timed_out := not work.done.is_set():
        work.scope.cancel()
    return StepOutcome(step, trio.current_time() - began, timed_out, work.error)
