"""Standard input: a pipe, or a terminal with line editing."""

import asyncio
import os
import select
import signal
import sys
import termios
from collections.abc import Awaitable, Callable, Iterable

import click
import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.document import Document
from prompt_toolkit.history import DummyHistory, History, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_STDIN = 0

Until = Callable[[], Awaitable[object]]


class Withdrawn(Exception):
    """A prompt was given up, because its `until` returned before a line was entered."""


class _CtrlC(Exception):
    """Ctrl-C was pressed at a prompt. A `KeyboardInterrupt` would tear down the prompt's event loop on its way out."""


class Pipe:
    """Reads lines of UTF-8 from a standard input that is not a terminal.

    A wait that is withdrawn takes no line, which `input()` in a thread would.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._lines = 0

    async def message(self, until: Until) -> str:
        """Read the next line. Raises `EOFError` at the end, or `Withdrawn`."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            if (searched := len(self._buffer)) > self._limit:
                raise click.ClickException(f"line {self._lines + 1} is over {self._limit:,} bytes (Limits.input_bytes)")
            await self._wait_readable(until)
            data = os.read(_STDIN, 65536)
            if not data and not self._buffer:
                raise EOFError
            self._buffer += data or b"\n"
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        self._lines += 1
        try:
            return line.decode("utf-8-sig").removesuffix("\r")
        except UnicodeDecodeError:
            raise click.ClickException(f"line {self._lines} of the input is not UTF-8; convert it") from None

    async def answer(self, prompt: str, until: Until) -> str:
        return await self.message(until)

    async def _wait_readable(self, until: Until) -> None:
        async def withdraw() -> None:
            await until()
            nursery.cancel_scope.cancel()

        if _readable():  # a regular file always is, and Trio's own wait refuses one
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(withdraw)
            await trio.lowlevel.wait_readable(_STDIN)
            nursery.cancel_scope.cancel()
        if not _readable():
            raise Withdrawn


def _readable() -> bool:
    return bool(select.select([_STDIN], [], [], 0)[0])


class Terminal:
    """Reads from a terminal, with line editing and history.

    prompt_toolkit needs asyncio, so each prompt has a thread. `draft` is what the next message starts as.
    """

    def __init__(self) -> None:
        # With the output redirected, the user still has to see what they type.
        shown_on = sys.stderr if sys.stderr.isatty() else open(_STDIN, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        self._input, self._output = create_input(), create_output(shown_on)
        self._history = InMemoryHistory()
        self.draft = Document()

    def remember(self, messages: Iterable[str]) -> None:
        self._history = InMemoryHistory(list(messages))

    async def message(self, until: Until) -> str:
        """Prompt for a message. Raises `EOFError` on Ctrl-D, or `Withdrawn`, which keeps what was typed as `draft`."""
        prompt = self._prompt("> ", self._history)
        draft, self.draft = self.draft, Document()
        try:
            return await _run(prompt, draft, until)
        except Withdrawn:
            self.draft = prompt.default_buffer.document
            raise

    async def answer(self, prompt: str, until: Until) -> str:
        termios.tcflush(_STDIN, termios.TCIFLUSH)  # what was typed before the question was shown is no answer to it
        clear_typeahead(self._input)
        return await _run(self._prompt(prompt, DummyHistory()), Document(), until)

    def _prompt(self, text: str, history: History) -> PromptSession[str]:
        return PromptSession(
            [("bold", text)],
            multiline=True,
            prompt_continuation="  ",
            history=history,
            key_bindings=_KEYS,
            input=self._input,
            output=self._output,
            enable_suspend=True,
            interrupt_exception=_CtrlC,
        )


async def _run(prompt: PromptSession[str], draft: Document, until: Until) -> str:
    loop = asyncio.new_event_loop()
    typing = loop.create_task(prompt.prompt_async(default=draft, handle_sigint=False, set_exception_handler=False))

    def type_a_line() -> None:
        loop.run_until_complete(asyncio.wait([typing]))
        if not typing.cancelled() and isinstance(typing.exception(), _CtrlC):
            # The terminal sends no signal while it is raw. From this thread, since a tool may be blocking Trio's.
            os.kill(os.getpid(), signal.SIGINT)

    async def withdraw() -> None:
        try:
            await until()
        finally:
            prompt.app.erase_when_done = True
            loop.call_soon_threadsafe(typing.cancel)

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(withdraw)
            with trio.CancelScope(shield=True):  # `withdraw` ends it, and the terminal has to be put back
                await trio.to_thread.run_sync(type_a_line, limiter=trio.CapacityLimiter(1))
            nursery.cancel_scope.cancel()
    finally:
        loop.close()
    if typing.cancelled():
        raise Withdrawn
    if isinstance(typing.exception(), _CtrlC):
        await until()  # the signal interrupts the turn, or ends the chat
        raise Withdrawn
    return typing.result()


_KEYS = KeyBindings()


@_KEYS.add("enter")
def _send(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    # A terminal that does not mark pastes delivers one as keys, all at once.
    pasting = any(press.key in (Keys.ControlM, Keys.ControlJ) for press in event.app.key_processor.input_queue)
    if pasting:
        buffer.insert_text("\n")
    elif buffer.document.is_cursor_at_the_end and buffer.text.endswith(" \\"):
        buffer.delete_before_cursor(2)
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


@_KEYS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_KEYS.add("c-c")
def _clear_or_interrupt(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=_CtrlC)
