"""A pytest plugin: a throwaway PostgreSQL server for the test run, and a fresh database for each test."""

import contextlib
import itertools
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def _find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: float(p.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    return Path(initdb).resolve().parent if initdb else None


def _free_port():
    """Below the range that the kernel hands out, so that no other test takes it while the server restarts."""
    for port in random.SystemRandom().sample(range(15_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


class PostgresServer:
    """On a loopback port. `postgres` needs no password, and other users do."""

    def __init__(self, binaries, directory, settings=""):
        self._binaries, self._directory = binaries, directory
        self._data = directory / "data"
        self._names = (f"test_{number}" for number in itertools.count())
        self._account = {}
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        self.port = _free_port()
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        with (self._data / "postgresql.conf").open("a") as file:
            file.write(f"port={self.port}\nlisten_addresses='127.0.0.1'\nunix_socket_directories=''\n{settings}")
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

    @contextlib.contextmanager
    def pooled(self, url):
        """The URL of the same database through a PgBouncer in transaction mode, which lasts for the block."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            pytest.skip("pgbouncer is not installed")
        port, settings = _free_port(), self._directory / "pgbouncer.ini"
        name = url.rpartition("/")[2]
        settings.write_text(
            f"[databases]\n{name} = host=127.0.0.1 port={self.port} user=postgres\n[pgbouncer]\n"
            f"listen_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_type=any\n"
            "pool_mode=transaction\ndefault_pool_size=2\nserver_round_robin=1\n"
        )
        settings.chmod(0o644)
        with subprocess.Popen([program, "-q", settings], **self._account) as pooler:
            try:
                _wait_for_port(port)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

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


def _wait_for_port(port):
    for _ in range(1200):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise AssertionError(f"nothing listens on port {port}")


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
        # Each xdist worker has a server. No test cuts the power, so a crashed one loses nothing for want of fsync.
        settings = "fsync=off\nautovacuum=off\nshared_buffers=32MB\n"
        server = PostgresServer(binaries, Path(directory), settings)
        server.start()
        try:
            yield server
        finally:
            server.stop("immediate")


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.database() as url:
        yield url
