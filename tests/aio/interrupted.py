"""A program that gets Ctrl-C at exact instants. Each run is a fork, which ends as any Python program does.

It reads a JSON list with the fields of each `Run`, and prints their exit statuses. Its argument is a directory to use.
"""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import uvloop

import looprig_trio as lr
from looprig_trio import aio
from looprig_trio.testing import FunctionModel

HUNG_AFTER_SECONDS = 30


async def never_answer(request):
    await asyncio.Event().wait()


RIG = lr.Rig(lr.Loop("a", model=FunctionModel(never_answer)))


@dataclass
class Run:
    gaps: list[int]
    """How many calls and returns, of Python's functions and of C's, come before each Ctrl-C."""
    host: str = "asyncio.run"
    start: str = "inside"
    """Where the count begins: at `entering`, at `working`, or `inside`, which is once the turns are under way."""
    block: str = "memory"
    """Or `sqlite`, `connect` or `handle_signals`."""

    def go(self, path):
        main = self._main(path)
        match self.host:
            case "asyncio.run":
                asyncio.run(main)
            case "uvloop.run":
                uvloop.run(main)
            case "bare":
                asyncio.new_event_loop().run_until_complete(main)
            case "bare uvloop":
                uvloop.new_event_loop().run_until_complete(main)
            case "raising handler":
                signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
                asyncio.run(main)
            case "thread":
                thread = threading.Thread(target=asyncio.run, args=[main])
                thread.start()
                thread.join()

    async def _main(self, path):
        store = path if self.block == "sqlite" else lr.MemoryStore()
        if self.block == "connect":
            block = aio.connect(store)
        else:
            block = aio.open_runtime(RIG, store=store, handle_signals=self.block == "handle_signals")
        self._reach("entering")
        async with block as entered:
            self._reach("working")
            for name in "ab":
                await (entered.list_sessions() if self.block == "connect" else entered.ref(name).submit("go"))
            self._reach("inside")
            await asyncio.sleep(0.01)

    def _reach(self, place):
        if place == self.start:
            sys.setprofile(self._count)

    def _count(self, *_):
        while self.gaps and not self.gaps[0]:
            self.gaps.pop(0)
            os.kill(os.getpid(), signal.SIGINT)
        if self.gaps:
            self.gaps[0] -= 1
        else:
            sys.setprofile(None)


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Run([]).go(None)  # so that no fork has anything left to import
    gc.freeze()  # which makes each exit several times quicker
    directory, statuses = Path(sys.argv[1]), []
    for number, fields in enumerate(json.load(sys.stdin)):
        if not (pid := os.fork()):
            signal.alarm(HUNG_AFTER_SECONDS)
            Run(**fields).go(directory / f"{number}.db")
            return
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    print(json.dumps(statuses))


main()
