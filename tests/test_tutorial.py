"""Follows docs/tutorial.md as a reader does, in one real shell.

A `python` block is saved under the name in its first line, and a `diff` block edits agent.py. Each command of a
`console` block has to print what the page shows, where `...` stands for anything.
"""

import doctest
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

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
    return "".join(line for line in lines if "Killed" not in line)


def run(shell, command, shown):
    if command.endswith("&"):
        print(command, file=shell.stdin, flush=True)
        printed = [shell.stdout.readline() for _ in shown]
    else:
        print(f"{command}\necho {END}", file=shell.stdin, flush=True)
        printed = list(iter(shell.stdout.readline, END))
    want, got = without_kills(shown), without_kills(printed)
    assert doctest.OutputChecker().check_output(want, got, doctest.ELLIPSIS), f"$ {command}\n{got}"


def edit(path, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
    assert path.read_text().count(old) == 1, old
    path.write_text(path.read_text().replace(old, new))


def test_each_step_prints_what_the_page_shows(tmp_path):
    with open_shell(tmp_path) as shell:
        for language, text in FENCE.findall(PAGE.read_text()):
            if language == "python":
                (tmp_path / text.partition("\n")[0].removeprefix("# ")).write_text(text)
            elif language == "diff":
                edit(tmp_path / "agent.py", text)
            elif language == "console":
                for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                    command, *shown = step.splitlines(keepends=True)
                    run(shell, command.strip(), shown)

    payments = sorted(path.read_text() for path in (tmp_path / "payments").iterdir())
    assert payments == [f"order {order}\n" for order in range(17, 23)]
    assert "Refund order 22" in (tmp_path / "ada.html").read_text()
