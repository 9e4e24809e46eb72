"""Turning what a client sent into checked values. All of it comes before a session is touched."""

import base64
import json
import re
from collections.abc import Mapping
from itertools import islice
from types import UnionType
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request

from .. import Document, Image, Text, UserMessage
from ..errors import InputTooLargeError, InvalidArgumentError
from ._answers import Problem

MAX_SECONDS = 300
_MAX_DEPTH = 100
_LONGEST_NAME = 255
_MAX_TOKENS = 1_000_000
# A string, or what opens or follows a value. The last quote is optional, or a string with no end would be quadratic.
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[,\[{]', re.DOTALL)
_JSON_NAMES: dict[type | UnionType, str] = {
    str: "text",
    bool: "true or false",
    dict: "a JSON object",
    int | float: "a number",
    str | list | dict: "text, a list of parts, or a JSON object",
}

_Kinds = Mapping[str, type | UnionType]


def check_path(request: Request) -> None:
    try:
        unquote(request.scope.get("raw_path") or b"", errors="strict")
    except UnicodeDecodeError:  # the server has replaced those bytes, which would give two ids one session
        raise InvalidArgumentError("the path is not percent-encoded UTF-8") from None


def whole_number(name: str, text: str, least: int, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,19}", text) and least <= int(text) <= most):
        raise InvalidArgumentError(f"{name} must be a whole number from {least} to {most}; got {text!r:.50}")
    return int(text)


def seconds(name: str, value: str | float) -> float:
    try:
        if 0 <= (number := float(value)) <= MAX_SECONDS:
            return number
    except (ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{name} must be from 0 to {MAX_SECONDS} seconds; got {value!r:.50}")


def check_new_id(id: str) -> None:
    if id in (".", ".."):
        raise InvalidArgumentError(f"a session cannot be called {id!r} here: clients drop that from a URL")


async def read_json(request: Request, limit: int) -> object:
    """Read the request's body as JSON. An empty body counts as an empty object."""
    declared = request.headers.get("content-length", "")
    if re.fullmatch("[0-9]{1,100}", declared) and int(declared) > limit:
        raise Problem.body_too_large(limit)
    body = await request.body()
    # Counted before parsing, since a value of three bytes takes some eighty in memory.
    if len(body) > _MAX_TOKENS and next(islice(_TOKEN.finditer(body), _MAX_TOKENS, None), None):
        raise Problem(413, "input_too_large", f"the body has over {_MAX_TOKENS:,} strings, commas and brackets")
    try:
        return json.loads(body.decode("utf-8-sig") or "{}", parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        why = "nested too deeply" if isinstance(error, RecursionError) else "it has bad bytes, NaN or a vast number"
        if isinstance(error, json.JSONDecodeError):
            why = f"see line {error.lineno}, column {error.colno}"
        raise InvalidArgumentError(f"the body is not JSON in UTF-8: {why}") from error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


async def read_body(request: Request, limit: int, required: _Kinds, optional: _Kinds) -> dict[str, Any]:
    """Read the body as a JSON object with the given fields, and return those that are not null."""
    return _fields("the body", await read_json(request, limit), required, optional)


def _fields(where: str, value: object, required: _Kinds, optional: _Kinds) -> dict[str, Any]:
    kinds = {**required, **optional}
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{where} must be a JSON object; its fields are: {', '.join(kinds)}")
    for name, item in value.items():
        if name not in kinds:
            raise InvalidArgumentError(f"{where} has no field {name!r:.50}; its fields are: {', '.join(kinds)}")
        is_flag_for_number = isinstance(item, bool) and kinds[name] == int | float
        if item is not None and (is_flag_for_number or not isinstance(item, kinds[name])):
            raise InvalidArgumentError(f"in {where}, {name} must be {_JSON_NAMES[kinds[name]]}")
    for name in required:
        if value.get(name) is None:
            raise InvalidArgumentError(f"{where} needs the field {name!r}")
    return {name: item for name, item in value.items() if item is not None}


async def read_result(request: Request, limit: int) -> dict[str, Any]:
    """Read the arguments of `complete`. A `result` of null is a value, unless it stands beside an error."""
    body = await read_json(request, limit)
    fields = _fields("the body", body, {}, {"result": object, "error": str})
    if len(fields) > 1 or not (fields or (isinstance(body, dict) and "result" in body)):
        raise InvalidArgumentError("the body needs the field 'result' or the field 'error', and not both")
    check_storable("result", fields.get("result"))
    return fields


def input_of(input: str | list[Any] | dict[str, Any], most_parts: int) -> UserMessage | dict[str, Any]:
    if not isinstance(input, dict):
        return message_of(input, most_parts)
    check_storable("input", input)
    return input


def message_of(input: str | list[Any], most_parts: int) -> UserMessage:
    if not input:
        raise InvalidArgumentError("input is empty")
    if isinstance(input, str):
        return UserMessage(input)
    if len(input) > most_parts:
        raise InputTooLargeError(len(input), most_parts, "parts")
    return UserMessage([_part(f"input[{n}]", part) for n, part in enumerate(input)])


def _part(where: str, part: object) -> Text | Image | Document:
    if isinstance(part, str):
        return Text(part)
    kind = part.get("type") if isinstance(part, dict) else None
    of_a_file = {"type": str, "data": str, "media_type": str}
    if kind in ("text", "Text"):  # events spell it with a capital
        return Text(_fields(where, part, {"type": str, "text": str}, {})["text"])
    if kind in ("image", "Image"):
        image = _fields(where, part, of_a_file, {})
        if not re.fullmatch("image/[a-z0-9.+-]{1,100}", image["media_type"]):
            raise InvalidArgumentError(f"in {where}, media_type must be that of an image, such as image/png")
        return Image(_decoded(where, image["data"]), image["media_type"])
    if kind in ("document", "Document"):
        document = _fields(where, part, of_a_file, {"name": str})
        if not re.fullmatch("[a-z]{1,20}/[A-Za-z0-9.+_-]{1,100}", document["media_type"]):
            raise InvalidArgumentError(f"in {where}, media_type must be a media type, such as application/pdf")
        if len(document.get("name", "")) > _LONGEST_NAME:
            raise InvalidArgumentError(f"in {where}, name is over {_LONGEST_NAME} characters")
        return Document(_decoded(where, document["data"]), document["media_type"], name=document.get("name"))
    raise InvalidArgumentError(f'{where} must be text, or an object whose type is "text", "image" or "document"')


def _decoded(where: str, text: str) -> bytes:
    try:
        data = base64.b64decode(text.encode("ascii").translate(None, b" \t\r\n"), validate=True)  # `base64` wraps lines
    except ValueError as error:
        raise InvalidArgumentError(f"in {where}, data is not base64") from error
    if not data:
        raise InvalidArgumentError(f"in {where}, data is empty")
    return data


def check_storable(name: str, value: object) -> None:
    # What only just parses here would overflow the stack of a tool that reads it.
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    if nested:
        raise InvalidArgumentError(f"{name} is nested more than {_MAX_DEPTH} levels deep")
    try:
        json.dumps(value, allow_nan=False)
    except ValueError as error:  # such as 1e999, which was read as infinity
        raise InvalidArgumentError(f"{name} cannot be stored: it has a number that is not finite") from error
