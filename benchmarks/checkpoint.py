"""What a checkpoint of 10,000 files costs when one has changed, beside a bare `stat` walk. Prints a line of JSON."""

import argparse
import json
import os
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

ROUNDS = 21
LAYOUTS = {"One directory": 1, "100 directories": 100, "2,000 directories": 2000}


async def unused(request: object) -> str:
    return ""


def stat_walk(directory: str) -> None:
    with os.scandir(directory) as entries:
        for entry in entries:
            entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                stat_walk(entry.path)


def fill(root: Path, files: int, directories: int) -> list[Path]:
    paths = [root / f"package{n % directories}" / f"module{n}.py" for n in range(files)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {path.name}\n" * 50)
    (root / ".gitignore").write_text("".join(f"*.ext{n}\nbuild{n}/\n" for n in range(25)))
    return paths


def blob_bytes(database: Path) -> int:
    with closing(sqlite3.connect(database)) as db:
        return int(db.execute("SELECT sum(length(data)) FROM looprig_blobs").fetchone()[0])


async def measure(scratch: Path, files: int, layout: str) -> dict[str, float]:
    root, database = scratch / "project", scratch / "sessions.db"
    paths = fill(root, files, LAYOUTS[layout])
    rig = lr.Rig(lr.Loop("idle", model=FunctionModel(unused)), workspace=lr.Workspace(root))
    async with lr.open_runtime(rig, store=database) as runtime:
        session = await runtime.session()
        began = time.perf_counter()
        start = await session.checkpoint()
        first, before = time.perf_counter() - began, blob_bytes(database)
        walks, checkpoints = [], []
        for n in range(ROUNDS):
            paths[n * 401 % files].write_text(f"changed in round {n}\n")
            began = time.perf_counter()
            stat_walk(str(root))
            walked = time.perf_counter()
            await session.checkpoint()
            checkpoints.append(time.perf_counter() - walked)
            walks.append(walked - began)
        stored, began = blob_bytes(database) - before, time.perf_counter()
        await session.rewind(start)
        rewind = time.perf_counter() - began
    walk, checkpoint = statistics.median(walks), statistics.median(checkpoints)
    figures = {"first": first, "next": checkpoint, "walk": walk, "kib": stored / ROUNDS / 1024, "rewind": rewind}
    return {f"{layout}: {name}": value for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    files, figures = parser.parse_args().files, {}
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            figures |= trio.run(measure, Path(scratch), files, layout)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
