"""Follows docs/tutorial.md as a reader does, in one real shell.

A `python` block is saved under the name in its first line, and a `diff` block edits agent.py. Each command of a
`console` block has to print what the page shows, where `...` stands for anything. What the reader does in the
console's page is done here by the requests that the page sends.
"""

import doctest
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

import pytest

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
END = "the command has ended\n"


@contextmanager
def open_shell(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "COV_"))}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the reader has none
    env["CI"] = ""  # or pytest would print each failure twice
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash"], cwd=folder, env=env, text=True, start_new_session=True, **pipes) as shell:
        try:
            yield shell
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # with a replica that a failure has left in the background


def without_kills(lines):
    """Each shell reports a kill in its own words, and in its own time."""
    return "".join(line for line in lines if "Killed" not in line and "Terminated" not in line)


def run(shell, command, shown):
    if command.endswith("&"):
        print(command, file=shell.stdin, flush=True)
        printed = [shell.stdout.readline() for _ in shown]
    else:
        print(f"{command}\necho {END}", file=shell.stdin, flush=True)
        printed = list(iter(shell.stdout.readline, END))
    want, got = without_kills(shown), without_kills(printed)
    assert doctest.OutputChecker().check_output(want, got, doctest.ELLIPSIS), f"$ {command}\n{got}"
    return got


def edit(path, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
    assert path.read_text().count(old) == 1, old
    path.write_text(path.read_text().replace(old, new))


def save(folder, code):
    (folder / code.partition("\n")[0].removeprefix("# ")).write_text(code)


def use_the_console(announcement):
    port, token = re.search(r":(\d+)/console#token=(\S+)", announcement).groups()

    def request(method, path, body=None):
        with closing(HTTPConnection("127.0.0.1", int(port), timeout=30)) as connection:
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {token}"})
            return connection.getresponse().read().decode()

    def listed(query=""):
        return json.loads(request("GET", f"/console/sessions?{query}"))["sessions"]

    assert "<title>looprig console</title>" in request("GET", "/console")
    assert [session["id"] for session in listed()] == ["ada", "return-23"]

    [[trouble]] = (session["trouble"] for session in listed("has_trouble=true"))
    assert (trouble["kind"], trouble["name"]) == ("unknown_outcome", "refund")
    assert "no_owner" in request("POST", f"/sessions/ada/trouble/{quote(trouble['id'])}/dismiss")

    [[gate]] = (session["gates"] for session in listed("has_gates=true"))
    assert "no_owner" in request("POST", f"/sessions/ada/gates/{quote(gate['id'])}", {"decision": "approve"})


def test_each_step_prints_what_the_page_shows(tmp_path):
    with open_shell(tmp_path) as shell:
        for language, text in FENCE.findall(PAGE.read_text()):
            if language == "python":
                save(tmp_path, text)
            elif language == "diff":
                edit(tmp_path / "agent.py", text)
            elif language == "console":
                for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                    command, *shown = step.splitlines(keepends=True)
                    printed = run(shell, command.strip(), shown)
                    if command.startswith("looprig console"):
                        use_the_console(printed)
        run(shell, "looprig sessions --store desk.db --has-trouble --json", [])

    payments = sorted(path.read_text() for path in (tmp_path / "payments").iterdir())
    assert payments == [f"order {order}\n" for order in range(17, 25)]
    assert "Refund order 24" in (tmp_path / "ada.html").read_text()


@pytest.fixture
def desk(tmp_path):
    """A folder with the page's files as they stand in part 3, where a refund needs approval."""
    (folder := tmp_path / "desk").mkdir()
    blocks = FENCE.findall(PAGE.read_text())
    for language, text in blocks:
        if language == "python":
            save(folder, text)
    edit(folder / "agent.py", next(text for language, text in blocks if language == "diff"))
    return folder


def expect(shell, command, shown):
    run(shell, command, shown.splitlines(keepends=True))


SAY, APPROVE, DENY, RESUME = (f"python desk.py ada {verb}" for verb in ("say 'Refund 2'", "approve", "deny", "resume"))
ASK = "python desk.py ada say 'Refund 1'"
ASKS_1, ASKS_2 = (f"approve or deny: refund {{'order': {order}}}\n" for order in (1, 2))
PAID = "bank: paid order 1, for desk.py\ntool: ok\nagent: Refunded.\n"
DENIED = "tool: denied\nagent: I made no refund.\n"
UNKNOWN = "...taken over...is unknown\ntool: unknown\nagent: I cannot tell...bank.\n"
ANSWER_FIRST = "a call is waiting: approve or deny it first\n"
NO_GATE = {APPROVE: "nothing to approve\n", DENY: "nothing to deny\n"}
RESUME_FIRST = {verb: f"{said.strip()}, but a turn is unfinished: resume it\n" for verb, said in NO_GATE.items()}
AT_REST = {SAY: ASKS_2, **NO_GATE, RESUME: "nothing to resume\n"}
GATE_ID = '$(looprig sessions --json | python -c \'import json; print(json.loads(input())["gates"][0]["id"])\')'

STATES = {  # the commands that lead to each, and what each verb then prints
    "no session": ([], AT_REST),
    "answered": ([ASK, APPROVE], AT_REST),
    "at a gate": ([ASK], {SAY: ANSWER_FIRST, APPROVE: PAID, DENY: DENIED, RESUME: ASKS_1}),
    "killed": ([ASK, f"CRASH=1 {APPROVE}"], {SAY: UNKNOWN + ASKS_2, **RESUME_FIRST, RESUME: UNKNOWN}),
    "approved in the inbox": (
        [ASK, f"looprig answer ada {GATE_ID} approve"],
        {SAY: ANSWER_FIRST, APPROVE: PAID, DENY: "...error: ...\n", RESUME: PAID},
    ),
    "stopped in the inbox": (
        [ASK, "looprig interrupt ada"],
        {SAY: ANSWER_FIRST, APPROVE: "error: ...\n", DENY: "error: ...\n", RESUME: "tool: not_started\ninterrupted\n"},
    ),
}


@pytest.mark.parametrize("state", STATES)
def test_each_verb_of_the_desk_in_each_state(desk, state):
    commands, verbs = STATES[state]
    with open_shell(desk) as shell:
        for command in ["export LOOPRIG_STORE=desk.db", *commands]:
            expect(shell, command, "...")
    for number, (command, shown) in enumerate(verbs.items()):
        with open_shell(shutil.copytree(desk, desk.with_name(f"copy{number}"))) as shell:
            assert "Traceback" not in run(shell, command, [shown])


def test_each_verb_of_the_desk_while_a_replica_owns_the_session(desk):
    with open_shell(desk) as shell:
        expect(shell, "python replica.py &", "replica.py owns the session\n")
        for command in RESUME, APPROVE, DENY, SAY:
            expect(shell, command, AT_REST[command])
        for command, shown in (SAY, ANSWER_FIRST), (RESUME, ASKS_2), (DENY, DENIED):
            expect(shell, command, shown)


def test_the_desk_finishes_the_turn_if_the_replica_dies_while_it_waits(desk):
    with open_shell(desk) as shell:
        expect(shell, "CRASH=1 python replica.py &", "replica.py owns the session\n")
        expect(shell, ASK, ASKS_1)
        expect(shell, APPROVE, f"bank: paid order 1, for replica.py\n{UNKNOWN}")


@pytest.mark.parametrize(
    "arguments", ["", "ada", "ada refund", "ada say", "ada say ' '", "ada say Refund 1", "ada approve 1", "'' resume"]
)
def test_the_desk_refuses_wrong_arguments_in_one_line(desk, arguments):
    with open_shell(desk) as shell:
        message, _ = run(shell, f"python desk.py {arguments}; echo status $?", ["...\nstatus 1\n"]).splitlines()
    assert message.startswith("error: " if arguments == "'' resume" else "usage: desk.py CUSTOMER")


def test_the_desk_answers_text_that_names_no_order(desk):
    with open_shell(desk) as shell:
        expect(shell, "python desk.py ada say Hello", "tool: error\nagent: I made no refund.\n")


def test_the_desk_sends_nothing_to_the_session_of_another_rig(desk):
    with open_shell(desk) as shell:
        expect(shell, "python returns.py", "...workflow: Refunded...")
        expect(shell, "python desk.py return-23 say 5", "return-23 is a session of another rig, returns\n")
        expect(shell, "looprig sessions --store desk.db --json", '..."has_mail": false...')
