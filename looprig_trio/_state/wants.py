"""The planner's two ends: the facts that it is given beside the state, and the work that it wants."""

from collections.abc import Container, Mapping, Sequence
from enum import IntEnum, auto

import attrs
import msgspec

from .._rig.definitions import AnyLoop
from ..protocols import Tool


class Stage(IntEnum):
    """How far a session has come under its owner. Loops start work only while it is `RUNNING`."""

    OPENING = auto()
    RUNNING = auto()
    CLOSING = auto()


class BuiltinTool(Tool):
    """One of the runtime's own tools. It only waits, so it starts with no free slot, and gets no grace."""

    __slots__ = ()


@attrs.define
class Facts:
    """What a loop's actor knows and the journal does not. A restore begins with none of it, and finds it out again."""

    stage: Stage = Stage.RUNNING
    definition: AnyLoop | None = None  # the rig may no longer have one
    tools: Mapping[str, Tool] | None = None  # those of the current step, once they are known
    restored: bool = False  # they may differ from those that the step began with, and no plan has looked yet
    unchecked: bool = False  # the turn has work at stake, and nobody has looked yet whether the rig can carry it on
    cleared: Container[str] = ()  # the calls whose screening has let them run
    asking: bool = False  # a job is getting the model's reply
    admitted: bool = False  # the turn is a crash suspect, and its place in their line has come up
    ending: bool = False  # the turn's jobs have been cancelled, since it is about to end
    discards_reply: bool = False  # and one of them was a model call that had begun
    crash: str | None = None  # why the actor has crashed, if it has


class JobKind(IntEnum):
    """The kinds of job that a turn can want, beside those that run its calls."""

    ASK_MODEL = auto()
    CHECK_ANSWER = auto()
    LOAD_TOOLS = auto()
    CHECK_CALLS = auto()
    SCREEN_CALL = auto()
    RUN_ALONE = auto()


class Wants(msgspec.Struct, frozen=True):
    """All that should be going on for a loop, once the events that were planned with this are published.

    Each of `jobs` comes with the id of its turn or call. `calls` is the turn's own index of those that run, so that
    the cost of a plan does not grow with their number. `timer` is the Unix time at which the next wait is due.
    """

    jobs: Sequence[tuple[JobKind, str]]
    calls: dict[str, str]
    timer: float | None
