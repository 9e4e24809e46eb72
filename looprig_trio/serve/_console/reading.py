"""What the page reads: statuses, with their cost and the controls that are off. It is no contract for programs."""

import json
import time
from typing import Any

import trio
from starlette.requests import Request
from starlette.responses import Response

from ... import SessionStatus
from ...event import CommandApplied, GateResolved
from ...prices import cost_of
from ...wire import to_json
from .._answers import json_response
from .._parsing import whole_number
from .._service import ClientService, Service
from .visible import refusal_of, visible_page

_EVENTS_SEARCHED = 1000


async def sessions(service: ClientService, request: Request) -> Response:
    page = await visible_page(service, request)
    return json_response({"sessions": await _shown(service, page.sessions), "next": page.next, "now": time.time()})


async def session(service: ClientService, request: Request) -> Response:
    """One session. With `after`, it also says who has decided which gates since then, and what was refused."""
    id, after = service.client.ref(request.query_params.get("id", "")).id, request.query_params.get("after")
    await service.access.check_as(request, "GET", id, "status")
    status, events = await service.client.status(id), []
    if after and not await refusal_of(service.access.check_as(request, "GET", id, "events")):
        events = await service.client.read_events(id, whole_number("after", after, 0, 2**62), _EVENTS_SEARCHED)
    decided = [to_json(event) for event in events if isinstance(event, GateResolved)]
    outcomes = (json.loads(event.outcome_json) for event in events if isinstance(event, CommandApplied))
    refused = [outcome["message"] for outcome in outcomes if "error" in outcome]
    [shown] = await _shown(service, [status])
    return json_response(shown | {"decided": decided, "refused": refused, "now": time.time()})


async def _shown(service: ClientService, statuses: list[SessionStatus]) -> list[dict[str, Any]]:
    def costs() -> list[str | None]:
        found = (cost_of(status.usage_by_model) for status in statuses)
        return [None if cost is None else str(cost) for cost in found]

    # In a thread, since the first takes a second.
    priced = await trio.to_thread.run_sync(costs, limiter=service.pricing) if statuses else []
    return [
        to_json(status)
        | {"cost": cost, "off": _controls_off(service, status)}
        # As text, since JavaScript would round a large integer.
        | {"values": [(key, json.dumps(value, ensure_ascii=False)) for key, value in status.values.items()]}
        for status, cost in zip(statuses, priced, strict=True)
    ]


def _controls_off(service: ClientService, status: SessionStatus) -> dict[str, str]:
    """Why typed `text`, or a `result`, cannot be sent to the session from here."""
    rig = service.client.rig
    if service.unscreened or (rig and status.rig in (rig.name, None)):
        return {}
    advice = "Start the console with that rig as --rig, or with --unscreened"
    if isinstance(service, Service):
        advice = "Use the console of a server that has that rig"
    hooks = ("text", "input", status.input_hooks), ("result", "tool", status.tool_hooks)
    return {
        sent: f"the session's rig has {kind} hooks, which cannot run here. {advice}." for sent, kind, on in hooks if on
    }
