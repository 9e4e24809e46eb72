"""The AG-UI route. A thread is a session, a user's message is an input, and a gate is an interrupt.

A run lasts until its turn ends or the session has only gates left to wait for. The turn does not depend on it, so
a repeated run reads the same turn again. Of the client's messages, only a last one from the user is ever stored.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from ag_ui import core as ag
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from .. import SessionState, UserMessage
from .. import event as ev
from ..errors import InvalidArgumentError, LooprigError, SessionNotFoundError, find
from ._ag_ui_events import Translator, interrupt_of
from ._answers import Problem, encode, problem_of
from ._parsing import check_new_id, check_storable, message_of, read_json
from ._service import Service
from ._stream import EventStream, Write

_SEARCH_PAGE = 32
_ENDS = ev.TurnDone | ev.TurnFailed | ev.TurnInterrupted


async def run(service: Service, request: Request) -> Response:
    id = service.runtime.ref(request.path_params["id"]).id
    check_new_id(id)
    body = await read_json(request, service.max_body)
    check_storable("the body", body)
    try:
        input = ag.RunAgentInput.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise InvalidArgumentError(f"the body is not a RunAgentInput: {where}: {first['msg']}") from None
    if input.thread_id != id:  # `authorize` has seen only the path
        raise InvalidArgumentError(f"threadId must be the id in the path, {id!r}; got {input.thread_id!r:.250}")
    service.check_open()
    return EventStream(_AgUiRun(service, input).produce, service.keep_alive)


class _AgUiRun:
    def __init__(self, service: Service, input: ag.RunAgentInput) -> None:
        self._service, self._runtime, self._input = service, service.runtime, input
        self._ref = service.runtime.ref(input.thread_id)
        self._ids: dict[str, Any] = {"thread_id": input.thread_id, "run_id": input.run_id}
        self._translator = Translator(input.messages, service.workflows)
        self._turns: list[str] = []  # the turns that the run shows; it ends with the last of them
        self._gates: tuple[ev.Gate, ...] = ()  # those that were open when it began

    async def produce(self, write: Write) -> None:
        async def send(events: list[ag.BaseEvent]) -> None:
            for event in events:  # not the package's encoder, which fails on a lone surrogate
                await write(b"data: %s\n\n" % encode(event.model_dump(by_alias=True)))

        self._send = send
        await send([ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)])
        try:
            last = await self._run()
        except Exception as error:
            fields = problem_of(find(error, LooprigError) or error).fields
            last = ag.RunErrorEvent(message=fields["detail"], code=fields["kind"])
        await send([*self._translator.close(), last])

    async def _run(self) -> ag.BaseEvent:
        tip = 0
        with suppress(SessionNotFoundError):
            status = await self._ref.status()
            tip, self._gates = status.last_seq, status.gates
        async with self._ref.subscribe(tip) as events:  # before the turn can start, or its first deltas are lost
            starts = [await self._resume(), await self._submit(tip)]
            if not self._turns:
                return self._finished((await self._ref.status()).gates if tip else ())
            if (after := min(start for start in starts if start is not None)) >= tip:
                return await self._follow(events, tip)
        async with self._ref.subscribe(after) as events:
            return await self._follow(events, tip)

    async def _resume(self) -> int | None:
        """Answer the gates. Returns the position from which their turn goes on."""
        if not (entries := self._input.resume):
            return None
        if len(entries) > self._service.limits.input_parts:
            raise InvalidArgumentError(f"resume has over {self._service.limits.input_parts:,} entries")
        open_gates, answered = {gate.id for gate in self._gates}, {entry.interrupt_id for entry in entries}
        if open_gates & answered and open_gates - answered:
            raise self._unanswered()
        for gate_id, answer in [(entry.interrupt_id, _answer_of(entry, self._gates)) for entry in entries]:
            await self._ref.answer(gate_id, **answer)

        def is_last_to_find(event: ev.DurableEvent) -> bool:
            answered.discard(event.gate_id if isinstance(event, ev.GateResolved) else "")
            return not answered

        resolved = await self._search(is_last_to_find)
        assert resolved is not None
        # The gate may be a child's, and that child may have outlasted the turn which started it.
        own = await self._search(lambda event: isinstance(event, ev.TurnEvent) and not event.parent_call, resolved.seq)
        if not isinstance(own, ev.TurnEvent) or isinstance(own, _ENDS):
            return None
        self._turns.append(own.turn_id)
        return resolved.seq - 1

    async def _submit(self, tip: int) -> int | None:
        """Submit the user's message if it is new. Returns the position from which its turn is to be read."""
        messages = self._input.messages
        message = next((each for each in reversed(messages) if isinstance(each, ag.UserMessage)), None)
        if message is None or (self._input.resume and message is not messages[-1]):
            return None
        key = f"ag-ui:{message.id}"

        def is_it(event: ev.DurableEvent) -> bool:
            return isinstance(event, ev.InputAccepted) and event.key == key

        is_blocked = bool(self._gates) and not self._input.resume
        if message is messages[-1] and not is_blocked:
            await self._ref.submit(_input_of(message, self._service.limits.input_parts), key=key)
        elif not tip:
            return None
        accepted = await self._search(is_it)
        if not isinstance(accepted, ev.InputAccepted):
            if message is messages[-1]:
                raise self._unanswered()
            return None
        if accepted.input_id in self._turns:
            return None
        self._turns.append(accepted.input_id)
        return accepted.seq - 1

    async def _follow(self, events: AsyncIterator[ev.Event], tip: int) -> ag.BaseEvent:
        may_wait = bool(self._gates)
        with self._service.until_the_server_stops():
            async for event in events:
                if isinstance(event, ev.TurnEvent | ev.LiveEvent) and event.turn_id in self._turns:
                    await self._send(self._translator.translate(event))
                if (last := self._end_at(event)) is not None and not await self._was_retried(event, tip):
                    return last
                may_wait = may_wait or isinstance(event, ev.GateOpened)
                if may_wait and isinstance(event, ev.DurableEvent) and event.seq >= tip:
                    status = await self._ref.status()
                    tip = status.last_seq
                    if tip == event.seq and status.state is SessionState.WAITING_ON_GATE:
                        return self._finished(status.gates)
        raise Problem(503, "session_closing", "the server is closing; repeat the run to see the rest of the turn")

    def _end_at(self, event: ev.Event) -> ag.BaseEvent | None:
        ours = self._turns[-1]
        match event:
            case ev.TurnDone() if event.turn_id == ours:
                return self._finished(())
            case ev.TurnFailed() if event.turn_id == ours:
                return ag.RunErrorEvent(message=event.detail, code=event.reason)
            case ev.TurnInterrupted(turn_id=id) | ev.InputCancelled(input_id=id) if id == ours:
                return ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome())
        return None

    async def _was_retried(self, end: ev.Event, tip: int) -> bool:
        """Whether a run that reads its turn again has come to a failure which is no longer that turn's end."""
        if not isinstance(end, ev.TurnFailed) or end.seq >= tip:
            return False
        return await self._runtime.read_outcome(self._ref.id, end.turn_id) != end

    def _finished(self, gates: tuple[ev.Gate, ...]) -> ag.BaseEvent:
        if not gates:
            return ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedSuccessOutcome())
        shows_calls = self._runtime.rig.loops[0].name not in self._service.workflows
        interrupts = [interrupt_of(gate, shows_calls=shows_calls) for gate in gates]
        return ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedInterruptOutcome(interrupts=interrupts))

    def _unanswered(self) -> Problem:
        ids = ", ".join(gate.id for gate in self._gates)
        return Problem(409, "interrupts_pending", f"resume must answer each of the open interrupts: {ids}")

    async def _search(self, wanted: Callable[[ev.DurableEvent], bool], end: int = 0) -> ev.DurableEvent | None:
        """Find the latest event that is `wanted`, up to `end` or the journal's last.

        It reads backwards, since what a run refers to is nearly always recent.
        """
        end = end or (await self._ref.status()).last_seq
        for stop in range(end, 0, -_SEARCH_PAGE):
            after = max(stop - _SEARCH_PAGE, 0)
            for event in reversed(await self._runtime.read_events(self._ref.id, after, stop - after)):
                if wanted(event):
                    return event
        return None


def _answer_of(entry: ag.ResumeEntry, open_gates: tuple[ev.Gate, ...]) -> dict[str, Any]:
    """Turn a resume entry into the arguments of `answer`. Text answers a question, and never counts as an approval."""
    is_approval = any(gate.id == entry.interrupt_id and not gate.question for gate in open_gates)
    match entry.status, entry.payload:
        case "cancelled", _:
            return {"decision": "deny"}
        case _, {"approved": False, **rest}:
            return {"decision": "deny", "reason": rest.get("reason")}
        case _, {"approved": True, **rest}:
            return {"decision": "approve", "arguments": rest.get("editedArgs")}
        case (_, str(text)) | (_, {"text": str(text)}) if not is_approval:
            return {"decision": "approve", "text": text}
    raise InvalidArgumentError(f"the payload for {entry.interrupt_id!r:.250} does not fit its responseSchema")


def _input_of(message: ag.UserMessage, most_parts: int) -> UserMessage:
    content = message.content
    return message_of(content if isinstance(content, str) else [_part_of(part) for part in content], most_parts)


def _part_of(part: object) -> object:
    match part:
        case ag.TextPart():
            return part.text
        case ag.ImagePart(source=ag.DataSource() as source) | ag.DocumentPart(source=ag.DataSource() as source):
            return {"type": part.type, "data": source.value, "media_type": source.mime_type}
    raise InvalidArgumentError("a message may hold text, and images and documents as data; no URL is fetched")
