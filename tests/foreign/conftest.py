import json
import subprocess
import sys
from pathlib import Path

import pytest

import looprig_trio as lr
from looprig_trio.foreign import AcpEngine
from support import until


def alive(pid):
    """A zombie is dead: in a container, nobody may be there to collect it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Vendor:
    """Makes engines for agent.py, and reads what it noted."""

    def __init__(self, home):
        self.home = home
        (home / "log").touch()

    def engine(self, env=(), **options):
        command = [sys.executable, Path(__file__).with_name("agent.py")]
        return AcpEngine(command, env={"AGENT_HOME": str(self.home), **dict(env)}, **options)

    def rig(self, *others, limits=None, **options):
        loop = lr.ForeignLoop("coder", engine="acp", delegates=[other.name for other in others])
        return lr.Rig(loop, *others, limits=limits or lr.Limits(), engines={"acp": self.engine(**options)})

    def noted(self, what):
        lines = (self.home / "log").read_text().split("\n")[:-1]
        return [value for name, value in map(json.loads, lines) if name == what]

    async def notes(self, what, count=1):
        await until(lambda: len(self.noted(what)) >= count, 60)
        return self.noted(what)

    def running(self):
        return [pid for pid in self.noted("started") + self.noted("grandchild") if alive(pid)]


@pytest.fixture
async def vendor(tmp_path):
    vendor = Vendor(tmp_path)
    yield vendor
    await until(lambda: not vendor.running())
