"""The queries of the SQLite tables, and how a group of writes changes them.

Python gives up the GIL at each statement and each row fetched, and may wait 5 ms to get it back. So a group
takes a handful of statements, however large it is: load its sessions, decide here, and store what changed.
"""

import functools
import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import attrs

from ..protocols._store import Entry
from ._bounds import PIECE_BYTES, PIECE_ROWS, inbox_has_room
from ._jobs import DELETING, TABLES_BY_SESSION_ID, Verdict, Write, Writes
from ._search import Dialect

HAS_TABLES = "SELECT 1 FROM sqlite_master WHERE name = 'looprig_schema'"
DIALECT = Dialect("IN ({})", "= {}", "INDEXED BY {}", "INDEXED BY sqlite_autoindex_looprig_sessions_1")
GIVEN_IDS = "SELECT value FROM json_each(:ids)"
ENTRIES = """
    SELECT json_group_array(json_array(place, key, tag, hex(data)))
    FROM looprig_entries INDEXED BY sqlite_autoindex_looprig_entries_1 WHERE session_id = id"""
READ = """
    SELECT key - (number << 32), CAST(data AS BLOB) FROM looprig_sessions JOIN looprig_records
    ON key > (number << 32) + min(:after, 0xFFFFFFFF) AND key < (number + 1) << 32
    WHERE id = :id ORDER BY key LIMIT :limit"""
GET_BLOB = """
    SELECT CAST(data AS BLOB) FROM looprig_sessions JOIN looprig_blobs ON session = number
    WHERE id = :id AND digest = :digest"""
DAMAGE = f"""
    SELECT quick_check FROM pragma_quick_check WHERE quick_check != 'ok' UNION ALL
    SELECT 'it has records that belong to no session' FROM looprig_records
    WHERE key >> 32 NOT IN (SELECT number FROM looprig_sessions WHERE tip > 0 OR state = '{DELETING}') LIMIT 1"""
LIVE = "holder IS NOT NULL AND expires > :now AND is_present(process)"

_LOAD = """
    SELECT json_group_array(
        json_array(id, number, epoch, holder, expires, process, nonce, tip, state, quote(due), rig))
    FROM (VALUES {}) CROSS JOIN looprig_sessions ON id = column1"""
_ADD_SESSIONS = "INSERT OR IGNORE INTO looprig_sessions (id) VALUES {}"
_ADD_RECORDS = "INSERT INTO looprig_records VALUES {}"
_ADD_BLOBS = "INSERT OR IGNORE INTO looprig_blobs VALUES {}"
_PUT_ENTRIES = """
    INSERT INTO looprig_entries (session_id, key, tag, data) VALUES {}
    ON CONFLICT (session_id, key) DO UPDATE SET tag = excluded.tag, data = excluded.data"""
_REMOVE_ENTRIES = """
    DELETE FROM looprig_entries WHERE place IN (
        SELECT place FROM (VALUES {}) CROSS JOIN looprig_entries ON session_id = column1 AND key = column2)"""
_MOVE_TIP = """
    UPDATE looprig_sessions SET tip = tip + ?, updated_at = ?, details = ?
    WHERE id = ? AND epoch = ? AND holder = ? AND tip = ? AND rig IS ? RETURNING number, state, due"""
_SET_STATE_AND_DUE = "UPDATE looprig_sessions SET state = ?, due = ? WHERE number = ?"
_IS_CURRENT = """
    kept.id = json_extract(lease.value, '$[0]') AND epoch = json_extract(lease.value, '$[1]')
    AND holder = json_extract(lease.value, '$[2]')"""
_RENEW = f"""
    UPDATE looprig_sessions SET expires = ?, process = ? WHERE number IN (
        SELECT number FROM json_each(?) AS lease CROSS JOIN looprig_sessions AS kept ON {_IS_CURRENT})"""
_FIND_LOST = f"""
    SELECT json_group_object(CAST(key AS TEXT), 'lost') FROM json_each(?) AS lease
    WHERE NOT EXISTS (SELECT 1 FROM looprig_sessions AS kept WHERE {_IS_CURRENT})"""
_MEASURE_INBOX = """
    SELECT count(*), total(length(command)), max(CASE WHEN command_id = ? THEN place END)
    FROM looprig_inbox WHERE session_id = ?"""
_MARK_DELETED = f"""
    UPDATE looprig_sessions SET id = ?, state = '{DELETING}', tip = 0, holder = NULL, due = NULL, rig = NULL,
        details = NULL
    WHERE number = ?"""
_FIND_DELETED = f"SELECT number FROM looprig_sessions WHERE id = ? AND state = '{DELETING}' AND tip = 0"
_ROWS_OF_SESSION = {
    "looprig_records": "key > :number << 32 AND key < (:number + 1) << 32",
    "looprig_blobs": "session = :number",
}
_DELETE_PIECE = f"""
    DELETE FROM {{table}} WHERE rowid IN (
        SELECT row FROM (
            SELECT row, sum(size) OVER (ORDER BY row) - size AS bytes_before
            FROM (SELECT rowid AS row, length(data) AS size FROM {{table}} WHERE {{rows}} LIMIT {PIECE_ROWS})
        ) WHERE bytes_before < {PIECE_BYTES})"""


def _update(*columns: str) -> str:
    """Sets those columns of many sessions. An upsert needs no temporary table, as UPDATE FROM does."""
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return f"""INSERT INTO looprig_sessions (number, id, {", ".join(columns)}) VALUES {{}}
        ON CONFLICT (number) DO UPDATE SET {changes}"""


_SET_LEASES = _update("epoch", "holder", "expires", "process", "nonce")
_SET_TIPS = _update("tip", "updated_at", "details")
# Setting an indexed column writes its index's page even if the value is the same, so these are apart.
_SET_STATES = _update("state")
_SET_DUES = _update("due")
_SET_RIGS = _update("rig")

_OK, _LOST = Verdict("ok"), Verdict("lost")
_MAX_ROWS = 256


def _from_literal(text: str) -> float | None:
    """Read a float that SQLite has given by `quote`, since its JSON would round it."""
    return None if text == "NULL" else float(text)


@attrs.define(on_setattr=attrs.setters.NO_OP)
class _Session:
    id: str
    number: int
    epoch: int
    holder: str | None
    expires: float
    process: int
    nonce: int
    tip: int
    state: str | None
    due: float | None = attrs.field(converter=_from_literal)
    rig: str | None


class Group:
    """One group of writes, applied inside a transaction that holds the write lock."""

    def __init__(self, db: sqlite3.Connection, announce: Callable[[], int], is_present: Callable[[int], bool]) -> None:
        self._db, self._announce, self._is_present = db, announce, is_present
        self._now = time.time()
        self.erased = False
        """Whether the last of a deleted session's data was removed."""
        self._sessions: dict[str, _Session] = {}
        self._changes: defaultdict[str, dict[Any, tuple[Any, ...]]] = defaultdict(dict)
        self._entries: dict[tuple[str, str], Entry | None] = {}  # by session and key

    def apply(self, writes: Writes) -> list[Verdict]:
        if len(writes) == 1 and writes[0].kind == "append" and self._append_alone(writes[0]):
            return [_OK]
        # Renewals go straight to the table, so they come before the load, whose copy would undo them.
        renewals = [self._renew(write) if write.kind == "renew" else None for write in writes]
        self._load(writes)
        verdicts = [renewal or self._apply(write) for write, renewal in zip(writes, renewals, strict=True)]
        self._flush()
        return verdicts

    def _append_alone(self, write: Write) -> bool:
        """Apply the commonest group, with one statement to check the lease and move the tip. Returns whether it did."""
        summary, fence = write.summary, (write.session_id, write.epoch, write.holder, write.position, write.summary.rig)
        moved = self._db.execute(_MOVE_TIP, (len(write.data), self._now, summary.details, *fence)).fetchall()
        for number, state, due in moved:
            self._execute(_ADD_RECORDS, list(enumerate(write.data, (number << 32) + write.position + 1)))
            if (state, due) != (summary.state, summary.due):
                self._db.execute(_SET_STATE_AND_DUE, (summary.state, summary.due, number))
            if summary.changes:
                self._change_entries(write)
                self._flush()
        return bool(moved)

    def _renew(self, write: Write) -> Verdict:
        leases = json.dumps([(each.session_id, each.epoch, each.holder) for each in write.leases], ensure_ascii=False)
        renewed = self._db.execute(_RENEW, (self._expiry(write.ttl), self._announce(), leases)).rowcount
        [(lost,)] = self._db.execute(_FIND_LOST, (leases,)) if renewed < len(write.leases) else [("{}",)]
        return Verdict("ok", lost)

    def _apply(self, write: Write) -> Verdict:
        match write.kind:
            case "acquire":
                return self._acquire(write)
            case "post":
                return self._post(write)
            case "note":
                return self._note(write)
            case "purge":
                return self._purge(write.session_id)
        return self._change(write)

    def _load(self, writes: Writes) -> None:
        self._execute(_ADD_SESSIONS, [(w.session_id,) for w in writes if w.kind == "acquire"])
        for (found,) in self._execute(_LOAD, [(w.session_id,) for w in writes]):
            self._sessions.update((row[0], _Session(*row)) for row in json.loads(found))

    def _acquire(self, write: Write) -> Verdict:
        if write.session_id not in self._sessions:  # deleted earlier in this group
            self._load([write])
        session = self._sessions[write.session_id]
        was_released = session.holder is None and session.epoch > 0
        if session.holder is None or session.nonce != write.nonce:
            if session.holder is not None and session.expires > self._now and self._is_present(session.process):
                return Verdict("held", session.holder)
            session.epoch, session.holder, session.nonce = session.epoch + 1, write.holder, write.nonce
        session.expires, session.process = self._expiry(write.ttl), self._announce()
        self._store_lease(session)
        return Verdict("after_release" if was_released else "ok", session.epoch)

    def _change(self, write: Write) -> Verdict:
        session = self._sessions.get(write.session_id)
        if session is None or session.epoch != write.epoch or session.holder != write.holder:
            return _LOST
        match write.kind:
            case "append":
                if write.position != session.tip:
                    return Verdict("misplaced", session.tip)
                self._append(session, write)
            case "release":
                session.holder = None
                self._store_lease(session)
            case "put_blobs":
                for digest, data in zip(write.digests, write.data, strict=True):
                    row = (session.number, digest, data)
                    self._changes[_ADD_BLOBS].setdefault(row[:2], row)
            case "delete":
                return self._delete(session)
            case "clear_inbox":
                clear = "DELETE FROM looprig_inbox WHERE session_id = ? AND place <= ?"
                self._db.execute(clear, (session.id, write.position))
            case "put_snapshot":
                if not 0 < write.position <= session.tip:
                    return Verdict("misplaced", session.tip)
                snapshot = (session.id, write.position, write.data[0])
                self._db.execute("REPLACE INTO looprig_snapshots VALUES (?, ?, ?)", snapshot)
        return _OK

    def _append(self, session: _Session, write: Write) -> None:
        summary = write.summary
        for key, record in enumerate(write.data, (session.number << 32) + session.tip + 1):
            self._changes[_ADD_RECORDS][key] = (key, record)
        session.tip += len(write.data)
        self._set(_SET_TIPS, session, session.tip, self._now, summary.details)
        if summary.state != session.state:
            session.state = summary.state
            self._set(_SET_STATES, session, summary.state)
        if summary.due != session.due:
            session.due = summary.due
            self._set(_SET_DUES, session, summary.due)
        if summary.rig != session.rig:
            session.rig = summary.rig
            self._set(_SET_RIGS, session, summary.rig)
        self._change_entries(write)

    def _change_entries(self, write: Write) -> None:
        for key, entry in write.summary.changes.items():
            self._entries[write.session_id, key] = entry

    def _expiry(self, ttl: float) -> float:
        return min(self._now + ttl, 1e18)  # JSON has no infinity

    def _store_lease(self, s: _Session) -> None:
        self._set(_SET_LEASES, s, s.epoch, s.holder, s.expires, s.process, s.nonce)

    def _set(self, template: str, session: _Session, *values: Any) -> None:
        self._changes[template][session.number] = (session.number, session.id, *values)

    def _post(self, write: Write) -> Verdict:
        id, [command] = write.session_id, write.data
        if not self._tip(id):
            return Verdict("missing")
        commands, used, place = self._db.execute(_MEASURE_INBOX, (write.command_id, id)).fetchone()
        if place is None:
            if not inbox_has_room(commands, used, len(command), urgent=write.urgent):
                return Verdict("full")
            row = (id, write.command_id, self._now, command)
            place = self._db.execute("INSERT INTO looprig_inbox VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
        return Verdict("ok", place)

    def _note(self, write: Write) -> Verdict:
        id, setback = write.session_id, write.setback
        if setback is None:
            self._db.execute("DELETE FROM looprig_setbacks WHERE session_id = ?", (id,))
        elif tip := self._tip(id):
            row = (id, tip, setback.retry_at, setback.failures, write.data[0])
            self._db.execute("REPLACE INTO looprig_setbacks VALUES (?, ?, ?, ?, ?)", row)
        return _OK

    def _tip(self, id: str) -> int:
        return self._sessions[id].tip if id in self._sessions else 0

    def _delete(self, session: _Session) -> Verdict:
        """Delete a session. Until its row is purged, that keeps its number taken, under an id that none can have."""
        self._flush()
        del self._sessions[session.id]
        alias = f"\t{session.number}"
        self._db.execute(_MARK_DELETED, (alias, session.number))
        for table in TABLES_BY_SESSION_ID:
            self._db.execute(f"DELETE FROM {table} WHERE session_id = ?", (session.id,))
        return self._purge(alias)

    def _purge(self, id: str) -> Verdict:
        for (number,) in self._db.execute(_FIND_DELETED, (id,)).fetchall():
            for table, rows in _ROWS_OF_SESSION.items():
                piece = {"number": number}
                self._db.execute(_DELETE_PIECE.format(table=table, rows=rows), piece)
                if self._db.execute(f"SELECT 1 FROM {table} WHERE {rows} LIMIT 1", piece).fetchall():
                    return Verdict("more", id)
            self._db.execute("DELETE FROM looprig_sessions WHERE number = ?", (number,))
        self.erased = True
        return _OK

    def _flush(self) -> None:
        for template, rows in self._changes.items():
            self._execute(template, list(rows.values()))
        self._changes.clear()
        entries, self._entries = self._entries, {}
        self._execute(_REMOVE_ENTRIES, [where for where, entry in entries.items() if entry is None])
        self._execute(_PUT_ENTRIES, [(*where, entry.tag, entry.data) for where, entry in entries.items() if entry])

    def _execute(self, template: str, rows: list[tuple[Any, ...]]) -> list[Any]:
        results, start = [], 0
        while left := len(rows) - start:
            # Powers of two, so that few statements have to be compiled and kept.
            count = min(_MAX_ROWS, 1 << (left.bit_length() - 1))
            values = [value for row in rows[start : start + count] for value in row]
            results += self._db.execute(_statement(template, len(rows[0]), count), values).fetchall()
            start += count
        return results


@functools.cache
def _statement(template: str, width: int, count: int) -> str:
    return template.format(",".join([f"({','.join('?' * width)})"] * count))
