"""Sessions in one SQLite file: a thread that commits writes in groups, and a thread that reads."""

import contextlib
import functools
import math
import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InvalidArgumentError, StoreError
from . import _sqlite_migrations as migrations
from . import _sqlite_tables as tables
from ._calls import Call
from ._database import DatabaseStore
from ._detail import Detail
from ._jobs import PATIENCE, Select, TryAgain, Verdict, Writes, settle_group, writes_of
from ._presence import Presence, is_present
from ._workers import Workers

_BUSY_WAIT = 0.02
_MIGRATION_WAIT = 60.0
_STEPS_BETWEEN_LOOKS = 1_000_000
_ERASE_TRIES = 5
_ERASE_AGAIN_AFTER = 2.0
_FULL = "free some disk space, or check the disk and the limits on file size"
_READ_ONLY = "it is read-only; give this user write access to the file and its directory"
_NO_DATABASE = "it is not a SQLite database; check the path"
_CANNOT_OPEN = "check the permissions of the file and its directory, and the limit on open files"
_ADVICE = {
    sqlite3.SQLITE_BUSY: "another process keeps it locked; resume or end that process",
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_NOTADB: _NO_DATABASE,
    sqlite3.SQLITE_CORRUPT: "it is damaged; restore it from a backup",
    sqlite3.SQLITE_CANTOPEN: _CANNOT_OPEN,
}

# The last connection to close removes the -wal and -shm files. Of two that close at once, neither does.
_closing = threading.Lock()
# Closing any descriptor of a file drops this process's locks on it. So nobody connects while one is being created.
_creating = threading.Lock()


class SqliteStore(DatabaseStore):
    """Sessions in the SQLite file at `path`, which the processes of one machine may share.

    With `create=False`, a file that is missing, is not yet a store or needs a migration is an error.
    """

    _READ, _GET_BLOB, _LIVE, _HAS_TABLES = tables.READ, tables.GET_BLOB, tables.LIVE, tables.HAS_TABLES
    _DIALECT, _GIVEN_IDS, _ENTRIES = tables.DIALECT, tables.GIVEN_IDS, tables.ENTRIES

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        path = os.fsdecode(path)
        if path in ("", ":memory:") or "\0" in path:
            raise InvalidArgumentError(f"{path!r} names no file: pass a file's path, or MemoryStore()")
        self._file = _File(os.path.realpath(os.path.expanduser(path)), create)
        super().__init__(self._file.name, self._file.path, create=create)

    @property
    def path(self) -> str:
        """The file's absolute path, with links resolved."""
        return self._file.path

    def __repr__(self) -> str:
        return f"SqliteStore({self._file.path!r})"

    async def find_damage(self) -> str | None:
        """Return the first thing that is wrong with the file, apart from its sessions. It reads every page."""
        rows = await self._select(tables.DAMAGE, bulk=True)
        return rows[0][0] if rows else None

    def _start(self) -> tuple[Workers[Writes], Workers[Select]]:
        return Workers(self._name, _Writer(self._file).serve), Workers(self._name, _Reader(self._file).serve)

    def _migrate(self, given_up: threading.Event) -> int:
        return _Migrator(self._file).migrate(given_up)


class _File:
    """The database file: how to connect to it, and how to word its failures."""

    name = "the SQLite store"

    def __init__(self, path: str, create: bool) -> None:
        self.path, self.create = path, create

    def connect(self, options: str, *, create: bool = False) -> sqlite3.Connection:
        path = Path(self.path)
        if not path.parent.is_dir():
            raise self.error("its directory does not exist; create it, or check the path")
        with _creating, contextlib.suppress(FileExistsError):
            if create:  # SQLite would let all users read it. It gives the -wal and -shm files this one's mode
                path.touch(0o600, exist_ok=False)
        if not path.exists():
            raise self.error("there is no such file; check the path")
        if path.stat().st_size == 1 or not path.is_file():  # SQLite would overwrite a file of one byte
            raise self.error(_NO_DATABASE)
        return sqlite3.connect(f"{path.as_uri()}?{options}", timeout=_BUSY_WAIT, isolation_level=None, uri=True)

    def is_read_only(self) -> bool:
        paths = (self.path, os.path.dirname(self.path))
        return os.path.exists(self.path) and not all(os.access(p, os.W_OK, effective_ids=True) for p in paths)

    def error(self, problem: str, cause: Exception | None = None, *, uncertain: bool = False) -> StoreError:
        passing = cause is not None and _is_busy(cause)
        detail = Detail(self.path, cause or "")
        detail.__cause__ = cause
        return StoreError(f"cannot use {self.name}: {problem}", detail, uncertain=uncertain, passing=passing)

    def explain(self, error: Exception, *, uncertain: bool = False) -> StoreError:
        if isinstance(error, StoreError):
            return StoreError(str(error), error.cause, uncertain=error.uncertain, passing=error.passing)
        advice = _ADVICE.get(_code(error) & 0xFF, "check the file and its directory")
        kind = getattr(error, "sqlite_errorname", type(error).__name__)
        return self.error(
            f"{_CANNOT_OPEN if isinstance(error, PermissionError) else advice} ({kind})", error, uncertain=uncertain
        )

    def result_of(self, error: Exception) -> Exception:
        """Return the result of a call that failed: a `StoreError`, or `TryAgain` if the file was locked."""
        return TryAgain(self.explain(error)) if _is_busy(error) else self.explain(error)


class _Connected:
    """A thread's connection, made on first use."""

    def __init__(self, file: _File) -> None:
        self._file = file
        self._db: sqlite3.Connection | None = None

    def _begin(self) -> sqlite3.Connection:
        db = self._db or self._connect_to_write()
        if not db.in_transaction:
            db.execute("BEGIN IMMEDIATE")
        return db

    def _connect_to_write(self) -> sqlite3.Connection:
        if self._file.is_read_only():
            raise self._file.error(_READ_ONLY)
        self._db = db = self._file.connect("mode=rw")
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # macOS does not sync the drive otherwise
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
            db.execute("PRAGMA wal_autocheckpoint = 200")  # reuses the log sooner: syncing a file that grows is slower
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("PRAGMA secure_delete = ON")  # overwrites what is deleted with zeros
        except Exception:
            self._disconnect()
            raise
        return db

    def _disconnect(self) -> None:
        if self._db is not None:
            with _closing:
                self._db.close()
            self._db = None


class _Migrator(_Connected):
    """The thread that runs the migrations."""

    def migrate(self, given_up: threading.Event) -> int:
        if self._file.is_read_only():
            raise self._file.error(
                "it is read-only, and its tables are out of date; run `looprig migrate` as its owner"
            )
        try:
            db = self._wait_for_lock(given_up)
            db.set_progress_handler(given_up.is_set, _STEPS_BETWEEN_LOOKS)
            found = migrations.migrate(db)
            db.commit()
            return found
        except (sqlite3.Error, OSError) as error:
            raise self._file.explain(error) from error
        finally:
            self._disconnect()

    def _wait_for_lock(self, given_up: threading.Event) -> sqlite3.Connection:
        """Begin a transaction. Whoever has the write lock may be migrating, so this waits longer than a write does."""
        deadline = time.monotonic() + _MIGRATION_WAIT
        while True:
            try:
                return self._begin()
            except sqlite3.Error as error:
                if not _is_busy(error) or time.monotonic() > deadline or given_up.wait(_BUSY_WAIT):
                    raise


class _Writer(_Connected):
    """The thread that commits writes."""

    def __init__(self, file: _File) -> None:
        super().__init__(file)
        self._presence = Presence(file.path)
        self._erase_log_at = math.inf

    def serve(self, queue: Workers[Writes]) -> None:
        try:
            while queue.wait():
                self._serve_group(queue)
        finally:
            self._presence.withdraw()
            self._disconnect()

    def _serve_group(self, queue: Workers[Writes]) -> None:
        # Calls stay queued until the lock is ours, so that a caller who gives up has written nothing.
        try:
            db = self._begin()
        except Exception as error:
            patience = PATIENCE if _is_busy(error) else 0
            queue.refuse(functools.partial(self._file.explain, error), stuck_for=patience)
            queue.closed.wait(0.001)  # SQLite reports some conflicts without waiting
            return
        if calls := queue.take():
            self._commit_group(calls)
            if time.monotonic() >= self._erase_log_at:
                self._erase_log(db)
            queue.finish(calls)
        else:
            db.rollback()

    def _commit_group(self, calls: Sequence[Call[Writes]]) -> None:
        groups = [calls]
        while groups:
            outcome: list[Verdict] | Exception
            try:
                outcome = self._commit(writes_of(groups[-1]))
            except Exception as error:
                outcome = error
            groups += settle_group(groups.pop(), outcome, self._file.result_of, _is_separable)

    def _erase_log(self, db: sqlite3.Connection) -> None:
        """Empty the log, which has old copies of deleted pages. If a reader prevents that, a later write does it."""
        tries = _ERASE_TRIES if self._erase_log_at == 0 else 1
        self._erase_log_at = time.monotonic() + _ERASE_AGAIN_AFTER
        for _ in range(tries):
            with contextlib.suppress(sqlite3.Error):
                [(blocked, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                if not blocked:
                    self._erase_log_at = math.inf
                    return

    def _commit(self, writes: Writes) -> list[Verdict]:
        db = self._begin()  # the lock is ours already, unless the group was split
        try:
            group = tables.Group(db, self._presence.announce, functools.partial(is_present, self._file.path))
            verdicts = group.apply(writes)
            try:
                db.commit()
            except sqlite3.Error as error:
                if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
                    raise
                # The whole commit may be in the log, as when only its sync failed.
                raise self._file.explain(error, uncertain=True) from error
        except Exception:
            db.rollback()
            raise
        if group.erased:
            self._erase_log_at = 0
        return verdicts


class _Reader(_Connected):
    """The thread that answers queries."""

    def __init__(self, file: _File) -> None:
        super().__init__(file)
        self._is_present = functools.cache(functools.partial(is_present, file.path))

    def serve(self, queue: Workers[Select]) -> None:
        try:
            while queue.wait():
                for call in (calls := queue.take()):
                    try:
                        call.result = self._answer(call.job)
                    except Exception as error:
                        call.result = self._file.result_of(error)
                queue.finish(calls)
        finally:
            self._disconnect()

    def _answer(self, query: Select) -> list[Any]:
        if self._db is None:
            if self._file.is_read_only():
                return self._fetch_read_only(query)
            self._db = self._connect("mode=rw", create=self._file.create)
        return self._fetch(self._db, query)

    def _connect(self, options: str, *, create: bool = False) -> sqlite3.Connection:
        db = self._file.connect(options, create=create)
        db.create_function("is_present", 1, self._is_present)
        return db

    def _fetch_read_only(self, query: Select) -> list[Any]:
        # With no log beside the file, SQLite would try to create one, and could not remove it. As `immutable`
        # it needs none, but takes no lock either: so the answer counts only if the file has not changed.
        path = self._file.path
        before = os.stat(path).st_mtime_ns
        options = "mode=ro" if os.path.exists(f"{path}-wal") else "mode=ro&immutable=1"
        try:
            with contextlib.closing(self._connect(options)) as db:
                return self._fetch(db, query)
        finally:
            if os.stat(path).st_mtime_ns != before:
                raise BlockingIOError("it changed during the read")

    def _fetch(self, db: sqlite3.Connection, query: Select) -> list[Any]:
        self._is_present.cache_clear()
        return db.execute(query.sql, {**query.params, "now": time.time()}).fetchall()


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _is_busy(error: Exception) -> bool:
    return _code(error) & 0xFF == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError)


def _is_separable(error: Exception) -> bool:
    return not isinstance(error, StoreError) and not _is_busy(error)
