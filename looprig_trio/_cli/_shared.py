"""What several commands need."""

import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

import click

from .._rig.definitions import Rig
from ..errors._base import describe

store_option = click.option(
    "--store",
    metavar="STORE",
    required=True,
    envvar="LOOPRIG_STORE",
    show_envvar=True,
    help="The path of a SQLite file, or a postgresql:// URL.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")


def load_rig(spec: str) -> Rig:
    """The rig that `package.module:name` or `path/to/file.py:name` names."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise click.UsageError(f"name the rig as MODULE:RIG or FILE.py:RIG, such as app:rig; got {spec!r}")
    try:
        module = _import(source)
    except Exception as error:
        raise click.ClickException(f"cannot import {source!r}: {describe(error)}{_where(error)}") from error
    rig = getattr(module, name, None)
    if not isinstance(rig, Rig):
        problem = f"is a {type(rig).__name__}, not a Rig" if hasattr(module, name) else "does not exist"
        rigs = ", ".join(key for key, value in vars(module).items() if isinstance(value, Rig))
        raise click.ClickException(f"{spec} {problem}; the rigs in {source} are: {rigs or 'none'}")
    return rig


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    sys.path.insert(0, str(path.parent))  # as when Python runs the file
    # Not under its own name, which may be that of a module in use. Type hints are looked up through sys.modules.
    spec = importlib.util.spec_from_file_location("__looprig_rig__", path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _where(error: Exception) -> str:
    """The line of the user's module that failed, in place of a traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
