"""Two processes that want one session."""

import contextlib
import os
import signal
import sqlite3
import time

import pytest

import looprig_trio as lr
from looprig_trio import event as ev
from processes.effects import recorded, wait_for
from processes.plans import send

pytestmark = pytest.mark.parametrize("scene", ["sqlite", "postgres"], indirect=True)


def freeze(scene, process):
    """On SQLite, between its transactions: frozen inside one, it would keep the file's write lock."""
    with contextlib.ExitStack() as stack:
        if not scene.store.startswith("postgresql"):
            database = stack.enter_context(contextlib.closing(sqlite3.connect(scene.store, timeout=60)))
            database.execute("BEGIN IMMEDIATE")
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)


def test_a_frozen_owner_that_wakes_after_a_takeover_stores_and_starts_nothing(scene):
    old = scene.start([send("first", "wait")], [send("second", "wait")], lease_ttl=1.5, fresh=True)
    scene.wait_for_effect("first")
    freeze(scene, old)
    new = scene.start(wait=True, lease_ttl=600)
    scene.wait_for_effect("second")
    stored = scene.events(ev.Event)

    scene.release("first")
    old.send_signal(signal.SIGCONT)
    assert old.last_words() == "faulted: JournalLeaseLostError"
    assert scene.events(ev.Event) == stored

    scene.release("second")
    assert new.last_words() == "unknown ok"
    assert [(effect["label"], effect["pid"]) for effect in recorded(scene.directory)] == [
        ("first", old.pid),
        ("second", new.pid),
    ]


def test_a_tool_may_outlast_the_lease_while_another_process_waits_its_turn(scene):
    owner = scene.start([send("slow", "wait")], lease_ttl=2)
    scene.wait_for_effect("slow")
    waiter = scene.start(wait=True, lease_ttl=600)
    time.sleep(2.5)
    wait_for(lambda: waiter.lines)
    with pytest.raises(lr.errors.LeaseHeldError) as refusal:
        scene.use_runtime(lambda runtime: runtime.session("s"))
    assert f":{owner.pid}:" in refusal.value.holder
    assert waiter.poll() is None

    scene.release("slow")
    assert owner.last_words() == waiter.last_words() == "ok"
    assert scene.labels() == ["slow"]
    lives = scene.events(ev.LeaseFence | ev.SessionStopped)
    assert [type(event) for event in lives] == [ev.LeaseFence, ev.SessionStopped] * 2
