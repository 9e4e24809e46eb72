"""The tokens of one model call, by the name of the model that spent them."""

from collections.abc import Iterable
from typing import NamedTuple

from ..messages import Usage
from ..models._callers import Source, SourcedUsage, source_of
from ..protocols import ModelResponse

_NOTHING = Usage()


class _Attempt(NamedTuple):
    key: str | int  # the name of the model at work, or its `id` if it has none
    asked: str  # the name of the model that the runtime asked, which may have that one inside it
    answer: str | None  # the name in the response, if there was one
    usage: Usage
    source: Source | None


class Tally:
    """Counts a call's attempts. `last` is the usage of the latest, and `spent` that of those before it.

    An attempt that fails has no response to name its model. It gets the name under which that model has answered in
    this call, which may be more exact than its own, or else its own.
    """

    spent = last = _NOTHING
    answer: str | None = None
    _name = ""
    _key: str | int = ""
    _source: Source | None = None  # of `last`, if that is from a model inside the one that was asked
    _earlier: tuple[_Attempt, ...] = ()
    _before_this = 0  # of those, the number from before the runtime last asked a model

    def begin(self, name: str, key: str | int) -> None:
        """Begin an attempt at the model with this `name`."""
        if self.last is not _NOTHING or self.answer or self._earlier:
            self.begin_again()
        self._name, self._key, self._source, self._before_this = name, key, None, len(self._earlier)

    def begin_again(self) -> None:
        """Begin another attempt inside the model that was asked."""
        if self.last is not _NOTHING or self.answer:
            self._earlier += (self._latest(),)
            self.spent += self.last
        self.last, self.answer, self._source = _NOTHING, None, None

    def note(self, usage: Usage) -> None:
        """Take the usage of the latest attempt so far."""
        source = source_of(usage)
        if source is not None and self._source not in (source, None):
            self.begin_again()  # a user's wrapper has gone on to another model, and has not said so
            if any(each.source is source for each in self._earlier):  # or back to one that it asks side by side
                self._earlier = tuple(each for each in self._earlier if each.source is not source)
                self.spent = sum((each.usage for each in self._earlier), _NOTHING)
        self.last = usage.plain() if isinstance(usage, SourcedUsage) else usage
        self._source = source or self._source

    def answered(self, response: ModelResponse) -> None:
        inner = self._earlier and [each.usage for each in self._earlier[self._before_this :] if each.source]
        if not (inner and response.usage == sum(inner, self.last)):  # a wrapper may give the sum of its models'
            if self._source is not None and self._source.failed:
                self.begin_again()
            if response.usage.input_tokens or response.usage.output_tokens:
                self.note(response.usage)
        self.answer = response.model

    def add_unheard(self, response: ModelResponse, inner: Iterable[ModelResponse]) -> None:
        """Count the replies of models that a wrapper gave an `emit` of its own, unless it has counted for itself."""
        has_own_count = response.usage.total_tokens or (self.last.total_tokens and not self._source)
        if has_own_count and not source_of(response.usage):
            return
        for reply in inner:
            heard = self._source, *(each.source for each in self._earlier)
            if isinstance(reply.usage, SourcedUsage) and (source := source_of(reply.usage)) and source not in heard:
                self._earlier += (_Attempt(source.key, self._name, reply.model, reply.usage.plain(), source),)
                self.spent += reply.usage.plain()

    def of_this_attempt(self) -> Usage:
        """All that was spent since `begin`, by the model that was asked and by any inside it."""
        return sum((each.usage for each in self._earlier[self._before_this :]), self.last)

    def split(self, model: str = "") -> tuple[str, Usage, tuple[tuple[str, Usage], ...]]:
        """A model's name and usage, and those of each other that has any. By default it is the latest attempt's."""
        if not self._earlier and self.answer is not None and model in (self.answer, ""):
            return self.answer, self.last, ()
        attempts, by_model, name = (*self._earlier, self._latest()), dict[str, Usage](), ""
        answers = {each.key: each.answer for each in attempts if each.answer}
        for key, asked, answer, usage, _ in attempts:
            name = answer or answers.get(key) or (key if isinstance(key, str) else asked)
            by_model[name] = by_model.get(name, _NOTHING) + usage
        usage = by_model.pop(model or name, _NOTHING)
        return model or name, usage, tuple(each for each in by_model.items() if each[1].total_tokens)

    def _latest(self) -> _Attempt:
        source = self._source
        return _Attempt(source.key if source else self._key, self._name, self.answer, self.last, source)
