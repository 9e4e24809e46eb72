"""Workflows, durable tools, values and schedules, on the command line and in a chat."""

import re
import shlex
from pathlib import Path

import pytest

from cli.test_chat_terminal import terminal  # noqa: F401
from cli.test_remote import owner, wait_of  # noqa: F401
from serve import desk, office

OFFICE = office.__file__


@pytest.fixture
def database(tmp_path):
    """SQLite alone: nothing here depends on the store."""
    return tmp_path / "sessions.db"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(OFFICE).parents[1]))


async def test_show_names_an_unknown_step_and_complete_settles_it(owner):  # noqa: F811
    async with owner(office.rig) as (runtime, cli):
        ticket = await runtime.ref("s").submit({"do": "charge"})
        await runtime.read_outcome("s", ticket.id, wait=60)
        shown = (await cli("show", "s")).out
        assert "step 'reserve' ok: 7" in shown
        [step_id] = re.findall(r"TROUBLE .*: unknown step 'charge' (\S+): .*the bank hung up", shown)
        (await cli("complete", "s", step_id, "a receipt")).complains("RESULT is JSON", 2)
        assert (await cli("complete", "s", step_id, "12")).out.startswith("Kept for when")
        assert "unknown step 'charge'" not in (await cli("show", "s")).out
        await ticket.retry()
        assert (await ticket.reply()).output == 12


async def test_waits_are_shown_by_name_and_take_json_with_or_without_an_owner(owner):  # noqa: F811
    async with owner(office.rig) as (runtime, cli):
        ref = runtime.ref("s")
        ticket = await ref.submit({"do": "receive", "value": 2})
        first = await wait_of(runtime, "s")
        assert (await cli("complete", "s", first, '"12"')).out == "Completed.\n"
        second = await wait_of(runtime, "s")
        await ref.shutdown()
        assert f"Receive 'hook 1 é/' waits for a value, as {second}, due at 2" in (await cli("show", "s")).out
        (await cli("complete", "s", "typo.hook.step", "1")).complains("has no call")
        assert "waits in its inbox" in (await cli("complete", "s", second, "null")).out
        assert (await ticket.reply()).output == ["12", None]

        ticket = await ref.submit({"do": "approve"})
        gate = await wait_of(runtime, "s")
        assert f"Open gate {gate}: approval 'boss': Pay a/b \\x1b[31m\\u202eé?" in (await cli("show", "s")).out
        await cli("answer", "s", gate, "deny", "--reason", "too much")
        await ticket.reply()
        await ref.submit({"do": "sleep", "value": 3600})
        await wait_of(runtime, "s")
        shown = (await cli("show", "s")).out
        assert re.search(r"TurnDone +refused: too much\n.*\nSleep 'nap', due at 2", shown, re.DOTALL)
        assert "waiting for sleep 'nap'; due at 2" in (await cli("sessions")).out


async def test_values_and_schedules_are_set_shown_and_removed(owner):  # noqa: F811
    async with owner(desk.rig) as (runtime, cli):
        await runtime.ref("s").set_values(old=1)
        assert (await cli("values", "s", '{"old": null, "stage": "\\u001b[2J\\u202e"}')).out == "Set.\n"
        assert (await cli("values", "s")).json == [{"stage": "\x1b[2J\u202e"}]
        for text in "null", "stage=paid":
            (await cli("values", "s", text)).complains("JSON", 2)
        (await cli("values", "s", '{"a": NaN}')).complains("cannot be stored")
        (await cli("values", "nobody", "{}")).complains("no session 'nobody'")

        daily = "schedule", "s", "daily", "Report.", "--cron", "0 9 * * *"
        (await cli(*daily)).complains("input hooks")
        (await cli(*daily, "--tz", "Mars")).complains("time zone")
        assert (await cli(*daily, "--tz", "Europe/Berlin", "--unscreened")).out == "Scheduled.\n"
        shown, listed = (await cli("show", "s")).out, (await cli("sessions")).out
        assert re.search(r"Schedule 'daily', due at .*'0 9 \* \* \*' in Europe/Berlin: Report.\nValue stage=", shown)
        assert re.search(r"waiting for schedule 'daily'; due at .*; stage=", listed)
        assert (shown + listed).replace("\n", "").isprintable()

        await runtime.read_outcome("s", (await runtime.ref("s").submit("fail")).id, wait=60)
        assert "1 failed turn: model_error" in (await cli("sessions")).out
        assert (await cli("unschedule", "s", "daily")).out == "Removed.\n"
        await runtime.ref("s").shutdown()
        assert (await cli("unschedule", "s", "daily")).out == "There is no schedule 'daily'.\n"


def test_a_piped_chat_shows_steps_asks_approvals_and_says_how_to_retry(spawn, looprig, tmp_path):
    lines = b'{"do": "approve"}\ny\n{"do": "approve"}\nn too much\n{"do": "sleep", "value": 0.01}\n{"do": "charge"}\n'
    done = spawn("chat", f"{OFFICE}:rig", "--store", tmp_path / "s.db", "--session", "a b").finish(lines)
    assert (done.status, done.out) == (1, '{"cents": 5}\nrefused: too much\n0.01\n')
    for words in "← step 'reserve' ok: 7", "→ sleep 'nap' until 2", "← approval 'boss' denied by chat":
        assert words in done.err
    assert "work asks for approval 'boss': Pay a/b \\x1b[31m\\u202eé? {\"cents\": 5}" in done.err
    assert re.search(r"To retry: looprig retry 'a b' \w+", done.err)
    [settle] = re.findall("looprig (complete .*) JSON", done.err)
    assert "waits in its inbox" in looprig(*shlex.split(settle), "12", "--store", tmp_path / "s.db").out


def test_a_piped_chat_asks_a_durable_tools_approval(spawn):
    done = spawn("chat", f"{OFFICE}:agent").finish(b"approve\ny\n")
    assert (done.status, done.out) == (0, 'got {"cents": 5}\n')
    assert "→ step 'reserve'" in done.err


def test_a_terminal_offers_no_always_and_does_not_read_json_as_markdown(terminal):  # noqa: F811
    chat = terminal(f"{OFFICE}:rig")
    chat.say('{"do": "approve"}\r', "Allow it? [y]es, [n]o [reason]:")
    chat.say("y\r", '{"cents": 5}\n>')
    chat.say('{"do": "echo", "value": ["*a*", "\\""]}\r', '\n["*a*", "\\""]\n>')
    chat.assert_obeyed_nobody()
    assert chat.leave() == 0
