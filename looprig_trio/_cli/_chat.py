"""`chat`: one session, in a terminal or a pipe."""

import math
import shlex
import signal
import sys
import time
from contextlib import suppress
from types import FrameType

import click
import trio

from .._base.kinds import Decision
from .._rig.definitions import Rig
from .._runtime.hosting import open_runtime
from .._session.handle import Session
from ..errors import GateError, SessionNotFoundError
from ..event import DurableEvent
from ..protocols._access import Gate
from ..stores import MemoryStore
from ._shared import load_rig
from ._terminal import Keyboard, Screen, log_safely

_DECISIONS = {"y": "approve", "yes": "approve", "a": "approve_always", "always": "approve_always"}
_DECISIONS |= {"n": "deny", "no": "deny"}
_TWICE_SECONDS = 1.0


@click.command()
@click.argument("spec", metavar="MODULE:RIG")
@click.option(
    "--store",
    metavar="STORE",
    envvar="LOOPRIG_STORE",
    show_envvar=True,
    help="The path of a SQLite file, or a postgresql:// URL. Without it, nothing is kept.",
)
@click.option("--session", "id", metavar="ID", help="Resume this session, or create it under this id.")
def chat(spec: str, store: str | None, id: str | None) -> None:
    """Talk to a rig. Ctrl-C interrupts a turn, and Ctrl-D leaves.

    In a pipe, each line is one input, or the answer to the gate that is open.
    """
    if id is not None and store is None:
        raise click.UsageError("--session needs --store, which is where sessions are kept")
    if sys.stdin is None:  # its descriptor would go to the next file opened, and we would wait on that
        raise click.UsageError("standard input is closed; chat needs a terminal, a pipe or a file")
    rig = load_rig(spec)
    if not trio.run(_chat, rig, store, id):
        raise click.exceptions.Exit(1)


async def _chat(rig: Rig, store: str | None, id: str | None) -> bool:
    keyboard, screen = Keyboard(rig.limits.input_bytes), Screen(rig.loops[0].name)
    log_safely(screen)
    async with open_runtime(rig, store=MemoryStore() if store is None else store, handle_signals=True) as runtime:
        seen = 0
        if id is not None:
            with suppress(SessionNotFoundError):
                seen = (await runtime.status(id)).last_seq  # before the restore, which starts work at once
        session = await runtime.session(id)
        if store is None:
            screen.note("Nothing is kept: pass --store for that.")
        elif seen:
            screen.note(f"Resumed session {session.id}.", width=300)
        else:
            screen.note(f"New session. To resume it: --session {shlex.quote(session.id)}", width=300)
        async with trio.open_nursery() as nursery:
            await nursery.start(_interrupt_on_ctrl_c, session)
            await _Conversation(session, keyboard, screen).run(seen)
            nursery.cancel_scope.cancel()
    return keyboard.is_terminal or not screen.failed


async def _interrupt_on_ctrl_c(session: Session, task_status: trio.TaskStatus[None]) -> None:
    """With nothing to interrupt, or on a second press, the runtime's handler gets it, and its exit is bounded."""
    token, leave = trio.lowlevel.current_trio_token(), signal.getsignal(signal.SIGINT)
    pressed, last = trio.Event(), -math.inf

    # A plain handler, since a tool may be blocking the Trio thread.
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal last
        assert callable(leave)
        if session._session.hub.idle or time.monotonic() - last < _TWICE_SECONDS:
            leave(number, frame)
        else:
            last = math.inf  # until the interruption is done
            token.run_sync_soon(pressed.set)

    signal.signal(signal.SIGINT, handle)
    try:
        task_status.started()
        while True:
            await pressed.wait()
            await session.interrupt()
            pressed, last = trio.Event(), time.monotonic()
    finally:
        signal.signal(signal.SIGINT, leave)


class _Conversation:
    """One task both prints and asks, so nothing is printed over a prompt. Stored events wait meanwhile."""

    def __init__(self, session: Session, keyboard: Keyboard, screen: Screen) -> None:
        self._session, self._hub = session, session._session.hub
        self._keyboard, self._screen = keyboard, screen

    async def run(self, seen: int) -> None:
        session, hub = self._session, self._hub
        async with session.subscribe(after=seen) as events:
            while True:
                if seen < hub.stored or not (hub.idle or session.gates()):
                    if (event := await anext(events, None)) is None:
                        raise hub.why_closed()
                    # In a thread, or a pager that stops reading would stop the renewal of the lease.
                    await trio.to_thread.run_sync(self._screen.show, event)
                    seen = event.seq if isinstance(event, DurableEvent) else seen
                elif gates := session.gates():
                    await self._ask_while_open(gates[0])
                elif (line := await self._keyboard.read("> ")) is None:
                    return
                elif line.strip():
                    await session.submit(line)

    async def _ask_while_open(self, gate: Gate) -> None:
        """A gate also closes when it expires, and when its turn is interrupted."""

        async def ask() -> None:
            self._keyboard.forget_typing()
            self._screen.show_gate(gate)
            decision, words = await (self._answer() if gate.question else self._decision())
            with suppress(GateError):  # it closed a moment ago, and the call's result says how
                text, reason = (words, None) if gate.question else (None, words)
                await self._session.answer(gate.id, decision, by="chat", text=text, reason=reason)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            await self._hub.until(lambda: all(open.id != gate.id for open in self._session.gates()))
            nursery.cancel_scope.cancel()

    async def _answer(self) -> tuple[Decision, str | None]:
        line = await self._read("Your answer (none declines): ")
        return (Decision.APPROVE, line) if line else (Decision.DENY, None)

    async def _decision(self) -> tuple[Decision, str | None]:
        while True:
            word, _, reason = (await self._read("Allow it? [y]es, [a]lways, [n]o [reason]: ")).partition(" ")
            decision = _DECISIONS.get(word.lower().rstrip(",:."))
            if decision == "deny" or (decision and not reason):  # "a new idea" is not "always"
                return Decision(decision), reason.strip() or None
            if not self._keyboard.is_terminal:
                raise click.ClickException(f"a gate takes y, a or n, and the next line starts with {word[:40]!r}")

    async def _read(self, prompt: str) -> str:
        if (line := await self._keyboard.read(prompt)) is None:
            raise click.ClickException("the input ended at a gate; a session in a --store asks again when resumed")
        return line.strip()
