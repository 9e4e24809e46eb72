"""The manual's code runs, its links lead somewhere, and its reference leaves nothing out."""

import os
import pkgutil
import re
import sys
import tomllib
from pathlib import Path

import attrs
import pytest
import trio

import looprig_trio
from provider_server import provider_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # tests/test_tutorial.py runs it
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)

RUN_BLOCKS = """
import ast, inspect, sys, trio
namespace = sys.modules["__main__"].__dict__
for block in sys.argv[1:]:
    code = compile(block, "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        trio.run(eval, code, namespace)
    else:
        exec(code, namespace)
for name, value in list(namespace.items()):
    if name.startswith("test_"):
        value()
"""


def snippets(page):
    return [code for language, code in FENCE.findall(page.read_text()) if language == "python"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page) and page != TUTORIAL], ids=lambda page: page.name
)
async def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    async with provider_server() as server:
        urls = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        env = {**os.environ, **urls, "OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        command = [sys.executable, "-c", RUN_BLOCKS, *snippets(page)]
        done = await trio.run_process(
            command, cwd=tmp_path, env=env, capture_stdout=True, capture_stderr=True, check=False
        )
    assert done.returncode == 0, done.stderr.decode()
    if page.name == "README.md":
        assert done.stdout == b"Hello.\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_public_module_has_a_place_in_the_reference():
    """tests/built_site.py then finds each of its exports in the built pages."""
    listed = re.findall(r"^::: (\S+)", "".join(page.read_text() for page in ROOT.glob("docs/api/*.md")), re.MULTILINE)
    found = [module.name for module in pkgutil.walk_packages(looprig_trio.__path__, "looprig_trio.")]
    public = ["looprig_actors", "looprig_trio", *(name for name in found if "._" not in name)]
    assert sorted(listed) == sorted(public)


def test_the_page_of_limits_has_a_row_for_each():
    rows = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(attrs.fields_dict(looprig_trio.Limits))


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
