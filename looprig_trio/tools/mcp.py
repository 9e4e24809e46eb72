"""The tools of a Model Context Protocol server. Needs the `mcp` extra."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from .._base.extras import needs_extra
from ..errors import DefinitionError
from ..protocols import LoopContext, Tool
from ..protocols.bridge import runs_on_trio
from ._mcp_config import options_of, read_config
from ._mcp_options import ServerOptions
from ._mcp_variables import Variables

__all__ = ["McpServer"]


@attrs.frozen(eq=False)
class McpServer(ServerOptions):
    """A toolset for `Loop(tools=[...])`. Each session has its own connection, opened when a loop first needs it.

    - `name`: what errors, logs and the policy call the server.
    - `command`, `env`, `cwd`: a server to start, and talk to over stdio. `env` is added to PATH, HOME and the few
      other variables of the host that hold no secrets.
    - `url`, `headers`: a server to reach over streamable HTTP, or the older SSE transport. `headers` may be a
      function of the session's `deps`, plain or async, which is called for each request.
    - `optional`: while the server is down, the loop goes on without its tools, and the model is told.
    - `only`, `exclude`: the tools to offer and to leave out, by name or by a pattern such as `drop_*`. By default,
      all are offered. A name that the server lacks is an error.
    - `approval`: the tools whose calls wait at a gate, named in the same way, or `True` for all.
    - `policy`: whether `Rig(access=...)` decides on each call. By default it does, if the rig has a policy. With
      `True`, a rig that has none gates each call. It is asked about the kind `mcp.call`, with the server's name as
      `scope` and `server/tool` as `match`.
    - `prefix`: goes before each name that the model sees, to keep two servers' tools apart.
    - `timeout`: seconds after which a call is cancelled, and its result is `unknown`.
    - `connect_timeout`: seconds for the server to start, answer the handshake and list its tools.
    """

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        with needs_extra("mcp"):  # now, since it takes a second, for which running sessions would stand still
            from . import _mcp_client  # noqa: F401

    @classmethod
    def from_config(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any],
        *,
        workspace_folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> list[Self]:
        """Make the servers of an `mcpServers` file, given by its path, its text or its parsed JSON.

        `workspace_folder` is what `${workspaceFolder}` stands for: by default the project that the file is in.

        `options` go to each server. They add to the file's restrictions, and lift none. `prefix` is by default the
        server's name and `_`. `OSError` if the file cannot be read. `DefinitionError` if it is wrong, uses a variable
        that is not set, or has a key that cannot be honoured.
        """
        entries, settings, path = read_config(config)
        servers, variables = [], Variables(path, workspace_folder)
        for name, entry in entries.items():
            try:
                if (chosen := options_of(name, entry, settings, variables, options)) is not None:
                    servers.append(cls(name, **chosen))
            except DefinitionError as error:
                raise DefinitionError("config", f"in the MCP server {name!r}, {error}") from None
        return servers

    @runs_on_trio
    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        """The server's tools. `ResourceError`, with `name` as its key, if the session cannot connect.

        An `optional` server then has none. Cancelling this does not stop the connecting, which belongs to the session.
        """
        from ._mcp_client import tools_of

        return await tools_of(self, ctx)

    @runs_on_trio
    async def instructions(self, ctx: LoopContext) -> str:
        """What the server says about using it, under its name, or nothing. It connects and raises as `tools` does."""
        from ._mcp_client import instructions_of

        return await instructions_of(self, ctx)
