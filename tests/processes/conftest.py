import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from forked import Forked
from processes import program
from processes.effects import recorded, wait_for


class Process:
    """What the tests ask of a run of program.py, however it was started."""

    @property
    def lines(self):
        return self._out.read_text().splitlines()

    @property
    def log(self):
        return self._err.read_text()

    def status(self):
        return self.wait(60)

    def last_words(self):
        assert self.status() == 0, self.log
        return self.lines[-1]

    def crash(self):
        self.kill()
        self.wait()


class ForkedProcess(Process, Forked):
    def __init__(self, arguments, out, err):
        self._out, self._err = out, err
        super().__init__(program.__file__, *arguments, out=out, err=err)


class FreshProcess(Process, subprocess.Popen):
    def __init__(self, arguments, out, err):
        self._out, self._err = out, err
        command = [sys.executable, "-m", "processes.program", *arguments]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        with out.open("w") as out, err.open("w") as err:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment)


class Scene:
    """A store, a file of effects, and the processes that use them."""

    def __init__(self, directory, store):
        self.directory, self.store, self.started = directory, str(store), []
        # Only SQLite can tell that an owner has died. Elsewhere the tests wait for its lease to lapse.
        self.lease_ttl = 2 if self.store.startswith("postgresql") else 600

    def start(self, *plan, fresh=False, **options):
        """`fresh` starts a new interpreter as this process's own child. That is slow, but its exit is the real one."""
        options = {"plan": plan or None, "lease_ttl": self.lease_ttl, **options}
        out, err = (self.directory / f"{name}{len(self.started)}" for name in ("out", "err"))
        kind = FreshProcess if fresh else ForkedProcess
        self.started.append(kind([self.directory, self.store, json.dumps(options)], out, err))
        return self.started[-1]

    def resume(self):
        """The answer, from a new process."""
        return self.start(wait=True, lease_ttl=600).last_words()

    def labels(self):
        return sorted(effect["label"] for effect in recorded(self.directory))

    def call_ids(self, label):
        return [effect["call_id"] for effect in recorded(self.directory) if effect["label"] == label]

    def wait_for_effect(self, label, times=1):
        wait_for(lambda: len(self.call_ids(label)) >= times)

    def release(self, *labels):
        for label in labels:
            (self.directory / f"release {label}").touch()

    def use_runtime(self, fn):
        """Run `async fn(runtime)` in this process."""

        async def main():
            async with lr.open_runtime(program.make_rig(), store=self.store, deps=lambda _: self.directory) as runtime:
                with trio.fail_after(60):
                    return await fn(runtime)

        return trio.run(main)

    def events(self, kind, session="s"):
        return [event for event in self.use_runtime(lambda r: r.read_events(session)) if isinstance(event, kind)]


@pytest.fixture
def scene(request, tmp_path):
    """On SQLite, unless it is parametrized with "postgres"."""
    on_postgres = getattr(request, "param", None) == "postgres"
    scene = Scene(tmp_path, request.getfixturevalue("postgres_url") if on_postgres else tmp_path / "sessions.db")
    yield scene
    for process in scene.started:
        process.crash()
