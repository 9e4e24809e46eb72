"""Generated functions that build a value from its JSON fields. The codec gives them to cattrs as hooks.

They do what a frozen class's `__init__` does, converters and validators included, but fill its slots directly. With
cattrs' own hooks, decoding and folding 500 one-tool turns takes 12.1 µs of CPU a record in place of 8.4, and a session
that was never compacted pays that for its whole journal each time it wakes.
"""

from collections.abc import Callable
from typing import Any, get_args, get_origin

import attrs
from attrs.validators import instance_of

Hook = Callable[[Any, Any], Any]


def is_plain(kind: type) -> bool:
    """Whether the class's `__init__` does no more than `constructor` knows how to."""
    if not (attrs.has(kind) and attrs.inspect(kind).is_slotted and attrs.inspect(kind).added_init):
        return False
    if hasattr(kind, "__attrs_pre_init__") or hasattr(kind, "__attrs_post_init__"):
        return False
    return all(
        field.init
        and not isinstance(field.default, attrs.Factory)  # type: ignore[arg-type]
        and not isinstance(field.converter, attrs.Converter)
        for field in attrs.fields(kind)
    )


def constructor(kind: type, converter: Any) -> Hook:
    """Generate the hook that builds a `kind`. For `Text`: `self = new(kind); set_text(self, str(fields["text"]))`."""
    names: dict[str, Any] = {"kind": kind, "new": object.__new__}
    steps, checks = [], []
    for field in attrs.fields(kind):
        name = field.name
        value = _reading(f"fields[{field.alias!r}]", field.type, name, names, converter)
        if field.converter is not None:
            value = f"convert_{name}({value})"
        if field.default is not attrs.NOTHING:
            value = f"{value} if {field.alias!r} in fields else default_{name}"
            names[f"default_{name}"] = field.default if field.converter is None else field.converter(field.default)
        steps.append(f"set_{name}(self, {value})")
        # What `str()` returns cannot fail a check of its type.
        if field.validator is not None and (field.type, field.validator) != (str, instance_of(str)):
            checks.append(f"check_{name}(self, field_{name}, self.{name})")
        names |= {
            f"field_{name}": field,
            f"convert_{name}": field.converter,
            f"check_{name}": field.validator,
            f"set_{name}": getattr(kind, name).__set__,
        }
    source = "\n    ".join(["def construct(fields, _):", "self = new(kind)", *steps, *checks, "return self"])
    exec(compile(source, f"<constructor of {kind.__name__}>", "exec"), names)
    return names["construct"]  # type: ignore[no-any-return]


def _reading(source: str, kind: Any, name: str, names: dict[str, Any], converter: Any) -> str:
    """The expression that makes a `kind` of the JSON value `source`. What it refers to is added to `names`."""
    if kind in (str, int, float, bool):
        return f"{kind.__name__}({source})"
    if get_origin(kind) is tuple and get_args(kind)[-1] is ...:
        return f"tuple([{_reading('item', get_args(kind)[0], name, names, converter)} for item in {source}])"
    names[f"read_{name}"], names[f"type_{name}"] = converter.get_structure_hook(kind), kind
    return f"read_{name}({source}, type_{name})"
