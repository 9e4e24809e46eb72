"""Commands that change sessions with no rig."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import attrs
import pytest
import trio

import looprig_trio as lr
import team
from cli.test_commands import sql
from looprig_trio._journal.journals import Journals
from looprig_trio._journal.replay import replay, snapshot_lines
from serve import desk


@pytest.fixture
def owner(looprig, database):
    """Gives a runtime, and a function that runs a command in a thread beside it."""

    @asynccontextmanager
    async def owner(rig=desk.unguarded):
        async with lr.open_runtime(rig, store=database) as runtime:
            yield runtime, lambda *words: trio.to_thread.run_sync(looprig, *words, "--store", database)

    return owner


async def wait_of(runtime, id):
    with trio.fail_after(60):
        while not (waits := (await runtime.status(id)).waits):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return waits[0].id


async def test_commands_reach_a_live_owner(owner):
    async with owner() as (runtime, cli):
        session = await runtime.session("s")
        assert (await cli("interrupt", "s")).out == "No turn was running.\n"
        ticket = session.ticket((await cli("send", "s", "refund")).out.split()[-1].rstrip("."))
        gate = await wait_of(runtime, "s")
        (await cli("answer", "s", "1", "deny")).complains("not_found")
        (await cli("answer", "s", gate, "approve", "--arguments", "{")).complains("not JSON", 2)
        assert (await cli("answer", "s", gate, "approve", "--arguments", '{"amount": 2}')).out == "Answered: approve.\n"
        assert "refunded 2" in (await ticket.reply()).text

        ticket = await session.submit("order")
        assert (await cli("complete", "s", await wait_of(runtime, "s"), "shipped")).out == "Completed.\n"
        assert (await ticket.reply()).text == "got shipped"
        await session.submit("order")
        await wait_of(runtime, "s")
        assert (await cli("interrupt", "s")).out == "Interrupted.\n"
        (await cli("send", "nobody", "hi")).complains("no session 'nobody'")


async def test_with_no_owner_commands_wait_in_the_inbox_until_recovery(owner):
    async with owner() as (runtime, cli):
        ticket = await runtime.ref("s").submit("order")
        call = await wait_of(runtime, "s")
        await runtime.ref("s").shutdown()
        assert f"Deferred call {call}, due at 2" in (await cli("show", "s")).out
        assert "waiting for deferred result; due at 2" in (await cli("sessions")).out
        (await cli("complete", "s", "typo", "shipped")).complains("has no call 'typo'")
        (await cli("answer", "s", call, "deny")).complains("has no gate")
        for command in ["complete", "s", call, "lost", "--error"], ["send", "s", "hi"]:
            done = await cli(*command)
            assert (done.status, "waits in its inbox" in done.out) == (0, True)
        assert "Commands wait in its inbox." in (await cli("show", "s")).out
        [session] = await runtime.recover()
        assert "lost" in (await ticket.reply()).text
        await session.wait_idle()
        assert (await session.history())[-1].text == "got hi"


async def test_send_is_refused_for_a_session_with_input_hooks(owner):
    async with owner(desk.rig) as (runtime, cli):
        await runtime.session("s")
        (await cli("send", "s", "forbidden")).complains("input hooks")
        assert not (await runtime.status("s")).has_mail
        (await cli("send", "s", "forbidden", "--unscreened")).complains("not that word")
        assert "Sent as input" in (await cli("send", "s", "hi", "--unscreened")).out


def test_the_wait_for_a_frozen_owner_is_bounded(looprig, tmp_path):
    async def main():
        async with lr.open_runtime(desk.unguarded, store=tmp_path / "s.db") as runtime:
            await runtime.session("s")
            with ThreadPoolExecutor() as pool:  # waited for without a checkpoint, which freezes the owner
                done = pool.submit(looprig, "send", "s", "hi", "--timeout", 1, "--store", tmp_path / "s.db").result()
            assert (done.status, "has not answered within 1 s" in done.out) == (0, True)

    trio.run(main)


async def test_delete_older_than_leaves_what_is_new_owned_or_waiting(owner, database):
    async with owner() as (runtime, cli):
        for id in "old", "new", "owned", "mail", "delayed":
            await runtime.ref(id).ask("hi")
        await runtime.ref("delayed").submit("later", delay=3600)
        await runtime.ref("gated").submit("refund")
        await wait_of(runtime, "gated")
        for id in "old", "new", "mail", "delayed", "gated":
            await runtime.ref(id).shutdown()
        before_mail = await runtime.status("mail")
        await cli("send", "mail", "hi")
        assert not await runtime.delete_if_unchanged(before_mail)
        sql(database, "UPDATE looprig_sessions SET updated_at = updated_at - 7200 WHERE id != 'new'")

        rest = "1 session. Left 4 as old, but in use, unfinished or unreadable.\n"
        assert (await cli("delete", "--older-than", "1h", "--dry-run")).out == f"Would delete old.\nWould delete {rest}"
        assert (await cli("delete", "old", "--dry-run")).out == "Would delete old.\n"
        assert (await cli("delete", "--older-than", "1h")).out == f"Deleted old.\nDeleted {rest}"
        assert [status.id for status in await runtime.list_sessions()] == ["delayed", "gated", "mail", "new", "owned"]
        (await cli("delete", "--older-than", "30")).complains("such as 30d", 2)
        for arguments in [], ["new", "--older-than", "1d"]:
            (await cli("delete", *arguments)).complains("not both", 2)


async def test_show_and_sessions_say_why_a_turn_failed(owner):
    async with owner() as (runtime, cli):
        with pytest.raises(lr.errors.TurnFailedError):
            await runtime.ref("s").ask("fail")
        [trouble] = (await runtime.status("s")).trouble
        assert f"failed turn {trouble.id}: model_error" in (await cli("show", "s")).out
        assert "TROUBLE: 1 failed turn: model_error" in (await cli("sessions")).out
        await runtime.ref("s").dismiss(trouble.id)
        assert "Its last turn failed: model_error" in (await cli("show", "s")).out


async def test_verify_compares_the_snapshot_with_the_replay():
    class Stale(lr.MemoryStore):
        snapshot = None

        async def get_snapshot(self, session_id):
            return self.snapshot

    store = Stale()
    async with lr.open_runtime(desk.unguarded, store=store) as runtime:
        await runtime.ref("s").ask("hi")
        tip = (await runtime.status("s")).last_seq
        state = await replay(Journals(store, 10), "s", tip)
        store.snapshot = tip, b"".join(snapshot_lines(state, "s"))
        assert (await runtime.verify("s")).ok
        store.snapshot = tip, b"".join(snapshot_lines(attrs.evolve(state, usage=lr.Usage(1, 1)), "s"))
        [problem] = (await runtime.verify("s")).problems
        assert (problem.seq, "snapshot" in problem.message) == (tip, True)


async def test_one_child_is_found_read_and_stopped(owner):
    async with owner(team.rig) as (runtime, cli), runtime.ref("s").subscribe() as events:
        ticket = await runtime.ref("s").submit("ask coder deploy")
        async for event in events:
            if isinstance(event, lr.event.GateOpened):
                break
        assert f"Child {event.loop_id} is at work for lead" in (await cli("show", "s")).out
        assert (await cli("history", "s", "--loop", event.loop_id)).out == "user       deploy\nassistant  deploy {}\n"
        assert (await cli("history", "s", "--json")).json[0]["content"][0]["text"] == "ask coder deploy"
        for command in "history", "interrupt":
            (await cli(command, "s", "--loop", "nobody")).complains(event.loop_id)
        assert (await cli("interrupt", "s", "--loop", "coder")).out == "Interrupted.\n"
        assert "was stopped" in (await ticket.reply()).text
