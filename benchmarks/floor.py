"""The floors: the same workloads on bare Trio, SQLite and HTTP, with no runtime at all."""

import json
import sqlite3
from contextlib import closing

import trio
from workloads import ANSWER, DELTA, QUESTION, Side, add, check_synced, main, now, script


class OnTrio(Side):
    run, sleep = staticmethod(trio.run), staticmethod(trio.sleep)

    @staticmethod
    async def gather(fns):
        async with trio.open_nursery() as nursery:
            for fn in fns:
                nursery.start_soon(fn)


def wire_turn(call_id):
    """A finished turn, as chat completions spell it."""
    call = {"id": call_id, "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":2}'}}
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "3"},
        {"role": "assistant", "content": ANSWER},
    ]


class Floor(OnTrio):
    """A turn is three child tasks and four commits. Commits run on the Trio thread, with all rows that wait."""

    modes = ("memory", "sqlite", "postgres", "http")

    async def open(self, stack):
        self.rows = []
        if self.mode == "sqlite":
            self.db = stack.enter_context(closing(sqlite3.connect(self.database)))
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute("PRAGMA fullfsync = ON")
            self.db.execute("CREATE TABLE records (data BLOB)")
            check_synced(*self.db.execute("PRAGMA synchronous").fetchone())
        elif self.mode == "postgres":
            import psycopg

            self.db = stack.enter_context(psycopg.connect(self.url, autocommit=True))
            self.db.execute("CREATE TABLE records (data bytea)")
        elif self.mode == "http":
            import httpx2

            self.client = await stack.enter_async_context(httpx2.AsyncClient(base_url=self.url))

    async def turn(self, id):
        history = self.conversations.setdefault(id, [])
        await self._commit(history, QUESTION)
        await self._commit(history, await _in_task(script.decide, len(history), None))
        await self._commit(history, await _in_task(add, 1, 2))
        await _in_task(script.decide, len(history), history[-1])
        await self._commit(history, ANSWER)
        return ANSWER

    async def _commit(self, history, message):
        history.append(message)
        if self.mode == "sqlite":
            self.rows.append((bytes(400),))
            await trio.lowlevel.checkpoint()
            if self.rows:
                with self.db:
                    self.db.executemany("INSERT INTO records VALUES (?)", self.rows)
                self.rows.clear()
        elif self.mode == "postgres":
            self.db.execute("INSERT INTO records VALUES (%s)", [bytes(400)])

    async def stored(self, id):
        return len(self.conversations[id])

    async def seed(self, id, turns):
        self.conversations[id] = [message for _ in range(turns) for message in wire_turn(script.new_id())]

    async def stream(self, id, text, seen):
        if self.mode != "http":
            return await _stream_through_a_channel(seen)
        history, (_, *call_and_result, answer) = self.conversations[id], wire_turn(script.new_id())
        history.append({"role": "user", "content": text})
        if await self._post(history, seen):
            history += call_and_result
            await self._post(history, seen)
        history.append(answer)
        return None

    async def _post(self, history, seen):
        """Whether the reply calls the tool."""
        calls = False
        async with self.client.stream("POST", "/chat/completions", json={"messages": history}) as response:
            async for line in response.aiter_lines():
                for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                    calls |= "tool_calls" in choice["delta"]
                    seen(choice["delta"].get("content") or "")
        return calls


async def _in_task(fn, *arguments):
    results = []

    async def call():
        results.append(await fn(*arguments))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
    return results[0]


async def _stream_through_a_channel(seen):
    """Batches of 32, so that the scheduler runs once for each."""
    sender, receiver = trio.open_memory_channel(8)

    async def produce():
        with sender:
            for start in range(0, script.deltas, 32):
                await sender.send([DELTA for _ in range(start, min(start + 32, script.deltas))])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        async for batch in receiver:
            for text in batch:
                seen(text)


async def ask(side, size=20_000):
    """`size` round trips between two tasks that wake each other, with no mailbox."""
    asker, wake, wait = trio.lowlevel.current_task(), trio.lowlevel.reschedule, trio.lowlevel.wait_task_rescheduled

    def on_cancel(_):
        return trio.lowlevel.Abort.SUCCEEDED

    async def echo():
        while True:
            wake(asker)
            await wait(on_cancel)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(echo)
        [actor] = nursery.child_tasks
        await wait(on_cancel)
        began = now()
        for _ in range(size):
            wake(actor)
            await wait(on_cancel)
        nursery.cancel_scope.cancel()
    return {"seconds": (now() - began) / size}


if __name__ == "__main__":
    main(Floor, ask)
