"""Having a session's owner, wherever that is, shut it down or delete it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from .._base.kinds import SessionErrorKind
from .._journal.reader import Reader
from ..command import Delete, Shutdown
from ..errors import LeaseHeldError, NoOwnerError, SessionError, SessionNotFoundError
from ..event import CommandApplied, DurableEvent, LeaseFence, SessionStopped
from ..protocols import SessionRow
from .delivery import Delivery, explain_doubt, is_neglected
from .feeds import Chore
from .router import FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS, Router


async def shut_down_elsewhere(router: Router, reader: Reader, grace: float) -> bool:
    """Stop a session under its present owner. Returns false if that was still opening it, and has to be asked again."""
    id, found, delivery = reader.id, await reader.row(), Delivery()
    if found.holder is None:
        return True
    delivery.goes_to(id, reader.incarnation, found.tip)
    command_id: str | None = None  # while it waits in the inbox

    def is_over(event: DurableEvent) -> bool:
        nonlocal command_id
        if isinstance(event, CommandApplied) and event.command_id == command_id:
            command_id = None
        return isinstance(event, SessionStopped | LeaseFence)

    async def see_to_it(row: SessionRow) -> None:
        if row.holder is None:
            raise NoOwnerError(id)
        if command_id is not None:
            delivery.was_lost(id)
            await router.post(id, Shutdown(grace), delivery)

    with suppress(NoOwnerError):
        async with router.watcher.feed(reader, found.tip) as feed:
            last, *_ = await feed.read(found.tip - 1, found.tip)
            if not isinstance(last, SessionStopped):  # otherwise its owner is just letting go, or a new one opening
                command_id = await router.post(id, Shutdown(grace), delivery)
                feed.look_again()
            end = await feed.wait_for(found.tip, is_over, Chore(is_neglected, see_to_it))
        if isinstance(end, LeaseFence):
            return not isinstance(last, SessionStopped)
        with trio.move_on_after(router.checks.limits.shutdown.lease_release), suppress(SessionNotFoundError):
            while (row := await reader.row()).holder == found.holder and row.tip == end.seq:  # noqa: ASYNC110
                await trio.sleep(FIRST_POLL_SECONDS)
        if failures := [step.error for step in getattr(end, "steps", ()) if step.error]:
            detail = f"session {id!r} did not stop cleanly: {'; '.join(failures)}"
            raise SessionError(SessionErrorKind.CONTEXT_DONE, detail)
    return True


async def delete_anywhere(router: Router, reader: Reader, delete: Callable[[Reader], Awaitable[object]]) -> None:
    """Return once a session is gone: by `delete` while it has no owner, and otherwise by a command to that."""
    row, delivery = await reader.row(), Delivery()
    delivery.goes_to(reader.id, reader.incarnation, row.tip)
    supervisor = router.sessions.live.get(reader.id) if router.sessions else None
    pause, is_posted = FIRST_POLL_SECONDS, False
    try:
        while True:
            if row.holder is None:
                with suppress(LeaseHeldError):
                    await delivery.write(reader.journals, partial(delete, reader))
                    break
            elif not (is_posted and row.has_mail):
                await router.post(reader.id, Delete(), delivery)
                is_posted = True
            await trio.sleep(pause)
            row, pause = await reader.row(), min(2 * pause, LONGEST_POLL_SECONDS)
    except SessionNotFoundError:
        pass
    except Exception as error:
        if delivery.in_doubt:
            explain_doubt(error)
        raise
    if supervisor is not None and supervisor.is_deleted:  # it may still be removing the pieces of a large one
        await supervisor.lifecycle.stopped.wait()
