"""A scripted model."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import trio

from .._rig.definitions import need
from ..messages import AssistantMessage, Content
from ..protocols import Emit, ModelRequest, ModelResponse
from ._internals import times_yielded

_ModelOutput: TypeAlias = Content | AssistantMessage | ModelResponse


class FunctionModel:
    """A model that is a function of the request.

    `fn` returns a final `str`, a `ToolCall`, a list of them, or a whole `ModelResponse` if usage matters.
    The text is streamed in deltas of `chunk` characters, or as one.
    """

    def __init__(
        self, fn: Callable[[ModelRequest], Awaitable[_ModelOutput] | _ModelOutput], *, chunk: int | None = None
    ) -> None:
        need(callable(fn), "fn", "must be a function of the request")
        need(chunk is None or (isinstance(chunk, int) and chunk > 0), "chunk", "must be 1 or more")
        self._fn, self._chunk = fn, chunk

    @property
    def function(self) -> Callable[[ModelRequest], Awaitable[_ModelOutput] | _ModelOutput]:
        """The function that it was made from."""
        return self._fn

    async def respond(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        """Call the function, and stream what it says."""
        if not trio.lowlevel.in_trio_task():  # `aio` runs it on asyncio
            return await self._answer(request, emit)
        await trio.lowlevel.checkpoint_if_cancelled()
        yielded = times_yielded(task := trio.lowlevel.current_task())
        response = await self._answer(request, emit)
        if times_yielded(task) == yielded:  # it is a checkpoint, at no further cost to a function that has waited
            await trio.lowlevel.cancel_shielded_checkpoint()
        return response

    async def _answer(self, request: ModelRequest, emit: Emit) -> ModelResponse:
        answer = self._fn(request)
        if inspect.isawaitable(answer):
            answer = await answer
        response = answer if isinstance(answer, ModelResponse) else ModelResponse(answer)
        if text := response.message.text:
            size = self._chunk or len(text)
            for start in range(0, len(text), size):
                await emit(text[start : start + size])
        return response
