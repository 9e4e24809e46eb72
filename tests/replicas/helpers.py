"""A small office on several replicas, and stores that go wrong in chosen ways."""

import math
from contextlib import AsyncExitStack, asynccontextmanager

import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from support import call


class Office:
    """An input names the tool to call, or is echoed. `ran` and `asked` have what the tools and the model saw."""

    def __init__(self, hooks=(), **limits):
        self.ran, self.asked = [], []

        async def pay() -> str:
            self.ran.append("pay")
            await trio.sleep(40)
            return "paid"

        async def mail() -> str:
            self.ran.append("mail")
            return "sent" + " and so on" * 100

        async def wipe() -> None:
            self.ran.append("wipe")
            await trio.sleep_forever()

        async def refund(sum: int = 5) -> str:
            self.ran.append("refund")
            return "refunded"

        async def export() -> lr.Deferred:
            return lr.Deferred(timeout=100)

        self._tools = [
            *map(lr.tool, (pay, mail, export)),
            lr.tool(wipe, idempotent=True),
            lr.tool(refund, approval=True),
        ]
        loop = lr.Loop("main", model=FunctionModel(self.respond), tools=self._tools)
        self.rig = lr.Rig(loop, hooks=hooks, limits=lr.Limits(gate_timeout=100, inline_record_bytes=1024, **limits))

    async def respond(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            await trio.sleep(1)
            return f"{last.status}: {last.text:.8}"
        self.asked.append(last.text)
        return call(last.text) if last.text in [tool.name for tool in self._tools] else last.text

    def open(self, store, **options):
        return lr.open_runtime(self.rig, store=store, **options)

    @asynccontextmanager
    async def replicas(self, *stores, **options):
        async with AsyncExitStack() as stack:
            yield [await stack.enter_async_context(self.open(store, **options)) for store in stores]


class Link:
    """One process's way to a shared store. While it is `away`, calls fail, after as long as it `hangs`."""

    away, hangs = -1, "no"

    def __init__(self, store):
        self.store, self.calls = store, []
        for name in [name for name in vars(lr.protocols.Store) if not name.startswith("_") and not hasattr(self, name)]:
            setattr(self, name, lambda *args, name=name, **options: self.call(name, *args, **options))

    def cut(self, seconds):
        self.away = trio.current_time() + seconds

    async def call(self, name, *args, **options):
        self.calls.append(name)
        if name != "close" and trio.current_time() < self.away:
            await trio.sleep_until({"no": 0, "until the end": self.away, "for ever": math.inf}[self.hangs])
            raise errors.StoreError("away", passing=True)
        return await getattr(self.store, name)(*args, **options)


def slow(seconds):
    """A `deps` that takes that long."""

    async def deps(id):
        await trio.sleep(seconds)
        return "deps"

    return deps


async def outcome(awaitable):
    """A call's value, or the error that it raised."""
    try:
        return await awaitable
    except errors.LooprigError as error:
        return error
