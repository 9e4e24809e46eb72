"""Running the contestants: each in a fresh process, by turns, for several rounds."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

HERE = Path(__file__).parent
PEERS_ENVIRONMENT = HERE.parent / ".peers_cache" / f"python{sys.version.split()[0]}"
TIMEOUT = 900


class RunFailedError(Exception):
    pass


def output_of(*command):
    command = [str(word) for word in command]
    # Imports are timed with their bytecode cached, and no proxy may stand before the loopback server.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "no_proxy": "127.0.0.1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunFailedError(str(error)) from None
    if done.returncode:
        raise RunFailedError(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def report(number, name, figures):
    label = name if isinstance(name, str) else " / ".join(name)
    shown = ", ".join(f"{key}={value:.4g}" for key, value in figures.items())
    print(f"  round {number}  {label:<40} {shown}", file=sys.stderr)


class Bench(ExitStack):
    """What the rows of one run share. Leaving it removes their folder and stops their server."""

    def __init__(self, *, quick=False, peers=True):
        super().__init__()
        self.quick, self.peers = quick, peers

    @cached_property
    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    @cached_property
    def postgres(self):
        """A server with synchronous commits."""
        from servers import throwaway_postgres

        return self.enter_context(throwaway_postgres())

    @cached_property
    def peers_python(self):
        """The peers get the same interpreter as we do, and packages of their own."""
        python = PEERS_ENVIRONMENT / "bin" / "python"
        output_of("uv", "venv", "--allow-existing", "--python", sys.executable, PEERS_ENVIRONMENT)
        output_of(
            "uv", "pip", "install", "--compile-bytecode", "--python", python, "-r", HERE / "peers/requirements.txt"
        )
        return python

    def command(self, script, *arguments):
        return [self.peers_python if script.startswith("peers/") else sys.executable, HERE / script, *arguments]

    def size(self, full, quick):
        return quick if self.quick else full

    def alone(self, script, *arguments, rounds=1):
        """The figures of a script that races nobody."""
        return self.by_turns({script: self.command(script, *arguments)}, rounds)[script]

    def by_turns(self, commands, rounds, *, before_each=None, far_behind=None):
        """For each name, the median of each figure that its command prints. Each round's go to stderr.

        `far_behind` is given the first round's figures, and returns the names that need not run again.
        """
        names, runs = list(commands), {name: [] for name in commands}
        for number in range(1 if self.quick else rounds):
            first = number % len(names)  # whoever goes first meets a different machine
            for name in names[first:] + names[:first]:
                if before_each:
                    before_each()
                runs[name].append(json.loads(output_of(*commands[name]).splitlines()[-1]))
                report(number + 1, name, runs[name][-1])
            if far_behind and number == 0:
                dropped = far_behind({name: runs[name][0] for name in names})
                names = [name for name in names if name not in dropped]
        return {
            name: {figure: statistics.median(run[figure] for run in runs[name]) for figure in runs[name][0]}
            for name in commands
        }
