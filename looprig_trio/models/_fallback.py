"""Several models as one."""

from collections.abc import Awaitable, Callable, Hashable

from .._rig.definitions import need
from ..errors import ModelError, find
from ..protocols import Emit, Model, ModelRequest, ModelResponse
from ._holds import Identified, identity
from ._inner import ask_inner


class Fallback(Identified):
    """A `Model` that tries each of `models` in turn, until one answers.

    Any `ModelError`, silence included, passes the step on: another provider may be up, have the key or take a longer
    context. Other exceptions are bugs, and do not. Readers see the text so far voided, as on a retry. If all fail,
    the runtime's retries begin again with the first. One that a 429 holds back is passed over, and so in a retry is one
    whose server said not to ask again.
    """

    models: tuple[Model, ...]

    def __init__(self, first: Model, *others: Model) -> None:
        models: list[Model] = []
        for model in first, *others:
            need(isinstance(model, Model) and not isinstance(model, type), "model", f"is not a model: {model!r:.200}")
            models += model.models if isinstance(model, Fallback) else [model]
        self.models = tuple(models)

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.models))})"

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Ask each model in turn, and return the first answer.

        If all fail, raises the `ModelError` that leaves the most hope: a retryable one, or else one that compaction can
        mend.
        """
        return await first_answer(self, lambda model: ask_inner(model, model.respond, request, emit), emit, {})

    def _identity(self) -> Hashable:
        return tuple(map(identity, self.models))


async def first_answer(
    fallback: Fallback,
    ask: Callable[[Model], Awaitable[ModelResponse]],
    void: Callable[[ModelError], Awaitable[None]],
    final: dict[int, ModelError],
) -> ModelResponse:
    """Make one pass through the models. `final` has, by a model's `id`, the failures that outlast a pass."""
    failures: list[ModelError] = []
    failed = None
    for model, error in [(model, final.get(id(model))) for model in fallback.models]:
        if error is not None:
            failures.append(error)
            continue
        if failed is not None:
            await void(failed)
        try:
            return await ask(model)
        except (ModelError, ExceptionGroup) as raised:  # a group, from a model that opens a nursery
            if (failed := find(raised, ModelError)) is None:
                raise
            failures.append(failed)
            if failed._forbids_retry:
                final[id(model)] = failed
    raise max(reversed(failures), key=lambda error: (error.retryable, error.too_long, -(error.retry_after or 0)))
