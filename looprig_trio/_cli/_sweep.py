"""Giving a command to each item of many sessions' trouble, side by side, and saying what came of each."""

from collections import Counter
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import Any, NamedTuple

import click
import trio

from .. import Client, SessionRef, SessionStatus
from ..errors import LooprigError, NoOwnerError, StoreError, find
from ..event import Trouble
from ._reading import each_session
from ._trouble import title
from ._words import printable

_SESSIONS_AT_ONCE = 64
_POLL_SECONDS = 0.1


class Item(NamedTuple):
    """Some trouble to act on, unless there is a `refusal`. `remark` is said once that is done."""

    trouble: Trouble
    refusal: str | None = None
    remark: str = ""


class _Result(StrEnum):
    DONE = "done"
    QUEUED = "queued"
    REFUSED = "refused"
    NOT_SENT = "not sent"


class Sweep:
    """One run of a command, whose past tense is `did`. `choose` picks a session's items, and `send` acts on one."""

    def __init__(
        self,
        did: str,
        choose: Callable[[Client, SessionStatus], Awaitable[list[Item]]],
        send: Callable[[SessionRef, str], Awaitable[object]],
        *,
        timeout: float,
        dry_run: bool,
        force: bool,
    ) -> None:
        self._did = f"would be {did}" if dry_run else did
        self._choose, self._send, self._timeout, self._dry_run, self._force = choose, send, timeout, dry_run, force
        self._results: Counter[_Result] = Counter()
        self._answers: Counter[str | None] = Counter()  # by owner
        self._silent: set[str] = set()  # owners that have answered nothing for a whole timeout
        self._stuck: set[str] = set()  # sessions in which a command has timed out

    async def all(self, client: Client, filters: dict[str, Any]) -> None:
        places = trio.Semaphore(1 if self._dry_run else _SESSIONS_AT_ONCE)  # a dry run keeps the order of ids

        async def run(status: SessionStatus) -> None:
            try:
                await self.one(client, status)
            except LooprigError as error:
                if find(error, StoreError):
                    raise
                self._say(_Result.REFUSED, status.id, str(error))
            finally:
                places.release()

        async def start(status: SessionStatus) -> None:
            await places.acquire()
            nursery.start_soon(run, status)

        async with trio.open_nursery() as nursery:
            await each_session(client, start, **filters)

    async def one(self, client: Client, status: SessionStatus) -> None:
        if status.unreadable:
            self._say(_Result.REFUSED, status.id, status.unreadable)
            return
        if status.has_mail and status.holder and not self._force:
            status = await self._once_mail_is_read(client, status)
        # An inbox cannot be read from here, so whatever lies in it may be this command from an earlier run.
        is_blocked = status.has_mail and not self._force
        why_not = "commands wait in its inbox already, perhaps this one. --force adds it" if is_blocked else None
        for trouble, refusal, remark in await self._choose(client, status):
            if status.holder in self._silent or status.id in self._stuck:
                why_not = why_not or "its owner does not answer. Run this again later"
            if refusal is not None:
                result, said = _Result.REFUSED, refusal
            elif why_not is not None:
                result, said = _Result.NOT_SENT, why_not
            elif self._dry_run:
                result, said = _Result.DONE, remark
            else:
                result, said = await self._deliver(client, status, trouble.id, remark)
            self._say(result, f"{status.id}: {title(trouble)}", said)

    def finish(self) -> None:
        """Print the totals, and fail if anything was left undone."""
        totals = [f"{self._results[each]:,} {self._word(each)}" for each in _Result if self._results[each]]
        if self._results[_Result.REFUSED] or self._results[_Result.NOT_SENT]:
            raise click.ClickException(", ".join(totals))
        click.echo(f"{', '.join(totals) or 'No such trouble'}.")

    async def _once_mail_is_read(self, client: Client, status: SessionStatus) -> SessionStatus:
        """Give an owner time to apply what was sent just before, such as the settling of a step."""
        answers = self._answers[status.holder]
        with trio.move_on_after(self._timeout) as patience:
            while status.has_mail and status.holder and status.holder not in self._silent:
                await trio.sleep(_POLL_SECONDS)
                status = await client.status(status.id)
        if patience.cancelled_caught:
            self._note_silence(status.holder, answers)
        return status

    async def _deliver(self, client: Client, status: SessionStatus, id: str, remark: str) -> tuple[_Result, str]:
        answers = self._answers[status.holder]
        with trio.move_on_after(self._timeout):
            try:
                outcome = await self._send(client.ref(status.id), id)
            except NoOwnerError:
                return _Result.QUEUED, "no runtime has the session, so it waits in the inbox"
            except LooprigError as error:
                if find(error, StoreError):
                    raise
                return _Result.REFUSED, str(error)
            self._answers[status.holder] += 1
            return _Result.DONE, "somebody else was first" if outcome is False else remark
        self._note_silence(status.holder, answers)
        self._stuck.add(status.id)
        if (await client.status(status.id)).has_mail:
            return _Result.QUEUED, f"no answer within {self._timeout:g} s, so it waits in the inbox"
        return _Result.NOT_SENT, f"no answer within {self._timeout:g} s; looprig show says whether it was applied"

    def _note_silence(self, holder: str | None, answers_before: int) -> None:
        # Or each of a frozen owner's sessions would cost a timeout.
        if holder is not None and self._answers[holder] == answers_before:
            self._silent.add(holder)

    def _word(self, result: _Result) -> str:
        return self._did if result is _Result.DONE else result

    def _say(self, result: _Result, what: str, said: str) -> None:
        self._results[result] += 1
        click.echo(printable(f"{self._word(result):<9}  {what}" + (f": {said}" if said else "")))
