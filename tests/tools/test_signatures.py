"""Signatures, arguments, results and answers as people and models write them."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import itertools
import json
import sqlite3
import subprocess
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, NewType, TypedDict, TypeVar

import annotated_types as at
import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

import looprig_trio as lr
from looprig_trio.tools import Request
from support import Script, call, results, running, until

if TYPE_CHECKING:
    from threading import Lock

    from looprig_trio import ToolContext

T = TypeVar("T")
Small = NewType("Small", Annotated[int, Field(le=5)])
NOON = datetime.datetime(2026, 1, 2, 12)


class Card(BaseModel):
    by: Literal["card"]
    cents: int = 0


class Bank(BaseModel):
    by: Literal["bank"]
    sender: str = Field("me", alias="from")


class Dated(BaseModel):
    on: datetime.date

    @pydantic.model_validator(mode="before")
    @classmethod
    def unchanged(cls, data):
        return data


class Node(BaseModel):
    child: "Node | Card | None" = None


@dataclasses.dataclass
class Line:
    count: Annotated[int, Field(le=5)]
    spare: int = Field(1, le=2)


@dataclasses.dataclass
class Meeting:
    lock: "ClassVar[Lock]"
    at: datetime.datetime | None
    room: int = 1


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class Mixed:
    size: Annotated[int, msgspec.Meta(le=5)]
    card: Card


@attrs.frozen
class Point:
    x: int = attrs.field(validator=attrs.validators.le(5))
    y: int = 0


@attrs.frozen
class Named:
    name: str


class Filter(TypedDict):
    tag: str


class Bounded(TypedDict):
    limit: Annotated[int, Field(le=5)]


class Level(enum.IntEnum):
    LOW = 1


def taking(kind, **options):
    """A tool of one parameter, and the values that it has run with."""
    seen = []

    async def take(value):
        seen.append(value)

    take.__annotations__["value"] = kind
    return lr.tool(**options)(take), seen


async def outcome(tool, *calls, **options):
    model = Script([call(tool.name, **arguments) for arguments in calls])
    async with running(lr.Rig(lr.Loop("main", model=model, tools=[tool]), **options)) as session:
        await session.ask("go")
        return await results(session)


async def output(kind, text):
    async with running(lr.Loop("main", model=Script(*[text] * 5), output=kind)) as session:
        return (await session.ask("go")).output


def has_all_of(shown, written):
    """Whether `shown` is `written`, but for the defaults that it adds."""
    if isinstance(written, dict):
        return all(has_all_of(shown[key], item) for key, item in written.items())
    if isinstance(written, list):
        return all(has_all_of(*pair) for pair in zip(shown, written, strict=True))
    return json.dumps(shown) == json.dumps(written)


TYPES = [
    (Annotated[int, Field(le=5)], 5, 5, [6, True, 1.5]),
    (Annotated[int, at.Interval(gt=0, le=5)] | None, 5, 5, [0]),
    (Annotated[list[str], at.Len(1, 2)], ["a"], ["a"], [[]]),
    (Annotated[str, pydantic.StringConstraints(pattern="^a")], "ab", "ab", ["b"]),
    (Annotated[int, msgspec.Meta(ge=1), Field(le=5)], 5, 5, [0, 6]),
    (dict[str, list[pydantic.PositiveInt]], {"a": [1]}, {"a": [1]}, [{"a": [0]}]),
    (pydantic.conint(le=5), 5, 5, [6]),
    (Annotated[int, AfterValidator(abs), Field(le=5)], 5, 5, [6]),
    (Small, 5, 5, [6]),
    (Line, {"count": 5}, Line(5, 1), [{"count": 6}, {"count": 1, "spare": 3}, {"count": 1, "typo": 1}]),
    (Box[pydantic.PositiveInt], {"item": 1}, Box(1), [{"item": 0}]),
    (Bounded, {"limit": 5}, {"limit": 5}, [{"limit": 6}]),
    (Mixed, {"size": 5, "card": {"by": "card"}}, Mixed(5, Card(by="card")), [{"size": 6, "card": {"by": "card"}}]),
    (Annotated[list[Point], Field(max_length=1)], [{"x": 1}], [Point(1)], [[{"x": 1}] * 2, [{}]]),
    (Annotated[list[Filter], Field(max_length=1)], [{"tag": "a"}], [{"tag": "a"}], [[{}]]),
    (Point | Named, {"name": "a"}, Named("a"), [{}]),
    (Card | Bank, {"by": "bank", "from": "x"}, Bank(by="bank", **{"from": "x"}), [{"by": "cash"}]),
    (Annotated[Card | Bank, Field(discriminator="by")], {"by": "card"}, Card(by="card"), [{}]),
    (Node, {"child": {"child": None}}, Node(child=Node()), [{"child": 1}]),
    (Dated, {"on": "2026-01-02"}, Dated(on=NOON.date()), [{"on": 0}]),
    (Meeting, {"at": "2026-01-02T12:00"}, Meeting(NOON), [{"at": 0}]),
    (list[datetime.time], ["12:00"], [NOON.time()], [[12]]),
    (Iterable[int], [1], [1], [["a"]]),
    (tuple[int, str], [1, "a"], (1, "a"), [[1], [1, 2], [1, "a", 1]]),
    (set[int], [2, 1], {1, 2}, [["a"]]),
    (uuid.UUID, "AB" * 16, uuid.UUID("ab" * 16), [1]),
    (pydantic.HttpUrl, "https://example.com/", pydantic.HttpUrl("https://example.com/"), [""]),
    (pydantic.SecretStr, "word", pydantic.SecretStr("word"), [1]),
    (Literal[0.5, 1.5], 0.5, 0.5, [2.5]),
]


@pytest.mark.parametrize(("kind", "given", "expected", "wrong"), TYPES)
async def test_what_a_type_says_is_shown_and_enforced(kind, given, expected, wrong):
    tool, seen = taking(kind)
    _, *bad = await outcome(tool, *[{"value": value} for value in [given, *wrong]])
    assert seen == [expected]
    assert all("Invalid arguments" in result.text for result in bad)
    schema = jsonschema.Draft202012Validator(tool.schema)
    assert schema.is_valid({"value": given})
    assert not any(schema.is_valid({"value": value}) for value in wrong)
    assert await output(kind, json.dumps(given)) == expected
    if kind is not Meeting and kind != list[datetime.time]:  # those gain their seconds
        assert has_all_of(tool.normalize({"value": given}), {"value": given})


def test_every_array_says_what_its_items_are():
    for kind, items in (list, {}), (tuple[float, float], {"type": "number"}):
        assert taking(kind)[0].schema["properties"]["value"]["items"] == items


def by_pydantic(kind):
    return Annotated[kind, Field(title="Either way")]


@pytest.mark.parametrize("dressed", [lambda kind: kind, by_pydantic])
@pytest.mark.parametrize(
    ("kind", "loose", "exact", "wrong"),
    [
        (int, ["3", 3.0, "3.0", " 3"], 3, [3.7, "3.7", True, "03", "", 1e22, "3.00000000000000001", None, "1_0"]),
        (float | None, ["0.5"], 0.5, ["NaN", "1e999", True]),
        (bool, ["true", "True"], True, [1, "1", "yes"]),
        (Level, ["1"], 1, ["2"]),
        (Literal["auto"] | int, ["3"], 3, ["x"]),
        (list[int], ["[3]", ["3"], '["3"]'], [3], ["3", 3]),
        (dict[str, bool], ['{"a": "false"}'], {"a": False}, ["[]"]),
        (Point | None, ['{"x": 3}', {"x": "3", "y": None}], {"x": 3, "y": 0}, [{"x": None}, {"x": "6"}]),
        (Card | Bank, [{"by": "card", "cents": "3"}], {"by": "card", "cents": 3}, [{"by": "card", "cents": True}]),
    ],
)
async def test_only_what_is_unambiguous_and_loses_nothing_is_coerced(dressed, kind, loose, exact, wrong):
    tool, seen = taking(dressed(kind))
    await outcome(tool, *[{"value": value} for value in [exact, *loose, *wrong]])
    assert list(map(repr, seen)) == [repr(seen[0])] * (1 + len(loose))
    assert {json.dumps(tool.normalize({"value": value})) for value in loose} == {json.dumps({"value": exact})}
    tool, seen = taking(dressed(kind), strict=True)
    await outcome(tool, *[{"value": value} for value in loose])
    assert seen == []


@pytest.mark.parametrize("kind", [str, int | str, list[int] | str, Any, by_pydantic(int | str)])
async def test_text_stays_text_where_text_is_allowed(kind):
    tool, seen = taking(kind)
    await outcome(tool, {"value": "3"}, {"value": "[3]"})
    assert sorted(seen) == ["3", "[3]"]


async def test_what_pydantic_marks_strict_is_not_coerced_and_a_validator_sees_what_was_written():
    tool, seen = taking(pydantic.StrictInt)
    assert ((await outcome(tool, {"value": "3"}))[0].status, seen) == ("error", [])
    tool, seen = taking(Annotated[list[str], BeforeValidator(lambda text: text.split(","))])
    await outcome(tool, {"value": "a,b"})
    assert (seen, tool.normalize({"value": "a,b"})) == ([["a", "b"]], {"value": ["a", "b"]})


async def test_fields_give_defaults_and_aliases_and_null_means_the_default():
    shared = []

    @lr.tool
    async def send(
        sender: str = Field(alias="from", description="Who."),
        force: bool = Field(False),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        schema: Annotated[int, Field(default=2)] = Field(le=5),
        limit: Annotated[int | None, Field(default=10)] = 10,
        log: list[int] = shared,
    ):
        return [sender, force, tags, schema, limit, log is shared]

    nulls = {"from": "me", "force": None, "tags": None, "schema": None, "limit": None, "log": None}
    omitted, nulled, missing = await outcome(send, {"from": "me"}, nulls, {"sender": "me"})
    assert json.loads(omitted.text) == ["me", False, [], 2, 10, True]
    assert json.loads(nulled.text) == ["me", False, [], 2, None, True]
    assert "$.from" in missing.text
    assert send.normalize(nulls) == {"from": "me", "force": False, "tags": [], "schema": 2, "limit": None, "log": []}
    assert send.schema["required"] == ["from"]
    assert send.schema["properties"]["from"] == {"type": "string", "description": "Who."}


async def test_prepare_and_the_gate_get_the_values_that_run():
    class Payment(BaseModel):
        cents: Annotated[int, AfterValidator(lambda cents: cents * 100)]
        to: str = Field(exclude=True)
        fee: int = 0

        @pydantic.model_validator(mode="after")
        def charge(self):
            self.fee = 5
            return self

    prepared = []

    @lr.tool(approval=True, prepare=lambda payment: prepared.append(payment.cents) or Request())
    async def pay(payment: Payment, note: str = ""):
        return payment.cents

    model = Script(call("pay", payment='{"cents": "3", "to": "me"}'))
    async with running(lr.Loop("main", model=model, tools=[pay])) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        assert gate.arguments == {"payment": {"cents": 300, "to": "me", "fee": 5}, "note": ""}
        await session.answer(gate.id, "approve")
        await ticket.reply()
        assert ((await results(session))[0].text, set(prepared)) == ("300", {300})


@attrs.frozen
class Unchecked:
    size: Annotated[int, Field(le=5)]


@pytest.mark.parametrize(
    "kind", [Unchecked, list[Unchecked] | Card, Annotated[int, range(5)], Annotated[datetime.time, at.Timezone(None)]]
)
def test_what_cannot_be_enforced_gets_a_warning_that_names_the_parameter(kind):
    with pytest.warns(UserWarning, match="^value: .* enforced") as caught:
        taking(kind)
    assert [warning.filename for warning in caught] == [__file__]


def test_an_attrs_converter_gets_a_warning():
    @attrs.frozen
    class Tag:
        name: str = attrs.field(converter=str.lower)

    with pytest.warns(UserWarning, match=r"^value: the converter of Tag\.name"):
        taking(Tag)


async def test_another_librarys_field_never_arrives_as_a_value():
    async def purge(force: bool = dataclasses.field(default=False)):
        return "ran"

    with pytest.warns(UserWarning, match="^force: "):
        assert (await outcome(lr.tool(purge), {}))[0].status == "error"


async def test_only_the_names_that_the_schema_needs_must_exist():
    class Local(BaseModel):
        size: int

    def describe(item: "Lock", ctx: "ToolContext") -> "Lock":
        return Request()

    async def look(ctx: "ToolContext", item: "Local", lock: "Lock") -> "Lock":
        return [ctx.loop, item.size]

    tool = lr.tool(prepare=describe)(functools.partial(look, lock=None))
    assert (await outcome(tool, {"item": {"size": 1}}))[0].text == '["main", 1]'
    with pytest.raises(lr.errors.DefinitionError, match=r"lock.*TYPE_CHECKING"):
        lr.tool(look)


async def test_parameters_of_every_kind():
    @lr.tool
    def join(ctx: lr.ToolContext, first: int, /, *rest: int, last: int = 0, **labels: str):
        return [first, rest, last, labels]

    full, bare, clash = await outcome(
        join, {"first": 1, "rest": [2], "labels": {"a": "b"}}, {"first": 1}, {"first": 1, "labels": {"last": "x"}}
    )
    assert (json.loads(full.text), json.loads(bare.text)) == ([1, [2], 0, {"a": "b"}], [1, [], 0, {}])
    assert "may not have the key `last`" in clash.text


@pytest.mark.parametrize(
    "docstring",
    [
        "Args:\n    other: No.\n    speed (dict(a, b)): Slow: or\n        quick.\n\nReturns:\n    speed: No.",
        "Returns:\n    speed: No.\n\nArguments:\n  speed:\n    Slow: or quick.\n  other: No.",
        "Parameters\n----------\nother, speed : str, optional\n    Slow: or\n    quick.\n\nReturns\n---\nspeed\n  No.",
        ":param other: No speed: here.\n:param list[str] speed: Slow: or\n    quick.\n:type speed: str",
        "Returns:\n    It.\n\n@param speed: Slow: or quick.",
        "speed: Slow: or quick.\nother: No.",
        "Parameters:\n- `speed`: Slow: or quick.",
    ],
)
def test_each_docstring_style_gives_the_whole_description(docstring):
    def ship(speed: str):
        pass

    ship.__doc__ = f"Ship it.\n\n{docstring}"
    assert lr.tool(ship).schema["properties"]["speed"]["description"] == "Slow: or quick."


def test_plain_tools_need_no_pydantic():
    program = """
import sys, typing, warnings
import annotated_types
import looprig_trio as lr
def plain(a: int, b: list[str] | None = None): pass
assert lr.tool(plain).normalize({"a": "3"}) == {"a": 3, "b": None}
assert not {"pydantic", "wcmatch"} & sys.modules.keys()
sys.modules["pydantic"] = None
def bounded(a: typing.Annotated[int, annotated_types.Le(5)]): pass
lr.tool(bounded)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "a: Le(le=5) is neither shown to the model nor enforced" in done.stderr


@dataclasses.dataclass
class Order:
    total: decimal.Decimal = decimal.Decimal("1.10")
    itself: object = None

    def __post_init__(self):
        self.itself = self


def cursor():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    try:
        yield from database.execute("select 1 as id")
    finally:
        database.close()


async def count_to_two():
    yield 1
    yield 2


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (cursor, [{"id": 1}]),
        (count_to_two, [1, 2]),
        (
            lambda: {"a": map(str, range(2)), "b": collections.deque([b"text", b"\xff"])},
            {"a": ["0", "1"], "b": ["text", "/w=="]},
        ),
        (lambda: {None: 1, (1, "a"): 2, NOON.date(): {3: 4}.values()}, {"null": 1, '[1, "a"]': 2, "2026-01-02": [4]}),
        (lambda: [Card(by="card"), Point(1), Path("a")], [{"by": "card", "cents": 0}, {"x": 1, "y": 0}, "a"]),
        (Order, {"total": "1.10", "itself": "(the enclosing Order)"}),
        (object, "(object, with no data to show)"),
    ],
)
async def test_a_result_is_shown_as_its_data(make, expected):
    [result] = await outcome(lr.tool(name="give")(lambda: make()), {})
    assert json.loads(result.text) == expected


async def test_an_iterator_may_be_endless_or_fail():
    def failing():
        yield 1
        raise lr.ToolError("the connection dropped")

    [endless] = await outcome(lr.tool(name="give")(lambda: itertools.count()), {})
    [failed] = await outcome(lr.tool(name="give")(lambda: failing()), {})
    assert endless.text.endswith('are left out)"]')
    assert (failed.status, failed.text) == ("error", "the connection dropped")


async def test_images_and_documents_may_be_anywhere_in_a_result():
    pdf, image = lr.Document(b"%PDF", "application/pdf"), lr.Image(b"png")
    values = [pdf, {"scan": image, "pages": [pdf]}, lr.Document(b"x" * 101, "application/pdf")]
    give = lr.tool(name="give")(lambda index: values[index])
    alone, nested, huge = await outcome(give, *[{"index": n} for n in range(3)], limits=lr.Limits(input_bytes=100))
    assert alone.content == (pdf,)
    assert nested.content == (lr.Text('{"scan": "(attachment 1)", "pages": ["(attachment 2)"]}'), image, pdf)
    assert "too large" in huge.text


@pytest.mark.parametrize(
    "dress",
    [
        '<think>Maybe {"name": "no"}, or [ "</think>\n%s',
        'Maybe {"name": "no"} :-[\n</think>\n%s',
        "<think></think>```json\n%s\n```",
        'Like {"name": "no"}, as in [1]:\r\n```JSON\r\n%s\r\n```\r\nAnything else?',
        "```%s```",
        "Here it is:\n%s",
    ],
)
@pytest.mark.parametrize(
    ("kind", "value"), [(Named, Named('``` </think> "}')), (list[int], [2]), (bool, True), (str, "[a] <think> ```")]
)
async def test_an_answer_is_found_however_it_is_dressed(dress, kind, value):
    assert await output(kind, dress % msgspec.json.encode(value).decode()) == value


@pytest.mark.parametrize(
    "text",
    [
        '<think>{"name": "a"}',
        '<think>{"name": "a"}</think> I cannot say.',
        '{"cut": [{"name": "a"}, {"na',
        '{wrong: {"name": "a"}}',
        'Either {"name": "a"} or {"name": "b"}.',
        *[unit * 30_000 for unit in ("{", '{"\\', "<think>", "```", "[] ", '"')],
    ],
    ids=lambda text: text[:20],
)
async def test_a_draft_a_fragment_or_a_choice_is_no_answer(text):
    with pytest.raises(lr.errors.TurnFailedError, match="invalid_output"):
        await output(Named, text)
