"""The people and services of a `check_rig` run: they answer gates and deliver results, in any order, or never."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import trio

from .._base.kinds import WaitKind
from .._base.step_ids import is_step_id
from .._journal.journals import Journals
from .._journal.status import SessionStatus, read_status
from .._runtime.runtime import Runtime
from ..errors import CompletionError, GateError, GuardError, InvalidArgumentError
from ..event import Gate, ToolCallDeferred, Wait
from ._choices import ChoosingRun, Option
from ._replicas import SESSION, Replicas, SharedStore

_PATIENCE = 86_400  # seconds with nothing stored, after which a function is taken to wait for nothing else
_DEFAULT_VALUE, _ERROR = "ok", "it failed, as check_rig makes each do in some runs"


def due_time(store: SharedStore) -> float | None:
    """When the session next has work: 0 if it has now, and `None` if only a command could give it any."""
    return store._journals[SESSION].summary.due


class Attendant:
    """Looks after each gate and each wait for a result. It takes from `unused` the names whose value it has needed."""

    def __init__(
        self, run: ChoosingRun, replicas: Replicas, results: Mapping[str, Any], unused: dict[str, None]
    ) -> None:
        self._run, self._replicas, self._results, self._unused = run, replicas, results, unused
        self._store = replicas.store
        self._journals = Journals(self._store, float("inf"))
        self._seen: set[tuple[str, float]] = set()
        self._open: dict[str, trio.CancelScope] = {}  # the waits that may yet get an answer

    async def attend(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                news, status = self._store.news, await self._status()
                waits = status.waits if status else ()
                for id in self._open.keys() - {wait.id for wait in waits}:
                    self._open.pop(id).cancel()
                self._seen &= {(wait.id, wait.since) for wait in waits}
                gates = {gate.id: gate for gate in status.gates} if status else {}
                for wait in waits:
                    is_ours = wait.id in gates or wait.kind is WaitKind.DEFERRED_RESULT
                    if is_ours and (wait.id, wait.since) not in self._seen:
                        self._seen.add((wait.id, wait.since))
                        self._open[wait.id] = scope = trio.CancelScope()
                        nursery.start_soon(self._look_after, wait, gates.get(wait.id), scope, name="the user")
                if waits and not (self._open or news.is_set()):
                    await self._give_up(waits, news)
                await news.wait()

    async def _status(self) -> SessionStatus | None:
        has_waits = self._store.has_the_session and self._store._journals[SESSION].entries
        return await read_status(self._journals, SESSION) if has_waits else None

    async def _give_up(self, waits: tuple[Wait, ...], news: trio.Event) -> None:
        """End a turn that would wait for ever."""
        is_parked = due_time(self._store) != 0
        if any(wait.due is not None for wait in waits):
            return
        if not is_parked:
            if not any(wait.name and wait.kind is WaitKind.DEFERRED_RESULT for wait in waits):
                return
            with trio.move_on_after(_PATIENCE):  # another of its tasks may be at work, or only wait for this one
                await news.wait()
                return
        await self._pause("no result comes from outside")
        if not news.is_set():
            self._run.story.tell("no result comes from outside, so the turn is interrupted")
            await self._replicas.send(lambda runtime: runtime.ref(SESSION).interrupt())

    async def _pause(self, label: str) -> None:
        await self._replicas.send(lambda _: self._run.pause(label, is_told=False))  # so not while no process runs

    async def _look_after(self, wait: Wait, gate: Gate | None, scope: trio.CancelScope) -> None:
        with scope:
            await (self._answer(gate) if gate else self._deliver(wait))
            self._open.pop(wait.id, None)
            self._store.announce()

    def _decide(self, what: str, *ways: str) -> int:
        way = self._run.choose([Option(f"{what} {way}", answer=True) for way in ways])
        self._run.story.tell(f"{what} {ways[way]}")
        return way

    async def _answer(self, gate: Gate) -> None:
        what = repr(gate.tool) if is_step_id(gate.id) else f"the call to {gate.tool!r}"
        while True:
            await self._pause(f"the gate of {gate.tool!r}")
            timed = [wait for wait in await self._timed_waits() if is_step_id(wait.id) or wait.id == gate.id]
            if (way := self._decide(what, "is approved", "is denied", *["is left unanswered"] * bool(timed))) < 2:
                break
            first = min(timed, key=lambda wait: wait.due or 0)
            news = self._store.news
            while first.id in {wait.id for wait in await self._timed_waits()}:
                await news.wait()
                news = self._store.news
        decision, text = ("approve", "deny")[way], "yes" if gate.question else None
        with suppress(GateError):  # an interrupt may have come first
            await self._send(lambda runtime: runtime.ref(SESSION).answer(gate.id, decision, text=text), "the answer")

    async def _timed_waits(self) -> list[Wait]:
        return _timed(status.waits) if (status := await self._status()) else []

    async def _deliver(self, wait: Wait) -> None:
        name = wait.name or self._tool_of(wait.id)
        self._unused.pop(name, None)
        await self._pause(f"the result of {name!r}")
        way = self._decide(f"the wait of {name!r}", "gets its value", "gets an error", "gets nothing")
        value, error = (self._results.get(name, _DEFAULT_VALUE), None) if way == 0 else (None, _ERROR)

        async def complete(runtime: Runtime) -> None:
            await runtime.ref(SESSION).complete(wait.id, value, error=error)

        try:
            if way < 2:
                await self._send(complete, "the result")
        except (CompletionError, GuardError):
            pass  # an interrupt or a timeout has come first, or a hook has refused it
        except InvalidArgumentError as refusal:
            self._run.raised(f"results[{name!r}] gave", refusal)

    async def _send(self, command: Callable[[Runtime], Any], what: str) -> None:
        with trio.CancelScope(shield=True):  # the end of the wait must not cut off the command that has ended it
            await self._replicas.send(command, what)

    def _tool_of(self, call_id: str) -> str:
        events = (event for owner in self._run.invariants.owners.values() for event in owner.events)
        return next(event.tool for event in events if isinstance(event, ToolCallDeferred) and event.call_id == call_id)


def _timed(waits: tuple[Wait, ...]) -> list[Wait]:
    return [wait for wait in waits if wait.due is not None and wait.kind is not WaitKind.SCHEDULE]
