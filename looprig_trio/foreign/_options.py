"""The options of an `AcpEngine`, which documents them. They stand apart so that its parts need not import it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType

import attrs

from .._rig.definitions import need
from .._rig.limits import MIB, count, seconds


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _as_command(command: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    items = command if isinstance(command, list | tuple) else ()
    words = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)
    need(words and all(map(_is_text, words)), "command", "must be a list: the program, then its arguments")
    return words


def _as_env(env: Mapping[str, str] | None) -> Mapping[str, str]:
    env = {} if env is None else env
    fits = isinstance(env, Mapping) and all(_is_text(k) and "=" not in k and _is_text(v) for k, v in env.items())
    need(fits, "env", "must map the names of variables to text")
    return MappingProxyType(dict(env))


def _as_cwd(cwd: str | os.PathLike[str] | None) -> Path | None:
    need(cwd is None or isinstance(cwd, os.PathLike) or _is_text(cwd), "cwd", f"must be a path; got {cwd!r}")
    return None if cwd is None else Path(os.path.expanduser(cwd)).absolute()


def _as_auth(auth: str | None) -> str | None:
    need(auth is None or (auth and _is_text(auth)), "auth", "must be the id of one of the agent's ways to log in")
    return auth


@attrs.frozen(kw_only=True, eq=False, repr=False)
class AgentOptions:
    command: tuple[str, ...] = attrs.field(kw_only=False, converter=_as_command)
    env: Mapping[str, str] = attrs.field(default=None, converter=_as_env)
    cwd: Path | None = attrs.field(default=None, converter=_as_cwd)
    auth: str | None = attrs.field(default=None, converter=_as_auth)
    start_timeout: float = seconds(60.0)
    cancel_timeout: float = seconds(3.0)
    max_idle: int = count(4, least=0)
    max_bytes: int = count(32 * MIB, least=1024)

    def __repr__(self) -> str:
        return f"AcpEngine({self.command[0]!r})"  # it reaches the journal, and arguments may be secret
