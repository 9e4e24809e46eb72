"""Every exported error and enum member is provoked by a case, and is in docs/errors.md."""

import pickle
import re
from enum import Enum
from pathlib import Path

import attrs
import pytest
import trio
import trio.testing

import looprig_trio as lr
from looprig_trio import errors, messages, protocols, stores, tools

from . import conversations, hustles, journal, sessions, shutdown, workflows  # noqa: F401 (they fill the table)
from .table import CASES

PAGE = (Path(__file__).parents[2] / "docs" / "errors.md").read_text(encoding="utf-8")
MODULES = lr, errors, lr.event, lr.command, messages, protocols, stores, tools
CLASSES = {kind for module in MODULES for name in module.__all__ if isinstance(kind := getattr(module, name), type)}
EXPORTED = {kind.__name__ for kind in CLASSES if issubclass(kind, BaseException)} | {
    f"{kind.__name__}.{member.value}" for kind in CLASSES if issubclass(kind, Enum) for member in kind
}


def documented():
    """From each name on the page to the fields listed for it. Values stand under a heading that names their enum."""
    names, enum = {}, None
    for line in PAGE.splitlines():
        if line.startswith("#"):
            enum = (found := re.fullmatch(r"#+ `(\w+)`", line)) and found[1]
        elif found := re.match(r"\| `([\w ]+)` \|([^|]*)\|", line):
            names[f"{enum}.{found[1]}" if enum else found[1]] = set(re.findall(r"`(\w+)`", found[2]))
    return names


def fields(value):
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    own = (
        set(dir(value)) - {*dir(ExceptionGroup), *dir(OSError), "cause"}
        if isinstance(value, errors.LooprigError)
        else ()
    )
    return {name: getattr(value, name) for name in sorted(own) if not name.startswith("_")}


def within(value):
    """It, and all that can be reached from it by public fields."""
    yield value
    parts = list(value) if isinstance(value, list | tuple) else list(fields(value).values())
    if isinstance(value, BaseException):
        parts += [value.__cause__, getattr(value, "exceptions", ())]
    for part in parts:
        yield from within(part)


@pytest.mark.parametrize(("case", "claims", "real_time"), CASES)
def test_a_case_provokes_what_it_claims(case, claims, real_time, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        outcome = trio.run(case, clock=None if real_time else trio.testing.MockClock(autojump_threshold=0))
    except errors.LooprigError as error:
        outcome = error
    except ExceptionGroup as group:  # from a nursery of the case's own
        [outcome] = group.exceptions
        if not isinstance(outcome, errors.LooprigError):
            raise

    found = list(within(outcome))
    raised = [each for each in found if isinstance(each, errors.LooprigError)]
    seen = {f"{type(each).__name__}.{each.value}" for each in found if isinstance(each, Enum)}
    seen |= {name for each in raised for name in (type(each).__name__, "LooprigError")}
    assert seen >= set(claims), repr(outcome)
    for error in raised:
        assert set(fields(error)) == documented()[type(error).__name__]
        assert error.cause is error.__cause__
        copy = pickle.loads(pickle.dumps(error))
        assert repr([copy, copy.cause, fields(copy)]) == repr([error, error.cause, fields(error)])
        if isinstance(outcome, BaseException):
            assert errors.find(outcome, type(error))


def test_every_error_and_value_has_a_case():
    assert {claim for case in CASES for claim in case.values[1]} == EXPORTED


def test_the_page_lists_every_error_and_value_and_no_others():
    assert set(documented()) == EXPORTED


def test_every_error_is_ours_and_in_one_module():
    for kind in CLASSES:
        if issubclass(kind, BaseException):
            assert issubclass(kind, errors.LooprigError)
            assert kind.__name__ in errors.__all__
