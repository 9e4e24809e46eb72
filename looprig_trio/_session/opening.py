"""All that can refuse a session. It comes before the first write, so a refusal leaves the journal as it was."""

import inspect
from contextlib import suppress
from typing import Any

import attrs
import trio

from .._base.kinds import SessionErrorKind
from .._base.kinds import ShutdownCleanupPhase as Phase
from .._jobs.jobs import Jobs
from .._journal.replay import replay
from .._rig.definitions import ForeignLoop
from .._state.data import State
from ..errors import LeaseHeldError, ResourceError, SessionError, SessionNotFoundError
from ..messages import Message
from ..protocols import Lease
from .services import Services


@attrs.frozen
class Opening:
    """What the caller of `Runtime.session` asked for."""

    create: bool
    resume: bool
    history: tuple[Message, ...] = ()


async def check_ledger(services: Services, id: str, opening: Opening) -> bool:
    """Returns whether the session exists. Taking the lease is a write too, so this only reads."""
    for loop in services.rig.loops:
        if isinstance(loop, ForeignLoop) and loop.engine not in services.rig.engines:
            detail = f"the loop {loop.name!r} needs Rig(engines={{{loop.engine!r}: ...}})"
            raise SessionError(SessionErrorKind.FOREIGN_BUILDER_MISSING, detail)
    try:
        row = await services.ledgers.row(id)
    except SessionNotFoundError:
        if opening.create:
            return False
        raise
    if row.holder is not None and row.holder != services.leases.holder:
        raise LeaseHeldError(id, row.holder)
    await services.ledgers.page(id, row.tip - 1, row.tip)  # a newer release would have written the last record
    return True


async def restore(services: Services, lease: Lease, opening: Opening, existed: bool) -> State:
    tip = 0
    if existed or lease.epoch > 1:  # otherwise nobody can have written since it was checked
        with suppress(SessionNotFoundError):
            tip = (await services.ledgers.row(lease.session_id)).tip
    if not (tip or opening.create):  # deleted since it was checked
        raise SessionNotFoundError(lease.session_id)
    return await replay(services.ledgers, lease.session_id, tip)


async def build_deps(services: Services, id: str, jobs: Jobs) -> Any:
    """Under a deadline, or the session would hold its lease, and do nothing, for ever."""
    if (deps := services.deps) is None:
        return None

    async def build() -> Any:
        made = deps(id)
        return await made if inspect.isawaitable(made) else made

    timeout = services.rig.limits.deps_timeout
    report = await jobs.run("resource", "deps", Phase.SESSION_RESOURCES, build, timeout)
    if report.overran:
        slow = trio.TooSlowError(f"it took more than {timeout:g} s (Limits.deps_timeout)")
        raise ResourceError("deps", "failed to open", slow)
    if not report.returned:
        raise report.error or SessionError(SessionErrorKind.SESSION_CLOSING, "Ctrl-C landed in deps")
    return report.result
