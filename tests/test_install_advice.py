"""The package is on no index, so advice to install it by name would fetch nothing, or a stranger's code."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OF_EXTRAS = [each for name, group in PROJECT["optional-dependencies"].items() if name != "all" for each in group]


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("models.openai", "openai", "openai"),
        ("models.anthropic", "anthropic", "anthropic"),
        ("serve", "starlette", "serve"),
    ],
)
def test_importing_without_an_extra_says_how_to_install_it(module, missing, extra):
    code = f"import sys; sys.modules[{missing!r}] = None; import looprig_trio.{module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith(f"is missing: in a clone of looprig-trio, run pip install '.[{extra}]'\n")


def test_all_advice_names_extras_that_exist():
    texts = [
        path.read_text() for pattern in ("*.md", "docs/*.md", "looprig_trio/**/*.py") for path in ROOT.glob(pattern)
    ]
    advised = re.findall(r"""(?:install '\.\[|needs_extra\(")([\w,]+)""", "".join(texts))
    assert (
        {"openai"}
        <= {extra for each in advised for extra in each.split(",")}
        <= PROJECT["optional-dependencies"].keys()
    )


def test_every_dependency_has_a_lowest_version_for_nox_to_try():
    assert [each for each in PROJECT["dependencies"] + OF_EXTRAS if ">=" not in each] == []


def test_every_extra_is_capped():
    assert [each for each in OF_EXTRAS if ",<" not in each] == []
