"""Trio's conventions, and the rule that every wait for user code has a name and a deadline."""

import asyncio
import gc
import importlib
import inspect
import pkgutil
import signal
import sys
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import attrs
import pytest
import trio
import trio.testing

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.protocols import Tool
from looprig_trio.serve import PageTools
from looprig_trio.testing import FunctionModel
from support import Script, call, journal, results, running


def async_methods(kind):
    return {name for name, member in inspect.getmembers(kind, inspect.iscoroutinefunction) if name[0] != "_"}


@asynccontextmanager
async def nothing():
    yield


async def check_each(kind, target, arguments):
    """A method is tried as it would be polled: when it has nothing to wait for."""
    for name in sorted(async_methods(kind), key=lambda name: name in ("shutdown", "delete", "delete_session")):
        method = partial(getattr(target, name), *arguments.get(name, ()))
        method = partial(method, cron="0 0 1 1 *") if name == "schedule" else method
        with trio.CancelScope() as cancelled:
            cancelled.cancel()
            await method()
        assert cancelled.cancelled_caught, f"{kind.__name__}.{name} ignores cancellation"
        with trio.testing.assert_checkpoints():
            await method()


async def test_every_public_async_method_is_a_checkpoint(tmp_path):
    ids = {}

    @lr.tool(approval=True)
    async def probe(ctx: lr.ToolContext) -> lr.Deferred:
        ids["call"] = ctx.call_id
        arguments = {"resource": ("r", nothing), "run_hustle": ("h", "x"), "run_in_thread": (int,), "submit": ("x",)}
        durable = {"step", "sleep", "approval", "receive", "ask"}  # tests/durable has them
        others = {name: getattr(lr.ToolContext, name) for name in async_methods(lr.ToolContext) - durable}
        await check_each(type("ToolContext", (), others), ctx, arguments)
        ids["checked"] = True
        return lr.Deferred()

    model = Script(call("probe"), errors.ModelError())
    hustle = lr.Hustle("h", model=Script(), instructions="")
    rig = lr.Rig(
        lr.Loop("main", model=model, tools=[probe]),
        hustles=[hustle],
        workspace=lr.Workspace(tmp_path, per_session=True),
    )
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        async with session.subscribe() as events:
            await session.submit("go")
            async for each in events:
                if isinstance(each, event.GateOpened):
                    await session.answer(gate_id := each.gate.id, "approve")
                if isinstance(each, event.ToolCallDeferred | event.ToolCallCompleted):
                    break
        assert ids.get("checked")
        await session.complete(ids["call"], "x")
        await session.wait_idle()

        for submitter in session, runtime.ref("s"):
            model.replies.append(errors.ModelError())
            ticket = await submitter.submit("x")
            await session.wait_idle()
            assert async_methods(lr.Ticket) == {"retry", "reply", "cancel"}
            for method in ticket.retry, ticket.reply, ticket.reply, ticket.cancel:
                with trio.testing.assert_checkpoints():
                    await method()

        arguments = {
            **dict.fromkeys(["ask", "submit"], ("x",)),
            "answer": (gate_id, "approve"),
            "complete": (ids["call"], "x"),
            "schedule": ("job", "x"),
            "unschedule": ("job",),
            "dismiss": ("nothing",),
            "resource": ("r", nothing),
            "run_hustle": ("h", "x"),
        }

        class Idle:
            """A rewind needs that."""

            def __getattr__(self, name):
                return getattr(session, name)

            async def rewind(self):
                await session.wait_idle()
                with trio.testing.assert_checkpoints():
                    await session.rewind(session.checkpoints()[0])

        await check_each(lr.Session, Idle(), arguments)
        await check_each(lr.SessionRef, Deletes(runtime), arguments)
        await (await runtime.session("gone")).shutdown()
        await runtime.session("s")
        by_id = dict.fromkeys(["session", "live_session", "status", "read_events", "fork", "verify"], ("s",))
        others = {"delete_session": ("gone",), "check": (rig,), "read_outcome": ("s", ticket.id)}
        others["delete_if_unchanged"] = (attrs.evolve(await runtime.status("s"), last_seq=1),)
        waits = {name for name in async_methods(lr.Runtime) if name.startswith("wait_")}
        polled = type("Runtime", (), {name: getattr(lr.Runtime, name) for name in async_methods(lr.Runtime) - waits})
        await check_each(polled, runtime, by_id | others)

        async with runtime.follow("s") as followed, runtime.ref("s").subscribe(after=0) as subscribed:
            for events in followed, followed, subscribed, subscribed:
                with trio.testing.assert_checkpoints():
                    await anext(events)


class Deletes:
    """A ref whose `shutdown` still finds the session that `delete` has removed."""

    def __init__(self, runtime):
        self._runtime = runtime

    def __getattr__(self, name):
        return getattr(self._runtime.ref("s"), name)

    async def delete(self):
        await self._runtime.session("other")
        with trio.testing.assert_checkpoints():
            await self._runtime.ref("other").delete()


async def test_a_memory_store_and_the_plain_models_are_checkpoints_too():
    store = lr.MemoryStore()
    lease, summary = await store.acquire("s", "me", 10), lr.protocols.Summary("idle", None, b"")
    await store.append(lease, 0, [b"1"], summary)
    calls = {
        "acquire": ("t", "me", 10),
        "renew": ([lease], 10),
        "append": (lease, 1, [b"2"], summary),
        "read": ("s", 0, 1),
        "describe": ("s",),
        "describe_with_entries": ("s",),
        "put_blobs": (lease, {}),
        "get_blob": ("s", "x"),
        "post": ("s", "id", b""),
        "read_inbox": ("s", 0, 1),
        "clear_inbox": (lease, 1),
        "find_mail": ("me",),
        "tips": (["s"],),
        "put_snapshot": (lease, 1, b""),
        "get_snapshot": ("s",),
        "note_setback": ("s", None),
        "delete": (lease,),
        "release": (lease,),
        "find_sessions": (lr.protocols.Query(limit=1),),
        "unfinished_rigs": (),
        "open": (),
        "close": (),
    }
    assert async_methods(lr.MemoryStore) == {*calls, "list_sessions"}
    model, request = FunctionModel(lambda _: call("x")), lr.ModelRequest(messages=[])
    others = [
        partial(store.list_sessions, after="", limit=1),
        partial(lr.models.Fallback(model).respond, request, None),
        partial(lr.models.Limited(model).respond, request, None),
        partial(PageTools("pick").tools, SimpleNamespace(values={})),
    ]
    for method in *others, *[partial(getattr(store, name), *arguments) for name, arguments in calls.items()]:
        with trio.testing.assert_checkpoints():
            await method()


def test_the_walk_leaves_out_no_public_class():
    """The others each do I/O in every call, or are protocols, or run on asyncio."""
    found = set()
    for module in pkgutil.walk_packages(lr.__path__, "looprig_trio."):
        if "._" not in module.name and module.name.split(".")[1] not in ("aio", "protocols"):
            imported = importlib.import_module(module.name)
            found |= {getattr(imported, name) for name in getattr(imported, "__all__", ()) if name[0].isupper()}
    found |= {getattr(lr, name) for name in lr.__all__ if name[0].isupper()}
    walked = {
        "Client",
        "Runtime",
        "Session",
        "SessionRef",
        "Ticket",
        "ToolContext",
        "MemoryStore",
        "FunctionModel",
        "Fallback",
        "Limited",
        "PageTools",
    }
    do_io = {"OpenAIModel", "OpenAIResponsesModel", "AnthropicModel", "McpServer", "AcpEngine"}
    others = {"Model", "Source", "FaultyStore", "Misbehaviour"}
    assert {
        kind.__name__ for kind in found if isinstance(kind, type) and async_methods(kind)
    } <= walked | do_io | others


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # as Ctrl-C may leave one in any program
def test_ctrl_c_at_any_line_of_the_runtime_ends_the_program():
    """A tracer plays the signal handler: in protected code it defers to the main task, as Trio's own does."""
    rig = lr.Rig(
        lr.Loop(
            "main",
            model=FunctionModel(lambda r: call("x") if len(r.messages) == 1 else "done"),
            tools=[lr.tool(name="x")(trio.lowlevel.checkpoint)],
        )
    )
    ours, lines = str(lr.__path__[0]), []

    async def main(at):
        def trace(frame, what, _):
            if not frame.f_code.co_filename.startswith(ours):
                return None
            if what == "line" and (where := (frame.f_code, frame.f_lineno)) not in seen:
                seen.add(where)
                if len(seen) == at:
                    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
            return trace

        seen, before = set(), sys.gettrace()
        async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            sys.settrace(trace)
            try:
                session = await runtime.session("s")
                await session.ask("go")
                await session.shutdown()
                await runtime.ref("s").ask("again")
            finally:
                sys.settrace(before)
        lines.append(len(seen))

    trio.run(main, 0, clock=trio.testing.MockClock(autojump_threshold=0))
    for at in range(1, lines[0] - 100, 7):
        with pytest.raises(KeyboardInterrupt):
            trio.run(main, at, clock=trio.testing.MockClock(autojump_threshold=0))
    gc.collect()


async def wedge(*_):
    with trio.CancelScope(shield=True):
        await trio.sleep(100)


async def test_deps_that_ignore_cancellation_fail_in_time_and_are_named(autojump_clock, caplog):
    rig, store = lr.Rig(lr.Loop("m", model=Script()), limits=lr.Limits(deps_timeout=2)), lr.MemoryStore()
    async with lr.open_runtime(rig, store=store, deps=wedge) as runtime:
        with pytest.raises(errors.ResourceError, match="deps_timeout"):
            await runtime.session("s")
        async with running(rig, store):  # the lease is free
            assert trio.current_time() == 2
    assert "resource 'deps' of session 's'" in caplog.text


@pytest.mark.parametrize("slow", ["__aenter__", "__aexit__"])
async def test_a_model_opens_and_closes_under_a_deadline(slow, autojump_clock, caplog):
    async def quick(*_):
        pass

    methods = {"__aenter__": quick, "__aexit__": quick, slow: lambda *_: trio.sleep_forever()}
    model = type("Managed", (Script,), methods)()
    refusal = pytest.raises(errors.ResourceError, match="model of loop m") if slow == "__aenter__" else nullcontext()
    with refusal:
        async with lr.open_runtime(
            lr.Rig(lr.Loop("m", model=lr.models.Fallback(Script(), model))), store=lr.MemoryStore()
        ):
            pass
    assert trio.current_time() == (60 if slow == "__aenter__" else 3.5)
    assert slow == "__aenter__" or "waiting for: model of 'loop m" in caplog.text


async def test_instructions_have_a_deadline(autojump_clock):
    async with running(lr.Loop("m", model=Script(), instructions=lambda _: trio.sleep_forever())) as session:
        with pytest.raises(errors.TurnFailedError, match="prepare_timeout"):
            await session.ask("go")


@pytest.mark.parametrize(("seconds", "overlaps"), [(1.5, False), (3.3, False), (3.4, True)])
async def test_a_resource_is_not_closed_under_a_later_one_unless_that_is_reported(seconds, overlaps, autojump_clock):
    closed = []

    @asynccontextmanager
    async def hold(name, seconds):
        yield
        await trio.sleep(seconds)
        closed.append(name)

    async with running(lr.Loop("m", model=Script())) as session:
        for name, takes in ("cache", 0), ("db", 0), ("writer", seconds):
            await session.resource(name, partial(hold, name, takes))
        with (
            pytest.raises(errors.SessionError, match="'writer' was still closing when 'db'")
            if overlaps
            else nullcontext()
        ):
            await session.shutdown()
    assert closed == (["db", "cache", "writer"] if overlaps else ["writer", "db", "cache"])


async def test_the_stop_records_which_call_each_step_waited_for(autojump_clock):
    @lr.tool
    async def work(seconds: int) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)

    store, model = lr.MemoryStore(), Script([call("work", seconds=3), call("work", seconds=50)])
    async with running(lr.Loop("m", model=model, tools=[work]), store) as session:
        id = (await session.submit("go")).id
        await trio.sleep(1)
        with pytest.raises(errors.SessionError):
            await session.shutdown()
    [drain] = [step for step in (await journal(store))[-1].steps if step.waited_for]
    assert [(each.id, each.duration, each.finished) for each in drain.waited_for] == [
        (f"{id}-2", 6, False),
        (f"{id}-1", 2, True),
    ]


async def test_a_loop_that_crashes_while_stopping_says_so_in_its_answer(autojump_clock):
    @lr.tool
    async def legacy() -> None:
        try:
            await trio.sleep_forever()
        finally:
            raise asyncio.CancelledError

    async with running(lr.Loop("m", model=Script(call("legacy")), tools=[legacy])) as session:
        await session.submit("go")
        await trio.sleep(1)
        with pytest.raises(errors.SessionError):
            await session.shutdown()
        [(step, error)] = [(step.name, step.error) for step in session.shutdown_report.steps if step.errors]
        assert (step, type(error), error.loop_id) == ("loop_drain", errors.LoopTerminatedError, "m")


async def test_a_report_to_a_crashed_parent_leaves_the_session_able_to_idle(autojump_clock):
    async def legacy() -> None:
        raise asyncio.CancelledError

    async def slow(request):
        await trio.sleep(5)
        return "leaf done"

    lead = lr.Loop("lead", model=Script(call("start_agent", agent="mid", task="x")), delegates=["mid"])
    model = Script(call("start_agent", agent="leaf", task="y", wait=False), call("legacy"))
    mid = lr.Loop("mid", model=model, delegates=["leaf"], tools=[lr.tool(legacy)])
    async with running(lr.Rig(lead, mid, lr.Loop("leaf", model=FunctionModel(slow)))) as session:
        await session.ask("go")
        await session.wait_idle()
        assert (trio.current_time(), await session.interrupt()) == (5, False)


@pytest.mark.parametrize("fan_out", [1, 3])
async def test_a_chain_of_reports_ends_with_a_typed_refusal(fan_out, autojump_clock):
    def lead(request):
        again = [call("start_agent", agent="worker", task="check", wait=False)] * fan_out
        return again if request.messages[-1].role == "user" else "asked"

    async def worker(request):
        await trio.sleep(1)
        return "look again"

    loops = (
        lr.Loop("lead", model=FunctionModel(lead), delegates=["worker"]),
        lr.Loop("worker", model=FunctionModel(worker)),
    )
    store = lr.MemoryStore()
    async with running(lr.Rig(*loops, limits=lr.Limits(follow_ups=6)), store) as session:
        await session.ask("go")
        await session.wait_idle()
    events = await journal(store)
    assert sum(isinstance(each, event.DelegationRequested) for each in events) == fan_out + 6
    assert {each.kind for each in events if isinstance(each, event.DelegationRefused)} == {"loop_quota_exceeded"}


@pytest.mark.parametrize("order", [["write", "child"], ["child", "write"]])
async def test_no_delegation_runs_beside_a_sequential_call(order, autojump_clock):
    happened = []

    async def act(name):
        happened.append(name)
        await trio.sleep(1)
        happened.append(name)
        return "done"

    write = lr.tool(name="write", sequential=True)(partial(act, name="write"))
    calls = {"write": call("write"), "child": call("start_agent", agent="child", task="x")}
    lead = lr.Loop("lead", model=Script([calls[name] for name in order]), tools=[write], delegates=["child"])
    async with running(lr.Rig(lead, lr.Loop("child", model=FunctionModel(lambda _: act("child"))))) as session:
        await session.ask("go")
    assert happened == [order[0]] * 2 + [order[1]] * 2


async def test_each_steering_input_is_served_under_its_own_context(autojump_clock):
    served = []

    @lr.tool
    async def serve(asked: str, ctx: lr.ToolContext) -> None:
        served.append((asked, ctx.context))
        await trio.sleep(1)

    model = FunctionModel(lambda r: call("serve", asked=r.messages[-1].text) if r.messages[-1].role == "user" else "ok")
    async with running(lr.Loop("m", model=model, tools=[serve])) as session:
        await session.submit("alice", context="alice")
        await trio.sleep(0.5)
        for name in "bob", "carol":
            await session.submit(name, context=name, steer=True)
        await trio.sleep(2)
        await session.ask("no context", steer=True)
    assert served == [("alice", "alice"), ("bob", "bob"), ("carol", "carol"), ("no context", "carol")]


async def test_a_failed_attempt_costs_tokens_and_adds_nothing_to_the_context(autojump_clock):
    class Flaky:
        asked = []  # noqa: RUF012

        async def respond(self, request, emit):
            self.asked.append(request.loop)
            await emit(lr.Usage(450, 0))
            if len(self.asked) == 1:
                raise errors.ModelError(retryable=True)
            return lr.ModelResponse("answer", usage=lr.Usage(450, 1))

    async with running(lr.Loop("m", model=Flaky(), compact=1000)) as session:
        assert [(await session.ask("go")).usage.total_tokens for _ in range(2)] == [901, 451]
    assert Flaky.asked == ["m"] * 3


async def test_a_question_opens_a_gate_without_approval(autojump_clock):
    async def run(arguments, ctx):
        return ctx.answer

    ask = Tool(name="ask", description="", schema={"type": "object"}, run=run, question=True)
    async with running(lr.Loop("m", model=Script(call("ask")), tools=[ask])) as session:
        await session.submit("go")
        await trio.sleep(1)
        await session.answer(session.gates()[0].id, "approve", text="blue")
        await session.wait_idle()
        assert [result.text for result in await results(session)] == ["blue"]


async def test_asyncio_code_under_trio_gets_an_error_that_says_what_to_do():
    @lr.tool
    async def legacy() -> None:
        await asyncio.sleep(1)

    async with running(lr.Loop("m", model=Script(call("legacy")), tools=[legacy])) as session:
        await session.ask("go")
        assert "lr.aio.open_runtime" in (await results(session))[0].text


async def test_an_instrument_that_raises_is_logged_and_harms_nothing(caplog):
    class Broken:
        def __getattr__(self, name):
            return lambda *_: 1 / 0

    class Counting(lr.protocols.Instrument):
        commits = 0

        def committed(self, session_id, events, duration):
            self.commits += 1

    counting = Counting()
    async with running(lr.Loop("m", model=Script()), instruments=[Broken(), counting]) as session:
        assert (await session.ask("go")).text == "done"
    assert (counting.commits, "ZeroDivisionError" in caplog.text) == (4, True)


async def test_a_plain_wrapper_around_an_async_function_is_a_tool_too():
    async def inner():
        return "done"

    async with running(lr.Loop("m", model=Script(call("x")), tools=[lr.tool(name="x")(lambda: inner())])) as session:
        await session.ask("go")
        assert (await results(session))[0].text == "done"
