"""The threads that talk to PostgreSQL, each with one connection that it replaces when it breaks or hangs."""

import functools
import re
import select
import time
from collections.abc import Callable, Generator
from typing import Any

from .._base.extras import needs_extra
from ..errors import InvalidArgumentError, StoreError
from . import _postgres_tables as tables
from ._database import Query, Verdict, Writes, commit_group
from ._workers import Call, Workers, finish

with needs_extra("postgres"):
    import psycopg

_STATEMENT_WAIT = 3.5
_RECONNECT_WAIT = 0.1
_DEFAULTS = {"connect_timeout": 2, "fallback_application_name": "looprig-trio"}
# Every statement has an index. A plan made while the tables were small must not scan them once they are large.
_SETTINGS = """
    SET lock_timeout = '1s'; SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# A failure to connect has no SQLSTATE. One that this misses is reported too, after the usual wait.
_WRONG_LOGIN = re.compile("authentication failed|no password supplied|does not exist|pg_hba.conf")
_ADVICE = {
    "25006": "it is read-only; connect to the primary",
    "3F000": "create the schema that search_path names",
    "42501": "grant this user the rights to the looprig_ tables, or to create them",
    "53100": "free some disk space on the server",
    "55P03": "another client holds a lock on its tables; end that client's transaction",
}
UNREACHABLE = "check that the server is up and can be reached"


class Server:
    """An address, parsed. `name` has no password in it."""

    def __init__(self, url: str) -> None:
        self._params: dict[str, Any] = _DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, database = (self._params.get(key, "") for key in ("host", "port", "dbname"))
        self.address = f"{host}{port and ':'}{port}/{database}"
        self.name = f"the PostgreSQL store {self.address!r}"
        self.trouble: Exception | None = None
        """Why the latest attempt to connect failed."""

    def connect(self, is_closed: Callable[[], bool]) -> "_Connection":
        db = _Connection.connect(autocommit=True, **self._params)
        db.is_closed = is_closed
        try:
            db.execute(_SETTINGS)
        except Exception:
            db.close()
            raise
        return db

    def error(self, advice: str, detail: object, *, uncertain: bool = False) -> StoreError:
        # No cause: psycopg's errors keep the connection's parameters.
        detail = str(detail).partition("\n")[0]
        return StoreError(f"cannot use {self.name}: {advice} ({detail})", uncertain=uncertain)


class Setback(Exception):
    """An attempt failed, and another may not."""

    def __init__(self, error: StoreError) -> None:
        self.error = error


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


class _Connection(psycopg.Connection[Any]):
    """Gives up on a statement that takes too long, or when the store closes."""

    is_closed: Callable[[], bool]

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._bounded(gen), *args, **kwargs)

    def _bounded(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        # psycopg resumes the generator ten times a second, even while the socket is silent.
        deadline = time.monotonic() + _STATEMENT_WAIT
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                if not ready and (time.monotonic() > deadline or self.is_closed()):
                    raise TimeoutError("the server does not answer")
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value

    def is_stale(self) -> bool:
        """An idle connection is sent nothing but the news of its end."""
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class _Worker:
    def __init__(self, server: Server, queue: Workers[Any]) -> None:
        self._server, self._queue = server, queue
        self._db: _Connection | None = None

    def serve(self, handle: Callable[[list[Call[Any]]], None]) -> None:
        try:
            while self._queue.wait():
                # Calls stay queued until there is a connection, so one that times out was certainly not sent.
                if self._connect() and (calls := self._queue.take()):
                    handle(calls)
                    finish(calls)
        finally:
            self._disconnect()

    def commit(self, calls: list[Call[Writes]]) -> None:
        commit_group(calls, self._apply, functools.partial(self._explain, writing=True), _is_separable)

    def answer(self, calls: list[Call[Query]]) -> None:
        for call in calls:
            sql, params = call.job
            try:
                call.result = self._execute(re.sub(r":(\w+)", r"%(\1)s", sql) if params else sql, params)
            except Exception as error:
                call.result = self._explain(error, writing=False)

    def _apply(self, writes: Writes) -> list[Verdict]:
        # Inserts can wait for each other. All machines make them in one order, so they cannot deadlock.
        order = sorted(range(len(writes)), key=lambda index: writes[index].session_id)
        [(answers,)] = self._execute(tables.WRITE, tables.arguments([writes[index] for index in order]))
        return [Verdict(*answer.split(" ", 1)) for _, answer in sorted(zip(order, answers, strict=True))]

    def _execute(self, sql: str, params: Any) -> list[Any]:
        if self._db is None:
            raise ConnectionError("the connection was lost")
        try:
            cursor = self._db.execute(sql.encode(), params or None, binary=bool(params))
            return cursor.fetchall() if cursor.rownumber is not None else []
        except Exception as error:
            if not _is_separable(error):
                self._disconnect()
            raise

    def _explain(self, error: Exception, *, writing: bool) -> Exception:
        state = _sqlstate(error)
        if _is_cut_off(error):
            return Setback(self._server.error(UNREACHABLE, error, uncertain=writing))
        failure = self._server.error(_ADVICE.get(state, "it refused the request; see the server's log"), error)
        return Setback(failure) if state in ("55P03", "40P01") else failure

    def _connect(self) -> bool:
        if self._db is not None and not self._db.is_stale():
            return True
        self._disconnect()
        try:
            self._db = self._server.connect(self._queue.closed.is_set)
        except Exception as error:
            self._server.trouble = error
            if _WRONG_LOGIN.search(str(error)):
                advice = "check the user, the password and the database in its URL"
                self._queue.refuse(functools.partial(self._server.error, advice, error))
            self._queue.closed.wait(_RECONNECT_WAIT)
            return False
        self._server.trouble = None
        return True

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def serve_writes(server: Server, queue: Workers[Writes]) -> None:
    worker = _Worker(server, queue)
    worker.serve(worker.commit)


def serve_queries(server: Server, queue: Workers[Query]) -> None:
    worker = _Worker(server, queue)
    worker.serve(worker.answer)


def _sqlstate(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""


def _is_cut_off(error: Exception) -> bool:
    """Whether the statement was stopped from outside, perhaps after its commit."""
    if state := _sqlstate(error):
        return state.startswith(("08", "57"))
    return isinstance(error, psycopg.OperationalError | OSError)


def _is_separable(error: Exception) -> bool:
    """Whether one call's data may be to blame, not the connection, the server or the user's rights."""
    return not _is_cut_off(error) and not _sqlstate(error).startswith(("25", "40", "42", "55"))
