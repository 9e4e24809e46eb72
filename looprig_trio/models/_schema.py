"""JSON schemas, whoever wrote them, in a form that providers take. The runtime checks values against the original."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import msgspec

from ..protocols import Tool
from ._json import Json, digest, encode

_ONE_SCHEMA = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_KIND_OF_KEYWORD: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, dict | bool),
    **dict.fromkeys((*SCHEMA_LISTS, "required", "enum", "examples"), list),
    **dict.fromkeys(_SCHEMA_MAPS, dict),
    **dict.fromkeys(("$ref", "title", "description", "pattern", "format"), str),
}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_REFUSED_AT_ROOT = ("$ref", "anyOf", "oneOf", "allOf", "not", "enum", "const", "if", "then", "else", "$schema")
_is_parameter_name = re.compile(r"[a-zA-Z0-9_.-]{1,64}").fullmatch


def nodes(node: Any, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """Yield a schema and all those inside it, each with its depth.

    Each may be changed before its children are visited.
    """
    if isinstance(node, dict):
        yield node, depth
        children = [node[key] for key in _ONE_SCHEMA if key in node]
        children += [child for key in SCHEMA_LISTS for child in node.get(key, ())]
        children += [child for key in _SCHEMA_MAPS for child in node.get(key, {}).values()]
        for child in children:
            yield from nodes(child, depth + 1)


def parameters(tool: Tool, *, plain_names: bool = False) -> msgspec.Raw:
    """A tool's schema as one object that names every parameter. With `plain_names`, each is under its `plain_name`."""
    return _parameters(encode(tool.schema), plain_names)


def plain_name(name: str) -> str:
    """A parameter's name that Anthropic accepts. Different names stay different."""
    if _is_parameter_name(name):
        return name
    return f"{re.sub(r'[^a-zA-Z0-9_.-]', '_', name[:55])}_{digest(name)[:8]}"


def original_names(tool: Tool) -> dict[str, str]:
    """The parameters that `plain_name` changes, by their plain names."""
    names = json.loads(bytes(parameters(tool)))["properties"]
    return {plain_name(name): name for name in names if not _is_parameter_name(name)}


@functools.lru_cache(maxsize=1024)
def _parameters(schema: bytes, plain_names: bool) -> msgspec.Raw:
    root = json.loads(schema)
    mend(root)
    properties, required = _Fields(root).of(root)
    if plain_names:
        properties = {plain_name(name): value for name, value in properties.items()}
        required = [plain_name(name) for name in required]
    flat = {key: value for key, value in root.items() if key not in (*_REFUSED_AT_ROOT, "required")}
    flat |= {"type": "object", "properties": properties} | ({"required": required} if required else {})
    _drop_dangling_references(flat)
    return msgspec.Raw(encode(flat))


class _Fields:
    """Gathers the fields of a schema and of its alternatives.

    Providers refuse alternatives at the root, so the fields of them all are offered side by side.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        self._seen: dict[int, tuple[Json, list[str]]] = {}

    def of(self, node: Any) -> tuple[Json, list[str]]:
        """The properties of a schema, and the names of those that are required whichever alternative is taken."""
        if not isinstance(node, dict):
            return {}, []
        if id(node) not in self._seen:
            self._seen[id(node)] = {}, []  # for a reference back to it
            self._seen[id(node)] = self._gather(node)
        return self._seen[id(node)]

    def _gather(self, node: Json) -> tuple[Json, list[str]]:
        properties, required = dict(node.get("properties", {})), list(node.get("required", ()))
        for member in (*node.get("allOf", ()), _target(self._root, node.get("$ref"))):
            more, also_required = self.of(member)
            for name, schema in more.items():
                properties[name] = schema | properties.get(name, {})
            required += also_required
        alternatives = [self.of(member) for member in (*node.get("anyOf", ()), *node.get("oneOf", ()))]
        forms: dict[str, list[Json]] = {}
        for more, _ in alternatives:
            for name, schema in more.items():
                forms.setdefault(name, []).append(schema)
        for name, schemas in forms.items():
            properties[name] = properties.get(name) or _any_of(schemas)
        if alternatives:
            always = set.intersection(*(set(names) for _, names in alternatives))
            required += [name for name in alternatives[0][1] if name in always]
        # Gemini refuses a required name that is not among the properties.
        return properties | {name: {} for name in required if name not in properties}, list(dict.fromkeys(required))


def _any_of(schemas: list[Any]) -> Json:
    different = list({encode(schema): schema for schema in schemas if isinstance(schema, dict) and schema}.values())
    return {"anyOf": different} if len(different) > 1 else different[0] if different else {}


def mend(root: Json) -> None:
    """Changes what is no valid schema of today's draft, or is known to be refused, into the nearest that is."""
    for node, _ in nodes(root):
        _from_old_drafts(node)
        for key in [key for key in node if not isinstance(node[key], _KIND_OF_KEYWORD.get(key, object))]:
            del node[key]
        for key in (*SCHEMA_LISTS, "enum"):
            if node.get(key) == []:
                del node[key]
        if "required" in node:
            node["required"] = list(dict.fromkeys(name for name in node["required"] if isinstance(name, str)))
        for name, schema in node.get("properties", {}).items():
            node["properties"][name] = schema if isinstance(schema, dict) else {}
        if "\\p{" in node.get("pattern", "").lower():
            del node["pattern"]  # Unicode classes are JavaScript's, and OpenAI's check of patterns fails on them
        _mend_type(node)
    _drop_dangling_references(root)


def _from_old_drafts(node: Json) -> None:
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _mend_type(node: Json) -> None:
    given = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    types = [str(name).lower() if name else None for name in given]
    if not types or any(name not in _TYPES for name in types):
        node.pop("type", None)
    elif types != given:
        node["type"] = types if len(types) > 1 else types[0]
    if "array" in types and not isinstance(node.get("items"), dict):
        members = node.get("prefixItems", [])
        if node.get("items") is False:
            node.setdefault("maxItems", len(members))
        node["items"] = json.loads(encode(_any_of(members)))  # OpenAI and Gemini refuse an array without them


def _drop_dangling_references(root: Json) -> None:
    for node, _ in nodes(root):
        if "$ref" in node and _target(root, node["$ref"]) is None:
            del node["$ref"]


def _target(root: Json, reference: str | None) -> Any:
    """What a reference within the schema points to. No provider follows one to another document."""
    if reference is None or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node
