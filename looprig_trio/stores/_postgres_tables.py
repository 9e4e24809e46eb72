"""The PostgreSQL tables, and the procedure that applies a group of writes. First-release workers share both.

The procedure commits before it answers, so a client holds no lock while the server waits for it. It never waits
for a locked row either: that write is `busy`, and the rest of the group goes ahead.
"""

from typing import Any

from ._bounds import inbox_limits
from ._jobs import Writes

VERSION = 1

NOW = "date_part('epoch', clock_timestamp())"
LIVE = f"holder IS NOT NULL AND expires > {NOW}"
READ = """
    SELECT seq, data FROM looprig_records WHERE session_id = :id AND seq > :after ORDER BY seq LIMIT :limit"""
GET_BLOB = "SELECT data FROM looprig_blobs WHERE session_id = :id AND digest = :digest"
HAS_TABLES = "SELECT 1 WHERE to_regclass('looprig_schema') IS NOT NULL"
JOURNAL = """(
    SELECT sha256(data) FROM looprig_records WHERE looprig_records.session_id = looprig_sessions.id AND seq = 1)"""
IS_AMONG_IDS = "id = ANY (ARRAY(SELECT json_array_elements_text(CAST(:ids AS json))))"  # IN would scan the table
WRITE = "CALL looprig_write(%s::json, %b, NULL)"

# `payload` holds all the bytes. A write's `cuts` divide its part: the summary's details, then records or blobs.
_PROCEDURE = f"""
CREATE PROCEDURE looprig_write(writes json, payload bytea, INOUT verdicts text[]) LANGUAGE plpgsql AS $write$
DECLARE
    w record;
    s looprig_sessions;
    parts bytea[];
    verdict text;
BEGIN
    verdicts := '{{}}';
    FOR w IN SELECT * FROM json_to_recordset(writes) AS (
        kind text, id text COLLATE "C", holder text, epoch bigint, ttl float8, claim bigint,
        expected bigint, state text, due float8, digests text[], cuts int[]
    ) LOOP
        verdict := 'ok';
        parts := '{{}}';
        FOR i IN 2..coalesce(cardinality(w.cuts), 0) LOOP
            parts[i - 1] := substr(payload, w.cuts[i - 1] + 1, w.cuts[i] - w.cuts[i - 1]);
        END LOOP;

        IF w.kind = 'acquire' THEN
            SELECT * INTO s FROM looprig_sessions WHERE id = w.id;
            IF NOT FOUND THEN
                INSERT INTO looprig_sessions (id) VALUES (w.id) ON CONFLICT DO NOTHING;
            ELSIF s.holder IS NOT NULL AND s.expires > {NOW} AND s.claim <> w.claim THEN
                verdicts := verdicts || ('held ' || s.holder);
                CONTINUE;
            END IF;
        END IF;

        SELECT * INTO s FROM looprig_sessions WHERE id = w.id FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            PERFORM FROM looprig_sessions WHERE id = w.id;
            verdict := CASE WHEN FOUND OR w.kind = 'acquire' THEN 'busy' ELSE 'lost' END;
        ELSIF w.kind = 'acquire' THEN
            IF s.holder IS NOT NULL AND s.expires > {NOW} AND s.claim <> w.claim THEN
                verdict := 'held ' || s.holder;
            ELSE
                UPDATE looprig_sessions SET holder = w.holder, claim = w.claim, expires = {NOW} + w.ttl,
                    epoch = CASE WHEN holder IS NOT NULL AND claim = w.claim THEN epoch ELSE epoch + 1 END
                WHERE id = w.id RETURNING 'ok ' || epoch INTO verdict;
            END IF;
        ELSIF s.epoch <> w.epoch OR s.holder IS DISTINCT FROM w.holder THEN
            verdict := 'lost';
        ELSIF w.kind = 'append' AND s.tip <> w.expected THEN
            PERFORM FROM looprig_records WHERE session_id = w.id AND seq = w.expected + 1 AND data = parts[2];
            verdict := CASE WHEN FOUND THEN 'repeated ' ELSE 'misplaced ' END || s.tip;
        ELSIF w.kind = 'append' THEN
            INSERT INTO looprig_records
            SELECT w.id, s.tip + n, data FROM unnest(parts[2:]) WITH ORDINALITY AS part(data, n);
            UPDATE looprig_sessions SET tip = tip + cardinality(parts) - 1,
                state = w.state, due = w.due, details = parts[1], updated_at = {NOW}
            WHERE id = w.id;
        ELSIF w.kind = 'renew' THEN
            UPDATE looprig_sessions SET expires = {NOW} + w.ttl WHERE id = w.id;
        ELSIF w.kind = 'release' THEN
            UPDATE looprig_sessions SET holder = NULL WHERE id = w.id;
        ELSIF w.kind = 'put_blobs' THEN
            INSERT INTO looprig_blobs SELECT w.id, * FROM unnest(w.digests, parts[2:]) ON CONFLICT DO NOTHING;
        ELSIF w.kind = 'delete' THEN
            DELETE FROM looprig_records WHERE session_id = w.id;
            DELETE FROM looprig_blobs WHERE session_id = w.id;
            DELETE FROM looprig_sessions WHERE id = w.id;
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    COMMIT;
END $write$"""

# pg_tables, since to_regclass may answer from a cache that is older than the wait for the lock.
CREATE = f"""
DO $create$ BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"looprig")});
    IF EXISTS (SELECT FROM pg_tables WHERE tablename = 'looprig_schema' AND schemaname = current_schema()) THEN
        RETURN;
    END IF;
    CREATE TABLE looprig_schema (version int NOT NULL);
    INSERT INTO looprig_schema VALUES ({VERSION});
    CREATE TABLE looprig_sessions (
        id text COLLATE "C" PRIMARY KEY,
        epoch bigint NOT NULL DEFAULT 0, holder text, expires float8, claim bigint,
        tip bigint NOT NULL DEFAULT 0, state text, due float8, updated_at float8, details bytea
    ) WITH (fillfactor = 70);
    CREATE INDEX looprig_sessions_state ON looprig_sessions (state, id);
    CREATE INDEX looprig_sessions_due ON looprig_sessions (id) WHERE due IS NOT NULL;
    CREATE TABLE looprig_records (
        session_id text COLLATE "C", seq bigint, data bytea NOT NULL, PRIMARY KEY (session_id, seq));
    CREATE TABLE looprig_blobs (
        session_id text COLLATE "C", digest text, data bytea NOT NULL, PRIMARY KEY (session_id, digest));
    {_PROCEDURE};
END $create$"""


def arguments(writes: Writes) -> tuple[list[dict[str, Any]], bytes]:
    """A row of JSON for each write, and the payload. Floats go as strings, since JSON has no infinity."""
    rows, payload, end = [], [], 0
    for write in writes:
        row: dict[str, Any] = {"kind": write.kind, "id": write.session_id, "holder": write.holder}
        row.update(epoch=write.epoch, ttl=str(write.ttl), claim=write.claim, expected=write.position)
        if write.data or write.kind == "append":
            summary, cuts = write.summary, [end]
            for part in (summary.details, *write.data):
                payload.append(part)
                cuts.append(end := end + len(part))
            row.update(digests=write.digests, cuts=cuts)
            row.update(state=summary.state, due=None if summary.due is None else str(summary.due))
        if write.kind == "post":
            most_commands, most_used = inbox_limits(len(write.data[0]), urgent=write.urgent)
            row.update(command_id=write.command_id, most_commands=most_commands, most_used=most_used)
        if write.setback is not None:
            row.update(retry_at=str(write.setback.retry_at), failures=write.setback.failures)
        rows.append(row)
    return rows, b"".join(payload)
