"""Commands that come while a session is opening or stopping, or while the user's code holds up its inbox."""

from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore
from support import Script, call, journal, names, until

from .helpers import Link, Office, outcome, slow


class SlowHooks:
    def __init__(self, seconds):
        self.seconds, self.deps = seconds, []

    async def on_input(self, message, ctx):
        await trio.sleep(self.seconds * message.text.startswith("slow"))
        return message

    async def around_tool(self, call, run, ctx):
        self.deps.append(ctx.deps)
        return await run()


async def parked(office, store, input):
    async with office.open(store, deps=slow(0)) as runtime:
        ticket = await runtime.ref("s").submit(input)
        await trio.sleep(0.5)
        return ticket, (await runtime.status("s")).waits


@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize("sender", ["the opener", "another", "one that has to open it"])
@pytest.mark.parametrize("input", ["refund", "export"])
async def test_what_comes_in_time_counts_however_long_the_opening_takes(input, sender, has_hooks, autojump_clock):
    office, store = Office([hooks := SlowHooks(2)] if has_hooks else []), lr.MemoryStore()
    ticket, [wait] = await parked(office, store, input)
    await trio.sleep_until(98)
    async with office.replicas(store, store, deps=slow(30)) as (opener, other), trio.open_nursery() as nursery:
        if sender != "one that has to open it":
            nursery.start_soon(opener.session, "s")
        await trio.sleep(1)
        ref = (opener if sender == "the opener" else other).ref("s")
        await (ref.complete(wait.id, "done") if input == "export" else ref.answer(wait.id, "approve", reason="slow"))
        assert (await ref.ticket(ticket.id).reply()).text.startswith("ok")
    assert not has_hooks or set(hooks.deps) == {"deps"}


async def test_what_comes_too_late_is_still_refused(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    _, [wait] = await parked(office, store, "refund")
    await trio.sleep_until(101)
    async with office.open(store, deps=slow(3)) as runtime:
        with pytest.raises(errors.GateError):
            await runtime.ref("s").answer(wait.id, "approve")
    assert not office.ran


async def stop_and_time(ref, ticket, how):
    began = trio.current_time()
    await (ref.interrupt() if how == "interrupt" else ref.ticket(ticket.id).cancel())
    assert isinstance(await outcome(ref.ticket(ticket.id).reply()), errors.TurnInterruptedError)
    return trio.current_time() - began


STOPS = pytest.mark.parametrize("how", ["interrupt", "cancel"])
SENDERS = pytest.mark.parametrize("sender", [0, 1], ids=["here", "elsewhere"])


@STOPS
@SENDERS
@pytest.mark.parametrize("is_opening", [False, True])
async def test_a_stop_does_not_wait_for_deps(is_opening, sender, how, autojump_clock):
    office, store = Office([hooks := SlowHooks(0)]), lr.MemoryStore()
    ticket, _ = await parked(office, store, "wipe")
    async with office.replicas(store, store, deps=slow(30)) as replicas, trio.open_nursery() as nursery:
        if is_opening:
            nursery.start_soon(replicas[0].session, "s")
        await trio.sleep(1)
        assert await stop_and_time(replicas[sender].ref("s"), ticket, how) < 1
        assert (await replicas[sender].ref("s").ask("mail")).text.startswith("ok")
    assert (office.ran, hooks.deps) == (["wipe", "mail"], ["deps", "deps"])


async def test_deps_that_fail_after_a_stop_was_applied_leave_the_session_stopped_and_free(autojump_clock):
    async def deps(id):
        await trio.sleep(5)
        raise ConnectionError

    office, store = Office(), lr.MemoryStore()
    ticket, _ = await parked(office, store, "wipe")
    async with office.open(store, deps=deps) as runtime:
        assert await stop_and_time(runtime.ref("s"), ticket, "interrupt") < 1
        with pytest.raises(ConnectionError):
            await runtime.session("s")
        status = await runtime.status("s")
    assert (status.state, status.holder, status.unfinished) == ("stopped", None, False)


async def test_an_error_of_deps_says_that_the_command_is_still_in_the_inbox(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    _, [wait] = await parked(office, store, "refund")
    async with office.open(store, deps=lambda _: 1 / 0) as runtime:
        with pytest.raises(ZeroDivisionError, match="may still take effect"):
            await runtime.ref("s").answer(wait.id, "approve")
    async with office.open(store) as runtime:
        await runtime.ref("s").ask("next")
    assert office.ran == ["refund"]


@STOPS
async def test_a_stop_goes_ahead_of_a_command_whose_hook_is_slow(how, autojump_clock):
    office, store = Office([SlowHooks(30)]), lr.MemoryStore()
    async with office.open(store) as owner, lr.connect(store) as client, trio.open_nursery() as nursery:
        ticket = await owner.ref("s").submit("wipe")
        nursery.start_soon(lambda: client.ref("s").ask("slow", unscreened=True))
        await trio.sleep(1)
        assert await stop_and_time(client.ref("s"), ticket, how) < 1
    assert office.asked == ["wipe", "slow"]
    assert [each.ahead for each in await journal(store) if isinstance(each, event.CommandApplied)] == [True, False]


async def test_a_cancellation_does_not_go_ahead_of_its_own_input(autojump_clock):
    office, store = Office([SlowHooks(30)]), lr.MemoryStore()
    async with office.open(store) as owner, lr.connect(store) as client:
        await owner.ref("s").submit("pay")
        with trio.move_on_after(1):
            await client.ref("s").ask("slow", unscreened=True)
        await trio.sleep(100)
    assert office.asked == ["pay"]


@STOPS
@SENDERS
async def test_a_stop_ends_the_grace_of_an_owner_that_is_stopping(sender, how, autojump_clock):
    office, store = Office(), lr.MemoryStore()
    async with office.replicas(store, store) as replicas, trio.open_nursery() as nursery:
        ticket = await replicas[0].ref("s").submit("wipe")
        await trio.sleep(1)
        nursery.start_soon(lambda: replicas[0].ref("s").shutdown(grace=300))
        await trio.sleep(1)
        assert await stop_and_time(replicas[sender].ref("s"), ticket, how) < 1
    assert trio.current_time() < 5
    assert office.ran == ["wipe"]


async def open_for_a_second(office, store):
    async with office.open(store, deps=slow(5)) as runtime:
        with trio.move_on_after(1):
            await runtime.session("s")


async def status_of(store):
    async with lr.connect(store) as client:
        return await client.status("s")


async def test_deploys_during_a_slow_deps_are_no_crashes(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    await parked(office, store, "wipe")
    for _ in range(6):
        await open_for_a_second(office, store)
    status = await status_of(store)
    assert (status.open_error, status.retry_at, status.holder) == (None, None, None)


async def test_deploys_neither_add_to_the_deaths_nor_clear_them(autojump_clock):
    async def crash(id):
        store.crash()

    async def die_in_deps():
        with suppress(errors.LooprigError):
            async with office.open(store, deps=crash) as runtime:
                await runtime.session("s")

    office, store = Office(), FaultyStore(script={})
    await parked(office, store, "wipe")
    for _ in range(2):
        await die_in_deps()
    assert "at least 1 times" in (await status_of(store)).open_error
    for _ in range(4):
        await open_for_a_second(office, store)
    assert "at least 1 times" in (await status_of(store)).open_error


async def test_a_lease_that_is_granted_as_the_runtime_stops_is_released(autojump_clock):
    class SlowToAnswer(lr.MemoryStore):
        async def acquire(self, *args):
            lease = await super().acquire(*args)
            await trio.sleep(1.5)
            return lease

    office, store = Office(), SlowToAnswer()
    await parked(office, store, "wipe")
    await open_for_a_second(office, store)
    assert (await status_of(store)).holder is None


async def test_deps_that_keep_failing_after_a_stop_are_tried_less_and_less(autojump_clock):
    async def deps(id):
        tries.append(id)
        await trio.sleep(0.3)
        raise ConnectionError

    office, store, tries = Office(), lr.MemoryStore(), []
    await parked(office, store, "wipe")
    async with lr.connect(store) as client:
        await outcome(client.ref("s").submit("before the Stop, so that it stays in the inbox"))
        await outcome(client.ref("s").interrupt())
    async with office.open(store, deps=deps, recover_every=1) as runtime:
        await trio.sleep(300)
        assert (await runtime.status("s")).open_error == "ConnectionError"
    assert len(tries) < 12
    assert names(await journal(store)).count("LeaseFence") == 2


async def test_a_cancellation_does_not_go_ahead_of_a_retry(autojump_clock):
    office, store = Office(steps_per_turn=1), lr.MemoryStore()
    ticket, _ = await parked(office, store, "mail")
    async with lr.connect(store) as client:
        for command in client.ref("s").ticket(ticket.id).retry, client.ref("s").ticket(ticket.id).cancel:
            assert isinstance(await outcome(command()), errors.NoOwnerError)
    async with office.open(store, deps=slow(5)) as runtime:
        await runtime.session("s")
        assert isinstance(await outcome(runtime.ref("s").ticket(ticket.id).reply()), errors.TurnInterruptedError)


async def test_a_cancellation_goes_ahead_once_its_input_has_been_taken(autojump_clock):
    async def ask(text, seconds):
        with trio.move_on_after(seconds):
            await outcome(client.ref("s").ask(text, unscreened=True))

    office, store = Office([SlowHooks(10)]), lr.MemoryStore()
    async with office.open(store) as owner, lr.connect(store) as client, trio.open_nursery() as nursery:
        await owner.session("s")
        for text, seconds in ("slow 1", 100), ("pay", 1), ("slow 2", 100):
            nursery.start_soon(ask, text, seconds)
            await trio.sleep(0.01)
    [stopped] = [
        each for each in await journal(store) if isinstance(each, event.TurnInterrupted | event.InputCancelled)
    ]
    assert stopped.at - (await journal(store))[0].at < 12


async def test_a_failed_input_is_withdrawn_even_while_its_owner_is_stopping(autojump_clock):
    async def work() -> None:
        await trio.sleep(100)

    model = Script(errors.ModelError("refused"), call("work"))
    rig, store = lr.Rig(lr.Loop("main", model=model, tools=[lr.tool(work)])), lr.MemoryStore()
    async with lr.open_runtime(rig, store=store) as owner, trio.open_nursery() as nursery:
        failed = await owner.ref("s").submit("bad")
        await owner.ref("s").submit("good")
        await trio.sleep(1)
        nursery.start_soon(lambda: owner.ref("s").shutdown(grace=30))
        await trio.sleep(1)
        await failed.cancel()
    assert "InputDropped" in names(await journal(store))


async def test_an_answer_opens_a_session_whose_inbox_is_full(autojump_clock):
    office, store = Office(), lr.MemoryStore()
    _, [wait] = await parked(office, store, "export")
    async with lr.connect(store) as client:
        for _ in range(256):
            await outcome(client.ref("s").submit("later", delay=1000))
    async with office.open(store) as runtime:
        assert await runtime.ref("s").complete(wait.id, "done") is None


async def test_a_stop_before_deps_costs_a_moved_workspace_no_files(tmp_path):
    async def write(ctx: lr.ToolContext) -> None:
        await trio.sleep_forever()

    def rig(directory):
        (root := tmp_path / directory).mkdir(exist_ok=True)
        loop = lr.Loop("main", model=Script(call("write")), tools=[lr.tool(write)])
        return lr.Rig(loop, workspace=lr.Workspace(root))

    store, first = lr.MemoryStore(), rig("here")
    (tmp_path / "here/work.txt").write_text("work")
    async with lr.open_runtime(first, store=store) as runtime:
        session = await runtime.session("s")
        await session.submit("go")
        await until(session.checkpoints)
    async with lr.open_runtime(rig("there"), store=store, deps=slow(60)) as runtime:
        assert await runtime.ref("s").interrupt()
    async with lr.open_runtime(rig("there"), store=store) as runtime:
        await runtime.session("s")
    assert (tmp_path / "there/work.txt").read_text() == "work"


async def test_a_caller_that_waits_for_a_session_to_be_created_polls_less_and_less(autojump_clock):
    office, link = Office(), Link(store := lr.MemoryStore())
    async with office.open(store, deps=slow(30)) as creator, office.open(link) as other, trio.open_nursery() as nursery:
        nursery.start_soon(creator.session, "s")
        await trio.sleep(0.1)
        assert (await other.ref("s").ask("hello")).text == "hello"
    assert link.calls.count("acquire") < 70
