"""From the `mcpServers` JSON of other MCP clients to the options of an `McpServer`."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .._rig.definitions import need
from .._rig.limits import check_seconds
from ..errors import DefinitionError
from ._mcp_restrictions import ENTRY_KEYS, UNSUPPORTED, Settings, is_on, restrictions_in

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
_KNOWN = {*_OPTIONS, *_IGNORED, *ENTRY_KEYS, "args", "timeout"}
_CLINE_KEYS = {"autoApprove", "alwaysAllow", "transportType"}
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"(?P<kept>{_STRING})|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"(?P<kept>{_STRING}|[\[{{]\s*+,)|,(?=\s*+[\]}}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>[^${}]+?)(?::-(?P<default>[^${}]*))?\}|\$(?P<bare>[A-Za-z]\w*)")


def read_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[dict[str, Mapping[str, Any]], Settings]:
    """Read an `mcpServers` file into each server's entry, by name, and what the rest of the file says of them."""
    whole: object = config
    if not isinstance(config, Mapping):
        is_json = isinstance(config, str) and ("\n" in config or config.lstrip("\ufeff \t").startswith("{"))
        try:
            data = str(config).encode() if is_json else Path(config).expanduser().read_bytes()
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
    return dict(entries), Settings({key: value for key, value in outer.items() if holder and key != holder})


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    for key, value in pairs:
        need(key in _IGNORED or members[key] == value, key, "is there twice, so one of its values would be dropped")
    return members


def _plain_json(text: str) -> str:
    """Blank out the comments and trailing commas that editors allow. Blanks keep an error's line and column right."""
    for extra in _COMMENT, _TRAILING_COMMA:
        text = extra.sub(lambda found: found["kept"] or re.sub(r".", " ", found[0]), text)
    return text


def options_of(
    name: str, entry: Mapping[str, Any], settings: Settings, given: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The server's options, or `None` if it is switched off. Those `given` in code lift nothing that the file says."""
    if not (settings.admits(name) and is_on(entry)):
        return None
    for key, value in entry.items():
        need(key in _KNOWN or value is None, key, UNSUPPORTED)
    options = {"prefix": f"{name}_", **_place_of(entry)}
    chosen = {**options, **given, "_from_file": (*restrictions_in(entry), *settings.restrictions)}
    for field in "env", "headers":  # a server is often confined by these, as with READ_ONLY=1
        if isinstance(options.get(field), Mapping) and isinstance(given.get(field), Mapping):
            chosen[field] = {**options[field], **given[field]}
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


def _place_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The options that say where the server is."""
    options = {_OPTIONS[key]: value for key, value in entry.items() if key in _OPTIONS and value is not None}
    if "command" in options:
        command, args = options["command"], entry.get("args") or []
        need(isinstance(args, list), "args", "must be a list")
        options["command"] = [*(command if isinstance(command, list) else [command]), *args]
    elif "url" in options:  # files keep an `env` beside a url, where no client uses it
        options.pop("env", None)
    own = options["env"] if isinstance(options.get("env"), Mapping) else ()
    return {field: _expand(field, value, own if field == "command" else ()) for field, value in options.items()}


def _expand(field: str, value: object, own: Collection[str]) -> object:
    """Fills in the host's variables, and makes text of a number or a bool, such as a port in `env`.

    `own` are the server's variables, which a shell in its command fills in.
    """

    def look_up(found: re.Match[str]) -> str:
        name = found["name"] or found["bare"]
        text, default = os.environ.get(name), found["default"]
        if default is not None:
            return text or default
        if text is not None:
            return text
        in_a_word = found.string[: found.start()][-1:].isalnum()
        if found["bare"] and (name in own or in_a_word or not name.isupper()):  # as in a password
            return found[0]
        raise DefinitionError(field, f"uses the variable {name!r}, which is not set")

    if isinstance(value, Mapping):
        return {key: _expand(field, item, own) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(field, item, own) for item in value]
    if isinstance(value, int | float):
        return json.dumps(value)
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
