"""The numbered migrations that make the PostgreSQL tables. docs/stores.md shows the tables that they lead to.

The procedure is put in place after the last of them, so a change to it takes a new version too.
"""

from . import _migrations as shared
from ._migrations import Transaction
from ._postgres_tables import GET_BLOB, PROCEDURE, READ

LONGEST = 3600.0
"""The seconds that one statement of a migration may take, the wait for another migration included."""

# A client that freezes must not keep the tables locked, and a long statement must not meet the user's own timeout.
_SETTINGS = f"""
    SET LOCAL idle_in_transaction_session_timeout = '60s'; SET LOCAL statement_timeout = 0;
    SET LOCAL enable_seqscan = on; SET LOCAL lock_timeout = '{LONGEST:.0f}s'"""
# pg_tables, since to_regclass may answer from a cache that is older than the wait for the lock.
_USE_SCHEMA_OF_TABLES = """
    SELECT set_config('search_path', quote_ident(schemaname), true) FROM (
        SELECT schemaname FROM pg_tables
        WHERE tablename = 'looprig_schema' AND schemaname = ANY (current_schemas(false))
        ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1) AS found"""
_GRANTS = """
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    WHERE oid = to_regclass('looprig_sessions')"""


def migrate(db: Transaction) -> int:
    """Wait for any other migration, and then run those that are due. Returns the version found."""
    db.run(_SETTINGS)
    db.run(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'looprig')})")
    db.run("SET LOCAL lock_timeout = '1s'")  # as for any write: a request that waits holds up all that come after it
    found: int = db.run(shared.READ_VERSION)[0][0] if db.run(_USE_SCHEMA_OF_TABLES) else 0
    if found < shared.VERSION:
        shared.run_migrations(db, found, [_1_journals, _2_inboxes_and_entries])
        db.run(PROCEDURE)
        for role in {role for _, role in db.run(_GRANTS)}:  # it runs with its caller's rights, so this gives no more
            db.run(f"GRANT EXECUTE ON PROCEDURE looprig_commit TO {role}")
    return found


def _1_journals(db: Transaction) -> None:
    db.run("""
        CREATE TABLE looprig_schema (version int NOT NULL);
        INSERT INTO looprig_schema VALUES (0);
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
            session_id text COLLATE "C", digest text, data bytea NOT NULL, PRIMARY KEY (session_id, digest))""")


def _2_inboxes_and_entries(db: Transaction) -> None:
    db.run('ALTER TABLE looprig_sessions ADD COLUMN rig text COLLATE "C"')
    # 0.2.0 made the first three tables, and left the version at 1.
    for table, columns in {
        "looprig_inbox": """
            place bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, session_id text COLLATE "C" NOT NULL,
            journal bytea NOT NULL, command_id text NOT NULL, posted_at float8 NOT NULL, command bytea NOT NULL,
            UNIQUE (session_id, place)""",
        "looprig_snapshots": """
            session_id text COLLATE "C" PRIMARY KEY, journal bytea NOT NULL, at_seq bigint NOT NULL,
            snapshot bytea NOT NULL""",
        "looprig_setbacks": """
            session_id text COLLATE "C" PRIMARY KEY, journal bytea NOT NULL, at_tip bigint NOT NULL,
            retry_at float8 NOT NULL, failures bigint NOT NULL, reason bytea NOT NULL""",
        "looprig_entries": """
            place bigint GENERATED ALWAYS AS IDENTITY, session_id text COLLATE "C", key text COLLATE "C",
            tag text COLLATE "C", data bytea NOT NULL, PRIMARY KEY (session_id, key)""",
    }.items():
        if db.run("SELECT to_regclass(:table)", table=table) == [(None,)]:
            db.run(f"CREATE TABLE {table} ({columns})")
            for privilege, role in db.run(_GRANTS):  # whoever may use the sessions may use this
                db.run(f"GRANT {privilege} ON {table} TO {role}")
    # Compressing commands and snapshots would hold up the one connection that writes.
    db.run("""
        ALTER TABLE looprig_inbox ALTER command SET STORAGE EXTERNAL;
        ALTER TABLE looprig_snapshots ALTER snapshot SET STORAGE EXTERNAL;
        CREATE INDEX looprig_entries_tag ON looprig_entries (tag, session_id) WHERE tag IS NOT NULL;
        DROP PROCEDURE IF EXISTS looprig_apply, looprig_write""")
    for statement in shared.SESSION_INDEXES:
        db.run(statement)
    shared.shut_out_running_workers(db)
    shared.drop_journal_digests(db, "SELECT data FROM looprig_records WHERE session_id = kept.session_id AND seq = 1")
    shared.copy_waits_to_entries(db, READ, GET_BLOB)
    # Last, since it locks the table that other runtimes read as they start. The server makes the secret, so that no
    # statement holds it. A volatile default is worked out into the row; a constant would be in a catalog open to all.
    db.run("""
        ALTER TABLE looprig_schema
        ADD COLUMN IF NOT EXISTS secret text NOT NULL DEFAULT concat(gen_random_uuid(), gen_random_uuid())""")
