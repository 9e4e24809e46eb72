"""The owner's side of a session's inbox.

Commands are applied in order. `CommandApplied` then records each one's position and outcome, and only once that is
stored is the command removed. A crash before the record has the next owner apply it again, which changes nothing.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

import trio

from .._base.interrupts import protected
from .._base.kinds import StopReason
from .._jobs.host import Host
from .._jobs.jobs import Job
from .._journal.journals import Journals, is_passing
from .._journal.mail import decode_command, encode_outcome
from ..command import Shutdown
from ..errors import LooprigError
from ..errors._base import log_text
from ..event import CommandApplied
from ..protocols import Lease, Mail
from .desk import Desk

log = logging.getLogger("looprig_trio")

_PAGE = 32
_RETRY_SECONDS = 0.25


@protected
class Mailroom:
    _poked: Job[None] | None = None
    _more = False
    _applied_at = 0  # the position of the latest `CommandApplied`

    def __init__(
        self, host: Host, desk: Desk, journals: Journals, lease: Lease, stop: Callable[[StopReason, float], None]
    ) -> None:
        self._host, self._desk, self._journals, self._lease, self._stop = host, desk, journals, lease, stop
        self._in_order = trio.Lock()

    def poke(self) -> None:
        """There may be mail."""
        self._more = True
        if not self._host.closing and (self._poked is None or self._poked.finished):
            self._poked = Job(self._host.jobs, "inbox", "", None, self._serve).start()

    async def catch_up(self) -> None:
        """Apply all that is in the inbox now. It rides out a store's passing trouble, as the session does."""
        while not self._host.closing:
            try:
                return await self.drain()
            except LooprigError as error:
                if not is_passing(error):
                    return self._log(error)
            await trio.sleep(_RETRY_SECONDS)
        return None

    async def drain(self) -> None:
        host, journals, store = self._host, self._journals, self._journals.store
        async with self._in_order:
            while page := await journals.bounded(store.read_inbox(host.id, host.state.inbox_position, _PAGE)):
                for mail in page:
                    await self._apply(mail)
                    if host.closing:
                        return

    async def clear(self) -> None:
        """Remove what the journal says is applied. If that fails, the mail is found again, and skipped."""
        store, position = self._journals.store, self._host.state.inbox_position
        if position:
            with suppress(LooprigError):
                await self._host.hub.wait_stored(self._applied_at)
                await self._journals.bounded(store.clear_inbox(self._lease, position))

    async def _serve(self) -> None:
        while self._more and not self._host.closing:
            self._more = False
            await self.catch_up()
            await self.clear()

    async def _apply(self, mail: Mail) -> None:
        host, outcome, stopping = self._host, None, None
        try:
            command, sent = decode_command(mail, host.id)
            if not isinstance(command, Shutdown):
                outcome = await self._desk.apply(command, sent)
            elif sent.position >= host.state.fence:  # otherwise it was meant for an earlier owner
                stopping = command
        except LooprigError as refusal:
            if host.closing:
                return  # it stays, for the next owner
            outcome = refusal
        applied = CommandApplied(command_id=mail.id, position=mail.position, outcome_json=encode_outcome(outcome))
        self._applied_at = host.hub.publish(applied).seq
        if stopping is not None:
            await self.clear()  # or the session would be due as soon as it had stopped
            self._stop(StopReason.SHUTDOWN, stopping.grace)

    def _log(self, error: LooprigError) -> None:
        if not self._host.closing:
            log.warning("session %r cannot read its inbox: %s", self._host.id, log_text(error))
