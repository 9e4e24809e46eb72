"""Finding the sessions that have work to do and no owner, and restoring them."""

from contextlib import suppress

import trio

from .._base.logs import log
from .._session.handle import Session
from .._session.opening import RESTORE
from ..errors import LeaseHeldError, LooprigError, OtherRigError, SessionNotFoundError
from ..errors._base import log_text
from ..protocols import Query, SessionRow
from .sessions import Sessions

_OPENING_AT_ONCE = 16
_PLACE_SECONDS = 0.5  # after which one that is still opening makes room for the next
_PER_ROUND = 100
_BETWEEN_ROUNDS = 0.05


@trio.lowlevel.enable_ki_protection
async def recover(sessions: Sessions, limit: int, *, wait_for_slow: bool = True) -> list[Session]:
    """Restore the sessions that are due: a few at a time, so that a restart does not flood the store."""
    recovered: list[Session] = []
    opening: set[str] = set()
    places = trio.Semaphore(_OPENING_AT_ONCE)
    journals, after = sessions.services.journals, ""
    rigs, limit = (sessions.services.rig.name, None), int(min(limit, sessions.room.for_recovery()))

    @trio.lowlevel.enable_ki_protection
    async def take(id: str) -> None:
        with trio.move_on_after(_PLACE_SECONDS) as slow:
            await _try_to_open(sessions, id, recovered)
        places.release()
        if slow.cancelled_caught and wait_for_slow and id in sessions.live:  # it has gone on opening meanwhile
            await _try_to_open(sessions, id, recovered)
        opening.remove(id)

    failure, has_passed_over = None, False
    while len(recovered) < limit:
        # The outer loop makes up for those that fail to open, or that somebody else takes first.
        async with trio.open_nursery() as nursery:
            try:
                while (room := limit - len(recovered) - len(opening)) > 0:
                    size = _PER_ROUND if has_passed_over else min(room, _PER_ROUND)  # those may be many in a row
                    query = Query(after=after, limit=size, due_by=journals.world.now(), rigs=rigs)
                    if not (page := await journals.bounded(journals.store.find_sessions(query))):
                        limit = 0
                        break
                    rows = [row for row in page if await _is_for(sessions, row)]
                    has_passed_over |= len(rows) < len(page)
                    after, rows = rows[room - 1].id if len(rows) > room else page[-1].id, rows[:room]
                    # In an order of its own, so that it seldom tries the same one as another replica.
                    for row in journals.world.random.sample(rows, len(rows)):
                        if row.id not in sessions.live and not sessions.latched.is_set():
                            await places.acquire()
                            opening.add(row.id)
                            nursery.start_soon(take, row.id)
            except Exception as error:  # raised below, so that our nursery does not wrap it in a group
                failure, limit = error, 0
    if failure is not None:
        raise failure
    if not sessions.has_named_other_rigs:
        await _name_other_rigs(sessions)
    return sorted(recovered, key=lambda session: session.id)


async def _is_for(sessions: Sessions, row: SessionRow) -> bool:
    with suppress(LooprigError):  # opening it then notes what is wrong
        return not (sessions.passed_over.has(row) or await sessions.passed_over.is_a_strangers(row))
    return True


async def _name_other_rigs(sessions: Sessions) -> None:
    """Say once whose work this runtime leaves alone, or a rig that is renamed would strand its sessions in silence."""
    journals, name = sessions.services.journals, sessions.services.rig.name
    with suppress(LooprigError):  # the next round tries again
        found = await journals.bounded(journals.store.unfinished_rigs())
        others = sorted({*found, *sessions.passed_over.strangers.values()} - {name})
        if others and not sessions.has_named_other_rigs:
            advice = "If one is this rig under an earlier name, keep that with Rig(..., name=...)"
            log.warning("the rig %r leaves alone the unfinished work of other rigs: %.1000r. %s", name, others, advice)
        sessions.has_named_other_rigs = True


async def _try_to_open(sessions: Sessions, id: str, recovered: list[Session]) -> None:
    try:
        recovered.append(await sessions.open(id, RESTORE))
    except (LeaseHeldError, OtherRigError, SessionNotFoundError):
        pass  # somebody else was quicker
    except Exception:
        if not sessions.latched.is_set():
            log.exception("session %r could not be recovered", id, extra={"session_id": id, "event": "open_failed"})


@trio.lowlevel.enable_ki_protection
async def keep_recovering(sessions: Sessions, every: float) -> None:
    """Recover at each multiple of `every` on the wall clock. So replicas look together, and share the work."""
    world, is_failing = sessions.services.world, False
    while True:
        try:
            found, is_failing = len(await recover(sessions, _PER_ROUND, wait_for_slow=False)), False
        except Exception as error:
            if not is_failing:
                log.warning("recovery failed, and will be tried again: %s", log_text(error))
            found, is_failing = 0, True
        await world.next_round(_BETWEEN_ROUNDS if found >= _PER_ROUND else max(-world.now() % every, every / 100))
