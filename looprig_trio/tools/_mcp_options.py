"""The options of an `McpServer`, which documents them. They stand apart so that its client need not import it."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs

from .._rig.definitions import check_name, need
from .._rig.limits import check_seconds
from ._mcp_headers import Headers, check_headers

Effect: TypeAlias = Literal["only", "exclude", "gate", "gate_others"]


class Restriction(NamedTuple):
    """A list of tools' names and patterns, what it does to them, and the `key` under which it was given.

    A `shared` one is for several servers, so a name in it may be another's.
    """

    key: str
    effect: Effect
    patterns: Collection[str]
    shared: bool = False


def is_texts(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str) and all(isinstance(v, str) for v in value)


@attrs.frozen(eq=False)
class ServerOptions:
    name: str
    command: Sequence[str] | None = attrs.field(default=None, kw_only=True, repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    cwd: str | os.PathLike[str] | None = attrs.field(default=None, kw_only=True)
    url: str | None = attrs.field(default=None, kw_only=True, repr=False)
    headers: Headers = attrs.field(factory=dict, kw_only=True, repr=False)
    only: Collection[str] | None = attrs.field(default=None, kw_only=True)
    exclude: Collection[str] = attrs.field(default=(), kw_only=True)
    approval: bool | Collection[str] = attrs.field(default=False, kw_only=True)
    policy: bool | None = attrs.field(default=None, kw_only=True)
    optional: bool = attrs.field(default=False, kw_only=True)
    prefix: str = attrs.field(default="", kw_only=True)
    timeout: float = attrs.field(default=300, kw_only=True)
    connect_timeout: float = attrs.field(default=30, kw_only=True)
    # Apart from `only`, `exclude` and `approval`, so that setting one of those does not lift what a file says.
    _from_file: tuple[Restriction, ...] = attrs.field(default=(), kw_only=True, repr=False, alias="_from_file")

    def __attrs_post_init__(self) -> None:
        check_name(self.name)
        need((self.command is None) != (self.url is None), "command", "give either a command or a url")
        if self.url is None:
            need(self.command and is_texts(self.command), "command", 'must be a list, such as ["python", "server.py"]')
            need(not self.headers, "headers", "go with a url; a command takes env")
        else:
            need(str(self.url).startswith(("http://", "https://")), "url", "must start with http:// or https://")
            need(not self.env and self.cwd is None, "url", "takes headers; env and cwd go with a command")
        need(
            isinstance(self.env, Mapping) and is_texts([*self.env, *self.env.values()]), "env", "must map text to text"
        )
        check_headers(self.headers)
        need(self.only is None or is_texts(self.only), "only", "must be a list of tools' names")
        need(is_texts(self.exclude), "exclude", "must be a list of tools' names")
        need(isinstance(self.policy, bool | None), "policy", "must be True or False; the rules go in Rig(access=...)")
        need(
            isinstance(self.approval, bool) or is_texts(self.approval), "approval", "must be a bool or a list of names"
        )
        need(isinstance(self.optional, bool), "optional", "must be True or False")
        need(isinstance(self.prefix, str), "prefix", "must be text")
        check_seconds("timeout", self.timeout)
        check_seconds("connect_timeout", self.connect_timeout)


def restrictions_of(server: ServerOptions) -> list[Restriction]:
    """The restrictions of a server's options and of its file. All of them hold."""
    gated = server.approval
    if isinstance(gated, bool):
        gated = ["*"] if gated else []
    return [
        Restriction("approval", "gate", gated),
        Restriction("only", "only", ["*"] if server.only is None else server.only),
        Restriction("exclude", "exclude", server.exclude),
        *server._from_file,
    ]
