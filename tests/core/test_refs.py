"""A session reached from a runtime that does not own it, and across changes of owner."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel
from support import call, names, until


class Shop:
    """The input names a tool to call, or is echoed."""

    def __init__(self, **limits):
        self.ran, self.asked = [], []

        async def hang() -> None:
            self.ran.append("hang")
            await trio.sleep_forever()

        async def refund(sum: int = 5) -> str:
            self.ran.append("refund")
            return f"refunded {sum}"

        async def ship() -> lr.Deferred:
            self.ran.append("ship")
            return lr.Deferred()

        tools = [lr.tool(idempotent=True)(hang), lr.tool(approval=True)(refund), lr.tool(ship)]
        loop = lr.Loop("main", model=FunctionModel(self.model, chunk=2), tools=tools)
        self.rig = lr.Rig(loop, limits=lr.Limits(**limits))

    async def model(self, request):
        last = request.messages[-1]
        self.asked.append(last.text)
        if last.text == "fail" and self.asked.count("fail") == 1:
            raise errors.ModelError("no")
        return call(last.text) if last.role == "user" and last.text in ("hang", "refund", "ship") else last.text

    @asynccontextmanager
    async def replicas(self, store, count=2, **options):
        async with AsyncExitStack() as stack:
            yield [
                await stack.enter_async_context(lr.open_runtime(self.rig, store=store, **options)) for _ in range(count)
            ]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def shared(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return lr.MemoryStore() if request.param == "memory" else tmp_path / "sessions.db"


async def first(ref, kind):
    async with ref.subscribe(after=0) as events:
        async for each in events:
            if isinstance(each, kind):
                return each
    raise AssertionError


@pytest.mark.parametrize("is_owner", [True, False])
async def test_a_caller_gets_the_same_results_and_errors_whoever_owns_the_session(shared, is_owner):
    shop = Shop()
    async with shop.replicas(shared) as (owner, other):
        await owner.session("s")
        holder, ref = (await owner.status("s")).holder, (owner if is_owner else other).ref("s")
        assert (await ref.ask("hello", key="k")).text == "hello"
        assert (await (await ref.submit("hello", key="k")).reply()).text == "hello"
        with pytest.raises(errors.KeyConflictError) as conflict:
            await ref.submit("other", key="k")
        with pytest.raises(errors.SessionError) as unknown_loop:
            await ref.submit("hello", loop="nobody")
        assert (conflict.value.key, unknown_loop.value.kind) == ("k", errors.SessionErrorKind.LOOP_NOT_FOUND)

        ticket = await ref.submit("refund")
        gate = (await first(ref, event.GateOpened)).gate
        assert await ref.answer(gate.id, "approve", arguments={"sum": 2}) == "approve"
        with pytest.raises(errors.GateError) as contradiction:
            await ref.answer(gate.id, "deny")
        assert contradiction.value.kind is errors.GateErrorKind.ALREADY_DECIDED
        assert (await ticket.reply()).text.endswith("refunded 2")

        ticket = await ref.submit("ship")
        await ref.complete((await first(ref, event.ToolCallDeferred)).call_id, "shipped")
        assert (await ref.ticket(ticket.id).reply()).text == "shipped"

        ticket = await ref.submit("fail")
        with pytest.raises(errors.TurnFailedError, match="model_error"):
            await ticket.reply()
        await ticket.retry()
        assert (await ticket.reply()).text == "fail"
        with pytest.raises(errors.RetryError):
            await ticket.retry()

        running, queued = await ref.submit("hang"), await ref.submit("never")
        await queued.cancel()
        assert [await ref.interrupt(), await ref.interrupt()] == [True, False]
        for each in running, queued:
            with pytest.raises(errors.TurnInterruptedError):
                await each.reply()
        for method in ref.ticket("nothing").reply, ref.ticket("nothing").cancel:
            with pytest.raises(errors.InvalidArgumentError, match="no ticket"):
                await method()

        assert await ref.history() == await (await owner.session("s")).history()
        assert (await ref.status()).holder == holder
        went_by_mail = "CommandApplied" in names(await owner.read_events("s"))
        assert went_by_mail is not is_owner

        await ref.shutdown()
        assert (await ref.status()).state == "stopped"
        await owner.session("s")
        await ref.delete()
        for method in ref.status, ref.interrupt, ref.history, ref.shutdown:
            with pytest.raises(errors.SessionNotFoundError):
                await method()


async def test_a_reader_elsewhere_gets_every_event_from_before_the_session_exists_and_across_restarts(shared):
    seen = []
    async with Shop().replicas(shared) as (owner, other), other.ref("s").subscribe() as events:
        await trio.sleep(0.3)  # word of a reader is a notification, which nothing waits for
        for text in "abcdef", "ghijkl":
            await owner.ref("s").ask(text)
            await owner.ref("s").shutdown()
        async for each in events:
            seen.append(each)
            if names(seen).count("SessionStopped") == 2:
                break
        assert [each for each in seen if isinstance(each, event.DurableEvent)] == await owner.read_events("s")
    streamed = "".join(each.text for each in seen if isinstance(each, event.TokenDelta))
    if isinstance(shared, lr.MemoryStore):
        assert streamed == "abcdefghijkl"
    else:  # a poll may overtake a delta, and SQLite carries none
        assert set(streamed) <= set("abcdefghijkl")


async def test_deltas_reach_a_reader_on_another_replica_through_postgresql(postgres_url):
    heard = trio.Event()

    class Slow:
        async def respond(self, request, emit):
            while not heard.is_set():
                await emit("\U0001f600" * 1000)
                await trio.sleep(0.05)
            return lr.ModelResponse("done")

    rig = lr.Rig(lr.Loop("main", model=Slow()))
    async with lr.open_runtime(rig, store=postgres_url) as owner, lr.open_runtime(rig, store=postgres_url) as other:
        ticket = await owner.ref("s").submit("go")
        delta = await first(other.ref("s"), event.TokenDelta)
        heard.set()
        assert (set(delta.text), delta.turn_id) == ({"\U0001f600"}, ticket.id)
        assert (await other.ref("s").ticket(ticket.id).reply()).text == "done"


async def test_polling_alone_is_enough(autojump_clock):
    async with Shop().replicas(FaultyStore(script={}, notifications=False)) as (owner, other):
        await owner.session("s")
        assert [(await other.ref("s").ask(text)).text for text in "abc"] == list("abc")


async def test_replicas_that_create_a_session_at_once_all_get_their_answers(shared):
    async def ask(runtime, text):
        assert (await runtime.ref("s").ask(text)).text == text

    shop = Shop()
    async with shop.replicas(shared, 3) as runtimes, trio.open_nursery() as nursery:
        for number in range(9):
            nursery.start_soon(ask, runtimes[number % 3], str(number))
    assert sorted(shop.asked) == list("012345678")


async def test_a_waiting_ref_takes_the_session_over_when_its_owner_leaves(shared):
    shop = Shop()
    async with lr.open_runtime(shop.rig, store=shared) as other, trio.open_nursery() as nursery:
        async with lr.open_runtime(shop.rig, store=shared) as owner:
            await owner.session("s")
            ticket = await other.ref("s").submit("hang")
            nursery.start_soon(ticket.reply)
            await until(lambda: shop.ran == ["hang"])
        await until(lambda: shop.ran == ["hang", "hang"])
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("stop", ["interrupt", "cancel"])
async def test_stopping_a_turn_that_nobody_owns_starts_none_of_its_work(stop, autojump_clock):
    shop, store = Shop(), lr.MemoryStore()
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        id = (await runtime.ref("s").submit("hang")).id
        await until(lambda: shop.ran)
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        ref = runtime.ref("s")
        await (ref.interrupt() if stop == "interrupt" else ref.ticket(id).cancel())
        with pytest.raises(errors.TurnInterruptedError):
            await ref.ticket(id).reply()
    assert shop.ran == ["hang"]


async def test_a_client_leaves_commands_in_order_for_the_next_owner(autojump_clock):
    shop, store = Shop(queued_inputs=2), lr.MemoryStore()
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        await runtime.ref("s").submit("hang")
        await until(lambda: shop.ran)
    async with lr.connect(store) as client:
        for command in *[lambda text=text: client.ref("s").submit(text) for text in "abcd"], client.ref("s").interrupt:
            with pytest.raises(errors.NoOwnerError):
                await command()
        assert (await client.status("s")).has_mail
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        [session] = await runtime.recover()
        await session.wait_idle()
        assert not (await runtime.status("s")).has_mail
    assert (shop.ran, shop.asked) == (["hang"], ["hang", *"abcd"])


async def test_a_full_inbox_refuses_all_but_interrupts(autojump_clock):
    shop, store = Shop(), lr.MemoryStore()
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        await runtime.session("s")
    refusals = []
    async with lr.connect(store) as client:
        for command in *[lambda: client.ref("s").submit("a")] * 257, client.ref("s").interrupt:
            with pytest.raises(errors.LooprigError) as caught:
                await command()
            refusals.append(type(caught.value))
    assert refusals == [errors.NoOwnerError] * 256 + [errors.InboxFullError, errors.NoOwnerError]


@pytest.mark.parametrize(("answered_after", "ran"), [(5, ["refund"]), (15, [])])
async def test_an_answer_counts_if_it_was_in_the_inbox_before_its_gate_expired(answered_after, ran, autojump_clock):
    shop, store = Shop(gate_timeout=10), lr.MemoryStore()
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        ticket = await runtime.ref("s").submit("refund")
        gate = (await first(runtime.ref("s"), event.GateOpened)).gate
    await trio.sleep(answered_after)
    async with lr.connect(store) as client:
        with pytest.raises(errors.NoOwnerError):
            await client.ref("s").answer(gate.id, "approve")
    await trio.sleep(100)
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        await runtime.ref("s").ticket(ticket.id).reply()
    assert shop.ran == ran


async def test_an_owner_looks_in_the_inbox_before_it_lets_a_gate_expire(autojump_clock):
    shop = Shop(gate_timeout=1)
    async with shop.replicas(FaultyStore(script={}, notifications=False), lease_ttl=600) as (owner, other):
        ticket = await owner.ref("s").submit("refund")
        gate = (await first(owner.ref("s"), event.GateOpened)).gate
        assert await other.ref("s").answer(gate.id, "approve") == "approve"
        assert (await ticket.reply()).text == "refunded 5"


async def test_an_interrupt_that_is_read_late_spares_a_turn_begun_since(autojump_clock):
    shop = Shop()
    async with shop.replicas(FaultyStore(script={}, notifications=False), lease_ttl=600) as (owner, other):
        session = await owner.session("s")
        old = await session.submit("hang")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.ref("s").interrupt)
            await trio.sleep(1)
            await old.cancel()
            await session.submit("hang")
        assert not session.idle


@pytest.mark.parametrize("is_owner", [True, False])
@pytest.mark.parametrize(("key", "is_stopped"), [(None, True), ("k", False)])
async def test_cancelling_ask_cancels_its_turn_unless_it_has_a_key(is_owner, key, is_stopped, autojump_clock):
    async with Shop().replicas(lr.MemoryStore()) as (owner, other):
        session = await owner.session("s")
        with trio.move_on_after(1):
            await (owner if is_owner else other).ref("s").ask("hang", key=key)
        await trio.sleep(1)
        assert session.idle is is_stopped


async def test_a_ref_outlasts_a_fault_and_applies_its_command_once(autojump_clock):
    for write in range(2, 4):
        shop = Shop()
        async with lr.open_runtime(shop.rig, store=FaultyStore(script={write: "failed"})) as runtime:
            assert (await runtime.ref("s").ask("hello")).text == "hello"
            assert names(await runtime.read_events("s")).count("InputAccepted") == 1


async def test_a_finished_reply_is_read_with_no_lease_and_no_replay(autojump_clock):
    class Counting(lr.MemoryStore):
        records = 0

        async def read(self, session_id, after, limit):
            rows = await super().read(session_id, after, limit)
            self.records += len(rows)
            return rows

    shop, store = Shop(), Counting()
    async with lr.open_runtime(shop.rig, store=store) as runtime:
        ids = [(await runtime.ref("s").submit(str(number))).id for number in range(60)]
        await runtime.ref("s").ticket(ids[-1]).reply()
        await runtime.ref("s").shutdown()
        assert (await runtime.ref("s").ticket(ids[0]).reply()).text == "0"
        store.records = 0
        for number in 0, 59:
            assert (await runtime.ref("s").ticket(ids[number]).reply()).text == str(number)
        for number in range(5):
            with pytest.raises(errors.InvalidArgumentError):
                await runtime.ref("s").ticket(f"wrong {number}").reply()
        assert store.records < 100
        assert (await runtime.status("s")).state == "stopped"


async def test_a_ref_says_when_its_runtime_has_closed(autojump_clock):
    async with lr.open_runtime(Shop().rig, store=lr.MemoryStore()) as runtime:
        ref = runtime.ref("s")
        await ref.ask("hello")
    with pytest.raises(errors.SessionError, match="session_closing"):
        await ref.submit("late")


@pytest.mark.parametrize("frozen_at", [b"LeaseFence", b"ModelReplied"])
async def test_a_ref_goes_on_when_its_runtime_was_frozen_past_the_lease(frozen_at, autojump_clock):
    class Freezing(lr.MemoryStore):
        at = None

        async def append(self, lease, expected, records, summary):
            if self.at and self.at in b"".join(records):
                self.at = None
                await self.release(lease)
                await self.release(await self.acquire(lease.session_id, "another runtime", 1))
            await super().append(lease, expected, records, summary)

    store, rig = Freezing(), lr.Rig(lr.Loop("main", model=FunctionModel(lambda _: trio.sleep_forever())))
    async with lr.open_runtime(rig, store=store) as runtime:
        id = (await runtime.ref("s").submit("hello")).id
    store.at = frozen_at
    async with lr.open_runtime(Shop().rig, store=store) as runtime:
        assert (await runtime.ref("s").ticket(id).reply()).text == "hello"


async def test_a_session_stays_parked_while_refs_wait_with_it(autojump_clock):
    async with Shop().replicas(lr.MemoryStore(), idle_timeout=10) as (owner, other), trio.open_nursery() as nursery:
        id = (await owner.ref("s").submit("refund")).id
        nursery.start_soon(other.ref("s").ticket(id).reply)
        await trio.sleep(200)
        status = await owner.status("s")
        assert (status.holder, names(await owner.read_events("s")).count("LeaseFence")) == (None, 1)
        await owner.ref("s").answer(status.gates[0].id, "approve")


async def test_a_ref_that_waits_for_a_delayed_input_wakes_its_session(autojump_clock):
    async with Shop().replicas(lr.MemoryStore(), idle_timeout=10) as (owner, other):
        id = (await owner.ref("s").submit("later", delay=100)).id
        assert (await other.ref("s").ticket(id).reply()).text == "later"
        assert 99 < trio.current_time() < 102


@pytest.mark.parametrize("made_again", [False, True])
async def test_a_reader_elsewhere_hears_that_its_session_is_deleted(made_again, autojump_clock):
    async with Shop().replicas(FaultyStore(script={}, notifications=False)) as (owner, other):
        await owner.ref("s").ask("old")
        async with other.ref("s").subscribe() as events:
            await trio.sleep(1)
            await owner.ref("s").delete()
            for _ in range(5 if made_again else 0):
                await owner.ref("s").ask("new")
            with pytest.raises(errors.SessionNotFoundError):
                await anext(events)
