"""A loop's actor. After each message it looks at the state and does whatever is next.

So a restored loop needs no code of its own: it finds a turn half done, and carries on.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import trio

from looprig_actors import Mailbox, spawn

from ... import event as ev
from ..._base.kinds import RejectReason
from ..._base.kinds import ShutdownCleanupPhase as Phase
from ..._base.kinds import TurnFailureReason as Failure
from ..._jobs.access import close_gate
from ..._jobs.host import Host
from ..._jobs.jobs import Job
from ..._rig.definitions import ForeignLoop, Loop
from ..._state.fold import Ending, Input, LoopState, Turn
from ...command import Interrupt, Retry, Shutdown, Submit
from ...errors import KeyConflictError, LooprigError, ModelError, RetryError, SessionError
from ...errors._base import describe
from ...messages import AssistantMessage, Part, ToolCall, UserMessage
from ...protocols import Tool
from .calls import Calls, close_calls, raise_if_fatal
from .foreign import Prompt
from .step import Stepped, Stream, load_tools, take_step

log = logging.getLogger("looprig_trio")

Mail: TypeAlias = Submit | Retry | Interrupt | Shutdown | Callable[[], None]


class LoopActor:
    def __init__(self, host: Host, loop: LoopState, on_crash: Callable[[Exception], None]) -> None:
        self._host, self.loop, self._publish = host, loop, host.hub.publish
        self._definition = host.team.definition(loop)
        self._worker: Job[Any] | None = None  # gets the model's reply, or the tools of a restored step
        self._stream: Stream | None = None
        self._prompt: Prompt | None = None
        self._calls: Calls | None = None
        self._stopping = False
        self.ref = spawn(host.jobs.nursery, self._serve, name=f"loop {loop.id}", shield=True, on_crash=on_crash)

    def wake(self) -> None:
        """Have it look at the state, which somebody else has added to."""
        self.ref.post(lambda: None)

    def fail_all(self, crash: Exception) -> None:
        """After a crash: give everything that the actor owed a failure."""
        while self.loop.turn or self.loop.queue:
            self._fail(self.loop.turn or self._begin(), Failure.INTERNAL, str(crash), crash)

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, mailbox: Mailbox[Mail]) -> None:
        while True:
            await mailbox.wait()
            for mail in mailbox.drain():
                self._handle(mail)
                if not (self._stopping or self._host.closing):
                    self._advance()
            if self._stopping and self._worker is None and not (self._calls and self._calls.busy):
                break
            if self.loop.parent is not None and self.loop.id not in self._host.state.busy:
                return  # an idle child costs no task; the next input starts another
        with suppress(SessionError):  # the hub's own phase reports that
            await self._host.hub.wait_stored()

    def _handle(self, mail: Mail) -> None:
        if callable(mail):
            mail()
        elif isinstance(mail, Submit):
            self._submit(mail)
        elif isinstance(mail, Interrupt):
            for input_id in mail.input_ids:
                if (input := self._host.state.inputs.get(input_id)) and input.loop is self.loop:
                    self._cancel(input)
        elif isinstance(mail, Retry):
            self._retry(mail)
        else:
            self._shut_down(mail)

    def _submit(self, command: Submit) -> None:
        offer, state = command.offer, self._host.state
        if offer.key is not None and (earlier := state.keys.get(offer.key)):
            same = ("loop_id", "message", "context", "steer")
            if all(getattr(earlier.accepted, field) == getattr(offer, field) for field in same):
                command.reply.send(earlier.accepted)
            else:
                command.reply.fail(KeyConflictError(offer.key))
            return
        if self._host.closing:
            reason = RejectReason.SHUTTING_DOWN
        elif len(self.loop.queue) >= self._host.limits.queued_inputs:
            reason = RejectReason.QUEUE_FULL
        elif offer.input_id in state.inputs:
            reason = RejectReason.INTERNAL
        else:
            command.reply.send(self._publish(offer))
            return
        command.reply.send(self._publish(ev.TurnRejected(**self.loop.tags, input_id=offer.input_id, reason=reason)))

    def _retry(self, command: Retry) -> None:
        turn = self._host.state.inputs[command.input_id].turn
        if turn is None or not isinstance(turn.end, ev.TurnFailed):
            command.reply.fail(RetryError("only a turn that has failed can be retried"))
        elif turn is not self.loop.last_turn:
            command.reply.fail(RetryError("the conversation has moved on since that turn; submit a new input"))
        else:
            self._publish(ev.TurnRetried(**turn.tags))
            command.reply.send(None)

    def _cancel(self, input: Input) -> None:
        if input.end is not None:
            return
        if (turn := input.turn) is None:
            self._publish(ev.InputCancelled(**self.loop.tags, input_id=input.id))
            return
        discarded = self._stream is not None and self._worker is not None and self._worker.began
        self._keep_what_streamed(turn, text=True)
        self._end(turn, ev.TurnInterrupted(**turn.tags, discarded_reply=discarded), "the turn was interrupted.")

    def _shut_down(self, command: Shutdown) -> None:
        self._stopping = True
        if self._prompt is None:
            command.received.set()
        else:
            self._prompt.told = command.received
        if self._worker is not None:
            self._worker.cancel()
        if (calls := self._calls) is not None:
            calls.stop(running=not command.grace)
            if command.grace:
                self._host.jobs.timer(command.grace, partial(calls.stop, running=True)).start()

    def _advance(self) -> None:
        loop = self.loop
        if loop.parent is not None:
            for input in [input for input in loop.unfinished() if input.orphaned]:
                self._cancel(input)
        while self._worker is None and (loop.turn or loop.queue):
            turn = loop.turn or self._begin()
            if self._calls is not None:
                self._calls.advance()
                if turn.calls:
                    return
                self._calls = None
            if (failure := self._reason_to_fail(turn)) is not None:
                self._fail(turn, *failure)
            elif isinstance(self._definition, Loop):
                self._step(self._definition, turn)
            elif self._definition is not None:
                self._prompt = Prompt(self._host, self._definition, turn)
                self._stream = self._prompt.stream
                self._work("foreign loop", self._prompt.run, self._stepped)

    def _begin(self) -> Turn:
        input_id = next(iter(self.loop.queue))
        self._publish(ev.TurnStarted(**self.loop.tags, turn_id=input_id))
        return self._host.state.turn(input_id)

    def _reason_to_fail(self, turn: Turn) -> tuple[Failure, str] | None:
        limits = self._host.limits
        if self._definition is None or (turn.calls and isinstance(self._definition, ForeignLoop)):
            return Failure.LOOP_UNDEFINED, f"the rig no longer defines the loop {self.loop.name!r}"
        if turn.prompt_sent:
            return (
                Failure.PROMPT_LOST,
                "the session stopped while the agent had the prompt, so it is not resent",
            )
        if turn.crashes >= limits.crashes_per_step:
            return Failure.CRASH_LIMIT, f"the process crashed {turn.crashes} times during one step"
        if turn.calls:
            return None
        if turn.steps >= limits.steps_per_turn:
            return Failure.STEP_LIMIT, f"no answer in {turn.steps} steps (Limits.steps_per_turn)"
        if limits.tokens_per_turn is not None and turn.budget.spent >= limits.tokens_per_turn:
            return Failure.TOKEN_LIMIT, f"{turn.budget.spent:,} tokens are spent (Limits.tokens_per_turn)"
        return None

    def _step(self, definition: Loop, turn: Turn) -> None:
        if turn.calls:  # restored in mid-step
            if all(isinstance(tool, Tool) for tool in definition.tools):
                tools = [*definition.tools, *self._host.team.delegation_tools(definition)]
                self._dispatch(turn, {tool.name: tool for tool in tools if isinstance(tool, Tool)})
            else:
                self._work("tools of loop", partial(load_tools, self._host, definition, turn), self._dispatch)
            return
        for input in [input for input in self.loop.queue.values() if input.accepted.steer]:
            self._publish(ev.TurnFoldedInto(**turn.tags, input_id=input.id))
        self._stream = Stream(self._host, turn)
        self._work("model of loop", partial(take_step, self._host, definition, turn, self._stream), self._stepped)

    def _dispatch(self, turn: Turn, tools: dict[str, Tool]) -> None:
        self._calls = Calls(self._host, turn, tools, self.ref.post)

    def _work(self, kind: str, fn: Callable[[], Any], then: Callable[[Turn, Any], None]) -> None:
        def report(job: Job[Any]) -> None:
            self.ref.post(partial(self._worked, job, then))

        self._worker = self._host.jobs.add(kind, self.loop.name, Phase.LOOP_DRAIN, fn, report)
        self._host.hub.when_stored(self._worker.start)

    def _worked(self, job: Job[Any], then: Callable[[Turn, Any], None]) -> None:
        turn = self.loop.turn
        if job is not self._worker or turn is None:
            return  # its turn was interrupted
        raise_if_fatal(job)
        self._worker = None
        if job.returned and (self._prompt is not None or not self._host.closing):
            then(turn, job.result)  # a foreign agent's answer cannot be asked for again, so it is always kept
        else:
            self._keep_what_streamed(turn, text=False)
            if job.error is not None and not self._host.closing:
                self._fail_with(turn, job)
        self._forget_stream()

    def _fail_with(self, turn: Turn, job: Job[Any]) -> None:
        error = job.error
        assert error is not None
        if not isinstance(error, LooprigError):
            log.error("the %s raised", job, exc_info=error)
        by_model = isinstance(error, ModelError) or (self._stream is not None and self._stream.attempt > 0)
        # Only our own errors are worded to be stored, and to be shown to a parent's model.
        detail = describe(error) if isinstance(error, LooprigError) else type(error).__name__
        self._fail(turn, Failure.MODEL_ERROR if by_model else Failure.INTERNAL, detail, error)

    def _stepped(self, turn: Turn, stepped: Stepped) -> None:
        message = stepped.message
        if message.tool_calls:
            content = _with_own_ids(turn, message.content)
            self._replied(turn, AssistantMessage(content, interrupted=message.interrupted, truncated=message.truncated))
            self._dispatch(turn, stepped.tools)
        elif not message.text and self._prompt is None:
            self._keep_what_streamed(turn, text=False)
            self._fail(turn, Failure.EMPTY_RESPONSE, "the model replied with no text and no tool call")
        elif stepped.misfit is None:
            self._replied(turn, message)
            self._end(turn, ev.TurnDone(**turn.tags, text=message.text, usage=turn.usage, truncated=message.truncated))
        else:
            self._replied(turn, message)
            text = f"That answer does not fit the schema: {stepped.misfit}\nAnswer again, with the JSON alone."
            self._publish(ev.OutputRejected(**turn.tags, message=UserMessage(text)))
            if turn.rejected_outputs > self._host.limits.output_retries:
                self._fail(turn, Failure.INVALID_OUTPUT, stepped.misfit)

    def _replied(self, turn: Turn, message: AssistantMessage) -> None:
        assert self._stream is not None
        usage, duration = self._stream.usage, round(trio.current_time() - self._stream.began, 6)
        self._publish(ev.ModelReplied(**turn.tags, message=message, usage=usage, duration=duration))

    def _keep_what_streamed(self, turn: Turn, *, text: bool) -> None:
        if (stream := self._stream) is not None:
            said = "".join(stream.chunks) if text else ""
            if said or stream.usage.total_tokens:
                self._replied(turn, AssistantMessage(said or (), interrupted=True))

    def _forget_stream(self) -> None:
        if self._stream is not None:
            self._stream.muted = True
        if self._prompt is not None:
            self._prompt.told.set()
        self._stream = self._prompt = None

    def _fail(self, turn: Turn, reason: Failure, detail: str, cause: BaseException | None = None) -> None:
        self._end(turn, ev.TurnFailed(**turn.tags, reason=reason, detail=detail), "the turn failed.", cause)

    def _end(self, turn: Turn, ending: Ending, why: str = "", cause: BaseException | None = None) -> None:
        worker, calls, self._worker, self._calls = self._worker, self._calls, None, None
        self._forget_stream()
        if worker is not None:
            worker.cancel()
        if calls is not None:
            calls.interrupt()
        for gate in [gate for gate in self._host.state.open_gates.values() if gate.turn is turn]:
            close_gate(self._host, gate, None)
        close_calls(self._host, turn, why)
        self._publish(ending)
        self._host.team.turn_ended(turn, cause)


def _with_own_ids(turn: Turn, parts: tuple[Part, ...]) -> list[Part]:
    """A provider's ids may be missing or repeated. These are unique, since the turn's id is."""
    numbers = iter(range(turn.calls_made + 1, turn.calls_made + len(parts) + 1))
    return [
        ToolCall(part.name, part.arguments_json, id=f"{turn.id}-{next(numbers)}", provider_id=part.id)
        if isinstance(part, ToolCall)
        else part
        for part in parts
    ]
