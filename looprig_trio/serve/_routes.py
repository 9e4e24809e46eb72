"""What each route does. docs/http.md is their contract."""

import json
import math
import secrets
import time
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from .. import Session, SessionRef
from ..errors import InvalidArgumentError, SessionError, SessionErrorKind
from ..event import DurableEvent, SessionStopped, TurnDone, TurnFailed
from ..timeline import CONTENT_SECURITY_POLICY, render
from ..wire import to_json
from ._answers import Problem, for_clients, json_response, problem_for
from ._listing import cursor_after, limit_of, query_of
from ._parsing import check_new_id, check_storable, input_of, read_body, read_result, seconds, whole_number
from ._service import ClientService, Service
from ._stream import EventStream, send_events

_PAGE = 100
_REPLY_WAIT_SECONDS = 30
_TOKEN_SECONDS = 60


def _ref(service: ClientService, request: Request) -> SessionRef:
    """The ref through which to send a command to the request's session.

    A server that is closing takes no command, even for a session that another server has.
    """
    service.check_open()
    return service.client.ref(request.path_params["id"])


def _location(request: Request, *segments: str) -> dict[str, str]:
    path = "".join(f"/{quote(segment, safe='')}" for segment in ("sessions", *segments))
    return {"location": quote(request.scope.get("root_path", "")) + path}


async def health(service: Service, request: Request) -> Response:
    service.check_open()
    await service.runtime.list_sessions(limit=1)
    return json_response({"status": "ok"})


async def list_sessions(service: ClientService, request: Request) -> Response:
    limit, order = limit_of(request), request.query_params.get("order", "id")
    found = await service.client.list_sessions(**query_of(request, order), limit=limit + 1)
    after = cursor_after(found[limit - 1], order) if len(found) > limit else None
    return json_response({"sessions": [to_json(status) for status in found[:limit]], "next": after})


async def status(service: ClientService, request: Request) -> Response:
    return json_response(to_json(await service.client.status(request.path_params["id"])))


async def history(service: Service, request: Request) -> Response:
    async with service.whole_reads:
        messages = await service.runtime.ref(request.path_params["id"]).history(loop=request.query_params.get("loop"))
        return json_response({"messages": [to_json(message) for message in messages]})


async def timeline(service: ClientService, request: Request) -> Response:
    headers = {
        "content-security-policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
        "cache-control": "no-store",
    }
    async with service.whole_reads:
        return Response(await render(service.client, request.path_params["id"]), 200, headers, "text/html")


async def events(service: Service, request: Request) -> Response:
    id = request.path_params["id"]
    last_seq = (await service.runtime.status(id)).last_seq
    # A browser that reconnects sends the header, and its first URL again.
    if resumed := request.headers.get("last-event-id"):
        after = whole_number("Last-Event-ID", resumed, 0, last_seq)
    else:
        after = whole_number("after", request.query_params.get("after", "0"), 0, last_seq)
    return EventStream(partial(send_events, service, id, after, last_seq), service.keep_alive)


async def read_token(service: Service, request: Request) -> Response:
    id = service.runtime.ref(request.path_params["id"]).id
    fields = await read_body(request, service.max_body, {}, {"ttl": int | float})
    expires_at = math.ceil(time.time() + seconds("ttl", fields.get("ttl", _TOKEN_SECONDS)))
    await service.access.check_as(request, "GET", id, "events")
    return json_response({"read_token": service.access.make_token(id, expires_at), "expires_at": expires_at})


async def submit(service: Service, request: Request) -> Response:
    id, key = request.path_params["id"], request.headers.get("idempotency-key")
    check_new_id(id)
    optional = {"context": object, "steer": bool, "loop": str, "delay": int | float, "until_next": bool}
    options = await read_body(request, service.max_body, {"input": str | list | dict}, optional)
    input = input_of(options.pop("input"), service.limits.input_parts)
    check_storable("context", options.get("context"))
    if key == "":
        raise InvalidArgumentError("Idempotency-Key is empty")
    # The session would refuse it too, but only after it had been created.
    if "loop" in options and options["loop"] not in (loop.name for loop in service.runtime.rig.loops):
        raise Problem(404, "loop_not_found", f"the rig has no loop named {options['loop']!r:.250}")
    ticket = await _ref(service, request).submit(input, key=key, **options)
    location = _location(request, id, "inputs", ticket.id, "reply")
    return json_response({"session_id": id, "input_id": ticket.id}, 202, location)


async def reply(service: Service, request: Request) -> Response:
    wait = seconds("wait", request.query_params.get("wait", _REPLY_WAIT_SECONDS))
    with service.until_the_server_stops():
        end = await _outcome(service, request, wait)
        return json_response(_outcome_json(service, request, end), 202 if end is None else 200)
    raise Problem(503, SessionErrorKind.SESSION_CLOSING, "the server is stopping; ask again")


async def cancel(service: Service, request: Request) -> Response:
    end = await _outcome(service, request)
    if end is None or isinstance(end, TurnFailed):  # any other end stays as it is, so nothing is restored for it
        await _ref(service, request).ticket(request.path_params["input_id"]).cancel()
        end = await _outcome(service, request, _REPLY_WAIT_SECONDS)
    return json_response(_outcome_json(service, request, end), 202 if end is None else 200)


async def retry(service: ClientService, request: Request) -> Response:
    id, input_id = request.path_params["id"], request.path_params["input_id"]
    await _outcome(service, request)  # refuses an unknown input by name
    await _ref(service, request).ticket(input_id).retry()
    location = _location(request, id, "inputs", input_id, "reply")
    return json_response({"session_id": id, "input_id": input_id}, 202, location)


async def _outcome(service: ClientService, request: Request, wait: float = 0) -> DurableEvent | None:
    id, input_id = service.client.ref(request.path_params["id"]).id, request.path_params["input_id"]
    try:
        return await service.client.read_outcome(id, input_id, wait=wait)
    except InvalidArgumentError:
        raise Problem(404, "input_not_found", f"session {id!r} has no input {input_id!r:.250}") from None


def _outcome_json(service: Service, request: Request, end: DurableEvent | None) -> dict[str, Any]:
    ids = {"session_id": request.path_params["id"], "input_id": request.path_params["input_id"]}
    if isinstance(end, TurnDone):
        answer = {"text": end.text, "usage": to_json(end.usage), "truncated": end.truncated}
        if end.is_json or end.loop in service.workflows:
            answer["output"] = json.loads(end.text) if end.is_json else end.text
        if len(service.runtime.rig.loops) > 1:
            answer["loop"] = end.loop
        return {**ids, "state": "done", **answer}
    if isinstance(end, TurnFailed):
        steps = {"step_ids": end.step_ids, "unknown_steps": end.unknown_steps}
        return {**ids, "state": "failed", "reason": end.reason, "detail": end.detail, **steps}
    return {**ids, "state": "pending" if end is None else "interrupted"}


async def interrupt(service: ClientService, request: Request) -> Response:
    fields = await read_body(request, service.max_body, {}, {"loop": str, "queued": bool})
    # In the query too, as for `history`: to overlook it there would be to stop everything.
    fields.setdefault("loop", request.query_params.get("loop"))
    return json_response({"interrupted": await _ref(service, request).interrupt(**fields)})


async def answer(service: ClientService, request: Request) -> Response:
    optional = {"by": str, "reason": str, "text": str, "arguments": dict}
    fields = await read_body(request, service.max_body, {"decision": str}, optional)
    check_storable("arguments", fields.get("arguments"))
    ref, gate_id = _ref(service, request), request.path_params["gate_id"]
    return json_response({"decision": await ref.answer(gate_id, **fields, unscreened=service.unscreened)})


async def complete(service: ClientService, request: Request) -> Response:
    fields = await read_result(request, service.max_body)
    await _ref(service, request).complete(request.path_params["call_id"], **fields, unscreened=service.unscreened)
    return json_response({"call_id": request.path_params["call_id"]})


async def dismiss(service: ClientService, request: Request) -> Response:
    return json_response({"dismissed": await _ref(service, request).dismiss(request.path_params["trouble_id"])})


async def set_values(service: Service, request: Request) -> Response:
    check_new_id(id := request.path_params["id"])
    values = (await read_body(request, service.max_body, {"values": dict}, {}))["values"]
    check_storable("values", values)
    await _ref(service, request).set_values(**values)
    return json_response({"session_id": id})  # not the values: `authorize` may let a client write and not read


async def schedule(service: Service, request: Request) -> Response:
    check_new_id(id := request.path_params["id"])
    required = {"name": str, "input": str | list | dict, "cron": str}
    fields = await read_body(request, service.max_body, required, {"tz": str})
    fields["input"] = input_of(fields["input"], service.limits.input_parts)
    await _ref(service, request).schedule(**fields)
    return json_response({"session_id": id, "name": fields["name"]})


async def unschedule(service: Service, request: Request) -> Response:
    fields = await read_body(request, service.max_body, {"name": str}, {})
    return json_response({"removed": await _ref(service, request).unschedule(fields["name"])})


async def fork(service: Service, request: Request) -> Response:
    fields = await read_body(request, service.max_body, {}, {"id": str, "before": str})
    id = service.runtime.ref(fields.get("id", secrets.token_hex(12))).id  # known now, so that `authorize` can see it
    check_new_id(id)
    await service.access.check_as(request, "POST", id, "fork")
    async with service.whole_reads:
        await service.runtime.fork(request.path_params["id"], before=fields.get("before"), id=id)
    return json_response({"session_id": id}, 201, _location(request, id, "status"))


async def shut_down(service: Service, request: Request) -> Response:
    id, runtime = request.path_params["id"], service.runtime
    grace = seconds("grace", (await read_body(request, service.max_body, {}, {"grace": int | float})).get("grace", 0))
    last_seq = (await runtime.status(id)).last_seq
    session = await runtime.live_session(id)

    async def report() -> dict[str, Any] | None:
        return _whole_report(session) if session else await _stored_report(service, id, last_seq)

    try:
        await (session or runtime.ref(id)).shutdown(grace=grace)
    except SessionError as error:
        if error.kind is not SessionErrorKind.CONTEXT_DONE:
            raise
        raise problem_for(error, 500, error.kind, report=await report()) from None
    return json_response({"report": await report()})


def _whole_report(session: Session) -> dict[str, Any]:
    report = session.shutdown_report
    assert report is not None
    steps = [
        {"name": step.name, "duration": step.duration, "error": "; ".join(map(for_clients, step.errors))}
        for step in report.steps
    ]
    return {"reason": report.reason, "duration": report.duration, "steps": steps, "stragglers": report.stragglers}


async def _stored_report(service: Service, id: str, after: int) -> dict[str, Any] | None:
    """Read the report of a teardown in another runtime from its `SessionStopped`, if there is one past `after`.

    It has only what the owner wrote before it let go of the journal.
    """
    while events := await service.runtime.read_events(id, after, _PAGE):
        for event in events:
            if isinstance(event, SessionStopped):
                steps = [{"name": step.name, "duration": step.duration, "error": step.error} for step in event.steps]
                duration = sum(step.duration for step in event.steps)
                return {"reason": event.reason, "duration": duration, "steps": steps, "stragglers": event.stragglers}
        after = events[-1].seq
    return None
