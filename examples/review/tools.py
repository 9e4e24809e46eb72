"""What the team can do. None of it writes a file, or reads one outside the directory."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import trio

import looprig_trio as lr
from looprig_trio.protocols import Tool
from looprig_trio.tools import Files

from . import syntax
from .findings import Finding

CHECKED_AT_ONCE = 100
PATIENCE = 600

NOT_SOURCE = {".git", ".hg", ".svn", ".venv", ".tox", ".nox", "site-packages", "node_modules", "__pycache__"}
NOT_SOURCE |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}


def files_under(root: Path) -> Files:
    """Skips virtual environments under any name, unless a directory of source has that name too."""
    environments, others = set[str](), set[str]()
    pending = [str(root)]
    while pending:
        parent, directories, _ = next(os.walk(pending.pop()), ("", [], []))
        for name in set(directories) - NOT_SOURCE:
            path = os.path.join(parent, name)
            if any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta")):
                environments.add(name)
            elif not os.path.islink(path):
                others.add(name)
                pending.append(path)
    return Files(root, skip=NOT_SOURCE | (environments - others), search_timeout=PATIENCE)


def reviewer_tools(files: Files) -> list[Tool]:
    """All are idempotent, so a call that Ctrl-C cut off simply runs again."""

    @lr.tool(idempotent=True, timeout=PATIENCE)
    async def check_syntax(paths: Annotated[list[str], msgspec.Meta(max_length=CHECKED_AT_ONCE)]) -> str:
        """Compile Python files without running them, and list the first syntax error of each."""
        real = await trio.to_thread.run_sync(lambda: {path: str(files.resolve(path)) for path in paths})
        checker = await trio.run_process(
            [sys.executable, "-I", "-S", "-W", "ignore", syntax.__file__],
            stdin=json.dumps(real).encode(),
            capture_stdout=True,
            capture_stderr=True,
            check=False,
            start_new_session=True,  # Ctrl-C is for us to act on
        )
        if checker.returncode:
            raise lr.ToolError(f"The compiler crashed with status {checker.returncode}. Try fewer files.")
        return checker.stdout.decode()

    @lr.tool(idempotent=True)
    def report_findings(findings: list[Finding]) -> str:
        """Record findings for the final report. Call it as often as you need."""
        for path in {finding.path for finding in findings}:
            files.resolve(path)  # refuses one that leads outside
        return json.dumps({"recorded": len(findings)})

    return [*files.read_only, check_syntax, report_findings]
