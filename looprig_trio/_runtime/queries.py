"""From the filters of `list_sessions` to a query for the store."""

import math
from collections.abc import Mapping
from typing import Any

from .._base.kinds import SessionState
from .._journal.journals import Journals, check_session_id
from .._session.checks import check_count
from ..errors import InvalidArgumentError
from ..protocols import Query
from ..stores._entries import GATE, IN_TROUBLE, LONGEST_VALUE, value_tag

_MOST_VALUES = 16
_LONGEST_TEXT = 1000


async def query_for(
    journals: Journals,
    prefix: str,
    rig: str | None,
    state: str | None,
    where: Mapping[str, Any] | None,
    has_gates: bool | None,
    has_trouble: bool | None,
    order: str,
    after: str | tuple[float, str],
    limit: int,
) -> Query:
    check_count("limit", limit, 1)
    _need(state is None or state in tuple(SessionState), f"state must be one of {', '.join(SessionState)}", state)
    _need(order in ("id", "updated"), "order must be 'id' or 'updated'", order)
    _need(_is_name(prefix), "prefix must be printable text", prefix)
    _need(rig is None or (_is_name(rig) and rig), "rig must be a rig's name, such as rig.name", rig)
    has = {GATE: has_gates, IN_TROUBLE: has_trouble}
    for name, given in ("has_gates", has_gates), ("has_trouble", has_trouble):
        _need(isinstance(given, bool | None), f"{name} must be True, False or None", given)
    tags = (*_tags_of(where), *(tag for tag, wanted in has.items() if wanted))
    after_time = None
    if order == "updated" and isinstance(after, tuple):
        fits = len(after) == 2 and type(after[0]) in (int, float) and 0 <= after[0] < 2**53
        _need(fits, "after must be an id, or (status.updated_at, status.id)", after)
        after_time, after = after
    elif order == "updated" and after:
        after_time = (await journals.row(str(after))).updated_at
    if after:
        check_session_id(after)
    return Query(
        limit=limit,
        prefix=prefix,
        rigs=() if rig is None else (rig,),
        state=None if state is None else str(state),
        tags=tags,
        without=tuple(tag for tag, wanted in has.items() if wanted is False),
        newest_first=order == "updated",
        after=str(after or ""),
        after_time=after_time,
    )


def _tags_of(where: Mapping[str, Any] | None) -> list[str]:
    fits = where is None or (isinstance(where, Mapping) and len(where) <= _MOST_VALUES)
    _need(fits, f"where must be a mapping of at most {_MOST_VALUES} values, such as {{'stage': 'paid'}}", where)
    tags = []
    for key, value in (where or {}).items():
        is_json = isinstance(key, str) and not (isinstance(value, float) and not math.isfinite(value))
        tag = value_tag(key, value) if is_json else None
        _need(tag, f"where compares numbers, booleans and strings of up to {LONGEST_VALUE:,} characters", {key: value})
        tags.append(tag or "")
    return tags


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and len(text) <= _LONGEST_TEXT


def _need(condition: object, rule: str, given: object) -> None:
    if not condition:
        raise InvalidArgumentError(f"{rule}; got {given!r:.250}")
