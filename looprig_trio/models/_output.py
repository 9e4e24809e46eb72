"""Structured answers: a JSON schema in the form that a provider takes, and the answer back in the user's."""

import graphlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from .._base.text import write_json
from .._rig.answers import json_values_in
from ._json import Json, encode, is_json
from ._schema import SCHEMA_LISTS, mend, nodes

_NOTES = {"title", "description"}
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "$defs"}
_OPENAI_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_fenced = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE).fullmatch


class Output:
    """The output schema of one request, as it is sent to the provider.

    `schema` has an object at its root. If the user's has not, it is `wrapped` in one, as `value`.
    """

    wrapped = False

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._original = encode(schema)
        root: Json = json.loads(self._original)
        root.pop("$schema", None)
        mend(root)
        root = _inline_root(root)
        self._needs_wrapping = root.get("type") != "object" or any(key in root for key in (*SCHEMA_LISTS, "enum"))
        self.schema = _wrap(root) if self._needs_wrapping else root
        found = [node for node, _ in nodes(self.schema)]
        # Closing one member of an `allOf` would shut out the fields of the others.
        if not any("allOf" in node for node in found):
            for node in found:
                _narrow(node)

    def ask(self, instructions: str, *, enforced: bool) -> str:
        """Add the schema to the instructions: `schema` if the server has a format `enforced`, or else the user's own.

        Some servers enforce a schema without showing it to the model, so it is always spelled out.
        """
        self.wrapped = enforced and self._needs_wrapping
        schema = (encode(self.schema) if enforced else self._original).decode()
        ask = f"Give your final answer as JSON that fits this schema, with no other text:\n{schema}"
        return f"{instructions}\n\n{ask}" if instructions.strip() else ask

    def answer(self, text: str) -> str:
        """Take from a reply's text the JSON that the user's schema describes.

        Text that holds none is left for the runtime to reject.
        """
        if (fenced := _fenced(text.strip())) and is_json(fenced[1]):
            text = fenced[1].strip()
        if not self.wrapped:
            return text
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            # The model's own text is kept where it can be, so that no number loses digits.
            members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            return bytes(members["value"]).decode() if members.keys() == {"value"} else text
        with suppress(ValueError, RecursionError):
            match json_values_in(text):
                case [{"value": value, **others}] if not others:
                    return write_json(value)
        return text

    def strict_for_openai(self) -> bool:
        """Whether every field is required, and the schema within the keywords and sizes of strict mode."""
        found = list(nodes(self.schema))
        return (
            all(_is_simple(node, _OPENAI_BOUNDS) and not _optional(node) and depth <= 10 for node, depth in found)
            and sum(len(node.get("properties", ())) for node, _ in found) <= 5000
            and sum(len(node.get("enum", ())) for node, _ in found) <= 250
        )

    def strict_for_anthropic(self) -> bool:
        """Whether the schema is within the keywords and sizes of structured outputs, and not recursive."""
        found = [node for node, _ in nodes(self.schema)]
        return (
            all(_is_simple(node, {"default"}) for node in found)
            and sum(_optional(node) for node in found) <= 24
            and sum("anyOf" in node or isinstance(node.get("type"), list) for node in found) <= 16
            and not _is_recursive(self.schema)
        )


def _def_name(node: Mapping[str, Any]) -> str:
    return str(node["$ref"]).removeprefix("#/$defs/")


def _inline_root(root: Json) -> Json:
    """Replace a reference at the root with its target. The schema of a class comes as such a reference."""
    if root.keys() != {"$ref", "$defs"} or not isinstance(root["$defs"].get(_def_name(root)), dict):
        return root
    definitions = root["$defs"]
    target = json.loads(encode(definitions[_def_name(root)]))
    if not any(node.get("$ref", "").startswith(root["$ref"]) for node, _ in nodes({"$defs": definitions})):
        del definitions[_def_name(root)]
    return {**target, "$defs": definitions} if definitions else dict(target)


def _wrap(root: Json) -> Json:
    for node, _ in nodes(root):
        ref = node.get("$ref", "")
        if ref.startswith("#") and not ref.startswith(("#/$defs/", "#/definitions/")):
            node["$ref"] = f"#/properties/value{ref[1:]}"
    definitions: Json = {key: root.pop(key) for key in ("$defs", "definitions") if key in root}
    return {"type": "object", "properties": {"value": root}, "required": ["value"], **definitions}


def _narrow(node: Json) -> None:
    """Add to a schema what strict modes ask for, where every answer that fits afterwards fitted before."""
    combined = any(key in node for key in (*SCHEMA_LISTS, "$ref", "patternProperties", "minProperties"))
    if node.get("type") == "object" and node.get("properties") and not combined:
        if node["properties"].keys() >= set(node.get("required", ())):
            node.setdefault("additionalProperties", False)
    elif "enum" in node and all(isinstance(value, str) for value in node["enum"]):
        node.setdefault("type", "string")


def _optional(node: Json) -> int:
    return len(node.get("properties", {}).keys() - set(node.get("required", ())))


def _is_simple(node: Json, also_allowed: set[str]) -> bool:
    if "$ref" in node:
        return len(node) == 1 and node["$ref"].startswith("#/$defs/")
    keys = node.keys() - _NOTES - also_allowed - ({"format"} if node.get("format") in _FORMATS else set())
    if "anyOf" in node:
        return keys == {"anyOf"}
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    return (
        "type" in node
        and keys <= _STRUCTURE
        and ("object" not in types or ("properties" in node and node.get("additionalProperties") is False))
        and ("array" not in types or isinstance(node.get("items"), dict))
        and all(isinstance(child, dict) for child in node.get("properties", {}).values())
        and not any(isinstance(value, dict | list) for value in (*node.get("enum", ()), node.get("const")))
    )


def _is_recursive(schema: Json) -> bool:
    uses = {
        name: [_def_name(node) for node, _ in nodes(definition) if "$ref" in node]
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False
