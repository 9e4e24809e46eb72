"""A few seeds of the simulator. `nox -s simulate` runs many."""

from pathlib import Path

import pytest

from fleet.bugs import BUGS
from fleet.simulation import simulate
from looprig_trio._journal.reader import Reader


@pytest.mark.parametrize("seed", range(4))
def test_a_fleet_keeps_its_promises(seed):
    outcome = simulate(seed)
    assert not outcome.broken, outcome.report
    assert outcome.commands > 50


def test_a_failure_tells_its_story_and_its_seed_repeats_it(monkeypatch):
    monkeypatch.setattr(Reader, "read", Reader.read_now)  # so that readers fail in any outage
    outcome = next(outcome for outcome in map(simulate, range(1, 60, 3)) if outcome.broken)
    verdict, _, *story, advice = outcome.report.splitlines()
    assert verdict.startswith(f"Seed {outcome.seed} breaks the promise 'no call fails")
    assert any("fault: " in line for line in story)
    assert advice.endswith(f"--seed {outcome.seed}")
    assert simulate(outcome.seed) == outcome


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_a_planted_bug_fits_in_one_place(bug):
    source = (Path(__file__).parents[2] / bug.path).read_text("utf-8")
    planted = bug.plant(source)
    assert planted != source
    compile(planted, bug.path, "exec")
