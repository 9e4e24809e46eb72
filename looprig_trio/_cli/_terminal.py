"""The two directions of a chat. Replies go to standard output, and all else to standard error."""

import logging
import os
import re
import select
import sys

import click
import trio

from .. import event as ev
from .._base.kinds import ToolStatus
from .._base.text import printable
from ..protocols._access import Gate
from ._words import brief, content, gist, prose, question, short_id, tokens

_STDIN = 0
_PASTE_SECONDS = 0.03
_TERMINAL_LINE_BYTES = 4095  # Linux drops what is typed past this, and says nothing
_CURSOR_KEY = re.compile(
    r"\x1b[\[O][\d;]*[A-DFH~]"
)  # arrows, Home, End and Delete, which a terminal leaves in the line


class Keyboard:
    """Lines of standard input. A wait that is cancelled takes none, which `input()` in a thread would."""

    def __init__(self, limit: int) -> None:
        self.is_terminal = os.isatty(_STDIN)
        self._limit = limit
        self._buffer = bytearray()
        self._lines = 0

    async def read(self, prompt: str) -> str | None:
        """A line, or on a terminal all the lines of a paste. `None` at the end."""
        if not self.is_terminal:
            return await self._line()
        while True:
            click.secho(prompt, nl=False, bold=True, err=True)
            try:
                line = await self._line()
            except trio.Cancelled:
                click.echo(err=True)
                raise
            if line is None:
                click.echo(err=True)
                return None
            lines = [line]
            while await self._ready(_PASTE_SECONDS) and (line := await self._line()) is not None:
                lines.append(line)
            if any(len(line.encode()) >= _TERMINAL_LINE_BYTES for line in lines):
                click.echo("Not sent: the terminal cuts off a line that long. Break it, or pipe it in.", err=True)
            elif any(_CURSOR_KEY.search(line) for line in lines):
                click.echo("Not sent: cursor keys do not edit here. Use Backspace, Ctrl-W or Ctrl-U.", err=True)
            else:
                return "\n".join(lines)

    def forget_typing(self) -> None:
        """What was typed before a question was shown is no answer to it."""
        if self.is_terminal:
            import termios

            termios.tcflush(_STDIN, termios.TCIFLUSH)
            self._buffer.clear()

    async def _ready(self, seconds: float | None = None) -> bool:
        # Trio's own wait refuses a regular file.
        return await trio.to_thread.run_sync(
            lambda: bool(select.select([_STDIN], [], [], seconds)[0]), abandon_on_cancel=True
        )

    async def _line(self) -> str | None:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            if (searched := len(self._buffer)) > self._limit:
                raise click.ClickException(f"line {self._lines + 1} is over {self._limit:,} bytes (Limits.input_bytes)")
            await self._ready()
            data = os.read(_STDIN, 65536)
            if not data and not self._buffer:
                return None
            self._buffer += data or b"\n"
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        self._lines += 1
        try:
            return line.decode("utf-8-sig").removesuffix("\r")
        except UnicodeDecodeError:
            raise click.ClickException(f"line {self._lines} of the input is not UTF-8; convert it") from None


class Screen:
    """Shows the first loop's text as it streams, and what every loop does."""

    def __init__(self, first_loop: str) -> None:
        self._first_loop = first_loop
        self._streamed: list[str] = []
        self._offset = 0
        self.mid_line = False
        self.failed = False

    def show(self, event: ev.Event) -> None:
        if not isinstance(event, ev.LoopEvent | ev.LiveEvent):
            return
        is_first = event.loop_id == self._first_loop
        who = "" if is_first else f"{short_id(event)}: "
        match event:
            case ev.TokenDelta() if is_first and event.offset == self._offset:  # after a drop, the reply has the rest
                self._streamed.append(event.text)
                self._offset += len(event.text)
                self._write(event.text)
            case ev.ModelReplied():
                if is_first:
                    self._finish_reply(event.message.text)
                for call in event.message.tool_calls:
                    self.note(f"{who}→ {call.name} {call.arguments_json}", "cyan")
                if event.message.truncated:
                    self.note(f"{who}the provider cut the reply short", "yellow")
            case ev.ModelRetrying():
                if is_first:
                    self._finish_reply("")
                self.note(f"{who}the model failed, and starts again in {event.delay:.1f} s: {event.error}", "yellow")
            case ev.ToolProgress():
                self.note(f"{who}  {event.tool}: {event.text}")
            case ev.ToolCallCompleted() if event.result.status is ToolStatus.OK:
                self.note(f"{who}← {event.tool}: {content(event.result)}")
            case ev.ToolCallCompleted():
                self.note(f"{who}← {gist(event)}", "yellow")
            case ev.TurnDone() if is_first and event.usage.total_tokens:
                self.note(f"tokens: {tokens(event.usage)}")
            case ev.TurnFailed() if is_first:
                self._finish_reply("")
                self.failed = True
                self.note(f"the turn failed: {gist(event)}", "red", width=2000)
            case ev.TurnInterrupted() if is_first:
                self._finish_reply("")
                self.note("interrupted", "yellow")

    def show_gate(self, gate: Gate) -> None:
        """Never shortened: a person has to see all that they approve."""
        self._end_line()
        if gate.question:
            click.secho(f"{printable(short_id(gate))} asks: {prose(question(gate))}", fg="yellow", err=True)
            return
        lines = [f"{short_id(gate)} wants to call {gate.tool} {gate.call.arguments_json}"]
        lines += [f"  {gate.summary}"] if gate.summary else []
        for requirement in gate.requirements:
            lines.append(f"  needs: {requirement.description}")
            lines += [f"  always would allow: {candidate.description}" for candidate in requirement.candidates]
        click.secho("\n".join(map(printable, lines)), fg="yellow", err=True)

    def note(self, text: str, colour: str | None = None, *, width: int = 200) -> None:
        self._end_line()
        click.secho(brief(text, width), fg=colour, dim=colour is None, err=True)

    def _finish_reply(self, text: str) -> None:
        streamed = "".join(self._streamed)
        self._streamed, self._offset = [], 0
        if not text.startswith(streamed):
            self._end_line()
        self._write(text.removeprefix(streamed))
        self._end_line()

    def _write(self, text: str) -> None:
        if text := prose(text):
            self.mid_line = not text.endswith("\n")
            click.echo(text, nl=False)

    def _end_line(self) -> None:
        if self.mid_line:
            self._write("\n")


class _SafeFormatter(logging.Formatter):
    def __init__(self, screen: Screen | None) -> None:
        super().__init__()
        self._screen = screen

    def format(self, record: logging.LogRecord) -> str:
        return ("\n" if self._screen and self._screen.mid_line else "") + prose(super().format(record))


def log_safely(screen: Screen | None = None) -> None:
    """A tool's traceback may quote a model. Does nothing if the rig's module has set up logging."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_SafeFormatter(screen))
    logging.basicConfig(handlers=[handler])
