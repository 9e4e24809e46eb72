"""What a call needs, what the policy says of it, and the gates that follow."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._base import probe as _probe
from .._base.kinds import Access, Decision, RequestValidationKind
from .._rig.definitions import Policy
from .._state.fold import GateState, Turn
from ..errors import RequestValidationError
from ..event import GateOpened, GateResolved
from ..messages import ToolCall
from ..protocols import Tool, ToolContext
from ..protocols._access import Candidate, Gate, Grant, Request, Requirement
from .host import Host

log = logging.getLogger("looprig_trio")


@attrs.frozen
class Screening:
    """A call may run if `denial` is empty and everything `gated` has been approved."""

    request: Request
    gated: tuple[Requirement, ...] = ()
    denial: str = ""

    def grants(self) -> tuple[Grant, ...]:
        request = self.request
        return tuple(
            Grant(
                grant_class=requirement.grant_class,
                grant_target=requirement.grant_target,
                execution_id=request.execution_id,
                command=request.command,
                working_directory=request.working_directory,
                expires_at_unix_milli=request.expires_at_unix_milli,
            )
            for requirement in self.gated
            if requirement.grant_class
        )


def needs_screening(tool: Tool) -> bool:
    return tool.approval or tool.prepare is not None


def use_of(name: str) -> Requirement:
    """Stands for a whole tool, where a call lists no requirements of its own."""
    rule = Candidate(kind="tool", match=name, description=f"Use {name} from now on")
    return Requirement(kind="tool", match=name, description=f"Use {name}", candidates=[rule])


async def screen(tool: Tool, arguments: dict[str, Any], ctx: ToolContext, policy: Policy | None) -> Screening:
    request = Request() if tool.prepare is None else await tool.prepare(arguments, ctx)
    if not isinstance(request, Request):
        raise TypeError(f"prepare must return a tools.Request, not {type(request).__name__}")
    if request.execution_id not in ("", ctx.call_id):
        raise RequestValidationError(RequestValidationKind.INVALID_FIELD, "execution_id")
    gated = []
    for requirement in request.requirements:
        try:
            access = await _ask_policy(policy, requirement)
        except Exception:
            log.exception("the access policy failed, so a call to %r is denied", tool.name)
            return Screening(request, denial="the access policy failed.")
        if access is Access.DENY:
            return Screening(request, denial=f"the access policy forbids this: {requirement.description}")
        if access is Access.GATE or tool.approval:
            gated.append(requirement)
    return Screening(request, tuple(gated or ([use_of(tool.name)] if tool.approval else [])))


async def _ask_policy(policy: Policy | None, requirement: Requirement) -> Access:
    if policy is None:
        return Access.GATE
    said = policy.get(requirement.kind, Access.GATE) if isinstance(policy, Mapping) else policy(requirement)
    said = await said if inspect.isawaitable(said) else said
    if said not in tuple(Access):
        raise ValueError(f"a policy returns 'allow', 'gate' or 'deny'; got {said!r:.100}")
    return Access(said)


def open_gate(
    host: Host,
    turn: Turn,
    call: ToolCall,
    summary: str,
    unmet: Sequence[Requirement],
    *,
    question: bool = False,
) -> GateState:
    timeout = host.limits.gate_timeout
    gate = Gate(
        id=f"{call.id}-gate{host.state.seq + 1}",
        loop=turn.loop.name,
        loop_id=turn.loop.id,
        call=call,
        summary=summary,
        requirements=tuple(unmet),
        question=question,
        expires_at=None if timeout is None else _probe.wall_time() + timeout,
    )
    _probe.note("gate", gate)
    host.hub.publish(GateOpened(**turn.tags, gate=gate))
    return host.state.gates[gate.id]


def close_gate(host: Host, gate: GateState, decision: Decision | None, **answer: Any) -> None:
    """Does nothing if it is closed already: the first decision wins."""
    if gate.resolved is None:
        host.hub.publish(GateResolved(**gate.turn.tags, gate_id=gate.gate.id, decision=decision, **answer))


def expire_gate(host: Host, gate: GateState) -> None:
    if not host.closing:  # shutdown neither approves nor denies
        close_gate(host, gate, Decision.DENY, by="timeout", reason="nobody answered in time.")
