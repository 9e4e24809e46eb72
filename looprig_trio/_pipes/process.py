"""A child process, and everything that it starts, for the length of a block. POSIX only.

If the host is killed with SIGKILL, or ends with `os._exit`, none of this runs. The child then sees its pipes
close, which ends a well-behaved server; any other member of the group runs on until somebody stops it.
A descendant that moves to a group of its own, as a daemon does, is out of reach in either case.
"""

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

_EOF_GRACE, _TERM_GRACE, _REAP_TIMEOUT = 1.0, 0.5, 0.5
_HARMLESS = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """A child's environment: the host's variables that hold no secrets, and `extra`."""
    return {name: os.environ[name] for name in _HARMLESS if name in os.environ} | dict(extra or {})


@asynccontextmanager
async def open_process_group(
    command: Sequence[str],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: int | None = subprocess.PIPE,
    stderr: int | None = None,
) -> AsyncIterator[trio.Process]:
    """Start `command` as the leader of a new group, with a pipe as its stdout. `OSError` if it cannot start.

    `env` is its whole environment, by default `environment()`. However the block ends, the group is stopped and
    the pipes are closed within 2 s. Leave the block soon after `wait()` or `returncode` shows that the leader has
    gone: from then on, the system may give the id of an empty group to another process.
    """
    process = await trio.lowlevel.open_process(
        list(command),
        cwd=cwd,
        env=environment() if env is None else env,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with trio.CancelScope(shield=True):
            await _stop(process)


async def _stop(process: trio.Process) -> None:
    try:
        if process.stdin is not None:
            await process.stdin.aclose()
            with trio.move_on_after(_EOF_GRACE):
                await process.wait()
        _signal(process, signal.SIGTERM)
        await _wait_until_empty(process, _TERM_GRACE)
    finally:  # Ctrl-C gets through a shield
        _signal(process, signal.SIGKILL)
    await _wait_until_empty(process, _REAP_TIMEOUT)
    for pipe in process.stdout, process.stderr:
        if pipe is not None:
            await pipe.aclose()


async def _wait_until_empty(process: trio.Process, seconds: float) -> None:
    with trio.move_on_after(seconds):
        await process.wait()
        while _signal(process, 0):  # noqa: ASYNC110  # only a parent can wait for a process
            await trio.sleep(0.01)


def _signal(process: trio.Process, number: int) -> bool:
    """Send a signal to the process's group. Returns whether any member was there to get it."""
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        return False
    return True
