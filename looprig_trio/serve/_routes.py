"""What each route does. docs/http.md is their contract."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

import trio
from starlette.requests import Request
from starlette.responses import Response

from .._journal.replay import replay
from .._journal.wire import status_json, value_json
from .._rig.definitions import find_loop
from .._state.data import Input
from .._state.fold import fold
from ..errors import LeaseHeldError, LooprigError, SessionError
from ..errors._base import describe
from ..event import DurableEvent, TurnDone, TurnFailed
from ..protocols._report import ShutdownReport
from ._answers import Problem, json_response
from ._parsing import message_of, read_body, seconds, whole_number
from ._service import Service
from ._stream import EventStream

_PAGE, _LARGEST_PAGE = 100, 1000
_REPLY_WAIT_SECONDS = 30
_POLL_SECONDS = 0.1


async def health(service: Service, request: Request) -> Response:
    service.runtime._sessions.check_open()
    await service.runtime.list_sessions(limit=1)
    return json_response({"status": "ok"})


async def list_sessions(service: Service, request: Request) -> Response:
    query = request.query_params
    limit = whole_number("limit", query.get("limit", str(_PAGE)), 1, _LARGEST_PAGE)
    found = await service.runtime.list_sessions(state=query.get("state"), after=query.get("after", ""), limit=limit + 1)
    after = found[limit - 1].id if len(found) > limit else None
    return json_response({"sessions": [status_json(status) for status in found[:limit]], "next": after})


async def status(service: Service, request: Request) -> Response:
    return json_response(status_json(await service.runtime.status(request.path_params["id"])))


async def events(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    last_seq = (await service.runtime.status(id)).last_seq
    # A browser that reconnects sends the header, and its first URL again.
    if resumed := request.headers.get("last-event-id"):
        return EventStream(service, id, whole_number("Last-Event-ID", resumed, 0, last_seq))
    return EventStream(service, id, whole_number("after", request.query_params.get("after", "0"), 0, last_seq))


async def submit(service: Service, request: Request) -> Response:
    id, key = request.path_params["id"], request.headers.get("idempotency-key")
    if id in (".", ".."):
        raise Problem(400, "invalid_argument", f"a session cannot be called {id!r} here: clients drop that from a URL")
    optional = {"context": object, "steer": bool, "loop": str}
    options = await read_body(request, service.max_body, {"input": str | list}, optional)
    message = message_of(options.pop("input"), options.get("context"), key, service.rig.limits.input_bytes)
    if "loop" in options and find_loop(service.rig, options["loop"]) is None:
        raise Problem(404, "loop_not_found", f"the rig has no loop named {options['loop']!r:.250}")
    session = await service.runtime.session(id)
    ticket = await session.submit(message, key=key, **options)
    path = f"/sessions/{quote(id, safe='')}/inputs/{quote(ticket.id, safe='')}/reply"
    location = quote(request.scope.get("root_path", "")) + path
    return json_response({"session_id": id, "input_id": ticket.id}, 202, {"location": location})


async def reply(service: Service, request: Request) -> Response:
    id, input_id = request.path_params["id"], request.path_params["input_id"]
    deadline = trio.current_time() + seconds("wait", request.query_params.get("wait", _REPLY_WAIT_SECONDS))
    end = await _wait_for_end(service, id, input_id, deadline)
    outcome: dict[str, Any] = {"state": "pending" if end is None else "interrupted"}
    if isinstance(end, TurnDone):
        outcome = {"state": "done", "text": end.text, "usage": value_json(end.usage), "truncated": end.truncated}
    elif isinstance(end, TurnFailed):
        outcome = {"state": "failed", "reason": end.reason, "detail": end.detail}
    return json_response({"session_id": id, "input_id": input_id, **outcome}, 202 if end is None else 200)


async def _wait_for_end(service: Service, id: str, input_id: str, deadline: float) -> DurableEvent | None:
    def find(inputs: dict[str, Input]) -> Input:
        if input_id not in inputs:
            raise Problem(404, "input_not_found", f"session {id!r} has no input {input_id!r:.250}")
        return inputs[input_id]

    if session := await service.owned(id):
        find(session._host.state.inputs)
        with trio.move_on_at(deadline), suppress(LooprigError):  # the journal says how it ended
            await session.ticket(input_id).reply()
        if session._hub.has_ended(input_id):
            return session._host.state.end_of(input_id)
        if trio.current_time() >= deadline:
            return None
    runtime = service.runtime
    state = await replay(runtime._ledgers, id, (await runtime.status(id)).last_seq)
    find(state.inputs)
    while state.end_of(input_id) is None and trio.current_time() < deadline:
        service.runtime._sessions.check_open()
        await trio.sleep(_POLL_SECONDS)
        for event in await runtime.read_events(id, state.seq):
            fold(state, event)
    return state.end_of(input_id)


async def interrupt(service: Service, request: Request) -> Response:
    id, runtime = request.path_params["id"], service.runtime
    stored = await runtime.status(id)
    if not (stored.unfinished or stored.holder):
        return json_response({"interrupted": False})
    # One that has to be restored must not resume first, or a tool could start before the interrupt lands.
    running = runtime._sessions.live.get(id)
    session = await runtime.session(id, create=False, unfinished="interrupt")
    was_running = session._supervisor is running
    return json_response({"interrupted": await session.interrupt() if was_running else stored.unfinished})


async def answer(service: Service, request: Request) -> Response:
    fields = await read_body(request, service.max_body, {"decision": str}, {"by": str, "reason": str, "text": str})
    session = await service.runtime.session(request.path_params["id"], create=False)
    return json_response({"decision": await session.answer(request.path_params["gate_id"], **fields)})


async def shut_down(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    grace = seconds("grace", (await read_body(request, service.max_body, {}, {"grace": int | float})).get("grace", 0))
    holder = (await service.runtime.status(id)).holder
    if (session := await service.owned(id)) is None:
        if holder not in (None, service.runtime._sessions.services.leases.holder):
            raise LeaseHeldError(id, str(holder))
        return json_response({"report": None})
    try:
        await session.shutdown(grace=grace)
    except SessionError as error:
        raise Problem(500, error.kind, str(error), report=_report_json(session.shutdown_report)) from None
    return json_response({"report": _report_json(session.shutdown_report)})


def _report_json(report: ShutdownReport | None) -> dict[str, Any]:
    assert report is not None
    steps = [
        {"name": step.name, "duration": step.duration, "error": "; ".join(map(describe, step.errors))}
        for step in report.steps
    ]
    return {"reason": report.reason, "duration": report.duration, "steps": steps, "stragglers": report.stragglers}
