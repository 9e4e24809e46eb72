"""Creating or restoring a session. All that can refuse it comes before the first write."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs
import trio

from .._base.kinds import RunReasonCode, RunStage, SessionErrorKind
from .._rig.definitions import ForeignLoop
from .._state.fold import State
from ..errors import (
    InvalidArgumentError,
    LeaseHeldError,
    ResourceError,
    SessionError,
    SessionNotFoundError,
)
from ..event import HistoryImported, HustleFailed, LeaseFence, SessionStarted
from ..messages import AssistantMessage, Message, ToolResult, UserMessage

if TYPE_CHECKING:
    from .supervisor import Supervisor


def _valid_history(history: Iterable[Message]) -> tuple[Message, ...]:
    messages = tuple(history)
    owed: list[str] = []
    for index, message in enumerate(messages):
        if type(message) not in (UserMessage, AssistantMessage, ToolResult):
            raise InvalidArgumentError(f"history[{index}] is a {type(message).__name__}, not a message")
        if isinstance(message, ToolResult):
            if message.call_id not in owed:
                raise InvalidArgumentError(f"history[{index}] answers no call of the assistant message before it")
            owed.remove(message.call_id)
        elif owed:
            break
        elif isinstance(message, AssistantMessage):
            owed = [call.id for call in message.tool_calls]
            if "" in owed or len(set(owed)) < len(owed):
                raise InvalidArgumentError(f"each tool call in history[{index}] needs an id of its own")
    if owed:
        raise InvalidArgumentError(f"in history, the tool call {owed[0]!r} is not followed by its result")
    return messages


@attrs.frozen
class Opening:
    create: bool
    resume: bool
    history: tuple[Message, ...] = attrs.field(converter=_valid_history)


async def check_ledger(session: "Supervisor", opening: Opening) -> bool:
    """Returns whether the session exists. Taking the lease is a write too, so this only reads."""
    reader = session.services.reader
    for loop in session.rig.loops:
        if isinstance(loop, ForeignLoop) and loop.engine not in session.rig.engines:
            detail = f"the loop {loop.name!r} needs Rig(engines={{{loop.engine!r}: ...}})"
            raise SessionError(SessionErrorKind.FOREIGN_BUILDER_MISSING, detail)
    try:
        row = await reader._row(session.id)
    except SessionNotFoundError:
        if opening.create:
            return False
        raise
    if row.holder is not None and row.holder != session.services.leases.holder:
        raise LeaseHeldError(session.id, row.holder)
    await reader._page(session.id, row.tip - 1, row.tip)  # a newer release would have written the last record
    return True


async def restore(session: "Supervisor", opening: Opening, existed: bool) -> State:
    services, tip = session.services, 0
    assert session.lease is not None
    if existed or session.lease.epoch > 1:  # otherwise nobody can have written since it was checked
        with suppress(SessionNotFoundError):
            tip = (await services.reader._row(session.id)).tip
    if not (tip or opening.create):  # deleted since it was checked
        raise SessionNotFoundError(session.id)
    state = await services.reader._replay(session.id, tip)
    if services.deps is not None:
        with trio.move_on_after(session.limits.deps_timeout) as building:
            deps = services.deps(session.id)
            session.deps = await deps if inspect.isawaitable(deps) else deps
        if building.cancelled_caught:  # or the session would hold its lease, and do nothing, for ever
            slow = trio.TooSlowError(f"it took more than {session.limits.deps_timeout:g} s (Limits.deps_timeout)")
            raise ResourceError("deps", "failed to open", slow)
    return state


async def begin_life(session: "Supervisor", opening: Opening) -> None:
    hub, state, team, lease = session.hub, session.state, session.team, session.lease
    assert lease is not None
    is_new = state.seq == 0
    hub.publish(LeaseFence(epoch=lease.epoch, holder=lease.holder))
    if is_new:
        hub.publish(SessionStarted(loop=team.first_id))
    first = team.find(None)
    if is_new and opening.history:
        hub.publish(HistoryImported(**first.tags, messages=opening.history))
    for run in list(state.runs.values()):
        stage, code = RunStage.INFERENCE, RunReasonCode.CANCELED
        hub.publish(HustleFailed(run_id=run.run_id, name=run.name, stage=stage, reason_code=code))
    await hub.wait_stored()
    if session.workspace is not None:
        await session.workspace.begin()
    await team.restore(resume=opening.resume)
