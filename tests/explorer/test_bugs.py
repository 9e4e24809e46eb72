"""Keeps the planted bugs in step with the source, between runs of `nox -s planted_bugs`."""

from pathlib import Path

import pytest

from .bugs import BUGS

HERE = Path(__file__).parent


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_a_bug_fits_in_one_place_and_names_a_test(bug):
    source = (HERE.parents[1] / bug.path).read_text("utf-8")
    planted = bug.plant(source)
    assert planted != source
    compile(planted, bug.path, "exec")
    assert any(f"def {bug.test}(" in path.read_text("utf-8") for path in HERE.glob("test_*.py"))
