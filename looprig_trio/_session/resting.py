"""When an owner may let a session go: once it is unused, to make room for another, or since its work is held."""

import trio

from .open_session import OpenSession

_HELD_POLL_SECONDS = 0.2
_HELD_HANDLE_SECONDS = 5  # for whoever has a handle to deny, edit or interrupt what is held


def has_work(session: OpenSession) -> bool:
    return session.hub.summary.due == 0 or session.lanes.busy or session.hub.stored < session.state.seq


@trio.lowlevel.enable_ki_protection
async def wait_until_unused(session: OpenSession, timeout: float | None) -> None:
    """Return after `timeout` with no use. It samples, since a timer that every event moved would cost more."""
    if timeout is None:
        await trio.sleep_forever()
    assert timeout is not None
    callers, seq = session.callers, session.state.seq
    callers.touch()
    while True:
        await session.env.world.next_round(timeout / 4, "idle")
        if has_work(session) or seq != session.state.seq or callers.waiting:
            seq = session.state.seq
            callers.touch()
        elif trio.current_time() >= callers.last_seen + timeout:
            return


@trio.lowlevel.enable_ki_protection
async def wait_until_only_held(session: OpenSession) -> bool:
    """Wait until held work is all that the session has to do, or it has none. Returns whether it has.

    A caller who waits for a reply does not keep it, since only another owner can give that.
    """
    callers = session.callers
    while True:
        await session.env.world.next_round(_HELD_POLL_SECONDS, "idle")
        is_in_hand = callers.has_handle and trio.current_time() < callers.last_seen + _HELD_HANDLE_SECONDS
        if not session.state.held or not (has_work(session) or session.intake.is_checking or is_in_hand):
            return bool(session.state.held)
