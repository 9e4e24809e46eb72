"""The one way to call a model, for loops and hustles: hooks, retries, fallbacks, limits, the silence deadline."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import attrs
import trio

from .._base.logs import log_trouble
from .._rig.definitions import hooks_for
from .._state.turns import out_of_tokens
from ..errors import GuardError, ModelError
from ..messages import Usage
from ..models._callers import Caller, current_caller, name_of
from ..models._fallback import Fallback, first_answer
from ..models._holds import HeldError, hold_if_asked, refuse_if_held
from ..models._limited import Limited, in_turn
from ..protocols import Model, ModelAttempt, ModelRequest, ModelResponse
from ..protocols._model import Piece
from . import hooks
from .context import LoopScope
from .jobs import sole_error
from .site import Site
from .tally import Tally

_DELTAS_PER_YIELD = 32


def _gist(model: Model | None, error: ModelError) -> str:
    """A failed call in words for the log, without the provider's own, which may quote the request or the key."""
    call = f"the call to the model {name!r}" if (name := name_of(model)) else "the model call"
    if isinstance(error, HeldError):
        return f"{call} is held back by an earlier HTTP 429"
    return f"{call} failed" if error.status is None else f"{call} failed with HTTP {error.status}"


class ModelCall(Caller):
    """One call to a model, with all its attempts. A subclass passes the text on to readers.

    `tally` has the tokens so far, failed attempts included.
    """

    _silence: trio.CancelScope
    _first_event_at: float | None = None
    _pauses = 0
    _deadline_before_pause = 0.0

    def __init__(self, site: Site) -> None:
        self._site, self._limits, self._clock = site, site.env.limits, site.env.world.clock
        self._deadline = 0.0
        self._unyielded = 0
        self._shown = True
        self._asked: Model | None = None
        self._around = hooks_for(site.env.rig, "around_model") if site.env.rig.hooks else ()
        self.attempt = 0
        self.tally = Tally()
        self.clocks = ()

    def on_text(self, text: str) -> bool:
        """Take a piece of the reply's text. Returns whether readers need a turn at once."""
        return False

    def on_piece(self, piece: Piece) -> bool:
        """Likewise, for a piece of its reasoning or of a call."""
        return False

    def on_retry(self, error: ModelError, delay: float) -> None:
        pass

    def ask(self, model: Model, request: ModelRequest) -> Awaitable[ModelResponse]:
        if not self._around:
            return self._with_retries(model, request)
        self._calls = 0
        self._one_at_a_time = trio.Lock()  # the stream, the silence deadline and the count of tokens follow one call
        return self._through(self._around, model, True, request, stream=True)

    async def _through(
        self, rest: Sequence[Callable[..., Any]], model: Model, shown: bool, request: Any, *, stream: bool = False
    ) -> ModelResponse:
        """Call the model through the `rest` of the hooks. A hook's `call` gives `request` and `stream`."""
        if not isinstance(request, ModelRequest):
            raise GuardError(f"a hook must call the model with a ModelRequest, not {type(request).__name__}")
        if rest:
            inner, ctx = partial(self._through, rest[1:], model, shown and stream), LoopScope(self._site)
            return await hooks.wrap(rest[0], request, inner, ctx, ModelResponse, self._limits.hook_timeout)
        async with self._one_at_a_time:
            if self._calls:
                self._ask_again(self._calls)
            self._calls += 1
            self._shown = shown and stream
            return await self._with_retries(model, request)

    def why_out_of_tokens(self) -> str | None:
        uncounted = self.tally.spent.total_tokens + self.tally.last.total_tokens
        return out_of_tokens(self._site.state, self._site.turn_id, self._limits, uncounted)

    def _ask_again(self, calls: int) -> None:
        """Refuse a hook that keeps asking. Its clock stops while the model works, and so would never end it."""
        if calls >= self._limits.steps_per_turn:
            raise GuardError(f"a hook has asked the model {calls} times for one reply (Limits.steps_per_turn)")
        if (why := self.why_out_of_tokens()) is not None:
            raise GuardError(f"a hook asked the model again, but {why}")
        if self._shown:
            self.on_retry(ModelError("a hook asked the model again"), 0)

    async def _with_retries(self, model: Model, request: ModelRequest) -> ModelResponse:
        retries, held_for, longest = 0, 0.0, self._limits.max_retry_delay
        self._final: dict[int, ModelError] = {}  # the models in a `Fallback` that are not to be asked again
        while True:
            try:
                return await self._reach(model, request)
            except Exception as raised:
                error = sole_error(raised)
                if not isinstance(error, ModelError):
                    raise
            if isinstance(error, HeldError):  # no retry, though in all it may take as long as those could
                delay, held_for = error.retry_after, held_for + error.retry_after
                if delay > longest or held_for > longest * (self._limits.model_retries + 1):
                    raise error
                log_trouble("retry", self._site.env.session_id, f"{_gist(model, error)}, for {delay:.1f} s")
            else:
                jitter = self._site.env.world.random.uniform(0.75, 1)
                backoff = min(0.5 * 2 ** min(retries, 6) * jitter, longest)
                delay = error.retry_after if error.retry_after is not None and error.retry_after >= 0 else backoff
                if not error.retryable or retries == self._limits.model_retries or delay > longest:
                    raise error
                retries += 1
                gist = _gist(model, error)
                log_trouble("retry", self._site.env.session_id, f"{gist}; retry {retries} is in {delay:.1f} s")
            self.on_retry(error, delay)
            with self.waiting() if error.status == 429 and error.retry_after else nullcontext():
                await trio.sleep(delay)

    def _reach(self, model: Model, request: ModelRequest) -> Awaitable[ModelResponse]:
        """Go through our own wrappers here, so that each model in them has an attempt and a deadline of its own."""
        if isinstance(model, Fallback):
            return first_answer(model, partial(self._reach, request=request), self._fall_back, self._final)
        if isinstance(model, Limited):
            return in_turn(model, partial(self._reach, request=request), request, self)
        self._asked = model
        refuse_if_held(model, self)
        return self._attempt(model, request) if self._site.env.instrument is None else self._observed(model, request)

    async def _fall_back(self, error: ModelError) -> None:
        log_trouble("fallback", self._site.env.session_id, f"{_gist(self._asked, error)}; the next model takes it")
        self.on_retry(error, 0)

    async def _observed(self, model: Model, request: ModelRequest) -> ModelResponse:
        env, _, _, turn_id, run_id = self._site
        assert env.instrument is not None
        attempt = ModelAttempt(
            session_id=env.session_id,
            turn_id=turn_id,
            run_id=run_id,
            model=model,
            request=request,
            number=self.attempt + 1,
        )
        env.instrument.model_call_started(attempt)
        began, self._first_event_at = trio.current_time(), None
        try:
            try:
                response = await self._attempt(model, request)
            finally:
                attempt.usage = self.tally.of_this_attempt()
                attempt.first_event = None if self._first_event_at is None else self._first_event_at - began
        except BaseException as error:
            env.instrument.model_call_ended(attempt, error)
            raise
        env.instrument.model_call_ended(attempt, response)
        return response

    async def _attempt(self, model: Model, request: ModelRequest) -> ModelResponse:
        name = name_of(model)
        self.tally.begin(name, name or id(model))
        first = self._limits.first_event_timeout or self._limits.silence_timeout
        self.attempt, self.model, self._deadline = self.attempt + 1, model, 0.0
        clocks, refusals, token = self.clocks, self.refusals, current_caller.set(self)
        try:
            with trio.CancelScope(deadline=self._clock() + first) as self._silence:
                self.clocks, before = (*clocks, self), len(self.replies)
                response = self.accept(await model.respond(request, self.emit), name)
                if len(self.replies) > before + 1:
                    self.tally.add_unheard(response, self.replies[before:-1])
                return response
        except Exception as error:
            hold_if_asked(model, error, self, refusals)
            raise
        finally:
            self.clocks = clocks
            current_caller.reset(token)
        waited = self._limits.silence_timeout if self._deadline else first
        raise ModelError(f"the model was silent for {waited:g} s", retryable=True)

    def accept(self, response: ModelResponse, name: str = "") -> ModelResponse:
        """Count the response of the model with this `name`."""
        if not isinstance(response, ModelResponse):
            raise TypeError(f"a model must return a ModelResponse, not {type(response).__name__}")
        if name and not response.model:
            response = attrs.evolve(response, model=name)
        self.tally.answered(response)
        self.replies += (response,)
        return response

    def pause(self) -> None:
        """Stop the silence deadline, while a `Limited` inside a user's model waits."""
        self._pauses += 1
        if self._pauses == 1:
            self._deadline_before_pause = self._deadline
            self._silence.deadline = self._deadline = math.inf

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._deadline = self._deadline_before_pause
            first = None if self._deadline else self._limits.first_event_timeout
            self._silence.deadline = trio.current_time() + (first or self._limits.silence_timeout)

    def keep_alive(self) -> None:
        deadline = self._clock() + self._limits.silence_timeout
        if deadline > self._deadline:  # moving a deadline costs more than a delta, so it moves in strides
            if not self._deadline:
                self._first_event_at = trio.current_time()
            self._silence.deadline = self._deadline = deadline + self._limits.silence_timeout / 1000

    @trio.lowlevel.enable_ki_protection
    async def emit(self, delta: str | Usage | ModelError) -> None:
        self.keep_alive()
        self._unyielded += 1
        if isinstance(delta, str):
            if self._shown and (self.on_text(delta) if delta else isinstance(delta, Piece) and self.on_piece(delta)):
                self._unyielded = _DELTAS_PER_YIELD
        elif isinstance(delta, Usage):
            self.tally.note(delta)
        elif isinstance(delta, ModelError):
            await self._fall_back(delta)
            self.tally.begin_again()
            self.attempt += 1
        else:
            raise TypeError(f"emit takes a str, a piece or a Usage, not {type(delta).__name__}")
        if self._unyielded >= _DELTAS_PER_YIELD:  # a pass of the scheduler costs as much as ten deltas
            self._unyielded = 0
            await trio.lowlevel.checkpoint()
