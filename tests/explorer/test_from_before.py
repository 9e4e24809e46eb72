"""The explorer on what was there before the check, or lies outside Python: stored clocks, workers and C drivers."""

import asyncio
import logging.handlers
import os
import queue
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from unittest import mock

import attrs
import psycopg
import psycopg2
import pytest
import sqlalchemy
import trio
import uvloop

import looprig_trio as lr
from looprig_trio.testing import check, check_rig

from .programs import rig_of
from .services import World

OUTSIDERS = ("the timing of threads that are not the run's",)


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
    "localtime": lambda: time.mktime(time.localtime()),
    "strftime": lambda: datetime.fromisoformat(time.strftime("%Y-%m-%d %H:%M:%S")).timestamp(),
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


def test_a_clock_that_the_test_has_replaced_is_left_alone():
    class Frozen(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(1999, 1, 1)

    def read():
        assert (time.time(), sys.modules["datetime"].datetime.now().year) == (123, 1999)

    with mock.patch("time.time", return_value=123.0), mock.patch("datetime.datetime", Frozen):
        assert result_of(read).exhausted


@contextmanager
def thread_running(work, stop):
    (thread := threading.Thread(target=work)).start()
    time.sleep(0.05)  # until it waits
    try:
        yield
    finally:
        stop()
        thread.join()


def result_of(work, *, in_a_thread=False, **options):
    async def on_the_loop() -> None:
        work()

    def plain() -> None:
        work()

    send = lr.tool(plain if in_a_thread else on_the_loop, name="send")
    return check_rig(lambda: (rig_of(send), lambda: None), "go", **options)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("in_a_thread", [False, True])
@pytest.mark.parametrize("polls", [False, True])
def test_a_worker_from_before_the_check_is_waited_for_and_listed_if_it_is_given_work(kind, in_a_thread, polls):
    outbox = kind()

    def work():
        while True:
            time.sleep(0.02)
            if not (polls and outbox.empty()):
                if (answer := outbox.get()) is None:
                    return
                time.sleep(0.15)
                answer.set_result("sent")

    def send():
        outbox.put(answer := Future())
        assert answer.result(timeout=30) == "sent"

    with thread_running(work, partial(outbox.put, None)):
        assert result_of(send, in_a_thread=in_a_thread, max_runs=1).not_tried == OUTSIDERS
        assert result_of(lambda: kind().put("mail"), in_a_thread=in_a_thread).exhausted


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_an_event_loop_from_before_the_check_is_listed_if_it_is_given_work(new_loop):
    def send():
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.02), loop).result(timeout=30)

    with closing(new_loop()) as loop, thread_running(loop.run_forever, partial(loop.call_soon_threadsafe, loop.stop)):
        assert result_of(send, in_a_thread=True, max_runs=1).not_tried == OUTSIDERS
        assert result_of(int).exhausted


def test_another_run_of_trio_is_listed_if_it_is_given_work():
    token, stop = Future(), trio.Event()

    async def serve():
        token.set_result(trio.lowlevel.current_trio_token())
        await stop.wait()

    with thread_running(partial(trio.run, serve), lambda: token.result().run_sync_soon(stop.set)):
        assert result_of(lambda: token.result().run_sync_soon(int)).not_tried == OUTSIDERS


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_log_listener_and_a_used_pool_are_given_no_work(kind, monkeypatch):
    records, log = kind(), logging.getLogger("mail")
    monkeypatch.setattr(log, "handlers", [logging.handlers.QueueHandler(records)])
    (listener := logging.handlers.QueueListener(records)).start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        try:
            assert result_of(lambda: log.error(pool.submit(time.sleep, 0.01).result())).exhausted
        finally:
            listener.stop()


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


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_pool_from_before_the_check_has_its_locks_freed_and_goes_on_working(driver, postgres_url):
    url = postgres_url.replace("postgresql", f"postgresql+{driver}")
    engine = sqlalchemy.create_engine(url, connect_args={"options": "-c lock_timeout=3s"})
    with engine.begin() as db:
        db.exec_driver_sql("create table stock as select 5 as n")

    @lr.tool(idempotent=True)
    def touch() -> None:
        with engine.begin() as db:
            db.exec_driver_sql("update stock set n = 5")
            db.exec_driver_sql("select pg_advisory_lock(1)")
            db.exec_driver_sql("select pg_advisory_unlock(1)")

    try:
        assert check_rig(lambda: (rig_of(touch), lambda: None), "go").runs > 10
        with engine.begin() as db:
            assert db.exec_driver_sql("select count(*) from pg_locks where locktype = 'advisory'").scalar() == 0
    finally:
        engine.dispose()
