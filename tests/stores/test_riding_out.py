"""A store's passing trouble costs a session time, and nothing else."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FaultyStore
from support import Script, call, results, running

TTL = 30


class Payer:
    """Calls one tool, which does `during` before it returns."""

    def __init__(self, during, result="paid", **limits):
        self.runs = 0

        @lr.tool
        async def pay() -> str:
            """Pay."""
            self.runs += 1
            await during()
            return result

        self.model = Script(call("pay"))
        self.rig = lr.Rig(lr.Loop("main", model=self.model, tools=[pay]), limits=lr.Limits(**limits))

    async def finish(self, store):
        async with running(self.rig, store, lease_ttl=TTL) as session:
            assert (await session.ask("go")).text == "done"
            assert ([result.status for result in await results(session)], self.runs) == (["ok"], 1)


def outage(store, seconds, after=0):
    async def begin():
        await trio.sleep(after)
        store.outage(seconds)

    return begin


@pytest.mark.parametrize("after", [0, TTL / 3 - 0.01], ids=["just renewed", "about to be renewed"])
@pytest.mark.parametrize("result", ["paid", "x" * 5000], ids=["inline", "in a blob"])
async def test_an_outage_shorter_than_the_lease_loses_nothing(after, result, autojump_clock):
    store = FaultyStore()
    await Payer(outage(store, TTL - 0.1, after), result, inline_record_bytes=1024).finish(store)
    assert TTL - 0.1 <= trio.current_time() - after <= TTL + 1


async def test_a_longer_one_faults_the_session_and_nothing_starts_meanwhile(autojump_clock):
    store = FaultyStore()
    payer = Payer(outage(store, 10 * TTL))
    with pytest.raises(errors.SessionError, match="did not stop cleanly"):  # noqa: PT012
        async with running(payer.rig, store, lease_ttl=TTL) as session:
            with pytest.raises(errors.SessionError, match="away for a while") as caught:
                await session.ask("go")
    assert TTL <= trio.current_time() <= TTL + 2
    assert (type(caught.value.cause), len(payer.model.requests)) == (errors.AppendError, 1)


async def test_shutdown_keeps_its_bound_in_an_outage(autojump_clock):
    store = FaultyStore()
    async with running(Payer(outage(store, 1000)).rig, store, lease_ttl=3000) as session:
        await session.submit("go")
        await trio.sleep(1)
        with pytest.raises(errors.LooprigError):
            await session.shutdown()
        assert trio.current_time() <= 31


class Hanging(lr.MemoryStore):
    """Until `hangs_until`, an append never returns. With `stores`, it takes effect first."""

    hangs_until, stores = 0, False

    async def append(self, *args):
        hangs = trio.current_time() < self.hangs_until
        if self.stores or not hangs:
            await super().append(*args)
        if hangs:
            await trio.sleep_forever()

    async def hang(self, seconds):
        self.hangs_until = trio.current_time() + seconds


@pytest.mark.parametrize("stores", [False, True])
async def test_a_slow_store_is_not_a_dead_one(stores, autojump_clock):
    store = Hanging()
    store.stores = stores
    await Payer(lambda: store.hang(1 if stores else TTL - 1)).finish(store)


async def test_a_write_that_always_hangs_is_given_up_as_ambiguous(autojump_clock):
    store = Hanging()
    async with running(Payer(lambda: store.hang(10**6)).rig, store, lease_ttl=TTL) as session:
        with pytest.raises(errors.SessionError) as caught:
            await session.ask("go")
    assert type(caught.value.cause) is errors.AmbiguousAckError
    assert trio.current_time() < 2 * TTL


@pytest.mark.parametrize(("fault", "is_stored"), [("ambiguous", True), ("lost", False), ("outage", False)])
async def test_a_faulty_stores_posts_go_wrong_too(fault, is_stored, autojump_clock):
    store = FaultyStore(script={2: fault}, notifications=False)
    await store.append(await store.acquire("s", "owner", 99), 0, [b"first"], lr.protocols.Summary("idle", None, b""))
    async with store.listen("owner") as payloads:
        with pytest.raises(errors.StoreError) as caught:
            await store.post("s", "a", b"")
        assert (caught.value.uncertain, caught.value.passing) == (fault != "outage", fault == "outage")
        await trio.sleep(1)
        assert len(await store.read_inbox("s", 0, 9)) == is_stored
        assert await store.post("s", "a", b"") == 1
        with pytest.raises(trio.WouldBlock):
            payloads.receive_nowait()
