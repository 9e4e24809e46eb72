"""The queries of the PostgreSQL tables, and `looprig_commit`, the procedure that applies a group of writes.

The procedure commits before it answers, so a client holds no lock while the server waits for it. It never waits for a
locked row either: that write is `busy`, and the rest of the group goes ahead. Its settings last for its transaction
only, which is what a pooler needs.
"""

from typing import Any

import msgspec

from . import _bounds as bounds
from ._jobs import DELETING, TABLES_BY_SESSION_ID, Writes
from ._search import Dialect

NOW = "date_part('epoch', clock_timestamp())"
LIVE = f"holder IS NOT NULL AND expires > {NOW}"
READ = """
    SELECT seq, data FROM looprig_records WHERE session_id = :id AND seq > :after ORDER BY seq LIMIT :limit"""
GET_BLOB = "SELECT data FROM looprig_blobs WHERE session_id = :id AND digest = :digest"
HAS_TABLES = "SELECT 1 WHERE to_regclass('looprig_schema') IS NOT NULL"
DIALECT = Dialect("= ANY (ARRAY({}))", "= ANY (ARRAY[{}])", "", "")  # IN would scan the table
GIVEN_IDS = "SELECT json_array_elements_text(CAST(:ids AS json))"
ENTRIES = """
    SELECT CAST(json_agg(json_build_array(place, key, tag, encode(data, 'hex'))) AS text)
    FROM looprig_entries WHERE session_id = id"""
SECRET = "SELECT secret FROM looprig_schema"
COMMIT = b"CALL looprig_commit($1::json, $2::bytea, NULL)"

_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode  # the hook takes subclasses of str

_IS_HELD = f"s.holder IS NOT NULL AND s.expires > {NOW} AND s.nonce <> w.nonce"

# Posts to a session take turns up to their commit, so that positions become visible in order, and none outlasts a
# delete. The lock is not the row's, which would make the owner's appends busy.
_LOCK_INBOX = f"PERFORM pg_advisory_xact_lock({int.from_bytes(b'mail')}, hashtext(w.id));"

_POST = f"""
    SELECT * INTO s FROM looprig_sessions WHERE id = w.id AND tip > 0;
    SELECT count(*) AS commands, coalesce(sum(length(command)), 0) AS used,
        max(place) FILTER (WHERE command_id = w.command_id) AS place
    INTO inbox FROM looprig_inbox WHERE session_id = w.id;
    IF s.id IS NULL THEN
        verdict := 'missing';
    ELSIF inbox.place IS NOT NULL THEN
        verdict := 'ok ' || inbox.place;
    ELSIF inbox.commands > 0 AND (inbox.commands >= w.most_commands OR inbox.used > w.most_used) THEN
        verdict := 'full';
    ELSE
        -- With the owner, for the poster to wake by a sealed notification.
        INSERT INTO looprig_inbox (session_id, command_id, posted_at, command)
        VALUES (w.id, w.command_id, {NOW}, parts[1]) RETURNING concat_ws(' ', 'ok', place, s.holder) INTO verdict;
    END IF;"""

_NOTE = """
    DELETE FROM looprig_setbacks WHERE session_id = w.id;
    INSERT INTO looprig_setbacks (session_id, at_tip, retry_at, failures, reason)
    SELECT id, tip, w.retry_at, w.failures, parts[1] FROM looprig_sessions
    WHERE id = w.id AND tip > 0 AND w.retry_at IS NOT NULL;"""

# Each row is looked up by itself, since the planner cannot know the length of the arrays, and may pick a join that is
# quadratic in it. The fence is checked on the row as it is once locked.
_RENEW = f"""
    WITH judged AS (
        SELECT lease.id, n, CASE
            WHEN kept.id IS NULL THEN coalesce((SELECT 'busy' FROM looprig_sessions WHERE id = lease.id), 'lost')
            WHEN kept.epoch = lease.epoch AND kept.holder = lease.holder THEN 'ok' ELSE 'lost' END AS outcome
        FROM unnest(w.ids, w.epochs, w.holders) WITH ORDINALITY AS lease(id, epoch, holder, n)
        LEFT JOIN LATERAL (
            SELECT id, epoch, holder FROM looprig_sessions WHERE id = lease.id FOR UPDATE SKIP LOCKED) AS kept ON true
    ), renewed AS (
        UPDATE looprig_sessions SET expires = {NOW} + w.ttl
        WHERE id {DIALECT.among.format("SELECT id FROM judged WHERE outcome = 'ok'")}
    )
    SELECT 'ok ' || coalesce(json_object_agg(n - 1, outcome), '{{}}') INTO verdict FROM judged WHERE outcome <> 'ok';"""

# The parts of an append are its records, its summary's details, and the entries that it puts.
_APPEND = f"""
    INSERT INTO looprig_records
    SELECT w.id, s.tip + n, data FROM unnest(parts[1:w.records]) WITH ORDINALITY AS part(data, n);
    UPDATE looprig_sessions SET tip = tip + w.records, state = w.state, due = w.due, rig = w.rig,
        details = parts[w.records + 1], updated_at = {NOW}
    WHERE id = w.id;
    IF w.keys IS NOT NULL THEN
        DELETE FROM looprig_entries WHERE session_id = w.id AND key = ANY (w.removed);
        INSERT INTO looprig_entries (session_id, key, tag, data)
        SELECT w.id, * FROM unnest(w.keys, w.tags, parts[w.records + 2:])
        ON CONFLICT (session_id, key) DO UPDATE SET tag = excluded.tag, data = excluded.data;
    END IF;"""


def _delete_piece(table: str, key: str) -> str:
    return f"""
        DELETE FROM {table} WHERE session_id = w.id AND {key} = ANY (ARRAY(
            SELECT {key} FROM (
                SELECT {key}, sum(length(data)) OVER (ORDER BY {key}) - length(data) AS bytes_before
                FROM {table} WHERE session_id = w.id ORDER BY {key} LIMIT {bounds.PIECE_ROWS}
            ) AS sums WHERE bytes_before < {bounds.PIECE_BYTES}));
        PERFORM FROM {table} WHERE session_id = w.id LIMIT 1;
        IF FOUND THEN
            verdict := 'more ' || w.id;
        END IF;"""


_PURGE = f"""
    {_delete_piece("looprig_records", "seq")}
    {_delete_piece("looprig_blobs", "digest")}
    DELETE FROM looprig_sessions WHERE id = w.id AND verdict = 'ok';"""

# A deleted session's row stays leased until it is purged, so that no new journal starts among its records.
_DELETE = f"""
    UPDATE looprig_sessions SET holder = '{DELETING}', expires = 'infinity', nonce = -1,
        state = '{DELETING}', tip = 0, due = NULL, rig = NULL, details = NULL
    WHERE id = w.id;
    {" ".join(f"DELETE FROM {table} WHERE session_id = w.id;" for table in TABLES_BY_SESSION_ID)}
    {_PURGE}"""

# Each of these locks the session's row. All that come after the fence need the current lease.
_UNDER_ROW_LOCK = f"""
    SELECT * INTO s FROM looprig_sessions WHERE id = w.id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM FROM looprig_sessions WHERE id = w.id;
        verdict := CASE WHEN FOUND OR w.kind = 'acquire' THEN 'busy' WHEN w.kind = 'purge' THEN 'ok' ELSE 'lost' END;
    ELSIF w.kind = 'acquire' AND {_IS_HELD} THEN
        verdict := 'held ' || s.holder;
    ELSIF w.kind = 'acquire' THEN
        UPDATE looprig_sessions SET holder = w.holder, nonce = w.nonce, expires = {NOW} + w.ttl,
            epoch = CASE WHEN holder IS NOT NULL AND nonce = w.nonce THEN epoch ELSE epoch + 1 END
        WHERE id = w.id
        RETURNING CASE WHEN s.holder IS NULL AND s.epoch > 0 THEN 'after_release ' ELSE 'ok ' END || epoch INTO verdict;
    ELSIF w.kind = 'purge' THEN
        IF s.holder = '{DELETING}' AND s.tip = 0 THEN {_PURGE}
        END IF;
    ELSIF s.epoch <> w.epoch OR s.holder IS DISTINCT FROM w.holder THEN -- the fence
        verdict := 'lost';
    ELSIF w.kind = 'append' AND s.tip <> w.position THEN
        PERFORM FROM looprig_records WHERE session_id = w.id AND seq = w.position + 1 AND data = parts[1];
        verdict := CASE WHEN FOUND THEN 'repeated ' ELSE 'misplaced ' END || s.tip;
    ELSIF w.kind = 'append' THEN {_APPEND}
    ELSIF w.kind = 'release' THEN
        UPDATE looprig_sessions SET holder = NULL WHERE id = w.id;
    ELSIF w.kind = 'put_blobs' THEN
        INSERT INTO looprig_blobs SELECT w.id, * FROM unnest(w.digests, parts) ON CONFLICT DO NOTHING;
    ELSIF w.kind = 'clear_inbox' THEN
        DELETE FROM looprig_inbox WHERE session_id = w.id AND place <= w.position;
    ELSIF w.kind = 'put_snapshot' AND w.position NOT BETWEEN 1 AND s.tip THEN
        verdict := 'misplaced ' || s.tip;
    ELSIF w.kind = 'put_snapshot' THEN
        INSERT INTO looprig_snapshots (session_id, at_seq, snapshot) VALUES (w.id, w.position, parts[1])
        ON CONFLICT (session_id) DO UPDATE SET at_seq = excluded.at_seq, snapshot = excluded.snapshot;
    ELSIF w.kind = 'delete' THEN {_DELETE}
    END IF;"""

# `payload` holds all the bytes, and a write's `cuts` divide its share into `parts`. Every statement has an index: a
# plan made while the tables were small must not scan them once they are large.
PROCEDURE = f"""
CREATE OR REPLACE PROCEDURE looprig_commit(writes json, payload bytea, INOUT verdicts text[])
LANGUAGE plpgsql AS $commit$
DECLARE
    w record;
    s looprig_sessions;
    inbox record;
    parts bytea[];
    verdict text;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    verdict := set_config('lock_timeout', '1s', true) || set_config('enable_seqscan', 'off', true)
        || set_config('jit', 'off', true);
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    verdicts := '{{}}';
    FOR w IN SELECT * FROM json_to_recordset(writes) AS (
        kind text, id text COLLATE "C", holder text, epoch bigint, ttl float8, nonce bigint, "position" bigint,
        cuts int[], records int, state text, due float8, rig text, keys text[], tags text[], removed text[],
        digests text[], command_id text, most_commands bigint, most_used bigint, retry_at float8, failures bigint,
        ids text[], epochs bigint[], holders text[]
    ) LOOP
        verdict := 'ok';
        parts := '{{}}';
        FOR i IN 2..coalesce(cardinality(w.cuts), 0) LOOP
            parts[i - 1] := substr(payload, w.cuts[i - 1] + 1, w.cuts[i] - w.cuts[i - 1]);
        END LOOP;
        IF w.kind IN ('post', 'note', 'delete') THEN
            {_LOCK_INBOX}
        ELSIF w.kind = 'acquire' THEN -- one that is bound to fail must not lock the owner's row
            SELECT * INTO s FROM looprig_sessions WHERE id = w.id;
            IF NOT FOUND THEN
                INSERT INTO looprig_sessions (id) VALUES (w.id) ON CONFLICT DO NOTHING;
            ELSIF {_IS_HELD} THEN
                verdict := 'held ' || s.holder;
            END IF;
        END IF;
        IF w.kind = 'post' THEN {_POST}
        ELSIF w.kind = 'note' THEN {_NOTE}
        ELSIF w.kind = 'renew' THEN {_RENEW}
        ELSIF verdict = 'ok' THEN {_UNDER_ROW_LOCK}
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    COMMIT;
END $commit$"""


def arguments(writes: Writes) -> tuple[bytes, bytes]:
    """Return the procedure's arguments: a row of JSON for each write, and the payload.

    Floats go as strings, since JSON has no infinity.
    """
    rows, payload, end = [], [], 0
    for write in writes:
        row: dict[str, Any] = {"kind": write.kind, "id": write.session_id, "holder": write.holder}
        row.update(epoch=write.epoch, ttl=str(write.ttl), nonce=write.nonce, position=write.position)
        parts = list(write.data)
        if write.kind == "append":
            summary = write.summary
            due = None if summary.due is None else str(summary.due)
            row.update(records=len(parts), state=summary.state, due=due, rig=summary.rig)
            parts.append(summary.details)
            if summary.changes:
                put = {key: entry for key, entry in summary.changes.items() if entry}
                removed = [key for key in summary.changes if key not in put]
                row.update(keys=list(put), tags=[entry.tag for entry in put.values()], removed=removed)
                parts += [entry.data for entry in put.values()]
        elif write.kind == "renew":
            row["ids"] = [lease.session_id for lease in write.leases]
            row["epochs"] = [lease.epoch for lease in write.leases]
            row["holders"] = [lease.holder for lease in write.leases]
        elif write.kind == "put_blobs":
            row.update(digests=write.digests)
        elif write.kind == "post":
            most_commands, most_used = bounds.inbox_limits(len(write.data[0]), urgent=write.urgent)
            row.update(command_id=write.command_id, most_commands=most_commands, most_used=most_used)
        elif write.setback is not None:
            row.update(retry_at=str(write.setback.retry_at), failures=write.setback.failures)
        if parts:
            row["cuts"] = [end, *[end := end + len(part) for part in parts]]
            payload += parts
        rows.append(row)
    return _encode(rows), b"".join(payload)
