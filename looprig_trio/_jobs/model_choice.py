"""Asking a loop's function which model a session gets."""

import inspect

import trio

from .._rig.definitions import Loop
from ..errors import ModelError
from ..errors._base import safe_text
from ..models._callers import Caller, current_caller
from ..protocols import Model
from .jobs import sole_error
from .site import Environment
from .wrong_loop import ADVICE, is_asyncio_under_trio


async def model_of(loop: Loop, env: Environment) -> Model:
    """The loop's model, or that which its function gives for the session's `deps`. It is user code, so for a job.

    Raises a `ModelError` that names only the type of what went wrong, since a value or a message may hold a key.
    """
    if not callable(loop.model) or isinstance(loop.model, Model):
        return loop.model
    function, timeout = f"the model function of {loop.name!r}", env.limits.prepare_timeout
    token = current_caller.set(Caller())  # by which a `Limited` knows that it is made for one call
    try:
        with trio.move_on_after(timeout) as waiting:
            given = loop.model(env.deps)
            model = await given if inspect.isawaitable(given) else given
    except Exception as raised:
        error = sole_error(raised)
        why = ADVICE if is_asyncio_under_trio(error) else safe_text(error)
        raise ModelError(f"{function} failed: {why}") from error
    finally:
        current_caller.reset(token)
    if waiting.cancelled_caught:
        raise ModelError(f"{function} took over {timeout:g} s (Limits.prepare_timeout)")
    if not isinstance(model, Model) or isinstance(model, type):
        raise ModelError(f"{function} must return an object with respond(), not {type(model).__name__}")
    return model
