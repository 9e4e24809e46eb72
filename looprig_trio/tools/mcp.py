"""The tools of a Model Context Protocol server. Needs the `mcp` extra."""

import os
from collections.abc import Collection, Mapping, Sequence

import attrs

from .._base.extras import needs_extra
from .._rig.definitions import check_name, need
from .._rig.limits import check_seconds
from ..protocols import LoopContext, Tool

__all__ = ["McpServer"]


def _texts(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str) and all(isinstance(v, str) for v in value)


@attrs.frozen(eq=False)
class McpServer:
    """A toolset for `Loop(tools=[...])`. Each session has its own connection, opened when a loop first needs it.

    - `name`: what errors and logs call the server.
    - `command`, `env`, `cwd`: a server to start, and talk to over stdio. `env` is added to PATH, HOME and the few
      other variables of the host that hold no secrets.
    - `url`, `headers`: a server to reach over streamable HTTP.
    - `only`: the tools to offer, by the server's names for them. By default, all.
    - `approval`: the tools whose calls wait at a gate, by the server's names, or `True` for all.
    - `prefix`: goes before each name that the model sees, to keep two servers' tools apart.
    - `timeout`: seconds after which a call is cancelled, and its result is `unknown`.
    - `connect_timeout`: seconds for the server to start, answer the handshake and list its tools.
    """

    name: str
    command: Sequence[str] | None = attrs.field(default=None, kw_only=True, repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)
    url: str | None = attrs.field(default=None, kw_only=True, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    only: Collection[str] | None = attrs.field(default=None, kw_only=True)
    approval: bool | Collection[str] = attrs.field(default=False, kw_only=True)
    prefix: str = attrs.field(default="", kw_only=True)
    timeout: float = attrs.field(default=300, kw_only=True)
    connect_timeout: float = attrs.field(default=30, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        need((self.command is None) != (self.url is None), "command", "give either a command or a url")
        if self.url is None:
            need(self.command and _texts(self.command), "command", 'must be a list, such as ["python", "server.py"]')
            need(not self.headers, "headers", "go with a url; a command takes env")
        else:
            need(str(self.url).startswith(("http://", "https://")), "url", "must start with http:// or https://")
            need(not self.env and self.cwd is None, "url", "takes headers; env and cwd go with a command")
        for field, pairs in ("env", self.env), ("headers", self.headers):
            need(isinstance(pairs, Mapping) and _texts([*pairs, *pairs.values()]), field, "must map text to text")
        # An HTTP client's own complaint would quote the value, which is usually a secret.
        sendable = all(text.isascii() and text.isprintable() and text == text.strip() for text in self.headers.values())
        need(sendable, "headers", "values must be printable ASCII, with no space or newline at either end")
        need(self.only is None or _texts(self.only), "only", "must be a list of tools' names")
        need(isinstance(self.approval, bool) or _texts(self.approval), "approval", "must be a bool or a list of names")
        need(isinstance(self.prefix, str), "prefix", "must be text")
        check_seconds("timeout", self.timeout)
        check_seconds("connect_timeout", self.connect_timeout)
        with needs_extra("mcp"):  # now, since it takes a second, for which running sessions would stand still
            from . import _mcp_client  # noqa: F401

    async def tools(self, ctx: LoopContext) -> Sequence[Tool]:
        """The server's tools. `ResourceError`, with `name` as its key, if the session cannot connect."""
        from ._mcp_client import tools_of

        return await tools_of(self, ctx)
