"""No number of Ctrl-Cs hangs a program, and they still break into code that blocks its loop."""

import asyncio
import json
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import uvloop

import looprig_trio as lr
from aio.loops import running
from support import Script

LOOP = lr.Loop("a", model=Script())
HUNG = -signal.SIGALRM
RUNNERS = pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def check_that_all_end(runs, directory):
    command = [sys.executable, Path(__file__).with_name("interrupted.py"), directory]
    done = subprocess.run(command, input=json.dumps(runs), capture_output=True, text=True, check=True)
    statuses = json.loads(done.stdout)
    assert [run for run, status in zip(runs, statuses, strict=True) if status == HUNG] == []
    assert {-signal.SIGINT, 128 + signal.SIGINT} & set(statuses)


@pytest.mark.parametrize("host", ["asyncio.run", "uvloop.run"])
def test_a_second_ctrl_c_at_any_instant_of_teardown(host, tmp_path):
    check_that_all_end([{"host": host, "gaps": [0, gap]} for gap in range(0, 6000, 151)], tmp_path)


@pytest.mark.parametrize("host", ["asyncio.run", "uvloop.run", "bare", "bare uvloop", "raising handler", "thread"])
def test_many_at_any_instants_from_entering_on(host, tmp_path):
    pick = random.Random(host)
    runs = [
        {
            "host": host,
            "block": block,
            "start": start,
            "gaps": [pick.randrange(pick.choice([30, 1000, 5000])) for _ in range(count)],
        }
        for block in ["memory", "sqlite", "connect", *(["handle_signals"] if host != "thread" else [])]
        for start in ["entering", "working", "inside"]
        for count in [2, 3, 10]
    ]
    check_that_all_end(runs, tmp_path)


PROGRAM = """
import asyncio, signal, sys, time, uvloop
import looprig_trio as lr
from looprig_trio import aio
from looprig_trio.testing import FunctionModel

host, place, work = sys.argv[1:]

def spin():  # not inline, where Python 3.13.0 lets a KeyboardInterrupt skip the `except`
    while True:
        pass

async def block():
    try:
        print("ready", flush=True)
        if work == "spin":
            spin()
        time.sleep(3600) if work == "sleep" else await asyncio.Event().wait()
    except KeyboardInterrupt:
        print("broken into", flush=True)
        raise

async def main():
    tool = lr.tool(aio.runs_on_trio(block) if place == "trio" else block)
    rig = lr.Rig(lr.Loop("a", model=FunctionModel(lambda _: lr.ToolCall("block", {})), tools=[tool]))
    async with aio.open_runtime(rig, store=lr.MemoryStore(), grace=0) as runtime:
        await (block() if place == "block" else runtime.ref("s").ask("go"))

signal.signal(signal.SIGINT, signal.default_int_handler)
{"asyncio": asyncio.run, "uvloop": uvloop.run, "bare": asyncio.new_event_loop().run_until_complete}[host](main())
"""


@contextmanager
def started(*arguments):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("host", "place", "work"),
    [
        ("asyncio", "tool", "spin"),
        ("asyncio", "block", "sleep"),
        ("uvloop", "tool", "sleep"),
        ("uvloop", "trio", "spin"),
        ("bare", "tool", "spin"),
        ("bare", "trio", "sleep"),
    ],
)
def test_it_breaks_into_code_that_blocks_the_loop(host, place, work):
    with started(host, place, work) as process:
        time.sleep(0.5)  # Python does not notice a signal that comes just before `sleep` blocks
        process.send_signal(signal.SIGINT)
        if host != "bare":  # the first only cancels the main task
            time.sleep(0.5)  # or the two could arrive as one
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert process.stdout.read() == b"broken into\n"


@pytest.mark.parametrize("host", ["asyncio", "uvloop", "bare"])
def test_a_key_that_is_held_down_ends_the_process(host):
    with started(host, "tool", "wait") as process:
        deadline = time.monotonic() + 60
        while process.poll() is None:
            assert time.monotonic() < deadline
            process.send_signal(signal.SIGINT)
            time.sleep(0.0005)


@RUNNERS
def test_after_two_the_session_has_stopped_in_order_and_the_handler_is_pythons_again(runner):
    store = lr.MemoryStore()

    async def main():
        async with running(LOOP, store):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()

    async def last_event():
        async with lr.aio.connect(store) as client:
            return (await client.read_events("s"))[-1]

    with pytest.raises(KeyboardInterrupt):
        runner(main())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert isinstance(runner(last_event()), lr.event.SessionStopped)


@RUNNERS
def test_the_handler_is_pythons_again_after_a_runtime_that_outlived_the_main_task(runner):
    async def hold(opened):
        async with running(LOOP):
            opened.set()
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(hold(opened := asyncio.Event()))
        await opened.wait()
        return task

    assert runner(main()).cancelled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("through_loop", [False, True])
@RUNNERS
def test_a_handler_that_does_not_raise_hears_each_once_and_is_left_in_place(runner, through_loop):
    async def main():
        heard = asyncio.Queue()
        if through_loop:
            asyncio.get_running_loop().add_signal_handler(signal.SIGINT, heard.put_nowait, None)
        else:
            signal.signal(signal.SIGINT, lambda *_: heard.put_nowait(None))
        handler = signal.getsignal(signal.SIGINT)
        async with running(LOOP) as session:
            for _ in range(3):
                signal.raise_signal(signal.SIGINT)
                await heard.get()
                await session.ask("go")
        assert heard.empty()
        assert signal.getsignal(signal.SIGINT) is handler

    try:
        runner(main())
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
