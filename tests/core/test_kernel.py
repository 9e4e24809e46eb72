import subprocess
import sys
from pathlib import Path

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from looprig_actors import ActorExitedError, MailboxFullError, Step, spawn, tear_down


def recorder(seen, go):
    async def actor(mailbox):
        await go.wait()
        async for message in mailbox:
            seen.append(message)

    return actor


async def test_priority_overtakes_a_full_mailbox_and_blocked_senders_keep_their_order(nursery):
    seen, go = [], trio.Event()
    ref = spawn(nursery, recorder(seen, go), capacity=2)
    for number in range(5):
        nursery.start_soon(ref.tell, number)
        await wait_all_tasks_blocked()
    with pytest.raises(MailboxFullError):
        ref.tell_nowait("late")
    ref.tell_nowait("urgent", priority=True)
    go.set()
    await wait_all_tasks_blocked()
    assert seen == ["urgent", 0, 1, 2, 3, 4]


async def test_a_cancelled_tell_sends_nothing_and_post_needs_no_room(nursery, autojump_clock):
    seen, go = [], trio.Event()
    ref = spawn(nursery, recorder(seen, go), capacity=1)
    await ref.tell("first")
    with trio.move_on_after(1):
        await ref.tell("withdrawn")
    ref.post("result")
    go.set()
    await trio.sleep(1)
    assert seen == ["first", "result"]


@pytest.mark.parametrize("crash", [None, ValueError("boom")])
async def test_every_request_is_answered_at_exit(nursery, crash):
    go, errors, crashes = trio.Event(), [], []

    async def actor(mailbox):
        await mailbox.receive()  # taken, and never answered
        await go.wait()
        if crash:
            raise crash

    async def ask():
        with pytest.raises(ActorExitedError) as caught:
            await ref.ask(lambda reply: reply)
        errors.append(caught.value.__cause__)

    ref = spawn(nursery, actor, capacity=1, on_crash=crashes.append)
    for _ in "taken", "queued", "blocked":
        nursery.start_soon(ask)
    await wait_all_tasks_blocked()
    go.set()
    assert await ref.wait_exit() is crash
    await ask()
    await wait_all_tasks_blocked()
    assert errors == [crash] * 4
    assert crashes == [crash] * bool(crash)


async def test_the_first_answer_counts(nursery):
    async def actor(mailbox):
        async for fail, reply in mailbox:
            if fail:
                reply.fail(KeyError())
            reply.send(1)
            reply.send(2)

    ref = spawn(nursery, actor)
    assert await ref.ask(lambda reply: (False, reply)) == 1
    with pytest.raises(KeyError):
        await ref.ask(lambda reply: (True, reply))


async def test_a_shielded_actor_outlives_its_nurserys_cancellation(autojump_clock):
    async with trio.open_nursery() as nursery:
        ref = spawn(nursery, lambda mailbox: mailbox.receive(), shield=True)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
        assert not ref.exited
        ref.cancel()
    assert ref.exited


async def test_teardown_gives_each_step_a_fresh_deadline_whatever_happens(nursery, autojump_clock):
    async def wedged():
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    async def fails():
        raise KeyError

    steps = [
        Step("a", wedged, 1),
        Step("b", fails, 1),
        Step("c", lambda: 1 / 0, 0),
        Step("d", lambda: trio.sleep(2), 3),
    ]
    with trio.CancelScope() as scope:
        scope.cancel()
        outcomes = await tear_down(steps, nursery)
    assert [(o.duration, o.timed_out, type(o.error)) for o in outcomes] == [
        (1, True, type(None)),
        (0, False, KeyError),
        (0, False, ZeroDivisionError),
        (2, False, type(None)),
    ]


def test_a_step_needs_a_bound():
    with pytest.raises(ValueError, match="finite"):
        Step("forever", trio.sleep_forever, float("inf"))


def test_the_example_runs_without_the_agent_runtime():
    example = Path(__file__).parents[2] / "examples" / "plain_actors.py"
    done = subprocess.run([sys.executable, "-X", "importtime", example], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[:3] == ["total: 5050", "stop deaf: timed out", "stop counter: ok"]
    assert "looprig_trio" not in done.stderr
