"""The owner's side of a session's inbox.

Commands are applied in order. `CommandApplied` then records each one's id and outcome, and only once that is stored is
the command removed. A crash before the record has the next owner apply it again, which changes nothing. A command that
is posted again after its record is known by its id, and skipped.

A command that stops work does not wait while the user's code holds up the others: it is applied ahead of its turn.
"""

from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress

import trio

from .._actors.hub.hub import Hub
from .._base.interrupts import protected
from .._base.kinds import StopReason
from .._base.logs import log
from .._jobs.jobs import Job, Jobs
from .._jobs.site import Until
from .._journal.mail import Stop, encode_outcome
from .._state import records
from ..command import Cancel, Delete, InterruptAll, Shutdown
from ..errors import LooprigError, ReplayDecodeError
from ..errors._base import log_text
from ..stores._retries import is_passing
from .intake import Intake
from .letters import SLOW_SECONDS, Letter, Stops, letters
from .loops import Loops


@protected
class InboxReader:
    """Applies the commands that other runtimes have left in the store. Some of them have it call `stop`."""

    _reading: Job[None] | None = None
    _overtaking: Job[None] | None = None
    _next_round: trio.Event | None = None  # there is one while another look at the inbox is owed
    _applied_at = 0  # the position in the journal of the latest `CommandApplied`
    _done_through = 0  # a position in the inbox
    _stops: Stops | None = None
    _is_held_up = _owes_a_search = False

    def __init__(
        self, jobs: Jobs, hub: Hub, loops: Loops, intake: Intake, stop: Callable[[StopReason, float], None]
    ) -> None:
        self._journals, self._lease = hub.writer.journals, hub.writer.lease
        self._jobs, self._hub, self._intake, self._stop = jobs, hub, intake, stop
        self._state, self._lifecycle = loops.state, loops.lifecycle
        self._one_stop_at_a_time = trio.Lock()

    def poke(self) -> trio.Event:
        """Look for mail. The event is set once what is in the inbox now is applied, or is known to be unreadable."""
        if self._next_round is None:
            self._next_round = trio.Event()
        if not self._lifecycle.closing and (self._reading is None or self._reading.finished):
            self._reading = self._jobs.internal("inbox", "", None, self._serve).start()
        self.look_for_stops()
        return self._next_round

    def look_for_stops(self) -> None:
        """Apply the Stops that would otherwise wait: for a hook, for `deps`, or for tools within their grace."""
        if (self._is_held_up or self._lifecycle.closing) and not self._hub.closed:
            self._owes_a_search = True
            if self._overtaking is None or self._overtaking.finished:
                self._overtaking = self._jobs.internal("inbox", "stops", None, self._overtake).start()

    @contextmanager
    def held_up(self, after: float) -> Iterator[None]:
        """Let Stops go ahead, once a block has taken that many seconds."""

        def begin() -> None:
            self._is_held_up = True
            self.look_for_stops()

        timer = self._jobs.timer(after, begin).start()
        try:
            yield
        finally:
            timer.cancel()
            self._is_held_up = False

    async def drain(self) -> None:
        # From the start each time, since a store that has lost commits gives out positions again.
        async with aclosing(letters(self._journals, self._lease.session_id, 0)) as inbox:
            async for letter in inbox:
                if self._lifecycle.closing:
                    return
                if isinstance(letter.command, Stop):
                    await self._apply_stop(letter, ahead=False)
                elif letter.is_due(self._state):
                    with self.held_up(SLOW_SECONDS):
                        await self._apply(letter, ahead=False)
                if letter.id in self._state.commands or not self._lifecycle.closing:
                    self._done_through = letter.position

    async def clear(self) -> None:
        """Remove what the journal says is applied. If that fails, the mail is found again, and skipped."""
        through, self._done_through = self._done_through, 0
        if through:
            await self._clear(through)

    async def _clear(self, through: int) -> None:
        self._stops = None
        with suppress(LooprigError):
            await self._hub.wait_stored(self._applied_at)
            await self._journals.bounded(self._journals.store.clear_inbox(self._lease, through))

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
            self.look_for_stops()
            await self.clear()

    async def _overtake(self) -> None:
        while self._owes_a_search and not self._hub.closed:
            self._owes_a_search = False
            stops = self._stops = self._stops or Stops(self._journals, self._lease.session_id)
            with suppress(LooprigError):  # the next poll finds the mail again
                await stops.search()
                for letter in stops.ready(self._state):
                    await self._apply_stop(letter, ahead=True)
                if through := stops.applied_through(self._state):  # or the session would stay due for nothing
                    await self._clear(through)

    async def _apply_stop(self, letter: Letter, *, ahead: bool) -> None:
        command = letter.command
        async with self._one_stop_at_a_time:
            if not letter.is_due(self._state):
                return
            if isinstance(command, Delete):  # it stays until the session is gone, for whoever owns that next
                self._stop(StopReason.DELETED, 0)
            elif not isinstance(command, Shutdown):
                await self._apply(letter, ahead=ahead)
            elif not self._lifecycle.closing:
                self._record(letter, None, ahead=ahead)
                if letter.sent.position >= self._state.fence:  # otherwise it was meant for an earlier owner
                    if not ahead:
                        await self._clear(letter.position)  # or the session would be due as soon as it had stopped
                    self._stop(StopReason.SHUTDOWN, command.grace)

    async def _apply(self, letter: Letter, *, ahead: bool) -> None:
        try:
            if isinstance(letter.command, ReplayDecodeError):
                raise letter.command
            is_stop = isinstance(letter.command, InterruptAll | Cancel)
            outcome = await self._intake.apply(letter.command, Until.DECIDED, letter.sent, even_closing=is_stop)
        except LooprigError as refusal:
            if self._lifecycle.closing:
                return  # it stays, for the next owner
            outcome = refusal
        self._record(letter, outcome, ahead=ahead)

    def _record(self, letter: Letter, outcome: object, *, ahead: bool) -> None:
        applied = records.applied(letter.id, letter.position, encode_outcome(outcome), ahead=ahead)
        self._applied_at = self._hub.publish(applied).seq
