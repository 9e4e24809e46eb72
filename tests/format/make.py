"""Writes the fixture of the current format: `python tests/format/make.py tests/format/v3.sql`.

Once a version is released its fixture is never made again. A new version gets a new file.
"""

import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import trio

import looprig_trio as lr
from looprig_trio import errors, tools
from looprig_trio.models import Fallback
from looprig_trio.protocols import Tool
from looprig_trio.stores._sqlite import SqliteStore
from looprig_trio.testing import FunctionModel

USAGE = lr.Usage(10, 5, cached_tokens=2)
FAR_OFF = 9e9  # seconds, so that nothing in the fixture ever falls due
HISTORY = [
    lr.UserMessage(["caf\u00e9 \0 \ud800", lr.Image(b"\xff\xd8", "image/jpeg")]),
    lr.AssistantMessage([lr.Reasoning("hm", provider="acme", data="opaque"), lr.ToolCall("old", {"n": 1}, id="c1")]),
    lr.ToolResult("c1", "no such tool", status="error"),
    lr.AssistantMessage("cut sh", truncated=True),
]


@lr.tool
async def write(text: str, ctx: lr.ToolContext) -> str:
    (ctx.workspace / "notes.txt").write_text(text)
    return "written"


def to_deploy(to: str, ctx: lr.ToolContext) -> tools.Request:
    facts = {"kind": "deploy", "match": to, "description": f"Deploy to {to}", "grant_class": "key", "grant_target": to}
    need = tools.Requirement(**facts, scope="site", candidates=[tools.Candidate(**facts)])
    binding = {"command": "deploy", "working_directory": ".", "expires_at_unix_milli": 2**42}
    return tools.Request(requirements=[need], summary="Deploy", execution_id=ctx.call_id, **binding)


@lr.tool(prepare=to_deploy)
async def deploy(to: str) -> str:
    return f"deployed to {to}"


@lr.tool
async def charge() -> None:
    await trio.sleep_forever()


@lr.tool(idempotent=True)
async def fetch() -> None:
    await trio.sleep_forever()


class Model:
    """Gives the replies that the story has put in `next`, and then "done". `...` streams a little and hangs."""

    def __init__(self):
        self.next = []

    async def respond(self, request, emit):
        reply = self.next.pop(0) if self.next else "done"
        if isinstance(reply, Exception):
            raise reply
        if reply is ...:
            await emit("I was say")
            await trio.sleep_forever()
        return lr.ModelResponse(reply, usage=USAGE, model="acme-1")


class Vendor:
    async def prompt(self, turn, emit):
        await turn.sending("vendor-session-1")
        return lr.ModelResponse("coded")


class Store(SqliteStore):
    """Can hold back the write that starts a call, so that a shutdown comes before the call runs."""

    holding = False

    async def append(self, lease, expected, records, summary):
        if self.holding and any(b'"ToolCallStarted"' in record for record in records):
            self.holding = False
            await trio.sleep(0.5)
        await super().append(lease, expected, records, summary)


def call(tool, **arguments):
    return lr.ToolCall(tool, arguments, id="from-the-provider")


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.001)


async def wait_for(events, kind, count=1):
    with trio.fail_after(60):
        async for event in events:
            if not (count := count - isinstance(event, kind)):
                return


def as_after_a_kill(path, copy):
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(copy)) as db:
        live.backup(db)
    return copy


async def turns(session, model):
    model.next += [call("write", text="first"), "wrote it"]
    await session.ask("Write a note.", key="note", context={"user": "ada"})
    await session.ask("long " * 1000)  # over inline_record_bytes

    model.next += [call("start_agent", agent="coder", task="Code it.")]
    await session.ask("Delegate.")
    model.next += [call("start_agent", agent="coder", task="Code more.", wait=False)]
    await session.ask("Delegate, and go on.")
    await session.wait_idle()

    model.next += ["many", '{"n": 3}']
    await session.ask("Count.", loop="counter")

    model.next += [errors.ModelError("no credit")]
    failing = await session.submit("Fail once.")
    with suppress(errors.TurnFailedError):
        await failing.reply()
    await failing.retry()
    await failing.reply()

    model.next += [call("deploy", to="staging"), ...]
    await session.submit("Deploy to staging.")
    await until(session.gates)
    await (await session.submit("Never mind this.")).cancel()
    await session.submit("And be quick.", steer=True)
    with suppress(errors.TurnRejectedError):
        await session.submit("One too many.")
    await session.answer(session.gates()[0].id, "approve_always", by="ada", reason="it is only staging")
    await until(lambda: not model.next)
    await session.interrupt()


async def side_work(session, model):
    await session.run_hustle("title", "Title this.")
    model.next += [""]
    with suppress(errors.RunError):
        await session.run_hustle("title", "Say nothing.")
    model.next += ["They wrote a note."]
    await session.compact()

    first = await session.checkpoint()
    model.next += [call("write", text="second")]
    await session.ask("Write another.")
    await session.rewind(first)


async def story(home):
    """Three lives of "story", which end in a shutdown and two crashes, and one life of "parked"."""
    model = Model()
    rig = lr.Rig(
        lr.Loop("main", model=model, tools=[write, deploy, charge, fetch], delegates=["coder"]),
        lr.Loop("counter", model=model, output=dict[str, int]),
        lr.Loop("worker", model=FunctionModel(lambda _: [call("charge"), call("fetch")]), tools=[charge, fetch]),
        lr.Loop("asker", model=FunctionModel(lambda _: call("ask_user", question="Why?")), tools=[tools.ask_user]),
        lr.ForeignLoop("coder", engine="vendor"),
        hustles=[lr.Hustle("title", model=model, instructions="Title it.")],
        engines={"vendor": Vendor()},
        workspace=lr.Workspace(home / "files", per_session=True),
        limits=lr.Limits(inline_record_bytes=4096, queued_inputs=1),
    )

    store = Store(home / "first.db")
    async with lr.open_runtime(rig, store=store) as runtime:
        parked = await runtime.session("parked")
        await parked.submit("Ask me.", loop="asker")
        await until(parked.gates)
        session = await runtime.session("story", history=HISTORY)
        await turns(session, model)
        await side_work(session, model)
        model.next += [call("charge")]
        store.holding = True
        await session.submit("Charge the card.")
        await until(lambda: not store.holding)

    async with lr.open_runtime(rig, store=home / "first.db") as runtime:
        await runtime.session("story")
        async with runtime.follow("story", (await runtime.status("story")).last_seq - 1) as events:
            await wait_for(events, lr.event.ToolCallStarted)
        second = as_after_a_kill(home / "first.db", home / "second.db")

    async with lr.open_runtime(rig, store=second) as runtime, trio.open_nursery() as nursery:
        session = await runtime.session("story")
        await session.wait_idle()
        model.next += [call("deploy", to="production"), ...]
        await session.submit("Deploy to production.", key="at a gate")
        await until(session.gates)
        await session.submit("Then tell me.", key="queued")
        async with session.subscribe() as events:
            await session.submit("Work.", key="unfinished", loop="worker")
            await wait_for(events, lr.event.ToolCallStarted, 2)
        nursery.start_soon(session.run_hustle, "title", "Never end.")
        await until(lambda: not model.next)
        nursery.cancel_scope.cancel()
        return as_after_a_kill(second, home / "third.db")


@lr.tool(approval=True)
async def refund(euros: int, ctx: lr.ToolContext) -> lr.Deferred:
    await ctx.submit("Follow up.", delay=FAR_OFF)
    return lr.Deferred(timeout=FAR_OFF)


async def support(session, model):
    model.next += [errors.ModelError("content filter", status=400)]
    refused = await session.submit(["Read this.", lr.Document(b"%PDF-", "application/pdf", name="bad.pdf")])
    await session.wait_idle()
    await refused.cancel()

    model.next += [call("start_agent", agent="billing", task="Too deep."), call("hand_off", agent="billing")]
    await (await session.submit("My bill is wrong.", delay=0.01)).reply()

    model.next += [call("refund", euros=500), "refunded"]
    ticket = await session.submit("Refund it.", key="refund")
    await until(session.gates)
    [gate] = session.gates()
    async with session.subscribe() as events:
        await session.answer(gate.id, "approve", by="ada", arguments={"euros": 50})
        await wait_for(events, lr.event.ToolCallDeferred)
    await session.complete(gate.call.id, "the bank has paid")
    await ticket.reply()


async def desk(home, path):
    """What version 2 added: "desk", which waits for a result and has mail, its "fork", and "suspect"."""
    model = Model()
    rig = lr.Rig(
        lr.Loop("triage", model=model, delegates=["billing"], handoffs=["billing"]),
        lr.Loop("billing", model=model, tools=[refund]),
        lr.Loop("worker", model=FunctionModel(lambda _: call("fetch")), tools=[fetch]),
        hooks=[SimpleNamespace(on_input=lambda message, ctx: message)],
        limits=lr.Limits(delegation_depth=1),
    )
    async with lr.open_runtime(rig, store=path) as runtime, lr.connect(path) as client:
        session = await runtime.session("desk")
        await support(session, model)
        model.next += ["They got a refund."]
        await session.compact()
        await runtime.fork("desk", id="fork")

        model.next += [call("refund", euros=7)]
        await session.submit("And the postage.", key="postage")
        await until(session.gates)
        [gate] = session.gates()
        async with session.subscribe() as events:
            await client.ref("desk").answer(gate.id, "approve")
            await wait_for(events, lr.event.ToolCallDeferred)
        await session.shutdown()
        with suppress(errors.NoOwnerError):
            await client.ref("desk").complete(gate.call.id, "the postage is paid")

        suspect = await runtime.session("suspect")
        async with suspect.subscribe() as events:
            await suspect.submit("Work.", loop="worker")
            await wait_for(events, lr.event.ToolCallStarted)
        path = as_after_a_kill(path, home / "crash0.db")

    for crash in range(1, rig.limits.crashes_per_step):
        async with lr.open_runtime(rig, store=path) as runtime:
            await runtime.session("suspect")
            await trio.sleep(0.5)
            path = as_after_a_kill(path, home / f"crash{crash}.db")
    return path


@lr.tool(approval=True)
async def ship(parcels: int = 1) -> lr.Deferred:
    return lr.Deferred(timeout=FAR_OFF)


async def moved(home, path):
    """What version 3 added: "moved", whose workspace is put back, whose wait is claimed, and which ends at a gate."""
    model = Model()
    rig = lr.Rig(
        lr.Loop("main", model=model, tools=[write, ship]),
        hooks=[SimpleNamespace(around_tool=lambda tool_call, run, ctx: run())],
        workspace=lr.Workspace(home / "moving"),
        limits=lr.Limits(hook_timeout=FAR_OFF),
    )
    async with lr.open_runtime(rig, store=path) as runtime:
        model.next += [call("write", text="first")]
        await runtime.ref("moved").ask("Write a note.")
    shutil.rmtree(home / "moving")
    async with lr.open_runtime(rig, store=path) as runtime:
        session = await runtime.session("moved")
        model.next += [call("ship"), call("ship")]
        await session.submit("Ship it twice.", key="ship")
        await until(session.gates)
        [gate] = session.gates()
        async with session.subscribe() as events:
            await session.answer(gate.id, "approve")
            await wait_for(events, lr.event.ToolCallDeferred)
        await session.complete(gate.call.id, "shipped")
        await until(session.gates)
    return path


async def team(path):
    """More of version 3: "team", which forgets a child and ends behind another, and a fork with a withdrawn input."""
    model, save = Model(), lr.tool(name="save", sequential=True)(trio.lowlevel.checkpoint)
    rig = lr.Rig(
        lr.Loop("lead", model=model, tools=[save], delegates=["clerk"]),
        lr.Loop("clerk", model=model, tools=[ship]),
        limits=lr.Limits(input_bytes=5000),
    )
    async with lr.open_runtime(rig, store=path) as runtime:
        session = await runtime.session("team")
        model.next += [call("start_agent", agent="clerk", task="Say hello."), "Hello.", "done", "A clerk said hello."]
        await session.ask("Have it say hello.")
        await session.compact()
        model.next += [errors.ModelError("content filter", status=400)]
        refused = await session.submit("Refused.")
        await session.wait_idle()
        await refused.cancel()
        await runtime.fork("team", id="team fork")
        model.next += [[call("start_agent", agent="clerk", task="Ship it."), call("save")], call("ship")]
        await session.submit("Ship, then save.", key="ship")
        await until(session.gates)
    return path


async def claims(home, path):
    """More of version 3: "claims", a workflow with a schedule. One turn has failed, and one is killed in a payment."""
    tries = []

    async def flaky() -> dict[str, int]:
        tries.append(1)
        if len(tries) in (1, 3):
            raise lr.ToolError("the bank is closed")
        return {"cents": 5}

    async def hang_up():
        raise errors.OutcomeUnknownError("the bank hung up")

    async def claim(input, ctx):
        if input == "retried":
            return await ctx.step("check", flaky)
        if input == "unknown":
            return await ctx.step("pay", hang_up)
        await ctx.step("quote", flaky, idempotent=True, retries=1)
        await ctx.set_values(stage="approval")
        await ctx.ask("read", "clerk", "Read it.")
        await ctx.approval("adjuster", "Pay?", arguments={"cents": 5})
        with trio.move_on_after(0.05):
            await ctx.receive("objection")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.sleep, "reminder", FAR_OFF)
            return await ctx.step("pay", trio.sleep_forever)

    loops = lr.Workflow("claim", claim, delegates=["clerk"]), lr.Loop("clerk", model=Model())
    async with lr.open_runtime(lr.Rig(*loops), store=path) as runtime:
        session = await runtime.session("claims")
        retried, unknown = [await session.submit(text, key=text) for text in ("retried", "unknown")]
        await session.complete((await runtime.read_outcome("claims", unknown.id, wait=60)).step_ids[0], "paid")
        await retried.retry()
        await retried.reply()
        await session.set_values(tenant="acme")
        async with session.subscribe() as events:
            await session.submit("killed", key="killed")
            await until(session.gates)
            await session.schedule("often", "tick", cron="* * * * * *")
            await wait_for(events, lr.event.ScheduleFired, 2)
            await session.unschedule("often")
            await session.schedule("leap", "tick", cron="0 0 29 2 *", tz="Europe/Berlin")
            await unknown.retry()
            await session.answer(session.gates()[0].id, "approve", by="ada")
            await wait_for(events, lr.event.StepStarted, 3)
        return as_after_a_kill(path, home / "claims.db")


async def deployed(path):
    """More of version 3: "deployed", which has dismissed trouble and a fallback's tokens, and ends with a held call."""

    async def overloaded(request, emit):
        await emit(lr.Usage(7, cache_write_tokens=3))
        raise errors.ModelError("overloaded", status=503, retryable=True)

    model = Model()
    both = Fallback(SimpleNamespace(respond=overloaded, name="acme-0"), model)
    send = Tool(name="send", description="Send.", schema={"type": "object"}, run=None, approval=True)
    rig = lr.Rig(lr.Loop("old", model=both, tools=[ship, send]), name="post", limits=lr.Limits(model_retries=0))
    async with lr.open_runtime(rig, store=path) as runtime:
        session = await runtime.session("deployed")
        model.next += [errors.ModelError("no credit", status=402)] * 2 + [[call("ship"), call("send")]]
        failed, *_ = [await session.submit(text) for text in ("Fail.", "Fail again.", "Ship and send.")]
        await until(lambda: len(session.gates()) == 2)
        assert await session.dismiss(failed.id)
    async with lr.open_runtime(lr.Rig(lr.Loop("new", model=model), name="post"), store=path) as runtime:
        async with runtime.ref("deployed").subscribe() as events:
            session = await runtime.session("deployed")
            await wait_for(events, lr.event.WorkHeld, 2)
            await session.answer(session.gates()[1].id, "deny")
            await wait_for(events, lr.event.ToolCallCompleted)
    return path


async def report(path):
    """More of version 3: "report", whose turn ends with a tool's result that is too long to show."""

    @lr.tool(ends_turn=True)
    async def figures() -> str:
        return " ".join(map(str, range(100)))

    loop = lr.Loop("main", model=FunctionModel(lambda _: call("figures")), tools=[figures])
    async with lr.open_runtime(
        lr.Rig(loop, name="reports", limits=lr.Limits(tool_result_bytes=150)), store=path
    ) as runtime:
        await runtime.ref("report").ask("Give me the figures.")
    return path


async def everything(home):
    path = await team(await moved(home, await desk(home, await story(home))))
    return await report(await deployed(await claims(home, path)))


def legible(blob):
    with suppress(UnicodeDecodeError):
        if (text := bytes.fromhex(blob[1]).decode("ascii")).isprintable():
            return "CAST('{}' AS BLOB)".format(text.replace("'", "''"))
    return blob[0]


def main(target):
    with tempfile.TemporaryDirectory() as home, mock.patch("socket.gethostname", return_value="example"):
        with closing(sqlite3.connect(trio.run(everything, Path(home)))) as db:
            lines = [re.sub(r"X'([0-9A-F]*)'", legible, line) for line in db.iterdump()]
    header = ["-- Written by make.py. Never edit it.", "PRAGMA journal_mode = WAL;"]
    Path(target).write_text("\n".join([*header, *lines, ""]), encoding="ascii")


if __name__ == "__main__":
    main(*sys.argv[1:])
