import dataclasses
import itertools
import traceback
from collections import Counter
from contextlib import suppress

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FaultyStore, FunctionModel
from looprig_trio.tools import Request, Requirement
from support import Script, call, journal, names, running

SECRET = "provider-" + "content"


async def obey(request):
    """Sleeps for as long as the input says. A negative number ignores cancellation."""
    seconds = float(request.messages[0].text)
    with trio.CancelScope(shield=seconds < 0):
        await trio.sleep(abs(seconds))
    return lr.ModelResponse("answer", usage=lr.Usage(2, 1))


def rig(model=None, limits=None, loop=None, **options):
    hustle = lr.Hustle("h", model=model or FunctionModel(obey), instructions="Do it.", **options)
    return lr.Rig(loop or lr.Loop("main", model=Script()), hustles=[hustle], limits=lr.Limits(**limits or {}))


class Caller:
    """Starts runs in the background, and keeps what each caller and each finalizer got."""

    def __init__(self, session, nursery):
        self.session, self.nursery, self.got, self.finalized = session, nursery, [], []

    async def start(self, input, *, finalize=None, **options):
        scope = trio.CancelScope()

        async def note(outcome):
            self.finalized.append(outcome)
            if finalize:
                await finalize()

        async def run():
            with scope:
                try:
                    self.got.append(await self.session.run_hustle("h", input, finalize=note, **options))
                except errors.LooprigError as error:
                    self.got.append(error)

        self.nursery.start_soon(run)
        await trio.testing.wait_all_tasks_blocked()
        return scope


async def failure(rig, input=0, kind=errors.RunError, **options):
    async with running(rig) as session:
        with pytest.raises(kind) as caught:
            await session.run_hustle("h", input, **options)
    return caught.value


async def fail():
    raise OSError("finalizer broke")


async def wedge():
    with trio.CancelScope(shield=True):
        await trio.sleep(100)


async def test_a_run_leaves_two_records_with_no_content_and_no_trace_in_the_conversation():
    @dataclasses.dataclass
    class Title:
        title: str

    store, model = lr.MemoryStore(), Script(f'{{"title": "{SECRET}"}}')
    async with running(rig(model, output=Title), store) as session:
        assert await session.run_hustle("h", {"text": SECRET}) == Title(SECRET)
        assert await session.history() == []
    events = await journal(store)
    assert names(events)[3:] == ["HustleStarted", "HustleCompleted", "SessionStopped"]
    assert SECRET not in repr(events)


@pytest.mark.parametrize(
    ("name", "input", "options", "kind", "reason"),
    [
        ("h", 0, {"deadline": -1}, errors.RequestError, "invalid_context"),
        ("x", 0, {}, errors.RequestError, "unknown_definition"),
        ("h", 0, {"loop": "x"}, errors.RequestError, "invalid_cause"),
        ("h", {1, 2}, {}, errors.RequestError, "invalid_input"),
        ("h", "ééé", {}, errors.RequestError, "input_too_large"),
        ("h", 0, {"validate": None}, errors.RequestError, "nil_validator"),
        ("h", 0, {"finalize": None}, errors.AdmissionError, "nil_finalizer"),
        ("h", 0, {"lane": "x"}, errors.AdmissionError, "invalid_participation"),
    ],
)
async def test_a_refused_request_leaves_no_record_and_calls_no_finalizer(name, input, options, kind, reason):
    store, finalized = lr.MemoryStore(), []
    async with running(rig(max_input=5), store) as session:
        with pytest.raises(kind) as caught:
            await session.run_hustle(name, input, **{"finalize": finalized.append} | options)
    assert (caught.value.reason, finalized) == (reason, [])
    assert "HustleStarted" not in names(await journal(store))


async def test_a_run_keeps_its_capacity_but_not_its_slot_while_it_finalizes(nursery, autojump_clock):
    async with running(rig(limits={"lane_running": 1, "lane_queued": 1})) as session:
        caller = Caller(session, nursery)
        await caller.start(0, finalize=lambda: trio.sleep(3))
        await caller.start(1)
        await caller.start(0)
        await caller.start(0, lane="blocking")
        await trio.sleep(2)
        assert [getattr(got, "reason", got) for got in caller.got] == ["full", "answer", "answer"]


async def test_slots_go_in_order_of_admission_and_the_timeout_starts_with_the_slot(nursery, autojump_clock):
    store = lr.MemoryStore()
    async with running(rig(limits={"lane_running": 1}, timeout=6, lane="blocking"), store) as session:
        caller = Caller(session, nursery)
        for seconds in 5, 4, 3, 7:
            await caller.start(seconds)
        await session.wait_idle()
        assert trio.current_time() == 18
    assert [e.duration for e in await journal(store) if hasattr(e, "duration")] == [5, 4, 3, 6]
    assert (caller.got[-1].stage, caller.got[-1].reason_code) == ("inference", "timeout")


async def test_a_background_run_leaves_the_session_idle(nursery, autojump_clock):
    async with running(rig()) as session:
        await Caller(session, nursery).start(9)
        await session.wait_idle()
        assert trio.current_time() == 0


async def test_each_way_of_failing_in_the_queue(nursery, autojump_clock):
    async with running(rig(limits={"lane_running": 1})) as session:
        caller = Caller(session, nursery)
        await caller.start(9)
        (await caller.start(0)).cancel()
        await caller.start(0, deadline=1)
        await caller.start(0)
        await trio.sleep(2)
    queued = [outcome.error for outcome in caller.finalized if isinstance(outcome.error, errors.QueueFailureError)]
    assert [error.reason for error in queued] == ["canceled", "timeout", "closed"]
    assert len(caller.finalized) == len(caller.got) + 1 == 4


async def test_a_worker_that_ignores_cancellation_poisons_the_lanes_and_the_loops_go_on(nursery, autojump_clock):
    async with running(rig(limits={"lane_running": 1}, timeout=1)) as session:
        caller = Caller(session, nursery)
        await caller.start(-10)
        await caller.start(0)
        await trio.sleep(3)
        await caller.start(0, lane="blocking")
        assert (await session.ask("go")).text == "done"
        await trio.sleep(10)
    assert Counter(getattr(error, "reason", error.reason_code) for error in caller.got) == {"timeout": 1, "poisoned": 2}
    assert all(errors.find(error, errors.WorkerPoisonError) for error in caller.got)


async def test_later_failures_never_displace_the_primary_and_all_are_printed():
    class NoTerminal(lr.MemoryStore):
        async def append(self, lease, expected, records, summary):
            if b"HustleFailed" in records[0]:
                raise errors.StoreError("disk full")
            await super().append(lease, expected, records, summary)

    async with running(rig(Script(errors.ModelError("provider down"))), NoTerminal()) as session:
        with pytest.raises(errors.RunError) as caught:
            await session.run_hustle("h", 0, finalize=lambda outcome: fail())
    error = caught.value
    assert (error.name, error.stage, error.reason_code, error.cleanup_err) == ("h", "inference", "inference", None)
    assert errors.find(error, errors.ModelError) is error.cause
    assert errors.find(error.terminal_err, errors.AppendError)
    assert errors.find(error, errors.FinalizerError) is error.finalizer_err
    printed = "".join(traceback.format_exception(error))
    assert all(words in printed for words in ("provider down", "disk full", "finalizer broke"))


async def test_a_failure_survives_a_cancellation_at_the_same_moment(nursery, autojump_clock, caplog):
    async def cancel_then_fail():
        scope.cancel()
        await trio.sleep(1)
        await fail()

    async def broken(request):
        await trio.sleep(1)
        raise errors.ModelError("primary")

    async with running(rig(FunctionModel(broken))) as session:
        caller = Caller(session, nursery)
        scope = await caller.start(0, finalize=cancel_then_fail)
        await trio.sleep(5)
    [outcome] = caller.finalized
    assert (str(outcome.error.cause), type(outcome.error.finalizer_err.cause)) == ("primary", OSError)
    assert "finalizer broke" in caplog.text


@pytest.mark.parametrize(("finalize", "cause"), [(fail, OSError), (trio.sleep_forever, trio.TooSlowError)])
async def test_after_a_success_a_finalizers_failure_is_raised_bare(finalize, cause, autojump_clock):
    error = await failure(rig(), kind=errors.FinalizerError, finalize=lambda outcome: finalize())
    assert isinstance(error.cause, cause)


@lr.tool
async def look(what: str = "") -> object:
    if what == "refuse":
        raise lr.ToolError(SECRET)
    if what == "panic":
        raise KeyError(SECRET)
    return lr.Image(b"") if what == "image" else SECRET * (10 if what == "much" else 1)


def prepare(what):
    if what == "refuse":
        raise lr.ToolError(SECRET)
    return Request(requirements=[Requirement(kind="net", match=what, description="Reach out")])


@lr.tool(prepare=prepare)
async def guarded(what: str) -> str:
    raise AssertionError


def cut(content):
    return lr.AssistantMessage(content, truncated=True)


def reject(output):
    raise ValueError(output)


def panic(output):
    raise KeyError(output)


TOOLS = {"tools": [look, guarded], "max_rounds": 3, "max_calls": 3, "max_calls_per_round": 2}
LOOK = call("look", what=SECRET)
REDACTED = [
    ([LOOK], {}, None, errors.OutputError, "invalid_shape"),
    ([" "], {}, None, errors.OutputError, "empty_text"),
    ([SECRET], {"max_output": 5}, None, errors.OutputError, "too_large"),
    ([SECRET], {"output": int}, None, errors.OutputError, "invalid_json"),
    ([cut(SECRET)], {}, None, errors.OutputError, "finish_reason"),
    ([SECRET], {}, reject, errors.OutputError, "rejected"),
    ([SECRET], {}, lambda _: False, errors.OutputError, "rejected"),
    ([SECRET], {}, panic, errors.CallbackPanicError, None),
    ([KeyError(SECRET)], {}, None, errors.WorkerPanicError, None),
    ([LOOK], TOOLS | {"max_output": 5}, None, errors.ToolResponseError, "too_large"),
    ([cut(LOOK)], TOOLS, None, errors.ToolResponseError, "finish_reason"),
    ([[lr.ToolCall("look", id=SECRET)] * 2], TOOLS, None, errors.ToolResponseError, "duplicate_call_id"),
    ([call(SECRET)], TOOLS, None, errors.ToolResponseError, "unknown_tool"),
    ([lr.ToolCall("look", SECRET)], TOOLS, None, errors.ToolResponseError, "malformed_arguments"),
    ([call("look", what=[SECRET])], TOOLS, None, errors.ToolResponseError, "malformed_arguments"),
    ([call("guarded", what="refuse")], TOOLS, None, errors.EvidenceError, "preparation"),
    ([call("guarded", what=SECRET)], TOOLS, None, errors.EvidenceError, "access_refused"),
    ([call("look", what="refuse")], TOOLS, None, errors.EvidenceError, "execution"),
    ([call("look", what="image")], TOOLS, None, errors.EvidenceError, "invalid_result"),
    ([call("look", what="much")], TOOLS | {"max_result": 99}, None, errors.EvidenceError, "result_too_large"),
    ([LOOK, LOOK], TOOLS | {"max_evidence": 20}, None, errors.EvidenceError, "evidence_too_large"),
    ([LOOK] * 3, TOOLS, None, errors.EvidenceError, "rounds_exceeded"),
    ([[LOOK] * 3], TOOLS, None, errors.EvidenceError, "calls_per_round_exceeded"),
    ([[LOOK] * 2] * 2, TOOLS, None, errors.EvidenceError, "calls_exceeded"),
    ([call("look", what="panic")], TOOLS, None, errors.EvidenceError, "internal"),
]


def everything_held_by(error):
    while error is not None:
        yield repr((error, vars(error)))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename != __file__:
                yield repr(frame.f_locals)
        yield from everything_held_by(error.__context__)
        error = error.__cause__


@pytest.mark.parametrize(("replies", "options", "validate", "kind", "reason"), REDACTED)
async def test_each_bad_response_has_its_reason_and_keeps_no_content(replies, options, validate, kind, reason):
    error = await failure(rig(Script(*replies), **options), **{"validate": validate} if validate else {})
    assert getattr(errors.find(error, kind), "reason", None) == reason
    assert errors.find(error, kind)
    assert error.reason_code == ("invalid_output" if reason else "internal")
    assert SECRET not in "".join(everything_held_by(error))


async def test_evidence_reaches_the_model_and_no_event():
    store, model = lr.MemoryStore(), Script([LOOK, LOOK], lambda request: request.messages[-1].text)
    async with running(rig(model, **TOOLS), store) as session:
        assert await session.run_hustle("h", "go") == SECRET
    assert "ToolCallStarted" not in names(await journal(store))


async def test_a_validator_that_succeeds_late_is_a_timeout(mock_clock):
    error = await failure(rig(timeout=1), validate=lambda output: mock_clock.jump(2))
    assert (error.stage, error.reason_code) == ("output", "timeout")


async def test_a_tools_hustle_counts_towards_its_turn_and_may_use_the_loops_model():
    @lr.tool
    async def title(ctx: lr.ToolContext) -> str:
        return await ctx.run_hustle("h", "text")

    model = Script(call("title"), lr.ModelResponse("A title", usage=lr.Usage(5, 5)), lambda r: r.messages[-1].text)
    async with running(rig("loop", loop=lr.Loop("main", model=model, tools=[title]))) as session:
        assert await session.ask("go") == lr.Reply(text="A title", usage=lr.Usage(5, 5))


async def test_with_both_lanes_full_every_finalizer_runs_before_the_session_stops(nursery, autojump_clock):
    store, stopped_first = lr.MemoryStore(), []

    async def slow():
        await trio.sleep(2)
        stopped_first.append((await store.describe("s")).summary.state == "stopped")

    async with running(rig(), store) as session:
        caller = Caller(session, nursery)
        for lane in ["blocking", "background"] * 68:
            await caller.start(50, lane=lane, finalize=slow)
        with trio.CancelScope() as scope:
            scope.cancel()
            await session.shutdown()
        assert (scope.cancelled_caught, trio.current_time(), stopped_first) == (True, 2, [False] * 136)
        await caller.start(0)
        assert caller.got[-1].reason == "closed"


@pytest.mark.parametrize("finalize", [wedge, trio.sleep_forever])
async def test_wedged_finalizers_are_named_and_cost_one_bound(nursery, autojump_clock, finalize):
    async with running(rig()) as session:
        caller = Caller(session, nursery)
        for _ in range(10):
            await caller.start(50, finalize=finalize)
        with pytest.raises(errors.SessionError) as caught:
            await session.shutdown()
        assert (caught.value.cause.phase, trio.current_time()) == ("hustle_drain", 4)
    assert session.shutdown_report.stragglers == ("h",)


OPERATIONS = st.lists(
    st.one_of(
        st.tuples(
            st.just("run"),
            st.sampled_from([0, 1, 3, 9, -9, "fails"]),
            st.sampled_from(["blocking", "background"]),
            st.sampled_from([None, fail, lambda: trio.sleep(2), wedge]),
            st.sampled_from([None, 2]),
        ),
        st.tuples(st.just("cancel"), st.integers(0, 9)),
        st.tuples(st.just("wait"), st.integers(1, 3)),
    ),
    max_size=25,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(OPERATIONS, st.random_module())
def test_any_program_keeps_the_exactly_once_rules_and_the_capacity(operations, schedule):
    async def main():
        store, executing, peak, scopes = lr.MemoryStore(), Counter(), Counter(), []

        async def counted(request):
            lane, _, seconds = request.messages[0].text.partition(" ")
            executing[lane] += 1
            peak[lane] = max(peak[lane], executing[lane])
            try:
                return await obey(lr.ModelRequest(messages=[lr.UserMessage(seconds)]))
            finally:
                executing[lane] -= 1

        limited = rig(FunctionModel(counted), {"lane_running": 2, "lane_queued": 2}, timeout=5)
        async with trio.open_nursery() as nursery, running(limited, store, ids=itertools.count().__next__) as session:
            caller = Caller(session, nursery)
            for what, *details in operations:
                if what == "run":
                    seconds, lane, finalize, patience = details
                    deadline = patience and trio.current_time() + patience
                    scopes.append(
                        await caller.start(f"{lane} {seconds}", lane=lane, finalize=finalize, deadline=deadline)
                    )
                elif what == "wait":
                    await trio.sleep(details[0])
                elif scopes:
                    scopes[details[0] % len(scopes)].cancel()
            try:
                await session.shutdown()
            except errors.SessionError as error:
                assert error.kind == "context_done"  # noqa: PT017
            finalized_in_time = sorted(outcome.run_id for outcome in caller.finalized)
        owned, started, ended = {}, [], []
        for each in await journal(store):
            if isinstance(each, event.HustleStarted):
                started.append(each.run_id)
                owned[each.run_id] = each.lane
            elif isinstance(each, event.HustleCompleted | event.HustleFailed):
                ended.append(each.run_id)
                del owned[each.run_id]
            assert max(Counter(owned.values()).values(), default=0) <= 4
        assert sorted(started) == sorted(ended) == finalized_in_time == sorted(o.run_id for o in caller.finalized)
        assert max(peak.values(), default=0) <= 2

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.mark.parametrize("passes", range(6))
async def test_a_run_that_outlasts_its_phase_is_finalized_whenever_teardown_ends(passes, autojump_clock):
    class Store(FaultyStore):
        async def release(self, lease):
            for _ in range(passes):
                await trio.lowlevel.checkpoint()
            self._journals["s"].lease = None

    async def run():
        with suppress(errors.LooprigError):
            await session.run_hustle("side", "input", finalize=finalized.append)

    hustle, finalized = lr.Hustle("side", model=Script(), instructions=""), []
    rig = lr.Rig(lr.Loop("a", model=Script()), hustles=[hustle], limits=lr.Limits(lane_running=1))
    async with running(rig, Store(script={2: "slow"}, delay=4.5)) as session, trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(run)
        await trio.sleep(0.1)
        with pytest.raises(errors.SessionError, match="hustle_drain"):
            await session.shutdown()
    assert len(finalized) == 2
