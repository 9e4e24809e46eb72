"""The explorer on code as people write it: with threads, locks, files, sockets, processes, clocks and chance."""

import asyncio
import datetime
import fcntl
import logging
import queue
import random
import socket
import sqlite3
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import httpx
import psycopg
import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import check, check_rig, explore, outside

from .programs import ask, rig_of, round_trip
from .services import World, row, twice
from .test_check import failure

LOCKS = {"Lock": threading.Lock(), "RLock": threading.RLock(), "Semaphore": threading.Semaphore()}
POOL = ThreadPoolExecutor(1)


def counting(lock, **options):
    count, done = [0], []

    @lr.tool(**options)
    def add() -> None:
        with lock:
            before = count[0]
            count[0] = before + 1
        done.append(1)

    def verify():
        assert count[0] >= len(done), "an update is lost"

    return twice(add), verify


def test_threads_take_turns_between_two_lines():
    error = failure(check_rig, partial(counting, nullcontext()), "go")
    assert "an update is lost" in str(error)
    assert "count[0] = before + 1" in str(error)
    assert str(failure(check_rig, partial(counting, nullcontext()), "go", replay=error.replay)).startswith("verify()")


@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_that_was_made_before_is_waited_for_and_freed_by_a_crash(name):
    threads = threading.active_count()
    assert not check_rig(partial(counting, LOCKS[name], idempotent=True), "go", max_runs=120).not_tried
    assert LOCKS[name].acquire(blocking=False)
    LOCKS[name].release()
    assert threading.active_count() <= threads


def test_no_finally_block_of_a_thread_runs_before_verify_after_a_crash():
    seen = set()

    def make():
        lines = []

        @lr.tool
        def work() -> None:
            try:
                lines.append("one")
                lines.append("two")
            finally:
                lines.append("finally")

        return rig_of(work), lambda: seen.add(tuple(lines))

    assert check_rig(make, "go").exhausted
    assert seen == {("one", "two", "finally")[:length] for length in range(4)}


def test_a_thread_goes_on_after_its_timeout():
    seen = set()

    def make():
        sent = []

        @lr.tool(timeout=5)
        def send() -> None:
            time.sleep(1)
            sent.append(1)

        return rig_of(send), lambda outcomes: seen.add((getattr(outcomes[0], "text", None), len(sent)))

    assert check_rig(make, "go").exhausted
    assert {("ok", 1), ("unknown", 1), ("unknown", 0)} <= seen


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_queues_events_and_joins_are_on_the_virtual_clock(kind):
    async def scenario():
        items, stop, began = kind(), threading.Event(), time.monotonic()

        def produce():
            time.sleep(3600)
            items.put("made")
            stop.wait()

        (thread := threading.Thread(target=produce)).start()
        assert await trio.to_thread.run_sync(items.get) == "made"
        with pytest.raises(queue.Empty):
            items.get(timeout=3600)
        stop.set()
        thread.join()
        assert (thread.is_alive(), round(time.monotonic() - began)) == (False, 7200)

    assert check(scenario).runs >= 1
    assert explore(scenario).exhausted


def test_a_deadlock_of_threads_names_their_lines():
    async def scenario():
        one, other = threading.Lock(), threading.Lock()

        def both(first, second):
            with first:
                with second:
                    pass

        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, both, one, other)
            nursery.start_soon(trio.to_thread.run_sync, both, other, one)

    told = str(failure(check, scenario))
    assert told.startswith("deadlock")
    assert told.partition("\n\n")[0].count("with second:") == 2


def test_a_pool_in_a_global_works_in_every_run_and_afterwards():
    assert POOL.submit(int, "1").result() == 1

    def make():
        @lr.tool(idempotent=True)
        async def work() -> int:
            return await asyncio.get_running_loop().run_in_executor(POOL, int, "2")

        return rig_of(work), lambda outcomes: getattr(outcomes[0], "text", "ok") == "ok"

    assert check_rig(make, "go", asyncio=True).exhausted
    assert POOL.submit(int, "3").result(timeout=10) == 3


def test_a_thread_can_call_back_and_run_a_loop_of_its_own(tmp_path):
    @lr.tool
    def work() -> None:
        trio.from_thread.run(trio.Path(tmp_path / "file").write_text, "written")
        asyncio.run(asyncio.sleep(0.001))

    async def scenario():
        assert (await ask(work)).text == "ok"

    check(scenario)
    assert (tmp_path / "file").read_text() == "written"


def test_a_long_loop_in_a_thread_ends_and_is_listed():
    @lr.tool
    def total() -> int:
        found = 0
        for number in range(5000):
            found += number
        return found

    result = check(partial(ask, total))
    assert (result.exhausted, *result.not_tried) == (False, "stopping a thread at a line of total() more than 3 times")


def test_an_error_in_a_thread_of_the_users_fails_the_check():
    async def scenario():
        threading.Thread(target=lambda: 1 / 0).start()
        await trio.sleep(1)

    assert "a thread raised ZeroDivisionError" in str(failure(check, scenario))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_waits_for_a_thread_that_is_held_back_and_a_crash_rolls_back(journal, tmp_path):
    world = World(tmp_path, None)

    def make():
        path = world.sqlite(f"pragma journal_mode = {journal}; create table a (n); create table b (n)")

        @lr.tool(idempotent=True)
        def write() -> None:
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("pragma synchronous = off")
                db.executemany("insert into a values (?)", ([number] for number in range(2)))
                db.execute("insert into b values (1)")

        return twice(write), lambda: row(path, "select (select count(*) from a) = 2 * (select count(*) from b)") == (1,)

    assert not check_rig(make, "go", max_runs=60).not_tried


def test_a_crash_frees_a_file_lock(tmp_path):
    @lr.tool(idempotent=True)
    def work() -> None:
        with open(tmp_path / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("mine")

    assert not check_rig(lambda: (twice(work), lambda: None), "go", max_runs=60).not_tried


def test_a_crash_frees_the_row_locks_of_a_blocking_driver(postgres_url):
    world = World(None, postgres_url)
    world.sql("create table stock as select 5 as n")

    @lr.tool(idempotent=True)
    def touch() -> None:
        with psycopg.connect(postgres_url, options="-c lock_timeout=3s") as db:
            db.execute("update stock set n = 5")
            db.execute("select 1")

    result = check_rig(lambda: (rig_of(touch), lambda: None), "go")
    assert result.not_tried[0] == "the timing of real sockets and pipes"


def test_a_read_on_trio_can_time_out_after_the_server_has_acted(tmp_path):
    with World(tmp_path, None).serving() as world:

        def make():
            world.posts.clear()

            @lr.tool
            async def charge() -> None:
                with suppress(httpx.ReadTimeout):
                    await world.post("/charges")
                    return
                await world.post("/charges")

            return rig_of(charge), lambda: len(world.posts) <= 1

        assert "a timeout of httpcore in tool 'charge' passes" in str(failure(check_rig, make, "go"))


def test_a_server_that_the_scenario_starts_runs_freely(tmp_path):
    async def scenario():
        with World(tmp_path, None).serving() as world:
            await world.post("/one")
        assert world.posts == [("/one", {})]

    result = check(scenario, max_runs=3)
    assert not result.exhausted
    assert "the timing of real sockets and pipes" in str(result).partition(". Not tried: ")[2]


def test_a_real_wait_is_no_longer_than_its_timeout():
    async def scenario():
        one, other = map(trio.socket.from_stdlib_socket, socket.socketpair())
        with one, other, trio.move_on_after(0.2) as scope:
            await one.recv(1)
        assert scope.cancelled_caught

    assert "the timing of real sockets and pipes" in check(scenario).not_tried


@pytest.mark.parametrize("on_asyncio", [False, True])
def test_a_process_is_waited_for_in_real_time(on_asyncio):
    command = [sys.executable, "-Sc", "import time; time.sleep(0.15); print('done')"]

    async def scenario():
        if on_asyncio:
            child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            assert await child.communicate() == (b"done\n", None)
        else:
            assert (await trio.run_process(command, capture_stdout=True)).stdout == b"done\n"

    assert "the timing of real processes" in check(scenario, asyncio=on_asyncio, max_runs=3).not_tried


@dataclass
class Order:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


def test_time_and_chance_follow_the_run_and_only_the_run():
    seen = []

    async def scenario():
        before = time.time(), monotonic(), time.monotonic_ns() / 1e9, datetime.datetime.now(datetime.UTC).timestamp()
        await trio.sleep(100)
        time.sleep(20)
        after = time.time(), monotonic(), time.monotonic_ns() / 1e9, datetime.datetime.now(datetime.UTC).timestamp()
        assert [end - start for start, end in zip(before, after, strict=True)] == [120] * 4
        assert Order() != Order()
        seen.append((random.random(), Order()))

    state, began = random.getstate(), time.time()
    for seed in 0, 0, 1:
        assert check(scenario, seed=seed).not_tried == ("other random numbers than those of this seed",)
    assert seen[0] == seen[1]
    assert all(one != other for one, other in zip(seen[0], seen[2], strict=True))
    assert (random.getstate(), time.time() - began < 100, Order() != seen[0][1]) == (state, True, True)


def test_a_loop_that_only_watches_the_clock_ends():
    async def scenario():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            pass

    assert check(scenario).exhausted


async def with_sleep_0():
    await asyncio.sleep(0)


async def with_a_task():
    await asyncio.get_running_loop().create_future()


async def with_a_timeout():
    async with asyncio.timeout(1):
        await round_trip()


@pytest.mark.parametrize("use", [with_sleep_0, with_a_task, with_a_timeout])
def test_asyncio_code_on_trio_fails_whatever_it_catches(use):
    @lr.tool
    async def work() -> None:
        with suppress(Exception):
            await use()

    first = str(failure(check_rig, lambda: (rig_of(work), lambda: None), "go")).partition("\n")[0]
    assert first.startswith("the code uses asyncio at test_real_code.py:")
    assert first.endswith("Pass asyncio=True.")


@pytest.mark.parametrize("how", ["disable", "disabled", "filter"])
def test_a_hooks_error_is_noticed_however_logging_is_set(how, monkeypatch):
    class Hook:
        async def on_input(self, message, ctx):
            raise KeyError("oops")

    logger = logging.getLogger("looprig_trio")
    if how == "disabled":
        monkeypatch.setattr(logger, "disabled", True)
    elif how == "filter":
        monkeypatch.setattr(logger, "filters", [lambda record: False])
    logging.disable(logging.CRITICAL if how == "disable" else logging.NOTSET)
    try:
        error = failure(check_rig, lambda: (rig_of(lr.tool(round_trip), hooks=[Hook()]), lambda: None), "go")
    finally:
        logging.disable(logging.NOTSET)
    assert isinstance(error.cause, KeyError)


@pytest.mark.parametrize("on_asyncio", [False, True])
def test_the_outside_world_goes_on_when_its_caller_is_gone(on_asyncio):
    sleep, seen = asyncio.sleep if on_asyncio else trio.sleep, set()

    async def serve(log):
        log.append("read")
        await sleep(5)
        log.append("done")
        return "served"

    def make():
        log = []

        @lr.tool
        async def request() -> None:
            assert await outside(serve, log) == "served"

        return rig_of(request), lambda: seen.add(tuple(log))

    assert check_rig(make, "go", asyncio=on_asyncio).exhausted
    assert seen == {(), ("read", "done")}

    async def elsewhere():
        with pytest.raises(ZeroDivisionError):
            await outside(divmod, 1, 0)

    asyncio.run(elsewhere()) if on_asyncio else trio.run(elsewhere)


def test_what_was_replaced_is_put_back():
    def functions():
        owners = threading.Thread, type(threading.Lock()), sqlite3.Connection, socket.socket, datetime.datetime
        return [dict(vars(owner)) for owner in (*owners, time, asyncio, queue)], monotonic

    before = functions()
    check(partial(ask, lr.tool(name="work")(lambda: None)), max_runs=1)
    assert functions() == before


@pytest.mark.parametrize("kind", [trio.Lock, partial(trio.Semaphore, 1), asyncio.Lock, asyncio.BoundedSemaphore])
def test_a_crash_frees_only_what_the_process_holds(kind):
    on_asyncio = kind in (asyncio.Lock, asyncio.BoundedSemaphore)

    def make():
        lock, inside = kind(), []

        async def use(who):
            async with lock:
                assert "server" not in inside
                inside.append(who)
                await (asyncio.sleep if on_asyncio else trio.sleep)(1)
                inside.remove(who)

        @lr.tool(idempotent=True)
        async def here() -> None:
            await use("tool")

        @lr.tool(idempotent=True)
        async def there() -> None:
            await outside(use, "server")

        return rig_of(here, there), lambda: None

    assert check_rig(make, "go", asyncio=on_asyncio, max_runs=80).runs == 80


def test_a_key_that_is_made_of_the_time_is_found_out_and_other_readings_are_listed():
    def make(mend):
        keys = set()

        @lr.tool(idempotent=True)
        async def pay(ctx: lr.ToolContext) -> None:
            now = int(time.time())
            keys.add(ctx.call_id if mend else now)

        return rig_of(pay), lambda: len(keys) <= 1

    assert "verify() returned False" in str(failure(check_rig, partial(make, False), "go"))
    [listed] = check_rig(partial(make, True), "go").not_tried
    assert listed.startswith("other readings of the clock at test_real_code.py:")


def test_a_blocking_client_can_time_out_after_the_server_has_acted(tmp_path):
    with World(tmp_path, None).serving() as world:

        def make():
            world.posts.clear()

            @lr.tool
            def charge() -> None:
                for _ in range(2):
                    with suppress(httpx.ReadTimeout):
                        httpx.post(world.url, json={}, trust_env=False, verify=False)
                        return

            return rig_of(charge), lambda: len(world.posts) <= 1

        assert "a timeout of httpcore in tool 'charge' passes" in str(failure(check_rig, make, "go", max_runs=100))


def test_sqlites_timeout_is_a_fault_and_two_commits_in_one_step_are_listed(tmp_path):
    world, seen = World(tmp_path, None), set()

    def make():
        path = world.sqlite("create table a (n)")

        @lr.tool
        def write() -> None:
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("insert into a values (1)")
                time.sleep(1)

        return twice(write), lambda outcomes: seen.add(getattr(outcomes[0], "text", ""))

    check_rig(make, "go", max_runs=150)
    assert any("ok" in each and "error" in each for each in seen)

    @lr.tool
    async def blocking() -> None:
        with closing(sqlite3.connect(world.sqlite("create table a (n)"), isolation_level=None)) as db:
            db.execute("insert into a values (1)")
            db.execute("insert into a values (2)")

    [listed] = check_rig(lambda: (rig_of(blocking), lambda: None), "go").not_tried
    assert listed == "a crash between two commits of tool 'blocking' that have no await between them"


def test_a_pool_that_is_shut_down_repeats_itself():
    def both():
        with ThreadPoolExecutor(2) as pool:
            for _ in range(2):
                pool.submit(time.sleep, 1)

    assert not check(partial(trio.to_thread.run_sync, both), max_runs=100).not_tried


def test_a_thread_that_catches_everything_does_not_hang_the_check():
    def stubborn():
        while True:
            with suppress(BaseException):
                time.sleep(1)

    async def scenario():
        threading.Thread(target=stubborn).start()
        await trio.sleep(1)

    assert check(scenario, max_runs=2).runs == 2


def test_threads_can_switch_between_the_files_of_one_line(tmp_path):
    async def scenario():
        (path := tmp_path / "count").write_text("0")
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(trio.to_thread.run_sync, lambda: path.write_text(str(int(path.read_text()) + 1)))
        assert path.read_text() == "2", "an update is lost"

    assert "an update is lost" in str(failure(check, scenario))


def test_a_process_that_is_cancelled_gets_real_time_to_end():
    async def scenario():
        async with trio.open_nursery() as nursery:
            await nursery.start(trio.run_process, ["sleep", "60"])
            nursery.cancel_scope.cancel()

    assert check(scenario).not_tried[0] == "the timing of real processes"  # Trio warns if its 5 s pass
