"""One agent's process, and the JSON-RPC connection to it. It is asked one thing at a time."""

import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import trio
from acp import schema
from pydantic import BaseModel

from .._base.logs import log
from .._base.text import clip, printable
from .._pipes.jsonrpc import METHOD_NOT_FOUND, Inbox, Outbox, parse
from .._pipes.process import environment, open_process_group
from .._rig.limits import KIB, MIB
from ..errors import ModelError
from ._options import AgentOptions

M = TypeVar("M", bound=BaseModel)

PERMISSION = "session/request_permission"
CANCELLED = {"outcome": {"outcome": "cancelled"}}

_AUTH_REQUIRED = -32000
_STDERR_KEPT, _LOGGED = 8 * KIB, 2000
_SECRET_LENGTH = 16  # a shorter value is more likely a setting than a key
_LAST_WORDS_SECONDS = 1


def dump(value: BaseModel) -> dict[str, Any]:
    return value.model_dump(by_alias=True, exclude_none=True)


def load(kind: type[M], value: object) -> M:
    try:
        return kind.model_validate(value)
    except ValueError:
        raise ValueError(f"a malformed {kind.__name__}") from None


class Agent:
    """A foreign agent's process, and the JSON-RPC connection that asks it one thing at a time.

    `settled` is set when the last request has its answer, or the process is gone. Until then, the `listener` gets the
    agent's own requests and notifications.
    """

    def __init__(self, engine: AgentOptions, cwd: Path) -> None:
        self.engine, self.cwd = engine, cwd
        self.session_id = ""
        self.forgot = False  # whether it has lost the loop's conversation, and is yet to be told
        self.abilities = schema.AgentCapabilities()
        self.logins: list[dict[str, Any]] = []  # its `authMethods`, whose variables the SDK's classes would drop
        self.secrets = list(engine.env.values())
        self.outbox = Outbox()
        self.listener: Callable[[int | str | None, str, dict[str, Any]], Awaitable[bool]] | None = None
        self.settled, self.gone = trio.Event(), trio.Event()
        self.ending = ""  # why it was stopped or has gone; empty while it runs
        self._ending_detail = ""
        self._running = trio.CancelScope()
        self._asked, self._method = 0, ""
        self._answer: dict[str, Any] | None = None
        self._stderr = b""

    async def run(self) -> None:
        command, env = self.engine.command, environment(self.engine.env)
        try:
            async with trio.open_nursery() as nursery:
                try:
                    async with open_process_group(command, cwd=self.cwd, env=env, stderr=subprocess.PIPE) as process:
                        nursery.start_soon(self._keep_stderr, process)
                        with self._running:
                            await self._converse(process)
                except OSError as error:
                    self.end(f"could not be started ({type(error).__name__})", str(error))
                nursery.cancel_scope.cancel()
        finally:
            self.end("was stopped")
            self.gone.set()
            self.settled.set()

    def end(self, why: str, detail: str = "") -> None:
        """Stop the agent's process group. Only the first `why` is kept, and `detail` is for the log."""
        if not self.ending:
            self.ending, self._ending_detail = why, detail
        self._running.cancel()

    def send(self, method: str, request: BaseModel) -> None:
        self._asked, self._method, self._answer = self._asked + 1, method, None
        if not self.gone.is_set():
            self.settled = trio.Event()
            self.outbox.put(id=self._asked, method=method, params=dump(request))

    @property
    def raw_result(self) -> Any:
        return (self._answer or {}).get("result") or {}

    @property
    def wants_login(self) -> bool:
        """Whether the agent refused the last request because it is not logged in."""
        error = (self._answer or {}).get("error")
        return isinstance(error, dict) and error.get("code") == _AUTH_REQUIRED

    def result(self, kind: type[M]) -> M:
        if self._answer is None:
            raise self.failure()
        if (error := self._answer.get("error")) is not None:
            advice = self._login_advice() if self.wants_login or self._method == "authenticate" else ""
            code = error.get("code") if isinstance(error, dict) else None
            number = f" ({code})" if type(code) is int else ""
            raise self.error(f"answered {self._method} with an error{number}{advice}", repr(error))
        try:
            return load(kind, self.raw_result)
        except ValueError as misfit:
            self.end(f"sent {misfit}", repr(self.raw_result))
            raise self.failure() from None

    async def ask(self, method: str, request: BaseModel, kind: type[M]) -> M:
        self.send(method, request)
        await self.settled.wait()
        return self.result(kind)

    def error(self, problem: str, detail: str = "", stderr: str = "") -> ModelError:
        """Make the `ModelError` for a `problem` with the agent, and log the details.

        The error is stored and served. What the agent wrote may hold a password, so only the log has that.
        """
        text = f"the agent {self.engine.command[0]!r} {printable(clip(problem, 500))}"
        detail, stderr = self._without_keys(detail)[:_LOGGED], self._without_keys(stderr).strip()[-_LOGGED:]
        if not (details := [each for each in (detail, stderr and f"Its stderr ends: {stderr}") if each]):
            return ModelError(text)
        log.warning("%s: %s", text, ". ".join(details))
        return ModelError(f"{text}; see the log")

    def failure(self) -> ModelError:
        return self.error(self.ending, self._ending_detail, self._stderr.decode(errors="replace"))

    def _without_keys(self, text: str) -> str:
        for secret in self.secrets:
            if len(secret) >= _SECRET_LENGTH:
                text = text.replace(secret, "<hidden>")
        return text

    def _login_advice(self) -> str:
        choice = f", or set auth to one of {[login['id'] for login in self.logins]}" if self.logins else ""
        return f". Log in with the agent's own command, or give it a key in env{choice}"

    async def _converse(self, process: trio.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None

        def lost() -> None:
            status = process.returncode
            self.end("closed its stdin or stdout" if status is None else f"exited with status {status}")

        async def watch(wait: Callable[..., Awaitable[object]], *args: object) -> None:
            await wait(*args)
            await trio.sleep(_LAST_WORDS_SECONDS)  # stdout may hold more, yet never end if a descendant has it too
            lost()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, process.wait)
            nursery.start_soon(watch, self.outbox.write_to, process.stdin)
            inbox, line = Inbox(process.stdout), b""
            try:
                while line := await inbox.line(self.engine.max_bytes):
                    await self._handle(parse(line))
            except (ValueError, RecursionError) as garbage:
                worded_here = type(garbage) is ValueError  # a library raises a subclass, which may quote the line
                what = garbage if worded_here else f"what cannot be used ({type(garbage).__name__})"
                self.end(f"sent {what}", f"The last line read: {line.decode(errors='replace')}")
            with trio.move_on_after(_LAST_WORDS_SECONDS):
                await process.wait()
            lost()

    async def _handle(self, message: dict[str, Any]) -> None:
        id, method = message.get("id"), message.get("method")
        if method is None:
            # An error with no id says that a request could not be read.
            if (id == self._asked or (id is None and "error" in message)) and not self.settled.is_set():
                self._answer, self.listener = message, None
                self.settled.set()
            return
        heard = self.listener is not None and await self.listener(id, method, message["params"])
        if id is not None:
            if not heard and method == PERMISSION:
                self.outbox.put(id=id, result=CANCELLED)
            elif not heard:
                self.outbox.refuse(id, METHOD_NOT_FOUND, "Method not found")
            await self.outbox.drain(MIB)

    async def _keep_stderr(self, process: trio.Process) -> None:
        assert process.stderr is not None
        with suppress(trio.ClosedResourceError):
            async for data in process.stderr:
                self._stderr = (self._stderr + data)[-_STDERR_KEPT:]
