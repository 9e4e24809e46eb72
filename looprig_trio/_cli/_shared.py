"""What several commands need."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from .. import Rig
from ..errors import describe

store_option = click.option(
    "--store",
    metavar="STORE",
    required=True,
    envvar="LOOPRIG_STORE",
    show_envvar=True,
    help="The path of a SQLite file, or a postgresql:// URL.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")
deps_option = click.option(
    "--deps", metavar="MODULE:NAME", help="A function, plain or async, that builds `ctx.deps` from a session's id."
)


def load_rig(spec: str) -> Rig:
    """Import the rig that `package.module:name` or `path/to/file.py:name` names."""
    source, module, name = _locate(spec, "name the rig as MODULE:RIG or FILE.py:RIG, such as app:rig")
    rig = getattr(module, name, None)
    if not isinstance(rig, Rig):
        problem = f"is a {type(rig).__name__}, not a Rig" if hasattr(module, name) else "does not exist"
        rigs = ", ".join(key for key, value in vars(module).items() if isinstance(value, Rig))
        raise click.ClickException(f"{spec} {problem}; the rigs in {source} are: {rigs or 'none'}")
    return rig


def load_deps(spec: str | None) -> Callable[[str], Any] | None:
    """Import the function that `--deps` names, for `open_runtime`."""
    if spec is None:
        return None
    _, module, name = _locate(spec, "--deps takes MODULE:NAME or FILE.py:NAME, such as app:deps")
    deps: object = getattr(module, name, None)
    if not callable(deps):
        problem = f"is a {type(deps).__name__}" if hasattr(module, name) else "does not exist"
        raise click.ClickException(f"{spec} {problem}; --deps names a function of the session's id")
    return deps


def other_rig(id: str, name: str | None, rig: Rig) -> click.ClickException:
    """The complaint that the session `id` belongs to the rig called `name`, and not to the one that was given."""
    advice = f"Give that rig, or if this is it under a new name, keep the old with Rig(..., name={name!r})"
    return click.ClickException(f"session {id!r} belongs to the rig {name!r}, and this one is {rig.name!r}. {advice}")


def _locate(spec: str, usage: str) -> tuple[str, ModuleType, str]:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise click.UsageError(f"{usage}; got {spec!r}")
    try:
        return source, _import(source), name
    except Exception as error:
        raise click.ClickException(f"cannot import {source!r}: {describe(error)}{_where(error)}") from error


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    for loaded in list(sys.modules.values()):  # the rig and its deps must not get a copy each of one file's state
        if getattr(loaded, "__dict__", {}).get("__file__") == str(path):
            return loaded
    sys.path.insert(0, str(path.parent))  # as when Python runs the file
    # Under its own name if that is free, so that importing it gives the same module. Type hints need it listed too.
    name = path.stem if path.stem.isidentifier() and not _is_taken(path) else f"__looprig_{len(sys.modules)}__"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_taken(path: Path) -> bool:
    """Whether the file's name is also that of a module which is loaded, or may yet be."""
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != path.parent]
    return path.stem in sys.modules or PathFinder.find_spec(path.stem, elsewhere) is not None


def _where(error: Exception) -> str:
    """The line of the user's module that failed, in place of a traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
