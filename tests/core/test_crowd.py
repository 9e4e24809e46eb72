"""Stopping more sessions than the store can serve, and stopping while the whole process pauses."""

import math
from collections import Counter
from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from looprig_actors import Step, tear_down
from looprig_trio.testing import FunctionModel

RIG = lr.Rig(lr.Loop("main", model=FunctionModel(lambda request: "done")))
PLACES, CROWD = 256, 1400
BOTH = "hub_stop", "lease_release"


class SlowStore(lr.MemoryStore):
    """Counts the sessions that it is writing for."""

    append_seconds = release_seconds = most_at_once = 0

    def __init__(self):
        super().__init__()
        self.at_once, self.reached = Counter(), set()

    async def append(self, lease, *args):
        await self._take(self.append_seconds, lease.session_id)
        await super().append(lease, *args)

    async def release(self, lease):
        await self._take(self.release_seconds, lease.session_id)
        await super().release(lease)

    async def _take(self, seconds, id):
        await trio.lowlevel.checkpoint_if_cancelled()
        if seconds:
            self.reached.add(id)
            self.at_once[id] += 1
            try:
                await trio.sleep(0.001)  # by then, a call that was cancelled as this one began has left
                self.most_at_once = max(self.most_at_once, len(+self.at_once))
                await trio.sleep(seconds)
            finally:
                self.at_once[id] -= 1


def failed_steps(session):
    return tuple(step.name for step in session.shutdown_report.steps if step.errors)


@pytest.mark.parametrize(
    ("append_seconds", "release_seconds", "outcomes"),
    [
        (3, 1.5, {(): 5 * PLACES, BOTH: CROWD - 5 * PLACES}),  # the last places are given after 18 s
        (3.5, 1.5, {(): 4 * PLACES, ("hub_stop",): PLACES, BOTH: CROWD - 5 * PLACES}),  # after 20 s
        (math.inf, math.inf, {BOTH: CROWD}),
    ],
)
async def test_a_crowd_keeps_its_pace_to_the_end_of_the_bound(
    append_seconds, release_seconds, outcomes, autojump_clock
):
    store = SlowStore()
    with pytest.raises(lr.errors.SessionError):  # noqa: PT012
        # A long lease, since each renewal also tries again a release that failed, which takes no place.
        async with lr.open_runtime(RIG, store=store, lease_ttl=600) as runtime:
            sessions = [await runtime.session() for _ in range(CROWD)]
            store.append_seconds, store.release_seconds = append_seconds, release_seconds
    assert 22 < trio.current_time() <= sessions[0].shutdown_bound
    assert store.most_at_once == PLACES
    assert Counter(map(failed_steps, sessions)) == outcomes
    assert len({tuple(step.name for step in each.shutdown_report.steps) for each in sessions}) == 1
    unserved = [each.shutdown_report for each in sessions if each.id not in store.reached]
    assert {(error.phase, error.stragglers) for report in unserved for error in report.errors} == {
        (phase, ("the sessions ahead of it at the store",)) for phase in BOTH
    }


async def test_a_runtime_that_goes_on_frees_the_leases_of_those_turned_away_and_has_all_its_places(autojump_clock):
    async def stop(session):
        with suppress(lr.errors.SessionError):
            await session.shutdown()

    async def stop_all(count, seconds):
        store.append_seconds = store.release_seconds = store.most_at_once = 0
        sessions = [await runtime.session() for _ in range(count)]
        store.append_seconds = store.release_seconds = seconds
        async with trio.open_nursery() as nursery:
            for session in sessions:
                nursery.start_soon(stop, session)
        return sessions

    store = SlowStore()
    async with lr.open_runtime(RIG, store=store, lease_ttl=60) as runtime:
        assert any(each.id not in store.reached for each in await stop_all(CROWD, math.inf))
        store.release_seconds = 0
        await trio.sleep(60)
        assert not any(row.holder for row in await store.list_sessions(after="", limit=CROWD))
        assert not any(map(failed_steps, await stop_all(PLACES + 1, 1)))
        assert store.most_at_once == PLACES


@pytest.mark.parametrize(("pause", "failed"), [(3, ()), (18, ("lease_release",))])
async def test_a_pause_of_the_process_is_not_blamed_on_the_store_while_the_bound_has_room(
    pause, failed, autojump_clock
):
    class Pausing(lr.MemoryStore):
        async def release(self, lease):
            autojump_clock.jump(pause)
            await trio.sleep(0.5)
            await super().release(lease)

    with suppress(lr.errors.SessionError):
        async with lr.open_runtime(RIG, store=Pausing(), lease_ttl=600) as runtime:
            session = await runtime.session()
    assert failed_steps(session) == failed


@pytest.mark.parametrize(("until", "took"), [(-math.inf, 10), (9, 10), (11, 11)])
async def test_a_step_that_hangs_gets_half_of_its_time_after_a_pause(until, took, autojump_clock, nursery):
    async def hang():
        autojump_clock.jump(10)
        await trio.sleep_forever()

    [outcome] = await tear_down([Step("hang", hang, 2)], nursery, excuse_pauses_until=until)
    assert (outcome.timed_out, outcome.duration) == (True, took)


async def test_inline_steps_run_whatever_fails_hangs_or_cancels_the_caller(autojump_clock, nursery):
    async def raise_(error):
        raise error

    error, outcomes = ValueError(), []
    runs = trio.sleep_forever, lambda: raise_(error), lambda: raise_(KeyboardInterrupt()), lambda: trio.sleep(1)
    with trio.move_on_after(0), pytest.raises(KeyboardInterrupt):
        await tear_down([Step("", run, 2, inline=True) for run in runs], nursery, on_outcome=outcomes.append)
    assert [(each.duration, each.timed_out, each.error) for each in outcomes] == [
        (2, True, None),
        (0, False, error),
        (0, True, None),
        (1, False, None),
    ]
