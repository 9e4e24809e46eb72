import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import looprig_actors
from looprig_actors import ActorError, ActorExitedError, MailboxFullError, Restart, Step, spawn, tear_down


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


async def echo(mailbox):
    async for reply in mailbox:
        reply.send("echo")


def itself(reply):
    return reply


async def by_receive(mailbox, seen):
    while True:
        seen.append(await mailbox.receive())


async def by_drain(mailbox, seen):
    while True:
        await mailbox.wait()
        seen.extend(mailbox.drain())


async def by_iteration(mailbox, seen):
    async with mailbox:
        async for message in mailbox:
            seen.append(message)


@pytest.mark.parametrize("read", [by_receive, by_drain, by_iteration])
async def test_stop_lets_the_actor_finish_its_mail_and_refuses_more(nursery, autojump_clock, read):
    seen = []

    async def actor(mailbox):
        assert isinstance(mailbox, trio.abc.ReceiveChannel)
        await trio.sleep(5)
        await read(mailbox, seen)

    ref = spawn(nursery, actor, capacity=1)
    for number in range(3):
        nursery.start_soon(ref.tell, number)
        await wait_all_tasks_blocked()
    with trio.move_on_after(1):
        await ref.stop()
    ref.post("late")
    for send in lambda: ref.tell("late"), lambda: ref.ask(itself), ref.ask_nowait(itself).wait:
        with pytest.raises(ActorExitedError, match="takes no more mail"):
            await send()
    assert await ref.wait_exit() is None
    assert seen == [0, 1, 2]
    assert await ref.stop() is None


async def test_stop_wakes_an_idle_actor_and_the_end_of_another_channel_is_a_crash(nursery):
    async def reads_elsewhere(mailbox):
        raise trio.EndOfChannel

    idle, other = spawn(nursery, echo), spawn(nursery, reads_elsewhere)
    await wait_all_tasks_blocked()
    assert await idle.stop() is None
    assert idle.exited
    assert isinstance(await other.stop(), trio.EndOfChannel)


async def test_closing_a_mailbox_refuses_unread_mail_and_leaves_read_requests_open(nursery):
    close, finish = trio.Event(), trio.Event()

    async def actor(mailbox):
        reply = await mailbox.receive()
        await close.wait()
        with trio.CancelScope() as scope:
            scope.cancel()
            await mailbox.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await mailbox.receive()
        await finish.wait()
        reply.send(scope.cancelled_caught)

    ref = spawn(nursery, actor, capacity=1)
    read, unread = ref.ask_nowait(itself), ref.ask_nowait(itself)
    await wait_all_tasks_blocked()
    close.set()
    for refused in lambda: ref.tell("blocked"), unread.wait, lambda: ref.tell("late"):
        with pytest.raises(ActorExitedError):
            await refused()
    finish.set()
    assert await read.wait() is True


async def test_a_waiting_reader_excludes_a_second_and_is_woken_by_closing(nursery):
    async def read(mailbox):
        with pytest.raises(trio.ClosedResourceError):
            await mailbox.receive()

    async def actor(mailbox):
        async with trio.open_nursery() as readers:
            readers.start_soon(read, mailbox)
            await wait_all_tasks_blocked()
            with pytest.raises(trio.BusyResourceError):
                await mailbox.receive()
            await mailbox.aclose()

    assert await spawn(nursery, actor).wait_exit() is None


@pytest.mark.parametrize("in_a_child", [False, True])
@pytest.mark.parametrize(
    "wait",
    [
        lambda ref: ref.ask(itself),
        lambda ref: ref.ask_nowait(itself).wait(),
        lambda ref: ref.tell("no room"),
        lambda ref: ref.stop(),
        lambda ref: ref.wait_exit(),
    ],
)
async def test_an_actor_cannot_wait_for_itself(nursery, wait, in_a_child):
    async def read(mailbox):
        await mailbox.receive()
        await ref.tell("there is room")
        with pytest.raises(ActorError, match="would wait for itself"):
            await wait(ref)
        ref.tell_nowait("still open", priority=True)

    async def delegate(mailbox):
        async with trio.open_nursery() as children:
            children.start_soon(read, mailbox)

    ref = spawn(nursery, delegate if in_a_child else read, capacity=1)
    ref.post("go")
    assert await ref.wait_exit() is None


async def test_an_actors_worker_may_ask_it(nursery):
    async def actor(mailbox):
        async with trio.open_nursery() as workers:
            workers.start_soon(ref.ask, itself)
            (await mailbox.receive()).send(None)

    ref = spawn(nursery, actor)
    assert await ref.wait_exit() is None


async def test_ask_nowait_needs_no_room_and_keeps_its_answer(nursery, autojump_clock):
    async def slow(mailbox):
        await trio.sleep(5)
        await echo(mailbox)

    ref = spawn(nursery, slow, capacity=1)
    with trio.move_on_after(1):
        await ref.ask(itself)  # it fills the mailbox, and is answered after its asker has left
    pending = ref.ask_nowait(itself)
    with trio.move_on_after(1):
        await pending.wait()
    assert not pending.done
    nursery.start_soon(pending.wait)
    assert [await pending.wait(), await pending.wait(), pending.done] == ["echo", "echo", True]
    assert await ref.stop() is None
    assert ref.ask_nowait(itself).done


async def test_every_async_method_is_a_checkpoint_even_with_nothing_to_wait_for(nursery):
    async def reads(mailbox):
        for call in mailbox.wait, mailbox.receive, mailbox.aclose:
            with assert_checkpoints():
                await call()

    reader, ref = spawn(nursery, reads), spawn(nursery, echo)
    reader.post("ready")
    assert await reader.wait_exit() is None
    answered = ref.ask_nowait(itself)
    await answered.wait()
    listener = spawn(nursery, recorder([], trio.Event()))
    for call in lambda: listener.tell(1), lambda: ref.ask(itself), answered.wait, ref.stop, ref.stop, ref.wait_exit:
        with assert_checkpoints():
            await call()


@pytest.mark.parametrize("interruptible", [True, False])
async def test_only_the_actors_body_is_open_to_ctrl_c(nursery, interruptible):
    protected = []

    async def actor(mailbox):
        protected.append(trio.lowlevel.currently_ki_protected())

    await spawn(nursery, actor, interruptible=interruptible).wait_exit()
    assert protected == [not interruptible]


@pytest.fixture
def default_sigint():
    """Trio takes over only the default handler, and a shell starts background jobs with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_ctrl_c_at_any_line_of_the_kernel_ends_the_program(default_sigint):
    kernel = str(Path(looprig_actors.__file__).parent)

    async def main():
        async with trio.open_nursery() as nursery:
            ref = spawn(nursery, echo, capacity=1)
            pending = ref.ask_nowait(itself)
            await ref.ask(itself)
            await pending.wait()
            await spawn(nursery, lambda mailbox: 1 / 0, restart=Restart(times=1)).wait_exit()
            stuck = spawn(nursery, lambda mailbox: trio.sleep_forever())
            await stuck.tell(1)
            await tear_down([Step("stuck", stuck.stop, 1), Step("echo", ref.stop, 1)], nursery)
            stuck.cancel()

    def is_interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(kernel):
                return None
            if event == "line" and next(lines) == line:
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        interrupted, tracer = False, sys.gettrace()
        sys.settrace(trace)
        try:
            trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        except* KeyboardInterrupt:
            interrupted = True
        except* ActorExitedError:
            assert interrupted  # in an actor's body, which its asker then hears of
        finally:
            sys.settrace(tracer)
        assert interrupted == (next(lines) > line)
        return interrupted

    assert len(list(itertools.takewhile(is_interrupted_at, itertools.count()))) > 200


def test_ctrl_c_during_teardown_skips_no_step(default_sigint):
    ran = []

    async def interrupted():
        signal.raise_signal(signal.SIGINT)
        await trio.sleep_forever()

    async def main():
        async with trio.open_nursery() as nursery:
            with pytest.raises(KeyboardInterrupt):
                await tear_down([Step("a", interrupted, 1), Step("b", lambda: ran.append("b"), 1)], nursery)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert ran == ["b"]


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


async def test_an_on_crash_that_would_have_to_be_awaited_is_refused(nursery):
    with pytest.raises(TypeError, match="plain function"):
        spawn(nursery, trio.sleep, on_crash=trio.sleep)
