"""Deleting a session that others wait for, and using its id again."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore
from support import until

from .helpers import Link, Office, outcome, slow


@pytest.mark.parametrize("deleter", [0, 1, 2], ids=["the owner", "another", "a client"])
@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres"])
async def test_a_waiter_does_not_bring_back_a_session_that_is_being_deleted(kind, deleter, tmp_path, request):
    stores = {"memory": lr.MemoryStore, "sqlite": lambda: tmp_path / "s.db"}
    office, store, got = Office(), stores.get(kind, lambda: request.getfixturevalue("postgres_url"))(), []

    async def wait(replica):
        got.append(await outcome(replica.ref("s").ask("wipe", key="k")))

    async with office.replicas(store, store) as replicas, lr.connect(store) as client, trio.open_nursery() as nursery:
        nursery.start_soon(wait, replicas[0])
        await until(lambda: office.ran)
        await [*replicas, client][deleter].ref("s").delete()
        assert await client.list_sessions() == []
    assert [type(each) for each in got] == [errors.SessionNotFoundError]
    assert office.ran == ["wipe"]


async def test_a_deletion_does_not_wait_for_deps(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    async with office.open(store) as runtime:
        await runtime.ref("s").submit("wipe")
    async with office.replicas(store, store, deps=slow(50), recover_every=1) as (_, other):
        await trio.sleep(2)
        await other.ref("s").delete()
        assert trio.current_time() < 4
        assert await other.list_sessions() == []


async def test_a_deletion_whose_answer_is_lost_spares_the_next_session_of_that_id(autojump_clock):
    class LosesTheAnswer(Link):
        async def delete(self, lease):
            await store.delete(lease)
            await replace()
            raise errors.StoreError("no answer", uncertain=True, passing=True)

    async def replace():
        async with office.open(store) as runtime:
            await runtime.ref("s").ask("new")

    office, store = Office(), lr.MemoryStore()
    await replace()
    async with lr.connect(LosesTheAnswer(store)) as client:
        await client.ref("s").delete()
        assert len(await client.ref("s").history()) == 2


async def talk(runtime, text, turns):
    for _ in range(turns):
        await runtime.ref("s").ask(text)


NEW_TURNS = pytest.mark.parametrize("new_turns", [1, 10, 20], ids=["shorter", "as long", "longer"])
HERE = pytest.mark.parametrize("is_here", [False, True])


@NEW_TURNS
@HERE
async def test_an_old_ticket_gets_an_error(is_here, new_turns, autojump_clock):
    office, store = Office(), lr.MemoryStore()
    async with office.replicas(store, store) as (owner, other):
        await talk(owner, "old", 9)
        ticket = await (owner if is_here else other).ref("s").submit("later", delay=60)
        await owner.ref("s").delete()
        await talk(owner, "new", new_turns)
        with pytest.raises(errors.SessionNotFoundError):
            await ticket.reply()


@NEW_TURNS
@pytest.mark.parametrize("notifications", [False, True])
@pytest.mark.parametrize("reader", ["a ref here", "a ref elsewhere", "follow", "the session"])
async def test_a_slow_reader_gets_none_of_the_next_sessions_events(reader, notifications, new_turns, autojump_clock):
    office, store, texts = Office(subscriber_buffer=4), FaultyStore(script={}, notifications=notifications), set()
    async with office.replicas(store, store) as (owner, other):
        await talk(owner, "old", 10)
        streams = {
            "a ref here": owner.ref("s").subscribe(after=0),
            "a ref elsewhere": other.ref("s").subscribe(after=0),
            "follow": other.follow("s"),
            "the session": (await owner.session("s")).subscribe(after=0),
        }

        async def read():
            async for each in events:
                texts.add(getattr(each, "text", "old"))

        async with streams[reader] as events:
            await anext(events)
            await owner.ref("s").delete()
            await talk(owner, "new", new_turns)
            with pytest.raises(errors.SessionNotFoundError):
                await read()
    assert texts <= {"old"}


async def test_an_old_reader_does_not_get_in_the_way_of_the_next_session(autojump_clock):
    office, store = Office(), FaultyStore(script={}, notifications=False)
    async with office.replicas(store, store) as (owner, other):
        await talk(owner, "old", 10)
        async with other.ref("s").subscribe() as old:
            await owner.ref("s").delete()
            await talk(owner, "new", 1)
            async with other.ref("s").subscribe(after=0) as new:
                assert (await other.ref("s").ask("hello")).text == "hello"
                assert isinstance(await anext(new), event.LeaseFence)
            with pytest.raises(errors.SessionNotFoundError):
                await anext(old)


async def test_a_command_for_the_old_session_does_not_run_in_the_new_one(autojump_clock):
    class Late(Link):
        async def post(self, *args, **options):
            await owner.ref("s").delete()
            await talk(owner, "new", 1)
            return await store.post(*args, **options)

    office, store = Office(), lr.MemoryStore()
    async with office.open(store) as owner, lr.connect(Late(store)) as client:
        await talk(owner, "old", 1)
        with pytest.raises(errors.SessionNotFoundError):
            await client.ref("s").submit("late")
        await trio.sleep(10)
        assert not (await client.status("s")).has_mail
    assert office.asked == ["old", "new"]


@pytest.mark.parametrize("read", ["history", "read_events", "fork"])
async def test_a_long_read_does_not_splice_two_sessions(read, autojump_clock):
    class Replacing(Link):
        async def read(self, id, after, limit):
            if after and office.asked[-1] != "new":
                await owner.ref("s").delete()
                await talk(owner, "new", 80)
            return await store.read(id, after, limit)

    office, store = Office(), lr.MemoryStore()
    async with office.replicas(store, Replacing(store)) as (owner, other):
        await talk(owner, "old", 80)
        reads = {"history": other.ref("s").history, "read_events": lambda: other.read_events("s")}
        with pytest.raises(errors.SessionNotFoundError):
            await reads.get(read, lambda: other.fork("s"))()


async def test_a_status_of_the_old_session_deletes_no_new_one(autojump_clock):
    office, store, statuses = Office(), lr.MemoryStore(), []
    for _ in range(2):
        async with office.open(store) as runtime:
            await outcome(runtime.ref("s").delete())
            await talk(runtime, "hello", 1)
            await trio.sleep(1)
        async with lr.connect(store) as client:
            statuses.append(await client.status("s"))
    async with lr.connect(store) as client:
        assert [await client.delete_if_unchanged(each) for each in statuses] == [False, True]


async def test_a_subscriber_outwaits_a_first_commit_that_is_slow(autojump_clock):
    office, store = Office(), FaultyStore(script={2: "slow"}, delay=3)
    async with office.replicas(store, store) as (owner, other), trio.open_nursery() as nursery:
        await owner.session("earlier")
        async with other.ref("earlier").subscribe():
            nursery.start_soon(owner.session, "s")
            await trio.sleep(1)
            async with other.ref("s").subscribe() as events:
                assert isinstance(await anext(events), event.LeaseFence)
