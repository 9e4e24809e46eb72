"""What the migrations of both databases share: the order in which they run, and the steps that are the same in both.

A migration is numbered by the version that it leads to. Once released it is never edited, so it spells out the tables
and the records as they were then, and uses none of the runtime's decoding.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ._entries import GATE, wait_key

VERSION = 2
"""The version of the tables that this release uses."""
READ_VERSION = "SELECT coalesce(max(version), 0) FROM looprig_schema"

SESSION_INDEXES = (
    "DROP INDEX looprig_sessions_due",
    """CREATE INDEX looprig_sessions_due ON looprig_sessions (rig, due, id)
        WHERE due IS NOT NULL OR state IN ('waiting_on_gate', 'waiting_on_result')""",
    "CREATE INDEX looprig_sessions_rig ON looprig_sessions (rig, id)",
    "CREATE INDEX looprig_sessions_updated ON looprig_sessions (updated_at, id)",
)
"""What version 2 changes of the sessions' indexes."""

_SESSIONS_AT_ONCE, _RECORDS_AT_ONCE = 256, 64
_CHECKSUM = b',"crc":"%08x"}'

Fields = dict[str, Any]


class Transaction(Protocol):
    """An open transaction, in which no other migration runs. Parameters are written `:name`."""

    def run(self, sql: str, **params: Any) -> list[Any]:
        """Run a statement, and return its rows."""

    def run_many(self, sql: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Run a statement once for each set of parameters."""


def run_migrations(db: Transaction, found: int, migrations: Sequence[Callable[[Transaction], None]]) -> None:
    """Take the tables from the version `found`, which is 0 if there are none, to `VERSION`."""
    assert len(migrations) == VERSION
    for version, migration in enumerate(migrations[found:], found + 1):
        migration(db)
        db.run(f"UPDATE looprig_schema SET version = {version}")


def shut_out_running_workers(db: Transaction) -> None:
    """Make every write of a 0.1.0 or 0.2.0 worker fail, as it would leave a session's entries behind its journal.

    Such a worker needs the column `claim` to take a lease, and its own name in `holder` to use one. The lease stays
    live until it lapses, so that the worker's tools can stop before another runtime takes the session.
    """
    db.run("ALTER TABLE looprig_sessions RENAME COLUMN claim TO nonce")
    db.run("UPDATE looprig_sessions SET holder = holder || ' (shut out)' WHERE holder <> '(deleting)'")


def drop_journal_digests(db: Transaction, first_record: str) -> None:
    """Remove the rows that outlived their session when 0.1.0 deleted it, and the column by which 0.2.0 knew them.

    `first_record` selects the data of the first record of the session `kept.session_id`.
    """
    for table in "looprig_inbox", "looprig_snapshots", "looprig_setbacks":
        db.run(f"DELETE FROM {table} AS kept WHERE NOT coalesce(journal = sha256(({first_record})), false)")
        db.run(f"ALTER TABLE {table} DROP COLUMN journal")


def copy_waits_to_entries(db: Transaction, read: str, get_blob: str) -> None:
    """Give each open wait of formats 1 and 2 an entry. `read` and `get_blob` are the store's queries of those names.

    A summary of format 2 has up to 64 waits, and one of format 1 has only their gates. If that is not all, the journal
    is read. What is damaged is passed over here, and `verify` reports it.
    """
    page = "SELECT id, details FROM looprig_sessions WHERE id > :after AND tip > 0 ORDER BY id LIMIT :limit"
    insert = "INSERT INTO looprig_entries (session_id, key, tag, data) VALUES (:id, :key, :tag, :data)"
    after = ""
    while sessions := db.run(page, after=after, limit=_SESSIONS_AT_ONCE):
        after, entries = sessions[-1][0], []
        for id, details in sessions:
            summary = _unseal(details)
            gates = {gate["id"]: gate for gate in summary.get("gates", ())}
            waits = {wait["id"]: wait for wait in summary.get("waits", ())}
            if not summary or summary.get("more_waits") or (gates and not waits):
                waits, gates = _find_waits(_records(db, id, read, get_blob))
            for wait_id, wait in waits.items():
                gate = gates.get(wait_id)
                data = _seal({"v": 2, "wait": wait, "gate": gate})
                entries.append({"id": id, "key": wait_key(wait_id), "tag": gate and GATE, "data": data})
        db.run_many(insert, entries)


def _records(db: Transaction, id: str, read: str, get_blob: str) -> Iterator[Fields]:
    after = 0
    while page := db.run(read, id=id, after=after, limit=_RECORDS_AT_ONCE):
        after = page[-1][0]
        for record in (_unseal(data) for _, data in page):
            if "blob" in record:
                yield from (_unseal(data) for (data,) in db.run(get_blob, id=id, digest=record["blob"]))
            else:
                yield record


def _find_waits(records: Iterable[Fields]) -> tuple[dict[str, Fields], dict[str, Fields]]:
    """Return the waits that are open after these records, and their gates, each by id."""
    waits: dict[str, Fields] = {}
    gates: dict[str, Fields] = {}

    def begin(record: Fields, id: str, kind: str, due: float | None) -> None:
        waits[id] = {"id": id, "kind": kind, "loop_id": record["loop_id"], "since": record["at"], "due": due}

    for record in records:
        match record:
            case {"type": "GateOpened", "gate": gate}:
                begin(record, gate["id"], "question" if gate.get("question") else "gate", gate.get("expires_at"))
                gates[gate["id"]] = gate
            case {"type": "InputAccepted", "input_id": id, "due": due}:
                begin(record, id, "delayed_input", due)
            case {"type": "ToolCallDeferred", "call_id": id}:
                begin(record, id, "deferred_result", record.get("expires_at"))
            case (
                {"type": "GateResolved", "gate_id": id}
                | {"type": "InputDue" | "InputCancelled", "input_id": id}
                | {"type": "ToolCallCompleted", "call_id": id}
            ):
                waits.pop(id, None)
                gates.pop(id, None)
    return waits, gates


def _seal(fields: Fields) -> bytes:
    body = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")[:-1]
    return body + _CHECKSUM % zlib.crc32(body)


def _unseal(data: object) -> Fields:
    """Return the fields of a record or a summary, or none if it is damaged."""
    size = len(_CHECKSUM % 0)
    if not isinstance(data, bytes) or data[-size:] != _CHECKSUM % zlib.crc32(data[:-size]):
        return {}
    fields: Fields = json.loads(data.decode(errors="surrogatepass"))
    return fields
