"""Habits that people bring from other libraries, and models from other tools."""

import itertools
import json
import uuid
from typing import Annotated, TypedDict, Unpack

import pytest
from pydantic import AfterValidator, BeforeValidator, Field

import looprig_trio as lr
from looprig_trio.errors import DefinitionError, InvalidArgumentError
from looprig_trio.tools import Files, Request, Requirement
from support import Script, call, results, running, until


async def outcomes(tools, *calls, **options):
    async with running(lr.Rig(lr.Loop("a", model=Script(list(calls)), tools=tools), **options)) as session:
        await session.ask("go")
        return [result.text for result in await results(session)]


async def approved(tool, *calls, meanwhile=lambda: None, **answer):
    """The gates of these calls, each approved once, and the results."""
    async with running(lr.Loop("a", model=Script(list(calls)), tools=[tool])) as session:
        ticket = await session.submit("go")
        await until(lambda: len(session.gates()) == len(calls))
        gates = session.gates()
        meanwhile()
        for gate in gates:
            await session.answer(gate.id, "approve", **answer)
        await ticket.reply()
        return gates, [result.text for result in await results(session)]


async def test_what_a_factory_or_a_validator_draws_is_drawn_once_for_each_call():
    numbers = itertools.count()
    stamped = Annotated[str, AfterValidator(lambda text: f"{text} {next(numbers)}")]

    def describe(key, lines):
        lines.clear()  # the run must not see this
        return Request(requirements=[Requirement(kind="send", match=str(key), description="Send")], summary=str(key))

    @lr.tool(prepare=describe)
    async def send(note: stamped, lines: list[int], key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]):
        return f"{note} {key} {lines}"

    gates, said = await approved(send, call("send", note="a", lines=[1]), call("send", note="a", lines=[1]))
    assert sorted(said) == sorted(f"{gate.arguments['note']} {gate.summary} [1]" for gate in gates)
    assert gates[0].summary != gates[1].summary


async def test_a_validator_can_refuse_what_went_stale_at_the_gate():
    free = {"A1"}

    def check(seat):
        if seat not in free:
            raise ValueError("taken")
        return seat

    @lr.tool(approval=True)
    async def book(seat: Annotated[str, AfterValidator(check)]):
        return seat

    assert "taken" in (await approved(book, call("book", seat="A1"), meanwhile=free.clear))[1][0]


async def test_edited_arguments_replace_the_values_first_read():
    @lr.tool(approval=True)
    async def pay(cents: int):
        return cents

    assert (await approved(pay, call("pay", cents=9), arguments={"cents": 2}))[1][0].endswith("]\n2")


async def test_a_method_may_be_made_a_tool_in_its_class():
    class Shop:
        def __init__(self, rate):
            self.rate = rate

        def describe(self, count):
            return Request(summary=f"{count} at {self.rate}")

        @lr.tool(prepare=describe, approval=True)
        async def buy(self, count: int):
            return count * self.rate

        double = lr.tool(name="double")(lambda count: 2 * count)

    assert list(Shop(3).buy.schema["properties"]) == ["count"]
    [gate], said = await approved(Shop(3).buy, call("buy", count=2))
    assert (gate.summary, said) == ("2 at 3", ["6"])
    assert (await Shop(5).buy(2), Shop(5).double(2)) == (10, 4)


async def test_a_pattern_may_look_around():
    @lr.tool
    async def name(text: Annotated[str, Field(pattern=r"^(?!admin)")]):
        return text

    good, bad = await outcomes([name], call("name", text="ann"), call("name", text="admin"))
    assert (good, "should match pattern" in bad) == ("ann", True)


async def test_a_validator_may_split_text_into_numbers():
    listed = Annotated[list[int], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)]

    @lr.tool
    async def take(ids: listed, count: int = 0):
        return ids

    calls = (
        call("take", ids="1,2"),
        call("take", ids="1,x"),
        call("take", ids="1", count=True),
        call("take", ids=[True]),
    )
    good, *bad = await outcomes([take], *calls)
    assert (good, [text.startswith("Invalid arguments") for text in bad]) == ("[1, 2]", [True] * 3)


async def test_keywords_may_be_an_unpacked_typed_dict():
    class Options(TypedDict, total=False):
        depth: int

    @lr.tool
    async def walk(**options: Unpack[Options]):
        return options

    assert await outcomes([walk], call("walk", options={"depth": "2"}), call("walk")) == ['{"depth": 2}', "{}"]


def test_annotations_as_text_that_cannot_be_evaluated():
    async def with_deps(ctx: "lr.ToolContext[int]", count: int): ...

    async def wrong(count: "int[str]"): ...

    assert list(lr.tool(with_deps).schema["properties"]) == ["count"]
    with pytest.raises(DefinitionError, match="count"):
        lr.tool(wrong)


async def test_an_absolute_glob_and_a_posix_class_do_not_silently_find_nothing(tmp_path):
    (tmp_path / "a.py").write_text("x = 1")
    glob = f"{tmp_path.resolve()}/*.py"
    calls = call("list_files", glob=glob), call("search_files", pattern="[[:digit:]]")
    listed, refused = await outcomes(Files(tmp_path).read_only, *calls)
    assert json.loads(listed)["entries"] == [{"path": "a.py", "kind": "file"}]
    assert "has no [:digit:]" in refused


async def test_history_may_be_items_of_the_responses_api():
    image = {"type": "input_image", "image_url": "data:image/gif;base64,R0lG"}
    file = {"type": "input_file", "file_data": "data:application/pdf;base64,JVBE", "filename": "a.pdf"}
    history = [
        {"role": "user", "content": [image, file]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        *({"type": "function_call", "call_id": id, "name": "add", "arguments": "{}"} for id in "ab"),
        *({"type": "function_call_output", "call_id": id, "output": id} for id in "ab"),
    ]
    async with lr.open_runtime(lr.Rig(lr.Loop("a", model=Script())), store=lr.MemoryStore()) as runtime:
        asked, reply, *answers = await (await runtime.session(history=history)).history()
        with pytest.raises(InvalidArgumentError, match="web_search_call"):
            await runtime.session(history=[{"type": "web_search_call"}])
    assert asked == lr.UserMessage(
        [lr.Image(b"GIF", "image/gif"), lr.Document(b"%PD", "application/pdf", name="a.pdf")]
    )
    assert (reply.text, len(reply.tool_calls), [answer.text for answer in answers]) == ("Wait.", 2, ["a", "b"])
