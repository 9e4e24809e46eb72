"""`Loop(model=fn)`."""

import asyncio

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from model_doubles import Provider, ask_all, runtime_of, sleep


@pytest.fixture(params=["trio", "asyncio"])
def on_either(request):
    return lambda main: trio.run(main, lr) if request.param == "trio" else asyncio.run(main(lr.aio))


@pytest.mark.parametrize("is_async", [False, True])
def test_steps_hustles_and_compaction_get_the_sessions_own_model(on_either, is_async):
    class OnItsLoop(Provider):
        async def respond(self, request, emit):
            loops.add(trio.lowlevel.in_trio_task())
            return await super().respond(request, emit)

    models, loops = {"x": OnItsLoop(), "y": OnItsLoop()}, set()

    async def look_up(tenant):
        loops.add(trio.lowlevel.in_trio_task())
        await sleep(0)
        return models[tenant]

    async def main(host):
        async with runtime_of(look_up if is_async else lambda id: models[id], host=host, deps=str) as runtime:
            await ask_all(runtime, "xy")
            session = await runtime.session("y")
            await session.run_hustle("title", "It.")
            await session.compact()
        assert loops == {host is lr}

    on_either(main)
    assert ["".join(id for _, id in model.starts) for model in models.values()] == ["x", "yyy"]


def raises(_):
    raise KeyError("sk-secret")


def refuses(_):
    raise errors.ModelError("no credit", status=403, too_long=True)


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (raises, "failed: KeyError"),
        (refuses, "failed: no credit"),
        (lambda _: "sk-secret", r"must return an object with respond\(\), not str"),
        (lambda _: None, "must return .* not NoneType"),
        (lambda _: Provider, "must return .* not type"),
        (lambda _: sleep(100), r"took over 0.5 s \(Limits.prepare_timeout\)"),
    ],
)
def test_a_function_that_gives_no_model_fails_that_turn_or_run_alone(on_either, broken, said):
    functions = {"x": broken, "y": lambda _: Provider()}

    async def main(host):
        async with runtime_of(lambda id: functions[id](id), host=host, deps=str, prepare_timeout=0.5) as runtime:
            session = await runtime.session("x")
            with pytest.raises(errors.TurnFailedError, match=f"the model function of 'a' {said}"):
                await session.ask("go")
            with pytest.raises(errors.RunError, match=said) as caught:
                await session.run_hustle("title", "It.")
            assert caught.value.reason_code is errors.RunReasonCode.MODEL_RESOLUTION
            assert "sk-secret" not in str(await runtime.read_events("x"))
            functions["x"] = functions["y"]
            assert await ask_all(runtime, "xy") == ["ok", "ok"]

    on_either(main)


async def test_an_interrupt_cancels_it(autojump_clock):
    async with runtime_of(lambda _: sleep(50)) as runtime:
        await runtime.ref("s").submit("go")
        await trio.sleep(1)
        assert await runtime.ref("s").interrupt()
    assert trio.current_time() == 1
