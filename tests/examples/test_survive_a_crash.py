import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "survive_a_crash.py"


def test_each_customer_is_charged_once_across_a_kill(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    before, after = done.stdout.split("kill -9")
    assert "charging Ben" in before
    assert "charging Ben" not in after
    assert "has an unknown outcome, so the agent asks the bank" in after
    assert "The bank's own record: Ada, Ben, Cho, Dev\n" in after
    assert list(tmp_path.iterdir()) == []
