"""A scripted model."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeAlias

import trio

from .._rig.definitions import need
from ..messages import AssistantMessage, Content, Reasoning
from ..protocols import CallPiece, Emit, ModelRequest, ModelResponse, ReasoningPiece
from ._internals import times_yielded

_ModelOutput: TypeAlias = Content | AssistantMessage | ModelResponse


class FunctionModel:
    """A model that is a function of the request.

    `fn` returns a final `str`, a `ToolCall`, a list of them, or a whole `ModelResponse` if usage matters.
    The text is streamed as one delta. With `chunk`, it comes in deltas of that many characters, and so do the
    reasoning and the arguments of calls.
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
        if self._chunk:
            for delta in _deltas(response.message, self._chunk):
                await emit(delta)
        elif text := response.message.text:
            await emit(text)
        return response


def _deltas(message: AssistantMessage, size: int) -> Iterator[str]:
    def pieces(text: str) -> Iterator[str]:
        return (text[start : start + size] for start in range(0, len(text), size))

    yield from map(ReasoningPiece, pieces("".join(part.text for part in message.content if type(part) is Reasoning)))
    yield from pieces(message.text)
    for position, call in enumerate(message.tool_calls):
        yield from (CallPiece(position, call.name, text) for text in pieces(call.arguments_json))
