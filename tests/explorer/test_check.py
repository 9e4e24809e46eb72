"""`check` and `check_rig`: what they find, what they must not report, and how they tell it."""

import gc
import re
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FunctionModel, check, check_rig, explore, pause
from support import running

from .programs import RIGS, SCENARIOS, ask, calling, rig_of, round_trip

MENDED_RUNS = 20


def failure(function, *arguments, **options):
    with pytest.raises(ExplorationError) as caught:
        function(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("name", [*SCENARIOS, *RIGS])
def test_a_bug_is_found_and_replayed_and_its_mend_passes(name):
    program, words = (SCENARIOS | RIGS)[name]
    function, inputs = (check, ()) if name in SCENARIOS else (check_rig, ("go",))
    error = failure(function, partial(program, mend=False), *inputs)
    assert words in str(error).partition("\n")[0]
    again = failure(function, partial(program, mend=False), *inputs, replay=error.replay)
    assert str(again).rpartition("Found in")[0] == str(error).rpartition("Found in")[0]
    function(partial(program, mend=True), *inputs, max_runs=MENDED_RUNS)


def test_every_order_of_the_checkpoints_is_run_once():
    orders = []

    async def scenario():
        order = []

        async def work(name):
            order.append(name)
            await round_trip()
            order.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(work, name)
        orders.append("".join(order))

    assert check(scenario).exhausted
    assert len(orders) == len(set(orders)) == 90


def test_the_runtimes_deadlines_do_not_pass_while_a_task_could_run():
    @asynccontextmanager
    async def connect():
        yield
        await round_trip()
        await trio.sleep(3)  # of the 3.5 seconds that it has

    @lr.tool(timeout=1)
    async def work(ctx: lr.ToolContext) -> None:
        await ctx.resource("db", connect)
        await trio.sleep(0.6)

    async def heartbeat():
        while True:  # noqa: ASYNC110
            await trio.sleep(0.5)

    async def scenario():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(heartbeat)
            assert (await ask(work)).text == "ok"
            nursery.cancel_scope.cancel()

    assert not check(scenario, max_runs=40).exhausted


def test_a_tools_own_timeout_still_passes_when_nothing_else_can_happen():
    @lr.tool(timeout=1)
    async def work() -> None:
        await trio.sleep(2)

    async def scenario():
        assert (await ask(work)).text == "unknown"

    assert check(scenario).exhausted


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_polling_is_no_livelock_and_is_never_called_exhausted(seconds):
    async def scenario():
        done = []

        @lr.tool
        async def wait() -> None:
            while not done:  # noqa: ASYNC110
                await trio.sleep(seconds)

        @lr.tool
        async def work() -> None:
            await trio.sleep(60)
            done.append(True)

        await ask(wait, work)

    assert not check(scenario, max_runs=10).exhausted


def test_waiting_for_idle_waits_for_the_tasks_that_are_held_back():
    async def scenario():
        async with running(rig_of(lr.tool(round_trip))) as session:
            await session.submit("go")
            await trio.testing.wait_all_tasks_blocked()
            assert len(await session.history()) == 4

    assert check(scenario).exhausted


def test_parallel_calls_are_sampled_and_the_result_says_how_far_that_was_complete():
    orders = []

    async def scenario():
        order = []

        async def work(name):
            for _ in range(2):
                await round_trip()
                order.append(name)

        async with trio.open_nursery() as nursery:
            for name in "abcd":
                nursery.start_soon(work, name)
        orders.append("".join(order))

    result = check(scenario, max_runs=100)
    assert (result.exhausted, result.preemptions, result.not_tried) == (False, 1, ())
    assert str(result) == "a sample of 100 orders passes (max_runs=100), complete up to 1 preemption"
    # The first order runs each task to its end. One preemption can cut any but the last in two.
    for name in orders[0][:6:2]:
        assert any(order.count(name * 2) == 0 and sum(each * 2 in order for each in "abcd") == 3 for order in orders)


def test_a_call_that_waits_for_a_slot_can_still_overtake():
    seen = set()

    async def scenario():
        log = []

        @lr.tool
        async def slow() -> None:
            await round_trip()
            log.append("slow")

        @lr.tool
        async def last() -> None:
            log.append("last")

        async with running(rig_of(slow, lr.tool(round_trip), last, limits=lr.Limits(parallel_tool_calls=2))) as session:
            await session.ask("go")
        seen.add(tuple(log))

    assert check(scenario).exhausted
    assert seen == {("slow", "last"), ("last", "slow")}


def test_pytests_own_failure_in_verify_is_told_after_a_crash_too():
    def make():
        rig, verify = RIGS["a_finally_block_that_a_crash_skips"][0](mend=False)

        def fail():
            try:
                verify()
            except AssertionError:
                pytest.fail("no good")

        return rig, fail

    assert str(failure(check_rig, make, "go")).startswith("verify() raised Failed: no good")


def test_an_error_with_no_message_is_told_with_its_line():
    async def scenario():
        raise AssertionError

    first = str(failure(check, scenario)).partition("\n")[0]
    assert re.fullmatch(r"the scenario raised AssertionError at test_check\.py:\d+: raise AssertionError", first)


def test_a_fault_meets_parallel_tools_at_every_pair_of_places():
    places = set()

    def make():
        def stepper(name, steps):
            async def work() -> None:
                steps.append("step")
                await round_trip()
                steps.append("end")

            return lr.tool(name=name)(work)

        one, other = [], []
        return rig_of(stepper("one", one), stepper("other", other)), lambda: places.add((len(one), len(other)))

    result = check_rig(make, "go")
    assert result.exhausted
    assert places == {(one, other) for one in range(3) for other in range(3)}


@pytest.mark.parametrize("kind", [trio.Lock, partial(trio.Semaphore, 1), partial(trio.CapacityLimiter, 1)])
def test_a_lock_does_not_outlive_the_process_that_held_it(kind):
    def make():
        lock = kind()

        @lr.tool(idempotent=True)
        async def work() -> None:
            async with lock:
                await round_trip()

        return rig_of(work), lambda: None

    assert check_rig(make, "go").exhausted


def test_verify_gets_each_inputs_outcome_and_gates_go_both_ways():
    seen = set()

    def make():
        def verify(outcomes):
            seen.add(tuple(each.text if isinstance(each, lr.Reply) else type(each).__name__ for each in outcomes))

        return rig_of(lr.tool(name="work", approval=True)(lambda: None)), verify

    assert check_rig(make, "one").exhausted
    assert seen == {("ok",), ("denied",), ("unknown",), ("TurnInterruptedError",)}
    check_rig(make, "one", "two", max_runs=1)
    assert ("ok", "ok") in seen


def test_children_and_deps_are_run_to_their_end():
    async def count(ctx: lr.ToolContext) -> None:
        await round_trip()
        ctx.deps.append(ctx.call_id)

    async def deps(session_id):
        await round_trip()
        return []

    def lead(request):
        first = len(request.messages) == 1
        return lr.ToolCall("start_agent", {"agent": "child", "task": "count", "wait": False}) if first else "done"

    def make():
        child = lr.Loop("child", model=calling("count"), tools=[lr.tool(count)])
        return lr.Rig(lr.Loop("lead", model=FunctionModel(lead), delegates=["child"]), child), lambda: None

    assert check_rig(make, "go", deps=deps, max_runs=40).runs == 40


def test_the_runs_that_crash_leave_nothing_behind():
    def tasks():
        gc.collect()
        return sum(type(thing) is trio.lowlevel.Task for thing in gc.get_objects())

    before = tasks()
    check_rig(partial(RIGS["a_finally_block_that_a_crash_skips"][0], mend=True), "go")
    assert tasks() <= before


def test_a_story_has_the_failure_first_then_lines_and_statuses_then_a_line_to_paste():
    def make():
        return RIGS["a_finally_block_that_a_crash_skips"][0](mend=False)

    error = failure(check_rig, make, "go")
    first, *_, last = story = str(error).splitlines()
    assert first.startswith("verify() raised AssertionError: left locked")
    assert any(re.search(r"tool 'migrate' starts.* programs\.py:\d+", line) for line in story)
    assert any("the process crashes" in line for line in story)
    assert any("the call to tool 'migrate' ends as unknown" in line for line in story)
    assert error.cause.__traceback__.tb_frame.f_code.co_name == "verify"
    assert "left locked" in str(failure(eval, last.partition("again: ")[2], {"check_rig": check_rig, "make": make}))


def test_pytest_shows_none_of_our_frames():
    with pytest.raises(ExplorationError) as caught:
        check_rig(partial(RIGS["an_idempotent_tool_with_no_await"][0], mend=False), "go")
    assert "looprig_trio/" not in str(caught.getrepr(style="short", tbfilter=True))


def test_a_deadlock_lists_only_the_tasks_involved():
    error = failure(check, partial(SCENARIOS["two_locks_in_two_orders"][0], mend=False))
    listed = re.findall(r"^  - (.*?) waits for", str(error), re.MULTILINE)
    assert listed == ["the scenario", "tool 'back'", "tool 'forth'"]


def test_a_replay_that_no_longer_fits_says_so():
    replay = failure(check, partial(SCENARIOS["a_timeout_between_two_steps"][0], mend=False)).replay
    assert check(partial(SCENARIOS["a_timeout_between_two_steps"][0], mend=True), replay=replay).runs == 1
    assert "does not fit" in str(failure(check, partial(ask, lr.tool(round_trip)), replay=replay))
    assert "does not fit" in str(failure(explore, round_trip, replay="s0d2-1"))


def test_explore_says_when_it_had_no_mark_to_vary(caplog):
    async def marked() -> None:
        await round_trip()
        await pause("here")

    assert not explore(partial(ask, lr.tool(marked))).unmarked
    assert not caplog.records
    result = explore(partial(ask, lr.tool(round_trip)))
    assert (result.runs, result.exhausted) == (1, True)
    assert re.search(r"no pause\(\) to vary in tool 'round_trip' at programs\.py:\d+\. testing\.check", str(result))
    assert "testing.check" in caplog.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: check(round_trip, max_runs=0), "max_runs"),
        (lambda: check(round_trip, replay="s0d2"), "replay"),
        (lambda: check_rig(rig_of(), "go"), "make must be"),
        (lambda: check_rig(lambda: (rig_of(), print)), "needs an input"),
        (lambda: check_rig(rig_of, "go"), r"must return \(rig, verify\)"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(lr.errors.LooprigError, match=words):
        call()
