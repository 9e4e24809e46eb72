"""The packages on top use only what users can. import-linter checks modules, and this checks names."""

import ast
from pathlib import Path

import pytest

import looprig_trio

ROOT = Path(looprig_trio.__file__).parent
ON_TOP = ["serve", "_cli", "timeline", "aio", "otel"]
ASYNCIOS = {"_children", "_fut_waiter", "_tasks", "_timeout_handler"}  # it has no public way to see what a task awaits


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined(trees):
    """By the package's own classes, whose instances it may look into."""
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (item.target.id for item in node.body if isinstance(item, ast.AnnAssign))


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def reaches(sources):
    trees = {name: ast.parse(source) for name, source in sources.items()}
    own = set(names_defined(trees.values()))
    for name, tree in trees.items():
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(value=owner, attr=attr) if is_private(attr) and attr not in own:
                    if not is_self(owner) and ast.unparse(node) != "os._exit":  # public, in spite of its name
                        yield f"{name}:{node.lineno} {attr}"
                case ast.Call(ast.Name("getattr" | "setattr"), [_, ast.Constant(str(attr)), *_]) if is_private(attr):
                    yield f"{name}:{node.lineno} {attr}"


@pytest.mark.parametrize("package", ON_TOP)
def test_no_private_attribute_of_another_object_is_used(package):
    paths = [*ROOT.glob(f"{package}.py"), *ROOT.glob(f"{package}/**/*.py")]
    assert paths
    found = reaches({path.name: path.read_text() for path in paths})
    assert [each for each in found if not (package == "aio" and each.split()[1] in ASYNCIOS)] == []


def test_the_walk_finds_each_way_in():
    source = "self._mine = 1\nself._runtime._sessions\ngetattr(session, '_hub')\nother._mine"
    assert sorted(reaches({"x": source})) == ["x:2 _sessions", "x:3 _hub"]
