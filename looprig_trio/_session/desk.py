"""Where a session's commands come in, from a handle in this process or from the inbox.

Applying a command twice does no more than applying it once. So one whose fate is unknown can be sent again, to
this owner or the next.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import attrs
import trio

from .._actors.loop.step import load_tools
from .._base.interrupts import protected
from .._base.kinds import GateErrorKind, RejectReason, SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs import results
from .._jobs.access import check_against_schema, screen
from .._jobs.context import CallScope
from .._jobs.host import Host, Site
from .._jobs.jobs import Report
from .._jobs.tool_call import refused, through_hooks
from .._journal.ledgers import Ledgers
from .._journal.mail import Sent, SessionCommand
from .._rig.definitions import Loop, hooks_for
from .._rig.function import FunctionTool
from .._state.commands import Command, Expire
from .._state.rules import decide
from ..command import Answer, Cancel, Complete, InterruptAll, Retry, Submit
from ..errors import (
    GateError,
    GuardError,
    InvalidArgumentError,
    KeyConflictError,
    LooprigError,
    SessionError,
    ToolError,
    TurnRejectedError,
)
from ..event import DurableEvent, Gate, InputAccepted, Requirement, TurnRejected
from ..messages import ToolResult
from .loops import Loops


@protected
class Desk:
    def __init__(self, host: Host, loops: Loops, ledgers: Ledgers) -> None:
        self._host, self._state, self._loops, self._ledgers = host, host.state, loops, ledgers
        self._waits_for_jobs: set[trio.CancelScope] = set()

    async def apply(self, command: SessionCommand, sent: Sent | None = None) -> Any:
        """Returns a JSON value once the command's events are published. They may not be stored yet."""
        self._host.check_open()
        match command:
            case Submit():
                return await self._submit(command.offer, sent)
            case InterruptAll():
                stopped = await self._loops.interrupt(self._state.busy, sent.position if sent else None)
                return stopped or (sent is not None and self._state.last_interrupt > sent.position)
            case Answer():
                return await self._answer(command, sent)
            case Complete():
                return await self._complete(command, sent)
            case Retry() | Cancel():
                return await self._on_ticket(command, sent)
        raise AssertionError("a shutdown goes to the supervisor")

    def close(self) -> None:
        """A command that user code is still checking has had no effect, so teardown need not wait for it."""
        for scope in self._waits_for_jobs:
            scope.cancel()

    async def _in_job(self, tool: str, fn: Callable[[], Awaitable[Any]], timeout: float | None) -> Report:
        self._host.check_open()
        self._waits_for_jobs.add(scope := trio.CancelScope())
        try:
            with scope:
                report = await self._host.jobs.run("tool", tool, Phase.LOOP_DRAIN, fn, timeout)
        finally:
            self._waits_for_jobs.remove(scope)
        self._host.check_open()
        return report

    async def _send(self, loop_id: str, command: Command) -> list[DurableEvent]:
        try:
            return list(await self._loops.send(loop_id, command))
        except SessionError:
            raise
        except LooprigError:
            await self._host.hub.wait_stored()  # a refusal tells of the state, and that must not be lost afterwards
            raise

    async def _submit(self, offer: InputAccepted, sent: Sent | None) -> tuple[str, int]:
        """The id of the input, or of the earlier one with its key, and the position of that one's record."""
        state = self._state
        if sent is not None and (position := state.position_of(offer.input_id)) and position > sent.position:
            return offer.input_id, position
        if sent is not None and not sent.screened and state.input_hooks:
            raise GuardError("the session has input hooks, and this input came from a program with no rig")
        offer = attrs.evolve(offer, **self._loops.find(offer.loop or None).tags())
        events = await self._send(offer.loop_id, Submit(offer))
        if not events:
            return await self._earlier(offer)
        if isinstance(rejected := events[0], TurnRejected):
            await self._host.hub.wait_stored(rejected.seq)
            reused = SessionError(SessionErrorKind.ID_GENERATION_FAILED, "ids() gave an id that is in use")
            raise TurnRejectedError(rejected.reason, reused if rejected.reason is RejectReason.INTERNAL else None)
        return offer.input_id, offer.seq

    async def _earlier(self, offer: InputAccepted) -> tuple[str, int]:
        assert offer.key is not None
        id = self._state.keys[offer.key]
        earlier: DurableEvent
        if id in self._state.inputs:
            earlier = self._state.inputs[id].accepted
        else:
            await self._host.hub.wait_stored(position := self._state.archived[id])
            [earlier] = await self._ledgers.page(self._host.id, position - 1, position)
        if any(getattr(earlier, name) != getattr(offer, name) for name in ("loop_id", "message", "context", "steer")):
            raise KeyConflictError(offer.key)
        return id, earlier.seq

    async def _on_ticket(self, command: Retry | Cancel, sent: Sent | None) -> None:
        state, id = self._state, command.input_id
        if state.position_of(id) is None:
            raise InvalidArgumentError(f"session {self._host.id!r} has no ticket {id!r:.250}")
        input = state.inputs.get(id)
        turn = state.turns.get(input.turn_id or "") if input else None
        # A retry that is applied again must not also retry the failure that its first application led to.
        if isinstance(command, Retry) and sent and turn and turn.began > sent.position and turn.retried:
            return
        await self._send(input.accepted.loop_id if input else self._loops.first_id, command)

    async def _expire_if_late(self, wait_id: str, sent: Sent | None) -> None:
        """The inbox is applied before anything expires, so what came too late has to be told apart here."""
        wait = self._state.waits.get(wait_id)
        if wait and wait.due is not None and sent and sent.time is not None and sent.time > wait.due:
            await self._send(wait.loop_id, Expire(wait_id))

    def _would_change(self, command: Command) -> bool:
        """Rules are pure, so asking one changes nothing. The loop decides again, and its word counts."""
        verdict = decide(self._state, command, self._host.limits)
        return bool(verdict) and not isinstance(verdict, LooprigError)

    async def _answer(self, command: Answer, sent: Sent | None) -> str:
        """Edited arguments are checked by user code, so that happens here, and not in the loop's task."""
        await self._expire_if_late(command.gate_id, sent)
        gate = self._state.gates.get(command.gate_id)
        if gate is not None and command.arguments_json is not None and self._would_change(command):
            command = attrs.evolve(command, requirements=await self._screen_edit(gate, command.arguments_json))
        await self._send(gate.loop_id if gate else self._loops.first_id, command)
        return str(self._state.decided[command.gate_id].resolved.decision)

    async def _screen_edit(self, gate: Gate, arguments_json: str) -> tuple[Requirement, ...]:
        """As if the model had asked for these arguments, so that an edit cannot get past a deny."""
        host, loop = self._host, self._state.loops[gate.loop_id]
        site, definition = Site(host, loop, loop.turn_id), self._loops.definition(loop)
        call = attrs.evolve(gate.call, arguments=arguments_json)

        async def check() -> tuple[Requirement, ...]:
            tool = (await load_tools(site, definition)).get(call.name) if isinstance(definition, Loop) else None
            if tool is None:
                raise ToolError("only a call to one of the rig's own tools can be changed")
            # `screen` normalizes only a call that the policy still gates.
            arguments = call.arguments if tool.normalize is None else tool.normalize(call.arguments)
            if not isinstance(tool, FunctionTool):
                check_against_schema(arguments, tool.schema)
            screening = await screen(tool, call, CallScope(site, call.id, call.name))
            if screening.denial:
                raise ToolError(screening.denial)
            return screening.gated

        report = await self._in_job(call.name, check, host.limits.prepare_timeout)
        if report.returned and not report.overran:
            return tuple(report.result)
        raise GateError(
            GateErrorKind.ACTION_INVALID, gate.id, f"cannot take those arguments: {self._why(report, call.name)}"
        )

    def _why(self, report: Report, tool: str) -> str:
        if report.error is None:
            return "preparing the call took too long."
        return results.unprepared("", tool, report.error, self._host.limits).text

    async def _complete(self, command: Complete, sent: Sent | None) -> None:
        """Hooks see the result before the journal does. They are skipped for one that would be refused anyway."""
        host, id = self._host, command.result.call_id
        await self._expire_if_late(id, sent)
        found = self._state.find_call(id)
        if found and (around := hooks_for(host.rig, "around_tool")) and self._would_change(command):
            loop, call = found
            ctx, given = CallScope(Site(host, loop, loop.turn_id), id, call.request.name), command.result
            ctx.ran = True

            async def run() -> ToolResult:
                return given

            through = partial(through_hooks, around, call.request, run, ctx)
            report = await self._in_job(call.request.name, through, None)
            failure = report.overran if isinstance(report.overran, GuardError) else GuardError("a hook failed")
            in_time = report.returned and not report.overran
            command = Complete(report.result if in_time else refused(ctx, failure), command.digest)
        await self._send(found[0].id if found else self._loops.first_id, command)
