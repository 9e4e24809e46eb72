"""A short run of benchmarks/kills.py."""

import trio

from processes import replicas, workflows
from processes.chaos import audit, disturb_three_workers, kill_repeatedly
from processes.effects import record, recorded


def assert_promise_kept(found):
    assert (found.lost, found.repeated, found.misreported) == ([], [], [])
    assert set(found.failed) <= {"crash_limit"}
    assert found.accepted
    assert found.workers_cut_off


def test_kills_on_sqlite_lose_and_repeat_nothing(tmp_path):
    kill_repeatedly(tmp_path / "sessions.db", tmp_path, kills=12)
    assert_promise_kept(audit(tmp_path / "sessions.db", tmp_path))


def test_kills_and_freezes_on_postgres_lose_and_repeat_nothing(postgres_url, tmp_path):
    disturb_three_workers(postgres_url, tmp_path, faults=6)
    assert_promise_kept(audit(postgres_url, tmp_path))


def test_commands_sent_to_any_replica_are_applied_once_and_in_order(postgres_url, tmp_path):
    users = trio.run(lambda: replicas.disturb_replicas(postgres_url, tmp_path, kills=3, freezes=2, users=2))
    found = replicas.Audit(postgres_url, tmp_path, users)
    assert not any(found.broken.values()), found.broken
    assert found.counts["  through an inbox"]

    charged = next(line for line in recorded(tmp_path) if line["kind"] == "charge")
    record(tmp_path, **charged)
    users[0].tickets["never stored"] = "its id"
    broken = replicas.Audit(postgres_url, tmp_path, users).broken
    assert (broken["lost"], broken["repeated"]) == (["never stored"], [("charge", charged["label"])])


def test_workflows_on_sqlite_outlive_kills_and_their_audit_notices_a_second_effect(tmp_path):
    kill_repeatedly(tmp_path / "sessions.db", tmp_path, kills=6, serve=workflows.serve)
    journals = trio.run(workflows.finish_and_read, tmp_path / "sessions.db", tmp_path)
    counts, broken = workflows.audit(journals, tmp_path)
    assert not any(broken.values()), broken
    assert counts["runs of workflows"] > counts["workflows accepted"] > 0

    charged = next(line for line in recorded(tmp_path) if line["kind"] == "charge")
    record(tmp_path, **charged)
    record(tmp_path, kind="accepted", label="never stored")
    _, broken = workflows.audit(journals, tmp_path)
    assert (broken["lost"], broken["repeated"]) == (["never stored"], [charged["label"]])


def test_workflows_on_postgres_outlive_kills_and_freezes(postgres_url, tmp_path):
    disturb_three_workers(postgres_url, tmp_path, faults=4, serve=workflows.serve)
    counts, broken = workflows.audit(trio.run(workflows.finish_and_read, postgres_url, tmp_path), tmp_path)
    assert not any(broken.values()), broken
    assert counts["workflows accepted"]


def test_the_audit_notices_a_broken_promise(tmp_path):
    kill_repeatedly(tmp_path / "sessions.db", tmp_path, kills=1)
    charged = next(line for line in recorded(tmp_path) if line["kind"] == "charge")
    record(tmp_path, **charged)
    record(tmp_path, kind="accepted", label="never stored")
    record(tmp_path, kind="charge", label="never asked for", call_id="nobody's")
    found = audit(tmp_path / "sessions.db", tmp_path)
    assert (found.lost, found.repeated, found.misreported) == (
        ["never stored"],
        [charged["label"]],
        ["never asked for"],
    )
