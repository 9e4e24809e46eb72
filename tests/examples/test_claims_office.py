import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "claims_office.py"


def test_a_claim_is_paid_once_across_a_kill_and_a_deploy(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "20 agents have read the invoices. {'stage': 'approval'}" in done.stdout
    assert "the outcome of the step 'transfer' is unknown" in done.stdout
    assert """{"paid": 45000, "reference": "TX-1"} {'stage': 'paid'}""" in done.stdout
    assert "The world's own record: reserve 45000, transfer 45000, screened Ada\n" in done.stdout
    assert list(tmp_path.iterdir()) == []
