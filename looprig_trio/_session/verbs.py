"""The verbs that `Session` and `SessionRef` share, and their tickets. The two differ only in how a command travels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import trio

from .._base.interrupts import protected
from .._base.kinds import Decision
from .._jobs.reply import End, reply_of
from .._journal.mail import SessionCommand
from .._rig.definitions import Rig
from ..command import Cancel, Dismiss, InterruptAll, Retry, Submit
from ..errors import InvalidArgumentError, TurnFailedError
from ..event import TurnFailed
from ..protocols._reply import Reply
from .checks import Checks, check_loop


@protected
class Ticket:
    """An input that is stored, and will be answered. `submit` makes one."""

    def __init__(self, issuer: "Verbs", id: str, place: Any = None) -> None:
        self._issuer, self._id, self._place = issuer, id, place

    @property
    def id(self) -> str:
        """The input's id, and that of the turn which it opens."""
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket) and (other._issuer.id, other.id) == (self._issuer.id, self.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Ticket {self.id!r}>"

    async def reply(self) -> Reply:
        """Wait for the answer. Cancelling only ends the wait.

        Raises `TurnFailedError` or `TurnInterruptedError`. A `Session`'s ticket raises `SessionError` if the session
        stops first, where a ref's goes on waiting.
        """
        await trio.lowlevel.checkpoint()
        return reply_of(await self._issuer._end_of(self.id, self._place), self._issuer._rig)

    async def cancel(self) -> None:
        """Withdraw the input, or interrupt its turn. Cancelling this ends the wait, and takes nothing back.

        If its turn has failed at the model or a guard, the model sees a note in its place from now on, so that an
        input which is refused does not fail every later turn. Otherwise an input that has ended stays as it is.
        """
        await self._issuer._send(Cancel(self.id))

    async def retry(self) -> None:
        """Continue a failed turn from its last step, with fresh limits. `reply()` then waits for it again.

        A workflow's runs again only the steps and children whose errors ended it, and no step that is unknown.

        Raises `RetryError` if it did not fail, if a conversation has begun another turn since, or if it is a child's
        whose parent no longer waits for it. After a cancellation the turn may or may not go on.
        """
        await self._issuer._send(Retry(self.id))


@protected
class Verbs(ABC):
    """What can be told to a session. `unscreened` matters only to a `Client`'s ref; see `SessionRef`."""

    def __init__(self, id: str, checks: Checks, rig: Rig | None) -> None:
        self._id, self._checks, self._rig = id, checks, rig

    @property
    def id(self) -> str:
        """The session's id, by which any runtime restores it."""
        return self._id

    async def submit(
        self,
        input: Any,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
        delay: float = 0,
        until_next: bool = False,
        unscreened: bool = False,
    ) -> Ticket:
        """Give a loop some input, and return once that is stored.

        The input is text, parts or a `UserMessage`. A dict, or an instance of a dataclass, attrs or pydantic class, is
        sent as its JSON text.

        The same `key` gives the same ticket, for good. `context` is JSON for tools. `steer` folds the input
        into the running turn at its next step. `loop` names the loop; the default is the first. With
        `delay`, the input joins the queue after that many seconds, in whichever runtime then has the session. With
        `until_next` too, it does so sooner if an input with no delay comes: just ahead of that, in the same commit.

        Raises `TurnRejectedError` if it is refused, and `InvalidArgumentError` or a subclass if it is too large, is
        none of those, or has the key of another input; `GuardError` if a hook refuses it.
        A cancelled call may have stored it.
        """
        command = self._checks.submit(input, key, context, steer, loop, delay, until_next=until_next)
        return Ticket(self, *await self._send(command, unscreened))

    async def ask(
        self,
        input: Any,
        *,
        key: str | None = None,
        context: Any = None,
        steer: bool = False,
        loop: str | None = None,
        unscreened: bool = False,
    ) -> Reply:
        """Submit an input and wait for its reply, with the errors of both.

        Cancelling cancels the ticket, unless it has a `key`.
        """
        command = self._checks.submit(input, key, context, steer, loop, 0)
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            id, end = await self._ask(command, unscreened)
        except BaseException as error:
            if key is None and not isinstance(error, Exception):
                await self._withdraw(command)
            raise
        try:
            return reply_of(end, self._rig)
        except TurnFailedError as error:
            if id != command.input_id and end is not None and isinstance(end.event, TurnFailed):
                error.add_note(f"The key names an earlier turn. session.ticket({id!r}).retry() continues it.")
            raise

    async def answer(
        self,
        gate_id: str,
        decision: Decision | str,
        *,
        by: str | None = None,
        reason: str | None = None,
        text: str | None = None,
        arguments: Mapping[str, Any] | None = None,
        unscreened: bool = False,
    ) -> Decision:
        """Decide a gate: "approve", "approve_always" or "deny". `text` answers a question. Returns what is stored.

        With `arguments`, "approve" runs the call with those, once they have passed the schema and the access policy.
        If they do not, that is a `GateError`, and the gate stays open. So is approving what the rig cannot run.

        The first decision wins. Repeating it is fine, and contradicting it is a `GateError`. One that is in the
        inbox before the gate expires counts.
        """
        return Decision(
            await self._send(self._checks.answer(gate_id, decision, by, reason, text, arguments), unscreened)
        )

    async def complete(
        self, call_id: str, result: object = None, *, error: str | None = None, unscreened: bool = False
    ) -> None:
        """Give a deferred call its result, as if the tool had returned it or raised `ToolError(error)`.

        The first wins. Repeating it is fine. Raises `CompletionError` for another result, and for a call that has
        not started or has ended. One that comes while the tool still runs counts if the tool defers or is lost.

        With the id of a step, it gives a `ctx.receive` its JSON value, or settles a step whose outcome is unknown: with
        its result if it happened, and with `error` if it did not.
        """
        await self._send(self._checks.complete(call_id, result, error), unscreened)

    async def set_values(self, /, **values: Any) -> None:
        """Change the session's values, which are JSON. `None` removes a key, and the last write wins.

        Raises `InvalidArgumentError` for what is not JSON, or is over a limit. A cancelled call may have stored them.
        """
        await self._send(self._checks.set_values(values))

    async def schedule(self, name: str, input: Any, *, cron: str, tz: str = "UTC", unscreened: bool = False) -> None:
        """Submit `input` to the first loop at each time of the `cron` line, in the time zone `tz`.

        An identical schedule changes nothing, and another of this name replaces it. Times that were missed give one
        input, and a time is skipped while the last input is still queued. Input hooks see the input once, now.

        Raises `InvalidArgumentError` for a bad line or zone, and otherwise as `submit` does.
        """
        await self._send(self._checks.schedule(name, input, cron, tz), unscreened)

    async def unschedule(self, name: str) -> bool:
        """Remove a schedule, and say whether there was one. An input that it has queued stays."""
        return bool(await self._send(self._checks.unschedule(name)))

    async def dismiss(self, id: str) -> bool:
        """Take the item with this id off `status.trouble`, and say whether it was there. Nothing else changes."""
        if not isinstance(id, str):
            raise InvalidArgumentError(f"dismiss() takes an id, such as trouble.id; got a {type(id).__name__}")
        return bool(await self._send(Dismiss(id)))

    async def interrupt(self, *, loop: str | None = None, queued: bool = False) -> bool:
        """Stop for good every turn that is running now, and say whether there was one.

        Input that users have queued goes on, unless `queued` is set. What tools have queued is withdrawn, as is all
        that those turns submitted.

        With `loop`, it stops only that loop and its descendants. A child loses its queued input too, and its parent
        goes on, with an error result or a report that says so. `loop` is an id, as in `status.children`, or the name
        of a definition. Raises `SessionError` if it is neither, and `InvalidArgumentError` if several of that name are
        at work.
        """
        check_loop(loop)
        if queued and loop is not None:
            raise InvalidArgumentError("queued=True is for the whole session, so it takes no loop")
        return bool(await self._send(InterruptAll(bool(queued), loop)))

    @abstractmethod
    async def _send(self, command: SessionCommand, unscreened: bool = False) -> Any:
        """Send a command. Returns its outcome once that is stored, or raises its refusal."""

    @abstractmethod
    async def _ask(self, command: Submit, unscreened: bool) -> tuple[str, End | None]:
        """Send an input, and wake only at its end. Returns the id of the input that counts, and that end."""

    @abstractmethod
    async def _end_of(self, input_id: str, place: Any) -> End | None:
        """Wait for the end of an input. `place` is what `_send` said of its record, if the ticket came from there."""

    @abstractmethod
    async def _withdraw(self, command: Submit) -> None:
        """Cancel an input for a caller who has been cancelled, and so does not wait for the effect."""
