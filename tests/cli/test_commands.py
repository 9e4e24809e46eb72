import hashlib
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import looprig_trio as lr
from cli import rigs
from format.helpers import loaded
from looprig_trio._journal import codec

READS = [
    ["sessions"],
    ["check", "cli.rigs:rig"],
    ["show", "s"],
    ["tail", "s"],
    ["verify"],
    ["timeline", "s", "-o", "-"],
]
# How each store's tables name session 's' and a record's position.
SQLITE = {
    "records": "key >> 32 = (SELECT number FROM looprig_sessions WHERE id = 's')",
    "blobs": "session = (SELECT number FROM looprig_sessions WHERE id = 's')",
    "seq": "key & 0xFFFFFFFF",
}
POSTGRES = {"records": "session_id = 's'", "blobs": "session_id = 's'", "seq": "seq"}


def sql(store, statement):
    if isinstance(store, Path):
        with closing(sqlite3.connect(store)) as db, db:
            return db.execute(statement.format_map(SQLITE)).fetchall()
    import psycopg

    with psycopg.connect(store) as db:
        cursor = db.execute(statement.format_map(POSTGRES))
        return cursor.fetchall() if cursor.description else []


def test_sessions_show_and_delete(looprig, converse, database):
    converse(database, "a", "hello")
    converse(database, "b", "pay 3")
    _, first, second, *_, total = looprig("sessions", "--store", database).out.splitlines()
    assert total == "Total: 2 sessions, 15 tokens, unpriced"
    assert first.split()[:4] == ["a", "stopped", "8", "15"]
    assert second.split()[:2] == ["b", "waiting_on_gate"]
    [parked] = looprig("sessions", "--store", database, "--state", "waiting_on_gate", "--json").json
    assert (parked["id"], parked["gates"][0]["arguments"]) == ("b", {"amount": 3})

    assert "ModelReplied         echo hello" in looprig("show", "a", "--store", database).out
    assert looprig("show", "b", "--store", database).out.endswith('pay {"amount": 3}\n')
    events = looprig("show", "a", "--store", database, "--json").json
    assert [event["seq"] for event in events] == list(range(1, 9))
    assert looprig("tail", "a", "--store", database, "--json", "-n", "2").json == events[-2:]

    assert looprig("delete", "a", "--store", database).out == "Deleted a.\n"
    assert [row["id"] for row in looprig("sessions", "--store", database, "--json").json] == ["b"]
    for command in "show", "tail", "verify", "delete":
        looprig(command, "a", "--store", database).complains("no session 'a'")


def test_a_running_session_is_read_and_followed_but_not_deleted(looprig, spawn, database):
    chat = spawn("chat", "rigs:rig", "--store", database, "--session", "s")
    chat.expect("New session")
    tail = spawn("tail", "s", "--store", database)
    tail.expect("LoopStarted")
    for command in "sessions", "verify":
        assert looprig(command, "--store", database).status == 0
    looprig("delete", "s", "--store", database).complains("is in use by")
    spawn("chat", "rigs:rig", "--store", database, "--session", "s").finish().complains("is in use by")
    assert chat.finish(b"hello\n").status == 0
    followed = tail.finish()
    assert followed.status == 0
    assert "echo hello" in followed.out
    assert "SessionStopped" in followed.out.splitlines()[-1]


def test_reading_takes_no_lease(looprig, converse, database):
    converse(database, "s", "hello")
    before = sql(database, "SELECT * FROM looprig_sessions")
    for command in READS:
        assert looprig(*command, "--store", database).status == 0
    assert sql(database, "SELECT * FROM looprig_sessions") == before


def test_no_store_is_created(looprig, database, tmp_path):
    for command in *READS, ["delete", "s"]:
        looprig(*command, "--store", database).complains("check the")
    assert not list(tmp_path.iterdir())
    assert isinstance(database, Path) or not sql(database, "SELECT FROM pg_tables WHERE tablename LIKE 'looprig%'")


def test_migrate_makes_a_store_and_may_be_repeated(looprig, database):
    assert looprig("migrate", "--store", database).out == "Made the tables, at version 2.\n"
    assert looprig("migrate", "--store", database, "--json").json == [{"from": 2, "to": 2}]
    assert looprig("verify", "--store", database).status == 0


def test_an_old_store_is_read_only_after_migrate(looprig, tmp_path):
    before = (store := loaded("v1.sql", tmp_path / "v1.db")).read_bytes()
    for command in *READS, ["delete", "s"]:
        looprig(*command, "--store", store).complains("run `looprig migrate`")
    assert store.read_bytes() == before
    assert looprig("migrate", "--store", store).out == "Migrated the tables from version 1 to 2.\n"
    assert looprig("verify", "--store", store).out.endswith("No damage in 2 sessions.\n")


def test_sessions_goes_past_a_page_and_past_damage(looprig, converse, tmp_path, monkeypatch):
    monkeypatch.setattr("looprig_trio._cli._reading.PAGE", 2)
    monkeypatch.setenv("LOOPRIG_STORE", str(store := tmp_path / "s.db"))
    for id in "abcde":
        converse(store, id)
    sql(store, "UPDATE looprig_sessions SET details = x'00' WHERE id = 'b'")
    listed = looprig("sessions", "--json")
    assert [row["id"] for row in listed.json] == list("acde")
    listed.complains("such as 'b'")
    assert [row["ok"] for row in looprig("verify", "--json").json] == [True, False, True, True, True]
    assert looprig("verify", "a", "e").out.endswith("No damage in 2 sessions.\n")


def test_text_stays_text(looprig, converse, tmp_path):
    converse(store := tmp_path / "s.db", "s", "hostile", f"{rigs.HOSTILE}\n    9  forged")
    for options in [], ["--full"], ["--json"]:
        shown = looprig("show", "s", "--store", store, *options).out
        assert shown.replace("\n", "").isprintable()
        assert "\n    9  forged" not in shown
    assert rigs.HOSTILE in looprig("tail", "s", "--store", store, "--json", "-n", "2").json[0]["text"]
    assert looprig("show", "\x1b[2J", "--store", store).err[:-1].isprintable()


@pytest.mark.parametrize(
    ("damage", "seqs", "words"),
    [
        ("DELETE FROM looprig_records WHERE {records} AND {seq} IN (4, 6)", [4, 6], "it is missing"),
        ("DELETE FROM looprig_records WHERE {records} AND {seq} = 8", [8], "it is missing"),
        ("UPDATE looprig_sessions SET tip = 7 WHERE id = 's'", [8], "past its end"),
        ("DELETE FROM looprig_blobs WHERE {blobs}", [4, 6, 7], "is missing"),
        ("UPDATE looprig_blobs SET data = substr(data, 2) WHERE {blobs}", [4, 6, 7], "damaged blob"),
        ("UPDATE looprig_records SET data = substr(data, 2) WHERE {records} AND {seq} = 5", [5], "not a record"),
    ],
)
def test_verify_finds_damage(looprig, converse, database, damage, seqs, words):
    rig = lr.Rig(rigs.main, rigs.child, limits=lr.Limits(inline_record_bytes=600))
    for id in "s", "t":
        converse(database, id, "x" * 700, rig=rig)
    assert looprig("verify", "--store", database).status == 0
    sql(database, damage)
    verified = looprig("verify", "--store", database, "--json")
    verified.complains("damage in 1 of 2 sessions")
    damaged, sound = verified.json
    assert [problem["seq"] for problem in damaged["problems"]] == seqs
    assert words in damaged["problems"][0]["message"]
    assert sound == {"id": "t", "ok": True, "events": 8, "problems": []}


def test_verify_replays_and_show_prints_up_to_the_damage(looprig, converse, tmp_path):
    converse(store := tmp_path / "s.db", "s", "hello")
    stray = codec.seal(codec.to_fields(lr.event.TurnStarted(seq=5, loop="main", loop_id="main", turn_id="?")))
    sql(store, f"UPDATE looprig_records SET data = x'{stray.hex()}' WHERE {{seq}} = 5")
    assert "record 5 of session 's' cannot be decoded: it contradicts" in looprig("verify", "--store", store).out
    looprig("timeline", "s", "--store", store, "-o", "-").complains("record 5")
    sql(store, "UPDATE looprig_records SET data = x'00' WHERE {seq} = 5")
    shown = looprig("show", "s", "--store", store, "--json")
    shown.complains("record 5")
    assert len(shown.json) == 4
    sql(store, "UPDATE looprig_sessions SET tip = 1000000000")
    assert "There may be more" in looprig("verify", "--store", store).out


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE looprig_sessions SET tip = 0",
        "DELETE FROM looprig_sessions",
        "UPDATE looprig_sessions SET due = 0",
        None,
    ],
)
def test_verify_looks_beyond_the_records(looprig, converse, tmp_path, damage):
    converse(store := tmp_path / "s.db", "s", "hello")
    if damage:
        sql(store, damage)
    else:
        with closing(sqlite3.connect(store)) as db:
            [(page,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'looprig_sessions_due'")
        with store.open("r+b") as file:
            file.seek((page - 1) * 4096)
            file.write(bytes(4096))
    looprig("verify", "--store", store).complains("damage")


def test_verify_reads_the_files_of_checkpoints(looprig, converse, database, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes").write_bytes(b"precious")
    converse(database, "s", "one", "two", rig=lr.Rig(rigs.main, rigs.child, workspace=lr.Workspace(root)))
    assert looprig("verify", "--store", database).status == 0
    digest = hashlib.sha256(b"precious").hexdigest()
    sql(database, f"DELETE FROM looprig_blobs WHERE digest = '{digest}'")
    assert looprig("verify", "--store", database).out.count(f"{digest} is missing") == 1
    sql(database, "DELETE FROM looprig_blobs")
    looprig("verify", "--store", database).complains("found damage")


def test_no_password_is_printed(looprig, converse, postgres_server, tmp_path, monkeypatch):
    converse(store := tmp_path / "s.db", "s")
    url = postgres_server.url("postgres", "nobody:hunter2")
    for arguments in [
        ["sessions", "--store", url],
        ["sessions", "--store", url.replace("hunter2", "hunter2@hunter2/")],
        ["sessions", "--store", url.replace("postgresql", "postgresql+psycopg")],
        ["sessions", "--store", url.replace("://", ":/")],
        ["sessions", "--store", url.replace("://", "//")],
        ["sessions", "--store", url.removeprefix("postgresql://")],
        ["sessions", "--store", url.replace("://", ":/") + "/"],
        ["sessions", "--store", "user=nobody password=hunter2"],
        ["sessions", "--store", store, url],
        ["sessions", f"--stor={url}"],
        ["sessions", "--store", store, "--state", url],
        ["show", url, "--store", store],
        ["chat", url],
        [url],
    ]:
        done = looprig(*arguments)
        assert done.status in (1, 2)
        assert "hunter2" not in done.out + done.err, arguments
        if arguments[1:-1] == ["--store"]:
            with monkeypatch.context() as patch:
                patch.setenv("LOOPRIG_STORE", arguments[-1])
                assert "hunter2" not in looprig("sessions").err, arguments


def test_mistakes_get_one_line(looprig, converse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("broken_rig.py").write_text("x = 1\n1 / 0\n")
    Path("notes.txt").write_text("not a database, and long enough to say so")
    converse("s.db", "s")
    looprig("show", "s").complains("Missing option '--store'", 2)
    looprig("sessions", "--store", "notes.txt").complains("not a SQLite database")
    looprig("timeline", "s", "--store", "s.db", "-o", "no/such/page.html").complains("No such file")
    looprig("timeline", "s", "--store", "s.db", "-o", "./s.db").complains("is the store", 2)
    looprig("chat", "app").complains("MODULE:RIG", 2)
    looprig("chat", "cli.rigs:rig", "--session", "s").complains("needs --store", 2)
    looprig("chat", "no_such_module:rig").complains("No module named")
    looprig("chat", "no_such_file.py:rig").complains("No such file")
    looprig("chat", "broken_rig:rig").complains("broken_rig.py, line 2")
    looprig("chat", "cli.rigs:main").complains("is a Loop, not a Rig; the rigs in cli.rigs are: rig, impatient")
    assert "Commands:" in looprig().err


@pytest.mark.parametrize(("missing", "extra"), [("click", "cli"), ("psycopg", "postgres")])
def test_a_missing_extra_names_its_install_command(missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; from looprig_trio._cli import main; main()"
    command = [sys.executable, "-c", code, "sessions", "--store", "postgresql:///never_reached"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"in a clone of looprig-trio, run pip install '.[{extra}]'" in done.stderr


@pytest.mark.parametrize("command", [["show", "s"], READS[-1], ["chat", "cli.rigs:rig", "--session", "s"]])
def test_a_closed_pipe_ends_a_command_quietly(converse, tmp_path, command):
    converse(store := tmp_path / "s.db", "s", "hello")
    reading, writing = os.pipe()
    os.close(reading)
    command = [Path(sys.executable).with_name("looprig"), *command, "--store", store]
    done = subprocess.run(command, input=b"hi\n", stdout=writing, stderr=subprocess.PIPE, cwd=Path(__file__).parents[1])
    os.close(writing)
    assert done.returncode == 128 + signal.SIGPIPE
    assert done.stderr in (b"", b"Resumed session s.\n")


@pytest.mark.parametrize("exists", [False, True])
def test_a_timeline_is_for_its_owner_alone(looprig, converse, tmp_path, exists):
    store, page = tmp_path / "s.db", tmp_path / "s.html"
    converse(store, "s", "hello")
    if exists:
        page.write_text("earlier" * 100_000)
        page.chmod(0o644)
    assert looprig("timeline", "s", "--store", store, "-o", page).status == 0
    assert page.stat().st_mode & 0o777 == 0o600
    assert page.read_text().rstrip().endswith("</html>")
