"""The numbered migrations that make the SQLite tables. docs/stores.md shows the tables that they lead to."""

import hashlib
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from . import _migrations as shared
from ._migrations import Transaction
from ._sqlite_tables import GET_BLOB, HAS_TABLES, READ


def migrate(db: sqlite3.Connection) -> int:
    """Run the migrations that are due, inside a transaction that has the write lock. Returns the version found."""
    db.create_function("sha256", 1, lambda data: None if data is None else hashlib.sha256(data).digest())
    found: int = db.execute(shared.READ_VERSION).fetchall()[0][0] if db.execute(HAS_TABLES).fetchall() else 0
    shared.run_migrations(_Transaction(db), found, [_1_journals, _2_inboxes_and_entries])
    return found


class _Transaction:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def run(self, sql: str, **params: Any) -> list[Any]:
        return self._db.execute(sql, params).fetchall()

    def run_many(self, sql: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self._db.executemany(sql, rows)


def _1_journals(db: Transaction) -> None:
    for statement in (
        "CREATE TABLE looprig_schema (version INTEGER NOT NULL)",
        "INSERT INTO looprig_schema VALUES (0)",
        """CREATE TABLE looprig_sessions (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE,
            epoch INTEGER NOT NULL DEFAULT 0, holder TEXT, expires REAL, process INTEGER, claim INTEGER,
            tip INTEGER NOT NULL DEFAULT 0, state TEXT, due REAL, updated_at REAL, details BLOB)""",
        "CREATE INDEX looprig_sessions_state ON looprig_sessions (state, id)",
        "CREATE INDEX looprig_sessions_due ON looprig_sessions (id) WHERE due IS NOT NULL",
        # A record's key is its session's number * 2**32 + its position. That keeps a journal together with no index.
        "CREATE TABLE looprig_records (key INTEGER PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE looprig_blobs (
            session INTEGER NOT NULL, digest TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session, digest))""",
    ):
        db.run(statement)


def _2_inboxes_and_entries(db: Transaction) -> None:
    # 0.2.0 made the first three tables, and left the version at 1. The large column of each is last, so that the
    # others are read without it. AUTOINCREMENT, since a position in an inbox is never reused.
    for statement in (
        """CREATE TABLE IF NOT EXISTS looprig_inbox (
            place INTEGER PRIMARY KEY AUTOINCREMENT, session_id TEXT NOT NULL, journal BLOB NOT NULL,
            command_id TEXT NOT NULL, posted_at REAL NOT NULL, command BLOB NOT NULL)""",
        "CREATE INDEX IF NOT EXISTS looprig_inbox_session ON looprig_inbox (session_id)",
        """CREATE TABLE IF NOT EXISTS looprig_snapshots (
            session_id TEXT PRIMARY KEY, journal BLOB NOT NULL, at_seq INTEGER NOT NULL, snapshot BLOB NOT NULL)""",
        """CREATE TABLE IF NOT EXISTS looprig_setbacks (
            session_id TEXT PRIMARY KEY, journal BLOB NOT NULL, at_tip INTEGER NOT NULL,
            retry_at REAL NOT NULL, failures INTEGER NOT NULL, reason BLOB NOT NULL)""",
        """CREATE TABLE looprig_entries (
            place INTEGER PRIMARY KEY, session_id TEXT NOT NULL, key TEXT NOT NULL, tag TEXT, data BLOB NOT NULL,
            UNIQUE (session_id, key))""",
        "CREATE INDEX looprig_entries_tag ON looprig_entries (tag, session_id) WHERE tag IS NOT NULL",
        "ALTER TABLE looprig_sessions ADD COLUMN rig TEXT",
        *shared.SESSION_INDEXES,
    ):
        db.run(statement)
    shared.shut_out_running_workers(db)
    first_record = """
        SELECT CAST(data AS BLOB) FROM looprig_sessions JOIN looprig_records ON key = (number << 32) + 1
        WHERE id = kept.session_id"""
    shared.drop_journal_digests(db, first_record)
    shared.copy_waits_to_entries(db, READ, GET_BLOB)
