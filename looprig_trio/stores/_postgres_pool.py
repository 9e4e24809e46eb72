"""The threads that talk to PostgreSQL, each with one connection that it replaces when it breaks or hangs."""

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
from . import _postgres_tables as tables
from ._detail import Detail
from ._jobs import PATIENCE, Select, TryAgain, Verdict, Writes, commit_group, locked
from ._workers import Call, Workers

with needs_extra("postgres"):
    import psycopg

RECHECK_SECONDS = 1.0
"""For how long a host that could write is taken to be the primary still."""

_STATEMENT_WAIT = 3.5
_SLOWEST_BYTES_A_SECOND = 2 * 2**20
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
    allowance = _STATEMENT_WAIT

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
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class _Worker:
    """One thread, which serves a queue of writes or of queries on its own connection."""

    def __init__(self, server: Server, queue: Workers[Any]) -> None:
        self._server, self._queue = server, queue
        self._db: Connection | None = None

    def serve(self, handle: Callable[[list[Call[Any]]], None]) -> None:
        try:
            while self._queue.wait():
                # Calls stay queued until there is a connection, so one that times out was certainly not sent.
                if self._connect() and (calls := self._queue.take()):
                    handle(calls)
                    self._queue.finish(calls)
        finally:
            self._disconnect()

    def commit(self, calls: list[Call[Writes]]) -> None:
        commit_group(calls, self._apply, functools.partial(self._server.explain, writing=True), _is_separable)
        for call in calls:
            if call.result == [Verdict("busy")]:
                call.result = TryAgain(StoreError(locked(self._server.name, call.job[0].session_id), passing=True))

    def answer(self, calls: list[Call[Select]]) -> None:
        for call in calls:
            sql, params, search = call.job
            try:
                call.result = self._execute(_with_placeholders(sql) if params else sql, params, search=search)
            except Exception as error:
                call.result = self._server.explain(error, writing=False)

    def _apply(self, writes: Writes) -> list[Verdict]:
        # Inserts and posts can wait for each other. All machines make them in one order, so they cannot deadlock.
        order = sorted(range(len(writes)), key=lambda index: writes[index].session_id)
        rows, payload = tables.arguments([writes[index] for index in order])
        [(answers,)] = self._execute(tables.COMMIT, (rows, payload), len(payload))
        return [Verdict(*answer.split(" ", 1)) for _, answer in sorted(zip(order, answers, strict=True))]

    def _execute(self, sql: str, params: Any, size: int = 0, *, search: bool = False) -> list[Any]:
        if self._db is None:
            raise ConnectionError("the connection was lost")
        self._db.allowance = _STATEMENT_WAIT + size / _SLOWEST_BYTES_A_SECOND
        try:
            return self._db.search(sql, params) if search else self._db.fetch(sql, params)
        except Exception as error:
            if not _is_separable(error):
                self._disconnect()
            raise

    def _connect(self) -> bool:
        with contextlib.suppress(psycopg.Error, OSError):
            if self._db is not None and not self._db.is_stale() and not self._server.has_left(self._db):
                return True
        self._disconnect()
        try:
            self._db = self._server.connect(self._queue.closed.is_set)
        except Exception as error:
            # In a failover the old primary may shut everyone out, while a standby shows that the login is right.
            if _WRONG_LOGIN.search(str(error)) and _REFUSED_AS_READ_ONLY not in str(error):
                advice = "check the user, the password and the database in its URL"
                self._queue.refuse(functools.partial(self._server.error, advice, error))
            advice = _NO_PRIMARY if self._server.follows_primary else _UNREACHABLE
            unreachable = functools.partial(self._server.error, advice, error, passing=True)
            self._queue.refuse(unreachable, stuck_for=PATIENCE)
            self._queue.closed.wait(_RECONNECT_WAIT)
            return False
        return True

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def serve_writes(server: Server, queue: Workers[Writes]) -> None:
    worker = _Worker(server, queue)
    worker.serve(worker.commit)


def serve_queries(server: Server, queue: Workers[Select]) -> None:
    worker = _Worker(server, queue)
    worker.serve(worker.answer)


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


def _is_separable(error: Exception) -> bool:
    """Return whether one call's data may be to blame, not the connection, the server or the user's rights."""
    return not _is_cut_off(error) and not _sqlstate(error).startswith(("25", "40", "42", "55"))
