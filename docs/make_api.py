"""Writes docs/api.md from the docstrings: `uv run --extra all docs/make_api.py`."""

import ast
import enum
import functools
import importlib
import inspect
import typing
from pathlib import Path

import attrs

MODULES = [
    "looprig_trio",
    "looprig_trio.event",
    "looprig_trio.tools",
    "looprig_trio.testing",
    "looprig_trio.models.openai",
    "looprig_trio.models.anthropic",
    "looprig_trio.foreign",
    "looprig_trio.serve",
    "looprig_trio.protocols",
    "looprig_trio.messages",
    "looprig_trio.command",
    "looprig_trio.workspace",
    "looprig_actors",
]
HANDED_OUT = {"Mailbox", "Ref", "ReplyTo", "Runtime", "Session", "Ticket"}  # users do not construct these

HEAD = """# API reference

Written by `uv run --extra all docs/make_api.py` from the docstrings. [Errors](errors.md) lists `looprig_trio.errors`.
A name that several modules export stands under the first of them."""


@functools.cache
def definitions(module: str) -> dict[str, ast.AST]:
    """Signatures come from the source, where annotations read the same on every Python."""
    body = ast.parse(inspect.getsource(importlib.import_module(module))).body
    return {node.name: node for node in body if hasattr(node, "name")}


def signature(node: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> str:
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    returns = ast.unparse(node.returns)
    if "property" in decorators:
        return f"{name}: {returns}"
    call = f"{name}({ast.unparse(node.args).removeprefix('self').removeprefix(', ')})"
    if "asynccontextmanager" in decorators:
        return f"async with {call} as {returns.removeprefix('AsyncIterator[').removesuffix(']')}"
    return "await " * isinstance(node, ast.AsyncFunctionDef) + call + f" -> {returns}" * (returns != "None")


def members(kind: type) -> dict[str, tuple[type, ast.AST]]:
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("looprig"):
            for node in definitions(base.__module__)[base.__name__].body:
                found[getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")] = base, node
    return found


def fields(kind: type) -> str:
    words, found = [], members(kind)
    for field in sorted(attrs.fields(kind), key=lambda field: field.kw_only):
        if field.init:
            words += ["*"] * (field.kw_only and "*" not in words)
            default = field.default.factory() if isinstance(field.default, attrs.Factory) else field.default
            shown = f"{type(default).__name__}()" if attrs.has(type(default)) else repr(default)
            shown = repr(default.value) if isinstance(default, enum.Enum) else shown
            annotation = ast.unparse(found[field.name][1].annotation).strip("'")
            words.append(f"{field.alias}: {annotation}" + f"={shown}" * (default is not attrs.NOTHING))
    return ", ".join(words)


def describe_class(name: str, kind: type) -> list[str]:
    if issubclass(kind, enum.Enum):
        return [inspect.cleandoc(kind.__doc__), ", ".join(f"`{member.value}`" for member in kind)]
    found, blocks = members(kind), [inspect.cleandoc(kind.__doc__)]
    if "__init__" in found:
        if name not in HANDED_OUT:
            blocks.insert(0, f"`{signature(found['__init__'][1], name)}`")
    elif attrs.has(kind):
        blocks.insert(0, f"`{name}({fields(kind)})`")
    rows = [
        f"- `{signature(node, member)}`  \n  {' '.join(ast.get_docstring(node).split())}"
        for member, (_, node) in found.items()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and member[0] != "_" and ast.get_docstring(node)
    ]
    return [*blocks, "\n".join(rows)] if rows else blocks


def describe(name: str, value: object) -> list[str]:
    if typing.get_origin(value) is not None:
        names = [getattr(member, "__name__", "") for member in typing.get_args(value)]
        return [f"A type: one of {', '.join(f'`{name}`' for name in names)}." if all(names) else "A type of callback."]
    if inspect.isclass(value):
        return describe_class(name, value)
    if inspect.isfunction(value):
        return [f"`{signature(definitions(value.__module__)[name], name)}`", inspect.getdoc(value)]
    return [f"A ready tool. The model is told: {value.description}"]


def page() -> str:
    blocks, seen = [HEAD], set()
    for module in map(importlib.import_module, MODULES):
        blocks += [f"## {module.__name__}", inspect.getdoc(module)]
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value) and id(value) not in seen:
                seen.add(id(value))
                blocks += [f"### {name}", *describe(name, value)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
