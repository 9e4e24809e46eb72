"""Which sessions a request may see: those whose status `authorize` would let it read."""

import secrets
from collections.abc import Awaitable
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ... import SessionStatus
from .._answers import Problem, problem_of
from .._listing import cursor_after, cursor_at, limit_of, query_of
from .._service import ClientService

_LOOKED_AT, _MOST_LOOKED_AT = 500, 5000  # sessions for one page, and that if they all changed at one moment
_MOMENT_SECONDS = 1e-5


class Page(NamedTuple):
    """Sessions, newest first."""

    sessions: list[SessionStatus]
    next: str | None


async def refusal_of(check: Awaitable[None]) -> Problem | None:
    """How `authorize` refuses, if it does. Its failures are raised, or they would pass for an empty list."""
    try:
        await check
    except (Problem, HTTPException) as error:
        if (problem := problem_of(error)).status < 400 or problem.status in (401, 403, 404):
            return problem
        raise
    return None


async def visible_page(service: ClientService, request: Request) -> Page:
    access = service.access
    refusal = await refusal_of(access.check_at(request, "GET", "/sessions"))
    if refusal:
        # In some apps, knowing an id is what lets somebody in. So whoever may not list sessions needs leave to search
        # here, and does not get it by a rule that lets them read any id at all.
        await access.check(request)
        if not await refusal_of(access.check_as(request, "GET", secrets.token_hex(12), "status")):
            raise refusal
    query = query_of(request, "updated")
    page = await _search(service, request, query, limit_of(request))
    if page.sessions or not refusal:
        return page
    # With a prefix, a cursor would let a stranger spell out others' ids.
    return Page([], None if query.get("prefix") else page.next)


async def _search(service: ClientService, request: Request, query: dict[str, Any], limit: int) -> Page:
    access, found, looked_at, last = service.access, list[SessionStatus](), 0, None
    batch = limit + 1 if access.is_all_or_nothing else max(limit + 1, _LOOKED_AT // 4)
    while looked_at < _MOST_LOOKED_AT:
        statuses = await service.client.list_sessions(**query, limit=batch)
        for status in statuses:
            if last and looked_at >= _LOOKED_AT and last.updated_at - status.updated_at > _MOMENT_SECONDS:
                # Between two sessions, so that the cursor needs the id of neither.
                return Page(found, cursor_at((last.updated_at + status.updated_at) / 2, "-"))
            looked_at, last = looked_at + 1, status
            if access.is_all_or_nothing or not await refusal_of(access.check_as(request, "GET", status.id, "status")):
                if len(found) == limit:
                    return Page(found, cursor_after(found[-1], "updated"))
                found.append(status)
        if len(statuses) < batch:
            return Page(found, None)
        query = query | {"after": (statuses[-1].updated_at, statuses[-1].id)}
    raise Problem(400, "invalid_argument", "there are too many sessions to look through; give a prefix")
