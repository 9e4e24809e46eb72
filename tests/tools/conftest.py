import subprocess

import pytest


@pytest.fixture
def alive():
    """Whether a process runs. An orphan that has been killed stays a zombie until init gets round to it."""

    def alive(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(int(pid))], capture_output=True, text=True).stdout
        return state.strip()[:1] not in ("", "Z")

    return alive
