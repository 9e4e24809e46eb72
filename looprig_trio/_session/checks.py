"""From what a caller passed to a command. Whatever is refused here has stored nothing."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sized
from typing import Any

import attrs

from .._base.kinds import Decision, GateErrorKind, SessionErrorKind
from .._base.step_ids import is_step_id
from .._base.text import dump_json
from .._base.world import World
from .._jobs.results import parts_of
from .._journal import codec
from .._rig.definitions import Rig, message_for
from .._rig.limits import Limits
from .._rig.stored import changes_of, json_of
from .._state import results
from .._state.schedules import next_time
from ..command import Answer, Complete, Schedule, SetValues, Submit, Unschedule
from ..errors import GateError, InputTooLargeError, InvalidArgumentError, SessionError
from ..messages import Document, Image, ToolResult, UserMessage
from ..protocols import Deferred, Instrument

_LONGEST_DELAY = 1e10  # three centuries
_LONGEST_CRON = _LONGEST_LOOP = 1000


def digest_of(result: ToolResult) -> str:
    return hashlib.sha256(codec.seal(codec.to_fields(result) | {"v": 0})).hexdigest()[:32]


def check_count(name: str, value: object, least: int) -> None:
    if not (type(value) is int and least <= value < 2**62):
        raise InvalidArgumentError(f"{name} must be a whole number, {least} or more; got {value!r}")


def check_loop(loop: object) -> None:
    if not (loop is None or (isinstance(loop, str) and 0 < len(loop) <= _LONGEST_LOOP)):
        raise InvalidArgumentError(f"loop is a loop's id or a definition's name; got {loop!r:.200}")


@attrs.frozen
class Checks:
    """Makes commands. Their sizes are left to the owner, but for the number of parts, which cost time to build."""

    limits: Limits
    world: World
    ids: Callable[[], object]
    instrument: Instrument | None = None
    rig: Rig | None = None

    def new_id(self, failure: SessionErrorKind = SessionErrorKind.ID_GENERATION_FAILED) -> str:
        try:
            made = self.ids()
            if made is None or not (text := str(made)).isprintable() or not 0 < len(text) <= 200:
                raise ValueError(f"ids() must give 1 to 200 printable characters, not {made!r}")
        except Exception as error:
            raise SessionError(failure, "no id could be made", error) from error
        return text

    def submit(
        self,
        input: Any,
        key: str | None,
        context: Any,
        steer: bool,
        loop: str | None,
        delay: float,
        *,
        until_next: bool = False,
    ) -> Submit:
        self._check_parts(input)
        try:
            message = UserMessage(input) if type(input) is str else message_for(self.rig, loop, input)
            context_json = None if context is None else dump_json(context)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"input is text, parts or a record, and context is JSON: {error}") from None
        if key is not None and not isinstance(key, str):
            raise InvalidArgumentError(f"key must be text; got {key!r}")
        if not (type(delay) in (int, float) and 0 <= delay < _LONGEST_DELAY):
            raise InvalidArgumentError(f"delay must be a number of seconds, 0 or more; got {delay!r}")
        if until_next and not delay:
            raise InvalidArgumentError("until_next needs a delay: the longest that the input waits for the next")
        return Submit(
            loop="" if loop is None else str(loop) or " ",
            input_id=self.new_id(),
            message=message,
            key=key,
            context_json=context_json,
            steer=bool(steer),
            due=self.world.now() + delay if delay else None,
            until_next=bool(until_next),
            trace=None if self.instrument is None else self.instrument.trace_context(),
        )

    def set_values(self, values: Mapping[str, Any]) -> SetValues:
        return SetValues(self.world.new_token(), changes_of(values))

    def schedule(self, name: str, input: Any, cron: str, tz: str) -> Schedule:
        self.unschedule(name)
        if not (isinstance(cron, str) and isinstance(tz, str) and len(cron) + len(tz) <= _LONGEST_CRON):
            raise InvalidArgumentError(
                f"cron and tz are text, such as '0 9 * * MON' and 'UTC'; got {(cron, tz)!r:.200}"
            )
        next_time(cron, tz, self.world.now())
        self._check_parts(input)
        try:
            return Schedule(name, message_for(self.rig, None, input), cron, tz)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"input is text, parts or a record: {error}") from None

    def unschedule(self, name: str) -> Unschedule:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 100):
            raise InvalidArgumentError(f"a schedule's name is 1 to 100 printable characters; got {name!r:.150}")
        return Unschedule(name)

    def _check_parts(self, parts: object) -> None:
        """Refuse too many parts before they are built, since each costs far more than its few bytes."""
        if (
            not isinstance(parts, str | bytes | dict)
            and isinstance(parts, Sized)
            and len(parts) > self.limits.input_parts
        ):
            raise InputTooLargeError(len(parts), self.limits.input_parts, "parts")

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
        return Answer(gate_id, Decision(decision), by, reason, text, edited)

    def complete(self, call_id: str, result: object, error: str | None) -> Complete:
        if not isinstance(call_id, str):
            raise InvalidArgumentError(f"complete() takes the id of a call; got a {type(call_id).__name__}")
        if isinstance(result, Deferred) or (error is not None and (result is not None or not isinstance(error, str))):
            raise InvalidArgumentError("complete() takes a result, or error= with text, and not both")
        if is_step_id(call_id) and error is None:
            try:
                given = ToolResult(call_id, text := json_of(result))
                # A sender may repeat an object with its keys in another order.
                return Complete(given, digest_of(ToolResult(call_id, json.dumps(json.loads(text), sort_keys=True))))
            except ValueError as problem:
                raise InvalidArgumentError(f"a step takes a JSON value: {problem}") from None
        if isinstance(result, list | tuple) and result and isinstance(result[0], Image | Document):
            self._check_parts(result)
        # Whole, so that its digest is the same from every sender. The owner cuts it to size.
        given = ToolResult(call_id, parts_of(result)) if error is None else results.error(call_id, error)
        return Complete(given, digest_of(given))
