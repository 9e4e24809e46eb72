"""The chat's loop: show what the session does, and ask whenever it waits for the user."""

import math
import shlex
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import click
import trio
from prompt_toolkit.document import Document

from ... import MemoryStore, Rig, Runtime, Session, SessionRef, open_runtime
from ...errors import (
    GateError,
    GateErrorKind,
    GuardError,
    LeaseHeldError,
    LooprigError,
    OtherRigError,
    SessionNotFoundError,
)
from ...event import DurableEvent, Event, Gate, SessionStopped, StopReason, TurnDone, WorkHeld
from .._shared import other_rig
from .._terminal import log_safely
from .._trouble import command_line
from .._words import is_approval, prose
from . import commands
from .keyboard import Pipe, Terminal, Withdrawn
from .screen import Screen

_DECISIONS = {"y": "approve", "yes": "approve", "a": "approve_always", "always": "approve_always"}
_DECISIONS |= {"n": "deny", "no": "deny"}
_TWICE_SECONDS = 1.0
_RECAPPED = 6
_POLL_SECONDS = 0.3


async def converse(rig: Rig, store: str | None, id: str | None, deps: Callable[[str], Any] | None) -> bool:
    """Run a chat to its end. Returns `False` if the input is a pipe and a turn failed or was interrupted."""
    interactive = sys.stdin.isatty()
    keyboard = Terminal() if interactive else Pipe(rig.limits.input_bytes)
    screen = Screen(rig.loops[0].name, interactive=interactive)
    log_safely(screen.replies.pause)
    kept_in = MemoryStore() if store is None else store
    async with open_runtime(rig, store=kept_in, deps=deps, handle_signals=True) as runtime:
        seen = 0
        if id is not None:
            with suppress(SessionNotFoundError):
                seen = (await runtime.status(id)).last_seq  # before the restore, which starts work at once
        try:
            session = await runtime.session(id)
        except OtherRigError as error:
            raise other_rig(error.session_id, error.rig, rig) from None
        screen.stored_as = None if store is None else session.id
        if store is None:
            screen.note("Nothing is kept: pass --store for that.")
        elif seen:
            screen.note(f"Resumed session {session.id}.", width=300)
        else:
            screen.note(f"New session. To resume it: --session {shlex.quote(session.id)}", width=300)
        if isinstance(keyboard, Terminal):
            messages = await commands.recent_messages(runtime, session.id, screen.first_loop, seen)
            keyboard.remember(prose(message.text) for message in messages if message.role == "user")
            screen.recap(messages[-_RECAPPED:])
        conversation = _Conversation(runtime, session, seen, keyboard, screen)
        async with trio.open_nursery() as nursery:
            await nursery.start(_interrupt_on_ctrl_c, conversation)
            try:
                await conversation.run()
            finally:
                screen.replies.finish("")  # erases the preview, and gives the cursor back
            nursery.cancel_scope.cancel()
    return interactive or not screen.failed


class _Conversation:
    """A chat in progress, which shows the session's events and asks the user for messages and answers.

    One task both prints and asks, so nothing is printed over a prompt. `seen` is the position of the last event shown.
    """

    def __init__(
        self, runtime: Runtime, session: Session, seen: int, keyboard: Pipe | Terminal, screen: Screen
    ) -> None:
        self._runtime, self.session, self._seen = runtime, session, seen
        self._keyboard, self._screen = keyboard, screen
        self._has_held = self._has_asked = False  # since the session was last opened

    @property
    def target(self) -> Session | SessionRef:
        """Where answers and interrupts go. A session with held work is let go, and only a ref still reaches it."""
        return self._runtime.ref(self.session.id) if self._has_held else self.session

    async def run(self) -> None:
        with suppress(EOFError):
            while True:
                async with self.session.subscribe(after=self._seen) as events:
                    fork = await self._talk(events)
                await (self._take_back() if fork is None else self._switch(fork))

    async def _talk(self, events: AsyncIterator[Event]) -> commands.Fork | None:
        """Talk until the user asks for a fork, or the session is let go."""
        session, stored = self.session, 0
        while True:
            if self._seen >= stored and (session.idle or session.gates()):
                stored = (await self._runtime.status(session.id)).last_seq
            if self._seen < stored or not (session.idle or session.gates()):
                event = await _next(events)
                self._has_held |= isinstance(event, WorkHeld)
                if isinstance(event, TurnDone) and event.loop_id == self._screen.first_loop:
                    self._screen.spent = (await self._runtime.status(session.id)).usage_by_model
                # In a thread, or a pager that stops reading would stop the renewal of the lease.
                await trio.to_thread.run_sync(self._screen.show, event)
                self._seen = event.seq if isinstance(event, DurableEvent) else self._seen
                if _is_let_go(event):
                    return None
                continue
            with suppress(Withdrawn):
                if gates := session.gates():
                    await self._ask(await commands.first_called(self._runtime, session.id, gates, self._seen))
                elif fork := await self._obey(await self._keyboard.message(self._something_happens)):
                    return fork

    async def _obey(self, line: str) -> commands.Fork | None:
        interactive = isinstance(self._keyboard, Terminal)
        try:
            if interactive and (command := commands.parse(line)):
                return await commands.run(self._runtime, self.session, self._screen.first_loop, *command)
            if line.strip():
                await self.session.submit(line)
        except (LooprigError, commands.Refused) as error:
            if not interactive:
                raise
            self._screen.note(str(error), "red", width=2000)  # if the session is over, its events say so next
        return None

    async def _take_back(self) -> None:
        """Open a session again that was let go for its held work, if what the user was asked may have freed it."""
        id = self.session.id
        if not self._has_asked:
            advice = f"Resume it with a rig that can, or give the work up: {command_line('interrupt', id)}"
            raise click.ClickException(f"session {id!r} has work that this rig cannot carry on. {advice}")
        try:
            self.session = await self._runtime.session(id)
        except LeaseHeldError as error:
            raise click.ClickException(f"session {id!r} had held work, and goes on in {error.holder}") from None
        self._has_held = self._has_asked = False

    async def _switch(self, fork: commands.Fork) -> None:
        source = self.session.id
        await self.session.shutdown()  # first, since two sessions cannot have one workspace
        try:
            before = fork.before.input_id if fork.before else None
            self.session = await self._runtime.fork(source, before=before, id=fork.id)
        except LooprigError as error:
            self._screen.note(str(error), "red", width=2000)
            self.session = await self._runtime.session(source)
            self._seen = (await self._runtime.status(source)).last_seq
            return
        self._seen = 0
        self._screen.stored_as = self._screen.stored_as and self.session.id
        self._screen.note(f"Now in session {self.session.id}, a fork of {source}.", width=500)
        if fork.before is not None and isinstance(self._keyboard, Terminal):
            self._keyboard.draft = Document(prose(fork.before.message.text))

    async def _something_happens(self) -> None:
        """Wait for the session's next event, such as input that comes due, or that another program sends."""
        async with self.session.subscribe(after=self._seen) as events:
            await _next(events)

    async def _closed(self, gate: Gate) -> None:
        """Wait until a gate closes: it may expire, its turn may be interrupted, or somebody else may answer.

        It also returns when work is found to be held, which the user should know before they answer.
        """
        async with self.session.subscribe(after=self._seen) as events:
            while not self._has_held and any(each.id == gate.id for each in self.session.gates()):
                if isinstance(await _next(events), WorkHeld):
                    return
        # The session may be let go while the user thinks, and then only the store knows.
        while self._has_held:
            if all(each.id != gate.id for each in (await self._runtime.status(self.session.id)).gates):
                return
            await trio.sleep(_POLL_SECONDS)

    async def _ask(self, gate: Gate) -> None:
        self._has_asked = True
        self._screen.show_gate(gate)
        if gate.question:
            text, reason = await self._read(gate, "Your answer (none declines): ") or None, None
            decision = "approve" if text else "deny"
        else:
            text, (decision, reason) = None, await self._decide(gate)
        try:
            await self.target.answer(gate.id, decision, by="chat", text=text, reason=reason)
        except (GateError, GuardError) as refusal:
            if isinstance(refusal, GateError) and refusal.kind is not GateErrorKind.ACTION_INVALID:
                return  # it closed a moment ago, and the call's result says how
            if isinstance(self._keyboard, Pipe):
                raise
            self._screen.note(str(refusal), "red", width=2000)  # the gate is still open, and is asked again

    async def _decide(self, gate: Gate) -> tuple[str, str | None]:
        always = "" if is_approval(gate) else "[a]lways, "  # an approval saves no rule
        while True:
            word, _, reason = (await self._read(gate, f"Allow it? [y]es, {always}[n]o [reason]: ")).partition(" ")
            decision = _DECISIONS.get(word.lower().rstrip(",:."))
            if decision == "deny" or (decision and not reason):  # "a new idea" is not "always"
                return decision, reason.strip() or None
            if isinstance(self._keyboard, Pipe):
                raise click.ClickException(f"a gate takes y, a or n, and the next line starts with {word[:40]!r}")
            if word:
                self._screen.note(f"Answer y{always and ' or a'} alone, or n, with a reason if you like.", "red")

    async def _read(self, gate: Gate, prompt: str) -> str:
        """Read the user's answer to a gate, and deal with any slash commands typed before it.

        Only the commands that exist are taken as such, since an answer may well be a path such as `/tmp`.
        """
        try:
            while True:
                line = await self._keyboard.answer(prompt, partial(self._closed, gate))
                command = commands.parse(line) if isinstance(self._keyboard, Terminal) else None
                if command and command[0] in commands.AT_ANY_TIME:
                    await self._obey(line)
                elif command and command[0] in commands.BETWEEN_TURNS:
                    self._screen.note(f"Before /{command[0]}, answer, or interrupt the turn with Ctrl-C.", "red")
                else:
                    return line.strip()
        except EOFError:
            detail = "the input ended at a gate; a session in a --store asks again when resumed"
            raise click.ClickException(detail) from None


def _is_let_go(event: Event) -> bool:
    return isinstance(event, SessionStopped) and event.reason is StopReason.HELD


async def _next(events: AsyncIterator[Event]) -> Event:
    if (event := await anext(events, None)) is None:
        raise click.ClickException("the session has stopped")
    return event


async def _interrupt_on_ctrl_c(conversation: _Conversation, task_status: trio.TaskStatus[None]) -> None:
    """Interrupt the session's turn on each Ctrl-C.

    With nothing to interrupt, or on a second press, the runtime's handler gets the signal, and its exit is bounded.
    """
    token, leave = trio.lowlevel.current_trio_token(), signal.getsignal(signal.SIGINT)
    pressed, last = trio.Event(), -math.inf

    # A plain handler, since a tool may be blocking the Trio thread.
    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal last
        assert callable(leave)
        if conversation.session.idle or time.monotonic() - last < _TWICE_SECONDS:
            leave(number, frame)
        else:
            last = math.inf  # until the interruption is done
            token.run_sync_soon(pressed.set)

    signal.signal(signal.SIGINT, handle)
    try:
        task_status.started()
        while True:
            await pressed.wait()
            await conversation.target.interrupt()
            pressed, last = trio.Event(), time.monotonic()
    finally:
        signal.signal(signal.SIGINT, leave)
