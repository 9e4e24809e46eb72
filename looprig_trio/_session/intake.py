"""Where a session's commands come in, from a handle in this process or from the inbox.

The rules judge them. This only runs the user code that has to see a command first, and finds the loop that it is for.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import attrs
import trio

from .._actors.hub.hub import Hub
from .._actors.loop.checking import TOO_SLOW, check_calls, in_thread
from .._actors.loop.step import load_tools
from .._base.interrupts import protected
from .._base.kinds import CompletionErrorKind, Decision, GateErrorKind, ToolStatus
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.step_ids import call_of, is_step_id
from .._jobs import results
from .._jobs.access import check_against_schema, screen
from .._jobs.approved import Approved
from .._jobs.context import CallScope
from .._jobs.site import Environment, SiteFor, Until
from .._journal.mail import SessionCommand
from .._journal.reader import Reader
from .._rig.definitions import Loop
from .._rig.function import FunctionTool
from .._state.commands import PutOff, Sent
from .._state.edits import edited
from .._state.inputs import key_conflict, queued_by
from .._state.sizes import fit, within
from .._state.waits import answer
from ..command import (
    Answer,
    Cancel,
    Claim,
    Complete,
    Dismiss,
    InterruptAll,
    Retry,
    Schedule,
    SetValues,
    Submit,
    Unschedule,
)
from ..errors import CompletionError, GateError, LooprigError, ToolError
from ..event import Gate, InputAccepted, Requirement
from .checks import digest_of
from .loops import Loops
from .screening import Screener, screen_submit
from .services import Services

T = TypeVar("T")
C = TypeVar("C", Submit, Schedule)


@protected
class Intake:
    def __init__(
        self, env: Environment, site_for: SiteFor, loops: Loops, hub: Hub, services: Services, reader: Reader
    ) -> None:
        self._env, self._site_for, self._loops, self._hub, self._services = env, site_for, loops, hub, services
        self._state, self._reader = loops.state, reader
        self._waits_for_jobs: set[trio.CancelScope] = set()
        self._earlier_gates = set(self._state.gates)  # another rig may have opened them

    @property
    def is_checking(self) -> bool:
        """Whether the user's code is looking at a command."""
        return bool(self._waits_for_jobs)

    async def apply(
        self, command: SessionCommand, until: Until, sent: Sent | None = None, *, even_closing: bool = False
    ) -> Any:
        """Take a command to its loop. Returns its outcome, which is a JSON value, or raises its refusal."""
        loops, state = self._loops, self._state
        if loops.lifecycle.closing and not even_closing:
            if not (isinstance(command, Cancel) and self._hub.has_ended(command.input_id)):
                raise loops.why_closing()
            await trio.lowlevel.checkpoint()
            return None  # there is nothing to stop, so that is no error
        match command:
            case Submit():
                if state.input_hooks and not command.screened and state.position_of(command.input_id) is None:
                    command = await self._screened(command)
                if command.key in state.keys and state.keys[command.key] in state.archived:
                    return await self._repeat_of_archived(command, state.keys[command.key])
                return await loops.send(loops.find(command.loop or None).id, command, until, sent)
            case Schedule():
                command = await self._screened(command) if state.input_hooks and not command.screened else command
                return await loops.send(loops.find(None).id, command, until, self._dated(sent))
            case SetValues() | Unschedule() | Dismiss():
                return await loops.send(loops.find(None).id, command, until, sent)
            case InterruptAll():
                await trio.lowlevel.checkpoint_if_cancelled()
                stopped = await self._interrupt(command, sent, even_closing)
                await self._hub.wait_stored(0 if until is Until.DECIDED else None)
                return stopped
            case Retry() | Cancel():
                loops.check_ticket(id := command.input_id)
                loop_id = state.inputs[id].accepted.loop_id if id in state.inputs else loops.first_id
                return await loops.send(loop_id, command, until, sent)
            case Answer() | Complete() | Claim():
                return await self._to_a_wait(command, until, self._dated(sent))
        raise AssertionError("a shutdown or a deletion goes to the supervisor")

    def close(self) -> None:
        """Cancel the commands that user code is still checking. They have had no effect, so nobody has to wait."""
        for scope in self._waits_for_jobs:
            scope.cancel()

    async def _interrupt(self, command: InterruptAll, sent: Sent | None, even_closing: bool) -> bool:
        loops, state, sent_at = self._loops, self._state, sent.position if sent else None
        if command.loop is not None:
            return loops.interrupt_one(command.loop, sent_at)
        queued = queued_by(state, sent or Sent(state.seq, self._env.world.now())) if command.queued else []
        for each in queued:
            loops.decide(each.loop_id, Cancel(each.input_id))  # with no pause, in which one might start
        stopped = await loops.interrupt(state.busy, sent_at, even_closing=even_closing)
        return stopped or bool(queued) or (sent_at is not None and state.last_interrupt > sent_at)  # it may be a repeat

    def _dated(self, sent: Sent | None) -> Sent:
        return sent if sent and sent.time else Sent(0, self._env.world.now())

    async def _screened(self, command: C) -> C:
        env, jobs, command = self._env, self._services.jobs, within(command, self._env.limits)
        return await self._until_closed(
            lambda: screen_submit(env.session_id, env.rig, jobs, command, self._state.values)
        )

    async def _until_closed(self, user_code: Callable[[], Awaitable[T]]) -> T:
        self._loops.check_open()
        self._waits_for_jobs.add(scope := trio.CancelScope())
        try:
            with scope:
                result = await user_code()
        finally:
            self._waits_for_jobs.remove(scope)
        self._loops.check_open()
        return result

    async def _repeat_of_archived(self, command: Submit, id: str) -> tuple[str, int]:
        """Compare an input with the earlier one of its key, which only the journal has. Its loop may be forgotten."""
        await self._hub.wait_stored(position := self._state.archived[id])
        [earlier] = await self._reader.page(position - 1, position)
        assert isinstance(earlier, InputAccepted)
        loop_id = self._loops.first_id if command.loop in ("", self._env.rig.loops[0].name) else command.loop
        if id != command.input_id and (conflict := key_conflict(earlier, loop_id, command)) is not None:
            raise conflict
        return id, position

    async def _to_a_wait(self, command: Answer | Complete | Claim, until: Until, sent: Sent) -> Any:
        env, state = self._env, self._state
        if isinstance(command, Claim):
            put_off = PutOff(command.id, env.world.now() + command.seconds, command.digest)
            return await self._loops.send(self._loop_of(command.id), put_off, until, sent)
        if isinstance(command, Complete) and (earlier := state.completions.get(command.result.call_id)):
            as_shown = attrs.evolve(env.limits, long_result_bytes=env.limits.tool_result_bytes)
            is_repeat = earlier == digest_of(fit(command.result, as_shown))  # format 2 took it of the clipped result
            command = attrs.evolve(command, digest=earlier) if is_repeat else command

        if isinstance(command, Complete) and command.result.status is not ToolStatus.OK:
            self._check_has_ended(command.result.call_id)

        async def get_deps() -> Any:
            return env.deps

        async def get_values() -> dict[str, str]:
            return state.values

        if env.rig.hooks:
            claim = partial(self._to_a_wait, until=until, sent=sent)
            screener = Screener(env.session_id, env.rig, env.jobs, claim, get_deps, get_values)
            command = await self._until_closed(partial(screener.screened, within(command, env.limits)))
        if isinstance(command, Complete):
            return await self._loops.send(self._loop_of(command.result.call_id), command, until, sent)
        gate, edit = state.gates.get(command.gate_id), command.arguments_json
        needs_a_look = gate and command.decision is not Decision.DENY and (edit or gate.id in self._earlier_gates)
        # Rules are pure, so asking one changes nothing. The loop decides again, and its word counts.
        if gate and needs_a_look and not isinstance(answer(state, command, sent, env.limits)[1], LooprigError):
            if edit is not None and not is_step_id(gate.id):  # a function's approval has no tool
                command = attrs.evolve(command, requirements=await self._screen_edit(gate, edit))
            elif gate.id in self._earlier_gates:
                await self._check_can_run(gate)
        return await self._loops.send(self._loop_of(command.gate_id), command, until, sent)

    async def _check_can_run(self, gate: Gate) -> None:
        """Refuse to spend an approval on a call that this rig cannot carry on."""
        env, loop = self._env, self._state.loops[gate.loop_id]
        id = call_of(gate.id) if is_step_id(gate.id) else gate.call.id
        check = partial(check_calls, self._site_for(loop, loop.turn_id), id)
        job = await self._until_closed(
            partial(env.jobs.run, "tools of loop", loop.name, Phase.LOOP_DRAIN, check, env.limits.prepare_timeout)
        )
        reasons = [why for _, why in job.result.unfit] if job.returned else [TOO_SLOW]
        if reasons and gate.id in self._state.gates:
            way_out = "interrupt the turn" if is_step_id(gate.id) else "deny it, edit it"
            advice = f"It stays open: {way_out}, or approve it once a rig can run it"
            raise GateError(GateErrorKind.ACTION_INVALID, gate.id, f"cannot be approved here: {reasons[0]}. {advice}")

    def _check_has_ended(self, id: str) -> None:
        """Refuse the word that a step did not happen while it still may, in a thread or past its cancellation."""
        jobs = (*self._env.jobs.running, *self._env.threads.abandoned.values()) if is_step_id(id) else ()
        if id not in self._state.completions and any(job.kind == "step" and job.id == id for job in jobs):
            raise CompletionError(CompletionErrorKind.NOT_OPEN, id, "is still running; look again once it has ended")

    def _loop_of(self, id: str) -> str:
        """The loop that has this gate or call. Any loop can refuse one that is not open."""
        if id in self._state.waits:
            return self._state.waits[id].loop_id
        found = self._state.find_call(call_of(id) if is_step_id(id) else id)
        return found[0].id if found else self._loops.first_id

    async def _screen_edit(self, gate: Gate, arguments_json: str) -> tuple[Requirement, ...]:
        """Screen edited arguments as if the model had asked for them, so that an edit cannot get past a deny."""
        env, loop = self._env, self._state.loops[gate.loop_id]
        site, found = self._site_for(loop, loop.turn_id), self._state.find_call(gate.call.id)
        call, shown = edited(found[1], arguments_json) if found else (gate.call, None)  # a foreign loop's is not found

        async def check() -> tuple[Requirement, ...]:
            definition = site.definition
            tool = (await load_tools(site, definition)).get(call.name) if isinstance(definition, Loop) else None
            if tool is None:
                raise ToolError("only a call to one of the rig's own tools can be changed")
            # `screen` normalizes only a call that the policy still gates.
            arguments = call.arguments if tool.normalize is None else tool.normalize(call.arguments)
            ctx = CallScope(site, call.id, call.name)
            if not isinstance(tool, FunctionTool):
                await in_thread(ctx, partial(check_against_schema, arguments, tool.schema))
            screening = await screen(tool, call, ctx, Approved.at(shown))
            if screening.denial:
                raise ToolError(screening.denial)
            return screening.gated

        job = await self._until_closed(
            partial(env.jobs.run, "tool", call.name, Phase.LOOP_DRAIN, check, env.limits.prepare_timeout)
        )
        if job.returned and not job.overran:
            return job.result
        why = "preparing the call took too long."
        if job.error is not None:
            why = results.unprepared("", call.name, job.error, env.limits).text
        raise GateError(GateErrorKind.ACTION_INVALID, gate.id, f"cannot take those arguments: {why}")
