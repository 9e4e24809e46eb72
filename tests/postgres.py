"""A pytest plugin: a throwaway PostgreSQL server for the test run, and a fresh database for each test."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


def _find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    return Path(initdb).resolve().parent if initdb else None


class PostgresServer:
    """On a loopback port. `postgres` needs no password, and other users do."""

    def __init__(self, binaries, directory):
        self._binaries, self._directory = binaries, directory
        self._data = directory / "data"
        self._names = (f"test_{number}" for number in itertools.count())
        self._account = {}
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(f"port={self.port}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\n")
        (self._data / "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )

    def url(self, database, login="postgres"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        import psycopg

        return psycopg.connect(self.url(database), autocommit=True)

    @contextlib.contextmanager
    def database(self, options=""):
        """The URL of a database that lasts for the block."""
        name = next(self._names)
        with self.connect() as admin:
            admin.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield self.url(name)
        finally:
            self.start()
            with self.connect() as admin:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def start(self):
        """Blocks until it takes connections."""
        if not self._is_running():
            self._run("pg_ctl", "start", "-w", "-l", self._directory / "log")

    def stop(self, mode="fast"):
        """The mode `immediate` is a crash."""
        if self._is_running():
            self._run("pg_ctl", "stop", "-w", "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    @contextlib.contextmanager
    def frozen(self):
        """For the block, connections stay open and new ones queue, but nothing is answered."""
        postmaster = int((self._data / "postmaster.pid").read_text().split()[0])
        try:
            with self.connect() as admin:
                clients = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
                pids = [pid for (pid,) in admin.execute(f"SELECT pid FROM pg_stat_activity WHERE {clients}")]
                _signal([postmaster, *pids], signal.SIGSTOP)
            yield
        finally:
            _signal([postmaster, *pids], signal.SIGCONT)

    def _is_running(self):
        return (self._data / "postmaster.pid").exists()

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._binaries / program, "-D", self._data, *arguments],
            cwd=self._directory,
            env={"LC_ALL": "C", "PATH": os.environ["PATH"]},
            capture_output=True,
            text=True,
            timeout=120,
            **self._account,
        )
        log = self._directory / "log"
        assert done.returncode == 0, f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}"


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture(scope="session")
def postgres_server():
    binaries = _find_binaries()
    if binaries is None:
        problem = "no PostgreSQL server is installed: initdb is not on PATH or under /usr/lib/postgresql"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)
    # Not under tmp_path, which the server's user may not be able to reach.
    with tempfile.TemporaryDirectory(prefix="looprig-postgres-") as directory:
        server = PostgresServer(binaries, Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop("immediate")


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.database() as url:
        yield url
