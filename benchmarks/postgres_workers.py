"""Turns a second on a throwaway PostgreSQL server, with one worker process and with two. Prints a line of JSON.

python benchmarks/postgres_workers.py [--size 100]     that many conversations of 20 turns, shared out
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack

import trio
from ours import Ours
from servers import throwaway_postgres
from workloads import MESSAGES_PER_TURN, TURNS_PER_CONVERSATION, check, check_calls, converse, warm_up


async def together(url, ids, barrier):
    """When the conversations began and ended, by the clock that all processes share."""
    async with AsyncExitStack() as stack:
        side = Ours("postgres", None, url)
        await side.open(stack)
        await warm_up(side, f"warm {ids[0]}")
        await trio.to_thread.run_sync(barrier.wait, 120)
        began = time.monotonic()
        await side.gather([lambda id=id: converse(side, id, TURNS_PER_CONVERSATION) for id in ids])
        ended = time.monotonic()
        check_calls(len(ids) * TURNS_PER_CONVERSATION)
        await trio.to_thread.run_sync(barrier.wait, 120)  # so that checking takes no time from a slower worker
        for id in ids:
            check("messages stored", await side.stored(id), MESSAGES_PER_TURN * TURNS_PER_CONVERSATION)
    return began, ended


def turns_a_second(url, workers, size):
    ids = [f"{workers} workers, {number}" for number in range(size)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        barrier = manager.Barrier(workers)
        runs = [pool.submit(trio.run, together, url, ids[first::workers], barrier) for first in range(workers)]
        starts, ends = zip(*(run.result() for run in runs), strict=True)
    return size * TURNS_PER_CONVERSATION / (max(ends) - min(starts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=100)
    size = parser.parse_args().size
    with throwaway_postgres() as server:
        url = server.url("postgres")
        figures = {"one_worker": turns_a_second(url, 1, size), "two_workers": turns_a_second(url, 2, size)}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
