"""From the `mcpServers` JSON of other MCP clients to the options of an `McpServer`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._rig.definitions import need
from .._rig.limits import check_seconds
from ..errors import DefinitionError
from ._mcp_headers import added_to
from ._mcp_restrictions import ENTRY_KEYS, UNSUPPORTED, Settings, is_on, restrictions_in
from ._mcp_variables import Variables

# Each key of an entry, in the spellings of several clients, and the option that it sets.
_OPTIONS = {
    "command": "command",
    "env": "env",
    "cwd": "cwd",
    "url": "url",
    "serverUrl": "url",
    "httpUrl": "url",
    "headers": "headers",
}
# The transport is found by trying, and the others are for a client's own display or restarts.
_IGNORED = {"type", "transport", "transportType", "description", "name", "icon", "version", "gallery", "source"}
_IGNORED |= {"dev", "watchPaths", "alwaysLoad", "comment", "_comment", "$comment", "//"}
_KNOWN = {*_OPTIONS, *_IGNORED, *ENTRY_KEYS, "args", "timeout", "optional"}
_CLINE_KEYS = {"autoApprove", "alwaysAllow", "transportType"}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"(?P<kept>{_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"(?P<kept>{_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])")


def read_config(
    config: str | os.PathLike[str] | Mapping[str, Any],
) -> tuple[dict[str, Mapping[str, Any]], Settings, Path | None]:
    """Read an `mcpServers` file into each server's entry, by name, what the rest says of them, and its path."""
    whole: object = config
    path = None
    if not isinstance(config, Mapping):
        is_json = isinstance(config, str) and ("\n" in config or config.lstrip("\ufeff \t").startswith("{"))
        path = None if is_json else Path(config).expanduser()
        try:
            data = str(config).encode() if path is None else path.read_bytes()
            whole = json.loads(_plain_json(data.decode(json.detect_encoding(data))), object_pairs_hook=_members)
        except DefinitionError:
            raise
        except ValueError as error:
            raise DefinitionError("config", f"is not JSON: {error}") from None
    outer = whole if isinstance(whole, Mapping) else {}
    holder = next((key for key in ("mcpServers", "servers") if key in outer), None)
    entries = outer[holder] if holder else whole
    if not (isinstance(entries, Mapping) and all(isinstance(entry, Mapping) for entry in entries.values())):
        raise DefinitionError("config", 'must be like {"mcpServers": {"name": {"command": ...}}}')
    return dict(entries), Settings({key: value for key, value in outer.items() if holder and key != holder}), path


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    for key, value in pairs:
        is_same = members[key] is value or members[key] == value  # NaN equals nothing
        need(key in _IGNORED or is_same, key, "is there twice, so one of its values would be dropped")
    return members


def _plain_json(text: str) -> str:
    """Blank out the comments and trailing commas that editors allow. Blanks keep an error's line and column right."""
    for extra in _COMMENT, _TRAILING_COMMA:
        text = extra.sub(lambda found: found["kept"] or re.sub(r".", " ", found[0]), text)
    return text


def options_of(
    name: str, entry: Mapping[str, Any], settings: Settings, variables: Variables, given: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The server's options, or `None` if it is switched off. Those `given` in code lift nothing that the file says."""
    if not (settings.admits(name) and is_on(entry)):
        return None
    for key, value in entry.items():
        need(key in _KNOWN or value is None, key, UNSUPPORTED)
    options = {"prefix": f"{name}_", "optional": entry.get("optional") or False, **_place_of(entry, variables)}
    for_others = ("env", "cwd") if "url" in options else ("headers",)  # a file may have servers of both kinds
    given = {field: value for field, value in given.items() if field not in for_others}
    chosen = {**options, **given, "_from_file": (*restrictions_in(entry), *settings.restrictions)}
    for field in "env", "headers":  # a server is often confined by these, as with READ_ONLY=1
        if isinstance(options.get(field), Mapping) and isinstance(given.get(field), Mapping):
            chosen[field] = {**options[field], **given[field]}
    if isinstance(options.get("headers"), Mapping) and callable(given.get("headers")):
        chosen["headers"] = added_to(options["headers"], given["headers"])
    if entry.get("timeout") is not None:
        timeout = _seconds(entry)
        check_seconds("timeout", chosen.setdefault("timeout", timeout))
        chosen["timeout"] = min(chosen["timeout"], timeout)
    return chosen


def _seconds(entry: Mapping[str, Any]) -> float:
    """An entry's `timeout`, in seconds.

    Cline and Roo count seconds, up to an hour. The other clients count milliseconds.
    """
    timeout: float = entry["timeout"]
    need(type(timeout) in (int, float) and timeout > 0, "timeout", "must be a number above 0")
    if timeout > 3600:
        return timeout / 1000
    unclear = f"{timeout:g} may be seconds or milliseconds; take it out, and pass timeout= in seconds"
    need(timeout < 1000 or entry.keys() & _CLINE_KEYS, "timeout", unclear)
    return timeout


def _place_of(entry: Mapping[str, Any], variables: Variables) -> dict[str, Any]:
    """The options that say where the server is."""
    options = {_OPTIONS[key]: value for key, value in entry.items() if key in _OPTIONS and value is not None}
    if "command" in options:
        command, args = options["command"], entry.get("args") or []
        need(isinstance(args, list), "args", "must be a list")
        options["command"] = [*(command if isinstance(command, list) else [command]), *args]
    elif "url" in options:  # files keep an `env` beside a url, where no client uses it
        options.pop("env", None)
    own = options["env"] if isinstance(options.get("env"), Mapping) else ()
    options = {key: variables.expand(key, value, own if key == "command" else ()) for key, value in options.items()}
    need(isinstance(cwd := options.get("cwd", ""), str), "cwd", "must be text")
    if "command" in options and variables.start_in is not None:
        options["cwd"] = str(variables.start_in / os.path.expanduser(cwd))
    return options
