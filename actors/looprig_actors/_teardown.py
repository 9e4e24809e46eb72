"""Teardown as data: an ordered list of steps, each with a fresh deadline."""

import inspect
import math
from collections.abc import Awaitable, Callable, Iterable

import attrs
import trio


@attrs.frozen
class Step:
    """One step of a teardown. `run` is async, or a plain function that does not block. `timeout` is in seconds."""

    name: str
    run: Callable[[], Awaitable[object] | None]
    timeout: float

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
) -> list[StepOutcome]:
    """Run every step in order, whatever fails, hangs or cancels the caller.

    This takes at most the sum of the timeouts. Steps run as tasks in `nursery`, so one that ignores the
    cancellation at its deadline holds up that nursery and nothing else. `on_outcome` is called after each.

    It always lets other tasks run, but never raises `trio.Cancelled`, since the caller would lose the outcomes.
    A KeyboardInterrupt that arrives meanwhile is raised after the last step.
    """
    interrupts: list[KeyboardInterrupt] = []
    ended = await _run_steps(steps, nursery, on_outcome, interrupts)
    await trio.lowlevel.cancel_shielded_checkpoint()
    if interrupts:
        raise interrupts[0]
    return ended


async def _run_steps(
    steps: Iterable[Step],
    nursery: trio.Nursery,
    on_outcome: Callable[[StepOutcome], object] | None,
    interrupts: list[KeyboardInterrupt],
) -> list[StepOutcome]:
    outcomes = []
    with trio.CancelScope(shield=True):
        for step in steps:
            outcomes.append(await _run_step(step, nursery, interrupts))
            if on_outcome is not None:
                on_outcome(outcomes[-1])
    return outcomes


async def _run_step(step: Step, nursery: trio.Nursery, interrupts: list[KeyboardInterrupt]) -> StepOutcome:
    began = trio.current_time()
    try:
        work = step.run()
    except Exception as error:
        return StepOutcome(step, 0.0, error=error)
    if not inspect.isawaitable(work):
        return StepOutcome(step, trio.current_time() - began)

    done = trio.Event()
    errors: list[Exception] = []
    scope = trio.CancelScope(shield=True)  # the nursery may be cancelled already, and the step still gets its time

    @trio.lowlevel.enable_ki_protection
    async def run() -> None:
        try:
            with scope:
                await work
        except Exception as error:
            errors.append(error)
        done.set()

    nursery.start_soon(run, name=f"teardown: {step.name}")
    with trio.move_on_after(step.timeout):
        while not done.is_set():
            try:
                await done.wait()
            except KeyboardInterrupt as interrupt:
                # Trio wakes a waiting main task with this, through any shield. To leave now would skip the later
                # steps, and nobody would cancel this one.
                interrupts.append(interrupt)
    scope.cancel()
    # Judged by the completion signal: a shield inside the step would hide the deadline from a cancel scope.
    return StepOutcome(step, trio.current_time() - began, not done.is_set(), errors[0] if errors else None)
