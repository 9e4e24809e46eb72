# /// script
# requires-python = ">=3.11"
# dependencies = ["looprig-trio[openai,postgres]", "pytest", "uvloop"]  # tests/postgres.py imports pytest
#
# [tool.uv.sources]
# looprig-trio = { path = "..", editable = true }
# ///
"""Measure looprig-trio beside its peers and its floors, and print the tables of docs/performance.md.

    uv run benchmarks/run.py                        everything
    uv run benchmarks/run.py peers old http         three sections
    uv run benchmarks/run.py --quick turn-memory    one row, in one small round
    uv run benchmarks/run.py --write growth         one section, written into the page

It needs Linux and uv, `initdb` for the rows on PostgreSQL, and `temporal` on PATH for Temporal's. The figures of each
round go to stderr.
"""

import argparse
import os
import platform
import re
import shutil
import sqlite3
import sys
import time
from importlib.metadata import version
from pathlib import Path

from bench import HERE, Bench, RunFailedError, output_of
from chart import chart
from rows import SECTIONS

DOCS = HERE.parent / "docs"


def table(header, lines):
    """Markdown that lines up in a terminal too."""
    rows = [header, ["---"] * len(header), *(line.cells for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def provenance(bench, section):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    hardware = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"
    versions = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}", f"trio {version('trio')}"]
    if section.packages and bench.peers:
        program = "import sys, importlib.metadata as m; [print(name, m.version(name)) for name in sys.argv[1:]]"
        versions += output_of(bench.peers_python, "-c", program, *section.packages).splitlines()
        if "temporalio" in section.packages and shutil.which("temporal"):
            found = re.findall(r"Server ([\w.]+)", output_of("temporal", "--version"))
            versions += [f"Temporal server {number}" for number in found]
    command = f"uv run benchmarks/run.py {'--quick ' * bench.quick}{section.name}"
    return f"`{command}`, {time.strftime('%Y-%m-%d')}, on {hardware}, Linux.\n{', '.join(versions)}."


def with_section(page, name, text):
    """The page, with `text` between the markers of that section."""
    before, start, rest = page.partition(f"<!-- {name}: written by benchmarks/run.py -->\n")
    _, end, after = rest.partition(f"<!-- end of {name} -->")
    if not end:
        raise RunFailedError(f"performance.md has lost the markers of the section {name!r}")
    return f"{before}{start}\n{text}\n\n{end}{after}"


def write(section, text, lines):
    page = DOCS / "performance.md"
    page.write_text(with_section(page.read_text("utf-8"), section.name, text), "utf-8")
    if any(line.bars for line in lines):
        (DOCS / "performance.svg").write_text(chart(lines), "utf-8")


def run_section(bench, section, names, should_write):
    """Whether every row ran. One that fails does not cost the others their figures."""
    lines, complete = [], True
    for name in names:
        print(name, file=sys.stderr)
        began = time.monotonic()
        try:
            lines += section.rows[name](bench)
        except RunFailedError as error:
            print(f"{name} FAILED: {error}", file=sys.stderr)
            complete = False
        else:
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    text = f"{table(section.header, lines)}\n\n{provenance(bench, section)}"
    print(f"\n{text}\n", flush=True)
    if should_write and complete:
        write(section, text, lines)
    return complete


def main():
    listing = "\n".join(f"  {section.name:<13}{' '.join(section.rows)}" for section in SECTIONS)
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections, and their rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="rows or sections; all of them by default")
    parser.add_argument("--quick", action="store_true", help="one round, at small sizes")
    parser.add_argument("--no-peers", action="store_true", help="only looprig-trio and the floors")
    parser.add_argument("--write", action="store_true", help="rewrite those sections of docs/performance.md")
    options = parser.parse_args()
    known = {name for section in SECTIONS for name in (section.name, *section.rows)}
    asked = set(options.names) or known
    if unknown := asked - known:
        parser.error(f"no row or section is called {', '.join(sorted(unknown))}; there are\n{listing}")
    plan = [(section, [row for row in section.rows if asked & {row, section.name}]) for section in SECTIONS]
    plan = [(section, names) for section, names in plan if names]
    if options.write and (options.no_peers or any(names != list(section.rows) for section, names in plan)):
        parser.error("--write takes whole sections, with their peers")
    if (load := os.getloadavg()[0]) > 1:
        print(f"The machine is busy (load {load:.1f}), so the figures will be noisy.", file=sys.stderr)
    try:
        with Bench(quick=options.quick, peers=not options.no_peers) as bench:
            complete = [run_section(bench, section, names, options.write) for section, names in plan]
    except RunFailedError as error:
        sys.exit(str(error))
    sys.exit(0 if all(complete) else 1)


if __name__ == "__main__":
    main()
