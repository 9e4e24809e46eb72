"""Putting an input, a gate's answer or a deferred call's result through the rig's hooks before it is stored anywhere.

The runtime that sends the command does this, so that the inbox never holds what a hook removes. The owner does it for
a command that nobody has screened. Hooks take time, so an answer or a result first claims its wait, against expiry.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import attrs

from .._base.kinds import ShutdownCleanupPhase as Phase
from .._base.kinds import ToolStatus
from .._base.text import parse_json
from .._base.values import Values
from .._jobs import hooks
from .._jobs.jobs import Jobs
from .._jobs.site import closing_error
from .._jobs.tool_call import refused, through_hooks
from .._rig.definitions import Rig, hooks_for
from .._state.sizes import fit
from ..command import Answer, Claim, Complete, Schedule, Submit
from ..errors import GuardError
from ..messages import ToolCall, ToolResult, UserMessage

C = TypeVar("C", bound=Submit | Schedule)

_TEXTS_IN_AN_ANSWER = 3
_DELIVERY_SECONDS = 15  # for a claim's outcome to reach the sender, and the command to come back


async def screen_submit(session_id: str, rig: Rig, jobs: Jobs, command: C, values: Mapping[str, str]) -> C:
    loop, context_json = (command.loop, command.context_json) if isinstance(command, Submit) else ("", None)
    ctx = hooks.InputContext(session_id, loop or rig.loops[0].name, context_json, Values(values))
    message = await hooks.screen_input(rig, jobs, command.message, ctx)
    return attrs.evolve(command, message=message, screened=True)


def has_typed_text(answer: Answer) -> bool:
    return bool(answer.text or answer.reason or answer.arguments_json)


@attrs.frozen
class Screener:
    """Runs the hooks for one session. `claim` gets a `Claim` to its owner, and returns the outcome.

    A program that `is_a_client` may lack what the hooks need, so their failure there must not use a result up.
    """

    session_id: str
    rig: Rig
    jobs: Jobs
    claim: Callable[[Claim], Awaitable[dict[str, Any] | None]]
    get_deps: Callable[[], Awaitable[Any]]
    get_values: Callable[[], Awaitable[Mapping[str, str]]]
    is_a_client: bool = False

    async def screened(self, command: Answer | Complete) -> Answer | Complete:
        """The command as the hooks leave it."""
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
        ctx = hooks.InputContext(self.session_id, facts["loop"], facts["context_json"], Values(await self.get_values()))

        async def screen(text: str | None) -> str | None:
            return text and (await hooks.screen_input(self.rig, self.jobs, UserMessage(text), ctx)).text

        # An edit is not rewritten, or the call would run with values that nobody has approved.
        known = set(_values_in(ToolCall(**facts["call"]).arguments))
        typed = [value for value in _values_in(parse_json(answer.arguments_json or "{}")) if value not in known]
        if typed and not _keeps_all(await screen("\n".join(typed)) or "", typed):
            raise GuardError("an input hook would change the edited arguments, so the call cannot run with them")
        text, reason = await screen(answer.text), await screen(answer.reason)
        return attrs.evolve(answer, text=text, reason=reason, screened=True)

    async def _result(self, command: Complete) -> Complete:
        limits, around, id = self.rig.limits, hooks_for(self.rig, "around_tool"), command.result.call_id
        seconds = limits.deps_timeout + len(around) * limits.hook_timeout
        if (facts := await self.claim(Claim(id, seconds + _DELIVERY_SECONDS, command.digest))) is None:
            return Complete(ToolResult(id, ()), command.digest, screened=True)  # a repeat, known by its digest alone
        call, deps = ToolCall(**facts["call"]), await self.get_deps()
        values = Values(await self.get_values())
        ctx = hooks.ResultContext(
            self.session_id, facts["loop"], facts["context_json"], values, deps, call_id=id, limits=limits
        )

        async def run() -> ToolResult:
            return fit(command.result, limits)

        through = partial(through_hooks, around, call, run, ctx)
        job = await self.jobs.run("tool", call.name, Phase.LOOP_DRAIN, through, None)
        if job.overran or job.error:
            failure = job.overran if isinstance(job.overran, GuardError) else GuardError("a hook failed")
            result = refused(ctx, failure)
        elif job.returned:
            result = job.result
        else:
            raise closing_error()
        was_ok, is_ok = command.result.status is ToolStatus.OK, result.status is ToolStatus.OK
        # For a step, an error says that it did not happen, and a retry would then run it again.
        if was_ok != is_ok and (facts.get("settles") or (self.is_a_client and was_ok)):
            why = "a hook would turn the error into a value" if is_ok else result.text
            raise GuardError(f"nothing is stored, since the hooks did not let the result through as it was: {why}")
        return Complete(result, command.digest, screened=True)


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
