"""What the supervisor hands to actors and jobs in place of itself. Through it, no actor needs to import another."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs

from .._base.kinds import SessionErrorKind
from .._rig.definitions import ForeignLoop, Loop, Rig
from .._rig.limits import Limits
from .._state.commands import Command
from .._state.data import LoopState, State, Turn
from ..errors import SessionError
from ..event import DurableEvent, LiveEvent
from ..protocols import Instrument
from .jobs import Jobs
from .resources import Resources
from .suspects import Suspects
from .threads import Threads

E = TypeVar("E", bound=DurableEvent)


class Hub(Protocol):
    stored: int
    closed: bool
    fault: Exception | None

    def publish(self, event: E) -> E: ...
    def show(self, event: LiveEvent) -> bool: ...
    def when_stored(self, act: Callable[[], object]) -> None: ...
    async def wait_stored(self, seq: int | None = None) -> None: ...
    async def until(self, ready: Callable[[], object]) -> None: ...
    def has_ended(self, input_id: str) -> bool: ...
    def why_closed(self) -> SessionError: ...
    def fail(self, fault: Exception) -> None: ...


class Loops(Protocol):
    def definition(self, loop: LoopState) -> Loop | ForeignLoop | None: ...
    def find(self, name: str | None) -> LoopState: ...
    def start(self, name: str, loop_id: str, call_id: str, parent_id: str) -> LoopState: ...
    async def send(self, loop_id: str, command: Command) -> Sequence[DurableEvent]: ...
    def post(self, loop_id: str, command: Command) -> None: ...
    def wake(self, loop_id: str) -> None: ...
    async def interrupt(self, loop_ids: Iterable[str]) -> bool: ...
    def turn_ended(self, turn: Turn, cause: BaseException | None) -> None: ...


class Hustles(Protocol):
    async def run_named(
        self, name: str, input: Any, turn_id: str | None, call_id: str | None, **options: Any
    ) -> Any: ...
    async def compact(self, loop: LoopState, turn_id: str | None, *, keep_recent: bool) -> bool: ...


class Workspace(Protocol):
    root: Path

    async def ready(self) -> None: ...
    async def settled(self) -> None: ...
    def turn_ended(self) -> None: ...


@attrs.define(eq=False, kw_only=True)
class Host:
    """Loops start work only while it is `running`: after the session has opened, and until it is `closing`."""

    id: str
    rig: Rig
    limits: Limits
    deps: Any
    state: State
    hub: Hub
    jobs: Jobs
    threads: Threads
    resources: Resources
    workspace: Workspace | None
    instrument: Instrument | None
    mint: Callable[[SessionErrorKind], str]
    delegation_server: Callable[[LoopState], Awaitable[tuple[Sequence[str], Mapping[str, str]]]]
    suspects: Suspects
    submit_from_tool: Callable[["Site", str, Any, float], Awaitable[Any]]
    read_inbox: Callable[[], Awaitable[None]]
    loops: Loops = attrs.field(init=False)  # these need the host themselves
    hustles: Hustles = attrs.field(init=False)
    running: bool = False
    closing: bool = False

    def check_open(self) -> None:
        if self.closing:
            raise self.why_closing()

    def why_closing(self) -> SessionError:
        return self.hub.why_closed() if self.hub.fault is not None else closing_error()


class Site(NamedTuple):
    """For whom a job works: a loop, the turn that pays, and the hustle's run if it is in one."""

    host: Host
    loop: LoopState
    turn_id: str | None
    run_id: str | None = None


def closing_error() -> SessionError:
    detail = "the session takes no more work; runtime.session(id) restores it"
    return SessionError(SessionErrorKind.SESSION_CLOSING, detail)
