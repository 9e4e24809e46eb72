"""Shared by the store tests."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap

import psycopg
import pytest
import trio

from looprig_trio.errors import StoreError
from looprig_trio.protocols import Summary

IDLE = Summary("idle", None, b"{}")
DUE = Summary("running", 0.0, b"{}")
LONG = 3600

_PROGRAM = """
import os, sys, trio
from looprig_trio.errors import *
from looprig_trio.protocols import Summary
from looprig_trio.stores._postgres import PostgresStore
from looprig_trio.stores._sqlite import SqliteStore

where = sys.argv[1]
store = (PostgresStore if where.startswith("postgresql:") else SqliteStore)(where)
DUE = Summary("running", 0.0, b"")

async def main():
{}

trio.run(main)
"""


@contextlib.asynccontextmanager
async def opened(store):
    await store.open()
    try:
        yield store
    finally:
        await store.close()


async def start(store, id="s", summary=IDLE):
    """The lease of a new session with one record."""
    lease = await store.acquire(id, "test", LONG)
    await store.append(lease, 0, [b"first"], summary)
    return lease


async def failure(call, *args):
    """The `StoreError` that a call raises. It must be one line."""
    with pytest.raises(StoreError) as caught, trio.fail_after(60):
        await call(*args)
    assert "\n" not in str(caught.value)
    return caught.value


async def until(condition):
    with trio.fail_after(60):
        while not await condition():  # noqa: ASYNC110
            await trio.sleep(0.02)


class Child(subprocess.Popen):
    """Another process, running `body` in Trio with an unopened `store`."""

    def __init__(self, where, body):
        program = _PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))
        command = [sys.executable, "-u", "-c", program, str(where)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    def hear(self):
        return self.stdout.readline().strip()

    def go(self):
        print(file=self.stdin, flush=True)

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def unprivileged(directory):
    """File permissions do not bind root, so root hands `directory` to another user and becomes that user."""
    if os.geteuid() != 0:
        yield
        return
    for path in (directory, *directory.iterdir()):
        os.chown(path, 65534, -1)
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


@contextlib.contextmanager
def write_locked(path):
    """Another connection holds the SQLite file's write lock."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def run_sql(where, *statements):
    """The rows of the last statement, run by another client of a SQLite file or a PostgreSQL URL."""
    if isinstance(where, str):
        db = psycopg.connect(where, autocommit=True)
    else:
        db = sqlite3.connect(where, isolation_level=None, timeout=60)
    with contextlib.closing(db):
        for statement in statements:
            cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []
