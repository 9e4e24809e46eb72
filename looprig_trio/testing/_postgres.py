"""The user's blocking connections to PostgreSQL in a run: their timing is listed as real, and a crash rolls back.

The sockets of psycopg and psycopg2 are libpq's, so the replacements for Python's sockets do not see them.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ._patching import Patch, Run
from ._real import inode_of_socket

_IN_A_QUERY = 1  # libpq's PQTRANS_ACTIVE
_UNLOCK = "select pg_advisory_unlock_all()"


def _hold(run: Run, connection: Any) -> None:
    """Have the end of the calling process free the connection's locks. It stays open, since a pool may outlive that."""

    def free() -> None:
        with suppress(connection.Error):
            if connection.closed:
                return
            if connection.info.transaction_status == _IN_A_QUERY:  # a thread is blocked in it
                run.holdings.hang_up(*key)
            elif hasattr(connection, "pgconn"):  # psycopg refuses `rollback()` inside a transaction's block
                connection.pgconn.exec_(f"rollback; {_UNLOCK}".encode())
            else:
                connection.rollback()
                connection.cursor().execute(_UNLOCK)
                connection.rollback()

    run.real.note_sockets()
    with suppress(connection.Error):  # it is closed, and the call will say so
        key = connection.fileno(), inode_of_socket(connection.fileno())
        run.holdings.hold(key, free)


def _connect(run: Run, connect: Any, *args: Any, **options: Any) -> Any:
    result = connect(*args, **options)
    _hold(run, args[0] if result is None else result)  # `connect` may be the connection's `__init__`
    return result


def _use(run: Run, method: Any, owner: Any, /, *args: Any, **options: Any) -> Any:
    _hold(run, owner.connection)
    return method(owner, *args, **options)


def patches() -> Iterator[Patch]:
    """Those for the drivers that have been imported."""
    if psycopg := sys.modules.get("psycopg"):
        yield from (Patch(psycopg.Connection, "__init__", _connect), Patch(psycopg.Connection, "wait", _use))
    if psycopg2 := sys.modules.get("psycopg2"):
        yield Patch(psycopg2, "_connect", _connect)
        yield from (Patch(psycopg2.extensions.cursor, name, _use) for name in ("execute", "executemany"))
