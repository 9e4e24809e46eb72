"""Connections to PostgreSQL, which are replaced when they break or hang, and the threads that read through them."""

import contextlib
import functools
import math
import os
import re
import select
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from .._base.extras import needs_extra
from ..errors import InvalidArgumentError, StoreError
from . import _postgres_migrations as migrations
from ._calls import CallQueue
from ._detail import Detail
from ._jobs import PATIENCE, Select, TryAgain
from ._workers import Workers

with needs_extra("postgres"):
    import psycopg

RECHECK_SECONDS = 1.0
"""For how long a host that could write is taken to be the primary still."""

STATEMENT_WAIT = 3.5
"""The seconds of silence after which a statement is given up."""

_RECONNECT_WAIT = 0.1
_DEFAULTS = {"connect_timeout": 2, "fallback_application_name": "looprig-trio"}
# Every statement has an index. A plan made while the tables were small must not scan them once they are large.
_SETTINGS = """
    SET lock_timeout = '1s'; SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# For one search, as they would lead other statements astray. `_search.py` says why it needs them.
_SEARCH_SETTINGS = b"""
    SELECT set_config('enable_sort', 'off', true), set_config('enable_incremental_sort', 'off', true),
        set_config('enable_bitmapscan', 'off', true), set_config('enable_seqscan', 'off', true),
        set_config('jit', 'off', true)"""
# A failure to connect has no SQLSTATE. One that this misses is reported too, after the usual wait.
_WRONG_LOGIN = re.compile("authentication failed|no password supplied|does not exist|pg_hba.conf")
_REFUSED_AS_READ_ONLY = "session is read-only"  # libpq's words for a host that took the login, and cannot write
_READ_ONLY = "25006"
_ADVICE = {
    _READ_ONLY: "it is read-only; connect to the primary",
    "3F000": "create the schema that search_path names",
    "42501": "grant this user the rights to read and change the rows of the looprig_ tables",
    "53100": "free some disk space on the server",
    "55P03": "another client holds a lock on its tables; end that client's transaction",
}
_CONFLICTS = ("55P03", "40P01", "40001")
_PASSING = (_READ_ONLY, "53200", "53300")  # a standby that is not promoted yet; out of memory, or of connections
_MAY_NOT_MIGRATE = "this user may not make or change its tables; run `looprig migrate` as one who may"
_UNREACHABLE = "check that the server is up and can be reached"
_NO_PRIMARY = "none of its hosts can write; check that the primary is up and can be reached"


class Server:
    """A PostgreSQL server to connect to: one host, or the primary of several. `address` names it, with no password."""

    name = "the PostgreSQL store"

    def __init__(self, url: str) -> None:
        self._params: dict[str, Any] = _DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, database = (self._params.get(key, "") for key in ("host", "port", "dbname"))
        self.address = f"{host}{port and ':'}{port}/{database}"
        self.follows_primary = _wanted_session(self._params) == "read-write"
        if self.follows_primary:
            self._params["target_session_attrs"] = "read-write"
        self._demoted_at = -math.inf  # when a connection last found that its host had turned read-only

    def connect(self, is_closed: Callable[[], bool]) -> "Connection":
        began = time.monotonic()
        db = Connection.connect(autocommit=True, **self._params)
        db.is_closed, db.checked_at = is_closed, began
        try:
            # A pooler makes up the process id that it gives its clients.
            db.is_pooled = db.execute("SELECT pg_backend_pid()").fetchall() != [(db.info.backend_pid,)]
            if db.is_pooled:
                db.prepare_threshold = None
            else:
                db.execute(_SETTINGS)
        except Exception:
            db.close()
            raise
        return db

    def can_trust(self, db: "Connection") -> bool:
        """Return whether an idle connection may be used without asking `has_left`, which can block."""
        is_checked = db.checked_at > self._demoted_at and time.monotonic() - db.checked_at < RECHECK_SECONDS
        return (is_checked or not self.follows_primary) and not db.is_stale()

    def has_left(self, db: "Connection") -> bool:
        """Return whether the primary may no longer be where this connection leads, so that it has to be replaced.

        A demoted host can keep its connections, and would give old rows and no notifications without any error.
        """
        if not self.follows_primary:
            return False
        if db.checked_at <= self._demoted_at:
            return True
        if (now := time.monotonic()) - db.checked_at >= RECHECK_SECONDS:
            if db.execute("SHOW transaction_read_only", prepare=False).fetchall() == [("on",)]:
                self._demoted_at = time.monotonic()
                return True
            db.checked_at = now
        return False

    def error(self, advice: str, error: Exception, *, uncertain: bool = False, passing: bool = False) -> StoreError:
        kind = f"SQLSTATE {state}" if (state := _sqlstate(error)) else type(error).__name__
        detail = Detail(self.address, error)  # not psycopg's error itself, which keeps the connection's parameters
        return StoreError(f"cannot use {self.name}: {advice} ({kind})", detail, uncertain=uncertain, passing=passing)

    def explain(self, error: Exception, *, writing: bool) -> Exception:
        """Return the result of a call whose statement failed: a `StoreError`, or `TryAgain`."""
        state = _sqlstate(error)
        if _is_cut_off(error):
            return TryAgain(self.error(_UNREACHABLE, error, uncertain=writing, passing=True))
        advice = _ADVICE.get(state, "it refused the request; see the server's log")
        if state == _READ_ONLY and self.follows_primary:
            self._demoted_at = time.monotonic()  # so that no reader misses what is next written on the new primary
            return TryAgain(self.error(_NO_PRIMARY, error, passing=True))
        if state in _CONFLICTS:
            return TryAgain(self.error(advice, error, passing=True))
        return self.error(advice, error, passing=state in _PASSING)


def _wanted_session(params: Mapping[str, Any]) -> str:
    """Return the `target_session_attrs` that the user chose, or else `read-write` if there are several hosts."""

    def setting(key: str, variable: str) -> str:
        return str(params.get(key, os.environ.get(variable, "")))

    if chosen := setting("target_session_attrs", "PGTARGETSESSIONATTRS"):
        return chosen
    if setting("service", "PGSERVICE"):  # its file may hold the user's choice, and only libpq reads that
        return ""
    return "read-write" if "," in setting("host", "PGHOST") + setting("hostaddr", "PGHOSTADDR") else ""


def _parse(url: str) -> dict[str, Any]:
    # libpq's messages quote the URL. After a stray @ or / it takes a part of the password for the host.
    try:
        if re.fullmatch(r"postgres(ql)?://([^@/]*@)?[^@?]*(\?.*)?", url):
            return psycopg.conninfo.conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        pass
    raise InvalidArgumentError(
        "the PostgreSQL URL is not valid: write postgresql://user:password@host:port/database, "
        "percent-encode any special characters, and use only libpq's options after a ?"
    )


class Connection(psycopg.Connection[Any]):
    """A connection that gives up on a statement when that takes too long, or when the store closes."""

    is_closed: Callable[[], bool]
    is_pooled: bool
    """Whether it goes through a pooler. A statement must then leave nothing behind on the server's connection."""
    checked_at: float
    """When its host was last known to be of the kind that is wanted."""
    allowance = STATEMENT_WAIT

    def __del__(self, _: object = None) -> None:
        """Give no warning. One that an abandoned thread has made is closed as it is freed."""

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._bounded(gen), *args, **kwargs)

    def _bounded(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        # psycopg resumes the generator ten times a second, even while the socket is silent.
        deadline = time.monotonic() + self.allowance
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                if ready:  # a large answer is still coming, or a large statement is still going
                    deadline = time.monotonic() + self.allowance
                elif time.monotonic() > deadline or self.is_closed():
                    raise TimeoutError("the server does not answer")
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value

    def fetch(self, sql: str, params: Any) -> list[Any]:
        cursor = self.execute(sql.encode(), params or None, binary=bool(params))
        return cursor.fetchall() if cursor.rownumber is not None else []

    def search(self, sql: str, params: Any) -> list[Any]:
        """Fetch with the settings of a search. A pipeline is one round trip and one transaction, as a pooler needs."""
        if not psycopg.Pipeline.is_supported():  # libpq before 14
            return self.fetch(sql, params)
        with self.pipeline():
            self.execute(_SEARCH_SETTINGS)
            cursor = self.execute(sql.encode(), params or None, binary=True)
        return cursor.fetchall()

    def is_stale(self) -> bool:
        """Return whether the server has closed this idle connection, which is all that it could have sent."""
        if self.closed:
            return True
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


def connection_for(server: Server, queue: CallQueue[Any], db: Connection | None) -> Connection | None:
    """Return `db` if it is fit to serve a queue, or else a new one. With none, refuse the calls that cannot wait."""
    if db is not None:
        with contextlib.suppress(psycopg.Error, OSError):
            if not db.is_stale() and not server.has_left(db):
                return db
        db.close()
    try:
        return server.connect(queue.closed.is_set)
    except Exception as error:
        # In a failover the old primary may shut everyone out, while a standby shows that the login is right.
        if _WRONG_LOGIN.search(str(error)) and _REFUSED_AS_READ_ONLY not in str(error):
            advice = "check the user, the password and the database in its URL"
            queue.refuse(functools.partial(server.error, advice, error))
        advice = _NO_PRIMARY if server.follows_primary else _UNREACHABLE
        queue.refuse(functools.partial(server.error, advice, error, passing=True), stuck_for=PATIENCE)
    queue.closed.wait(_RECONNECT_WAIT)
    return None


def serve_queries(server: Server, queue: Workers[Select]) -> None:
    """Answer a queue's queries in this thread, on a connection of its own."""
    db = None
    try:
        while queue.wait():
            if (db := connection_for(server, queue, db)) is not None and (calls := queue.take()):
                for call in calls:
                    call.result = _answer(server, db, call.job)
                queue.finish(calls)
    finally:
        if db is not None:
            db.close()


def _answer(server: Server, db: Connection, query: Select) -> list[Any] | Exception:
    sql, params, search = query
    try:
        return (db.search if search else db.fetch)(_with_placeholders(sql) if params else sql, params)
    except Exception as error:
        if not is_separable(error):
            db.close()
        return server.explain(error, writing=False)


class _Transaction:
    def __init__(self, db: Connection) -> None:
        self._db = db

    def run(self, sql: str, **params: Any) -> list[Any]:
        return self._db.fetch(_with_placeholders(sql) if params else sql, params)

    def run_many(self, sql: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self._db.cursor().executemany(_with_placeholders(sql).encode(), rows)


def migrate(server: Server, given_up: threading.Event) -> int:
    """Run the migrations that are due, on a connection of their own, and return the version found."""
    try:
        with contextlib.closing(server.connect(given_up.is_set)) as db:
            db.allowance = migrations.LONGEST
            db.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            found = migrations.migrate(_Transaction(db))
            db.execute("COMMIT")
            return found
    except (psycopg.Error, OSError) as error:
        denied = _sqlstate(error) == "42501"
        failure = server.error(_MAY_NOT_MIGRATE, error) if denied else server.explain(error, writing=False)
    raise failure  # out here, so that it does not lead to psycopg's error


def _with_placeholders(sql: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", sql)


def _sqlstate(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""


def _is_cut_off(error: Exception) -> bool:
    """Return whether the statement was stopped from outside, perhaps after its commit."""
    if state := _sqlstate(error):
        return state.startswith(("08", "57"))
    return isinstance(error, psycopg.OperationalError | OSError)


def is_separable(error: Exception) -> bool:
    """Return whether one call's data may be to blame, not the connection, the server or the user's rights."""
    return not _is_cut_off(error) and not _sqlstate(error).startswith(("25", "40", "42", "55"))
