"""`chat` in a pipe."""

import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from cli.conftest import LOOPRIG, Outcome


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


def test_the_gates_of_one_reply_are_asked_in_the_order_of_its_calls(spawn, tmp_path):
    done = spawn("chat", "rigs:rig", "--store", tmp_path / "s.db").finish(b"pay 1 2 3\nn\nn\ny\n" * 12)
    assert (done.status, done.out) == (0, "ok: paid 3\n" * 12)


@pytest.mark.parametrize(("rest", "complaint"), [(b"", "ended at a gate"), (b"a new idea\n", "takes y, a or n")])
def test_an_unanswered_gate_is_asked_again_on_resuming(spawn, tmp_path, rest, complaint):
    command = "chat", "rigs:rig", "--store", tmp_path / "s.db", "--session", "s"
    first = spawn(*command).finish(b"hello\npay 7\n" + rest)
    assert (first.status, first.out) == (1, "echo hello\n")
    assert complaint in first.err.splitlines()[-1]
    second = spawn(*command).finish(b"yes\n")
    assert (second.status, second.out) == (0, "ok: paid 7\n")
    assert "Resumed session s." in second.err


def test_a_failed_turn_fails_the_pipe_and_only_stored_text_is_written(spawn):
    done = spawn("chat", "rigs:rig").finish(b"fail\nflaky\nbreak\nretract\nretract call\n")
    assert (done.status, done.out) == (1, "echo flaky\nthe truth\nok: None, among []\n")
    assert "the provider is down" in done.err
    assert "overloaded" in done.err


def test_an_answer_that_does_not_fit_the_output_type_is_not_written(spawn):
    done = spawn("chat", "rigs:typed").finish(b"How many?\n")
    assert (done.status, done.out) == (0, "12\n")


def test_an_interrupted_turn_fails_the_pipe(spawn):
    chat = spawn("chat", "rigs:rig")
    chat.type(b"hang\n")
    chat.expect("hanging")
    chat.send_signal(signal.SIGINT)
    chat.expect("\ninterrupted")
    assert chat.finish().status == 1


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


def test_a_log_record_leaves_the_reply_whole(spawn):
    done = spawn("chat", "rigs:rig").finish(b"warn\n")
    assert done.out == "so far\n"
    assert done.err.endswith("\ncareful\n")


def test_a_pipe_has_no_commands_and_no_markdown(spawn):
    done = spawn("chat", "rigs:rig").finish(b"/help\n**so**\n")
    assert (done.status, done.out) == (0, "echo /help\necho **so**\n")


@pytest.mark.parametrize(("rig", "deps"), [("rigs.py", "rigs.py"), ("rigs.py", "rigs"), ("rigs", "rigs.py")])
def test_deps_reach_tools_and_share_the_rigs_module(spawn, tmp_path, rig, deps):
    chat = spawn("chat", f"{rig}:rig", "--deps", f"{deps}:deps", "--store", tmp_path / "s.db", "--session", "s")
    assert chat.finish(b"whoami\n").out == "ok: deps of s, among ['s']\n"


@pytest.mark.parametrize(
    ("deps", "complaint", "status"),
    [("cli.rigs:nothing", "does not exist", 1), ("cli.rigs:opened", "is a list", 1), ("deps", "MODULE:NAME", 2)],
)
def test_bad_deps_are_refused(looprig, deps, complaint, status):
    looprig("chat", "cli.rigs:rig", "--deps", deps).complains(complaint, status)


def test_an_answer_that_a_hook_refuses_ends_a_pipe_and_leaves_the_gate_open(spawn, tmp_path):
    command = "chat", "rigs:guarded", "--store", tmp_path / "s.db", "--session", "s"
    refused = spawn(*command).finish(b"ask Which?\nforbidden\n")
    assert (refused.status, "not that word" in refused.err.splitlines()[-1]) == (1, True)
    assert spawn(*command).finish(b"blue\n").out == "ok: blue\n"
