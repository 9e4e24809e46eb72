import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def path():
    """For a SQLite file, in a directory that any user can reach, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory).resolve() / "sessions.db"
