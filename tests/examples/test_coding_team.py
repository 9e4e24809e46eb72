import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_team.py"


def test_a_failed_change_is_rewound_and_the_next_passes(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.sub(r"(?<=heckpoint )\d+", "N", done.stdout).splitlines() == [
        "Attempt 1 fails: 10% off 1000 is 900, not 990",
        "  files: check.py notes/discounts.md prices.py",
        "  total: return sum(cents) - percent_off",
        "Rewound to checkpoint N. Checkpoint N still has the attempt.",
        "  files: check.py prices.py",
        "  total: return sum(cents)",
        "Attempt 2 passes the check",
        "  files: check.py prices.py",
        "  total: return sum(cents) * (100 - percent_off) // 100",
    ]
    assert list(tmp_path.iterdir()) == []
