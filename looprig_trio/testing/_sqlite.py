"""The user's SQLite connections in a run: a wait for a lock is on the run's clock, and a crash rolls back."""

import sqlite3
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from ._patching import Patch, Run, for_real, here
from ._tasks import Kind, job_of, name_of
from ._threads import attempt_for


class Connections:
    """Those of one run, with their `cursors`. `calls` counts those that have ended, and so may have freed a lock."""

    def __init__(self) -> None:
        self.cursors: dict[sqlite3.Connection, weakref.WeakSet[sqlite3.Cursor]] = {}
        self.calls = 0
        self._last_commit: object = None

    def committed(self, run: Run) -> None:
        if here.thread is None and (task := run.stepping) is not None and job_of(task) and run.options.max_faults:
            if self._last_commit == (task, run.batches):
                run.could_not_try(f"a crash between two commits of {name_of(task)} that have no await between them")
            self._last_commit = task, run.batches


def _use_sqlite(run: Run, method: Any, owner: Any, /, *args: Any, **options: Any) -> Any:
    connection = owner.connection if isinstance(owner, sqlite3.Cursor) else owner
    cursors = run.sqlite.cursors.setdefault(connection, weakref.WeakSet())
    run.holdings.hold_in_this_thread(connection, partial(_roll_back, connection, cursors))
    was_open, changes = connection.in_transaction, connection.total_changes
    if len(run.sqlite.cursors) == 1 or "busy_timeout" in str(args[:1]).lower():
        with for_real():  # a connection's methods call those of a cursor
            result = method(owner, *args, **options)
    else:
        result = _wait_out_busy(run, connection, method, owner, *args, **options)
    run.sqlite.calls += 1
    if not connection.in_transaction and (was_open or connection.total_changes > changes):
        run.sqlite.committed(run)
    if isinstance(result, sqlite3.Cursor):
        cursors.add(result)
    return result


def _wait_out_busy(run: Run, connection: sqlite3.Connection, method: Any, *args: Any, **options: Any) -> Any:
    """Call `method`, and wait for a lock on the run's clock. In real time, its holder could not move meanwhile."""
    if method.__name__ == "executemany":  # an attempt would use up an iterator
        args = (*args[:2], *map(list, args[2:]))
    results: list[Any] = []
    calls = 0

    def attempt() -> bool:
        nonlocal calls
        with for_real():
            sqlite3.Cursor(connection).execute("pragma busy_timeout = 0")
            try:
                results.append(method(*args, **options))
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or run.current_time() >= deadline:
                    raise
            finally:
                sqlite3.Cursor(connection).execute(f"pragma busy_timeout = {milliseconds}")
        calls = run.sqlite.calls
        return bool(results)

    with for_real():
        [milliseconds] = sqlite3.Cursor(connection).execute("pragma busy_timeout").fetchone()
    deadline = run.current_time() + milliseconds / 1000
    while not results:  # until the last attempt raises
        attempt_for(run, milliseconds / 1000, attempt, lambda: run.sqlite.calls != calls, Kind.FAULT)
    return results[0]


def _leave_sqlite(run: Run, leave: Any, connection: sqlite3.Connection, *error: object) -> Any:
    if error[0] is None and connection.in_transaction:
        try:
            connection.commit()  # here, since `__exit__` would not wait for a lock, and rolls back
        except BaseException:
            connection.rollback()
            raise
    return _free_sqlite(run, leave, connection, *error)


def _free_sqlite(run: Run, method: Any, *args: Any) -> Any:
    run.sqlite.calls += 1
    return method(*args)


def _roll_back(connection: sqlite3.Connection, cursors: Iterable[sqlite3.Cursor]) -> None:
    with suppress(sqlite3.Error):  # it may be closed
        for cursor in list(cursors):  # one with rows left holds a lock too
            if cursor.description is not None:
                with suppress(sqlite3.ProgrammingError):
                    cursor.execute("")
        connection.rollback()


_STATEMENTS = "execute", "executemany", "executescript"

PATCHES = [
    *(Patch(sqlite3.Cursor, name, _use_sqlite) for name in _STATEMENTS),
    *(Patch(sqlite3.Connection, name, _use_sqlite) for name in (*_STATEMENTS, "commit")),
    *(Patch(sqlite3.Connection, name, _free_sqlite) for name in ("rollback", "close")),
    Patch(sqlite3.Connection, "__exit__", _leave_sqlite),
]
