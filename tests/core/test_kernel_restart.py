import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from looprig_actors import ActorExitedError, Restart, spawn

THRICE = Restart(times=3, within=5)


def fragile(seen, go=None):
    """Crashes on "boom", answers a request with its text, and keeps the request "hold" unanswered."""

    async def actor(mailbox):
        if go is not None:
            await go.wait()
        async for message in mailbox:
            text, reply = message if isinstance(message, tuple) else (message, None)
            seen.append(text)
            if text == "boom":
                raise ValueError(text)
            if reply is not None and text != "hold":
                reply.send(text)

    return actor


def request(text):
    return lambda reply: (text, reply)


async def test_requests_that_were_read_fail_and_the_others_are_answered_in_order(nursery):
    seen, go, crashes, answers = [], trio.Event(), [], []
    ref = spawn(nursery, fragile(seen, go), capacity=1, restart=THRICE, on_crash=crashes.append)

    async def ask(text):
        answers.append(await ref.ask(request(text)))

    held, fatal, urgent = (ref.ask_nowait(request(text), priority=True) for text in ("hold", "boom", "urgent"))
    for text in "queued", "blocked", "blocked too":
        nursery.start_soon(ask, text)
        await wait_all_tasks_blocked()
    go.set()
    for pending in held, fatal:
        with pytest.raises(ActorExitedError, match="has crashed") as caught:
            await pending.wait()
        assert [caught.value.__cause__] == crashes
    assert await urgent.wait() == "urgent"
    await wait_all_tasks_blocked()
    assert seen == ["hold", "boom", "urgent", "queued", "blocked", "blocked too"]
    assert (sorted(answers), ref.exited, await ref.stop()) == (["blocked", "blocked too", "queued"], False, None)


@pytest.mark.parametrize(("pause", "read"), [(0, 4), (1, 4), (2, 10)])
async def test_only_crashes_past_the_rate_end_it(nursery, autojump_clock, pause, read):
    seen, was_last = [], []
    ref = spawn(nursery, fragile(seen), restart=THRICE, on_crash=lambda _: was_last.append(ref.exited))
    for _ in range(10):
        ref.post("boom")
        await trio.sleep(pause)
    await wait_all_tasks_blocked()
    assert (len(seen), was_last) == (read, [False] * (read - 1) + [read < 10])


async def test_the_last_crash_fails_unread_requests_and_is_returned(nursery):
    ref = spawn(nursery, fragile([]), restart=Restart(times=1, within=math.inf))
    *_, unread = (ref.ask_nowait(request(text)) for text in ("boom", "boom", "late"))
    with pytest.raises(ActorExitedError) as caught:
        await unread.wait()
    assert isinstance(caught.value.__cause__, ValueError)
    assert await ref.wait_exit() is caught.value.__cause__


async def test_each_actor_has_its_own_count(nursery):
    once = Restart(times=1, within=60)
    for ref in [spawn(nursery, fragile([]), restart=once) for _ in range(2)]:
        await ref.tell("boom")
        assert await ref.ask(request("alive")) == "alive"


@pytest.mark.parametrize("mail", [["boom", "after"], ["before", "boom"]])
async def test_after_stop_it_restarts_only_to_read_what_was_sent(nursery, mail):
    seen = []
    ref = spawn(nursery, fragile(seen), restart=THRICE)
    for message in mail:
        ref.tell_nowait(message)
    crash = await ref.stop()
    assert (seen, crash is not None) == (mail, mail[-1] == "boom")


@pytest.mark.parametrize("how", ["ref", "nursery", "shielded"])
async def test_a_crash_under_cancellation_is_the_end(how):
    starts = []

    async def actor(mailbox):
        starts.append(None)
        try:
            await mailbox.receive()
        finally:
            raise ValueError

    async with trio.open_nursery() as nursery:
        ref = spawn(nursery, actor, restart=THRICE, shield=how == "shielded")
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel() if how == "nursery" else ref.cancel()
    assert (len(starts), type(await ref.wait_exit())) == (1, ValueError)


async def test_a_shield_holds_across_a_restart():
    async with trio.open_nursery() as nursery:
        ref = spawn(nursery, fragile([]), restart=THRICE, shield=True)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await ref.tell("boom")
            answer = await ref.ask(request("alive"))
        ref.cancel()
    assert (answer, ref.exited) == ("alive", True)


async def test_on_crash_can_cancel_the_restart(nursery):
    seen = []
    ref = spawn(nursery, fragile(seen), restart=THRICE, on_crash=lambda _: ref.cancel())
    ref.post("boom")
    with pytest.raises(ActorExitedError):
        await ref.ask(request("next"))
    assert (seen, ref.exited) == (["boom"], True)


async def test_an_error_of_on_crash_ends_the_actor_and_reaches_the_nursery():
    with pytest.RaisesGroup(ZeroDivisionError):
        async with trio.open_nursery() as nursery:
            ref = spawn(nursery, fragile([]), restart=THRICE, on_crash=lambda _: 1 / 0)
            ref.post("boom")
            unread = ref.ask_nowait(request("next"))
    assert (unread.done, type(await ref.wait_exit())) == (True, ValueError)


async def test_an_actor_that_crashes_at_once_lets_other_tasks_run(nursery):
    starts = []

    async def actor(mailbox):
        starts.append(None)
        raise ValueError

    ref = spawn(nursery, actor, restart=Restart(times=100, within=60))
    while not starts:
        await trio.lowlevel.checkpoint()
    ref.cancel()
    await ref.wait_exit()
    assert len(starts) <= 2


async def test_a_closed_mailbox_is_the_end_but_an_error_in_its_block_is_not(nursery):
    async def closes(mailbox):
        await mailbox.aclose()
        raise ValueError

    async def in_a_block(mailbox):
        async with mailbox:
            await fragile([])(mailbox)

    crashes = []
    assert [await spawn(nursery, closes, restart=THRICE, on_crash=crashes.append).wait_exit()] == crashes
    ref = spawn(nursery, in_a_block, restart=THRICE)
    ref.post("boom")
    assert await ref.ask(request("alive")) == "alive"


async def test_neither_a_return_nor_ctrl_c_restarts_it():
    starts = []

    async def actor(mailbox):
        starts.append(None)
        if await mailbox.receive():
            raise KeyboardInterrupt

    with pytest.RaisesGroup(KeyboardInterrupt):
        async with trio.open_nursery() as nursery:
            for interrupted in False, True:
                ref = spawn(nursery, actor, restart=THRICE)
                ref.post(interrupted)
                await ref.wait_exit()
    assert (len(starts), ref.exited) == (2, True)


async def test_bad_values_are_named(nursery):
    for name, values in ("times", [-1, 1.5, True, "3", math.inf]), ("within", [0, -1, math.nan, True, "5", None]):
        for value in values:
            with pytest.raises(ValueError, match=name):
                Restart(**{name: value})
    with pytest.raises(TypeError, match="restart must be a Restart"):
        spawn(nursery, fragile([]), restart=3)
