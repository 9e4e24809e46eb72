"""The PostgreSQL tables that came after the first release, and the procedure `looprig_apply`.

It applies the kinds of write that `looprig_write` does not know, and then calls that with the rest, so a group is
still one statement and one commit. Its settings last for that transaction only, which is what a pooler needs.
"""

from . import _bounds as bounds
from ._jobs import DELETING
from ._postgres_tables import JOURNAL, NOW

KINDS = frozenset({"post", "clear_inbox", "put_snapshot", "note", "delete", "purge"})
HAS_TABLES = """
    SELECT 1 WHERE to_regclass('looprig_inbox') IS NOT NULL AND to_regclass('looprig_snapshots') IS NOT NULL
        AND to_regclass('looprig_setbacks') IS NOT NULL"""
APPLY = "CALL looprig_apply(%s::json, %s::json, %b, NULL)"
# Null if the column is not there yet.
SECRET = "SELECT to_jsonb(looprig_schema) ->> 'secret' FROM looprig_schema"

# Posts to a session take turns up to their commit, so that positions become visible in order. The lock is not
# the row's, which would make the owner's appends busy. Only this procedure takes it, in the order of the ids.
_LOCK_INBOX = f"PERFORM pg_advisory_xact_lock({int.from_bytes(b'mail')}, hashtext(w.id));"
_FIND_JOURNAL = f"named := (SELECT {JOURNAL} FROM looprig_sessions WHERE id = w.id);"

_POST = f"""
    DELETE FROM looprig_inbox WHERE session_id = w.id AND journal <> named;
    SELECT count(*) AS commands, coalesce(sum(length(command)), 0) AS used,
        max(place) FILTER (WHERE command_id = w.command_id) AS place
    INTO inbox FROM looprig_inbox WHERE session_id = w.id;
    IF named IS NULL THEN
        verdict := 'missing';
    ELSIF inbox.place IS NOT NULL THEN
        verdict := 'ok ' || inbox.place;
    ELSIF inbox.commands > 0 AND (inbox.commands >= w.most_commands OR inbox.used > w.most_used) THEN
        verdict := 'full';
    ELSE
        INSERT INTO looprig_inbox (session_id, journal, command_id, posted_at, command)
        VALUES (w.id, named, w.command_id, {NOW}, part) RETURNING 'ok ' || place INTO verdict;
        -- With the owner, for the poster to wake by a sealed notification.
        verdict := concat_ws(' ', verdict, (SELECT holder FROM looprig_sessions WHERE id = w.id));
    END IF;"""

_NOTE = """
    IF w.retry_at IS NULL THEN
        DELETE FROM looprig_setbacks WHERE session_id = w.id;
    ELSIF named IS NOT NULL THEN
        INSERT INTO looprig_setbacks
        SELECT id, named, tip, w.retry_at, w.failures, part FROM looprig_sessions WHERE id = w.id
        ON CONFLICT (session_id) DO UPDATE SET journal = named, at_tip = excluded.at_tip,
            retry_at = w.retry_at, failures = w.failures, reason = part;
    END IF;"""

# A deleted session's row stays leased until it is purged, so that no release starts a new journal among its records.
_FENCED = f"""
    SELECT * INTO s FROM looprig_sessions WHERE id = w.id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        PERFORM FROM looprig_sessions WHERE id = w.id;
        verdict := CASE WHEN FOUND THEN 'busy' WHEN w.kind = 'purge' THEN 'ok' ELSE 'lost' END;
    ELSIF w.kind = 'purge' THEN
        doomed := s.holder = '{DELETING}' AND s.tip = 0;
    ELSIF s.epoch <> w.epoch OR s.holder IS DISTINCT FROM w.holder THEN
        verdict := 'lost';
    ELSIF w.kind = 'clear_inbox' THEN
        DELETE FROM looprig_inbox WHERE session_id = w.id AND place <= w.expected;
    ELSIF w.kind = 'put_snapshot' AND w.expected NOT BETWEEN 1 AND s.tip THEN
        verdict := 'misplaced ' || s.tip;
    ELSIF w.kind = 'put_snapshot' THEN
        INSERT INTO looprig_snapshots VALUES (w.id, named, w.expected, part)
        ON CONFLICT (session_id) DO UPDATE SET journal = named, at_seq = w.expected, snapshot = part;
    ELSIF w.kind = 'delete' THEN
        UPDATE looprig_sessions SET holder = '{DELETING}', expires = 'infinity', claim = -1,
            state = '{DELETING}', tip = 0, due = NULL, details = NULL
        WHERE id = w.id;
        doomed := true;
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
    IF doomed THEN
        named := NULL;
        {_delete_piece("looprig_records", "seq")}
        {_delete_piece("looprig_blobs", "digest")}
        DELETE FROM looprig_sessions WHERE id = w.id AND verdict = 'ok';
    END IF;
    DELETE FROM looprig_inbox WHERE session_id = w.id AND journal IS DISTINCT FROM named;
    DELETE FROM looprig_snapshots WHERE session_id = w.id AND journal IS DISTINCT FROM named;
    DELETE FROM looprig_setbacks WHERE session_id = w.id AND journal IS DISTINCT FROM named;"""

# Every statement has an index. A plan made while the tables were small must not scan them once they are large.
_PROCEDURE = f"""
CREATE OR REPLACE PROCEDURE looprig_apply(added json, writes json, payload bytea, INOUT verdicts text[])
LANGUAGE plpgsql AS $apply$
DECLARE
    w record;
    s record;
    inbox record;
    named bytea;
    part bytea;
    doomed boolean;
    verdict text;
    answers text[] := '{{}}';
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
    IF added IS NOT NULL THEN
        FOR w IN SELECT * FROM json_to_recordset(added) AS (
            kind text, id text COLLATE "C", holder text, epoch bigint, expected bigint, cuts int[], command_id text,
            most_commands bigint, most_used bigint, retry_at float8, failures bigint
        ) LOOP
            verdict := 'ok';
            doomed := false;
            part := substr(payload, w.cuts[2] + 1, w.cuts[3] - w.cuts[2]);
            IF w.kind NOT IN ('clear_inbox', 'put_snapshot') THEN {_LOCK_INBOX} END IF;
            {_FIND_JOURNAL}
            IF w.kind = 'post' THEN {_POST}
            ELSIF w.kind = 'note' THEN {_NOTE}
            ELSE {_FENCED}
            END IF;
            IF w.kind IN ('delete', 'purge') AND verdict = 'ok' THEN {_PURGE}
            END IF;
            answers := answers || verdict;
        END LOOP;
    END IF;
    CALL looprig_write(writes, payload, verdicts);
    verdicts := answers || verdicts;
END $apply$"""

# Beside the first tables, in whichever schema they are. Whoever may use those may use these.
CREATE = f"""
DO $create$ DECLARE
    given record;
BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"looprig")});
    PERFORM set_config('search_path', relnamespace::regnamespace::text, true)
    FROM pg_class WHERE oid = 'looprig_sessions'::regclass;
    IF (SELECT count(*) = 3 FROM pg_tables WHERE schemaname = current_schema()
        AND tablename IN ('looprig_inbox', 'looprig_snapshots', 'looprig_setbacks')) THEN
        RETURN;
    END IF;
    CREATE TABLE IF NOT EXISTS looprig_inbox (
        place bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, session_id text COLLATE "C" NOT NULL,
        journal bytea NOT NULL, command_id text NOT NULL, posted_at float8 NOT NULL, command bytea NOT NULL,
        UNIQUE (session_id, place));
    CREATE TABLE IF NOT EXISTS looprig_snapshots (
        session_id text COLLATE "C" PRIMARY KEY, journal bytea NOT NULL, at_seq bigint NOT NULL,
        snapshot bytea NOT NULL);
    CREATE TABLE IF NOT EXISTS looprig_setbacks (
        session_id text COLLATE "C" PRIMARY KEY, journal bytea NOT NULL, at_tip bigint NOT NULL,
        retry_at float8 NOT NULL, failures bigint NOT NULL, reason bytea NOT NULL);
    -- Compressing them would hold up the one connection that writes.
    ALTER TABLE looprig_inbox ALTER command SET STORAGE EXTERNAL;
    ALTER TABLE looprig_snapshots ALTER snapshot SET STORAGE EXTERNAL;
    FOR given IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'looprig_sessions'::regclass
    LOOP
        EXECUTE 'GRANT ' || given.privilege_type || ' ON looprig_inbox, looprig_snapshots, looprig_setbacks TO '
            || given.role;
    END LOOP;
    {_PROCEDURE};
END $create$"""

# The server makes the secret, so no statement holds it. A default that is volatile is worked out into the row, where
# a constant would be kept in a catalog that every role can read. The procedure is replaced in the same commit, since
# a store with no secret may have one that notifies in clear text.
ADD_SECRET = f"""
DO $add$ BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"looprig")});
    PERFORM set_config('lock_timeout', '1s', true), set_config('search_path', relnamespace::regnamespace::text, true)
    FROM pg_class WHERE oid = 'looprig_sessions'::regclass;
    ALTER TABLE looprig_schema
        ADD COLUMN IF NOT EXISTS secret text NOT NULL DEFAULT gen_random_uuid()::text || gen_random_uuid()::text;
    {_PROCEDURE};
END $add$"""
