"""What replicas and their callers make of a store that is away, or whose answers are lost."""

from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FaultyStore

from .helpers import Link, Office, outcome


@pytest.mark.parametrize("hangs", ["no", "until the end", "for ever"])
@pytest.mark.parametrize("begins", [0.01, 1, 2.4, 2.49, 2.51, 4.99])
async def test_an_owner_that_is_cut_off_for_less_than_the_lease_keeps_its_result(
    begins, hangs, nursery, autojump_clock
):
    office, store = Office(), lr.MemoryStore()
    (link := Link(store)).hangs = hangs
    async with office.replicas(link, store, recover_every=0.1) as (owner, other):
        ticket = await owner.ref("s").submit("pay")
        await trio.sleep(begins)
        link.cut(14.99)
        assert (await other.ref("s").ticket(ticket.id).reply()).text == "ok: paid"


async def test_a_dead_owners_session_is_taken_over_soon_after_its_lease_lapses(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    with suppress(errors.SessionError):
        async with office.replicas(link := Link(store), store) as (owner, other):
            ticket = await owner.ref("s").submit("pay")
            await trio.sleep(0.1)
            link.cut(1000)
            text, took = (await other.ref("s").ticket(ticket.id).reply()).text, trio.current_time()
    assert text.startswith("unknown")
    assert 18 < took < 21


async def read_all(ref):
    async with ref.subscribe(after=0) as events:
        async for each in events:
            if isinstance(each, lr.event.TurnDone):
                break


CALLS = {
    "ask": lambda client, _: client.ref("s").ask("hello"),
    "reply": lambda client, ticket: client.ref("s").ticket(ticket.id).reply(),
    "read_outcome": lambda client, ticket: client.read_outcome("s", ticket.id),
    "history": lambda client, _: client.ref("s").history(),
    "subscribe": lambda client, _: read_all(client.ref("s")),
    "interrupt": lambda client, _: client.ref("s").interrupt(),
    "shutdown": lambda client, _: client.ref("s").shutdown(),
    "delete": lambda client, _: client.ref("s").delete(),
}


@pytest.mark.parametrize("has_rig", [False, True])
@pytest.mark.parametrize("name", CALLS)
async def test_a_short_outage_fails_no_call_wherever_it_begins(name, has_rig, autojump_clock):
    class Breaking(Link):
        countdown = 0

        async def call(self, method, *args, **options):
            self.countdown -= 1
            if self.countdown == 0:
                self.cut(3)
            return await super().call(method, *args, **options)

    for nth in range(1, 16):
        office, link = Office(), Breaking(store := lr.MemoryStore())
        async with office.open(store) as owner, office.open(link) if has_rig else lr.connect(link) as client:
            ticket = await owner.ref("s").submit("long " * 300)
            await ticket.reply()
            link.countdown = nth
            assert not isinstance(await outcome(CALLS[name](client, ticket)), Exception), f"call {nth}"
            link.countdown = 0


class LosesAnAnswer(lr.MemoryStore):
    """Its next post is stored, and is reported as failed after a silence."""

    loses = False

    async def post(self, *args, **options):
        position = await super().post(*args, **options)
        if self.loses:
            self.loses = False
            await trio.sleep(4)
            raise errors.StoreError("no answer", uncertain=True, passing=True)
        return position


async def test_an_input_that_is_refused_does_not_run_when_its_post_is_repeated(autojump_clock):
    office, store = Office(queued_inputs=1), LosesAnAnswer()
    async with office.replicas(store, store) as (owner, other):
        await owner.ref("s").submit("mail")
        await owner.ref("s").submit("queued")
        store.loses = True
        with pytest.raises(errors.TurnRejectedError):
            await other.ref("s").submit("refused")
        await trio.sleep(60)
        assert not (await other.status("s")).has_mail
    assert office.asked == ["mail", "queued"]


async def test_the_next_owner_knows_the_repeat_too(nursery, autojump_clock):
    office, store, got = Office(queued_inputs=1), LosesAnAnswer(), []

    async def send():
        got.append(await outcome(other.ref("s").submit("refused")))

    async with office.open(store) as other:
        async with office.open(store) as owner:
            await owner.ref("s").submit("mail")
            await owner.ref("s").submit("queued")
            store.loses = True
            nursery.start_soon(send)
            await trio.sleep(3)
        await trio.sleep(10)
        await other.ref("s").ask("next")
    assert [type(each) for each in got] == [errors.TurnRejectedError]
    assert "refused" not in office.asked


@pytest.mark.parametrize(("cut_at", "is_uncertain"), [("post", False), ("read", True)])
async def test_a_long_outage_says_whether_the_command_may_take_effect(cut_at, is_uncertain, autojump_clock):
    class Breaking(Link):
        async def call(self, method, *args, **options):
            if method == cut_at and (method == "post" or "post" in self.calls) and self.away < 0:
                self.cut(60)
            return await super().call(method, *args, **options)

    office, store = Office(), lr.MemoryStore()
    async with office.open(store) as owner, lr.connect(Breaking(store)) as client:
        await owner.session("s")
        with pytest.raises(errors.StoreError) as caught:
            await client.ref("s").submit("hello")
    assert caught.value.uncertain == is_uncertain
    assert office.asked == ["hello"] * is_uncertain


async def test_an_ask_that_loses_the_store_once_its_input_is_stored_is_uncertain(nursery, autojump_clock):
    async def cut():
        await trio.sleep(10)
        link.cut(60)

    office, link = Office(), Link(store := lr.MemoryStore())
    async with office.open(store) as owner, lr.connect(link) as client:
        await owner.session("s")
        nursery.start_soon(cut)
        with pytest.raises(errors.StoreError) as caught:
            await client.ref("s").ask("pay")
    assert caught.value.uncertain


async def test_a_quiet_waiter_reads_no_record(nursery, autojump_clock):
    office, link = Office(), Link(store := lr.MemoryStore())
    async with office.replicas(store, link) as (owner, other), trio.open_nursery() as waiting:
        ticket = await owner.ref("s").submit("wipe")
        await owner.ref("s").submit("large " * 1000)
        waiting.start_soon(other.ref("s").ticket(ticket.id).reply)
        await trio.sleep(10)
        link.calls.clear()
        await trio.sleep(60)
        waiting.cancel_scope.cancel()
    assert {"read", "get_blob"}.isdisjoint(link.calls)


async def test_the_living_share_a_dead_replicas_sessions(autojump_clock):
    office, store, ids = Office(), FaultyStore(script={}), [f"s{number}" for number in range(600)]
    with suppress(errors.SessionError):
        async with office.open(store) as dying:
            for id in ids:
                await dying.ref(id).submit("wipe")
            async with trio.open_nursery() as nursery:

                async def live(starts_after):
                    await trio.sleep(starts_after)
                    async with office.open(store, recover_every=5):
                        await trio.sleep_forever()

                for starts_after in 0.3, 1.9, 3.4:
                    nursery.start_soon(live, starts_after)
                await trio.sleep(4)
                store.crash()
                await store.open()
                await trio.sleep(8)
                holders = [each.holder for each in await dying.list_sessions(limit=1000)]
                nursery.cancel_scope.cancel()
    shares = [holders.count(holder) for holder in set(holders)]
    assert None not in holders
    assert len(shares) == 3
    assert min(shares) >= 100


@pytest.mark.parametrize("command", ["interrupt", "answer", "cancel", "history"])
async def test_an_owner_that_may_have_lost_its_lease_does_not_answer_from_memory(command, autojump_clock):
    class Unrenewed(Link):
        async def renew(self, leases, ttl):
            await trio.sleep_forever()

    office, store, got = Office(store_timeout=1000), lr.MemoryStore(), []
    with suppress(errors.SessionError):  # for the lease that it has lost
        async with office.replicas(Unrenewed(store), store) as (stale, owner):
            await stale.session("s")
            await trio.sleep(19)
            ticket = await owner.ref("s").submit("refund")
            await trio.sleep(1)
            [gate], ref = (await owner.status("s")).gates, stale.ref("s")
            commands = {"answer": lambda: ref.answer(gate.id, "deny"), "cancel": ref.ticket(ticket.id).cancel}
            got.append(await outcome((commands.get(command) or getattr(ref, command))()))
    [value] = got
    assert len(value) == 2 if command == "history" else value == {"interrupt": True, "answer": "deny"}.get(command)
