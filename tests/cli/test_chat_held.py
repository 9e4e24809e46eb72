"""`chat` with a rig that cannot carry a session on, or whose session it is not."""

from pathlib import Path

import pytest

from cli.test_chat_terminal import ALLOW, CTRL_C, terminal  # noqa: F401


@pytest.fixture
def gated(spawn, tmp_path, monkeypatch):
    """The options for a session that waits at the gate of `refund`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    options = "--store", tmp_path / "s.db", "--session", "s"
    assert spawn("chat", "shop:rig", *options).finish(b"refund\n").status == 1
    return options


def test_a_pipe_is_told_why_and_the_approval_is_kept(spawn, gated):
    spawn("chat", "shop:billing", *gated).finish().complains("belongs to the rig 'shop', and this one is 'billing'")
    done = spawn("chat", "shop:without_refund", *gated).finish(b"y\nn\n")
    assert (done.status, "cannot be approved here" in done.err.splitlines()[-1]) == (1, True)
    done = spawn("chat", "shop:rig", *gated).finish(b"y\n")
    assert (done.status, done.out) == (0, "got refunded 5\n")
    assert "tokens: 200,000 in, 20,000 out; session: $0.7000" in done.err


@pytest.mark.parametrize("keys", ["n too late\r", CTRL_C])
def test_a_held_gate_can_be_ended_after_the_session_is_let_go(terminal, looprig, gated, keys):  # noqa: F811
    chat = terminal("shop:without_refund", *gated, ending=ALLOW)
    chat.until(lambda: "held, as this rig" in chat.text and chat.text.endswith(ALLOW))
    chat.type("y\r")
    chat.until(lambda: "cannot be approved here" in chat.text and chat.text.endswith(ALLOW))
    chat.until(lambda: looprig("sessions", *gated[:2], "--json").json[0]["holder"] is None)
    chat.type("/usage\r")
    chat.until(lambda: "Model gpt-4o: 100,000 in, 10,000 out; $0.3500" in chat.text and chat.text.endswith(ALLOW))
    chat.say(keys, "\n>")
    assert ("\ninterrupted" if keys == CTRL_C else "\n← refund") in chat.text
    chat.say("hi\r", "\n>")
    chat.until(lambda: "got hi" in chat.text and chat.text.endswith("\n>"))
    assert chat.leave() == 0


def test_held_work_with_nothing_to_ask_ends_the_chat(spawn, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    options = "--store", tmp_path / "s.db", "--session", "s"
    first = spawn("chat", "shop:billing", *options)
    first.type(b"nap\n")
    first.expect("sleep 'nap'")
    first.terminate()
    first.finish()
    done = spawn("chat", "shop:without_pay", *options).finish()
    assert (done.status, "no workflow named 'pay'" in done.err) == (1, True)
    assert done.err.endswith("give the work up: looprig interrupt s\n")
