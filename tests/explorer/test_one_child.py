"""An interrupt of one child, raced by that child's end and by a faulty store."""

from contextlib import suppress

import pytest

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel, explore, pause
from restarts import of
from support import journal
from team import obey

from .parts import quietly


async def slowly(request):
    if request.loop != "lead":
        await pause(f"model of {request.loop}")
    return obey(request)


@lr.tool
async def work(seconds: float) -> None:
    await pause("working")


def rig():
    options = {"model": FunctionModel(slowly), "tools": [work], "delegates": ["coder", "tester"]}
    return lr.Rig(*(lr.Loop(name, **options) for name in ("lead", "coder", "tester")))


async def what_the_lead_heard(session):
    await session.wait_idle()
    heard = [each.text for each in await session.history() if each.role != "assistant"]
    [news] = [text for text in heard if "stopped" in text or "response" in text]
    return "answer" if "response" in news else "stopped"


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize("orders", ["ask coder start tester work 1", "start coder ask tester work 1"])
def test_the_lead_hears_once_and_the_caller_is_told_the_truth(orders, far):
    seen = set()

    async def scenario():
        store = FaultyStore(faults=["slow"])
        async with lr.open_runtime(rig(), store=store) as owner, lr.open_runtime(rig(), store=store) as other:
            session = await owner.session("s")
            await session.submit(orders)
            await pause("interrupt")
            stopped = await (other.ref("s") if far else session).interrupt(loop="coder")
            seen.add((stopped, await what_the_lead_heard(session)))
            events = await owner.read_events("s")
            assert stopped == bool(of(event.TurnInterrupted | event.InputCancelled, events))
            assert (await owner.status("s")).trouble == ()

    explore(scenario, max_deadlines=0, max_runs=60)
    assert {(True, "stopped"), (False, "answer")} <= seen


def test_what_was_stopped_stays_stopped_through_any_fault():
    seen = set()

    async def scenario():
        store, stops = FaultyStore(), []

        async def life():
            async with lr.open_runtime(rig(), store=store) as runtime:
                ref = runtime.ref("s")
                await ref.submit("start coder ask tester work 1", key="k")
                await pause("interrupt")
                with suppress(errors.SessionError):
                    stops.append(await ref.interrupt(loop="coder"))
                await quietly((await runtime.session("s")).wait_idle)
                return await what_the_lead_heard(await runtime.session("s"))

        seen.add(heard := await store.survive(life))
        await store.open()
        assert heard == "stopped" or not any(stops)
        assert "lead" not in [each.loop for each in of(event.TurnInterrupted, await journal(store))]

    explore(scenario, max_deadlines=0, max_runs=100)
    assert seen == {"stopped", "answer"}
