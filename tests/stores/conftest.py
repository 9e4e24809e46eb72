import tempfile
from pathlib import Path

import pytest

from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore


@pytest.fixture
def path():
    """For a SQLite file, in a directory that any user can reach, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory).resolve() / "sessions.db"


@pytest.fixture(params=["path", "postgres_url"])
def where(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def store(where):
    return PostgresStore(where) if isinstance(where, str) else SqliteStore(where)
