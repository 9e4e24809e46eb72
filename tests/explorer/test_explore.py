import gc
import itertools
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import ExplorationError, FaultyStore, Misbehaviour, explore, pause
from support import Script, call, results, running


def racing(tasks, pauses, check):
    async def scenario():
        order = []

        async def work(name):
            for _ in range(pauses):
                await pause(name)
                order.append(name)

        async with trio.open_nursery() as nursery:
            for name in tasks:
                nursery.start_soon(work, name)
        check("".join(order))

    return scenario


def failure(scenario, **options):
    with pytest.raises(ExplorationError) as caught:
        explore(scenario, **options)
    return caught.value


def test_three_tasks_with_three_pauses_have_1680_orders():
    orders = []
    result = explore(racing("abc", 3, orders.append))
    assert (result.runs, result.exhausted, len(orders), len(set(orders))) == (1680, True, 1680, 1680)


def test_a_large_space_is_sampled_from_the_seed_and_all_over():
    def sample(seed):
        orders = []
        result = explore(racing("abcd", 4, orders.append), max_runs=300, seed=seed)
        assert (result.runs, result.exhausted) == (300, False)
        return orders

    orders = sample(1)
    assert orders == sample(1) != sample(2)
    assert len(set(orders)) == 300
    assert {order[:4] for order in orders} >= {"aaaa", "bbbb", "cccc", "dddd"}


@pytest.mark.parametrize(("cap", "runs"), [(0, 1), (1, 2)])
def test_a_deadline_is_a_choice_with_a_cap(cap, runs):
    async def scenario():
        with trio.move_on_after(5):
            await pause("slow")
        await trio.sleep(100)

    assert explore(scenario, max_deadlines=cap).runs == runs


def test_a_failure_is_shrunk_to_what_it_needs():
    async def scenario():
        late = 0
        for number in range(6):
            with trio.move_on_after(1) as scope:
                await pause(f"step {number}")
            late += scope.cancelled_caught
            assert late < 2, "twice late"

    error = failure(scenario)
    assert isinstance(error.cause, AssertionError)
    assert "  1.      1 s  a deadline passes for the scenario" in str(error)
    assert "step 2" not in str(error)
    assert failure(scenario, replay=error.replay).replay == error.replay


ELSEWHERE = """
import sys, trio, looprig_trio as lr
from looprig_trio.testing import *

async def scenario():
    rig = lr.Rig(lr.Loop("a", model=Misbehaviour("slow", "fails").model()))
    async with lr.open_runtime(rig, store=FaultyStore(faults=["slow"])) as runtime, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon((await runtime.session()).ask, "go")
try:
    explore(scenario, seed=3, replay=sys.argv[1] or None)
except ExplorationError as error:
    print(str(error).rpartition("Found in")[0], error.replay)
"""


def test_a_replay_tells_the_same_story_in_another_process():
    def run(hash_seed, replay):
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        done = subprocess.run([sys.executable, "-c", ELSEWHERE, replay], env=env, capture_output=True, text=True)
        assert not done.stderr
        return done.stdout

    story = run("1", "")
    assert "fails on purpose" in story
    assert run("2", story.split()[-1]) == story


def test_a_deadlock_says_who_waits_for_what_and_is_unwound():
    unwound = []

    async def stuck():
        try:
            with trio.CancelScope(shield=True):
                await trio.Event().wait()
        finally:
            unwound.append(True)

    async def scenario():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stuck)

    message = str(failure(scenario))
    assert message.startswith("deadlock")
    assert "stuck waits for Event.wait at test_explore.py" in message
    assert "the scenario waits for its child tasks" in message
    assert unwound


@pytest.mark.parametrize(("seconds", "verdict"), [(float("inf"), "deadlock"), (1, "livelock"), (0, "livelock")])
def test_a_tool_that_never_gives_up_is_a_failure_and_not_a_hang(seconds, verdict):
    @lr.tool
    async def stubborn() -> None:
        while True:
            with suppress(BaseException), trio.CancelScope(shield=True):
                await trio.sleep(seconds)

    async def scenario():
        async with running(lr.Loop("a", model=Script(call("stubborn")), tools=[stubborn])) as session:
            await session.submit("go")
            await trio.sleep(1)

    message = str(failure(scenario, replay="s0d0"))
    assert message.startswith(verdict)
    assert "tool 'stubborn' waits for sleep" in message
    gc.collect()


def test_a_scenario_that_is_not_deterministic_is_told_so():
    numbers = itertools.count()

    async def drifting():
        await pause(f"label {next(numbers)}")
        await racing("ab", 1, len)()

    async def failing_once(numbers=itertools.count()):  # noqa: B008
        assert next(numbers)

    assert "not deterministic" in str(failure(drifting))
    assert "not deterministic" in str(failure(failing_once))


def test_a_store_that_is_not_in_memory_is_refused(tmp_path):
    async def sqlite():
        async with running(lr.Loop("a", model=Script()), tmp_path / "s.db"):
            pass

    assert "use MemoryStore" in str(failure(sqlite))


def test_a_plain_function_tool_works_and_its_asserts_count(caplog):
    @lr.tool
    def halve(number: int) -> int:
        assert number != 3, "odd"
        return 4 // number

    def scenario(number, status):
        async def run():
            async with running(lr.Loop("a", model=Script(call("halve", number=number)), tools=[halve])) as session:
                await session.ask("go")
                assert [result.status for result in await results(session)] == [status]

        return run

    assert explore(scenario(2, "ok")).exhausted
    assert "the tool 'halve' raised AssertionError: odd" in str(failure(scenario(3, "error")))
    strictly = failure(scenario(0, "error"), strict=True)
    assert isinstance(failure(scenario(0, "error"), replay=strictly.replay).cause, ZeroDivisionError)
    assert not caplog.records
    assert "passes, but the tool 'halve' raised ZeroDivisionError" in str(explore(scenario(0, "error")))
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_strictness_lets_deliberate_failures_pass():
    @lr.tool
    async def refuse() -> None:
        raise lr.ToolError("no")

    async def scenario():
        model = Script([call("refuse"), call("misbehave")])
        async with running(lr.Loop("a", model=model, tools=[refuse, Misbehaviour("fails").tool()])) as session:
            await session.ask("go")

    assert explore(scenario, strict=True).raised == ()


def test_a_story_tells_calls_apart_and_shows_gates_and_what_a_write_held():
    async def buy(seat: int) -> None:
        await pause("read")

    async def scenario():
        model = Script([call("buy", seat=1), call("buy", seat=2), call("gated", seat=3)])
        tools = [lr.tool(buy), lr.tool(name="gated", approval=True)(buy)]
        async with running(lr.Loop("a", model=model, tools=tools), FaultyStore(script={2: "slow"})) as session:
            await session.ask("go")

    story = str(failure(scenario, max_deadlines=0))
    assert "write 2 (InputAccepted, TurnStarted) is slow" in story
    assert sorted(re.findall(r"""tool 'buy'(?: #2)? starts with {"seat": (\d)}""", story)) == ["1", "2"]
    assert "tool 'buy' #2 starts with" in story
    assert "tool 'buy' #2 goes on from the pause 'read'" in story
    assert "a call to 'gated' waits at a gate" in story


def test_a_fault_that_a_failure_does_not_need_is_left_out_of_its_story():
    async def scenario():
        store = FaultyStore(faults=["failed"])
        with suppress(lr.errors.LooprigError):
            async with running(lr.Loop("a", model=Script()), store) as session:
                await session.ask("go")
        await racing("ab", 1, "ab".index)()

    for seed in range(5):
        assert "fails" not in str(failure(scenario, seed=seed))


@pytest.mark.parametrize("options", [{"max_runs": 0}, {"seed": "x"}, {"max_deadlines": -1}, {"replay": "nonsense"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(lr.errors.InvalidArgumentError, match=next(iter(options))):
        explore(racing("a", 1, len), **options)


def test_a_replay_of_another_scenario_is_told_so():
    assert "does not fit" in str(failure(racing("ab", 1, len), replay="s0d2-5"))


async def test_inside_trio_a_pause_is_a_checkpoint_and_explore_is_refused():
    with trio.testing.assert_checkpoints():
        await pause("here")
    with pytest.raises(lr.errors.InvalidArgumentError, match="plain function"):
        explore(racing("a", 1, len))


@pytest.mark.parametrize(
    ("fault", "lives", "status"),
    [("slow", 1, "ok"), ("ambiguous", 1, "ok"), ("lost", 1, "ok"), ("failed", 2, "ok"), ("crash", 2, "unknown")],
)
async def test_a_scripted_fault_needs_no_exploration(autojump_clock, fault, lives, status):
    store, opened = FaultyStore(script={3: fault}), []  # the write that starts the call

    def reply(request):
        return "done" if request.messages[-1].role == "tool" else call("work")

    async def life():
        async with running(lr.Loop("a", model=Script(*[reply] * 3), tools=[work]), store) as session:
            opened.append(session)
            await session.ask("go", key="k")
            return await results(session)

    work = Misbehaviour("slow").tool("work")
    [result] = await store.survive(life)
    assert (len(opened), result.status) == (lives, status)


async def test_surviving_hides_no_error_that_a_fault_did_not_cause():
    async def life():
        raise lr.errors.StoreError("mine")

    with pytest.raises(lr.errors.StoreError, match="mine"):
        await FaultyStore().survive(life)


def test_each_way_of_misbehaving_is_tried():
    seen = set()

    async def scenario():
        async with running(lr.Loop("a", model=Script())) as session:
            await session.resource("r", Misbehaviour("slow", "fails", "ignores_cancellation").resource)
            with pytest.raises(lr.errors.SessionError) as caught:
                await session.shutdown()
        seen.add((type(caught.value.cause).__name__, trio.current_time()))

    assert explore(scenario).runs == 3
    assert seen == {("ResourceError", 0), ("ShutdownCleanupTimeoutError", 3.5), ("ShutdownCleanupTimeoutError", 60)}


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: FaultyStore(faults="slow"), "faults"),
        (lambda: FaultyStore(script={0: "crash"}), "script"),
        (lambda: FaultyStore(max_faults=-1), "max_faults"),
        (lambda: Misbehaviour("hangs"), "ways"),
    ],
)
def test_bad_definitions_are_named(make, field):
    with pytest.raises(lr.errors.DefinitionError) as caught:
        make()
    assert caught.value.field == field
