"""What the tests of durable functions share."""

from contextlib import asynccontextmanager

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel

DAY = 86_400


def flow(fn, *others, **options):
    """A rig whose first loop is the workflow `fn`, which may ask each of the others."""
    return lr.Rig(lr.Workflow("flow", fn, delegates=[each.name for each in others]), *others, **options)


def agent(respond, name="agent", **options):
    return lr.Loop(name, model=FunctionModel(respond), **options)


@asynccontextmanager
async def ref_to(rig, store, **options):
    """The session "s", in a runtime of its own. Each such block is one deploy."""
    async with lr.open_runtime(rig, store=store, lease_ttl=DAY, **options) as runtime:
        yield runtime.ref("s")


class Effects(list):
    """Makes the functions of steps, and lists their names as they run."""

    def step(self, name, *outcomes, takes=0):
        """Each run gives or raises the next of `outcomes`, and after those returns the name."""

        async def run():
            self.append(name)
            outcome = dict(enumerate(outcomes, 1)).get(self.count(name), name)
            await trio.sleep(takes)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        return run


async def failure(ticket):
    with pytest.raises(errors.TurnFailedError) as caught:
        await ticket.reply()
    return caught.value


async def wait_named(ref, name):
    await trio.sleep(0.5)
    [wait] = [each for each in (await ref.status()).waits if each.name == name]
    return wait


async def race(*branches):
    """The result of the first to end. The others are cancelled."""
    results = []

    async def run(branch):
        results.append(await branch())
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for branch in branches:
            nursery.start_soon(run, branch)
    return results[0]
