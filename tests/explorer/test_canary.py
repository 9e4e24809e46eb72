"""Fails when a release of Trio changes one of the private names that the explorer relies on."""

import trio
import trio.testing
from trio._core import _run, _thread_cache

from looprig_trio.testing import explore


def batch_order(seed):
    order = []

    async def note(number):
        order.append(number)

    async def scenario():
        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(note, number)

    explore(scenario, seed=seed)
    return tuple(order)


def test_the_seed_alone_decides_the_order_of_a_batch():
    orders = [batch_order(seed) for seed in range(40)]
    assert len(set(orders)) == 6  # Trio by itself gives two
    assert orders == [batch_order(seed) for seed in range(40)]


def test_what_was_replaced_is_put_back():
    def names():
        return _run._r, _run._ALLOW_DETERMINISTIC_SCHEDULING, _thread_cache.ThreadCache.start_thread_soon

    before = names()
    batch_order(0)
    assert names() == before


def test_waiting_for_idle_is_no_deadlock():
    assert explore(trio.testing.wait_all_tasks_blocked).exhausted
