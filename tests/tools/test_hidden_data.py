"""A result shows data, and nothing that its class keeps from view."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr, computed_field, field_serializer, model_serializer

import looprig_trio as lr
from support import Script, call, journal, results, running, until

KEY = "hunter2"


async def shown(value):
    give = lr.tool(name="give")(lambda: value)
    async with running(lr.Loop("a", model=Script(call("give")), tools=[give])) as session:
        await session.ask("go")
        return (await results(session))[0].text


@dataclasses.dataclass(frozen=True)
class Dataclass:
    name: str = "ada"
    token: str = dataclasses.field(default=KEY, repr=False)


@attrs.frozen
class Attrs:
    name: str = "ada"
    token: str = attrs.field(default=KEY, repr=False)
    masked: str = attrs.field(default=KEY, repr=lambda _: "***")
    _private: str = KEY


class Model(BaseModel, frozen=True):
    name: str = "ada"
    token: str = Field(KEY, repr=False, serialization_alias="Token")
    excluded: str = Field(KEY, exclude=True)

    @computed_field(repr=False)
    def header(self) -> str:
        return f"Bearer {self.token}"


@pydantic.dataclasses.dataclass(frozen=True)
class PydanticDataclass:
    name: str = "ada"
    token: Annotated[str, Field(repr=False)] = KEY
    excluded: str = Field(KEY, exclude=True)


class Holder(BaseModel):
    held: Any


class Page(BaseModel):
    held: Iterable[Any]
    beside: Any = None


class Computing(BaseModel):
    source: Any = Field(exclude=True)

    @computed_field
    def held(self) -> Any:
        return self.source


class Enveloped(Holder):
    @model_serializer(mode="wrap")
    def envelop(self, dump):
        return {"data": dump(self)}


class Struct(msgspec.Struct):
    held: Any


class Pair(NamedTuple):
    held: Any


PLACES = {
    "alone": lambda value: value,
    "containers": lambda value: {"a": [(value,)], "b": {value}},
    "key": lambda value: {value: 1},
    "model": lambda value: Holder(held={1: [Holder(held=value)]}),
    "set in a model": lambda value: Holder(held={value}),
    "iterable field": lambda value: Page(held=[value]),
    "iterable field beside an object": lambda value: Page(held=[value], beside=object()),
    "generator in a model": lambda value: Holder(held=iter([value])),
    "computed field": lambda value: Computing(source=value),
    "serializer": lambda value: Enveloped(held=value),
    "root model": lambda value: pydantic.RootModel[list[Any]]([value]),
    "struct": Struct,
    "named tuple": Pair,
}


@pytest.mark.parametrize("kind", [Dataclass, Attrs, Model, PydanticDataclass])
@pytest.mark.parametrize("place", PLACES)
async def test_a_hidden_field_is_left_out_at_any_depth(kind, place):
    text = await shown(PLACES[place](kind()))
    assert (KEY in text, "ada" in text) == (False, True)


@pytest.mark.parametrize("kind", [Dataclass, Attrs, Model, PydanticDataclass])
async def test_a_hidden_field_is_left_out_of_a_key_in_a_model(kind):
    assert KEY not in await shown(Holder(held={kind(): 1}))


async def test_an_iterator_in_a_nested_model_shows_only_plain_items():
    text = await shown(Holder(held=[Page(held=[Model()]), Page(held=[1])]))
    assert (KEY in text, "items are not shown" in text, json.loads(text)["held"][1]["held"]) == (False, True, [1])


async def test_a_named_tuple_may_mask_itself():
    class Url(NamedTuple):
        password: str

        def __repr__(self):
            return "db://***"

    assert json.loads(await shown({"url": Url(KEY)})) == {"url": "db://***"}


async def test_a_row_keeps_columns_that_share_a_name():
    class Row:  # as SQLAlchemy's
        _fields = ("id", "id")

        def __iter__(self):
            return iter((1, 77))

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

    assert json.loads(await shown([Row()])) == [[["id", 1], ["id", 77]]]


async def test_fields_that_an_orm_has_unloaded_are_loaded():
    class Hero(BaseModel):
        name: str

        def __getattr__(self, name):
            return vars(self).setdefault(name, "ada") if name == "name" else super().__getattr__(name)

    assert json.loads(await shown(Hero.model_construct())) == {"name": "ada"}


async def test_what_pydantic_itself_masks_stays_masked():
    class Public(BaseModel):
        name: str

    class Stored(Public):
        password: str

    class Answer(BaseModel):
        user: Public
        card: str
        key: SecretStr

        @field_serializer("card")
        def last_digits(self, card):
            return card[-2:]

    answer = Answer(user=Stored(name="ada", password=KEY), card="4242", key=KEY)
    expected = [{"user": {"name": "ada"}, "card": "42", "key": "**********"}, "**********"]
    assert json.loads(await shown([answer, SecretStr(KEY)])) == expected


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic 1 does not run there")
async def test_a_model_of_pydantic_1():
    from pydantic import v1

    class Old(v1.BaseModel):
        key: v1.SecretStr = v1.SecretStr(KEY)
        token: str = v1.Field(KEY, repr=False)
        others: list[Any] = []

    expected = {"key": "**********", "others": [{"key": "**********", "others": []}, {"name": "ada"}]}
    assert json.loads(await shown(Old(others=[Old(), Dataclass()]))) == expected


class Client:
    def __init__(self):
        self.api_key = KEY

    def __repr__(self):
        return f"Client({self.api_key})"

    def to_dict(self):
        return vars(self)


class Slotted:
    __slots__ = ("api_key",)

    def __init__(self):
        self.api_key = KEY


@pytest.mark.parametrize("value", [Client(), Slotted(), SimpleNamespace(key=KEY), ConnectionError(KEY)], ids=range(4))
async def test_any_other_object_shows_only_its_type(value):
    assert json.loads(await shown(Holder(held=value))) == {"held": f"({type(value).__name__}, with no data to show)"}


async def test_an_object_may_speak_for_itself_and_a_named_tuple_keeps_its_names():
    class Job(Client):
        def __str__(self):
            return "job 17"

    assert json.loads(await shown(Job())) == "job 17"
    assert json.loads(await shown([Pair(1)])) == [{"held": 1}]


async def test_a_gate_shows_what_was_written_for_an_object_with_no_data():
    @lr.tool(approval=True)
    async def connect(client: Annotated[str, pydantic.AfterValidator(lambda _: Client())]): ...

    async with running(lr.Loop("a", model=Script(call("connect", client="eu")), tools=[connect])) as session:
        await session.submit("go")
        await until(session.gates)
        assert session.gates()[0].arguments == {"client": "eu"}


@dataclasses.dataclass
class Misread:
    port: int = dataclasses.field(default_factory=lambda: int(KEY))


class MisreadModel(BaseModel):
    port: int = Field(default_factory=lambda: int(KEY))


@pytest.mark.parametrize("kind", [Misread, MisreadModel])
async def test_the_error_of_a_default_factory_is_logged_and_not_stored(kind, caplog):
    @lr.tool
    async def connect(to: kind): ...

    model, store = Script(call("connect", to={}), "{}", "{}", "{}"), lr.MemoryStore()
    async with running(lr.Loop("a", model=model, tools=[connect], output=kind), store) as session:
        with pytest.raises(lr.errors.TurnFailedError, match="raised ValueError"):
            await session.ask("go")
    assert (KEY in repr(await journal(store)), KEY in caplog.text) == (False, True)
