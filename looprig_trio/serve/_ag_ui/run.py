"""One run, from its first event to its last. The turn does not depend on it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ag_ui import core as ag

from ... import SessionState, SessionStatus, ToolCall
from ... import event as ev
from ...errors import LooprigError, SessionNotFoundError, find
from .._answers import Problem, encode, problem_of
from .._service import Service
from .._stream import Write
from .commands import QUOTE, Commands
from .messages import assistant_message, calls_of, interrupt_of, text_of
from .page import Events, Page
from .sharing import Sharing
from .state import SharedState
from .thread import End, Thread, read_thread

_PARKED = SessionState.WAITING_ON_GATE, SessionState.WAITING_ON_RESULT


class Run:
    """Sends a request's commands, and shows the thread until its turns end or the page has to act."""

    _thread: Thread
    _commands: Commands

    def __init__(self, service: Service, sharing: Sharing, input: ag.RunAgentInput) -> None:
        self._service, self._sharing, self._input = service, sharing, input
        self._ref = service.runtime.ref(input.thread_id)
        self._ids: dict[str, Any] = {"thread_id": input.thread_id, "run_id": input.run_id}
        self._page = Page(input.messages, service.max_body)
        self._state = SharedState(input.state, sharing.sees, sharing.changes)
        self._is_workflow = service.runtime.rig.loops[0].name in service.workflows
        self._own: dict[str | None, list[ag.Message]] = {}

    async def produce(self, write: Write) -> None:
        self._write = write
        await self._send([ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)])
        try:
            last = None
            with self._service.until_the_server_stops():
                last = await self._run()
            if last is None:
                raise Problem(503, "session_closing", "the server is closing; repeat the run to see the rest")
        except Exception as error:
            last = [*self._page.take_back(), _error_of(problem_of(find(error, LooprigError) or error))]
        await self._send(last)

    async def _send(self, events: Events) -> None:
        for event in events:  # not the package's encoder, which fails on a lone surrogate
            await self._write(b"data: %s\n\n" % encode(event.model_dump(by_alias=True)))

    async def _status(self) -> SessionStatus | None:
        with suppress(SessionNotFoundError):
            return await self._ref.status()
        return None

    async def _run(self) -> Events | None:
        before = await self._status()
        seen = before.last_seq if before else 0
        async with self._service.whole_reads:
            self._thread = await read_thread(self._service.runtime, before, self._input.messages)
        self._commands = Commands(self._service, self._sharing, self._input, self._thread)
        async with self._ref.subscribe(seen) as events:  # before the turn can start, or its first deltas are lost
            await self._commands.send(before, self._state)
            status = await self._status()
            self._own = _pages_own(self._input.messages, self._thread, self._commands.pending)
            await self._send(self._page.catch_up(self._messages()))
            if status is None:
                return self._ending(None, [])
            await self._send(self._state.snapshot(status.values))
            return await self._follow(events, seen, status)

    async def _follow(self, events: AsyncIterator[ev.Event], seen: int, status: SessionStatus) -> Events | None:
        """Show what happens after the record `seen`. At `status`, the run's commands had all been applied."""
        thread, state_at = self._thread, status.last_seq
        awaited: list[str] | None = None
        may_wait = False
        while True:
            if seen >= status.last_seq:
                if awaited is None:
                    awaited = [id for id in (thread.running_turn, *thread.queued) if id]
                if all(map(thread.end_of, awaited)):
                    return self._ending(await self._ref.status(), awaited)
                if may_wait or status.gates or self._commands.page_calls():
                    status, may_wait = await self._ref.status(), False
                    is_pages_move = status.last_seq == seen and self._is_pages_move(status)
                    if is_pages_move and not await self._commands.make_way(status):
                        return self._ending(status, awaited)
            if (event := await self._next_stored(events)) is None:
                return None
            seen, may_wait = event.seq, may_wait or isinstance(event, ev.GateOpened)
            if thread.take(event):
                await self._send(self._page.show(self._messages()))
            elif isinstance(event, ev.ValuesSet) and seen > state_at:
                await self._send(self._state.delta(event))
            elif isinstance(event, ev.LeaseFence):  # a new owner asks the model again
                await self._send(self._page.take_back())

    async def _next_stored(self, events: AsyncIterator[ev.Event]) -> ev.DurableEvent | None:
        """Pass deltas on until the next stored event."""
        thread = self._thread
        async for event in events:
            if isinstance(event, ev.DurableEvent):
                return event
            # From another replica, a delta may come after its reply.
            is_asking = thread.owns(event) and not thread.calls and thread.reply_id is not None
            if not (is_asking and isinstance(event, ev.LiveEvent) and event.turn_id == thread.running_turn):
                continue
            if isinstance(event, ev.Delta):
                await self._send(self._page.stream(thread.reply_id or "", event))
            elif isinstance(event, ev.ModelRetrying):
                await self._send(self._page.take_back())
        return None

    def _is_pages_move(self, status: SessionStatus) -> bool:
        """Whether the conversation can go no further until the page answers, though children may be at work."""
        thread, page_calls = self._thread, self._commands.page_calls()
        if status.state in _PARKED:
            return bool(status.gates or page_calls)
        asked = {*page_calls, *(gate.call.id for gate in status.gates)}
        return not asked.isdisjoint(thread.calls) and thread.calls.keys() <= asked | thread.deferred.keys()

    def _messages(self) -> list[ag.Message]:
        """What the page should show: the conversation, what is on its way there, and the page's own messages."""
        thread, pending = self._thread, self._commands.pending.values()
        results = [each for each in pending if isinstance(each, ag.ToolMessage) and each.tool_call_id in thread.calls]
        queued = [each.message for each in thread.queued.values() if each.message and each.turn_id is None]
        unsent = [each for each in pending if each.role == "user" and each.id not in thread.by_message]
        messages = list(self._own.get(None, ()))
        for message in *thread.messages.values(), *results, *queued, *unsent:
            messages += [message, *self._own.get(message.id, ())]
        return messages

    def _ending(self, status: SessionStatus | None, awaited: Sequence[str]) -> Events:
        for id in self._commands.submitted:  # if the thread lacks it even now, it lies before the cut
            self._commands.pending.pop(id, None)
        gates, page_calls = status.gates if status else (), self._commands.page_calls()
        interrupts = [interrupt_of(gate, shows_calls=not self._is_workflow) for gate in gates]
        asked = [gate.call for gate, each in zip(gates, interrupts, strict=True) if each.tool_call_id]
        asked += [self._thread.other_calls[id] for id in page_calls if id in self._thread.other_calls]
        events = self._page.show([*self._messages(), *self._calls_of_others(asked)]) + self._page.make_room()

        end, problem = self._end(awaited), self._commands.problem
        outcome: Any = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=page_calls or None)
        if interrupts:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif isinstance(end, ev.TurnInterrupted | ev.InputCancelled) and not page_calls:
            outcome = ag.RunFinishedCancelledOutcome()
        finished = ag.RunFinishedEvent(**self._ids, outcome=outcome)
        if problem is not None:
            error = _error_of(problem)
        elif isinstance(end, ev.TurnFailed):
            error = ag.RunErrorEvent(message=end.detail, code=end.reason)
        else:
            return [*events, finished]
        # Only RUN_FINISHED changes which interrupts a client thinks are open, and it sends no run that omits one.
        return [*events, finished, error] if interrupts or (problem and self._input.resume) else [*events, error]

    def _calls_of_others(self, calls: Sequence[ToolCall]) -> list[ag.Message]:
        """Messages for the calls that the page is asked about and has not been shown, such as a child's."""
        return [assistant_message(f"{each.id}-call", "", [each]) for each in calls if each.id not in self._thread.calls]

    def _end(self, awaited: Sequence[str]) -> End | None:
        """The end that the run reports: that of its own message, or else of the last turn that it has followed."""
        thread, own = self._thread, self._commands.input_id
        # A model reads the message of a failed turn in its next one. A workflow does not.
        for id in (*self._commands.submitted.values(), *awaited) if self._is_workflow else ():
            if isinstance(end := thread.end_of(id), ev.TurnFailed):
                return end
        if own is not None:
            end = thread.end_of(own)
            is_past = own not in awaited and own in thread.inputs and thread.turn_of(own) != thread.last_turn
            if not is_past or isinstance(end, ev.InputCancelled):
                return end
        return thread.end_of(awaited[-1]) if awaited else None


def _error_of(problem: Problem) -> ag.BaseEvent:
    return ag.RunErrorEvent(message=problem.fields["detail"], code=problem.fields["kind"])


def _may_be_greeting(message: ag.Message) -> bool:
    return message.role in ("system", "developer", "assistant") and not calls_of(message)


def _pages_own(
    messages: Sequence[ag.Message], thread: Thread, pending: dict[str, ag.Message]
) -> dict[str | None, list[ag.Message]]:
    """The messages that stay on the page though the thread lacks them, by the id of the one that they follow.

    They are those of the page's own roles, and what comes before the thread: a greeting, a chat that was held
    elsewhere, or the part of this one that lies before the cut.
    """

    def is_known(message: ag.Message) -> bool:
        return message.id in thread.messages or message.id in thread.by_message or message.id in pending

    before = list(takewhile(lambda each: not is_known(each), messages))
    first = next(iter(thread.messages.values()), None)
    is_continued = first is None or text_of(first).startswith(QUOTE) or (thread.is_cut and len(before) < len(messages))
    if not is_continued or (first is None and not any(each.role == "assistant" for each in before)):
        before = list(takewhile(_may_be_greeting, before))
    own: dict[str | None, list[ag.Message]] = {None: before}
    last = None
    for message in messages[len(before) :]:
        if is_known(message):
            last = message.id
        elif message.role in ("system", "developer", "activity"):
            own.setdefault(last, []).append(message)
    return own
