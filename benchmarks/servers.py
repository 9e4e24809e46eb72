"""A throwaway PostgreSQL server on a loopback port. It is the tests' own, but with synchronous commits."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from bench import RunFailedError
from workloads import check

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


@contextmanager
def throwaway_postgres(settings=""):
    from postgres import PostgresServer, _find_binaries

    if (binaries := _find_binaries()) is None:
        raise RunFailedError("no PostgreSQL server is installed: initdb is not on PATH or under /usr/lib/postgresql")
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(binaries, Path(directory), settings)
        server.start()
        try:
            with server.connect() as db:
                for setting in ("fsync", "synchronous_commit"):
                    check(setting, db.execute(f"SHOW {setting}").fetchone()[0], "on")
            yield server
        finally:
            server.stop("immediate")
