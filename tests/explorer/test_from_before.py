"""The explorer on what was there before the check, or lies outside Python: stored clocks, workers and C drivers."""

import asyncio
import os
import queue
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import attrs
import psycopg
import psycopg2
import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import check, check_rig

from .programs import rig_of
from .services import World


@dataclass
class Stamped:
    at: float = field(default_factory=time.time)
    on: datetime = field(default_factory=datetime.now)
    in_utc: datetime = field(default_factory=partial(datetime.now, UTC))


@attrs.define
class WithAttrs:
    at: float = attrs.Factory(time.time)
    clock: object = time.time


class WithClocks:
    bare = time.time
    static = staticmethod(time.time)

    def __init__(self):
        self.own = time.time


def by_default(clock=time.time):
    return clock()


def by_keyword(*, clock=time.time):
    return clock()


def closing_over(clock):
    return lambda: clock()


SLOTS, INSTANCE, SPACE = WithAttrs(), WithClocks(), SimpleNamespace(clock=time.time)
READINGS = {
    "a dataclass": lambda: Stamped().at,
    "datetime.now": lambda: Stamped().on.timestamp(),
    "a partial": lambda: Stamped().in_utc.timestamp(),
    "an attrs factory": lambda: WithAttrs().at,
    "an attrs default": lambda: WithAttrs().clock(),
    "a slot": lambda: SLOTS.clock(),
    "a class": lambda: INSTANCE.bare(),
    "a static method": lambda: INSTANCE.static(),
    "an instance": lambda: INSTANCE.own(),
    "a namespace": lambda: SPACE.clock(),
    "a default": by_default,
    "a keyword's default": by_keyword,
    "a closure": closing_over(time.time),
}


def test_a_clock_that_was_stored_follows_the_run_and_is_put_back():
    def stray():
        return [name for name, read in READINGS.items() for _ in range(50) if abs(read() - time.time()) > 60]

    async def scenario():
        await trio.sleep(1000)
        assert (stray(), datetime.now(UTC).year) == ([], 2004)

    assert not stray()  # often enough for the interpreter to have cached each look-up
    check(scenario)
    assert not stray()
    stored = SLOTS.clock, INSTANCE.bare, INSTANCE.static, INSTANCE.own, SPACE.clock, *by_default.__defaults__
    assert all(clock is time.time for clock in stored)


def test_a_tools_reading_through_a_default_is_listed():
    @lr.tool
    async def stamp() -> None:
        Stamped()

    [listed] = check_rig(lambda: (rig_of(stamp), lambda: None), "go").not_tried
    assert listed.startswith("other readings of the clock at test_from_before.py:")


@contextmanager
def thread_running(work, stop):
    (thread := threading.Thread(target=work)).start()
    time.sleep(0.05)  # until it waits
    try:
        yield
    finally:
        stop()
        thread.join()


def result_of(work):
    @lr.tool
    async def send() -> None:
        work()

    return check_rig(lambda: (rig_of(send), lambda: None), "go")


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_worker_from_before_the_check_is_listed_if_it_is_given_work(kind):
    outbox = kind()

    def work():
        while outbox.get():
            pass

    with thread_running(work, partial(outbox.put, None)):
        assert result_of(lambda: outbox.put("mail")).not_tried == ("the timing of threads that are not the run's",)
        assert result_of(lambda: queue.Queue().put("mail")).exhausted


def test_an_event_loop_from_before_the_check_is_listed_if_it_is_given_work():
    with (
        closing(asyncio.new_event_loop()) as loop,
        thread_running(loop.run_forever, partial(loop.call_soon_threadsafe, loop.stop)),
    ):
        result = result_of(lambda: loop.call_soon_threadsafe(int))
        assert result.not_tried == ("the timing of threads that are not the run's",)
        assert result_of(int).exhausted


def test_a_datagram_and_a_shell_are_listed():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        result = result_of(lambda: sock.sendto(b"1", sock.getsockname()))
    assert result.not_tried == ("the timing of real sockets and pipes",)
    assert result_of(lambda: os.system("true")).not_tried == ("the timing of real processes",)


@pytest.mark.parametrize("driver", [psycopg, psycopg2])
def test_a_blocking_driver_on_the_loop_is_listed_and_a_crash_frees_its_locks(driver, postgres_url):
    World(None, postgres_url).sql("create table stock as select 5 as n")

    @lr.tool(idempotent=True)
    async def touch() -> None:
        with closing(driver.connect(postgres_url, options="-c lock_timeout=3s")) as db:
            db.cursor().execute("update stock set n = 5")
            await trio.sleep(1)
            db.commit()

    listed = ("the timing of real sockets and pipes",)
    assert check_rig(lambda: (rig_of(touch), lambda: None), "go").not_tried == listed
    with closing(driver.connect(postgres_url)) as from_before:
        assert result_of(lambda: from_before.cursor().execute("select 1")).not_tried == listed
