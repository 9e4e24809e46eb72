"""Putting a gate's answer, or a deferred call's result, through the rig's hooks before it is stored anywhere.

The runtime that sends the command does this, so that the inbox never holds what a hook removes. The owner does it for
a command that nobody has screened. Hooks take time, so either first claims the wait, which keeps it from expiring.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import attrs

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.text import parse_json, size_of
from .._jobs import hooks
from .._jobs.host import closing_error
from .._jobs.jobs import Jobs
from .._jobs.tool_call import refused, through_hooks
from .._rig.definitions import Rig, hooks_for
from .._state.data import State
from ..command import Answer, Claim, Complete
from ..errors import GuardError, InputTooLargeError
from ..messages import ToolCall, ToolResult, UserMessage

_TEXTS_IN_AN_ANSWER = 3
_DELIVERY_SECONDS = 15  # for a claim's outcome to reach the sender, and the command to come back


def facts_of(state: State, id: str) -> dict[str, Any]:
    """A claim's outcome: what hooks are told of the gate or the call with this id, as JSON."""
    if id in state.decided:  # so that a repeated answer is screened as the first one was
        resolved = state.decided[id].resolved
        loop, turn_id, call = resolved.loop, resolved.turn_id, ToolCall("", resolved.arguments_json)
    elif id in state.gates:
        gate = state.gates[id]
        loop, turn_id, call = gate.loop, state.loops[gate.loop_id].turn_id or "", gate.call
    else:
        found = state.find_call(id)
        assert found is not None
        loop, turn_id, call = found[0].name, found[0].turn_id or "", found[1].request
    context_json = state.turns[turn_id].context_json if turn_id in state.turns else None
    fields = {"name": call.name, "arguments": call.arguments_json, "id": call.id, "provider_id": call.provider_id}
    return {"loop": loop, "context_json": context_json, "call": fields}


def has_typed_text(answer: Answer) -> bool:
    return bool(answer.text or answer.reason or answer.arguments_json)


@attrs.frozen
class Screener:
    """Runs the hooks for one session. `claim` gets a `Claim` to its owner, and returns the outcome."""

    session_id: str
    rig: Rig
    jobs: Jobs
    claim: Callable[[Claim], Awaitable[dict[str, Any] | None]]
    get_deps: Callable[[], Awaitable[Any]]

    async def screened(self, command: Answer | Complete) -> Answer | Complete | None:
        """The command as the hooks leave it, or `None` for a result that the session has already."""
        if command.screened:
            return command
        if isinstance(command, Answer):
            is_for_hooks = hooks_for(self.rig, "on_input") and has_typed_text(command)
            return await self._answer(command) if is_for_hooks else command
        return await self._result(command) if hooks_for(self.rig, "around_tool") else command

    async def _answer(self, answer: Answer) -> Answer:
        limits = self.rig.limits
        seconds = _TEXTS_IN_AN_ANSWER * len(hooks_for(self.rig, "on_input")) * limits.hook_timeout
        facts = await self.claim(Claim(answer.gate_id, seconds + _DELIVERY_SECONDS))
        assert facts is not None  # the claim of an unknown gate is refused
        ctx = hooks.InputContext(self.session_id, facts["loop"], facts["context_json"])

        async def screen(text: str | None) -> str | None:
            return text and (await hooks.screen_input(self.rig, self.jobs, UserMessage(text), ctx)).text

        # An edit is not rewritten, or the call would run with values that nobody has approved.
        known = set(_values_in(ToolCall(**facts["call"]).arguments))
        typed = [value for value in _values_in(parse_json(answer.arguments_json or "{}")) if value not in known]
        if typed and not _keeps_all(await screen("\n".join(typed)) or "", typed):
            raise GuardError("an input hook would change the edited arguments, so the call cannot run with them")
        text, reason = await screen(answer.text), await screen(answer.reason)
        if (size := size_of(text or "") + size_of(reason or "")) > limits.input_bytes:
            raise InputTooLargeError(size, limits.input_bytes)
        return attrs.evolve(answer, text=text, reason=reason, screened=True)

    async def _result(self, command: Complete) -> Complete | None:
        limits, around, id = self.rig.limits, hooks_for(self.rig, "around_tool"), command.result.call_id
        seconds = limits.deps_timeout + len(around) * limits.hook_timeout
        if (facts := await self.claim(Claim(id, seconds + _DELIVERY_SECONDS, command.digest))) is None:
            return None
        call, deps = ToolCall(**facts["call"]), await self.get_deps()
        ctx = hooks.ResultContext(
            self.session_id, facts["loop"], facts["context_json"], deps, call_id=id, limits=limits
        )

        async def run() -> ToolResult:
            return command.result

        through = partial(through_hooks, around, call, run, ctx)
        report = await self.jobs.run("tool", call.name, Phase.LOOP_DRAIN, through, None)
        if report.overran or report.error:
            failure = report.overran if isinstance(report.overran, GuardError) else GuardError("a hook failed")
            return Complete(refused(ctx, failure), command.digest, screened=True)
        if not report.returned:
            raise closing_error()
        return Complete(report.result, command.digest, screened=True)


def _values_in(value: Any) -> Iterator[str]:
    """The keys, texts and numbers of a JSON value, in order."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += reversed([*value, *value.values()] if isinstance(value, dict) else value)
        elif value is not None and (text := str(value).strip()):
            yield text


def _keeps_all(text: str, values: list[str]) -> bool:
    """Whether `text` still has these, in order. A hook may add words around them."""
    position = 0
    return all((position := text.find(value, position)) >= 0 for value in values)
