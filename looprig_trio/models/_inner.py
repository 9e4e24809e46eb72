"""Asking a model from inside another, where the runtime cannot see which it is."""

from collections.abc import Awaitable, Callable

import attrs

from ..errors import ModelError
from ..messages import Usage
from ..protocols import Emit, ModelRequest, ModelResponse
from ._callers import Caller, Source, current_caller, name_of
from ._holds import hold_if_asked, refuse_if_held


async def ask_inner(
    model: object, respond: Callable[[ModelRequest, Emit], Awaitable[ModelResponse]], request: ModelRequest, emit: Emit
) -> ModelResponse:
    """Call `respond`, which is `model`'s: unless that is held, and with its name on its tokens."""
    if (caller := current_caller.get()) is None:  # outside a runtime
        token = current_caller.set(Caller())
        try:
            return await ask_inner(model, respond, request, emit)
        finally:
            current_caller.reset(token)
    refuse_if_held(model, caller)
    name, refusals = name_of(model), caller.refusals
    source = Source(name or id(model))

    async def emit_marked(delta: str | Usage | ModelError) -> None:
        await emit(source.mark(delta) if isinstance(delta, Usage) else delta)

    try:
        response = await respond(request, emit_marked)
    except BaseException as error:
        source.failed = True
        if isinstance(error, Exception):
            hold_if_asked(model, error, caller, refusals)
        raise
    if not isinstance(response, ModelResponse):
        return response  # for the runtime to refuse
    response = attrs.evolve(response, usage=source.mark(response.usage), model=response.model or name)
    caller.replies += (response,)
    return response
