"""Spans and metrics, as the real SDK exports them."""

import asyncio
import json

import pytest
import trio
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.models import Fallback
from looprig_trio.otel import OpenTelemetry
from looprig_trio.testing import FunctionModel
from provider_server import Says, provider_server
from support import Script, call, running, until


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._traces = TracerProvider(shutdown_on_exit=False)
        self._traces.add_span_processor(SimpleSpanProcessor(self._exporter))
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

    def points(self):
        [resource] = self._reader.get_metrics_data().resource_metrics
        return {metric.name: metric.data.data_points for scope in resource.scope_metrics for metric in scope.metrics}

    def total(self, name):
        return sum(point.value for point in self.points()[name])


@pytest.fixture
def telemetry(caplog):
    yield Telemetry()
    complaints = [each for each in caplog.get_records("call") if "instrument" in each.msg or "opentel" in each.name]
    assert not complaints


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_a_turn_follows_the_conventions(provider, telemetry):
    @lr.tool
    def add(a: int):
        with telemetry.span("query"):
            return a

    async with provider_server(Says(call("add", a=1)), Says("Done.")) as server:
        model = server.model(provider)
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
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 4,
    }
    assert expected.items() <= chat.attributes.items()
    assert agent.attributes["gen_ai.usage.input_tokens"] == 20
    used = {name for span in telemetry.spans() for name in span.attributes if name.startswith("gen_ai.")}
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
