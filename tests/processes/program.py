"""A program for the tests to kill, freeze and signal: `program.py DIRECTORY STORE OPTIONS_AS_JSON`.

An input is a plan: a list of steps, each a list of `[tool, arguments]`. The answer lists the calls' statuses.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from processes.effects import record
from support import assert_valid

QUICK = lr.Limits(
    shutdown=lr.ShutdownTimeouts(
        loop_send=0.1,
        loop_drain=0.5,
        hustle_drain=0.1,
        collab_broker=0.1,
        checkpoint_drain=0.1,
        session_resources=0.1,
        hub_stop=1.5,
        lease_release=0.5,
    )
)
PATIENT = lr.Limits(store_timeout=120)


async def act(label, then, ctx):
    """Take effect, and then wait, in the way that `then` names, until the test releases `label`."""
    with trio.CancelScope(shield=then == "shield"):
        record(ctx.deps, label=label, call_id=ctx.call_id)
        while then != "return" and not (ctx.deps / f"release {label}").exists():
            if then == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            elif then == "block":
                time.sleep(0.01)
            elif then != "spin":
                try:
                    await trio.sleep(0.01)
                except trio.Cancelled:
                    (ctx.deps / f"cancelled {label}").touch()
                    raise
    return label


@lr.tool
async def send(label: str, ctx: lr.ToolContext, then: str = "return") -> str:
    return await act(label, then, ctx)


@lr.tool(idempotent=True)
async def upsert(label: str, ctx: lr.ToolContext, then: str = "return") -> str:
    return await act(label, then, ctx)


@lr.tool(approval=True)
async def pay(label: str, ctx: lr.ToolContext) -> str:
    return await act(label, "return", ctx)


async def follow_plan(request):
    messages = list(request.messages)
    assert_valid(messages)
    start = max(index for index, message in enumerate(messages) if message.role == "user")
    plan, since = json.loads(messages[start].text), messages[start:]
    step = sum(message.role == "assistant" for message in since)
    if step < len(plan):
        return [lr.ToolCall(tool, arguments) for tool, arguments in plan[step]]
    return " ".join(message.status for message in since if message.role == "tool") or "nothing to do"


def make_rig(limits=PATIENT):
    options = {"model": FunctionModel(follow_plan), "tools": [send, upsert, pay]}
    return lr.Rig(lr.Loop("lead", delegates=["child"], **options), lr.Loop("child", **options), limits=limits)


async def answer(runtime, plan, *, wait=False):
    """With no plan, it only resumes the one that was given earlier."""
    print("opening", flush=True)
    session = await runtime.session("s", wait=wait)
    try:
        if plan is None:
            await session.wait_idle()
            print((await session.history())[-1].text)
        else:
            print((await session.ask(json.dumps(plan), key="the plan")).text)
    except lr.errors.TurnFailedError as error:
        print("failed:", error.reason)
    except lr.errors.SessionError as error:
        if error.kind != "session_faulted":
            raise
        print("faulted:", type(error.cause).__name__)


async def hoard(runtime, plan, count):
    for number in range(count):
        await (await runtime.session(f"s{number}")).submit(json.dumps(plan))
    await trio.sleep_forever()


async def recover(runtime, directory, count):
    """Takes `count` sessions in all, once the test says go, and like a server keeps them open."""
    print("ready", flush=True)
    mine = []
    while len(mine) < count:
        await trio.sleep(0.01)
        if (directory / "release recovery").exists():
            mine += await runtime.recover(limit=count - len(mine))
    for session in mine:
        await session.wait_idle()
    print(*(session.id for session in mine), flush=True)
    await trio.sleep_forever()


async def main(directory, store, *, plan=None, wait=False, hoards=0, recovers=0, quick=False, **options):
    rig = make_rig(QUICK if quick else PATIENT)
    async with lr.open_runtime(rig, store=store, deps=lambda _: directory, **options) as runtime:
        if hoards:
            await hoard(runtime, plan, hoards)
        elif recovers:
            await recover(runtime, directory, recovers)
        else:
            await answer(runtime, plan, wait=wait)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    try:
        trio.run(lambda: main(Path(sys.argv[1]), sys.argv[2], **json.loads(sys.argv[3])))
    except KeyboardInterrupt:
        print("a plain KeyboardInterrupt")
