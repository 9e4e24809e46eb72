"""What a loop is told by its own jobs and timers. Like those in `looprig_trio.command`, they are plain values."""

from typing import TypeAlias

import attrs

from ..command import Answer, Cancel, Complete, Interrupt, Retry, Submit
from ..event import Requirement
from ..messages import ToolCall


@attrs.frozen
class OpenGate:
    turn_id: str
    call: ToolCall
    summary: str
    requirements: tuple[Requirement, ...]
    expires_at: float | None
    question: bool = False


@attrs.frozen
class CloseGate:
    """Whoever waited at the gate has left."""

    gate_id: str


@attrs.frozen
class Expire:
    """The wait's due time has come. With `due`, only if the wait has not been put off past that meanwhile."""

    wait_id: str
    due: float | None = None


@attrs.frozen
class PutOff:
    """Keep the wait from expiring `until` this Unix time."""

    wait_id: str
    until: float
    digest: str | None


@attrs.frozen
class Delegate:
    """Reserve a child for a call. `is_new` says that `child_id` has just been made up."""

    turn_id: str
    call_id: str
    child_id: str
    wait: bool
    is_new: bool


@attrs.frozen
class HandOff:
    turn_id: str
    call_id: str
    to: str


@attrs.frozen
class SendPrompt:
    turn_id: str
    session_ref: str


@attrs.frozen
class Compact:
    """`summary` was made from the transcript between `start` and `upto`."""

    loop_id: str
    start: int
    upto: int
    summary: str


_FromUsers: TypeAlias = Submit | Retry | Interrupt | Cancel | Answer | Complete
Command: TypeAlias = _FromUsers | OpenGate | CloseGate | Expire | PutOff | Delegate | HandOff | SendPrompt | Compact
