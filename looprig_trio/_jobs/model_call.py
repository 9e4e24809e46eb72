"""One call to a model, with its silence deadline and its retries."""

import random

import trio

from .._base import probe as _probe
from .._rig.limits import Limits
from ..errors import ModelError
from ..messages import Usage
from ..protocols import Model, ModelRequest, ModelResponse
from .jobs import sole_error

_DELTAS_PER_YIELD = 32
_NOTHING = Usage()


class Inference:
    """`usage` is what is known so far, failed attempts included. Subclasses pass the text on."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._spent = self._spending = _NOTHING
        self._deadline = 0.0
        self._unyielded = 0
        self.attempt = 0

    @property
    def usage(self) -> Usage:
        return self._spent + self._spending

    def on_text(self, text: str) -> bool:
        """Returns whether readers need a turn at once."""
        return False

    def on_retry(self, error: ModelError, delay: float) -> None:
        pass

    async def ask(self, model: Model, request: ModelRequest) -> ModelResponse:
        _probe.note("request", request)
        retries = 0
        while True:
            try:
                return await self._attempt(model, request)
            except Exception as raised:
                error = sole_error(raised)
                if not isinstance(error, ModelError):
                    raise
            jitter = 1 if _probe.exploring() else random.uniform(0.75, 1)
            backoff = min(0.5 * 2 ** min(retries, 6) * jitter, self._limits.max_retry_delay)
            delay = error.retry_after if error.retry_after is not None and error.retry_after >= 0 else backoff
            if not error.retryable or retries == self._limits.model_retries or delay > self._limits.max_retry_delay:
                raise error
            retries += 1
            self.on_retry(error, delay)
            await trio.sleep(delay)

    async def _attempt(self, model: Model, request: ModelRequest) -> ModelResponse:
        self.attempt += 1
        self._spent, self._spending = self.usage, _NOTHING
        first = self._limits.first_event_timeout or self._limits.silence_timeout
        self._deadline = 0.0
        with trio.CancelScope(deadline=trio.current_time() + first) as self._silence:
            return self.accept(await model.respond(request, self.emit))
        waited = self._limits.silence_timeout if self._deadline else first
        raise ModelError(f"the model was silent for {waited:g} s", retryable=True)

    def accept(self, response: ModelResponse) -> ModelResponse:
        if not isinstance(response, ModelResponse):
            raise TypeError(f"a model must return a ModelResponse, not {type(response).__name__}")
        if response.usage.total_tokens:
            self._spending = response.usage
        return response

    def keep_alive(self) -> None:
        deadline = trio.current_time() + self._limits.silence_timeout
        if deadline > self._deadline:  # moving a deadline costs more than a delta, so it moves in strides
            self._silence.deadline = self._deadline = deadline + self._limits.silence_timeout / 1000

    async def emit(self, delta: str | Usage) -> None:
        self.keep_alive()
        self._unyielded += 1
        if isinstance(delta, str):
            if delta and self.on_text(delta):
                self._unyielded = _DELTAS_PER_YIELD
        elif isinstance(delta, Usage):
            self._spending = delta
        else:
            raise TypeError(f"emit takes a str or a Usage, not {type(delta).__name__}")
        if self._unyielded >= _DELTAS_PER_YIELD:
            self._unyielded = 0
            await trio.lowlevel.checkpoint()
