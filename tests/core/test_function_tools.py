import dataclasses
import enum
import functools
import json
import sys
import threading
from pathlib import Path
from typing import Annotated, Literal

import attrs
import pydantic
import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import Script, call, results, running, until


class Colour(enum.Enum):
    RED = "red"


@attrs.frozen
class Point:
    x: int
    y: int = 0


@dataclasses.dataclass
class Tree:
    name: str
    children: list["Tree"] = dataclasses.field(default_factory=list)


class Inner(pydantic.BaseModel):
    flag: bool


class Outer(pydantic.BaseModel):
    inner: Inner


async def outcome(tool, *calls, **limits):
    rig = lr.Rig(lr.Loop("main", model=Script(list(calls)), tools=[tool]), limits=lr.Limits(**limits))
    async with running(rig) as session:
        assert (await session.ask("go")).text == "done"
        return await results(session)


def taking(kind, seen, **options):
    async def take(value):
        seen.append(value)
        return value

    take.__annotations__["value"] = kind
    return lr.tool(**options)(take)


def references(node):
    if isinstance(node, dict):
        yield from [node["$ref"]] if "$ref" in node else []
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from references(child)


TYPES = [
    (bool, False, False, ["false", 0, None]),
    (int, 3, 3, ["3", 1.5, True]),
    (float, 3, 3.0, ["3"]),
    (list[str], ["a"], ["a"], ["abc", [1]]),
    (Colour, "red", Colour.RED, ["RED"]),
    (Literal["a", "b"], "b", "b", ["c"]),
    (Path, "a/b", Path("a/b"), [1]),
    (Path | None, None, None, [[]]),
    (Point, {"x": 1}, Point(1), [{"x": "1"}, {"x": 1, "z": 2}, {}]),
    (dict[str, Point | None], {"a": {"x": 1}}, {"a": Point(1)}, [{"a": {"x": 1, "z": 2}}]),
    (Tree, {"name": "a", "children": [{"name": "b"}]}, Tree("a", [Tree("b")]), [{"name": "a", "children": [{}]}]),
    (list[Outer], [{"inner": {"flag": True}}], [Outer(inner=Inner(flag=True))], [[{"inner": {"flag": "true"}}]]),
]


@pytest.mark.parametrize(("kind", "given", "expected", "wrong"), TYPES)
async def test_arguments_are_checked_strictly(kind, given, expected, wrong):
    seen = []
    tool = taking(kind, seen, strict=True)
    good, *bad = await outcome(tool, *[call("take", value=value) for value in [given, *wrong]])
    assert (seen, good.status) == ([expected], "ok")
    assert all(result.status == "error" and "Invalid arguments" in result.text for result in bad)
    assert all(ref.removeprefix("#/$defs/") in tool.schema["$defs"] for ref in references(dict(tool.schema)))


@pytest.mark.parametrize(("kind", "given", "expected"), [case[:3] for case in TYPES])
async def test_the_same_types_work_as_output(kind, given, expected):
    async with running(lr.Loop("main", model=Script(json.dumps(given)), output=kind)) as session:
        assert (await session.ask("go")).output == expected


def test_the_schema_comes_from_signature_and_docstring():
    @lr.tool
    def paint(ctx: lr.ToolContext, colour: Literal["red"], coats: Annotated[int, "How many."] = 2) -> int:
        """Paint it.

        Args:
            colour: Which one.
        """
        return coats

    assert paint.description.startswith("Paint it.")
    assert paint.schema == {
        "type": "object",
        "properties": {
            "colour": {"description": "Which one.", "enum": ["red"], "type": "string"},
            "coats": {"description": "How many.", "type": "integer", "default": 2},
        },
        "required": ["colour"],
        "additionalProperties": False,
    }
    assert paint(None, "red") == 2


async def test_methods_and_partials_are_tools_too():
    class Shop:
        async def price(self, item: str, secret: int) -> str:
            return f"{item} {secret}"

    tool = lr.tool(functools.partial(Shop().price, secret=3))
    assert [r.text for r in await outcome(tool, call("price", item="a"), call("price", item="a", secret=0))] == [
        "a 3",
        "Invalid arguments: Object contains unknown field `secret`",
    ]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (call("nothing"), "There are: take"),
        (call("take"), "missing required field `value`"),
        (lr.ToolCall("take", '{"value": '), "not a JSON object"),
        (lr.ToolCall("take", "[1]"), "expected an object"),
        (lr.ToolCall("take", '{"value": NaN}'), "NaN"),
        (lr.ToolCall("take", "[" * 100_000), "nested too deeply"),
    ],
)
async def test_a_bad_call_is_a_result_that_the_model_can_correct(bad, words):
    [result] = await outcome(taking(float, []), bad)
    assert result.status == "error"
    assert words in result.text


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (lr.ToolError("no such city"), "error", "no such city"),
        (ExceptionGroup("", [lr.ToolError("no such city")]), "error", "no such city"),
        (KeyError("password"), "error", "KeyError"),
        (SystemExit("password"), "error", "SystemExit"),
        (errors.OutcomeUnknownError("the line dropped."), "unknown", "the line dropped"),
    ],
)
@pytest.mark.parametrize("plain", [False, True])
async def test_the_model_sees_a_tool_errors_message_and_only_the_type_of_any_other(error, status, shown, plain, caplog):
    def fail():
        raise error

    async def fail_async():
        fail()

    [result] = await outcome(lr.tool(name="fail")(fail if plain else fail_async), call("fail"))
    assert (result.status, shown in result.text, "password" in result.text) == (status, True, False)
    assert ("password" in caplog.text) == ("password" in str(error))


async def test_a_missing_await_does_not_pass_for_success():
    @lr.tool
    async def forgetful():
        return trio.to_thread.run_sync(lambda: "the work")

    async with running(lr.Loop("a", model=Script(call("forgetful")), tools=[forgetful])) as session:
        await session.ask("go")
        assert (await results(session))[0].text == "the work"


async def test_a_large_result_keeps_its_head_and_tail():
    [result] = await outcome(taking(str, []), call("take", value="head" + "é" * 10**6 + "tail"))
    assert (result.text[:4], result.text[-4:], "truncated" in result.text) == ("head", "tail", True)
    assert 250_000 < len(result.text.encode()) <= 256 * 1024


async def test_results_may_be_images_or_defy_json():
    cycle = []
    cycle.append(cycle)
    values = [["look", lr.Image(b"png")], cycle, None, lr.Image(b"x" * 101)]

    @lr.tool
    async def give(index: int):
        return values[index]

    image, cyclic, none, huge = await outcome(give, *[call("give", index=i) for i in range(4)], input_bytes=100)
    assert image.content == (lr.Text("look"), lr.Image(b"png"))
    assert (cyclic.status, "cannot be shown" in cyclic.text, none.text) == ("ok", True, "null")
    assert "too large" in huge.text


async def test_calls_run_in_parallel_up_to_the_limit_and_results_keep_their_order(autojump_clock):
    @lr.tool
    async def wait(seconds: int) -> float:
        await trio.sleep(seconds)
        return trio.current_time()

    ends = await outcome(wait, *[call("wait", seconds=seconds) for seconds in [9, 8, 7, 6, 5, 4, 3, 2, 1]])
    assert [float(result.text) for result in ends] == [9, 8, 7, 6, 5, 4, 3, 2, 3]


async def test_a_sequential_call_runs_alone(autojump_clock):
    async def wait() -> float:
        await trio.sleep(1)
        return trio.current_time()

    tools = [lr.tool(wait), lr.tool(name="alone", sequential=True)(wait)]
    model = Script([call(name) for name in ["wait", "wait", "alone", "alone", "wait"]])
    async with running(lr.Loop("main", model=model, tools=tools)) as session:
        await session.ask("go")
        assert [float(result.text) for result in await results(session)] == [1, 1, 2, 3, 4]


async def test_a_timeout_holds_even_for_a_tool_that_ignores_it(autojump_clock):
    @lr.tool(timeout=1)
    async def stubborn() -> str:
        with trio.CancelScope(shield=True):
            await trio.sleep(3)
        return "late"

    async with running(lr.Loop("main", model=Script(call("stubborn")), tools=[stubborn])) as session:
        await session.ask("go")
        assert trio.current_time() == 1
        await trio.sleep(5)
        assert [result.status for result in await results(session)] == ["unknown"]


async def test_threads_that_are_left_behind_are_capped_and_named():
    release = threading.Event()

    @lr.tool(timeout=0.2)
    def block() -> None:
        release.wait(60)

    main = lr.Loop("main", model=Script([call("block")] * 2, call("block")), tools=[block])
    try:
        async with running(lr.Rig(main, limits=lr.Limits(tool_threads=2))) as session:
            await session.ask("go")
            assert [result.status for result in await results(session)] == ["unknown", "unknown", "error"]
        assert session.shutdown_report.stragglers == ("block",)
        assert "thread of tool 'block' (2 of them)" in str(session.shutdown_report)
    finally:
        release.set()


async def test_shutdown_keeps_the_result_of_a_thread_that_ends_in_time(nursery):
    entered, release = threading.Event(), threading.Event()

    @lr.tool
    def block(ctx: lr.ToolContext) -> str:
        ctx.progress("from a thread")
        entered.set()
        release.wait(60)
        return "sent"

    async with running(lr.Loop("main", model=Script(call("block")), tools=[block])) as session:
        await session.submit("go")
        await until(entered.is_set)
        nursery.start_soon(session.shutdown)
        await trio.sleep(0.05)
        release.set()
    assert [result.text for result in await results(session)] == ["sent"]


def generator():
    yield


def unreadable(value: threading.Thread):
    pass


MODEL = Script()


@pytest.mark.parametrize(
    ("define", "field"),
    [
        (lambda: lr.tool(lambda: 1), "name"),
        (lambda: lr.tool(name="x")(lambda *args: 1), "args"),
        (lambda: lr.tool(name="x")(lambda ctx: 1), "ctx"),
        (lambda: lr.Loop("a", model=MODEL, instructions=lambda: ""), "instructions"),
        (lambda: lr.Rig(lr.Loop("a", model=MODEL), access=lambda: "allow"), "access"),
        (lambda: lr.tool(generator), "tool"),
        (lambda: lr.tool(unreadable), "value"),
        (lambda: lr.tool(timeout=0), "timeout"),
        (lambda: lr.tool(name="x", prepare=lambda other: None)(lambda path: 1), "prepare"),
        (lambda: lr.Loop("", model=MODEL), "name"),
        (lambda: lr.Loop("a", model="gpt"), "model"),
        (lambda: lr.Loop("a", model=MODEL, tools=[sys.exit]), "tools"),
        (lambda: lr.Loop("a", model=MODEL, tools=[taking(int, [])] * 2), "tools"),
        (lambda: lr.Loop("a", model=MODEL, delegates="b"), "delegates"),
        (lambda: lr.Loop("a", model=MODEL, output=threading.Thread), "output"),
        (lambda: lr.Loop("a", model=MODEL, compact=True), "compact"),
        (lambda: lr.Rig(), "loops"),
        (lambda: lr.Rig(lr.Loop("a", model=MODEL), lr.Loop("a", model=MODEL)), "loops"),
        (lambda: lr.Rig(lr.Loop("a", model=MODEL, delegates=["b"])), "delegates"),
        (lambda: lr.Rig(lr.Loop("a", model=MODEL), access={"file.write": "yes"}), "access"),
        (lambda: lr.Hustle("h", model=MODEL, instructions="x", lane="fast"), "lane"),
        (lambda: lr.Hustle("h", model=MODEL, instructions="x", tools=[lr.tools.ask_user]), "tools"),
        (lambda: lr.Limits(steps_per_turn=0), "steps_per_turn"),
        (lambda: lr.ShutdownTimeouts(loop_drain=float("inf")), "loop_drain"),
        (lambda: lr.ShutdownTimeouts(hub_stop=float("nan")), "hub_stop"),
    ],
)
def test_a_wrong_definition_names_its_field(define, field):
    with pytest.raises(errors.DefinitionError) as caught:
        define()
    assert caught.value.field == field


async def test_arguments_may_be_a_subclass_of_str():
    class Raw(str):
        pass

    @lr.tool
    async def double(number: int) -> int:
        return 2 * number

    model = Script(lr.ToolCall("double", Raw('{"number": 2}')))
    async with running(lr.Loop("main", model=model, tools=[double])) as session:
        await session.ask("Go.")
        assert [result.text for result in await results(session)] == ["4"]
