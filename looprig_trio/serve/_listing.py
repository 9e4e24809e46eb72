"""The query of a list of sessions, and its cursor."""

import json
import math
from typing import Any

from starlette.requests import Request

from .. import SessionStatus
from ..errors import InvalidArgumentError
from ._parsing import whole_number

_PAGE, _LARGEST_PAGE = 100, 1000


def limit_of(request: Request) -> int:
    return whole_number("limit", request.query_params.get("limit", str(_PAGE)), 1, _LARGEST_PAGE)


def query_of(request: Request, order: str) -> dict[str, Any]:
    """The arguments of `list_sessions` that a request gives, but for `limit`."""
    given = request.query_params
    query: dict[str, Any] = {name: given[name] for name in ("prefix", "rig", "state") if name in given}
    query |= {name: _flag(name, given[name]) for name in ("has_gates", "has_trouble") if name in given}
    if "where" in given:
        query["where"] = _object(given["where"])
    if after := given.get("after"):
        query["after"] = _place(after) if order == "updated" else after
    return query | {"order": order}


def cursor_after(status: SessionStatus, order: str) -> str:
    return cursor_at(status.updated_at, status.id) if order == "updated" else status.id


def cursor_at(updated_at: float, id: str) -> str:
    """A place in the order `updated`. It has the time, so it stays where it is when its session changes or goes."""
    return f"{updated_at!r}:{id}"


def _place(cursor: str) -> tuple[float, str]:
    time, _, id = cursor.partition(":")
    try:
        if id and math.isfinite(float(time)):
            return float(time), id
    except ValueError:
        pass
    raise InvalidArgumentError(f"with order=updated, after must be the `next` of such a list; got {cursor!r:.50}")


def _flag(name: str, text: str) -> bool:
    if text not in ("true", "false"):
        raise InvalidArgumentError(f"{name} must be true or false; got {text!r:.50}")
    return text == "true"


def _object(text: str) -> dict[str, Any]:
    try:
        if isinstance(where := json.loads(text), dict):
            return where
    except (ValueError, RecursionError):
        pass
    raise InvalidArgumentError(f'where must be a JSON object, such as {{"stage": "paid"}}; got {text!r:.50}')
