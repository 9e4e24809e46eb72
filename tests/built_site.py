"""Checks of site/. `nox -s docs` builds it and then names this file, which the test suite does not collect."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MODULES = {
    module: ROOT / "site/api" / f"{page.stem}.html"
    for page in ROOT.glob("docs/api/*.md")
    for module in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
}


@pytest.mark.parametrize("name", sorted(MODULES))
def test_every_export_is_in_the_reference(name):
    module, html = importlib.import_module(name), MODULES[name].read_text()
    exports = [export for export in getattr(module, "__all__", ()) if not inspect.ismodule(getattr(module, export))]
    assert exports, f"{name} is public, and has no __all__"
    assert [export for export in exports if f'id="{name}.{export}"' not in html] == []


def test_an_attrs_class_shows_its_real_defaults():
    text = re.sub(r"<[^>]*>", "", MODULES["looprig_trio"].read_text())
    assert "queued_inputs: int = 64" in text


def test_search_knows_the_guides_and_the_reference():
    found = {entry["location"] for entry in json.loads((ROOT / "site/search/search_index.json").read_text())["docs"]}
    assert {"deploying.html#waiting-for-days", "api/looprig_trio.html#looprig_trio.SessionRef.ask"} <= found
