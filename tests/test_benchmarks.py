"""The project's own benchmarks still run, and pass their own checks. No time is judged."""

import importlib
import json
import math
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from processes.effects import record, recorded

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SHARED = ["turn --size 1", "many --size 20 --mode sqlite", "stream --size 300", "ask --size 10", "http --size 10"]
GROWTH = ["length --size 100", "restore --size 10", "idle --size 20", "churn --size 20 --mode sqlite"]
WORKFLOWS = ["workflow --size 2 --mode sqlite-asyncio", "growth --size 20", "asleep --size 5"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("script", "arguments"),
    [(script, each) for script in ("ours.py", "floor.py") for each in SHARED]
    + [("growth.py", each) for each in GROWTH]
    + [("workflows.py", each) for each in WORKFLOWS]
    + [("search.py", each) for each in ("pages --size 300", "index --size 100")]
    + [("ours.py", "many --size 20 --gc-threshold 50000"), ("aio.py", "--turns 2 --rounds 1")]
    + [("checkpoint.py", "--files 30")],
)
def test_a_workload_gives_its_figures(script, arguments, benchmark_module):
    with benchmark_module("provider").provider() if arguments.startswith("http") else nullcontext() as url:
        http = ["--mode", "http", "--url", url] if url else []
        figures = json.loads(run(script, *arguments.split(), *http))
    assert figures
    assert all(math.isfinite(figure) for figure in figures.values())
    assert not figures.get("unclean")


def test_the_page_has_each_section_with_the_columns_that_a_run_writes(benchmark_module):
    page = (BENCHMARKS.parent / "docs/performance.md").read_text("utf-8")
    for section in benchmark_module("rows").SECTIONS:
        header = page.split(f"<!-- {section.name}: written by benchmarks/run.py -->")[1].strip().splitlines()[0]
        assert [cell.strip() for cell in header.split("|")[1:-1]] == section.header


def test_only_close_rivals_and_named_peers_get_a_second_round(benchmark_module):
    races = benchmark_module("races")
    seconds = {races.OURS: 9, "stores less": 0.1, "best": 1, "second": 1.1, "third": 1.2, "slow": 2, races.DBOS: 3}
    results = {(name, "sqlite"): {"seconds": took} for name, took in seconds.items()}
    assert races.far_behind(results, aside=["stores less"]) == {("third", "sqlite"), ("slow", "sqlite")}


def test_temporal_is_left_out_where_it_is_not_installed(benchmark_module, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not benchmark_module("races").temporal_if_installed()
    assert "temporalio-cli" in capsys.readouterr().err


@pytest.mark.usefixtures("postgres_server")  # which skips where none is installed
def test_a_stop_on_postgres_is_clean_and_leaves_no_lease():
    figures = json.loads(run("replicas.py", "stop", "--size", "20"))
    assert (figures["unclean"], figures["held"]) == (0, 0)
    assert figures["seconds"] > 0


def test_a_turn_enters_no_more_frames_than_it_may():
    """A count, which the script judges, and no time."""
    assert json.loads(run("frames.py")).keys() == {"session", "ref", "cycle"}


def test_an_old_session_wakes_with_its_snapshot_and_without(tmp_path):
    for step in "write", "wake", "replay":
        figures = json.loads(run("old_session.py", step, tmp_path / "old.db", "--size", "120"))
        assert step == "write" or figures["seconds"] > 0


@pytest.fixture(scope="module")
def soaked(tmp_path_factory):
    directory = tmp_path_factory.mktemp("soak") / "kept"
    return directory, run("soak.py", "--minutes", "0.06", "--sessions", "6", "--keep", directory)


def test_a_short_soak_breaks_no_rule(soaked):
    assert soaked[1].split()[-2:] == ["violations", "0"]


def test_the_audit_of_the_soak_notices_a_healthy_session_that_failed(soaked, monkeypatch, benchmark_module):
    soak = benchmark_module("soak")
    monkeypatch.setattr(benchmark_module("soak_audit"), "POISONED", "another")
    assert soak.Audit(soaked[0]).counts["healthy sessions that failed"] == 1


def test_the_audit_of_the_soak_notices_what_is_broken(soaked, tmp_path, benchmark_module):
    soak, directory = benchmark_module("soak"), shutil.copytree(soaked[0], tmp_path / "copy")
    lines = recorded(directory)
    last = {line["kind"]: line for line in lines}
    for line in (
        last["charge"],
        last["finalized"],
        last["finished"] | {"call_id": "with no result", "pid": 0},
        last["charge"] | {"label": "nobody asked", "call_id": "for this"},
        last["accepted"] | {"label": "never stored"},
        last["read"] | {"checksum": last["read"]["checksum"] + 1},
        last["shutdown"] | {"seconds": 30, "failures": ["hub_stop"]},
        *[last["sample"] | {"MiB": 10**4, "descriptors": 10**4}] * (soak.SAMPLES // 3),
    ):
        record(directory, **line)
    assert soak.Audit(directory).violations.keys() == {
        "no tool runs twice",
        "finalizers run once",
        "finished results are kept",
        "effects are reported",
        "every input ends once",
        "readers see no gap or repeat",
        "shutdowns keep their bound",
        "only wedged tools spoil a shutdown",
        "MiB stay level",
        "descriptors stay level",
    }
