import json
import zlib

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.testing import FunctionModel
from support import Script, assert_valid, call, journal, names, results, running

AWKWARD = "nul \0, lone \ud800, pair \ud83d\ude00, real \U0001f600, \u2028\r\n"


class Office:
    def __init__(self):
        self.sent = []

        async def send(ctx: lr.ToolContext, seconds: int = 0) -> str:
            self.sent.append(ctx.call_id)
            await trio.sleep(seconds)
            return "sent"

        self.tools = [lr.tool(send), lr.tool(name="safe", idempotent=True)(send)]

    def rig(self, *replies, **limits):
        self.model = Script(*replies)
        return lr.Rig(lr.Loop("main", model=self.model, tools=self.tools), limits=lr.Limits(**limits))


@pytest.fixture
def office():
    return Office()


class Meddling(lr.MemoryStore):
    """Passes the first append that holds `record` through `meddle`. `edit` changes what is read."""

    def __init__(self, record=None, meddle=None):
        super().__init__()
        self.record, self.meddle, self.edit, self.commits = record, meddle, None, []

    async def append(self, lease, expected, records, summary):
        async def write():
            await lr.MemoryStore.append(self, lease, expected, records, summary)
            self.commits.append((records, summary))

        if self.record and self.record in b"".join(records):
            self.record = None
            return await self.meddle(self, write)
        return await write()

    async def read(self, session_id, after, limit):
        rows = await super().read(session_id, after, limit)
        return self.edit(rows) if self.edit else rows

    async def cut(self, commits):
        """The store as a crash after so many commits would have left it."""
        store, tip = lr.MemoryStore(), 0
        lease = await store.acquire("s", "dead", 1)
        for records, summary in self.commits[:commits]:
            await store.append(lease, tip, records, summary)
            tip += len(records)
        await store.release(lease)
        return store


async def refuse(store, write):
    raise errors.StoreError("disk full")


async def io_error(store, write):
    raise OSError("I/O")


async def hang(store, write):
    await trio.sleep_forever()


async def commit_then_raise(store, write):
    await write()
    raise ConnectionError


async def commit_then_hang(store, write):
    await write()
    await trio.sleep_forever()


async def lost_on_the_way(store, write):
    raise errors.StoreError("connection lost", uncertain=True)


async def commit_then_go_dark(store, write):
    store.edit = lambda rows: 1 / 0
    await commit_then_raise(store, write)


@pytest.mark.parametrize(
    ("meddle", "kind", "status"),
    [
        (refuse, errors.AppendError, "unknown"),
        (io_error, errors.AppendError, "unknown"),
        (commit_then_go_dark, errors.AmbiguousAckError, "ok"),
    ],
)
async def test_a_failed_write_faults_and_nothing_acts_on_it(office, meddle, kind, status, autojump_clock):
    store = Meddling(b"ToolCallCompleted", meddle)
    async with lr.open_runtime(office.rig(call("send")), store=store) as runtime:
        session = await runtime.session("s")
        async with session.subscribe() as events:
            with pytest.raises(errors.SessionError, match="session_faulted") as caught:
                await session.ask("go")
            with pytest.raises(errors.SessionError, match="session_faulted"):  # noqa: PT012
                async for each in events:
                    assert not isinstance(each, event.ToolCallCompleted)
        store.edit = None
        assert (type(caught.value.cause), caught.value.cause.subject, caught.value.cause.expected) == (kind, "s", 7)
        assert (len(office.model.requests), await results(session)) == (1, [])
        session = await runtime.session("s")
        await session.wait_idle()
        assert ([result.status for result in await results(session)], len(office.sent)) == ([status], 1)


@pytest.mark.parametrize("meddle", [hang, commit_then_raise, commit_then_hang, lost_on_the_way])
async def test_a_doubtful_write_is_looked_up_and_ends_up_stored_once(office, meddle, autojump_clock):
    store = Meddling(b"ToolCallCompleted", meddle)
    async with running(office.rig(call("send")), store) as session:
        assert (await session.ask("go")).text == "done"
    assert names(await journal(store)).count("ToolCallCompleted") == 1


async def test_a_fault_cancels_running_tools_and_is_raised_on_leaving_if_nobody_saw_it(office, autojump_clock):
    with pytest.raises(errors.SessionError, match="disk full"):  # noqa: PT012
        rig = office.rig([call("send", seconds=99), call("send")])
        async with running(rig, Meddling(b"ToolCallCompleted", refuse), grace=99) as session:
            await session.submit("go")
            await trio.sleep(1)
            assert (session.shutdown_report.reason, session.shutdown_report.duration) == ("fault", 0)


async def test_a_lease_that_cannot_be_renewed_faults_once_it_may_have_lapsed(office, autojump_clock):
    store = lr.MemoryStore()
    store.renew = lambda *_: io_error(None, None)
    async with running(office.rig(call("send", seconds=99)), store, lease_ttl=9) as session:
        with pytest.raises(errors.SessionError) as caught:
            await session.ask("go")
    assert (trio.current_time(), type(caught.value.cause)) == (
        pytest.approx(10.8, abs=0.15),
        errors.JournalLeaseLostError,
    )
    assert isinstance(caught.value.cause.cause, errors.LeaseLostError)


async def test_one_owner_at_a_time(office, nursery, autojump_clock):
    store, rig = lr.MemoryStore(), office.rig(call("send", seconds=99))
    async with running(rig, store) as first, lr.open_runtime(rig, store=store) as second:
        await first.ask("go")  # outlasts the lease many times over
        for refused in second.session, second.delete_session:
            with pytest.raises(errors.LeaseHeldError) as caught:
                await refused("s")
            assert caught.value.holder == (await second.status("s")).holder
        nursery.start_soon(first.shutdown)
        assert len(await (await second.session("s", wait=True)).history()) == 4


async def test_every_prefix_of_commits_restores_and_repeats_nothing(office, autojump_clock):
    async def model(request):
        if request.messages[-1].role == "tool" or "Report" in request.messages[-1].text:
            return "done"
        calls = [call("send", seconds=2), call("safe", seconds=1), call("send")]
        children = [call("start_agent", agent="child", task="t", wait=wait) for wait in (True, False)]
        return calls + children if request.loop == "main" else calls

    loops = [
        lr.Loop(name, model=FunctionModel(model), tools=office.tools, delegates=["child"]) for name in ("main", "child")
    ]
    rig, whole = lr.Rig(*loops), Meddling()
    async with running(rig, whole) as session:
        await session.submit("go", key="k")
        await session.wait_idle()
    assert len(whole.commits) > 12
    for commits in range(len(whole.commits) + 1):
        store = await whole.cut(commits)
        before = await journal(store) if commits else []
        office.sent.clear()
        async with running(rig, store) as session:
            assert (await session.ask("go", key="k")).text == "done"
            await session.wait_idle()
            assert_valid(await session.history())
        events = await journal(store)
        begun = {e.call_id for e in before if isinstance(e, event.ToolCallStarted) and e.tool == "send"}
        finished = {e.call_id for e in before if isinstance(e, event.ToolCallCompleted)}
        assert (begun | finished).isdisjoint(office.sent)
        assert len(set(office.sent)) == len(office.sent)
        outcomes = {e.call_id: e.result.status for e in events if isinstance(e, event.ToolCallCompleted)}
        assert len(outcomes) == names(events).count("ToolCallCompleted") == 11
        assert {call_id for call_id, status in outcomes.items() if status != "ok"} == begun - finished
        assert names(events).count("InputAccepted") == 4


async def test_a_crash_during_the_restore_settles_each_call_once(office, autojump_clock):
    store = Meddling()
    async with running(office.rig(call("send", seconds=9)), store) as session:
        await session.submit("go")
        await trio.sleep(1)
    store = await store.cut(3)
    async with lr.open_runtime(office.rig(lambda request: trio.sleep_forever()), store=store) as runtime:
        await runtime.session("s")
        assert names(await runtime.read_events("s"))[-2:] == ["LeaseFence", "ToolCallCompleted"]
    async with running(office.rig(), store) as session:
        await session.ask("next")
        assert [m.role for m in await session.history()] == [
            "user",
            "assistant",
            "tool",
            "assistant",
            "user",
            "assistant",
        ]


async def test_unfinished_turns_can_be_closed_in_place_of_resumed(office, autojump_clock):
    store = lr.MemoryStore()
    async with running(office.rig(call("safe", seconds=9)), store) as session:
        await session.submit("go")
        queued = await session.submit("queued")
        await trio.sleep(1)
    async with lr.open_runtime(office.rig(), store=store) as runtime:
        session = await runtime.session("s", unfinished="interrupt")
        await session.ticket(queued.id).reply()
        assert ([result.status for result in await results(session)], len(office.sent)) == (["unknown"], 1)


async def test_the_current_rig_decides_what_an_open_call_means(office, autojump_clock):
    store = lr.MemoryStore()
    async with running(office.rig([call("safe", seconds=9), call("safe")], parallel_tool_calls=1), store) as session:
        await session.submit("go")
        await trio.sleep(1)
    async with running(lr.Rig(lr.Loop("renamed", model=Script()), name="main"), store) as session:
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["unknown", "error"]


async def test_any_text_is_stored_as_it_is(store):
    @lr.tool
    async def echo(text: str, ctx: lr.ToolContext) -> str:
        raise lr.ToolError(text + ctx.context)

    answer = [lr.Reasoning(AWKWARD, provider="p", data=AWKWARD), AWKWARD]
    main = lr.Loop("main", model=Script(call("echo", text=AWKWARD), answer, errors.ModelError(AWKWARD)), tools=[echo])
    async with running(main, store) as session:
        await session.ask([AWKWARD, lr.Image(bytes(range(256)))], key=AWKWARD, context=AWKWARD)
        with pytest.raises(errors.TurnFailedError):
            await session.ask("")
        history = await session.history()
    async with running(main, store) as session:
        assert await session.history() == history
    assert history[2].text == AWKWARD * 2


async def test_a_large_record_goes_to_a_blob_and_deleting_frees_it(office):
    store, text = Meddling(), "x" * 10**7
    async with lr.open_runtime(office.rig(), store=store) as runtime:
        session = await runtime.session("s")
        await session.ask(text)
        await session.shutdown()
        assert sum(len(record) for records, _ in store.commits for record in records) < 5000
        assert (await runtime.read_events("s", 3, 1))[0].message.text == text
        digest = json.loads(store.commits[1][0][0])["blob"]
        await runtime.delete_session("s")
        assert (await store.get_blob("s", digest), await runtime.list_sessions()) == (None, [])


def rewritten(record, **fields):
    body = json.dumps({k: v for k, v in json.loads(record).items() if k != "crc"} | fields).encode()[:-1]
    return body + b',"crc":"%08x"}' % zlib.crc32(body)


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda record: None, errors.ReplayReadError),
        (lambda record: record[:20], errors.ReplayDecodeError),
        (lambda record: record.replace(b"hello", b"jello"), errors.ReplayDecodeError),
        (lambda record: rewritten(record, type="Novelty"), errors.ReplayDecodeError),
        (lambda record: rewritten(record, seq=9), errors.ReplayDecodeError),
        (lambda record: rewritten(record, loop_id="stranger"), errors.ReplayDecodeError),
        (lambda record: rewritten(record, v=99), errors.NewerFormatError),
    ],
)
async def test_damage_is_reported_with_its_position_and_nothing_is_written(office, damage, kind):
    store = Meddling()
    async with running(office.rig(), store) as session:
        await session.ask("hello")
    commits = len(store.commits)
    store.edit = lambda rows: [(seq, kept) for seq, record in rows if (kept := damage(record) if seq == 4 else record)]
    async with lr.open_runtime(office.rig(), store=store) as runtime:
        with pytest.raises(kind) as caught:
            await runtime.session("s")
        assert (caught.value.seq, len(store.commits), (await runtime.status("s")).holder) == (4, commits, None)


async def test_status_follow_and_list_need_no_lease(office, nursery, autojump_clock):
    store, followed = lr.MemoryStore(), []

    async def follow():
        async with watcher.follow("b", after=1) as events:
            followed.extend([each async for each in events])

    async with lr.open_runtime(office.rig(), store=store) as watcher:
        async with running(office.rig(), store, "b"):
            pass
        async with lr.open_runtime(office.rig(call("send", seconds=9)), store=store) as owner:
            sessions = [await owner.session(id) for id in "abc"]
            await sessions[1].submit("go")
            await sessions[2].shutdown()
            nursery.start_soon(follow)
            assert [status.state for status in await watcher.list_sessions()] == ["idle", "running", "stopped"]
            assert [status.id for status in await watcher.list_sessions(after="a", limit=1)] == ["b"]
            assert [status.id for status in await watcher.list_sessions(state="stopped")] == ["c"]
            await trio.sleep(1)
        await trio.sleep(1)
        assert followed == await watcher.read_events("b", 1)
        assert [session.id for session in await watcher.recover()] == ["b"]
        for read in watcher.status, watcher.read_events, lambda id: watcher.session(id, create=False):
            with pytest.raises(errors.SessionNotFoundError):
                await read("unknown")


async def test_idle_timeout_stops_only_what_nobody_uses(office, autojump_clock):
    rig = office.rig(call("send", seconds=50))
    async with lr.open_runtime(rig, store=lr.MemoryStore(), idle_timeout=10) as runtime:
        busy, idle = await runtime.session("busy"), await runtime.session("idle")
        await busy.submit("go")
        await trio.sleep(55)
        assert (busy.shutdown_report, idle.shutdown_report.reason) == (None, "idle")
        await trio.sleep(11)
        assert busy.shutdown_report.reason == "idle"
        assert (await (await runtime.session("busy")).ask("again")).text == "done"


async def test_callers_share_one_handle(office):
    handles = []

    async def get():
        handles.append(await runtime.session("s"))

    async with lr.open_runtime(office.rig(), store=lr.MemoryStore()) as runtime, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(get)
    assert len(set(handles)) == 1


@pytest.mark.parametrize(
    "history",
    [["text"], [lr.ToolResult("c", "x")], [lr.AssistantMessage(lr.ToolCall("t", id="c")), lr.UserMessage("x")]],
)
async def test_a_history_that_a_provider_would_refuse_is_refused(office, history):
    async with lr.open_runtime(office.rig(), store=lr.MemoryStore()) as runtime:
        with pytest.raises(errors.InvalidArgumentError, match="history"):
            await runtime.session(history=history)


async def test_a_lease_that_could_not_be_released_does_not_lock_out_its_own_runtime(office, autojump_clock):
    store = Meddling(b"TurnDone", refuse)
    async with lr.open_runtime(office.rig(), store=store) as runtime:
        session = await runtime.session("s")
        store.release = lambda lease: io_error(None, None)
        with pytest.raises(errors.SessionError, match="session_faulted"):
            await session.ask("go", key="k")
        await trio.sleep(1)
        del store.release
        assert (await (await runtime.session("s")).ask("go", key="k")).text == "done"


async def test_following_outside_its_block_is_refused(office):
    async with lr.open_runtime(office.rig(), store=lr.MemoryStore()) as runtime:
        await runtime.session("s")
        with pytest.raises(errors.InvalidArgumentError, match="async with"):
            await anext(runtime.follow("s"))
