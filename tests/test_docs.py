"""The manual's code runs, its links lead somewhere, and the API reference matches the source."""

import importlib
import os
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
import trio

import looprig_trio
from provider_server import provider_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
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


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_reference_is_up_to_date():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))["page"]()
    assert (ROOT / "docs/api.md").read_text() == made, "run: uv run --extra all docs/make_api.py"


def test_every_export_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/errors.md").read_text()
    names = [found.name for found in pkgutil.walk_packages(looprig_trio.__path__, "looprig_trio.")]
    for module in (importlib.import_module(name) for name in names if "._" not in name):
        exported = getattr(module, "__all__", ())
        assert exported or module.__name__ == "looprig_trio.models", f"{module.__name__} is public, and has no __all__"
        assert [name for name in exported if not re.search(rf"(### |`){name}\b", reference)] == []
