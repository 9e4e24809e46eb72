"""Finding the JSON in an answer that has reasoning, a code fence or other words around it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._base.text import parse_json

_MAX_CANDIDATES = 100
_TAGS = "think|thinking|thought|reasoning"
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'  # the closing quote is optional, so that no text is scanned twice
_BREAK = rf"(?P<fence>```++(?:(?i:json[5c]?+)|[A-Za-z]++(?=[ \r]*+\n\s*+[\[{{]))?+)|(?P<end></(?:{_TAGS})>)"
_IN_PROSE = re.compile(rf"{_BREAK}|(?P<start><(?P<tag>{_TAGS})>)|(?P<open>[\[{{])|(?P<string>:\r?\n\s*+{_STRING})")
_IN_BRACKETS = re.compile(rf"{_BREAK}|(?P<open>[\[{{])|(?P<close>[\]}}])|{_STRING}")
_OPENING_STRING = re.compile(rf"\s*+(?:{_STRING})?")
_FOOTNOTE = re.compile(r"\[[\d\s,]*\]")


def json_values_in(text: str) -> list[Any]:
    """The different JSON values in `text` that could be its answer. If any are in code fences, just those.

    What is inside reasoning is never among them, nor is a part of a larger value that is broken or cut off.
    The cost is linear.
    """
    found: dict[bool, dict[str, None]] = {True: {}, False: {}}
    for candidate, fenced in _candidates(text):
        if candidate is None:
            found = {True: {}, False: {}}
        else:
            found[fenced][candidate.strip()] = None
    return _parsed(found[True]) or _parsed(found[False])


def _parsed(candidates: dict[str, None]) -> list[Any]:
    values: list[Any] = []
    for candidate in candidates:
        with suppress(ValueError):
            if (value := parse_json(candidate)) not in values:
                values.append(value)
        if len(values) > _MAX_CANDIDATES:
            raise ValueError(f"it holds over {_MAX_CANDIDATES} JSON values, and not one answer")
    return values


def _candidates(text: str) -> Iterator[tuple[str | None, bool]]:
    """Yield each stretch of `text` that may be JSON, and whether it is in a code fence.

    `None` says that all so far was reasoning.
    """
    fenced, start = False, 0
    at = _past_opening_string(text, 0)
    while token := _IN_PROSE.search(text, at):
        if token["string"]:
            at = token.end()
            continue
        if token["open"]:
            at = _past_brackets(text, token.start())
            before = text[max(start, token.start() - 8) : token.start()].rstrip(" \t")
            if not before or before[-1] in ":\n" or not _FOOTNOTE.fullmatch(text, token.start(), at):
                yield text[token.start() : at], fenced
            continue
        yield _after_lead_in(text[start : token.start()]), fenced
        start = token.end()
        if token["start"]:
            closing = f"</{token['tag']}>"
            if (end := text.find(closing, start)) < 0:
                return
            start = end + len(closing)
        elif token["end"]:  # some chat templates write the opening tag themselves
            yield None, False
        fenced = bool(token["fence"]) and not fenced
        at = _past_opening_string(text, start)
    yield _after_lead_in(text[start:]), fenced


def _after_lead_in(stretch: str) -> str:
    """The part of a stretch of prose that may be a bare JSON value.

    A bare number or string counts only if it stands alone, or under a line that ends in a colon.
    """
    return stretch.replace(":\r\n", ":\n").rpartition(":\n")[2]


def _past_opening_string(text: str, start: int) -> int:
    """The position after the JSON string that begins at `start`, if one does.

    An answer that is one string may have brackets, tags and backticks in it.
    """
    found = _OPENING_STRING.match(text, start)
    return found.end() if found else start


def _past_brackets(text: str, start: int) -> int:
    """Where the bracket at `start` is closed. One that never is reaches to the next fence or closing tag."""
    depth = 0
    for token in _IN_BRACKETS.finditer(text, start):
        if token["fence"] or token["end"]:
            return token.start()
        depth += bool(token["open"]) - bool(token["close"])
        if depth == 0:
            return token.end()
    return len(text)
