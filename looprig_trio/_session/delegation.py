"""The four tools with which a loop directs its children.

They are idempotent tools like any other. A child's input has the id of the call that sent it, so a call that
runs again after a restore finds that input, and goes back to waiting for it.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from .._actors.loop.calls import WaitingTool
from .._base.kinds import SessionErrorKind as Kind
from .._base.kinds import TurnFailureReason
from .._base.text import clip, dump_json
from .._jobs.context import CallScope
from .._rig.function import tool
from .._state.fold import Ending, Input, LoopState, Turn
from ..errors import InputRejectedError, OutcomeUnknownError, SessionError, ToolError, TurnRejectedError
from ..event import DelegationRequested, InputAccepted, LoopStarted, TurnDone, TurnFailed, TurnRejected
from ..messages import UserMessage
from ..protocols import Tool, ToolContext

if TYPE_CHECKING:
    from .supervisor import Supervisor

_LISTED = 256


class _Parent:
    """The loop that is calling one of these tools."""

    def __init__(self, ctx: ToolContext) -> None:
        assert isinstance(ctx, CallScope)
        assert ctx._turn is not None
        self.session = cast("Supervisor", ctx._host)
        self.turn, self.loop, self.call_id = ctx._turn, ctx._loop, ctx.call_id
        self.earlier = self.session.state.delegations.get(self.call_id)

    def child(self, agent_id: str) -> LoopState:
        if agent_id not in self.loop.children:
            raise ToolError(f"{Kind.LOOP_NOT_FOUND}: you have started no agent {agent_id!r}; see list_agents.")
        return self.loop.children[agent_id]

    async def delegate(self, name: str, child_id: str | None, text: str, *, wait: bool) -> dict[str, str]:
        try:
            input = (self.earlier and self.earlier.input) or await self._send(name, child_id, text, wait)
        except SessionError as error:
            if self.session.closing:
                raise  # leaves the call open, for the restore
            raise ToolError(str(error)) from error
        if not wait:
            return {"agent_id": input.loop.id, "state": "working", "note": "Its report will come as a message."}
        await self.session.hub.until(lambda: self.session.team.has_ended(input))
        end = input.end
        if isinstance(end, TurnDone):
            return _report(input.loop, end)
        if not isinstance(end, TurnFailed):
            raise ToolError(f"The agent {input.loop.id} was stopped before it answered.")
        if end.reason is TurnFailureReason.LOOP_UNDEFINED:
            raise OutcomeUnknownError(f"{end.detail}.")
        raise ToolError(f"The agent {input.loop.id} failed ({end.reason}): {end.detail}")

    async def _send(self, name: str, child_id: str | None, text: str, wait: bool) -> Input:
        session, hub, state = self.session, self.session.hub, self.session.state
        is_new = child_id is None
        child_id = child_id or (self.earlier.child_id if self.earlier else self._mint(name))
        self._check_limits(child_id)
        session.team.starting.add(child_id)
        try:
            if self.earlier is None:
                hub.publish(DelegationRequested(**self.turn.tags, call_id=self.call_id, child_id=child_id, wait=wait))
            await hub.wait_stored()
            session.check_open()
            if child_id not in state.loops:
                hub.publish(LoopStarted(loop=name, loop_id=child_id, parent_call=self.call_id, parent_id=self.loop.id))
            tags = state.loops[child_id].tags
            offer = InputAccepted(**tags, input_id=self.call_id, message=UserMessage(text), steer=not is_new)
            decision = await session.team.submit(offer)
        finally:
            session.team.starting.discard(child_id)
        if isinstance(decision, TurnRejected):
            rejected = InputRejectedError(decision.reason, TurnRejectedError(decision.reason))
            raise SessionError(Kind.DELEGATE_ADMISSION_COMMIT_FAILED, cause=rejected)
        return state.inputs[self.call_id]

    def _mint(self, name: str) -> str:
        child_id = f"{name}-{self.session.mint(Kind.LOOP_ID_GENERATION_FAILED)}"
        if child_id in self.session.state.loops or child_id in self.session.team.starting:
            raise SessionError(Kind.LOOP_ID_GENERATION_FAILED, "ids() gave an id that is in use")
        return child_id

    def _check_limits(self, child_id: str) -> None:
        session = self.session
        session.check_open()
        if self.loop.depth + 1 >= session.limits.delegation_depth:
            raise SessionError(Kind.LOOP_DEPTH_EXCEEDED, "you may not delegate any deeper; do the work yourself")
        busy = session.team.starting | {loop.id for loop in session.state.busy.values() if loop.parent}
        if child_id not in busy and len(busy) >= session.limits.busy_children:
            raise SessionError(Kind.LOOP_QUOTA_EXCEEDED, f"{len(busy)} agents are at work; wait for one of them")


async def start_agent(agent: str, task: str, ctx: ToolContext, wait: bool = True) -> dict[str, str]:
    """Start an agent on a task. It sees nothing but the task, so put in all that it needs.

    With wait, the result is its answer; call this several times at once to work in parallel.
    Without, you go on, and its report comes later as a message.
    """
    parent = _Parent(ctx)
    definition = parent.session.team.definition(parent.loop)
    allowed = definition.delegates if definition else ()
    if agent not in allowed and not (parent.earlier and parent.earlier.input):
        raise ToolError(f"{Kind.LOOP_NOT_FOUND}: you may start only {', '.join(allowed)}.")
    return await parent.delegate(agent, None, task, wait=wait)


async def message_agent(agent_id: str, message: str, ctx: ToolContext, wait: bool = True) -> dict[str, str]:
    """Send a message to an agent that you started. It remembers its earlier work. wait is as for start_agent."""
    parent = _Parent(ctx)
    return await parent.delegate(parent.child(agent_id).name, agent_id, message, wait=wait)


async def list_agents(ctx: ToolContext) -> dict[str, Any]:
    """List the agents that you started, and whether each is working or idle."""
    parent = _Parent(ctx)
    children = list(parent.loop.children.values())
    busy = parent.session.state.busy
    agents = [
        {"agent_id": child.id, "agent": child.name, "state": "working" if child.id in busy else "idle"}
        for child in children[-_LISTED:]
    ]
    return {"agents": agents, "older_not_listed": len(children) - len(agents)}


async def stop_agent(agent_id: str, ctx: ToolContext) -> dict[str, str]:
    """Stop an agent that you started, and those that it started. It sends no report, and can be messaged again."""
    parent = _Parent(ctx)
    family = [parent.child(agent_id)]
    for loop in family:
        family += loop.children.values()
    was_working = await parent.session.team.interrupt(family)
    return {"agent_id": agent_id, "previous_state": "working" if was_working else "idle", "state": "idle"}


@cache
def delegation_tools(delegates: tuple[str, ...]) -> Sequence[Tool]:
    functions: list[Callable[..., Any]] = [start_agent, message_agent, list_agents, stop_agent]
    made = [tool(function) for function in functions]
    made[0].schema["properties"]["agent"]["enum"] = list(delegates)
    return [
        WaitingTool(name=each.name, description=each.description, schema=each.schema, run=each.run, idempotent=True)
        for each in made
    ]


def _report(child: LoopState, end: Ending) -> dict[str, str]:
    if isinstance(end, TurnFailed):
        return {"agent_id": child.id, "state": "failed", "error": f"{end.reason}: {end.detail}"}
    assert isinstance(end, TurnDone)
    return {"agent_id": child.id, "state": "idle", "response": end.text}


def report_back(session: "Supervisor", turn: Turn, parent: LoopState) -> bool:
    """Give a background child's answer to its parent, in the same write as the end of its turn.

    An interrupted child sends none: that would start a turn which nobody asked for.
    """
    owed = [input for input in turn.inputs if input.origin and not input.origin.wait and not input.orphaned]
    if not owed or not isinstance(turn.end, TurnDone | TurnFailed):
        return False
    limit = session.limits.tool_result_bytes
    report = {name: clip(value, limit) for name, value in _report(turn.loop, turn.end).items()}
    session.hub.publish(
        InputAccepted(
            **parent.tags,
            # Hashed, or ids would grow with each link in a chain of delegations and reports.
            input_id=hashlib.sha256(f"{owed[0].id} {turn.end.seq}".encode()).hexdigest()[:24],
            message=UserMessage(f"Report from an agent that you started: {dump_json(report)}"),
            steer=True,
            reports_on=owed[0].id,
        )
    )
    return True
