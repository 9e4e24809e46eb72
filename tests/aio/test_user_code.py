"""The user's code runs on asyncio, and ours on Trio, whichever calls which."""

import asyncio
import contextvars
import gc
import sys
import threading
import uuid
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import attrs
import pydantic
import pytest
import trio
import trio.lowlevel

import looprig_trio as lr
from aio.loops import on_asyncio, running, uses_asyncio
from looprig_trio import aio, models
from looprig_trio.foreign import AcpEngine
from looprig_trio.protocols.bridge import runs_on_trio
from looprig_trio.serve import create_app
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Files, Request, Requirement, command
from provider_server import Says, provider_server
from support import Script, call, results

MCP_SERVER = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    answers = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "peer", "version": "1"}},
        "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "pong"}]},
    }
    if "id" in asked:
        known = asked["method"] in answers
        said = {"result": answers[asked["method"]]} if known else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}), flush=True)
"""


async def texts(session):
    return [result.text for result in await results(session)]


@on_asyncio
async def test_every_part_of_a_rig_runs_on_asyncio(store):
    async def prepare(what: str):
        return await uses_asyncio(Request(requirements=[Requirement(kind="k", match=what, description="d")]))

    @lr.tool(prepare=prepare)
    async def look(what: str, ctx: lr.ToolContext):
        return await uses_asyncio(f"{what} {ctx.deps} {ctx.context} {ctx.session_id} {ctx.loop} {ctx.grants}")

    class Kit:
        async def tools(self, ctx):
            return await uses_asyncio([look])

        async def instructions(self, ctx):
            return await uses_asyncio("of the kit")

    script = Script(lambda _: uses_asyncio(call("look", what="x")))
    loop = lr.Loop("a", model=script, tools=[Kit()], instructions=uses_asyncio)
    async with running(lr.Rig(loop, access=lambda _: uses_asyncio("allow")), store, deps=uses_asyncio) as session:
        assert (await session.ask("go", context=7)).text == "done"
        assert await texts(session) == ["x s 7 s a ()"]
    assert script.requests[0].instructions == "s\n\nof the kit"


@on_asyncio
async def test_plain_functions_run_in_threads_and_a_coroutine_that_one_returns_on_asyncio():
    @lr.tool
    def plain(ctx: lr.ToolContext):
        ctx.progress("from a thread")
        return threading.current_thread() is threading.main_thread()

    @lr.tool
    def decorated():
        return uses_asyncio("awaited")

    @lr.tool
    @runs_on_trio
    async def marked():
        await trio.lowlevel.checkpoint()
        return "on Trio"

    script = Script([call("plain"), call("decorated"), call("marked")])
    async with running(lr.Loop("a", model=script, tools=[plain, decorated, marked])) as session:
        await session.ask("go")
        assert await texts(session) == ["false", "awaited", "on Trio"]


@on_asyncio
async def test_only_the_mark_says_where_a_function_runs():
    @lr.tool
    async def inner():
        return await uses_asyncio("on asyncio")

    inner.function.__module__ = "looprig_trio.tools"
    rebuilt = lr.protocols.Tool(name="rebuilt", description="", schema=inner.schema, run=inner.run)
    async with running(lr.Loop("a", model=Script([call("inner"), call("rebuilt")]), tools=[inner, rebuilt])) as session:
        await session.ask("go")
        assert await texts(session) == ["on asyncio", "on asyncio"]


@on_asyncio
async def test_a_tool_that_counts_its_own_calls_runs_on_asyncio():
    class Counted:
        calls = 0

        async def __call__(self, arguments, ctx):
            self.calls += 1
            return await uses_asyncio(f"call {self.calls}")

    counted = lr.protocols.Tool(name="counted", description="", schema={"type": "object"}, run=Counted())
    async with running(lr.Loop("a", model=Script(call("counted")), tools=[counted])) as session:
        await session.ask("go")
        assert await texts(session) == ["call 1"]


@on_asyncio
async def test_all_of_ctx_works():
    log = []

    @asynccontextmanager
    async def pool():
        opener = asyncio.current_task()
        yield await uses_asyncio("pool")
        log.append(await uses_asyncio(asyncio.current_task() is opener))

    async def finalize(outcome):
        log.append(await uses_asyncio(outcome.output))

    @lr.tool
    async def work(ctx: lr.ToolContext):
        await ctx.progress("one")
        await asyncio.to_thread(ctx.progress, "two")
        deadline = asyncio.get_running_loop().time() + 60
        title = await ctx.run_hustle("title", "x", validate=uses_asyncio, finalize=finalize, deadline=deadline)
        found = [title, await ctx.resource("pool", pool), await ctx.run_in_thread(lambda: 3)]
        ctx.progress("three")
        return found

    hustle = lr.Hustle("title", model=FunctionModel(lambda _: uses_asyncio("T")), instructions="")
    rig = lr.Rig(lr.Loop("a", model=Script(call("work")), tools=[work]), hustles=[hustle])
    async with running(rig) as session, session.subscribe() as events:
        await session.ask("go")
        assert (await texts(session))[0].replace(" ", "") == '["T","pool",3]'
        assert await session.resource("pool", pool) == "pool"
        await session.shutdown()
        shown = [event.text async for event in events if isinstance(event, lr.event.ToolProgress)]
    assert shown == ["one", "two", "three"]
    assert log == ["T", True]


@on_asyncio
async def test_a_resource_whose_task_group_fails_is_reported_and_opened_again():
    fail, opened = asyncio.Event(), []

    async def crash():
        await fail.wait()
        fail.clear()
        raise OSError("lost")

    @asynccontextmanager
    async def connection():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(crash())
            opened.append(task)
            yield len(opened)
            task.cancel()

    async with running(lr.Loop("a", model=Script())) as session:
        assert await session.resource("c", connection) == 1
        fail.set()
        await asyncio.sleep(0.05)
        assert await session.resource("c", connection) == 2
        with pytest.raises(lr.errors.SessionError) as caught:
            await session.shutdown()
        assert str(lr.errors.find(caught.value, OSError)) == "lost"


@on_asyncio
async def test_a_managed_model_is_entered_once_and_its_deltas_arrive_in_order():
    log, words = [], [f"{number} " for number in range(3000)]

    class Streaming:
        async def __aenter__(self):
            log.append(await uses_asyncio("open"))

        async def __aexit__(self, *error):
            log.append(await uses_asyncio("closed"))

        async def respond(self, request, emit):
            for word in words:
                await emit(word)
            return lr.ModelResponse("".join(words))

    model, seen = Streaming(), []
    async with running(lr.Rig(lr.Loop("a", model=model), lr.Loop("b", model=model))) as session:
        async with session.subscribe() as events:
            await session.submit("go")
            async for event in events:
                if isinstance(event, lr.event.TokenDelta):
                    seen.append(event.text)
                elif isinstance(event, lr.event.TurnDone):
                    break
    assert seen == words
    assert log == ["open", "closed"]


@on_asyncio
async def test_jobs_get_the_variables_of_the_runtime_and_not_of_a_caller():
    variable = contextvars.ContextVar("variable")
    variable.set("runtime")
    async with running(lr.Loop("a", model=FunctionModel(lambda _: variable.get()))) as session:
        variable.set("caller")
        assert (await session.ask("go")).text == "runtime"


@on_asyncio
async def test_hooks_run_on_asyncio_and_their_variables_reach_what_they_call():
    variable = contextvars.ContextVar("variable")

    class Hook:
        async def on_input(self, message, ctx):
            return await uses_asyncio(lr.UserMessage(f"{message.text} {ctx.session_id}"))

        async def around_model(self, request, call, ctx):
            async with asyncio.timeout(30):
                return await call(request)

        async def around_tool(self, tool_call, run, ctx):
            variable.set(ctx.session_id)
            try:
                async with asyncio.timeout(0.01 if tool_call.name == "hang" else 30):
                    return await run()
            except TimeoutError:
                return lr.ToolResult(tool_call.id, "too slow")

    @lr.tool
    async def read():
        return await uses_asyncio(variable.get())

    @lr.tool
    async def hang():
        await asyncio.Event().wait()

    loop = lr.Loop("a", model=Script([call("read"), call("hang")]), tools=[read, hang])
    async with running(lr.Rig(loop, hooks=[Hook()])) as session:
        await session.ask("go")
        assert (await session.history())[0].text == "go s"
        read_result, cut_off = await texts(session)
        assert (read_result, cut_off[:15], cut_off[-8:]) == ("s", "Outcome unknown", "too slow")


@on_asyncio
async def test_a_tool_defers_through_a_hook_and_submits_to_its_session():
    calls, tickets = asyncio.Queue(), []

    class Hook:
        async def around_tool(self, tool_call, run, ctx):
            result = await asyncio.create_task(run())
            return lr.ToolResult(result.call_id, await uses_asyncio(result.text.upper()))

    @lr.tool
    async def order(ctx: lr.ToolContext):
        tickets.append(await ctx.submit("and then"))
        calls.put_nowait(ctx.call_id)
        return lr.Deferred()

    async with running(lr.Rig(lr.Loop("a", model=Script(call("order")), tools=[order]), hooks=[Hook()])) as session:
        await session.submit("go")
        await session.complete(await calls.get(), "shipped")
        assert (await tickets[0].reply()).text == "done"
        assert await texts(session) == ["SHIPPED"]


@on_asyncio
async def test_our_engine_and_the_http_service_stay_on_trio(tmp_path, caplog):
    agent = [sys.executable, Path(__file__).parents[1] / "foreign" / "agent.py"]
    engine = AcpEngine(agent, env={"AGENT_HOME": str(tmp_path)})
    rig = lr.Rig(lr.ForeignLoop("coder", engine="acp"), engines={"acp": engine})
    async with aio.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        service = create_app(runtime, authorize=lambda _: None).state.service
        assert (await runtime.ref("s").ask("say hi")).text == "hi"
        assert not service.closed.is_set()
    assert (service.closed.is_set(), [each for each in caplog.records if each.exc_info]) == (True, [])


@on_asyncio
async def test_an_engine_and_a_background_task_run_on_asyncio():
    ran = asyncio.Event()

    class Engine:
        async def prompt(self, turn, emit):
            await turn.sending("theirs")
            await emit("x")
            return lr.ModelResponse(await uses_asyncio(turn.message.text))

    async def background():
        (await uses_asyncio(ran)).set()

    rig = lr.Rig(lr.ForeignLoop("a", engine="mine"), engines={"mine": Engine()})
    async with aio.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        assert (await runtime.ref("s").ask("echo")).text == "echo"
        runtime.start_task(background)
        await asyncio.wait_for(ran.wait(), 30)


class Wrapper:
    def __init__(self, inner):
        self.inner, self.heard = inner, []

    async def respond(self, request, emit):
        async def listen(delta):
            self.heard.append(await uses_asyncio(delta))
            await emit(delta)

        async with self.inner if hasattr(self.inner, "__aenter__") else nullcontext():
            return await self.inner.respond(request, listen)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper])
@on_asyncio
async def test_the_members_of_a_fallback_run_on_asyncio(wrap):
    async def fail(request):
        raise await uses_asyncio(lr.errors.ModelError("down", retryable=True, status=503))

    model = wrap(models.Fallback(FunctionModel(fail), FunctionModel(lambda _: uses_asyncio("second"))))
    async with running(lr.Loop("a", model=model)) as session:
        assert (await session.ask("go")).text == "second"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_our_adapters_work_as_they_are_and_inside_an_asyncio_model(provider):
    async def converse(server):
        wrapper = Wrapper(server.model(provider))
        for model in wrapper.inner, wrapper:
            async with running(lr.Loop("a", model=model)) as session:
                assert (await session.ask("go")).text == "Hello there"
        assert "".join(delta for delta in wrapper.heard if isinstance(delta, str)) == "Hello there"
        with pytest.raises(RuntimeError, match=r"inside lr\.aio\.open_runtime"):
            await wrapper.inner.respond(None, None)

    async with provider_server(Says("Hello there"), Says("Hello there")) as server:
        await trio.to_thread.run_sync(asyncio.run, converse(server))


@pytest.mark.parametrize("wrapped", [False, True])
def test_our_tools_work_as_they_are_and_inside_asyncio_tools(wrapped, tmp_path):
    (tmp_path / "note").write_text("needle")

    def audited(tool):
        async def run(arguments, ctx):
            return await uses_asyncio(await tool.run(arguments, ctx))

        return attrs.evolve(tool, run=run)

    class Audited:
        async def tools(self, ctx):
            return [audited(tool) for tool in await server.tools(ctx)]

    async def main():
        script = Script(
            [
                call("read_file", path="note"),
                call("search_files", pattern="need"),
                call("run_command", argv=["echo", "ran"]),
                call("ping"),
            ]
        )
        tools = [*map(audited, ours), Audited()] if wrapped else [*ours, server]
        async with running(lr.Rig(lr.Loop("a", model=script, tools=tools), access=lambda _: "allow")) as session:
            await session.ask("go")
            return await texts(session)

    server = lr.tools.McpServer("peer", command=[sys.executable, "-c", MCP_SERVER], policy=True)
    ours = [*Files(tmp_path).all, command(cwd=tmp_path)]
    for expected, text in zip(["needle", "needle", "ran", "pong"], asyncio.run(main()), strict=True):
        assert expected in text


@on_asyncio
async def test_bad_options_are_refused_as_on_trio():
    rig = lr.Rig(lr.Loop("a", model=Script()))
    for given, options in (rig.loops[0], {}), (rig, {"deps": lambda: None}), (rig, {"deps": 3}):
        with pytest.raises(lr.errors.DefinitionError):
            async with aio.open_runtime(given, store=lr.MemoryStore(), **options):
                pass


@pytest.mark.parametrize("plain", [False, True])
@on_asyncio
async def test_a_value_that_is_drawn_serves_prepare_the_gate_and_the_run(plain):
    class Payment(pydantic.BaseModel):
        note: Annotated[str, pydantic.AfterValidator(lambda note: f"{note} {uuid.uuid4()}")]
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    async def prepare(payment: Payment):
        return await uses_asyncio(Request(summary=str(payment.id)))

    def pay_in_thread(payment: Payment):
        return f"{payment.id} {payment.note}"

    async def pay(payment: Payment):
        return await uses_asyncio(pay_in_thread(payment))

    tool = lr.tool(name="pay", approval=True, prepare=prepare)(pay_in_thread if plain else pay)
    model = Script(call("pay", payment={"note": "rent"}), "Done.")
    async with running(lr.Loop("main", model=model, tools=[tool])) as session, session.subscribe() as events:
        ticket = await session.submit("Pay.")
        async for event in events:
            if isinstance(event, lr.event.GateOpened):
                break
        gc.collect()
        await session.answer(event.gate.id, "approve")
        await ticket.reply()
        assert await texts(session) == [f"{event.gate.summary} {event.gate.arguments['payment']['note']}"]


@on_asyncio
async def test_the_log_names_the_model_that_a_fallback_gave_up(caplog):
    class Down:
        name = "first-choice"

        async def respond(self, request, emit):
            raise lr.errors.ModelError("down", status=503)

    async with running(lr.Loop("main", model=models.Fallback(Down(), Script("Here.")))) as session:
        await session.ask("Hello?")
    assert "the model 'first-choice' failed with HTTP 503" in caplog.text
