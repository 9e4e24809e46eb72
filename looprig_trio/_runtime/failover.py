"""Looking out for commits that the store has lost. A writer finds that out with its next one, which may be far off."""

from contextlib import suppress

import trio

from .._journal.reader import records_lost
from .._journal.trails import Trail
from .._session.opening import RESTORE
from ..errors import LooprigError, SessionNotFoundError
from .sessions import Sessions

_MENDED_AT_ONCE = 32


@trio.lowlevel.enable_ki_protection
async def keep_journals_whole(sessions: Sessions, every: float) -> None:
    """Compare the store with this runtime's trails, with one query for all of them, for as long as there are any."""
    services = sessions.services
    journals, trails = services.journals, services.leases.trails

    @trio.lowlevel.enable_ki_protection
    async def mend_some() -> None:
        while short:
            await _mend(sessions, short.pop())

    while True:
        await trails.any_kept.wait()
        await services.world.next_round(every)
        written, short = {trail: trail.tip for trail in trails.by_id.values()}, list[Trail]()
        with suppress(LooprigError):  # those who wait for the store report its trouble
            tips = await journals.bounded(journals.store.tips([trail.id for trail in written])) if written else {}
            short += [trail for trail, tip in written.items() if tips.get(trail.id, 0) < tip]
        async with trio.open_nursery() as nursery:
            for _ in range(min(len(short), _MENDED_AT_ONCE)):
                nursery.start_soon(mend_some)
        trails.drop_old()


async def _mend(sessions: Sessions, trail: Trail) -> None:
    """Put a session's commits back, or open it, which does so too. After a failure, the next round tries again."""
    services, supervisor = sessions.services, sessions.live.get(trail.id)
    trails, hub = services.leases.trails, supervisor.session.hub if supervisor and supervisor.session else None
    hub = hub if hub and hub.writer.trail is trail else None
    with suppress(LooprigError):
        try:
            if supervisor is None:
                if not trail.is_ahead_of(await services.journals.row(trail.id)):
                    raise SessionNotFoundError(trail.id)
                sessions.start(trail.id, RESTORE)
            if hub is None or await trails.put_back(trail, hub.writer.lease):
                return
        except SessionNotFoundError:  # it cannot be told from a session that was deleted, which must not come back
            if trails.by_id.get(trail.id) is trail:
                trails.forget(trail.id)
        if hub is not None:  # or it would keep a lease on a journal that it cannot write, and others could not either
            hub.fail(records_lost(trail.id, passing=False))
