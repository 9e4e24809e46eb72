"""From what a caller passed to a command. Whatever is refused here has stored nothing."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sized
from typing import Any

import attrs

from .._base.clock import wall_time
from .._base.kinds import Decision, GateErrorKind, SessionErrorKind
from .._base.text import dump_json, size_of
from .._jobs import hooks, results
from .._jobs.jobs import Jobs
from .._journal import codec
from .._rig.definitions import Rig, hooks_for
from .._rig.limits import Limits
from ..command import Answer, Complete, Submit
from ..errors import GateError, InputTooLargeError, InvalidArgumentError, SessionError, ToolError
from ..event import InputAccepted
from ..messages import Content, Document, Image, UserMessage
from ..protocols import Deferred, Instrument

_LONGEST_DELAY = 1e10  # three centuries


def random_id() -> str:
    return os.urandom(12).hex()


@attrs.frozen
class Checks:
    """A program with no `rig` has the default limits, and no hooks."""

    limits: Limits
    ids: Callable[[], object] = random_id
    rig: Rig | None = None
    jobs: Jobs | None = None
    instrument: Instrument | None = None

    def mint(self, failure: SessionErrorKind = SessionErrorKind.ID_GENERATION_FAILED) -> str:
        try:
            made = self.ids()
            if made is None or not (text := str(made)).isprintable() or not 0 < len(text) <= 200:
                raise ValueError(f"ids() must give 1 to 200 printable characters, not {made!r}")
        except Exception as error:
            raise SessionError(failure, "no id could be made", error) from error
        return text

    def submit(
        self, input: Content | UserMessage, key: str | None, context: Any, steer: bool, loop: str | None, delay: float
    ) -> Submit:
        """The offer names its loop as the caller did, or not at all. The session's owner finds out which that is."""
        self._check_parts(input)
        try:
            message = input if type(input) is UserMessage else UserMessage(input)  # type: ignore[arg-type]
            context_json = None if context is None else dump_json(context)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"input is text or parts, and context is JSON: {error}") from None
        if key is not None and not isinstance(key, str):
            raise InvalidArgumentError(f"key must be text; got {key!r}")
        if not (type(delay) in (int, float) and 0 <= delay < _LONGEST_DELAY):
            raise InvalidArgumentError(f"delay must be a number of seconds, 0 or more; got {delay!r}")
        self._check_size(message, context_json, key)
        offer = InputAccepted(
            loop="" if loop is None else str(loop) or " ",
            loop_id="",
            input_id=self.mint(),
            message=message,
            key=key,
            context_json=context_json,
            steer=bool(steer),
            due=wall_time() + delay if delay else None,
            trace=None if self.instrument is None else self.instrument.trace_context(),
        )
        return Submit(offer)

    async def screened(self, session_id: str, command: Submit) -> Submit:
        """After the rig's input hooks."""
        if self.rig is None or self.jobs is None or command.screened or not hooks_for(self.rig, "on_input"):
            return command
        offer = command.offer
        ctx = hooks.InputContext(session_id, offer.loop or self.rig.loops[0].name, offer.context_json)
        message = await hooks.screen_input(self.rig, self.jobs, offer.message, ctx)
        self._check_size(message, offer.context_json, offer.key)
        return Submit(attrs.evolve(offer, message=message), screened=True)

    def _check_parts(self, parts: object) -> None:
        """First, since each part costs far more than its few bytes."""
        if isinstance(parts, Sized) and not isinstance(parts, str | bytes) and len(parts) > self.limits.input_parts:
            raise InputTooLargeError(len(parts), self.limits.input_parts, "parts")

    def _check_size(self, message: UserMessage, context_json: str | None, key: str | None) -> None:
        self._check_parts(message.content)
        size = size_of(message.text) + size_of(context_json or "") + size_of(key or "")
        size += sum(len(part.data) for part in message.content if isinstance(part, Image | Document))
        if size > self.limits.input_bytes:
            raise InputTooLargeError(size, self.limits.input_bytes)

    def answer(
        self,
        gate_id: str,
        decision: str,
        by: str | None,
        reason: str | None,
        text: str | None,
        arguments: Mapping[str, Any] | None,
    ) -> Answer:
        if not isinstance(gate_id, str):
            raise InvalidArgumentError(f"answer() takes a gate's id, such as gate.id; got a {type(gate_id).__name__}")
        if decision not in tuple(Decision):
            raise GateError(GateErrorKind.ACTION_INVALID, gate_id, f"takes {', '.join(Decision)}; got {decision!r}")
        if not all(isinstance(value, str | None) for value in (by, reason, text)):
            raise GateError(GateErrorKind.ACTION_INVALID, gate_id, "takes text as by, reason and text")
        try:
            if not isinstance(arguments, Mapping | None):
                raise ValueError(f"got a {type(arguments).__name__}")
            # Sorted, so that a repeat is the same text.
            edited = None if arguments is None else dump_json(dict(sorted(arguments.items())))
        except (TypeError, ValueError) as error:
            raise GateError(
                GateErrorKind.ACTION_INVALID, gate_id, f"takes a JSON object as arguments: {error}"
            ) from None
        if (size := size_of(f"{by}{reason}{text}{edited or ''}")) > self.limits.input_bytes:
            raise InputTooLargeError(size, self.limits.input_bytes)
        return Answer(gate_id, Decision(decision), by, reason, text, edited)

    def complete(self, call_id: str, result: object, error: str | None) -> Complete:
        if not isinstance(call_id, str):
            raise InvalidArgumentError(f"complete() takes the id of a call; got a {type(call_id).__name__}")
        if isinstance(result, Deferred) or (error is not None and (result is not None or not isinstance(error, str))):
            raise InvalidArgumentError("complete() takes a result, or error= with text, and not both")
        if isinstance(result, list | tuple) and result and isinstance(result[0], Image | Document):
            self._check_parts(result)
        if error is None:
            given = results.success(call_id, result, self.limits)
        else:
            given = results.failure(call_id, "", ToolError(error), self.limits)
        return Complete(given, hashlib.sha256(codec.seal(codec.to_fields(given) | {"v": 0})).hexdigest()[:32])
