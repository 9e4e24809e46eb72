import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_replicas.py"


def test_the_owner_answers_for_both_and_the_other_carries_on_after_a_kill(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "A is asked, and hears: Hello. This is replica A.",
        "B is asked, and hears: Hello. This is replica A.",
        "B sees that ship {'item': 'lamp'} waits for approval",
        "kill -9 of A, the owner",
        "B approves, and hears: Replica B shipped the lamp.",
        "Later, with nobody asking: Has it arrived? This is replica B.",
    ]
    [warning] = done.stderr.splitlines()
    assert "taken over" in warning
    assert list(tmp_path.iterdir()) == []
