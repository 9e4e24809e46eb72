"""Finding, before a deploy, the work in a store that a rig could not carry on. It only reads."""

from functools import partial

import attrs
import trio

from .._base.kinds import WaitKind
from .._jobs.delegation import builtin_tools
from .._jobs.fitness import why_unfit
from .._journal.journals import Journals
from .._journal.reader import Reader
from .._journal.replay import restore
from .._rig.definitions import Loop, Rig
from .._state.data import State
from .._state.holds import at_stake, loop_is_gone, needs_its_loop
from .._state.records import definition_of
from .._state.trouble import id_when_held
from ..errors import LooprigError, SessionNotFoundError, StoreError, find
from ..protocols import Query, SessionRow, Tool
from .passed_over import strangers_loop

_PAGE = 100


@attrs.frozen
class Finding:
    """A call or a workflow of the session `session_id`, with the `id` that its trouble would have, and why."""

    session_id: str
    id: str
    detail: str


@attrs.frozen(kw_only=True)
class DeployCheck:
    """What `Client.check` found in so many unfinished `sessions` of a rig's.

    The rig would hold what is `held`. What is `unchecked` needs a tool that only a running toolset could have.
    `unreadable` has the sessions that could not be restored, with an empty `id`. `other_rigs` have unfinished work too.
    """

    sessions: int
    held: tuple[Finding, ...]
    unchecked: tuple[Finding, ...]
    unreadable: tuple[Finding, ...]
    other_rigs: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether all could be read, and nothing would be held."""
        return not (self.held or self.unreadable)


async def check(journals: Journals, rig: Rig) -> DeployCheck:
    held, unchecked, unreadable = list[Finding](), list[Finding](), list[Finding]()
    others, sessions = set(await journals.bounded(journals.store.unfinished_rigs())), 0
    for row in await _unfinished(journals, rig):
        try:
            if (first := await strangers_loop(journals, rig, row)) is not None:
                others.add(first)
                continue
            reader = Reader(journals, row.id)
            state, _ = await reader.read(partial(restore, journals, row.id, (await reader.row()).tip))
        except SessionNotFoundError:
            continue
        except LooprigError as error:
            if find(error, StoreError):
                raise
            unreadable.append(Finding(row.id, "", str(error)))
        else:
            for id, why, is_sure in await _unfit(state, rig):
                (held if is_sure else unchecked).append(Finding(row.id, id, why))
        sessions += 1
    return DeployCheck(
        sessions=sessions,
        held=tuple(held),
        unchecked=tuple(unchecked),
        unreadable=tuple(unreadable),
        other_rigs=tuple(sorted(others - {rig.name})),
    )


async def _unfinished(journals: Journals, rig: Rig) -> list[SessionRow]:
    query, found = Query(limit=_PAGE, rigs=(rig.name, None), unfinished=True), list[SessionRow]()
    while rows := await journals.bounded(journals.store.find_sessions(query)):
        found += [attrs.evolve(row, entries={}) for row in rows]
        query = attrs.evolve(query, after=rows[-1].id)
    return found


async def _unfit(state: State, rig: Rig) -> list[tuple[str, str, bool]]:
    """The id of each call that does not fit, why, and whether that is sure."""
    found, in_thread = [], partial(trio.to_thread.run_sync, abandon_on_cancel=True)
    for turn in state.running_turns():
        definition = definition_of(rig, state, state.loops[turn.loop_id])
        if definition is None and needs_its_loop(state, turn):
            found.append((turn.id, loop_is_gone(state.loops[turn.loop_id].name), True))
        loop = definition if isinstance(definition, Loop) and not turn.is_workflow else None
        sources = (*loop.tools, *builtin_tools(rig, loop)) if loop else ()
        tools = {each.name: each for each in sources if isinstance(each, Tool)}
        has_toolsets = len(tools) < len(sources)
        for id, call in at_stake(state, turn).items():
            if has_toolsets and call.request.name not in tools:
                found.append((id, f"only a toolset could have the tool {call.request.name!r}", False))
            elif (why := await why_unfit(state, turn, call, definition, tools, in_thread)) is not None:
                found.append((id_when_held(state, turn, id), why, True))
    for wait in state.waits.values():
        waiter = state.loops[wait.loop_id]
        if wait.kind is WaitKind.DELAYED_INPUT and waiter.has_run_a_workflow and not definition_of(rig, state, waiter):
            found.append((wait.id, loop_is_gone(waiter.name), True))
    return found
