"""`check_rig` on the rig of each example. Commands, searches and the database are real."""

import importlib
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel, check_rig

from . import services

EXAMPLES = Path(__file__).parents[2] / "examples"
RUNS = 50


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def answered_or_interrupted(outcomes):
    assert all(isinstance(each, lr.Reply | lr.errors.TurnInterruptedError) for each in outcomes), outcomes


def test_every_example_with_a_rig_is_checked_here():
    with_rigs = {path.stem for path in EXAMPLES.glob("*.py") if "lr.Rig(" in path.read_text()}
    assert with_rigs == {name.removeprefix("test_") for name in globals() if name.removeprefix("test_") in with_rigs}


def test_explore_teardown(capsys):
    runpy.run_path(str(EXAMPLES / "explore_teardown.py"), run_name="__main__")
    _, first, second, mended = capsys.readouterr().out.split("== ")
    assert "a lamp left the stock with no order" in first
    assert "the lamp was ordered twice" in second
    assert re.search(r"all \d+ orders pass", mended)


def test_survive_a_crash(example):
    module, charged = example("survive_a_crash"), []

    class Bank:
        async def charge(self, customer):
            await trio.lowlevel.checkpoint()
            charged.append(customer)

        async def customers(self):
            return charged

    def verify(outcomes):
        answered_or_interrupted(outcomes)
        assert charged == module.CUSTOMERS[: 4 if isinstance(outcomes[0], lr.Reply) else len(charged)]

    def make():
        charged.clear()
        return module.rig, verify

    assert check_rig(make, "Charge every customer once.", deps=lambda _: Bank()).exhausted


def test_approve_later(example, tmp_path):
    module, settings = example("approve_later"), tmp_path / "settings.toml"

    def verify(outcomes):
        answered_or_interrupted(outcomes)
        said = getattr(outcomes[0], "text", "")
        assert not said.startswith("Debugging is off") or settings.read_text() == "debug = false\n"
        assert not said.startswith("I changed nothing") or settings.read_text() == "debug = true\n", said

    def make():
        settings.write_text("debug = true\n")
        return module.make_rig(tmp_path), verify

    assert check_rig(make, module.TASK).exhausted


def test_embed_in_service(example):
    module, shops = example("embed_in_service"), []

    def verify(outcomes):
        answered_or_interrupted(outcomes)
        if isinstance(outcomes[0], lr.Reply):
            assert (outcomes[0].text, [*shops[0].packed.values()]) == ("Your teapot is packed.", ["teapot"])

    def make():
        shops[:] = [module.Shop(packing_seconds=5)]
        trio.lowlevel.spawn_system_task(shops[0].packer)
        return module.rig, verify

    check_rig(make, "teapot", deps=lambda _: shops[0], max_runs=RUNS)


def test_coding_team(example, tmp_path):
    module = example("coding_team")

    def make():
        for name, text in module.PROJECT.items():
            (tmp_path / name).write_text(text)
        return module.make_rig(tmp_path), answered_or_interrupted

    assert "the timing of real processes" in check_rig(make, module.TASK, max_runs=RUNS // 4).not_tried


def test_review_team(example, tmp_path):
    module = example("review_team")
    (tmp_path / "a.py").write_text("# TODO: write it\n")
    options = module.Options(directory=tmp_path, store=tmp_path / "unused.db", model=None, base_url=None, resume=None)

    rig = module.make_rig(options)
    check_rig(lambda: (rig, answered_or_interrupted), "Review the directory.", max_runs=RUNS // 4)


def test_support_desk(example):
    module, banks = example("support_desk"), []

    def make():
        banks[:] = [module.Bank()]

        def verify(outcomes):
            answered_or_interrupted(outcomes)
            assert len(banks[0].orders) <= 1, "the refund was ordered twice"

        return module.rig, verify

    check_rig(make, module.COMPLAINT, deps=lambda _: banks[0], max_runs=RUNS)


def test_two_replicas(example):
    def verify(outcomes):
        answered_or_interrupted(outcomes)
        assert "unknown" not in getattr(outcomes[0], "text", ""), "shipping is idempotent, so it runs again"

    assert check_rig(lambda: (example("two_replicas").rig, verify), "Ship the lamp", deps=lambda _: "A").exhausted


@pytest.mark.parametrize("replicas", [1, 2])
def test_fastapi_service(example, postgres_url, replicas):
    module, world, refunds = example("fastapi_service"), services.World(None, postgres_url), set()
    world.sql(module.TABLES)

    def verify(outcomes):
        answered_or_interrupted(outcomes)
        [count] = world.sql("select count(*) from refunds")
        assert count == 1 if getattr(outcomes[0], "text", "") == "Order 7 is refunded." else count <= 1
        refunds.add(count)

    def make():
        world.sql("delete from refunds")
        return module.make_rig(), verify

    options = {"deps": lambda _: world.pool(), "asyncio": True, "replicas": replicas, "max_runs": RUNS}
    result = check_rig(make, "Please refund order 7", **options)
    assert (refunds, result.not_tried[0]) == ({0, 1}, "the timing of real sockets and pipes")


def test_claims_office(example):
    module, effects = example("claims_office"), []

    class World:
        async def note(self, line):
            await trio.lowlevel.checkpoint()
            effects.append(line.split()[0])

        async def transfer(self, cents):
            await self.note("transfer")
            return "TX-1"

    def verify():
        assert effects.count("transfer") <= effects.count("reserve") <= 1

    def make():
        effects.clear()
        reader = lr.Loop("reader", model=FunctionModel(lambda _: '{"cents": 2500}'), output=module.Invoice)
        return lr.Rig(lr.Workflow("claim", partial(module.claim, release=2), delegates=["reader"]), reader), verify

    check_rig(make, module.Claim("Ada", ["tiles", "glass"]), deps=lambda _: World(), max_runs=20)
