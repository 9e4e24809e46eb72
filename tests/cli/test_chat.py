import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from cli.conftest import LOOPRIG, Outcome


@pytest.fixture
def terminal(spawn):
    """A chat whose standard input is a terminal."""
    keys, device = pty.openpty()

    def start(*arguments):
        chat = spawn("chat", *arguments, stdin=device)
        chat.type = lambda data: os.write(keys, data)
        chat.expect("> ")
        return chat

    yield start
    os.close(keys)
    os.close(device)


def test_a_pipe_gets_the_replies_alone(spawn, tmp_path):
    (tmp_path / "inputs").write_bytes("\ufeffone\r\n\r\nzwei é\r\nlast".encode())
    with (tmp_path / "inputs").open() as inputs:
        done = spawn("chat", "rigs:rig", stdin=inputs).finish(None)
    assert (done.status, done.out) == (0, "echo one\necho zwei é\necho last\n")
    assert "Nothing is kept" in done.err


def test_the_next_line_answers_a_gate(spawn):
    lines = b"pay 1\ny\npay 2\nno, too much\nask Which?\nblue one\nask Why?\n\ndelegate pay 3\na\npay 4\n"
    done = spawn("chat", "rigs.py:rig").finish(lines)
    paid, refused, answered, declined, delegated, covered = done.out.splitlines()
    assert (done.status, paid, answered, covered) == (0, "ok: paid 1", "ok: blue one", "ok: paid 4")
    assert refused.startswith("denied")
    assert "too much" in refused
    assert declined.startswith("denied")
    assert "ok: paid 3" in delegated
    assert 'main wants to call pay {"amount": 1}' in done.err
    assert "main asks: Which?" in done.err
    assert done.err.count("wants to call") == 3


@pytest.mark.parametrize(("rest", "complaint"), [(b"", "ended at a gate"), (b"a new idea\n", "takes y, a or n")])
def test_an_unanswered_gate_is_asked_again_on_resuming(spawn, tmp_path, rest, complaint):
    command = "chat", "rigs:rig", "--store", tmp_path / "s.db", "--session", "s"
    first = spawn(*command).finish(b"hello\npay 7\n" + rest)
    assert (first.status, first.out) == (1, "echo hello\n")
    assert complaint in first.err.splitlines()[-1]
    second = spawn(*command).finish(b"yes\n")
    assert (second.status, second.out) == (0, "ok: paid 7\n")
    assert "Resumed session s." in second.err


def test_a_failed_turn_fails_the_pipe_and_a_retry_starts_a_new_line(spawn):
    done = spawn("chat", "rigs:rig").finish(b"fail\nflaky\n")
    assert (done.status, done.out) == (1, "false start\necho flaky\n")
    assert "the provider is down" in done.err
    assert "overloaded" in done.err


def test_dropped_deltas_lose_no_text(spawn):
    assert spawn("chat", "rigs:impatient").finish(b"flood\n").out == "0123456789" * 500 + "\n"


@pytest.mark.parametrize(("data", "complaint"), [(b"ok\n\xff\n", "line 2 of the input"), (b"x" * 5000, "over 1,000")])
def test_bad_input_is_refused(spawn, data, complaint):
    done = spawn("chat", "rigs:impatient").finish(data)
    assert done.status == 1
    assert complaint in done.err.splitlines()[-1]


def test_a_closed_standard_input_is_refused():
    command = ["sh", "-c", '"$0" chat rigs:rig <&-', LOOPRIG]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=60)
    Outcome(done.returncode, done.stdout, done.stderr).complains("standard input is closed", status=2)


def test_no_text_reaches_the_terminal_as_a_command(spawn):
    done = spawn("chat", "rigs:rig").finish(b"hostile\nask \x1b[2J\nx\n")
    assert done.out.startswith(r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x00\ud800</script>")
    assert "RuntimeError" in done.err
    assert (done.out + done.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(("line", "sign"), [(b"stall\n", "so far"), (b"hang\n", "hanging"), (b"pay 1\n", "Allow it?")])
def test_ctrl_c_interrupts_the_turn_and_then_leaves(terminal, line, sign):
    chat = terminal("rigs:rig")
    chat.type(line)
    chat.expect(sign)
    chat.send_signal(signal.SIGINT)
    chat.expect("interrupted\n> ")
    chat.type(b"again\n")
    chat.expect("5 out\n> ")
    chat.send_signal(signal.SIGINT)
    done = chat.finish(None)
    assert done.status == 130
    assert done.out.endswith("echo again\n")
    assert "Traceback" not in done.err


def test_ctrl_c_ends_a_chat_whose_tool_blocks_the_thread(spawn):
    chat = spawn("chat", "rigs:rig")
    chat.type(b"block\n")
    chat.expect("blocking")
    for _ in range(300):  # signals that come together count as one
        chat.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            chat.wait(0.2)
    assert chat.returncode == 130


def test_sigterm_leaves_the_turn_to_be_resumed(spawn, tmp_path):
    command = "chat", "rigs:rig", "--store", tmp_path / "s.db", "--session", "s"
    chat = spawn(*command)
    chat.type(b"hang\n")
    chat.expect("hanging")
    chat.terminate()
    assert chat.finish().status == 143
    assert spawn(*command).finish().out.startswith("unknown: ")


def test_a_terminal_takes_a_paste_whole_and_no_answer_typed_ahead(terminal):
    chat = terminal("rigs:rig")
    chat.type(b"two\nlines\n")
    chat.expect("> ", 2)
    chat.type(b"x" * 4096 + b"\n")
    chat.expect("Not sent")
    chat.type(b"pay 1\nyes")
    chat.expect("Allow it?")
    chat.type(b"\n")
    chat.expect("Allow it?", 2)
    chat.type(b"y\n")
    chat.expect("> ", 4)
    chat.type(b"\x04")
    done = chat.finish(None)
    assert (done.status, done.out) == (0, "echo two\nlines\nok: paid 1\n")


@pytest.mark.parametrize("key", [b"\x1b[A", b"\x1bOD", b"\x1b[1;5D", b"\x1b[3~"])
def test_a_line_with_a_cursor_key_is_not_sent(terminal, key):
    chat = terminal("rigs:rig")
    chat.type(b"helo" + key + b"l\n")
    chat.expect("Ctrl-U.\n> ")
    chat.type(b"helo\x7flo\n")
    chat.expect("5 out\n> ")
    chat.type(b"\x04")
    assert chat.finish(None).out == "echo hello\n"


def test_a_log_record_starts_its_own_line_and_leaves_the_reply_whole(spawn):
    chat = spawn("chat", "rigs:rig")
    chat.type(b"warn\n")
    chat.expect("so far")
    done = chat.finish(b"\n")
    assert done.out == "so far\n"
    assert done.err.endswith("\n\ncareful\n")


def test_an_expired_gate_takes_its_prompt_away(terminal):
    chat = terminal("rigs:impatient")
    chat.type(b"pay 1\n")
    chat.expect("5 out\n> ")
    chat.type(b"y\n")
    chat.expect("echo y")
