"""The owner's side of a session's inbox.

Commands are applied in order. `CommandApplied` then records each one's position and outcome, and only once that is
stored is the command removed. A crash before the record has the next owner apply it again, which changes nothing.
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from .._actors.hub.hub import Hub
from .._base.interrupts import protected
from .._base.kinds import StopReason
from .._base.logs import log
from .._jobs.jobs import Job, Jobs
from .._jobs.site import Until
from .._journal.journals import Journals
from .._journal.mail import decode_command, encode_outcome
from .._state import records
from ..command import Shutdown
from ..errors import LooprigError
from ..errors._base import log_text
from ..protocols import Lease, Mail
from ..stores._retries import is_passing
from .intake import Intake
from .loops import Loops

_PAGE = 32


@protected
class InboxReader:
    """Applies the commands that other runtimes have left in the store. It calls `stop` for a `Shutdown`."""

    _reading: Job[None] | None = None
    _next_round: trio.Event | None = None  # there is one while another look at the inbox is owed
    _applied_at = 0  # the position of the latest `CommandApplied`

    def __init__(
        self,
        journals: Journals,
        lease: Lease,
        jobs: Jobs,
        hub: Hub,
        loops: Loops,
        intake: Intake,
        stop: Callable[[StopReason, float], None],
    ) -> None:
        self._journals, self._lease, self._jobs, self._hub, self._intake = journals, lease, jobs, hub, intake
        self._state, self._lifecycle, self._stop = loops.state, loops.lifecycle, stop

    def poke(self) -> trio.Event:
        """Look for mail. The event is set once what is in the inbox now is applied, or is known to be unreadable."""
        if self._next_round is None:
            self._next_round = trio.Event()
        if not self._lifecycle.closing and (self._reading is None or self._reading.finished):
            self._reading = self._jobs.internal("inbox", "", None, self._serve).start()
        return self._next_round

    async def drain(self) -> None:
        journals, id = self._journals, self._lease.session_id
        while not self._lifecycle.closing:
            if not (page := await journals.bounded(journals.store.read_inbox(id, self._state.inbox_position, _PAGE))):
                return
            for mail in page:
                if not self._lifecycle.closing:
                    await self._apply(mail)

    async def clear(self) -> None:
        """Remove what the journal says is applied. If that fails, the mail is found again, and skipped."""
        if position := self._state.inbox_position:
            with suppress(LooprigError):
                await self._hub.wait_stored(self._applied_at)
                await self._journals.bounded(self._journals.store.clear_inbox(self._lease, position))

    async def _serve(self) -> None:
        while self._next_round is not None and not self._lifecycle.closing:
            this_round, self._next_round = self._next_round, None
            while not self._lifecycle.closing:
                try:
                    await self._journals.ride_out(self.drain)
                except LooprigError as error:
                    log.warning("session %r cannot read its inbox: %s", self._lease.session_id, log_text(error))
                    if is_passing(error):  # no wait may expire meanwhile: its answer may lie there
                        continue
                break
            this_round.set()
            await self.clear()

    async def _apply(self, mail: Mail) -> None:
        outcome, stopping = None, None
        try:
            command, sent = decode_command(mail, self._lease.session_id)
            if not isinstance(command, Shutdown):
                outcome = await self._intake.apply(command, Until.DECIDED, sent)
            elif sent.position >= self._state.fence:  # otherwise it was meant for an earlier owner
                stopping = command
        except LooprigError as refusal:
            if self._lifecycle.closing:
                return  # it stays, for the next owner
            outcome = refusal
        self._applied_at = self._hub.publish(records.applied(mail, encode_outcome(outcome))).seq
        if stopping is not None:
            await self.clear()  # or the session would be due as soon as it had stopped
            self._stop(StopReason.SHUTDOWN, stopping.grace)
