import json

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from support import Script, assert_valid, call, journal, names, results, running


def start(task="1", agent="worker", **options):
    return call("start_agent", agent=agent, task=task, **options)


async def sleep_as_told(request):
    task = request.messages[-1].text
    if task == "fail":
        raise KeyError("secret")
    await trio.sleep(float(task))
    return lr.ModelResponse(f"slept {task}", usage=lr.Usage(1, 1))


def team(*replies, worker=None, **limits):
    worker = worker or lr.Loop("worker", model=FunctionModel(sleep_as_told))
    return lr.Rig(lr.Loop("lead", model=Script(*replies), delegates=["worker"]), worker, limits=lr.Limits(**limits))


def to_agent(tool, index=0, **arguments):
    def reply(request):
        result = [message for message in request.messages if message.role == "tool"][index]
        return call(tool, agent_id=json.loads(result.text)["agent_id"], **arguments)

    return reply


async def test_children_work_at_once_hold_no_slot_and_count_towards_usage(autojump_clock):
    async with running(team([start("5")] * 20, parallel_tool_calls=1)) as session:
        assert (await session.ask("go")).usage == session.usage == lr.Usage(20, 20)
        assert trio.current_time() == 5
        assert [json.loads(result.text)["response"] for result in await results(session)] == ["slept 5"] * 20


async def test_one_subscription_shows_the_whole_tree_and_every_start_has_one_end(autojump_clock):
    def delegate(request):
        if request.messages[-1].text == "deeper":
            return start("leaf")
        return trio.sleep_forever() if request.messages[-1].role == "tool" else "streamed"

    worker = lr.Loop("worker", model=FunctionModel(delegate, chunk=1), delegates=["worker"])
    async with running(team([start("deeper"), start("leaf")], worker=worker)) as session:
        async with session.subscribe() as events:
            await session.submit("go")
            await trio.sleep(1)
            await session.interrupt()
            await session.shutdown()
            seen = [each async for each in events]
    calls = {e.call_id for e in seen if isinstance(e, event.ToolCallStarted)}
    assert {e.parent_call for e in seen if isinstance(e, event.LoopStarted)} == calls
    assert len({(e.loop_id, e.parent_call) for e in seen if isinstance(e, event.TokenDelta)}) == 2
    count = names(seen).count
    assert (count("TurnStarted"), count("TurnDone"), count("TurnInterrupted")) == (4, 2, 2)
    assert count("ToolCallStarted") == count("ToolCallCompleted") == 3


async def test_a_background_report_wakes_the_parent_with_no_idle_moment_between(autojump_clock):
    async with running(team(start("5", wait=False), "started", "noted")) as session:
        assert (await session.ask("go")).text == "started"
        await session.wait_idle()
        *_, report, answer = await session.history()
        assert (report.role, "slept 5" in report.text, answer.text) == ("user", True, "noted")


async def test_message_list_and_stop(autojump_clock):
    rig = team(
        start("100", wait=False),
        call("list_agents"),
        to_agent("stop_agent"),
        to_agent("message_agent", message="2"),
        call("stop_agent", agent_id="lead"),
        start(agent="lead"),
    )
    async with running(rig) as session:
        await session.ask("go")
        await session.wait_idle()
        _, listed, stopped, messaged, stranger, undeclared = await results(session)
        assert [agent["state"] for agent in json.loads(listed.text)["agents"]] == ["working"]
        assert json.loads(stopped.text)["previous_state"] == "working"
        assert json.loads(messaged.text)["response"] == "slept 2"
        assert (stranger.status, undeclared.status) == ("error", "error")
        assert [m.text for m in await session.history() if m.role == "user"] == ["go"]


async def test_a_stopped_or_failed_child_is_an_error_result_and_its_sibling_goes_on(autojump_clock):
    store = lr.MemoryStore()
    async with running(team([start("100"), start("fail"), start("5")]), store) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        [slow] = [e for e in await journal(store) if isinstance(e, event.InputAccepted) and e.message.text == "100"]
        await session.ticket(slow.input_id).cancel()
        await ticket.reply()
        assert [result.status for result in await results(session)] == ["error", "error", "ok"]
        assert "secret" not in repr(await results(session))


async def test_a_crashed_child_is_an_error_result(autojump_clock):
    class Fatal(BaseException):
        pass

    async with running(team(start(), worker=lr.Loop("worker", model=Script(Fatal())))) as session:
        assert (await session.ask("go")).text == "done"
        assert "crashed" in (await results(session))[0].text


async def test_cancelling_a_turn_stops_its_children_and_starts_no_other(autojump_clock):
    async with running(team([start("50", wait=False), start("50")])) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await ticket.cancel()
        await session.wait_idle()
        assert trio.current_time() == 1
        assert [message.role for message in await session.history()] == ["user", "assistant", "tool", "tool"]


async def test_depth_and_quota(autojump_clock):
    def always(request):
        return start() if request.messages[-1].role == "user" else request.messages[-1].text

    store = lr.MemoryStore()
    async with running(lr.Loop("worker", model=FunctionModel(always), delegates=["worker"]), store) as session:
        assert "loop_depth_exceeded" in (await session.ask("go")).text
    assert names(await journal(store)).count("LoopStarted") == 3
    async with running(team([start()] * 5, start(), busy_children=3)) as session:
        await session.ask("go")
        refused = ["loop_quota_exceeded" in result.text for result in await results(session)]
        assert (sum(refused), refused[-1]) == (2, False)


@pytest.mark.parametrize("wait", [True, False])
async def test_a_token_budget_covers_the_whole_tree_across_a_restart(wait, autojump_clock):
    calls = []

    async def spend(request):
        await trio.sleep(1)
        calls.append(request.loop)
        delegates = request.loop == "lead" and (wait or request.messages[-1].role == "user")
        return lr.ModelResponse(start(wait=wait) if delegates else "ok", usage=lr.Usage(10, 0))

    model, store = FunctionModel(spend), lr.MemoryStore()
    loops = lr.Loop("lead", model=model, delegates=["worker"]), lr.Loop("worker", model=model)
    rig = lr.Rig(*loops, limits=lr.Limits(tokens_per_turn=100))
    async with running(rig, store) as session:
        await session.submit("go")
        await trio.sleep(3.5)
    async with running(rig, store) as session:
        await session.wait_idle()
    assert len(calls) in (10, 11)  # two calls at once may both start below the limit


@pytest.mark.parametrize("wait", [True, False])
async def test_a_parent_re_attaches_to_its_child_after_a_restore(wait, autojump_clock):
    store, rig = lr.MemoryStore(), team(start("5", wait=wait))
    for _ in range(5):  # shutdowns are not crashes, so they have no limit
        async with running(rig, store) as session:
            await session.submit("go", key="k")
            await trio.sleep(1)
    async with running(rig, store) as session:
        await session.wait_idle()
        history = await session.history()
    assert_valid(history)
    assert sum("slept 5" in message.text for message in history) == 1
    assert names(await journal(store)).count("LoopStarted") == 2


async def test_a_child_that_the_rig_no_longer_defines_is_unknown(autojump_clock):
    store = lr.MemoryStore()
    async with running(team(start("5")), store) as session:
        await session.submit("go")
        await trio.sleep(1)
    async with running(lr.Loop("lead", model=Script()), store) as session:
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["unknown"]


@pytest.mark.parametrize(
    ("record", "kind"),
    [(b"DelegationRequested", "delegate_intent_append_failed"), (b"parent_id", "delegate_admission_commit_failed")],
)
async def test_a_delegation_that_cannot_be_stored_faults_and_is_taken_up_once_after_the_restore(
    record, kind, autojump_clock
):
    class Failing(lr.MemoryStore):
        failed = False

        async def append(self, lease, expected, records, summary):
            if not self.failed and record in b"".join(records):
                self.failed = True
                raise errors.StoreError("no")
            await super().append(lease, expected, records, summary)

    store = Failing()
    async with lr.open_runtime(team(start()), store=store) as runtime:
        with pytest.raises(errors.SessionError, match="session_faulted") as caught:
            await (await runtime.session("s")).ask("go", key="k")
        assert caught.value.cause.kind == kind
        assert (await (await runtime.session("s")).ask("go", key="k")).usage == lr.Usage(1, 1)
