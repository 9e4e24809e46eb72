"""What a run's request tells its session. Each command is safe to repeat, and so is a run that was cut off."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ag_ui import core as ag

from ... import ForeignLoop, Loop, SessionStatus, UserMessage, errors
from ... import event as ev
from .._answers import Problem, problem_of
from .._service import Service
from .messages import answer_of, calls_of, content_of, is_shortened, text_of
from .sharing import STOPPED, Sharing
from .state import SharedState
from .thread import KEY, Input, Thread
from .tools import OFFERED, offer_of

QUOTE = "[I wrote this earlier in our chat. The answers to it were not stored, so you cannot see them.]\n"
# So that the model does not act on one message while the next, which may correct it, is on its way.
_MORE: dict[str, Any] = {"delay": 5, "until_next": True}
_NO_RESULT = "The page gave no result: the user sent a new message instead."


class Commands:
    """The commands of one run.

    `problem` is the first refusal. `pending` has the page's messages that the thread may yet get, and `submitted` the
    input of each that was taken, by the message's id. `input_id` names the input whose end is the run's, if any.
    """

    def __init__(self, service: Service, sharing: Sharing, input: ag.RunAgentInput, thread: Thread) -> None:
        self._sharing, self._input, self._thread = sharing, input, thread
        self._ref, self._most_parts = service.runtime.ref(input.thread_id), service.limits.input_parts
        self._first_loop = service.runtime.rig.loops[0]
        self._user_ids = {each.id for each in input.messages if isinstance(each, ag.UserMessage)}
        self.problem: Problem | None = None
        self.pending: dict[str, ag.Message] = {}
        self.submitted: dict[str, str] = {}
        self.input_id: str | None = None

    def page_calls(self) -> list[str]:
        """The ids of the calls that wait for the page, in the order that they were made."""
        thread, is_page_tool = self._thread, self._sharing.is_page_tool
        waiting = {id for id, each in thread.deferred.items() if is_page_tool(each.loop, each.tool)}
        return [id for id in (*thread.calls, *thread.other_calls) if id in waiting] if waiting else []

    async def send(self, status: SessionStatus | None, state: SharedState) -> None:
        thread, open_calls = self._thread, self.page_calls()
        gates = {gate.id: gate for gate in status.gates} if status else {}
        known, earlier, new = _split(self._input.messages, thread)
        results = [m for m in self._input.messages if isinstance(m, ag.ToolMessage) and m.tool_call_id in open_calls]
        self.pending.update((each.id, each) for each in new)
        self.pending.update((each.id, each) for each in results)
        answers: dict[str, dict[str, Any]] = {}
        with self._noting_refusal():
            answers = self._answers(gates, brings_message=bool(new))
        self.input_id = None if new else self._continued(known)
        end = thread.end_of(self.input_id) if self.input_id else None
        failed = end if isinstance(end, ev.TurnFailed) and end.turn_id == thread.last_turn else None
        brings_news = bool(new or results or gates.keys() & answers.keys())

        if status is not None or new:  # a reload creates no session
            values = status.values if status else {}
            edits = state.edits(values, brings_news=brings_news, knows_thread=known is not None)
            if not await self._set_values(edits, values, offers=brings_news or failed is not None):
                return
        # Messages go first, so that the model has them by the time that an answer or a result lets it go on.
        if new:
            await self._withdraw_refused()
            await self._submit(earlier, new, last_stop=status.values.get(STOPPED) if status else None)
        elif known and not await self._is_unchanged(known):
            return
        if self.submitted and status is not None:
            approved = [id for id, answer in answers.items() if answer["decision"] != "deny"]
            await self._stop_the_deaf(status, [*gates], unless=approved)
        for result in results:
            await self._complete(result)
        for gate_id, answer in answers.items():
            await self._answer(gate_id, answer)
        if failed is not None and not brings_news:
            with suppress(errors.RetryError):  # it has been retried meanwhile, or withdrawn
                await self._ref.ticket(failed.turn_id).retry()

    async def make_way(self, status: SessionStatus) -> bool:
        """Decline what the page would be asked, if that holds up a message of its own. Returns whether it did."""
        thread, page_calls = self._thread, self.page_calls()
        unread = [each for each in thread.queued.values() if each.message and each.message.id in self._user_ids]
        if not unread:
            return False
        if isinstance(self._first_loop, Loop):
            gates = [gate.id for gate in status.gates if gate.loop_id == thread.loop_id]
            calls = [id for id in page_calls if id in thread.calls]
            has_stopped = await self._stop_the_deaf(status, [*page_calls, *(gate.id for gate in status.gates)])
        else:  # each input is a job of its own, so what is asked after the message was sent is still a question
            older = {wait.id for wait in status.waits if wait.since <= unread[-1].accepted.at}
            gates = [gate.id for gate in status.gates if gate.id in older]
            calls, has_stopped = [id for id in page_calls if id in older], False
        for id in gates:
            with suppress(errors.GateError):
                await self._ref.answer(id, "deny")
        for id in calls:
            with suppress(errors.CompletionError):
                await self._ref.complete(id, error=_NO_RESULT)
        return bool(gates or calls or has_stopped)

    async def _stop_the_deaf(self, status: SessionStatus, asked: Sequence[str], unless: Sequence[str] = ()) -> bool:
        """Stop the children, or the foreign agent, that have `asked` something, and say whether there were any.

        Told no, they would try something else, since the user's new message does not reach them.
        """
        turns = [self._thread.running_turn or ""] if isinstance(self._first_loop, ForeignLoop) else []
        if isinstance(self._first_loop, Loop):
            turns = [w.id for w in status.waits if w.kind is ev.WaitKind.CHILD and w.loop_id == self._thread.loop_id]
        turns = [turn for turn in turns if _any_within(turn, asked) and not _any_within(turn, unless)]
        for turn in turns:
            await self._ref.ticket(turn).cancel()
        return bool(turns)

    def _continued(self, known: Input | None) -> str | None:
        """The input that a run with no new message is about. A reload with no messages is about none."""
        if known is not None:
            return known.accepted.input_id
        thread = self._thread
        began_before_the_cut = self._user_ids and thread.last_turn not in thread.inputs
        return thread.last_turn if self._input.resume or began_before_the_cut else None

    def _answers(self, gates: Mapping[str, ev.Gate], *, brings_message: bool) -> dict[str, dict[str, Any]]:
        entries = self._input.resume or ()
        answers = {each.interrupt_id: answer_of(each, gates.get(each.interrupt_id)) for each in entries}
        if gates.keys() & answers.keys() and gates.keys() - answers.keys() and not brings_message:
            raise Problem(409, "interrupts_pending", f"resume must answer each open interrupt: {', '.join(gates)}")
        return answers

    async def _set_values(self, edits: dict[str, Any], values: Mapping[str, Any], *, offers: bool) -> bool:
        """Store the page's edits, and the tools that it `offers`. Returns whether they were taken."""
        with self._noting_refusal():
            if offers and self._sharing.tools:
                offer = offer_of(self._input.tools or (), self._sharing.tools)
                edits = edits if offer == values.get(OFFERED) else edits | {OFFERED: offer}
            if edits:
                await self._ref.set_values(**edits)
            return True
        return False

    async def _withdraw_refused(self) -> None:
        """Hide from the model the messages that it may have been refused for, or they would fail each later turn too.

        They are those of the refused turns, and the unanswered ones before. For each that was hidden in vain, one more
        goes whose turn was stopped or failed half way.
        """
        thread, in_vain = self._thread, 0
        for number, input in enumerate(each for each in reversed(thread.by_message.values()) if each.turn_id):
            end = thread.end_of(input.accepted.input_id)
            if isinstance(end, ev.TurnFailed) and end.refused:
                in_vain += input.is_withdrawn
            else:
                in_vain -= input.accepted.seq < thread.last_reply_seq
                if number == 0 or in_vain < 0 or not isinstance(end, ev.TurnFailed | ev.TurnInterrupted):
                    break
            if not input.is_withdrawn:
                await self._ref.ticket(input.accepted.input_id).cancel()

    async def _submit(self, earlier: Sequence[str], new: Sequence[ag.UserMessage], last_stop: object) -> None:
        """Submit messages in order. One that can never be taken leaves the page, and does not hold up the rest."""
        quote = [QUOTE, *(f"{text}\n" for text in earlier), "[And now:]\n"] if earlier else []
        for message in new:
            try:
                input = UserMessage([*quote, *content_of(message, self._most_parts).content])
                ticket = await self._ref.submit(
                    input, key=KEY + message.id, steer=True, **({} if message is new[-1] else _MORE)
                )
            except (errors.GuardError, errors.InvalidArgumentError) as error:
                self._note(error)
                self.pending.pop(message.id, None)
            except errors.TurnRejectedError as error:  # the next run may find room for it, and for those behind it
                self._note(error)
                break
            else:
                self.input_id = self.submitted[message.id] = ticket.id
                quote = []
                if (await self._ref.status()).values.get(STOPPED) != last_stop:  # while the hooks had the message
                    await ticket.cancel()

    async def _is_unchanged(self, known: Input) -> bool:
        """Whether the page's last message is still what was stored. Hooks decide, since they may have rewritten it."""
        message, stored = self._input.messages[-1], known.accepted
        is_comparable = stored.key == KEY + message.id and not is_shortened(message)
        if not (isinstance(message, ag.UserMessage) and known.message and is_comparable):
            return True
        with self._noting_refusal():
            if text_of(message) != (text := text_of(known.message)) and not text.startswith(QUOTE):
                await self._ref.submit(content_of(message, self._most_parts), key=stored.key, steer=stored.steer)
            return True
        return False

    async def _complete(self, result: ag.ToolMessage) -> None:
        id = result.tool_call_id
        with self._noting_refusal(), suppress(errors.CompletionError):  # the page is shown the result that came first
            if result.error is not None:
                await self._ref.complete(id, error=result.error or text_of(result))
            else:
                await self._ref.complete(id, content_of(result, self._most_parts).content if result.content else "")
            return
        self.pending.pop(result.id, None)

    async def _answer(self, gate_id: str, answer: Mapping[str, Any]) -> None:
        is_cancelled = "reason" not in answer and answer["decision"] == "deny"
        try:
            await self._ref.answer(gate_id, **answer)
        except (errors.GateError, errors.SessionNotFoundError) as error:
            # A client has to name each interrupt that it knows, however that has ended, before it can go on.
            if not is_cancelled and getattr(error, "kind", None) is not errors.GateErrorKind.CLOSED:
                self._note(error)
        except (errors.GuardError, errors.InvalidArgumentError) as error:
            self._note(error)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except (Problem, errors.GuardError, errors.InvalidArgumentError) as error:
            self._note(error)

    def _note(self, error: Exception) -> None:
        self.problem = self.problem or problem_of(error)


def _split(messages: Sequence[ag.Message], thread: Thread) -> tuple[Input | None, list[str], list[ag.UserMessage]]:
    """The last of the page's user messages that the thread has, the texts of an `earlier` chat, and the new messages.

    If the thread has none of them, those that the page shows as answered were answered elsewhere. To submit them would
    have their requests carried out again.
    """
    new: list[ag.UserMessage] = []
    unanswered = None
    for message in reversed(messages):
        if isinstance(message, ag.UserMessage):
            if message.id in thread.by_message or message.id in thread.messages:
                return thread.by_message.get(message.id), [], new[::-1]
            new.append(message)
        elif unanswered is None and message.role == "assistant" and (message.content or calls_of(message)):
            unanswered = len(new) if thread.is_cut or message.id not in thread.messages else None
    stored = {text_of(each) for each in thread.messages.values()}  # a fork has them under other ids
    earlier = [] if unanswered is None or thread.is_cut else map(text_of, reversed(new[unanswered:]))
    return None, [text for text in earlier if text not in stored], new[:unanswered][::-1]


def _any_within(turn_id: str, ids: Iterable[str]) -> bool:
    """Whether any of these gates or calls is of this turn or of one below it. Their ids begin with its own."""
    return any(id.startswith(f"{turn_id}-") for id in ids)
