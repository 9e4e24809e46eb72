"""A Griffe extension that shows an attrs class in the API reference as it is called.

Read from the source alone, such a class has no constructor, and its defaults look like `count(64)`.
"""

import enum
from typing import Any

import attrs
import griffe


def default_of(field: "attrs.Attribute[Any]") -> str | None:
    value = field.default.factory() if isinstance(field.default, attrs.Factory) else field.default
    if value is attrs.NOTHING:
        return None
    if attrs.has(type(value)):
        return f"{type(value).__name__}()"
    return repr(value.value if isinstance(value, enum.Enum) else value)


def classes_in(module: griffe.Module) -> list[griffe.Class]:
    own = [member for member in module.members.values() if not member.is_alias]
    nested = [found for member in own if member.is_module for found in classes_in(member)]
    return [member for member in own if member.is_class] + nested


def add_constructor(documented: griffe.Class, real: type) -> None:
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for field in sorted(attrs.fields(real), key=lambda field: field.kw_only):
        if field.init:
            kind = griffe.ParameterKind.keyword_only if field.kw_only else griffe.ParameterKind.positional_or_keyword
            annotation = documented.all_members[field.name].annotation
            parameters.append(
                griffe.Parameter(field.alias, annotation=annotation, kind=kind, default=default_of(field))
            )
    documented.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))


class AttrsSignatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        decorated = [each for each in classes_in(pkg) if any("attrs." in d.callable_path for d in each.decorators)]
        classes = [(each, griffe.dynamic_import(each.path)) for each in decorated if "__init__" not in each.members]
        for documented, real in classes:
            add_constructor(documented, real)
        for documented, real in classes:  # only now, since a subclass needed the annotations of its bases
            for field in attrs.fields(real):
                documented.members.pop(field.name, None)
