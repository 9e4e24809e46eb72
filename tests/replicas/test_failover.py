"""A store that loses its newest commits, as when a standby that lags is promoted."""

import shutil
from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from fleet.store import Database
from looprig_trio import errors
from looprig_trio._journal import trails
from looprig_trio.testing import FunctionModel
from support import call

from .helpers import Link, Office, outcome


class Lagging(Database):
    """Its standby stops after `lags_after` appends. It is promoted just before append `fails_before`."""

    lags_after = fails_before = None
    appends = 0

    async def _begin(self):
        await trio.lowlevel.checkpoint()

    async def append(self, *args):
        if self.appends + 1 == self.fails_before:
            self.fail_over()
        await super().append(*args)
        self.appends += 1
        if self.appends == self.lags_after:
            self.lag()

    def lag(self):
        self._standby = self.standby()

    def fail_over(self):
        self.fails_before = None
        self.promote(self._standby)


async def assert_whole(runtime, inputs):
    assert (await runtime.verify("s")).ok
    assert [each.text for each in await runtime.ref("s").history() if each.role == "user"] == inputs


@pytest.mark.parametrize("is_here", [True, False])
@pytest.mark.parametrize(("lags_after", "fails_before"), [(a, b) for a in range(1, 5) for b in range(a + 2, 7)])
async def test_an_owner_puts_back_what_was_lost_and_repeats_nothing(lags_after, fails_before, is_here, autojump_clock):
    office, store = Office(), Lagging()
    store.lags_after, store.fails_before = lags_after, fails_before
    async with office.replicas(store, store, recover_every=1) as (owner, other):
        await owner.session("s")
        for input in "mail", "next":
            await (owner if is_here else other).ref("s").ask(input, key=input)
        await assert_whole(other, ["mail", "next"])
    assert (office.ran, office.asked, store.fails_before) == (["mail"], ["mail", "next"], None)


async def test_a_blob_that_is_lost_between_its_own_commit_and_its_records_is_put_back(autojump_clock):
    class Unnoticed(Lagging):
        async def append(self, *args):
            if self._journals["s"].blobs and not failed_over:
                failed_over.append(True)
                self.fail_over()
                await trio.sleep(1)
            await super().append(*args)

    office, store, failed_over = Office(), Unnoticed(), []
    async with office.open(store) as runtime:
        await runtime.session("s")
        store.lag()
        await runtime.ref("s").ask(long := "long " * 300)
        await assert_whole(runtime, [long])
    assert failed_over


async def test_an_owner_with_nothing_to_write_notices_too(autojump_clock, caplog):
    office, store = Office(), Lagging()
    async with office.replicas(store, store) as (owner, other):
        await owner.session("s")
        store.lag()
        ticket = await other.ref("s").submit("refund")
        await trio.sleep(60)
        store.fail_over()
        await trio.sleep(3)
        [gate] = (await other.status("s")).gates
        await other.ref("s").answer(gate.id, "approve")
        assert (await ticket.reply()).text == "ok: refunded"
    assert [record.event for record in caplog.records] == ["records_lost"]


@pytest.mark.parametrize("outage", [0.1, 60])
async def test_an_owner_whose_lease_was_lost_too_puts_it_back_when_it_opens_again(outage, autojump_clock):
    office, link = Office(), Link(store := Lagging())
    async with office.open(store) as earlier:
        await earlier.ref("s").ask("first")
    store.lag()
    async with office.open(link) as runtime:
        await runtime.ref("s").ask("mail", key="k")
        store.fail_over()
        link.cut(outage)
        await trio.sleep(outage + 6)
        assert (await runtime.ref("s").ask("mail", key="k")).text == "ok: sent and"
        await assert_whole(runtime, ["first", "mail"])
    assert office.ran == ["mail"]


@pytest.mark.parametrize("limit", ["KEPT_BYTES", "KEPT_SECONDS"])
async def test_work_is_stopped_if_the_loss_reaches_back_too_far(limit, autojump_clock, monkeypatch):
    monkeypatch.setattr(trails, limit, 1)
    office, store = Office(), Lagging()
    async with office.replicas(store, store, recover_every=1) as (owner, other):
        ref = owner.ref("s")
        tickets = [await ref.submit("pay"), await ref.submit("mail"), await ref.submit("mail", delay=50)]
        later = await ref.submit("later", delay=1000)
        store.lag()
        await trio.sleep(100)
        store.fail_over()
        await outcome(ref.ask("next"))
        assert (await other.ref("s").ticket(later.id).reply()).text == "later"
        for ticket in tickets:
            with pytest.raises(errors.TurnInterruptedError):
                await other.ref("s").ticket(ticket.id).reply()
    assert office.ran == ["pay", "mail", "mail"]


async def test_a_session_that_is_lost_whole_is_not_run_again_and_its_caller_is_told(autojump_clock):
    office, store = Office(), Lagging()
    store.lag()
    store.fails_before = 5
    with suppress(errors.SessionError):  # for the lease that it has lost
        async with office.open(store) as runtime:
            got = await outcome(runtime.ref("s").ask("mail"))
    assert isinstance(got, errors.SessionNotFoundError)
    assert office.ran == ["mail"]


async def test_an_idle_owner_lets_go_of_a_session_whose_records_are_all_lost(autojump_clock):
    office, store = Office(), Lagging()
    with suppress(errors.SessionError):
        async with office.open(store, deps=lambda _: store.lag()) as owner, office.open(store) as other:
            await owner.ref("s").ask("lost")
            store.fail_over()
            with trio.fail_after(10):
                await other.ref("s").ask("new")
    assert office.asked == ["lost", "new"]


async def test_a_session_that_was_deleted_is_not_put_back(autojump_clock):
    office, link = Office(), Link(store := lr.MemoryStore())
    with suppress(errors.SessionError):
        async with office.replicas(link, store) as (owner, other):
            await owner.ref("s").ask("secret")
            link.cut(30)
            await other.ref("s").delete()
            await trio.sleep(60)
            left = await other.list_sessions()
    assert left == []


async def test_a_session_is_never_written_into_the_journal_of_one_that_was_deleted(autojump_clock):
    office, store = Office(), Lagging()
    with suppress(errors.SessionError):
        async with office.open(store) as runtime:
            await runtime.ref("s").ask("old")
            store.lag()
            await runtime.ref("s").delete()
            await runtime.ref("s").ask("new")
            store.fail_over()
            got = await outcome(runtime.ref("s").ask("after"))
            history = await runtime.ref("s").history()
    assert isinstance(got, errors.SessionNotFoundError)
    assert [each.text for each in history] == ["old", "old"]


async def test_a_command_that_was_lost_in_the_inbox_is_posted_again(autojump_clock, nursery):
    office, link = Office(), Link(store := Lagging())
    async with office.open(link) as owner, lr.connect(store) as client:
        await owner.session("s")
        link.cut(10)
        store.lag()

        async def fail_over():
            await trio.sleep(2)
            store.fail_over()

        nursery.start_soon(fail_over)
        assert (await client.ref("s").ask("hello")).text == "hello"


async def test_a_waiter_whose_input_is_lost_for_good_does_not_hang(autojump_clock):
    office, store = Office(), Lagging()
    async with office.open(store) as first:
        await first.ref("s").ask("first")
    store.lag()
    async with office.open(store) as waiter:
        ticket = await waiter.ref("s").submit("later", delay=1000)
        await waiter.ref("s").shutdown()
        store.fail_over()
        async with office.open(store) as other:
            for _ in range(3):
                await other.ref("s").ask("other")
            with pytest.raises(errors.StoreError, match="has lost records"):
                await ticket.reply()


async def test_on_postgresql_a_refund_is_made_once(postgres_server, postgres_url):
    """The standby is a copy of the server's files."""
    data, standby, refunds = postgres_server._data, postgres_server._data.with_name("standby"), []

    def lag():
        postgres_server.stop()
        shutil.copytree(data, standby)
        for path in standby, *standby.rglob("*"):
            shutil.chown(path, data.stat().st_uid, data.stat().st_gid)
        postgres_server.start()

    def promote():
        postgres_server.stop()
        shutil.rmtree(data)
        standby.rename(data)
        postgres_server.start()

    async def refund() -> str:
        refunds.append(1)
        return "refunded"

    async def respond(request):
        is_first = request.messages[-1].role == "user"
        await trio.to_thread.run_sync(lag if is_first else promote)
        return call("refund") if is_first else "done"

    rig = lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[lr.tool(refund)]))
    async with lr.open_runtime(rig, store=postgres_url, lease_ttl=60) as runtime:
        assert (await runtime.ref("s").ask("go")).text == "done"
        await assert_whole(runtime, ["go"])
    assert refunds == [1]
