"""From what a client sent to checked values. All of it comes before a session is touched."""

import base64
import re
from collections.abc import Mapping
from types import UnionType
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request

from .._base.text import dump_json, parse_json
from .._rig.limits import Limits
from .._session.checks import Checks
from ..errors import InvalidArgumentError
from ..messages import Image, Text, UserMessage
from ._answers import Problem

MAX_SECONDS = 300
_MAX_DEPTH = 100
_JSON_NAMES: dict[type | UnionType, str] = {
    str: "text",
    bool: "true or false",
    int | float: "a number",
    str | list: "text, or a list of parts",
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


async def read_body(request: Request, limit: int, required: _Kinds, optional: _Kinds) -> dict[str, Any]:
    """The fields of a JSON object. No body is an empty object."""
    declared = request.headers.get("content-length", "")
    if re.fullmatch("[0-9]{1,100}", declared) and int(declared) > limit:
        raise Problem.body_too_large(limit)
    body = await request.body()
    try:
        value = parse_json(body.decode("utf-8-sig") or "{}")
    except ValueError as error:
        raise InvalidArgumentError(f"the body is not JSON in UTF-8: {error}") from None
    return _fields("the body", value, required, optional)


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


def message_of(input: str | list[Any], context: object, key: str | None, limit: int) -> UserMessage:
    """Refuses what the session would, so that a refused input does not create one."""
    if not input:
        raise InvalidArgumentError("input is empty")
    if key == "":
        raise InvalidArgumentError("Idempotency-Key is empty")
    parts = [Text(input)] if isinstance(input, str) else [_part(f"input[{n}]", part) for n, part in enumerate(input)]
    message = UserMessage(parts)
    Checks(Limits(input_bytes=limit)).submit(message, key, context, False, None, 0)
    return message


def _part(where: str, part: object) -> Text | Image:
    if isinstance(part, str):
        return Text(part)
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "Text"):  # events spell it with a capital
        return Text(_fields(where, part, {"type": str, "text": str}, {})["text"])
    if kind not in ("image", "Image"):
        raise InvalidArgumentError(f'{where} must be text, or an object whose type is "text" or "image"')
    image = _fields(where, part, {"type": str, "data": str, "media_type": str}, {})
    if not re.fullmatch("image/[a-z0-9.+-]{1,100}", image["media_type"]):
        raise InvalidArgumentError(f"in {where}, media_type must be that of an image, such as image/png")
    try:
        data = base64.b64decode("".join(image["data"].split()), validate=True)  # `base64` wraps its lines
    except ValueError as error:
        raise InvalidArgumentError(f"in {where}, data is not base64: {error}") from None
    if not data:
        raise InvalidArgumentError(f"in {where}, data is empty")
    return Image(data, image["media_type"])


def _context_json(context: object) -> str | None:
    # What only just parses here would overflow the stack of a tool that reads it.
    level = [context]
    for _ in range(_MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    if nested:
        raise InvalidArgumentError(f"context is nested more than {_MAX_DEPTH} levels deep")
    try:
        return None if context is None else dump_json(context)
    except ValueError as error:
        raise InvalidArgumentError(f"context cannot be stored: {error}") from None
