"""All that can refuse a session. It comes before the first write, so a refusal leaves the journal as it was."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from .._base.kinds import SessionErrorKind
from .._base.logs import log
from .._base.text import printable
from .._base.values import NO_VALUES
from .._jobs.hooks import InputContext, screen_input
from .._jobs.jobs import Jobs
from .._jobs.suspects import PATIENCE_SECONDS
from .._journal.replay import restore
from .._journal.status import last_epoch
from .._rig.definitions import ForeignLoop, Rig
from .._state.data import State
from .._state.records import ForkPoint
from ..errors import (
    BlobIntegrityError,
    BlobUnavailableError,
    InvalidArgumentError,
    LeaseHeldError,
    LooprigError,
    NewerFormatError,
    OtherRigError,
    ReplayDecodeError,
    ReplayReadError,
    SessionError,
    SessionNotFoundError,
)
from ..errors._base import foreign_cause, log_text, safe_text
from ..messages import Message, UserMessage
from ..protocols import Lease, SessionRow, Setback
from .services import Services

_LONGEST_SETBACK_SECONDS = 300
_FIRST_PAUSE_AFTER_A_DEATH, _DAY = 5, 86_400
_DAMAGED_KEPT = 1000
_DIED = "a process died while it was opening this session"


@attrs.frozen
class Opening:
    """What the caller of `Runtime.session` asked for."""

    create: bool
    resume: bool
    history: tuple[Message, ...] = ()
    fork: ForkPoint | None = None


RESTORE = Opening(create=False, resume=True)


async def check_journal(services: Services, id: str, opening: Opening) -> bool:
    """Refuse what can be refused with no lease, since taking one is a write. Returns whether the session exists."""
    for loop in services.rig.loops:
        if isinstance(loop, ForeignLoop) and loop.engine not in services.rig.engines:
            detail = f"the loop {loop.name!r} needs Rig(engines={{{loop.engine!r}: ...}})"
            raise SessionError(SessionErrorKind.FOREIGN_BUILDER_MISSING, detail)
    try:
        row = await services.journals.row(id)
    except SessionNotFoundError:
        if opening.create:
            return False
        raise
    if opening.fork is not None:
        raise taken(id)
    check_rig(services.rig, row)
    if row.holder is not None and row.holder != services.leases.holder:
        raise LeaseHeldError(id, row.holder)
    await services.journals.page(id, row.tip - 1, row.tip)  # a newer release would have written the last record
    return True


def is_anothers(rig: Rig | None, row: SessionRow) -> bool:
    """Whether a session belongs to another rig. One from before format 3 belongs to none yet."""
    return rig is not None and row.summary.rig not in (rig.name, None)


def check_rig(rig: Rig | None, row: SessionRow) -> None:
    if is_anothers(rig, row):
        raise OtherRigError(row.id, row.summary.rig or "")


def taken(id: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"session {id!r} exists already, and a fork needs an id of its own")


async def row_under_lease(services: Services, lease: Lease, opening: Opening, existed: bool) -> SessionRow | None:
    """Read the session's row again, since it may have been written to, made or deleted after it was checked.

    If this runtime has owned it lately, whatever the store has lost since then is put back first.
    """
    row, trails = None, services.leases.trails
    if existed or lease.epoch > 1:  # otherwise nobody can have written
        if (trail := trails.by_id.get(lease.session_id)) is not None:
            with suppress(SessionNotFoundError):
                await trails.put_back(trail, lease)
        with suppress(SessionNotFoundError):
            row = await services.journals.row(lease.session_id)
    if row is None and not opening.create:
        raise SessionNotFoundError(lease.session_id)
    if row is not None and opening.fork is not None:
        raise taken(lease.session_id)
    if row is not None:
        check_rig(services.rig, row)
    return row


@asynccontextmanager
async def as_a_suspect(services: Services, row: SessionRow | None, lease: Lease) -> AsyncIterator[None]:
    """Treat the opening of a session as a crash suspect, since its `deps`, or its memory, may kill the process too.

    That leaves no record, but it leaves a lease that lapses with nothing written under it. After one such, the session
    opens in the line of crash suspects, and the setback is noted beforehand: a first write will clear it.
    """
    setback = row.setback if row else None
    deaths = setback.failures if setback and setback.reason.startswith(_DIED) else 0
    deaths += row is not None and not lease.follows_release and 0 < last_epoch(row) < lease.epoch - 1
    if row is None or not deaths:
        yield
        return
    place = services.suspects.join(runs_a_tool=True)
    try:
        with trio.move_on_after(PATIENCE_SECONDS):
            await services.suspects.wait_for_turn(place)
        pause = min(_FIRST_PAUSE_AFTER_A_DEATH * 8 ** min(deaths - 1, 8), _DAY)
        reason = f"{_DIED}, at least {deaths} times in a row"
        await _note(services, row.id, Setback(reason, services.world.now() + pause, deaths))
        yield
    except trio.Cancelled:  # an orderly stop is no death
        with trio.CancelScope(shield=True):  # the note has a deadline
            await _note(services, row.id, setback)
        raise
    finally:
        services.suspects.leave(place)


async def read_state(services: Services, id: str, tip: int) -> tuple[State, int]:
    """Restore the state. A record that was damaged last time is read first, since it most likely still is."""
    damaged = services.damaged
    try:
        if (seq := damaged.pop(id, tip + 1)) <= tip:
            await services.journals.page(id, seq - 1, seq)
        return await restore(services.journals, id, tip)
    except (BlobIntegrityError, BlobUnavailableError, ReplayDecodeError, ReplayReadError) as error:
        damaged[id] = error.seq
        if len(damaged) > _DAMAGED_KEPT:
            del damaged[next(iter(damaged))]
        raise


async def note_setback(services: Services, row: SessionRow, error: BaseException) -> None:
    """Store why a session did not open, so that `status` says it, and `recover` does not try over and over."""
    if isinstance(error, NewerFormatError):
        return  # a newer release may be running beside this one, and must not be kept waiting
    failures = row.setback.failures + 1 if row.setback else 1
    pause = min(2 ** min(failures - 1, 16), _LONGEST_SETBACK_SECONDS)
    if foreign_cause(error) is not None:
        log.warning("session %r did not open: %s", row.id, log_text(error))
    await _note(services, row.id, Setback(printable(safe_text(error)), services.world.now() + pause, failures))


async def _note(services: Services, id: str, setback: Setback | None) -> None:
    with suppress(LooprigError), trio.move_on_after(services.rig.limits.shutdown.lease_release):
        await services.journals.bounded(services.journals.store.note_setback(id, setback))


async def screen_history(services: Services, id: str, jobs: Jobs, history: tuple[Message, ...]) -> tuple[Message, ...]:
    """An imported conversation, with each of the user's messages as the rig's input hooks leave it."""
    rig = services.rig
    ctx = InputContext(id, rig.loops[0].name, None, NO_VALUES)
    return tuple(
        [await screen_input(rig, jobs, each, ctx) if isinstance(each, UserMessage) else each for each in history]
    )
