"""`chat` on a pseudo-terminal, read through a terminal emulator."""

import os
import pty
import re
import select
import subprocess
import termios
import time
from pathlib import Path

import pyte
import pytest

from cli.conftest import LOOPRIG

UP, LEFT, HOME, DELETE, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x1b[H", "\x1b[3~", "\x03", "\x04"
ALLOW = "Allow it? [y]es, [a]lways, [n]o [reason]:"
# All that prompt_toolkit and rich send: colours, cursor moves, erasing a line or downwards, and a few modes.
OURS = re.compile(r"\x1b\[(?:[\d;]*m|\d*[A-D]|2?K|J|6n|\?(?:1|7|12|25|2004)[hl])")


class Chat:
    def __init__(self, arguments, env):
        self.keys, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (100, 120))
        self.screen, self.raw = pyte.Screen(120, 100), b""
        self.screen.write_process_input = self.type
        self._stream = pyte.ByteStream(self.screen)
        # Opening the terminal in a new session makes it the controlling one, so Ctrl-C is a signal.
        command = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self.device), LOOPRIG, "chat", *arguments]
        # Readline exports COLUMNS to pytest's workers, and that would overrule the size of this terminal.
        env = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", "COLUMNS": "", "LINES": "", **env}
        self.process = subprocess.Popen(command, cwd=Path(__file__).parent, env=env, start_new_session=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def type(self, keys):
        os.write(self.keys, keys.encode())

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            while select.select([self.keys], [], [], 0.02)[0]:
                self.raw += (data := os.read(self.keys, 65536))
                self._stream.feed(data)

    def expect(self, ending):
        self.until(lambda: self.text.endswith(ending))

    def say(self, keys, ending="5 out; session: unpriced\n>"):
        """Type, and wait until the screen has changed and ends so."""
        before = self.text
        self.type(keys)
        self.until(lambda: self.text != before and self.text.endswith(ending))

    def leave(self, keys=CTRL_D):
        self.type(keys)
        self.until(lambda: self.process.poll() is not None)
        assert termios.tcgetattr(self.device)[3] & termios.ECHO
        assert not self.screen.cursor.hidden
        assert "Traceback" not in self.text
        return self.process.returncode

    def assert_obeyed_nobody(self):
        assert re.sub(r"[\r\n\b\t]", "", OURS.sub("", self.raw.decode())).isprintable()

    def style_of(self, words):
        row, line = next((row, line) for row, line in enumerate(self.screen.display) if words in line)
        return self.screen.buffer[row][line.index(words)]


@pytest.fixture
def terminal():
    started = []

    def start(*arguments, ending="\n>", **env):
        started.append(chat := Chat(arguments, env))
        chat.expect(ending)
        return chat

    yield start
    for chat in started:
        chat.process.kill()
        chat.process.wait()
        os.close(chat.keys)
        os.close(chat.device)


def test_editing_history_and_several_lines(terminal):
    chat = terminal("rigs:rig")
    chat.say(f"xhelo{LEFT}l{HOME}{DELETE}\r")
    assert "echo hello\n" in chat.text
    chat.say(UP, "> hello")
    chat.say(" again\r")
    assert "echo hello again\n" in chat.text
    chat.say("one\x1b\rtwo \\", "two \\")
    chat.say("\rthree", "three")
    chat.say("\r")
    assert "echo one\ntwo\nthree\n" in chat.text
    chat.say("\x1b[200~marked\rpaste\x1b[201~", "paste")
    chat.say("\r")
    chat.say("bare\rpaste\r")
    assert "echo marked\npaste\n" in chat.text
    assert "echo bare\npaste\n" in chat.text
    chat.say("never mind", "never mind")
    chat.say(CTRL_C)
    assert chat.leave() == 0


def test_ctrl_c_interrupts_the_turn_and_then_leaves(terminal):
    chat = terminal("rigs:rig")
    for line, sign in [("stall", "so far"), ("hang", "hanging"), ("pay 1", ALLOW)]:
        chat.say(f"{line}\r", sign)
        chat.say(CTRL_C, "interrupted\n>")
        chat.say("again\r", "echo again\ntokens: 10 in, 5 out; session: unpriced\n>")
        time.sleep(1)  # two presses within a second leave
    assert "so far" in chat.text
    assert chat.leave(CTRL_C) == 130


def test_text_that_is_void_is_erased(terminal):
    chat = terminal("rigs:rig")
    chat.say("break\r", "cut off\n>")
    chat.say("flaky\r")
    chat.say("retract call\r")
    assert b"false start" in chat.raw
    assert "false start" not in chat.text


def test_what_is_typed_ahead_answers_no_gate(terminal):
    chat = terminal("rigs:rig")
    chat.say("pay 1\ryes", ALLOW)
    chat.say("\r", f"{ALLOW}\n{ALLOW}")
    chat.say("y\r")
    assert "ok: paid 1" in chat.text
    chat.say("pay 2\r", ALLOW)
    assert chat.leave() == 1


def test_an_expired_gate_takes_its_prompt_away_and_a_refusal_ends_nothing(terminal):
    chat = terminal("rigs:impatient")
    chat.say("pay 1\r")
    assert ALLOW not in chat.text
    chat.say("y\r", "echo y\ntokens: 10 in, 5 out; session: unpriced\n>")
    chat.type("x" * 1001 + "\r")
    chat.until(lambda: "input_bytes" in chat.text and chat.text.endswith("\n>"))
    chat.process.terminate()
    assert chat.leave("") == 143


def test_markdown_hides_nothing_and_commands_nobody_even_on_resuming(terminal, tmp_path):
    arguments = "rigs:rig", "--store", tmp_path / "s.db", "--session", "s"
    chat = terminal(*arguments)
    chat.say("the oldest\r")
    chat.say("hostile\r")
    chat.say("markdown\r", "defined\n>")
    assert chat.style_of("bold words").bold
    assert "x/last" in chat.text
    assert "**" not in chat.text
    for shown in "List<int>.\nNext line", "site (http://example.test/x)", "p.png", "<div>html</div>", "[bold red]":
        assert shown in chat.text
    chat.assert_obeyed_nobody()
    chat.type(CTRL_D)
    chat.until(lambda: chat.process.poll() == 0)
    piped = [LOOPRIG, "chat", *arguments]
    subprocess.run(piped, cwd=Path(__file__).parent, input="a \x1b[2J\u202e".encode(), capture_output=True, check=True)

    chat = terminal(*arguments)
    assert "the oldest" not in chat.text
    assert chat.style_of("bold words").bold
    assert r"\x1b]0;title" in chat.text
    chat.say(UP, r"> a \x1b[2J\u202e")
    chat.assert_obeyed_nobody()


def test_a_reply_erases_nothing_above_it(terminal):
    chat = terminal("rigs:rig")
    chat.say("markdown\r", "defined\n>")
    before = chat.text
    chat.say("hello\r")
    assert chat.text.startswith(f"{before} hello\necho hello\n")


def test_a_command_at_a_gate_is_no_answer(terminal):
    chat = terminal("rigs:rig")
    asking = "Your answer (none declines):"
    chat.say("ask Where?\r", asking)
    chat.say("/help\r", f"with a space.\n{asking}")
    chat.say("/fork 1\r", f"Ctrl-C.\n{asking}")
    chat.say("/tmp\r")
    assert "ok: /tmp\n" in chat.text
    chat.say("pay 1\r", ALLOW)
    chat.say("yes please\r", f"with a reason if you like.\n{ALLOW}")
    assert chat.leave("/quit\r") == 1


def test_a_diff_at_an_edit_and_a_rewind(terminal, tmp_path):
    chat = terminal("rigs:editor", EDITOR_ROOT=str(tmp_path))
    chat.say("write\r", ALLOW)
    assert '{"path": "a.txt"}\n  content:\n  + keep\n  + old\n' in chat.text
    chat.say("y\r")
    chat.say("edit\r", ALLOW)
    assert "    keep\n  - old\n  + new \\x1b[2J\\u202e\n" in chat.text
    assert (chat.style_of("- old").fg, chat.style_of("+ new").fg) == ("red", "green")
    chat.say("y\r")
    assert "new" in (tmp_path / "a.txt").read_text()
    chat.say("/rewind\r", ")\n>")
    listing = chat.text
    chat.say("/rewind 1\r", "There is no checkpoint 1. /rewind lists them.\n>")
    chat.type(re.findall(r"^(/rewind \d+) .* 1 file ", listing, re.MULTILINE)[0] + "\r")
    chat.until(lambda: "To undo that" in chat.text)
    assert (tmp_path / "a.txt").read_text() == "keep\nold\n"
    chat.assert_obeyed_nobody()


def test_commands(terminal):
    chat = terminal("rigs:rig")
    chat.say("/help\r", "with a space.\n>")
    chat.say("/etc/hosts is?\r", "echo /etc/hosts is?\ntokens: 10 in, 5 out; session: unpriced\n>")
    chat.say(" /help\r")
    chat.say("/usage\r", "30 tokens: 20 in, 10 out. Cost: unpriced.\n>")
    chat.say("/compact\r", "Compacted.\n>")
    chat.say("/rewind\r", "takes back a message.\n>")
    chat.say("/rewind x\r", "Usage: /rewind [N]\n>")
    chat.say("/fork 3\r", "2 messages at most.\n>")
    chat.say("/nope\r", "See /help.\n>")
    assert chat.leave("/quit\r") == 0


def test_a_fork_takes_back_a_message_and_offers_it_for_editing(terminal, tmp_path):
    (tmp_path / "files").mkdir()
    chat = terminal("rigs:editor", "--store", tmp_path / "s.db", "--session", "s", EDITOR_ROOT=str(tmp_path / "files"))
    chat.say("one\r")
    chat.say("count\r", "2 messages\ntokens: 10 in, 5 out; session: unpriced\n>")
    chat.say("/fork 1 copy\r", "Now in session copy, a fork of s.\n> count")
    chat.say(" again\r", "2 messages\ntokens: 10 in, 5 out; session: unpriced\n>")
    chat.type("/fork s\r")
    chat.until(lambda: "'s'" in chat.text and chat.text.endswith("\n>"))  # the name is taken, so it stays
    chat.say("count\r", "3 messages\ntokens: 10 in, 5 out; session: unpriced\n>")


def test_input_that_comes_due_is_shown_and_the_draft_is_kept(terminal):
    chat = terminal("rigs:rig")
    chat.say("remind\r")
    chat.type("half a thou")
    chat.expect("echo reminder\ntokens: 10 in, 5 out; session: unpriced\n> half a thou")
