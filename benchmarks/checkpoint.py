"""What a checkpoint of 10,000 files costs when one has changed, as a multiple of a bare `stat` walk."""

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

FILES, ROUNDS = 10_000, 21
LAYOUTS = {"100 directories": 100, "one directory": 1, "2,000 directories": 2000}


async def unused(request: object) -> str:
    return ""


def stat_walk(directory: str) -> None:
    with os.scandir(directory) as entries:
        for entry in entries:
            entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                stat_walk(entry.path)


def fill(root: Path, directories: int) -> list[Path]:
    paths = [root / f"package{n % directories}" / f"module{n}.py" for n in range(FILES)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {path.name}\n" * 50)
    (root / ".gitignore").write_text("".join(f"*.ext{n}\nbuild{n}/\n" for n in range(25)))
    return paths


def blob_bytes(database: Path) -> int:
    with closing(sqlite3.connect(database)) as db:
        return int(db.execute("SELECT sum(length(data)) FROM looprig_blobs").fetchone()[0])


async def measure(scratch: Path, layout: str) -> None:
    root, database = scratch / "project", scratch / "sessions.db"
    paths = fill(root, LAYOUTS[layout])
    rig = lr.Rig(lr.Loop("idle", model=FunctionModel(unused)), workspace=lr.Workspace(root))
    async with lr.open_runtime(rig, store=database) as runtime:
        session = await runtime.session()
        began = time.perf_counter()
        start = await session.checkpoint()
        first, before = time.perf_counter() - began, blob_bytes(database)
        walks, checkpoints = [], []
        for n in range(ROUNDS):
            paths[n * 401].write_text(f"changed in round {n}\n")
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
        print(
            f"{layout:18} first {first:.2f} s; stat walk {walk * 1000:.1f} ms; "
            f"checkpoint with its commits {checkpoint * 1000:.1f} ms ({checkpoint / walk:.2f}x), "
            f"storing {stored / ROUNDS / 1024:.0f} KiB; rewind of {ROUNDS} files {rewind:.2f} s"
        )


if __name__ == "__main__":
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            trio.run(measure, Path(scratch), layout)
