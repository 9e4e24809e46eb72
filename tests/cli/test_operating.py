"""Finding trouble and money, retrying, dismissing, checking a deploy, and sending through a rig's hooks."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from cli import shop
from cli.test_commands import sql
from cli.test_remote import owner, wait_of  # noqa: F401


@pytest.fixture(autouse=True)
def outage(monkeypatch):
    monkeypatch.setattr(shop, "outage", {"fail"})
    monkeypatch.setattr(shop, "asked", [])


@pytest.fixture
def serving(owner):  # noqa: F811
    return lambda rig=shop.rig: owner(rig)


async def run(runtime, id, *inputs):
    """Take each input to its end, and return their ids."""
    ids = []
    for input in inputs:
        ids.append((await runtime.ref(id).submit(input)).id)
        assert await runtime.read_outcome(id, ids[-1], wait=60)
    return ids


async def gate(runtime, id):
    await runtime.ref(id).submit("refund")
    return await wait_of(runtime, id)


async def hold(runtime, id):
    await runtime.session(id)
    with trio.fail_after(60):
        while not (await runtime.status(id)).trouble:  # noqa: ASYNC110
            await trio.sleep(0.01)


def is_text(*outcomes):
    return all((each.out + each.err).replace("\n", "").isprintable() for each in outcomes)


async def test_sessions_filters_and_adds_up(serving, monkeypatch):
    monkeypatch.setattr("looprig_trio._cli._reading.PAGE", 2)
    async with serving(shop.billing) as (runtime, cli):
        await run(runtime, "z", "charge")
    async with serving() as (runtime, cli):
        for id, *inputs in ("a-1", "hi"), ("a-2", "fail", "odd"), ("b-1", "hi"):
            await run(runtime, id, *inputs)
        await gate(runtime, "b-2")
        await runtime.ref("b-1").set_values(n="1", paid=True)
        await runtime.ref("a-1").set_values(n=1, paid=True, note="a=[b]", odd="NaN")

        async def ids(*flags):
            return " ".join(row["id"] for row in (await cli("sessions", "--json", *flags)).json)

        for flags, expected in {
            "--prefix a-": "a-1 a-2",
            "--rig billing": "z",
            "--has-gates": "b-2",
            "--has-trouble": "a-2 z",
            "--no-trouble --no-gates": "a-1 b-1",
            "--where n=1 --where paid=true": "a-1",
            '--where n="1"': "b-1",
            "--where note=a=[b] --where odd=NaN": "a-1",
            "--order updated": "a-1 b-1 b-2 a-2 z",
            "--order updated --limit 3": "a-1 b-1 b-2",
        }.items():
            assert await ids(*flags.split()) == expected, flags
        for flags in ["--where", "n"], ["--where", "n=1", "--where", "n=2"], ["--prefix", ""], ["--limit", "0"]:
            (await cli("sessions", *flags)).complains("Invalid value", 2)

        tenant = await cli("sessions", "--prefix", "a-")
        assert re.search(r"\na-2 .* unpriced .* TROUBLE: 1 failed turn: model_error: down \\x1b", tenant.out)
        assert tenant.out.endswith("Total: 2 sessions, 1 in trouble, 220,000 tokens, $0.3500 + unpriced\n")
        assert "RIG" not in tenant.out
        assert re.search(r"RIG.*\nz .* billing ", (await cli("sessions")).out)
        for limit, has_more in (2, True), (4, True), (5, False):
            assert ("more match" in (await cli("sessions", "--limit", limit)).out) == has_more
        fine, odd = (await cli("sessions", "--prefix", "a-", "--json")).json
        assert (fine["cost"], [*fine["usage_by_model"]]) == ({"dollars": 0.35, "unpriced": []}, ["gpt-4o"])
        assert (odd["cost"]["dollars"], odd["trouble"][0]["kind"]) == (None, "failed_turn")
        shown = await cli("show", "a-2")
        assert "Model home-made \\x1b[2J: 100,000 in, 10,000 out; unpriced" in shown.out
        assert "\n  The conversation has moved on." in shown.out
        assert is_text(tenant, shown)

        await runtime.fork("b-1", id="copy")
        assert "from b-1, where its history cost 110,000 tokens" in (await cli("show", "copy")).out

        monkeypatch.setitem(sys.modules, "genai_prices", None)
        assert not re.search(r"\$0|unpriced|COST|Cost", (await cli("sessions")).out + (await cli("show", "a-2")).out)
        assert (await cli("sessions", "--json")).json[0]["cost"] is None


@pytest.mark.parametrize("is_owned", [True, False])
async def test_retry_goes_on_past_what_it_cannot_retry(serving, is_owned):
    async with serving() as (runtime, cli):
        await gate(runtime, "held")
    async with serving(shop.without_refund) as (runtime, cli):
        await hold(runtime, "held")
        await runtime.ref("held").shutdown()
        for each in [("s", "fail"), ("on", "fail", "hi"), ("m", "mail")]:
            await run(runtime, *each)
        for id in () if is_owned else ("s", "on", "m"):
            await runtime.ref(id).shutdown()
        shop.outage.clear()
        shop.asked.clear()
        (await cli("retry", "s", "typo\x1b")).complains("has no trouble 'typo\\x1b'")
        (await cli("retry", "nobody")).complains("no session")
        for words in [], ["s", "--all"], ["s", "--prefix", "s"], ["--dry-run"]:
            (await cli("retry", *words)).complains("or else --all", 2)
        (await cli("retry", "--all", "--dry-run")).complains("1 would be retried, 3 refused")
        assert not (await runtime.status("s")).has_mail

        done = await cli("retry", "--all")
        done.complains(f"1 {'retried' if is_owned else 'queued'}, 3 refused")
        for pattern in (
            "on: .* has moved on",
            "m: unknown call 'mail' .* not run again",
            "held: .* looprig interrupt held",
        ):
            assert re.search(f"refused +{pattern}", done.out)
        if not is_owned:
            (await cli("retry", "s")).complains("1 not sent")
            assert (await cli("retry", "s", "--force")).out.endswith("1 queued.\n")
        await (await runtime.session("s")).wait_idle()
        assert shop.asked == ["fail"]
        assert (await cli("retry", "s")).out == "No such trouble.\n"


async def test_a_workflow_is_settled_and_then_retried(serving):
    async with serving(shop.billing) as (runtime, cli):
        ref = runtime.ref("s")
        failed, charged, _ = await run(runtime, "s", "fail", "charge", "fine")
        await run(runtime, "caught", "caught charge")
        assert "It is not run again" in (await cli("show", "caught")).out
        [step] = [each.id for each in (await ref.status()).trouble if each.is_step]
        assert (await cli("dismiss", "s", step)).status == 0  # which does not settle it
        refused = await cli("retry", "s", charged)
        assert (refused.status, f"before a retry: looprig complete s {step} JSON" in refused.out) == (1, True)
        await cli("complete", "s", step, "12")
        shop.outage.clear()
        assert (await cli("dismiss", "s", failed)).status == 0
        for id in failed, charged:
            assert (await cli("retry", "s", id)).out == f"retried    s: failed turn {id}\n1 retried.\n"
        assert [(await ref.ticket(id).reply()).output for id in (failed, charged)] == [0, 12]

        [charged] = await run(runtime, "s", "charge")
        await ref.shutdown()
        await cli("complete", "s", (await ref.status()).trouble[0].id, "13")
        (await cli("retry", "s")).complains("1 not sent")
        assert (await cli("retry", "s", "--force")).status == 0
        await (await runtime.session("s")).wait_idle()
        assert (await ref.ticket(charged).reply()).output == 13


async def test_dismiss_by_kind_filter_and_id(serving, database):
    async with serving() as (runtime, cli):
        for id in "a", "b":
            await run(runtime, id, "fail", "mail", "fail")
        await runtime.ref("b").shutdown()
        (await cli("dismiss", "b", "typo")).complains("has no trouble")
        assert (await cli("dismiss", "--kind", "failed_turn", "--dry-run")).out.endswith("4 would be dismissed.\n")
        assert (await cli("dismiss", "--kind", "failed_turn")).out.endswith("2 dismissed, 2 queued.\n")
        (await cli("dismiss", "--kind", "failed_turn")).complains("2 not sent")
        assert len(sql(database, "SELECT 1 FROM looprig_inbox")) == 2
        await runtime.session("b")
        assert (await cli("dismiss", "--prefix", "a")).out.endswith("\n1 dismissed.\n")
        assert [each.kind for each in (await runtime.status("b")).trouble] == ["unknown_outcome"]
        assert re.search(r"TroubleDismissed +\w+", (await cli("show", "b")).out)


def test_a_frozen_owner_costs_one_timeout_and_not_one_for_each_session(looprig, tmp_path, monkeypatch):
    monkeypatch.setattr("looprig_trio._cli._sweep._SESSIONS_AT_ONCE", 2)
    command = "dismiss", "--all", "--timeout", 1, "--store", tmp_path / "s.db"

    async def main():
        async with lr.open_runtime(shop.rig, store=tmp_path / "s.db") as runtime:
            for number in range(30):
                await run(runtime, f"s{number}", "fail", "fail")
            with ThreadPoolExecutor() as pool:  # waited for without a checkpoint, which freezes the owner
                began = time.monotonic()
                pool.submit(looprig, *command).result().complains("2 queued, 58 not sent")
                pool.submit(looprig, *command).result().complains("60 not sent")
                assert time.monotonic() - began < 10

    trio.run(main)


async def test_delete_takes_the_filters_and_names_the_trouble_that_goes(serving):
    async with serving() as (runtime, cli):
        for id, input in ("a-1", "hi"), ("a-2", "mail"), ("b-1", "hi"):
            await run(runtime, id, input)
            await runtime.ref(id).shutdown()
        (await cli("delete", "a-1", "--prefix", "a")).complains("go with --older-than", 2)
        (await cli("delete", "--older-than", "0s", "--prefix", "")).complains("empty", 2)
        old = "delete", "--older-than", "0s", "--prefix", "a-"
        assert (await cli(*old, "--no-trouble")).out == "Deleted a-1.\nDeleted 1 session.\n"
        done = await cli(*old)
        assert (done.status, done.out) == (0, "Deleted a-2.\nDeleted 1 session.\n")
        assert "a-2 had trouble: 1 unknown outcome" in done.err
        assert [each.id for each in await runtime.list_sessions()] == ["b-1"]


async def test_check_lists_what_a_rig_would_hold_and_only_reads(serving, database):
    async with serving() as (runtime, cli):
        await gate(runtime, "s")
    async with serving(shop.billing) as (runtime, cli):
        await runtime.ref("w").submit("nap")
        await wait_of(runtime, "w")

    def contents():
        rows = [sql(database, f"SELECT * FROM looprig_{table}") for table in ("sessions", "records", "inbox")]
        return rows, isinstance(database, Path) and database.read_bytes()

    before = contents()
    fine, broken = await cli("check", "cli.shop:rig"), await cli("check", "cli.shop:without_refund")
    assert (fine.status, "will not run: 'billing'" in fine.out) == (0, True)
    broken.complains("could not carry on 1 of its 1 unfinished session")
    assert re.match(r"HELD +s \S+: the loop 'shop' has no tool named 'refund'", broken.out)
    [found] = (done := await cli("check", "cli.shop:without_pay", "--json")).json
    assert (done.status, found["ok"], found["held"][0]["session_id"], found["other_rigs"]) == (1, False, "w", ["shop"])
    assert contents() == before
    sql(database, "DELETE FROM looprig_records WHERE {records} AND {seq} = 4")
    assert (await cli("check", "cli.shop:rig")).out.startswith("UNREADABLE  s: ")


@pytest.mark.parametrize("is_owned", [True, False])
async def test_a_rigs_hooks_see_text_before_it_is_stored(serving, database, is_owned):
    rig = "--rig", "cli.shop:redacting"
    async with serving(shop.redacting) as (runtime, cli):
        gate_id = await gate(runtime, "g")
        await runtime.ref("d").submit("order")
        call = await wait_of(runtime, "d")
        await run(runtime, "s", "hi")
        for id in () if is_owned else "gds":
            await runtime.ref(id).shutdown()
        for command in [
            ["send", "s", "hunter2"],
            ["schedule", "s", "daily", "hunter2", "--cron", "0 9 * * *"],
            ["answer", "g", gate_id, "deny", "--reason", "hunter2"],
            ["complete", "d", call, "hunter2"],
        ]:
            refused = await cli(*command)
            refused.complains("--rig")
            refused.complains("--unscreened")
            (await cli(*command, "--rig", "cli.shop:billing")).complains("rig 'shop', and this one is 'billing'")
            done = await cli(*command, *rig, "--deps", "cli.shop:deps")
            assert (done.status, "waits in its inbox" in done.out) == (0, not is_owned)
            assert bool((await runtime.status(command[1])).holder) == is_owned
        inbox = str(sql(database, "SELECT * FROM looprig_inbox"))
        assert "hunter2" not in inbox
        assert is_owned or "***" in inbox
        (await cli("send", "s", "on asyncio", *rig, "--unscreened")).complains("not both", 2)
        (await cli("send", "s", "on asyncio", "--asyncio")).complains("of a --rig", 2)
        (await cli("send", "nobody", "hi", *rig)).complains("no session")
        assert (await cli("send", "s", "on asyncio", *rig)).status == 1
        for id in "gds":
            await (await runtime.session(id)).wait_idle()
            shown = (await cli("show", id)).out
            assert ("***" in shown, "hunter2" in shown) == (True, False)
        assert "*** for d" in (await cli("show", "d")).out


def test_hooks_run_on_asyncio(spawn, looprig, converse, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    converse(store := tmp_path / "s.db", "s", rig=shop.redacting)
    options = "--store", store, "--rig", "shop:redacting", "--deps", "shop:deps", "--asyncio"
    done = spawn("send", "s", "on asyncio", *options).finish()
    assert (done.status, done.err, "waits in its inbox" in done.out) == (0, "", True)
    spawn("send", "nobody", "hi", *options).finish().complains("no session")


async def test_a_module_as_the_filter_for_a_rig_is_no_all_clear(serving):
    async with serving() as (runtime, cli):
        await run(runtime, "a", "fail")
        for command in "sessions", "retry":
            done = await cli(command, "--rig", "cli.shop:rig")
            assert (done.status, "takes a rig's name" in done.err) == (2, True)
