"""The tools with which a loop directs its children, or hands its conversation on.

They are idempotent tools like any other. A child's input has the id of the call that sent it, so a call that
runs again after a restore finds that input, and goes back to waiting for it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from .._base.kinds import SessionErrorKind as Kind
from .._base.kinds import TurnFailureReason
from .._base.text import write_json
from .._rig.definitions import AnyLoop, Rig, Workflow, input_schema
from .._rig.function import tool
from .._state.commands import Delegate, HandOff
from .._state.data import LoopState
from .._state.turns import report_of
from .._state.wants import BuiltinTool
from ..command import Submit
from ..errors import InputRejectedError, OutcomeUnknownError, SessionError, ToolError, TurnRejectedError
from ..event import TurnDone, TurnFailed
from ..messages import UserMessage
from ..protocols import Tool, ToolContext
from .context import CallScope
from .site import Site, Until

_LISTED = 256


def _site_of(ctx: ToolContext) -> Site:
    assert isinstance(ctx, CallScope)
    return ctx.site


def _child(ctx: ToolContext, agent_id: str) -> LoopState:
    child = _site_of(ctx).state.loops.get(agent_id)
    if child is None or child.parent_id != ctx.loop_id:
        advice = "One that had finished is gone once the conversation is summarised. See list_agents, or start another"
        raise ToolError(f"{Kind.LOOP_NOT_FOUND}: you have no agent {agent_id!r}. {advice}.")
    return child


async def _delegate(ctx: ToolContext, name: str, child_id: str | None, text: str, wait: bool) -> dict[str, str]:
    site, call_id = _site_of(ctx), ctx.call_id
    state, hub = site.state, site.session.hub
    try:
        if call_id not in state.inputs:
            await _send(site, call_id, name, child_id, text, wait)
    except SessionError as error:
        if site.closing:
            raise  # leaves the call open, for the restore
        raise ToolError(str(error)) from error
    child_id = state.delegations[call_id].child_id
    if not wait:
        return {"agent_id": child_id, "state": "working", "note": "Its report will come as a message."}
    await hub.until(lambda: hub.has_ended(call_id))
    end = state.end_of(call_id)
    if isinstance(end, TurnDone):
        return report_of(child_id, end)
    if not isinstance(end, TurnFailed):
        raise ToolError(f"The agent {child_id} was stopped before it answered.")
    if end.reason is TurnFailureReason.LOOP_UNDEFINED:
        raise OutcomeUnknownError(f"{end.detail}.")
    raise ToolError(f"The agent {child_id} failed ({end.reason}): {end.detail}")


async def _send(site: Site, call_id: str, name: str, child_id: str | None, text: str, wait: bool) -> None:
    """Give a child its input. The intent is stored first, so a restore never finds a child that nobody asked for."""
    loops, is_new = site.session.loops, child_id is None
    assert site.turn_id is not None
    loops.check_open()
    child_id = child_id or f"{name}-{site.session.new_id(Kind.LOOP_ID_GENERATION_FAILED)}"
    await loops.send(site.loop.id, Delegate(site.turn_id, call_id, child_id, wait, is_new), Until.STORED)
    loops.check_open()
    child = loops.start(name, loops.state.delegations[call_id].child_id, call_id, site.loop.id)
    try:
        await loops.send(child.id, Submit(input_id=call_id, message=UserMessage(text), steer=not is_new), Until.DECIDED)
    except TurnRejectedError as error:
        rejected = InputRejectedError(error.reason, error)
        raise SessionError(Kind.DELEGATE_ADMISSION_COMMIT_FAILED, cause=rejected) from rejected


async def start_agent(agent: str, task: str, ctx: ToolContext, wait: bool = True) -> dict[str, str]:
    """Start an agent on a task. It sees nothing but the task, so put in all that it needs.

    With wait, the result is its answer; call this several times at once to work in parallel.
    Without, you go on, and its report comes later as a message.
    """
    site = _site_of(ctx)
    allowed = getattr(site.definition, "delegates", ())
    if agent not in allowed and ctx.call_id not in site.state.inputs:
        raise ToolError(f"{Kind.LOOP_NOT_FOUND}: you may start only {', '.join(allowed)}.")
    return await _delegate(ctx, agent, None, task, wait)


async def message_agent(agent_id: str, message: str, ctx: ToolContext, wait: bool = True) -> dict[str, str]:
    """Send a message to an agent that you started. It remembers its earlier work. wait is as for start_agent."""
    return await _delegate(ctx, _child(ctx, agent_id).name, agent_id, message, wait)


async def list_agents(ctx: ToolContext) -> dict[str, Any]:
    """List the agents that you started, and whether each is working or idle."""
    state, loop = _site_of(ctx).state, _site_of(ctx).loop
    agents = [
        {"agent_id": id, "agent": state.loops[id].name, "state": "working" if id in state.busy else "idle"}
        for id in loop.children[-_LISTED:]
    ]
    return {"agents": agents, "older_not_listed": len(loop.children) - len(agents)}


async def stop_agent(agent_id: str, ctx: ToolContext) -> dict[str, str]:
    """Stop an agent that you started, and those that it started. It sends no report, and can be messaged again."""
    loops = _site_of(ctx).session.loops
    was_working = await loops.interrupt(loops.state.family(_child(ctx, agent_id).id))
    return {"agent_id": agent_id, "previous_state": "working" if was_working else "idle", "state": "idle"}


async def hand_off(agent: str, ctx: ToolContext) -> str:
    """Hand this conversation to another agent. It sees all that has been said, and answers from now on."""
    _, session, loop, turn_id, _ = site = _site_of(ctx)
    assert turn_id is not None
    allowed = getattr(site.definition, "handoffs", ())
    if agent not in allowed:
        raise ToolError(f"{Kind.LOOP_NOT_FOUND}: you may hand off only to {', '.join(allowed)}.")
    # Calls run side by side. Of several handoffs in one reply, the first is to win however they are scheduled.
    earlier = takewhile(lambda call: call.request.id != ctx.call_id, site.state.turns[turn_id].calls.values())
    rivals = [call for call in earlier if call.request.name == "hand_off"]
    await session.hub.until(lambda: all(call.result is not None for call in rivals))
    await session.loops.send(loop.id, HandOff(turn_id, ctx.call_id, agent), Until.DECIDED)
    return f"The conversation is now with {agent}, who carries on from here."


def builtin_tools(rig: Rig, loop: AnyLoop) -> Sequence[Tool]:
    handoffs = getattr(loop, "handoffs", ())
    if not (loop.delegates or handoffs):
        return ()
    return _builtin_tools(loop.delegates, handoffs, _introduce(rig, loop.delegates), _introduce(rig, handoffs))


def _introduce(rig: Rig, names: Sequence[str]) -> str:
    about = ""
    for other in (each for each in rig.loops if each.name in names):
        schema = input_schema(other) if isinstance(other, Workflow) else None
        takes = "" if schema is None else f" Its task must be JSON text with this schema: {write_json(schema)}"
        if said := getattr(other, "description", "") + takes:
            about += f"\n\n{other.name}: {said}"
    return about


@cache
def _builtin_tools(
    delegates: tuple[str, ...], handoffs: tuple[str, ...], of_delegates: str, of_handoffs: str
) -> Sequence[Tool]:
    tools = []
    if delegates:
        tools.append(_builtin(start_agent, delegates, of_delegates))
        tools += [_builtin(message_agent), _builtin(list_agents), _builtin(stop_agent)]
    if handoffs:
        tools.append(_builtin(hand_off, handoffs, of_handoffs))
    return tools


def _builtin(function: Callable[..., Any], agents: Sequence[str] = (), about: str = "") -> Tool:
    made = tool(function)
    if agents:
        made.schema["properties"]["agent"]["enum"] = list(agents)
    description = made.description + about
    return BuiltinTool(
        name=made.name,
        description=description,
        schema=made.schema,
        run=made.run,
        normalize=made.normalize,
        idempotent=True,
    )
