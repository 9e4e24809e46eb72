"""A worker that runs under 0.1.0 or 0.2.0, for test_migrations.py. Its rig runs under today's code too.

It fills the store that its argument names, and prints what each session waits for. Then, for each line that it reads,
it tries the things in `attempts`, and prints what became of them.
"""

import json
import logging
import sys
from contextlib import suppress

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

GATES = 70  # more than a summary of 0.2.0 holds
FAR_OFF = 10**6


@lr.tool(approval=True)
async def sign(text: str) -> str:
    return "signed"


@lr.tool
async def export():
    return lr.Deferred(timeout=FAR_OFF)


def respond(request):
    last = request.messages[-1]
    calls = {
        "sign one": [lr.ToolCall("sign", {"text": "caf\u00e9"})],
        "sign many": [lr.ToolCall("sign", {"text": "x" * 40 * number}) for number in range(GATES)],
        "delegate": [lr.ToolCall("start_agent", {"agent": "clerk", "task": "sign one"})],
        "export": [lr.ToolCall("export")],
    }
    return calls.get(last.text, "done") if last.role == "user" else "done"


RIG = lr.Rig(
    lr.Loop("main", model=FunctionModel(respond), tools=[sign, export], delegates=["clerk"]),
    lr.Loop("clerk", model=FunctionModel(respond), tools=[sign]),
    limits=lr.Limits(inline_record_bytes=2048),  # so that some gates are in blobs
)


async def until(runtime, id, condition):
    with trio.fail_after(60):
        while not condition(await runtime.status(id)):  # noqa: ASYNC110
            await trio.sleep(0.01)


async def fill(where):
    async with lr.open_runtime(RIG, store=where) as runtime:
        for id, text, gates in ("one", "sign one", 1), ("child", "delegate", 1), ("many", "sign many", GATES):
            session = await runtime.session(id)
            await session.submit(text)
            await until(runtime, id, lambda status, gates=gates: len(status.gates) == gates)
        await until(runtime, id, lambda _: len(session.gates()) == GATES)  # the store has them before the handle does
        await session.answer(session.gates()[3].id, "deny")
        if not hasattr(lr, "Deferred"):
            return
        await session.submit("later", delay=FAR_OFF)
        await (await session.submit("never", delay=FAR_OFF)).cancel()
        session = await runtime.session("desk")
        for _ in range(20):
            await session.ask("hello")
        await session.compact()
        await session.submit("later", delay=FAR_OFF)
        await session.submit("export")
        await until(runtime, "desk", lambda status: len(status.waits) == 2)
    async with lr.connect(where) as client:
        with suppress(lr.errors.NoOwnerError):
            await client.ref("desk").submit("by mail", key="mail")


async def attempts(runtime, live, where):
    async def start():
        async with lr.open_runtime(RIG, store=where):
            pass

    outcomes = {}
    for name, attempt in {
        "write": lambda: live.ask("hello"),
        "create": runtime.session,
        "start": start,
    }.items():
        try:
            await attempt()
            outcomes[name] = "ok"
        except lr.errors.LooprigError as error:
            outcomes[name] = str(error)
    return outcomes


async def main(where):
    await fill(where)
    async with lr.open_runtime(RIG, store=where, lease_ttl=FAR_OFF) as runtime:
        live = await runtime.session("live")
        statuses = [await runtime.status(each.id) for each in await runtime.list_sessions()]
        waits = {
            each.id: ([repr(gate) for gate in each.gates], [(w.id, w.since, w.due) for w in getattr(each, "waits", ())])
            for each in statuses
        }
        print(json.dumps({"from": lr.__file__, "waits": waits}))
        while await trio.to_thread.run_sync(sys.stdin.readline):
            print(json.dumps(await attempts(runtime, live, where)))


if __name__ == "__main__":
    logging.disable()
    trio.run(main, sys.argv[1])
