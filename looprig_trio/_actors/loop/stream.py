"""A loop's call to its model, as subscribers see it."""

from typing import Any

from ..._jobs.fullness import filled_by
from ..._jobs.model_call import ModelCall
from ..._jobs.site import Site
from ..._state.commands import Replied
from ..._state.turns import call_id_of
from ...errors import ModelError
from ...event import ModelRetrying, ReasoningDelta, TokenDelta, ToolCallDelta
from ...messages import AssistantMessage
from ...protocols._model import CallPiece, Piece


class Stream(ModelCall):
    """Shows a reply to subscribers as it comes, and keeps its text in case the turn is interrupted."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._show, self._tags = site.session.hub.show, site.loop.turn_tags()
        self._offset = 0
        self._offsets: dict[int | None, int] = {}  # of each call's arguments by its position, and of the reasoning
        self._began = self._clock()
        self.chunks: list[str] = []
        self.muted = False

    def on_text(self, text: str) -> bool:
        if self.muted:
            return True
        delta = TokenDelta(**self._tags, text=text, attempt=self.attempt, offset=self._offset)
        self._offset += len(text)
        if not self._around:  # text that a hook has not seen may not reach the journal
            self.chunks.append(text)
        return self._show(delta)

    def on_piece(self, piece: Piece) -> bool:
        if self.muted:
            return True
        key = piece.position if isinstance(piece, CallPiece) else None
        offset = self._offsets.get(key, 0)
        self._offsets[key] = offset + len(piece.text)
        fields: dict[str, Any] = {**self._tags, "text": piece.text, "attempt": self.attempt, "offset": offset}
        if isinstance(piece, CallPiece):
            call_id = call_id_of(self._site.state.turns[self._tags["turn_id"]], piece.position)
            return self._show(ToolCallDelta(**fields, call_id=call_id, tool=piece.name))
        return bool(piece.text) and self._show(ReasoningDelta(**fields))

    def on_retry(self, error: ModelError, delay: float) -> None:
        self._offset, self._offsets, self.chunks = 0, {}, []
        if not self.muted:
            self._show(ModelRetrying(**self._tags, attempt=self.attempt, error=str(error), delay=delay))

    def so_far(self, message: AssistantMessage, model: str = "", misfit: str | None = None) -> Replied:
        tally, duration = self.tally, round(self._clock() - self._began, 6)
        # A hook may have refused or replaced the reply, and the tokens are still those of the model that spent them.
        model, usage, others = tally.split(model)
        # Failed attempts cost tokens, but add nothing to the context.
        context_tokens = None if usage is tally.last or usage == tally.last else filled_by(tally.last)
        return Replied(message, usage, duration, context_tokens, model, misfit, others=others)
