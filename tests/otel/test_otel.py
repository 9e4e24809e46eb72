"""Spans and metrics, as the real SDK exports them."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from importlib.metadata import version

import pytest
import trio
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

import looprig_trio as lr
from durable.kit import DAY, Effects, flow, race, ref_to
from looprig_trio.errors import ModelError
from looprig_trio.models import Fallback, Limited
from looprig_trio.otel import OpenTelemetry
from looprig_trio.testing import FunctionModel
from model_doubles import Provider, down, rig_of
from provider_server import Says, provider_server
from support import Script, call, running, until


class OpenSpans(SpanProcessor):
    count = 0

    def on_start(self, span, parent_context=None):
        self.count += 1

    def on_end(self, span):
        self.count -= 1


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._traces = TracerProvider(shutdown_on_exit=False)
        self._traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.open = OpenSpans()
        self._traces.add_span_processor(self.open)
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.span = self._traces.get_tracer("test").start_as_current_span

    def options(self, **options):
        return {"instruments": [OpenTelemetry(tracer_provider=self._traces, meter_provider=self._meters, **options)]}

    def spans(self, name=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(name)]

    def paths(self, name):
        by_id = {span.context.span_id: span for span in self.spans()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return [path(span) for span in self.spans(name)]

    def outcomes(self, name):
        return [span.attributes["looprig.outcome"] for span in self.spans(name)]

    def points(self):
        [resource] = self._reader.get_metrics_data().resource_metrics
        return {metric.name: metric.data.data_points for scope in resource.scope_metrics for metric in scope.metrics}

    def tokens(self):
        """The input and output tokens that the spans add up to, which the metric has to agree with."""
        kinds, points = ("input", "output"), self.points()["gen_ai.client.token.usage"]
        sums = [sum(span.attributes.get(f"gen_ai.usage.{kind}_tokens", 0) for span in self.spans()) for kind in kinds]
        assert sums == [sum(each.sum for each in points if each.attributes["gen_ai.token.type"] == k) for k in kinds]
        return lr.Usage(*sums)

    def total(self, name):
        return sum(point.value for point in self.points()[name])


@pytest.fixture
def telemetry(caplog):
    yield (telemetry := Telemetry())
    assert telemetry.open.count == 0
    complaints = [each for each in caplog.get_records("call") if "instrument" in each.msg or "opentel" in each.name]
    assert not complaints


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_a_turn_follows_the_conventions(provider, telemetry):
    @lr.tool
    def add(a: int):
        with telemetry.span("query"):
            return a

    async with provider_server(Says(call("add", a=1)), Says("Done.")) as server:
        model = server.model(provider, temperature=0, max_tokens=99, extra_body={"top_p": 0.5})
        async with running(lr.Loop("a", model=model, tools=[add]), **telemetry.options()) as session:
            with telemetry.span("request"):
                await session.ask("go")
    assert telemetry.paths("chat") == [f"request > invoke_agent a > chat {model.name}"] * 2
    assert telemetry.paths("query") == ["request > invoke_agent a > execute_tool add > query"]
    chat, [agent] = telemetry.spans("chat")[0], telemetry.spans("invoke_agent")
    assert (chat.kind, agent.kind) == (SpanKind.CLIENT, SpanKind.INTERNAL)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "a",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model.name,
        "gen_ai.conversation.id": "s",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 99,
        "gen_ai.request.top_p": 0.5,
        "server.address": "127.0.0.1",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
    }
    assert expected.items() <= chat.attributes.items()
    assert agent.attributes["looprig.usage.input_tokens"] == 20
    assert 0 < chat.attributes["gen_ai.response.time_to_first_chunk"] < (chat.end_time - chat.start_time) / 1e9
    used = {name for span in telemetry.spans() for name in span.attributes if name.startswith("gen_ai.")}
    if tuple(map(int, version("opentelemetry-sdk").split(".")[:2])) >= (1, 46):  # older lists lack many of the names
        assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    tokens = telemetry.points()["gen_ai.client.token.usage"]
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in tokens} == {"input": 20, "output": 10}


@pytest.mark.parametrize("content", [False, True])
async def test_text_is_recorded_only_on_request(content, telemetry):
    @lr.tool
    async def echo(text: str):
        if text == "fail":
            raise lr.ToolError("secret error")
        return "secret result"

    script = Script([call("echo", text="secret argument"), call("echo", text="fail")], "secret answer \ud800")
    loop = lr.Loop("a", model=script, tools=[echo], instructions="secret instructions")
    async with running(loop, **telemetry.options(content=content)) as session:
        await session.ask(["secret input", lr.Image(b"bytes")])
        script.replies.append(ModelError("secret failure"))
        with pytest.raises(lr.errors.TurnFailedError):
            await session.ask("again")
    exported = "".join(span.to_json() for span in telemetry.spans())
    for what in "input", "instructions", "argument", "result", "error", "answer", "failure":
        assert (f"secret {what}" in exported) == content
    assert "secret" not in repr(telemetry.points())
    if content:
        messages = json.loads(telemetry.spans("chat")[1].attributes["gen_ai.input.messages"])
        assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool"]
        assert messages[1]["parts"][0]["arguments"] == {"text": "secret argument"}


async def test_children_and_hustles_are_nested(telemetry):
    @lr.tool
    async def title(ctx: lr.ToolContext):
        return await ctx.run_hustle("titler", "text")

    rig = lr.Rig(
        lr.Loop("lead", model=Script(call("start_agent", agent="child", task="work")), delegates=["child"]),
        lr.Loop("child", model=Script(call("title")), tools=[title]),
        hustles=[lr.Hustle("titler", model=Script(), instructions="")],
    )
    with telemetry.span("start-up, which no turn belongs to"):
        async with running(rig, **telemetry.options()) as session:
            with telemetry.span("request", context=Context()):
                await session.ask("go")
    child = "request > invoke_agent lead > execute_tool start_agent > invoke_agent child"
    assert f"{child} > execute_tool title > invoke_agent titler > chat" in telemetry.paths("chat")


async def test_a_run_has_the_tokens_of_all_its_models_and_a_limited_one_its_name(telemetry):
    answer = lr.ModelResponse("ok", usage=lr.Usage(10, 5, cache_write_tokens=1, reasoning_tokens=2))
    model = Fallback(Limited(Provider(down(), name="one"), at_once=1), Script(answer))
    async with running(rig_of(model), **telemetry.options()) as session:
        await session.run_hustle("title", "It.")
    [run] = telemetry.spans("invoke_agent title")
    kinds = "input_tokens", "cache_creation.input_tokens", "reasoning.output_tokens"
    assert [run.attributes[f"looprig.usage.{kind}"] for kind in kinds] == [13, 1, 2]
    assert [span.name for span in telemetry.spans("chat")] == ["chat one", "chat"]


class Spender:
    """A model, or a foreign agent, that spends 10 and 1 tokens, and then gives or does the next of `ends`."""

    def __init__(self, *ends):
        self.ends, self.asked = list(ends), 0

    async def respond(self, request, emit):
        self.asked += 1
        await emit(lr.Usage(10, 1))
        end = self.ends.pop(0) if self.ends else "done"
        if isinstance(end, Exception):
            raise end
        return await end() if callable(end) else lr.ModelResponse(end, usage=lr.Usage(10, 1))

    prompt = respond


async def test_a_trace_adds_up_to_what_was_spent(telemetry, autojump_clock):
    class Wrapper:
        async def respond(self, request, emit):
            return await Fallback(first, second).respond(request, emit)

    async def review(input, ctx):
        await ctx.ask("outside", "coder", input)
        return await ctx.step("title", ctx.run_hustle, "titler", input)

    busy = ModelError("busy", retryable=True)
    lead, titler = (
        Spender(busy, call("start_agent", agent="review", task="x"), "done", trio.sleep_forever),
        Spender(busy),
    )
    first, second, coder = Spender(ModelError("down", status=503)), Spender(), Spender("ok", busy, trio.sleep_forever)
    rig = lr.Rig(
        lr.Loop("lead", model=lead, delegates=["review"]),
        lr.Workflow("review", review, delegates=["coder"]),
        lr.ForeignLoop("coder", engine="agent"),
        lr.Loop("wrapped", model=Wrapper()),
        hustles=[lr.Hustle("titler", model=titler, instructions="")],
        engines={"agent": coder},
    )
    async with lr.open_runtime(rig, store=lr.MemoryStore(), **telemetry.options()) as runtime:
        session = await runtime.session("s")
        with telemetry.span("request"):
            assert (await session.ask("go")).usage == telemetry.tokens() == lr.Usage(60, 6)
            await session.ask("go", loop="wrapped")
            with pytest.raises(lr.errors.TurnFailedError):
                await session.ask("go", loop="coder")
            for loop in "lead", "coder":
                await session.submit("go", loop=loop)
                await trio.sleep(1)
                await session.interrupt()
        assert len({span.context.trace_id for span in telemetry.spans()}) == 1
        await session.compact()
        asked = sum(each.asked for each in (lead, titler, first, second, coder))
        assert (
            telemetry.tokens() == (await runtime.status("s")).usage == lr.Usage(10 * asked, asked) == lr.Usage(120, 12)
        )


async def test_a_compaction_is_counted_in_the_trace_of_its_turn(telemetry):
    model = Spender("done " * 500, ModelError("too long", too_long=True))
    async with running(lr.Loop("a", model=model, compact=1000), **telemetry.options()) as session:
        with telemetry.span("request"):
            spent = (await session.ask("go")).usage + (await session.ask("more")).usage
        assert len({span.context.trace_id for span in telemetry.spans()}) == 1
    assert telemetry.tokens() == spent == lr.Usage(10 * model.asked, model.asked)
    assert len(telemetry.spans("invoke_agent")) > 2


async def test_a_filtered_reply_is_not_said_to_be_too_long(telemetry):
    class Whole:
        async def respond(self, request, emit):
            return lr.ModelResponse(lr.AssistantMessage("Well", truncated=True), finish_reason="content_filter")

    async with running(lr.Loop("a", model=Whole()), **telemetry.options(content=True)) as session:
        await session.ask("go")
    [chat], [agent] = telemetry.spans("chat"), telemetry.spans("invoke_agent")
    assert chat.attributes["gen_ai.response.finish_reasons"] == ("content_filter",)
    assert "gen_ai.request.stream" not in chat.attributes
    for span in chat, agent:
        assert json.loads(span.attributes["gen_ai.output.messages"])[0]["finish_reason"] == "content_filter"


async def test_retries_fallbacks_and_a_retried_turn(telemetry, autojump_clock):
    first, second = Script(*[ModelError("down", status=503)] * 2), Script(ModelError("down"))
    first.name, second.name = "one", "two"
    async with running(lr.Loop("a", model=Fallback(first, second)), **telemetry.options()) as session:
        with telemetry.span("request"):
            ticket = await session.submit("go")
        with pytest.raises(lr.errors.TurnFailedError):
            await ticket.reply()
        await ticket.retry()
        await ticket.reply()
    assert telemetry.paths("chat") == [f"request > invoke_agent a > chat {name}" for name in ["one", "two"] * 2]
    assert [span.attributes.get("error.type") for span in telemetry.spans("chat")] == [*["ModelError"] * 3, None]
    assert [span.status.status_code for span in telemetry.spans("invoke")] == [StatusCode.ERROR, StatusCode.UNSET]


async def test_the_trace_goes_through_another_replica_and_a_restore(telemetry, autojump_clock):
    @lr.tool(approval=True)
    async def pay():
        return "paid"

    store, rig = lr.MemoryStore(), lr.Rig(lr.Loop("a", model=Script(call("pay")), tools=[pay]))
    async with lr.open_runtime(rig, store=store, **telemetry.options()) as replica:
        async with running(rig, store, **telemetry.options()) as session:
            with telemetry.span("request"):
                ticket = await replica.ref("s").submit("go")
            await session.submit("later")
            await until(session.gates)
            levels = "looprig.sessions.live", "looprig.inputs.queued", "looprig.waits.open"
            assert list(map(telemetry.total, levels)) == [1, 1, 1]
        assert list(map(telemetry.total, levels)) == [0, 0, 0]
        restored = await replica.session("s")
        await restored.answer(restored.gates()[0].id, "approve")
        await ticket.reply()
        await restored.wait_idle()
    assert telemetry.paths("execute_tool") == ["request > invoke_agent a > execute_tool pay"]
    assert telemetry.paths("invoke") == ["request > invoke_agent a"] * 2 + ["invoke_agent a"]
    assert [span.attributes["looprig.outcome"] for span in telemetry.spans("invoke")] == ["suspended", "done", "done"]


async def test_teardown_is_traced_and_trouble_is_counted(telemetry, autojump_clock):
    began = trio.Event()

    @lr.tool
    async def stuck():
        began.set()
        with trio.CancelScope(shield=True):
            await trio.sleep(100)

    loop, store = lr.Loop("a", model=Script(call("stuck")), tools=[stuck]), lr.MemoryStore()
    async with running(loop, store, "the-id", **telemetry.options()) as session:
        await session.submit("go", key="k")
        await began.wait()
        with pytest.raises(lr.errors.SessionError), telemetry.span("stop"):
            await session.shutdown()
    assert telemetry.paths("teardown ") == [
        f"stop > teardown > teardown {s.name}" for s in session.shutdown_report.steps
    ]
    [drain] = telemetry.spans("teardown loop_drain")
    assert drain.attributes["looprig.stragglers"] == ("tool 'stuck'",)
    assert drain.status.status_code is StatusCode.ERROR

    async def refuse(*_):
        raise lr.errors.StoreError("broken")

    async with running(loop, store, "the-id", **telemetry.options()) as session:
        await session.ask("go", key="k")
        store.append = refuse
        with pytest.raises(lr.errors.SessionError):
            await session.ask("more")
        with pytest.raises(lr.errors.SessionError):
            await session.shutdown()
    counts = "looprig.teardown.stragglers", "looprig.tool.unknown_results", "looprig.session.faults"
    assert list(map(telemetry.total, counts)) == [1, 1, 1]
    assert telemetry.points()["looprig.commit.duration"][0].count > 4
    assert "the-id" not in repr([point.attributes for points in telemetry.points().values() for point in points])


def test_the_current_span_crosses_to_asyncio_and_back(telemetry):
    @lr.tool
    async def look():
        with telemetry.span("query"):
            await asyncio.sleep(0)

    def answer(request):
        with telemetry.span("post"):
            return "done" if request.messages[-1].role == "tool" else call("look")

    async def main():
        async def serve(name):
            with telemetry.span(name):
                await runtime.ref(name).ask("go")

        rig = lr.Rig(lr.Loop("a", model=FunctionModel(answer), tools=[look]))
        async with lr.aio.open_runtime(rig, store=lr.MemoryStore(), **telemetry.options()) as runtime:
            await asyncio.gather(serve("one"), serve("two"))

    asyncio.run(main())
    assert set(telemetry.paths("query")) == {
        f"{n} > invoke_agent a > execute_tool look > query" for n in ("one", "two")
    }
    assert set(telemetry.paths("post")) == {f"{n} > invoke_agent a > chat > post" for n in ("one", "two")}


async def test_a_workflow_has_a_span_for_each_try_and_wait_and_none_for_a_replay(telemetry, autojump_clock):
    async def query():
        with telemetry.span("query"):
            if not telemetry.spans("query"):
                raise lr.ToolError("busy")

    async def claim(input, ctx):
        await ctx.step("look", query, idempotent=True, retries=1)
        await ctx.ask("read", "reader", "the letter")
        await race(partial(ctx.approval, "adjuster", "Pay?"), partial(ctx.sleep, "patience", 3 * DAY))
        await ctx.step("pay", trio.sleep, 0)

    store, rig = lr.MemoryStore(), flow(claim, lr.Loop("reader", model=Script()))
    async with ref_to(rig, store, **telemetry.options()) as ref:
        with telemetry.span("request"):
            ticket = await ref.submit("go")
        await trio.sleep(10)
        open_waits = {
            point.attributes["looprig.wait.kind"]: point.value for point in telemetry.points()["looprig.waits.open"]
        }
        assert (open_waits["gate"], open_waits["sleep"]) == (1, 1)
    await trio.sleep(DAY)
    async with ref_to(rig, store, **telemetry.options()) as ref:
        await ref.answer((await ref.status()).gates[0].id, "approve")
        await ref.ticket(ticket.id).reply()

    workflow = "request > invoke_workflow flow"
    assert telemetry.paths("query") == [f"{workflow} > step look > query"] * 2
    assert telemetry.paths("chat") == [f"{workflow} > ask read > invoke_agent reader > chat"]
    assert telemetry.paths("approval") == [f"{workflow} > approval adjuster"] * 2
    assert telemetry.outcomes("invoke_workflow") == ["suspended", "done"]
    assert telemetry.outcomes("step") == ["retrying", "ok", "ok"]
    assert telemetry.outcomes("ask") == ["ok"]
    assert telemetry.outcomes("approval") == ["suspended", "ok"]
    assert telemetry.outcomes("sleep") == ["suspended", "withdrawn"]
    waited, turn = telemetry.spans("approval")[1], telemetry.spans("invoke_workflow")[1]
    assert (waited.end_time - waited.start_time) / 1e9 == pytest.approx(DAY, abs=60)
    assert {
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.workflow.name": "flow",
    }.items() <= turn.attributes.items()
    assert telemetry.total("looprig.waits.open") == 0
    assert "look" not in repr([point.attributes for point in telemetry.points()["looprig.step.duration"]])


@pytest.mark.parametrize("content", [False, True])
async def test_the_text_of_steps_is_recorded_only_on_request(content, telemetry):
    ran = Effects()

    async def secretive(input, ctx):
        await ctx.step("a", ran.step("a", "secret result"))
        with suppress(lr.errors.StepError):
            await ctx.step("b", ran.step("b", lr.ToolError("secret error")))
        await ctx.receive("c")

    async with running(flow(secretive), **telemetry.options(content=content)) as session:
        ticket = await session.submit("go")
        await until(lambda: telemetry.spans("step b"))
        await session.complete(f"{ticket.id}-1.c.step", error="secret refusal")
        with pytest.raises(lr.errors.TurnFailedError):
            await ticket.reply()
    assert telemetry.outcomes("receive") == ["failed"]
    for name, what in ("step a", "result"), ("step b", "error"), ("receive c", "refusal"):
        assert (f"secret {what}" in telemetry.spans(name)[0].to_json()) == content
    assert ("secret" in "".join(span.to_json() for span in telemetry.spans())) == content


async def test_steps_that_outlast_their_outcome_or_their_session(telemetry, autojump_clock):
    async def stubborn(seconds):
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)

    async def stuck(input, ctx):
        with suppress(lr.errors.OutcomeUnknownError):
            await ctx.step("late", stubborn, 2, timeout=1)
        await ctx.step("stuck", stubborn, 100)

    async with running(flow(stuck), **telemetry.options()) as session:
        await session.submit("go")
        await trio.sleep(3)
        with suppress(lr.errors.SessionError):
            await session.shutdown()
        await trio.sleep(100)
    assert telemetry.outcomes("step") == ["unknown", "suspended"]
    assert telemetry.spans("step late")[0].status.status_code is StatusCode.ERROR
    assert telemetry.total("looprig.step.unknown_results") == 1


async def test_a_durable_tool_that_is_parked_has_not_failed(telemetry, autojump_clock):
    @lr.tool(durable=True)
    async def order(ctx: lr.ToolContext):
        await ctx.ask("check", "child", "task")
        await ctx.step("reserve", trio.sleep, 1)
        await ctx.sleep("delivery", DAY)

    lead = lr.Loop("a", model=Script(call("order")), tools=[order], delegates=["child"])
    async with running(lr.Rig(lead, lr.Loop("child", model=Script())), **telemetry.options()) as session:
        await session.submit("go")
        await trio.sleep(2)
    [tool] = telemetry.spans("execute_tool")
    assert (tool.attributes["looprig.outcome"], tool.status.status_code) == ("suspended", StatusCode.UNSET)
    assert telemetry.paths("step") == ["invoke_agent a > execute_tool order > step reserve"]
    assert telemetry.paths("invoke_agent child") == [
        "invoke_agent a > execute_tool order > ask check > invoke_agent child"
    ]


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_a_step_is_the_current_span_in_tasks_and_threads(library, telemetry):
    def in_a_thread():
        with telemetry.span("query"):
            pass

    async def in_a_task():
        with telemetry.span("query"):
            await (trio if library == "trio" else asyncio).sleep(0)

    async def both(input, ctx):
        await ctx.step("thread", in_a_thread)
        await ctx.step("task", in_a_task)
        await in_a_task()

    async def main(open_runtime):
        async with open_runtime(flow(both), store=lr.MemoryStore(), **telemetry.options()) as runtime:
            await runtime.ref("s").ask("go")

    trio.run(main, lr.open_runtime) if library == "trio" else asyncio.run(main(lr.aio.open_runtime))
    inside = "step thread > query", "step task > query", "query"
    assert telemetry.paths("query") == [f"invoke_workflow flow > {path}" for path in inside]
