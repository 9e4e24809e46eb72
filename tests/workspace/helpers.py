import os
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.tools import Files
from support import Script


def rig_in(root, *replies, tools=(), limits=None, **options):
    loop = lr.Loop("editor", model=Script(*replies), tools=[*Files().all, *tools])
    workspace = lr.Workspace(root, **options)
    return lr.Rig(loop, workspace=workspace, access={"file.write": "allow"}, limits=limits or lr.Limits())


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def look(root):
    """Everything under `root` that a checkpoint promises to keep."""
    found = {}
    for directory, directories, files in os.walk(root):
        for path in (Path(directory, name) for name in directories + files):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(root))] = stat.filemode(mode), content
    return found


def texts(root):
    return {name: content.decode() for name, (_, content) in look(root).items() if isinstance(content, bytes)}


class WatchedStore(lr.MemoryStore):
    """Notes the blobs that it is given. While `stalled` is an event, it waits for that before it takes any."""

    def __init__(self):
        super().__init__()
        self.given, self.stalled, self.waiting = [], None, 0
        self.on_get = lambda data: data

    def stall(self):
        self.stalled = trio.Event()

    async def put_blobs(self, lease, blobs):
        if self.stalled is not None:
            self.waiting += 1
            await self.stalled.wait()
        await super().put_blobs(lease, blobs)
        self.given += blobs.values()

    async def get_blob(self, session_id, digest):
        return self.on_get(await super().get_blob(session_id, digest))


@contextmanager
def program(*args):
    command = [sys.executable, Path(__file__).with_name("program.py"), *args]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
