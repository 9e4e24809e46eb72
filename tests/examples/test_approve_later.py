import subprocess
import sys
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from support import journal

EXAMPLE = Path(__file__).parents[2] / "examples" / "approve_later.py"


def run(directory, *arguments):
    return subprocess.run(
        [sys.executable, EXAMPLE, *arguments], cwd=directory, capture_output=True, text=True, timeout=120
    )


def test_with_no_arguments_it_shows_both_runs_and_leaves_nothing(tmp_path):
    done = run(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    first, second = done.stdout.split("Second process")
    assert "waiting for approval: edit_file" in first
    assert "has: debug = true" in first
    assert "Debugging is off.\n  settings.toml has: debug = false" in second
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("decision", "contrary", "debug", "said"),
    [("approve", "deny", "false", "Debugging is off."), ("deny", "approve", "true", "Decided on the command line.")],
)
def test_a_later_process_decides_once(tmp_path, decision, contrary, debug, said):
    settings = tmp_path / "project" / "settings.toml"
    assert "waiting for approval" in run(tmp_path, "propose", ".").stdout
    assert settings.read_text() == "debug = true\n"
    for action in decision, contrary:
        done = run(tmp_path, action, ".")
        assert (done.returncode, done.stderr, said in done.stdout) == (0, "", True)
        assert settings.read_text() == f"debug = {debug}\n"
    events = trio.run(journal, tmp_path / "sessions.db", "settings")
    assert [(e.decision, e.by) for e in events if isinstance(e, lr.event.GateResolved)] == [(decision, "operator")]
    assert sum(isinstance(e, lr.event.ToolCallStarted) for e in events) == (decision == "approve")


def test_approving_before_proposing_says_what_to_do(tmp_path):
    done = run(tmp_path, "approve", ".")
    assert (done.returncode, "run propose first" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
