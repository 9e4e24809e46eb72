"""Small unmarked programs, each with an ordinary bug that `mend` takes out. The natural order hides most of them."""

from contextlib import asynccontextmanager, nullcontext, suppress

import trio
import trio.lowlevel

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from support import running

SCENARIOS, RIGS = {}, {}


def finds(table, words):
    def register(program):
        table[program.__name__] = program, words
        return program

    return register


async def round_trip():
    await trio.lowlevel.checkpoint()


def calling(*names):
    """A model that makes these calls side by side, and then answers with their statuses."""

    def respond(request):
        if request.messages[-1].role != "tool":
            return [lr.ToolCall(name) for name in names]
        return " ".join(message.status for message in request.messages[-len(names) :])

    return FunctionModel(respond)


def rig_of(*tools, **options):
    return lr.Rig(lr.Loop("agent", model=calling(*(tool.name for tool in tools)), tools=tools), **options)


async def ask(*tools, **options):
    async with running(rig_of(*tools), **options) as session:
        return await session.ask("go")


@finds(SCENARIOS, "read before it was written")
async def the_order_in_which_plain_tools_begin(mend):
    files = {}

    @lr.tool(sequential=mend)
    def write() -> None:
        files["report"] = "text"

    @lr.tool
    def read() -> None:
        assert "report" in files, "read before it was written"

    await ask(write, read)


@finds(SCENARIOS, "connected twice")
async def a_lazy_client_in_deps(mend):
    class Deps:
        client, connections = None, 0
        lock = trio.Lock() if mend else nullcontext()

    async def use(ctx: lr.ToolContext) -> None:
        async with ctx.deps.lock:
            if ctx.deps.client is None:
                await trio.sleep(0.01)
                ctx.deps.client, ctx.deps.connections = "client", ctx.deps.connections + 1

    async def use_later(ctx: lr.ToolContext) -> None:
        await trio.sleep(1)
        await use(ctx)

    deps = Deps()
    await ask(lr.tool(use), lr.tool(use_later), deps=lambda _: deps)
    assert deps.connections == 1, "connected twice"


@finds(SCENARIOS, "the seat is still reserved")
async def a_timeout_between_two_steps(mend):
    seats = []

    @lr.tool
    async def book() -> None:
        with trio.move_on_after(30) as timeout:
            seats.append("reserved")
            await round_trip()
            seats[0] = "paid"
        if mend and timeout.cancelled_caught:
            seats.clear()

    await ask(book)
    assert seats != ["reserved"], "the seat is still reserved"


@finds(SCENARIOS, "deadlock")
async def two_locks_in_two_orders(mend):
    one, other = trio.Lock(), trio.Lock()

    @lr.tool
    async def forth() -> None:
        async with one, other:
            pass

    @lr.tool
    async def back() -> None:
        for _ in range(3):
            await round_trip()
        async with one if mend else other, other if mend else one:
            pass

    await ask(forth, back)


@finds(SCENARIOS, "changed size during iteration")
async def a_model_walks_a_dict_that_the_application_changes(mend):
    notes = {"a": 1, "b": 2}

    async def respond(request):
        for _ in list(notes) if mend else notes:
            await round_trip()
        return "done"

    async with running(lr.Loop("agent", model=FunctionModel(respond))) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        notes["c"] = 3
        await ticket.reply()


@finds(SCENARIOS, "the opening was cut off")
async def a_resource_that_opens_in_two_steps(mend):
    sockets = []

    @asynccontextmanager
    async def connect():
        sockets.append("open")
        with trio.CancelScope(shield=mend):
            await round_trip()  # the login
        try:
            yield
        finally:
            sockets.clear()

    @lr.tool
    async def query(ctx: lr.ToolContext) -> None:
        await ctx.resource("db", connect)

    async with running(rig_of(query)) as session:
        await session.submit("go")
    assert not sockets, "the opening was cut off"


@finds(SCENARIOS, "audited after the report")
async def a_finalizer_races_the_application(mend):
    log = []

    async def audit(outcome):
        await round_trip()
        log.append("audit")

    hustle = lr.Hustle(
        "title", model=FunctionModel(lambda request: "A title"), instructions="Name it.", lane="background"
    )
    async with running(rig_of(hustles=[hustle])) as session, trio.open_nursery() as nursery:
        done = trio.Event()

        async def title():
            await session.run_hustle("title", "text", finalize=audit)
            done.set()

        nursery.start_soon(title)
        await (done.wait() if mend else trio.sleep(5))
        assert log, "audited after the report"


@finds(SCENARIOS, "a wake-up was lost")
async def a_task_that_a_tool_starts_misses_its_signal(mend):
    @lr.tool
    async def work() -> None:
        signal, heard = [trio.Event()], []

        async def listen(task_status=trio.TASK_STATUS_IGNORED):
            event = signal[0]
            task_status.started()
            heard.append(event.is_set() or event is first)

        first = signal[0]
        async with trio.open_nursery() as nursery:
            await nursery.start(listen) if mend else nursery.start_soon(listen)
            await round_trip()
            await round_trip()
            signal[0] = trio.Event()
        assert heard == [True], "a wake-up was lost"

    await ask(work)


@finds(SCENARIOS, "never flushed")
async def a_shutdown_started_with_no_code_of_the_users(mend):
    buffer = []

    @lr.tool
    async def note() -> None:
        buffer.append("line")
        with trio.CancelScope(shield=mend):
            await round_trip()
        buffer.clear()

    async with running(rig_of(note)) as session, trio.open_nursery() as nursery:
        await session.submit("go")
        nursery.start_soon(session.shutdown)
    assert not buffer, "never flushed"


@finds(SCENARIOS, "all three at once")
async def a_bug_that_needs_three_tasks_in_one_place(mend):
    inside, limit = [], trio.Semaphore(2 if mend else 3)

    def worker(number):
        async def work() -> None:
            for _ in range(2 * number):
                await round_trip()
            async with limit:
                inside.append(number)
                assert len(inside) < 3, "all three at once"
                await round_trip()
                inside.remove(number)

        return lr.tool(name=f"work_{number}")(work)

    await ask(*map(worker, range(3)))


@finds(RIGS, "sent twice")
def an_idempotent_tool_with_no_await(mend):
    sent = []

    @lr.tool(idempotent=not mend)
    def send() -> None:
        sent.append("mail")

    def verify():
        assert len(sent) <= 1, "sent twice"

    return rig_of(send), verify


@finds(RIGS, "left locked")
def a_finally_block_that_a_crash_skips(mend):
    owners = set()

    @lr.tool(idempotent=mend)
    async def migrate(ctx: lr.ToolContext) -> None:
        owners.add(ctx.call_id)
        try:
            await round_trip()
        finally:
            owners.discard(ctx.call_id)

    def verify():
        assert not owners, "left locked"

    return rig_of(migrate), verify


@finds(RIGS, "a denied call has reserved")
def an_effect_before_the_gate(mend):
    reserved = []

    def prepare():
        if not mend:
            reserved.append("room")
        return lr.tools.Request()

    @lr.tool(approval=True, prepare=prepare)
    async def book() -> None:
        reserved.append("room")

    def verify(replies):
        assert not (reserved and getattr(replies[0], "text", "") == "denied"), "a denied call has reserved"

    return rig_of(book), verify


@finds(RIGS, "did not stop cleanly")
def a_tool_that_outlives_teardown(mend):
    @lr.tool
    async def poll() -> None:
        for _ in range(3):
            with suppress(() if mend else trio.Cancelled), trio.CancelScope(shield=not mend):
                await trio.sleep(20)

    return rig_of(poll), lambda: None


@finds(RIGS, "paid again")
def a_model_that_repeats_an_unknown_call(mend):
    payments = []

    @lr.tool
    async def pay() -> None:
        payments.append(1)
        await round_trip()

    def respond(request):
        last = request.messages[-1]
        return lr.ToolCall("pay") if last.role == "user" or (last.status != "ok" and not mend) else "Done."

    def verify():
        assert len(payments) <= 1, "paid again"

    return lr.Rig(lr.Loop("agent", model=FunctionModel(respond), tools=[pay])), verify


@finds(RIGS, "the second got ahead")
def a_cut_that_shows_only_with_independent_tools_at_two_places(mend):
    first, second = [], []

    def stepper(name, steps):
        async def work() -> None:
            for _ in range(2):
                steps.append("step")
                await round_trip()

        return lr.tool(name=name, sequential=mend)(work)

    def verify():
        assert (len(first), len(second)) != (1, 2) or mend, "the second got ahead"

    return rig_of(stepper("first", first), stepper("second", second)), verify
