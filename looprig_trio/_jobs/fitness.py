"""Whether a rig can carry on a call that an earlier one has gated or begun. It runs validators, and nothing else."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeAlias

from .._base.logs import log
from .._base.text import clip
from .._rig.definitions import AnyLoop, Loop, Workflow, input_of
from .._rig.function import FunctionTool
from .._state.data import Call, State, Turn
from ..errors import ToolError
from ..protocols import Tool
from ..protocols._tool import is_optional
from .approved import Approved, all_values
from .json_schema import UNCHECKED, misfit

InThread: TypeAlias = Callable[[Callable[[], str | None]], Awaitable[str | None]]

_DETAIL_BYTES = 1000


def schema_digest(tool: Tool) -> str:
    """What tells whether the schema of a tool that does not check its own arguments has changed since a gate opened."""
    if isinstance(tool, FunctionTool):
        return ""
    return hashlib.sha256(json.dumps(tool.schema, default=_plain, skipkeys=True).encode()).hexdigest()[:16]


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else None


async def why_unfit(
    state: State, turn: Turn, call: Call, definition: AnyLoop | None, tools: Mapping[str, Tool], in_thread: InThread
) -> str | None:
    """Why a loop with this definition and these tools could not carry the call on, if it could not."""
    loop, name = state.loops[turn.loop_id].name, call.request.name
    # A function that has done nothing may as well be told that what it was given does not fit.
    has_acted = call.function is not None and bool(call.function.steps or call.gate_id)
    try:
        if turn.is_workflow:
            if not isinstance(definition, Workflow):
                return f"the rig has no workflow named {loop!r}"
            if has_acted:
                input_of(definition, state.inputs[turn.id].accepted.message)
        elif not isinstance(definition, Loop):
            return f"the rig has no Loop named {loop!r}"
        elif name not in tools:
            hint = "; an optional server may be down" if any(map(is_optional, definition.tools)) else ""
            return f"the loop {loop!r} has no tool named {name!r}{hint}"
        elif call.function is not None and not tools[name].durable:
            return f"the tool {name!r} is no longer durable"
        elif has_acted or not call.started:
            await _check_arguments(tools[name], call, in_thread)
    except Exception as error:
        what = f"its input does not fit {loop!r}" if turn.is_workflow else f"the call does not fit {name!r}"
        if isinstance(error, ToolError) or (turn.is_workflow and isinstance(error, ValueError)):
            return clip(f"{what}: {error}", _DETAIL_BYTES)
        log.exception("checking what %r was given raised", name)  # its text may hold a secret
        return f"{what}: checking it raised {type(error).__name__}"
    return None


async def _check_arguments(tool: Tool, call: Call, in_thread: InThread) -> None:
    approved = Approved.at(call.shown)
    values = all_values(tool, (approved.pin(tool, call.request) if approved else call.request).arguments)
    # Under the schema that the gate opened with, only the tool can say: a server may take more than it declares.
    if call.shown and schema_digest(tool) not in ("", call.shown.schema_digest):
        problem = await in_thread(partial(misfit, values, tool.schema))
        if problem is not None and not problem.startswith(UNCHECKED):
            raise ToolError(problem)
