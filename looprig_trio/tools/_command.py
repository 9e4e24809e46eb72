"""A ready tool that runs a program."""

import os
import shlex
import subprocess
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Annotated

import msgspec
import trio

from .._pipes.process import environment, open_process_group
from .._rig.definitions import need
from .._rig.function import tool
from .._rig.limits import KIB, check_seconds
from ..errors import OutcomeUnknownError, ToolError
from ..protocols import Tool, ToolContext
from ..protocols._access import Candidate, Request, Requirement
from ..protocols.bridge import runs_on_trio
from ._labels import label
from ._tree import to_json

_GRANT_SECONDS = 3600  # from the last `prepare`, which comes after the approval
_DRAIN_SECONDS = 0.5
_MAX_COMMAND = 128 * KIB

_Argv = Annotated[list[str], msgspec.Meta(min_length=1, description='The program and its arguments: ["ls", "-l"].')]


def command(
    cwd: str | os.PathLike[str] | None = None,
    *,
    name: str = "run_command",
    env: Mapping[str, str] | None = None,
    timeout: float = 120,
    output_bytes: int = 16 * KIB,
) -> Tool:
    """A tool that runs a program in `cwd`: by default the session's workspace, or else the current directory.

    It needs "command.execute", so it waits at a gate unless `Rig.access` allows that. It is not a sandbox.

    - `env`: added to PATH, HOME and the few other variables of the host that hold no secrets.
    - `timeout`: seconds after which the program and all that it started are killed.
    - `output_bytes`: how much is kept of stdout, and of stderr: half from the start and half from the end.
    """
    cwd = cwd and os.path.expanduser(cwd)
    need(cwd is None or os.path.isdir(cwd), "cwd", f"{str(cwd)!r} is not a directory")
    need(type(output_bytes) is int and output_bytes > 1, "output_bytes", "must be a whole number above 1")
    check_seconds("timeout", timeout)
    fixed, extra = None if cwd is None else os.path.abspath(cwd), dict(env or {})
    need(all(isinstance(text, str) for pair in extra.items() for text in pair), "env", "must map text to text")

    def directory(ctx: ToolContext) -> str:
        return fixed or os.path.abspath(ctx.workspace or ".")

    async def prepare(argv: list[str], ctx: ToolContext) -> Request:
        return _request(argv, directory(ctx), ctx.call_id)

    @tool(name=name, prepare=prepare, sequential=True)
    @runs_on_trio
    async def run_command(argv: _Argv, ctx: ToolContext) -> str:
        """Run a program and get its exit code and output, as JSON. There is no shell, so no pipes or wildcards.

        It gets no input, and whatever it leaves running is stopped. Long output loses its middle.
        """
        return await _run(argv, directory(ctx), environment(extra), timeout, output_bytes)

    return run_command


def _request(argv: list[str], directory: str, call_id: str) -> Request:
    try:
        size = sum(len(os.fsencode(argument)) + 1 for argument in argv)
    except UnicodeEncodeError:
        raise ToolError("An argument has a lone surrogate, which no program can be given.") from None
    if size > _MAX_COMMAND or any("\0" in argument for argument in argv):
        raise ToolError(f"The arguments must hold no NUL, and at most {_MAX_COMMAND:,} bytes in all.")
    line, place = label(shlex.join(argv)), label(shlex.quote(directory))
    action = f"Run {line} in {place}"
    rule = Candidate(
        kind="command.execute",
        match=f"cd {place} && {line}",  # no argument list spells this, since its && would be quoted
        description=f"{action} from now on",
        grant_class="command.start.v1",
        grant_target=line,
    )
    execute = Requirement(
        kind=rule.kind,
        match=line,
        description=action,
        grant_class=rule.grant_class,
        grant_target=line,
        candidates=[rule],
    )
    return Request(
        requirements=[execute],
        summary=action,
        execution_id=call_id,
        command=line,
        working_directory=label(directory),
        expires_at_unix_milli=int((time.time() + _GRANT_SECONDS) * 1000),
    )


class _Output:
    """The start and the end of a stream."""

    def __init__(self, limit: int) -> None:
        self._half, self._kept, self._omitted = limit // 2, bytearray(), 0

    async def collect(self, stream: trio.abc.ReceiveStream | None) -> None:
        assert stream is not None
        async for chunk in stream:
            self._kept += chunk
            excess = max(len(self._kept) - 2 * self._half, 0)
            del self._kept[self._half : self._half + excess]
            self._omitted += excess

    def fields(self, name: str) -> dict[str, object]:
        if not self._omitted:
            return {name: self._kept.decode(errors="replace")}
        head, tail = (part.decode(errors="replace") for part in (self._kept[: self._half], self._kept[self._half :]))
        return {name: head, f"{name}_omitted_bytes": self._omitted, f"{name}_end": tail}


async def _run(argv: list[str], cwd: str, env: dict[str, str], timeout: float, output_bytes: int) -> str:
    out, err, code = _Output(output_bytes), _Output(output_bytes), None
    group = open_process_group(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    async with AsyncExitStack() as stack:
        try:
            process = await stack.enter_async_context(group)
        except OSError as error:
            raise ToolError(f"Not run: {to_json(error.filename or argv[0])}: {error.strerror}.") from None
        with trio.move_on_after(timeout) as limit:
            async with trio.open_nursery() as readers:
                readers.start_soon(out.collect, process.stdout)
                readers.start_soon(err.collect, process.stderr)
                code = await process.wait()
                limit.deadline = trio.current_time() + _DRAIN_SECONDS  # what it left running may hold the pipes open
    output = out.fields("stdout") | err.fields("stderr")
    if code is None:
        raise OutcomeUnknownError(f"the command was killed after {timeout:g} s. Its output: {to_json(output)}")
    return to_json({"exit_code": code, **output})
