"""Real processes that start quickly, since each is forked from one that has done the slow imports and has no threads.

A test of how the interpreter starts or exits needs `subprocess` instead: these end with `os._exit`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys

processes = multiprocessing.get_context("forkserver")
# `multiprocessing` runs the parent's main script again in each child, and that imports pytest.
processes.set_forkserver_preload(["looprig_trio.testing", "cattrs", "psycopg", "pytest", "openai.resources.chat"])


def _run(script, arguments, out, err, environment):
    for stream, path in (sys.stdout, out), (sys.stderr, err):
        with open(path, "w") as file:
            os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(encoding="utf-8", line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    sys.path.insert(0, os.path.dirname(script))
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


class Forked:
    """Runs `python script arguments >out 2>err`, and has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, script, *arguments, out, err, env=os.environ):
        out.touch()
        err.touch()
        self.args = [str(each) for each in (script, *arguments)]
        self._process = processes.Process(target=_run, args=(self.args[0], self.args[1:], out, err, dict(env)))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def kill(self):
        self._process.kill()
