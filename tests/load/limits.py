"""Each default limit, as a trial that takes a size and says what came of it.

`python -m load.limits DIRECTORY TRIAL SIZE...` runs one under caps on memory and CPU time, and prints that as JSON.
"""

import json
import resource
import sqlite3
import sys
from collections import Counter
from contextlib import asynccontextmanager, closing
from pathlib import Path

import trio
import trio.testing

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from support import call, results

KIB, MIB = 2**10, 2**20
MEMORY, CPU_SECONDS = 512 * MIB, 30
DEFAULTS = lr.Limits()
ENDINGS = ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted


class Model:
    """Answers "ping" itself, and leaves the rest to `async reply(request, emit)`."""

    def __init__(self, reply):
        self._reply = reply

    async def respond(self, request, emit):
        reply = "pong" if request.messages[-1].text == "ping" else await self._reply(request, emit)
        return lr.ModelResponse(reply, usage=lr.Usage(10**6, 0))


def calling(calls):
    async def reply(request, emit):
        return calls if request.messages[-1].role == "user" else "done"

    return reply


async def slowly(request, emit):
    await trio.sleep(1)
    return "done"


@asynccontextmanager
async def session_of(reply, *, store=None, limits=DEFAULTS, **loop):
    """On leaving, checks that nothing was lost: each input ended once, and a restore has it all and goes on."""
    model, store = Model(reply), store or lr.MemoryStore()
    hustles = [lr.Hustle("side", model=model, instructions="Work.")]
    rig = lr.Rig(lr.Loop("main", model=model, **loop), hustles=hustles, limits=limits)
    async with lr.open_runtime(rig, store=store) as runtime:
        yield (session := await runtime.session("s"))
        await session.wait_idle()
        history = await session.history()
        await session.shutdown()

        events = await runtime.read_events("s", limit=10**6)
        accepted = [event.input_id for event in events if isinstance(event, ev.InputAccepted)]
        assert sorted(accepted) == sorted(event.turn_id for event in events if isinstance(event, ENDINGS))
        session = await runtime.session("s")
        assert await session.history() == history
        assert (await session.ask("ping")).text == "pong"


async def outcome(work):
    """A refusal has to name its reason in its message."""
    try:
        await work
    except (errors.TurnRejectedError, errors.TurnFailedError, errors.AdmissionError) as error:
        reason, message = error.reason, str(error)
    except errors.InputTooLargeError as error:
        reason, message = "input_bytes", str(error)
    else:
        return "ok"
    assert reason in message
    return reason


async def all_at_once(size, work):
    outcomes = Counter()

    async def one():
        outcomes.update([await outcome(work())])

    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(one)
    return outcomes


class Gauge:
    now = most = 0

    async def hold(self) -> None:
        """Take a second."""
        self.now += 1
        self.most = max(self.most, self.now)
        await trio.sleep(1)
        self.now -= 1


async def queued_inputs(size, path):
    async with session_of(slowly) as session:
        await session.submit("running")
        outcomes = await all_at_once(size, lambda: session.ask("queued"))
        assert len(await session.history()) == 2 * (1 + outcomes["ok"])
        return outcomes


async def input_bytes(size, path):
    async with session_of(calling("done"), store=path) as session:
        result = await outcome(session.ask("x" * size))
        return {result: sum(len(message.text) for message in await session.history() if message.role == "user")}


async def steps_per_turn(size, path, limits=DEFAULTS):
    async def reply(request, emit):
        return call("hold") if len(request.messages) < 2 * size - 1 else "done"

    async with session_of(reply, tools=[lr.tool(Gauge().hold)], limits=limits) as session:
        result = await outcome(session.ask("go"))
        return {result: sum(message.role == "assistant" for message in await session.history())}


async def tokens_per_turn(size, path):
    """A step costs a million. There is no default, so this sets one."""
    return await steps_per_turn(size // 10**6, path, lr.Limits(tokens_per_turn=10**7))


async def parallel_tool_calls(size, path):
    gauge = Gauge()
    async with session_of(calling([call("hold")] * size), tools=[lr.tool(gauge.hold)]) as session:
        await session.ask("go")
        return Counter(result.status for result in await results(session)) | Counter(at_once=gauge.most)


async def tool_result_bytes(size, path):
    @lr.tool
    async def dump() -> str:
        return "head".ljust(size - 4, "x") + "tail"

    async with session_of(calling(call("dump")), tools=[dump], store=path) as session:
        await session.ask("go")
        [text] = [result.text for result in await results(session)]
        assert (text[:4], text[-4:]) == ("head", "tail")
        outcome = {"shown": round(len(text) / KIB)}
        if len(text) < size:
            kept = ""
            async with session.subscribe(after=0) as events:
                while not isinstance(event := await anext(events), lr.event.ToolCallCompleted):
                    kept += event.text if isinstance(event, lr.event.LongResultKept) else ""
            outcome["clipped" if f"truncated from {size:,} bytes" in kept else "kept"] = round(len(kept) / MIB)
        return outcome


async def delegation_depth(size, path):
    async def reply(request, emit):
        last = request.messages[-1]
        if last.role == "tool":
            return json.loads(last.text)["response"] if last.status == "ok" else last.text.split(":")[0]
        levels.append(level := int(last.text))
        return call("start_agent", agent="main", task=str(level + 1)) if level < size else "ok"

    levels = []
    async with session_of(reply, delegates=["main"]) as session:
        return {(await session.ask("1")).text: len(levels)}


async def busy_children(size, path):
    async def reply(request, emit):
        if request.messages[-1].text == "go":
            return [call("start_agent", agent="main", task="work")] * size
        return await slowly(request, emit)

    async with session_of(reply, delegates=["main"]) as session:
        await session.ask("go")
        return Counter("ok" if each.status == "ok" else each.text.split(":")[0] for each in await results(session))


async def subscriber_buffer(size, path):
    """The reader sleeps through a turn of `size` deltas, and as many tool calls as a hundredth of that."""

    async def reply(request, emit):
        if request.messages[-1].role == "tool":
            return "done"
        for _ in range(size):
            await emit("x" * KIB)
        return [call("hold")] * (size // 100)

    async with session_of(reply, tools=[lr.tool(Gauge().hold)]) as session, session.subscribe(after=0) as events:
        while not isinstance(first := await anext(events), ev.LoopStarted):
            pass
        await session.ask("go")
        read = [await anext(events)]
        while not isinstance(read[-1], ev.TurnDone):
            read.append(await anext(events))
    positions = [event.seq for event in read if isinstance(event, ev.DurableEvent)]
    assert positions == list(range(first.seq + 1, read[-1].seq + 1))
    return {"deltas": len(read) - len(positions)}


async def inline_record_bytes(size, path):
    """The size of a model's answer, which is in two records. Nothing else bounds it."""
    async with session_of(calling("x" * size), store=path) as session:
        assert len((await session.ask("go")).text) == size
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT max(length(data)) FROM looprig_records").fetchone()[0] <= 512 * KIB
        return {"blobs": db.execute("SELECT count(*) FROM looprig_blobs").fetchone()[0]}


async def lanes(size, path):
    async def reply(request, emit):
        await gauge.hold()
        return "done"

    gauge, finalized = Gauge(), []
    async with session_of(reply) as session:
        outcomes = await all_at_once(size, lambda: session.run_hustle("side", "go", finalize=finalized.append))
    assert len({each.run_id for each in finalized}) == len(finalized) == outcomes["ok"]
    return outcomes | Counter(at_once=gauge.most)


async def silence_timeout(size, path):
    async def reply(request, emit):
        await emit("Well,")
        began.append(trio.current_time())
        await trio.sleep(size)
        return "done"

    began = []
    async with session_of(reply) as session:
        result = await outcome(session.ask("go"))
        return {result: len(began), "minutes": round((trio.current_time() - began[0]) / 60)}


def main(directory, name, *sizes):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    for size in sizes:
        # The trials of bytes are on SQLite, and a virtual clock would jump while its thread works.
        clock = None if name.endswith("_bytes") else trio.testing.MockClock(autojump_threshold=0)
        print(json.dumps(trio.run(globals()[name], int(size), Path(directory, f"{size}.db"), clock=clock)))


if __name__ == "__main__":
    main(*sys.argv[1:])
