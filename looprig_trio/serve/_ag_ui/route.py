"""The routes of a run and of Stop. What they refuse gets an HTTP status, and no events."""

import secrets
from contextlib import suppress

from ag_ui import core as ag
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from ...errors import InvalidArgumentError, SessionNotFoundError
from .._answers import json_response
from .._parsing import check_new_id, check_storable, read_json
from .._service import Service
from .._stream import EventStream
from .run import Run
from .sharing import STOPPED, Sharing


async def run(service: Service, request: Request) -> Response:
    id = service.runtime.ref(request.path_params["id"]).id
    check_new_id(id)
    body = await read_json(request, service.max_body)
    check_storable("the body", body)
    try:
        input = ag.RunAgentInput.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise InvalidArgumentError(f"the body is not a RunAgentInput: {where}: {first['msg']}") from None
    if input.thread_id != id:  # `authorize` has seen only the path
        raise InvalidArgumentError(f"threadId must be the id in the path, {id!r}; got {input.thread_id!r:.250}")
    for name, entries in ("resume", input.resume), ("tools", input.tools):
        if len(entries or ()) > service.limits.input_parts:
            raise InvalidArgumentError(f"{name} has over {service.limits.input_parts:,} entries")
    service.check_open()
    sharing: Sharing = request.app.state.sharing
    return EventStream(Run(service, sharing, input).produce, service.keep_alive)


async def stop(service: Service, request: Request) -> Response:
    """Stop a thread's turns and queued messages, and leave a mark for the runs whose messages are not stored yet."""
    ref, stopped = service.runtime.ref(request.path_params["id"]), False
    check_new_id(ref.id)
    with suppress(SessionNotFoundError):
        stopped = await ref.interrupt(queued=True)
    await ref.set_values(**{STOPPED: secrets.token_hex(8)})
    # Again, for a message whose run looked for the mark just before it was there.
    return json_response({"interrupted": await ref.interrupt(queued=True) or stopped})
