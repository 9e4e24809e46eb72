"""The job that finds out whether the rig can carry on a restored turn's gated and durable calls."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.logs import log
from ..._jobs.context import CallScope
from ..._jobs.fitness import why_unfit
from ..._jobs.site import Site
from ..._rig.definitions import Loop
from ..._state.commands import CallsChecked
from ..._state.holds import at_stake
from ..._state.wants import Facts, JobKind, Stage
from ...errors._base import log_text, safe_text
from ...messages import ToolCall
from ...protocols import Tool
from .jobs import ReportTo, TurnJob
from .step import load_tools

T = TypeVar("T")

TOO_SLOW = "the tools of its loop did not load in time (Limits.prepare_timeout)"


class Checked(NamedTuple):
    """The calls that are `unfit`, each with why, and the loop's `tools` if they could be had."""

    unfit: tuple[tuple[ToolCall, str], ...]
    tools: Mapping[str, Tool] | None


async def check_calls(site: Site, only: str | None = None) -> Checked:
    """Check the calls that are at stake in a turn, or `only` the one with that id."""
    state, definition, tools, failure = site.state, site.definition, None, None
    try:
        tools = await load_tools(site, definition) if isinstance(definition, Loop) else None
    except Exception as error:  # a server that is down may be up for the next owner
        if not site.closing:
            log.error("the tools of %r could not be loaded: %s", site.loop.name, log_text(error))
        failure = f"the tools of the loop {site.loop.name!r} could not be loaded: {safe_text(error)}"
    turn, unfit = state.turns.get(site.turn_id or ""), list[tuple[ToolCall, str]]()
    for id, call in at_stake(state, turn).items():
        request, run = call.request, partial(in_thread, CallScope(site, id, call.request.name))
        if turn and turn.end is None and only in (id, None):
            why = failure or await why_unfit(state, turn, call, definition, tools or {}, run)
            unfit += [(request, why)] if why else []
    return Checked(tuple(unfit), tools)


async def in_thread(ctx: CallScope, fn: Callable[[], T]) -> T:
    return fn() if ctx.site.env.world.is_virtual else await ctx.run_in_thread(fn)  # a test's clock would jump meanwhile


class CheckJob(TurnJob[Checked]):
    def __init__(self, site: Site, report_to: ReportTo) -> None:
        id, work, timeout = site.turn_id or "", partial(check_calls, site), site.env.limits.prepare_timeout
        self.key, self._site, jobs = (JobKind.CHECK_CALLS, id), site, site.env.jobs
        super().__init__(
            jobs, "tools of loop", site.loop.name, Phase.LOOP_DRAIN, work, report_to, id=id, timeout=timeout
        )

    def report(self, facts: Facts) -> CallsChecked | None:
        if facts.ending or facts.stage is Stage.CLOSING:  # a failure may be of our own making
            return None
        if self.overran:
            calls = at_stake(self._site.state, self._site.state.turns[self.id]).values()
            facts.unchecked, facts.tools = False, None
            return CallsChecked(tuple((call.request, TOO_SLOW) for call in calls))
        if not self.returned:
            self.jobs.check(self)
            return None
        facts.unchecked, facts.tools = False, self.result.tools
        return CallsChecked(self.result.unfit)
