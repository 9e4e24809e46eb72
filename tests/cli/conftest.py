import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import attrs
import pytest
import trio

import looprig_trio as lr
from cli import rigs
from looprig_trio._cli import main

LOOPRIG = Path(sys.executable).with_name("looprig")


@attrs.frozen
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def complains(self, words, status=1):
        assert self.status == status
        assert self.err.startswith("looprig: ")
        assert self.err.count("\n") == 1
        assert words in self.err


@pytest.fixture(autouse=True)
def no_default_store(monkeypatch):
    monkeypatch.delenv("LOOPRIG_STORE", raising=False)


@pytest.fixture
def looprig(monkeypatch, capsys):
    """Runs a command in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["looprig", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", sys.path.copy())
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else tmp_path / "sessions.db"


@pytest.fixture
def converse():
    """Stores a session that has had these inputs. It stops at the first gate."""

    async def converse(store, id, inputs, rig):
        async with lr.open_runtime(rig, store=store) as runtime:
            session = await runtime.session(id)
            async with session.subscribe() as events:
                for input in inputs:
                    await session.submit(input)
                    async for event in events:
                        ended = isinstance(event, lr.event.TurnDone | lr.event.TurnFailed) and event.loop == "main"
                        if ended or isinstance(event, lr.event.GateOpened):
                            break

    return lambda store, id, *inputs, rig=rigs.rig: trio.run(converse, store, id, inputs, rig)


class Process(subprocess.Popen):
    """`looprig` in a process of its own, with its output in files."""

    def __init__(self, directory, arguments, stdin):
        self._out, self._err = directory / "out", directory / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            super().__init__([LOOPRIG, *arguments], cwd=Path(__file__).parent, stdin=stdin, stdout=out, stderr=err)

    def expect(self, text, times=1):
        deadline = time.monotonic() + 60
        while (said := self._out.read_text() + self._err.read_text()).count(text) < times:
            assert time.monotonic() < deadline, said
            time.sleep(0.01)

    def type(self, data):
        os.write(self.stdin.fileno(), data)

    def finish(self, data=b""):
        self.communicate(data, timeout=60)
        return Outcome(self.returncode, self._out.read_bytes().decode(), self._err.read_bytes().decode())


@pytest.fixture
def spawn(tmp_path_factory):
    started = []

    def spawn(*arguments, stdin=subprocess.PIPE):
        started.append(Process(tmp_path_factory.mktemp("process"), arguments, stdin))
        return started[-1]

    yield spawn
    for process in started:
        with suppress(BrokenPipeError), process:
            process.kill()
