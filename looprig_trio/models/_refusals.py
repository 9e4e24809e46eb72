"""The changes to a request that a refusal may call for, in any protocol. Servers word the same refusal in many ways."""

import re
from collections.abc import Callable, Iterator

from ..protocols import ModelRequest
from ._media import after_refusal
from ._server import Quirk, Server


def _any_of(*patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(patterns), re.IGNORECASE).search


_blames_media = _any_of(r"image|pdf|(\b|_)(document|file|vision|multi-?modal)s?\b|content\[\]\.type")
_blames_kept_data = _any_of(r"signature|encrypted|srvtoolu_|of type 'reasoning'|item with id")
_blames_format = _any_of(
    r"(response|output)[_ ]?(format|schema|mime)|text\.format|output_?config(?!\.effort)",
    r"json[_ -]?(schema|mode|object\b)|structured[_ -]?(output|generation)|grammar|guided[_ ](json|decoding)",
    r"schema (is too|produces a constraint)|no endpoints found that can handle the requested parameters",
)
# These speak of JSON too: a tool's schema, a call's arguments, and an answer that did not fit.
_blames_other_json = _any_of(r"tools(\.|\[)\d|(for|of) (function|tool)\b|\barguments\b|json_validate_failed")
_blames_this_schema = _any_of(
    r"(invalid|unsupported) (json )?schema\b(?! type)|too (large|complex|many|deep)|conversion failed|recursi",
    r"keyword|features? not|in context=|format\.schema|json_schema\.schema|response_?schema\.",
    r"timed? ?out|grammar error|unimplemented key|\b(min|max)(Items|Length|Properties|imum)\b|\b(any|one|all)Of\b",
)
_names_tools = _any_of(r"\btools?\b|function[ _]call")
_blames_tools = _any_of(r"\btools\b|tool[_ ]?(config|choice)|(tool|function) (definition|declaration)")
_blames_order = _any_of(
    r"user.{0,60}(after|follow).{0,40}(tool|function)|(after|follow).{0,40}tool.{0,60}(user|assistant)",
    r"tool.{0,60}followed by|message[_ ]order|must alternate|tool result blocks cannot be provided in the same turn",
)
# An error in a stream may have no status, and llama.cpp gives a 500 for whatever its model's template refuses.
_MAY_BE_REFUSALS = (None, 500, 501)


def is_refusal(status: int | None, said: str) -> bool:
    """Whether a failure is surely the request's doing."""
    return status in (400, 404, 405, 415, 422) or (status in _MAY_BE_REFUSALS and "not supported" in said)


def changes_for(server: Server, status: int | None, said: str, request: ModelRequest) -> Iterator[Server]:
    """`server` with each quirk that would explain what it `said`, the least drastic of a kind first.

    The caller takes the first that makes a difference to its request, so a second refusal leads to the next.
    """
    if not (sure := is_refusal(status, said)) and status not in _MAY_BE_REFUSALS:
        return
    if _blames_format(said) and not _blames_other_json(said):
        if _blames_this_schema(said) or not sure:
            yield server.having(Quirk.NOT_THIS_SCHEMA)
        elif _names_tools(said):
            yield server.having(Quirk.NO_FORMAT_BESIDE_TOOLS)
        yield server.having(Quirk.NO_JSON_SCHEMA)
        yield server.having(Quirk.NO_JSON_MODE)
    if _blames_order(said):
        yield server.having(Quirk.REPLY_AFTER_RESULTS)
    if _blames_tools(said):
        yield server.having(Quirk.STAND_IN_TOOLS)
        yield server.having(Quirk.OLD_CALLS_AS_TEXT)
    if sure and _blames_media(said) and (quirk := after_refusal(request.messages, server.quirks)):
        yield server.having(quirk)
    if sure and _blames_kept_data(said):
        yield server.having(Quirk.NO_KEPT_DATA)
