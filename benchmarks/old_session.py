"""Waking a long, compacted session on SQLite. Each step is a process of its own, and prints a line of JSON.

    python benchmarks/old_session.py write STORE [--size 10000]    a session of that many one-tool turns
    python benchmarks/old_session.py wake STORE                    restore it, and have one more turn
    python benchmarks/old_session.py replay STORE                  restore it with no snapshot

The last two work on a copy of the store.
"""

import argparse
import gc
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import trio
from workloads import ANSWER, MESSAGES_PER_TURN, QUESTION, add, check, memory_mib, now, script

import looprig_trio as lr

CONTEXT_TOKENS, TOKENS_PER_MESSAGE = 8000, 16  # so it is compacted about every hundred turns


class CountingModel:
    async def respond(self, request, emit):
        if not request.tools:
            return lr.ModelResponse("The user has asked for many sums.")
        last, count = request.messages[-1], len(request.messages)
        arguments = await script.decide(count, last.text if last.role == "tool" else None)
        usage = lr.Usage(count * TOKENS_PER_MESSAGE, TOKENS_PER_MESSAGE)
        return lr.ModelResponse(lr.ToolCall("add", arguments) if arguments else ANSWER, usage=usage)


RIG = lr.Rig(lr.Loop("helper", model=CountingModel(), tools=[lr.tool(add)], compact=CONTEXT_TOKENS))


async def converse(session, turns):
    for _ in range(turns):
        check("the answer", (await session.ask(QUESTION)).text, ANSWER)


async def write(store, size):
    async with lr.open_runtime(RIG, store=store) as runtime:
        short = await runtime.session("short")
        await converse(short, 15)
        await short.compact()  # so that it has a snapshot too
        await converse(await runtime.session("long"), size)
    return {}


async def restore(store, size, more_turns):
    """`mib` is how far the process's peak memory rose above what it held before."""
    async with lr.open_runtime(RIG, store=store) as runtime:
        await converse(await runtime.session("short", create=False), 1)  # what is built on first use is not timed
        gc.collect()
        held, began = memory_mib("VmRSS"), now()
        session = await runtime.session("long", create=False)
        await converse(session, more_turns)
        figures = {"seconds": now() - began, "mib": memory_mib("VmHWM") - held}
        check("it was compacted", script.history_length * TOKENS_PER_MESSAGE <= CONTEXT_TOKENS, True)
        if more_turns:
            check("messages in its history", len(await session.history()), MESSAGES_PER_TURN * (size + more_turns))
    return figures


def drop_snapshots(store):
    with closing(sqlite3.connect(store)) as db, db:
        check("it had snapshots", db.execute("DELETE FROM looprig_snapshots").rowcount > 0, True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["write", "wake", "replay"])
    parser.add_argument("store", type=Path)
    parser.add_argument("--size", type=int, default=10_000)
    options = parser.parse_args()
    if options.step == "write":
        return trio.run(write, options.store, options.size)
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copy(options.store, directory)
        if options.step == "replay":
            drop_snapshots(copy)
        return trio.run(restore, copy, options.size, int(options.step == "wake"))


if __name__ == "__main__":
    print(json.dumps(main()))
