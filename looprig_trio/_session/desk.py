"""Where a session's commands come in, from a handle in this process or from the inbox.

Applying a command twice does no more than applying it once. So one whose fate is unknown can be sent again, to
this owner or the next.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import attrs
import trio

from .._actors.loop.step import load_tools
from .._base.clock import is_virtual, wall_time
from .._base.interrupts import protected
from .._base.kinds import CompletionErrorKind, GateErrorKind, RejectReason, SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs import results
from .._jobs.access import check_against_schema, screen
from .._jobs.approved import Approved
from .._jobs.context import CallScope
from .._jobs.host import Host, Site
from .._jobs.jobs import Report
from .._journal.journals import Journals
from .._journal.mail import Sent, SessionCommand
from .._rig.definitions import Loop
from .._rig.function import FunctionTool
from .._state.commands import Command, Expire, PutOff
from .._state.edits import edited
from .._state.rules import decide
from .._state.waits import unknown_gate
from ..command import Answer, Cancel, Claim, Complete, InterruptAll, Retry, Submit
from ..errors import (
    CompletionError,
    GateError,
    InvalidArgumentError,
    KeyConflictError,
    LooprigError,
    SessionError,
    ToolError,
    TurnRejectedError,
)
from ..event import DurableEvent, Gate, InputAccepted, Requirement, TurnRejected
from ..messages import ToolResult
from .checks import Checks
from .loops import Loops
from .screening import Screener, facts_of

T = TypeVar("T")


@protected
class Desk:
    def __init__(self, host: Host, loops: Loops, journals: Journals, checks: Checks) -> None:
        self._host, self._state, self._loops, self._journals = host, host.state, loops, journals
        self._checks = checks
        self._waits_for_jobs: set[trio.CancelScope] = set()

    async def apply(self, command: SessionCommand, sent: Sent | None = None) -> Any:
        """Returns a JSON value once the command's events are published. They may not be stored yet."""
        self._host.check_open()
        match command:
            case Submit():
                return await self._submit(command, sent)
            case InterruptAll():
                stopped = await self._loops.interrupt(self._state.busy, sent.position if sent else None)
                return stopped or (sent is not None and self._state.last_interrupt > sent.position)
            case Answer() | Complete():
                return await self._end_wait(command, sent)
            case Claim():
                return await self._claim(command, sent)
            case Retry() | Cancel():
                return await self._on_ticket(command, sent)
        raise AssertionError("a shutdown goes to the supervisor")

    def close(self) -> None:
        """A command that user code is still checking has had no effect, so teardown need not wait for it."""
        for scope in self._waits_for_jobs:
            scope.cancel()

    async def _until_closed(self, user_code: Callable[[], Awaitable[T]]) -> T:
        self._host.check_open()
        self._waits_for_jobs.add(scope := trio.CancelScope())
        try:
            with scope:
                result = await user_code()
        finally:
            self._waits_for_jobs.remove(scope)
        self._host.check_open()
        return result

    async def _send(self, loop_id: str, command: Command) -> list[DurableEvent]:
        try:
            return list(await self._loops.send(loop_id, command))
        except SessionError:
            raise
        except LooprigError:
            await self._host.hub.wait_stored()  # a refusal tells of the state, and that must not be lost afterwards
            raise

    async def _submit(self, command: Submit, sent: Sent | None) -> tuple[str, int]:
        """The id of the input, or of the earlier one with its key, and the position of that one's record."""
        state, offer = self._state, command.offer
        if sent is not None and (position := state.position_of(offer.input_id)) and position > sent.position:
            return offer.input_id, position
        if state.input_hooks and not command.screened:
            offer = (await self._until_closed(partial(self._checks.screened, self._host.id, command))).offer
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
            [earlier] = await self._journals.page(self._host.id, position - 1, position)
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

    async def _expire_if_late(self, wait_id: str, sent: Sent | None, digest: str | None) -> None:
        """The inbox is applied before anything expires, so what came too late has to be told apart here."""
        if (found := self._state.find_call(wait_id)) and digest in found[1].claimed:
            return  # this very result came in time, and its first sender was stopped
        wait, time = self._state.waits.get(wait_id), sent and sent.time
        if wait is not None and wait.late_after is not None and (time or wall_time()) > wait.late_after:
            # It is open only for the sake of another command, which came in time.
            if wait_id in self._state.gates:
                raise GateError(GateErrorKind.ALREADY_DECIDED, wait_id, "has expired")
            raise CompletionError(CompletionErrorKind.NOT_OPEN, wait_id, "has timed out")
        if wait is not None and wait.due is not None and time and time > wait.due:
            await self._send(wait.loop_id, Expire(wait_id))

    async def _claim(self, claim: Claim, sent: Sent | None) -> dict[str, Any] | None:
        """Returns what hooks are told of the wait, or `None` for a repeated result. Refuses what cannot count."""
        state, id = self._state, claim.id
        await self._expire_if_late(id, sent, claim.digest)
        if claim.digest is None and id not in state.gates and id not in state.decided:
            raise unknown_gate(id)
        if claim.digest is not None:
            verdict = decide(state, Complete(ToolResult(id, ()), claim.digest), self._host.limits)
            if isinstance(verdict, LooprigError):
                await self._host.hub.wait_stored()  # as in `_send`
                raise verdict
            if not verdict:
                return None
        facts = facts_of(state, id)
        if id in state.waits:
            await self._send(state.waits[id].loop_id, PutOff(id, wall_time() + claim.seconds, claim.digest))
        return facts

    async def _end_wait(self, command: Answer | Complete, sent: Sent | None) -> str | None:
        host = self._host
        screened: Answer | Complete | None = command

        async def get_deps() -> Any:
            return host.deps

        match command:  # one that is screened has had its claim checked
            case Answer(screened=False):
                await self._expire_if_late(command.gate_id, sent, None)
            case Complete(screened=False):
                await self._expire_if_late(command.result.call_id, sent, command.digest)
        if host.rig.hooks:
            screener = Screener(host.id, host.rig, host.jobs, partial(self._claim, sent=sent), get_deps)
            screened = await self._until_closed(partial(screener.screened, command))
        if isinstance(screened, Answer):
            return await self._answer(screened)
        if screened is not None:
            found = self._state.find_call(screened.result.call_id)
            await self._send(found[0].id if found else self._loops.first_id, screened)
        return None

    def _would_change(self, command: Command) -> bool:
        """Rules are pure, so asking one changes nothing. The loop decides again, and its word counts."""
        verdict = decide(self._state, command, self._host.limits)
        return bool(verdict) and not isinstance(verdict, LooprigError)

    async def _answer(self, command: Answer) -> str:
        """Edited arguments are checked by user code, so that happens here, and not in the loop's task."""
        gate = self._state.gates.get(command.gate_id)
        if gate is not None and command.arguments_json is not None and self._would_change(command):
            command = attrs.evolve(command, requirements=await self._screen_edit(gate, command.arguments_json))
        await self._send(gate.loop_id if gate else self._loops.first_id, command)
        return str(self._state.decided[command.gate_id].resolved.decision)

    async def _screen_edit(self, gate: Gate, arguments_json: str) -> tuple[Requirement, ...]:
        """As if the model had asked for these arguments, so that an edit cannot get past a deny."""
        host, loop = self._host, self._state.loops[gate.loop_id]
        site, definition = Site(host, loop, loop.turn_id), self._loops.definition(loop)
        found = self._state.find_call(gate.call.id)  # a foreign loop's calls are its own
        call, shown = edited(found[1], arguments_json) if found else (gate.call, None)

        async def check() -> tuple[Requirement, ...]:
            tool = (await load_tools(site, definition)).get(call.name) if isinstance(definition, Loop) else None
            if tool is None:
                raise ToolError("only a call to one of the rig's own tools can be changed")
            # `screen` normalizes only a call that the policy still gates.
            arguments = call.arguments if tool.normalize is None else tool.normalize(call.arguments)
            scope = CallScope(site, call.id, call.name)
            if not isinstance(tool, FunctionTool):
                fits = partial(check_against_schema, arguments, tool.schema)
                fits() if is_virtual() else await scope.run_in_thread(fits)  # a test's clock would jump meanwhile
            screening = await screen(tool, call, scope, Approved.at(shown))
            if screening.denial:
                raise ToolError(screening.denial)
            return screening.gated

        checking = partial(host.jobs.run, "tool", call.name, Phase.LOOP_DRAIN, check, host.limits.prepare_timeout)
        report = await self._until_closed(checking)
        if report.returned and not report.overran:
            return tuple(report.result)
        raise GateError(
            GateErrorKind.ACTION_INVALID, gate.id, f"cannot take those arguments: {self._why(report, call.name)}"
        )

    def _why(self, report: Report, tool: str) -> str:
        if report.error is None:
            return "preparing the call took too long."
        return results.unprepared("", tool, report.error, self._host.limits).text
