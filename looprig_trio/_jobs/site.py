"""What a job has of its session: the things that user code runs with, and a way to send commands."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
import trio

from .._base.kinds import SessionErrorKind
from .._base.world import World
from .._rig.definitions import AnyLoop, Rig
from .._rig.limits import Limits
from .._state.commands import Command, Sent
from .._state.data import LoopState, State
from .._state.records import definition_of
from .._state.wants import Stage
from ..errors import SessionError
from ..event import DurableEvent, LiveEvent
from ..protocols import Instrument
from .jobs import Jobs
from .resources import Resources
from .threads import Threads


@attrs.define(eq=False)
class Lifecycle:
    """How far a session has come under this owner. Only its supervisor changes it."""

    stage: Stage = Stage.OPENING
    stopped: trio.Event = attrs.Factory(trio.Event)

    @property
    def closing(self) -> bool:
        return self.stage is Stage.CLOSING


class Workspace(Protocol):
    root: Path

    async def ready(self) -> None: ...
    async def settled(self) -> None: ...
    def turn_ended(self) -> None: ...


@attrs.define(eq=False, kw_only=True)
class Environment:
    """What a session's user code runs with. `deps` are set before any of that runs."""

    session_id: str
    world: World
    rig: Rig
    limits: Limits
    deps: Any = None
    jobs: Jobs
    threads: Threads
    resources: Resources
    workspace: Workspace | None
    instrument: Instrument | None


class Until(Enum):
    """How long the sender of a command waits. `ANSWERED` is for an input, and lasts until its end is stored."""

    DECIDED = auto()
    STORED = auto()
    ANSWERED = auto()


class Loops(Protocol):
    """How a job acts on its session's loops. It reads the `state`, and changes it only by a command."""

    state: State
    lifecycle: Lifecycle

    def check_open(self) -> None: ...
    def find(self, name: str | None) -> LoopState: ...
    def start(self, name: str, loop_id: str, call_id: str, parent_id: str) -> LoopState: ...
    def post(self, loop_id: str, command: Command) -> None: ...
    def decide(self, loop_id: str, command: Command) -> Any: ...
    async def send(self, loop_id: str, command: Command, until: Until, sent: Sent | None = None) -> Any: ...
    async def interrupt(self, loop_ids: Iterable[str]) -> bool: ...


class Events(Protocol):
    """How a job waits for the store, and shows subscribers what is not stored."""

    stored: int

    def show(self, event: LiveEvent) -> bool: ...
    def linger(self) -> None: ...
    def when_stored(self, act: Callable[[], object]) -> None: ...
    def has_ended(self, input_id: str) -> bool: ...
    async def wait_stored(self, seq: int | None = None) -> None: ...
    async def until(self, ready: Callable[[], object]) -> None: ...


class Session(Protocol):
    """What a job can ask of its session."""

    @property
    def loops(self) -> Loops: ...
    @property
    def hub(self) -> Events: ...
    def new_id(self, failure: SessionErrorKind) -> str: ...
    async def run_hustle(self, name: str, input: Any, turn_id: str | None, call_id: str, **options: Any) -> Any: ...
    async def compact(self, loop: LoopState, turn_id: str | None, *, keep_recent: bool) -> bool: ...
    async def record_at(self, position: int) -> DurableEvent: ...
    async def submit_from_tool(self, site: "Site", input_id: str, input: Any, delay: float) -> Any: ...
    async def delegation_server(self, loop: LoopState) -> tuple[Sequence[str], Mapping[str, str]]: ...


class Site(NamedTuple):
    """Where a job works, and for whom: a loop, the turn that pays, and the hustle's run if it is in one."""

    env: Environment
    session: Session
    loop: LoopState
    turn_id: str | None
    run_id: str | None = None

    @property
    def state(self) -> State:
        return self.session.loops.state

    @property
    def closing(self) -> bool:
        return self.session.loops.lifecycle.closing

    @property
    def definition(self) -> AnyLoop | None:
        return definition_of(self.env.rig, self.state, self.loop)


SiteFor: TypeAlias = Callable[[LoopState, str | None], Site]
"""Gives the site of a loop and a turn."""


def closing_error() -> SessionError:
    detail = "the session takes no more work; runtime.session(id) restores it"
    return SessionError(SessionErrorKind.SESSION_CLOSING, detail)
