import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType

import attrs

from .._base.extras import needs_extra
from .._rig.definitions import need
from .._rig.limits import MIB, count, seconds
from ..protocols import Emit, ForeignTurn, ModelResponse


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


@attrs.frozen(kw_only=True, eq=False, repr=False)
class AcpEngine:
    """Runs `command` as an agent that speaks the Agent Client Protocol on stdio, one process for each loop.

    - `env`: added to the few variables that it inherits, such as `PATH` and `HOME`.
    - `cwd`: where it works. The default is the session's workspace, or else the current directory.
    - `start_timeout`: seconds in which it has to start and open its session.
    - `cancel_timeout`: seconds in which it has to obey a cancel, or be killed.
    - `max_idle`: how many children that have finished keep their process, in one session.
    - `max_bytes`: the size of one line from it, and of its text in one turn.
    """

    command: tuple[str, ...] = attrs.field(kw_only=False, converter=_as_command)
    env: Mapping[str, str] = attrs.field(default=None, converter=_as_env)
    cwd: Path | None = attrs.field(default=None, converter=_as_cwd)
    start_timeout: float = seconds(60.0)
    cancel_timeout: float = seconds(3.0)
    max_idle: int = count(4, least=0)
    max_bytes: int = count(32 * MIB, least=1024)

    def __attrs_post_init__(self) -> None:
        with needs_extra("acp"):  # now, since the import would hold up every session later
            import acp  # noqa: F401

    def __repr__(self) -> str:
        return f"AcpEngine({self.command[0]!r})"  # it reaches the journal, and arguments may be secret

    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        """Have the loop's agent take one turn, starting it if need be."""
        from ._pool import open_pool

        pool = await turn.resource(self, partial(open_pool, self))
        return await pool.prompt(turn, emit)
