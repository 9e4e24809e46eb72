import signal
from contextlib import asynccontextmanager, nullcontext

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import Script, call, journal, names, results, running

STEPS = [
    *("latch", "close_hustles", "loop_send", "loop_drain", "hustle_drain", "collab_broker", "checkpoint_drain"),
    *("session_resources", "hub_stop", "lease_release", "cancel_scope"),
]


async def ignore_cancellation(seconds=100):
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)


@lr.tool
async def wedge() -> str:
    await ignore_cancellation()
    return "late"


@lr.tool
async def nap() -> str:
    await trio.sleep(3)
    return "rested"


def loop(*replies, name="main", tools=()):
    return lr.Loop(name, model=Script(*replies), tools=[wedge, nap, *tools])


def resource(log, name, on_close=None):
    @asynccontextmanager
    async def factory():
        task = trio.lowlevel.current_task()
        log.append(f"open {name}")
        await trio.sleep(0.1)
        yield name
        assert trio.lowlevel.current_task() is task
        if on_close:
            await on_close()
        log.append(f"close {name}")

    return factory


async def fail():
    raise OSError("disk on fire")


async def test_a_clean_stop_is_reported_and_final(autojump_clock):
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        assert session.shutdown_report is None
        await session.shutdown()
        await session.shutdown()
        report = session.shutdown_report
        assert ([step.name for step in report.steps], report.errors, report.stragglers) == (STEPS, (), ())
        assert "stopped cleanly" in str(report)
        assert session.shutdown_bound == sum(step.timeout or 0 for step in report.steps) < 30
        with pytest.raises(errors.SessionStoppedError):
            await session.wait_idle()
        with pytest.raises(errors.SessionError, match="session_closing"):
            await session.submit("late")
    assert names(await journal(store)).count("SessionStopped") == 1


async def test_a_wedged_tool_is_named_to_both_callers_and_its_late_result_is_fenced_out(autojump_clock):
    store, caught, log = lr.MemoryStore(), {}, []

    async def shut_down(cancelled):
        with trio.CancelScope() as scope:
            if cancelled:
                scope.cancel()
            with pytest.raises(errors.SessionError) as error:
                await session.shutdown()
        caught[cancelled] = error.value

    async with running(loop(call("wedge")), store) as session:
        await session.resource("db", resource(log, "db"))
        await session.submit("go")
        await trio.sleep(1)
        began = trio.current_time()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(shut_down, True)
            nursery.start_soon(shut_down, False)
        assert trio.current_time() - began == pytest.approx(6)
    timeout = caught[False].cause
    assert (caught[False].kind, timeout.phase, timeout.timeout) == ("context_done", "loop_drain", 6)
    assert isinstance(timeout.cause, trio.TooSlowError)
    assert errors.find(caught[True], errors.ShutdownCleanupTimeoutError) is timeout
    assert errors.find(caught[True], errors.CallerCancelledError)
    assert not errors.find(caught[False], errors.CallerCancelledError)
    assert session.shutdown_report.stragglers == ("wedge",)
    assert "still running: tool 'wedge'" in str(session.shutdown_report)
    assert log == ["open db", "close db"]
    assert names(await journal(store))[-2:] == ["ToolCallStarted", "SessionStopped"]


async def test_a_cancelled_caller_of_a_clean_teardown_waits_and_then_gets_its_own_cancellation(autojump_clock):
    log = []
    async with running(loop()) as session:
        await session.resource("db", resource(log, "db", lambda: trio.sleep(2)))
        with trio.move_on_after(1) as scope:
            await session.shutdown()
        assert (scope.cancelled_caught, log[-1]) == (True, "close db")


async def test_one_wedged_loop_does_not_cost_another_its_grace(autojump_clock):
    store = lr.MemoryStore()
    async with running(lr.Rig(loop(call("wedge")), loop(call("nap"), name="other")), store) as session:
        await session.submit("go")
        await session.submit("go", loop="other")
        await trio.sleep(1)
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown(grace=4)
        assert caught.value.cause.timeout == 10
    assert [e.result.text for e in await journal(store) if hasattr(e, "result")] == ["rested"]


async def test_resources_close_last_first_and_failures_are_gathered_in_order(autojump_clock):
    log = []
    async with running(loop()) as session:
        for name, on_close in ("a", None), ("b", fail), ("c", ignore_cancellation), ("d", None):
            assert await session.resource(name, resource(log, name, on_close)) == name
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown()
        assert log[4:] == ["close d", "close a"]
    seen = []
    try:
        raise caught.value.cause
    except* errors.ResourceError as group:
        seen += [type(group), group.exceptions[0].key]
    except* errors.ShutdownCleanupTimeoutError as group:
        seen += [group.exceptions[0].phase]
    assert seen == [errors.ShutdownErrorSet, "b", "session_resources"]
    assert session.shutdown_report.stragglers == ("c",)


async def test_a_resource_is_opened_once_and_may_be_tried_again_after_failing(autojump_clock):
    log = []

    @asynccontextmanager
    async def refused():
        raise PermissionError("401")
        yield

    async with running(loop()) as session:
        with pytest.raises(errors.ResourceError, match=r"'api'.*PermissionError") as caught:
            await session.resource("api", refused)
        assert caught.value.cause.args == ("401",)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(session.resource, "api", resource(log, "api"))
    assert log == ["open api", "close api"]


async def test_a_resource_that_is_still_opening_is_cancelled(nursery, autojump_clock):
    @asynccontextmanager
    async def never():
        yield await trio.sleep_forever()

    async def use():
        with pytest.raises(errors.SessionError, match="session_closing"):
            await session.resource("never", never)

    async with running(loop()) as session:
        nursery.start_soon(use)
        await trio.sleep(1)
    assert session.shutdown_report.duration == 0


async def test_shutdown_from_inside_the_session_is_refused_at_once(autojump_clock):
    refused = []

    async def stop_it(*_):
        with pytest.raises(errors.ShutdownReentryError):
            await session.shutdown()
        refused.append(True)

    @lr.tool
    async def quit_():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_it)

    rig = lr.Rig(loop(call("quit_"), tools=[quit_]), hustles=[lr.Hustle("h", model=Script(), instructions="x")])
    async with running(rig) as session:
        await session.resource("r", resource([], "r", stop_it))
        await session.ask("go")
        await session.run_hustle("h", 1, finalize=stop_it)
    assert len(refused) == 3


async def test_every_request_in_a_full_mailbox_gets_a_reply_or_a_typed_refusal(autojump_clock):
    outcomes, store = [], lr.MemoryStore()

    async def submit():
        try:
            outcomes.append(type(await session.submit("go")).__name__)
        except errors.TurnRejectedError as error:
            outcomes.append(error.reason)
        except errors.SessionError as error:
            outcomes.append(error.kind)

    async def do_next(jobs):
        await jobs.pop()()

    async with running(loop(), store) as session, trio.open_nursery() as nursery:
        # Whichever task Trio runs in the middle is the one that shuts down.
        jobs = [*[submit] * 150, session.shutdown, *[submit] * 150]
        for _ in range(len(jobs)):
            nursery.start_soon(do_next, jobs)
    assert len(outcomes) == 300
    assert names(await journal(store)).count("TurnRejected") == outcomes.count("shutting_down") == 150


async def test_a_waiter_is_told_that_the_session_stopped_and_the_turn_resumes(nursery, autojump_clock):
    store, main = lr.MemoryStore(), loop([call("nap")] * 2)
    rig = lr.Rig(main, limits=lr.Limits(parallel_tool_calls=1))
    async with running(rig, store) as session:
        ticket, queued = await session.submit("go"), await session.submit("queued")
        await trio.sleep(1)
        nursery.start_soon(session.shutdown)
        with pytest.raises(errors.SessionError, match="event_channel_closed"):
            await ticket.reply()
    async with running(rig, store) as session:
        assert (await session.ticket(queued.id).reply()).text == "done"
        assert [result.status for result in await results(session)] == ["unknown", "ok"]


class Slow(lr.MemoryStore):
    async def append(self, *args):
        await trio.sleep(1)
        await super().append(*args)


async def test_a_call_whose_start_was_stored_but_never_dispatched_runs_after_the_restore(autojump_clock):
    store, main = Slow(), loop(call("nap"))
    async with running(main, store) as session:
        await session.submit("go")
        await trio.sleep(0.5)  # the reply and the start are on their way to the store
    assert names(await journal(store))[-3:] == ["ToolCallStarted", "ToolCallUnstarted", "SessionStopped"]
    async with running(main, store) as session:
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["ok"]


async def test_a_cancel_that_was_accepted_just_before_shutdown_stays(autojump_clock):
    store, main = Slow(), loop(call("nap"))
    async with running(main, store) as session:
        with trio.move_on_after(3):
            await session.ask("go")
    assert names(await journal(store))[-2:] == ["TurnInterrupted", "SessionStopped"]


async def test_leaving_the_runtime_stops_sessions_together_and_raises_only_what_nobody_has_seen(caplog, autojump_clock):
    with pytest.raises(errors.SessionError) as caught:  # noqa: PT012
        async with lr.open_runtime(lr.Rig(loop(*[call("wedge")] * 3)), store=lr.MemoryStore()) as runtime:
            sessions = [await runtime.session(name) for name in "abc"]
            for session in sessions:
                await session.submit("go")
            await trio.sleep(1)
            with pytest.raises(errors.SessionError):
                await sessions[0].shutdown()
    assert len(caught.value.cause.exceptions) == 2
    assert [session.shutdown_report.duration for session in sessions] == [6, 6, 6]
    assert "wait for: tool 'wedge'" in caplog.text


async def test_the_users_own_exception_leaves_as_itself_with_a_note(autojump_clock):
    with pytest.raises(KeyError) as caught:  # noqa: PT012
        async with running(loop()) as session:
            await session.resource("db", resource([], "db", fail))
            raise KeyError("mine")
    assert "'db' failed to close: OSError" in caught.value.__notes__[0]


async def test_cancelling_the_host_still_stops_in_order(autojump_clock):
    store, log = lr.MemoryStore(), []
    with trio.move_on_after(1) as scope:
        async with running(loop(call("nap")), store, grace=5) as session:
            await session.resource("db", resource(log, "db", lambda: trio.sleep(1)))
            await session.ask("go", key="k")
    assert (scope.cancelled_caught, log[-1]) == (True, "close db")
    assert names(await journal(store))[-2:] == ["ToolCallCompleted", "SessionStopped"]


async def test_a_failed_teardown_is_not_lost_to_the_hosts_cancellation(autojump_clock):
    with pytest.raises(errors.SessionError, match="'db' failed to close: OSError"), trio.move_on_after(1):  # noqa: PT012
        async with running(loop()) as session:
            await session.resource("db", resource([], "db", fail))
            await trio.sleep_forever()


class Fatal(BaseException):
    pass


async def test_a_crashed_loop_takes_down_its_own_session_alone(autojump_clock):
    async with lr.open_runtime(lr.Rig(loop(Fatal())), store=lr.MemoryStore()) as runtime:
        doomed, other = await runtime.session("a"), await runtime.session("b")
        with pytest.raises(errors.SessionError, match="loop_exited"):
            await doomed.ask("go")
        with pytest.raises(errors.SessionError) as caught:
            await doomed.shutdown()
        assert errors.find(caught.value, errors.LoopTerminatedError).loop_id == "main"
        assert (await other.ask("go")).text == (await (await runtime.session("a")).ask("go")).text == "done"


@pytest.mark.parametrize(("method", "phase"), [("append", "hub_stop"), ("release", "lease_release")])
async def test_a_store_that_ignores_cancellation_cannot_hold_up_shutdown(method, phase, autojump_clock):
    store = lr.MemoryStore()
    async with running(loop(), store) as session:
        setattr(store, method, lambda *_: ignore_cancellation())
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown()
        assert trio.current_time() == caught.value.cause.timeout
    assert caught.value.cause.phase == phase


async def test_leaving_while_a_session_opens_frees_its_lease(nursery, autojump_clock):
    store = lr.MemoryStore()

    async def open_it():
        with pytest.raises(errors.SessionError, match="session_closing"):
            await runtime.session("s")

    async with lr.open_runtime(lr.Rig(loop()), store=store, deps=lambda _: trio.sleep_forever()) as runtime:
        nursery.start_soon(open_it)
        await trio.sleep(1)
    async with running(loop(), store) as session:
        assert (await session.ask("go")).text == "done"


async def test_deps_that_hang_fail_the_opening_and_free_the_lease(autojump_clock):
    delays = [1, 1000]
    async with lr.open_runtime(lr.Rig(loop()), store=lr.MemoryStore(), deps=lambda _: trio.sleep(delays.pop())) as rt:
        with pytest.raises(errors.ResourceError, match=r"deps.*60 s"):
            await rt.session("s")
        assert await rt.list_sessions() == []
        assert (await rt.session("s")).id == "s"


async def test_a_crowd_queues_for_a_slow_store_and_every_session_stops_cleanly(autojump_clock):
    class OneAtATime(lr.MemoryStore):
        """Releasing 600 leases takes it 3 s, and `lease_release` allows 2."""

        line = trio.Lock()

        async def release(self, lease):
            async with self.line:
                await trio.sleep(0.005)
            await super().release(lease)

    async with lr.open_runtime(lr.Rig(loop()), store=OneAtATime()) as runtime:
        sessions = [await runtime.session() for _ in range(600)]
    assert [session.shutdown_report.errors for session in sessions] == [()] * 600
    assert trio.current_time() == pytest.approx(3)


@pytest.mark.parametrize(("handled", "seconds", "took"), [(True, 4, 4), (True, 100, 5), (False, 4, 0)])
async def test_leaving_gives_tools_grace_if_the_program_takes_sigterm_itself(handled, seconds, took, autojump_clock):
    @lr.tool
    async def pay():
        await trio.sleep(1 + seconds)

    with trio.open_signal_receiver(signal.SIGTERM) if handled else nullcontext():
        async with running(lr.Loop("main", model=Script(call("pay")), tools=[pay])) as session:
            await session.submit("go")
            await trio.sleep(1)
    assert trio.current_time() == 1 + took
    assert session.shutdown_bound + 5 < 30
