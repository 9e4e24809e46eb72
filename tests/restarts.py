"""Sessions that are reached from another runtime, and stories that are told across a crash at each write."""

import itertools
from contextlib import asynccontextmanager

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import FaultyStore

near_and_far = pytest.mark.parametrize("far", [False, True], ids=["owner", "another runtime"])


@asynccontextmanager
async def reached(rig, store, far, id="s"):
    """The session itself or, if `far`, a ref to it in a runtime that does not own it."""
    async with lr.open_runtime(rig, store=store) as owner:
        session = await owner.session(id)
        if not far:
            yield session
            return
        async with lr.open_runtime(rig, store=store) as other:
            yield other.ref(id)


async def first_gate(session):
    """Of a session or a ref, under a virtual clock."""
    await trio.sleep(1)
    return (session.gates() if isinstance(session, lr.Session) else (await session.status()).gates)[0]


async def crash_at_each_write(make):
    """`make()` gives a rig, `story(runtime)`, which is begun again after the crash, and `verify(store)`."""
    for write in itertools.count(1):
        store, runtimes = FaultyStore(script={write: "crash"}), []
        rig, story, verify = make()

        async def tell(rig=rig, story=story, store=store, runtimes=runtimes):
            async with lr.open_runtime(rig, store=store) as runtime:
                runtimes.append(runtime)
                await story(runtime)

        await store.survive(tell)
        await store.open()
        await verify(store)
        if len(runtimes) == 1:
            assert write > 4
            return


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def texts(messages):
    return [message.text for message in messages]
